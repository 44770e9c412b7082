"""Splits a state into what the manifest holds and the tensors that this rank could write."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch

from powertrain.checkpoints import plan
from powertrain.checkpoints.codec import Deferred, ShardedDict, decode, encode, fetched
from powertrain.checkpoints.layout import AVERAGE
from powertrain.checkpoints.plan import Holding, Place
from powertrain.checkpoints.shards import ShardedValue
from powertrain.checkpoints.tensor_files import FileLayout, LiveData, TensorSpec

_REPLICATED = ("model/", "optimizers/")  # the sections in which a plain tensor is the same on all ranks


class Contents:
    """One rank's view of a state.

    Args:
        rank_specific: The names of the model's entries that differ between ranks. Rank 0's are saved.
        is_shared: Whether all ranks write. If not, sharded tensors are all-gathered, and rank 0 writes all.

    Attributes:
        tree: The state as JSON, with an empty dict where the reference to a tensor belongs.
        references: Those dicts, by name.
        holdings: The tensors that any rank may be asked to write, and what this one holds of each.
        others: Those that rank 0 writes. They are small, or deferred, and may change from one save to the next.
        dicts: The ``ShardedDict`` objects.
    """

    def __init__(self, state: Mapping[str, Any], rank: int, rank_specific: tuple[str, ...], is_shared: bool) -> None:
        self._rank, self._is_shared = rank, is_shared
        self._rank_specific = tuple(f"model/{name}" for name in rank_specific)
        self._seen: dict[int, tuple[Any, str]] = {}  # holds each value, so that its id stays its own
        self._shards: dict[tuple[str, Place], torch.Tensor] = {}
        self.references: dict[str, dict[str, Any]] = {}
        self.holdings: dict[str, Holding] = {}
        self.others: dict[str, torch.Tensor | Deferred] = {}
        self.dicts: dict[str, ShardedDict] = {}
        self.tree = encode({"model": state["model"], **state}, self._store)

    def _store(self, name: str, value: Any) -> dict[str, Any]:
        if id(value) not in self._seen:  # a tied weight is written once
            while name in self.references:
                name += "~"
            self._seen[id(value)] = value, name
            self.references[name] = {}
            self._add(name, value)
        return self.references[self._seen[id(value)][1]]

    def _add(self, name: str, value: Any) -> None:
        if isinstance(value, ShardedDict):
            self.dicts[name] = value
        elif isinstance(value, ShardedValue) and self._is_shared:
            shards = {(tuple(one.offsets), tuple(one.tensor.shape)): one.tensor for one in value.shards()}
            self._hold(name, value, {place: tensor for place, tensor in shards.items() if tensor.numel()})
        elif isinstance(value, Deferred) or not self._is_replicated(name):
            self.others[name] = value
        elif self._rank == 0 or (self._is_shared and value.ndim):  # a counter is not worth sharing out
            self._hold(name, value, {((0,) * value.ndim, tuple(value.shape)): value})

    def _is_replicated(self, name: str) -> bool:
        return (name.startswith(_REPLICATED) or f"/{AVERAGE}/" in name) and not name.startswith(self._rank_specific)

    def _hold(self, name: str, value: Any, shards: Mapping[Place, torch.Tensor]) -> None:
        self.holdings[name] = Holding(value.dtype, tuple(value.shape), tuple(shards))
        self._shards.update({(name, place): tensor for place, tensor in shards.items()})

    def tensors_of(self, items: list[plan.Item]) -> dict[str, torch.Tensor]:
        return {item.spec.key: self._shards[item.name, item.place] for item in items}

    @property
    def has_deferred(self) -> bool:
        return any(isinstance(value, Deferred) for value in self.others.values())

    @property
    def is_mostly_on_host(self) -> bool:
        return sum(tensor.nbytes * (1 if tensor.is_cpu else -1) for tensor in self._shards.values()) > 0


class Packer:
    """Fills numbered files with tensors as they come, and hands each to ``add_file`` when it is full."""

    def __init__(self, stem: str, first_number: int, add_file: Callable[[str, LiveData], None]) -> None:
        self._stem, self._number, self._add_file = stem, first_number, add_file
        self._tensors: dict[str, torch.Tensor] = {}
        self._bytes = 0

    def add(self, key: str, value: torch.Tensor | Deferred) -> dict[str, Any]:
        """Returns the tensor's reference."""
        tensor = fetched(value)
        if tensor is not value:  # a backend may use its memory again
            tensor = tensor.detach().to("cpu", copy=True)
        if self._bytes + tensor.nbytes > plan.FILE_BYTES:
            self.flush()
        while key in self._tensors:
            key += "~"
        self._tensors[key] = tensor
        self._bytes += tensor.nbytes
        return plan.whole_reference(plan.file_name(self._stem, self._number), _spec(key, tensor))

    def add_state(self, name: str, value: Any) -> dict[str, Any]:
        """Any state, as its tensors and one more that holds its JSON. Returns the reference to that."""
        text = json.dumps(encode(value, self.add, name), allow_nan=False)
        return self.add(f"{name}.json", torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8))

    def flush(self) -> None:
        if self._tensors:
            layout = FileLayout(_spec(key, tensor) for key, tensor in self._tensors.items())
            self._add_file(plan.file_name(self._stem, self._number), LiveData(layout, self._tensors))
            self._tensors, self._bytes = {}, 0
            self._number += 1


def _spec(key: str, tensor: torch.Tensor) -> TensorSpec:
    return TensorSpec(key, tensor.dtype, tuple(tensor.shape))


def on_host(value: Any) -> Any:
    """A copy of any state that a checkpoint can hold, with its tensors on the host."""
    return decode(encode(value, lambda _, tensor: [tensor]), lambda held: held[0].detach().to("cpu", copy=True))
