"""Runs ``torch.optim.Muon`` on full matrices, while the ranks hold shards of them.

The ranks that share a model take one matrix each. A rank receives all shards of its matrix, with the gradient and the
momentum, runs torch's own update, and sends the shards back. So the update has the bits of one device's, each matrix
is orthogonalized once, and no rank holds more than one in full.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from powertrain.checkpoints.optimizers import with_inner
from powertrain.compat.optimizers import wrapping_muon_update
from powertrain.errors import UnsupportedError
from powertrain.sharding.access.layout import Layout
from powertrain.sharding.access.sharded_tensors import Sharded
from powertrain.sharding.access.user_view import UserView
from powertrain.sharding.optimizer_check import communicates_in_step
from powertrain.strategy import Context, Shard
from powertrain.strategy.shards import chunk_range

# From a weight's name and a rank of the group: that rank's shards, in the order of ``Layout.locate``, without values.
ShardsOfRank = Callable[[str, int], list[Shard]]
_ByRank = Sequence[Sequence[torch.Tensor]]
_USE_TORCHS = "Use torch.optim.Muon, or --engine=ddp."


def _optimizers(context: Context) -> Iterator[Optimizer]:
    return (inner for outer in context.workload.optimizers.values() for inner in with_inner(outer))


def uses_muon(context: Context) -> bool:
    """Whether any of the run's optimizers is torch's Muon."""
    return any(isinstance(optimizer, torch.optim.Muon) for optimizer in _optimizers(context))


def check_other_muons(context: Context, is_tensor_parallel: bool) -> None:
    """Before sharding. Another library's Muon would step the shards themselves, which only FSDP's DTensors allow."""
    for optimizer in _optimizers(context):
        kind = type(optimizer)
        is_torchs = any(isinstance(inner, torch.optim.Muon) for inner in with_inner(optimizer))
        if is_torchs or not any("muon" in one.__name__.lower() for one in kind.__mro__):
            continue
        refusal = f"The engine {context.name!r} cannot serve {kind.__module__}.{kind.__name__}"
        if is_tensor_parallel:
            raise UnsupportedError(f"{refusal}: it needs full matrices, and tensor parallel shards them. {_USE_TORCHS}")
        if communicates_in_step(optimizer, context.device):
            raise UnsupportedError(f"{refusal}: it deals full matrices out to the ranks by itself. {_USE_TORCHS}")
        context.placement.notes.append(
            f"{kind.__name__} runs on shards, where its bf16 arithmetic rounds otherwise than on one device. "
            f"{_USE_TORCHS}"
        )


def row_shard(shape: Sequence[int], index: int, count: int) -> Shard:
    """The rows of a matrix that FSDP gives to one of ``count`` ranks, without values."""
    start, length = chunk_range(shape[0], index, count)
    return Shard(torch.empty((length, *shape[1:]), device="meta"), (start, 0), tuple(shape))


class _Matrix(NamedTuple):
    layout: Layout
    shape: torch.Size  # the full one
    tensors: tuple[torch.Tensor, ...]  # this rank's shards of the weight, the gradient and the momentum


class ShardedMuon:
    """Serves each Muon's step until the engine closes, whoever calls it.

    Args:
        context: The strategy's.
        view: The strategy's, once it is installed.
        group: The process group of the ranks that together hold one copy of each matrix.
        shards_of_rank: Says where their shards lie.
    """

    def __init__(self, context: Context, view: UserView, group: Any, shards_of_rank: ShardsOfRank) -> None:
        self._device, self._group = context.device, group
        self._rank, self._size = dist.get_rank(group), dist.get_world_size(group)
        self._shards_of_rank = functools.cache(shards_of_rank)
        self._layouts = {view.parameters[name]: layout for name, layout in view.layouts.items() if not layout.is_full}
        context.cleanup.enter_context(wrapping_muon_update(self._update))

    def _update(self, update: Callable[..., None], *lists: list[torch.Tensor], **settings: Any) -> None:
        """In place of torch's ``update`` of one parameter group, from its weights, gradients and momenta."""
        by_dtypes = collections.defaultdict(list)
        for tensors in zip(*lists):
            weight = tensors[0]
            # Within the user's events, a shard acts as the full tensor by itself.
            if isinstance(weight, Sharded) or (layout := self._layouts.get(weight)) is None:
                update(*([tensor] for tensor in tensors), **settings)
            else:
                matrix = _Matrix(layout, layout.shape or weight.shape, tensors)
                by_dtypes[tuple(tensor.dtype for tensor in tensors)].append(matrix)
        for matrices in by_dtypes.values():
            matrices.sort(key=lambda matrix: matrix.shape.numel())  # so that the ranks have about the same work
            for start in range(0, len(matrices), self._size):
                self._update_one_each(matrices[start : start + self._size], functools.partial(update, **settings))

    def _update_one_each(self, matrices: list[_Matrix], update: Callable[..., None]) -> None:
        """Rank ``i`` of the group updates ``matrices[i]``. The last ranks may have none."""
        own = matrices[self._rank] if self._rank < len(matrices) else None
        full, exchanges = [], []
        for index, like in enumerate(matrices[0].tensors):
            full.append(torch.empty(own.shape if own else (0,), dtype=like.dtype, device=self._device))
            local = [[shard.tensor for shard in m.layout.locate(m.tensors[index]) or ()] for m in matrices]
            local += [[]] * (self._size - len(matrices))
            within_full = [
                [shard.within(full[index]) for shard in self._shards_of_rank(own.layout.name, rank)] if own else []
                for rank in range(self._size)
            ]
            self._all_to_all(local, within_full, like.dtype)
            exchanges.append((within_full, local, like.dtype))
        if own:
            update(*([tensor] for tensor in full))
        of_weight, _, of_momentum = exchanges
        self._all_to_all(*of_weight)
        self._all_to_all(*of_momentum)

    def _all_to_all(self, sources: _ByRank, targets: _ByRank, dtype: torch.dtype) -> None:
        """Send ``sources[rank]`` to each rank, and copy what that rank sends into ``targets[rank]``."""
        sent_sizes, received_sizes = ([sum(t.numel() for t in own) for own in side] for side in (sources, targets))
        sent = torch.empty(sum(sent_sizes), dtype=dtype, device=self._device)
        received = torch.empty(sum(received_sizes), dtype=dtype, device=self._device)
        for source, place in _with_places(sources, sent):
            place.copy_(source)
        dist.all_to_all_single(received, sent, received_sizes, sent_sizes, self._group)
        for target, place in _with_places(targets, received):
            target.copy_(place)


def _with_places(by_rank: _ByRank, flat: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each tensor, with the part of ``flat`` that it travels in."""
    start = 0
    for tensor in (tensor for own in by_rank for tensor in own):
        yield tensor, flat[start : start + tensor.numel()].view(tensor.shape)
        start += tensor.numel()
