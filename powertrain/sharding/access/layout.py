"""How a backend describes the sharding of one weight."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import torch

from powertrain.checkpoints.shards import Shard

# Names a tensor of the run: (weight's name,), (name, "grad"), or (name, optimizer's number, key in its state).
Label = tuple[Any, ...]
IN_FULL_PARAMETERS = "within `with runner.engine.full_parameters():`, which every rank has to enter"


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a weight is spread over the ranks. Its gradient and optimizer state are spread in the same way.

    Attributes:
        name: The weight's.
        kind: Tensors of equal kind and shape have the same elements on a rank, so their shards can be combined.
        take_shard: Gives a copy of this rank's shard of a full tensor.
        all_gather: Gives the full tensor, from this rank's shard and the full shape and dtype. Every rank calls it.
        shape: The full shape, if a shard does not report it as a DTensor does.
        is_full: This rank holds all of it, and other pipeline stages hold none.
        is_absent: This rank holds none of it.
        locate: Gives this rank's shard with its place in the full tensor, or None if it has no such place.
    """

    name: str
    kind: Hashable
    take_shard: Callable[[torch.Tensor], torch.Tensor]
    all_gather: Callable[[Any, torch.Size, torch.dtype], torch.Tensor]
    shape: torch.Size | None = None
    is_full: bool = False
    is_absent: bool = False
    locate: Callable[[Any], list[Shard] | None] = lambda shard: None
