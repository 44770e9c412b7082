"""Runs trials in fresh processes, under a limit of time and memory, and says why one has failed."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import re
import shutil
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import psutil

from powertrain.compute.devices import is_discrete
from powertrain.compute.oom_advice import is_out_of_memory
from powertrain.distributed import process_groups
from powertrain.distributed.launcher.spawn import Supervision, spawn_one, supervision
from powertrain.distributed.launcher.transport import why_unsendable
from powertrain.engines.engine import Engine
from powertrain.errors import ConfigError, HangError, Interrupted, UnsendableError, UnsupportedError, WorkerError
from powertrain.runners.trials.timing import Timing, TimingTrial
from powertrain.runners.trials.trial import Trial
from powertrain.sizes import show_bytes

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner

T = TypeVar("T")
Status = Literal["unavailable", "skipped", "refused", "out of memory", "crashed", "timed out"]
_POLL_SECONDS = 0.1


class Failure(Exception):
    """Why an engine has no result. Its ``__cause__`` is the trial's own error, if there was one."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(status, reason)
        self.status = status
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.status}: {self.reason.splitlines()[0]}"


def refuse_within_job(what: str, instead: str) -> None:
    """Raise under torchrun or its like. The message starts with ``what``, and ends with the advice ``instead``."""
    if process_groups.is_in_job():
        raise ConfigError(f"{what} starts trials of its own, which it cannot under torchrun or its like. {instead}")


def launch(runner: Runner, engine: Engine, trial: Trial[T], folder: Path) -> T:
    """Run a trial as ``run()`` would: in this process, or in those that the engine spawns. Returns its findings."""
    trial.launched_at = time.time() if engine.spawns else None  # type: ignore[assignment]
    with _without_loggers(runner):
        return engine.launch(functools.partial(trial.perform, runner, engine, folder))


@contextlib.contextmanager
def _without_loggers(runner: Runner) -> Iterator[None]:
    loggers = runner.loggers
    runner.loggers = None
    try:
        yield
    finally:
        runner.loggers = loggers


@dataclasses.dataclass
class TrialLauncher:
    """Runs trials of one runner, each in fresh processes.

    Args:
        runner: Is pickled for each trial, and stays as it is.
        scratch: A folder for the trials' files.
        rebuild: In a fresh process, runs the runner's script again and launches the trial there. It serves an engine
            that would train in the script's own process, and so has to find all that the script has set up.
        always_rebuilds: Use ``rebuild`` for the engines that spawn processes too.
    """

    runner: Runner
    scratch: Path
    rebuild: Callable[[Engine, Trial[Any], Path], Any] | None = None
    always_rebuilds: bool = False

    def __post_init__(self) -> None:
        self._numbers = itertools.count()
        self.launcher_memory = psutil.Process().memory_info().rss
        self.runner.model  # noqa: B018  (loads the weights that a sharded run has left in files)

    def run(self, engine: Engine, trial: Trial[T], seconds: float | None = None, log: Path | None = None) -> T:
        """Run one trial.

        Args:
            engine: To run it on.
            trial: What to measure.
            seconds: Its time limit.
            log: A file to which the processes' output is appended.

        Returns:
            The trial's findings.

        Raises:
            Failure: If it is refused, crashes, times out or runs out of memory.
        """
        folder = self.scratch / f"trial-{next(self._numbers)}"
        folder.mkdir()
        kills = _oom_kill_count()
        with (log or folder / "log").open("ab", buffering=0) as file:
            token = supervision.set(Supervision(file, _Limits(engine, seconds, isinstance(trial, TimingTrial)).check))
            try:
                found = self._launch(engine, trial, folder)
            except (Failure, Interrupted):
                raise
            except (Exception, SystemExit) as error:
                file.write("".join(traceback.format_exception(error.__cause__ or error)).encode(errors="replace"))
                raise _explain(error, _oom_kill_count() > kills) from error
            finally:
                supervision.reset(token)
                shutil.rmtree(folder, ignore_errors=True)
        if isinstance(found, Timing):
            self._account_memory(found, engine)
        return found

    def _launch(self, engine: Engine, trial: Trial[T], folder: Path) -> T:
        if engine.spawns and (reason := why_unsendable(self.runner.loggers)):
            raise UnsendableError(
                f"Cannot send the loggers to worker processes ({reason}). Create them in get_loggers."
            )
        if self.rebuild is not None and (self.always_rebuilds or not engine.spawns):
            return spawn_one(functools.partial(self.rebuild, engine, trial, folder))
        if engine.spawns:
            return launch(self.runner, engine, trial, folder)
        with _without_loggers(self.runner):
            return spawn_one(functools.partial(launch, self.runner, engine, trial, folder))

    def _account_memory(self, timing: Timing, engine: Engine) -> None:
        """Hold the peak to the limit, and add this process's memory to the job's."""
        limit = engine.memory_limit
        if limit and (timing.peak_memory or 0) > limit:
            raise _over_limit(timing.peak_memory or 0, limit)
        if engine.spawns and timing.job_host_memory:  # the script's own process waits beside them
            waiting = self.launcher_memory - getattr(psutil.Process().memory_info(), "shared", 0)
            timing.job_host_memory += max(waiting, 0)
            if not is_discrete(engine.device):
                timing.job_memory = timing.job_host_memory


