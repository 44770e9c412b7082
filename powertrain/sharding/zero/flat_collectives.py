"""Moves flat shards between the ranks: all-gathers them, or cuts them anew. Every rank has to make each call."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.distributed as dist

from powertrain.distributed.collectives import GroupCollectives


class Span(NamedTuple):
    """A run of a flattened tensor's elements. Those of different ranks do not overlap."""

    start: int = 0
    length: int = 0

    @classmethod
    def even(cls, numel: int, rank: int, world_size: int) -> Span:
        """As ``torch.chunk`` splits: the last ranks get less, or nothing."""
        size = -(-numel // world_size)
        return cls(rank * size, size).overlap(cls(0, numel))

    def overlap(self, other: Span) -> Span:
        start, stop = max(self.start, other.start), min(self.start + self.length, other.start + other.length)
        return Span(start, stop - start) if start < stop else Span()

    def of(self, flat: torch.Tensor, flat_start: int = 0) -> torch.Tensor:
        """Its view of ``flat``, which holds the elements from ``flat_start`` on."""
        return flat.narrow(0, self.start - flat_start if self.length else 0, self.length)


def all_gather_spans(collectives: GroupCollectives, own: Span) -> list[Span]:
    """Each rank's."""
    numbers = torch.tensor(own if own.length else Span(), device="cpu")
    gathered = numbers.repeat(collectives.size, 1)
    dist.all_gather(list(gathered), numbers, collectives.host_group)
    return [Span(*row) for row in gathered.tolist()]


def _as_bytes(flat: torch.Tensor) -> torch.Tensor:
    """No backend takes every dtype."""
    return flat.view(torch.uint8)


@torch.no_grad()
def all_gather_flat(
    collectives: GroupCollectives, spans: list[Span], values: torch.Tensor | None, shape: torch.Size, dtype: torch.dtype
) -> torch.Tensor:
    """The full tensor, on the device.

    Args:
        collectives: Of the ranks that hold it.
        spans: Each one's.
        values: This rank's flat shard. None stands for zeros.
        shape: The full tensor's.
        dtype: The same.
    """
    numel, size, longest = shape.numel(), collectives.size, spans[0].length
    is_even = numel > 0 and all(span == Span.even(numel, rank, size) for rank, span in enumerate(spans))
    full = torch.empty(longest * size if is_even else numel, dtype=dtype, device=collectives.device)
    group, own = collectives.group_for(full), spans[collectives.rank].of(full)
    if values is None:
        own.zero_()
    else:
        own.copy_(values)
    if is_even:
        parts = list(_as_bytes(full).chunk(size))
        dist.all_gather(parts, parts[collectives.rank].clone(), group)
        return (full[:numel].clone() if len(full) > numel else full).view(shape)
    for rank, span in enumerate(spans):
        if span.length:
            dist.broadcast(_as_bytes(span.of(full)), group=group, group_src=rank)
    return full.view(shape)


@torch.no_grad()
def redistribute(collectives: GroupCollectives, values: torch.Tensor, source: Span, target: Span) -> torch.Tensor:
    """This rank's ``target`` of a tensor of which it holds the ``values`` at ``source``. Both are on the host."""
    sources, targets = all_gather_spans(collectives, source), all_gather_spans(collectives, target)
    if sources == targets:
        return values
    sent = [source.overlap(span).of(values, source.start) for span in targets]
    received = [target.overlap(span) for span in sources]
    buffer, width = values.new_empty(target.length), values.itemsize
    dist.all_to_all_single(
        _as_bytes(buffer),
        _as_bytes(torch.cat(sent)),
        [span.length * width for span in received],
        [part.nbytes for part in sent],
        collectives.host_group,
    )
    parts = zip(received, buffer.split([span.length for span in received]))
    return torch.cat([part for _, part in sorted(parts, key=lambda pair: pair[0])])
