"""Metrics that need every prediction. They keep them all in CPU memory until the loader ends."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from powertrain.batches import map_tensors
from powertrain.callbacks.base import read_batch
from powertrain.callbacks.metrics.base import SetMetric, Tally, class_labels, detached
from powertrain.callbacks.metrics.shapes import as_labels
from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.errors import ConfigError


def _joined(micro_batches: Sequence[Any]) -> Any:
    """Tensors whose other dimensions differ, and lists, become one list with an entry for each sample."""
    parts = [torch.from_numpy(p) if isinstance(p, np.ndarray) and p.dtype.kind in "biuf" else p for p in micro_batches]
    if all(isinstance(part, torch.Tensor) for part in parts):
        parts = list(map(torch.atleast_1d, parts))  # squeeze() leaves a micro-batch of one without rows
        if len({part.shape[1:] for part in parts}) == 1:
            return torch.cat(parts)
    return [row for part in parts for row in part]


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
        """The values, from each input over the full data set, in the loader's order."""
        raise NotImplementedError

    def _add(self, tally: Tally, *inputs: Any) -> None:
        on_cpu = map_tensors(inputs, lambda tensor: tensor.to("cpu", copy=True))
        tally.setdefault("pieces", []).append((self._position, on_cpu))  # the key is in checkpoints

    def _values(self, tallies: list[Tally]) -> Mapping[str, Any]:
        entries = sorted((entry for tally in tallies for entry in tally["pieces"]), key=lambda entry: entry[0])
        return self._from_columns(*map(_joined, zip(*(inputs for _, inputs in entries)))) if entries else {}


class FunctionMetricCallback(GatheredMetric):
    """Logs ``function(predictions, targets)``, called once on each rank with a loader's full data set.

    Args:
        function: It gets tensors on the CPU, or lists where the batch has lists. It returns a number, one for each
            class, or a dict of such.
        name: The name to log it under. By default, the function's own.
        input_key: The key of the predictions in ``runner.batch``.
        target_key: The key of the targets.
        keys: Call it with keywords instead, each with its key in the batch, as in
            ``{"y_true": "targets", "y_score": "scores"}``. scikit-learn's functions need this.
    """

    _runs_user_code = True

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
        self.function = function
        self.name = inner.__name__ if name is None else name
        self.keys = keys

    def _inputs(self, runner: RunnerLike) -> list[Any]:
        if self.keys is None:
            return super()._inputs(runner)
        return [detached(read_batch(runner, key, self)) for key in self.keys.values()]

    def _from_columns(self, *columns: Any) -> dict[str, Any]:
        result = self.function(*columns) if self.keys is None else self.function(**dict(zip(self.keys, columns)))
        return as_numbers(self.name, result)


class AUCCallback(GatheredMetric):
    """Logs the area under the ROC curve: ``auc``, the mean over classes, and ``/_micro``, ``/_macro``, ``/_weighted``.

    A class whose targets are all 0 or all 1 is left out.

    Args:
        input_key: The key of the scores in ``runner.batch``. Each class is ranked by its own column, without a softmax.
        target_key: The key of the targets: class numbers, or 0 or 1 for each score.
        per_class: Also log ``/class_00`` and so on.
        prefix: Put before ``auc`` in the names.
        suffix: Put after it.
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
        name = self._name("auc")
        each = torch.tensor(list(map(_auc, scores.T, targets.T)), dtype=torch.float64)
        positives = targets.sum(0).double() * ~each.isnan()
        values = {
            name: each.nanmean(),
            f"{name}/_micro": _auc(scores.reshape(-1), targets.reshape(-1)),
            f"{name}/_macro": each.nanmean(),
            f"{name}/_weighted": each.nan_to_num() @ self._shares(positives, len(targets)),
        }
        labels = class_labels(None, len(each)) if self.per_class else []
        return values | {f"{name}/{label}": value for label, value in zip(labels, each)}


def _auc(scores: torch.Tensor, targets: torch.Tensor) -> float:
    from torchmetrics.functional.classification import binary_auroc

    if targets.all() or not targets.any() or scores.isnan().any():
        return math.nan
    # Ranks, since torchmetrics puts logits through a sigmoid, which makes ties of the large ones.
    ranks = scores.unique(return_inverse=True)[1].double() / len(scores)
    return float(binary_auroc(ranks, targets.long(), validate_args=False))
