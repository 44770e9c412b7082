"""Catalyst's loggers, and its interface for one's own."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from powertrain import output
from powertrain.dl.env_defaults import logs_batches
from powertrain.loggers import base, console, csv, mlflow, tensorboard, wandb
from powertrain.paths.folders import any_path

_NEVER = 2**62


def _period(log_batch_metrics: bool | None) -> int:
    return 1 if logs_batches(log_batch_metrics) else _NEVER


class ILogger(base.Logger):
    def __init__(self, log_batch_metrics: bool = False, log_epoch_metrics: bool = True) -> None:
        self.log_batch_metrics, self.log_epoch_metrics = log_batch_metrics, log_epoch_metrics

    def log_artifact(
        self, tag: str, runner: Any, artifact: Any = None, path_to_artifact: str | None = None, scope: Any = None
    ) -> None: ...

    def flush_log(self) -> None: ...

    def close_log(self) -> None: ...

    def log_file(self, path: Path, runner: Any) -> None:
        self.log_artifact(tag=path.name, runner=runner, path_to_artifact=os.fspath(path))

    def state_dict(self) -> dict[str, Any]:
        self.flush_log()
        return {}

    def close(self) -> None:
        self.flush_log()
        self.close_log()


class ConsoleLogger(console.ConsoleLogger):
    def __init__(self, log_hparams: bool = False) -> None:
        super().__init__(progress_bar=False)
        self.shows_hparams = log_hparams

    def start(self, runner: Any) -> None:
        self.progress_bar = None if runner.shows_progress_bar else False
        super().start(runner)

    def log_hparams(self, hparams: Mapping[str, Any], runner: Any) -> None:
        if self.shows_hparams:
            output.show(f"hparams: {hparams}")


class CSVLogger(csv.CSVLogger):
    def __init__(self, logdir: str | os.PathLike[str], use_logdir_postfix: bool = False) -> None:
        super().__init__(any_path(logdir, "CSVLogger's logdir") / "csv_logger" if use_logdir_postfix else logdir)


class TensorboardLogger(tensorboard.TensorBoardLogger):
    def __init__(
        self,
        logdir: str | os.PathLike[str],
        use_logdir_postfix: bool = False,
        log_batch_metrics: bool | None = None,
        log_epoch_metrics: bool = True,
    ) -> None:
        folder = any_path(logdir, "TensorboardLogger's logdir") / "tensorboard" if use_logdir_postfix else logdir
        super().__init__(folder, every_steps=_period(log_batch_metrics))


class MLflowLogger(mlflow.MLflowLogger):
    def __init__(
        self,
        experiment: str,
        run: str | None = None,
        tracking_uri: str | None = None,
        registry_uri: str | None = None,
        exclude: list[str] | None = None,
        log_batch_metrics: bool | None = None,
        log_epoch_metrics: bool = True,
    ) -> None:
        super().__init__(experiment, run, tracking_uri=tracking_uri, every_steps=_period(log_batch_metrics))
        self.exclude = exclude or []

    def log_hparams(self, hparams: Mapping[str, Any], runner: Any) -> None:
        super().log_hparams({key: value for key, value in hparams.items() if key not in self.exclude}, runner)


class WandbLogger(wandb.WandbLogger):
    def __init__(
        self,
        project: str,
        name: str | None = None,
        entity: str | None = None,
        log_batch_metrics: bool | None = None,
        log_epoch_metrics: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(project, name, every_steps=_period(log_batch_metrics), entity=entity, **options)
