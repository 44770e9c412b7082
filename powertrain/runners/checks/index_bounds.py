"""Checks indexes before an accelerator does, whose assertion would end the process.

A probe has sizes that the program never meets otherwise, and the program may hold indexes for its usual one.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

_ALONG_DIM = (
    "gather",
    "index_select",
    "scatter",
    "scatter_add",
    "scatter_reduce",
    "index_add",
    "index_copy",
    "index_fill",
)
_WITH_CLASSES = ("cross_entropy", "nll_loss")


def check_bounds(name: str, args: Any, kwargs: dict[str, Any]) -> None:
    """Raises the IndexError that this call of torch's would raise on a CPU."""
    for indexes, size in _indexes_and_sizes(name, args, kwargs):
        if _is_index(indexes) and indexes.numel() and (highest := int(indexes.max())) >= size:
            raise IndexError(f"index {highest} is out of bounds for {name} with size {size}")


def _is_index(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.int64, torch.int32)


def _indexes_and_sizes(name: str, args: Any, kwargs: dict[str, Any]) -> Iterator[tuple[Any, int]]:
    if name in ("__getitem__", "__setitem__"):
        yield from _of_subscript(args[0].shape, args[1] if isinstance(args[1], tuple) else (args[1],))
    elif name.removesuffix("_") in _ALONG_DIM and args and isinstance(args[0], torch.Tensor):
        given = dict(zip(("input", "dim", "index"), args), **kwargs)
        if isinstance(given.get("dim"), int) and args[0].ndim:
            yield given.get("index"), args[0].shape[given["dim"]]
    elif name in _WITH_CLASSES and _is_index(targets := args[1]):
        yield targets[targets != kwargs.get("ignore_index", -100)], args[0].shape[min(1, args[0].ndim - 1)]


def _of_subscript(shape: torch.Size, parts: tuple[Any, ...]) -> Iterator[tuple[Any, int]]:
    def width(part: Any) -> int:
        if isinstance(part, torch.Tensor) and part.dtype in (torch.bool, torch.uint8):
            return part.ndim
        return 0 if part is None or part is Ellipsis or isinstance(part, bool) else 1

    dim = 0
    for part in parts:
        if dim < len(shape):
            yield (
                torch.tensor(part) if isinstance(part, (list, range)) and set(map(type, part)) == {int} else part,
                shape[dim],
            )
        dim += len(shape) - sum(map(width, parts)) if part is Ellipsis else width(part)
