"""Keeps a folder for ``from_pretrained`` for each checkpoint of a run.

A folder is made from its checkpoint's files, after the commit, and is named after the weights in them. So it never
moves when the checkpoints rotate, ``best`` and ``last`` of one step share it, and a resumed run sees what is missing.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from powertrain.checkpoints.layout import MANIFEST
from powertrain.checkpoints.pretrained.write import DRAFT, FolderWriter
from powertrain.checkpoints.reader import Checkpoint
from powertrain.checkpoints.shards import Ranks
from powertrain.errors import CheckpointError, StorageError
from powertrain.paths.folders import is_remote, write_file

LISTING = "checkpoints.json"
_FOLDER = re.compile(r"step-\d+-[0-9a-f]{8}")
_HEAD_BYTES = 200  # of a manifest, which hold its checksum


class _Source(NamedTuple):
    checkpoint: Path
    checksum: int  # of its manifest
    folder_name: str


class CheckpointFolders:
    """Every rank has one. Rank 0 looks at the folders, and decides.

    Args:
        checkpoints: The run's folder of them.
        parent: Of the folders that are made.
        prefix: Of the model's names in a checkpoint.
    """

    def __init__(self, checkpoints: Path, parent: Path, writer: FolderWriter, prefix: str) -> None:
        self._checkpoints, self._parent = checkpoints.absolute(), parent.absolute()
        self.writer, self._prefix = writer, prefix
        self._plan_checksum = zlib.crc32(repr((prefix, writer.plan.weight_files)).encode())
        self._known: dict[bytes, tuple[int, str]] = {}  # by a manifest's head, to parse each once
        self._failed: set[str] = set()

    def update(self, ranks: Ranks, should_stop: Callable[[], bool]) -> list[str]:
        """Write the missing folders, and drop those whose checkpoint has gone. Returns a warning for each failure."""
        warnings: list[str] = []
        sources, missing = None, []
        if ranks.rank == 0:
            with self._noting_errors(warnings):
                sources = self._sources()
                by_name = {source.folder_name: source for source in sources}
                missing = [one for name, one in by_name.items() if name not in self._failed and not self._has(name)]
        for source in ranks.broadcast_object(missing):
            folder = self._parent / source.folder_name
            failure = self.writer.write(folder, functools.partial(self._weights, source), ranks, should_stop)
            if failure and ranks.rank == 0 and not should_stop():
                self._failed.add(source.folder_name)
                warnings.append(
                    f"Cannot write {folder}: {failure}. The checkpoint {source.checkpoint.name} is unharmed, and the "
                    "run goes on. A resume tries again."
                )
        if sources is not None:
            with self._noting_errors(warnings):
                names = {one.checkpoint.name: one.folder_name for one in sources if self._has(one.folder_name)}
                self._point_to(names)
                self._remove_all_but(set(names.values()))
        return warnings

    @contextlib.contextmanager
    def _noting_errors(self, warnings: list[str]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            warnings.append(
                f"Cannot update {self._parent}: {error}. The checkpoints are unharmed, and the run goes on."
            )

    def _has(self, name: str) -> bool:
        return (self._parent / name / self.writer.plan.last_file).is_file()

    def _sources(self) -> list[_Source]:
        found = []
        for path in sorted(self._checkpoints.glob("[!.]*")):
            if path.name.endswith(".damaged") or not (path / MANIFEST).is_file():
                continue
            with (path / MANIFEST).open("rb") as file:
                head = file.read(_HEAD_BYTES)
            if head not in self._known:
                try:
                    checkpoint = Checkpoint(path, lazily=True)
                    self._known[head] = checkpoint.checksum, self._folder_name(checkpoint)
                except StorageError:
                    raise
                except CheckpointError:  # whoever opens it is told
                    continue
            found.append(_Source(path, *self._known[head]))
        return found

    def _folder_name(self, checkpoint: Checkpoint) -> str:
        """One step may have several weights: after a rollback, or if a callback changes them between two saves."""
        files = json.loads((checkpoint.folder / MANIFEST).read_bytes())["files"]
        sums = [entry.get("block_crc32", entry.get("crc32")) for name, entry in files.items() if name[:6] == "model-"]
        return f"step-{checkpoint.position['step']}-{zlib.crc32(repr(sums).encode(), self._plan_checksum):08x}"

    def _weights(self, source: _Source) -> dict[str, Any]:
        checkpoint = Checkpoint(source.checkpoint, lazily=True)
        if checkpoint.checksum != source.checksum:
            raise CheckpointError(f"This node has another checkpoint at {source.checkpoint}.")
        weights = checkpoint.weights(is_lazy=True).items()
        return {name.removeprefix(self._prefix): value for name, value in weights if name.startswith(self._prefix)}

    def _point_to(self, names: dict[str, str]) -> None:
        write_file(self._parent / LISTING, lambda stream: stream.write(json.dumps(names, indent=2).encode() + b"\n"))
        if is_remote(self._parent):
            return
        links = {path.name: os.readlink(path) for path in self._parent.iterdir() if path.is_symlink()}
        links = {name: target for name, target in links.items() if _FOLDER.fullmatch(target)}
        for name in links.keys() - names.keys():
            (self._parent / name).unlink()
        draft = self._parent / f"{DRAFT}link"
        for name, target in names.items():
            is_users = name not in links and os.path.lexists(self._parent / name)
            if links.get(name) != target and not is_users:
                with contextlib.suppress(OSError):  # not every file system has links
                    draft.unlink(missing_ok=True)
                    draft.symlink_to(target, target_is_directory=True)
                    draft.replace(self._parent / name)

    def _remove_all_but(self, kept: set[str]) -> None:
        """Also the drafts that a kill has left."""
        for path in list(self._parent.iterdir()):
            if path.name not in kept and (_FOLDER.fullmatch(path.name) or path.name.startswith(DRAFT)):
                with contextlib.suppress(OSError):  # first, so that what a kill leaves does not pass for complete
                    (path / self.writer.plan.last_file).unlink()
                if is_remote(path):
                    for file in path.sizes():
                        file.unlink()
                else:
                    shutil.rmtree(path, ignore_errors=True)
