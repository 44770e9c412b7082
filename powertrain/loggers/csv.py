from __future__ import annotations

import contextlib
import csv
import itertools
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from powertrain.errors import ConfigError
from powertrain.loggers.base import Logger, Scope
from powertrain.loggers.naming import as_path, settings_of

if TYPE_CHECKING:
    import numpy as np

    from powertrain.runners.runner import Runner

_KEYS = ["epoch", "step", "loader"]
_INDEX = ".attachments"
_FLUSH_SECONDS = 5.0
_NOT_TEXT = re.compile(r"[\t\r']|\s*([=+@-]|[.$]?\d[\d.,/:%\s-]*(e[+-]?\d+)?$|(true|false)\s*$)", re.IGNORECASE)


def as_text(text: str) -> str:
    """Text that a spreadsheet will not run as a formula, or turn into a number, a date or a truth value."""
    return f"'{text}" if _NOT_TEXT.match(text) else text


def _as_cell(value: Any) -> Any:
    """What ``on_step_end`` has added may be anything."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return value if isinstance(value, (int, float)) else as_text(str(value))


def _keep_earlier(path: Path) -> None:
    if path.exists() and len(path.read_bytes().splitlines()) > 1:
        names = (path.with_stem(f"{path.stem}-earlier-{number}") for number in itertools.count(1))
        path.rename(next(name for name in names if not name.exists()))


def _written_lines(file: Iterable[str]) -> Iterator[str]:
    """A power cut can leave zeros where the last lines were to be."""
    return (line for line in file if "\0" not in line)


class _Table:
    """A CSV file that gains a column when a new metric appears."""

    def __init__(self, path: Path, last_step: int | None) -> None:
        """Keep the rows up to ``last_step`` of the run that is being resumed."""
        self.path, self.columns = path, list(_KEYS)
        self.last_keys: set[tuple[str, ...]] = set()
        self._places: dict[str, int] = {}
        if path.exists() and path.stat().st_size:
            with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
                header = next(csv.reader(_written_lines(file)), list(_KEYS))
            if header[:3] != _KEYS:
                raise ConfigError(
                    f"{path} is not a metric log as powertrain writes it: its first line should start with "
                    f"{','.join(_KEYS)}. Move it away, or use another logdir."
                )
            self.columns = self.columns if last_step is None else header

        def is_kept(row: list[str]) -> bool:
            if last_step is None or len(row) < 3 or not row[1].isdigit():
                return False
            if int(row[1]) == last_step:
                self.last_keys.add(tuple(row[:3]))
            return int(row[1]) <= last_step

        self._rewrite(is_kept)

    def _rewrite(self, is_kept: Callable[[list[str]], bool]) -> None:
        draft = self.path.with_name(f".{self.path.name}.new")
        self.path.touch()
        with (
            self.path.open(newline="", encoding="utf-8-sig", errors="replace") as old,
            draft.open("w", newline="", encoding="utf-8") as new,
        ):
            writer = csv.writer(new, lineterminator="\n")
            writer.writerow(self.columns)
            header_end = new.tell()
            whole_lines = (
                line for line in _written_lines(old) if line.endswith(("\n", "\r")) or not self._may_be_cut(line)
            )
            rows = (row for row in csv.reader(whole_lines) if row[:3] != _KEYS and is_kept(row))
            writer.writerows(row + [""] * (len(self.columns) - len(row)) for row in rows)
            if new.tell() > header_end:  # else there is nothing to lose, and no need to wait for the disk
                new.flush()
                os.fsync(new.fileno())
        draft.replace(self.path)
        self.file = self.path.open("a", newline="", encoding="utf-8")
        self._writer = csv.writer(self.file, lineterminator="\n")

    def _may_be_cut(self, line: str) -> bool:
        """A kill may cut the last line short, and a spreadsheet may only leave its line end out."""
        return len(next(csv.reader([line]))) < len(self.columns)

    def add(self, runner: Runner, metrics: Mapping[str, float]) -> None:
        if not metrics.keys() <= self._places.keys():
            self._add_columns(metrics)
        row: list[Any] = [runner.epoch_step, runner.step, as_text(runner.loader_key)]
        if self.last_keys and tuple(map(str, row)) in self.last_keys:
            return
        row += [""] * (len(self.columns) - 3)
        for name, value in metrics.items():
            row[self._places[name]] = value if type(value) is float else _as_cell(value)
        self._writer.writerow(row)

    def _add_columns(self, metrics: Mapping[str, float]) -> None:
        for name in metrics:
            column = f"metric/{name}" if name in _KEYS else as_text(name)
            if column not in self.columns:
                self.columns.append(column)
            self._places[name] = self.columns.index(column)
        self.file.close()
        self._rewrite(lambda row: True)


def _listed(index: Path) -> list[tuple[str, str]]:
    text = index.read_text(encoding="utf-8", errors="replace")
    entries = re.findall(r"^(\d+) ((?:images|files)/[^\0\n]+)\n", text, re.MULTILINE)
    return [(step, name) for step, name in entries if ".." not in Path(name).parts]


def attached_files(folder: Path) -> list[Path]:
    index = folder / _INDEX
    return [*{folder / name for _, name in _listed(index)}, index] if index.exists() else []


class _Attachments:
    """Lists the pictures and files that a run has logged, so that the next can tell them from the user's own."""

    def __init__(self, folder: Path, last_step: int | None) -> None:
        """Keep those up to ``last_step`` of the run that is being resumed."""
        self.folder, self.index = folder, folder / _INDEX
        if not self.index.exists():
            return
        entries = _listed(self.index)
        kept = [(step, name) for step, name in entries if last_step is not None and int(step) <= last_step]
        for name in {name for _, name in entries} - {name for _, name in kept}:
            with contextlib.suppress(OSError):
                (folder / name).unlink()
        self.index.write_text("".join(f"{step} {name}\n" for step, name in kept), encoding="utf-8")

    def place(self, name: str, step: int) -> Path:
        with self.index.open("a", encoding="utf-8", errors="replace") as file:
            file.write(f"{step} {name}\n")
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        return self.folder / name


