"""Matches the shapes in which models give scores to those in which data sets give targets."""

from __future__ import annotations

from typing import Any

import torch

from powertrain.errors import ConfigError


def mismatch(reader: Any, scores: torch.Tensor, targets: torch.Tensor, fix: str) -> ConfigError:
    return ConfigError(
        f"{type(reader).__name__} cannot match scores of shape {tuple(scores.shape)} with targets of shape "
        f"{tuple(targets.shape)}. {fix}"
    )


def as_rows(reader: Any, scores: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Scores with the classes last, and one class number for each row of them. A single score is a binary logit."""
    is_binary = scores.ndim == 1 or scores.shape[-1] == 1 or (scores.ndim > 3 and scores.shape[1] == 1)
    if is_binary and scores.numel() == targets.numel():
        logits = scores.reshape(-1)
        return torch.stack([torch.zeros_like(logits), logits], -1), targets.reshape(-1)
    if scores.shape[:-1] == targets.shape:
        return scores, targets
    if scores.shape[:1] + scores.shape[2:] == targets.shape:
        return scores.movedim(1, -1), targets
    if scores.shape == targets.shape:
        classes = 1 if scores.ndim > 3 else -1  # images have their channels first
        return scores.movedim(classes, -1), targets.argmax(classes)
    if targets.shape == (*scores.shape[:-1], 1):
        return scores, targets.squeeze(-1)
    raise mismatch(reader, scores, targets, "Give one target for each row of scores.")


def one_hot(reader: Any, classes: torch.Tensor, count: int, fix: str) -> torch.Tensor:
    """Not torch's own, whose scatter aborts a compiler that shards the rows across devices."""
    classes = classes.long()
    reader._check_classes(classes, count, fix)
    return (classes.unsqueeze(-1) == torch.arange(count, device=classes.device)).long()


def holds_classes(scores: torch.Tensor, targets: torch.Tensor) -> bool:
    """Whether the "scores" are predicted class numbers already."""
    return not scores.is_floating_point() and scores.numel() == targets.numel()


def as_labels(reader: Any, scores: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Both as (samples, labels). Class numbers become one-hot rows."""
    if scores.ndim == 2 and scores.shape[1] > 1 and targets.shape in (scores.shape[:1], (len(scores), 1)):
        fix = "Number the classes as the columns of the scores."
        return scores, one_hot(reader, targets.reshape(-1), scores.shape[1], fix)
    if scores.numel() != targets.numel() or len(scores) != len(targets):
        raise mismatch(reader, scores, targets, "Give a target of 0 or 1 for each score.")
    if scores.ndim > 2:
        scores, targets = (tensor.reshape(scores.shape).movedim(1, -1).flatten(0, -2) for tensor in (scores, targets))
    return scores.reshape(len(scores), -1), targets.reshape(len(scores), -1)
