"""IoU, Dice and Tversky. Torchmetrics has them for hard masks only."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from powertrain.batches import IGNORED_LABEL
from powertrain.callbacks.metrics.base import SummedMetric, class_labels, ratio
from powertrain.callbacks.metrics.shapes import mismatch, one_hot
from powertrain.errors import ConfigError
from powertrain.validation import Fraction, check_value


class _Overlap(SummedMetric):
    measure: str
    costs: tuple[float, float]  # of a missed element, and of a false one

    def __init__(
        self,
        input_key: Any = "logits",
        target_key: Any = "targets",
        *,
        class_dim: int = 1,
        threshold: float | None = None,
        weights: Sequence[float] | None = None,
        class_names: Sequence[str] | None = None,
        per_class: bool = False,
        ignore_index: int = IGNORED_LABEL,
        prefix: str = "",
        suffix: str = "",
    ) -> None:
        super().__init__(input_key, target_key, prefix, suffix)
        self.class_dim = class_dim
        self.threshold = threshold
        self.weights = weights
        self.class_names = class_names
        self.per_class = per_class
        self.ignore_index = ignore_index

    def _masks(self, scores: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Both with the classes last."""
        last = scores.movedim(self.class_dim, -1)
        if scores.shape == targets.shape:
            targets = targets.movedim(self.class_dim, -1)
        elif last.shape[:-1] != targets.shape:
            raise mismatch(self, scores, targets, "Give masks of the scores' shape, or a class number for each pixel.")
        elif last.shape[-1] == 1:
            targets = targets.unsqueeze(-1)
        else:
            counts = (targets != self.ignore_index).unsqueeze(-1)
            classes = last.shape[-1]
            true = one_hot(self, targets.long() * counts[..., 0], classes, "Set ignore_index or class_dim.")
            predicted = last.argmax(-1, keepdim=True) == torch.arange(classes, device=last.device)
            return predicted * counts, true * counts
        if self.threshold is None:
            message = "has scores outside 0 to 1. Give it probabilities, or for logits threshold=0."
            self._check_range(last.detach().float().nan_to_num(), 1, message)
        counts = targets != self.ignore_index
        return (last if self.threshold is None else last > self.threshold) * counts, targets * counts

    def _sums(self, scores: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        predicted, true = (mask.float().reshape(-1, mask.shape[-1]) for mask in self._masks(scores, targets))
        for name, given in (("weights", self.weights), ("class_names", self.class_names)):
            if given is not None and len(given) != true.shape[1]:
                raise ConfigError(
                    f"{type(self).__name__} has {len(given)} {name}, and the scores {true.shape[1]} classes."
                )
        return torch.stack(
            [(predicted * true).sum(0), (true * (1 - predicted)).sum(0), (predicted * (1 - true)).sum(0)]
        )

    def _score(self, sums: torch.Tensor) -> torch.Tensor:
        return ratio(sums[0], sums[0] + self.costs[0] * sums[1] + self.costs[1] * sums[2], 1.0)

    def _from_sums(self, sums: torch.Tensor) -> dict[str, Any]:
        if (sums < 0).any():
            raise ConfigError(f"{type(self).__name__} has masks outside 0 to 1. Scale them, or set ignore_index.")
        name = self._name(self.measure)
        each = self._score(sums)
        values = {name: each.mean(), f"{name}/_micro": self._score(sums.sum(1)), f"{name}/_macro": each.mean()}
        if self.weights is not None:
            values[f"{name}/_weighted"] = each @ each.new_tensor(self.weights)
        labels = class_labels(self.class_names, len(each)) if self.per_class else []
        return values | {f"{name}/{label}": value for label, value in zip(labels, each)}


class IoUCallback(_Overlap):
    """Logs the intersection over union: ``iou``, the mean over the classes, with ``iou/_micro`` and ``iou/_macro``.

    A class that is neither there nor predicted scores 1.

    Args:
        input_key: The key of the scores in ``runner.batch``.
        target_key: The key of the targets: masks of the scores' shape, or a class number for each pixel. Against
            class numbers, the highest score is the prediction.
        class_dim: The dimension of the scores that has the classes.
        threshold: Against masks, a score above this predicts the class. By default, scores count as probabilities.
        weights: One for each class. Their weighted sum is logged as ``/_weighted``.
        class_names: The names for ``per_class``, in place of ``class_00`` and so on.
        per_class: Also log each class's value.
        ignore_index: Targets with this value do not count.
        prefix: Put before the measure's name.
        suffix: Put after the measure's name.
    """

    measure = "iou"
    costs = 1.0, 1.0


class DiceCallback(_Overlap):
    """Logs the Dice coefficient as ``dice``, in the way that ``IoUCallback`` logs ``iou``.

    Args:
        input_key: The key of the scores in ``runner.batch``.
        target_key: The key of the targets: masks of the scores' shape, or a class number for each pixel. Against
            class numbers, the highest score is the prediction.
        class_dim: The dimension of the scores that has the classes.
        threshold: Against masks, a score above this predicts the class. By default, scores count as probabilities.
        weights: One for each class. Their weighted sum is logged as ``/_weighted``.
        class_names: The names for ``per_class``, in place of ``class_00`` and so on.
        per_class: Also log each class's value.
        ignore_index: Targets with this value do not count.
        prefix: Put before the measure's name.
        suffix: Put after the measure's name.
    """

    measure = "dice"
    costs = 0.5, 0.5


class TverskyCallback(_Overlap):
    """Logs the Tversky index as ``tversky``, in the way that ``IoUCallback`` logs ``iou``.

    Args:
        input_key: The key of the scores in ``runner.batch``.
        target_key: The key of the targets.
        alpha: The cost of a false negative.
        beta: The cost of a false positive. By default ``1 - alpha``.
        **options: The other arguments of ``IoUCallback``.
    """

    measure = "tversky"

    def __init__(
        self,
        input_key: Any = "logits",
        target_key: Any = "targets",
        *,
        alpha: float = 0.5,
        beta: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(input_key, target_key, **options)
        if beta is None:
            beta = 1 - check_value("Without beta, alpha", alpha, Fraction)
        self.costs = alpha, beta
