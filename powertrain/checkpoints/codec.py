"""Turns nested state into JSON and tensors, and back, without pickle."""

from __future__ import annotations

import base64
import collections
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from powertrain.checkpoints import quantized
from powertrain.compat.tensors import make_quantized
from powertrain.errors import CheckpointError


@dataclass(eq=False)
class Deferred:
    """A tensor that is computed, such as by an all-gather, only when its turn to be written comes."""

    fetch: Callable[[], torch.Tensor]


@dataclass(eq=False)
class ShardedDict:
    """Stands in a state dict for a mapping whose entries are spread over the ranks.

    Every rank has one at the same place, with the entries that it is to write. They are read back one at a time.
    """

    entries: Mapping[str, Any]


class StoredDict(Mapping[str, Any]):
    """What a checkpoint gives for a ``ShardedDict``. An entry is read, and checked, each time that it is asked for."""

    def __init__(self, references: Mapping[str, Any], fetch: Fetch) -> None:
        self._references = references
        self._fetch = fetch

    def __getitem__(self, key: str) -> Any:
        text = self._fetch(self._references[key]).numpy().tobytes()
        return decode(json.loads(text), self._fetch)

    def __contains__(self, key: object) -> bool:
        return key in self._references

    def __iter__(self) -> Iterator[str]:
        return iter(self._references)

    def __len__(self) -> int:
        return len(self._references)


def fetched(value: Any) -> Any:
    return value.fetch() if isinstance(value, Deferred) else value


Store = Callable[[str, Any], Any]  # gets a tensor, a Deferred or a ShardedDict
Fetch = Callable[[Any], torch.Tensor]

_COLLECTIONS: dict[str, Any] = {"$size": torch.Size, "$tuple": tuple, "$set": set, "$frozenset": frozenset}


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch)[name], torch.dtype):
        raise KeyError(name)
    return dtype


def encode(value: Any, store: Store, path: str = "") -> Any:
    """JSON for ``value``. Each tensor goes to ``store``, which returns a reference to it."""

    def members(values: Any) -> list[Any]:
        return [encode(member, store, f"{path}/{index}") for index, member in enumerate(values)]

    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, (bool, int, str)):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$float": repr(value)}
    if isinstance(value, complex):
        return {"$complex": members([value.real, value.imag])}
    if isinstance(value, torch.Tensor) and (parts := quantized.inner_tensors(value)):
        return encode({quantized.PARTS: parts}, store, path)
    if isinstance(value, torch.Tensor) and value.is_quantized:
        return {"$quantized": members(quantized.to_parts(value))}
    if isinstance(value, torch.Tensor) and value.layout == torch.sparse_csr:
        return {"$csr": members([value.crow_indices(), value.col_indices(), value.values(), list(value.shape)])}
    if isinstance(value, torch.Tensor) and value.is_sparse:
        value = value.coalesce()
        return {"$sparse": members([value.indices(), value.values(), list(value.shape)])}
    if isinstance(value, (torch.Tensor, Deferred)):
        return {"$tensor": store(path, value)}
    if isinstance(value, ShardedDict):
        return {"$sharded_dict": store(path, value)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {"$array": store(path, torch.from_numpy(value.copy()))}
    if isinstance(value, Mapping):
        is_counter = isinstance(value, collections.Counter)
        if is_counter or not all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {"$counter" if is_counter else "$dict": members(map(list, value.items()))}
        return {key: encode(item, store, f"{path}/{key}" if path else key) for key, item in value.items()}
    if isinstance(value, list):  # one of token ids may be long
        return list(value) if set(map(type, value)) <= {int, str} else members(value)
    if isinstance(value, collections.deque):
        return {"$deque": members([list(value), value.maxlen])}
    for tag, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return {tag: members(value)}
    if isinstance(value, bytes):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, torch.dtype):
        return {"$dtype": name_of(value)}
    if isinstance(value, torch.device):
        return {"$device": str(value)}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise CheckpointError(
        f"Cannot save {path}: a checkpoint holds no pickles, and this is a {type(value).__name__}. "
        "Keep state in tensors, arrays, numbers, text, and lists, tuples, sets and dicts of them."
    )


def decode(data: Any, fetch: Fetch, fetch_plain: Callable[[Any], Any] | None = None) -> Any:
    """The inverse of ``encode``. ``fetch`` returns the tensor for a reference.

    ``fetch_plain`` takes its place for a tensor that is no part of an array, or of a sparse or quantized tensor.
    """
    if isinstance(data, list):
        return [decode(member, fetch, fetch_plain) for member in data]
    if not isinstance(data, dict):
        return data
    tag = next(iter(data), "")
    if not tag.startswith("$"):
        return {key: decode(item, fetch, None if key == quantized.PARTS else fetch_plain) for key, item in data.items()}
    if tag == "$tensor":
        return (fetch_plain or fetch)(data[tag])
    if tag == "$array":
        return fetch(data[tag]).numpy()
    if tag == "$sharded_dict":
        return StoredDict(data[tag], fetch)
    return _BUILDERS[tag](decode(data[tag], fetch, None if tag in ("$sparse", "$csr", "$quantized") else fetch_plain))


_BUILDERS: dict[str, Callable[[Any], Any]] = {
    **_COLLECTIONS,
    "$float": float,
    "$dict": dict,
    "$counter": lambda items: collections.Counter(dict(items)),
    "$deque": lambda parts: collections.deque(*parts),
    "$sparse": lambda parts: torch.sparse_coo_tensor(*parts, check_invariants=True),
    "$csr": lambda parts: torch.sparse_csr_tensor(*parts, check_invariants=True),
    "$quantized": lambda parts: make_quantized(*parts),
    "$complex": lambda parts: complex(*parts),
    "$device": torch.device,
    "$bytes": base64.b64decode,
    "$dtype": dtype_named,
}
