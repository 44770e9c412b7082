"""A run's state as the shards that each rank holds."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from powertrain.checkpoints.shards import Shard, ShardedValue, all_gather_shards
from powertrain.errors import ConfigError

__all__ = ["Shard", "ShardedValue", "all_gather_shards", "chunk_range", "copy_shards", "local_shards", "named_leaves"]


def chunk_range(size: int, index: int, count: int) -> tuple[int, int]:
    """The start and length of one of ``count`` chunks. As in DTensor, the last ones may be short or empty."""
    length = -(-size // count)
    start = min(index * length, size)
    return start, min(length, size - start)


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
