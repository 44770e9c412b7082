"""Tells every rank what the optimizer state of each parameter is made of, without its large tensors."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import pickle
from typing import Any

import torch
import torch.distributed as dist

from powertrain.compat.dispatch import tree_map_only
from powertrain.distributed.collectives import GroupCollectives
from powertrain.sharding.zero.flat_shards import is_elementwise_state

_SIZE_BITS = 40


@dataclasses.dataclass
class Elementwise:
    """A tensor with a value for each element of the parameter. ``dtype`` is None for the parameter's own."""

    dtype: torch.dtype | None


@dataclasses.dataclass
class Unsplit:
    """A tensor of another shape, such as a preconditioner. A rank that has state for the parameter has all of it."""

    shape: torch.Size
    dtype: torch.dtype


@dataclasses.dataclass
class Number:
    """A tensor of one element, such as a step count. It is several times faster to pickle as a Python number."""

    value: Any
    dtype: torch.dtype
    is_on_host: bool

    def tensor(self, device: torch.device) -> torch.Tensor:
        return torch.tensor(self.value, dtype=self.dtype, device="cpu" if self.is_on_host else device)


def outline_of(master: torch.Tensor, state: dict[str, Any]) -> dict[str, Any]:
    """A master's state, with one of the classes above in place of each tensor."""

    def describe(tensor: torch.Tensor) -> Unsplit | Number:
        if tensor.numel() == 1:
            return Number(tensor.tolist(), tensor.dtype, tensor.is_cpu)
        return Unsplit(tensor.shape, tensor.dtype)

    return {
        key: Elementwise(None if value.is_floating_point() else value.dtype)
        if is_elementwise_state(master, key, value)
        else tree_map_only(torch.Tensor, describe, value)
        for key, value in state.items()
    }


def merge_outlines(collectives: GroupCollectives, own: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For each position, the outline of the lowest rank that has one. Every rank calls this, with as many.

    It takes two all-reduces whose sizes do not depend on the world size, as that of an all-gather would.
    """
    all_reduce = functools.partial(dist.all_reduce, group=collectives.host_group)
    pickles = [pickle.dumps(outline) if outline else b"" for outline in own]
    claims = [(collectives.rank if data else collectives.size) << _SIZE_BITS | len(data) for data in pickles]
    lowest = torch.tensor(claims, dtype=torch.int64, device="cpu")
    all_reduce(lowest, dist.ReduceOp.MIN)
    winners = lowest.tolist()
    sizes = [claim % 2**_SIZE_BITS for claim in winners]
    joined = bytearray().join(
        data if claim == winner else bytes(size) for data, claim, winner, size in zip(pickles, claims, winners, sizes)
    )
    if joined:
        all_reduce(torch.frombuffer(joined, dtype=torch.uint8))
    ends = itertools.accumulate(sizes)
    return [pickle.loads(joined[end - size : end]) if size else {} for end, size in zip(ends, sizes)]
