"""A worker's training run, from one generation of the job's workers to the next."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from powertrain import output
from powertrain.checkpoints.background import wait_for_writes
from powertrain.checkpoints.in_memory import MemoryCheckpoint
from powertrain.checkpoints.rotation import repair
from powertrain.compat.autograd import hook_tables
from powertrain.compat.modules import hook_tables_of
from powertrain.compute.workload import Workload
from powertrain.distributed.launcher import signals
from powertrain.loggers.base import Logger
from powertrain.paths.working_folder import uploading_logs
from powertrain.runners import exact, setup
from powertrain.runners.checkpointing.fallback import give_memory_to_placeholders
from powertrain.runners.checkpointing.resume_source import ResumeRequest, StartingPoint, find_resumed
from powertrain.runners.checkpointing.run_folder import RunFolder
from powertrain.runners.recovery.hooks import Regroup
from powertrain.runners.recovery.journal import Journal
from powertrain.runners.recovery.point import Point, hand_over
from powertrain.strategy.elastic import ElasticRuntime

if TYPE_CHECKING:
    from powertrain.runners.active_run import TrainingRun
    from powertrain.runners.runner import Runner

T = TypeVar("T")
_BUILT = ("loaders", "model", "criterion", "optimizer", "scheduler", "callbacks")


def _hook_tables(workload: Workload) -> list[Any]:
    of_modules = (table for module in workload.module.modules() for table in hook_tables_of(module))
    return [*of_modules, *(table for one in workload.module.parameters() for table in hook_tables(one) if table)]


class Generations:
    """A survivor keeps its objects and its loggers. All else is set up again, as in a resume.

    Attributes:
        point: The state to go on from, while this rank has a copy of it.
        checkpoint: The same, to read, in a generation that has begun with it.
        can_keep_objects: The hooks would build them as they are now, and without collectives.
        owes_save: A checkpoint was being written when a worker was lost.
        wants_nodes: The run is about to end, and waits for a worker of each node, which is to have the result.
        runners_attributes: Those that the run sets.
    """

    def __init__(self, runner: Runner) -> None:
        self.runner, self._state = runner, runner._run_state
        runtime = runner.engine.runtime
        assert isinstance(runtime, ElasticRuntime)
        self.runtime = runtime
        self.journal = Journal(runner, runtime.membership.store)
        self.point: Point | None = None
        self.checkpoint: MemoryCheckpoint | None = None
        self.can_keep_objects = True
        self.owes_save = self.wants_nodes = False
        ours = (kind for kind in type(runner).__mro__ if kind.__module__.startswith("powertrain."))
        self.runners_attributes = frozenset(name for kind in ours for name in vars(kind).get("__annotations__", ()))
        self._first_settings = dict(self._state.sources.assigned)
        self._objects: dict[str, Any] = {}  # at the point
        self._built: tuple[Workload, set[int]] | None = None  # with the ids of the hooks that it had
        self._loggers: dict[str, Logger] | None = None
        self._open_logs = contextlib.ExitStack()

    def run(self, attempt: Callable[[], T], build: Callable[[], Any]) -> T:
        """
        Args:
            attempt: Trains from ``checkpoint``, or without one from where the settings say.
            build: Calls the hooks that follow ``get_loaders``.
        """
        runtime, membership = self.runtime, self.runtime.membership
        membership.on_stop = self._pass_on_stop
        # A signal between two generations must not end a worker that holds the run's state.
        with signals.caught(self._on_signal) if self.runner.logdir else contextlib.nullcontext(), self._open_logs:
            if runtime.welcome:
                self._build_ahead(runtime.welcome, build)
                runtime.regroup(None)
            while True:
                try:
                    self._enter_generation()
                    result = attempt()
                    self._close_logs()
                    runtime.gives_result()
                    self._state.kept.clear()
                    return result
                except Regroup:
                    pass
                except Exception as error:
                    if not membership.is_loss(error):
                        raise
                    runtime.raise_alarm(error)
                self._leave_generation()

    def _on_signal(self, number: int) -> None:
        self.runtime.membership.send("stop")
        self._pass_on_stop()

    def _pass_on_stop(self) -> None:
        if run := self._state.training:
            run.is_signalled = True

    # The state

    def keep(self, point: Point) -> None:
        self.point, self._objects = point, {name: getattr(self.runner, name) for name in _BUILT}

    def let_go(self) -> None:
        """A later commit has been made."""
        self.point = self.checkpoint = None
        self.owes_save = self.wants_nodes = False  # the run has that save among its requests by now

    def changed_settings(self) -> dict[str, Any]:
        assigned, first = self._state.sources.assigned, self._first_settings
        return {name: value for name, value in assigned.items() if name not in first or first[name] is not value}

    def _leave_generation(self) -> None:
        wait_for_writes()
        self.checkpoint = None
        self.runner.batch, self.runner.batch_metrics = None, {}
        gc.collect()  # the graph of a step that was cut short, and the groups that it refers to
        self.runtime.regroup(self.point and self.point.commits, self.wants_nodes)

    def _enter_generation(self) -> None:
        runtime, state, roster = self.runtime, self._state, self.runtime.membership.roster
        if not roster.sources:
            return
        assert roster.start is not None
        self.point = point = hand_over(self.point, roster.sources, runtime.world)
        self.checkpoint = MemoryCheckpoint(point.outline, point.copies, runtime.world)
        runtime.membership.commits = point.commits
        self.journal.go_back_to(point.loop.logs)
        state.requests.clear()
        state.sources.assigned.clear()
        state.sources.assigned.update(self._first_settings | point.loop.settings)
        if self.runner.restart_epoch:
            state.sources.pinned["restart_epoch"] = False
        must_build, self.wants_nodes, self.owes_save = runtime.world.any_of(
            [not (self.can_keep_objects and roster.start["can_build_alone"]), self.wants_nodes, self.owes_save]
        )
        for name, value in self._objects.items():
            setattr(self.runner, name, value)
        if self._built:
            self._as_built(*self._built)
        if must_build:
            state.kept.clear()
        if runtime.rank == 0 and self._loggers is None and self.runner.logdir is not None:
            repair(RunFolder(self.runner.logdir).last.parent)  # the lost rank 0 may have been renaming checkpoints

    def _as_built(self, workload: Workload, hook_ids: set[int]) -> None:
        """The start events will register their hooks again."""
        give_memory_to_placeholders(workload)
        for table in _hook_tables(workload):
            for added in table.keys() - hook_ids:
                del table[added]

    # Setting up

    def restart_request(self, request: ResumeRequest) -> ResumeRequest:
        """What a generation without any state is to start from."""
        start = self.runtime.membership.roster.start
        latest = find_resumed("auto", request.logdir, lazily=True) if start else None
        if latest is None or start is None or latest.position["run_id"] != start["run_id"]:
            return request._replace(overwrite=request.overwrite or start is not None)
        if self.runner.restart_epoch and latest.position["step"] > start["first_step"]:
            self._state.sources.pinned["restart_epoch"] = False
        return request._replace(resume="auto")

    @property
    def _start(self) -> dict[str, Any]:
        return self.runtime.membership.roster.start or {}

    @property
    def first_step(self) -> int:
        """Of the whole job."""
        return self._start.get("first_step", self.runner.step)

    def starting_point(self, request: ResumeRequest) -> StartingPoint:
        """Of a generation that has a ``checkpoint``."""
        return StartingPoint(request.logdir, self._start["seed"], self._start["run_id"])

    def _build_ahead(self, start: dict[str, Any], build: Callable[[], Any]) -> None:
        """The others train on meanwhile."""
        runner = self.runner
        if start["can_build_alone"]:
            self._state.sources.pinned["seed"] = start["seed"]
            runner.run_id, runner.is_resumed = start["run_id"], True
            runner.step, runner.epoch_step = start["step"], start["epoch"]
            with exact.fixed_kernels(runner, start["checks"]):
                setup.build_loaders(runner)
                build()
            self._state.kept.update(_BUILT)

    def note_built(self, workload: Workload) -> None:
        """Before the engine takes it."""
        self.can_keep_objects &= not (self._state.hooks_communicate or self.runner.engine.options.lazy_init)
        self._built = workload, {key for table in _hook_tables(workload) for key in table}
        self._state.kept.update(_BUILT)
        self._objects = {}

    def tell_of_start(self, run: TrainingRun) -> None:
        """The run is about to make its next step."""
        runner, membership = self.runner, self.runtime.membership
        membership.step = runner.step
        run.is_signalled |= membership.stop is not None
        if not self.checkpoint:
            self._show_workers()
        if self.runtime.rank == 0:
            facts = {"seed": runner.seed, "run_id": runner.run_id, "can_save": runner.logdir is not None}
            facts |= {"step": runner.step, "epoch": runner.epoch_step, "checks": exact.record_in(run.progress.checks)}
            facts["first_step"] = self.first_step
            facts["can_build_alone"] = self.can_keep_objects and self._start.get("can_build_alone", True)
            membership.send("started", step=runner.step, start=facts)

    def _show_workers(self) -> None:
        ids = self.runtime.world.gather_object(os.getpid())[: self.runtime.membership.roster.local_size]
        if ids and self.runner.verbose:
            here = "" if self.runtime.is_single_node else " on the first node"
            output.show(f"min_nproc {self.runtime.options.min_nproc} | workers{here}: {' '.join(map(str, ids))}")

    # Loggers

    def loggers(self) -> dict[str, Logger]:
        return setup.build_loggers(self.runner) if self._loggers is None else self._loggers

    def start_loggers(self, loggers: dict[str, Logger]) -> None:
        """They stay open for as long as this worker is rank 0, which it is until it is lost."""
        if self._loggers is not None or self.runtime.rank:
            return
        self._loggers = loggers
        self._open_logs.enter_context(uploading_logs())

        def start(logger: Logger) -> None:
            setup.start_logger(self.runner, logger, self._open_logs)

        if self.checkpoint:
            self.journal.take_over(loggers, start)
        else:
            self.journal.begin(loggers)
            for logger in loggers.values():
                start(logger)

    def _close_logs(self) -> None:
        self._open_logs.close()
        self._loggers = None

    def recoveries(self) -> list[dict[str, Any]]:
        return self.runtime.membership.ask("recoveries")["recoveries"]
