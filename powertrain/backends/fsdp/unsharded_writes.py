"""Keeps what the user's code writes to FSDP's all-gathered parameters, which FSDP frees after each use."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from powertrain.backends.fsdp import dtensors
from powertrain.backends.fsdp.router import FSDPRouter
from powertrain.compat.autograd import is_in_backward
from powertrain.compat.tensors import version_of
from powertrain.compute import devices
from powertrain.compute.placeholders import unguarded
from powertrain.errors import UnsupportedError
from powertrain.sharding.access.layout import IN_FULL_PARAMETERS
from powertrain.sharding.access.sharded_tensors import Sharded
from powertrain.sharding.access.user_view import UserView, is_same_weight
from powertrain.sharding.access.writes import checksum
from powertrain.sharding.block_hooks import Unit

_DATA: Any = torch.Tensor.data


class UnshardedWrites:
    """Watches each unit's parameters for as long as a forward has them all-gathered.

    Args:
        router: Its units get the hooks.
        view: Is told of the full tensors and of the writes.
        names: Of the sharded parameters.
        blocks_stay_unsharded: ``reshard_after_forward`` is False.
    """

    def __init__(
        self, router: FSDPRouter, view: UserView, names: Mapping[nn.Parameter, str], blocks_stay_unsharded: bool
    ) -> None:
        self._router, self._view, self._names = router, view, names
        self._blocks_stay_unsharded = blocks_stay_unsharded
        self._watches: dict[Unit, list[_Watch]] = {}
        router.on_pin = self._watch
        for unit in router.states:
            unit.around = functools.partial(self._watching, unit)
            unit.register_forward_pre_hook(self._before_all_gather, prepend=True)

    def wait(self) -> None:
        """If a shard has been written, wait for the device.

        FSDP all-gathers on streams of its own, which wait for earlier work only as a micro-batch begins.
        """
        if self._view.guard.writes.marks and devices.is_discrete(device := self._router.collectives.device):
            torch.accelerator.synchronize(device)

    def _before_all_gather(self, unit: Any, *_: Any) -> None:
        for parameter in self._router.states[unit].parameters:
            found = parameter.in_module
            is_fsdps = found is parameter.shard or is_same_weight(found, parameter.unsharded)
            if not is_fsdps and not self._router.is_bypassed:  # FSDP would silently put its own back
                raise self._view.replaced_error(self._names[parameter.shard])
        self.wait()

    @contextlib.contextmanager
    def _watching(self, unit: Unit) -> Iterator[None]:
        if is_in_backward():  # activation checkpointing is recomputing it
            yield
            return
        router = self._router
        self._watch(unit)
        if unit is router.root:
            for block in router.blocks:
                if router.states[block].is_unsharded:
                    self._watch(block)
        try:
            yield
        finally:
            if unit is router.root:
                self._end_watches(list(self._watches), copy_aliases=True)
            elif not self._blocks_stay_unsharded and unit not in router.pinned:
                self._end_watches([unit], copy_aliases=False)

    def _watch(self, unit: Unit) -> None:
        if unit in self._watches:
            return
        guard = self._view.guard
        watches = self._watches[unit] = []
        for parameter in self._router.states[unit].parameters:
            unsharded, name = parameter.unsharded, self._names[parameter.shard]
            guard.release(unsharded)
            if self._view.layouts[name].shape is None:
                watches.append(_Watch(unsharded, parameter.shard, name))
                guard.full_weights[name] = unsharded
            elif guard.is_active:  # it is still a shard, of tensor parallelism
                guard.hold(unsharded, (name, "unsharded"))

    def _end_watches(self, units: list[Unit], copy_aliases: bool) -> None:
        guard = self._view.guard
        for unit in units:
            for watch in self._watches.pop(unit, ()):
                guard.full_weights.pop(watch.name, None)
                if (mark := watch.end(copy_aliases)) is not None:
                    guard.writes.marks[watch.name,] = mark
        self.wait()


def _version_or_none(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else version_of(tensor)


class Unsharded(nn.Parameter):
    """An all-gathered parameter that notes the aliases that it gives out, since a write to ``data`` leaves no trace.

    It has no ``__torch_function__``, so operations on it cost nothing extra.
    """

    _aliases: list[tuple[torch.Tensor, int | None]]  # each with its version at first
    _memory: torch.Tensor  # FSDP's, once ``data`` has been assigned

    @property
    def data(self) -> torch.Tensor:
        return self._noted(_DATA.__get__(self))

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        vars(self).setdefault("_memory", _DATA.__get__(self))
        _DATA.__set__(self, value.full_tensor() if isinstance(value, Sharded) else value)

    def detach(self) -> torch.Tensor:
        return self._noted(super().detach())

    def _noted(self, alias: torch.Tensor) -> torch.Tensor:
        self._aliases.append((alias, _version_or_none(alias)))
        return alias

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return nn.Parameter(super().detach().clone(), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(super().detach(), self.requires_grad).__reduce_ex__(protocol)


class _Watch:
    """One parameter, for as long as it is all-gathered."""

    def __init__(self, unsharded: Any, shard: Any, name: str) -> None:
        self._unsharded, self._shard, self.name = unsharded, shard, name
        self._version = version_of(unsharded)
        unsharded.__class__ = Unsharded
        unsharded._aliases = []

    def end(self, copy_aliases: bool) -> torch.Tensor | None:
        """Copy any write into the shard, and then return a checksum of the new values.

        With ``copy_aliases``, those that the user's code still holds get memory of their own, which FSDP will not free.
        """
        unsharded, shard = self._unsharded, self._shard
        unsharded.__class__ = nn.Parameter
        aliases, memory = vars(unsharded).pop("_aliases"), vars(unsharded).pop("_memory", None)
        is_written = version_of(unsharded) != self._version
        if not aliases and memory is None and not is_written:
            return None
        is_written = is_written or any(_version_or_none(alias) != first for alias, first in aliases)
        values = _DATA.__get__(unsharded)
        if memory is not None:
            # A quantised layer casts its frozen bias to its input's type in every call.
            is_cast = not unsharded.requires_grad and values.shape == memory.shape and values.dtype != memory.dtype
            is_written |= not is_cast and not values.is_set_to(memory)
            _DATA.__set__(unsharded, memory)
        references = [weakref.ref(alias) for alias, _ in aliases]
        aliases.clear()  # so that only those live on that the user's code holds
        with torch.no_grad(), unguarded():
            for reference in references:
                if copy_aliases and (alias := reference()) is not None:
                    alias.data = alias.clone()
            if not is_written:
                return None
            if (values.shape, values.dtype, unsharded.dtype) != (shard.shape, shard.dtype, shard.dtype):
                raise UnsupportedError(
                    f"{self.name} was changed in a batch, where it is a copy of another type or shape than its shards. "
                    f"Change its values in on_step_end, or there {IN_FULL_PARAMETERS}."
                )
            if memory is not None:
                memory.copy_(values)
            dtensors.write_back(shard.data, values)
            return checksum(values)
