"""Turns on torch's fused optimizer kernels where the user has left the choice of kernel open."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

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
