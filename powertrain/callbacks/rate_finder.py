"""The learning rate range test."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from powertrain import output
from powertrain.callbacks.base import Callback, CallbackKind, choose, rank_invariant
from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.errors import ConfigError, suggest
from powertrain.validation import Count, Positive, check_value

_SMOOTHING = 0.9
_DIVERGED = 3.0  # a rise above the lowest loss by this many times the first


@rank_invariant
class LearningRateFinderCallback(Callback):
    """Turns the run into a range test: the learning rate grows by a constant factor a step, until the loss explodes.

    Afterwards ``rates`` and ``losses`` hold the curve, which the loggers get as a picture, and ``suggestion`` the
    rate at which the loss fell fastest. The sweep ruins the weights, so build the model anew to train it.

    Args:
        start: The first learning rate.
        end: The last one.
        steps: The number of updates from ``start`` to ``end``, unless the run is shorter.
        metric_key: The name of the loss in ``batch_metrics``.
        optimizer_key: Which optimizer's rate to set, if the runner has a dict of several. By default, all.
    """

    kind = CallbackKind.SCHEDULE

    def __init__(
        self,
        start: float = 1e-7,
        end: float = 10.0,
        *,
        steps: int = 100,
        metric_key: str = "loss",
        optimizer_key: str | None = None,
    ) -> None:
        self.start = check_value("start", start, Positive)
        self.end = check_value("end", end, Positive)
        self.steps = check_value("steps", steps, Count)
        self.metric_key = metric_key
        self.optimizer_key = optimizer_key
        self.rates: list[float] = []
        self.losses: list[float] = []
        self.suggestion: float | None = None

    def on_experiment_start(self, runner: RunnerLike) -> None:
        self.rates, self.losses = [], []
        self.suggestion = None
        self._steps = min(self.steps, runner.total_steps or self.steps)

    def _rate(self, step: int) -> float:
        return self.start * (self.end / self.start) ** min(1.0, step / max(1, self._steps - 1))

    def on_batch_start(self, runner: RunnerLike) -> None:
        if not runner.is_train_loader:
            return
        for optimizer in choose(runner.optimizer, self.optimizer_key, "optimizer").values():
            for group in optimizer.param_groups:
                group["lr"] = self._rate(runner.step)
        if runner.step + 1 >= self._steps or self._has_diverged():
            runner.stop(final=True)

    def on_step_end(self, runner: RunnerLike) -> None:
        if self.metric_key not in runner.batch_metrics:
            known = suggest(self.metric_key, runner.batch_metrics)
            raise ConfigError(f"LearningRateFinderCallback follows {self.metric_key!r}, which is not logged. {known}")
        self.rates.append(self._rate(runner.step - 1))
        self.losses.append(runner.batch_metrics[self.metric_key])

    def _smoothed(self) -> np.ndarray:
        losses = np.array(list(itertools.takewhile(math.isfinite, self.losses)))
        weights = _SMOOTHING ** np.arange(len(losses))
        return np.convolve(losses, weights)[: len(losses)] / weights.cumsum() if len(losses) else losses

    def _has_diverged(self) -> bool:
        if not all(map(math.isfinite, self.losses)):
            return True
        curve = self._smoothed()
        return len(curve) > 1 and bool(curve[-1] > curve.min() + _DIVERGED * abs(curve[0]))

    def on_experiment_end(self, runner: RunnerLike) -> None:
        curve = self._smoothed()
        # The first means are over too few batches to tell a slope from noise.
        first = len(curve) // 10
        lowest = int(curve.argmin()) if len(curve) else 0
        if lowest - first >= 2:
            self.suggestion = self.rates[first + int(np.gradient(curve[first : lowest + 1]).argmin())]
        if runner.verbose and runner.engine.rank == 0:
            found = f"The loss fell fastest at the rate {self.suggestion or 0:.2g}."
            output.show(found if self.suggestion else "The loss did not fall. Sweep other rates, or more steps.")
        if runner.callback_context.loggers:
            runner.log_image("learning_rate_sweep", self._figure(curve))

    def _figure(self, curve: np.ndarray) -> Any:
        from matplotlib.figure import Figure

        figure = Figure(layout="constrained")
        axes = figure.subplots()
        axes.semilogx(self.rates[: len(curve)], curve)
        axes.set(xlabel="learning rate", ylabel="smoothed loss")
        if self.suggestion:
            axes.axvline(self.suggestion, linestyle="--", color="gray")
        return figure

    def state_dict(self) -> dict[str, Any]:
        return {"rates": list(self.rates), "losses": list(self.losses)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rates, self.losses = list(state["rates"]), list(state["losses"])
