"""Starts a training run: anew, from a checkpoint, or from the workers that have outlived another."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch

from powertrain.callbacks.base import with_wrapped
from powertrain.callbacks.metric_watcher import MetricWatcher
from powertrain.checkpoints.reader import Checkpoint
from powertrain.errors import ConfigError, DamagedCheckpointError
from powertrain.loader_names import is_trained_on
from powertrain.loggers.base import Logger
from powertrain.paths.working_folder import uploading_logs
from powertrain.runners import exact, loop, setup
from powertrain.runners.active_run import TrainingRun
from powertrain.runners.checkpointing import resume_source
from powertrain.runners.checkpointing.earlier_runs import move_failed_run_aside, note_failure
from powertrain.runners.checkpointing.fallback import undone_on_error
from powertrain.runners.checkpointing.resume_source import ResumeRequest, ResumeSource, StartingPoint, find_resumed
from powertrain.runners.checkpointing.run_folder import RunFolder
from powertrain.runners.checkpointing.save import Saver
from powertrain.runners.checks.startup_report import announce
from powertrain.runners.data.distributed_loader import DistributedLoader
from powertrain.runners.data.factory import distribute
from powertrain.runners.events import EVENTS
from powertrain.runners.model_summary import ModelSummary
from powertrain.runners.recovery.commits import Commits
from powertrain.runners.recovery.generations import Generations
from powertrain.runners.settings import Settings, read_settings
from powertrain.runners.state import Progress, WeightsOrigin
from powertrain.runners.tasks.base import Task, load_initial_weights
from powertrain.validation import Count, Natural, check_value

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner

R = TypeVar("R")


def _first_progress(runner: Runner, run_id: str) -> Progress:
    if (position := runner.get_start_position()) is None:
        return Progress(run_id)
    epoch, step, batches = position
    positions = {key: check_value("A loader's position", done, Natural) for key, done in batches.items()}
    epoch, step = check_value("The first epoch", epoch, Count), check_value("The steps made", step, Natural)
    return Progress(run_id, epoch, step, positions=positions)


class _Prepared(NamedTuple):
    settings: Settings
    loaders: list[DistributedLoader]
    callbacks: dict[str, Any]
    loggers: dict[str, Logger]
    saver: Saver


class Train(Task[None]):
    """``run()``: builds the objects, restores a checkpoint into them, prepares the engine, and enters the loop."""

    changes_weights = True
    has_entered_loop = False
    _generations: Generations | None = None  # under min_nproc
    _needs_initial_weights = False
    _model_summary: ModelSummary | None = None

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner, {})

    def check(self) -> None:
        super().check()
        runner = self.runner
        if "loaders" in runner._run_state.passed_in:
            setup.check_loaders(runner.loaders)
        runner._run_state.subclass.before_training(runner)
        self.resume_request = request = ResumeRequest.of(runner)
        runner._run_state.sources.pinned.update(seed=request.seed, logdir=request.logdir)
        if request.logdir is not None and runner.engine.rank == 0:
            move_failed_run_aside(request.logdir, starts_anew=request.resume is None and not request.overwrite)
        self._found_no_run = request.logdir is not None and not RunFolder(request.logdir).checkpoints()
        # With several nodes, the others would wait for one that has given up here.
        if runner.engine.spawns and runner.engine.runtime.is_single_node:
            with contextlib.ExitStack() as stack:
                resume_source.lock_logdir(request, stack)
                resume_source.choose_start(request, find_resumed(request.resume, request.logdir))

    def note_failure(self) -> None:
        if self.resume_request.logdir is not None and self._found_no_run:
            note_failure(self.resume_request.logdir)

    def before_workers(self, stack: contextlib.ExitStack) -> None:
        runtime = self.runner.engine.runtime
        if runtime.is_elastic and runtime.rank == 0:  # any worker may be lost
            resume_source.lock_logdir(self.resume_request, stack)

    def in_worker(self, attempt: Callable[[], R]) -> R:
        if not self.runner.engine.runtime.is_elastic:
            return attempt()
        self._generations = Generations(self.runner)
        return self._generations.run(attempt, self.build)

    def run(self, stack: contextlib.ExitStack) -> None:
        runner, generations = self.runner, self._generations
        has_peers = generations is not None and generations.checkpoint is not None
        settings, loaders, callbacks, loggers, saver = (self._from_peers if has_peers else self._from_files)(stack)
        runner.engine.zero_grad()
        exact.follow_chain(runner, saver.progress.checks)
        self._start_loggers(loggers, stack)
        stack.callback(_close_all, loaders)
        run = TrainingRun(runner, settings, loaders, callbacks, loggers, saver, stack)
        run.model_summary = None if has_peers else self._model_summary
        for loader in loaders:
            loader.has_no_user_events = not any(map(run.events.runs_user_code, EVENTS))
        runner._run_state.has_trained, runner._run_state.weights_origin = True, WeightsOrigin()
        runner._run_state.training, runner._run_state.is_model_trained = run, True
        stack.callback(setattr, runner._run_state, "training", None)
        if generations:
            run.recovery, saver.recoveries = Commits(run, generations), generations.recoveries
        self.has_entered_loop = True
        with run.running(), saver.finishing(), run.recovery.keeping_state(), torch.enable_grad():
            loop.train(run)

    def _from_files(self, stack: contextlib.ExitStack) -> _Prepared:
        """Start anew, or from the checkpoint that ``resume`` stands for."""
        runner, engine, request = self.runner, self.runner.engine, self.resume_request
        source = ResumeSource(
            engine, self._generations.restart_request(request) if self._generations else request, stack
        )
        while isinstance(prepared := self._prepare(source.start, source.checkpoint, stack), DamagedCheckpointError):
            source.pass_over(prepared)
        saver = prepared.saver
        if source.checkpoint:
            source.set_aside_damaged()
            self.resumed = source.start.resumed
            saver.go_on_from(source.checkpoint)
        if source.start.replaces_run and saver.folder and engine.rank == 0:
            saver.folder.clear()
        announce(runner, self.workload, prepared.loaders, list(with_wrapped(prepared.callbacks.values())), self.resumed)
        return prepared

    def _from_peers(self, stack: contextlib.ExitStack) -> _Prepared:
        """Go on from the state that the workers have held through a change of their number."""
        generations = self._generations
        assert generations is not None
        prepared = self._prepare(generations.starting_point(self.resume_request), generations.checkpoint, stack)
        if isinstance(prepared, DamagedCheckpointError):
            raise prepared
        prepared.saver.go_on_from_peers(generations.first_step)
        return prepared

    def _prepare(
        self, start: StartingPoint, checkpoint: Checkpoint | None, stack: contextlib.ExitStack
    ) -> _Prepared | DamagedCheckpointError:
        """Build the objects, load the checkpoint and prepare the engine. Damage is returned, with all taken back."""
        runner, generations = self.runner, self._generations
        runner._run_state.sources.pinned.update(seed=start.seed, logdir=start.logdir)
        progress = Progress(**checkpoint.read("progress")) if checkpoint else _first_progress(runner, start.run_id)
        stack.enter_context(exact.fixed_kernels(runner, progress.checks))
        self.resumed = start.resumed
        runner.step, runner.experiment_metrics = progress.step, progress.experiment_metrics
        runner.run_id, runner.is_resumed = progress.run_id, checkpoint is not None
        runner.epoch_step = progress.latest_epoch
        runner.epoch_metrics = progress.experiment_metrics.get(runner.epoch_step, {})
        self._needs_initial_weights = checkpoint is None or bool(checkpoint.left_out)
        setup.build_loaders(runner)
        with self._building():
            settings, loaders, callbacks = self.build()
        if settings.model_summary and runner.engine.rank == 0:
            self._model_summary = ModelSummary(self.workload, settings.model_summary)
        if generations:
            generations.note_built(self.workload)
        loggers = generations.loggers() if generations else setup.build_loggers(runner)
        with self._building():
            saver = Saver(runner, self.workload, loaders, callbacks, loggers, progress)
        if checkpoint is None:
            setup.prepare_engine(runner, self.workload)
            return _Prepared(settings, loaders, callbacks, loggers, saver)
        is_passed_in = "model" in runner._run_state.passed_in
        try:
            with undone_on_error(runner, self.workload, checkpoint, is_passed_in):
                with self._building():
                    saver.restore(checkpoint)
                setup.prepare_engine(runner, self.workload)
                saver.restore_shards()
        except DamagedCheckpointError as error:
            _close_all(loaders)
            runner._run_state.kept.clear()
            return error.with_traceback(None)  # whose frames hold this model
        return _Prepared(settings, loaders, callbacks, loggers, saver)

    def _building(self) -> contextlib.AbstractContextManager[None]:
        return (
            contextlib.nullcontext() if "model" in self.runner._run_state.passed_in else self.runner.engine.building()
        )

    def _start_loggers(self, loggers: dict[str, Logger], stack: contextlib.ExitStack) -> None:
        runner = self.runner
        if self._generations:
            self._generations.start_loggers(loggers)
        else:
            stack.enter_context(uploading_logs())
            for logger in loggers.values():
                setup.start_logger(runner, logger, stack)
        runner._run_state.loggers = list(loggers.values())
        stack.callback(setattr, runner._run_state, "loggers", ())

    def build(self) -> tuple[Settings, list[DistributedLoader], dict[str, Any]]:
        """Call the hooks that follow ``get_loaders``. Returns the settings, the loaders and the callbacks by name."""
        runner = self.runner
        state, earlier = runner._run_state, runner._run_state.parts.get("model")
        setup.build_model(runner)
        goes_on = state.is_model_trained and runner.model is earlier and "initial_weights" not in state.sources.call
        settings = read_settings(runner)
        self.workload = workload = setup.make_workload(runner)
        workload.grad_clip_norm = settings.grad_clip_norm
        if self._needs_initial_weights and not goes_on:  # before an optimizer or a callback can take a copy
            load_initial_weights(runner)
        given = runner.loaders
        loaders = self._distribute_loaders(settings)
        trains = any(loader.train for loader in loaders)
        if trains:
            setup.build_optimizers(runner, workload)
        elif settings.num_epochs is None or self.resumed is not None:
            raise ConfigError(
                f"No loader's name starts with 'train' (they are {', '.join(runner.loaders)}), so there is no step "
                "to make. Rename one, or use evaluate_loader."
            )
        callbacks = setup.build_callbacks(runner, train=trains)
        if runner.loaders is not given:  # the callbacks have asked for other data
            settings = read_settings(runner)
            loaders = self._distribute_loaders(settings)
        setup.assign_losses(runner, workload, callbacks.values() if trains else ())
        for watcher in (MetricWatcher(), *callbacks.values()):
            if isinstance(watcher, MetricWatcher):
                watcher.watched(runner)  # raises for a loader that does not exist
        if observer := runner._run_state.observer:
            if not trains:
                raise ConfigError("No loader's name starts with 'train', so there is no step to measure.")
            observer.built(loaders)
        return settings, loaders, callbacks

    def _distribute_loaders(self, settings: Settings) -> list[DistributedLoader]:
        runner = self.runner
        batching = setup.make_batching(runner, self.workload)
        loaders = [distribute(key, given, batching, is_trained_on(key)) for key, given in runner.loaders.items()]
        exact.check_loaders(runner, loaders)
        self.workload.micro_batch_sizes = next((loader.full_batch() for loader in loaders if loader.train), ())
        lengths = setup.steps_in_epoch(runner, loaders).values()
        runner.total_steps = settings.max_steps
        if settings.num_epochs is not None and None not in lengths:
            planned = setup.count_steps(runner, loaders, 1, settings.num_epochs)
            runner.total_steps = min(planned, settings.max_steps or planned)
        return loaders


def _close_all(loaders: list[DistributedLoader]) -> None:
    for loader in loaders:
        loader.close()
