"""Finds the samples in a collated batch, to count them, split them into micro-batches and join those again.

A list may hold one entry for each sample (names, images of different sizes) or one for each field
(``[x, y]``, two views). Which it is, is inferred from the batch's other entries, and for predictions also from
the other micro-batches.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from powertrain.batches import leaves, open_container
from powertrain.compute.packed_batches import document_offsets, split_packed
from powertrain.errors import ConfigError

_FIX = "Override the runner's get_batch_size(batch) and split_batch(batch, sizes)."
_MAX_ZIPPED = 3


def _has_rows(value: Any) -> bool:
    return isinstance(value, (torch.Tensor, np.ndarray)) and value.ndim > 0


def _is_list(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and not hasattr(value, "_fields")


def possible_counts(batch: Any) -> list[int]:
    """The numbers of samples that ``batch`` could hold, the likeliest first."""
    if _has_rows(batch):
        return [len(batch)]
    if isinstance(batch, PackedSequence):
        return [int(batch.batch_sizes[0])]
    opened = open_container(batch)
    if opened is None:
        return []
    members = sorted(opened[0], key=lambda member: not _has_rows(member))  # a tensor is surer than a list
    options = [counts for counts in map(possible_counts, members) if counts]
    shared = [count for count in options[0] if all(count in counts for counts in options)] if options else []
    if not _is_list(batch):
        return shared or (options[0] if options else [])
    if _looks_like_samples(batch):
        return [len(batch), *shared]
    if shared and all(map(_has_rows, batch)) and len(set(map(_kind, batch))) > 1:  # samples would be of one kind
        return shared
    return [*shared, len(batch)] if shared or len(set(map(_kind, batch))) <= 1 else [*options[0], len(batch)]


def _kind(value: Any) -> Any:
    return (value.ndim, value.dtype) if _has_rows(value) else type(value)


def _looks_like_samples(values: Sequence[Any]) -> bool:
    """A guess for a list whose length fits both readings: similar dicts, images, or values without tensors."""
    if all(isinstance(value, Mapping) for value in values):
        return len({tuple(value) for value in values}) <= 1
    if all(map(_has_rows, values)):  # images, with their channels first
        return len(set(map(_kind, values))) == 1 and values[0].ndim == 3 and {len(v) for v in values} in ({1}, {3})
    return not any(map(_holds_tensor, values))


def _holds_tensor(value: Any) -> bool:
    opened = open_container(value)
    is_tensor = _has_rows(value) or isinstance(value, PackedSequence)
    return is_tensor or (opened is not None and any(map(_holds_tensor, opened[0])))


def _is_fields(batch: Any) -> bool:
    """Whether the batch itself is a list of fields, as the ``[x, y]`` that collating gives."""
    return (
        _is_list(batch)
        and any(open_container(member) or _holds_tensor(member) for member in batch)
        and not all(isinstance(member, Mapping) for member in batch)
    )


def count_samples(batch: Any, expected: int | None = None) -> int:
    """The samples in a collated batch. A loader's batch size settles what the layout leaves open."""
    counts = possible_counts(batch)
    if expected in counts:
        return expected
    if _is_fields(batch) and len(counts) > 1 and counts[0] == len(batch):
        counts = counts[1:]
    if not counts:
        raise ConfigError(f"Cannot tell how many samples a batch of type {type(batch).__name__} holds. {_FIX}")
    return counts[0]


def tensors_with_rows(batch: Any) -> list[Any]:
    return [leaf for leaf in leaves(batch) if _has_rows(leaf)]


def why_ambiguous(batch: Any, count: int, expected: int | None) -> str | None:
    """For a batch that is about to be split as ``count`` samples: another way to read it that is as likely."""
    tensors = tensors_with_rows(batch)
    if count == expected or not tensors:
        return None
    if expected and all(tensor.shape[1:2] == (expected,) for tensor in tensors) and count > 1:
        shape = tuple(tensors[0].shape)
        return f"The loader's batch_size is {expected}, which is the second dimension of tensors such as {shape}"
    if not _is_list(batch) or count != len(batch):
        return None
    # zip() gives a tuple, and nobody zips many loaders. A list of plain tensors is far likelier to hold samples.
    could_be_zipped = isinstance(batch, tuple) or (len(batch) <= _MAX_ZIPPED and not any(map(_has_rows, batch)))
    lengths = [{len(tensor) for tensor in tensors_with_rows(member)} for member in batch]
    if could_be_zipped and all(len(own) == 1 for own in lengths) and lengths != [{count}] * count:
        found = " and ".join(str(length) for own in lengths[:_MAX_ZIPPED] for length in own)
        return f"A {type(batch).__name__} of {count} could be samples, or batches of zipped loaders with {found} rows"
    return None


