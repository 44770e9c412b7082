"""Makes a shard act as the whole tensor in the user's code.

While that code runs, each shard of a weight, a gradient or optimizer state has the class ``Sharded``. An elementwise
operation then works on the shard, and gives another. Any other gets the all-gathered tensor, and what it writes is
taken back into the shard.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import hashlib
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from powertrain.checkpoints.codec import Deferred
from powertrain.distributed.collective_requests import Requests
from powertrain.errors import ConfigError, UnsupportedError
from powertrain.sharding.access import operations
from powertrain.sharding.placeholders import LIKE_OTHER, METADATA, blank_like, name_of, unguarded

Label = tuple[Any, ...]  # a weight's name; then "grad", or an optimizer's number and a key of its state
IN_FULL_PARAMETERS = "within `with runner.engine.full_parameters():`, which every rank has to enter"


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a weight is spread over the ranks, and with it its gradient and optimizer state."""

    name: str
    kind: Hashable  # tensors of one kind and shape have the same elements on a rank
    take: Callable[[torch.Tensor], torch.Tensor]  # this rank's shard of the whole, as a copy
    join: Callable[[Any, torch.Size, torch.dtype], torch.Tensor]  # the whole from the shards; a collective
    shape: torch.Size | None = None  # of the whole, if a shard does not report that itself
    is_whole: bool = False  # this rank has all of it
    is_absent: bool = False  # this rank has none of it


@dataclasses.dataclass(eq=False)
class Shard:
    """What a tensor and its aliases have in common."""

    guard: ShardGuard
    layout: Layout
    values: torch.Tensor
    key: str  # a digest of how it came about, by which the ranks know that they mean the same values
    label: Label | None = None  # if it is the engine's, and not a result of the user's
    whole: torch.Tensor | None = None  # once the run has ended

    @property
    def shape(self) -> torch.Size:
        return self.layout.shape or self.values.shape


def _digest(*parts: Any) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


def checksum(values: torch.Tensor) -> torch.Tensor:
    """It stays on the device, and a reordering changes it."""
    flat = values.detach().flatten()
    return (flat * torch.linspace(1, 2, len(flat), device=flat.device)).sum(dtype=torch.float64)


class Sharded(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (name, is_setter) = kwargs or {}, name_of(func)
        if operations.is_metadata(func, name) and name not in operations.NEED_SHAPE:
            with unguarded():
                return func(*args, **kwargs)
        if any(issubclass(kind, Alias) for kind in types):
            return Alias.__torch_function__(func, types, args, kwargs)
        found = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Sharded))
        with unguarded():
            return _guard_of(found).call(func, name, is_setter, args, kwargs)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        with unguarded():
            shard = shard_of(self)
            if shard.whole is not None:
                return repr(shard.whole)
            return f"Sharded({shard.layout.name}, shape={tuple(shard.shape)}; see engine.full_parameters())"

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if format_spec else repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if isinstance(self, nn.Parameter):  # a copy of the model has to be callable
            return nn.Parameter(self.full_tensor().detach().clone(), self.requires_grad)
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        whole = self.full_tensor().detach().to(self.device)
        return (nn.Parameter(whole, self.requires_grad) if isinstance(self, nn.Parameter) else whole).__reduce_ex__(2)

    def deferred(self) -> Deferred | torch.Tensor:
        """For a checkpoint, where every rank fetches it."""
        with unguarded():
            shard, values = shard_of(self), values_of(self).detach()
            if shard.whole is not None:
                return shard.whole
            return Deferred(functools.partial(shard.layout.join, values, shard.shape, values.dtype))

    def full_tensor(self, **_: Any) -> torch.Tensor:
        """As DTensor's, but one rank alone may call it."""
        if not torch._C._is_torch_function_enabled():  # the engine's own call
            return super().full_tensor(**_)  # type: ignore[misc]
        with unguarded():
            return _guard_of(self).whole(self, "full_tensor").clone()


