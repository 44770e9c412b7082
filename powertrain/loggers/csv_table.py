"""A CSV file of metrics that outlasts a kill, a full disk, and being deleted or replaced during the run."""

from __future__ import annotations

import contextlib
import csv
import itertools
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from powertrain.errors import ConfigError

log = logging.getLogger("powertrain")

_KEYS = ["epoch", "step", "loader"]
_MAX_WAITING = 64 * 2**20  # characters that wait in memory while the file cannot be written
_NOT_TEXT = re.compile(r"[\t\r']|\s*([=+@-]|[.$]?\d[\d.,/:%\s-]*(e[+-]?\d+)?$|(true|false)\s*$)", re.IGNORECASE)


def as_text(text: str) -> str:
    """Text that a spreadsheet will not run as a formula, or turn into a number, a date or a truth value."""
    text = text.encode(errors="backslashreplace").decode().replace("\0", r"\x00")  # what a CSV file cannot hold
    return f"'{text}" if _NOT_TEXT.match(text) else text


def _as_cell(value: Any) -> Any:
    """What ``on_step_end`` has added may be anything."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return value if isinstance(value, (int, float)) else as_text(str(value))


class _Echo:
    write = staticmethod(str)  # writerow returns what write does


_writer = csv.writer(_Echo(), lineterminator="\r\n")  # it quotes a cell that has either of these characters


def as_line(cells: Iterable[Any]) -> str:
    return _writer.writerow(cells)[:-2] + "\n"


def move_aside(path: Path) -> Path:
    names = (path.with_stem(f"{path.stem}-earlier-{number}") for number in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))


@contextlib.contextmanager
def _reading(file: IO[bytes]) -> Iterator[Iterator[str]]:
    """Its lines, without the zeros that a power cut can leave where the last ones were to be."""
    limit = csv.field_size_limit(min(sys.maxsize, 2**31 - 1))
    try:
        with open(file.fileno(), newline="", encoding="utf-8-sig", errors="replace", closefd=False) as text:
            text.seek(0)
            yield (line for line in text if "\0" not in line)
    finally:
        csv.field_size_limit(limit)


class Table:
    """It gains a column when a new metric appears. Rows wait in memory until a ``flush`` succeeds."""

    def __init__(self, path: Path, last_step: int | None) -> None:
        """Keep the rows up to ``last_step`` of the run that is being resumed."""
        self.path = path
        self.columns = list(_KEYS)
        self._last_keys: set[tuple[str, ...]] = set()  # of the rows of `last_step`, which a resumed run logs again
        self._column_of: dict[str, int] = {}
        self._waiting: list[str] = []
        self._waiting_size = self._dropped = 0
        self._is_failing = False
        self._file = self._open()

        def is_kept(row: list[str]) -> bool:
            if last_step is None or len(row) < 3 or not row[1].isdigit():
                return False
            if int(row[1]) == last_step:
                self._last_keys.add(tuple(row[:3]))
            return int(row[1]) <= last_step

        try:
            header = self._header()
            if last_step is not None:
                self.columns = header
            self._rewrite(is_kept)
        except BaseException:
            self._file.close()
            raise

    def _open(self) -> IO[bytes]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        return self.path.open("a+b", buffering=0)

    def _header(self) -> list[str]:
        with _reading(self._file) as lines:
            header = next(csv.reader(lines), list(_KEYS))
        if header[:3] != _KEYS:
            raise ConfigError(
                f"{self.path} is not a metric log as powertrain writes it: its first line should start with "
                f"{','.join(_KEYS)}. Move it away, or use another logdir."
            )
        return header

    def _rewrite(self, is_kept: Callable[[list[str]], bool] = bool) -> None:
        """From the open file, which need not be the one that has the name now."""
        draft = self.path.with_name(f".{self.path.name}.new")
        draft.parent.mkdir(parents=True, exist_ok=True)
        try:
            with _reading(self._file) as lines, draft.open("w", newline="", encoding="utf-8") as new:
                new.write(as_line(self.columns))
                header_end = new.tell()
                complete_lines = (
                    line for line in lines if line.endswith(("\n", "\r")) or not self._may_be_truncated(line)
                )
                rows = (row for row in csv.reader(complete_lines) if row[:3] != _KEYS and is_kept(row))
                new.writelines(as_line(row + [""] * (len(self.columns) - len(row))) for row in rows)
                if new.tell() > header_end:  # else there is nothing to lose, and no need to wait for the disk
                    new.flush()
                    os.fsync(new.fileno())
            self._file.close()
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)
        self._file = self._open()
        self._size = self._file.seek(0, os.SEEK_END)
        self._width = len(self.columns)

    def _may_be_truncated(self, line: str) -> bool:
        """A kill may cut the last line short, and a spreadsheet may only leave its line end out."""
        return len(next(csv.reader([line]))) < len(self.columns)

    def add(self, epoch: int, step: int, loader: str, metrics: Mapping[str, Any]) -> None:
        if not metrics.keys() <= self._column_of.keys():
            self._add_columns(metrics)
        row: list[Any] = [epoch, step, as_text(loader)]
        if self._last_keys and tuple(map(str, row)) in self._last_keys:
            return
        if self._is_failing and self._waiting_size > _MAX_WAITING:
            self._dropped += 1
            return
        row += [""] * (len(self.columns) - 3)
        for name, value in metrics.items():
            row[self._column_of[name]] = value if type(value) is float else _as_cell(value)
        self._waiting.append(line := as_line(row))
        self._waiting_size += len(line)

    def _add_columns(self, names: Iterable[Any]) -> None:
        indexes = {column: index for index, column in enumerate(self.columns)}
        for name in names:
            column = f"metric/{name}" if name in _KEYS else as_text(str(name))
            self._column_of[name] = indexes.setdefault(column, len(indexes))
        padding = "," * (len(indexes) - len(self.columns))
        self.columns = list(indexes)
        self._waiting = [f"{line[:-1]}{padding}\n" for line in self._waiting]

    def flush(self, sync: bool = False) -> None:
        try:
            self._follow_name()
            if self._width < len(self.columns):
                self._rewrite()
            self._append()
            if sync:
                os.fsync(self._file.fileno())
        except OSError as error:
            if not self._is_failing:
                log.warning("Cannot write %s (%s). The run goes on, and its rows wait in memory.", self.path, error)
            self._is_failing = True
        else:
            self._is_failing = False

    def _append(self) -> None:
        data = memoryview("".join(self._waiting).encode())
        written = 0
        try:
            while written < len(data):
                written += self._file.write(data[written:])
        except OSError:
            self._keep_complete_rows(written)
            raise
        self._size += written
        self._waiting = []
        self._waiting_size = 0

    def _keep_complete_rows(self, written: int) -> None:
        ends = itertools.accumulate(len(line.encode()) for line in self._waiting)
        complete = list(itertools.takewhile(lambda end: end <= written, ends))
        del self._waiting[: len(complete)]
        self._size += max(complete, default=0)
        self._file.truncate(self._size)

    def _follow_name(self) -> None:
        """Write the file again if it has been deleted, replaced or changed, or rows would go where nobody sees them."""
        try:
            own = os.fstat(self._file.fileno())
        except (OSError, ValueError):  # a network file system keeps no deleted file for us
            self._file.close()
            self._file = self._open()
            own = os.fstat(self._file.fileno())
        if not self.path.exists():
            self._rewrite()
            log.warning("%s has been deleted or moved during the run, and is written again.", self.path)
        elif not os.path.samestat(own, self.path.stat()):
            self._file.seek(0)
            if not self._file.read().startswith(self.path.read_bytes()):  # it is more than an older copy
                kept = move_aside(self.path)
                log.warning("%s has been replaced during the run. The other file is kept as %s.", self.path, kept.name)
            self._rewrite()
        elif own.st_size != self._size:
            self._rewrite()
            log.warning("Another program has changed %s during the run, so it may lack earlier rows.", self.path)

    def close(self) -> None:
        self.flush()
        with contextlib.suppress(OSError):
            self._file.close()
        if lost := len(self._waiting) + self._dropped:
            log.warning("%s lacks %d rows that could not be written.", self.path, lost)
