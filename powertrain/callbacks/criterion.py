from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from powertrain.callbacks.base import Callback, CallbackKind, choose, rank_invariant, read_batch
from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.compute.workload import Scalar, as_scalar
from powertrain.errors import ConfigError

_ELEMENTWISE = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.BCELoss, nn.BCEWithLogitsLoss)


@rank_invariant
class CriterionCallback(Callback):
    """Sets ``batch_metrics[metric_key]`` to ``criterion(batch[input_key], batch[target_key])``.

    Class weights, ``ignore_index`` and ``reduction="sum"`` count as they would on the whole batch.
    """

    kind = CallbackKind.LOSS
    is_summed = False  # the criterion has reduction="sum"
    _is_default = False

    def __init__(
        self,
        input_key: str = "logits",
        target_key: str = "targets",
        metric_key: str = "loss",
        criterion_key: str | None = None,
    ) -> None:
        self.input_key, self.target_key = input_key, target_key
        self.metric_key, self.criterion_key = metric_key, criterion_key

    def on_loader_start(self, runner: RunnerLike) -> None:
        criteria = choose(runner.criterion, self.criterion_key, "criterion")
        if len(criteria) != 1:
            fix = f"Choose one of {', '.join(criteria)} with criterion_key." if criteria else ""
            raise ConfigError(
                f"CriterionCallback needs one criterion, and the runner has {len(criteria)}. "
                + (fix or "Pass criterion= to train(), or override get_criterion.")
            )
        (self._name,) = criteria
        self.is_summed = getattr(criteria[self._name], "reduction", None) == "sum"
        class_weights = getattr(criteria[self._name], "weight", None)
        self._may_weigh_nothing = isinstance(class_weights, torch.Tensor) and not bool(class_weights.all())

    def on_batch_end(self, runner: RunnerLike) -> None:
        if self.metric_key in runner.batch_metrics:
            if self._is_default:
                return
            raise ConfigError(
                f"CriterionCallback would replace {self.metric_key!r}, which handle_batch or another callback has "
                "set. Give it another metric_key, or leave one of the two out."
            )
        criterion = runner.criterion[self._name] if isinstance(runner.criterion, Mapping) else runner.criterion
        targets = read_batch(runner, self.target_key, self)
        loss = criterion(read_batch(runner, self.input_key, self), targets)
        if getattr(criterion, "reduction", None) == "sum":
            # Scaled to the global batch, the weighted mean of the micro-batches' sums is their total.
            rows = (runner.engine.micro_batch and runner.engine.micro_batch.planned) or runner.batch_size
            runner.log_metric(self.metric_key, loss * (runner.global_batch_size / rows), weight=rows)
            return
        context = runner.callback_context
        weight = None if "get_batch_weight" in context.overridden_hooks else _denominator(criterion, targets)
        runner.log_metric(self.metric_key, loss, weight=weight if self._may_weigh_nothing else None)
        if weight is not None:  # with no class weight of zero there is no NaN to fear, so it need not be read
            context.metric_weights.setdefault(self.metric_key, weight)


class DefaultCriterionCallback(CriterionCallback):
    """SupervisedRunner's, which gives way to a loss that a subclass's ``handle_batch`` returns."""

    _is_default = True


def _denominator(criterion: Any, targets: torch.Tensor) -> Scalar | None:
    """What torch's own criteria divide by, for a mean."""
    if isinstance(criterion, _ELEMENTWISE):
        return float(targets.numel())
    if not isinstance(criterion, (nn.CrossEntropyLoss, nn.NLLLoss)):
        return None
    if targets.is_floating_point():
        return float(targets.numel())
    counted = targets != criterion.ignore_index
    if criterion.weight is None:
        return as_scalar(counted.sum())
    return as_scalar((criterion.weight[(targets * counted).long()] * counted).sum())
