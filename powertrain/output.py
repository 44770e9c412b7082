"""Writes to standard output and error. A stream that is closed, full or gone must not end a run."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import sys
from typing import Any

_FOR_GOOD = (errno.EPIPE, errno.EIO, errno.EBADF, errno.ECONNRESET)  # the reader or the terminal has gone
NOTEBOOK_VARIABLE = "POWERTRAIN_IN_NOTEBOOK"  # set for the workers that a notebook starts


def in_notebook() -> bool:
    """Whether output goes to a Jupyter notebook."""
    return type(sys.stdout).__module__.startswith(("ipykernel", "google.colab")) or NOTEBOOK_VARIABLE in os.environ


def fill_closed_descriptors() -> None:
    """Open /dev/null for each missing standard stream, or the next file to be opened would get its descriptor."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def show(line: object) -> None:
    """As ``print(line, flush=True)``."""
    write(sys.stdout, f"{line}\n")


def show_result(result: object, stream: Any = None) -> None:
    """Print what a command was asked for. The reader may leave early, but any other failure is an error."""
    stream = stream or sys.stdout
    try:
        print(result, file=stream, flush=True)
    except BrokenPipeError:
        _discard(stream, for_good=True)


def flush() -> None:
    write(sys.stdout, "")


def write(stream: Any, text: str) -> None:
    """Write and flush, or else drop the text."""
    if stream is None:  # the process was started without it
        return
    try:
        try:
            stream.write(text)
        except UnicodeEncodeError:
            stream.write(text.encode("ascii", "backslashreplace").decode())
        stream.flush()
    except ValueError:  # the program has closed it
        pass
    except OSError as error:
        with contextlib.suppress(OSError, ValueError, AttributeError):  # it may have no descriptor
            _discard(stream, for_good=error.errno in _FOR_GOOD)


def drop_if_gone() -> None:
    """After a hangup, the user's own ``print`` would raise before the run has saved."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError, RuntimeError):  # no descriptor, or in mid-print
            poll = select.poll()
            poll.register(stream.fileno(), 0)
            if any(events & (select.POLLHUP | select.POLLERR) for _, events in poll.poll(0)):
                _discard(stream, for_good=True)


def _discard(stream: Any, for_good: bool) -> None:
    """Empty the buffer, which would fail every later ``print``, and then the exit."""
    descriptor = stream.fileno()
    with open(os.dup(descriptor), "wb") as before, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)
        stream.flush()
        if not for_good:
            os.dup2(before.fileno(), descriptor)


class SafeStream:
    """A stream whose writes never raise, for a library such as a progress bar."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        write(self._stream, text)

    def flush(self) -> None:
        """``write`` flushes already."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __eq__(self, other: object) -> bool:  # tqdm fits a bar to the terminal only if its file equals sys.stdout
        return other is self or other is self._stream

    def __hash__(self) -> int:
        return hash(self._stream)
