"""Plain data parallelism along the mesh's data axis."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from powertrain.compute import gradients, precision
from powertrain.compute.placeholders import unguarded
from powertrain.compute.workload import Forward
from powertrain.strategy import ActiveStep, Context, LocalGradients, Loss, MicroBatch


class PlainDataParallel:
    """Each data-parallel rank holds all of its part of the model, and gradients are averaged after the last backward.

    It has the methods of ``FullyShard``, which takes its place under the option ``shard``.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        context.runtime.move_workload(context.workload, context.device)

    def before_step(self, trainable_changed: bool) -> None:
        if trainable_changed and self._context.precision != "fp32":
            with unguarded():
                precision.upcast_trainable(self._context.workload.module)

    def forward(self, step: ActiveStep, micro_batch: MicroBatch, forward: Forward | None = None) -> dict[str, Loss]:
        return step.forward(micro_batch, forward)

    def backward(self, loss: torch.Tensor, retain_graph: bool) -> None:
        loss.backward(retain_graph=retain_graph)

    def reduce_gradients(self, step: ActiveStep, holders: Callable[[int], int] | None = None) -> None:
        if self._context.data_size > 1:
            self._context.collectives.average_gradients(self._context.parameters)

    def local_gradients(self, parameters: list[nn.Parameter]) -> LocalGradients:
        tensors = gradients.dense_gradients(parameters)
        return LocalGradients(tensors, gradients.squared_norm(tensors) / self._context.data_size)

    def state_dict(self) -> dict[str, Any]:
        return self._context.state_dict()

    # With nothing sharded over this axis, the rest has nothing to do.

    def all_gathered(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def after_micro_batches(self, step: ActiveStep) -> None:
        pass

    def updating(self, optimizer: Optimizer) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()
