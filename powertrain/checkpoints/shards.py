"""Tensors that are spread over the ranks, as a state dict holds them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from powertrain.checkpoints.codec import Deferred, ShardedDict

__all__ = ["Ranks", "Shard", "ShardedDict", "ShardedValue", "all_gather_shards"]


class Ranks(Protocol):
    """The collectives that checkpoints need. ``distributed.collectives`` has them."""

    rank: int
    size: int

    def any_of(self, flags: list[bool]) -> list[bool]: ...

    def gather_object(self, value: Any) -> list[Any]: ...

    def scatter_object(self, values: Sequence[Any]) -> Any: ...

    def broadcast_object(self, value: Any, source: int = 0) -> Any: ...

    def all_gather_object(self, value: Any, present: bool = True) -> dict[int, Any]: ...

    def broadcast_tensors(self, tensors: Sequence[torch.Tensor], source: int = 0) -> None: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Shard:
    """A rectangular part of a tensor. A rank may hold several of one tensor, and replicas hold the same ones.

    Attributes:
        tensor: The values.
        offsets: Where they start in each dimension of the full tensor.
        global_shape: The shape that ``offsets`` refer to: the full tensor's, or ``(numel,)`` for a flat shard.
        name: Its path in the state dict, such as ``"model/fc.weight"``. ``Engine.local_shards`` fills it in.
    """

    tensor: torch.Tensor
    offsets: tuple[int, ...]
    global_shape: tuple[int, ...]
    name: str = ""

    @classmethod
    def of_all(cls, tensor: torch.Tensor) -> Shard:
        """The one shard that is the full tensor."""
        return cls(tensor, (0,) * tensor.ndim, tuple(tensor.shape))

    def within(self, full: torch.Tensor) -> torch.Tensor:
        """The view of a contiguous full tensor that this shard covers."""
        return _part(full, self.global_shape, self.offsets, self.tensor.shape)


def _part(
    full: torch.Tensor, global_shape: Sequence[int], offsets: Sequence[int], shape: Sequence[int]
) -> torch.Tensor:
    return full.view(global_shape)[tuple(slice(start, start + size) for start, size in zip(offsets, shape))]


@dataclasses.dataclass(eq=False)
class ShardedValue(Deferred):
    """Stands in a state dict for a tensor that is spread over the ranks.

    Attributes:
        fetch: All-gathers the full tensor. Every rank has to call it.
        shape: The full tensor's.
        dtype: The full tensor's.
        shards: Gives this rank's shards, which may be none. It does not communicate.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    shards: Callable[[], list[Shard]]

    @classmethod
    def from_shards(cls, shards: list[Shard], shape: Sequence[int], dtype: torch.dtype, world: Ranks) -> ShardedValue:
        """For a backend that has no all-gather of its own. ``world`` is ``context.world``."""
        return cls(functools.partial(all_gather_shards, shards, shape, dtype, world), tuple(shape), dtype, shards.copy)


def all_gather_shards(shards: list[Shard], shape: Sequence[int], dtype: torch.dtype, world: Ranks) -> torch.Tensor:
    """The full tensor, on the host. The lowest rank that holds a shard broadcasts it."""
    own = {(shard.global_shape, shard.offsets, tuple(shard.tensor.shape)): shard.tensor for shard in shards}
    sources: dict[Any, int] = {}
    for rank, places in world.all_gather_object(list(own)).items():
        for place in places:
            sources.setdefault(place, rank)
    full = torch.zeros(tuple(shape), dtype=dtype, device="cpu")
    for place, source in sources.items():
        part = _part(full, *place)
        if source == world.rank:
            part.copy_(own[place].detach())
        world.broadcast_tensors([part], source)
    return full
