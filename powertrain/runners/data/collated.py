"""How many rows a ``collate_fn`` has made of its samples. It may drop some, or join each one's own rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from powertrain.batches import open_container
from powertrain.compute.batch_splitting import count_samples, possible_counts, tensors_with_rows


def collated_rows(batch: Any, samples: Sequence[Any], count: int) -> int:
    """Where the batch does not show them beyond doubt, they are those of the ``count`` samples that are not None."""
    tensors = tensors_with_rows(batch)
    if isinstance(batch, Mapping) and tensors and len(tensors[0]) == count:
        return count
    own = [tensors_with_rows(sample) for sample in samples if sample is not None]
    held = set(map(id, tensors))
    if tensors and any(tensors[0] is tensor for sample in own for tensor in sample):  # listed, and not joined
        return sum(any(id(tensor) in held for tensor in sample) for sample in own)
    counts, good = possible_counts(batch), count - sum(sample is None for sample in samples) or count
    if not counts or (count == 1 and 1 in counts):
        return good
    rows = count_samples(batch)
    if rows in (0, good, count):
        return rows
    if not tensors:
        return min(rows, good)
    first, columns = tensors[0], list(zip(*own))
    if any(column[0].ndim == first.ndim and sum(map(len, column)) == rows for column in columns):  # concatenated
        return rows if all(len(tensor) == rows for tensor in tensors) and not _has_entry_for_each(batch, good) else good
    is_time_first = all(tensor.shape[1:2] == (good,) for tensor in tensors)
    if not is_time_first and [tensor.shape for tensor in tensors] == [(rows, *column[0].shape) for column in columns]:
        return rows  # stacked
    if count in counts or _has_entry_for_each(batch, good):
        return count if count in counts else good
    is_flattened = rows == 1 and first.shape[1:2] == (_total_length(samples),)
    is_agreed = all(rows in (possible_counts(member) or [rows]) for member in _members(batch))
    return rows if is_agreed and not is_time_first and not is_flattened else good


def _members(batch: Any) -> list[Any]:
    return (open_container(batch) or ([], None))[0]


def _has_entry_for_each(batch: Any, samples: int) -> bool:
    return any(possible_counts(member)[:1] == [samples] for member in _members(batch))


def _total_length(samples: Sequence[Any]) -> int:
    """Of the samples' first sequences, end to end."""
    total = 0
    for sample in samples:
        first: Any = next(iter(_members(sample)), None) if isinstance(sample, (Mapping, tuple)) else sample
        if isinstance(first, list) or getattr(first, "ndim", None):
            total += len(first)
    return total
