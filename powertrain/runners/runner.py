"""The class that users subclass."""

from __future__ import annotations

import contextlib
import inspect
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from powertrain import batches, flags, rows
from powertrain.callbacks.base import Callback, with_wrapped
from powertrain.engines.engine import Engine
from powertrain.errors import ConfigError, Interrupted
from powertrain.folders import as_local, local_path
from powertrain.loggers.base import Logger
from powertrain.loggers.pictures import as_pixels
from powertrain.notebooks import in_notebook
from powertrain.runners import launch, tasks
from powertrain.runners.data.main_module import refuse_while_imported_again
from powertrain.runners.engine_choice import choose_engine
from powertrain.runners.metric_reduction import as_float, is_number
from powertrain.runners.settings import NAMES, Setting, Sources, check_settings
from powertrain.runners.setup import listed
from powertrain.seeding import preserved_generators, seed_host

if TYPE_CHECKING:
    from powertrain.runners.loop import Loop

T = TypeVar("T")

log = logging.getLogger("powertrain")


def _flag_settings() -> dict[str, Any]:
    return check_settings({**flags.given_settings(), "engine": None})  # choose_engine reads that flag


def _why_not_logged(name: str, value: Any) -> str:
    what = f"of the shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
    is_metric = hasattr(value, "update") and hasattr(value, "compute")
    fix = (
        "Give it to pt.TorchMetricsCallback." if is_metric else "Log its mean, or each number under a name of its own."
    )
    return f"log_metric takes one number, and {name!r} is {what}, so it is not logged. {fix}"


class _Seen:
    """Not a plain set, which would be put back with the user's state after a filler or a trial."""

    __slots__ = ("_names",)

    def __init__(self) -> None:
        self._names: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Seen, ()

    def is_first(self, name: str) -> bool:
        is_first = name not in self._names
        self._names.add(name)
        return is_first


class _EngineSetting(Setting[Engine]):
    """Reads as the engine itself, though it may be given as a name."""

    def __get__(self, runner: Any, owner: type | None = None) -> Engine:
        if runner is None:
            return self  # type: ignore[return-value]
        if runner._engine_in_use is None:
            runner._engine_in_use = choose_engine(runner._scripted_engine())
        return runner._engine_in_use

    def __set__(self, runner: Any, value: Any) -> None:
        super().__set__(runner, value)
        runner._engine_in_use = None


class _PieceSetting(Setting[Any]):
    """Reads as the size that trials have found, where it was left to them."""

    def __get__(self, runner: Any, owner: type | None = None) -> Any:
        value = super().__get__(runner, owner)
        return runner._found_piece if runner is not None and value in (None, "auto") else value


