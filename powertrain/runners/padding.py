"""Undoes what ``handle_batch`` counted or collected while it ran a filler."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from powertrain.compute.workload import Workload
from powertrain.runners.checks.snapshot import Snapshot

_LARGEST_ARRAY = 1_000_000
_OF_THE_MICRO_BATCH = ("batch", "batch_metrics")


def snapshot_for_filler(listeners: Iterable[Any], work: Workload) -> Snapshot:
    """Of the runner, the callbacks, and the model's modules without weights, such as torchmetrics' objects.

    The other modules are the engine's to look after until backward has run.
    """
    modules = list(work.module.modules())
    counters = list(_without_weights(work.module))
    left_alone = set(modules).difference(inner for counter in counters for inner in counter.modules())
    snapshot = Snapshot(_LARGEST_ARRAY, left_alone=[*left_alone, *work.optimizers.values()])
    for listener in listeners:
        snapshot.add(listener, _OF_THE_MICRO_BATCH)
    for counter in counters:
        snapshot.note(counter)
    return snapshot


def _without_weights(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if next(child.parameters(), None) is not None:
            yield from _without_weights(child)
        elif not any(isinstance(inner, nn.modules.batchnorm._NormBase) for inner in child.modules()):
            yield child
