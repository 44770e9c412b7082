"""The tensor subclasses that the user's code meets in place of shards.

``Sharded`` is a shard that acts as the full tensor. ``Alias`` forwards every operation to another tensor.
``GatheredView`` is a view of an all-gathered tensor, whose writes reach the shard.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from powertrain.checkpoints.codec import Deferred
from powertrain.checkpoints.shards import ShardedValue
from powertrain.compat.dispatch import is_torch_function_enabled, tree_leaves, tree_map_only
from powertrain.compat.tensors import is_alias_of, make_wrapper_subclass, version_of
from powertrain.compute.placeholders import METADATA, blank_like, name_of, unguarded
from powertrain.errors import ConfigError
from powertrain.sharding.access import operations
from powertrain.sharding.access.layout import IN_FULL_PARAMETERS, Label, Layout

if TYPE_CHECKING:
    from powertrain.sharding.access.guard import ShardGuard

WriteBack = Callable[[], None]  # copies this rank's part of an all-gathered tensor into its shard


@dataclasses.dataclass(eq=False)
class ShardRecord:
    """What a ``Sharded`` tensor has in common with its ``data`` and its ``detach()``.

    Attributes:
        values: This rank's shard.
        key: A digest of the operations that produced it. Equal keys tell the ranks that they mean the same tensor.
        label: None for a result that the user's code has computed.
        full: The all-gathered tensor, once the run has ended.
    """

    guard: ShardGuard
    layout: Layout
    values: torch.Tensor
    key: str
    label: Label | None = None
    full: torch.Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        return self.layout.shape or self.values.shape


class Sharded(torch.Tensor):
    """A shard that acts as the full tensor. There are two sorts.

    A *held* one is a weight, gradient or optimizer state whose class is changed while the user's code runs. Its
    ``_held`` is the guard and its label. Any other is a result, with a ``_record`` and this rank's ``_values``.
    """

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, is_setter = name_of(func)
        if operations.is_metadata(func, name) and name not in operations.NEED_SHAPE:
            with unguarded():
                return func(*args, **kwargs)
        if any(issubclass(kind, Alias) for kind in types):
            return Alias.__torch_function__(func, types, args, kwargs)
        found = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Sharded))
        with unguarded():
            return _guard_of(found).dispatcher.call(func, name, is_setter, args, kwargs)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        with unguarded():
            record = record_of(self)
            if record.full is not None:
                return repr(record.full)
            return f"Sharded({record.layout.name}, shape={tuple(record.shape)}; see engine.full_parameters())"

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if format_spec else repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if isinstance(self, nn.Parameter):  # a copy of the model has to be callable
            return nn.Parameter(self.full_tensor().detach().clone(), self.requires_grad)
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        full = self.full_tensor().detach().to(self.device)
        return (nn.Parameter(full, self.requires_grad) if isinstance(self, nn.Parameter) else full).__reduce_ex__(2)

    def deferred(self) -> Deferred | torch.Tensor:
        """What stands for it in a checkpoint: its shards if their places are known, or else a way to all-gather it."""
        with unguarded():
            record = record_of(self)
            if record.full is not None:
                return record.full
            values = values_of(self).detach()
            fetch = functools.partial(record.layout.all_gather, values, record.shape, values.dtype)
            shards = record.layout.locate(values)
            if shards is None:
                return Deferred(fetch)
            return ShardedValue(fetch, tuple(record.shape), values.dtype, shards.copy)

    def full_tensor(self, **options: Any) -> torch.Tensor:
        """As DTensor's, but one rank alone may call it."""
        if not is_torch_function_enabled():  # the engine's own call
            return super().full_tensor(**options)  # type: ignore[misc]
        with unguarded():
            return _guard_of(self).all_gather(self, "full_tensor").clone()


