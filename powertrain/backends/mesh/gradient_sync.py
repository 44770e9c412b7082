"""Keeps the copies of a weight in step: on tensor peers that hold it whole, and on stages that share it."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from powertrain.backends.mesh.device_mesh import Mesh, average
from powertrain.backends.mesh.state import Spread
from powertrain.backends.mesh.tensor_parallel.collectives import Axis
from powertrain.distributed.collectives import GroupCollectives
from powertrain.errors import ConfigError

_ROUNDING = 0.05  # of the gradients' norm; kernels that add in any order differ far less, even in 16 bits


def _local(gradient: torch.Tensor) -> torch.Tensor:
    return gradient._local_tensor if isinstance(gradient, DTensor) else gradient


class Copies:
    """Parameters are known by their positions, since FSDP puts others in their places."""

    def __init__(self, mesh: Mesh, spread: Spread, axes: Mapping[str, Axis]) -> None:
        self._stage, self._holders = spread.stage, list(spread.holders.values())
        self._names = [name.partition(".")[2] for name, _ in spread.work.module.named_parameters()]
        cut_along = [spread.cuts[weight].dimensions if weight in spread.cuts else {} for weight in spread.holders]
        self._whole_on = {
            mesh.peers(name): [position for position, along in enumerate(cut_along) if axis not in along]
            for name, axis in axes.items()
            if axis.size > 1
        }
        self._counts = [
            len(stages) * math.prod(axis.size for axis in axes.values() if axis not in along)
            for stages, along in zip(self._holders, cut_along)
        ]
        self._shared_by: dict[GroupCollectives, list[int]] = {}
        for stages in sorted({stages for stages in self._holders if len(stages) > 1}):
            on_host, on_device = (mesh.group("stage", on_host=is_host, places=stages) for is_host in (True, False))
            if self._stage in stages:
                peers = GroupCollectives(on_host, on_device, mesh.device)
                self._shared_by[peers] = [position for position, own in enumerate(self._holders) if own == stages]
        self._has_compared = False

    def stages_of(self, position: int) -> tuple[int, ...]:
        return self._holders[position]

    def by_count(
        self, parameters: Sequence[nn.Parameter], wanted: Sequence[nn.Parameter]
    ) -> dict[int, list[nn.Parameter]]:
        """``wanted``, by how many copies of each one's gradient a model's processes hold."""
        counts, groups = dict(zip(parameters, self._counts)), collections.defaultdict(list)
        for parameter in wanted:
            groups[counts[parameter]].append(parameter)
        return groups

    @torch.no_grad()
    def reconcile(self, parameters: Sequence[nn.Parameter]) -> list[nn.Parameter]:
        """Gives the parameters that have been given made-up zeros here."""
        unused = []
        for peers, positions in self._shared_by.items():
            trained = [parameters[position] for position in positions if parameters[position].requires_grad]
            unused += [parameter for parameter in trained if parameter.grad is None]
            for parameter in trained:
                gradient = parameter.grad
                parameter.grad = torch.zeros_like(parameter) if gradient is None else gradient
            average([_local(parameter.grad) for parameter in trained], peers, 1)  # type: ignore[arg-type]
        # Equal already, but for kernels that add in any order: by those the copies would drift apart.
        for peers, positions in self._whole_on.items():
            found = {place: parameters[place].grad for place in positions}
            own = {place: _local(g) for place, g in found.items() if g is not None and not g.is_sparse}
            before = {} if self._has_compared else {place: gradient.clone() for place, gradient in own.items()}
            average(list(own.values()), peers, peers.size)
            if before:
                self._compare(before, own, peers)
        self._has_compared |= any(parameter.grad is not None for parameter in parameters)
        return unused

    def _compare(
        self, before: dict[int, torch.Tensor], means: dict[int, torch.Tensor], peers: GroupCollectives
    ) -> None:
        gaps = torch.stack([(before[place] - means[place]).abs().float().norm() for place in before]).cpu()
        sizes = torch.stack([means[place].abs().float().norm() for place in before]).cpu()
        dist.all_reduce(gaps, dist.ReduceOp.MAX, peers.host_group)
        for number in (gaps > _ROUNDING * (sizes + 0.01 * sizes.norm())).nonzero()[:1]:
            raise ConfigError(
                f"{self._names[list(before)[number]]} is whole on all tensor peers, and gets other gradients on each. "
                "In get_parallel_plan, each 'colwise' layer has to lead to a 'rowwise' one, and a layer with weights "
                "between the two has to be 'replicated_with_grad_allreduce'."
            )
