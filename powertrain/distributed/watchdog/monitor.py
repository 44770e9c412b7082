"""Notices that a process makes no progress, or that a process on another host has failed."""

from __future__ import annotations

import contextlib
import faulthandler
import hashlib
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from powertrain import heartbeat
from powertrain.distributed.watchdog import failed_ranks
from powertrain.distributed.watchdog.diagnosis import Report, collective_counts, diagnose, report_on
from powertrain.errors import HangError, PowertrainError, WorkerError

DEFAULT_SECONDS = 1800.0
_TICK = 0.25
LEAST_START = 30.0  # seconds that processes get to meet, and again to connect, however short the limit
_HELD_ERROR_SECONDS = 20.0  # without progress, after which the other ranks are taken to be out of reach
_PEER_GRACE = 1.0  # seconds for a process to meet by itself the error that another has met

_active: Watchdog | None = None


def _print_and_exit(error: Exception) -> NoReturn:
    with contextlib.suppress(Exception):
        if not isinstance(error, PowertrainError):
            traceback.print_exception(error)
        print(f"powertrain: error: {error}", file=sys.stderr, flush=True)
    os._exit(1)


end_process: Callable[[Exception], Any] = _print_and_exit  # a spawned worker tells its launcher instead


class Watchdog:
    """Its timer never touches the network, which a second thread does, so that a cut link cannot stop it."""

    def __init__(
        self, seconds: float, on_hang: Callable[[PowertrainError], Any], store: Any = None, rank: int = 0, size: int = 1
    ) -> None:
        self.seconds, self.on_hang, self.store, self.rank, self.size = seconds, on_hang, store, rank, size
        self.thread = threading.get_ident()
        self.is_fatal = True
        self.stalled = 0.0
        self.is_connecting = False
        self._idle = 0.0  # seconds since its own last progress
        self._moves = 0  # ticks in which it has made some
        self._others_beats, self._armed_until = 0, 0.0
        self.reports: dict[int, Report] = {}
        self.failure: str | None = None  # of another process
        self.held_error: Exception | None = None  # its own, kept back until the run is saved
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
        # In a job the others end it, once this has shown its stack. But while they connect, all run the same code.
        ends = self.is_fatal and (self.size == 1 or self.is_connecting)
        faulthandler.dump_traceback_later(self.seconds * (1.1 if ends else 0.6), exit=ends, file=2)
        self._armed_until = time.monotonic() + self.seconds * 0.1

    def _time(self) -> None:
        seen, then, since_failure = (0, 0, collective_counts()), time.monotonic(), 0.0
        while not self._closed.wait(_TICK):
            seconds = self.seconds  # before the beats, since a lower limit comes after one
            now, mark = time.monotonic(), (heartbeat.beats, self._others_beats, collective_counts())
            passed = min(now - then, 4 * _TICK)  # time in which the whole process was suspended does not count
            self.stalled = self.stalled + passed if mark == seen else 0.0
            self._idle = self._idle + passed if mark[::2] == seen[::2] else 0.0
            self._moves += not self._idle
            seen, then = mark, now
            if now > self._armed_until:
                self.arm()
            since_failure = since_failure + _TICK if self.failure and self.stalled else 0.0
            if since_failure > _PEER_GRACE:
                self.on_hang(WorkerError(self.failure))
            if self.held_error is not None and self._idle > min(_HELD_ERROR_SECONDS, seconds / 2):
                end_process(self.held_error)
            lead = (4 if len({*self.reports, self.rank}) == self.size else 2) * _TICK  # a silent one gets longer
            if seconds - lead <= self.stalled > seconds / 2:
                reports = {**self.reports, self.rank: report_on(self.thread)}
                self.on_hang(HangError(diagnose(reports, self.size, seconds)))
                self.stalled = 0.0
        faulthandler.cancel_dump_traceback_later()

    @property
    def _round(self) -> float:
        """The seconds between two exchanges of progress through the store."""
        return min(max(_TICK, self.seconds / 20), 10.0)

    def _talk(self) -> None:
        has_reported, told, own, last_round = False, 0, 0, time.monotonic()
        has_answered = self.rank > 0
        while not self._closed.wait(min(max(_TICK, self._idle / 50), self._round, 5.0)):
            try:
                has_answered = has_answered or failed_ranks.answer_if_asked(self.store)
                if self.stalled and self.store.check(["failure"]):
                    self.failure = self.store.get("failure").decode()
                if time.monotonic() < last_round + self._round:
                    continue
                last_round = time.monotonic()
                # One process's work, such as a save, is progress for all. That holds even if it makes collectives:
                # under NCCL the others may have queued theirs long ago.
                has_moved, told = told != self._moves, self._moves
                own += has_moved
                self._others_beats = self.store.add("beats", int(has_moved)) - own
                if self._idle > self.seconds / 4:
                    has_reported = True
                    self.store.set(f"stall/{self.rank}", json.dumps(report_on(self.thread)))
                elif has_reported:
                    has_reported = False
                    self.store.set(f"stall/{self.rank}", "null")
                # Each process reads every other's report, so that waits until the limit is near.
                is_near = self.stalled > max(self.seconds / 4, self.seconds - 10 * self._round)
                ranks = range(self.size if is_near else 0)
                self.reports = {rank: report for rank in ranks if (report := self._report_of(rank))}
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


def all_arrive(name: str, place: str, seconds: float) -> bool:
    """After an error: whether every rank of the job calls this, with one ``name`` and ``place``, within ``seconds``."""
    dog = _active
    if dog is None or dog.store is None:
        return False
    digest = hashlib.sha256(place.encode()).hexdigest()
    return failed_ranks.all_arrive(dog.store, dog.size, f"arrivals/{name}", digest, min(seconds, dog.seconds / 4))


def hold_error(error: Exception | None) -> None:
    """This rank goes on after ``error`` to reach the others. If that stalls, the job ends with it, not as a hang."""
    if _active is not None and _active.size > 1:
        _active.held_error = error


@contextlib.contextmanager
def connecting() -> Iterator[None]:
    """While process groups start, which a short limit must not cut off, and which NCCL itself never gives up."""
    dog = _active
    if dog is None or dog.thread != threading.get_ident():
        yield
        return
    dog.is_connecting = True
    with within_outer_watch(max(dog.seconds, LEAST_START)):
        try:
            yield
        finally:
            dog.is_connecting = False
            heartbeat.beat()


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
