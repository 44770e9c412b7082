"""Sums gradients in the order of their micro-batches, so that the bits do not depend on which rank computed which.

Micro-batches go round the ranks, so a round's are in the order of the ranks. Each rank owns a chunk of every sum, gets
that chunk of the round's gradients by an all-to-all, and adds them one by one. That is one device's accumulation.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

from powertrain.distributed.collectives.buckets import into_buckets

Bucket = tuple[nn.Parameter, ...]


class OrderedSum:
    """The sums of one step. Every rank makes the same calls, with the same parameters.

    Args:
        collectives: Of the data-parallel ranks.
        chunk_count: Into how many chunks a gradient is cut. A rank owns the chunk ``rank % chunk_count``.
        by_rows: Cut the first dimension, as FSDP does, and not the flattened tensor.
    """

    def __init__(self, collectives: Any, chunk_count: int, by_rows: bool) -> None:
        self._collectives, self._chunk_count, self._by_rows = collectives, chunk_count, by_rows
        self._totals: dict[Bucket, torch.Tensor] = {}  # this rank's chunks, end to end
        self._held: dict[Bucket, list[torch.Tensor]] = {}  # this rank's gradients, until its part of a round is done
        self._used: set[nn.Parameter] = set()
        self._finish_last: Callable[[], None] | None = None

    def _chunk_size(self, parameter: nn.Parameter) -> int:
        rows = len(parameter) if self._by_rows else parameter.numel()
        return -(-rows // self._chunk_count) * (parameter.numel() // rows)

    @torch.no_grad()
    def add(
        self,
        parameters: Sequence[nn.Parameter],
        take: Callable[[nn.Parameter], torch.Tensor | None],
        round_sizes: Sequence[int] = (),
    ) -> None:
        """Add one of this rank's micro-batches.

        Args:
            parameters: Those whose gradients to add.
            take: Gives up this rank's full gradient of a parameter, if it has one.
            round_sizes: How many micro-batches each rank has in this round, if not one.
        """
        if self._collectives.size == 1:
            for parameter in parameters:
                if (gradient := take(parameter)) is not None:
                    self._add_own(parameter, gradient)
            return
        sizes = list(round_sizes) or [1] * self._collectives.size
        for bucket in map(tuple, into_buckets(parameters)):
            held = self._held.setdefault(bucket, [])
            held.append(torch.cat([self._in_chunks(parameter, take(parameter)) for parameter in bucket], dim=1))
            if len(held) == sizes[self._collectives.rank]:
                del self._held[bucket]
                self._exchange(bucket, held[0] if len(held) == 1 else torch.stack(held, dim=1).flatten(0, 1), sizes)

    def _add_own(self, parameter: nn.Parameter, gradient: torch.Tensor) -> None:
        self._used.add(parameter)
        if (total := self._totals.get((parameter,))) is None:
            self._totals[parameter,] = gradient.reshape(-1) + 0.0  # as a sum from zero, which has no -0.0
        else:
            total += gradient.reshape(-1)

    def _in_chunks(self, parameter: nn.Parameter, gradient: torch.Tensor | None) -> torch.Tensor:
        shape = self._chunk_count, self._chunk_size(parameter)
        if gradient is None:
            return torch.zeros((), dtype=parameter.dtype, device=self._collectives.device).expand(shape)
        self._used.add(parameter)
        flat, padding = gradient.reshape(-1), shape[0] * shape[1] - gradient.numel()
        return (F.pad(flat, (0, padding)) if padding else flat).view(shape)

    def _exchange(self, bucket: Bucket, chunks: torch.Tensor, sizes: list[int]) -> None:
        """One exchange stays in flight, beside whatever is computed next."""
        self._wait()
        if (copies := self._collectives.size // self._chunk_count) > 1:
            chunks = chunks.repeat(copies, 1)
        received, sent = chunks.new_empty(sum(sizes), chunks.shape[1]), [sizes[self._collectives.rank]] * len(sizes)
        group = self._collectives.group_for(chunks)
        request: Any = dist.all_to_all_single(received, chunks, sizes, sent, group, async_op=True)

        def finish() -> None:
            request.wait()
            if bucket not in self._totals:
                self._totals[bucket] = torch.zeros_like(received[0])
            for part in received:
                self._totals[bucket] += part

        self._finish_last = finish

    def _wait(self) -> None:
        finish, self._finish_last = self._finish_last, None
        if finish:
            finish()

    def _finished(self, parameters: Sequence[nn.Parameter]) -> set[nn.Parameter]:
        """Those of the parameters that have had a gradient on any rank."""
        self._wait()
        flags = self._collectives.any_of([parameter in self._used for parameter in parameters]) if parameters else []
        return {parameter for parameter, is_used in zip(parameters, flags) if is_used}

    @torch.no_grad()
    def own_chunks(self, parameters: Sequence[nn.Parameter]) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
        """After the last round: this rank's chunk of each sum that there is, flat and with its padding."""
        used = self._finished(parameters)
        for bucket, total in self._totals.items():
            for parameter, chunk in zip(bucket, total.split(list(map(self._chunk_size, bucket)))):
                if parameter in used:
                    yield parameter, chunk

    @torch.no_grad()
    def all_gathered(self, parameters: Sequence[nn.Parameter]) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
        """After the last round: each sum that there is, in full and in memory of its own."""
        used, size = self._finished(parameters), self._collectives.size
        for bucket in list(self._totals):
            total = self._totals.pop(bucket)
            if size == 1:
                yield bucket[0], total.view(bucket[0].shape)
                continue
            chunks = total.new_empty(size, len(total))
            dist.all_gather(list(chunks), total, self._collectives.group_for(total))
            for parameter, own in zip(bucket, chunks.split(list(map(self._chunk_size, bucket)), dim=1)):
                if parameter in used:  # a copy, since a kernel's bits may depend on the alignment
                    flat = own.clone(memory_format=torch.contiguous_format).view(-1)
                    yield parameter, flat[: parameter.numel()].view(parameter.shape)
