"""The class that users subclass."""

from __future__ import annotations

import contextlib
import inspect
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar, overload

import torch

from powertrain import batches, flags
from powertrain.callbacks.base import Callback, CallbackKind, listed, with_wrapped
from powertrain.callbacks.runner_protocol import CallbackContext
from powertrain.compute import batch_splitting
from powertrain.engines.engine import Engine
from powertrain.errors import ConfigError, Interrupted
from powertrain.loggers.images import as_pixels
from powertrain.output import in_notebook
from powertrain.paths.folders import any_path, as_local
from powertrain.runners import evaluation, fast_dev_run, launch
from powertrain.runners.attributes import BatchMetrics, Computed, Loaders, Part
from powertrain.runners.data.main_module import refuse_while_imported_again
from powertrain.runners.engine_choice import EngineSetting
from powertrain.runners.metric_reduction import as_float, is_number
from powertrain.runners.observer import offer_run
from powertrain.runners.prediction.folder import Predictions
from powertrain.runners.prediction.task import Predict, PredictToFolder
from powertrain.runners.settings import (
    NAMES,
    YIELDING,
    MicroBatchSizeSetting,
    Setting,
    Sources,
    YieldingSetting,
    check_settings,
    given_setting,
    read_setting,
)
from powertrain.runners.state import RunState, SubclassHooks
from powertrain.runners.tasks.base import Task
from powertrain.runners.tasks.inference import Evaluate, InferenceTask, RunFunction
from powertrain.runners.tasks.train import Train
from powertrain.validation import check_value

T = TypeVar("T")

log = logging.getLogger("powertrain")
_BATCH_HOOKS = ("get_batch_weight", "get_batch_size", "split_batch")
_SPECIAL_SETTINGS: dict[str, type[Setting]] = {
    "engine": EngineSetting,
    "micro_batch_size": MicroBatchSizeSetting,
    **dict.fromkeys(YIELDING, YieldingSetting),
}


def _flag_settings() -> dict[str, Any]:
    return check_settings({**flags.given_settings(), "engine": None})  # choose_engine reads that flag


def _why_not_logged(name: str, value: Any) -> str:
    what = f"of the shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
    is_metric = hasattr(value, "update") and hasattr(value, "compute")
    fix = (
        "Give it to pt.TorchMetricsCallback." if is_metric else "Log its mean, or each number under a name of its own."
    )
    return f"log_metric takes one number, and {name!r} is {what}, so it is not logged. {fix}"


