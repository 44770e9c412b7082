"""Torch guards a kernel's build with a file that outlives a killed job, and every later job would wait for it."""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

from filelock import FileLock
from torch.utils.file_baton import FileBaton


class _Baton(FileBaton):
    """Builds under a lock that ends with its process. A mark tells a dead holder's file from another program's."""

    def try_acquire(self) -> bool:
        self._turn, self._mark = FileLock(f"{self.lock_file_path}.turn"), Path(f"{self.lock_file_path}.powertrain")
        self._turn.acquire()
        if self._mark.exists():
            Path(self.lock_file_path).unlink(missing_ok=True)
        self._mark.touch()
        if not (is_ours := bool(super().try_acquire())):
            self._leave()
        return is_ours

    def release(self) -> None:
        super().release()
        self._leave()

    def _leave(self) -> None:
        self._mark.unlink()
        self._turn.release()


def surviving_kills() -> AbstractContextManager[Any]:
    return mock.patch("torch.utils.cpp_extension.FileBaton", _Baton)
