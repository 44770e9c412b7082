"""Torch guards a kernel's build with a file that outlives a killed job, and every later job would wait for it.

That is so up to torch 2.13. Later ones take a lock that ends with its process, and need nothing from here.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

from filelock import FileLock


class _Baton:
    """Builds under a lock that ends with its process. A mark tells a dead holder's file from another program's."""

    def __init__(self, torchs: Any, path: str) -> None:
        self._baton, self._path = torchs(path), Path(path)
        self._turn, self._mark = FileLock(f"{path}.turn"), Path(f"{path}.powertrain")
        self.wait = self._baton.wait

    def try_acquire(self) -> bool:
        self._turn.acquire()
        if self._mark.exists():
            self._path.unlink(missing_ok=True)
        self._mark.touch()
        if not (is_ours := bool(self._baton.try_acquire())):
            self._leave()
        return is_ours

    def release(self) -> None:
        self._baton.release()
        self._leave()

    def _leave(self) -> None:
        self._mark.unlink()
        self._turn.release()


def _import_quietly() -> Any:
    """On a machine without a GPU, torch's CUDA build says so at this import, though nothing is to be compiled."""
    log = logging.getLogger("torch.utils.cpp_extension")
    with mock.patch.object(log, "disabled", True):
        return importlib.import_module(log.name)


def surviving_kills() -> AbstractContextManager[Any]:
    cpp_extension = _import_quietly()
    if not hasattr(cpp_extension, "FileBaton"):
        return contextlib.nullcontext()
    return mock.patch.object(cpp_extension, "FileBaton", functools.partial(_Baton, cpp_extension.FileBaton))
