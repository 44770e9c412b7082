"""The interface between the engine and a backend."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from typing_extensions import Protocol  # typing's own drops a protocol's __init__ on Python 3.10

from powertrain.compute import gradients, optimizer_step, precision
from powertrain.compute.workload import Scalar
from powertrain.engine_options import EngineOptions
from powertrain.strategy import runtime
from powertrain.strategy.active_step import ActiveStep
from powertrain.strategy.capabilities import Capabilities
from powertrain.strategy.context import Context
from powertrain.strategy.shards import Shard, copy_shards, local_shards

_NO_CONTEXT = contextlib.nullcontext()


class LocalGradients(NamedTuple):
    """The reduced gradients that one rank holds.

    Attributes:
        tensors: The engine unscales and clips them in place.
        squared_norm: This rank's part of the squared norm. The parts of all ranks add up to the whole.
        scale: Called with the factor in place of that multiplication, for a backend that applies it later.
    """

    tensors: list[torch.Tensor]
    squared_norm: Scalar
    scale: Callable[[float], None] | None = None

    def multiply(self, factor: float) -> None:
        if self.scale is None:
            gradients.scale(self.tensors, factor)
        else:
            self.scale(factor)


class Strategy(Protocol):
    """What differs between backends. Each default is what a plain loop does, so override only what differs.

    The engine calls ``setup`` once. For each training step it calls ``before_step``, ``forward_backward``,
    ``reduce_gradients``, ``local_gradients``, ``optimizer_step`` and ``zero_grad``. The last four methods matter only
    to a backend that shards.

    Attributes:
        Options: The dataclass of the engine's options. Their type hints are checked.
        Runtime: Where the job runs: ``Runtime`` for one process, ``MultiProcessRuntime`` for one process a device.
        capabilities: What the backend can do. ``__init__`` may replace them, if they depend on the options.
        context: The workload, the process groups and the options.
    """

    Options: ClassVar[type[EngineOptions]] = EngineOptions
    Runtime: ClassVar[type[runtime.Runtime]] = runtime.Runtime
    capabilities: Capabilities = Capabilities()
    context: Context

    def __init__(self, context: Context) -> None:
        """Check the options. This runs in the caller's process too, before there is a model or a process group."""
        self.context = context

    def setup(self) -> None:
        """Place, wrap or shard ``context.workload``, whose plain objects already hold any resumed state.

        Push on ``context.cleanup`` whatever makes them plain again.
        """
        self.context.apply_model_options()
        self.context.move_to_device()

    def before_step(self, trainable_changed: bool) -> None:
        """Get ready for a training step.

        Args:
            trainable_changed: This is the first step, or parameters have been frozen or unfrozen since the last.
        """
        if trainable_changed and self.context.precision != "fp32":
            precision.upcast_trainable(self.context.workload.module)

    def forward_backward(self, step: ActiveStep) -> None:
        """Run this rank's micro-batches and accumulate their gradients. In evaluation, backward does nothing."""
        for micro_batch in step:
            step.backward(step.forward(micro_batch))

    def reduce_gradients(self, step: ActiveStep) -> None:
        """Average over the data-parallel ranks whichever gradients backward has not averaged already."""

    def local_gradients(self, parameters: list[nn.Parameter]) -> LocalGradients:
        """The reduced gradients of ``parameters`` that this rank holds."""
        tensors = gradients.dense_gradients(parameters)
        return LocalGradients(tensors, gradients.squared_norm(tensors) / self.context.data_size)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> None:
        """Update the weights of one of the user's optimizers. Only LBFGS gets a closure."""
        if closure is None:
            optimizer_step.step(optimizer)
        else:
            optimizer.step(closure)

    def zero_grad(self) -> None:
        """Drop the gradients, also after an update that was skipped."""
        for parameter in self.context.parameters:
            parameter.grad = None

    def sharded_state_dict(self) -> dict[str, Any]:
        """``context.state_dict()``, with a ``ShardedValue`` for each tensor that this rank does not hold in full.

        Every rank calls this, and must get the same keys.
        """
        return self.context.state_dict()

    def load_shards(self, shards: Iterable[Shard]) -> None:
        """Overwrite this rank's shards with those of the same names and offsets. Every rank calls this."""
        copy_shards(shards, local_shards(self.sharded_state_dict()))

    def full_parameters(self) -> AbstractContextManager[None]:
        """A context in which the model has its full weights, and keeps what is written to them."""
        return _NO_CONTEXT

    def user_code(self, on_all_ranks: bool) -> AbstractContextManager[Any]:
        """The context for a user's callback between steps, which may call the model or read its weights.

        Args:
            on_all_ranks: False if the other ranks may not be there to join a collective, as in ``on_exception``.
        """
        return _NO_CONTEXT
