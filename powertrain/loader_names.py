"""A loader's name says whether it is trained on, and whether it is meant for validation."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")
_VALIDATION = re.compile(r"(val|valid|validation|validate|dev|devel|development)(set|data|loader)?")


def is_trained_on(key: str) -> bool:
    return key.startswith("train")


def for_validation(keys: Iterable[str]) -> str:
    """The loader to choose a model on: the first that is named for validation, and one named for testing last."""

    def priority(key: str) -> int:
        words = {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", key)}
        if is_trained_on(key):
            return 5
        if any(word.startswith(("test", "infer", "predict", "train")) for word in words):
            return 4
        if any(map(_VALIDATION.fullmatch, words)):
            return 0 if key == "valid" else 1
        return 2 if any(word.startswith("eval") for word in words) else 3

    return min(keys, key=priority)


def of_evaluation(metrics: Mapping[str, T]) -> dict[str, T]:
    """An epoch's metrics by loader, without the training loaders and the entry ``_epoch_``."""
    return {key: values for key, values in metrics.items() if not is_trained_on(key) and not key.startswith("_")}
