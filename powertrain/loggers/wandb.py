"""Logs a run to Weights & Biases."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.extras import require
from powertrain.loggers.tracker import Run, Tracker
from powertrain.paths.folders import as_local

if TYPE_CHECKING:
    import numpy as np


class WandbLogger(Tracker):
    """Logs to Weights & Biases, from a background thread. It uses the run's own id, so a resumed run continues there.

    Args:
        project: The W&B project.
        name: The W&B run's display name.
        every_steps: Log the metrics of every n-th update. A loader's results are always logged.
        timeout: At the end, give up on what is still queued after this many seconds without a successful call.
        **options: Passed to ``wandb.init``, such as ``mode`` or ``entity``.
    """

    def __init__(
        self,
        project: str | None = None,
        name: str | None = None,
        *,
        every_steps: int = 10,
        timeout: float = 120.0,
        **options: Any,
    ) -> None:
        super().__init__(every_steps, timeout)
        require("wandb", "wandb", "WandbLogger")
        self.options = {"project": project, "name": name, **options}
        if "dir" in options:
            self.options["dir"] = as_local(options["dir"], "WandbLogger's dir")

    def start(self, runner: RunnerLike) -> None:
        import wandb  # noqa: F401  (an import in another thread could race with a fork)

        super().start(runner)

    def _open(self, run: Run) -> Any:
        import wandb

        client = wandb.init(
            **{"id": run.id, "resume": "allow", "dir": run.logdir, "reinit": "create_new", **self.options}
        )
        # Its own step may not go back, as a run's does after a kill.
        client.define_metric("*", step_metric="step")
        return client

    def _write_scalars(self, client: Any, scalars: dict[str, float], step: int) -> None:
        client.log({**scalars, "step": step})

    def _write_settings(self, client: Any, settings: dict[str, Any], step: int) -> None:
        client.config.update(settings, allow_val_change=True)

    def _write_image(self, client: Any, name: str, image: np.ndarray, step: int) -> None:
        import wandb
        from PIL import Image

        client.log({name: wandb.Image(Image.fromarray(image)), "step": step})

    def _write_file(self, client: Any, path: Path, step: int) -> None:
        client.log_artifact(path, name=re.sub(r"[^\w.-]", "_", f"{client.id}-{path.name}", flags=re.ASCII), type="file")

    def _finish(self, client: Any, error: BaseException | None) -> None:
        client.finish(exit_code=int(error is not None))
