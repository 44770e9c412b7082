"""What ``ShardedOptimizer`` needs of a ZeRO library, and what follows from that for any such library."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from typing_extensions import Protocol

from powertrain.compute.placeholders import blank_like
from powertrain.compute.workload import Scalar
from powertrain.sharding.zero.flat_collectives import Span, all_gather_flat, all_gather_spans
from powertrain.sharding.zero.flat_shards import FlatShard
from powertrain.sharding.zero.optimizer_copy import optimizer_like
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


class ShardHolder(Protocol):
    """Holds this rank's shards of the optimizer's state. A ``parameter`` is always the user's own.

    Attributes:
        optimizer: The one that has that state. None if nothing is trained.
        swaps_shards: The tensors of a ``shard_of`` keep their values only until the next call.
    """

    optimizer: Optimizer | None
    swaps_shards: bool = False

    def shard_of(self, parameter: nn.Parameter) -> FlatShard | None:
        """Where this rank's shard of the master weights lies. None if it has none."""

    def all_gather(self, parameter: nn.Parameter, key: str | None) -> torch.Tensor | None:
        """The full master weights, or the optimizer state ``key``. None if the library has no way of its own."""
        return None


class HostShards(ShardHolder):
    """Holds the state on the host until a library starts. Its masters have shapes, and no values.

    Args:
        context: The strategy's.
        parameters: Those that have state.
        is_flat: Each rank gets an even shard of each. Otherwise each goes in full to one rank.
    """

    def __init__(self, context: Context, parameters: Iterable[nn.Parameter], is_flat: bool) -> None:
        self.optimizer = optimizer_like(users_optimizer(context), [])
        self._shards: dict[nn.Parameter, FlatShard] = {}
        host, loads = torch.device("cpu"), [0] * context.world_size
        for parameter in sorted(parameters, key=lambda parameter: -parameter.numel()):
            if is_flat:
                span = Span.even(parameter.numel(), context.rank, context.world_size)
                self._shards[parameter] = FlatShard(blank_like(parameter, host, torch.Size([span.length])), 0, *span)
                continue
            owner = loads.index(min(loads))
            loads[owner] += parameter.numel()
            if owner == context.rank:
                self._shards[parameter] = FlatShard(blank_like(parameter, host), 0, 0, parameter.numel())

    def shard_of(self, parameter: nn.Parameter) -> FlatShard | None:
        return self._shards.get(parameter)


class Library(ShardHolder, Protocol):
    """A library that has been started on the trainable parameters. Another is started when those change.

    The methods with a default are optional.

    Attributes:
        zeroes_unused: It gives a zero gradient to a parameter that no rank has used, and cannot drop that.
        scales_in_step: Its gradients cannot be scaled until the masters have them, within ``step``.
    """

    zeroes_unused: bool = False
    scales_in_step: bool = False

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

    def all_gather_gradient(self, parameter: nn.Parameter) -> torch.Tensor | None:
        """The full reduced gradient. None if the library has no way of its own."""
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


def is_plain_float(parameter: nn.Parameter) -> bool:
    """What every library asks of a parameter that it shards."""
    return type(parameter) is nn.Parameter and parameter.is_floating_point() and parameter.numel() > 0


def span_of(shard: FlatShard | None) -> Span:
    return Span(shard.start, shard.length) if shard and shard.length else Span()


def local_view(library: ShardHolder, shard: FlatShard, key: str | None = None) -> torch.Tensor:
    """A shard's master weights, or its optimizer state ``key``."""
    if key is None or library.optimizer is None:
        return shard.of_master(shard.master)
    return shard.of_master(library.optimizer.state[shard.master][key])


def local_shards_of(library: ShardHolder, parameter: nn.Parameter, key: str | None, dtype: torch.dtype) -> list[Shard]:
    """This rank's shard of a parameter's master weights, or of its optimizer state ``key``, if it has one."""
    shard = library.shard_of(parameter)
    if shard is None or not shard.length:
        return []
    values = local_view(library, shard, key).to(dtype, copy=library.swaps_shards)
    return [Shard(values, (shard.start,), (parameter.numel(),))]


def all_gather(
    context: Context, library: ShardHolder, parameter: nn.Parameter, key: str | None, dtype: torch.dtype
) -> torch.Tensor:
    """A parameter's full master weights, or its optimizer state ``key``, on the device. Every rank calls this."""
    if dtype.is_floating_point and (full := library.all_gather(parameter, key)) is not None:
        return full.view(parameter.shape).to(dtype)
    shard = library.shard_of(parameter)
    spans = all_gather_spans(context.collectives, span_of(shard))
    values = local_view(library, shard, key) if shard and shard.length else None
    return all_gather_flat(context.collectives, spans, values, parameter.shape, dtype)
