from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any, Literal

from torch.optim.lr_scheduler import ReduceLROnPlateau

from powertrain.callbacks.base import CallbackKind, choose
from powertrain.callbacks.watch import MetricWatcher, direction
from powertrain.errors import ConfigError
from powertrain.validation import check_value

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner


def step_scheduler(scheduler: Any) -> None:
    if getattr(scheduler, "last_epoch", 0) > 0:
        scheduler.step()
        return
    with warnings.catch_warnings():
        # Torch checks once that an update came first. A skipped one counts here: the rate follows the step.
        warnings.filterwarnings("ignore", message=r".*`optimizer\.step\(\)`")
        scheduler.step()


class SchedulerCallback(MetricWatcher):
    """Steps the scheduler ``scheduler_key`` (all of them, if None) once a finished epoch or once an update.

    ``ReduceLROnPlateau`` steps after each validation instead, on ``metric_key`` of ``loader_key``.
    """

    kind = CallbackKind.SCHEDULE

    def __init__(
        self,
        *,
        scheduler_key: str | None = None,
        mode: Literal["epoch", "batch"] = "epoch",
        loader_key: str | None = None,
        metric_key: str | None = None,
    ) -> None:
        super().__init__(loader_key, metric_key)
        self.scheduler_key = scheduler_key
        self.mode = check_value("SchedulerCallback's mode", mode, Literal["epoch", "batch"])

    def _schedulers(self, runner: Runner, plateau: bool = False) -> list[Any]:
        chosen = choose(runner.scheduler, self.scheduler_key, "scheduler").values()
        return [scheduler for scheduler in chosen if isinstance(scheduler, ReduceLROnPlateau) == plateau]

    def on_experiment_start(self, runner: Runner) -> None:
        if runner.scheduler is None:
            raise ConfigError(
                "SchedulerCallback has no scheduler. Pass scheduler= to train(), or override get_scheduler."
            )
        for scheduler in self._schedulers(runner, plateau=True):
            _, metric, minimize = self.watched(runner)
            if minimize != (scheduler.mode == "min") and (self.metric_key is None or direction(metric) is not None):
                raise ConfigError(
                    f"ReduceLROnPlateau has mode={scheduler.mode!r}, and would follow {metric!r}. Change its mode, "
                    "or choose its metric with SchedulerCallback(metric_key=...)."
                )

    def on_step_end(self, runner: Runner) -> None:
        if self.mode == "batch":
            for scheduler in self._schedulers(runner):
                step_scheduler(scheduler)

    def on_epoch_end(self, runner: Runner) -> None:
        if self.mode == "epoch" and runner.is_epoch_finished:
            for scheduler in self._schedulers(runner):
                step_scheduler(scheduler)

    def on_validation_end(self, runner: Runner) -> None:
        if runner.is_scheduled_validation:
            for scheduler in self._schedulers(runner, plateau=True):
                scheduler.step(self.score(runner))
