"""The base of trials: a training run that is observed step by step, and writes only to a scratch folder."""

from __future__ import annotations

import contextlib
import dataclasses
import faulthandler
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

from powertrain.compute.oom_advice import add_advice
from powertrain.engines.engine import Engine
from powertrain.runners.checkpointing.resume_source import ResumeRequest
from powertrain.runners.observer import RunObserver
from powertrain.runners.settings import read_settings
from powertrain.runners.tasks.train import Train

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner

T = TypeVar("T")
_VALID_BATCHES = 2  # in a trial that does not run to the end


@dataclasses.dataclass
class Trial(RunObserver, Generic[T]):
    """Is pickled and sent to every rank. A subclass overrides ``RunObserver``'s hooks, and ``findings``.

    Args:
        micro_batch_size: In place of the script's own.
    """

    micro_batch_size: int | None = dataclasses.field(default=None, kw_only=True)
    launched_at = None  # time.time() before the processes were spawned, if a real run would spawn them too

    def perform(self, runner: Runner, engine: Engine, folder: Path) -> T:
        """On every rank: run the trial with ``folder`` as its scratch folder, and return its findings."""
        faulthandler.register(signal.SIGURG)  # sent on a timeout, to write the stacks into the log
        self._attach(runner, engine, folder)
        try:
            with contextlib.ExitStack() as stack:
                return self.run(stack)
        except Exception as error:
            add_advice(error, engine, runner.batch_size if runner.global_batch_size else 0)
            raise
        finally:
            engine.close(keep_state=False)

    def _attach(self, runner: Runner, engine: Engine, folder: Path) -> None:
        self.runner = runner
        self.engine = engine
        state = runner._run_state
        state.engine = engine
        state.is_running = True
        state.observer = self
        pinned = state.sources.pinned = {"resume": None, "overwrite": True, "verbose": False}
        pinned.update(fast_dev_run=False, model_summary=False)
        if runner.logdir is not None:
            logdir = folder / "logs"
            pinned["logdir"] = str(logdir) if isinstance(runner.logdir, str) else logdir
        if self.micro_batch_size:
            pinned["micro_batch_size"] = self.micro_batch_size
        if not self.is_full_run:
            limit = read_settings(runner, with_properties=False).max_valid_batches or _VALID_BATCHES
            pinned.update(max_valid_batches=min(limit, _VALID_BATCHES), valid_every_steps=None, load_best_on_end=False)
        self.task = Train(runner)
        self.task.resume_request = ResumeRequest.of(runner)

    def run(self, stack: contextlib.ExitStack) -> T:
        """Train, and return the findings. ``stack`` is unwound afterwards."""
        self.task.run(stack)
        return self.findings()

    def findings(self) -> T:
        """The result, once the training has ended. It has to be picklable."""
        raise NotImplementedError
