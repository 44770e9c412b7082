"""All-reduces and all-gathers of one tensor, and their gradients."""

from __future__ import annotations

import math
import weakref
from typing import Any, Literal

import torch
import torch.distributed as dist

from powertrain.distributed.collectives.header import MOST_FOR_ONE_HOP

Op = Literal["sum", "mean", "min", "max"]
_FEW_BYTES = 2**20  # of all ranks together
_OPS = {
    "sum": (dist.ReduceOp.SUM, torch.sum),
    "min": (dist.ReduceOp.MIN, torch.amin),
    "max": (dist.ReduceOp.MAX, torch.amax),
}


def _is_latency_bound(size_in_bytes: int, group: Any) -> bool:
    size = dist.get_world_size(group)
    return dist.get_backend(group) == "gloo" and size <= MOST_FOR_ONE_HOP and size_in_bytes * size <= _FEW_BYTES


def all_reduce_small(tensor: torch.Tensor, group: Any, op: str = "sum") -> torch.Tensor:
    """An all-reduce that may overwrite ``tensor``. For a few numbers, gloo's takes three times as long as this."""
    across_ranks, locally = _OPS[op]
    if not _is_latency_bound(tensor.nbytes, group):
        dist.all_reduce(tensor, across_ranks, group)
        return tensor
    # Not an all-gather, with which users' collectives begin: if a rank skipped one, gloo would pair the two and abort.
    copies = tensor.expand(dist.get_world_size(group), *tensor.shape).contiguous()
    parts = torch.empty_like(copies)
    dist.all_to_all_single(parts, copies, group=group)
    return locally(parts, 0)  # type: ignore[operator]


def reduce_rows(rows: torch.Tensor, op: Op) -> torch.Tensor:
    """What an all-reduce has to give, from all the ranks' tensors stacked."""
    return rows.sum(0) / len(rows) if op == "mean" else _OPS[op][1](rows, 0)  # type: ignore[operator]


def padded_all_gather(tensor: torch.Tensor, rows: list[int], group: Any) -> torch.Tensor:
    """The ranks' tensors concatenated, where each has as many rows as ``rows`` says."""
    padded = tensor.new_zeros(max(rows), *tensor.shape[1:])
    padded[: len(tensor)] = tensor
    parts = [torch.empty_like(padded) for _ in rows]
    if padded.numel():  # as bytes, since no backend takes every type
        as_bytes = [part.view(-1).view(torch.uint8) for part in (padded, *parts)]
        dist.all_gather(as_bytes[1:], as_bytes[0], group)
    return torch.cat([part[:count] for part, count in zip(parts, rows)])


class DummyEdge(torch.autograd.Function):
    """A zero that leads backward to a tensor, and brings it no gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        return torch.zeros((), device=device)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None]:
        return None, None


class AllGather(torch.autograd.Function):
    """Each rank's loss depends on all rows, so a row's gradient is the sum over the ranks.

    Its node is in ``pending`` until backward has reached it.
    """

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, rows: list[int], group: Any, pending: weakref.WeakSet[Any]) -> Any:
        ctx.rows, ctx.group, ctx.pending = rows, group, pending
        pending.add(ctx)
        return padded_all_gather(tensor, rows, group)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        ctx.pending.discard(ctx)
        return total.split(ctx.rows)[dist.get_rank(ctx.group)], None, None, None


class AllReduce(torch.autograd.Function):
    """The sum, minimum or maximum of float32, float64 or int64 tensors. Ranks that tie share the gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, op: str, counts: bool, group: Any, pending: Any) -> torch.Tensor:
        ctx.op, ctx.counts, ctx.group, ctx.pending = op, counts, group, pending
        if ctx.needs_input_grad[0]:
            pending.add(ctx)
        values = tensor.clone(memory_format=torch.contiguous_format)
        if not counts:
            values.fill_(_neutral(op, values.dtype))
        if op == "sum" or not values.is_floating_point():
            return all_reduce_small(values, group, op)
        # A backend's minimum and maximum may drop a NaN, so a flag for it goes along.
        is_nan, sign = values.isnan(), 1 if op == "max" else -1
        both = torch.stack([values.masked_fill_(is_nan, 0), sign * is_nan.to(values.dtype)])
        extreme, has_nan = all_reduce_small(both, group, op)
        result = extreme.masked_fill(has_nan != 0, math.nan)
        ctx.is_chosen = (tensor == result) & counts
        return result

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None, None]:
        if ctx.op == "sum":
            total = gradient.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(total, group=ctx.group)
            own = total if ctx.counts else total.zero_()
        else:
            both = torch.stack([gradient, ctx.is_chosen.to(gradient.dtype)])
            dist.all_reduce(both, group=ctx.group)
            own = both[0] / both[1] * ctx.is_chosen
        ctx.pending.discard(ctx)
        return own, None, None, None, None


def _neutral(op: str, dtype: torch.dtype) -> float:
    if op == "sum":
        return 0
    if dtype.is_floating_point:
        return math.inf if op == "min" else -math.inf
    return torch.iinfo(dtype).max if op == "min" else torch.iinfo(dtype).min


def all_reduce(tensor: torch.Tensor, op: str, counts: bool, group: Any, pending: weakref.WeakSet[Any]) -> torch.Tensor:
    """``AllReduce`` for a tensor of any type. The result has the type that ``reduce_rows`` would give it."""
    if tensor.is_complex():
        return torch.view_as_complex(all_reduce(torch.view_as_real(tensor.resolve_conj()), op, counts, group, pending))
    dtype = tensor.new_empty(0).sum().dtype if op == "sum" else tensor.dtype  # autocast may widen a sum
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.int64
    return AllReduce.apply(tensor.to(wide), op, counts, group, pending).to(dtype)
