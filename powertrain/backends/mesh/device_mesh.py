"""Where a process lies on the mesh, and its groups along each axis."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from powertrain.compute.workload import Scalar
from powertrain.distributed import process_groups
from powertrain.distributed.collectives import GroupCollectives
from powertrain.errors import ConfigError

AXES = ("data", "stage", "rows", "columns")  # tensor peers are neighbours, since they talk the most
ROWS, COLUMNS = AXES[2:]


def read_tp(tp: int | str) -> tuple[int, int]:
    """The rows and columns of ``4`` or ``2x2``."""
    found = re.fullmatch(r"\s*(?:([1-9]\d*)\s*[x\u00d7*]\s*)?([1-9]\d*)\s*", str(tp).lower())
    if not found:
        raise ConfigError(f"The option tp must be a whole number from 1, or a grid such as 2x2, not {tp!r}.")
    return int(found[1] or 1), int(found[2])


@dataclasses.dataclass(frozen=True)
class Grid:
    """Rank 0 has the last stage, so that the process which logs is one that sees the model's output."""

    sizes: Mapping[str, int]
    rank: int = 0

    @property
    def ranks(self) -> torch.Tensor:
        shape = [self.sizes[axis] for axis in AXES]
        return torch.arange(math.prod(shape), device="cpu").view(shape).flip(AXES.index("stage"))

    @property
    def model_size(self) -> int:
        """The processes that share one copy of the model."""
        return self.sizes["stage"] * self.sizes[ROWS] * self.sizes[COLUMNS]

    def place(self, axis: str) -> int:
        inner = math.prod(self.sizes[other] for other in AXES[AXES.index(axis) + 1 :])
        place = self.rank // inner % self.sizes[axis]
        return self.sizes[axis] - 1 - place if axis == "stage" else place

    def lines(self, axis: str, places: Sequence[int] | None = None) -> list[list[int]]:
        lines = self.ranks.movedim(AXES.index(axis), -1).reshape(-1, self.sizes[axis])
        return (lines if places is None else lines[:, list(places)]).tolist()

    def line(self, axis: str) -> list[int]:
        """The ranks that differ from this one only along ``axis``, in the order of their places."""
        return next(line for line in self.lines(axis) if self.rank in line)


class Mesh:
    """Every process has to ask for the same groups, in the same order."""

    def __init__(self, grid: Grid, backend: str, device: torch.device, seconds: float) -> None:
        self.grid, self.backend, self.device, self.seconds = grid, backend, device, seconds

    def group(self, axis: str, purpose: str = "", on_host: bool = False, places: Sequence[int] | None = None) -> Any:
        backend = "gloo" if on_host else self.backend
        return process_groups.subgroup(self.grid.lines(axis, places), backend, purpose, self.seconds)

    def along(self, axis: str, purpose: str = "") -> DeviceMesh:
        return DeviceMesh.from_group(self.group(axis, purpose), self.device.type)

    def peers(self, axis: str) -> GroupCollectives:
        return GroupCollectives(self.group(axis, on_host=True), self.group(axis), self.device)


class DataPeers(GroupCollectives):
    """Collectives among those that hold different samples. The step's one message goes to all the same."""

    _FROM_ALL = ("request", "square", "unused", "irregular", "written", "hooked", "no gradient")

    def __init__(self, mesh: Mesh, world: GroupCollectives) -> None:
        super().__init__(mesh.group("data", on_host=True), mesh.group("data"), mesh.device)
        self.world, self.speaks = world, mesh.grid.rank % mesh.grid.model_size == 0

    def sum_by_name(self, values: Mapping[Any, Scalar]) -> dict[Any, float]:
        own = {name: value for name, value in values.items() if self.speaks or name[0] in self._FROM_ALL}
        return self.world.sum_by_name(own)


def average(tensors: Sequence[torch.Tensor], peers: GroupCollectives, divisor: int) -> None:
    peers.in_buckets(tensors, lambda flat: dist.all_reduce(flat.div_(divisor), group=peers.group_for(flat)))
