"""The user's code on one micro-batch: its losses, their weights, and the sums of its metrics."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from powertrain.batches import leaves
from powertrain.callbacks.base import CallbackKind, with_wrapped
from powertrain.callbacks.criterion import CriterionCallback
from powertrain.compute.workload import Loss, MicroBatch, Scalar, Workload, as_scalar, weighted_value
from powertrain.distributed.batchnorm import batchnorm_layers
from powertrain.errors import ConfigError, UnsupportedError, suggest
from powertrain.runners import metric_reduction
from powertrain.runners.events import Events, kind_of
from powertrain.runners.padding import snapshot_for_filler
from powertrain.strategy import StepStats

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner

NO_LOSS = (
    "handle_batch gave no loss. Return it, set self.batch_metrics['loss'], or add a CriterionCallback "
    "(SupervisedRunner needs a criterion)."
)


class MicroBatches:
    def __init__(self, runner: Runner, work: Workload, events: Events, listeners: list[Any]) -> None:
        self.runner, self.engine, self.work = runner, runner.engine, work
        self.events, self.listeners = events, listeners
        self.stats = StepStats()
        self.train = False
        self.is_observed = True  # by the callbacks that come after the losses
        self.is_rehearsal = False  # the user's code hears that it runs a filler
        self.has_trained = False  # some micro-batch has not been skipped
        self.holds_error: Callable[[Exception], bool] = lambda error: False  # to raise it once the ranks have saved
        self._on_batch_start = events.handlers["on_batch_start"]
        self._loaders_with_output: set[str] = set()

    def start_step(self, train: bool) -> None:
        self.train, self.stats = train, StepStats()

    def forward(self, micro_batch: MicroBatch) -> dict[str, Loss]:
        try:
            return self._forward(micro_batch)
        except Exception as error:
            if not self.train or self._others_wait_in() or not self.holds_error(error):
                raise
        return self.no_losses()

    def _forward(self, micro_batch: MicroBatch) -> dict[str, Loss]:
        runner = self.runner
        runner.batch_size, runner.is_filler = micro_batch.rows, self.is_rehearsal or not micro_batch.size
        if micro_batch.is_empty:
            runner.batch, runner.batch_metrics = None, {}
            return self._skip(micro_batch)
        if micro_batch.size:
            micro_batch.weight = self._weigh(micro_batch.batch)
            is_skipped = self._handle(micro_batch)
            for handler in self._observers(is_skipped) if self.is_observed else ():
                handler(runner)
            self._count(micro_batch)
        else:
            snapshot = snapshot_for_filler(self.listeners, self.work)
            is_skipped = self._handle(micro_batch)
            # In a manual step a counter may decide which calls come next, and those have to match.
            snapshot.restore(with_values=not self.engine.is_manual_step)
        if is_skipped:
            return self._skip(micro_batch)
        if not self.train:
            return {}
        self.has_trained = True
        return (
            {} if self.engine.is_manual_step else {name: self._loss(name, micro_batch) for name in self.work.objectives}
        )

    def no_losses(self) -> dict[str, Loss]:
        """Losses that count for nothing. The other ranks wait for a backward, so there has to be one."""
        if not self.train or self.engine.is_manual_step:
            return {}
        return {name: Loss(self._zero(), 0.0) for name in self.work.objectives}

    def _weigh(self, batch: Any) -> float:
        if batch is None and "get_batch_weight" in self.runner._run_state.overridden_hooks:
            try:
                weight = self.runner.get_batch_weight(batch)
            except (TypeError, AttributeError):  # it need not know of the batches that handle_batch skips
                return 0.0
        else:
            weight = self.runner.get_batch_weight(batch)
        if (type(weight) is not int and not metric_reduction.is_number(weight)) or not 0 <= weight < float("inf"):
            raise ConfigError(f"get_batch_weight must return a number from 0, not {weight!r}.")
        return float(weight)

    def _handle(self, micro_batch: MicroBatch) -> bool:
        """Whether the user's code has skipped the micro-batch."""
        runner = self.runner
        runner.batch = self.engine.to_device(micro_batch.batch if micro_batch.sent is None else micro_batch.sent())
        runner.batch_metrics, runner._run_state.metric_weights = {}, {}
        self.engine.seed(micro_batch.seed)
        for handler in self._on_batch_start:
            handler(runner)
        batch = runner.batch
        entries = len(batch) if isinstance(batch, Mapping) else None
        loss = runner.handle_batch(batch)
        if loss is not None:
            runner.batch_metrics["loss"] = _checked(loss)
        elif runner.batch is batch and (entries is None or len(batch) == entries) and self._is_skip():
            return True
        if loss is not None or runner.batch is not batch:
            self._loaders_with_output.add(runner.loader_key)
        for handler in self.events.loss_makers:
            handler(runner)
        return False

    def _is_skip(self) -> bool:
        """For a handle_batch that has returned None and left the batch as it was. Callbacks may do all the work."""
        runner = self.runner
        logged = runner.batch_metrics
        if self.engine.is_manual_step or logged.keys() & {"loss", *self.work.objectives}:
            return False
        if any(getattr(value, "requires_grad", False) for value in logged.values()):
            return False
        is_sure = runner.batch is None or runner.loader_key in self._loaders_with_output
        return is_sure or (self.train and not self._batch_end_handlers(CallbackKind.LOSS, CallbackKind.LOSS_SUM))

    def _observers(self, is_skipped: bool) -> list[Any]:
        if self.is_rehearsal:  # the user's own callbacks never hear a filler, and so may write their results out
            return [] if is_skipped else self._batch_end_handlers(CallbackKind.METRIC, CallbackKind.METRIC)
        if not is_skipped:
            return self.events.observers
        # In an evaluation the user's own callbacks need no output of handle_batch, and so hear every batch.
        return [] if self.train else self._batch_end_handlers(CallbackKind.USER, CallbackKind.SAVING)

    def _batch_end_handlers(self, first: CallbackKind, last: CallbackKind) -> list[Any]:
        chosen = [listener for listener in self.events.listeners if first <= kind_of(listener) <= last]
        return [handler for listener in chosen if (handler := listener.get_event_handler("on_batch_end"))]

    def _skip(self, micro_batch: MicroBatch) -> dict[str, Loss]:
        if collective := self._others_wait_in():
            raise UnsupportedError(
                f"Rank {self.engine.rank} skips a micro-batch, while the other ranks wait for it in {collective}. Run "
                "the model on a stand-in, return that loss, and give it the weight 0 in get_batch_weight."
            )
        losses = self.no_losses()
        # A summed loss is scaled to the global batch, in which the skipped samples still count, with a loss of zero.
        criteria = [one for one in with_wrapped(self.listeners) if isinstance(one, CriterionCallback)]
        for name in [criterion.metric_key for criterion in criteria if micro_batch.size and criterion.is_summed]:
            weight = float(micro_batch.planned or micro_batch.rows)
            self.stats.metric_sums.setdefault(name, 0.0)
            self.stats.metric_weights[name] = self.stats.metric_weights.get(name, 0.0) + weight
            if name in losses:
                losses[name] = Loss(losses[name].value, weight)
        return losses

    def _others_wait_in(self) -> str:
        """What a micro-batch has to go through, lest the other ranks hang."""
        engine = self.engine
        if engine.data_size == 1:
            return ""
        layers = [layer for layer in batchnorm_layers(self.work.module) if layer.training]
        if any(engine.options.sync_bn or isinstance(layer, nn.SyncBatchNorm) for layer in layers):
            return "synchronised BatchNorm"
        return "a collective of handle_batch" if engine.gathers_in_steps else ""

    def _weight_of(self, name: str, micro_batch: MicroBatch) -> Scalar:
        weight = self.runner._run_state.metric_weights.get(name)
        if weight is None:
            is_loss = name in self.work.objectives or "loss" in str(name).lower()
            return micro_batch.weight if is_loss else float(micro_batch.size)
        return weight if type(weight) is float else as_scalar(weight)

    def _count(self, micro_batch: MicroBatch) -> None:
        sums, weights = self.stats.metric_sums, self.stats.metric_weights
        for name, value in self.runner.batch_metrics.items():
            if type(value) is float or metric_reduction.is_number(value):
                weight = self._weight_of(name, micro_batch)
                value = value if isinstance(value, torch.Tensor) else metric_reduction.as_float(value)
                sums[name] = sums.get(name, 0.0) + weighted_value(value, weight)
                weights[name] = weights.get(name, 0.0) + weight

    def _loss(self, name: str, micro_batch: MicroBatch) -> Loss:
        logged = self.runner.batch_metrics
        value = logged.get(name)
        weight = self._weight_of(name, micro_batch) if micro_batch.size else 0.0
        if isinstance(value, torch.Tensor) and value.requires_grad and value.numel() == 1:
            return Loss(value, weight)
        if type(weight) is float and not weight:
            # It counts for nothing, but the other processes wait for a backward through its graph.
            tensors = [t for t in leaves([self.runner.batch, logged]) if getattr(t, "requires_grad", False)]
            return Loss(sum((tensor.sum() * 0 for tensor in tensors), self._zero()), 0.0)
        raise ConfigError(_why_no_loss(name, value, logged))

    def _zero(self) -> torch.Tensor:
        return torch.zeros((), device=self.engine.device, requires_grad=True) * 1


def _checked(loss: Any) -> Any:
    if not metric_reduction.is_number(loss):
        what = f"a tensor of shape {tuple(loss.shape)}" if hasattr(loss, "shape") else f"a {type(loss).__name__}"
        raise ConfigError(
            f"handle_batch returned {what}. Return the mean loss as one number, and put other values in "
            "self.batch or self.batch_metrics."
        )
    return loss


def _why_no_loss(name: str, value: Any, logged: Mapping[str, Any]) -> str:
    if value is None and name == "loss":
        return NO_LOSS
    if value is None:
        return f"OptimizerCallback minimises {name!r}, which is never logged. {suggest(name, logged)}"
    if not metric_reduction.is_number(value):
        return f"The loss {name!r} is not one number. Take its mean."
    return (
        f"The loss {name!r} has no gradient. Pass the tensor itself, without item() or detach(), "
        "and check that the model is not wholly frozen."
    )
