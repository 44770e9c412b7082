"""Cuts tensors along an axis of the mesh and puts them together, with gradients."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

Move = Callable[[torch.Tensor], torch.Tensor]


def span(size: int, place: int, count: int) -> tuple[int, int]:
    """The start and length of a part, as DTensor cuts."""
    length = -(-size // count)
    start = min(place * length, size)
    return start, min(length, size - start)


class _Paired(torch.autograd.Function):
    """A collective, with its dual in backward. DTensor's own fail where there is no gradient (2.13)."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, there: Move, back: Move) -> torch.Tensor:
        ctx.back = back
        ctx.set_materialize_grads(False)
        return there(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        return None if gradient is None else ctx.back(gradient), None, None


class Axis:
    def __init__(self, mesh: DeviceMesh | None) -> None:
        self.mesh = mesh
        self.size, self.place = (mesh.size(), mesh.get_local_rank()) if mesh else (1, 0)
        self._group = mesh.get_group() if mesh else None

    def fan_out(self, whole: torch.Tensor) -> torch.Tensor:
        """For a tensor that each process uses in its own way, so that its gradient is the sum of theirs."""
        return whole if self.size == 1 else _Paired.apply(whole, lambda tensor: tensor.view_as(tensor), self.add_up)

    def add_up(self, part: torch.Tensor) -> torch.Tensor:
        def total(tensor: torch.Tensor) -> torch.Tensor:
            dist.all_reduce(tensor := tensor.clone(memory_format=torch.contiguous_format), group=self._group)
            return tensor

        return part if self.size == 1 else _Paired.apply(part, total, self.fan_out)

    def split(self, whole: torch.Tensor, dimension: int = -1) -> torch.Tensor:
        size = whole.shape[dimension]

        def own(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.narrow(dimension, *span(size, self.place, self.size)).contiguous()

        return whole if self.size == 1 else _Paired.apply(whole, own, lambda part: self.join(part, size, dimension))

    def join(self, part: torch.Tensor, size: int, dimension: int = -1) -> torch.Tensor:
        def whole(tensor: torch.Tensor) -> torch.Tensor:
            shape = list(tensor.shape)
            shape[dimension] = size
            like, cut = torch.empty(shape, device="meta"), [Shard(dimension % tensor.ndim)]
            spread = DTensor.from_local(tensor.contiguous(), self.mesh, cut, shape=like.shape, stride=like.stride())
            return spread.full_tensor().contiguous().detach()

        return part if self.size == 1 else _Paired.apply(part, whole, lambda tensor: self.split(tensor, dimension))


@dataclasses.dataclass(frozen=True)
class Cut:
    """How a weight, and state of its shape, is spread over the tensor peers."""

    shape: torch.Size
    dimensions: Mapping[Axis, int]
    parts: int = 1  # fused along the first of those dimensions

    @property
    def leaves_one_empty(self) -> bool:
        return any(not span(self.shape[along], axis.size - 1, axis.size)[1] for axis, along in self.dimensions.items())

    def take(self, whole: torch.Tensor) -> torch.Tensor:
        """This process's part, as a copy."""
        parts = self.parts
        for axis, dimension in self.dimensions.items():
            fused = whole.unflatten(dimension, (parts, whole.shape[dimension] // parts))
            own = fused.narrow(dimension + 1, *span(fused.shape[dimension + 1], axis.place, axis.size))
            whole, parts = own.flatten(dimension, dimension + 1), 1
        return whole.clone(memory_format=torch.contiguous_format)

    def join(self, part: torch.Tensor) -> torch.Tensor:
        parts = self.parts
        for axis, dimension in self.dimensions.items():
            fused = part.unflatten(dimension, (parts, part.shape[dimension] // parts))
            whole = axis.join(fused, self.shape[dimension] // parts, dimension + 1)
            part, parts = whole.flatten(dimension, dimension + 1), 1
        return part
