"""Converts between full tensors, the DTensors of a one-dimensional device mesh, and local shards."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_tensor

from powertrain.batches import map_tensors
from powertrain.checkpoints.pages import drop_file_pages
from powertrain.compute.placeholders import unguarded
from powertrain.strategy import Shard, ShardedValue


def _on_mesh_device(tensor: Any) -> DTensor:
    """An offloaded shard lies on the host, where NCCL cannot reach it."""
    device_type = tensor.device_mesh.device_type
    return tensor if tensor.device.type == device_type else tensor.to(device_type)


@torch.no_grad()
def full_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """All-gather a DTensor, which every rank has to do. A plain tensor comes back as it is."""
    with unguarded():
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
        partial = DTensor.from_local(gradient.contiguous() / mesh.size(), mesh, [Partial()])
        return partial.redistribute(mesh, shard.placements).to(shard.device), None


def shard_like(full: torch.Tensor, parameter: DTensor) -> torch.Tensor:
    """``full``, which every rank has, sharded as ``parameter`` is. It is replicated if its shape is another."""
    placements = parameter.placements if full.shape == parameter.shape else [Replicate()]
    shard = distribute_tensor(full.detach().contiguous(), parameter.device_mesh, placements, src_data_rank=None)
    copy = shard.to(parameter.device, copy=True)  # it may be a view of the full tensor, or of a checkpoint's file
    drop_file_pages(full)
    return copy


@torch.no_grad()
def write_back(shard: torch.Tensor, full: torch.Tensor) -> None:
    """Copy this rank's part of ``full`` into ``shard``; all of it, if that is a plain tensor."""
    shard.copy_(shard_like(full, shard) if isinstance(shard, DTensor) else full)


def without_partial(tensor: torch.Tensor) -> torch.Tensor:
    """All-reduce a DTensor whose reduction is still pending, such as a norm. Anything else comes back as it is."""
    if not isinstance(tensor, DTensor) or not tensor.placements[0].is_partial():
        return tensor
    return _on_mesh_device(tensor).redistribute(placements=[Replicate()]).to(tensor.device)


@torch.no_grad()
def local_shards(tensor: Any) -> list[Shard]:
    """This rank's shard of a DTensor, on the same memory. The list is empty if the rank holds no element."""
    (placement,), mesh = tensor.placements, tensor.device_mesh
    with unguarded():
        local, shape = tensor.to_local().detach(), tuple(tensor.shape)
    offsets = [0] * len(shape)
    if placement.is_shard():  # as torch.chunk splits: the last ranks get fewer rows, or none
        rows = -(-shape[placement.dim] // mesh.size())
        offsets[placement.dim] = rows * mesh.get_local_rank()
    return [Shard(local, tuple(offsets), shape)] if local.numel() else []


def as_sharded_values(state: Any) -> Any:
    """A nested state dict with a ``ShardedValue`` for each DTensor. Tied weights share one."""
    values: dict[int, ShardedValue] = {}

    def replace(tensor: torch.Tensor) -> Any:
        if not isinstance(tensor, DTensor):
            return tensor
        if id(tensor) not in values:
            fetch, shards = functools.partial(full_tensor, tensor), functools.partial(local_shards, tensor)
            values[id(tensor)] = ShardedValue(fetch, tuple(tensor.shape), tensor.dtype, shards)
        return values[id(tensor)]

    return map_tensors(state, replace)
