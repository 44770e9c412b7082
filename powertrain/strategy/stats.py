"""The numbers that a step's one all-reduce sums."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

from powertrain.compute.workload import Scalar
from powertrain.distributed.collectives import Collectives

_SUMMED_OVER_MICRO_BATCHES = ("metric_sums", "metric_weights", "loss_sums", "loss_weights")
# Ranks that share a copy of the model compute these from the same samples, so only one of them counts.
_PER_REPLICA = {*_SUMMED_OVER_MICRO_BATCHES, "seeds"}

Flag = Literal[
    "objects changed",  # the user's code has changed layers or optimizers within the step
    "buffers resized",
    "batchnorm irregular",  # a layer was not called exactly once in each micro-batch
    "weights written",  # by the user's code, to a sharded model
    "gradient hooks",  # the user has some, on a sharded model
    "may defer",  # this rank can go on without the step's numbers
]


@dataclass(slots=True)
class StepStats:
    """One rank's numbers or, after ``all_reduce``, their sums over the ranks. A missing key counts as 0.

    Attributes:
        metric_sums: Each metric's values times their weights.
        metric_weights: Those weights.
        loss_sums: Each loss's values times their loss weights.
        loss_weights: Those weights: sample or token counts.
        seeds: The seed of the global batch's first micro-batch, where replicas must draw the same noise in the update.
        squared_norms: Of each loss's gradient.
        requests: What callbacks have asked for, such as ``"stop"``.
        flags: Rare conditions that all ranks have to act on together.
        unused: The parameters that no sample has reached, by their index in ``context.parameters``.
        hooked: The parameters that have gradient hooks, by that index.
        without_gradient: The names of a pipeline stage's trainable parameters that have no gradient.
        extra: For a strategy's own use. Keys that start with ``loader/`` are the data pipeline's.
        terms: In exact mode, each micro-batch's own part of the first four, by its index, the field and the key.
    """

    metric_sums: dict[Any, Scalar] = field(default_factory=dict)
    metric_weights: dict[Any, Scalar] = field(default_factory=dict)
    loss_sums: dict[str, Scalar] = field(default_factory=dict)
    loss_weights: dict[str, Scalar] = field(default_factory=dict)
    seeds: dict[Literal["update"], Scalar] = field(default_factory=dict)
    squared_norms: dict[str, Scalar] = field(default_factory=dict)
    requests: dict[str, Scalar] = field(default_factory=dict)
    flags: dict[Flag, Scalar] = field(default_factory=dict)
    unused: dict[int, Scalar] = field(default_factory=dict)
    hooked: dict[int, Scalar] = field(default_factory=dict)
    without_gradient: dict[str, Scalar] = field(default_factory=dict)
    extra: dict[Any, Scalar] = field(default_factory=dict)
    terms: dict[tuple[int, str, Any], Scalar] = field(default_factory=dict)

    def all_reduce(self, world: Collectives, is_replica_leader: bool) -> StepStats:
        """The sums over all ranks, as floats. It takes one collective, and one read of the device."""
        if world.size == 1 and not self.terms and self._is_on_host():
            return self
        totals = StepStats.unflatten(world.sum_by_name(self.flatten(is_replica_leader)))
        for (_, name, key), value in sorted(totals.terms.items(), key=lambda term: term[0][0]):
            table = getattr(totals, name)
            table[key] = table.get(key, 0.0) + value
        totals.terms = {}
        return totals

    def set_aside(self, index: int) -> None:
        """Keep what the micro-batch ``index`` has added apart, so that ``all_reduce`` can sum in the order of those."""
        for name in _SUMMED_OVER_MICRO_BATCHES:
            table = getattr(self, name)
            for key, value in table.items():  # a padding micro-batch repeats an index, and adds zeros
                self.terms[index, name, key] = self.terms.get((index, name, key), 0.0) + value
            table.clear()

    def weighted_metrics(self) -> dict[Any, tuple[float, float]]:
        """After ``all_reduce``: the sum and the weight of each metric that has any weight."""
        sums = self.metric_sums
        return {name: (float(sums[name]), float(weight)) for name, weight in self.metric_weights.items() if weight}

    def _is_on_host(self) -> bool:
        tables = self.metric_sums, self.metric_weights, self.loss_sums, self.loss_weights, self.squared_norms
        values = itertools.chain(self.flags.values(), self.extra.values(), *map(dict.values, tables))
        return set(map(type, values)) <= {float}

    def flatten(self, is_replica_leader: bool = True) -> dict[Any, Scalar]:
        """The numbers under keys ``(field, key)``."""
        names = _FIELDS if is_replica_leader else [name for name in _FIELDS if name not in _PER_REPLICA]
        return {(name, key): value for name in names for key, value in getattr(self, name).items()}

    @classmethod
    def unflatten(cls, values: Mapping[Any, Scalar]) -> StepStats:
        """Keys of no field are left out."""
        stats = cls()
        for (name, key), value in values.items():
            if name in _FIELDS:
                getattr(stats, name)[key] = value
        return stats


_FIELDS = [one.name for one in fields(StepStats)]

StepStatus = Literal[
    "update",  # the gradients are ready for the optimizers
    "manual",  # the user's own code has made the updates
    "empty",  # the whole batch had loss weight zero
    "overflow",  # the loss scale was too high, and has been lowered
    "nonfinite loss",
    "nonfinite gradient",
    "deferred",  # the device decides, and the host hears of it later
]


def status_of(totals: StepStats, norms: Mapping[str, float]) -> StepStatus:
    """``norms`` has the gradient norm of each loss that has any weight."""
    if not all(math.isfinite(totals.loss_sums[name]) for name in norms):
        return "nonfinite loss"
    if not all(map(math.isfinite, norms.values())):
        return "nonfinite gradient"
    return "update" if norms else "empty"


class StepResult(NamedTuple):
    """What all ranks agree on after a step's all-reduce."""

    totals: StepStats
    status: StepStatus
    norms: dict[str, float]  # of each loss's gradient, before clipping
