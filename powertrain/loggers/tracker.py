"""The base class of loggers for experiment trackers, whose client may be slow or down."""

from __future__ import annotations

import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.loggers.base import Logger, Scope, may_come_late
from powertrain.loggers.call_queue import STEP_METRICS, CallQueue, Row
from powertrain.loggers.naming import settings_of
from powertrain.paths import working_folder
from powertrain.validation import Count, Positive, check_value

_PICTURES_IN_MEMORY = 100  # more of them wait on the disk


class Run(NamedTuple):
    """What a tracker needs to find its own record of a run."""

    id: str
    logdir: Path | None
    step: int
    is_resumed: bool


class Tracker(Logger):
    """Logs a loader's results as ``LOADER/NAME`` and a step's as ``LOADER_step/NAME``, against the update count."""

    _batch_size = 1  # the most scalars for which `_write_rows` gets several rows

    def __init__(self, every_steps: int, timeout: float) -> None:
        self.every_steps = check_value("every_steps", every_steps, Count)
        self.timeout = check_value("timeout", timeout, Positive)
        self._queue: CallQueue | None = None
        self._runner: RunnerLike | None = None

    # These run in the tracker's thread. What `_open` returns is the others' first argument.

    def _open(self, run: Run) -> Any:
        raise NotImplementedError

    def _write_scalars(self, client: Any, scalars: dict[str, float], step: int) -> None:
        raise NotImplementedError

    def _write_rows(self, client: Any, rows: list[Row]) -> None:
        for row in rows:
            self._write_scalars(client, row.scalars, row.step)

    def _write_settings(self, client: Any, settings: dict[str, Any], step: int) -> None:
        raise NotImplementedError

    def _write_image(self, client: Any, name: str, image: np.ndarray, step: int) -> None:
        raise NotImplementedError

    def _write_file(self, client: Any, path: Path, step: int) -> None:
        raise NotImplementedError

    def _flush(self, client: Any) -> None: ...

    def _finish(self, client: Any, error: BaseException | None) -> None:
        raise NotImplementedError

    def start(self, runner: RunnerLike) -> None:
        logdir = None if runner.logdir is None else working_folder.of(runner.logdir)
        run = Run(runner.run_id, logdir, runner.step, runner.is_resumed)
        self._queue = CallQueue(type(self).__name__, lambda: self._open(run), self._write_rows, self._batch_size)
        self._runner = runner

    def _send(self, kind: str, write: Callable[..., None], *arguments: Any) -> None:
        if self._queue is not None:
            self._queue.send(kind, lambda client: write(client, *arguments))

    @may_come_late
    def log_metrics(self, metrics: Mapping[str, Any], scope: Scope, runner: RunnerLike) -> None:
        if scope == "batch" and (not runner.is_train_loader or runner.step % self.every_steps):
            return
        group = {"batch": f"{runner.loader_key}_step", "loader": runner.loader_key, "epoch": "_epoch_"}[scope]
        values = metrics.get(group, {}) if scope == "epoch" else metrics
        scalars = {f"{group}/{name}": float(value) for name, value in values.items() if _is_scalar(value)}
        if scope == "epoch":
            scalars["epoch"] = runner.epoch_step
        if self._queue is not None:
            self._queue.send(STEP_METRICS if scope == "batch" else "results", Row(scalars, runner.step, time.time()))

    def log_hparams(self, hparams: Mapping[str, Any], runner: RunnerLike) -> None:
        self._send("settings", self._write_settings, settings_of(hparams, runner), runner.step)

    def log_image(self, name: str, image: np.ndarray, runner: RunnerLike) -> None:
        if self._queue is None or self._queue.waiting("pictures") < _PICTURES_IN_MEMORY:
            self._send("pictures", self._write_image, name, image, runner.step)
            return
        self._send_from_disk(
            "pictures",
            lambda folder: _saved_array(folder / "picture.npy", image),
            lambda client, path, step: self._write_image(client, name, np.load(path), step),
            runner.step,
        )

    def log_file(self, path: Path, runner: RunnerLike) -> None:
        self._send_from_disk("files", lambda folder: Path(shutil.copy(path, folder)), self._write_file, runner.step)

    def _send_from_disk(self, kind: str, store: Callable[[Path], Path], write: Callable[..., None], step: int) -> None:
        """``store`` puts a file into a temporary folder, which lasts as long as the call that holds it."""
        try:
            folder = tempfile.TemporaryDirectory(prefix="powertrain-")
            path = store(Path(folder.name))
        except OSError as error:  # as when that disk is full: the call counts among those that have failed
            self._send(kind, _fail, error)
        else:
            self._send(kind, lambda client, held: write(client, path, step), folder)

    def state_dict(self) -> dict[str, Any]:
        """A kill after the checkpoint should lose nothing before it."""
        if self._queue is not None:
            self._queue.flush(self._flush)
        return {}

    def close(self) -> None:
        queue, self._queue = self._queue, None
        runner, self._runner = self._runner, None
        if queue is not None and runner is not None:
            error = runner.exception
            queue.send("the run's end", lambda client: self._finish(client, error))
            queue.close(self.timeout)


def _saved_array(path: Path, array: np.ndarray) -> Path:
    np.save(path, array)
    return path


def _fail(client: Any, error: OSError) -> None:
    raise error


def _is_scalar(value: Any) -> bool:
    return isinstance(value, (int, float)) or (hasattr(value, "reshape") and len(value.reshape(-1)) == 1)
