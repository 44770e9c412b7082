"""The numbers that a step's one all-reduce sums."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from powertrain.compute.workload import Scalar
from powertrain.distributed.collectives import Collectives


def _of_replica(kind: str) -> Any:
    """Ranks that share a copy of the model compute the same numbers from the same samples, so one of them counts."""
    return dataclasses.field(default_factory=dict, metadata={"kind": kind, "on_every_rank": False})


def _of_rank(kind: str) -> Any:
    return dataclasses.field(default_factory=dict, metadata={"kind": kind, "on_every_rank": True})


Flag = Literal[
    "objects changed",  # the user's code has changed layers or optimizers within the step
    "buffers resized",
    "batchnorm irregular",  # a layer was not called exactly once in each micro-batch
    "weights written",  # by the user's code, to a sharded model
    "gradient hooks",  # the user has some, on a sharded model
]


@dataclasses.dataclass(slots=True)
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
        extra: For a strategy's own use.
    """

    metric_sums: dict[Any, Scalar] = _of_replica("sum")
    metric_weights: dict[Any, Scalar] = _of_replica("count")
    loss_sums: dict[str, Scalar] = _of_replica("loss")
    loss_weights: dict[str, Scalar] = _of_replica("weight")
    seeds: dict[Literal["update"], Scalar] = _of_replica("seed")
    squared_norms: dict[str, Scalar] = _of_rank("square")
    requests: dict[str, Scalar] = _of_rank("request")
    flags: dict[Flag, Scalar] = _of_rank("flag")
    unused: dict[int, Scalar] = _of_rank("unused")
    hooked: dict[int, Scalar] = _of_rank("hooked")
    without_gradient: dict[str, Scalar] = _of_rank("no gradient")
    extra: dict[Any, Scalar] = _of_rank("extra")

    def all_reduce(self, world: Collectives, is_replica_leader: bool) -> StepStats:
        """The sums over all ranks, as floats. It takes one collective, and one read of the device."""
        if world.size == 1 and self._is_on_host():
            return self
        return StepStats.unflatten(world.sum_by_name(self.flatten(is_replica_leader)))

    def weighted_metrics(self) -> dict[Any, tuple[float, float]]:
        """After ``all_reduce``: the sum and the weight of each metric that has any weight."""
        sums = self.metric_sums
        return {name: (float(sums[name]), float(weight)) for name, weight in self.metric_weights.items() if weight}

    def _is_on_host(self) -> bool:
        tables = self.metric_sums, self.metric_weights, self.loss_sums, self.loss_weights, self.squared_norms
        values = itertools.chain(self.flags.values(), self.extra.values(), *map(dict.values, tables))
        return set(map(type, values)) <= {float}

    def flatten(self, is_replica_leader: bool = True) -> dict[Any, Scalar]:
        return {
            (kind, key): value
            for name, kind, on_every_rank in _FIELDS
            if on_every_rank or is_replica_leader
            for key, value in getattr(self, name).items()
        }

    @classmethod
    def unflatten(cls, values: Mapping[Any, Scalar]) -> StepStats:
        stats = cls()
        for key, value in values.items():
            if type(key) is tuple and len(key) == 2 and key[0] in _FIELD_OF_KIND:
                getattr(stats, _FIELD_OF_KIND[key[0]])[key[1]] = value
            else:
                stats.extra[key] = value
        return stats


_FIELDS = [(f.name, f.metadata["kind"], f.metadata["on_every_rank"]) for f in dataclasses.fields(StepStats)]
_FIELD_OF_KIND = {kind: name for name, kind, _ in _FIELDS}

StepStatus = Literal[
    "update",  # the gradients are ready for the optimizers
    "manual",  # the user's own code has made the updates
    "empty",  # the whole batch had loss weight zero
    "overflow",  # the loss scale was too high, and has been lowered
    "nonfinite loss",
    "nonfinite gradient",
]


class StepResult(NamedTuple):
    """What all ranks agree on after a step's all-reduce."""

    totals: StepStats
    status: StepStatus
    norms: dict[str, float]  # of each loss's gradient, before clipping
