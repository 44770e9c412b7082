"""A training run that is watched step by step, and leaves no mark outside a scratch folder."""

from __future__ import annotations

import contextlib
import dataclasses
import faulthandler
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

from powertrain.compute.oom_advice import add_advice
from powertrain.engines.engine import Engine
from powertrain.runners.checkpointing.resume_source import Wish
from powertrain.runners.observer import RunObserver
from powertrain.runners.settings import read_settings
from powertrain.runners.tasks import Train

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner

T = TypeVar("T")
VALID_BATCHES = 2


@dataclasses.dataclass
class Trial(RunObserver, Generic[T]):
    """Is sent to the processes. A subclass looks at the steps, and says what it has found."""

    micro_batch_size: int | None = dataclasses.field(default=None, kw_only=True)
    launched_at = None  # by time.time(), where the user would have waited for the processes too

    def perform(self, runner: Runner, engine: Engine, folder: Path) -> T:
        faulthandler.register(signal.SIGURG)  # for a supervisor that has lost patience
        self._take(runner, engine, folder)
        try:
            with contextlib.ExitStack() as stack:
                return self.run(stack)
        except Exception as error:
            add_advice(error, engine, runner.batch_size if runner.global_batch_size else 0)
            raise
        finally:
            engine.close(keep_state=False)

    def _take(self, runner: Runner, engine: Engine, folder: Path) -> None:
        self.runner, self.engine, self.folder = runner, engine, folder
        runner._run_state.engine, runner._run_state.is_running, runner._run_state.observer = engine, True, self
        pinned = runner._run_state.sources.pinned = {"resume": None, "overwrite": True, "verbose": False}
        if runner.logdir is not None:
            pinned["logdir"] = (str if isinstance(runner.logdir, str) else Path)(folder / "logs")
        if self.micro_batch_size:
            pinned["micro_batch_size"] = self.micro_batch_size
        if not self.is_full_run:
            limit = read_settings(runner, with_properties=False).max_valid_batches or VALID_BATCHES
            pinned.update(max_valid_batches=min(limit, VALID_BATCHES), valid_every_steps=None, load_best_on_end=False)
        self.task = Train(runner)
        self.task.wish = Wish.of(runner)

    def run(self, stack: contextlib.ExitStack) -> T:
        self.task.run(stack)
        return self.findings()

    def findings(self) -> T:
        raise NotImplementedError
