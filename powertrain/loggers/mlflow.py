"""Logs a run to MLflow."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.extras import require
from powertrain.loggers.call_queue import Row
from powertrain.loggers.naming import as_path
from powertrain.loggers.tracker import Run, Tracker

if TYPE_CHECKING:
    import numpy as np


_TAG = "powertrain.run_id"
_LONGEST_VALUE = 6000


class _Session(NamedTuple):
    api: Any
    run_id: str


class MLflowLogger(Tracker):
    """Logs to MLflow, from a background thread. A resumed run finds its MLflow run again by a tag.

    Args:
        experiment: The experiment's name. It is created if there is none.
        run_name: By default, the name of the ``logdir``, or else the start of the run's id.
        tracking_uri: By default, the one that MLflow is set to.
        tags: Tags for a new MLflow run.
        every_steps: Log the metrics of every n-th update. A loader's results are always logged.
        timeout: At the end, give up on what is still queued after this many seconds without a successful call.
    """

    _batch_size = 1000  # MLflow's limit for one request

    def __init__(
        self,
        experiment: str = "Default",
        run_name: str | None = None,
        *,
        tracking_uri: str | None = None,
        tags: Mapping[str, str] | None = None,
        every_steps: int = 10,
        timeout: float = 60.0,
    ) -> None:
        super().__init__(every_steps, timeout)
        require("mlflow", "mlflow", "MLflowLogger")
        self.experiment = experiment
        self.run_name = run_name
        self.tracking_uri = tracking_uri
        self.tags = tags

    def start(self, runner: RunnerLike) -> None:
        import mlflow.tracking  # noqa: F401  (an import in another thread could race with a fork)

        super().start(runner)

    def _open(self, run: Run) -> _Session:
        from mlflow.tracking import MlflowClient

        client = MlflowClient(self.tracking_uri)
        known = client.get_experiment_by_name(self.experiment)
        experiment = known.experiment_id if known else client.create_experiment(self.experiment)
        if earlier := client.search_runs([experiment], f"tags.`{_TAG}` = '{run.id}'"):
            client.update_run(earlier[0].info.run_id, status="RUNNING")
            return _Session(client, earlier[0].info.run_id)
        tags = {**(self.tags or {}), _TAG: run.id}
        # MLflow would draw a name from Python's generator, which the run has seeded and is using.
        name = self.run_name or (run.logdir and run.logdir.name) or run.id[:8]
        return _Session(client, client.create_run(experiment, tags=tags, run_name=name).info.run_id)

    def _write_rows(self, client: _Session, rows: list[Row]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(as_path(name), value, int(row.time * 1000), row.step)
            for row in rows
            for name, value in row.scalars.items()
        ]
        client.api.log_batch(client.run_id, metrics)

    def _write_settings(self, client: _Session, settings: dict[str, Any], step: int) -> None:
        """MLflow refuses to change a parameter, so what a resume has changed becomes a tag."""
        from mlflow.entities import Param, RunTag

        known = client.api.get_run(client.run_id).data.params
        texts = {as_path(name): str(value)[:_LONGEST_VALUE] for name, value in settings.items()}
        params = [Param(name, text) for name, text in texts.items() if name not in known]
        tags = [RunTag(f"resumed.{name}", text) for name, text in texts.items() if known.get(name, text) != text]
        client.api.log_batch(client.run_id, params=params, tags=tags)

    def _write_image(self, client: _Session, name: str, image: np.ndarray, step: int) -> None:
        client.api.log_image(client.run_id, image, f"images/{as_path(name)}-{step}.png")

    def _write_file(self, client: _Session, path: Path, step: int) -> None:
        client.api.log_artifact(client.run_id, os.fspath(path), "files")

    def _finish(self, client: _Session, error: BaseException | None) -> None:
        status = "FINISHED"
        if error is not None:
            status = "FAILED" if isinstance(error, Exception) else "KILLED"
        client.api.set_terminated(client.run_id, status)
