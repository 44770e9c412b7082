"""Finds out whether all ranks have the same values, by one all-reduce whose size is the same for any world size."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from powertrain.distributed.collectives import GroupCollectives


def hash_of(value: Any) -> int:
    """A hash of the value's ``repr``, which is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest(), "little")


def ranges_over_ranks(numbers: Sequence[int], world: GroupCollectives) -> list[tuple[int, int]]:
    """The least and the greatest of each number. Every rank calls this with as many, outside lockstep."""
    if not numbers:
        return []
    both = torch.tensor([(-number, number) for number in numbers], dtype=torch.int64, device="cpu")
    dist.all_reduce(both, dist.ReduceOp.MAX, world.host_group)
    return [(-least, greatest) for least, greatest in both.tolist()]


def is_same_on_all_ranks(value: Any, world: GroupCollectives) -> bool:
    ((least, greatest),) = ranges_over_ranks([hash_of(value)], world)
    return least == greatest
