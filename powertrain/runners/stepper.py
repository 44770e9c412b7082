"""One global batch: the user's code on each piece, then one message between the processes."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from powertrain.batches import leaves
from powertrain.engines.stepping import needs_closure
from powertrain.engines.work import Loss, Outcome, Piece, Scalar, Step, Workload, as_scalar, weighted_value
from powertrain.errors import ConfigError, NonFiniteError, suggest
from powertrain.runners import metrics
from powertrain.runners.events import Events
from powertrain.runners.fillers import Tallies

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner

log = logging.getLogger("powertrain")

_REQUESTS = ("stop", "end", "save", "suspend")
_OWN_STATE = ("batch", "batch_metrics", "_metric_weights", "_requests", "_parts", "experiment_metrics")
_WARNINGS = 5


class Stepper:
    def __init__(self, runner: Runner, work: Workload, events: Events, listeners: list[Any]) -> None:
        self.runner, self.engine, self.work, self.listeners = runner, runner.engine, work, listeners
        self.requests: set[str] = set()  # those that all processes have heard
        self.is_signalled = False  # set by a signal's handler, between any two lines
        self.skipped = 0
        self.was_manual = False  # the last step
        self._on_batch_start = events.handlers["on_batch_start"]
        self._on_global_batch = events.handlers["_on_global_batch"]
        self._loss_makers, self._observers = events.loss_makers, events.observers
        self._weighted_names = {"loss", *work.objectives}
        self._searches = any(map(needs_closure, work.optimizers.values()))
        self._raises = runner.on_nonfinite == "raise"
        self._is_repeat = False
        self._warnings = 0

    def evaluate(self, step: Step, sums: metrics.Sums) -> None:
        metrics.add_to(sums, self._publish(self._compute(step, train=False)))
        for handler in self._on_global_batch:
            handler(self.runner)

    def train(self, step: Step, sums: metrics.Sums) -> None:
        """Make one update."""
        outcome = self._compute(step, train=True)
        values = self._publish(outcome)
        verdict = outcome.verdict
        if verdict == "update":
            self.engine.update(self._closure(step, outcome) if self._searches else None)
        elif verdict not in ("manual", "empty"):
            self._skip(outcome)
        self.runner._is_batch_counted = verdict != "nonfinite loss"
        if verdict != "nonfinite loss":
            shown = self.runner.batch_metrics
            for name, norm in outcome.norms.items() if verdict in ("update", "manual") else ():
                key = "grad_norm" if name in ("loss", "default") else f"grad_norm/{name}"
                shown[key] = norm
                values[key] = norm, 1.0
            metrics.add_to(sums, values)
            for handler in self._on_global_batch:
                handler(self.runner)

    def _compute(self, step: Step, train: bool) -> Outcome:
        self.runner.global_batch_size = step.samples
        self._train = train
        self._sums: dict[Any, Scalar] = {}
        self.engine.run_pieces(step, self._forward, train)
        if step.prefetch is not None:
            step.prefetch()
        self.was_manual = self.engine.is_manual_step
        if self.is_signalled:
            self.runner._requests.add("suspend")
        if self.runner._requests:
            self._sums.update({("request", name): 1.0 for name in self.runner._requests})
            self.runner._requests.clear()
        return self.engine.reduce_step(self._sums)

    def _publish(self, outcome: Outcome) -> dict[str, tuple[float, float]]:
        """Put the global batch's means in ``batch_metrics``, and return their sums and weights."""
        totals, values = outcome.sums, {}
        for (kind, name), total in totals.items():
            if kind == "count" and total:
                values[name] = totals["sum", name], total
            elif kind == "request" and total:
                self.requests.add(name)
        self.runner.batch_metrics = metrics.means(values)
        return values

    def agree(self) -> None:
        """Tell the others what this process has asked for since the step's message."""
        own = self.runner._requests
        own.update(["suspend"] * self.is_signalled)
        heard = self.engine.everyone.any_of([name in own for name in _REQUESTS])
        self.requests.update(itertools.compress(_REQUESTS, heard))
        own.clear()

    def _forward(self, piece: Piece) -> dict[str, Loss]:
        runner = self.runner
        runner.batch_size, runner.is_filler = piece.rows, not piece.size
        if piece.size:
            piece.weight = self._weigh(piece.batch)
            self._handle(piece)
            if not self._is_repeat:
                for handler in self._observers:
                    handler(runner)
            self._count(piece)
        else:
            tallies = Tallies(self.listeners, _OWN_STATE)
            self._handle(piece)
            # In a manual step a counter may decide which calls come next, and those have to match.
            tallies.restore(numbers=not self.engine.is_manual_step)
        if not self._train or self.engine.is_manual_step:
            return {}
        return {name: self._loss(name, piece) for name in self.work.objectives}

    def _weigh(self, batch: Any) -> float:
        weight = self.runner.get_batch_weight(batch)
        if (type(weight) is not int and not metrics.is_number(weight)) or not 0 <= weight < float("inf"):
            raise ConfigError(f"get_batch_weight must return a number from 0, not {weight!r}.")
        return float(weight)

    def _handle(self, piece: Piece) -> None:
        runner = self.runner
        runner.batch = self.engine.to_device(piece.batch if piece.sent is None else piece.sent())
        runner.batch_metrics, runner._metric_weights = {}, {}
        self.engine.seed(piece.seed)
        for handler in self._on_batch_start:
            handler(runner)
        loss = runner.handle_batch(runner.batch)
        if loss is not None:
            if not metrics.is_number(loss):
                what = (
                    f"a tensor of shape {tuple(loss.shape)}" if hasattr(loss, "shape") else f"a {type(loss).__name__}"
                )
                raise ConfigError(
                    f"handle_batch returned {what}. Return the mean loss as one number, and put other values in "
                    "self.batch or self.batch_metrics."
                )
            runner.batch_metrics["loss"] = loss
        for handler in self._loss_makers:
            handler(runner)

    def _weight_of(self, name: str, piece: Piece) -> Scalar:
        weight = self.runner._metric_weights.get(name)
        if weight is None:
            return piece.weight if name in self._weighted_names else float(piece.size)
        return weight if type(weight) is float else as_scalar(weight)

    def _count(self, piece: Piece) -> None:
        sums = self._sums
        for name, value in self.runner.batch_metrics.items():
            if type(value) is float or metrics.is_number(value):
                weight = self._weight_of(name, piece)
                value = value if isinstance(value, torch.Tensor) else metrics.as_float(value)
                sums["sum", name] = sums.get(("sum", name), 0.0) + weighted_value(value, weight)
                sums["count", name] = sums.get(("count", name), 0.0) + weight

    def _loss(self, name: str, piece: Piece) -> Loss:
        logged = self.runner.batch_metrics
        value = logged.get(name)
        weight = self._weight_of(name, piece) if piece.size else 0.0
        if isinstance(value, torch.Tensor) and value.requires_grad and value.numel() == 1:
            return Loss(value, weight)
        if type(weight) is float and not weight:
            # It counts for nothing, but the other processes wait for a backward through its graph.
            tensors = [t for t in leaves([self.runner.batch, logged]) if getattr(t, "requires_grad", False)]
            zero = torch.zeros((), device=self.engine.device, requires_grad=True)
            return Loss(sum((tensor.sum() * 0 for tensor in tensors), zero * 1), 0.0)
        raise ConfigError(_why_no_loss(name, value, logged))

    def _closure(self, step: Step, first: Outcome) -> Any:
        """For optimizers that search: the loss at the present weights, which at first is known already."""
        waiting = [first]

        def closure(name: str) -> torch.Tensor:
            if waiting:
                totals = waiting.pop().sums
            else:
                shown, self._is_repeat = self.runner.batch_metrics, True
                self.engine.zero_grad()
                totals = self._compute(step, train=True).sums
                self.runner.batch_metrics, self._is_repeat = shown, False
            return torch.tensor(totals["sum", name] / totals["count", name], dtype=torch.float64)

        return closure

    def _skip(self, outcome: Outcome) -> None:
        self.skipped += 1
        if outcome.verdict == "overflow":  # routine while the loss scale finds its level
            return
        runner = self.runner
        what = "loss" if outcome.verdict == "nonfinite loss" else "gradient"
        fact = f"The {what} is not finite at step {runner.step + 1} (epoch {runner.epoch_step}, {runner.loader_key!r})"
        hint = self.engine.nonfinite_hint
        if self._raises:
            raise NonFiniteError(f"{fact}. Check that batch and the learning rate, or set on_nonfinite='skip'.{hint}")
        self._warnings += 1
        if self.engine.rank == 0 and self._warnings <= _WARNINGS:
            more = " Further ones are only counted, as skipped_steps." if self._warnings == _WARNINGS else ""
            log.warning("%s, so all processes skip that update.%s%s", fact, hint, more)


def _why_no_loss(name: str, value: Any, logged: Mapping[str, Any]) -> str:
    if value is None and name == "loss":
        return (
            "handle_batch gave no loss. Return it, set self.batch_metrics['loss'], or add a CriterionCallback "
            "(SupervisedRunner needs a criterion)."
        )
    if value is None:
        return f"OptimizerCallback minimises {name!r}, which is never logged. {suggest(name, logged)}"
    if not metrics.is_number(value):
        return f"The loss {name!r} is not one number. Take its mean."
    return (
        f"The loss {name!r} has no gradient. Pass the tensor itself, without item() or detach(), "
        "and check that the model is not wholly frozen."
    )
