"""Top-k and multilabel accuracy."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from powertrain.batches import IGNORED_LABEL
from powertrain.callbacks.base import Callback
from powertrain.callbacks.metrics.base import MeanMetric
from powertrain.callbacks.metrics.shapes import as_labels, as_rows, holds_classes
from powertrain.compute.devices import move_batch
from powertrain.compute.workload import Scalar, as_scalar
from powertrain.validation import Count, check_value


def read_topk(topk: Iterable[int] | int) -> list[int]:
    return sorted({check_value("Each of topk", k, Count) for k in (topk if isinstance(topk, Iterable) else [topk])})


def _best(scores: torch.Tensor, k: int) -> torch.Tensor:
    return scores.argmax(-1, keepdim=True) if k == 1 else scores.topk(min(k, scores.shape[-1])).indices


class AccuracyCallback(MeanMetric):
    """Logs the top-k accuracy over every sample or token, as ``accuracy01``, ``accuracy03`` and so on.

    Args:
        input_key: The key of the scores in ``runner.batch``. They have the classes in their last or second dimension.
            A single score is a binary logit, and integers are predicted classes.
        target_key: The key of the targets: class numbers, or one-hot or soft rows.
        topk: The values of k. Top-1 is always logged.
        ignore_index: Targets with this value do not count.
        prefix: Put before each logged name.
        suffix: Put after each logged name.
    """

    on_global_batch_end = Callback.on_global_batch_end  # it checks no range, so no step has to wait for its numbers

    def __init__(
        self,
        input_key: Any = "logits",
        target_key: Any = "targets",
        *,
        topk: Iterable[int] | int = (1,),
        ignore_index: int = IGNORED_LABEL,
        prefix: str = "",
        suffix: str = "",
    ) -> None:
        super().__init__(input_key, target_key, prefix, suffix)
        self.ignore_index = ignore_index
        self.names = {k: self._name(f"accuracy{k:02d}") for k in sorted({1, *read_topk(topk)})}

    def _means(self, scores: torch.Tensor, targets: torch.Tensor) -> tuple[dict[str, Scalar], Scalar]:
        is_decided = holds_classes(scores, targets)
        if is_decided:
            scores = scores.reshape(*targets.shape, 1)
        else:
            scores, targets = as_rows(self, scores, targets)
        count = as_scalar((targets != self.ignore_index).count_nonzero())
        means = {}
        for k, name in self.names.items():
            best = scores if is_decided else _best(scores, k)
            hits = best == targets.unsqueeze(-1)
            if self.ignore_index >= 0:
                hits &= best != self.ignore_index
            means[name] = as_scalar(hits.count_nonzero()) / (count + (count == 0))
        return means, count


class MultilabelAccuracyCallback(MeanMetric):
    """Logs ``accuracy``: the fraction of all labels that are predicted right.

    Args:
        input_key: The key of the scores in ``runner.batch``, one for each label.
        target_key: The key of the targets, 0 or 1 for each label.
        threshold: A score above this predicts the label. Use 0.5 for probabilities. A tensor has one for each label.
        prefix: Put before the logged name.
        suffix: Put after the logged name.
    """

    def __init__(
        self,
        input_key: Any = "logits",
        target_key: Any = "targets",
        *,
        threshold: float | torch.Tensor = 0.0,
        prefix: str = "",
        suffix: str = "",
    ) -> None:
        super().__init__(input_key, target_key, prefix, suffix)
        self.threshold = threshold

    def _means(self, scores: torch.Tensor, targets: torch.Tensor) -> tuple[dict[str, Scalar], Scalar]:
        scores, targets = as_labels(self, scores, targets)
        right = (scores > move_batch(torch.as_tensor(self.threshold), scores.device)) == (targets > 0.5)
        return {self._name("accuracy"): as_scalar(right.sum()) / right.numel()}, float(right.numel())