class _Limits:
    """``check`` is polled while a trial runs, and ends it by raising a Failure."""

    def __init__(self, engine: Engine, seconds: float | None, is_measured: bool) -> None:
        self.seconds = seconds
        self.began = time.monotonic()
        self.next_poll = 0.0
        self.process_bytes = engine.memory_limit if is_measured and engine.device.type == "cpu" else None
        # Well before the system would swap, or kill whichever process it likes.
        self.job_bytes = int(0.95 * psutil.virtual_memory().available)

    def check(self, pids: list[int]) -> None:
        now = time.monotonic()
        if now < self.next_poll:
            return
        self.next_poll = now + _POLL_SECONDS
        with contextlib.suppress(psutil.Error):
            sizes = [psutil.Process(pid).memory_info() for pid in pids]
            if self.process_bytes and (largest := max(size.rss for size in sizes)) > self.process_bytes:
                raise _over_limit(largest, self.process_bytes)
            if sum(size.rss - getattr(size, "shared", 0) for size in sizes) > self.job_bytes:
                raise Failure("out of memory", f"It needs more than the {show_bytes(self.job_bytes)} that are free.")
        if self.seconds is not None and now - self.began > self.seconds:
            _dump_stacks(pids)
            raise Failure("timed out", f"It had not ended after {self.seconds:.0f} s. Its log shows where it stood.")


def _dump_stacks(pids: list[int]) -> None:
    for pid in pids:
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            for process in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
                os.kill(process.pid, signal.SIGURG)
                time.sleep(0.2)  # one after the other, since they share the log


def _over_limit(size: int, limit: int) -> Failure:
    return Failure("out of memory", f"A process took {show_bytes(size)}, over the limit of {show_bytes(limit)}.")


def _oom_kill_count() -> int:
    with contextlib.suppress(OSError):
        if found := re.search(r"oom_kill (\d+)", Path("/proc/vmstat").read_text()):
            return int(found[1])
    return 0


def _explain(error: BaseException, has_system_killed: bool) -> Failure:
    if is_out_of_memory(error) or (has_system_killed and isinstance(error, WorkerError)):
        return Failure("out of memory", str(error) or type(error).__name__)
    if isinstance(error, HangError):
        return Failure("timed out", str(error))
    if isinstance(error, (UnsupportedError, UnsendableError)):
        return Failure("refused", str(error))
    if isinstance(error, WorkerError):
        return Failure("crashed", str(error).partition(" The system does that")[0])
    return Failure("crashed", f"{type(error).__name__}: {error}")
