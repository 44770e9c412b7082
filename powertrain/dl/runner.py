"""Catalyst's runners, as subclasses of ``pt.Runner``."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn.utils import clip_grad_norm_

from powertrain.callbacks.base import Callback, listed, with_wrapped
from powertrain.callbacks.losses import CriterionCallback as AnyCriterionCallback
from powertrain.callbacks.losses import LossSumCallback
from powertrain.callbacks.scheduler import SchedulerCallback as AnySchedulerCallback
from powertrain.dl import flow, meters, stages, training, utils
from powertrain.dl.checkpoint import CheckpointCallback
from powertrain.dl.counters import Bookkeeper
from powertrain.dl.engines import get_available_engine, with_catalyst_methods
from powertrain.dl.events import ICallback, ICheckpointCallback, ICriterionCallback, ISchedulerCallback
from powertrain.dl.loggers import ConsoleLogger, TensorboardLogger
from powertrain.errors import ConfigError, PowertrainError, inexact
from powertrain.extras import is_installed
from powertrain.loggers.console import ConsoleLogger as AnyConsoleLogger
from powertrain.loggers.tensorboard import TensorBoardLogger
from powertrain.paths.folders import any_path, as_local_or_url
from powertrain.runners import runner as core
from powertrain.runners.checkpointing.earlier_runs import move_aside
from powertrain.runners.engine_choice import EngineSetting
from powertrain.runners.settings import is_exact

IRunnerError = PowertrainError
_PARTS = ("loaders", "model", "criterion", "optimizer", "scheduler")


class _Engine(EngineSetting):
    def __get__(self, runner: Any, owner: type | None = None) -> Any:
        return self if runner is None else with_catalyst_methods(super().__get__(runner, owner))


def _has(members: Any, *kinds: type) -> bool:
    return any(isinstance(member, kinds) for member in members)


def _keyed(given: Any) -> dict[Any, Any]:
    return dict(given) if isinstance(given, Mapping) else dict(enumerate(listed(given)))


class IRunner(ICallback, core.Runner):
    """A ``pt.Runner`` with Catalyst's attributes and calls."""

    engine: Any = _Engine("engine")
    stages: Any = ("train",)
    batch_step = sample_step = loader_sample_step = loader_sample_len = loader_batch_size = 0
    is_valid_loader = is_infer_loader = False
    _keeps_best = _verbose = shows_progress_bar = False
    _lone_loader: Any = None  # that of evaluate_loader

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in vars(cls).keys() & set(stages.HOOKS):
            setattr(cls, name, stages.supplying_stage(vars(cls)[name]))
        if "handle_batch" in vars(cls):
            cls.handle_batch = stages.with_plain_backward(vars(cls)["handle_batch"])  # type: ignore[method-assign]

    def __init__(self, model: Any = None, engine: Any = None, **settings: Any) -> None:
        super().__init__(engine=engine, **settings)
        self.model = model

    def __getattr__(self, name: str) -> Any:
        if name == "device":
            return self.engine.device if self._run_state.is_running else _device_of(self.model)
        if name == "stage_key":
            return stages.only_stage(self)
        if name == "loader":
            return self._loader_in_use()
        if name in stages.RENAMED:
            return getattr(self, stages.RENAMED[name])
        return object.__getattribute__(self, name)

    def _loader_in_use(self) -> Any:
        return (self.loaders or {}).get(self.loader_key) if self._lone_loader is None else self._lone_loader

    def _process_batch(self, batch: Any) -> Any:
        return batch

    @property
    def need_early_stop(self) -> bool:
        return "stop" in self._run_state.requests

    @need_early_stop.setter
    def need_early_stop(self, is_needed: bool) -> None:
        if is_needed:
            self.stop(final=True)

    # 21.12 passes the stage to these.

    def get_criterion(self, *args: Any, **kwargs: Any) -> Any:
        return self.criterion

    def get_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        return self.optimizer

    def get_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        return self.scheduler

    def get_callbacks(self, *args: Any, **kwargs: Any) -> Any:
        return {}

    def get_loggers(self) -> Any:
        return {}

    def log_image(self, tag: str, image: Any, scope: Any = None) -> None:
        super().log_image(tag, image)

    def log_artifact(self, tag: str, artifact: Any = None, path_to_artifact: Any = None, scope: Any = None) -> None:
        if path_to_artifact is None:
            raise ConfigError(f"log_artifact takes a file. Write {tag!r} to one, and give its path_to_artifact.")
        self.log_file(path_to_artifact)

    def log_hparams(self, hparams: Mapping[str, Any], scope: Any = None) -> None:
        for logger in self._run_state.loggers:
            logger.log_hparams(hparams, self)

    def log_metrics(self, metrics: Mapping[str, Any], scope: Any) -> None:
        """They join the others of that scope, which are logged when it ends."""
        getattr(self, f"{scope}_metrics").update(metrics)

    def _implied_callbacks(self, given: Sequence[Callback]) -> list[Callback]:
        self.shows_progress_bar = self._verbose or _has(given, flow.TqdmCallback)
        if self._lone_loader is None:
            for callback in given:
                if isinstance(callback, flow.LoaderChangingCallback):
                    self._run_state.sources.pinned.update(callback.change_loaders(self))
                if isinstance(callback, flow.PeriodicLoaderCallback):
                    self._run_state.loader_periods = {key: period for key, period in callback.periods.items() if period}
        return [Bookkeeper(given, self._loader_in_use, self._process_batch)]

    def _closing_callbacks(self, given: Sequence[Callback]) -> list[Callback]:
        """Pairs the losses that go backward with the optimizers."""
        backwards = [callback for callback in given if isinstance(callback, training.BackwardCallback)]
        steppers = [callback for callback in given if isinstance(callback, training.OptimizerCallback)]
        closing: list[Callback] = []
        for stepper in steppers:
            stepper.follow(backwards)
        if len({stepper.max_norm for stepper in steppers}) > 1:  # the run's own clipping has one limit for all
            for stepper in steppers:
                if (limit := stepper.max_norm) is not None:
                    stepper.clip, stepper.max_norm = functools.partial(clip_grad_norm_, max_norm=limit), None
        for stepper in steppers:
            stepper.is_manual = any(other.accumulation_steps > 1 or other.clip is not None for other in steppers)
        if len(backwards) > len(steppers) == 1:
            closing.append(LossSumCallback({callback.metric_key: 1 for callback in backwards}, "_loss"))
            steppers[0].metric_key = "_loss"
        if steppers:
            closing.append(training.ManualUpdates(steppers))
        return closing

    def _before_training(self) -> None:
        if is_exact(self):
            raise inexact("a runner of powertrain.dl, whose meters each rank sums by itself", "Use pt.Runner")
        self._run_state.loader_periods = {}
        if self.logdir is not None and self.resume is None and not self.overwrite and self.engine.rank == 0:
            move_aside(self.logdir)

    def run(self) -> IRunner:  # type: ignore[override]
        stage = stages.only_stage(self)
        if hasattr(self, "get_stage_len"):
            self.num_epochs = self.get_stage_len(stage)
        super().run()
        return self


