"""Turns on torch's fused optimizer kernels where the user has left the choice of kernel open."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from powertrain.compat.optimizers import has_global_step_hooks, has_replaced_step, step_hook_tables
from powertrain.compute.placeholders import is_placeholder
from powertrain.compute.workload import Workload


def can_fuse(optimizer: Optimizer, workload: Workload, is_sharded: bool) -> bool:
    """Whether a fused kernel gives the same update. It needs all tensors dense, contiguous and in fp32."""
    is_sgd = type(optimizer) is torch.optim.SGD
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) and not is_sgd:
        return False
    if is_sgd and (is_sharded or workload.sparse_parameters()):
        return False
    for group in optimizer.param_groups:
        if group["fused"] is not None or group["foreach"] is not None or group["differentiable"]:
            return False
        if group.get("capturable") or group.get("dampening"):
            return False
        if any(isinstance(value, torch.Tensor) for value in (group["lr"], *group.get("betas", ()))):
            return False
        for parameter in group["params"]:
            if torch.nn.parameter.is_lazy(parameter):
                return False
            if is_placeholder(parameter):
                continue
            if type(parameter).__name__ not in ("Parameter", "DTensor") or not (parameter.is_cpu or parameter.is_cuda):
                return False
            if not all(map(_is_flat, (parameter, *optimizer.state.get(parameter, {}).values()))):
                return False
    return True


def is_plain(optimizer: Optimizer) -> bool:
    """Whether it is torch's Adam, AdamW or SGD, and its step runs none of the user's code."""
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD) or has_replaced_step(optimizer):
        return False
    hooks = (hook for table in step_hook_tables(optimizer) for hook in table.values())
    return not has_global_step_hooks() and all(map(is_our_hook, hooks))


def can_skip_on_device(optimizer: Optimizer, is_fused_by_us: bool) -> bool:
    """Whether its next step runs nothing but fused kernels, which leave all as it is if ``found_inf`` is set."""
    if not is_plain(optimizer) or not all(group["fused"] for group in optimizer.param_groups):
        return False
    if type(optimizer) is not torch.optim.SGD:
        return True
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            if parameter.grad.is_sparse or not parameter.grad.is_contiguous():
                return False
            # The kernel would make a first momentum buffer, and a skip would leave that unwritten.
            if group["momentum"] and not (is_fused_by_us or "momentum_buffer" in optimizer.state.get(parameter, ())):
                return False
    return True


def is_our_hook(hook: Any) -> bool:
    return getattr(getattr(hook, "func", hook), "__module__", "").startswith("powertrain.")


@contextlib.contextmanager
def skipping_if(found_inf: torch.Tensor, optimizer: Optimizer) -> Iterator[None]:
    """Around a fused optimizer's step, as ``torch.amp.GradScaler`` does it."""
    vars(optimizer)["found_inf"] = found_inf
    try:
        yield
    finally:
        del vars(optimizer)["found_inf"]


def _is_flat(tensor: Any) -> bool:
    is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
    return is_dense and tensor.dtype == torch.float32 and tensor.is_contiguous()


@contextlib.contextmanager
def fused(optimizer: Optimizer) -> Iterator[None]:
    """A context in which the optimizer's present parameter groups use the fused kernel."""
    count = len(optimizer.param_groups)

    def switch(is_on: bool) -> None:
        for group in optimizer.param_groups[:count]:
            group["fused"] = is_on or None
            for parameter in group["params"]:  # the fused kernel counts steps on the device
                if "step" in (state := optimizer.state.get(parameter, {})):
                    state["step"] = state["step"].to(parameter.device if is_on else "cpu")

    def before_sgd(_: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """SGD's kernel takes no sparse gradient, and needs all momentum buffers or none. Zeros equal none."""
        for group in optimizer.param_groups[:count]:
            if len(args) > 1 or kwargs:  # a closure makes the gradients only later
                group["fused"] = None
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                if parameter.grad.is_sparse or not parameter.grad.is_contiguous():
                    group["fused"] = None
                elif group["momentum"] and optimizer.state[parameter].get("momentum_buffer") is None:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

    with contextlib.ExitStack() as undo:
        if type(optimizer) is torch.optim.SGD:
            undo.enter_context(optimizer.register_step_pre_hook(before_sgd))
        switch(True)
        undo.callback(switch, False)
        yield
