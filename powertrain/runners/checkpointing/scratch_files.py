"""The files of a hidden checkpoint, which exist for as long as a process may still read them.

On one node, each process opens the files and their folder is removed at once. So nothing that happens to the logdir
reaches them, and they go with the last process, however it ends. Several nodes have too many files for that, and NFS
would not keep them. There the folder stays, each process marks it, and the last one to let go removes it.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import re
import shutil
import socket
import tempfile
import uuid
import weakref
import zlib
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from powertrain.checkpoints.reader import Checkpoint
from powertrain.checkpoints.rotation import remove_checkpoint
from powertrain.checkpoints.storage import LocalStorage
from powertrain.checkpoints.stored import StoredShard, StoredTensor
from powertrain.compat.python import call_before_thread_pools_end
from powertrain.distributed.launcher.ipc import SharedFile, allow_more_files
from powertrain.errors import CheckpointError
from powertrain.paths.folders import is_remote

_NAME = re.compile(r"\.+powertrain-final-([0-9a-f]{8})-(\d+)-[0-9a-f]{8}(\..*)?")  # also of its draft
_HOLDERS = "holders"
_alive: weakref.WeakValueDictionary[str, ScratchFiles] = weakref.WeakValueDictionary()  # by folder


def _host() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def new_name(pid: int) -> str:
    """For a folder. It tells whether the process that it was made for is still there."""
    return f".powertrain-final-{_host()}-{pid}-{uuid.uuid4().hex[:8]}"


def remove(folder: Path) -> None:
    with contextlib.suppress(OSError, CheckpointError):
        remove_checkpoint(folder)  # in object storage, with the files that only it points to
        if not is_remote(folder):
            shutil.rmtree(folder, ignore_errors=True)
            return
        for file in folder.sizes():
            file.unlink(missing_ok=True)


def _has_ended(pid: int) -> bool:
    try:
        if os.name == "posix":
            os.kill(pid, 0)
    except (OSError, OverflowError) as error:
        return isinstance(error, ProcessLookupError)
    return False


def remove_abandoned(parent: Path, is_locked: bool) -> None:
    """Remove what killed jobs have left. Another node's job is known to have ended only if this one has its lock."""
    with contextlib.suppress(OSError, CheckpointError):
        for folder in list(parent.glob(".*powertrain-final-*")):
            if found := _NAME.fullmatch(folder.name):
                is_from_this_node = found[1] == _host()
                if _has_ended(int(found[2])) if is_from_this_node else is_locked:
                    remove(folder)


def keeps_open_files(parent: Path) -> bool:
    """Whether a folder there can be removed while its files are open, and they stay readable. NFS refuses."""
    if is_remote(parent) or os.name != "posix":
        return False
    try:
        with tempfile.TemporaryDirectory(prefix=".probe-", dir=parent) as folder:
            path = Path(folder) / "file"
            path.write_bytes(b"x")
            with path.open("rb") as file:
                path.unlink()
                path.parent.rmdir()
                return file.read() == b"x"
    except OSError:
        return False


class _OpenFiles(LocalStorage):
    """Reads through descriptors, which the launcher passes between a caller and its workers."""

    def __init__(self) -> None:
        self.files: dict[str, SharedFile] = {}

    def read_into(self, path: Path, start: int, buffer: memoryview) -> None:
        self.files[path.name].read_into(start, buffer)


class ScratchFiles:
    """One process's hold on a hidden checkpoint. It calls ``open`` or ``mark``, and keeps this object alive.

    Args:
        checkpoint: Its path.
        folder: What is to be removed in the end: the checkpoint, or a folder around it.
        pid: Of the process that has called the runner, which outlives any workers.
    """

    def __init__(self, checkpoint: Path, folder: Path, pid: int) -> None:
        self._path, self._folder, self._pid = checkpoint, folder, pid
        self._checkpoint: Checkpoint | None = None
        self._is_marked = False
        self._sections: dict[str, Any] = {}

    def open(self) -> None:
        """Raises ``OSError`` if there are more files than a process may have open."""
        storage = _OpenFiles()
        checkpoint = Checkpoint(self._path, storage=storage)
        if not allow_more_files(len(checkpoint.files)):
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        storage.files = {name: SharedFile(os.open(file.path, os.O_RDONLY)) for name, file in checkpoint.files.items()}
        self._checkpoint = checkpoint

    def mark(self) -> None:
        """Have the folder stay until this process, or the caller of its run, lets go of it."""
        self._checkpoint, self._is_marked = None, True
        if not is_remote(self._folder):
            self._marker.parent.mkdir(exist_ok=True)
        self._marker.write_bytes(b"")
        self._take_charge()

    @property
    def _marker(self) -> Path:
        return self._folder / _HOLDERS / f"{_host()}-{self._pid}"

    def _take_charge(self) -> None:
        if self._is_marked and os.getpid() == self._pid:
            _alive[str(self._folder)] = self
            let_go = weakref.finalize(self, _let_go, self._marker, self._pid)
            if is_remote(self._folder):
                call_before_thread_pools_end(let_go)  # requests need them

    def __reduce__(self) -> tuple[Any, ...]:
        checkpoint = None if self._is_marked else self._checkpoint
        return _received, (self._path, self._folder, self._pid, checkpoint)

    def __deepcopy__(self, memo: Any) -> ScratchFiles:
        return self

    def tensor(self, keys: tuple[Hashable, ...], like: Any) -> StoredTensor:
        """The tensor that ``keys`` lead to in the state. If ``like`` has its shape, the manifest is not read yet."""
        like = like if hasattr(like, "shape") else self._find(keys)
        return StoredTensor(like.shape, like.dtype, functools.partial(self._shards_of, keys))

    def _find(self, keys: tuple[Any, ...]) -> StoredTensor:
        if keys[0] not in self._sections:
            self._checkpoint = self._checkpoint or Checkpoint(self._path, lazily=True)
            self._sections[keys[0]] = self._checkpoint.stored(keys[0])
        found: Any = self._sections
        for key in keys:
            found = found[key]
        return found

    def _shards_of(self, keys: tuple[Hashable, ...]) -> list[StoredShard]:
        if self._is_marked and not self._sections and not self._marker.exists():
            raise CheckpointError(
                f"The run has left its weights and optimizer state in {self._folder}, and that has been removed. "
                "Read runner.model before you delete the logdir, or load a checkpoint with pt.load_weights."
            )
        return self._find(keys).shards()


def _received(path: Path, folder: Path, pid: int, checkpoint: Checkpoint | None) -> ScratchFiles:
    if (files := _alive.get(str(folder))) is None:
        files = ScratchFiles(path, folder, pid)
        files._checkpoint, files._is_marked = checkpoint, checkpoint is None
        files._take_charge()
    return files


def _let_go(marker: Path, pid: int) -> None:
    if os.getpid() != pid:  # a loader's forked worker
        return
    with contextlib.suppress(OSError, CheckpointError):
        marker.unlink()
        if next(iter(marker.parent.glob("*")), None) is None:
            remove(marker.parent.parent)