def _device_of(model: Any) -> torch.device:
    return next((weight.device for member in listed(model) for weight in member.parameters()), torch.device("cpu"))


class Runner(IRunner):
    """``train`` keeps what it is given as ``_model``, ``_callbacks`` and so on, which the hooks return."""

    _loaders = _model = _criterion = _optimizer = _scheduler = _callbacks = _loggers = _logdir = None
    _valid_loader = _valid_metric = _minimize_valid_metric = _resume = None
    _timeit = _check = _overfit = _profile = _load_best_on_end = False

    def get_loaders(self, *args: Any, **kwargs: Any) -> Any:
        return self._loaders

    def get_model(self, *args: Any, **kwargs: Any) -> Any:
        return self.model if self._model is None else self._model

    def get_criterion(self, *args: Any, **kwargs: Any) -> Any:
        return self._criterion

    def get_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer

    def get_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        return self._scheduler

    def get_loggers(self) -> Any:
        loggers = _keyed(self._loggers)
        if not _has(loggers.values(), AnyConsoleLogger):
            loggers["_console"] = ConsoleLogger()
        if self.logdir is not None and not _has(loggers.values(), TensorBoardLogger) and is_installed("tensorboard"):
            loggers["_tensorboard"] = TensorboardLogger(self.logdir, use_logdir_postfix=True)
        return loggers

    def get_callbacks(self, *args: Any, **kwargs: Any) -> Any:
        callbacks = _keyed(self._callbacks)
        given = list(with_wrapped(callback for callback in callbacks.values() if isinstance(callback, Callback)))
        switches = {
            "_timer": (self._timeit, flow.TimerCallback),
            "_overfit": (self._overfit, flow.BatchOverfitCallback),
            "_check": (self._check, flow.CheckRunCallback),
            "_profile": (self._profile, flow.ProfilerCallback),
        }
        callbacks.update({key: kind() for key, (is_on, kind) in switches.items() if is_on and not _has(given, kind)})
        if self.logdir is not None and not _has(given, CheckpointCallback, ICheckpointCallback):
            callbacks["_checkpoint"] = CheckpointCallback(
                any_path(self.logdir) / "checkpoints",
                self._valid_loader,
                self._valid_metric,
                self._minimize_valid_metric,
                load_best_on_end=self._load_best_on_end,
            )
        if self._resume is not None:
            callbacks["_resume"] = CheckpointCallback(topk=0, save_last=False, resume_model=self._resume)
        return callbacks

    def train(  # type: ignore[override]
        self,
        *,
        loaders: Any,
        model: Any = None,
        engine: Any = None,
        criterion: Any = None,
        optimizer: Any = None,
        scheduler: Any = None,
        callbacks: Any = None,
        loggers: Any = None,
        logdir: Any = None,
        resume: Any = None,
        valid_loader: str | None = None,
        valid_metric: str | None = None,
        minimize_valid_metric: bool | None = None,
        verbose: bool = False,
        timeit: bool = False,
        check: bool = False,
        overfit: bool = False,
        profile: bool = False,
        load_best_on_end: bool = False,
        cpu: bool = False,
        fp16: bool = False,
        ddp: bool = False,
        amp: bool = False,
        **settings: Any,
    ) -> None:
        """Train, with Catalyst's arguments. Those not listed here are as in ``pt.Runner.train``.

        Args:
            resume: A ``.pth`` or ``.pt`` file of weights to start from, or else as for ``pt.Runner``.
            verbose: Show a progress bar.
            timeit: Add a ``TimerCallback``.
            check: Add a ``CheckRunCallback``.
            overfit: Add a ``BatchOverfitCallback``.
            profile: Add a ``ProfilerCallback``.
            cpu: Train on the CPU. This and the next three count only if no engine is given.
            fp16: Use mixed precision: fp16 on a GPU, bf16 on a CPU.
            ddp: Use the engine "ddp".
            amp: The same as ``fp16``.
            **settings: Of ``pt.Runner``, such as ``num_epochs``, ``seed`` and ``micro_batch_size``.
        """
        if load_best_on_end and logdir is None and not _has(listed(callbacks), CheckpointCallback):
            raise ConfigError("load_best_on_end takes the weights from a file in logdir. Set that.")
        logdir, resume = (
            as_local_or_url(logdir, "The setting 'logdir'"),
            as_local_or_url(resume, "The setting 'resume'"),
        )
        is_file = resume is not None and os.fspath(resume).endswith((".pth", ".pt"))
        self._model = self.model if model is None else model
        self._loaders, self._criterion, self._optimizer, self._scheduler = loaders, criterion, optimizer, scheduler
        self._callbacks, self._loggers, self._logdir = callbacks, loggers, logdir
        self._resume = resume if is_file else None
        self._load_best_on_end = load_best_on_end
        self._valid_loader, self._valid_metric = valid_loader, valid_metric
        self._minimize_valid_metric = minimize_valid_metric
        self._verbose = verbose
        self._timeit, self._check, self._overfit, self._profile = timeit, check, overfit, profile
        self._run_state.passed_in.clear()
        unhooked = [part for part in _PARTS if getattr(type(self), f"get_{part}") is getattr(Runner, f"get_{part}")]
        super().train(
            **{part: getattr(self, f"_{part}") for part in unhooked},
            engine=self._engine_for_train(engine, cpu, fp16 or amp, ddp),
            logdir=logdir,
            resume=None if is_file else resume,
            valid_loader=valid_loader,
            valid_metric=valid_metric,
            minimize_valid_metric=minimize_valid_metric,
            **settings,
        )

    def _engine_for_train(self, engine: Any, cpu: bool, fp16: bool, ddp: bool) -> Any:
        """None leaves the choice to the constructor's argument or to ``get_engine``."""
        has_own = "engine" in self._run_state.sources.assigned or type(self).get_engine is not core.Runner.get_engine
        return engine or (None if has_own else get_available_engine(cpu, fp16, ddp))

    def evaluate_loader(  # type: ignore[override]
        self,
        loader: Any,
        callbacks: Any = None,
        model: Any = None,
        engine: Any = None,
        seed: int = 42,
        verbose: bool = False,
    ) -> dict[str, float]:
        """Run ``callbacks`` over one loader, without training, and return its metrics."""
        self._lone_loader = loader
        try:
            return super().evaluate_loader(loader, model=model, callbacks=_keyed(callbacks), engine=engine, seed=seed)
        finally:
            self._lone_loader = None
            meters.running.set(None)

    def predict_loader(  # type: ignore[override]
        self,
        *,
        loader: Any,
        model: Any = None,
        engine: Any = None,
        seed: int = 42,
        resume: Any = None,
        cpu: bool = False,
        fp16: bool = False,
    ) -> Iterator[Any]:
        """Iterate over ``predict_batch``'s result for each batch. ``resume`` names weights to load first."""
        self.model = self.model if model is None else model
        if resume is not None:
            utils.unpack_checkpoint(utils.load_checkpoint(resume), model=self.model)
        return iter(super().predict_loader(loader, engine=engine or get_available_engine(cpu, fp16), seed=seed))


