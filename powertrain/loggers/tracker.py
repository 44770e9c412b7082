"""What loggers share whose client may be slow or down: a thread of their own, so that training never waits or ends."""

from __future__ import annotations

import logging
import queue
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from powertrain.loggers.base import Logger, Scope
from powertrain.loggers.naming import settings_of
from powertrain.validation import Count, Positive, check_value

if TYPE_CHECKING:
    import numpy as np

    from powertrain.runners.runner import Runner

log = logging.getLogger("powertrain")
_BACKLOG = 10_000  # calls
_RETRY_SECONDS = 30.0
_FLUSH_SECONDS = 5.0


class Run(NamedTuple):
    """What a tracker needs to find its own record of a run."""

    id: str
    logdir: Path | None
    step: int
    is_resumed: bool


class _Courier:
    """Makes calls in order, with the client that ``connect`` returns once it has worked."""

    def __init__(self, name: str, connect: Callable[[], Any]) -> None:
        self.name = name
        self._calls: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self._sent = self._made = self._failed = 0
        self._is_connected = self._is_failing = self._is_behind = False
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._work, args=(connect,), name=name, daemon=True)
        self._thread.start()

    def _complain(self, cause: Exception | str) -> None:
        if not self._is_failing:
            self._is_failing = True
            text = cause if isinstance(cause, str) else f"{type(cause).__name__}: {str(cause).strip()[:500]}"
            log.warning("%s cannot log, and the run goes on without it for now. %s", self.name, text)

    def _work(self, connect: Callable[[], Any]) -> None:
        while not self._is_connected:
            try:
                client = connect()
                self._is_connected, self._is_failing = True, False
            except Exception as error:
                self._complain(error)
                if self._leaving.is_set():
                    return
                self._leaving.wait(_RETRY_SECONDS)  # the end of the run brings on a last try
        while call := self._calls.get():
            try:
                call[0](client, *call[1:])
                self._is_failing = False
            except Exception as error:
                self._failed += 1
                self._complain(error)
            self._made += 1

    def send(self, *call: Any) -> None:
        if self._sent - self._made < _BACKLOG:
            self._sent += 1
            self._calls.put(call)
        else:
            self._complain(f"{_BACKLOG:,} calls are waiting, so newer ones are dropped.")

    def flush(self, call: Callable[[Any], None]) -> None:
        """Wait a little for all calls and this one. A client that has once been too slow is not waited for again."""
        self.send(call)
        deadline = time.monotonic() + _FLUSH_SECONDS
        while self._made < self._sent and not (self._is_behind or self._is_failing):
            time.sleep(0.002)
            if time.monotonic() > deadline:
                self._is_behind = True
                log.warning("%s is slow to answer, so checkpoints no longer wait for it.", self.name)

    def close(self, patience: float) -> None:
        """Wait for as long as a call succeeds every ``patience`` seconds."""
        self._calls.put(())
        self._leaving.set()
        done, deadline = self._made - self._failed, time.monotonic() + patience
        while self._thread.is_alive() and time.monotonic() < deadline:
            self._thread.join(0.05)
            if self._made - self._failed > done:
                done, deadline = self._made - self._failed, time.monotonic() + patience
        if lost := self._sent - self._made + self._failed:
            log.warning("%s has lost %d of its %d calls.", self.name, lost, self._sent)


class Tracker(Logger):
    """Scalars go by the update: ``LOADER/NAME`` for a pass, and ``LOADER_step/NAME`` at every ``every_steps``."""

    def __init__(self, every_steps: int, timeout: float) -> None:
        self.every_steps = check_value("every_steps", every_steps, Count)
        self.timeout = check_value("timeout", timeout, Positive)
        self._courier: _Courier | None = None
        self._runner: Runner | None = None

    # These run in the tracker's thread. What `_open` returns is the others' first argument.

    def _open(self, run: Run) -> Any:
        raise NotImplementedError

    def _write_scalars(self, client: Any, scalars: dict[str, float], step: int) -> None:
        raise NotImplementedError

    def _write_settings(self, client: Any, settings: dict[str, Any], step: int) -> None:
        raise NotImplementedError

    def _write_image(self, client: Any, name: str, image: np.ndarray, step: int) -> None:
        raise NotImplementedError

    def _write_file(self, client: Any, path: Path, step: int) -> None:
        raise NotImplementedError

    def _flush(self, client: Any) -> None: ...

    def _finish(self, client: Any, error: BaseException | None) -> None:
        raise NotImplementedError

    def start(self, runner: Runner) -> None:
        logdir = None if runner.logdir is None else Path(runner.logdir).absolute()
        run = Run(runner.run_id, logdir, runner.step, runner.is_resumed)
        self._courier, self._runner = _Courier(type(self).__name__, lambda: self._open(run)), runner

    def _send(self, write: Callable[..., None], *arguments: Any) -> None:
        if self._courier is not None:
            self._courier.send(write, *arguments)

    def log_metrics(self, metrics: Mapping[str, Any], scope: Scope, runner: Runner) -> None:
        if scope == "batch" and (not runner.is_train_loader or runner.step % self.every_steps):
            return
        group = {"batch": f"{runner.loader_key}_step", "loader": runner.loader_key, "epoch": "_epoch_"}[scope]
        values = metrics.get(group, {}) if scope == "epoch" else metrics
        scalars = {f"{group}/{name}": float(value) for name, value in values.items() if _is_scalar(value)}
        if scope == "epoch":
            scalars["epoch"] = runner.epoch_step
        self._send(self._write_scalars, scalars, runner.step)

    def log_hparams(self, hparams: Mapping[str, Any], runner: Runner) -> None:
        self._send(self._write_settings, settings_of(hparams, runner), runner.step)

    def log_image(self, name: str, image: np.ndarray, runner: Runner) -> None:
        self._send(self._write_image, name, image, runner.step)

    def log_file(self, path: Path, runner: Runner) -> None:
        folder = tempfile.TemporaryDirectory(prefix="powertrain-")  # it lasts as long as the call that holds it
        copy = Path(shutil.copy(path, folder.name))
        self._send(lambda client, step, held: self._write_file(client, copy, step), runner.step, folder)

    def state_dict(self) -> dict[str, Any]:
        """A kill after the checkpoint should lose nothing before it."""
        if self._courier is not None:
            self._courier.flush(self._flush)
        return {}

    def close(self) -> None:
        courier, runner, self._courier, self._runner = self._courier, self._runner, None, None
        if courier is not None and runner is not None:
            courier.send(self._finish, runner.exception)
            courier.close(self.timeout)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, (int, float)) or (hasattr(value, "reshape") and len(value.reshape(-1)) == 1)