class CSVLogger(Logger):
    """Writes ``metrics.csv``, a row for each pass over a loader, and ``steps.csv``, a row for each update.

    Settings go to ``settings.csv``, pictures to ``images/NAME-STEP.png``, and files to ``files``.
    """

    def __init__(self, logdir: str | os.PathLike[str] | None = None) -> None:
        self.logdir = logdir
        self._tables: dict[str, _Table] = {}

    def start(self, runner: Runner) -> None:
        logdir = self.logdir or runner.logdir
        if logdir is None:
            raise ConfigError("CSVLogger has nowhere to write. Give it or the runner a logdir.")
        self._folder = Path(logdir).expanduser()
        self._folder.mkdir(parents=True, exist_ok=True)
        self._settings: dict[str, Any] = {}
        is_guarded = runner.logdir is not None and Path(runner.logdir).resolve() == self._folder.resolve()
        for scope, name in (("loader", "metrics.csv"), ("batch", "steps.csv")):
            if not (is_guarded or runner.is_resumed or runner.overwrite):
                _keep_earlier(self._folder / name)
            self._tables[scope] = _Table(self._folder / name, runner.step or None)
        self._attachments = _Attachments(self._folder, runner.step if runner.is_resumed else None)
        self._next_flush = 0.0

    def log_metrics(self, metrics: Mapping[str, Any], scope: Scope, runner: Runner) -> None:
        if scope == "loader" or (scope == "batch" and runner.is_train_loader):
            self._tables[scope].add(runner, metrics)
        if scope != "batch" or time.monotonic() > self._next_flush:
            self._flush()

    def log_hparams(self, hparams: Mapping[str, Any], runner: Runner) -> None:
        self._settings.update(settings_of(hparams, runner))
        rows = [[as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in self._settings.items()]
        with (self._folder / "settings.csv").open("w", newline="", encoding="utf-8", errors="replace") as file:
            csv.writer(file, lineterminator="\n").writerows([["name", "value"], *rows])

    def log_image(self, name: str, image: np.ndarray, runner: Runner) -> None:
        from PIL import Image

        Image.fromarray(image).save(self._attachments.place(f"images/{as_path(name)}-{runner.step}.png", runner.step))

    def log_file(self, path: Path, runner: Runner) -> None:
        if self._folder.resolve() not in path.resolve().parents:
            shutil.copyfile(path, self._attachments.place(f"files/{path.name}", runner.step))

    def _flush(self) -> None:
        self._next_flush = time.monotonic() + _FLUSH_SECONDS
        for table in self._tables.values():
            table.file.flush()

    def state_dict(self) -> dict[str, Any]:
        self._flush()
        for table in self._tables.values():  # the checkpoint must not outlive the rows before it
            os.fsync(table.file.fileno())
        return {}

    def close(self) -> None:
        while self._tables:
            self._tables.popitem()[1].file.close()
