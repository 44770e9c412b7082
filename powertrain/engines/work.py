"""A released import path: the types that a subclass of ``Engine`` handles, under the names of version 0.1."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from powertrain.compute import workload
from powertrain.compute.workload import Forward, Loss, Scalar, StepModule, Workload
from powertrain.compute.workload import MicroBatch as Piece
from powertrain.strategy.stats import StepStats
from powertrain.strategy.stats import StepStatus as Verdict

__all__ = ["Forward", "Loss", "Outcome", "Piece", "Scalar", "Step", "StepModule", "Verdict", "Workload"]


@dataclasses.dataclass
class Step:
    """What ``run_pieces`` takes."""

    pieces: list[Piece]
    samples: int
    piece_count: int
    leader: int = 0
    is_short: bool = False
    prefetch: Callable[[], None] | None = None
    original: workload.Step | None = None

    @classmethod
    def of(cls, step: workload.Step) -> Step:
        return cls(
            step.micro_batches, step.samples, step.micro_batch_count, step.leader, step.is_short, step.prefetch, step
        )

    def renamed(self) -> workload.Step:
        """The runner's own object if nothing has been replaced, since ``discard_step`` knows it by its identity."""
        fields = self.pieces, self.samples, self.piece_count, self.leader, self.is_short, self.prefetch
        is_unchanged = self.original is not None and self.pieces is self.original.micro_batches
        if self.original is not None and is_unchanged and self == Step.of(self.original):
            return self.original
        return workload.Step(*fields)


class Outcome(NamedTuple):
    """What ``reduce_step`` returns."""

    sums: dict[Any, Any]
    verdict: Verdict
    norms: dict[str, float]


# The first part of a key of ``sums``, and the field of ``StepStats`` that it stands for.
_FIELDS = {
    "sum": "metric_sums",
    "count": "metric_weights",
    "loss": "loss_sums",
    "weight": "loss_weights",
    "square": "squared_norms",
    "request": "requests",
}


def to_sums(stats: StepStats) -> dict[Any, Scalar]:
    known = {(kind, key): value for kind, name in _FIELDS.items() for key, value in getattr(stats, name).items()}
    return known | stats.extra


def to_stats(sums: dict[Any, Scalar]) -> StepStats:
    stats = StepStats()
    for key, value in sums.items():
        if isinstance(key, tuple) and len(key) == 2 and key[0] in _FIELDS:
            getattr(stats, _FIELDS[key[0]])[key[1]] = value
        else:
            stats.extra[key] = value
    return stats
