"""Catalyst's metric objects and functions, with its arguments. Users import them as ``powertrain.metrics``.

Our metric callbacks do the arithmetic.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np
import torch

from powertrain.callbacks.metrics.base import MeanMetric, SetMetric, Tally, detached
from powertrain.dl import metric_callbacks as callbacks
from powertrain.dl.meters import Meter, add_mean, mean_and_std
from powertrain.validation import check_value

_MEANS = ("/_micro", "/_macro", "/_weighted")
_AFFIXES = ("prefix", "suffix")
_OVERLAP_ARGUMENTS = ("class_dim", "weights", "class_names", "threshold", "eps", "compute_on_call")
_PER_CLASS = "compute_per_class_metrics"


def _by_name(owner: Any, order: Sequence[str], args: Sequence[Any], options: dict[str, Any]) -> dict[str, Any]:
    """All arguments as keywords."""
    named = dict(zip(order, args))
    if len(args) > len(order) or named.keys() & options.keys():
        raise TypeError(f"{owner.__name__} takes {', '.join(order)}, each once.")
    return {**named, **options}


def _with_any_names(update: Callable[..., Any]) -> Callable[..., Any]:
    """Catalyst's metrics have several names for the outputs and the targets."""
    ours = {**dict.fromkeys(("logits", "scores", "predictions", "y_pred"), "outputs"), "y_true": "targets"}

    @functools.wraps(update)
    def renamed(self: Any, *args: Any, **kwargs: Any) -> Any:
        return update(self, *args, **{ours.get(name, name): value for name, value in kwargs.items()})

    return renamed


class AdditiveMetric(Meter):
    """``compute`` gives the mean of the values, each weighted by its samples, and their deviation."""

    def __init__(self, compute_on_call: bool = True, mode: str = "numpy") -> None:
        super().__init__(compute_on_call)

    def update(self, value: Any, num_samples: float) -> Any:
        add_mean(self.tally(), "value", value, num_samples)
        return value

    def compute(self) -> tuple[Any, Any]:
        return mean_and_std(self.tallies(), "value")

    mean = property(lambda self: AdditiveMetric.compute(self)[0])
    std = property(lambda self: AdditiveMetric.compute(self)[1])


AdditiveValueMetric = AdditiveMetric


