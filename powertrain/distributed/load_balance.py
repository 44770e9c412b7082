"""Gives each rank as many of a step's micro-batches as it can do in the same time as the others."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import NamedTuple

_SMOOTHING = 0.3  # the weight of the latest step's times
_MAX_RATIO = 8.0  # of two ranks' speeds. In exact mode a rank holds so many gradients at a time.


class Share(NamedTuple):
    """One micro-batch that a rank runs."""

    position: int  # in the global batch
    round_sizes: tuple[int, ...]  # how many each rank has in its round, which are consecutive in the order of the ranks


class LoadBalancer:
    """All ranks give it the same times at the same step, and so get the same plans.

    Attributes:
        costs: Each rank's seconds for a sample, once they are measured.
    """

    def __init__(self, ranks: int) -> None:
        self.costs: list[float] = []
        self._ranks = ranks

    def record(self, costs: Sequence[float]) -> None:
        """A step's seconds for a sample, by rank."""
        if min(costs) > 0:
            self.costs = [old + _SMOOTHING * (new - old) for old, new in zip(self.costs or costs, costs)]

    def counts(self, micro_batches: int) -> list[int]:
        """For each rank, so that the last to finish does so soonest. Each gets one, by which it is measured."""
        costs = [min(cost, _MAX_RATIO * min(self.costs)) for cost in self.costs] or [1.0] * self._ranks
        counts = [1] * self._ranks
        ends = sorted((2 * cost, rank) for rank, cost in enumerate(costs))  # with one more
        for _ in range(micro_batches - self._ranks):
            end, rank = ends[0]
            counts[rank] += 1
            heapq.heapreplace(ends, (end + costs[rank], rank))
        return counts

    def assign(self, micro_batches: int, rank: int) -> list[Share]:
        """One rank's, of at least as many as there are ranks. They come in rounds, in each of which all have some."""
        counts = self.counts(micro_batches)
        rounds, first, shares = min(counts), 0, []
        for number in range(rounds):
            sizes = tuple(count * (number + 1) // rounds - count * number // rounds for count in counts)
            start = first + sum(sizes[:rank])
            shares += [Share(position, sizes) for position in range(start, start + sizes[rank])]
            first += sum(sizes)
        return shares
