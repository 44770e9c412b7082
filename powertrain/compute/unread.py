"""Weights and optimizer state that a sharded run has left in files. Any use of them reads them, on this rank alone."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from powertrain.batches import leaves
from powertrain.checkpoints.optimizers import group_settings, load_optimizer, with_inner
from powertrain.checkpoints.stored import StoredTensor
from powertrain.compat.dispatch import dispatch_modes_disabled, is_torch_function_enabled, tree_leaves, tree_map_only
from powertrain.compat.tensors import GRAD_ATTRIBUTES, make_subclass
from powertrain.compute.gradients import outside_inference_mode
from powertrain.compute.placeholders import (
    METADATA,
    Placeholder,
    blank_like,
    make_placeholder,
    name_of,
    restore,
    unguarded,
)


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    """The first use may come within any of torch's modes, and the tensors outlive that."""
    with dispatch_modes_disabled(), outside_inference_mode():
        yield


class UnreadWeight(Placeholder):
    """A parameter that becomes the plain one again when its values are first needed."""

    _stands_for: Any  # its StoredTensor

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, is_setter = name_of(func)
        if name in METADATA or (name in GRAD_ATTRIBUTES and (not is_setter or args[1] is None)):
            return super().__torch_function__(func, types, args, kwargs)
        for leaf in tree_leaves((args, kwargs)):
            read_weight(leaf)
        return func(*args, **(kwargs or {}))

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return repr(read_weight(self))

    def __format__(self, format_spec: str) -> str:
        return format(read_weight(self), format_spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return read_weight(self).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if is_torch_function_enabled():
            return read_weight(self).__reduce_ex__(protocol)
        return _rebuild, (self._plain_class, self.shape, self.dtype, self.device, self.requires_grad), vars(self)


@functools.cache
def _unread_class(plain: type) -> type:
    return type(f"Unread{plain.__name__}", (UnreadWeight, plain), {"_plain_class": plain})


def _rebuild(plain: Any, shape: torch.Size, dtype: torch.dtype, device: torch.device, requires_grad: bool) -> Any:
    blank = blank_like(torch.empty(0, dtype=dtype, device="cpu"), device, shape)
    return make_subclass(_unread_class(plain), blank, requires_grad)


def leave_weight_unread(parameter: Any, stored: StoredTensor) -> None:
    """Free a parameter's memory. It keeps its identity and its hooks, and gets the values of ``stored`` on use."""
    make_placeholder(parameter)
    with unguarded():
        # Master weights of mixed precision must not be rounded.
        dtype = stored.dtype if stored.dtype.itemsize > parameter.dtype.itemsize else parameter.dtype
        if dtype.is_floating_point:
            # A graph that lives on would hold it to a shard's shape. A change of dtype gives it a new node.
            parameter.data = parameter.new_empty(0, dtype=torch.float32 if dtype != torch.float32 else torch.float16)
        parameter.data = blank_like(parameter.new_empty(0, dtype=dtype), parameter.device, stored.shape)
    parameter.__class__ = _unread_class(parameter._plain_class)
    vars(parameter)["_stands_for"] = stored


def plain_class(value: Any) -> type:
    """The class that ``value`` has, or will have once it is read."""
    return value._plain_class if isinstance(value, UnreadWeight) else type(value)


def unread_weights(parts: Any) -> dict[nn.Parameter, StoredTensor]:
    """Those of the modules in ``parts``, which may be nested, with where their values are."""
    parameters: Any = (p for part in leaves(parts) if isinstance(part, nn.Module) for p in part.parameters())
    unread: list[Any] = [parameter for parameter in parameters if isinstance(parameter, UnreadWeight)]
    return {parameter: parameter._stands_for for parameter in unread}


def read_weight(value: Any) -> Any:
    """Give ``value`` its values, if it is an unread weight. Returns it."""
    if isinstance(value, UnreadWeight):
        with _reading(), unguarded():
            restore(value, value._stands_for.read().to(value.device, value.dtype))
    return value


class _SavedOptimizer:
    """An optimizer's part of a state dict, with stored tensors, and the way to load it once."""

    def __init__(self, optimizer: Optimizer, saved: Mapping[str, Any], parameters: Mapping[str, nn.Parameter]) -> None:
        self._optimizer, self._parameters = optimizer, parameters
        self._saved: Mapping[str, Any] | None = saved
        self._settings = [group_settings(group) for group in optimizer.param_groups]
        self.states = [(member, member.state) for member in with_inner(optimizer) if "state" in vars(member)]

    def load(self) -> None:
        if self._saved is None:
            return
        groups = self._optimizer.param_groups
        changes = [  # as by a scheduler's step, since the run
            {key: value for key, value in group_settings(group).items() if value is not before.get(key)}
            for group, before in zip(groups, self._settings)
        ]
        with _reading():
            saved = tree_map_only(StoredTensor, lambda stored: stored.read(), self._saved)
            for parameter in (parameter for group in groups for parameter in group["params"]):
                read_weight(parameter)
            self._saved = None
            for member, state in self.states:
                member.state = state
            load_optimizer(self._optimizer, saved, self._parameters)
        for group, changed in zip(self._optimizer.param_groups, changes):
            group.update(changed)


class UnreadState(MutableMapping[Any, Any]):
    """Stands for ``optimizer.state`` until it is first used."""

    def __init__(self, saved: _SavedOptimizer, state: dict[Any, Any]) -> None:
        self._saved, self._state = saved, state

    def read(self) -> dict[Any, Any]:
        self._saved.load()
        return self._state

    def __getitem__(self, key: Any) -> Any:
        return self.read()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.read()[key] = value

    def __delitem__(self, key: Any) -> None:
        del self.read()[key]

    def __contains__(self, key: Any) -> bool:
        return key in self.read()

    def get(self, key: Any, default: Any = None) -> Any:
        return self.read().get(key, default)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.read())

    def __len__(self) -> int:
        return len(self.read())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)


def leave_optimizer_unread(
    optimizer: Optimizer, saved: Mapping[str, Any], parameters: Mapping[str, nn.Parameter]
) -> None:
    """Free its state. On use it is loaded from ``saved``, which is as ``optimizer_state`` gives it."""
    loader = _SavedOptimizer(optimizer, saved, parameters)
    for member, state in loader.states:
        state.clear()
        vars(member)["state"] = UnreadState(loader, state)
    if not loader.states:
        loader.load()


def unread_states(optimizer: Optimizer) -> list[UnreadState]:
    """Its own, and those of the optimizers that it wraps."""
    states = (vars(member).get("state") for member in with_inner(optimizer))
    return [state for state in states if isinstance(state, UnreadState)]


def read_all(parts: Any) -> None:
    """Read what is unread of the modules, parameters and optimizers in ``parts``, which may be nested."""
    for parameter in (*unread_weights(parts), *leaves(parts)):
        read_weight(parameter)
    for optimizer in (part for part in leaves(parts) if isinstance(part, Optimizer)):
        for state in unread_states(optimizer):
            state.read()
