"""One global batch: the user's code on each micro-batch, then one all-reduce and the update."""

from __future__ import annotations

import itertools
import logging
from typing import TYPE_CHECKING, Any

import torch

from powertrain.compute.workload import Forward, Step, Workload, needs_closure
from powertrain.errors import ConfigError, NonFiniteError
from powertrain.runners import metric_reduction
from powertrain.runners.checks.self_check import CutCheck
from powertrain.runners.events import Events
from powertrain.runners.micro_batches import NO_LOSS, MicroBatches
from powertrain.strategy.stats import StepResult

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner

log = logging.getLogger("powertrain")

_REQUESTS = ("stop", "end", "save", "suspend", "follow")
_WARNINGS = 5
_MOST_STEPS_WITHOUT_LOSS = 10


class Stepper:
    fire: Any

    def __init__(self, runner: Runner, work: Workload, events: Events, listeners: list[Any]) -> None:
        self.runner, self.engine, self.work, self.listeners = runner, runner.engine, work, listeners
        self.requests: set[str] = set()  # those that all processes have heard
        self.is_signalled = False  # set by a signal's handler, between any two lines
        self.skipped = 0
        self.was_manual = False  # the last step
        self.has_updated = True  # or may have begun to, in the step in progress
        self._on_global_batch_end = events.handlers["on_global_batch_end"]
        self.micro_batches = MicroBatches(runner, work, events, listeners)
        self._cut_check = CutCheck(runner, work, events, listeners)
        self._warnings = 0
        self._steps_without_loss: int | None = 0  # None once a step has had one
        self._has_gradient = False  # the last step
        self.engine.gathers_in_steps = self.engine.has_warned_of_gather = False
        self.refresh()

    def refresh(self) -> None:
        """After the run's optimizers or settings have changed."""
        self._searches = any(map(needs_closure, self.work.optimizers.values()))
        self._raises = self.runner.on_nonfinite == "raise"

    def evaluate(self, step: Step, sums: metric_reduction.Sums) -> None:
        values = self._publish(self._compute(step, train=False))
        metric_reduction.add_to(sums, values)
        if self._on_global_batch_end:
            self._end_global_batch()
        if step.probe is not None and values:
            self._cut_check.check(step.probe, train=False, is_manual=False)

    def rehearse(self, step: Step) -> None:
        """Evaluate a step for its errors alone. The user's code hears that it runs fillers."""
        self.micro_batches.is_rehearsal = True
        try:
            self._compute(step, train=False)
        finally:
            self.micro_batches.is_rehearsal = False

    def train(self, step: Step, sums: metric_reduction.Sums) -> None:
        """Make one update."""
        self.has_updated = False
        result = self._compute(step, train=True)
        values = self._publish(result)
        status = result.status
        self.has_updated = self.was_manual
        if "discard" in self.requests:  # a rank could not load its micro-batches, and has run others in their place
            return
        if self._steps_without_loss is not None:
            self._watch_for_first_loss(result)
        self._has_gradient = status == "manual" or any(result.norms.values())
        if status == "update":
            self.has_updated = True
            self.engine.update(self._closure(step, result) if self._searches else None)
        elif status not in ("manual", "empty"):
            self._skip(result)
        self.runner._run_state.is_batch_counted = status != "nonfinite loss"
        if status != "nonfinite loss":
            shown = self.runner.batch_metrics
            for name, norm in result.norms.items() if status in ("update", "manual") else ():
                key = "grad_norm" if name in ("loss", "default") else f"grad_norm/{name}"
                shown[key] = norm
                values[key] = norm, 1.0
            metric_reduction.add_to(sums, values)
            if self._on_global_batch_end:
                self._end_global_batch()

    def _end_global_batch(self) -> None:
        if self.micro_batches.events.runs_user_code("on_global_batch_end"):
            self.fire("on_global_batch_end")
        else:
            for handler in self._on_global_batch_end:
                handler(self.runner)

    def check_cut(self, step: Step) -> None:
        """After a training step, once its gradients are cleared."""
        # Without a gradient, the optimizer may be stepping within backward, which a probe could not take back.
        if step.probe is not None and self._has_gradient and "discard" not in self.requests:
            self._cut_check.check(step.probe, train=True, is_manual=self.was_manual)

    def refuse_if_no_loss(self) -> None:
        """As a pass over a train loader ends. To return None skips a micro-batch, but not all of a run's."""
        if self._steps_without_loss and not self.runner.is_resumed:
            raise ConfigError(NO_LOSS)

    def _watch_for_first_loss(self, result: StepResult) -> None:
        assert self._steps_without_loss is not None
        if result.status != "empty" or any(self.engine.gather_from_all(self.micro_batches.has_trained)):
            self._steps_without_loss = None
            return
        self._steps_without_loss += 1
        if self._steps_without_loss == _MOST_STEPS_WITHOUT_LOSS and self.engine.rank == 0:
            log.warning("Note: The first %d steps have made no update: %s", _MOST_STEPS_WITHOUT_LOSS, NO_LOSS)

    def _compute(self, step: Step, train: bool) -> StepResult:
        self.runner.global_batch_size = step.samples
        micro_batches = self.micro_batches
        micro_batches.start_step(train)
        forward: Forward = micro_batches.forward
        if step.probe is not None and train:
            forward = self._cut_check.watching_draws(forward)
        observer = self.runner._run_state.observer
        self.engine.forward_backward(step, observer.wrap_forward(forward, train) if observer else forward, train)
        if observer:
            observer.after_forward_backward()
        if step.prefetch is not None:
            step.prefetch()
        self.was_manual = self.engine.is_manual_step
        if self.is_signalled:
            self.runner._run_state.requests.add("suspend")
        if self.runner._run_state.requests:
            micro_batches.stats.requests.update(dict.fromkeys(self.runner._run_state.requests, 1.0))
            self.runner._run_state.requests.clear()
        return self.engine.reduce_gradients(micro_batches.stats)

    def _publish(self, result: StepResult) -> dict[str, tuple[float, float]]:
        """Put the global batch's means in ``batch_metrics``, and return their sums and weights."""
        totals = result.totals
        values = totals.weighted_metrics()
        if totals.requests:
            self.requests.update(name for name, count in totals.requests.items() if count)
        self.runner.batch_metrics = metric_reduction.means(values)
        return values

    def agree(self) -> None:
        """Tell the others what this process has asked for since the step's message."""
        own = self.runner._run_state.requests
        own.update(["suspend"] * self.is_signalled)
        heard = self.engine.runtime.world.any_of([name in own for name in _REQUESTS])
        self.requests.update(itertools.compress(_REQUESTS, heard))
        own.clear()

    def _closure(self, step: Step, first: StepResult) -> Any:
        """For optimizers that search: the loss at the present weights, which at first is known already."""
        waiting = [first]

        def closure(name: str) -> torch.Tensor:
            if waiting:
                totals = waiting.pop().totals
            else:
                shown, self.micro_batches.is_observed = self.runner.batch_metrics, False
                self.engine.zero_grad()
                totals = self._compute(step, train=True).totals
                self.runner.batch_metrics, self.micro_batches.is_observed = shown, True
            return torch.tensor(totals.metric_sums[name] / totals.metric_weights[name], dtype=torch.float64)

        return closure

    def _skip(self, result: StepResult) -> None:
        self.skipped += 1
        if result.status == "overflow":  # routine while the loss scale finds its level
            return
        runner = self.runner
        what = "loss" if result.status == "nonfinite loss" else "gradient"
        fact = f"The {what} is not finite at step {runner.step + 1} (epoch {runner.epoch_step}, {runner.loader_key!r})"
        hint = self.engine.nonfinite_hint
        if self._raises:
            raise NonFiniteError(f"{fact}. Check that batch and the learning rate, or set on_nonfinite='skip'.{hint}")
        self._warnings += 1
        if self.engine.rank == 0 and self._warnings <= _WARNINGS:
            more = " Further ones are only counted, as skipped_steps." if self._warnings == _WARNINGS else ""
            log.warning("%s, so all processes skip that update.%s%s", fact, hint, more)
