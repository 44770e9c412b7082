"""The metrics of a run's earlier epochs, in files that never change and that its checkpoints share by hard links.

A manifest holds only the latest epochs. Files of similar size are merged, so that even a long run has few.
"""

from __future__ import annotations

import itertools
import json
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from powertrain.checkpoints.codec import decode, encode
from powertrain.checkpoints.storage import Storage, storage_for

_VALUES_IN_MANIFEST = 500


class Segment(NamedTuple):
    text: bytes  # a line for each epoch
    crc32: int


def file_name(number: int, crc32: int) -> str:
    return f"history-{number:02d}-{crc32:08x}.jsonl"


class _HasTensor(Exception):
    pass


def _refuse_tensor(*_: Any) -> None:
    raise _HasTensor


class History:
    def __init__(self) -> None:
        self.segments: tuple[Segment, ...] = ()
        self._count = 0  # of the epochs in the segments
        self._latest = None  # the key of the last of them

    def split_off(self, epochs: Mapping[Any, Any]) -> dict[Any, Any]:
        """Move earlier epochs into ``segments``, and return the rest. The latest two may still change, so they stay."""
        keys = list(itertools.islice(reversed(epochs.keys()), max(0, len(epochs) - self._count + 1)))[::-1]  # type: ignore[call-overload]
        if self._count and (len(epochs) < self._count or keys.pop(0) != self._latest):  # the user has removed some
            self.segments = ()
            self._count = 0
            keys = list(epochs)
        if _size([epochs[key] for key in keys[:-2]]) > _VALUES_IN_MANIFEST:
            try:
                lines = [json.dumps(encode([key, epochs[key]], _refuse_tensor)) + "\n" for key in keys[:-2]]
            except _HasTensor:
                return {key: epochs[key] for key in keys}
            self._append("".join(lines).encode())
            self._count += len(lines)
            self._latest = keys[-3]
            keys = keys[-2:]
        return {key: epochs[key] for key in keys}

    def _append(self, text: bytes) -> None:
        segments = list(self.segments)
        while segments and len(segments[-1].text) < 2 * len(text):
            text = segments.pop().text + text
        self.segments = (*segments, Segment(text, zlib.crc32(text)))


def _size(epochs: list[Any]) -> int:
    loaders = (values for epoch in epochs if isinstance(epoch, dict) for values in epoch.values())
    return len(epochs) + sum(len(values) for values in loaders if isinstance(values, dict))


def write_segments(
    storage: Storage, draft: Path, folder: Path, segments: tuple[Segment, ...], others: Sequence[Path]
) -> dict[str, dict[str, Any]]:
    """Hard-link the segments that one of the checkpoints ``others`` has, and write the rest. Returns their entries."""
    entries: dict[str, dict[str, Any]] = {}
    for number, segment in enumerate(segments):
        path = draft / file_name(number, segment.crc32)
        sources = (other / path.name for other in others if storage.is_local and storage_for(other).is_local)
        if not any(
            _has(source, segment) and storage.reuse(source, storage.version_of(source), path) for source in sources
        ):
            storage.write(path, [segment.text])
            storage.sync(path)
        entries[path.name] = {"bytes": len(segment.text), "crc32": segment.crc32}
        if (elsewhere := storage.folder_of(path, folder)) is not None:
            entries[path.name]["folder"] = elsewhere
    return entries


def _has(path: Path, segment: Segment) -> bool:
    try:
        return not path.is_symlink() and path.stat().st_size == len(segment.text)
    except OSError:
        return False


def read_segment(path: Path, entry: Mapping[str, int]) -> dict[Any, Any] | None:
    """The epochs in a segment's file, or None if it is missing or damaged."""
    try:
        if path.is_symlink() or path.stat().st_size != entry["bytes"]:
            return None
        if zlib.crc32(text := path.read_bytes()) != entry["crc32"]:
            return None
        return dict(decode(json.loads(line), _refuse_tensor) for line in text.splitlines())  # type: ignore[arg-type]
    except (OSError, ValueError, LookupError, TypeError, RecursionError, _HasTensor):
        return None
