"""Finds the documents in a padding-free batch, which has them end to end in one row, and splits it between them."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from powertrain.batches import IGNORED_LABEL, open_container

# The names that transformers and flash-attn give them.
_OFFSETS = ("cu_seq_lens_q", "cu_seq_lens_k", "cu_seqlens")
_MAX_LENGTHS = ("max_length_q", "max_length_k", "max_seqlen")
_DOCUMENT_IDS, _POSITIONS = "seq_idx", "position_ids"
_MARKERS = (*_OFFSETS, _DOCUMENT_IDS, _POSITIONS)


def document_offsets(batch: Any) -> list[int] | None:
    """Where each document starts, and where the last one ends. None unless it is a packed batch that can be split."""
    if not isinstance(batch, Mapping) or batch.get("attention_mask") is not None:  # which may let documents meet
        return None
    marker = next((key for key in _MARKERS if isinstance(batch.get(key), torch.Tensor)), None)
    offsets = _offsets_from(marker, batch[marker]) if marker else []
    if len(offsets) < 3 or offsets[0] or any(start >= end for start, end in itertools.pairwise(offsets)):
        return None
    has_row = any(_is_row(value, offsets[-1]) for value in batch.values())
    return offsets if has_row and all(_can_split(key, value, offsets) for key, value in batch.items()) else None


def _offsets_from(key: str, marker: torch.Tensor) -> list[int]:
    if key in _OFFSETS:
        return marker.tolist() if marker.ndim == 1 else []
    if marker.ndim != 2 or len(marker) != 1 or not marker.numel():
        return []
    row = marker[0]
    is_start = row[1:] != row[:-1] if key == _DOCUMENT_IDS else row[1:] == row.min()
    return [0, *(is_start.nonzero().flatten() + 1).tolist(), len(row)]


def _is_row(value: Any, tokens: int) -> bool:
    return isinstance(value, torch.Tensor) and value.shape[:2] == (1, tokens)


def _has_entries(value: Any, count: int) -> bool:
    return (isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0) and len(value) == count


def _can_split(key: Any, value: Any, offsets: list[int]) -> bool:
    if key in _OFFSETS:
        return isinstance(value, torch.Tensor) and value.tolist() == offsets
    is_constant = value is None or isinstance(value, (str, numbers.Number)) or getattr(value, "ndim", None) == 0
    return is_constant or _is_row(value, offsets[-1]) or _has_entries(value, len(offsets) - 1)


def labels_first_tokens(batch: Mapping[str, Any], offsets: list[int]) -> bool:
    """Whether a model that shifts its labels would predict a document's first token from the document before it."""
    labels: Any = batch.get("labels")
    if "shift_labels" in batch or not _is_row(labels, offsets[-1]):
        return False
    return bool((labels[0, offsets[1:-1]] != IGNORED_LABEL).any())


def split_packed(batch: Mapping[str, Any], offsets: list[int], sizes: Sequence[int]) -> list[Any]:
    """Packed micro-batches of ``sizes`` documents, each as if its documents had been packed by themselves."""
    opened = open_container(batch)
    assert opened is not None
    return [
        opened[1]([_take(key, value, offsets, first, last) for key, value in batch.items()])
        for first, last in itertools.pairwise(itertools.accumulate(sizes, initial=0))
    ]


def _take(key: Any, value: Any, offsets: list[int], first: int, last: int) -> Any:
    """The entry ``key`` for the documents from ``first`` to before ``last``."""
    if key in _OFFSETS:
        return value[first : last + 1] - offsets[first]
    if key in _MAX_LENGTHS and type(value) is int:
        return max(end - start for start, end in itertools.pairwise(offsets[first : last + 1]))
    if _is_row(value, offsets[-1]):
        tokens = value[:, offsets[first] : offsets[last]]
        return tokens - tokens.min() if key == _DOCUMENT_IDS else tokens
    return value[first:last] if _has_entries(value, len(offsets) - 1) else value