class _Part:
    """The model or what belongs to it. After a sharded run it is put together when first asked for."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, runner: Any, owner: type | None = None) -> Any:
        if runner is None:
            return self
        if (put_together := runner._pending) is not None:
            runner._pending = None
            put_together()
        return runner._parts.get(self.name)

    def __set__(self, runner: Any, value: Any) -> None:
        runner._parts[self.name] = value


class _Loaders:
    """Loaders that a hook built in the workers are not sent back, but built again when first asked for."""

    def __get__(self, runner: Any, owner: type | None = None) -> Any:
        if runner is None:
            return self
        if runner._loaders_stayed_behind:
            runner._loaders_stayed_behind = False
            with preserved_generators(torch.device("cpu")):
                seed_host(runner.seed % 2**32)
                runner.loaders = runner.get_loaders()
        return vars(runner).get("loaders")

    def __set__(self, runner: Any, value: Any) -> None:
        vars(runner).update(loaders=value, _loaders_stayed_behind=False)


class Runner(Callback):
    """Override the ``get_*`` hooks and ``handle_batch``, then call ``run()``; or pass objects to ``train()``.

    A setting can be a keyword here or to ``train``, or an attribute or property of a subclass.
    A flag of ``pt.add_arguments`` beats them all.
    """

    engine: Any = _EngineSetting("engine")
    num_epochs: Any = Setting("num_epochs")
    max_steps: Any = Setting("max_steps")
    seed: Any = Setting("seed")
    micro_batch_size: Any = _PieceSetting("micro_batch_size")
    grad_clip_norm: Any = Setting("grad_clip_norm")
    on_nonfinite: Any = Setting("on_nonfinite")
    self_check: Any = Setting("self_check")
    valid_every_epochs: Any = Setting("valid_every_epochs")
    valid_every_steps: Any = Setting("valid_every_steps")
    max_valid_batches: Any = Setting("max_valid_batches")
    logdir: Any = Setting("logdir")
    checkpoint_every: Any = Setting("checkpoint_every")
    checkpoint_every_minutes: Any = Setting("checkpoint_every_minutes")
    keep_last: Any = Setting("keep_last")
    keep_best: Any = Setting("keep_best")
    background_save: Any = Setting("background_save")
    save_frozen: Any = Setting("save_frozen")
    load_best_on_end: Any = Setting("load_best_on_end")
    resume: Any = Setting("resume")
    strict_resume: Any = Setting("strict_resume")
    restart_epoch: Any = Setting("restart_epoch")
    overwrite: Any = Setting("overwrite")
    valid_loader: Any = Setting("valid_loader")
    valid_metric: Any = Setting("valid_metric")
    minimize_valid_metric: Any = Setting("minimize_valid_metric")
    hparams: Any = Setting("hparams")
    verbose: Any = Setting("verbose")

    model: Any = _Part()
    criterion: Any = _Part()
    optimizer: Any = _Part()
    scheduler: Any = _Part()
    loaders: Any = _Loaders()
    callbacks: Any = None
    loggers: Any = None

    batch: Any = None
    batch_size: int = 0  # samples in this micro-batch
    global_batch_size: int = 0
    is_filler: bool = False  # this micro-batch is a repeat that counts for nothing: a filler, or part of a self-check
    loader_key: str = ""
    is_train_loader: bool = False
    loader_batch_step: int = 0  # global batches done in this pass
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
    batch_metrics: dict[str, Any]
    loader_metrics: dict[str, float]
    epoch_metrics: dict[str, dict[str, float]]
    experiment_metrics: dict[int, dict[str, dict[str, float]]]

    _sources: Sources
    _parts: dict[str, Any]
    _given: set[str]  # objects passed to a call, which beat the hooks
    _metric_weights: dict[str, Any]
    _requests: set[str]
    _warned: _Seen
    _engine_in_use: Engine | None = None
    _found_engine: Engine | None = None
    _found_piece: int | None = None
    _pending: Callable[[], None] | None = None
    _loop: Loop | None = None
    _loaders_stayed_behind = False
    _is_running = False
    _has_run = False
    _is_batch_counted = True  # a global batch whose loss is not finite is left out of all metrics
    _active_loggers: Sequence[Logger] = ()
    _keeps_best = True
    _is_trial = False  # which should leave no file outside its logdir
    _shifts_labels = False
    _event = ""  # the one being fired, outside a micro-batch
    _stays_behind = (
        "_active_loggers",
        "_engine_in_use",
        "_found_engine",
        "_pending",
        "_loop",
        "_is_running",
        "_metric_weights",
        "_requests",
        "loaders",
    )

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
        self._sources = Sources(flags=_flag_settings())
        self._parts, self._given, self._metric_weights, self._requests = {}, set(), {}, set()
        self.batch_metrics, self.loader_metrics, self.epoch_metrics, self.experiment_metrics = {}, {}, {}, {}
        self._warned = _Seen()
        return self

    def __init__(self, **settings: Any) -> None:
        self._sources.assigned.update(check_settings(settings))

    # Hooks. All but get_engine run in every process.

    def get_engine(self) -> str | Engine:
        """Used unless ``engine=`` is passed. Runs in the calling process."""
        return type(self).engine.given(self) or "de"

    def get_loaders(self) -> Mapping[str, Iterable[Any]]:
        """Loaders by name. Those whose name starts with ``train`` are trained on; the others are evaluated."""
        return self.loaders

    def get_model(self) -> Any:
        """A module, or a dict of them."""
        return self.model

    def get_criterion(self) -> Any:
        """A loss function, or a dict of them, for ``CriterionCallback`` and ``SupervisedRunner``."""
        return self.criterion

    def get_optimizer(self, model: Any) -> Any:
        """An optimizer, or a dict of them, built on the plain model."""
        return self.optimizer

    def get_scheduler(self, optimizer: Any) -> Any:
        """A scheduler, or a dict of them. ``self.total_steps`` is known here."""
        return self.scheduler

    def get_callbacks(self) -> Any:
        """A list or dict of callbacks."""
        return self.callbacks

    def get_loggers(self) -> Any:
        """Loggers beside the console's and the CSV log. Runs in the first process only."""
        return self.loggers

    def handle_batch(self, batch: Any) -> Any:
        """Run the model on a micro-batch, and return the mean loss, or None to skip it."""
        others = [name for name in ("training_step", "train_step", "_handle_batch") if hasattr(self, name)]
        fix = f"Rename its {others[0]}" if others else "Write one"
        raise ConfigError(f"{type(self).__name__} has no handle_batch(batch). {fix}, or use pt.SupervisedRunner.")

    def predict_batch(self, batch: Any) -> Any:
        """The predictions for a micro-batch, with one row for each sample."""
        if isinstance(batch, Mapping):
            return self.model(**batch)
        return self.model(batch[0] if isinstance(batch, (tuple, list)) else batch)

    def get_batch_weight(self, batch: Any) -> float:
        """How much a micro-batch's loss counts: the tokens of ``batch["labels"]``, or else its rows."""
        targets = batches.count_targets(batch, self._shifts_labels)
        if targets is not None:
            return targets
        return self.engine.micro_batch.size if self.engine.micro_batch else self.batch_size

    def get_batch_size(self, batch: Any) -> int:
        """The samples in a batch of a stream. Indexed data is counted by its indexes."""
        return rows.count_samples(batch)

    def split_batch(self, batch: Any, sizes: Sequence[int]) -> Sequence[Any]:
        """Cut a batch of a stream into consecutive micro-batches with these numbers of samples."""
        return rows.split_batch(batch, sizes)

    def get_parallel_plan(self) -> Mapping[str, Any] | None:
        """For tensor parallel: how to cut the layers of ``self.model``, such as ``{"blocks.*.fc1": "colwise"}``."""
        return None

    def _implied_callbacks(self, given: Sequence[Callback]) -> list[Callback]:
        """Those that go without saying, and come first among their kind."""
        return []

    def _closing_callbacks(self, given: Sequence[Callback]) -> list[Callback]:
        """Those that come last among their kind."""
        return []

    def _loader_period(self, key: str) -> int:
        """The loader runs in the epochs that this divides."""
        return 1

    def _is_loader_due(self, key: str) -> bool:
        return self.epoch_step % self._loader_period(key) == 0

    def _before_training(self) -> None:
        """In the calling process, before the run's folder is looked at."""

    # Calls

    def run(self) -> None:
        """Train with what the hooks return. Comes back with the trained model and the metrics."""
        refuse_while_imported_again()
        self._execute(tasks.Train(self))
        for callback in with_wrapped(listed(self.callbacks)):
            callback._on_return(self)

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
        """``run()`` with objects in place of hooks. The settings hold until the next ``train``."""
        self._sources.call = check_settings(settings)
        replaced = {"scheduler", "callbacks", "loggers"} | ({"optimizer"} if model is not None else set())
        for name in replaced & self._given:
            setattr(self, name, None)
        self._given -= replaced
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
        **settings: Any,
    ) -> dict[str, float]:
        """The metrics of a whole loader. ``resume=`` takes the weights from a checkpoint."""
        task = tasks.Evaluate(self, loader, check_settings(settings))
        task.has_other_model = model is not None and model is not self.model
        with self._lent(model=model, criterion=criterion, callbacks=callbacks):
            return self._execute(task)

    def predict_loader(self, loader: Iterable[Any], *, model: Any = None, **settings: Any) -> list[Any]:
        """What ``predict_batch`` gives for each of the loader's batches: whole, in order and on the CPU."""
        with self._lent(model=model):
            return self._execute(tasks.Predict(self, loader, check_settings(settings)))

    @contextlib.contextmanager
    def _lent(self, **objects: Any) -> Iterator[None]:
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
                self._given.add(name)

    def _scripted_engine(self) -> Any:
        sources = self._sources
        is_given = any("engine" in source for source in (sources.pinned, sources.call, sources.assigned))
        return (type(self).engine.given(self) if is_given else self.get_engine()) or "de"

    def _read_flags(self) -> None:
        self._sources.flags = _flag_settings()

    def _execute(self, task: tasks.Task[T]) -> T:
        if self._is_running:
            raise ConfigError("This runner is running already. Add the loader to get_loaders, or use a second runner.")
        sources = self._sources
        self._read_flags()
        sources.pinned = {name: value for name, value in task.settings.items() if name not in sources.flags}
        self._engine_in_use, self._requests, self.exception = None, set(), None
        self._is_running = True
        own_batch_size = self.batch_size  # many a runner keeps its loaders' under this name
        try:
            from powertrain.runners.trials.autotune.resolve import (
                settle,  # a third of what importing this class would take
            )

            task.check()
            flags.tell_of_run(self.engine.name)
            settle(self, task)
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
            self._is_running, sources.pinned, self.batch_size = False, {}, own_batch_size

    # For use during a run

    def log_metric(self, name: str, value: Any, weight: float | torch.Tensor | None = None) -> None:
        """Set ``batch_metrics[name]``, a mean that counts by ``weight`` in place of the micro-batch's samples.

        In the events of a loader it sets ``loader_metrics[name]``, and in those of an epoch ``epoch_metrics``.
        """
        self.batch_metrics[name] = value
        if type(value) is not float and not is_number(value):
            if value is not None:
                self._warn_once(name, _why_not_logged(name, value))
        elif self._event in ("on_loader_start", "on_loader_end"):
            self.loader_metrics[name] = value
        elif self._event in ("on_epoch_start", "on_validation_end", "on_epoch_end"):
            self.epoch_metrics.setdefault("_epoch_", {})[name] = as_float(value)
        elif self._event in ("on_experiment_start", "on_experiment_end"):
            self._warn_once(name, f"log_metric cannot log {name!r} in {self._event}. Log it in on_epoch_end.")
        if weight is not None:
            # A loss's weight is read now: at zero, its gradient has to be kept from being NaN.
            can_wait = isinstance(weight, torch.Tensor) and not getattr(value, "requires_grad", False)
            self._metric_weights[name] = weight if can_wait else float(weight)

    def log_image(self, name: str, image: Any) -> None:
        """Give the loggers a picture: a tensor or array of floats from 0 to 1 or of bytes, a PIL image or a figure."""
        if self._active_loggers:
            advice = "Rescale it, as by (image + 1) / 2 or (image - image.min()) / (image.max() - image.min())."
            pixels = as_pixels(image, lambda words: self._warn_once(name, f"The image {name!r} has {words}. {advice}"))
            for logger in self._active_loggers:
                logger.log_image(name, pixels, self)

    def log_file(self, path: str | os.PathLike[str]) -> None:
        """Give the loggers a file to keep with the run."""
        path = as_local(path, "log_file's file")
        if self._active_loggers and not Path(path).is_file():
            raise ConfigError(f"log_file has no file {path}. Write it first.")
        for logger in self._active_loggers:
            logger.log_file(Path(path), self)

    def _warn_once(self, name: str, words: str) -> None:
        engine = self._engine_in_use
        if (engine is None or engine.rank == 0) and self._warned.is_first(name):
            log.warning("%s", words)

    @property
    def _has_own_batch_weight(self) -> bool:
        return type(self).get_batch_weight is not Runner.get_batch_weight

    def stop(self, final: bool = False) -> None:
        """Have all processes validate, save and end after this update. A ``final`` stop outlasts a resume."""
        self._requests.update(("stop", "end") if final else ("stop",))

    def request_checkpoint(self) -> None:
        """Have all processes write ``last`` after this update."""
        self._requests.add("save")

    def save_checkpoint(self, folder: str | os.PathLike[str]) -> None:
        """Write a checkpoint; from ``on_step_end``, once that event is over. Every process has to call this."""
        self._running_loop("save_checkpoint").milestones.save_to([local_path(folder, "The checkpoint")], wait=True)

    def wait_for_checkpoints(self) -> None:
        """Until those that are being written in the background are on the disk. Every process has to call this."""
        self._running_loop("wait_for_checkpoints").saver.wait()

    def _running_loop(self, call: str) -> Loop:
        if self._loop is None or self.engine.micro_batch is not None:
            raise ConfigError(
                f"{call} works while a run trains, in on_step_end and the epoch's events. "
                "Within a batch, use request_checkpoint()."
            )
        return self._loop