class SupervisedRunner(Runner):
    """Calls the model on each batch, which callbacks and ``handle_batch`` get as a dict.

    Args:
        input_key: The batch's entry that the model gets. A list is passed as keywords, and with None all entries are.
        output_key: The entry for the model's output. A list names several; None takes the model's own dict.
        target_key: The entry with the targets.
        loss_key: The name of the loss among the metrics.
    """

    def __init__(
        self,
        model: Any = None,
        engine: Any = None,
        input_key: Any = "features",
        output_key: Any = "logits",
        target_key: str = "targets",
        loss_key: str = "loss",
        **settings: Any,
    ) -> None:
        super().__init__(model, engine, **settings)
        self._input_key, self._output_key = input_key, output_key
        self._target_key, self._loss_key = target_key, loss_key

    def _process_batch(self, batch: Any) -> Any:
        if not isinstance(batch, (tuple, list)):
            return batch
        if len(batch) > 2:
            raise ConfigError(f"SupervisedRunner takes (features, targets) or a dict, not {len(batch)} parts.")
        return dict(zip((self._input_key, self._target_key), batch))

    def forward(self, batch: Mapping[str, Any], **kwargs: Any) -> Mapping[str, Any]:
        inputs, outputs = self._input_key, self._output_key
        if isinstance(inputs, str):
            output = self.model(batch[inputs], **kwargs)
        else:
            output = self.model(**{key: batch[key] for key in (batch if inputs is None else inputs)}, **kwargs)
        if outputs is None:
            return output
        return {outputs: output} if isinstance(outputs, str) else dict(zip(outputs, output))

    def handle_batch(self, batch: Any) -> None:
        self.batch = {**batch, **self.forward(batch)}

    @torch.no_grad()
    def predict_batch(self, batch: Any, **kwargs: Any) -> Any:
        return self.forward(self._process_batch(batch), **kwargs)

    def get_callbacks(self, *args: Any, **kwargs: Any) -> Any:
        callbacks = super().get_callbacks()
        given = list(with_wrapped(callback for callback in callbacks.values() if isinstance(callback, Callback)))
        if isinstance(self.criterion, torch.nn.Module) and not _has(given, AnyCriterionCallback, ICriterionCallback):
            callbacks["_criterion"] = training.CriterionCallback(self._output_key, self._target_key, self._loss_key)
        if isinstance(self.optimizer, torch.optim.Optimizer) and not _has(given, training.OptimizerCallback):
            callbacks["_optimizer"] = training.OptimizerCallback(self._loss_key)
        if self.scheduler is not None and not _has(given, AnySchedulerCallback, ISchedulerCallback):
            callbacks["_scheduler"] = training.SchedulerCallback(
                loader_key=self._valid_loader, metric_key=self._valid_metric
            )
        return callbacks


ISupervisedRunner = SupervisedRunner
