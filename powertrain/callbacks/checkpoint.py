from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

from powertrain.callbacks.base import CallbackKind
from powertrain.callbacks.watch import MetricWatcher
from powertrain.checkpoints.layout import locate
from powertrain.checkpoints.reader import Checkpoint
from powertrain.errors import ConfigError

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner


class CheckpointCallback(MetricWatcher):
    """Keeps the best checkpoint by one metric in ``logdir/checkpoints/<name>``.

    A run with a ``logdir`` has one for ``valid_metric`` without being asked, and writes ``last`` itself.
    """

    kind = CallbackKind.SAVING

    def __init__(
        self,
        loader_key: str | None = None,
        metric_key: str | None = None,
        minimize: bool | None = None,
        name: str = "best",
    ) -> None:
        super().__init__(loader_key, metric_key, minimize)
        if name == "last" or not re.fullmatch(r"\w[\w.-]*", name):
            raise ConfigError(f"A checkpoint's name is a plain folder name other than 'last', not {name!r}.")
        self.name = name
        self.best: float | None = None

    def _folder(self, runner: Runner) -> Path:
        if runner.logdir is None:
            raise ConfigError("CheckpointCallback has nowhere to write. Set logdir.")
        return Path(runner.logdir) / "checkpoints" / self.name

    def on_experiment_start(self, runner: Runner) -> None:
        # The score to beat is that of the checkpoint on disk, which may be newer than the one resumed.
        folder, best = self._folder(runner), None
        if runner.engine.rank == 0 and locate(folder):
            loader, metric, _ = self.watched(runner)
            best = Checkpoint(folder).read("progress")["last_metrics"].get(loader, {}).get(metric)
        self.best = runner.engine.broadcast(best)

    def on_validation_end(self, runner: Runner) -> None:
        loader, metric, _ = self.watched(runner)
        is_asked_for = self.metric_key or runner.valid_metric
        if not is_asked_for and metric not in runner.epoch_metrics.get(loader, {}):
            return  # a GAN, say, has no one loss
        if self.improves(runner, self.best):
            self.best = self.score(runner)
            runner.save_checkpoint(self._folder(runner))
