"""What each collective does, and those that are made of others."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from powertrain.compute.workload import Scalar
from powertrain.distributed.collectives.tensors import Op, reduce_rows

T = TypeVar("T")
Item = TypeVar("Item", bound=Hashable)
_MOST_BROADCASTS = 8  # for a union, after which one gather is faster


class Collectives:
    """The collectives of a job with one rank, which communicate nothing.

    What a rank receives in a gather grows with the world size. In the other collectives it does not.
    """

    rank = 0
    size = 1

    def all_gather_object(self, value: Any, present: bool = True) -> dict[int, Any]:
        """The ``value`` of each rank that is ``present``, by rank."""
        return {0: value}

    def gather_object(self, value: Any) -> list[Any]:
        """On rank 0, every rank's ``value``; on the others, an empty list. Not for use in lockstep."""
        return [value]

    def scatter_object(self, values: Sequence[Any]) -> Any:
        """This rank's entry of rank 0's ``values``. Not for use in lockstep."""
        return values[0]

    def broadcast_object(self, value: Any, source: int = 0) -> Any:
        """The ``value`` of the rank ``source``. Not for use in lockstep."""
        return value

    def gather(self, tensor: torch.Tensor, present: bool = True) -> torch.Tensor:
        """The rows of each rank that is ``present``, concatenated. Gradients flow back."""
        return tensor

    def reduce(self, tensor: torch.Tensor, op: Op, present: bool = True) -> torch.Tensor:
        """All-reduce the tensors of the ranks that are ``present``. Gradients flow back."""
        return reduce_rows(self.gather(tensor.unsqueeze(0), present), op)

    def broadcast(self, value: T, source: int = 0) -> T:
        """The ``value`` of the rank ``source``. Large tensors in it are sent as they are, and the rest as a pickle."""
        return self.all_gather_object(value, self.rank == source)[source]

    def barrier(self) -> None:
        """Wait for the other ranks."""

    def is_same(self, value: Any) -> bool:
        """Whether ``repr(value)`` is the same on all ranks."""
        return True

    def on_any_rank(self, flag: bool) -> bool:
        """Whether any rank has set the flag."""
        return bool(flag)

    def first_of(self, value: T | None) -> T | None:
        """The ``value`` of the lowest rank on which it is not None. If there is none, no more than a flag is sent."""
        return value

    def union(self, items: Iterable[Item]) -> list[Item]:
        """The items of all ranks, each once, in order of rank. If all give the same, only a hash is sent."""
        own = list(dict.fromkeys(items))
        if self.is_same(own):
            return own
        found: dict[Item, None] = {}
        for _ in range(_MOST_BROADCASTS + 1):  # one more, to find that nothing is left
            new = self.first_of([item for item in own if item not in found] or None)
            if new is None:
                return list(found)
            found.update(dict.fromkeys(new))
        rest = self.gather_object([item for item in own if item not in found])
        return self.broadcast(list(found | dict.fromkeys(itertools.chain(*rest))))

    def intersection(self, items: Iterable[Item]) -> list[Item]:
        """The items that all ranks have, in rank 0's order."""
        own = dict.fromkeys(items)
        first = self.broadcast(list(own))
        is_lacking = self.max_of([item not in own for item in first])
        return [item for item, lacks in zip(first, is_lacking) if not lacks]

    def sum_of(self, numbers: Sequence[float]) -> list[float]:
        """For each of the numbers, its sum over the ranks."""
        return self.reduce(torch.tensor(numbers, dtype=torch.float64, device="cpu"), "sum").tolist()

    def max_of(self, numbers: Sequence[float]) -> list[float]:
        """For each of the numbers, the largest on any rank."""
        return self.reduce(torch.tensor(numbers, dtype=torch.float64, device="cpu"), "max").tolist()

    def ranges_of(self, numbers: Sequence[float]) -> list[tuple[float, float]]:
        """For each of the numbers, the least and the largest on any rank."""
        found = self.max_of([*numbers, *(-number for number in numbers)]) if numbers else []
        return [(-negated, largest) for largest, negated in zip(found, found[len(numbers) :])]

    def sum_by_name(self, values: Mapping[Any, Scalar], on_host: bool = False) -> dict[Any, float]:
        """All-reduce numbers, with one read of the device. A missing name counts as 0.

        With ``on_host`` they are floats on all ranks, and no device is waited for.
        """
        sums: dict[Any, Any] = dict(values)
        if set(map(type, sums.values())) - {float}:
            waiting = [name for name, value in sums.items() if type(value) is not float]
            device = sums[waiting[0]].device  # a pipeline's numbers lie on several
            sums.update(zip(waiting, torch.stack([sums[name].to(device, torch.float32) for name in waiting]).tolist()))
        return sums

    def any_of(self, flags: list[bool]) -> list[bool]:
        """For each flag, whether any rank has set it. On the host, so that no device is waited for."""
        return flags

    def sum_on_host(self, numbers: Sequence[float]) -> list[float]:
        """For each of the numbers, the sum over the ranks. No device is waited for. Not for use in lockstep."""
        return list(numbers)

    def sum_on_device(self, vector: torch.Tensor) -> torch.Tensor:
        """The sum over the ranks of a few numbers, which may be overwritten. Not for use in lockstep."""
        return vector

    def average_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """All-reduce the parameters' gradients to their mean. One that no rank has stays None."""

    def broadcast_tensors(self, tensors: Sequence[torch.Tensor], source: int = 0) -> None:
        """Overwrite the tensors with those of the rank ``source``."""

    def are_due_in_backward(self) -> bool:
        """Whether backward has yet to run collectives of ours, which a backend's reductions then have to wait for.

        NCCL may hang unless all ranks launch their collectives in one order, across communicators too. A rank
        that skips a layer starts the backend's later than the others do.
        """
        return False
