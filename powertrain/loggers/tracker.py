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
    """Makes calls in order, once ``connect`` has worked."""

    def __init__(self, name: str, connect: Callable[[], None]) -> None:
        self.name, self.connect = name, connect
        self.calls: queue.Queue[tuple[Any, ...]] = queue.Queue(_BACKLOG)
        self.is_failing = self.is_behind = self.is_down = False
        self.leaving = threading.Event()
        threading.Thread(target=self._work, name=name, daemon=True).start()

    def _try(self, call: Callable[..., Any], *arguments: Any) -> bool:
        try:
            call(*arguments)
        except Exception as error:
            self.complain(f"{type(error).__name__}: {str(error).strip()[:500]}")
            return False
        self.is_failing = False
        return True

    def complain(self, cause: str) -> None:
        if not self.is_failing:
            self.is_failing = True
            log.warning("%s cannot log, and the run goes on without it for now. %s", self.name, cause)

    def _work(self) -> None:
        while not self._try(self.connect):
            self.is_down = True
            if self.leaving.wait(_RETRY_SECONDS):
                return
        self.is_down = False
        while call := self.calls.get():
            self._try(*call)
            self.calls.task_done()
        self.calls.task_done()

    def send(self, *call: Any) -> None:
        try:
            self.calls.put_nowait(call)
        except queue.Full:
            self.complain(f"{_BACKLOG:,} calls are waiting, so newer ones are dropped.")

    def wait(self, patience: float, in_all: bool) -> bool:
        """Until all calls are made, or ``patience`` seconds have passed: ``in_all``, or since the last one."""
        left, deadline = self.calls.unfinished_tasks, time.monotonic() + patience
        while self.calls.unfinished_tasks and not self.is_down and time.monotonic() < deadline:
            if self.calls.unfinished_tasks < left and not in_all and not self.is_failing:
                left, deadline = self.calls.unfinished_tasks, time.monotonic() + patience
            time.sleep(0.002)
        return not self.calls.unfinished_tasks


class Tracker(Logger):
    """Scalars go by the update: ``LOADER/NAME`` for a pass, and ``LOADER_step/NAME`` after every ``every`` updates."""

    def __init__(self, every: int, timeout: float) -> None:
        self.every, self.timeout = check_value("every", every, Count), check_value("timeout", timeout, Positive)
        self._session: Any = None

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
        clients: list[Any] = []
        self._session = _Courier(type(self).__name__, lambda: clients.append(self._open(run))), clients, runner

    def _send(self, write: Callable[..., None], *arguments: Any) -> None:
        courier, clients, _ = self._session
        courier.send(lambda: write(clients[0], *arguments))

    def log_metrics(self, metrics: Mapping[str, Any], scope: Scope, runner: Runner) -> None:
        if scope == "batch" and (not runner.is_train_loader or runner.step % self.every):
            return
        group = {"batch": f"{runner.loader_key}_step", "loader": runner.loader_key, "epoch": "epoch"}[scope]
        values = metrics.get("_epoch_", {}) if scope == "epoch" else metrics
        scalars = {f"{group}/{name}": float(value) for name, value in values.items() if _is_scalar(value)}
        self._send(
            self._write_scalars, scalars | ({"epoch": runner.epoch_step} if scope == "epoch" else {}), runner.step
        )

    def log_hparams(self, hparams: Mapping[str, Any], runner: Runner) -> None:
        self._send(self._write_settings, settings_of(hparams, runner), runner.step)

    def log_image(self, name: str, image: np.ndarray, runner: Runner) -> None:
        self._send(self._write_image, name, image, runner.step)

    def log_file(self, path: Path, runner: Runner) -> None:
        folder = tempfile.TemporaryDirectory(prefix="powertrain-")  # it lasts as long as the call that holds it
        copy = Path(shutil.copy(path, folder.name))
        self._send(lambda client, step, held: self._write_file(client, copy, step), runner.step, folder)

    def state_dict(self) -> dict[str, Any]:
        """A kill after the checkpoint should lose nothing before it. One that has fallen behind is not waited for."""
        courier = self._session[0]
        is_waited_for = not courier.is_behind or not courier.calls.unfinished_tasks
        self._send(self._flush)
        courier.is_behind = not is_waited_for or not courier.wait(_FLUSH_SECONDS, in_all=True)
        return {}

    def close(self) -> None:
        if self._session is None:
            return
        courier, _, runner = self._session
        self._send(self._finish, runner.exception)
        self._session = None
        courier.send()
        if not courier.wait(self.timeout, in_all=False):
            log.warning(
                "%s has not answered, so %d of its calls are lost.", courier.name, courier.calls.unfinished_tasks
            )
        courier.leaving.set()


def _is_scalar(value: Any) -> bool:
    return isinstance(value, (int, float)) or (hasattr(value, "reshape") and len(value.reshape(-1)) == 1)
