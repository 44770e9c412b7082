"""Joins the outputs of a model that was called on parts of a micro-batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from powertrain.batches import count_targets, leaves, map_tensors
from powertrain.rows import count_samples


def weight_of(args: Sequence[Any], kwargs: dict[str, Any], is_shifted: bool) -> int:
    """How much a call's own loss counts: by its labels, if it has any, or else by its samples."""
    targets = count_targets(kwargs, is_shifted)
    return count_samples([*args, kwargs]) if targets is None else targets


def average_scalars(outputs: Sequence[Any], weights: Sequence[float], device: Any) -> list[Any]:
    """The weighted mean of each 0-dimensional tensor in the outputs, such as a loss."""

    def is_scalar(leaf: Any) -> bool:
        return isinstance(leaf, torch.Tensor) and leaf.ndim == 0

    total = sum(weights)
    means = []
    for column in zip(*(filter(is_scalar, leaves(output)) for output in outputs)):
        parts = [value.to(device) * (weight / total) for value, weight in zip(column, weights) if weight]
        means.append(torch.stack(parts).sum() if parts else column[0].to(device))
    return means


def merge_outputs(outputs: Sequence[Any], weights: Sequence[float], device: torch.device) -> Any:
    means = iter(average_scalars(outputs, weights, device))
    columns = zip(*([leaf for leaf in leaves(output) if isinstance(leaf, torch.Tensor)] for output in outputs))
    merged = (torch.cat([part.to(device) for part in column]) if column[0].ndim else next(means) for column in columns)
    return map_tensors(outputs[0], lambda _: next(merged))
