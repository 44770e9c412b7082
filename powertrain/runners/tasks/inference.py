"""The calls that use a model without training it, and where their weights come from."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from powertrain.callbacks.averaging import AveragingCallback
from powertrain.callbacks.base import Callback, CallbackKind, with_wrapped
from powertrain.checkpoints.layout import AVERAGE
from powertrain.checkpoints.reader import Checkpoint
from powertrain.errors import CheckpointError, DamagedCheckpointError
from powertrain.runners import evaluation, exact, fast_dev_run, setup
from powertrain.runners.active_run import ActiveRun
from powertrain.runners.checkpointing import resume_source, slices
from powertrain.runners.checkpointing.callback_states import has_average
from powertrain.runners.checkpointing.fallback import undone_on_error
from powertrain.runners.checkpointing.frozen import check_same_base
from powertrain.runners.checkpointing.loading import sharing_errors
from powertrain.runners.checkpointing.resume_source import find_resumed
from powertrain.runners.data.distributed_loader import DistributedLoader
from powertrain.runners.data.factory import check_loader, distribute
from powertrain.runners.evaluation_log import record_evaluation
from powertrain.runners.settings import read_setting
from powertrain.runners.state import WeightsOrigin
from powertrain.runners.tasks.base import Task, load_initial_weights

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner

T = TypeVar("T")


class InferenceTask(Task[T]):
    """Places the runner's model on the engine, with the weights that it has or that the settings name."""

    has_other_model = False
    origin: WeightsOrigin  # of the weights, once they are prepared

    def check(self) -> None:
        super().check()
        runner = self.runner
        self._resume = self.settings.get("resume", None if runner._run_state.has_trained else runner.resume)
        is_skipped = fast_dev_run.would_have_written(runner, self._resume)
        self._resume = None if is_skipped else self._resume
        self._passed_over: resume_source.Damage = {}
        checkpoint = find_resumed(self._resume, runner.logdir, damaged=self._passed_over, lazily=True)
        self.resumed = checkpoint.folder if checkpoint else None
        if "resume" in self.settings and self.resumed is None and not is_skipped:
            raise CheckpointError(f"There is no checkpoint in {runner.logdir} to take the weights from.")
        is_untouched = not (runner._run_state.has_trained or runner._run_state.weights_origin.checkpoint)
        is_wanted = "initial_weights" in self.settings or (is_untouched and not self.has_other_model)
        is_due = is_wanted and (checkpoint is None or bool(checkpoint.left_out))
        self._initial_weights = read_setting(runner, "initial_weights") if is_due else None
        self.changes_weights = bool(runner._run_state.lacks_model or self.resumed or self._initial_weights)

    def _note_origin(self, checkpoint: Checkpoint | None) -> None:
        state = self.runner._run_state
        if checkpoint is not None:
            self.origin = WeightsOrigin.of(checkpoint)
        elif self._initial_weights is not None:
            self.origin = WeightsOrigin(str(self._initial_weights))
        else:
            self.origin = WeightsOrigin() if self.has_other_model else state.weights_origin
        if not self.has_other_model:
            state.weights_origin = self.origin

    def _prepare(self) -> None:
        runner, engine = self.runner, self.runner.engine
        runner._run_state.unread_parts -= {"model", "criterion"}  # the engine may need only slices of them
        is_held = runner.model is not None
        damaged: resume_source.Damage = {}
        while True:
            with contextlib.nullcontext() if is_held else engine.building():
                setup.build_model(runner, keep=is_held or not damaged)
                self.workload = setup.make_workload(runner)
                if self._initial_weights is not None:
                    load_initial_weights(runner)
            self._on_built()
            if self.resumed is None:
                setup.prepare_engine(runner, self.workload)
                self._note_origin(None)
                return
            with sharing_errors(engine):
                resume = self._resume if damaged else self.resumed
                checkpoint = find_resumed(resume, runner.logdir, damaged=damaged, lazily=True)
            assert checkpoint is not None
            if not engine.runtime.world.is_same(checkpoint.checksum):
                raise CheckpointError(
                    f"The nodes have different checkpoints at {checkpoint.folder}. Put it on a file system that all "
                    "share, or copy one to all."
                )
            try:
                with undone_on_error(runner, self.workload, checkpoint, is_held):
                    self._prepare_with(checkpoint, is_held)
            except DamagedCheckpointError as error:
                damaged[checkpoint.folder] = error.with_traceback(None)
                continue
            self.resumed = checkpoint.folder
            self._note_origin(checkpoint)
            if engine.rank == 0:
                resume_source.warn_of_damage(self._passed_over | damaged, checkpoint)
            return

    def _prepare_with(self, checkpoint: Checkpoint, is_held: bool) -> None:
        """Load the checkpoint's weights, and prepare the engine."""
        engine = self.runner.engine
        load = slices.SlicedLoad(engine, self.workload)
        with sharing_errors(engine), contextlib.nullcontext() if is_held else engine.building():
            check_same_base(self.workload, checkpoint)
            load.load_weights(checkpoint)
        setup.prepare_engine(self.runner, self.workload)
        load.read()

    def _on_built(self) -> None:
        """The model is there, and the engine has not taken it yet."""


