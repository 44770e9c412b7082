"""A step's all-reduce in two parts, so that the host learns what it has to act on without waiting for the device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from powertrain.compute.workload import Scalar
from powertrain.strategy import Context, StepStats

_ON_DEVICE = "on device"


class SplitStats:
    """The sums of all ranks' ``stats``. Every rank builds one.

    The floats are all-reduced between the hosts, with the names of the tensors. The tensors are all-reduced on the
    devices, and stay there.

    Attributes:
        on_host: The sums of the floats. It has every name, also of the tensors.
        vector: The sums of the tensors, in float64.
        positions: Where each name ``(field, key)`` is in that.
    """

    def __init__(self, context: Context, stats: StepStats) -> None:
        world, device = context.world, context.device
        own = stats.flatten(context.runtime.is_replica_leader)
        tensors = {name: value for name, value in own.items() if isinstance(value, torch.Tensor)}
        floats = {**own, **dict.fromkeys(tensors, 0.0), **{(_ON_DEVICE, name): 1.0 for name in tensors}}
        self._floats = sums = world.sum_by_name(floats, on_host=True)
        self.on_host = StepStats.unflatten(self._floats)
        names = [name for (field, name), count in sums.items() if field == _ON_DEVICE and count]
        self.positions = {name: position for position, name in enumerate(names)}
        parts = [tensors[name].to(device) if name in tensors else torch.zeros((), device=device) for name in names]
        self.vector = world.sum_on_device(torch.stack(parts).double()) if parts else torch.zeros(0, device="cpu")

    def total(self, field: str, key: Any) -> Scalar:
        """One sum, without reading it. It is a tensor if it was one on any rank."""
        on_host = self._floats.get((field, key), 0.0)
        if (position := self.positions.get((field, key))) is None:
            return on_host
        return self.vector[position] + on_host if on_host else self.vector[position]

    def read(self) -> StepStats:
        """All the sums as floats, after a wait for the device."""
        return self.joined_with(self.vector.tolist())

    def joined_with(self, numbers: Sequence[float]) -> StepStats:
        """All the sums as floats, given the values of ``vector``."""
        read = {name: self._floats[name] + numbers[position] for name, position in self.positions.items()}
        return StepStats.unflatten(self._floats | read)