class _Result(Sharded):
    """Has the whole shape and no memory, so that code which gets past the guard cannot take a shard for the whole."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func.overloadpacket.__name__ in METADATA:
            return func(blank_like(args[0], args[0].device), *args[1:], **(kwargs or {}))
        raise ConfigError(
            f"`{func.overloadpacket.__name__}` was used on a sharded tensor. Do that {IN_FULL_PARAMETERS}."
        )


def _call_anew(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """With other tensors than it was called with. An attribute goes by its name, since their class may override it."""
    name, is_setter = name_of(func)
    if is_setter:
        return setattr(args[0], name, args[1])
    return getattr(args[0], name) if getattr(func, "__name__", "") == "__get__" else func(*args, **kwargs)


class Alias(torch.Tensor):
    """Stands for another tensor, as a reference that was taken before the run does for today's weight."""

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Alias, lambda alias: alias._target(), (args, kwargs or {}))
        return _call_anew(func, args, kwargs)

    _target: Callable[[], Any]

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return repr(self._target())

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._target().__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._target().__reduce_ex__(protocol)


class _View(torch.Tensor):
    """A view of an all-gathered tensor. A write to it reaches the shard."""

    _write_back: Callable[[], None]

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, (Sharded, Alias)) for kind in types):
            return NotImplemented
        with unguarded():
            if name_of(func) == ("data", True):
                return func(*args)
            return _with_views(func, args, kwargs or {}, [])

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


def _with_views(func: Any, args: Any, kwargs: Any, gathered: list[tuple[torch.Tensor, Callable[[], None]]]) -> Any:
    """Run ``func``, pass its writes on to the shards, and see to it that writes to its results will be."""
    views = [(leaf, leaf._write_back) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _View)]
    watched = [(tensor, tensor._version, write_back) for tensor, write_back in gathered + views]
    result = func(*args, **kwargs)
    for tensor, version, write_back in watched:
        if tensor._version != version:
            write_back()
        for leaf in tree_leaves(result):
            if type(leaf) is torch.Tensor and operations.shares_memory(leaf, tensor):
                leaf.__class__, leaf._write_back = _View, write_back  # type: ignore[attr-defined]
    if getattr(func, "__name__", "") in ("numpy", "__array__") and result.base is not None:
        result.flags.writeable = False  # nothing would tell of a write
    return result


class ShardedDTensor(Sharded, DTensor):
    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """DTensor's views insist on its very class (2.9)."""
        found: list[Any] = [leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) is cls]
        for tensor in found:
            tensor.__class__ = DTensor
        try:
            return func(*args, **(kwargs or {}))
        finally:
            for tensor in found:
                tensor.__class__ = cls


@functools.cache
def _mixed(guarded: type, plain: type) -> type:
    if (guarded, plain) == (Sharded, DTensor):
        return ShardedDTensor
    return type(f"{guarded.__name__}{plain.__name__}", (guarded, getattr(plain, "_plain_class", plain)), {})


def _guard_of(tensor: Any) -> ShardGuard:
    return tensor._held[0] if "_held" in vars(tensor) else tensor._shard.guard


def shard_of(tensor: Any) -> Shard:
    return tensor._held[0].held_shard(tensor) if "_held" in vars(tensor) else tensor._shard


def values_of(tensor: Any) -> Any:
    """The part that this rank has."""
    return vars(tensor).get("_values", tensor)