class Runner(Callback):
    """Override the ``get_*`` hooks and ``handle_batch``, then call ``run()``; or pass objects to ``train()``.

    A setting can be a keyword here or to ``train``, or an attribute or property of a subclass.
    A flag of ``pt.add_arguments`` beats them all.

    Args:
        **settings: Any of those listed below, such as ``num_epochs=3`` or ``logdir="logs"``.
    """

    # The settings. At run time each is a Setting, which looks its value up in the order above.
    engine: Engine | Any  # may be set to a name
    num_epochs: int | None
    max_steps: int | None
    max_train_batches: int | None
    fast_dev_run: bool | int
    seed: int
    micro_batch_size: int | Any | None  # may be set to "auto"
    grad_clip_norm: float | None
    on_nonfinite: Literal["skip", "raise"]
    self_check: bool
    exact: bool
    valid_every_epochs: int
    valid_every_steps: int | None
    max_valid_batches: int | None
    logdir: str | os.PathLike[str] | None
    checkpoint_every: int | None
    checkpoint_every_minutes: float | None
    keep_last: int
    keep_best: int
    background_save: bool
    save_frozen: bool
    load_best_on_end: bool
    resume: str | os.PathLike[str] | None
    initial_weights: str | os.PathLike[str] | None
    skip_weights: str | Sequence[str] | None
    strict_resume: bool
    restart_epoch: bool
    overwrite: bool
    valid_loader: str | None
    valid_metric: str | None
    minimize_valid_metric: bool | None
    hparams: Mapping[str, Any] | None
    verbose: bool
    model_summary: bool | int

    model: Any = Part()
    criterion: Any = Part()
    optimizer: Any = Part()
    scheduler: Any = Part()
    loaders: Any = Loaders()
    callbacks: Any = None
    loggers: Any = None

    batch: Any = None
    batch_size: int = 0  # samples in this micro-batch
    global_batch_size: int = 0
    is_filler: bool = False  # the older name of is_padding
    loader_key: str = ""
    is_train_loader: bool = False
    loader_batch_step: int = 0  # global batches done in this epoch of the loader
    loader_batch_len: int | None = None
    epoch_step: int = 0
    is_epoch_finished: bool = False
    is_scheduled_validation: bool = False  # rather than the extra one of a run that is ending
    is_mid_epoch_validation: bool = False
    is_resumed: bool = False
    run_id: str = ""  # the same after a resume
    step: int = 0
    total_steps: int | None = None  # None for a stream of unknown length without max_steps
    exception: BaseException | None = None
    batch_metrics: dict[str, Any] = BatchMetrics()  # type: ignore[assignment]
    loader_metrics: dict[str, float]
    epoch_metrics: dict[str, dict[str, float]]
    experiment_metrics: dict[int, dict[str, dict[str, float]]]

    _run_state: RunState
    _keeps_best = True  # with a logdir, there is a CheckpointCallback without being asked for
    _stays_behind = ("loaders",)  # the launcher does not copy them back from a worker process

    @Computed
    def is_padding(self) -> bool:
        """True in a micro-batch that counts for nothing: one that keeps an idle rank in step, or a self-check's."""
        return self.is_filler

    @Computed
    def callback_context(self) -> CallbackContext:
        """The facts about the run that few callbacks need."""
        return self._run_state

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in NAMES:
            declared = inspect.getattr_static(cls, name)
            if not isinstance(declared, Setting):
                kind = next(type(vars(b)[name]) for b in cls.__mro__ if isinstance(vars(b).get(name), Setting))
                setattr(cls, name, kind(name, declared))
        for name in Runner.__annotations__.keys() & vars(cls).keys():
            declared = vars(cls)[name]
            if inspect.isfunction(declared) or (isinstance(declared, property) and declared.fset is None):
                raise ConfigError(f"{cls.__name__}.{name} is in the way: a run sets that attribute. Rename it.")

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Here, so that a subclass may set a setting before it calls super().__init__(), or never call it.
        self = super().__new__(cls)
        subclass = SubclassHooks(cls._implied_callbacks, cls._closing_callbacks, cls._before_training, cls._keeps_best)
        overridden = frozenset(name for name in _BATCH_HOOKS if getattr(cls, name) is not getattr(Runner, name))
        self._run_state = RunState(Sources(flags=_flag_settings()), subclass, overridden)
        self.batch_metrics, self.loader_metrics, self.epoch_metrics, self.experiment_metrics = {}, {}, {}, {}
        return self

    def __init__(self, **settings: Any) -> None:
        self._run_state.sources.assigned.update(check_settings(settings))

    # Hooks. All but get_engine and get_loggers run on every rank.

    def get_engine(self) -> str | Engine:
        """Choose the engine, unless ``engine=`` is passed. This runs in the calling process.

        Returns:
            An engine's name, or what ``pt.get_engine`` has built.
        """
        return given_setting(self, "engine") or "de"

    def get_loaders(self) -> Mapping[str, Iterable[Any]]:
        """Build the data. A loader's batch is the global batch, which the run splits over the ranks.

        Returns:
            Loaders by name. Those whose name starts with ``train`` are trained on, and the others are evaluated.
        """
        return self.loaders

    def get_model(self) -> Any:
        """Build the model, without wrapping it or moving it to a device.

        Returns:
            A module, or a dict of them.
        """
        return self.model

    def get_criterion(self) -> Any:
        """Build the loss function that ``CriterionCallback`` and ``SupervisedRunner`` apply.

        Returns:
            A callable, a dict of them, or None.
        """
        return self.criterion

    def get_optimizer(self, model: Any) -> Any:
        """Build the optimizer.

        Args:
            model: What ``get_model`` has returned.

        Returns:
            An optimizer, or a dict of them.
        """
        return self.optimizer

    def get_scheduler(self, optimizer: Any) -> Any:
        """Build the learning-rate scheduler. ``self.total_steps`` is known here.

        Args:
            optimizer: What ``get_optimizer`` has returned.

        Returns:
            A scheduler, a dict of them, or None. Without a ``SchedulerCallback`` it steps once an epoch.
        """
        return self.scheduler

    def get_callbacks(self) -> Any:
        """Build the callbacks.

        Returns:
            A list or dict of them, or None. A checkpoint keeps their state under the keys, or their classes' names.
        """
        return self.callbacks

    def get_loggers(self) -> Any:
        """Build the loggers beside the console's and the CSV log. This runs on rank 0 only.

        Returns:
            A list or dict of them, or None.
        """
        return self.loggers

    def handle_batch(self, batch: Any) -> Any:
        """Run the model, in training and in evaluation. The run does the backward and the update.

        Args:
            batch: A micro-batch, on this rank's device.

        Returns:
            The mean loss. None skips the micro-batch, unless ``batch_metrics`` or a callback gives the loss.
        """
        others = [name for name in ("training_step", "train_step", "_handle_batch") if hasattr(self, name)]
        fix = f"Rename its {others[0]}" if others else "Write one"
        raise ConfigError(f"{type(self).__name__} has no handle_batch(batch). {fix}, or use pt.SupervisedRunner.")

    def handle_step(self, micro_batches: Iterable[Any]) -> None:
        """Override this to make a training step yourself, in place of ``handle_batch`` and the run's update.

        Loop over the micro-batches as often as you like, and give each one's mean loss to ``engine.backward``. After
        such a loop the gradients are those of the global batch, and you call the optimizers.

        Args:
            micro_batches: This rank's part of the global batch. Each comes on this rank's device.
        """

    def predict_batch(self, batch: Any) -> Any:
        """Run the model for ``predict_loader``.

        Args:
            batch: A micro-batch, on this rank's device.

        Returns:
            A tensor or a container of tensors, with one row for each sample.
        """
        if isinstance(batch, Mapping):
            return self.model(**batch)
        return self.model(batch[0] if isinstance(batch, (tuple, list)) else batch)

    def get_batch_weight(self, batch: Any) -> float:
        """Tell how much a micro-batch's loss counts in the mean over the global batch.

        Args:
            batch: A micro-batch, before it moves to the device.

        Returns:
            The count that the loss is a mean over. By default the tokens of ``batch["labels"]``, or else the samples.
        """
        targets = batches.count_targets(batch, self._run_state.shifts_labels)
        if targets is not None:
            return targets
        return self.engine.micro_batch.size if self.engine.micro_batch else self.batch_size

    def get_batch_size(self, batch: Any) -> int:
        """Count the samples in a batch of an iterable loader. Map-style data is counted by its indexes.

        Args:
            batch: As the loader gives it.

        Returns:
            The number of samples. By default, the length of the tensors' first dimension.
        """
        return batch_splitting.count_samples(batch)

    def split_batch(self, batch: Any, sizes: Sequence[int]) -> Sequence[Any]:
        """Split a batch of an iterable loader into micro-batches.

        Args:
            batch: As the loader gives it.
            sizes: The number of samples in each micro-batch.

        Returns:
            One micro-batch for each size, with the samples in their order.
        """
        return batch_splitting.split_batch(batch, sizes)

    def get_parallel_plan(self) -> Mapping[str, Any] | None:
        """Tell tensor parallelism how to shard the layers of ``self.model``.

        Returns:
            Styles by pattern, such as ``{"blocks.*.fc1": "colwise"}``. None leaves the plan to the engine.
        """
        return None

    def get_start_position(self) -> tuple[int, int, Mapping[str, int]] | None:
        """Go on from a state that the other hooks load themselves, such as another trainer's checkpoint.

        It is not asked if ``resume`` finds a checkpoint.

        Returns:
            The epoch in progress, from 1; the updates made so far; and by train loader, the batches done in that
            epoch. None starts at the beginning.
        """
        return None

    def _implied_callbacks(self, given: Sequence[Callback]) -> list[Callback]:
        """Callbacks that the run adds to the ``given`` ones. They come first among their kind."""
        return []

    def _closing_callbacks(self, given: Sequence[Callback]) -> list[Callback]:
        """The same, but they come last among their kind."""
        return []

    def _before_training(self) -> None:
        """In the calling process, before the run's folder is looked at."""

    # Calls

    def run(self) -> None:
        """Train with what the hooks return. Afterwards ``model`` is trained, and ``epoch_metrics`` has the results."""
        refuse_while_imported_again()
        self._run_state.sources.flags = _flag_settings()
        if offer_run(self):
            return
        with fast_dev_run.applied(self) as is_fast:
            self._execute(Train(self))
            for callback in (self, *with_wrapped(listed(self.callbacks))):
                if not (is_fast and callback.kind is CallbackKind.SAVING):  # which would replace a real run's export
                    callback.on_run_return(self)

    def train(
        self,
        *,
        model: Any = None,
        optimizer: Any = None,
        loaders: Any = None,
        criterion: Any = None,
        scheduler: Any = None,
        callbacks: Any = None,
        loggers: Any = None,
        **settings: Any,
    ) -> None:
        """``run()`` with objects in place of hooks.

        Args:
            model: A module, or a dict of them.
            optimizer: An optimizer on the model's parameters, or a dict of them.
            loaders: By name. Those whose name starts with ``train`` are trained on, and the others are evaluated.
            criterion: A loss function, or a dict of them.
            scheduler: A learning-rate scheduler, or a dict of them.
            callbacks: A list or dict of ``pt.Callback``.
            loggers: A list or dict of ``pt.Logger``.
            **settings: Such as ``num_epochs`` and ``engine``. They hold until the next ``train``.
        """
        self._run_state.sources.call = check_settings(settings)
        replaced = {"scheduler", "callbacks", "loggers"} | ({"optimizer"} if model is not None else set())
        for name in replaced & self._run_state.passed_in:
            setattr(self, name, None)
        self._run_state.passed_in -= replaced
        self._run_state.is_model_trained &= model is None or model is self._run_state.parts.get("model")
        self._give(model=model, optimizer=optimizer, loaders=loaders, criterion=criterion)
        self._give(scheduler=scheduler, callbacks=callbacks, loggers=loggers)
        self.run()

    def evaluate_loader(
        self,
        loader: Iterable[Any],
        *,
        model: Any = None,
        criterion: Any = None,
        callbacks: Any = None,
        name: str = "test",
        **settings: Any,
    ) -> dict[str, float]:
        """Evaluate the model on one loader, with each sample counted once.

        With a ``logdir``, the metrics are also added to ``evaluations.csv`` there. Within a run, every rank may call
        this between steps. It then uses the run's objects and logs, and takes no setting but ``max_valid_batches``.

        Args:
            loader: Its batches are global batches.
            model: For this call, in place of the runner's own.
            criterion: Likewise.
            callbacks: Likewise.
            name: What ``evaluations.csv`` calls the loader.
            **settings: For this call. ``resume`` takes the weights from a checkpoint, such as ``"best"``.

        Returns:
            The loader's metrics by name.
        """
        name, settings = check_value("name", name, str), check_settings(settings)
        if (run := self._run_state.active) is not None:
            if settings.keys() - {"max_valid_batches"} or any(one is not None for one in (model, criterion, callbacks)):
                raise ConfigError("Within a run, evaluate_loader takes only a loader, a name and max_valid_batches.")
            return evaluation.evaluate_guest(run, name, loader, settings.get("max_valid_batches"))
        task = Evaluate(self, loader, settings)
        task.name = name
        return self._execute_on(model, task, criterion=criterion, callbacks=callbacks)

    @overload
    def predict_loader(
        self, loader: Iterable[Any], *, model: Any = None, output: None = None, **settings: Any
    ) -> list[Any]: ...

    @overload
    def predict_loader(
        self, loader: Iterable[Any], *, model: Any = None, output: str | os.PathLike[str], **settings: Any
    ) -> Sequence[Any]: ...

    def predict_loader(
        self, loader: Iterable[Any], *, model: Any = None, output: str | os.PathLike[str] | None = None, **settings: Any
    ) -> Sequence[Any]:
        """Run ``predict_batch`` on one loader.

        Args:
            loader: Its batches are global batches.
            model: For this call, in place of the runner's own.
            output: A folder or its URL, to which the predictions are written as they come. If an earlier call with
                the same weights and loader has not finished it, this one goes on from there.
            **settings: For this call. ``resume`` takes the weights from a checkpoint.

        Returns:
            The predictions for each of the loader's batches, in its order and on the CPU: a list, or with ``output``
            a sequence that reads each batch from the folder when it is asked for.
        """
        if output is None or read_setting(self, "fast_dev_run"):  # a trial leaves no files, and replaces none
            return self._execute_on(model, Predict(self, loader, check_settings(settings)))
        if not isinstance(output, (str, os.PathLike)) or output == "":
            raise ConfigError(f"output must be the path or URL of a folder, not {output!r}.")
        folder = any_path(output, "The output").resolve()
        task = PredictToFolder(self, loader, check_settings(settings), folder)
        return Predictions(folder, self._execute_on(model, task))

    def run_function(self, function: Callable[[], T], *, model: Any = None, **settings: Any) -> T:
        """Place the model on the engine, and call ``function`` on every rank, as if it were an event.

        It may call the model, the engine's collectives and ``evaluate_loader``. It must not change the weights.

        Args:
            function: Takes no arguments.
            model: For this call, in place of the runner's own.
            **settings: For this call. ``resume`` takes the weights from a checkpoint.

        Returns:
            What it returns on the first rank of this node.
        """
        return self._execute_on(model, RunFunction(self, function, check_settings(settings)))

    def _execute_on(self, model: Any, task: InferenceTask[T], **objects: Any) -> T:
        task.has_other_model = model is not None and model is not self.model
        with self._using(model=model, **objects):
            return self._execute(task)

    @contextlib.contextmanager
    def _using(self, **objects: Any) -> Iterator[None]:
        """For one call. An object stays only if the runner had none, and never beats a hook of ``run``."""
        before = {name: getattr(self, name) for name, value in objects.items() if value is not None}
        for name in before:
            setattr(self, name, objects[name])
        try:
            yield
        finally:
            for name, value in before.items():
                if value is not None:
                    setattr(self, name, value)

    def _give(self, **objects: Any) -> None:
        for name, value in objects.items():
            if value is not None:
                setattr(self, name, value)
                self._run_state.passed_in.add(name)

    def _execute(self, task: Task[T]) -> T:
        if self._run_state.is_running:
            raise ConfigError("This runner is running already. Add the loader to get_loaders, or use a second runner.")
        state, sources = self._run_state, self._run_state.sources
        sources.flags = _flag_settings()
        sources.pinned = {name: value for name, value in task.settings.items() if name not in sources.flags}
        state.engine = None
        state.requests = set()
        state.is_running = True
        self.exception = None
        own_batch_size = self.batch_size  # many a runner keeps its loaders' under this name
        try:
            from powertrain.runners.trials.autotune.resolve import (
                resolve_auto,  # a third of what importing this class would take
            )

            task.check()
            flags.tell_of_run(self.engine.name)
            resolve_auto(self, task)
            try:
                return launch.launch(self, task)
            except Exception:
                task.note_failure()
                raise
        except Interrupted:
            if in_notebook():  # which has no exit status, and warns of a SystemExit
                raise KeyboardInterrupt from None
            raise
        finally:
            state.is_running = False
            sources.pinned = {}
            self.batch_size = own_batch_size

    # For use during a run

    def log_metric(self, name: str, value: Any, weight: float | torch.Tensor | None = None) -> None:
        """Set ``batch_metrics[name]``, which is averaged over micro-batches, ranks and steps.

        In the events of a loader it sets ``loader_metrics[name]``, and in those of an epoch ``epoch_metrics``.

        Args:
            name: The metric's.
            value: One number, which is a mean. It may be a tensor on the device.
            weight: The count that it is a mean over, if that is not the micro-batch's samples.
        """
        if self._run_state.event == "on_step_end" and isinstance(value, (int, float)):  # a tensor may change later
            self._run_state.with_batch_metrics(self, lambda metrics: metrics.update({name: value}))
        else:
            self.batch_metrics[name] = value
        if type(value) is not float and not is_number(value):
            if value is not None:
                self._warn_once(name, _why_not_logged(name, value))
        elif self._run_state.event in ("on_loader_start", "on_loader_end", "on_loader_closed"):
            self.loader_metrics[name] = value
        elif self._run_state.event in ("on_epoch_start", "on_epoch_trained", "on_validation_end", "on_epoch_end"):
            self.epoch_metrics.setdefault("_epoch_", {})[name] = as_float(value)
        elif self._run_state.event in ("on_experiment_start", "on_experiment_end"):
            self._warn_once(name, f"log_metric cannot log {name!r} in {self._run_state.event}. Log it in on_epoch_end.")
        if weight is not None:
            # A loss's weight is read now: at zero, its gradient has to be kept from being NaN.
            can_wait = isinstance(weight, torch.Tensor) and not getattr(value, "requires_grad", False)
            self._run_state.metric_weights[name] = weight if can_wait else float(weight)

    def log_image(self, name: str, image: Any) -> None:
        """Give the loggers a picture. On ranks other than 0 this does nothing.

        Args:
            name: Under which it is shown.
            image: A tensor or array of floats from 0 to 1 or of bytes, a PIL image, or a matplotlib figure.
        """
        if self._run_state.loggers:
            advice = "Rescale it, as by (image + 1) / 2 or (image - image.min()) / (image.max() - image.min())."
            pixels = as_pixels(image, lambda words: self._warn_once(name, f"The image {name!r} has {words}. {advice}"))
            self._run_state.finish_pending_steps()  # a tracker takes the steps in order
            for logger in self._run_state.loggers:
                logger.log_image(name, pixels, self)

    def log_file(self, path: str | os.PathLike[str]) -> None:
        """Give the loggers a file to keep with the run. On ranks other than 0 this does nothing.

        Args:
            path: An existing file, which may be deleted once this returns.
        """
        path = as_local(path, "log_file's file")
        if self._run_state.loggers and not Path(path).is_file():
            raise ConfigError(f"log_file has no file {path}. Write it first.")
        for logger in self._run_state.loggers:
            logger.log_file(Path(path), self)

    def _warn_once(self, name: str, words: str) -> None:
        engine = self._run_state.engine
        if (engine is None or engine.rank == 0) and name not in self._run_state.warned:
            self._run_state.warned.add(name)
            log.warning("%s", words)

    def stop(self, final: bool = False) -> None:
        """Have all ranks validate, save and end after this update. It is enough that one rank calls this.

        Args:
            final: If True, a resumed run does not train on either, as after early stopping.
        """
        self._run_state.requests.update(("stop", "end") if final else ("stop",))

    def request_checkpoint(self) -> None:
        """Have all ranks write ``checkpoints/last`` after this update. It is enough that one rank calls this."""
        self._run_state.requests.add("save")

    def save_checkpoint(self, folder: str | os.PathLike[str]) -> None:
        """Write a checkpoint, between steps. Every rank has to call this.

        Args:
            folder: Where it goes. From an event that ends a training step, it is written after ``on_step_end``.
        """
        self._run_state.training_between_steps("save_checkpoint").save_to(
            [any_path(folder, "The checkpoint")], wait=True
        )

    def wait_for_checkpoints(self) -> None:
        """Wait until the checkpoints that are written in the background are on disk. Every rank has to call this."""
        self._run_state.training_between_steps("wait_for_checkpoints").saver.wait()


for _name in NAMES:
    setattr(Runner, _name, _SPECIAL_SETTINGS.get(_name, Setting)(_name))
