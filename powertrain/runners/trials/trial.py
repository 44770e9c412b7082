"""A training run that is watched step by step, and leaves no mark outside a scratch folder."""

from __future__ import annotations

import contextlib
import dataclasses
import faulthandler
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from powertrain.compute.oom_advice import add_advice
from powertrain.compute.workload import Step
from powertrain.engines.engine import Engine
from powertrain.errors import ConfigError
from powertrain.loggers.base import Logger
from powertrain.runners.checkpointing.resume_source import Wish
from powertrain.runners.checkpointing.save import Saver
from powertrain.runners.data.feed import Feed
from powertrain.runners.loop import Loop
from powertrain.runners.metric_reduction import Sums
from powertrain.runners.passes import Passes
from powertrain.runners.settings import Settings, read_settings
from powertrain.runners.tasks import Train

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner

T = TypeVar("T")
VALID_BATCHES = 2


@dataclasses.dataclass
class Trial(Generic[T]):
    """Is sent to the processes. A subclass looks at the steps, and says what it has found."""

    micro_batch_size: int | None = dataclasses.field(default=None, kw_only=True)
    is_whole = False  # it runs to the end, and validates on everything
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
        runner._engine_in_use, runner._is_running, runner._is_trial = engine, True, True
        pinned = runner._sources.pinned = {"resume": None, "overwrite": True, "verbose": False}
        if runner.logdir is not None:
            pinned["logdir"] = (str if isinstance(runner.logdir, str) else Path)(folder / "logs")
        if self.micro_batch_size:
            pinned["micro_batch_size"] = self.micro_batch_size
        if not self.is_whole:
            limit = read_settings(runner, with_properties=False).max_valid_batches or VALID_BATCHES
            pinned.update(max_valid_batches=min(limit, VALID_BATCHES), valid_every_steps=None, load_best_on_end=False)
        self.task = _TrialTask(runner, self)
        self.task.wish = Wish.of(runner)

    def run(self, stack: contextlib.ExitStack) -> T:
        self.task.run(stack)
        return self.findings()

    def built(self, feeds: list[Feed]) -> None:
        """The plain objects are there, and the engine has not taken them yet."""

    def pause(self) -> None:
        """Something other than a step has taken time."""

    def before_step(self, step: Step) -> None: ...

    def after_step(self, loop: Loop, step: Step) -> None: ...

    def findings(self) -> T:
        raise NotImplementedError


class _IdleSaver(Saver):
    """It takes the memory that a save would, and writes nothing."""

    def save(self, places: Sequence[Path], wait: bool = False) -> None:
        pass


class _WatchedLoop(Loop):
    trial: Trial[Any]

    def _train_on(self, feed: Feed) -> None:
        self.trial.pause()
        super()._train_on(feed)

    def _train_step(self, step: Step, key: str, sums: Sums) -> None:
        self.trial.before_step(step)
        validated = self.progress.validated_step
        super()._train_step(step, key, sums)
        if self.progress.validated_step != validated:
            self.trial.pause()
        self.trial.after_step(self, step)


class _TrialTask(Train):
    def __init__(self, runner: Runner, trial: Trial[Any]) -> None:
        super().__init__(runner)
        self.trial = trial
        self.saver_class = Saver if trial.is_whole else _IdleSaver  # a whole run's callbacks may read `best`

    def _build(self) -> tuple[Settings, list[Feed], dict[str, Any]]:
        settings, feeds, callbacks = super()._build()
        if not any(feed.train for feed in feeds):
            raise ConfigError("No loader's name starts with 'train', so there is no step to measure.")
        self.trial.built(feeds)
        return settings, feeds, callbacks

    def _build_loggers(self) -> dict[str, Logger]:
        return {}

    def _make_loop(self, passes: Passes, feeds: list[Feed], settings: Settings, saver: Saver) -> Loop:
        if not self.trial.is_whole:  # it may export or upload the result, or read a checkpoint
            passes.events.handlers["on_experiment_end"] = []
        loop = _WatchedLoop(passes, feeds, settings, saver)
        loop.trial = self.trial
        return loop
