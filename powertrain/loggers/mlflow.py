from __future__ import annotations

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from powertrain.extras import require
from powertrain.loggers.naming import as_path
from powertrain.loggers.tracker import Run, Tracker

if TYPE_CHECKING:
    import numpy as np

    from powertrain.runners.runner import Runner

_TAG = "powertrain.run_id"
_LONGEST_VALUE = 6000


class MLflowLogger(Tracker):
    """Logs to a run of ``experiment``, at ``tracking_uri`` or wherever MLflow is set to. A resume finds it by a tag."""

    def __init__(
        self,
        experiment: str = "Default",
        run_name: str | None = None,
        tracking_uri: str | None = None,
        tags: Mapping[str, str] | None = None,
        every: int = 10,
        timeout: float = 60.0,
    ) -> None:
        super().__init__(every, timeout)
        require("mlflow", "mlflow", "MLflowLogger")
        self.experiment, self.run_name, self.tracking_uri, self.tags = experiment, run_name, tracking_uri, tags

    def start(self, runner: Runner) -> None:
        import mlflow.tracking  # noqa: F401  (an import in another thread could race with a fork)

        super().start(runner)

    def _open(self, run: Run) -> Any:
        from mlflow.tracking import MlflowClient

        client = MlflowClient(self.tracking_uri)
        known = client.get_experiment_by_name(self.experiment)
        experiment = known.experiment_id if known else client.create_experiment(self.experiment)
        for earlier in client.search_runs([experiment], f"tags.`{_TAG}` = '{run.id}'"):
            client.update_run(earlier.info.run_id, status="RUNNING")
            return client, earlier.info.run_id
        tags = {**(self.tags or {}), _TAG: run.id}
        return client, client.create_run(experiment, tags=tags, run_name=self.run_name).info.run_id

    def _write_scalars(self, client: Any, scalars: dict[str, float], step: int) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        client[0].log_batch(client[1], [Metric(as_path(name), value, now, step) for name, value in scalars.items()])

    def _write_settings(self, client: Any, settings: dict[str, Any], step: int) -> None:
        """MLflow refuses to change a parameter, so what a resume has changed becomes a tag."""
        from mlflow.entities import Param, RunTag

        known = client[0].get_run(client[1]).data.params
        texts = {as_path(name): str(value)[:_LONGEST_VALUE] for name, value in settings.items()}
        params = [Param(name, text) for name, text in texts.items() if name not in known]
        tags = [RunTag(f"resumed.{name}", text) for name, text in texts.items() if known.get(name, text) != text]
        client[0].log_batch(client[1], params=params, tags=tags)

    def _write_image(self, client: Any, name: str, image: np.ndarray, step: int) -> None:
        client[0].log_image(client[1], image, f"images/{as_path(name)}-{step}.png")

    def _write_file(self, client: Any, path: Path, step: int) -> None:
        client[0].log_artifact(client[1], os.fspath(path), "files")

    def _finish(self, client: Any, error: BaseException | None) -> None:
        status = "FINISHED" if error is None else "FAILED" if isinstance(error, Exception) else "KILLED"
        client[0].set_terminated(client[1], status)