class FunctionalBatchMetric(Meter):
    """The mean of ``metric_fn`` over the updates, each weighted by its batch size."""

    def __init__(
        self, metric_fn: Callable[..., Any], metric_key: str, compute_on_call: bool = True, *more: Any, **affixes: Any
    ) -> None:
        super().__init__(compute_on_call, *more, **affixes)
        self.metric_fn, self.metric_name = metric_fn, f"{self.prefix}{metric_key}{self.suffix}"

    def update(self, batch_size: int, *args: Any, **kwargs: Any) -> Any:
        add_mean(self.tally(), "value", value := self.metric_fn(*args, **kwargs), batch_size)
        return value

    def update_key_value(self, batch_size: int, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {self.metric_name: self.update(batch_size, *args, **kwargs)}

    def compute(self) -> tuple[Any, Any]:
        return mean_and_std(self.tallies(), "value")

    def compute_key_value(self) -> dict[str, Any]:
        mean, std = self.compute()
        return {self.metric_name: mean, f"{self.metric_name}/mean": mean, f"{self.metric_name}/std": std}


class AccumulativeMetric(Meter):
    """Collects the tensors named in ``keys``. ``compute`` concatenates each."""

    def __init__(
        self, keys: Iterable[str] | None = (), compute_on_call: bool = True, *more: Any, **affixes: Any
    ) -> None:
        super().__init__(compute_on_call, *more, **affixes)
        self.keys = list(keys or ())

    def update(self, **tensors: torch.Tensor) -> None:
        tally = self.tally()
        for key in self.keys:
            tally.setdefault(key, []).append(detached(tensors[key]).cpu())

    def compute(self) -> Any:
        return {key: torch.cat([part for tally in self.tallies() for part in tally[key]]) for key in self.keys}

    def compute_key_value(self) -> dict[str, Any]:
        return self.compute()


class FunctionalLoaderMetric(AccumulativeMetric):
    """``metric_fn`` of all the collected tensors."""

    def __init__(
        self,
        metric_fn: Callable[..., Any],
        metric_key: str,
        accumulative_fields: Iterable[str] | None = (),
        *args: Any,
        **more: Any,
    ) -> None:
        super().__init__(accumulative_fields, *args, **more)
        self.metric_fn, self.metric_name = metric_fn, f"{self.prefix}{metric_key}{self.suffix}"

    def compute(self) -> Any:
        return self.metric_fn(**super().compute())

    def compute_key_value(self) -> dict[str, Any]:
        return {self.metric_name: self.compute()}


class _CallbackMetric(Meter):
    """A metric that a callback computes. It takes that one's arguments but the keys, in Catalyst's ``_order``."""

    _callback: Any
    _order: Sequence[str] = ("topk", "compute_on_call", *_AFFIXES)

    def __init__(self, *args: Any, compute_on_call: bool = True, **options: Any) -> None:
        options = _by_name(type(self), self._order, args, options)
        super().__init__(options.pop("compute_on_call", compute_on_call), *map(options.get, _AFFIXES))
        self.measure = self._make_measure(**options)

    def _make_measure(self, **options: Any) -> Any:
        return self._callback("", "", **options)


class _MeanMetric(_CallbackMetric):
    measure: MeanMetric

    @_with_any_names
    def update_key_value(self, outputs: torch.Tensor, targets: torch.Tensor) -> dict[str, float]:
        means, count = self.measure._means(*detached([outputs, targets]))
        self.measure._raise_for_bad_values()
        tally = self.tally()
        for name, mean in means.items():
            add_mean(tally, name, mean, float(count))
        return {name: float(mean) for name, mean in means.items()}

    @_with_any_names
    def update(self, outputs: torch.Tensor, targets: torch.Tensor) -> Any:
        return list(self.update_key_value(outputs, targets).values())

    def _pairs(self) -> dict[str, tuple[float, float]]:
        return {name: mean_and_std(self.tallies(), name) for tally in self.tallies()[:1] for name in tally}

    def compute(self) -> Any:
        return tuple(zip(*self._pairs().values()))

    def compute_key_value(self) -> dict[str, float]:
        return {
            name + end: pair[index] for index, end in enumerate(("", "/std")) for name, pair in self._pairs().items()
        }


class AccuracyMetric(_MeanMetric):
    _callback = callbacks.AccuracyCallback
    _order = ("topk", "num_classes", "compute_on_call", *_AFFIXES)


class HitrateMetric(_MeanMetric):
    _callback = callbacks.HitrateCallback


class MAPMetric(_MeanMetric):
    _callback = callbacks.MAPCallback


class MRRMetric(_MeanMetric):
    _callback = callbacks.MRRCallback


class NDCGMetric(_MeanMetric):
    _callback = callbacks.NDCGCallback


class MultilabelAccuracyMetric(_MeanMetric):
    _callback = callbacks.MultilabelAccuracyCallback
    _order = ("threshold", "compute_on_call", *_AFFIXES)

    @_with_any_names
    def update(self, outputs: torch.Tensor, targets: torch.Tensor) -> float:
        return super().update(outputs, targets)[0]

    def compute(self) -> Any:
        return next(iter(self._pairs().values()))


class _SetMetric(_CallbackMetric):
    measure: SetMetric

    @_with_any_names
    def update(self, outputs: torch.Tensor, targets: torch.Tensor) -> Any:
        self.measure._add(self.tally(), *detached([outputs, targets]))
        self.measure._raise_for_bad_values()

    def _floats(self, tallies: list[Tally]) -> dict[str, float]:
        return {name: float(value) for name, value in self.measure._values(tallies).items()}

    def compute_key_value(self) -> dict[str, float]:
        return self._floats(self.tallies())

    def _arranged(self, values: dict[str, float]) -> Any:
        """As Catalyst returns them: a list with each class's value, then the micro, macro and weighted means."""
        return _each_class(values), *(next(iter(_ending(values, end)), None) for end in _MEANS)

    def compute(self) -> Any:
        return self._arranged(self.compute_key_value())


def _ending(values: dict[str, float], end: str) -> list[float]:
    return [value for name, value in values.items() if name.endswith(end)]


def _each_class(values: dict[str, float]) -> list[float]:
    return [value for name, value in values.items() if "/" in name and not name.endswith(_MEANS)]


class _BatchwiseSetMetric(_SetMetric):
    """An update returns the values of its own batch."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._by_class = copy.copy(self.measure)
        vars(self._by_class).update(per_class=True)

    def _updated(self, measure: SetMetric, outputs: torch.Tensor, targets: torch.Tensor) -> dict[str, float]:
        super().update(outputs, targets)
        alone: Tally = {}
        measure._add(alone, *detached([outputs, targets]))
        measure._raise_for_bad_values()
        return {name: float(value) for name, value in measure._values([alone]).items()}

    @_with_any_names
    def update(self, outputs: torch.Tensor, targets: torch.Tensor) -> Any:
        return self._arranged(self._updated(self._by_class, outputs, targets))

    @_with_any_names
    def update_key_value(self, outputs: torch.Tensor, targets: torch.Tensor) -> dict[str, float]:
        return self._updated(self.measure, outputs, targets)


class AUCMetric(_SetMetric):
    _callback = callbacks.AUCCallback
    _order = ("compute_on_call", _PER_CLASS, *_AFFIXES)


class _Overlap(_BatchwiseSetMetric):
    _order: Sequence[str] = (*_OVERLAP_ARGUMENTS, _PER_CLASS, *_AFFIXES)

    def _make_measure(self, eps: float = 1e-7, **options: Any) -> Any:
        measure = super()._make_measure(**options)
        measure.eps = eps
        return measure

    @_with_any_names
    def update(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return torch.tensor(super().update(outputs, targets)[0])

    @_with_any_names
    def update_key_value(self, outputs: torch.Tensor, targets: torch.Tensor) -> dict[str, float]:
        return self._updated(self._by_class, outputs, targets)


class IOUMetric(_Overlap):
    _callback = callbacks.IOUCallback


class DiceMetric(_Overlap):
    _callback = callbacks.DiceCallback


class TrevskyMetric(_Overlap):
    _callback = callbacks.TrevskyCallback
    _order = ("alpha", "beta", *_Overlap._order)


class R2Squared(_SetMetric):
    _callback = callbacks.R2SquaredCallback
    _order = ("compute_on_call", *_AFFIXES)

    def _arranged(self, values: dict[str, float]) -> float:
        return next(iter(values.values()))


class ConfusionMatrixMetric(_SetMetric):
    def __init__(self, num_classes: int, normalize: bool = False, compute_on_call: bool = True) -> None:
        Meter.__init__(self, compute_on_call)
        self.measure: Any = callbacks.ConfusionMatrixCallback("", "", num_classes=num_classes, normalize=normalize)

    def compute(self) -> Any:
        return self.measure._matrix(self.tallies()).numpy()


class MulticlassPrecisionRecallF1SupportMetric(_BatchwiseSetMetric):
    _callback: Any = callbacks.PrecisionRecallF1SupportCallback
    _order = ("zero_division", "compute_on_call", _PER_CLASS, *_AFFIXES, "num_classes")

    def __init__(self, *args: Any, **options: Any) -> None:
        if args and args[0] not in (0, 1):  # no zero_division, so it is the callback's order
            order = ("num_classes", "zero_division", "log_on_batch", _PER_CLASS)
            options = _by_name(type(self), order, args, options)
            args = ()
        super().__init__(*args, **options)

    def _arranged(self, values: dict[str, float]) -> Any:
        each = _each_class(values)
        return tuple(np.reshape(each, (4, -1))) if each else [], *((*_ending(values, end), None) for end in _MEANS)


class MultilabelPrecisionRecallF1SupportMetric(MulticlassPrecisionRecallF1SupportMetric):
    _callback = callbacks.MultilabelPrecisionRecallF1SupportCallback


class BinaryPrecisionRecallF1Metric(_BatchwiseSetMetric):
    _callback = callbacks.MultilabelPrecisionRecallF1SupportCallback
    _order = ("zero_division", "compute_on_call", *_AFFIXES)

    def _arranged(self, values: dict[str, float]) -> Any:
        return tuple(_ending(values, "/_micro"))

    def compute(self) -> Any:
        return self._arranged(super().compute_key_value())

    @_with_any_names
    def update_key_value(self, outputs: torch.Tensor, targets: torch.Tensor) -> dict[str, float]:
        return dict(zip(("precision", "recall", "f1"), self.update(outputs, targets)))

    def compute_key_value(self) -> dict[str, float]:
        return dict(zip(("precision", "recall", "f1"), self.compute()))


def _at_each_k(callback: Any, outputs: torch.Tensor, targets: torch.Tensor, topk: Sequence[int]) -> list[torch.Tensor]:
    means = callback._means(*detached([outputs, targets]))[0]
    callback._raise_for_bad_values()
    return [torch.as_tensor(means[callback.names[k]]) for k in topk]


def accuracy(outputs: torch.Tensor, targets: torch.Tensor, topk: Sequence[int] = (1,)) -> list[torch.Tensor]:
    """Top-k accuracy, for each k."""
    return _at_each_k(callbacks.AccuracyCallback("", "", topk), outputs, targets, topk)


def hitrate(
    outputs: torch.Tensor, targets: torch.Tensor, topk: Sequence[int] = (1,), zero_division: int = 0
) -> list[torch.Tensor]:
    """The hit rate at each k. A sample with nothing relevant counts as ``zero_division``."""
    callback = callbacks.HitrateCallback("", "", topk)
    callback.zero_division = float(zero_division)
    return _at_each_k(callback, outputs, targets, topk)


def mean_average_precision(
    outputs: torch.Tensor, targets: torch.Tensor, topk: Sequence[int] = (1,)
) -> list[torch.Tensor]:
    """The mean average precision at each k."""
    return _at_each_k(callbacks.MAPCallback("", "", topk), outputs, targets, topk)


def mrr(outputs: torch.Tensor, targets: torch.Tensor, topk: Sequence[int] = (1,)) -> list[torch.Tensor]:
    """The mean reciprocal rank at each k."""
    return _at_each_k(callbacks.MRRCallback("", "", topk), outputs, targets, topk)


def ndcg(
    outputs: torch.Tensor, targets: torch.Tensor, topk: Sequence[int] = (1,), gain_function: str = "exp_rank"
) -> list[torch.Tensor]:
    """The normalized discounted cumulative gain at each k."""
    check_value("gain_function", gain_function, Literal["exp_rank", "linear_rank"])
    kind = callbacks.NDCGCallback if gain_function == "exp_rank" else callbacks.LinearNDCGCallback
    return _at_each_k(kind("", "", topk), outputs, targets, topk)


def multilabel_accuracy(outputs: torch.Tensor, targets: torch.Tensor, threshold: Any) -> torch.Tensor:
    """The fraction of all labels that are predicted correctly."""
    return torch.tensor(MultilabelAccuracyMetric(threshold).update(outputs, targets))


def auc(scores: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The area under the ROC curve, for each class."""
    return torch.tensor(AUCMetric(compute_per_class_metrics=True)(scores, targets)[0])


def r2_squared(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The coefficient of determination."""
    return torch.tensor(R2Squared()(outputs, targets))


def trevsky(
    outputs: torch.Tensor,
    targets: torch.Tensor,
    alpha: float,
    beta: float | None = None,
    class_dim: int = 1,
    threshold: float | None = None,
    mode: str = "per-class",
    weights: Sequence[float] | None = None,
    eps: float = 1e-7,
) -> torch.Tensor:
    """The Tversky index, in Catalyst's spelling. It is differentiable, so it can serve as a loss."""
    check_value("mode", mode, Literal["per-class", "micro", "macro", "weighted"])
    measure = callbacks.TrevskyCallback("", "", alpha, beta, class_dim, threshold=threshold)
    measure.eps = eps
    sums = measure._sums(outputs, targets)
    measure._raise_for_bad_values()
    each = measure._score(sums.sum(1) if mode == "micro" else sums)
    if mode == "macro":
        return each.mean()
    return each @ each.new_tensor(weights) if mode == "weighted" else each


def iou(outputs: torch.Tensor, targets: torch.Tensor, *args: Any, **options: Any) -> torch.Tensor:
    """Intersection over union. It takes the arguments of ``trevsky`` that follow ``beta``."""
    return trevsky(outputs, targets, 1.0, 1.0, *args, **options)


def dice(outputs: torch.Tensor, targets: torch.Tensor, *args: Any, **options: Any) -> torch.Tensor:
    """The Dice coefficient. It takes the arguments of ``trevsky`` that follow ``beta``."""
    options = _by_name(dice, ("class_dim", "threshold", "mode", "weights", "eps"), args, options)
    eps = options.pop("eps", 1e-7) * callbacks.DiceCallback.eps_factor
    return trevsky(outputs, targets, 0.5, 0.5, eps=eps, **options)