class SingleLoaderTask(InferenceTask[T]):
    """Runs one loader once."""

    distributed: DistributedLoader  # once the task is prepared

    def __init__(self, runner: Runner, loader: Any, settings: Mapping[str, Any]) -> None:
        super().__init__(runner, settings)
        self.loader = loader

    def check(self) -> None:
        check_loader("valid", self.loader)
        super().check()

    def _on_built(self) -> None:
        self.distributed = self._distribute()
        exact.check_loaders(self.runner, [self.distributed])

    def _distribute(self) -> DistributedLoader:
        return distribute("valid", self.loader, setup.make_batching(self.runner, self.workload), train=False)


class Evaluate(SingleLoaderTask[dict[str, float]]):
    """``evaluate_loader()``."""

    name = "test"

    def _prepare_with(self, checkpoint: Checkpoint, is_held: bool) -> None:
        """A checkpoint brings its own average."""
        super()._prepare_with(checkpoint, is_held)
        self._callbacks = setup.build_callbacks(self.runner, train=False, keep=True)
        if any(isinstance(one, AveragingCallback) and one.evaluate for one in with_wrapped(self._callbacks.values())):
            states = filter(has_average, checkpoint.stored("callbacks").values())
            if average := next((state[AVERAGE] for state in states if state[AVERAGE]), None):
                slices.read_weights(self.runner.engine, self.workload, checkpoint, average)()

    def _without_stale_averages(self, callbacks: Iterable[Callback]) -> list[Callback]:
        """A run's average stands for the weights that it ended with."""
        kept = []
        for callback in callbacks:
            average = next((one for one in with_wrapped([callback]) if isinstance(one, AveragingCallback)), None)
            if average is not None and (self.resumed or self._initial_weights):
                average.let_go()
            elif average is None or not self.has_other_model:
                kept.append(callback)
        return kept

    def run(self, stack: contextlib.ExitStack) -> dict[str, float]:
        runner = self.runner
        stack.enter_context(exact.fixed_kernels(runner))
        self._prepare()
        is_first_use = not runner._run_state.has_trained
        named = self._callbacks if self.resumed else setup.build_callbacks(runner, train=False, keep=True)
        callbacks = self._without_stale_averages(named.values())
        run = ActiveRun(runner, self.workload, [c for c in callbacks if c.kind <= CallbackKind.USER])
        few = fast_dev_run.batch_count(read_setting(runner, "fast_dev_run"))
        with run.running():
            if is_first_use:  # else it would reset what the callbacks have gathered in training
                run.fire("on_experiment_start")
            values = evaluation.evaluate(run, self.distributed, few or self.settings.get("max_valid_batches"))
            if is_first_use:
                run.fire("on_experiment_end")
        if runner.logdir is not None and runner.engine.rank == 0 and not few:
            record_evaluation(runner.logdir, self.name, self.origin, values, runner.verbose)
        return values


class RunFunction(InferenceTask[T]):
    """``run_function()``."""

    def __init__(self, runner: Runner, function: Callable[[], T], settings: Mapping[str, Any]) -> None:
        super().__init__(runner, settings)
        self.function = function

    def run(self, stack: contextlib.ExitStack) -> T:
        stack.enter_context(exact.fixed_kernels(self.runner))
        self._prepare()
        run = ActiveRun(self.runner, self.workload, [])
        with run.running(), run.engine.user_code():
            return self.function()
