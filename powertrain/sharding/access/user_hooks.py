"""Runs the user's hooks on parameters and optimizers so that they see full tensors, while each rank holds shards."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from powertrain.compat.autograd import hook_tables
from powertrain.compat.optimizers import step_hook_tables
from powertrain.compute.fused_optimizers import is_our_hook
from powertrain.compute.gradient_hooks import HeldHooks
from powertrain.compute.placeholders import unguarded
from powertrain.sharding.access.user_view import UserView
from powertrain.strategy import ActiveStep, Context, LocalGradients, Loss, StepStats
from powertrain.strategy.active_step import Backward, plain_backward


class UserHooks:
    """As in a plain loop, a gradient hook runs once a step, on the gradient of the global batch.

    Args:
        context: The strategy's.
        view: The strategy's.
        local_gradients: The strategy's method.
    """

    def __init__(
        self, context: Context, view: UserView, local_gradients: Callable[[list[nn.Parameter]], LocalGradients]
    ) -> None:
        self._context, self._view, self._local_gradients = context, view, local_gradients

    def backward(self, step: ActiveStep, losses: dict[str, Loss], backward: Backward = plain_backward) -> None:
        """``step.backward(losses, backward)``, during which the gradient hooks do not run."""
        if not step.train:
            return
        view = self._view
        tensors = [*view.originals.values(), *view.parameters.values()]
        if fsdp := view.guard.fsdp:
            tensors += [copy for parameter in view.parameters.values() for copy in fsdp.unsharded_copies(parameter)]
        with unguarded():
            hooks = HeldHooks(tensors)
        if hooks:
            step.stats.flags["gradient hooks"] = 1.0
        with hooks.held() if hooks else contextlib.nullcontext():
            step.backward(losses, backward)

    def run_after_all_reduce(self, step: ActiveStep) -> None:
        """Have the gradient hooks run once the gradients are final. Call this last in ``reduce_gradients``."""
        step.after_all_reduce(self._run_if_any)

    def _run_if_any(self, totals: StepStats) -> None:
        if not totals.flags.get("gradient hooks"):
            return
        context, changed = self._context, StepStats()
        for name in context.workload.objectives:
            weight = float(totals.loss_weights.get(name, 0.0))
            if not weight or (not math.isfinite(totals.squared_norms[name]) and context.loss_scale.explains_overflow()):
                continue
            parameters = context.workload.parameters_of(name)
            factor = context.step.gradient_factor(name, weight)
            local = self._local_gradients(parameters)
            local.multiply(factor)
            self._run_on(set(parameters))
            local.multiply(1 / factor)  # the engine applies the factor itself
            changed.squared_norms[name] = self._local_gradients(parameters).squared_norm
        reduced = context.all_reduce(changed).squared_norms
        totals.squared_norms.update({name: reduced[name] for name in changed.squared_norms})

    def _run_on(self, parameters: set[nn.Parameter]) -> None:
        context, view = self._context, self._view
        seed = context.world.broadcast(context.step.batch.micro_batches[0].seed)
        context.seed(int(seed) + 1)  # a hook that adds noise must add the same on all ranks
        with unguarded():
            gradients = {name: p.grad for name, p in view.parameters.items() if p in parameters and p.grad is not None}
        with view.user_code(on_all_ranks=True), torch.no_grad():
            for name, gradient in gradients.items():
                self._run_hooks_of(name, gradient)

    def _run_hooks_of(self, name: str, gradient: torch.Tensor) -> None:
        view = self._view
        parameter = view.parameters[name]
        with unguarded():
            tables = [hook_tables(tensor) for tensor in view.tensors_for(name)]
        is_full = name not in view.layouts or view.layouts[name].is_full
        with unguarded() if is_full else contextlib.nullcontext():
            for hook in [hook for on_gradient, _ in tables for hook in (on_gradient or {}).values()]:
                if (changed := hook(parameter.grad)) is not None:
                    parameter.grad = changed
            for hook in [hook for _, after_accumulation in tables for hook in (after_accumulation or {}).values()]:
                hook(parameter)
        with unguarded():  # the engine goes on to clip the tensor that it has listed
            if parameter.grad is not None and parameter.grad is not gradient and not gradient.is_sparse:
                parameter.grad = gradient.copy_(parameter.grad)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> None:
        """``optimizer.step``, whose pre- and post-hooks run as the user's code."""
        own = [(table, key, hook) for table in step_hook_tables(optimizer) for key, hook in table.items()]
        users = [(table, key, hook) for table, key, hook in own if not is_our_hook(hook)]
        for table, key, hook in users:
            table[key] = functools.partial(self._as_user_code, hook)
        try:
            if closure is None:
                optimizer.step()
            else:
                optimizer.step(closure)
        finally:
            for table, key, hook in users:
                if key in table:
                    table[key] = hook

    def _as_user_code(self, hook: Any, *args: Any) -> Any:
        with self._view.user_code(on_all_ranks=True):
            return hook(*args)
