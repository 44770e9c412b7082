"""A run's state as the shards that each rank holds."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from powertrain.checkpoints.codec import Deferred
from powertrain.distributed.collectives import Collectives
from powertrain.errors import ConfigError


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
    def from_shards(
        cls, shards: list[Shard], shape: Sequence[int], dtype: torch.dtype, world: Collectives
    ) -> ShardedValue:
        """For a backend that has no all-gather of its own. ``world`` is ``context.world``."""
        return cls(functools.partial(all_gather_shards, shards, shape, dtype, world), tuple(shape), dtype, shards.copy)


def all_gather_shards(
    shards: list[Shard], shape: Sequence[int], dtype: torch.dtype, world: Collectives
) -> torch.Tensor:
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


def named_leaves(state: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of a nested state dict, under the names that their shards have."""
    if not isinstance(state, (Mapping, list, tuple)):
        yield name, state
        return
    for key, value in state.items() if isinstance(state, Mapping) else enumerate(state):
        yield from named_leaves(value, f"{name}/{key}" if name else str(key))


def local_shards(state: Any, name: str = "") -> Iterator[Shard]:
    """This rank's shards of all tensors in a nested state dict. A tensor that is not sharded is one shard."""
    for path, value in named_leaves(state, name):
        if isinstance(value, ShardedValue):
            yield from (dataclasses.replace(shard, name=path) for shard in value.shards())
        elif isinstance(value, torch.Tensor):
            yield dataclasses.replace(Shard.of_all(value.detach()), name=path)


@torch.no_grad()
def copy_shards(sources: Iterable[Shard], targets: Iterable[Shard]) -> None:
    """Copy each source into the target of the same name and offsets. Nothing is written unless all have one."""
    by_place = {(target.name, target.offsets): target.tensor for target in targets}
    pairs = []
    for source in sources:
        target = by_place.get((source.name, source.offsets))
        if target is None or target.shape != source.tensor.shape:
            raise ConfigError(
                f"This rank holds no shard of {source.name!r} with the shape {tuple(source.tensor.shape)} at "
                f"{source.offsets}. Load the shards that engine.local_shards() lists on this rank."
            )
        pairs.append((target, source.tensor))
    for target, values in pairs:
        target.copy_(values)
