"""Precision, recall, F1 and the confusion matrix."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from powertrain.batches import IGNORED_LABEL
from powertrain.callbacks.metrics.base import SummedMetric, Tally, class_labels, ratio, total
from powertrain.callbacks.metrics.shapes import as_labels, as_rows, holds_classes
from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.errors import ConfigError
from powertrain.validation import Count, check_value

_MAX_NUMBERED = 20  # classes whose counts still fit into the picture


def _decided(
    reader: Any, scores: torch.Tensor, targets: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int]:
    """The predicted and the true classes, a mask of the samples that count, and the number of classes.

    Ignored samples are masked and not taken out: a shape that depends on the data costs a wait, or a compilation.
    """
    count = reader.num_classes
    if not holds_classes(scores, targets):
        scores, targets = as_rows(reader, scores, targets)
        count = count or scores.shape[-1]
        scores = scores.argmax(-1)
    elif count is None:
        raise ConfigError(f"{type(reader).__name__} is given class numbers in place of scores. Tell it num_classes.")
    predicted, true = scores.reshape(-1).long(), targets.reshape(-1).long()
    counted = true != reader.ignore_index
    classes = torch.stack([predicted, true]) * counted
    reader._check_classes(classes, count, "Set num_classes or ignore_index.")
    predicted, true = classes.clamp(0, count - 1)  # until it is reported, a bad class must not index out of bounds
    return predicted, true, counted, count


def _histogram(bins: torch.Tensor, counted: torch.Tensor, size: int) -> torch.Tensor:
    """Not ``bincount``, which reads the largest bin from the device."""
    if size < 2**31:  # a compiler that shards rows unevenly across devices aborts on 64-bit indexes (torch 2.9)
        bins = bins.int()
    return torch.zeros(size, dtype=torch.int32, device=bins.device).index_add_(0, bins, counted.int()).long()


class _PrecisionRecall(SummedMetric):
    """Its sums have a row for each class: true and false positives, true and false negatives, and the support."""

    zero_division: float
    per_class: bool

    def _from_sums(self, sums: torch.Tensor) -> dict[str, Any]:
        hits, false, _, missed, support = sums.T
        terms = {
            "precision": (hits, hits + false),
            "recall": (hits, support),
            "f1": (2 * hits, 2 * hits + false + missed),
        }
        labels = class_labels(None, len(hits)) if self.per_class else []
        values = {}
        for measure, (numerator, denominator) in terms.items():
            name = self._name(measure)
            each = ratio(numerator, denominator, self.zero_division)
            values[f"{name}/_micro"] = ratio(numerator.sum(), denominator.sum(), self.zero_division)
            values[f"{name}/_macro"] = each.mean()
            values[f"{name}/_weighted"] = ratio(each @ support, support.sum(), self.zero_division)
            values.update({f"{name}/{label}": value for label, value in zip(labels, each)})
        return values | {f"{self._name('support')}/{label}": value for label, value in zip(labels, support)}


class PrecisionRecallF1Callback(_PrecisionRecall):
    """Logs ``precision``, ``recall`` and ``f1``, each as ``/_micro``, ``/_macro`` and ``/_weighted``.

    Args:
        input_key: The key of the scores or predicted classes in ``runner.batch``, as for ``AccuracyCallback``.
        target_key: The key of the targets.
        num_classes: Needed if the inputs are predicted classes. By default, the number of scores in a row.
        zero_division: The value of a ratio whose denominator is 0.
        per_class: Also log ``/class_00`` and so on, and each class's ``support``.
        ignore_index: Targets with this value do not count.
        prefix: Put before each measure's name.
        suffix: Put after each measure's name.
    """

    def __init__(
        self,
        input_key: Any = "logits",
        target_key: Any = "targets",
        *,
        num_classes: int | None = None,
        zero_division: float = 0,
        per_class: bool = False,
        ignore_index: int = IGNORED_LABEL,
        prefix: str = "",
        suffix: str = "",
    ) -> None:
        super().__init__(input_key, target_key, prefix, suffix)
        self.num_classes = check_value("num_classes", num_classes, Count | None)
        self.zero_division = float(zero_division)
        self.per_class = per_class
        self.ignore_index = ignore_index

    def _sums(self, scores: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        predicted, true, counted, count = _decided(self, scores, targets)
        hits = _histogram(true, counted & (predicted == true), count)
        support = _histogram(true, counted, count)
        false = _histogram(predicted, counted, count) - hits
        return torch.stack([hits, false, support.sum() - support - false, support - hits, support], 1)


class MultilabelPrecisionRecallF1Callback(_PrecisionRecall):
    """As ``PrecisionRecallF1Callback``, where a sample may have several labels.

    Args:
        input_key: The key of the scores in ``runner.batch``, one for each label.
        target_key: The key of the targets, 0 or 1 for each label.
        threshold: A score above this predicts the label. Use 0.5 for probabilities.
        zero_division: The value of a ratio whose denominator is 0.
        per_class: Also log ``/class_00`` and so on, and each label's ``support``.
        prefix: Put before each measure's name.
        suffix: Put after each measure's name.
    """

    def __init__(
        self,
        input_key: Any = "logits",
        target_key: Any = "targets",
        *,
        threshold: float = 0.0,
        zero_division: float = 0,
        per_class: bool = False,
        prefix: str = "",
        suffix: str = "",
    ) -> None:
        super().__init__(input_key, target_key, prefix, suffix)
        self.threshold = threshold
        self.zero_division = float(zero_division)
        self.per_class = per_class

    def _sums(self, scores: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        from torchmetrics.functional.classification import multilabel_stat_scores

        scores, targets = as_labels(self, scores, targets)
        # Decided here: torchmetrics would guess from each micro-batch's range whether its scores are logits.
        decided, true = (scores > self.threshold).long(), (targets > 0.5).long()
        counts = multilabel_stat_scores(decided, true, scores.shape[1], average="none", validate_args=False)
        return counts.reshape(-1, 5)  # a single label comes without its dimension


class ConfusionMatrixCallback(SummedMetric):
    """Logs the confusion matrix as a picture, and keeps it in ``matrices[loader]``, with a row for each true class.

    Args:
        input_key: The key of the scores or predicted classes in ``runner.batch``, as for ``AccuracyCallback``.
        target_key: The key of the targets.
        num_classes: Needed if the inputs are predicted classes and there are no ``class_names``.
        class_names: The labels of the picture's axes.
        normalize: Divide each row by its sum.
        ignore_index: Targets with this value do not count.
        name: The picture is logged as ``LOADER/name``.
    """

    def __init__(
        self,
        input_key: Any = "logits",
        target_key: Any = "targets",
        *,
        num_classes: int | None = None,
        class_names: Sequence[str] | None = None,
        normalize: bool = False,
        ignore_index: int = IGNORED_LABEL,
        name: str = "confusion_matrix",
    ) -> None:
        super().__init__(input_key, target_key)
        self.num_classes = len(class_names) if class_names else check_value("num_classes", num_classes, Count | None)
        self.class_names = class_names
        self.normalize = normalize
        self.ignore_index = ignore_index
        self.name = name
        self.matrices: dict[str, torch.Tensor] = {}

    def _sums(self, scores: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        predicted, true, counted, count = _decided(self, scores, targets)
        return _histogram(true * count + predicted, counted, count * count).reshape(count, count)

    def _matrix(self, tallies: list[Tally]) -> torch.Tensor:
        counts = total(tallies)
        return ratio(counts, counts.sum(1, keepdim=True), 0.0) if self.normalize else counts.long()

    def _publish(self, tallies: list[Tally], runner: RunnerLike) -> None:
        matrix = self.matrices[runner.loader_key] = self._matrix(tallies)
        if runner.callback_context.loggers:
            runner.log_image(f"{runner.loader_key}/{self.name}", self._figure(matrix))

    def _figure(self, matrix: torch.Tensor) -> Any:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 6), layout="constrained")
        axes = figure.subplots()
        figure.colorbar(axes.imshow(matrix.numpy(), cmap="Blues"))
        axes.set(xlabel="predicted", ylabel="true")
        if len(matrix) <= _MAX_NUMBERED:
            names = list(map(str, self.class_names or range(len(matrix))))
            half = float(matrix.max()) / 2
            axes.set_xticks(range(len(matrix)), names, rotation=45, ha="right", parse_math=False)
            axes.set_yticks(range(len(matrix)), names, parse_math=False)
            for row, values in enumerate(matrix.tolist()):
                for column, value in enumerate(values):
                    text = f"{value:.2f}" if self.normalize else str(value)
                    color = "white" if value > half else "black"
                    axes.text(column, row, text, ha="center", va="center", color=color, fontsize="small")
        return figure