class _ShardedResult(Sharded):
    """Has the full shape and no memory, so code that bypasses the guard cannot mistake a shard for the full tensor."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func.overloadpacket.__name__ in METADATA:
            return func(blank_like(args[0], args[0].device), *args[1:], **(kwargs or {}))
        raise ConfigError(
            f"`{func.overloadpacket.__name__}` was used on a sharded tensor. Do that {IN_FULL_PARAMETERS}."
        )


class ShardedDTensor(Sharded, DTensor):
    """A ``Sharded`` that passes ``isinstance(x, DTensor)``, for code that was written for FSDP."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # In torch 2.9, DTensor's view operations accept no subclass.
        found: list[Any] = [leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) is cls]
        for tensor in found:
            tensor.__class__ = DTensor
        try:
            return func(*args, **(kwargs or {}))
        finally:
            for tensor in found:
                tensor.__class__ = cls


class Alias(torch.Tensor):
    """Forwards to ``_target()``. So a reference to a parameter that FSDP has replaced still leads to the weight."""

    _target: Callable[[], Any]

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Alias, lambda alias: alias._target(), (args, kwargs or {}))
        return call_again(func, args, kwargs)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return repr(self._target())

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._target().__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._target().__reduce_ex__(protocol)


class GatheredView(torch.Tensor):
    """A view of an all-gathered tensor, such as ``weight[0]``. A write to it reaches the shard."""

    _write_back: WriteBack

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, (Sharded, Alias)) for kind in types):
            return NotImplemented
        with unguarded():
            if name_of(func) == ("data", True):
                return func(*args)
            return call_and_write_back(func, args, kwargs or {}, [])

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


def call_again(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Repeat a call with other tensors. An attribute is looked up by name, since their class may override it."""
    name, is_setter = name_of(func)
    if is_setter:
        return setattr(args[0], name, args[1])
    return getattr(args[0], name) if getattr(func, "__name__", "") == "__get__" else func(*args, **kwargs)


def call_and_write_back(func: Any, args: Any, kwargs: Any, gathered: list[tuple[torch.Tensor, WriteBack]]) -> Any:
    """Run ``func``, and pass on its writes to the ``gathered`` tensors. Views of them come back as ``GatheredView``."""
    views = [(leaf, leaf._write_back) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, GatheredView)]
    watched = [(tensor, version_of(tensor), write_back) for tensor, write_back in gathered + views]
    result = func(*args, **kwargs)
    for tensor, version, write_back in watched:
        if version_of(tensor) != version:
            write_back()
        for leaf in tree_leaves(result):
            if type(leaf) is torch.Tensor and is_alias_of(leaf, tensor):
                leaf.__class__ = GatheredView
                vars(leaf)["_write_back"] = write_back
    if getattr(func, "__name__", "") in ("numpy", "__array__") and result.base is not None:
        result.flags.writeable = False  # a write through NumPy could not be detected
    return result


def new_result(values: torch.Tensor, record: ShardRecord) -> Any:
    """A ``Sharded`` for values that the user's code has computed or detached."""
    if isinstance(values, DTensor) and record.layout.shape is None:
        result: Any = values.detach()
        result.__class__ = ShardedDTensor
    else:
        result = make_wrapper_subclass(_ShardedResult, record.shape, dtype=values.dtype, device=values.device)
    set_result(result, values, record)
    return result


def set_result(result: Any, values: torch.Tensor, record: ShardRecord) -> None:
    """Make a result stand for other values."""
    result._record = record
    result._values = values


@functools.cache
def mixed_class(guarded: type, plain: type) -> type:
    """A subclass of both, so that a guarded parameter is still an ``nn.Parameter``."""
    if (guarded, plain) == (Sharded, DTensor):
        return ShardedDTensor
    return type(f"{guarded.__name__}{plain.__name__}", (guarded, getattr(plain, "_plain_class", plain)), {})


def held_label(tensor: Any) -> Label | None:
    """The label of a held tensor. None for a result, and for anything that is not ``Sharded``."""
    return vars(tensor)["_held"][1] if isinstance(tensor, Sharded) and "_held" in vars(tensor) else None


def _guard_of(tensor: Any) -> ShardGuard:
    return tensor._held[0] if "_held" in vars(tensor) else tensor._record.guard


def record_of(tensor: Any) -> ShardRecord:
    """The record of a ``Sharded`` of either sort."""
    return tensor._held[0].held_record(tensor) if "_held" in vars(tensor) else tensor._record


def values_of(tensor: Any) -> Any:
    """This rank's shard of a ``Sharded``."""
    return vars(tensor).get("_values", tensor)
