"""Catalyst's metric callbacks: ours, with its arguments."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from powertrain.callbacks.base import Callback, CallbackKind, rank_invariant, read_batch
from powertrain.callbacks.metrics import accuracy, classification, from_torchmetrics, gathered, overlap, ranking
from powertrain.callbacks.metrics.base import Tally, ratio
from powertrain.callbacks.metrics.shapes import holds_classes
from powertrain.dl.env_defaults import per_class
from powertrain.dl.events import IMetricCallback
from powertrain.dl.training import keywords


def default_topk(num_classes: int | None) -> list[int]:
    return [k for k in (1, 3, 5) if k == 1 or k < (num_classes or 0)]


class AccuracyCallback(accuracy.AccuracyCallback):
    def __init__(
        self,
        input_key: str,
        target_key: str,
        topk: Sequence[int] | None = None,
        num_classes: int | None = None,
        log_on_batch: bool = True,
        prefix: Any = None,
        suffix: Any = None,
        topk_args: Sequence[int] | None = None,
    ) -> None:
        wanted = topk or topk_args or default_topk(num_classes)
        super().__init__(input_key, target_key, topk=wanted, prefix=prefix, suffix=suffix)
        self.names = {k: self.names[k] for k in wanted}


class MultilabelAccuracyCallback(accuracy.MultilabelAccuracyCallback):
    def __init__(
        self,
        input_key: str,
        target_key: str,
        threshold: Any = 0.5,
        log_on_batch: bool = True,
        prefix: Any = None,
        suffix: Any = None,
    ) -> None:
        super().__init__(input_key, target_key, threshold=threshold, prefix=prefix, suffix=suffix)


class AUCCallback(gathered.AUCCallback):
    def __init__(
        self,
        input_key: str,
        target_key: str,
        compute_per_class_metrics: bool | None = None,
        prefix: Any = None,
        suffix: Any = None,
    ) -> None:
        super().__init__(
            input_key, target_key, per_class=per_class(compute_per_class_metrics), prefix=prefix, suffix=suffix
        )

    def _shares(self, positives: torch.Tensor, samples: int) -> torch.Tensor:
        """With several labels a sample, Catalyst's add up to more than 1."""
        return positives / samples


class PrecisionRecallF1SupportCallback(classification.PrecisionRecallF1Callback):
    """As in Catalyst, ``prefix`` and ``suffix`` change no name here, nor in the multilabel one."""

    def __init__(
        self,
        input_key: str,
        target_key: str,
        num_classes: int | None = None,
        zero_division: int = 0,
        log_on_batch: bool = True,
        compute_per_class_metrics: bool | None = None,
        prefix: Any = None,
        suffix: Any = None,
    ) -> None:
        super().__init__(
            input_key,
            target_key,
            num_classes=num_classes,
            zero_division=zero_division,
            per_class=per_class(compute_per_class_metrics),
        )

    def _add(self, tally: Tally, *inputs: Any) -> None:
        """Without ``num_classes``, class numbers make as many classes as the highest one so far."""
        if self.num_classes is not None or not holds_classes(*inputs):
            return super()._add(tally, *inputs)
        earlier = tally.get("sums")
        self.num_classes = max(0 if earlier is None else len(earlier), *(int(part.max()) + 1 for part in inputs), 1)
        try:
            if earlier is not None:
                tally["sums"] = _with_rows(earlier, self.num_classes)
            super()._add(tally, *inputs)
        finally:
            self.num_classes = None

    def _values(self, tallies: list[Tally]) -> Mapping[str, Any]:
        count = max(len(tally["sums"]) for tally in tallies)
        return super()._values([{**tally, "sums": _with_rows(tally["sums"], count)} for tally in tallies])


def _with_rows(sums: torch.Tensor, count: int) -> torch.Tensor:
    return torch.nn.functional.pad(sums, (0, 0, 0, count - len(sums)))


