"""Converts between full tensors, FSDP's DTensors, and local shards."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate

from powertrain.batches import map_tensors
from powertrain.checkpoints.codec import Deferred
from powertrain.checkpoints.pages import drop_file_pages
from powertrain.compute.gradients import outside_inference_mode
from powertrain.compute.placeholders import unguarded
from powertrain.strategy import Shard, ShardedValue


def _on_mesh_device(tensor: Any) -> DTensor:
    """An offloaded shard lies on the host, where NCCL cannot reach it."""
    device_type = tensor.device_mesh.device_type
    return tensor if tensor.device.type == device_type else tensor.to(device_type)


def full_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """All-gather a DTensor, which every rank has to do. A plain tensor comes back as it is."""
    with unguarded(), outside_inference_mode():  # in it, torch 2.9 cannot all-gather a parameter
        return _on_mesh_device(tensor).full_tensor() if isinstance(tensor, DTensor) else tensor


class AllGather(torch.autograd.Function):
    """``full_tensor`` with a reduce-scatter as its backward, which a rank without a gradient joins with zeros."""

    @staticmethod
    def forward(ctx: Any, shard: DTensor, on_backward: Callable[[bool], None]) -> torch.Tensor:
        ctx.shard, ctx.on_backward = shard, on_backward
        ctx.set_materialize_grads(False)
        return full_tensor(shard).clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor, None]:
        shard, mesh = ctx.shard, ctx.shard.device_mesh
        ctx.on_backward(gradient is not None)
        if gradient is None:
            gradient = torch.zeros(shard.shape, dtype=shard.dtype, device=mesh.device_type)
        partial = DTensor.from_local(gradient.contiguous() / mesh.size(), mesh, [Partial()] * mesh.ndim)
        return partial.redistribute(mesh, shard.placements).to(shard.device), None


def _box(tensor: DTensor) -> tuple[slice, ...]:
    """Where this rank's shard lies in the full tensor. As with ``torch.chunk``, the last ranks get less, or nothing."""
    mesh, box = tensor.device_mesh, [slice(0, size) for size in tensor.shape]
    for placement, count, index in zip(tensor.placements, mesh.shape, mesh.get_coordinate() or ()):
        if placement.is_shard():
            dim: int = placement.dim  # type: ignore[attr-defined]
            start, stop = box[dim].start, box[dim].stop
            rows = -(-(stop - start) // count)
            box[dim] = slice(min(start + index * rows, stop), min(start + (index + 1) * rows, stop))
    return tuple(box)


@torch.no_grad()
def shard_like(full: torch.Tensor, parameter: DTensor) -> torch.Tensor:
    """A copy of ``full``, which every rank has, sharded as ``parameter`` is. It is replicated if its shape is another.

    Only this rank's slice is read. ``distribute_tensor`` would move all of it to the device first.
    """
    mesh = parameter.device_mesh
    with unguarded():
        if full.shape != parameter.shape:
            copy = full.detach().to(mesh.device_type, copy=True, memory_format=torch.contiguous_format)
            return DTensor.from_local(copy, mesh, [Replicate()] * mesh.ndim).to(parameter.device)
        shard: Any = torch.empty_like(parameter, dtype=full.dtype)
        own = full.detach()[_box(parameter)]
    shard.to_local().copy_(own)
    drop_file_pages(own)
    return shard


@torch.no_grad()
def write_back(shard: torch.Tensor, full: torch.Tensor) -> None:
    """Copy this rank's part of ``full`` into ``shard``; all of it, if that is a plain tensor."""
    shard.copy_(shard_like(full, shard) if isinstance(shard, DTensor) else full)


def is_partial(value: Any) -> bool:
    """Whether it is a DTensor whose reduction is still pending, such as a norm. No rank holds any of its values."""
    return isinstance(value, DTensor) and any(placement.is_partial() for placement in value.placements)


def without_partial(tensor: DTensor) -> torch.Tensor:
    """Make the pending all-reduce, which every rank has to do."""
    placements = [Replicate() if placement.is_partial() else placement for placement in tensor.placements]
    return _on_mesh_device(tensor).redistribute(placements=placements).to(tensor.device)


@torch.no_grad()
def local_shards(tensor: Any) -> list[Shard]:
    """This rank's shard of a DTensor, on the same memory. The list is empty if the rank holds no element."""
    with unguarded():
        local, shape, box = tensor.to_local().detach(), tuple(tensor.shape), _box(tensor)
    return [Shard(local, tuple(side.start for side in box), shape)] if local.numel() else []


def locate(tensor: torch.Tensor) -> list[Shard] | None:
    """``local_shards`` for any tensor. None if its values are still to be summed over the ranks."""
    if not isinstance(tensor, DTensor):
        return [Shard.of_all(tensor)]
    return None if is_partial(tensor) else local_shards(tensor)


def as_sharded_values(state: Any) -> Any:
    """A nested state dict with a ``ShardedValue`` for each DTensor. Tied weights share one."""
    values: dict[int, ShardedValue] = {}

    def replace(tensor: torch.Tensor) -> Any:
        if not isinstance(tensor, DTensor):
            return tensor
        if is_partial(tensor):  # one that the optimizer keeps elsewhere than in a parameter's state
            return Deferred(functools.partial(full_tensor, tensor))
        if id(tensor) not in values:
            fetch, shards = functools.partial(full_tensor, tensor), functools.partial(local_shards, tensor)
            values[id(tensor)] = ShardedValue(fetch, tuple(tensor.shape), tensor.dtype, shards)
        return values[id(tensor)]

    return map_tensors(state, replace)
