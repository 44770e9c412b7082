"""Merges the outputs of a model that was called on chunks of a micro-batch, as under DataParallel or a pipeline."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from powertrain.batches import count_targets, leaves, map_tensors
from powertrain.compute.batch_splitting import count_samples


def loss_weight_of(args: Sequence[Any], kwargs: dict[str, Any], shifts_labels: bool) -> int:
    """The weight of a loss that the model computes from these arguments: their labels if any, or else their samples."""
    targets = count_targets(kwargs, shifts_labels)
    return count_samples([*args, kwargs]) if targets is None else targets


def average_scalars(outputs: Sequence[Any], weights: Sequence[float], device: Any) -> list[Any]:
    """The weighted mean over the chunks of each 0-dimensional tensor in their outputs, such as a loss."""

    def is_scalar(leaf: Any) -> bool:
        return isinstance(leaf, torch.Tensor) and leaf.ndim == 0

    total = sum(weights)
    means = []
    for column in zip(*(filter(is_scalar, leaves(output)) for output in outputs)):
        terms = [value.to(device) * (weight / total) for value, weight in zip(column, weights) if weight]
        means.append(torch.stack(terms).sum() if terms else column[0].to(device))
    return means


def merge_outputs(outputs: Sequence[Any], weights: Sequence[float], device: torch.device) -> Any:
    """One output for all chunks.

    Args:
        outputs: The model's output for each chunk, all with the same structure.
        weights: The chunks' loss weights.
        device: Where the result goes.

    Returns:
        That structure, with the scalars averaged and all other tensors concatenated.
    """
    means = iter(average_scalars(outputs, weights, device))
    columns = zip(*([leaf for leaf in leaves(output) if isinstance(leaf, torch.Tensor)] for output in outputs))
    merged = (torch.cat([part.to(device) for part in column]) if column[0].ndim else next(means) for column in columns)
    return map_tensors(outputs[0], lambda _: next(merged))
