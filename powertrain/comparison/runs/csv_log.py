"""Reads a run's CSV files, also while they are being written, or after a spreadsheet has saved them."""

from __future__ import annotations

import csv
import io
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from powertrain.errors import ConfigError
from powertrain.paths.folders import is_remote

_MOST_TITLE_LINES = 20
_WORDS = {"true": 1.0, "false": 0.0, "nan": math.nan, "inf": math.inf, "-inf": -math.inf}
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")  # or three decimals: it depends on the spreadsheet's language


def plain_text(cell: str) -> str:
    """Without the quote that keeps a spreadsheet from taking text for a formula."""
    return cell.strip().removeprefix("'")


class CSVLog:
    """A table whose header has the columns ``required``. Iterating gives its rows, each as wide as the header.

    Attributes:
        columns: The position of each, by name.
    """

    def __init__(self, path: Path, required: Sequence[str]) -> None:
        self.path = path
        # One request for an object, and a stream for a file.
        stream = io.BytesIO(path.read_bytes()) if is_remote(path) else path.open("rb")
        self._file = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace", newline="")
        self._last_line = ""
        self._line_number = 0
        self._lines = self._read_lines()
        self._delimiter, header = self._find_header(required)
        self._header = header
        names = (name.lower() if name.lower() in required else name for name in map(plain_text, header))
        self.columns = {name: position for position, name in enumerate(names) if name}

    def _read_lines(self) -> Iterator[str]:
        with self._file:
            for number, line in enumerate(self._file, 1):
                self._line_number, self._last_line = number, line
                if "\0" not in line:  # which a power cut can leave
                    yield line

    def _find_header(self, required: Sequence[str]) -> tuple[str, list[str]]:
        for line in itertools.islice(self._lines, _MOST_TITLE_LINES):
            for delimiter in ",;\t":
                cells = next(
                    csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True), []
                )
                if {plain_text(cell).lower() for cell in cells}.issuperset(required):
                    return delimiter, cells
        if not self._line_number:  # the run has only just begun
            return ",", list(required)
        self._file.close()
        raise ConfigError(
            f"{self.path} has no header with the columns {', '.join(required)}. If a spreadsheet has saved it, save it "
            "again as CSV in UTF-8."
        )

    def __iter__(self) -> Iterator[list[str]]:
        width = len(self._header)
        try:
            for row in csv.reader(self._lines, delimiter=self._delimiter, skipinitialspace=True):
                if len(row) < width:
                    if not self._last_line.endswith(("\n", "\r")):  # it is still being written
                        return
                    row += [""] * (width - len(row))
                elif any(row[width:]):
                    raise self._error(f"it has {len(row)} cells, and the header has {width}")
                if any(map(str.strip, row)) and row != self._header:
                    yield row
        except csv.Error as error:
            raise self._error(str(error)) from None

    def count(self, cell: str) -> int:
        """A step or an epoch."""
        if cell.isdecimal():
            return int(cell)
        if found := re.fullmatch(r"'?(\d+)([.,]00?)?", cell.strip()):
            return int(found[1])
        raise self._error(f"{cell[:40]!r} is not a whole number")

    def number(self, cell: str) -> float | None:
        """A metric's value. None for an empty cell, or for text that the run has logged."""
        if self._delimiter == ",":
            try:
                return float(cell)
            except ValueError:
                pass
        text = plain_text(cell).replace("\N{MINUS SIGN}", "-")
        if not re.search(r"\d", text):
            return _WORDS.get(text.lower())
        if _THOUSANDS.fullmatch(text) and not self._is_decimal_mark(text[-4]):
            raise self._error(f"{text!r} may have a decimal mark or a thousands separator")
        try:
            return float(text.replace(",", ".").removesuffix("%")) / (100 if text.endswith("%") else 1)
        except ValueError:
            raise self._error(f"{cell[:40]!r} is not a plain number") from None

    def _is_decimal_mark(self, mark: str) -> bool:
        """A spreadsheet separates by semicolons where its decimal mark is a comma."""
        if mark == ",":
            return self._delimiter == ";"
        return self._delimiter == "," or not re.search(r"\d,\d", self._last_line)

    def _error(self, cause: str) -> ConfigError:
        self._file.close()
        return ConfigError(
            f"{self.path}, line {self._line_number}: {cause}. Correct it, or save the file again with plain numbers."
        )
