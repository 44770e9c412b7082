"""Undoes what ``handle_batch`` counted or collected while it ran a filler."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

_DEPTH = 3  # a runner's attributes, a dict among them, a list in that
_LARGEST_ARRAY = 1_000_000


class Tallies:
    """The numbers, lists, sets, dicts and small tensors that some objects hold as attributes."""

    def __init__(self, owners: Iterable[Any], skipped: Iterable[str]) -> None:
        self._collections: list[Callable[[], Any]] = []
        self._numbers: list[Callable[[], Any]] = []
        skipped = set(skipped)
        for owner in owners:
            self._note_dict(vars(owner), _DEPTH, skipped)

    def _note(self, value: Any, depth: int) -> None:
        if isinstance(value, list):
            length = len(value)
            self._collections.append(lambda: value.__delitem__(slice(length, None)))
        elif isinstance(value, set):
            members = set(value)
            self._collections.append(lambda: value.intersection_update(members))
        elif isinstance(value, dict) and depth:
            self._note_dict(value, depth, set())
        elif type(value) is torch.Tensor and not value.requires_grad and value.numel() <= _LARGEST_ARRAY:
            tensor, version = value.clone(), value._version
            self._numbers.append(lambda: value._version == version or value.copy_(tensor))
        elif isinstance(value, np.ndarray) and value.flags.writeable and value.size <= _LARGEST_ARRAY:
            array = value.copy()
            self._numbers.append(lambda: np.copyto(value, array))

    def _note_dict(self, holder: dict[Any, Any], depth: int, skipped: set[str]) -> None:
        before = {key: value for key, value in holder.items() if key not in skipped}
        for value in before.values():
            self._note(value, depth - 1)
        numeric = (int, float, np.number, torch.Tensor)
        numbers = {key: value for key, value in before.items() if isinstance(value, numeric)}
        self._numbers.append(lambda: holder.update(numbers))
        if depth < _DEPTH:  # new attributes stay, since later pieces may rely on them
            self._collections.append(lambda: [holder.pop(key) for key in holder.keys() - before.keys()])

    def restore(self, numbers: bool) -> None:
        for undo in self._collections + (self._numbers if numbers else []):
            undo()
