"""Plain data parallelism along the mesh's data axis."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from powertrain.backends.ddp import DDPReducer
from powertrain.compute import gradients, precision
from powertrain.compute.placeholders import unguarded
from powertrain.compute.workload import Forward
from powertrain.strategy import ActiveStep, Context, LocalGradients, Loss, MicroBatch


class PlainDataParallel:
    """Each data-parallel rank holds all of its part of the model, whose gradients DDP averages in the last backward.

    DDP cannot serve a sparse gradient, or one that a backward adds to twice, as under reentrant checkpointing. So the
    first step is watched for those, and averages after backward. If it has shown one, so do the others.

    It has the methods of ``FullyShard``, which takes its place under the option ``shard``.

    Args:
        context: The strategy's.
        remote: The parameters that only other pipeline stages hold.
        holders: Gives how many ranks of the job hold the parameter with an index.
        may_overlap: Gives False while backward has collectives whose order among DDP's may differ between the ranks.
    """

    def __init__(
        self,
        context: Context,
        remote: Collection[nn.Parameter],
        holders: Callable[[int], int],
        may_overlap: Callable[[], bool],
    ) -> None:
        self._context, self._remote, self._may_overlap = context, remote, may_overlap
        context.runtime.move_workload(context.workload, context.device)
        self._reducer = DDPReducer(context, self._wrap, holders=holders)
        self._is_watching = self._is_due_to_build = self._uses_ddp = self._has_added_twice = False

    def _wrap(self, module: nn.Module) -> DistributedDataParallel:
        group = self._context.collectives.device_group
        return DistributedDataParallel(module, process_group=group, init_sync=False, gradient_as_bucket_view=True)

    def before_step(self, trainable_changed: bool) -> None:
        if trainable_changed and self._context.precision != "fp32":
            with unguarded():
                precision.upcast_trainable(self._context.workload.module)
        if trainable_changed and self._context.data_size > 1:
            self._reducer.close()
            self._is_watching, self._is_due_to_build, self._uses_ddp = True, False, False
        if self._is_due_to_build:
            with unguarded():
                self._reducer.rebuild(self._remote)
            self._is_due_to_build, self._uses_ddp = False, True

    def forward(self, step: ActiveStep, micro_batch: MicroBatch, forward: Forward | None = None) -> dict[str, Loss]:
        return step.forward(micro_batch, forward)

    def backward(self, loss: torch.Tensor, retain_graph: bool) -> None:
        with self._watching() if self._is_watching else contextlib.nullcontext():
            loss.backward(retain_graph=retain_graph)

    def last_backward(self, loss: torch.Tensor, retain_graph: bool) -> None:
        if self._uses_ddp:
            self._reducer.last_backward(self._context.step, loss, retain_graph, self._may_overlap())
        else:
            self.backward(loss, retain_graph)

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        additions: collections.Counter[nn.Parameter] = collections.Counter()
        with contextlib.ExitStack() as undo:
            for parameter in self._context.parameters:
                if parameter not in self._remote and parameter.requires_grad:
                    undo.enter_context(
                        parameter.register_post_accumulate_grad_hook(lambda one: additions.update([one]))
                    )
            yield
        self._has_added_twice |= max(additions.values(), default=0) > 1

    def reduce_gradients(self, step: ActiveStep, holders: Callable[[int], int] | None = None) -> None:
        context = self._context
        if self._uses_ddp:
            self._reducer.average_the_rest()
        elif context.data_size > 1:
            context.collectives.average_gradients(context.parameters)
        if self._is_watching:
            known = {*self._remote, *context.workload.sparse_parameters()}
            found = [p.grad for p in context.parameters if p not in known and p.grad is not None]
            is_unservable = self._has_added_twice or any(gradient.is_sparse for gradient in found)
            self._is_watching = not found  # the same on all ranks, after the average
            self._is_due_to_build = bool(found) and not context.collectives.on_any_rank(is_unservable)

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
