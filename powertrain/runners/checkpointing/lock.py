"""Keeps a second job out of a run's folder. The system frees the lock however its holder ends."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from powertrain.errors import CheckpointError
from powertrain.paths.folders import is_remote
from powertrain.runners.checkpointing.lease import leased

log = logging.getLogger("powertrain")
_PATIENCE = 2.0  # seconds, for the workers of a launcher that has just been killed
_descriptors: set[int] = set()


def _close_in_child() -> None:
    """A loader's workers would keep the lock after their run has been killed."""
    while _descriptors:
        os.close(_descriptors.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)


def locked(logdir: Path) -> contextlib.AbstractContextManager[None]:
    return leased(logdir) if is_remote(logdir) else _locked_on_disk(logdir)


@contextlib.contextmanager
def _locked_on_disk(logdir: Path) -> Iterator[None]:
    path = logdir.resolve() / ".lock"
    created = [folder for folder in path.parents if not folder.exists()]
    descriptor = _acquire(path, logdir) if os.name == "posix" else None
    if descriptor is not None:
        _descriptors.add(descriptor)
    try:
        yield
    finally:
        if descriptor is not None and descriptor in _descriptors:
            _descriptors.remove(descriptor)
            with contextlib.suppress(OSError):  # the logdir may have been deleted, and even locked by another job
                if os.path.samestat(os.fstat(descriptor), path.stat()):
                    path.unlink()
            os.close(descriptor)
        with contextlib.suppress(OSError):  # a run that never began leaves no folder
            for folder in created:
                folder.rmdir()


def _acquire(path: Path, logdir: Path) -> int:
    import fcntl

    deadline = time.monotonic() + _PATIENCE
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(descriptor), path.stat()):  # else its holder has removed it meanwhile
                os.ftruncate(descriptor, 0)
                os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
                return descriptor
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN, errno.ENOENT):
                log.warning(
                    "Note: %s cannot be locked (%s), so nothing keeps a second job out.", logdir, error.strerror
                )
                return descriptor
        holder = os.read(descriptor, 200).decode(errors="replace")
        os.close(descriptor)
        if time.monotonic() > deadline:
            raise CheckpointError(
                f"The logdir {logdir} is in use by another job ({holder}). End that, or choose another."
            )
        time.sleep(0.1)
