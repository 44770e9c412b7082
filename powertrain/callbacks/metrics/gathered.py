"""Metrics that need every prediction. They keep them all in the host's memory until the loader ends."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from powertrain.batches import map_tensors
from powertrain.callbacks.base import read_batch
from powertrain.callbacks.metrics.base import SetMetric, Tally, class_labels, detached
from powertrain.callbacks.metrics.layout import as_labels
from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.errors import ConfigError


def _joined(micro_batches: Sequence[Any]) -> Any:
    """Tensors whose other dimensions differ, and lists, become one list with an entry for each sample."""
    micro_batches = [
        torch.from_numpy(p) if isinstance(p, np.ndarray) and p.dtype.kind in "biuf" else p for p in micro_batches
    ]
    if all(isinstance(micro_batch, torch.Tensor) for micro_batch in micro_batches):
        micro_batches = [
            torch.atleast_1d(micro_batch) for micro_batch in micro_batches
        ]  # squeeze() leaves a micro-batch of one without rows
        if len({micro_batch.shape[1:] for micro_batch in micro_batches}) == 1:
            return torch.cat(micro_batches)
    return [row for micro_batch in micro_batches for row in micro_batch]


def as_numbers(name: str, result: Any) -> dict[str, Any]:
    """A metric's result by name: one number, one for each class, or a mapping of such."""
    if isinstance(result, Mapping):
        prefix = f"{name}/" if name else ""
        return {key: n for part, value in result.items() for key, n in as_numbers(f"{prefix}{part}", value).items()}
    try:
        numbers = torch.as_tensor(map_tensors(result, torch.Tensor.cpu), dtype=torch.float64).squeeze()
    except (TypeError, ValueError, RuntimeError):
        numbers = None
    if numbers is None or numbers.ndim > 1:
        raise ConfigError(
            f"The metric {name!r} gives a {type(result).__name__} that is no number, row or dict of them."
        )
    if not numbers.ndim:
        return {name: numbers}
    return {f"{name}/{label}": value for label, value in zip(class_labels(None, len(numbers)), numbers)}


class GatheredMetric(SetMetric):
    def _from_columns(self, *columns: Any) -> Mapping[str, Any]:
        """From each input, whole and in the loader's order."""
        raise NotImplementedError

    def _add(self, tally: Tally, *inputs: Any) -> None:
        tally.setdefault("pieces", []).append((self._place, map_tensors(inputs, lambda t: t.to("cpu", copy=True))))

    def _values(self, tallies: list[Tally]) -> Mapping[str, Any]:
        micro_batches = sorted(
            (micro_batch for tally in tallies for micro_batch in tally["pieces"]),
            key=lambda micro_batch: micro_batch[0],
        )
        return self._from_columns(*map(_joined, zip(*(inputs for _, inputs in micro_batches)))) if micro_batches else {}


class FunctionMetricCallback(GatheredMetric):
    """Logs ``function(predictions, targets)`` of the whole set, under ``name`` or else the function's own.

    ``keys`` calls it with keywords instead: ``{"y_true": "targets", "y_score": "scores"}``. The arguments are tensors
    on the CPU, or lists where the batch has lists. It returns a number, one for each class, or a dict of such.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str | None = None,
        *,
        input_key: Any = "logits",
        target_key: Any = "targets",
        keys: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(input_key, target_key)
        inner = getattr(function, "func", function)
        if not callable(function) or (name is None and not getattr(inner, "__name__", "").isidentifier()):
            raise ConfigError(
                "FunctionMetricCallback takes a function, and for a lambda also the name to log it under."
            )
        if keys is None and (getattr(inner, "__module__", None) or "").startswith("sklearn."):
            raise ConfigError(
                "scikit-learn takes the targets first. Say which is which, as in "
                "keys={'y_true': 'targets', 'y_pred': 'predictions'}."
            )
        self.function, self.name, self.keys = function, inner.__name__ if name is None else name, keys

    def _inputs(self, runner: RunnerLike) -> list[Any]:
        if self.keys is None:
            return super()._inputs(runner)
        return [detached(read_batch(runner, key, self)) for key in self.keys.values()]

    def _from_columns(self, *columns: Any) -> dict[str, Any]:
        result = self.function(*columns) if self.keys is None else self.function(**dict(zip(self.keys, columns)))
        return as_numbers(self.name, result)


class AUCCallback(GatheredMetric):
    """Logs the area under the ROC curve: ``auc``, the mean over classes, and ``/_micro``, ``/_macro``, ``/_weighted``.

    Each class is ranked by its own column of the scores, as they are. One that has only one kind of target is left out.
    """

    def __init__(
        self,
        input_key: Any = "logits",
        target_key: Any = "targets",
        *,
        per_class: bool = False,
        prefix: str = "",
        suffix: str = "",
    ) -> None:
        super().__init__(input_key, target_key, prefix, suffix)
        self.per_class = per_class

    def _add(self, tally: Tally, *inputs: Any) -> None:
        scores, targets = as_labels(self, *map(torch.atleast_1d, inputs))
        super()._add(tally, scores, targets > 0.5)

    def _shares(self, positives: torch.Tensor, samples: int) -> torch.Tensor:
        return positives / positives.sum()

    def _from_columns(self, *columns: Any) -> dict[str, Any]:
        scores, targets = columns
        name, each = self._name("auc"), torch.tensor(list(map(_auc, scores.T, targets.T)), dtype=torch.float64)
        positives = targets.sum(0).double() * ~each.isnan()
        values = {
            name: each.nanmean(),
            f"{name}/_micro": _auc(scores.reshape(-1), targets.reshape(-1)),
            f"{name}/_macro": each.nanmean(),
            f"{name}/_weighted": each.nan_to_num() @ self._shares(positives, len(targets)),
        }
        return values | {f"{name}/{label}": v for label, v in zip(class_labels(None, len(each) * self.per_class), each)}


def _auc(scores: torch.Tensor, targets: torch.Tensor) -> float:
    from torchmetrics.functional.classification import binary_auroc

    if targets.all() or not targets.any() or scores.isnan().any():
        return math.nan
    # Ranks, since torchmetrics puts logits through a sigmoid, which makes ties of the large ones.
    ranks = scores.unique(return_inverse=True)[1].double() / len(scores)
    return float(binary_auroc(ranks, targets.long(), validate_args=False))
