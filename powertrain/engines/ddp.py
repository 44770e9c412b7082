"""``torch.nn.parallel.DistributedDataParallel``."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from powertrain.engines.distributed import DistributedEngine
from powertrain.engines.gradients import hooks_suspended
from powertrain.engines.options import DistributedOptions
from powertrain.engines.work import Forward, Loss, Piece
from powertrain.validation import Positive


@dataclasses.dataclass(frozen=True)
class DDPOptions(DistributedOptions):
    bucket_cap_mb: Positive | None = None
    gradient_as_bucket_view: bool = True
    find_unused_parameters: bool = False  # Accepted, and never needed: see _backward.


class DDPEngine(DistributedEngine):
    Options = DDPOptions
    options: DDPOptions
    serves_any_accelerator = True

    def _place(self) -> None:
        super()._place()
        self._ddp: DistributedDataParallel | None = None
        self._hooks = self._undo.enter_context(contextlib.ExitStack())
        self._undo.callback(setattr, self, "_ddp", None)
        self._undo.callback(setattr, self, "_accumulators", [])  # they keep the shape that a parameter has had

    def _adapt_to_trainable(self) -> None:
        """DDP serves the parameters that were trainable when it was built, so each change needs a new one."""
        super()._adapt_to_trainable()
        module = self.work.module
        self._ddp = None
        self._hooks.close()
        # DDP reduces after one backward; several losses take one each, so those are reduced afterwards.
        self._own = self._parameters if len(self.work.objectives) > 1 else self.work.sparse_parameters()
        self._own = [p for p in self._own if not is_lazy(p)]
        own = {*self._own, *filter(is_lazy, self._parameters)}
        self._served = [i for i, p in enumerate(self._parameters) if p.requires_grad and p not in own]
        self._frozen = [p for p in self._parameters if not p.requires_grad and p not in own]
        if not self._served:
            return
        ignored = [name for name, p in module.named_parameters(remove_duplicate=False) if p in own]
        ignored += [name for name, _ in module.named_buffers(remove_duplicate=False)]
        module._ddp_params_and_buffers_to_ignore = ignored  # type: ignore[assignment]
        self._ddp = self._wrap(module)
        self._reached: set[int] = set()
        self._accumulators = []  # a node that nobody holds is dropped, with its hooks
        for position in self._served:
            node = torch.autograd.graph.get_gradient_edge(self._parameters[position]).node
            self._accumulators.append(node)
            self._hooks.enter_context(node.register_hook(functools.partial(self._mark, position)))

    def _wrap(self, module: nn.Module) -> DistributedDataParallel | None:
        return DistributedDataParallel(
            module,
            init_sync=False,
            bucket_cap_mb=self.options.bucket_cap_mb,
            gradient_as_bucket_view=self.options.gradient_as_bucket_view,
        )

    def _mark(self, position: int, *_: Any) -> None:
        self._reached.add(position)

    def _forward(self, piece: Piece, forward: Forward) -> dict[str, Loss]:
        ddp = self._ddp
        if ddp is None or not self._training:
            return self._forward_in_step(piece, forward)

        def work() -> dict[str, Loss]:
            losses = self._forward_in_step(piece, forward)
            # A manual step's backward is over, so the reducer must not wait for one.
            if self.is_manual_step or self.collectives.are_due_in_backward():
                ddp.require_backward_grad_sync = False
            return losses

        ddp.require_backward_grad_sync = piece is self._step.pieces[-1]  # one reduction an update
        return ddp(work)

    def _backward(self, loss: torch.Tensor, retain_graph: bool) -> None:
        ddp = self._ddp
        if ddp is None or self.piece is not self._step.pieces[-1]:
            self._run_backward(loss, retain_graph)
            return
        self._reached.clear()
        self._run_backward(loss, retain_graph)
        if not ddp.require_backward_grad_sync:  # the reducer has had to wait for our own collectives
            ddp.require_backward_grad_sync = True
            ddp(lambda: None)
            self._reached.clear()
        if len(self._reached) < len(self._served):
            # The reducer waits for every parameter. Feeding it zeros for those that backward did not
            # reach costs nothing where there are none, unlike its own search of each step's graph.
            missing = [self._parameters[i] for i in self._served if i not in self._reached]
            self._report_unused([parameter for parameter in missing if parameter.grad is None])
            zeros = [parameter.new_zeros(()).expand_as(parameter) for parameter in missing]
            with hooks_suspended(missing, after_accumulation=True):
                torch.autograd.backward(missing, zeros)

    def _run_backward(self, loss: torch.Tensor, retain_graph: bool) -> None:
        super()._backward(loss, retain_graph)

    def _has_changed(self) -> bool:
        is_unfrozen = not self.is_manual_step and any(parameter.grad is not None for parameter in self._frozen)
        return is_unfrozen or super()._has_changed()

    def _reduced_parameters(self) -> set[nn.Parameter]:
        return super()._reduced_parameters() - set(self._frozen)

    def _finish_reduction(self) -> None:
        self.collectives.average_gradients(self._own)
