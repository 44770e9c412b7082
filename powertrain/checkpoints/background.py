"""Runs the slow part of each save in a thread, one after the other, while training goes on."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable


class _Write(threading.Thread):
    """Runs ``write`` after the writes that are under way in this process, and only if ``earlier`` has succeeded."""

    error: BaseException | None = None

    def __init__(self, write: Callable[[], None], earlier: _Write | None) -> None:
        super().__init__(daemon=True)  # so that a second Ctrl-C need not wait
        self._write = [write]  # these lists are emptied, so that a finished write keeps no memory alive
        self._earlier = [earlier]
        self._under_way = _under_way()  # they all use one process group

    def run(self) -> None:
        write, earlier = self._write.pop(), self._earlier.pop()
        while self._under_way:
            self._under_way.pop().join()
        # If `last` were written though the `best` before it has failed, a resumed run would never save that.
        self.error = earlier.error if earlier else None
        if self.error is None:
            try:
                write()
            except BaseException as error:
                self.error = error


def _under_way() -> list[_Write]:
    return [thread for thread in threading.enumerate() if isinstance(thread, _Write) and thread.ident is not None]


def wait_for_writes() -> None:
    """Wait for all background writes of this process, whichever run began them."""
    for thread in _under_way():
        thread.join()


class BackgroundWrites:
    """The writes of one run."""

    def __init__(self) -> None:
        self._writes: collections.deque[_Write] = collections.deque()

    def start(self, write: Callable[[], None]) -> None:
        self._writes.append(_Write(write, self._writes[-1] if self._writes else None))
        self._writes[-1].start()

    def check(self) -> None:
        """Raise the error of a write that has failed."""
        while self._writes and not self._writes[0].is_alive():
            if (error := self._writes.popleft().error) is not None:
                raise error

    def wait(self, patience: float | None = None) -> None:
        """Wait until all have ended, or for ``patience`` seconds."""
        if self._writes:
            self._writes[-1].join(patience)
        self.check()
