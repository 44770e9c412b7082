"""Where a checkpoint's files lie: the few operations in which a file system and an object store differ."""

from __future__ import annotations

import glob
import itertools
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

from powertrain.checkpoints.layout import MANIFEST, draft_of, is_marked
from powertrain.checkpoints.object_storage import ObjectStorage
from powertrain.checkpoints.rotation import link, put_in_place, sync
from powertrain.paths.folders import is_remote


class Storage(Protocol):
    """Every method may be called from any thread, and raises ``OSError`` or ``StorageError`` if the storage fails.

    Attributes:
        is_local: It is a file system: files can be mapped, are cheap to read back, and other nodes may not see them.
    """

    is_local: bool

    def read_into(self, path: Path, start: int, buffer: memoryview) -> None:
        """Fill ``buffer`` with the file's bytes from ``start`` on."""

    def draft(self, folder: Path, save_id: str) -> Path:
        """Where all ranks write the files of one save, which is to become the checkpoint ``folder``."""

    def write(self, path: Path, chunks: Iterable[Any]) -> None:
        """Write a file of a draft. A chunk is a buffer of bytes, which is valid only until the next is taken.

        Unless the storage is local, ``chunks`` may be iterated over again, after a failure.
        """

    def sync(self, path: Path) -> None:
        """Make a file that has been written outlast a crash of this node."""

    def folder_of(self, path: Path, folder: Path) -> str | None:
        """For the manifest of ``folder``: where a file of its draft will be, relative to it. None means within it."""

    def after_commit(self, path: Path, folder: Path) -> Path:
        """Where a file of the draft is, once that has become ``folder``."""

    def version_of(self, path: Path) -> Any:
        """A value that changes if the file is replaced or written to, and not if its folder is renamed."""

    def reuse(self, earlier: Path, version: Any, target: Path) -> Path | None:
        """Have a file of the previous checkpoint stand for ``target``, unwritten. Returns its path, or None."""

    def begin(self, draft: Path, folder: Path) -> None:
        """On rank 0, while the others may be writing already: remove what killed saves of ``folder`` have left."""

    def commit(self, draft: Path, manifest: bytes, folder: Path, older_folders: Sequence[Path]) -> None:
        """On rank 0, once all files are written: make the draft the checkpoint ``folder``.

        What was there moves on through ``older_folders``, unless it is provisional.
        """

    def discard(self, draft: Path) -> None:
        """On rank 0: remove a draft that will not be committed. This does not raise."""


class LocalStorage:
    """A draft is a hidden folder beside its target, which is renamed into place."""

    is_local = True

    def read_into(self, path: Path, start: int, buffer: memoryview) -> None:
        with path.open("rb", buffering=0) as file:
            file.seek(start)
            while len(buffer):
                if not (count := file.readinto(buffer)):
                    raise OSError(f"{path} ends too early")
                buffer = buffer[count:]

    def draft(self, folder: Path, save_id: str) -> Path:
        # A name of its own, so that no rank has to wait until an earlier draft is gone.
        return folder.with_name(f"{draft_of(folder).name}-{save_id[:8]}")

    def write(self, path: Path, chunks: Iterable[Any]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with path.open("wb") as file:
                for chunk in chunks:
                    file.write(chunk)
        except OSError as error:
            error.filename = error.filename or (str(path) if error.errno else None)
            raise

    def sync(self, path: Path) -> None:
        sync(path)

    def folder_of(self, path: Path, folder: Path) -> str | None:
        return None

    def after_commit(self, path: Path, folder: Path) -> Path:
        return folder / path.name

    def version_of(self, path: Path) -> Any:
        status = os.lstat(path)
        return status.st_ino, status.st_size, status.st_mtime_ns

    def reuse(self, earlier: Path, version: Any, target: Path) -> Path | None:
        target.parent.mkdir(parents=True, exist_ok=True)
        if not link(earlier, target):
            return None
        if self.version_of(target) != version:
            target.unlink()
            return None
        return target

    def begin(self, draft: Path, folder: Path) -> None:
        name = glob.escape(draft_of(folder).name)
        for stale in {*folder.parent.glob(name), *folder.parent.glob(f"{name}-{'[0-9a-f]' * 8}")} - {draft}:
            self.discard(stale)

    def commit(self, draft: Path, manifest: bytes, folder: Path, older_folders: Sequence[Path]) -> None:
        self.write(draft / MANIFEST, [manifest])
        sync(draft / MANIFEST)
        sync(draft)
        put_in_place(draft, itertools.chain([folder], () if is_marked(folder, "provisional") else older_folders))

    def discard(self, draft: Path) -> None:
        shutil.rmtree(draft, ignore_errors=True)


def storage_for(path: Path) -> Storage:
    return ObjectStorage() if is_remote(path) else LocalStorage()