def split_batch(batch: Any, sizes: Sequence[int]) -> list[Any]:
    """Split a batch into consecutive micro-batches. Each gets the flags, strings and None as they are."""
    if not _holds_tensor(batch) and open_container(batch) is None:
        raise ConfigError(f"Cannot cut a batch of type {type(batch).__name__} into micro-batches. {_FIX}")
    if (offsets := document_offsets(batch)) and len(offsets) - 1 == sum(sizes):
        return split_packed(batch, offsets, sizes)
    ends = list(itertools.accumulate(sizes))
    return [_take(batch, slice(end - size, end), ends[-1], _is_fields(batch)) for size, end in zip(sizes, ends)]


def _take(batch: Any, rows: slice, count: int, prefers_fields: bool = False) -> Any:
    if _has_rows(batch):
        if len(batch) in (count, 1):
            return batch[rows] if len(batch) == count else batch
        raise ConfigError(
            f"Cannot cut a batch of {count} samples: it holds a tensor of shape {tuple(batch.shape)}, "
            f"whose first dimension is not the samples. {_FIX}"
        )
    if isinstance(batch, PackedSequence) and possible_counts(batch) == [count]:
        return pack_sequence(unpack_sequence(batch)[rows], enforce_sorted=batch.sorted_indices is None)
    if _is_list(batch) and len(batch) == count:
        could_be_fields = all(count in (possible_counts(member) or [count]) for member in batch)
        if not could_be_fields or (_looks_like_samples(batch) and not prefers_fields):
            return batch[rows]
    opened = open_container(batch)
    if opened is None:
        if _may_hold_samples(batch, count):
            raise ConfigError(
                f"Cannot cut a batch of {count} samples: it holds a {type(batch).__name__}, which may have a part "
                f"for each of them. {_FIX}"
            )
        return batch
    members, rebuild = opened
    micro_batch = rebuild([_take(member, rows, count) for member in members])
    if getattr(micro_batch, "_encodings", None):  # a tokenizer's output keeps word ids beside its items
        micro_batch._encodings = micro_batch._encodings[rows]
    return micro_batch


def _may_hold_samples(value: Any, count: int) -> bool:
    """Whether an object of an unknown type has a part for each sample, and so must not be passed on unsplit."""
    if isinstance(value, (str, bytes, torch.Tensor, np.ndarray, torch.nn.Module, type)):
        return False
    if isinstance(value, PackedSequence) or (isinstance(value, Sized) and len(value) == count):
        return True
    return any(len(tensor) == count for tensor in tensors_with_rows(getattr(value, "__dict__", None)))


def join_batches(micro_batches: Sequence[Any], sizes: Sequence[int], groups: Sequence[int]) -> list[Any]:
    """Join a loader's micro-batches, of ``sizes`` samples, into batches with ``groups`` micro-batches in each.

    Tensors whose other dimensions differ come back as a list of rows.
    """
    spans = [slice(end - count, end) for count, end in zip(groups, itertools.accumulate(groups))]
    first = micro_batches[0]
    if len(micro_batches) == len(groups):
        return list(micro_batches)
    if any(type(micro_batch) is not type(first) for micro_batch in micro_batches) and len(groups) > 1:
        return [join_batches(micro_batches[span], sizes[span], [count])[0] for span, count in zip(spans, groups)]
    if _has_rows(first):
        return [_concatenate(micro_batches[span]) for span in spans]
    if _is_list(first) and _lists_samples(micro_batches, sizes):
        return [type(first)(row for micro_batch in micro_batches[span] for row in micro_batch) for span in spans]
    opened = [container for micro_batch in micro_batches if (container := open_container(micro_batch))]
    if len(opened) < len(micro_batches):
        return [micro_batches[span][0] for span in spans]
    columns = [join_batches(column, sizes, groups) for column in zip(*(members for members, _ in opened), strict=True)]
    rebuilders = [opened[span.start][1] for span in spans]
    return [rebuild([column[number] for column in columns]) for number, rebuild in enumerate(rebuilders)]


def _concatenate(parts: Sequence[Any]) -> Any:
    if any(part.shape[1:] != parts[0].shape[1:] for part in parts):
        return [row for part in parts for row in part]
    return torch.cat(list(parts)) if isinstance(parts[0], torch.Tensor) else np.concatenate(parts)


def _lists_samples(micro_batches: Sequence[Any], sizes: Sequence[int]) -> bool:
    if len({len(micro_batch) for micro_batch in micro_batches}) > 1:
        return True
    if any(len(micro_batch) != size for micro_batch, size in zip(micro_batches, sizes)):
        return False
    could_be_fields = all(
        sizes[0] in (possible_counts(member) or sizes) for micro_batch in micro_batches for member in micro_batch
    )
    first = micro_batches[0]
    if not could_be_fields or (_looks_like_samples(first) and not (isinstance(first, tuple) and _is_fields(first))):
        return True
    if isinstance(first, list) and all(map(_has_rows, first)) and len({(m.shape, m.dtype) for m in first}) == 1:
        raise ConfigError(
            f"predict_batch returns a list of {len(first)} like tensors for {len(first)} samples, which could be one "
            "for each sample or several outputs. Stack the samples into a tensor, or return outputs in a tuple."
        )
    return False
