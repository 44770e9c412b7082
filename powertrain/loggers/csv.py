"""Logs a run to CSV files and plain folders."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.errors import ConfigError
from powertrain.loggers.base import Logger, Scope, may_come_late
from powertrain.loggers.csv_table import Table, as_line, as_text, move_aside
from powertrain.loggers.naming import as_path, settings_of
from powertrain.paths import working_folder
from powertrain.paths.folders import any_path, as_local_or_url

if TYPE_CHECKING:
    import numpy as np


log = logging.getLogger("powertrain")

_INDEX = ".attachments"
_FLUSH_SECONDS = 5.0


def _keep_earlier(path: Path) -> None:
    if path.exists() and len(path.read_bytes().splitlines()) > 1:
        move_aside(path)


def _listed(index: Path) -> list[tuple[str, str]]:
    text = index.read_bytes().decode(errors="replace").replace("\r\n", "\n")
    entries = re.findall(r"^(\d+) ((?:images|files)/[^\0\n]+)\n", text, re.MULTILINE)
    return [(step, name) for step, name in entries if ".." not in Path(name).parts]


def attached_files(folder: Path) -> list[Path]:
    index = folder / _INDEX
    return [*{folder / name for _, name in _listed(index)}, index] if index.exists() else []


class _Attachments:
    """Lists the pictures and files that a run has logged, so that the next can tell them from the user's own."""

    def __init__(self, folder: Path, last_step: int | None) -> None:
        """Keep those up to ``last_step`` of the run that is being resumed."""
        self.folder = folder
        self.index = folder / _INDEX
        if not self.index.exists():
            return
        entries = _listed(self.index)
        kept = [(step, name) for step, name in entries if last_step is not None and int(step) <= last_step]
        for name in {name for _, name in entries} - {name for _, name in kept}:
            with contextlib.suppress(OSError):
                working_folder.delete(folder / name)
        self.index.write_text("".join(f"{step} {name}\n" for step, name in kept), encoding="utf-8")

    def add(self, name: str, step: int) -> None:
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        with self.index.open("a", encoding="utf-8", errors="replace") as file:
            file.write(f"{step} {name}\n")


class CSVLogger(Logger):
    """Writes ``metrics.csv``, a row for each epoch of each loader, and ``steps.csv``, a row for each update.

    Settings go to ``settings.csv``, pictures to ``images/NAME-STEP.png``, and files to ``files``.

    Args:
        logdir: The folder to write to, or its URL. By default, the runner's.
    """

    def __init__(self, logdir: str | os.PathLike[str] | None = None) -> None:
        self.logdir = as_local_or_url(logdir, "CSVLogger's logdir")
        self._tables: dict[str, Table] = {}

    def start(self, runner: RunnerLike) -> None:
        logdir = self.logdir or runner.logdir
        if logdir is None:
            raise ConfigError("CSVLogger has nowhere to write. Give it or the runner a logdir.")
        self._folder = working_folder.of(logdir)
        self._folder.mkdir(parents=True, exist_ok=True)
        working_folder.download(self._folder, "metrics*.csv", "steps*.csv", _INDEX)
        self._settings: dict[str, Any] = {}
        self._failing: set[Path] = set()  # folders, each warned of once
        # The runner itself refuses to start in a logdir that holds another run.
        is_guarded = runner.logdir is not None and any_path(runner.logdir).resolve() == any_path(logdir).resolve()
        for scope, name in (("loader", "metrics.csv"), ("batch", "steps.csv")):
            if not (is_guarded or runner.is_resumed or runner.overwrite):
                _keep_earlier(self._folder / name)
            self._tables[scope] = Table(self._folder / name, runner.step or None)
        self._attachments = _Attachments(self._folder, runner.step if runner.is_resumed else None)
        self._next_flush = 0.0

    @may_come_late
    def log_metrics(self, metrics: Mapping[str, Any], scope: Scope, runner: RunnerLike) -> None:
        if scope == "loader" or (scope == "batch" and runner.is_train_loader):
            self._tables[scope].add(runner.epoch_step, runner.step, runner.loader_key, metrics)
        if scope != "batch" or time.monotonic() > self._next_flush:
            self._flush()

    def log_hparams(self, hparams: Mapping[str, Any], runner: RunnerLike) -> None:
        self._settings.update(settings_of(hparams, runner))
        rows = [[as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in self._settings.items()]
        with self._writing("settings.csv") as path:
            path.write_text("".join(map(as_line, [["name", "value"], *rows])), encoding="utf-8", newline="")

    def log_image(self, name: str, image: np.ndarray, runner: RunnerLike) -> None:
        from PIL import Image

        relative = f"images/{as_path(name)}-{runner.step}.png"
        with self._writing(relative) as path:
            self._attachments.add(relative, runner.step)
            Image.fromarray(image).save(path)

    def log_file(self, path: Path, runner: RunnerLike) -> None:
        if self._folder.resolve() not in path.resolve().parents:
            with self._writing(f"files/{path.name}") as copy:
                self._attachments.add(f"files/{path.name}", runner.step)
                shutil.copyfile(path, copy)

    @contextlib.contextmanager
    def _writing(self, name: str) -> Iterator[Path]:
        """A log that cannot be written is no reason to end the training."""
        path = self._folder / name
        try:
            yield path
        except OSError as error:
            if path.parent not in self._failing:
                log.warning("Cannot write %s (%s). The run goes on without it.", path, error)
            self._failing.add(path.parent)
        else:
            self._failing.discard(path.parent)

    def _flush(self, sync: bool = False) -> None:
        self._next_flush = time.monotonic() + _FLUSH_SECONDS
        for table in self._tables.values():
            table.flush(sync)

    def state_dict(self) -> dict[str, Any]:
        self._flush(sync=True)  # the checkpoint must not outlive the rows before it
        return {}

    def close(self) -> None:
        while self._tables:
            self._tables.popitem()[1].close()
