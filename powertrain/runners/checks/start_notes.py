"""Defaults and likely mistakes that a run points out at its start."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from powertrain.callbacks.base import listed
from powertrain.callbacks.checkpoint import CheckpointCallback
from powertrain.callbacks.metric_watcher import MetricWatcher
from powertrain.callbacks.stopping import EarlyStoppingCallback
from powertrain.compute.workload import Workload
from powertrain.loader_names import is_trained_on
from powertrain.runners.checks.unused_names import notes_on_unused_names
from powertrain.runners.events import EVENTS
from powertrain.runners.modes import overruled_parts

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner


def describe_best(runner: Runner, callbacks: Sequence[object]) -> list[str]:
    """For the opening line: what the best checkpoint and early stopping follow, where the run has chosen that."""
    if list(runner.loaders) == ["train", "valid"]:
        return []
    facts = []
    for callback in callbacks:
        if not isinstance(callback, MetricWatcher) or callback.loader_key is not None:
            continue
        if isinstance(callback, (CheckpointCallback, EarlyStoppingCallback)) or callback.metric_key is not None:
            loader, metric, minimize = callback.watched(runner)
            name = callback.name if isinstance(callback, CheckpointCallback) else type(callback).__name__
            facts.append(f"{name}: {'lowest' if minimize else 'highest'} {metric} on valid_loader={loader!r}")
    return facts


def notes_on_mistakes(runner: Runner, workload: Workload, callbacks: Sequence[object]) -> list[str]:
    others = [*callbacks, *listed(runner.loggers), *listed(runner.model)]
    notes = notes_on_unused_names(runner, others) + _notes_on_arguments([runner, *callbacks])
    if any(map(is_trained_on, runner.loaders)):
        notes += [
            f"The model's part {name!r} is in eval mode and in no optimizer, but training puts it in train mode, as "
            "model.train() does. To keep it in eval mode, freeze it with requires_grad_(False); else call its train()."
            for name in overruled_parts(workload)
        ]
    return notes


def _notes_on_arguments(listeners: Sequence[object]) -> list[str]:
    """Some of our events have another trainer's name, and other arguments. The first call may be hours away."""
    notes = []
    for listener, event in itertools.product(listeners, EVENTS):
        handler = getattr(listener, event)
        if inspect.isfunction(getattr(handler, "__func__", handler)):
            try:
                inspect.signature(handler, follow_wrapped=False).bind(None)
            except TypeError:
                notes.append(f"{type(listener).__name__}.{event} will fail when called. Write {event}(self, runner).")
    return notes
