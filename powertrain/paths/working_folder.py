"""Local folders that stand in for ones in object storage, for code that appends to files or wants a real path."""

from __future__ import annotations

import contextlib
import contextvars
import logging
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from powertrain.errors import StorageError
from powertrain.paths.folders import any_path, copy_file, is_remote
from powertrain.paths.remote_path import RemotePath, in_threads, start_periodic

log = logging.getLogger("powertrain")
UPLOAD_SECONDS = 30.0
_open: dict[RemotePath, _Mirror] = {}
_run_cleanup: contextvars.ContextVar[contextlib.ExitStack] = contextvars.ContextVar("run_cleanup")


def _version(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


class _Mirror:
    """A temporary folder whose new and changed files are uploaded. A file that vanishes from it stays in the store."""

    def __init__(self, remote: RemotePath) -> None:
        self.remote = remote
        self._temporary = Path(tempfile.mkdtemp(prefix="powertrain-"))
        self.local = self._temporary / (remote.name or "run")  # trackers name a run after its folder
        self.local.mkdir()
        self._uploaded: dict[Path, tuple[int, int, int]] = {}
        self._lock = threading.Lock()
        self._is_failing = False

    def remote_of(self, path: Path) -> Path:
        return cast(Path, self.remote / path.relative_to(self.local).as_posix())

    def download(self, source: Path, path: Path) -> None:
        with self._lock:
            copy_file(source, path)
            self._uploaded[path] = _version(path)

    def upload(self) -> None:
        def upload_one(path: Path) -> None:
            with contextlib.suppress(FileNotFoundError):  # its writer has removed it meanwhile
                if (version := _version(path)) != self._uploaded.get(path):
                    copy_file(path, self.remote_of(path))
                    self._uploaded[path] = version

        with self._lock:
            files = (Path(folder, name) for folder, _, names in os.walk(self.local) for name in names)
            in_threads(upload_one, (path for path in files if not (path.is_symlink() or path.match(".*.new"))))

    def try_upload(self) -> None:
        """Logs are no reason to end the training."""
        try:
            self.upload()
        except (StorageError, OSError) as error:
            if not self._is_failing:
                log.warning("%s The run goes on, and its logs are in %s.", error, self.local)
            self._is_failing = True
        else:
            self._is_failing = False

    def upload_until(self, stop: threading.Event) -> None:
        took = 0.0
        while not stop.wait(max(UPLOAD_SECONDS, 20 * took)):  # a log is sent whole, so a long one is sent less often
            start = time.monotonic()
            self.try_upload()
            took = time.monotonic() - start

    def finish(self) -> None:
        try:
            self.upload()
        except (StorageError, OSError) as error:
            raise StorageError(f"{error} What was to go to {self.remote} is kept in {self.local}.") from error
        self.delete()

    def delete(self) -> None:
        shutil.rmtree(self._temporary, ignore_errors=True)


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """``folder``, or for one in object storage a temporary one, which is uploaded when the block ends."""
    if not is_remote(folder):
        yield folder
        return
    mirror = _Mirror(folder)
    try:
        yield mirror.local
    except BaseException:
        mirror.delete()
        raise
    mirror.finish()


@contextlib.contextmanager
def uploading_logs() -> Iterator[None]:
    """The folders that ``of`` makes in this block last until its end."""
    with contextlib.ExitStack() as stack:
        stack.callback(_run_cleanup.reset, _run_cleanup.set(stack))
        yield


@contextlib.contextmanager
def _mirroring(remote: RemotePath) -> Iterator[_Mirror]:
    remote.check_bucket()
    mirror = _open[remote] = _Mirror(remote)
    stop = start_periodic(mirror.upload_until, "powertrain-upload")
    try:
        yield mirror
    finally:
        stop.set()
        del _open[remote]
        try:
            mirror.finish()
        except StorageError as error:
            log.warning("%s", error)


def of(folder: str | os.PathLike[str]) -> Path:
    """Where a logger writes: ``folder`` itself, or for a URL a local one that is uploaded as the run goes."""
    path = any_path(folder)
    if not is_remote(path):
        return path.absolute()
    mirror = next((mirror for remote, mirror in _open.items() if path.is_relative_to(remote)), None)
    mirror = mirror or _run_cleanup.get().enter_context(_mirroring(path))
    return mirror.local / path.relative_to(mirror.remote)


def _mirror_of(path: Path) -> _Mirror | None:
    return next((mirror for mirror in _open.values() if path.is_relative_to(mirror.local)), None)


def download(folder: Path, *patterns: str) -> None:
    """Bring into a working folder the files of its store that match, such as logs that a resumed run continues."""
    if mirror := _mirror_of(folder):
        for source in list(mirror.remote_of(folder).iterdir()):
            if any(Path(source.name).match(pattern) for pattern in patterns) and source.is_file():
                mirror.download(source, folder / source.name)


def delete(path: Path) -> None:
    """Remove a file of a working folder, from its store too."""
    if mirror := _mirror_of(path):
        mirror.remote_of(path).unlink(missing_ok=True)
    path.unlink(missing_ok=True)


def upload_logs() -> None:
    """Before a checkpoint is committed, which must not outlive the rows before it."""
    for mirror in list(_open.values()):
        mirror.try_upload()
