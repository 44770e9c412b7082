from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

import torch

from powertrain.callbacks.base import Callback, CallbackKind, current_micro_batch, rank_invariant
from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.compute.gradients import silence_nan
from powertrain.errors import ConfigError, suggest
from powertrain.validation import check_value

log = logging.getLogger("powertrain")
_PIECES_CHECKED = 16  # on an accelerator each look is a wait


@rank_invariant
class LossSumCallback(Callback):
    """Sets ``batch_metrics[metric_key]`` to a weighted sum of others, such as ``{"task": 1, "aux": 0.3}``.

    Terms may be means over different things, such as tokens and samples. With ``micro_batch_size`` their totals
    are not known before backward, so all count by the first one's weight, and a warning says so.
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
        for name in (name for name in self.weights if name not in logged):
            raise ConfigError(f"LossSumCallback adds {name!r}, which is not in batch_metrics. {suggest(name, logged)}")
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
            logged[self.metric_key], metric_weights[self.metric_key] = sum(terms), counts[0]
            return
        if engine.data_size > 1:
            own = torch.stack([torch.as_tensor(count, dtype=torch.float32).to(engine.device) for count in counts])
            # Each term's share of its own total, over the share of the samples by which the sum will count.
            shares = own / engine.reduce(own, "sum").clamp(min=1e-30) * (runner.global_batch_size / runner.batch_size)
            terms = [term * share for term, share in zip(terms, shares)]
        runner.log_metric(self.metric_key, sum(terms), weight=runner.batch_size)

    def _warn_if_inexact(self, runner: RunnerLike, counts: list[Any]) -> None:
        """The sum is exact as long as the terms' counts stay in proportion."""
        if len(self._proportions) == _PIECES_CHECKED or runner.engine.data_rank or not runner.is_train_loader:
            return
        counts = list(map(float, counts))
        if not any(counts) or runner.batch_size == runner.global_batch_size:
            return
        self._proportions.append([round(count / sum(counts), 4) for count in counts])
        if self._proportions[-1] != self._proportions[0]:
            self._proportions = self._proportions[:1] * _PIECES_CHECKED
            log.warning(
                "LossSumCallback adds means over different things, and in micro-batches all count by the weight of %r. "
                "Unset micro_batch_size for the update of the whole batch.",
                next(iter(self.weights)),
            )


def _without_nan_of_empty(terms: list[Any], counts: list[Any]) -> list[Any]:
    """A mean over nothing is NaN, and may have such a gradient. Neither must reach the other terms."""
    # A count that is a tensor belongs to a term without a gradient, or to a criterion whose gradient is then zero.
    is_empty = [not isinstance(count, torch.Tensor) and not count for count in counts]
    if any(is_empty):  # an overflow still has to show in the others
        silence_nan(*terms, spared=[term for term, empty in zip(terms, is_empty) if not empty])
    return list(map(_zero_if_empty, terms, counts))


def _zero_if_empty(term: Any, count: Any) -> Any:
    if isinstance(count, torch.Tensor):
        return torch.where(count != 0, term, 0.0)
    return term if count else torch.as_tensor(term).nan_to_num() * 0
