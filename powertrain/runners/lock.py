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

log = logging.getLogger("powertrain")
_PATIENCE = 2.0  # seconds, for the workers of a launcher that has just been killed
_held: set[Path] = set()  # a POSIX lock does not keep out its own process


@contextlib.contextmanager
def locked(logdir: Path) -> Iterator[None]:
    path = logdir.resolve() / ".lock"
    if path in _held:
        raise _in_use(logdir, "another run of this process")
    created = [folder for folder in path.parents if not folder.exists()]
    descriptor = _acquire(path, logdir) if os.name == "posix" else None
    _held.add(path)
    try:
        yield
    finally:
        _held.discard(path)
        if descriptor is not None:
            path.unlink(missing_ok=True)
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
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, not inherited by a loader's workers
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
            raise _in_use(logdir, holder)
        time.sleep(0.1)


def _in_use(logdir: Path, holder: str) -> CheckpointError:
    return CheckpointError(f"The logdir {logdir} is in use by another job ({holder}). End that, or choose another.")
