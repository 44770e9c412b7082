"""Catalyst's base classes of callbacks. Their ``order`` becomes a ``CallbackKind``."""

from __future__ import annotations

import enum
import functools
from typing import Any

from powertrain.callbacks import base
from powertrain.callbacks.base import CallbackKind, Handler

_STAGE_EVENTS = {
    "on_experiment_start": ("on_experiment_start", "on_stage_start"),
    "on_experiment_end": ("on_stage_end", "on_experiment_end"),
}


class CallbackOrder(enum.IntEnum):
    """Callbacks with a lower order run first."""

    Internal = internal = 0
    Metric = metric = 10
    MetricAggregation = metric_aggregation = 20
    Backward = backward = 30
    Optimizer = optimizer = 40
    Scheduler = scheduler = Checkpoint = checkpoint = 50
    External = external = 100
    ExternalExtra = external_extra = 120


class ICallback(base.Callback):
    """Adds the two events of a stage. A run has one stage, so they fire with the experiment's."""

    def on_stage_start(self, runner: Any) -> None: ...

    def on_stage_end(self, runner: Any) -> None: ...

    def get_event_handler(self, event: str) -> Handler | None:
        if event not in _STAGE_EVENTS:
            return super().get_event_handler(event)
        own = [
            handler
            for name in _STAGE_EVENTS[event]
            if getattr(handler := getattr(self, name), "__func__", None) is not getattr(ICallback, name)
        ]
        if len(own) < 2:
            return next(iter(own), None)
        users = next((handler for handler in own if not base.is_rank_invariant(handler)), own[0])
        return functools.wraps(users)(lambda runner: [handler(runner) for handler in own])  # type: ignore[return-value]


class Callback(ICallback):
    """The base of a script's own callbacks. ``node`` and ``scope`` are accepted, and ignored."""

    order: int = CallbackOrder.External

    def __init__(self, order: int = CallbackOrder.External, node: Any = None, scope: Any = None) -> None:
        self.order = order

    @property
    def kind(self) -> CallbackKind:  # type: ignore[override]
        """A callback with the order of a metric may compute a loss, so it comes before the sum of losses."""
        if self.order < CallbackOrder.MetricAggregation:
            return CallbackKind.TRANSFORM if self.order < CallbackOrder.Metric else CallbackKind.LOSS
        return CallbackKind.LOSS_SUM if self.order < CallbackOrder.Backward else CallbackKind.USER


class IMetricCallback(Callback):
    def __init__(self) -> None:
        super().__init__(CallbackOrder.Metric)


class ICriterionCallback(IMetricCallback):
    pass


class ISchedulerCallback(Callback):
    def __init__(self) -> None:
        super().__init__(CallbackOrder.Scheduler)


class ICheckpointCallback(Callback):
    def __init__(self) -> None:
        super().__init__(CallbackOrder.Checkpoint)
