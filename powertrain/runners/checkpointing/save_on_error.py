"""Saves the updates that a run has made when an error comes in the middle of an epoch."""

from __future__ import annotations

import contextlib
import logging
import traceback
import uuid
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import nn
from torch.utils.data import BatchSampler

from powertrain.callbacks.base import Callback, with_wrapped
from powertrain.callbacks.metrics.base import SetMetric
from powertrain.compat.modules import BatchNormBase, own_buffers, persistent_buffer_names
from powertrain.compute.workload import Step
from powertrain.distributed.watchdog import monitor
from powertrain.engines.engine import Engine
from powertrain.errors import Interrupted
from powertrain.loggers.base import Logger, Scope
from powertrain.paths.folders import any_path, write_file
from powertrain.runners import suspension
from powertrain.runners.data.distributed_loader import DistributedLoader
from powertrain.runners.data.map_style import MapStyleLoader
from powertrain.runners.steps import publish, run_without_update

if TYPE_CHECKING:
    from powertrain.runners.active_run import TrainingRun

log = logging.getLogger("powertrain")
_RENDEZVOUS_SECONDS = 3.0  # for the other ranks to meet the same error
_SAMPLED_VALUES = 1024


class SaveOnError:
    """Does nothing without a logdir. A save takes all ranks, and there are three ways to bring them to one:

    - after an error that leaves the step intact, the rank finishes the step, and all stop as on a signal;
    - an error that all ranks meet at the same place is followed by a save;
    - a rank that alone fails within a step takes part in its collectives all the same, and all discard that step.
    """

    def __init__(self, run: TrainingRun) -> None:
        self.run = run
        self.runner = run.runner
        self.engine = run.engine
        self.events = run.events
        self.saver = run.saver
        self.progress = run.progress
        self._is_on = False
        self._name = ""  # of the ranks' rendezvous after an error
        self._untrained_at_start: dict[str, torch.Tensor] = {}
        self._step: Step | None = None  # the one in progress, unless it has been abandoned
        self._steps_before = 0

    def start(self) -> None:
        """Once the run's start events are over. Every rank calls this."""
        self._is_on = self.saver.folder is not None and not self.run.state.is_trial
        if self._is_on:
            self._name = self.engine.runtime.world.broadcast(uuid.uuid4().hex)
            self._untrained_at_start = self._sample_untrained()
            self.run.micro_batches.defer_error = self._defer_error_of_micro_batch
            self.guard_listeners()

    def end(self) -> None:
        """A logger's error in the last epoch has no next update at which the ranks would learn of it."""
        if self._is_on and suspension.gather_errors(self.run):
            self.run.agreed.add("suspend")
            suspension.suspend_if_asked(self.run)

    def before_loader_end(self) -> None:
        """What follows may change the state that a checkpoint holds, so a save after its error would be too late."""
        is_last = all(loader.key in self.progress.finished for loader in self.run.train_loaders)
        handlers = self.events.handlers
        if self._is_on and (is_last or handlers["on_loader_end"] or handlers["on_loader_start"]):
            self.saver.save_provisional()

    # Errors in on_step_end and in loggers

    def guard_listeners(self) -> None:
        """Defer their errors. Call this again when callbacks or loggers have been added."""
        if not self._is_on:
            return
        if self.events.runs_user_code("on_step_end"):  # then the ranks all-reduce their requests after it
            handlers = self.events.handlers["on_step_end"]
            handlers[:] = (one if isinstance(one, _Deferring) else _Deferring(one, self.run) for one in handlers)
        self.saver.loggers = {
            key: logger if isinstance(logger, _DeferringLogger) else _DeferringLogger(logger, self.run)
            for key, logger in self.saver.loggers.items()
        }
        self.run.loggers = list(self.saver.loggers.values())

    # Errors in loading

    def loading(self, loader: DistributedLoader) -> Generator[Step, None, None]:
        """The rest of the loader's epoch, with a save if a step cannot be loaded."""
        steps = loader.steps(self.progress.epoch, self.progress.positions[loader.key])
        return self._saving_if_loading_fails(steps, loader) if self._is_on else steps

    def _saving_if_loading_fails(
        self, steps: Generator[Step, None, None], loader: DistributedLoader
    ) -> Generator[Step, None, None]:
        step = None
        try:
            for step in steps:
                if step.prefetch is not None:  # the next batch's error need not cost this step
                    step.prefetch = _Deferring(step.prefetch, self.run)
                yield step
        except Exception as error:
            if not self.saver.has_unsaved_updates or self.run.recovery.is_loss(error):
                raise
            if self._all_arrive("loading"):
                self._save(self._why_loader_is_inexact())
            elif step is not None and self._can_repeat(step, loader):
                self._repeat_and_abandon(step, error)
            else:
                self._save_weights_alone()
            raise
        finally:
            steps.close()

    def _can_repeat(self, previous: Step, loader: DistributedLoader) -> bool:
        """Whether the other ranks are in a step that makes the same collectives as the previous one."""
        batches = getattr(loader.wrapped, "batch_sampler", None)
        if not isinstance(loader, MapStyleLoader) or type(batches) is not BatchSampler or self.run.was_manual_step:
            return False
        position = self.progress.positions[loader.key]
        if loader.length is None or position >= loader.length:
            return False
        left = len(batches.sampler) - position * batches.batch_size  # type: ignore[arg-type]
        return len(loader.sizes(min(left, batches.batch_size))) == previous.micro_batch_count

    def _repeat_and_abandon(self, previous: Step, error: Exception) -> NoReturn:
        """Join the other ranks' step with the previous batch, to tell them of the error."""
        self._request_discard(error)
        previous.prefetch = None
        for micro_batch in previous.micro_batches:
            micro_batch.sent = None
        with self.around(previous):
            publish(self.run, run_without_update(self.run, previous, train=True))
            self.run.may_have_updated = self.run.was_manual_step
            self.abandon(previous)

    # Errors within a step

    def around(self, step: Step) -> SaveOnError:
        """The context of a training step. After an error in it, the updates that are complete are saved."""
        self._step = step
        self._steps_before = self.progress.step
        self.run.may_have_updated = False
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        step, self._step = self._step, None
        if not (isinstance(error, Exception) and step is not None and self._is_on and self.saver.has_unsaved_updates):
            return
        if self.run.recovery.is_loss(error):
            return
        is_counted = self.progress.step != self._steps_before
        if not is_counted and self._may_have_updated():
            log.warning("The updates since the last checkpoint are not saved: this one may be half made.")
        elif not self._is_met_by_all(error):
            self._save_weights_alone()
        elif is_counted:
            self._save("a scheduler or a callback may have missed the last update")
        else:
            self._save_before(step)

    def _defer_error_of_micro_batch(self, error: Exception) -> bool:
        """Whether this rank can reach the others by skipping the micro-batch that has raised ``error``."""
        engine = self.engine
        is_data_parallel = 1 < engine.data_size == engine.world_size
        if not (is_data_parallel and self.saver.has_unsaved_updates):
            return False
        if self.run.was_manual_step or engine.is_manual_step or is_left_in_forward(engine, error):
            return False
        self._request_discard(error)
        return True

    def _request_discard(self, error: Exception) -> None:
        suspension.defer_error(self.run, error)
        self.run.state.requests.add("discard")

    def abandon(self, step: Step) -> NoReturn:
        """Every rank calls this in place of the update, once all know that one has failed within ``step``."""
        self._step = None
        suspension.gather_errors(self.run)
        self._save_before(step)
        raise self.run.agreed_error or Interrupted

    def _may_have_updated(self) -> bool:
        return self.run.may_have_updated or self.engine.is_manual_step

    def _is_met_by_all(self, error: Exception) -> bool:
        lines = [(frame.name, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
        return self._all_arrive(repr(lines))

    def _all_arrive(self, place: str) -> bool:
        name = f"{self._name}/{self.progress.step}"
        return self.engine.world_size == 1 or monitor.all_arrive(name, place, _RENDEZVOUS_SECONDS)

    # Saving

    def _save_before(self, step: Step) -> None:
        """Take back what can be of a step that has begun, and save."""
        if self._may_have_updated():
            return
        with _reporting_failure():
            self.engine.discard_step(step)
            self.run.pending.finish()
            self.run.state.counts_batch = False
            for listener in with_wrapped(self.events.listeners):
                if isinstance(listener, SetMetric):
                    listener.on_step_end(self.runner)  # which leaves out a batch that does not count
            of_loader = self._why_loader_is_inexact()
            of_state = self.engine.runtime.world.first_of(self._why_state_is_inexact())
            self._save(of_loader or of_state)

    def _save(self, doubt: str | None) -> None:
        """``last`` resumes exactly. With a ``doubt``, which says why this one may not, it goes to ``rescued``."""
        with _reporting_failure():
            place = any_path(self.runner.logdir or "") / "rescued"
            if doubt:
                self.saver.save([place], wait=True)
            else:
                self.saver.save_last()
            self.saver.wait()
            if not doubt:
                suspension.say_where_saved(self.run)
            elif self.engine.rank == 0:
                log.warning(
                    "The run is saved after step %d, but %s. Go on from there with --resume %s, or exactly from the "
                    "last checkpoint with --resume auto.",
                    *(self.progress.step, doubt, place),
                )

    def _save_weights_alone(self) -> None:
        """The other ranks are out of reach, but a replica is the full model."""
        if self.engine.sharded:
            return
        with _reporting_failure():
            path = any_path(self.runner.logdir or "") / "rescued.pth"
            weights = self.engine.whole_weights()
            on_host = {name: value.cpu() if torch.is_tensor(value) else value for name, value in weights}
            write_file(path, lambda stream: torch.save(on_host, stream))
            log.warning("A checkpoint takes all ranks. The weights after step %d are in %s.", self.progress.step, path)

    def _why_loader_is_inexact(self) -> str | None:
        for loader in self.run.train_loaders:
            if loader.key == self.runner.loader_key and loader.is_state_ahead():
                return f"the loader {loader.key!r} has read on into the next batch"
        return None

    def _why_state_is_inexact(self) -> str | None:
        for listener in with_wrapped(self.events.listeners):
            is_stateful_runner = listener is self.runner and type(listener).state_dict is not Callback.state_dict
            if is_stateful_runner or (listener.counts_micro_batches() and not isinstance(listener, SetMetric)):
                return f"the state of {type(listener).__name__} may hold a part of the next batch"
        for module in self.run.workload.module.modules():
            if type(module).get_extra_state is not nn.Module.get_extra_state:
                return f"the state of {type(module).__name__} may hold a part of the next batch"
        for name, values in self._sample_untrained().items():
            before = self._untrained_at_start.get(name)
            if before is None or not torch.equal(before, values):
                return f"{name} may hold a part of the next batch"
        return None

    @torch.no_grad()
    def _sample_untrained(self) -> dict[str, torch.Tensor]:
        """Some values of each buffer and frozen weight. One that never changes is not changed by a forward."""
        root, tensors = self.run.workload.module, {}
        for prefix, module in root.named_modules():
            if not isinstance(module, BatchNormBase):  # the engine takes those back
                saved = persistent_buffer_names(module)
                tensors.update({f"{prefix}.{name}": own_buffers(module)[name] for name in sorted(saved)})
        if not self.engine.sharded:
            tensors.update({name: weight for name, weight in root.named_parameters() if not weight.requires_grad})
        return {
            name: tensor.flatten()[:: tensor.numel() // _SAMPLED_VALUES + 1].clone()
            for name, tensor in tensors.items()
            if _is_plain(tensor)
        }


def is_left_in_forward(engine: Engine, error: Exception) -> bool:
    """Whether ``error`` has come out of a sharded model's forward, from which its library cannot go on."""
    modules = set(map(id, engine.workload.model.modules())) if engine.sharded else set()
    return any(id(frame.f_locals.get("self")) in modules for frame, _ in traceback.walk_tb(error.__traceback__))


def _is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_dense and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


@contextlib.contextmanager
def _reporting_failure() -> Iterator[None]:
    """The run's own error is the one to raise."""
    try:
        yield
    except Exception as error:
        log.warning("The updates since the last checkpoint could not be saved. %s: %s", type(error).__name__, error)


class _Deferring:
    """A function whose error is raised only once the run is saved."""

    def __init__(self, function: Callable[..., None], run: TrainingRun) -> None:
        self.__wrapped__ = function
        self._run = run

    def __call__(self, *arguments: Any) -> None:
        try:
            self.__wrapped__(*arguments)
        except Exception as error:
            suspension.defer_error(self._run, error)


class _DeferringLogger(Logger):
    """The same for a logger."""

    def __init__(self, logger: Logger, run: TrainingRun) -> None:
        self._logger = logger
        self._run = run
        self._state: dict[str, Any] = {}

    def log_metrics(self, metrics: Mapping[str, Any], scope: Scope, runner: Any) -> None:
        try:
            self._logger.log_metrics(metrics, scope, runner)
        except Exception as error:
            suspension.defer_error(self._run, error)

    def state_dict(self) -> dict[str, Any]:
        try:
            self._state = self._logger.state_dict()
        except Exception as error:
            suspension.defer_error(self._run, error)
        return self._state
