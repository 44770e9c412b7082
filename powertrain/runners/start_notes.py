"""Defaults and slips that a run points out at its start."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from powertrain.callbacks.checkpoint import CheckpointCallback
from powertrain.callbacks.early_stopping import EarlyStoppingCallback
from powertrain.engines.work import Workload

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner


def describe_best(runner: Runner, callbacks: Sequence[object]) -> list[str]:
    """For the opening line: what the best checkpoint and early stopping follow, where the run has chosen that."""
    if list(runner.loaders) == ["train", "valid"]:
        return []
    facts = []
    for callback in callbacks:
        if isinstance(callback, (CheckpointCallback, EarlyStoppingCallback)) and callback.loader_key is None:
            loader, metric, minimize = callback.watched(runner)
            name = callback.name if isinstance(callback, CheckpointCallback) else "early stopping"
            facts.append(f"{name}: {'lowest' if minimize else 'highest'} {metric} on valid_loader={loader!r}")
    return facts


def notes_on_slips(runner: Runner, work: Workload, callbacks: Sequence[object]) -> list[str]:
    return []
