"""Keeps a second job out of a run's folder in object storage, which has no locks.

A job holds the folder while it renews the object ``.lease/GENERATION-ID``. To take the folder it writes one of the next
generation, and then lists them all: of two jobs that do so at once, at least one sees the other and steps back. That
needs no conditional write, only a listing that shows what has been written. No two machines' clocks are compared.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import random
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from powertrain.errors import CheckpointError, StorageError
from powertrain.paths.remote_path import RemotePath, start_periodic, write_guards

log = logging.getLogger("powertrain")
RENEW_SECONDS = 3.0
EXPIRY_SECONDS = 30.0
_NAME = re.compile(r"(\d+)-[0-9a-f]{32}")


@contextlib.contextmanager
def leased(logdir: RemotePath) -> Iterator[None]:
    """Until the block ends, this process changes nothing in ``logdir`` unless it still holds the lease."""
    logdir.check_bucket()
    lease = _Lease(logdir)
    lease.acquire()
    stop = start_periodic(lease.renew_until, "powertrain-lease")
    write_guards[logdir] = lease.guard
    stray = Path(str(logdir))  # what pathlib makes of the URL
    was_there = os.path.exists(stray)
    try:
        yield
    finally:
        if os.path.exists(stray) and not was_there:
            log.warning(
                "The script has taken the URL in runner.logdir for a path, and written to the local folder %s, which "
                "is not uploaded. Use runner.log_file, or fsspec.open.",
                stray,
            )
        stop.set()
        write_guards.pop(logdir, None)
        with contextlib.suppress(StorageError):  # it expires
            lease.release()


def _process_space() -> str | None:
    """The same in two processes only if one can look the other up by its id."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return None


def _holder(text: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(holder := json.loads(text), dict) and isinstance(holder.get("pid"), int):
            return holder
    return {}


def _has_died_here(holder: dict[str, Any]) -> bool:
    if not holder.get("space") or holder["space"] != _process_space():
        return False
    try:
        return psutil.Process(holder["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
    except psutil.Error:
        return False


class _Lease:
    def __init__(self, logdir: RemotePath) -> None:
        self.logdir = logdir
        self.folder = logdir / ".lease"
        self.id = uuid.uuid4().hex
        self.generation = 0
        self._renewals = 0
        self._renewed_at = 0.0
        self._is_held = False
        self._lock = threading.RLock()

    @property
    def _own(self) -> RemotePath:
        return self.folder / f"{self.generation:08d}-{self.id}"

    def _others(self) -> dict[RemotePath, int]:
        """With their generations."""
        matches = ((path, _NAME.fullmatch(path.name)) for path in self.folder.iterdir())
        return {path: int(match[1]) for path, match in matches if match and not path.name.endswith(self.id)}

    def _read_others(self) -> dict[RemotePath, bytes]:
        found = {}
        for path in self._others():
            with contextlib.suppress(FileNotFoundError):
                found[path] = path.read_bytes()
        return found

    def _write(self) -> None:
        self._renewals += 1
        start = time.time()  # the monotonic clock stands still while a machine sleeps
        holder = {"host": socket.gethostname(), "pid": os.getpid(), "space": _process_space()}
        self._own.write_bytes(json.dumps({**holder, "renewals": self._renewals}).encode())
        self._renewed_at = start

    def acquire(self) -> None:
        while True:
            ended = self._wait_for_others()
            self.generation = 1 + max((int(path.name.partition("-")[0]) for path in ended), default=0)
            self._write()
            if self._read_others().items() <= ended.items():
                break
            self._own.unlink()
            time.sleep(random.SystemRandom().uniform(0, RENEW_SECONDS))
        self._is_held = True
        for path in ended:
            path.unlink()

    def _wait_for_others(self) -> dict[RemotePath, bytes]:
        """Returns the leases of other jobs once all have ended, and raises if one is renewed instead."""
        deadlines: dict[RemotePath, float] = {}
        first_seen: dict[RemotePath, bytes] = {}
        has_said_so = False
        start = time.monotonic()
        while True:
            found = self._read_others()
            live = {path: text for path, text in found.items() if text and not _has_died_here(_holder(text))}
            for path, text in live.items():
                holder = _holder(text)
                who = f"process {holder.get('pid')} on {holder.get('host')}"
                if first_seen.setdefault(path, text) != text:
                    raise CheckpointError(
                        f"The logdir {self.logdir} is in use by another job ({who}). End that, or choose another."
                    )
                if path not in deadlines:
                    deadlines[path] = time.monotonic() + EXPIRY_SECONDS - self._age(path)
            left = max((deadlines[path] for path in live), default=0.0) - time.monotonic()
            if not live or left <= 0:
                return found
            if not has_said_so and time.monotonic() - start > 2 * RENEW_SECONDS:
                log.warning("Note: Waiting %d s for the lease of a killed job on %s to expire.", left + 1, self.logdir)
                has_said_so = True
            time.sleep(min(left, RENEW_SECONDS / 6))

    def _age(self, path: RemotePath) -> float:
        """A lower bound, by the store's own clock, which a new object shows."""

        def modified(fs: Any, url: str) -> float | None:
            with contextlib.suppress(NotImplementedError, FileNotFoundError):
                return fs.modified(url).timestamp()
            return None

        clock = self.folder / f"clock-{self.id}"
        clock.write_bytes(b"")
        try:
            now, then = clock.request("read", modified), path.request("read", modified)
        finally:
            clock.unlink()
        return 0.0 if now is None or then is None else max(0.0, now - then - 1)  # S3 counts whole seconds

    def _confirm(self, renew: bool) -> None:
        with self._lock:
            if self._is_held and renew:
                self._write()
            if self._is_held and any(generation > self.generation for generation in self._others().values()):
                self._is_held = False
            if not self._is_held:
                raise StorageError(
                    f"Another job has taken over the logdir {self.logdir}, since this one was out of reach for "
                    f"{EXPIRY_SECONDS:.0f} s. This one writes nothing more there."
                )

    def guard(self, path: RemotePath) -> None:
        if not path.is_relative_to(self.folder):
            self._confirm(renew=abs(time.time() - self._renewed_at) > EXPIRY_SECONDS / 3)

    def renew_until(self, stop: threading.Event) -> None:
        while not stop.wait(RENEW_SECONDS):
            try:
                self._confirm(renew=True)
            except StorageError as error:  # the next write raises it too
                if not self._is_held:
                    if not stop.is_set():
                        log.warning("%s", error)
                    return

    def release(self) -> None:
        """It stays, empty, so that a job that lost the folder earlier still finds a later generation."""
        with self._lock:
            was_held, self._is_held = self._is_held, False
            if was_held:
                self._own.write_bytes(b"")
            else:
                self._own.unlink()
