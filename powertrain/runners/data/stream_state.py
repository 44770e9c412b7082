"""Whether a stream's ``state_dict`` can be relied on, and how to keep a copy of it."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from torch.utils.data import IterableDataset

from powertrain.compat.loaders import has_shuffle_buffer

_IMMUTABLE = frozenset({type(None), bool, int, float, str, bytes})
_SEARCH_DEPTH = 5
_SEARCHED_MEMBERS = 256  # of each container, which may be the data itself


def has_state(stream: Any) -> bool:
    return hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")


def stateful_part(loader: Any) -> Any:
    """The loader or its data set, if it can save its position; else None. A data set in workers cannot."""
    dataset = getattr(loader, "dataset", None)
    if has_shuffle_buffer(loader if dataset is None else dataset):
        return None
    if has_state(loader):
        return loader
    is_in_this_process = isinstance(dataset, IterableDataset) and not getattr(loader, "num_workers", 0)
    return dataset if is_in_this_process and has_state(dataset) else None


def why_no_state(loader: Any) -> str:
    """Why a resume cannot rely on the loader's state. Empty if it can."""
    if _wraps_shuffle_buffer(loader, _SEARCH_DEPTH):
        return (
            "the state of a Hugging Face stream lacks the samples in the buffer of its shuffle(). "
            "Use pt.ShuffleBuffer in its place"
        )
    if stateful_part(loader) is not None:
        return ""
    if has_state(getattr(loader, "dataset", None)) and getattr(loader, "num_workers", 0) > 0:
        return "a DataLoader cannot reach the state in its workers. Use torchdata's StatefulDataLoader"
    return "it has no state_dict. Add one, or build it from pt.FileStream and pt.ShuffleBuffer"


def _wraps_shuffle_buffer(stream: Any, depth: int) -> bool:
    """Also within the user's own iterables, such as one that packs a Hugging Face stream and passes its state on."""
    if type(stream) in _IMMUTABLE or not isinstance(stream, Iterable) or not depth:
        return False
    if not isinstance(stream, Mapping) and has_shuffle_buffer(stream):  # a config may take any name for a key
        return True
    inner = stream if isinstance(stream, (list, tuple, dict)) else getattr(stream, "__dict__", ())
    members = zip(range(_SEARCHED_MEMBERS), inner.values() if isinstance(inner, dict) else inner)
    return any(_wraps_shuffle_buffer(member, depth - 1) for _, member in members)


def copy_state(state: Any) -> Any:
    """As ``copy.deepcopy``, but fast for a long list or dict of numbers or text."""
    if type(state) is dict:
        if set(map(type, state.values())) <= _IMMUTABLE:
            return state.copy()
        return {key: copy_state(value) for key, value in state.items()}
    if type(state) is list:
        return state.copy() if set(map(type, state)) <= _IMMUTABLE else list(map(copy_state, state))
    return state if type(state) in _IMMUTABLE else copy.deepcopy(state)
