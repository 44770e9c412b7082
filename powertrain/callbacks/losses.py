"""The callbacks that compute a loss, add losses up, and give each optimizer its own."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from powertrain.callbacks.base import Callback, CallbackKind, choose, current_micro_batch, rank_invariant, read_batch
from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.compute.gradients import silence_nan
from powertrain.compute.workload import Scalar, as_scalar
from powertrain.errors import ConfigError, suggest
from powertrain.validation import check_value

_ELEMENTWISE = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.BCELoss, nn.BCEWithLogitsLoss)
log = logging.getLogger("powertrain")
_MICRO_BATCHES_CHECKED = 16  # on an accelerator each check is a device sync


@rank_invariant
class CriterionCallback(Callback):
    """Sets ``batch_metrics[metric_key]`` to ``criterion(batch[input_key], batch[target_key])``.

    Class weights, ``ignore_index`` and ``reduction="sum"`` count as they would on the global batch.

    Args:
        input_key: The key of the model's output in ``runner.batch``.
        target_key: The key of the targets.
        metric_key: The name to log the loss under.
        criterion_key: Which criterion to use, if the runner has a dict of several.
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
        self.input_key = input_key
        self.target_key = target_key
        self.metric_key = metric_key
        self.criterion_key = criterion_key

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
        self._has_zero_weights = isinstance(class_weights, torch.Tensor) and not bool(class_weights.all())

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
        # log_metric reads a loss's weight from the device, to catch a total of 0. Only a zero class weight needs that.
        runner.log_metric(self.metric_key, loss, weight=weight if self._has_zero_weights else None)
        if weight is not None:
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


@rank_invariant
class LossSumCallback(Callback):
    """Adds up losses that ``handle_batch`` or other callbacks have put into ``batch_metrics``.

    The terms may be means over different things, such as tokens and samples. With ``micro_batch_size``, their counts
    over the global batch are not known before backward, so all get the first term's loss weight, with a warning.

    Args:
        weights: The factor for each term, by name, such as ``{"task": 1, "aux": 0.3}``.
        metric_key: The name to log the sum under.
    """

    kind = CallbackKind.LOSS_SUM

    def __init__(self, weights: Mapping[str, float], metric_key: str = "loss") -> None:
        if not isinstance(weights, Mapping) or not weights:
            raise ConfigError(
                f"LossSumCallback takes weights by name, such as {{'task': 1, 'aux': 0.3}}, not {weights!r}."
            )
        self.weights = {name: check_value(f"The weight of {name!r}", value, float) for name, value in weights.items()}
        self.metric_key = metric_key
        self._proportions: list[list[float]] = []

    def on_batch_end(self, runner: RunnerLike) -> None:
        logged, engine = runner.batch_metrics, runner.engine
        for name in self.weights:
            if name not in logged:
                known = suggest(name, logged)
                raise ConfigError(f"LossSumCallback adds {name!r}, which is not in batch_metrics. {known}")
        terms = [factor * logged[name] for name, factor in self.weights.items()]
        metric_weights = runner.callback_context.metric_weights
        counts = [metric_weights.get(name) for name in self.weights]
        for name in self.weights:  # so that the logged terms add up to the logged sum
            metric_weights.setdefault(name, current_micro_batch(runner).weight)
        if all(count is None for count in counts):
            logged[self.metric_key] = sum(terms)
            return
        counts = [current_micro_batch(runner).weight if count is None else count for count in counts]
        terms = _without_nan_of_empty(terms, counts)
        if runner.micro_batch_size is not None or len(terms) == 1:
            self._warn_if_inexact(runner, counts)
            logged[self.metric_key] = sum(terms)
            metric_weights[self.metric_key] = counts[0]
            return
        if engine.data_size > 1:
            own = torch.stack([torch.as_tensor(count, dtype=torch.float32).to(engine.device) for count in counts])
            # The sum is weighted by this rank's fraction of the samples. Trade that for each term's own fraction.
            scales = own / engine.reduce(own, "sum").clamp(min=1e-30) * (runner.global_batch_size / runner.batch_size)
            terms = [term * scale for term, scale in zip(terms, scales)]
        runner.log_metric(self.metric_key, sum(terms), weight=runner.batch_size)

    def _warn_if_inexact(self, runner: RunnerLike, counts: list[Any]) -> None:
        """The sum is exact as long as the terms' counts stay in proportion."""
        if len(self._proportions) == _MICRO_BATCHES_CHECKED or runner.engine.data_rank or not runner.is_train_loader:
            return
        counts = list(map(float, counts))
        if not any(counts) or runner.batch_size == runner.global_batch_size:
            return
        self._proportions.append([round(count / sum(counts), 4) for count in counts])
        if self._proportions[-1] != self._proportions[0]:
            self._proportions = self._proportions[:1] * _MICRO_BATCHES_CHECKED  # which ends the checks
            log.warning(
                "LossSumCallback adds means over different things, and in micro-batches all count by the weight of %r. "
                "Unset micro_batch_size for the update of the global batch.",
                next(iter(self.weights)),
            )


def _without_nan_of_empty(terms: list[Any], counts: list[Any]) -> list[Any]:
    """A mean over nothing is NaN, and may have such a gradient. Neither must reach the other terms."""
    # A count that is a tensor belongs to a term without a gradient, or to a criterion whose gradient is then zero.
    is_empty = [not isinstance(count, torch.Tensor) and not count for count in counts]
    if any(is_empty):  # an overflow still has to show in the others
        silence_nan(*terms, excluded=[term for term, empty in zip(terms, is_empty) if not empty])
    return list(map(_zero_if_empty, terms, counts))


def _zero_if_empty(term: Any, count: Any) -> Any:
    if isinstance(count, torch.Tensor):
        return torch.where(count != 0, term, 0.0)
    return term if count else torch.as_tensor(term).nan_to_num() * 0


class OptimizerCallback(Callback):
    """Says which loss an optimizer minimises.

    Each optimizer gets the gradient of its own loss alone. One without such a callback minimises ``loss``.

    Args:
        metric_key: The name of the loss in ``batch_metrics``.
        optimizer_key: Which optimizer, if the runner has a dict of several. By default, all.
    """

    def __init__(self, metric_key: str = "loss", optimizer_key: str | None = None) -> None:
        self.metric_key = metric_key
        self.optimizer_key = optimizer_key
