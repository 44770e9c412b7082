"""Megatron's four differentiable collectives along one axis of the mesh, and how a weight is sharded over such axes.

In compiled code they are DTensor's redistributions, which the compiler can trace and overlap. Eager code needs an
autograd function of ours. In torch 2.9 to 2.16 DTensor's give wrong second derivatives, mishandle a missing gradient,
and forbid in-place changes of their result. tests/backends/test_torch_tensor_parallel.py shows each.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.nn import functional as F

from powertrain.strategy import shards
from powertrain.strategy.shards import chunk_range

Operation = Callable[[torch.Tensor], torch.Tensor]


class _Collective(torch.autograd.Function):
    """Runs one operation in forward and its conjugate in backward, which is differentiable in turn."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, operation: Operation, conjugate: Operation) -> torch.Tensor:
        ctx.conjugate = conjugate
        ctx.set_materialize_grads(False)
        return operation(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        return None if gradient is None else ctx.conjugate(gradient), None, None


class Axis:
    """The ranks along one tensor-parallel axis. Without a ``mesh`` there is one, and each method is the identity."""

    def __init__(self, mesh: DeviceMesh | None) -> None:
        self.mesh = mesh
        self.size = mesh.size() if mesh else 1
        self.rank = mesh.get_local_rank() if mesh else 0
        self._group = mesh.get_group() if mesh else None

    def copy_to(self, full: torch.Tensor) -> torch.Tensor:
        """The identity, for a tensor that each rank goes on to use in its own way. Backward all-reduces."""
        if self.size == 1:
            return full
        if torch.compiler.is_compiling():
            return DTensor.from_local(full, self.mesh, [Replicate()]).to_local(grad_placements=[Partial()])
        return _Collective.apply(full, lambda tensor: tensor.view_as(tensor), self.all_reduce)

    def all_reduce(self, partial: torch.Tensor) -> torch.Tensor:
        """The sum over the ranks. Backward is the identity."""
        if self.size == 1:
            return partial
        if torch.compiler.is_compiling():
            return self._redistribute(partial, Partial(), Replicate())

        def summed(tensor: torch.Tensor) -> torch.Tensor:
            total = tensor.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(total, group=self._group)
            return total

        return _Collective.apply(partial, summed, self.copy_to)

    def scatter(self, full: torch.Tensor, dim: int = -1) -> torch.Tensor:
        """This rank's chunk of a tensor that all ranks have. Backward all-gathers."""
        if self.size == 1:
            return full
        if torch.compiler.is_compiling():
            return self._redistribute(full, Replicate(), Shard(dim % full.ndim))
        size = full.shape[dim]

        def own_chunk(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.narrow(dim, *chunk_range(size, self.rank, self.size)).contiguous()

        return _Collective.apply(full, own_chunk, lambda gradient: self.all_gather(gradient, size, dim))

    def all_gather(self, chunk: torch.Tensor, size: int, dim: int = -1) -> torch.Tensor:
        """All ranks' chunks, which together have ``size`` along ``dim``. Backward scatters."""
        if self.size == 1:
            return chunk
        if torch.compiler.is_compiling():  # padded, since DTensor takes all chunks to be as long as this rank's
            missing = chunk_range(size, 0, self.size)[1] - chunk.shape[dim]
            padded = F.pad(chunk, (0, 0) * (chunk.ndim - 1 - dim % chunk.ndim) + (0, missing))
            return self._redistribute(padded, Shard(dim % chunk.ndim), Replicate()).narrow(dim, 0, size).contiguous()

        def gathered(tensor: torch.Tensor) -> torch.Tensor:
            shape = list(tensor.shape)
            shape[dim] = size
            full, placements = torch.empty(shape, device="meta"), [Shard(dim % tensor.ndim)]
            sharded = DTensor.from_local(
                tensor.contiguous(), self.mesh, placements, shape=full.shape, stride=full.stride()
            )
            return sharded.full_tensor().contiguous().detach()

        return _Collective.apply(chunk, gathered, lambda gradient: self.scatter(gradient, dim))

    def _redistribute(self, local: torch.Tensor, source: Placement, target: Placement) -> torch.Tensor:
        result = DTensor.from_local(local, self.mesh, [source]).redistribute(self.mesh, [target]).to_local()
        return result.clone()  # so that the model may change it in place; the compiler drops a copy that is not needed


class _Run(NamedTuple):
    """Consecutive indexes along one dimension, in a rank's local tensor and in the full one."""

    local_start: int
    full_start: int
    length: int


@dataclasses.dataclass(frozen=True)
class ShardingSpec:
    """How a weight, and optimizer state of its shape, is sharded over the tensor-parallel ranks.

    Attributes:
        shape: The full one.
        dims: For each axis, the dimension that is sharded along it.
        fused: The first of those dimensions holds this many fused outputs, such as query, key and value. A rank's local
            tensor has a chunk of each.
    """

    shape: torch.Size
    dims: Mapping[Axis, int]
    fused: int = 1

    def _splits(self) -> list[tuple[Axis, int, int]]:
        """Each axis, with its dimension and the number of fused outputs in that."""
        return [(axis, dim, 1 if number else self.fused) for number, (axis, dim) in enumerate(self.dims.items())]

    @property
    def has_empty_shard(self) -> bool:
        return any(not chunk_range(self.shape[dim], axis.size - 1, axis.size)[1] for axis, dim in self.dims.items())

    def take_shard(self, full: torch.Tensor) -> torch.Tensor:
        """A copy of this rank's part."""
        return self.view_shard(full).clone(memory_format=torch.contiguous_format)

    def view_shard(self, full: torch.Tensor, ranks: Mapping[Axis, int] | None = None) -> torch.Tensor:
        """This rank's part, or that of the one at ``ranks``. It is a view, unless it joins chunks of fused outputs."""
        for axis, dim, fused in self._splits():
            outputs = full.unflatten(dim, (fused, full.shape[dim] // fused))
            rank = ranks[axis] if ranks else axis.rank
            own = outputs.narrow(dim + 1, *chunk_range(outputs.shape[dim + 1], rank, axis.size))
            full = own.flatten(dim, dim + 1)
        return full

    def all_gather(self, local: torch.Tensor) -> torch.Tensor:
        """The full tensor. Gradients flow back."""
        for axis, dim, fused in self._splits():
            outputs = local.unflatten(dim, (fused, local.shape[dim] // fused))
            local = axis.all_gather(outputs, self.shape[dim] // fused, dim + 1).flatten(dim, dim + 1)
        return local

    def locate(self, shard: shards.Shard, ranks: Mapping[Axis, int] | None = None) -> list[shards.Shard]:
        """Turn a shard of a local tensor, such as FSDP's, into views with offsets in the full tensor.

        Args:
            shard: Its offsets refer to the local tensor.
            ranks: Along each axis, of the rank that holds that, if it is not this one.
        """
        runs = [[_Run(0, 0, size)] for size in self.shape]
        for axis, dim, fused in self._splits():
            size = self.shape[dim] // fused
            start, length = chunk_range(size, ranks[axis] if ranks else axis.rank, axis.size)
            runs[dim] = [_Run(output * length, output * size + start, length) for output in range(fused)]
        located = []
        for box in itertools.product(*runs):
            view, offsets = shard.tensor, []
            for dim, (run, offset) in enumerate(zip(box, shard.offsets)):
                start = max(run.local_start - offset, 0)
                stop = max(run.local_start - offset + run.length, 0)
                view = view[(slice(None),) * dim + (slice(start, stop),)]
                offsets.append(run.full_start + offset + start - run.local_start)
            if view.numel():
                located.append(shards.Shard(view, tuple(offsets), tuple(self.shape)))
        return located
