"""A loader's name says whether it is trained on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")


def is_trained_on(key: str) -> bool:
    return key.startswith("train")


def of_evaluation(metrics: Mapping[str, T]) -> dict[str, T]:
    """An epoch's metrics without those of training, and of the epoch itself."""
    return {key: values for key, values in metrics.items() if not is_trained_on(key) and not key.startswith("_")}
