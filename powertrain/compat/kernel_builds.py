"""Keeps a job that was killed while it built a C++ extension from blocking every later job.

Up to 2.13, torch guards the build with a lock file that outlives its process. Later versions need nothing from here.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from filelock import FileLock

from powertrain.compat.patching import replaced


class _Baton:
    """Torch's ``FileBaton`` within an OS lock, which ends with its process.

    If the marker file exists when we get that lock, torch's lock file is that of a dead job of ours, and is removed.
    """

    def __init__(self, baton_class: Any, path: str) -> None:
        self._baton = baton_class(path)
        self._path = Path(path)
        self._lock = FileLock(f"{path}.turn")
        self._marker = Path(f"{path}.powertrain")
        self.wait = self._baton.wait

    def try_acquire(self) -> bool:
        self._lock.acquire()
        if self._marker.exists():
            self._path.unlink(missing_ok=True)
        self._marker.touch()
        if not (is_ours := bool(self._baton.try_acquire())):
            self._unlock()
        return is_ours

    def release(self) -> None:
        self._baton.release()
        self._unlock()

    def _unlock(self) -> None:
        self._marker.unlink()
        self._lock.release()


def _import_quietly() -> Any:
    """On a machine without a GPU, torch's CUDA build says so at this import, though nothing is to be compiled."""
    log = logging.getLogger("torch.utils.cpp_extension")
    with replaced(log, "disabled", True):
        return importlib.import_module(log.name)


def surviving_kills() -> AbstractContextManager[Any]:
    """The context in which to let a library build its extensions."""
    cpp_extension = _import_quietly()
    if not hasattr(cpp_extension, "FileBaton"):
        return contextlib.nullcontext()
    return replaced(cpp_extension, "FileBaton", functools.partial(_Baton, cpp_extension.FileBaton))
