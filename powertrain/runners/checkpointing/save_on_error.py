"""Saves the updates that a run has made when an error comes in the middle of an epoch."""

from __future__ import annotations

import contextlib
import logging
import traceback
import uuid
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.data import BatchSampler

from powertrain.callbacks.base import Callback, is_rank_invariant, rank_invariant, with_wrapped
from powertrain.callbacks.metrics.base import SetMetric
from powertrain.checkpoints.layout import draft_of
from powertrain.compute.workload import Step
from powertrain.distributed.watchdog import monitor
from powertrain.engines.engine import Engine
from powertrain.loggers.base import Logger, Scope
from powertrain.runners.checkpointing.save import Saver
from powertrain.runners.data.feed import Feed
from powertrain.runners.data.map_style import IndexedFeed
from powertrain.runners.metric_reduction import Sums
from powertrain.runners.passes import Passes
from powertrain.runners.stopping import Stopping

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner

log = logging.getLogger("powertrain")
_MEETING_SECONDS = 3.0  # for the other ranks to meet the same error
_SAMPLED_VALUES = 1024


class Rescue:
    """Without a logdir it lets every error pass. A save takes all ranks, so there are three ways to one:

    - after an error that leaves the step whole, the rank finishes the step, and all stop as on a signal;
    - an error that all ranks meet at the same place is followed by a save;
    - a rank that alone fails within a step takes part in its collectives all the same, and all discard that step.
    """

    def __init__(self, passes: Passes, saver: Saver, stopping: Stopping) -> None:
        self.runner, self.engine, self.stepper = passes.runner, passes.engine, passes.stepper
        self.passes, self.events, self.stopping = passes, passes.events, stopping
        self.saver, self.progress = saver, saver.progress
        self._is_on = saver.folder is not None and not self.runner._run_state.is_trial

    def start(self) -> None:
        """Once the run's start events are over. Every rank calls this."""
        if not self._is_on:
            return
        self._name = self.engine.gather_from_all(uuid.uuid4().hex)[0]
        self._untrained_at_start = self._sample_untrained()
        self.stepper.micro_batches.holds_error = self._holds_error
        self._guard_listeners()
        if self.passes.follower is not None:
            self.passes.follower.on_new_listeners.append(self._guard_listeners)

    def _guard_listeners(self) -> None:
        if self.events.runs_user_code("on_step_end"):  # then the ranks hear each other's requests after it
            handlers = self.events.handlers["on_step_end"]
            handlers[:] = (one if hasattr(one, "fails_later") else self._failing_later(one) for one in handlers)
        loggers = {
            key: logger if isinstance(logger, _FailingLater) else _FailingLater(logger, self.stopping)
            for key, logger in self.saver.loggers.items()
        }
        self.saver.loggers, self.passes.loggers[:] = loggers, loggers.values()

    def _failing_later(self, call: Callable[..., None]) -> Callable[..., None]:
        def guarded(*arguments: Any) -> None:
            try:
                call(*arguments)
            except Exception as error:
                self.stopping.fail_later(error)

        guarded.fails_later = True  # type: ignore[attr-defined]
        return rank_invariant(guarded) if is_rank_invariant(call) else guarded

    def end(self) -> None:
        """A logger's error in the last epoch has no next update to be heard in."""
        if self._is_on and self.stopping.gather_errors():
            self.stepper.requests.add("suspend")
            self.stopping.suspend_if_asked()

    def before_closing_pass(self) -> None:
        """What follows may change the state that a checkpoint holds, so a save after its error would be too late."""
        is_last = all(feed.key in self.progress.finished for feed in self.saver.feeds)
        if self._is_on and (is_last or any(self.events.handlers[f"on_loader_{edge}"] for edge in ("end", "start"))):
            self.saver.save_provisional()

    def steps(self, feed: Feed) -> Generator[Step, None, None]:
        """The rest of the feed's epoch, with a save if a step cannot be loaded."""
        steps = feed.steps(self.progress.epoch, self.progress.positions[feed.key])
        if not self._is_on:
            yield from steps
            return
        step = None
        try:
            for step in steps:
                if step.prefetch is not None:  # the next batch's error need not cost this step
                    step.prefetch = self._failing_later(step.prefetch)
                yield step
        except Exception as error:
            if not self.saver.has_unsaved_updates:
                raise
            if self._all_arrive("loading"):
                self._save(self._doubt_about_streams())
            elif step is not None and self._can_stand_in(step, feed):
                self._stand_in(step, error)
            else:
                self._save_weights_alone()
            raise
        finally:
            steps.close()

    def _can_stand_in(self, previous: Step, feed: Feed) -> bool:
        """Whether the other ranks are in a step that makes the same collectives as the previous one."""
        batches = getattr(feed.loader, "batch_sampler", None)
        if not isinstance(feed, IndexedFeed) or type(batches) is not BatchSampler or self.stepper.was_manual:
            return False
        position = self.progress.positions[feed.key]
        if feed.length is None or position >= feed.length:
            return False
        left = len(batches.sampler) - position * batches.batch_size  # type: ignore[arg-type]
        return len(feed.sizes(min(left, batches.batch_size))) == previous.micro_batch_count

    def _stand_in(self, previous: Step, error: Exception) -> None:
        self._discard_step(error)
        previous.prefetch = None
        for micro_batch in previous.micro_batches:
            micro_batch.sent = None
        self.train(previous, {})

    def _holds_error(self, error: Exception) -> bool:
        """Whether this rank can reach the others by skipping the micro-batch that has raised ``error``."""
        engine = self.engine
        is_data_parallel = 1 < engine.data_size == engine.world_size
        if not (is_data_parallel and self.saver.has_unsaved_updates):
            return False
        if self.stepper.was_manual or engine.is_manual_step or is_left_in_forward(engine, error):
            return False
        self._discard_step(error)
        return True

    def _discard_step(self, error: Exception) -> None:
        self.stopping.fail_later(error)
        self.runner._run_state.requests.add("discard")

    def train(self, step: Step, sums: Sums) -> None:
        """Make one update, or else save those before it."""
        try:
            self.stepper.train(step, sums)
        except Exception as error:
            self._after_error_in(step, error)
            raise
        if "discard" in self.stepper.requests:
            self.stopping.gather_errors()
            self._save_before(step)
            self.stopping.raise_error()

    def _after_error_in(self, step: Step, error: Exception) -> None:
        if not self._is_on or not self.saver.has_unsaved_updates:
            return
        if self._may_have_updated():
            log.warning("The updates since the last checkpoint are not saved: this one may be half made.")
        elif self._is_met_by_all(error):
            self._save_before(step)
        else:
            self._save_weights_alone()

    def after_error_behind_update(self, error: Exception) -> None:
        if not self._is_on or not self.saver.has_unsaved_updates:
            return
        if self._is_met_by_all(error):
            self._save("a scheduler or a callback may have missed the last update")
        else:
            self._save_weights_alone()

    def _may_have_updated(self) -> bool:
        return self.stepper.has_updated or self.engine.is_manual_step

    def _is_met_by_all(self, error: Exception) -> bool:
        lines = [(frame.name, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
        return self._all_arrive(repr(lines))

    def _all_arrive(self, place: str) -> bool:
        name = f"{self._name}/{self.progress.step}"
        return self.engine.world_size == 1 or monitor.all_arrive(name, place, _MEETING_SECONDS)

    # Saving

    def _save_before(self, step: Step) -> None:
        """Take back what can be of a step that has begun, and save."""
        if self._may_have_updated():
            return
        with _reporting_failure():
            self.engine.discard_step(step)
            self.runner._run_state.is_batch_counted = False
            for listener in with_wrapped(self.events.listeners):
                if isinstance(listener, SetMetric):
                    listener.on_step_end(self.runner)  # which leaves out a batch that does not count
            doubts = [self._doubt_about_streams(), *self.engine.gather_from_all(self._doubt_about_step())]
            self._save(next(filter(None, doubts), None))

    def _save(self, doubt: str | None) -> None:
        """``last`` resumes exactly, so a checkpoint that may not goes beside it."""
        with _reporting_failure():
            place = Path(self.runner.logdir) / "rescued"
            if doubt:
                self.saver.save([place], wait=True)
            else:
                self.saver.save_last()
            self.saver.wait()
            if not doubt:
                self.stopping.say_where_saved()
            elif self.engine.rank == 0:
                log.warning(
                    "The run is saved after step %d, but %s. Go on from there with --resume %s, or exactly from the "
                    "last checkpoint with --resume auto.",
                    *(self.progress.step, doubt, place),
                )

    def _save_weights_alone(self) -> None:
        """The other ranks are out of reach, but a replica is the whole model."""
        if self.engine.sharded:
            return
        with _reporting_failure():
            path = Path(self.runner.logdir) / "rescued.pth"
            draft = draft_of(path.with_name(f"{path.name}.{self.engine.rank}"))
            weights = self.engine.whole_weights()
            torch.save({name: value.cpu() if torch.is_tensor(value) else value for name, value in weights}, draft)
            draft.replace(path)
            log.warning("A checkpoint takes all ranks. The weights after step %d are in %s.", self.progress.step, path)

    def _doubt_about_streams(self) -> str | None:
        for feed in self.saver.feeds:
            state = feed.state_dict() if feed.key == self.runner.loader_key else None
            if any(part is not None for part in (state if feed.is_per_process and state else [state])):
                return f"the loader {feed.key!r} has read on into the next batch"
        return None

    def _doubt_about_step(self) -> str | None:
        for listener in with_wrapped(self.events.listeners):
            is_stateful_runner = listener is self.runner and type(listener).state_dict is not Callback.state_dict
            if is_stateful_runner or (listener.counts_micro_batches() and not isinstance(listener, SetMetric)):
                return f"the state of {type(listener).__name__} may hold a part of the next batch"
        for module in self.passes.work.module.modules():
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
        root, tensors = self.passes.work.module, {}
        for prefix, module in root.named_modules():
            if not isinstance(module, nn.modules.batchnorm._BatchNorm):  # the engine takes those back
                saved = set(module._buffers.keys()) - set(module._non_persistent_buffers_set)
                tensors.update({f"{prefix}.{name}": module._buffers[name] for name in sorted(saved)})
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


class _FailingLater(Logger):
    """A logger whose error waits until the run is saved."""

    def __init__(self, logger: Logger, stopping: Stopping) -> None:
        self._logger, self._stopping = logger, stopping
        self._state: dict[str, Any] = {}

    def log_metrics(self, metrics: Mapping[str, Any], scope: Scope, runner: Runner) -> None:
        try:
            self._logger.log_metrics(metrics, scope, runner)
        except Exception as error:
            self._stopping.fail_later(error)

    def state_dict(self) -> dict[str, Any]:
        try:
            self._state = self._logger.state_dict()
        except Exception as error:
            self._stopping.fail_later(error)
        return self._state
