"""Logs a run to TensorBoard."""

from __future__ import annotations

import logging
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.errors import ConfigError
from powertrain.extras import require
from powertrain.loggers.tracker import Run, Tracker
from powertrain.paths import working_folder
from powertrain.paths.folders import as_local_or_url

if TYPE_CHECKING:
    import numpy as np


log = logging.getLogger("powertrain")


class TensorBoardLogger(Tracker):
    """Writes TensorBoard events, from a background thread.

    Args:
        logdir: The folder for the events, and for logged files under ``files``. By default ``tensorboard`` in the
            runner's logdir.
        every_steps: Log the metrics of every n-th update. A loader's results are always logged.
        timeout: At the end, give up on what is still queued after this many seconds without a successful call.
    """

    def __init__(
        self, logdir: str | os.PathLike[str] | None = None, *, every_steps: int = 10, timeout: float = 60.0
    ) -> None:
        super().__init__(every_steps, timeout)
        require("tensorboard", "tensorboard", "TensorBoardLogger")
        self.logdir = as_local_or_url(logdir, "TensorBoardLogger's logdir")

    def start(self, runner: RunnerLike) -> None:
        if self.logdir is None and runner.logdir is None:
            raise ConfigError("TensorBoardLogger has nowhere to write. Give it or the runner a logdir.")
        from torch.utils import tensorboard  # noqa: F401  (an import in another thread could race with a fork)

        self._folder = working_folder.of(self.logdir) if self.logdir else None
        super().start(runner)

    def _open(self, run: Run) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        folder = self._folder or Path(run.logdir or "") / "tensorboard"
        # TensorBoard then hides what a killed run had logged after its checkpoint.
        return SummaryWriter(os.fspath(folder), purge_step=run.step + 1 if run.is_resumed else 0)

    def _write_scalars(self, client: Any, scalars: dict[str, float], step: int) -> None:
        _restore_folder(client)
        for name, value in scalars.items():
            client.add_scalar(name, value, step)

    def _write_settings(self, client: Any, settings: dict[str, Any], step: int) -> None:
        from torch.utils.tensorboard.summary import hparams

        for summary in hparams(settings, {}):  # add_hparams would start a run of their own
            client.file_writer.add_summary(summary)

    def _write_image(self, client: Any, name: str, image: np.ndarray, step: int) -> None:
        _restore_folder(client)
        client.add_image(name, image, step, dataformats="HWC")

    def _write_file(self, client: Any, path: Path, step: int) -> None:
        folder = Path(client.log_dir) / "files"
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / path.name)

    def _flush(self, client: Any) -> None:
        client.flush()

    def _finish(self, client: Any, error: BaseException | None) -> None:
        client.close()


def _restore_folder(client: Any) -> None:
    """The writer's thread opens its file anew for each event, and ends for good if the folder is gone."""
    if not os.path.isdir(client.log_dir):
        os.makedirs(client.log_dir, exist_ok=True)
        log.warning("%s has been deleted or moved during the run, and lacks the earlier events.", client.log_dir)
