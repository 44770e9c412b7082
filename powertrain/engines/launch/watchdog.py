"""Notices that a process makes no progress, or that a process on another host has failed."""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from powertrain import heartbeat
from powertrain.engines.launch.diagnosis import Report, collective_counts, diagnose, report_on
from powertrain.errors import HangError, PowertrainError, WorkerError

DEFAULT_SECONDS = 1800.0
_TICK = 0.25
_PEER_GRACE = 1.0  # seconds for a process to meet by itself the error that another has met

_active: Watchdog | None = None


def _print_and_exit(error: PowertrainError) -> NoReturn:
    with contextlib.suppress(Exception):
        print(f"powertrain: error: {error}", file=sys.stderr, flush=True)
    os._exit(1)


end_process: Callable[[PowertrainError], Any] = _print_and_exit  # a spawned worker tells its launcher instead


class Watchdog:
    """Its timer never touches the network, which a second thread does, so that a cut link cannot stop it."""

    def __init__(
        self, seconds: float, on_hang: Callable[[PowertrainError], Any], store: Any = None, rank: int = 0, size: int = 1
    ) -> None:
        self.seconds, self.on_hang, self.store, self.rank, self.size = seconds, on_hang, store, rank, size
        self.thread = threading.get_ident()
        self.is_fatal = True
        self.stalled = 0.0
        self._alone = 0.0  # seconds since its last collective
        self._idle = 0.0  # and since its own last progress of any kind
        self._others_beats, self._armed_until = 0, 0.0
        self.reports: dict[int, Report] = {}
        self.failure: str | None = None  # of another process
        self._closed = threading.Event()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        global _active
        targets = [self._time, self._talk] if self.store is not None else [self._time]
        threads = [threading.Thread(target=target, daemon=True) for target in targets]
        _active = self
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            _active = None
            self._closed.set()
            for thread in threads:
                thread.join(_TICK)

    def arm(self) -> None:
        """Set Python's own timer, for native code that keeps the watchdog's threads from running."""
        ends = self.is_fatal and self.size == 1  # else the others end the job, once this has shown its stack
        faulthandler.dump_traceback_later(self.seconds * (1.1 if ends else 0.6), exit=ends, file=2)
        self._armed_until = time.monotonic() + self.seconds * 0.1

    def _time(self) -> None:
        seen, then, since_failure = (0, 0, collective_counts()), time.monotonic(), 0.0
        while not self._closed.wait(_TICK):
            now, mark = time.monotonic(), (heartbeat.beats, self._others_beats, collective_counts())
            passed = min(now - then, 4 * _TICK)  # time in which the whole process was suspended does not count
            self.stalled = self.stalled + passed if mark == seen else 0.0
            self._idle = self._idle + passed if mark[::2] == seen[::2] else 0.0
            self._alone = self._alone + passed if mark[2] == seen[2] else 0.0
            seen, then = mark, now
            if now > self._armed_until:
                self.arm()
            since_failure = since_failure + _TICK if self.failure and self.stalled else 0.0
            if since_failure > _PEER_GRACE:
                self.on_hang(WorkerError(self.failure))
            lead = (4 if len({*self.reports, self.rank}) == self.size else 2) * _TICK  # a silent one gets longer
            if self.seconds - lead <= self.stalled > self.seconds / 2:
                reports = {**self.reports, self.rank: report_on(self.thread)}
                self.on_hang(HangError(diagnose(reports, self.size, self.seconds)))
                self.stalled = 0.0
        faulthandler.cancel_dump_traceback_later()

    def _talk(self) -> None:
        has_reported, pause, told, own = False, _TICK, heartbeat.beats, 0
        while not self._closed.wait(pause):
            pause = min(max(_TICK, self.stalled / 50), 5.0)
            try:
                if self._alone > self.seconds / 4:  # one process's long work, such as a save, is progress for all
                    is_busy, told = told != heartbeat.beats, heartbeat.beats
                    own += is_busy
                    self._others_beats = self.store.add("beats", int(is_busy)) - own
                else:
                    told = heartbeat.beats
                if self.stalled and self.store.check(["failure"]):
                    self.failure = self.store.get("failure").decode()
                if self._idle > self.seconds / 4:
                    has_reported = True
                    self.store.set(f"stall/{self.rank}", json.dumps(report_on(self.thread)))
                    self.reports = {rank: report for rank in range(self.size) if (report := self._report_of(rank))}
                elif has_reported:
                    has_reported, self.reports = False, {}
                    self.store.set(f"stall/{self.rank}", "null")
            except RuntimeError:  # the store was rank 0's
                if not self.reports:
                    self.failure = self.failure or "The connection to rank 0 is lost: its process or host is gone."
                return

    def _report_of(self, rank: int) -> Report | None:
        return json.loads(self.store.get(f"stall/{rank}")) if self.store.check([f"stall/{rank}"]) else None

    def first_failure(self, own: BaseException, is_echo: bool) -> str | None:
        """Tell the other hosts of this process's error. Gives that of another process, if it came first."""
        words = f"The process of rank {self.rank} failed: {type(own).__name__}: {own}"
        self.on_hang = lambda error: None
        time.sleep(2 * _TICK * is_echo)  # for the launcher of a killed process to say so
        first = [self.failure or words]

        def tell() -> None:
            with contextlib.suppress(RuntimeError):
                first[0] = self.store.compare_set("failure", "", first[0]).decode()

        thread = threading.Thread(target=tell, daemon=True)
        thread.start()
        thread.join(1)
        if self.rank == 0 and first[0] == words:  # the store ends with this process
            time.sleep(5 * _TICK)
        return None if first[0] == words else first[0]


@contextlib.contextmanager
def within_outer_watch(seconds: float | None) -> Iterator[bool]:
    """Gives whether a watchdog runs already. It then takes this limit for the while."""
    outer = _active
    if outer is None or outer.thread != threading.get_ident():
        yield False
        return
    before, outer.seconds = outer.seconds, seconds or outer.seconds
    outer.arm()
    try:
        yield True
    finally:
        outer.seconds = before
        outer.arm()