class MultilabelPrecisionRecallF1SupportCallback(classification.MultilabelPrecisionRecallF1Callback):
    def __init__(
        self,
        input_key: str,
        target_key: str,
        num_classes: int | None = None,
        zero_division: int = 0,
        log_on_batch: bool = True,
        compute_per_class_metrics: bool | None = None,
        prefix: Any = None,
        suffix: Any = None,
        threshold: float = 0.5,
    ) -> None:
        super().__init__(
            input_key,
            target_key,
            threshold=threshold,
            zero_division=zero_division,
            per_class=per_class(compute_per_class_metrics),
        )


class ConfusionMatrixCallback(classification.ConfusionMatrixCallback):
    def __init__(
        self,
        input_key: str,
        target_key: str,
        prefix: str | None = None,
        class_names: Sequence[str] | None = None,
        num_classes: int | None = None,
        normalize: bool = False,
        plot_params: Any = None,
    ) -> None:
        super().__init__(
            input_key,
            target_key,
            num_classes=num_classes,
            class_names=class_names,
            normalize=normalize,
            name=prefix or "confusion_matrix",
        )


class R2SquaredCallback(from_torchmetrics.R2Callback):
    pass


class _Overlap(overlap._Overlap):
    eps: float | None = None  # which only the objects and functions of `metrics` take
    eps_factor = 1.0

    def __init__(
        self,
        input_key: str,
        target_key: str,
        class_dim: int = 1,
        weights: Sequence[float] | None = None,
        class_names: Sequence[str] | None = None,
        threshold: float | None = None,
        log_on_batch: bool = True,
        compute_per_class_metrics: bool | None = None,
        prefix: Any = None,
        suffix: Any = None,
    ) -> None:
        super().__init__(
            input_key,
            target_key,
            class_dim=class_dim,
            threshold=threshold,
            weights=weights,
            class_names=class_names,
            per_class=per_class(compute_per_class_metrics),
            prefix=prefix,
            suffix=suffix,
        )

    def _score(self, sums: torch.Tensor) -> torch.Tensor:
        if not self.eps:
            return super()._score(sums)
        eps = self.eps * self.eps_factor
        total = sums[0] + self.costs[0] * sums[1] + self.costs[1] * sums[2]
        return (sums[0] + eps * (sums.sum(0) == 0)) / (total + eps)


class IOUCallback(_Overlap):
    measure, costs = "iou", overlap.IoUCallback.costs


class DiceCallback(_Overlap):
    measure, costs = "dice", overlap.DiceCallback.costs
    eps_factor = 0.5  # Catalyst adds it to twice these sums


class TrevskyCallback(_Overlap):
    measure = "trevsky"

    def __init__(
        self, input_key: str, target_key: str, alpha: float, beta: float | None = None, *more: Any, **options: Any
    ) -> None:
        super().__init__(input_key, target_key, *more, **options)
        self.costs = overlap.TverskyCallback(alpha=alpha, beta=beta).costs


class _Ranking(ranking._Ranking):
    def __init__(
        self,
        input_key: str,
        target_key: str,
        topk: Sequence[int] | None = None,
        log_on_batch: bool = True,
        prefix: Any = None,
        suffix: Any = None,
        topk_args: Sequence[int] | None = None,
    ) -> None:
        super().__init__(input_key, target_key, topk=topk or topk_args or (1,), prefix=prefix, suffix=suffix)


class HitrateCallback(_Ranking, ranking.HitRateCallback):
    zero_division = 0.0

    def _each(self, top: torch.Tensor, relevance: torch.Tensor) -> torch.Tensor:
        return torch.where(relevance.sum(1) == 0, self.zero_division, super()._each(top, relevance))


class MAPCallback(_Ranking, ranking.MAPCallback):
    pass


class MRRCallback(_Ranking, ranking.MRRCallback):
    pass


class NDCGCallback(_Ranking, ranking.NDCGCallback):
    pass


class LinearNDCGCallback(NDCGCallback):
    """Catalyst's ``linear_rank``: the gain is the relevance, and the first two places count in full."""

    def _each(self, top: torch.Tensor, relevance: torch.Tensor) -> torch.Tensor:
        discounts = 1 / torch.log2(ranking._places(top).clamp(min=2))
        actual, ideal = ((order * discounts).sum(1) for order in (top, relevance.topk(top.shape[1]).values))
        return ratio(actual, ideal, 0.0)


