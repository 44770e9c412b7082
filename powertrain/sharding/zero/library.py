"""What ``ShardedOptimizer`` needs of a ZeRO library, and what follows from that for any such library."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from typing_extensions import Protocol

from powertrain.compute.workload import Scalar
from powertrain.sharding.zero.flat_shards import FlatShard
from powertrain.strategy import Capabilities, Context, Shard

Groups = list[dict[str, Any]]  # an optimizer's param_groups
MakeOptimizer = Callable[[Groups], Optimizer]

_ONE_BACKWARD = "its library reduces the gradients of one loss for one optimizer. Use --engine=ddp."
REFUSALS = {
    **dict.fromkeys(("manual steps", "several losses", "several optimizers"), _ONE_BACKWARD),
    "sparse gradients": "its library reduces dense ones only. Use --engine=ddp.",
    "LBFGS": "it needs the state of all weights at once. Use --engine=ddp.",
    "Adafactor": "its state is not one value for each element. Use --engine=ddp.",
}
FLAT_REFUSALS = {**REFUSALS, "Muon": "it needs matrices, and the shards are flat. Use --engine=fs-ddp."}
CAPABILITIES = Capabilities(
    sharded=True, runs_gradient_hooks=True, refusals=FLAT_REFUSALS, device_types=("cuda", "cpu")
)


class Library(Protocol):
    """A library that has been started on the trainable parameters. Another is started when those change.

    A ``parameter`` is always the user's own. The methods with a default are optional.

    Attributes:
        optimizer: The one that holds this rank's shards of the state. None if nothing is trained.
        zeroes_unused: It gives a zero gradient to a parameter that no rank has used, and cannot drop that.
        scales_in_step: Its gradients cannot be scaled until the masters have them, within ``step``.
        swaps_shards: The tensors of a ``shard_of`` keep their values only until the next call.
    """

    optimizer: Optimizer | None
    zeroes_unused: bool = False
    scales_in_step: bool = False
    swaps_shards: bool = False

    def shard_of(self, parameter: nn.Parameter) -> FlatShard | None:
        """Where this rank's shard of the master weights lies. None if it has none."""

    def gradient_of(self, parameter: nn.Parameter) -> torch.Tensor | None:
        """This rank's flat shard of the reduced gradient, before the update. None if it has none."""

    def local_gradients(self) -> tuple[list[torch.Tensor], Scalar]:
        """All reduced gradients on this rank, to be scaled in place, and this rank's part of their squared norm."""

    def step(self) -> None:
        """Step ``optimizer``, and bring the weights that the model computes with up to date."""

    def finish_reduction(self) -> None:
        """Called once a step, after the last backward."""
        return

    def drop_gradient(self, parameter: nn.Parameter) -> None:
        """Leave the parameter out of this update."""
        parameter.grad = None

    def zero_grad(self) -> None:
        """Drop the gradients that the library holds, also after an update that was skipped."""
        return

    def all_gather(self, parameter: nn.Parameter, key: str | None) -> torch.Tensor | None:
        """The full master weights, or the optimizer state ``key``. None if the library has no way of its own."""
        return None

    def all_gather_gradient(self, parameter: nn.Parameter) -> torch.Tensor | None:
        """The same for the reduced gradient."""
        return None

    def set_gradient(self, parameter: nn.Parameter, full: torch.Tensor) -> None:
        """Overwrite this rank's shard of the reduced gradient with its part of ``full``."""
        if (local := self.gradient_of(parameter)) is not None and (shard := self.shard_of(parameter)):
            local.copy_(shard.of_full(full))

    def close(self) -> None:
        """Free what dropping this object would not. The model and the optimizer are plain again by then."""
        return


def users_optimizer(context: Context) -> Optimizer:
    """There is only one, since the libraries refuse several."""
    return next(iter(context.workload.optimizers.values()))


def local_view(library: Library, shard: FlatShard, key: str | None = None) -> torch.Tensor:
    """A shard's master weights, or its optimizer state ``key``."""
    if key is None or library.optimizer is None:
        return shard.of_master(shard.master)
    return shard.of_master(library.optimizer.state[shard.master][key])


def local_shards_of(library: Library, parameter: nn.Parameter, key: str | None, dtype: torch.dtype) -> list[Shard]:
    """This rank's shard of a parameter's master weights, or of its optimizer state ``key``, if it has one."""
    shard = library.shard_of(parameter)
    if shard is None or not shard.length:
        return []
    values = local_view(library, shard, key).to(dtype, copy=library.swaps_shards)
    return [Shard(values, (shard.start,), (parameter.numel(),))]


def all_gather(
    context: Context, library: Library, parameter: nn.Parameter, key: str | None, dtype: torch.dtype
) -> torch.Tensor:
    """A parameter's full master weights, or its optimizer state ``key``, on the device. Every rank calls this."""
    if dtype.is_floating_point and (full := library.all_gather(parameter, key)) is not None:
        return full.view(parameter.shape).to(dtype)
    shard = library.shard_of(parameter)
    return sum_of_shards(context, parameter, dtype, shard, local_view(library, shard, key) if shard else None)


def sum_of_shards(
    context: Context, parameter: nn.Parameter, dtype: torch.dtype, shard: FlatShard | None, values: torch.Tensor | None
) -> torch.Tensor:
    """All-gather shards of any sizes, as an all-reduce of tensors that are zero outside the rank's own ``values``."""
    full = torch.zeros(parameter.shape, dtype=dtype, device=context.device)
    if shard is not None and values is not None:
        shard.of_full(full).copy_(values)
    dist.all_reduce(full, group=context.collectives.group_for(full))
    return full
