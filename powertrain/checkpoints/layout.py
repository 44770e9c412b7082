"""Names, limits and checksums that the reader and the writer share."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from powertrain.paths.folders import is_remote

FORMAT = "powertrain-checkpoint"
VERSION = 2
MANIFEST = "manifest.json"
SHARED_FILES = "shared-files"  # beside a run's checkpoints in object storage, with a folder for each save
SAVE_ID = re.compile("[0-9a-f]{32}")
MANIFEST_BYTES = 256 * 2**20
MAX_FILES = 100_000
HISTORY_FILES = "history-*-*.jsonl"
AVERAGE = "averaged_weights"  # in the state of a callback
# What these sections always hold.
SECTION_KEYS = {
    "progress": {"run_id", "epoch", "step", "positions", "experiment_metrics", "last_metrics"},
    "run": {"seed", "total_steps", "loss_scale", "trainable"},
}


def draft_of(folder: Path) -> Path:
    """Where a checkpoint is written before it is renamed to ``folder``."""
    return folder.with_name(f".{folder.name}.new")


def previous_of(folder: Path) -> Path:
    """Where the old checkpoint waits between the two renames that replace it."""
    return folder.with_name(f".{folder.name}.old")


class _Series(Sequence[Path]):
    def __init__(self, first: Path, positions: range) -> None:
        self.first = first
        self.positions = positions

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: Any) -> Any:
        position = self.positions[index]
        if isinstance(position, range):
            return _Series(self.first, position)
        return self.first if position == 1 else self.first.with_name(f"{self.first.name}-{position}")


def series(first: Path, count: int = sys.maxsize) -> Sequence[Path]:
    """``last``, ``last-2``, ``last-3``... Each is made when asked for, since a huge count means "keep all"."""
    return _Series(first, range(1, min(count, sys.maxsize) + 1))


def position_in_series(folder: Path) -> tuple[str, int]:
    """``("last", 3)`` for ``last-3``, and ``("last", 1)`` for ``last``."""
    found = re.fullmatch(r"(.+)-([1-9]\d*)", folder.name)
    return (found[1], int(found[2])) if found else (folder.name, 1)


def refresh(folder: Path) -> None:
    """NFS remembers for a while what the names in a folder stood for, or that they were missing, until it is opened."""
    if not is_remote(folder):
        with contextlib.suppress(OSError):
            os.scandir(folder).close()


def locate(folder: Path) -> Path | None:
    """The complete checkpoint that goes by the name ``folder``, if there is one."""
    refresh(folder.parent)  # another node may just have renamed it
    candidates = (folder, previous_of(folder)) if folder.name else (folder,)
    return next((path for path in candidates if (path / MANIFEST).is_file()), None)


def is_marked(folder: Path, mark: str) -> bool:
    """Whether the manifest has the flag ``in_series`` or ``provisional``. Only its first bytes are read."""
    try:
        with (folder / MANIFEST).open("rb") as file:
            return f'"{mark}": true'.encode() in file.read(200)
    except OSError:
        return False


def manifest_checksum(manifest: Mapping[str, Any]) -> int:
    """Of its content, so that indenting it or changing its line ends does no harm."""
    return zlib.crc32(json.dumps([manifest["files"], manifest["state"]]).encode())
