from __future__ import annotations

import warnings
from typing import Any

from powertrain.callbacks.base import CallbackKind, rank_invariant
from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.callbacks.watch import MetricWatcher
from powertrain.distributed.launcher import transport


@rank_invariant
class OptunaPruningCallback(MetricWatcher):
    """Reports each scheduled validation to an Optuna ``trial``. Once pruned, ``run()`` raises ``TrialPruned``.

    The step reported is the epoch, or with ``valid_every_steps`` the update. ``best`` is the best score so far.
    """

    kind = CallbackKind.STOPPING

    def __init__(
        self, trial: Any, loader_key: str | None = None, metric_key: str | None = None, minimize: bool | None = None
    ) -> None:
        super().__init__(loader_key, metric_key, minimize)
        self.trial = trial
        self.best: float | None = None
        self._reports: dict[int, float] = {}
        self._is_pruned = False

    def on_experiment_start(self, runner: RunnerLike) -> None:
        self.best, self._reports, self._is_pruned = None, {}, False
        transport.return_by_reference([self.trial])

    def on_validation_end(self, runner: RunnerLike) -> None:
        if not runner.is_scheduled_validation:
            return
        step, score = runner.step if runner.valid_every_steps else runner.epoch_step, self.score(runner)
        self._reports[step] = score
        self.best = score if self.improves(runner, self.best) else self.best
        if runner.engine.rank == 0:
            self.trial.report(score, step)
        self._is_pruned = runner.engine.broadcast(runner.engine.rank == 0 and self.trial.should_prune())
        if self._is_pruned:
            runner.stop(final=True)

    def on_run_return(self, runner: RunnerLike) -> None:
        import optuna

        with warnings.catch_warnings():  # a worker has reported only to its copy of the study
            warnings.filterwarnings("ignore", message=".*already reported")
            for step, score in self._reports.items() if runner.engine.rank == 0 else ():
                self.trial.report(score, step)
        if self._is_pruned:
            raise optuna.TrialPruned(f"Pruned at step {max(self._reports)}.")

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "reports": dict(self._reports), "is_pruned": self._is_pruned}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self._reports, self._is_pruned = state["best"], dict(state["reports"]), state["is_pruned"]