class ShardGuard:
    def __init__(self, requests: Requests, layouts: dict[str, Layout]) -> None:
        self.requests, self.layouts = requests, layouts
        requests.services.update(gather=self._serve_gather, compare=self._serve_compare)
        self.is_active = False
        self.why_no_gather: str | None = "outside handle_batch and the events"
        self.is_in_micro_batch = False
        self.wholes: dict[Label, torch.Tensor] = {}  # within full_parameters()
        self.written: dict[Label, Any] = {}  # with what has to be equal on all ranks
        self.find: Callable[[Label], Any] = lambda label: None
        self.whole_in_graph: Callable[[torch.Tensor], torch.Tensor] | None = None
        self.move_values: Callable[[torch.Tensor], None] = lambda tensor: None  # gives a DTensor memory of its own
        self._turn = 0
        self._swapped: dict[int, tuple[Any, type, str]] = {}
        self._held: dict[Label, Shard] = {}
        self._shards: weakref.WeakSet[Shard] = weakref.WeakSet()
        self._repeats: collections.Counter[str] = collections.Counter()

    # Which tensors are guarded

    @contextlib.contextmanager
    def active(self, is_in_micro_batch: bool, why_no_gather: str | None) -> Iterator[None]:
        outside = self.why_no_gather
        self.is_active, self.is_in_micro_batch, self.why_no_gather = True, is_in_micro_batch, why_no_gather
        self._turn += 1
        try:
            yield
        finally:
            self.release()
            self.is_active, self.is_in_micro_batch, self.why_no_gather = False, False, outside
            self._held.clear()
            self._repeats.clear()

    def swap(self, tensor: Any, guarded: type, attribute: str, value: Any) -> None:
        """Change a tensor's class until the user's code has ended."""
        if id(tensor) not in self._swapped:
            plain: Any = type(tensor)
            self._swapped[id(tensor)] = tensor, plain, attribute
            tensor.__class__ = _mixed(guarded, plain)
            vars(tensor)[attribute] = value

    def hold(self, tensor: torch.Tensor, label: Label) -> Any:
        self.swap(tensor, Sharded, "_held", (self, label))
        return tensor

    def release(self, *tensors: torch.Tensor) -> None:
        """Give these, or else all, their own classes back."""
        for key in [id(tensor) for tensor in tensors if id(tensor) in self._swapped] if tensors else [*self._swapped]:
            tensor, plain, attribute = self._swapped.pop(key)
            tensor.__class__ = plain
            vars(tensor).pop(attribute, None)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For the engine's own work within an event."""
        held = [(t, type(t), attribute, vars(t).get(attribute)) for t, _, attribute in self._swapped.values()]
        swapped = dict(self._swapped)
        self.release()
        try:
            yield
        finally:
            for tensor, kind, attribute, value in held:
                tensor.__class__, vars(tensor)[attribute] = kind, value
            self._swapped.update(swapped)

    def held_shard(self, tensor: Any) -> Shard:
        label = tensor._held[1]
        shard = self._held.get(label)
        if shard is None or shard.values is not tensor:
            key = _digest(self._turn, label, shard and shard.key)
            shard = self._held[label] = self._new_shard(self.layouts[label[0]], tensor, key, label)
        return shard

    def _new_shard(self, layout: Layout, values: torch.Tensor, key: str, label: Label | None = None) -> Shard:
        self._shards.add(shard := Shard(self, layout, values, key, label))
        return shard

    def _wrap(self, values: torch.Tensor, shard: Shard) -> Any:
        if isinstance(values, DTensor) and shard.layout.shape is None:  # so that it is a DTensor still
            result: Any = values.detach()
            result.__class__ = ShardedDTensor
        else:
            result = torch.Tensor._make_wrapper_subclass(_Result, shard.shape, dtype=values.dtype, device=values.device)
        result._shard, result._values = shard, values
        return result

    # Operations. All of these run with the classes' guards turned off.

    def call(self, func: Any, name: str, is_setter: bool, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        first = args[0] if args else kwargs.get("tensor")
        if name in ("grad", "_grad"):
            return self._set_gradient(*args) if is_setter else self._gradient(first)
        if any(isinstance(t, Sharded) and self._present_whole(t) is not None for t in tensors):
            args, kwargs = tree_map_only(Sharded, self._whole_if_present, (args, kwargs))
            with torch._C._EnableTorchFunction():
                return _call_anew(func, args, kwargs)
        if name in ("data", "detach"):
            if is_setter:
                return self._set_data(*args)
            return self._wrap(func(values_of(first)), shard_of(first))
        if name in operations.OF_SHAPE or (name in LIKE_OTHER and not isinstance(first, Sharded)):
            args, kwargs = tree_map_only(Sharded, lambda t: blank_like(t, t.device, shard_of(t).shape), (args, kwargs))
            return func(*args, **kwargs)
        if name.startswith("_foreach_"):  # one at a time, so that only one is whole
            results = [self.call(func, name[len("_foreach_") :], False, *own) for own in operations.each(args, kwargs)]
            return None if results[0] is None else [result[0] for result in results]
        sharded = [tensor for tensor in tensors if isinstance(tensor, Sharded)]
        if not sharded:
            return _with_views(func, args, kwargs, [])
        target = operations.target_of(name, args, kwargs)
        if self._works_on_shards(name, args, tensors, sharded, target):
            return self._on_shards(func, name, args, kwargs, sharded, target)
        return self._on_wholes(func, name, args, kwargs, sharded)

    def _present_whole(self, tensor: Any) -> torch.Tensor | None:
        shard = shard_of(tensor)
        whole = shard.whole if shard.whole is not None else self.wholes.get(shard.label or ())
        return whole if whole is None or "_held" in vars(tensor) else whole.data

    def _whole_if_present(self, tensor: Any) -> torch.Tensor:
        whole = self._present_whole(tensor)
        return tensor if whole is None else whole

    def _is_in_graph(self, tensor: torch.Tensor) -> bool:
        return self.is_in_micro_batch and torch.is_grad_enabled() and tensor.requires_grad

    def _works_on_shards(self, name: str, args: Any, tensors: list[Any], sharded: list[Any], target: Any) -> bool:
        shards = list(map(shard_of, sharded))
        if not operations.is_elementwise(name, args) or len({(s.layout.kind, s.shape) for s in shards}) > 1:
            return False
        if name not in METADATA and any(map(self._is_in_graph, sharded)):
            return False
        plain = [tensor for tensor in tensors if not isinstance(tensor, Sharded)]
        if target is not None:
            return isinstance(target, Sharded)
        if self.why_no_gather is None:  # another rank may have other values in a plain tensor
            return not plain or name in LIKE_OTHER
        return torch.broadcast_shapes(shards[0].shape, *(tensor.shape for tensor in plain)) == shards[0].shape

    def _on_shards(self, func: Any, name: str, args: Any, kwargs: Any, sharded: list[Any], target: Any) -> Any:
        first = shard_of(sharded[0])
        layout, shape = first.layout, first.shape
        key = self._key(name, args, kwargs)

        def own(tensor: torch.Tensor) -> torch.Tensor:
            if layout.is_absent:  # only the result's type is wanted
                is_scalar = not tensor.ndim
                return torch.ones(() if is_scalar else (1,) * len(shape), dtype=tensor.dtype, device=tensor.device)
            if isinstance(tensor, Sharded):
                return values_of(tensor)
            if (not tensor.ndim and name != "copy_") or name in LIKE_OTHER:
                return tensor
            return layout.take(tensor.detach().expand(shape))

        own_args, own_kwargs = tree_map_only(torch.Tensor, own, (args, kwargs))
        with torch.no_grad():
            result = func(*own_args, **own_kwargs)
        if target is not None:
            self._note_write(shard_of(target), key)
            return None if result is None else [target] if isinstance(result, (list, tuple)) else target

        def wrap(values: torch.Tensor) -> torch.Tensor:
            if name in operations.CONVERSIONS and values is tree_leaves(own_args)[0]:
                return sharded[0]
            values = blank_like(values, values.device, shape) if layout.is_absent else values
            return self._wrap(values, self._new_shard(layout, values, key))

        return tree_map_only(torch.Tensor, wrap, result)

    def _key(self, name: str, args: Any, kwargs: Any) -> str:
        leaves = tree_leaves((args, kwargs))
        parts = [shard_of(v).key if isinstance(v, Sharded) else v if isinstance(v, (int, float)) else 0 for v in leaves]
        key = _digest(self._turn, name, parts)
        if any(isinstance(leaf, torch.Tensor) and not isinstance(leaf, Sharded) for leaf in leaves):
            self._repeats[key] += 1  # their values are not in the digest
        return _digest(key, self._repeats[key])

    def _note_write(self, shard: Shard, key: str) -> None:
        shard.key = key
        if shard.label is not None and self.is_active and shard.label[1:] != ("grad",):
            if shard.label[1:] == ("unsharded",):
                raise ConfigError(f"{shard.layout.name} cannot be changed in a batch. Do that {IN_FULL_PARAMETERS}.")
            self.written[shard.label] = key

    def _on_wholes(self, func: Any, name: str, args: Any, kwargs: Any, sharded: list[Any]) -> Any:
        wholes: dict[int, torch.Tensor] = {}
        gathered, target = [], operations.target_of(name, args, kwargs)
        for tensor in sharded:
            if id(tensor) not in wholes:
                is_overwritten = name in operations.OVERWRITING and tensor is target
                whole = self._room_for(tensor) if is_overwritten else self.whole(tensor, name)
                wholes[id(tensor)] = whole
                gathered.append((whole, self._writer(tensor, whole)))
        own_args, own_kwargs = tree_map_only(Sharded, lambda tensor: wholes[id(tensor)], (args, kwargs))
        if name in operations.OF_MEMORY:  # the caller may read there, so it has to stay
            shard = shard_of(sharded[0])
            own_args = (self.wholes.setdefault((shard.key, None), own_args[0]), *own_args[1:])
        result = _with_views(func, own_args, own_kwargs, gathered)
        return target if isinstance(target, Sharded) and result is wholes[id(target)] else result

    def _room_for(self, tensor: torch.Tensor) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.empty(shard_of(tensor).shape, dtype=tensor.dtype, device=tensor.device)

    def _writer(self, tensor: Any, whole: torch.Tensor) -> Callable[[], None]:
        shard, turn = shard_of(tensor), self._turn
        keys = [shard.key]

        def write_back() -> None:
            if (shard.key, self._turn) != (keys[0], turn):
                raise ConfigError(
                    f"A view of {shard.layout.name} was written to after the weight may have changed. Take the view, "
                    f"and write to it, {IN_FULL_PARAMETERS}."
                )
            self._store(tensor, shard, whole)
            keys[0] = shard.key

        return write_back

    def _store(self, tensor: Any, shard: Shard, whole: torch.Tensor) -> None:
        self._note_write(shard, _digest(shard.key, "stored"))
        if not shard.layout.is_absent:
            with torch.no_grad():
                values_of(tensor).copy_(shard.layout.take(whole.detach()))

    def own_part(self, value: torch.Tensor, like: Shard) -> torch.Tensor:
        """This rank's part of a tensor that is to be spread as another is."""
        if isinstance(value, Sharded):
            if self._present_whole(value) is None and shard_of(value).layout.kind == like.layout.kind:
                return values_of(value).data if "_held" in vars(value) else values_of(value)
            value = self.whole(value, "an assignment")
        return like.layout.take(value.detach())

    def _set_data(self, tensor: Any, value: torch.Tensor) -> None:
        old = shard_of(tensor)
        if value is tensor:
            return
        shape = shard_of(value).shape if isinstance(value, Sharded) else value.shape
        if (shape, value.dtype) != (old.shape, tensor.dtype):
            raise UnsupportedError(
                f"{old.layout.name} is sharded, and its data cannot become {tuple(shape)} {value.dtype}, even within "
                "engine.full_parameters(). Change shapes and types before the run, or use --engine=ddp."
            )
        key, part = self._key("data", (tensor, value), {}), self.own_part(value, old)
        if "_held" not in vars(tensor):
            tensor._shard, tensor._values = self._new_shard(old.layout, part, key), part
            return
        # Its aliases keep the old values, as after `backup = p.data`.
        shard = self._held[old.label or ()] = self._new_shard(old.layout, tensor, key, old.label)
        self._note_write(shard, key)
        old.values, old.label = tensor.data, None
        if isinstance(tensor, DTensor):
            self.move_values(tensor)
            tensor.data.copy_(part)
        elif not old.layout.is_absent:
            tensor.data = part.to(tensor.device, memory_format=torch.contiguous_format, copy=True)

    def _gradient(self, tensor: Any) -> Any:
        label = shard_of(tensor).label
        return self.find((label[0], "grad")) if "_held" in vars(tensor) and label and len(label) == 1 else None

    def _set_gradient(self, tensor: Any, gradient: torch.Tensor | None) -> None:
        shard = shard_of(tensor)
        if "_held" in vars(tensor) and not shard.layout.is_absent:
            part = None if gradient is None else self.own_part(gradient, shard).clone()
            tensor.grad = part

    # Communication

    def whole(self, tensor: Any, purpose: str) -> torch.Tensor:
        if (present := self._present_whole(tensor)) is not None:
            return present
        shard = shard_of(tensor)
        if self.why_no_gather is not None:
            raise UnsupportedError(
                f"{shard.layout.name} is used {self.why_no_gather}, where it is only a shard: `{purpose}` needs all of "
                f"it. Read or change it {IN_FULL_PARAMETERS}."
            )
        if (kept := self.wholes.get((shard.key, None))) is not None:
            return kept
        is_in_graph = self._is_in_graph(tensor) and self.whole_in_graph is not None
        whole = self.requests.ask("gather", shard.layout.name, shard.label, shard.key, is_in_graph)
        return whole if whole.device == tensor.device or is_in_graph else whole.to(tensor.device)

    def _serve_gather(self, askers: list[int], name: str, label: Label | None, key: str, is_in_graph: bool) -> Any:
        peers, layout = self.requests.peers, self.layouts[name]
        with torch._C._EnableTorchFunction():
            held = None if label is None or label in self._held else self.find(label)
        with unguarded(), torch.inference_mode(False):
            likely = shard_of(held) if isinstance(held, Sharded) else self._held.get(label or ())
            shard = likely if likely and likely.key == key else next((s for s in self._shards if s.key == key), None)
            found = None if shard is None else (shard.shape, shard.values.dtype)
            holders = peers.all_gather_object(found, present=not layout.is_absent)
            if None in holders.values():
                return self._without_others(askers, name, shard, holders)
            if is_in_graph and shard is not None and self.whole_in_graph is not None:
                with torch.enable_grad():
                    return self.whole_in_graph(shard.values)
            with torch.no_grad():
                return layout.join(shard and shard.values, *next(iter(holders.values()))).detach().clone()

    def _without_others(self, askers: list[int], name: str, shard: Shard | None, holders: dict[int, Any]) -> Any:
        is_enough = self.layouts[name].is_whole and shard is not None
        verdicts = self.requests.peers.all_gather_object(is_enough)
        if all(verdicts[rank] for rank in askers):
            return shard and shard.values.detach().clone()
        if self.is_in_micro_batch and self.requests.peers.rank not in askers:
            return None
        lacking = next(rank for rank, found in holders.items() if found is None)
        raise ConfigError(
            f"Rank {askers[0]} needs all of a tensor that comes from the sharded {name}, and rank {lacking} has not "
            f"computed the same. Do the same on all ranks, or do it {IN_FULL_PARAMETERS}."
        )

    def compare_writes(self) -> None:
        """At the end of an event."""
        if self.written:
            self.requests.ask("compare", last=True)

    def _serve_compare(self, askers: list[int]) -> None:
        self.refuse_uneven_writes(self.requests.peers)

    def refuse_uneven_writes(self, peers: Any) -> None:
        """All of ``peers`` call this."""
        written, self.written = self.written, {}
        absent = {name for name, layout in self.layouts.items() if layout.is_absent}
        uneven = [
            label
            for theirs in peers.all_gather_object(written).values()
            for label, mark in theirs.items()
            if written.get(label) != mark and label[0] not in absent
        ]
        for labels in peers.all_gather_object(uneven).values():
            if labels:
                raise ConfigError(
                    f"The ranks have changed {labels[0][0]} in different ways, and each has only a shard of it. Make "
                    f"the same change on all, from the same values, such as {IN_FULL_PARAMETERS}."
                )

    def make_kept_whole(self, home: torch.device) -> None:
        """As the run ends, all-gather the results that the user still holds on every rank."""
        with unguarded(), torch.no_grad():
            shards = collections.defaultdict(list)
            for shard in self._shards:
                shards[shard.key].append(shard)
            for key in sorted(set.intersection(*self.requests.peers.all_gather_object(set(shards)).values())):
                first = shards[key][0]
                whole = first.layout.join(first.values, first.shape, first.values.dtype).detach()
                for shard in shards[key]:
                    shard.whole = whole.to(home, copy=True)
