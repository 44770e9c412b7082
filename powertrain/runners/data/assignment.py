"""How a batch is cut, and which process runs which micro-batch."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple


@functools.lru_cache(maxsize=256)
def micro_batch_sizes(samples: int, micro_batch_size: int | None, processes: int, join_lone: bool) -> tuple[int, ...]:
    """Sizes of the consecutive micro-batches. ``join_lone`` is for BatchNorm, which cannot train on one sample."""
    if micro_batch_size is None:
        count = max(1, min(processes, samples // 2 if join_lone else samples))
        size, larger = divmod(samples, count)
        return (size + 1,) * larger + (size,) * (count - larger)
    count, rest = divmod(samples, micro_batch_size)
    if rest == 1 and count and join_lone:
        return (micro_batch_size,) * (count - 1) + (micro_batch_size + 1,)
    return (micro_batch_size,) * count + ((rest,) if rest else ())


def describe_sizes(sizes: Sequence[int]) -> str:
    runs = [f"{len(list(run))} x {size}" for size, run in itertools.groupby(sorted(sizes, reverse=True))]
    return f"batch {sum(sizes)} = {' + '.join(runs)}"


class Turn(NamedTuple):
    """What a process runs in one round of a step."""

    index: int  # type: ignore[assignment]
    is_filler: bool
    runs_beside_padding: bool


@functools.lru_cache(maxsize=256)
def deal(micro_batches: int, rank: int, processes: int) -> tuple[Turn, ...]:
    """Micro-batches go round the processes, so those that run together are consecutive.

    A process with nothing left for the last round repeats the last micro-batch, which is seldom the largest.
    """
    return tuple(
        Turn(min(first + rank, micro_batches - 1), first + rank >= micro_batches, first + processes > micro_batches)
        for first in range(0, micro_batches, processes)
    )
