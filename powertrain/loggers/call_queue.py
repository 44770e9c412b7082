"""Makes a tracker's calls in a thread of its own, so that training neither waits for its client nor fails with it."""

from __future__ import annotations

import collections
import logging
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from powertrain.heartbeat import beat

log = logging.getLogger("powertrain")
STEP_METRICS = "step metrics"  # the only kind of call that is dropped to make room
_BACKLOG = 10_000  # calls of that kind
_RETRY_SECONDS = 30.0
_FLUSH_SECONDS = 5.0


class Row(NamedTuple):
    """The scalars of one step, and when they were logged."""

    scalars: dict[str, float]
    step: int
    time: float


class _Call(NamedTuple):
    kind: str  # as a warning names it
    content: Row | Callable[[Any], None]


class CallQueue:
    """Makes calls in order, with the client that ``connect`` returns once it has worked.

    Consecutive rows go to ``write_rows`` together, with up to ``batch_size`` scalars.
    """

    def __init__(
        self, name: str, connect: Callable[[], Any], write_rows: Callable[[Any, list[Row]], None], batch_size: int
    ) -> None:
        self.name = name
        self._write_rows = write_rows
        self._batch_size = batch_size
        self._waiting: collections.deque[_Call] = collections.deque()
        self._changed = threading.Condition()
        # Calls by kind. A call is made once the client has answered, and delivered if that was no error.
        self._sent: collections.Counter[str] = collections.Counter()
        self._made: collections.Counter[str] = collections.Counter()
        self._delivered: collections.Counter[str] = collections.Counter()
        self._dropped = self._first_dropped = self._last_dropped = 0
        self._is_failing = self._is_behind = False
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._work, args=(connect,), name=name, daemon=True)
        self._thread.start()

    def _complain(self, error: Exception) -> None:
        if not self._is_failing:
            self._is_failing = True
            text = f"{type(error).__name__}: {str(error).strip()[:500]}"
            log.warning("%s cannot log, and the run goes on without it for now. %s", self.name, text)

    def _work(self, connect: Callable[[], Any]) -> None:
        while True:
            try:
                client = connect()
                self._is_failing = False
                break
            except Exception as error:
                self._complain(error)
                if self._leaving.is_set():
                    return
                self._leaving.wait(_RETRY_SECONDS)  # the end of the run brings on a last try
        while calls := self._take():
            delivered = calls if self._make(client, calls) else []
            if not delivered and len(calls) > 1:  # a refused step row must not cost a validation's row
                delivered = [call for call in calls if call.kind != STEP_METRICS and self._make(client, [call])]
            with self._changed:
                self._made.update(call.kind for call in calls)
                self._delivered.update(call.kind for call in delivered)

    def _take(self) -> list[_Call]:
        """The next call, or as many rows as fit into a batch. Nothing once the run has ended and none is left."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._leaving.is_set())
            calls: list[_Call] = []
            size = 0
            while self._waiting and isinstance(row := self._waiting[0].content, Row):
                size += max(len(row.scalars), 1)
                if size > self._batch_size:
                    break
                calls.append(self._waiting.popleft())
            if not calls and self._waiting:
                calls.append(self._waiting.popleft())
            return calls

    def _make(self, client: Any, calls: list[_Call]) -> bool:
        first = calls[0].content
        try:
            if isinstance(first, Row):
                self._write_rows(client, [call.content for call in calls if isinstance(call.content, Row)])
            else:
                first(client)
        except Exception as error:
            self._complain(error)
            return False
        self._is_failing = False
        return True

    def waiting(self, kind: str | None = None) -> int:
        """How many calls of a kind, or of any, the client has not answered yet."""
        with self._changed:
            return self._sent[kind] - self._made[kind] if kind else self._sent.total() - self._made.total()

    def send(self, kind: str, content: Row | Callable[[Any], None]) -> None:
        if isinstance(content, Row) and kind == STEP_METRICS and self.waiting(kind) >= _BACKLOG:
            self._drop(content)
            return
        with self._changed:
            self._sent[kind] += 1
            self._waiting.append(_Call(kind, content))
            self._changed.notify()

    def _drop(self, row: Row) -> None:
        if not self._dropped:
            self._first_dropped = row.step
            log.warning(
                "%s is %d steps' metrics behind, and drops newer ones while it is. Validation results, pictures and "
                "files are kept. Raise its every_steps.",
                self.name,
                _BACKLOG,
            )
        self._dropped += 1
        self._last_dropped = row.step

    def flush(self, call: Callable[[Any], None]) -> None:
        """Wait a little for all calls and this one. A client that has once been too slow is not waited for again."""
        self.send("flushes", call)
        deadline = time.monotonic() + _FLUSH_SECONDS
        while self.waiting() and not (self._is_behind or self._is_failing):
            time.sleep(0.002)
            beat()
            if time.monotonic() > deadline:
                self._is_behind = True
                log.warning("%s is slow to answer, so checkpoints no longer wait for it.", self.name)

    def close(self, patience: float) -> None:
        """Wait for as long as a call succeeds every ``patience`` seconds."""
        with self._changed:
            self._leaving.set()
            self._changed.notify()
        lost, deadline = self._undelivered(), time.monotonic() + patience
        while self._thread.is_alive() and time.monotonic() < deadline:
            self._thread.join(0.05)
            beat()  # this wait has a limit of its own, and is no hang
            before, lost = lost, self._undelivered()
            if lost != before:
                deadline = time.monotonic() + patience
        if self._dropped:
            steps = self._dropped, self._first_dropped, self._last_dropped
            log.warning("%s has dropped the metrics of %d steps, between step %d and step %d.", self.name, *steps)
        if lost := self._undelivered():
            kinds = ", ".join(f"{kind} ({count})" for kind, count in lost.items())
            log.warning("%s has lost %d of its %d calls: %s.", self.name, lost.total(), self._sent.total(), kinds)

    def _undelivered(self) -> collections.Counter[str]:
        with self._changed:
            return self._sent - self._delivered
