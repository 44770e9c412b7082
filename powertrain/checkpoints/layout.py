"""Names, limits and checksums that the reader and the writer share."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from powertrain.heartbeat import beat

FORMAT = "powertrain-checkpoint"
VERSION = 1
MANIFEST = "manifest.json"
MANIFEST_BYTES = 64 * 2**20
MOST_FILES = 100_000
AVERAGE = "averaged_weights"  # in the state of a callback
# What these sections always hold.
SECTION_KEYS = {
    "progress": {"run_id", "epoch", "step", "positions", "experiment_metrics", "last_metrics"},
    "run": {"seed", "total_steps", "loss_scale", "trainable"},
}


def draft_of(folder: Path) -> Path:
    """Where a checkpoint is written before it takes the place of ``folder``."""
    return folder.with_name(f".{folder.name}.new")


def previous_of(folder: Path) -> Path:
    """Where the old checkpoint waits between the two renames that replace it."""
    return folder.with_name(f".{folder.name}.old")


def series(first: Path, count: int) -> list[Path]:
    """``last``, ``last-2``, ``last-3``..."""
    return [first, *(first.with_name(f"{first.name}-{place}") for place in range(2, count + 1))]


def place_in_series(folder: Path) -> tuple[str, int]:
    found = re.fullmatch(r"(.+)-([1-9]\d*)", folder.name)
    return (found[1], int(found[2])) if found else (folder.name, 1)


def locate(folder: Path) -> Path | None:
    """The whole checkpoint that goes by the name ``folder``, if there is one."""
    candidates = (folder, previous_of(folder)) if folder.name else (folder,)
    return next((path for path in candidates if (path / MANIFEST).is_file()), None)


def file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
            beat()
    return checksum


def manifest_checksum(manifest: Mapping[str, Any]) -> int:
    """Of its content, so that indenting it or changing its line ends does no harm."""
    return zlib.crc32(json.dumps([manifest["files"], manifest["state"]]).encode())
