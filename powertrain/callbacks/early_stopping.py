from __future__ import annotations

from typing import Any

from powertrain.callbacks.base import CallbackKind, rank_invariant
from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.callbacks.watch import MetricWatcher
from powertrain.loader_names import is_trained_on
from powertrain.validation import Count, check_value


@rank_invariant
class EarlyStoppingCallback(MetricWatcher):
    """Ends the run for good after ``patience`` validations that gain no more than ``min_delta``."""

    kind = CallbackKind.STOPPING

    def __init__(
        self,
        patience: int,
        loader_key: str | None = None,
        metric_key: str | None = None,
        minimize: bool | None = None,
        *,
        min_delta: float = 0.0,
    ) -> None:
        super().__init__(loader_key, metric_key, minimize)
        self.patience = check_value("patience", patience, Count)
        self.min_delta = check_value("min_delta", min_delta, float)
        self.best: float | None = None
        self.waited = 0
        self._loader: str | None = None
        self._loader_of_format_1: str | None = None

    def on_experiment_start(self, runner: RunnerLike) -> None:
        self.best, self.waited = None, 0
        self._loader = self._loader_of_format_1 = self.watched(runner)[0]
        if not (self.loader_key or runner.valid_loader or "valid" in runner.loaders):  # it was the first evaluated
            self._loader_of_format_1 = next((key for key in runner.loaders if not is_trained_on(key)), self._loader)

    def on_validation_end(self, runner: RunnerLike) -> None:
        improved = self.improves(runner, self.best, self.min_delta)
        if not runner.is_scheduled_validation:  # an unbroken run would not have made it
            return
        self.best, self.waited = (self.score(runner), 0) if improved else (self.best, self.waited + 1)
        if self.waited >= self.patience:
            runner.stop(final=True)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "waited": self.waited, "loader": self._loader}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The best score on another loader is none to beat."""
        if self._loader in (None, state.get("loader", self._loader_of_format_1)):
            self.best, self.waited = state["best"], state["waited"]
