"""Runs a torch operation on ``Sharded`` tensors.

An elementwise operation runs on the shards, and gives another ``Sharded``. Any other runs on the all-gathered tensors,
and what it writes to those is copied back into the shards. All of this runs with ``__torch_function__`` turned off.
"""

from __future__ import annotations

import collections
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.tensor import DTensor

from powertrain.compat.dispatch import torch_function_enabled, tree_leaves, tree_map_only
from powertrain.compat.tensors import FOREACH_PREFIX, GRAD_ATTRIBUTES
from powertrain.compute.placeholders import LIKE_OTHER, METADATA, blank_like
from powertrain.errors import ConfigError, UnsupportedError
from powertrain.sharding.access import operations
from powertrain.sharding.access.layout import IN_FULL_PARAMETERS
from powertrain.sharding.access.sharded_tensors import (
    Sharded,
    ShardRecord,
    WriteBack,
    call_again,
    call_and_write_back,
    held_label,
    new_result,
    record_of,
    set_result,
    values_of,
)
from powertrain.sharding.access.writes import digest

if TYPE_CHECKING:
    from powertrain.sharding.access.guard import ShardGuard


class Dispatcher:
    """A ``ShardGuard`` holds one, and ``Sharded.__torch_function__`` calls it."""

    def __init__(self, guard: ShardGuard) -> None:
        self._guard = guard
        self.repeats: collections.Counter[str] = collections.Counter()  # of equal keys, in this session of the guard

    def call(self, func: Any, name: str, is_setter: bool, args: Any, kwargs: dict[str, Any]) -> Any:
        """``func(*args, **kwargs)`` as on the full tensors. ``name`` and ``is_setter`` are from ``name_of(func)``."""
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        sharded = [tensor for tensor in tensors if isinstance(tensor, Sharded)]
        first = args[0] if args else kwargs.get("tensor")
        if name in GRAD_ATTRIBUTES:
            return self._set_gradient(*args) if is_setter else self._gradient(first)
        if any(self._guard.full_if_present(tensor) is not None for tensor in sharded):
            args, kwargs = tree_map_only(Sharded, self._full_or_same, (args, kwargs))
            with torch_function_enabled():
                return call_again(func, args, kwargs)
        if name in ("data", "detach"):
            return self._set_data(*args) if is_setter else new_result(func(values_of(first)), record_of(first))
        if name in operations.OF_SHAPE or (name in LIKE_OTHER and not isinstance(first, Sharded)):
            args, kwargs = tree_map_only(Sharded, lambda t: blank_like(t, t.device, record_of(t).shape), (args, kwargs))
            return func(*args, **kwargs)
        if name.startswith(FOREACH_PREFIX):  # one at a time, so that only one is all-gathered
            single = name.removeprefix(FOREACH_PREFIX)
            results = [self.call(func, single, False, *own) for own in operations.each(args, kwargs)]
            return None if results[0] is None else [result[0] for result in results]
        if not sharded:
            return call_and_write_back(func, args, kwargs, [])
        target = operations.target_of(name, args, kwargs)
        if self._works_on_shards(name, args, tensors, sharded, target):
            return self._on_shards(func, name, args, kwargs, sharded, target)
        return self._on_full_tensors(func, name, args, kwargs, sharded, target)

    def _full_or_same(self, tensor: Any) -> torch.Tensor:
        full = self._guard.full_if_present(tensor)
        return tensor if full is None else full

    # Elementwise operations

    def _works_on_shards(self, name: str, args: Any, tensors: list[Any], sharded: list[Any], target: Any) -> bool:
        records = list(map(record_of, sharded))
        if not operations.is_elementwise(name, args) or len({(r.layout.kind, r.shape) for r in records}) > 1:
            return False
        if name not in METADATA and any(map(self._guard.needs_gradient, sharded)):
            return False
        if target is not None:
            return isinstance(target, Sharded)
        plain = [tensor for tensor in tensors if not isinstance(tensor, Sharded)]
        if self._guard.why_no_gather is None:  # a plain tensor may differ between the ranks, so all-gather if possible
            return not plain or name in LIKE_OTHER
        return torch.broadcast_shapes(records[0].shape, *(tensor.shape for tensor in plain)) == records[0].shape

    def _on_shards(self, func: Any, name: str, args: Any, kwargs: Any, sharded: list[Any], target: Any) -> Any:
        first = record_of(sharded[0])
        layout, shape = first.layout, first.shape
        key = self._key(name, args, kwargs)

        def local(tensor: torch.Tensor) -> torch.Tensor:
            if layout.is_absent:  # only the result's dtype is needed
                return torch.ones((1,) * len(shape) if tensor.ndim else (), dtype=tensor.dtype, device=tensor.device)
            if isinstance(tensor, Sharded):
                return values_of(tensor)
            if (not tensor.ndim and name != "copy_") or name in LIKE_OTHER:
                return tensor
            return layout.take_shard(tensor.detach().expand(shape))

        local_args, local_kwargs = tree_map_only(torch.Tensor, local, (args, kwargs))
        with torch.no_grad():
            result = func(*local_args, **local_kwargs)
        if target is not None:
            self._note_write(record_of(target), key)
            if result is None:
                return None
            return [target] if isinstance(result, (list, tuple)) else target

        def wrap(values: torch.Tensor) -> torch.Tensor:
            if name in operations.CONVERSIONS and values is tree_leaves(local_args)[0]:
                return sharded[0]
            if layout.is_absent:
                values = blank_like(values, values.device, shape)
            return new_result(values, self._guard.new_record(layout, values, key))

        return tree_map_only(torch.Tensor, wrap, result)

    def _key(self, name: str, args: Any, kwargs: Any) -> str:
        """The ``ShardRecord.key`` of an operation's result."""

        def part(leaf: Any) -> Any:
            if isinstance(leaf, Sharded):
                return record_of(leaf).key
            return leaf if isinstance(leaf, (int, float)) else 0

        leaves = tree_leaves((args, kwargs))
        key = digest(self._guard.session, name, list(map(part, leaves)))
        if any(isinstance(leaf, torch.Tensor) and not isinstance(leaf, Sharded) for leaf in leaves):
            self.repeats[key] += 1  # the values of plain tensors are not in the digest
        return digest(key, self.repeats[key])

    def _note_write(self, record: ShardRecord, key: str) -> None:
        record.key = key
        if record.label is not None and self._guard.is_active and record.label[1:] != ("grad",):
            if record.label[1:] == ("unsharded",):
                raise ConfigError(f"{record.layout.name} cannot be changed in a batch. Do that {IN_FULL_PARAMETERS}.")
            self._guard.writes.marks[record.label] = key

    # Other operations

    def _on_full_tensors(self, func: Any, name: str, args: Any, kwargs: Any, sharded: list[Any], target: Any) -> Any:
        full: dict[int, torch.Tensor] = {}
        gathered = []
        for tensor in sharded:
            if id(tensor) in full:
                continue
            if name in operations.OVERWRITING and tensor is target:
                with torch.inference_mode(False):
                    full[id(tensor)] = torch.empty(record_of(tensor).shape, dtype=tensor.dtype, device=tensor.device)
            else:
                full[id(tensor)] = self._guard.all_gather(tensor, name)
            gathered.append((full[id(tensor)], self._write_back_for(tensor, full[id(tensor)])))
        full_args, full_kwargs = tree_map_only(Sharded, lambda tensor: full[id(tensor)], (args, kwargs))
        if name in operations.OF_MEMORY:  # the caller may read at that address, so the tensor has to stay alive
            full_args = (self._guard.keep_alive(record_of(sharded[0]), full_args[0]), *full_args[1:])
        result = call_and_write_back(func, full_args, full_kwargs, gathered)
        return target if isinstance(target, Sharded) and result is full[id(target)] else result

    def _write_back_for(self, tensor: Any, full: torch.Tensor) -> WriteBack:
        record = record_of(tensor)
        key, session = record.key, self._guard.session

        def write_back() -> None:
            nonlocal key
            if (record.key, self._guard.session) != (key, session):
                raise ConfigError(
                    f"A view of {record.layout.name} was written to after the weight may have changed. Take the view, "
                    f"and write to it, {IN_FULL_PARAMETERS}."
                )
            self._note_write(record, digest(key, "stored"))
            if not record.layout.is_absent:
                with torch.no_grad():
                    values_of(tensor).copy_(record.layout.take_shard(full.detach()))
            key = record.key

        return write_back

    # The attributes data and grad

    def _set_data(self, tensor: Any, value: torch.Tensor) -> None:
        guard, old = self._guard, record_of(tensor)
        if value is tensor:
            return
        shape = record_of(value).shape if isinstance(value, Sharded) else value.shape
        if (shape, value.dtype) != (old.shape, tensor.dtype):
            raise UnsupportedError(
                f"{old.layout.name} is sharded, and its data cannot become {tuple(shape)} {value.dtype}, even within "
                "engine.full_parameters(). Change shapes and types before the run, or use --engine=ddp."
            )
        key = self._key("data", (tensor, value), {})
        shard = guard.shard_like(value, old)
        if held_label(tensor) is None:
            set_result(tensor, shard, guard.new_record(old.layout, shard, key))
            return
        self._note_write(guard.new_record(old.layout, tensor, key, old.label), key)
        # Its aliases keep the old record and the old values, as after `backup = p.data`.
        old.values = tensor.data
        old.label = None
        if isinstance(tensor, DTensor):
            if guard.fsdp is not None:
                guard.fsdp.reallocate(tensor)
            tensor.data.copy_(shard)
        elif not old.layout.is_absent:
            tensor.data = shard.to(tensor.device, memory_format=torch.contiguous_format, copy=True)

    def _gradient(self, tensor: Any) -> Any:
        label = record_of(tensor).label
        if held_label(tensor) is None or label is None or len(label) > 1:  # it is no weight
            return None
        return self._guard.find((label[0], "grad"))

    def _set_gradient(self, tensor: Any, gradient: torch.Tensor | None) -> None:
        record = record_of(tensor)
        if held_label(tensor) is not None and not record.layout.is_absent:
            tensor.grad = None if gradient is None else self._guard.shard_like(gradient, record).clone()
