"""Catalyst's ``model.*.pth`` files, which its scripts load afterwards. Resuming uses the run's own checkpoints."""

from __future__ import annotations

import json
import logging
import math
import os
from pathlib import Path
from typing import Any

import torch

from powertrain.callbacks.base import CallbackKind, rank_invariant
from powertrain.callbacks.metric_watcher import MetricWatcher
from powertrain.checkpoints.modules import load_module
from powertrain.dl import utils
from powertrain.errors import ConfigError, suggest
from powertrain.paths.folders import any_path, as_local_or_url, copy_file

log = logging.getLogger("powertrain")


def _load_into(runner: Any, path: str | os.PathLike[str]) -> None:
    saved = utils.load_checkpoint(path)
    with runner.engine.full_parameters():
        load_module(runner.engine.workload.model, utils._model_weights(saved), "model")


@rank_invariant
class CheckpointCallback(MetricWatcher):
    """Writes ``model.last.pth``, ``model.best.pth`` and the ``topk`` best as ``model.EPOCH.pth``: plain state dicts."""

    kind = CallbackKind.SAVING

    def __init__(
        self,
        logdir: str | os.PathLike[str] | None = None,
        loader_key: str | None = None,
        metric_key: str | None = None,
        minimize: bool | None = None,
        topk: int = 1,
        mode: str = "model",
        save_last: bool = True,
        save_best: bool = True,
        resume_model: str | None = None,
        resume_runner: str | None = None,
        load_best_on_end: bool = False,
        save_n_best: int | None = None,
    ) -> None:
        if resume_runner is not None:
            raise ConfigError("In place of resume_runner, give the runner a logdir and resume='auto'.")
        super().__init__(loader_key, metric_key, minimize)
        self.logdir = as_local_or_url(logdir, "CheckpointCallback's logdir")
        self.topk = save_n_best or topk
        self.mode = mode
        self.save_last, self.save_best = save_last, save_best
        self.resume_model = as_local_or_url(resume_model, "resume_model")
        self.load_best_on_end = load_best_on_end
        self._kept: list[tuple[float, int]] = []  # scores and epochs, the best first

    def _path(self, runner: Any, label: str | int) -> Path:
        name = f"model.{label:04d}.pth" if isinstance(label, int) else f"model.{label}.pth"
        return any_path(self.logdir or any_path(runner.logdir or ".") / "checkpoints") / name

    def on_experiment_start(self, runner: Any) -> None:
        self._kept = []
        self._has_warned = False
        if self.mode == "runner" and runner.logdir is None:
            raise ConfigError(
                "In place of mode='runner', give the runner a logdir: it then saves all, to resume='auto'."
            )
        if self.resume_model is not None and not runner.is_resumed:
            _load_into(runner, self.resume_model)

    def _score(self, runner: Any) -> float | None:
        """Without a metric the latest is the best."""
        if self.metric_key is None:
            return float(runner.epoch_step)
        loader, metric, _ = self.watched(runner)
        logged = runner.epoch_metrics.get(loader)
        if logged is not None and metric not in logged and not self._has_warned and runner.engine.rank == 0:
            self._has_warned = True
            log.warning(
                "No best model is kept, since %r is never logged for %r. %s", metric, loader, suggest(metric, logged)
            )
        return (logged or {}).get(metric)

    def on_epoch_end(self, runner: Any) -> None:
        if runner.callback_context.is_trial:
            return
        score = self._score(runner)
        epoch = runner.epoch_step
        before = self._kept
        if score is not None and not math.isnan(score) and runner.is_epoch_finished:  # else a resume will finish it
            entries = [*(entry for entry in before if entry[1] != epoch), (score, epoch)]
            sign = 1 if self.metric_key is not None and self.watched(runner)[2] else -1
            self._kept = sorted(entries, key=lambda entry: sign * entry[0])[: self.topk]
        labels: list[str | int] = ["last"] if self.save_last else []
        if (score, epoch) in self._kept:
            labels.append(epoch)
            if self.save_best and self._kept[0][1] == epoch:
                labels.append("best")
        if labels:
            self._write(runner, [self._path(runner, label) for label in labels], before)

    def _write(self, runner: Any, paths: list[Path], before: list[tuple[float, int]]) -> None:
        is_writer = runner.engine.rank == 0
        weights = runner.engine.whole_weights()
        state = {name: w.detach().cpu() if isinstance(w, torch.Tensor) else w for name, w in weights if is_writer}
        if is_writer:
            utils.save_checkpoint(state, paths[0])
            for path in paths[1:]:
                copy_file(paths[0], path)
            for epoch in {epoch for _, epoch in before} - {epoch for _, epoch in self._kept}:
                self._path(runner, epoch).unlink(missing_ok=True)
            storage = [{"logpath": str(self._path(runner, epoch)), "metric": score} for score, epoch in self._kept]
            paths[0].with_name("model.storage.json").write_bytes(json.dumps({"storage": storage}, indent=2).encode())
        runner.engine.barrier()

    def on_experiment_end(self, runner: Any) -> None:
        if self.load_best_on_end and self._kept:
            _load_into(runner, self._path(runner, self._kept[0][1]))

    def state_dict(self) -> dict[str, Any]:
        return {"kept": self._kept}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._kept = list(state["kept"])