def _call(function: Callable[..., Any], runner: Any, reader: Any, *first: Any) -> Any:
    if isinstance(reader.input_key, str):
        return function(*first, *(read_batch(runner, key, reader) for key in (reader.input_key, reader.target_key)))
    return function(*first, **keywords(runner, reader.input_key, reader.target_key))


@rank_invariant
class FunctionalMetricCallback(IMetricCallback):
    """The mean of a function of each micro-batch, which may be a loss."""

    def __init__(
        self,
        input_key: Any,
        target_key: Any,
        metric_fn: Callable[..., Any],
        metric_key: str,
        compute_on_call: bool = True,
        log_on_batch: bool = True,
        prefix: str | None = None,
        suffix: str | None = None,
    ) -> None:
        super().__init__()
        self.input_key, self.target_key, self.metric_fn = input_key, target_key, metric_fn
        self.metric_key = f"{prefix or ''}{metric_key}{suffix or ''}"

    def on_batch_end(self, runner: Any) -> None:
        runner.batch_metrics[self.metric_key] = _call(self.metric_fn, runner, self)


def _from_sklearn(function: Any, options: Mapping[str, Any]) -> Callable[..., Any]:
    found = pkgutil.resolve_name(f"sklearn.metrics:{function}") if isinstance(function, str) else function
    return functools.partial(found, **options)


@rank_invariant
class SklearnBatchCallback(Callback):
    kind = CallbackKind.METRIC

    def __init__(
        self, keys: Mapping[str, str], metric_fn: Any, metric_key: str, log_on_batch: bool = True, **options: Any
    ) -> None:
        self.keys, self.metric_fn, self.metric_key = keys, _from_sklearn(metric_fn, options), metric_key

    def on_batch_end(self, runner: Any) -> None:
        inputs = {name: read_batch(runner, key, self).detach().cpu() for name, key in self.keys.items()}
        runner.batch_metrics[self.metric_key] = self.metric_fn(**inputs)


class SklearnLoaderCallback(gathered.FunctionMetricCallback):
    def __init__(self, keys: Mapping[str, str], metric_fn: Any, metric_key: str, **options: Any) -> None:
        super().__init__(_from_sklearn(metric_fn, options), metric_key, keys=keys)


@rank_invariant
class LoaderMetricCallback(Callback):
    """For an object of ``powertrain.metrics``, or one of your own, whose values are averaged over the ranks."""

    kind = CallbackKind.METRIC

    def __init__(self, metric: Any, input_key: Any, target_key: Any) -> None:
        self.metric, self.input_key, self.target_key = metric, input_key, target_key

    def on_loader_start(self, runner: Any) -> None:
        self.metric.reset(num_batches=runner.loader_batch_len, num_samples=runner.loader_sample_len)

    def on_batch_end(self, runner: Any) -> None:
        _call(self.metric.update, runner, self)

    def on_loader_end(self, runner: Any) -> None:
        runner.loader_metrics.update(self.metric.compute_key_value())


@rank_invariant
class BatchMetricCallback(LoaderMetricCallback):
    def __init__(self, metric: Any, input_key: Any, target_key: Any, log_on_batch: bool = True) -> None:
        super().__init__(metric, input_key, target_key)
        self.log_on_batch = log_on_batch

    def on_loader_start(self, runner: Any) -> None:
        self.metric.reset()

    def _first(self, runner: Any) -> tuple[Any, ...]:
        return ()

    def on_batch_end(self, runner: Any) -> None:
        values = _call(self.metric.update_key_value, runner, self, *self._first(runner))
        if self.log_on_batch:
            runner.batch_metrics.update(values)


class FunctionalBatchMetricCallback(BatchMetricCallback):
    kind = CallbackKind.LOSS

    def _first(self, runner: Any) -> tuple[Any, ...]:
        return (runner.batch_size,)
