"""torch-xla: one XLA device, or all of a host's through SPMD."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch.optim import Optimizer

from powertrain.backends.xla.runtime import SPMDRuntime, XLARuntime, torch_xla
from powertrain.backends.xla.skipping import SkippedUpdates
from powertrain.backends.xla.workarounds import MatchOtherDevices
from powertrain.batches import leaves
from powertrain.compat.autograd import is_in_backward
from powertrain.compat.module_calls import Call, routed
from powertrain.compat.optimizers import supports_hooks
from powertrain.compute.model_structure import has_dropout
from powertrain.errors import UnsupportedError
from powertrain.strategy import ActiveStep, Capabilities, Context, EngineOptions, Strategy


@dataclasses.dataclass(frozen=True)
class XLAOptions(EngineOptions):
    host_dropout: bool = False  # draw its masks as a run on the CPU does, which is slow
    cache_dir: str | os.PathLike | None = None  # keeps compiled programs between runs


class XLA(Strategy):
    """XLA records operations lazily. It compiles and runs one program for each micro-batch, and one for the update."""

    Options = XLAOptions
    Runtime = XLARuntime
    capabilities = Capabilities(
        refusals={
            "sparse gradients": "XLA has no sparse tensors. Use --engine=de or ddp.",
            "lazy layers": "they have no values to move to XLA. Call the model once on a sample when you build it.",
        },
        conformance_options={"host_dropout": True},
        skips_on_device=True,
    )

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if context.options.compile:
            raise UnsupportedError(f"The engine {context.name!r} compiles every step already. Unset compile.")
        self._match_other_devices = functools.partial(MatchOtherDevices, context.options.host_dropout)
        self._skipped = SkippedUpdates()

    def setup(self) -> None:
        context = self.context
        self._turn_off_other_kernels()
        context.apply_model_options(recompute_context=self._match_other_devices)
        context.move_to_device()
        context.cleanup.callback(self._skipped.settle)
        for optimizer in filter(supports_hooks, context.workload.optimizers.values()):
            context.cleanup.enter_context(optimizer.register_step_pre_hook(self._skipped.before_step))
        context.placement.can_skip_update = self._skipped.can_skip
        if context.recomputation:
            for block in context.recomputation.blocks:
                context.cleanup.enter_context(routed(block, _behind_barrier))
        context.placement.notes += context.runtime.device_notes(context.precision)
        context.placement.dropout_differences.append(
            "XLA draws dropout from a generator of its own. The option host_dropout mends that, but for attention's."
        )
        if context.workload.optimizers and has_dropout(context.workload.module) and not context.options.host_dropout:
            context.placement.notes += context.placement.dropout_differences

    def _turn_off_other_kernels(self) -> None:
        workload = self.context.workload
        for module in workload.module.modules():
            # transformers 5 would look for hub kernels at each train(), and fail on this device.
            if getattr(module, "use_kernels", None) is True and (reset := getattr(module, "reset_kernels", None)):
                reset()
        for optimizer in workload.optimizers.values():  # XLA fuses by itself, and torch's kernel refuses its tensors
            if fused := [index for index, group in enumerate(optimizer.param_groups) if group.get("fused")]:
                _set_fused(optimizer, fused, False)
                self.context.cleanup.callback(_set_fused, optimizer, fused, True)

    def forward_backward(self, step: ActiveStep) -> None:
        for micro_batch in step:
            with self._match_other_devices():
                losses = step.forward(micro_batch)
            step.backward(losses)
            torch_xla().sync()  # else reading the step's numbers would run the micro-batch, and the update run it again
        if not step.train:  # else the sums would be computed in the next batch's program, which would be a new one
            step.after_all_reduce(lambda _: torch_xla().sync())

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> None:
        with self._skipped.around_step(optimizer):
            super().optimizer_step(optimizer, closure)
        torch_xla().sync()

    def sharded_state_dict(self) -> dict[str, Any]:
        self._skipped.settle()
        return super().sharded_state_dict()

    def user_code(self, on_all_ranks: bool) -> AbstractContextManager[Any]:
        self._skipped.settle()
        return self._match_other_devices()


class SPMD(XLA):
    """The same steps. XLA's compiler partitions them, since the runtime marks each batch as sharded."""

    Runtime = SPMDRuntime


def _set_fused(optimizer: Optimizer, group_indexes: list[int], is_fused: bool) -> None:
    for index in group_indexes:
        optimizer.param_groups[index]["fused"] = is_fused
    optimizer.load_state_dict(optimizer.state_dict())  # moves the step counts to where the kernel wants them


def _behind_barrier(call: Call) -> Call:
    """XLA would merge a block's recomputation with its forward, and so keep the activations after all."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_in_backward():
            inputs = [leaf for leaf in leaves([args, kwargs]) if getattr(leaf, "is_xla", False)]
            if inputs:
                torch_xla().core.xla_model.optimization_barrier_(inputs)
        return call(*args, **kwargs)

    return wrapper
