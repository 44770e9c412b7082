"""How a rank that has failed coordinates with the others: through the store, as they may be in any collective."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

from powertrain.checkpoints.background import wait_for_writes
from powertrain.errors import WorkerError

_POLL_SECONDS = 0.02
_ANSWER_SECONDS = 2.0  # for rank 0 to show that it is alive


class OtherRankError(WorkerError):
    """Another rank has failed, and raises the error itself."""


def _wait_until(condition: Callable[[], Any], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (is_met := bool(condition())) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return is_met


def _in_thread(call: Callable[[], Any]) -> threading.Thread:
    """A call of the store does not return over a broken link, and raises once rank 0 is gone."""

    def run() -> None:
        with contextlib.suppress(RuntimeError):
            call()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread


def all_arrive(store: Any, size: int, name: str, location: str, seconds: float) -> bool:
    """Whether all ranks call this with the same ``name`` and ``location`` in time. All get the same answer."""
    outcomes = []

    def arrive() -> None:
        store.add(f"{name}/{location}", 1)
        _wait_until(lambda: store.add(f"{name}/{location}", 0) == size or store.check([name]), seconds)
        outcomes.append(store.compare_set(name, "", "all" if store.add(f"{name}/{location}", 0) == size else "some"))

    _in_thread(arrive).join(seconds + _ANSWER_SECONDS)
    return outcomes == [b"all"]


def wait_for_checkpoints(store: Any, rank: int, seconds: float) -> None:
    """This rank's exit ends all others, and rank 0 may be writing a checkpoint in the background."""
    if rank == 0:
        _in_thread(wait_for_writes).join(seconds)
        return
    is_heard = threading.Event()

    def ask() -> None:
        store.set("ending", "")
        if _wait_until(lambda: store.check(["ending/heard"]), _ANSWER_SECONDS):
            is_heard.set()
            _wait_until(lambda: store.check(["ending/written"]), seconds)

    thread = _in_thread(ask)
    thread.join(_ANSWER_SECONDS)
    if is_heard.is_set():
        thread.join(seconds)


def answer_if_asked(store: Any) -> bool:
    """Rank 0's part in ``wait_for_checkpoints``. Returns whether a rank has asked."""
    if not store.check(["ending"]):
        return False
    store.set("ending/heard", "")

    def finish_writing() -> None:
        wait_for_writes()
        store.set("ending/written", "")

    _in_thread(finish_writing)
    return True
