"""Turns SIGTERM, SIGINT and the like into a request to stop, so that a run can save first."""

from __future__ import annotations

import contextlib
import multiprocessing.util
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from powertrain import output

STOPPING = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGINT", "SIGHUP") if hasattr(signal, name)]
_catchers = 0


@contextlib.contextmanager
def caught(on_signal: Callable[[int], None]) -> Iterator[None]:
    """Call ``on_signal`` in place of dying. A second Ctrl-C raises.

    A handler of the user's own stays, and a signal that is ignored, as SIGHUP is under nohup, stays ignored.
    """
    global _catchers
    interrupts: list[int] = []
    owner = os.getpid()

    def handle(number: int, frame: Any) -> None:
        if number == signal.SIGINT:
            interrupts.append(number)
            if len(interrupts) > 1:
                raise KeyboardInterrupt
        if os.getpid() == owner:  # a loader's workers inherit this
            output.drop_if_gone()
            on_signal(number)
            if number == signal.SIGINT:
                say("Ctrl-C again quits at once.")

    with contextlib.ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for number in STOPPING:
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    undo.callback(signal.signal, number, signal.signal(number, handle))
        _catchers += 1
        try:
            yield
        finally:
            _catchers -= 1


def say(line: str) -> None:
    """Print a line to standard error, also from a signal handler."""
    with contextlib.suppress(RuntimeError):  # the signal has come in the middle of another print
        output.write(sys.stderr, f"{line}\n")


def _shield_child() -> None:
    """Make a forked child obey only its parent's SIGTERM.

    Slurm signals a loader's workers too, and the run needs them until it has saved.
    """
    if not _catchers:
        return
    if not hasattr(signal, "sigwaitinfo"):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        return
    parent = os.getppid()

    def wait_for_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent and os.getppid() == parent:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=wait_for_parent, daemon=True).start()


multiprocessing.util.register_after_fork(_shield_child, lambda shield: shield())
