"""Counts, cuts, joins and moves batches, keeping their container types."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch

from powertrain.errors import ConfigError

IGNORED_LABEL = -100

_Opened = tuple[list[Any], Callable[[list[Any]], Any]]


def _open(batch: Any) -> _Opened | None:
    """A container's members, and a function that builds its like from other members."""
    if isinstance(batch, torch.Tensor):
        return None
    if isinstance(batch, Mapping):
        return list(batch.values()), lambda members: _with_items(batch, members)
    if isinstance(batch, tuple) and hasattr(batch, "_fields"):
        return list(batch), lambda members: type(batch)(*members)
    if isinstance(batch, (list, tuple)):
        return list(batch), type(batch)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        names = [field.name for field in dataclasses.fields(batch)]
        return [getattr(batch, name) for name in names], lambda members: _with_fields(batch, names, members)
    return None


def _with_items(mapping: Any, members: list[Any]) -> Any:
    if not isinstance(mapping, MutableMapping):
        return type(mapping)(dict(zip(mapping, members)))
    result = copy.copy(mapping)
    for key, member in zip(mapping, members):
        result[key] = member
    return result


def _with_fields(instance: Any, names: list[str], members: list[Any]) -> Any:
    result = copy.copy(instance)
    for name, member in zip(names, members):
        object.__setattr__(result, name, member)  # frozen dataclasses too
    return result


def map_tensors(batch: Any, function: Callable[[Any], Any], methods: Sequence[str] = ()) -> Any:
    """Apply ``function`` to each tensor, and to each object of another kind that has all ``methods``."""
    opened = _open(batch)
    if opened is None:
        is_like_tensor = bool(methods) and all(hasattr(batch, method) for method in methods)
        return function(batch) if is_like_tensor or isinstance(batch, torch.Tensor) else batch
    members, rebuild = opened
    mapped = [map_tensors(member, function, methods) for member in members]
    return batch if all(new is old for new, old in zip(mapped, members)) else rebuild(mapped)


def leaves(batch: Any) -> Iterator[Any]:
    opened = _open(batch)
    if opened is None:
        yield batch
    else:
        for member in opened[0]:
            yield from leaves(member)


def _has_rows(value: Any) -> bool:
    return isinstance(value, (torch.Tensor, np.ndarray)) and value.ndim > 0


def _is_plain_sequence(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and not hasattr(value, "_fields")


def _lists_samples(values: Sequence[Any], outermost: bool) -> bool:
    """Whether a list has one entry a sample (names, ragged rows), or one a field, as in ``[x, y]``."""
    lengths = {len(value) for value in values if _has_rows(value)}
    if lengths:
        return len(lengths) > 1 and all(map(_has_rows, values))
    if not outermost:
        return not any(_has_rows(leaf) for value in values[:1] for leaf in leaves(value))
    if len(values) > 1 and all(isinstance(v, Mapping) and v.keys() == values[0].keys() for v in values):
        return not any(map(_has_rows, leaves(values[0])))
    return all(_open(value) is None for value in values)


def _count(batch: Any, outermost: bool = False) -> int | None:
    if _has_rows(batch) or (_is_plain_sequence(batch) and _lists_samples(batch, outermost)):
        return len(batch)
    opened = _open(batch)
    if opened is None:
        return None
    # A tensor's first dimension is surer than the length of a list.
    for member in sorted(opened[0], key=lambda member: not _has_rows(member)):
        if (count := _count(member)) is not None:
            return count
    return None


def count_samples(batch: Any) -> int:
    """The samples in a collated batch: the first dimension of its first tensor, or a list's length."""
    count = _count(batch, outermost=True)
    if count is None:
        raise ConfigError(
            f"Cannot tell how many samples a batch of type {type(batch).__name__} holds. "
            "Override the runner's get_batch_size(batch) and split_batch(batch, sizes)."
        )
    return count


def count_targets(batch: Any, shifted: bool = False) -> int | None:
    """The entries of ``batch["labels"]`` that are not padding, or None without integer labels."""
    if type(batch) is list or not isinstance(batch, Mapping):
        return None
    labels = batch.get("labels")
    if not isinstance(labels, torch.Tensor) or labels.dtype not in (torch.int64, torch.int32):
        return None
    if shifted and labels.ndim > 1:
        labels = labels[..., 1:]
    return int((labels != IGNORED_LABEL).sum())


def split_batch(batch: Any, sizes: Sequence[int]) -> list[Any]:
    """Cut a batch into consecutive pieces. Flags, strings and None go whole to each piece."""
    ends = list(itertools.accumulate(sizes))
    return [_take(batch, slice(end - size, end), ends[-1], True) for size, end in zip(sizes, ends)]


def _take(batch: Any, rows: slice, count: int, outermost: bool = False) -> Any:
    if _has_rows(batch):
        if len(batch) == count:
            return batch[rows]
        if len(batch) == 1:
            return batch
        raise ConfigError(
            f"Cannot cut a batch of {count} samples: it holds a tensor of shape {tuple(batch.shape)}, "
            "whose first dimension is not the samples. Override the runner's split_batch(batch, sizes)."
        )
    if _is_plain_sequence(batch) and len(batch) == count:
        are_fields = any(map(_has_rows, leaves(batch))) and all(_count(v) in (count, None) for v in batch)
        if _lists_samples(batch, outermost) or not (outermost or are_fields):
            return batch[rows]
    opened = _open(batch)
    if opened is None:
        if outermost:
            raise ConfigError(
                f"Cannot cut a batch of type {type(batch).__name__} into pieces. "
                "Override the runner's split_batch(batch, sizes)."
            )
        return batch
    piece = opened[1]([_take(member, rows, count) for member in opened[0]])
    if getattr(piece, "_encodings", None):  # a tokenizer's output keeps word ids beside its items
        piece._encodings = piece._encodings[rows]
    return piece


def join_batches(pieces: Sequence[Any], sizes: Sequence[int], outermost: bool = True) -> Any:
    """Undo ``split_batch``. Tensors whose other dimensions differ come back as a list of rows."""
    first = pieces[0]
    if len(pieces) == 1:
        return first
    if _has_rows(first):
        if any(piece.shape[1:] != first.shape[1:] for piece in pieces):
            return [row for piece in pieces for row in piece]
        return torch.cat(list(pieces)) if isinstance(first, torch.Tensor) else np.concatenate(pieces)
    if _is_plain_sequence(first):
        one_a_sample = all(len(piece) == size for piece, size in zip(pieces, sizes))
        are_fields = len({len(piece) for piece in pieces}) == 1 and all(
            any(_count(member) == size for member in piece) and not _lists_samples(piece, outermost)
            for piece, size in zip(pieces, sizes)
        )
        if (one_a_sample and not are_fields) or any(len(piece) != len(first) for piece in pieces):
            return type(first)(row for piece in pieces for row in piece)
    opened = [container for piece in pieces if (container := _open(piece))]
    if not opened:
        return first
    columns = zip(*(members for members, _ in opened))
    return opened[0][1]([join_batches(column, sizes, False) for column in columns])
