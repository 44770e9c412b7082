"""Steps an optimizer. A fused Adam that nobody watches goes straight to torch's functional form, with the same bits.

``Optimizer.step`` spends longer on hooks, the profiler and the compiler than a small model's kernel takes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer
from torch.optim.adam import adam

from powertrain.compat.optimizers import (
    has_global_step_hooks,
    has_patched_class,
    has_replaced_step,
    is_profiling,
    mark_as_stepped,
    step_hook_tables,
)

Hook = TypeVar("Hook", bound=Callable[..., Any])
_FOR_MANUAL_STEPS = "powertrain_for_manual_steps"


def for_manual_steps(hook: Hook) -> Hook:
    """Declares that a hook on an optimizer has nothing to do in the engine's own update."""
    vars(hook)[_FOR_MANUAL_STEPS] = True
    return hook


def step(optimizer: Optimizer) -> None:
    """As ``optimizer.step()``."""
    if _is_unwatched_adam(optimizer) and (groups := _tensors_by_group(optimizer)) is not None:
        _step_adam(optimizer, groups)
    else:
        optimizer.step()


def _is_unwatched_adam(optimizer: Optimizer) -> bool:
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        return False
    if has_replaced_step(optimizer) or has_patched_class(optimizer) or has_global_step_hooks() or is_profiling():
        return False
    for table in step_hook_tables(optimizer):
        for hook in table.values():
            if getattr(getattr(hook, "func", hook), _FOR_MANUAL_STEPS, False) is not True:
                return False
    return True


def _tensors_by_group(optimizer: Optimizer) -> list[list[list[torch.Tensor]]] | None:
    """The first six arguments of ``adam``. None if a group is not fused, or if ``step`` has state to create."""
    groups = []
    for group in optimizer.param_groups:
        if not group["fused"] or group["amsgrad"] or group["differentiable"]:
            return None
        weights, gradients, averages, squares, counts = [], [], [], [], []
        for parameter in group["params"]:
            if (gradient := parameter.grad) is None:
                continue
            if not (state := optimizer.state.get(parameter)):
                return None
            weights.append(parameter)
            gradients.append(gradient)
            averages.append(state["exp_avg"])
            squares.append(state["exp_avg_sq"])
            counts.append(state["step"])
        groups.append([weights, gradients, averages, squares, [], counts])
    return groups


def _step_adam(optimizer: Optimizer, groups: list[list[Any]]) -> None:
    attributes = vars(optimizer)
    with torch.set_grad_enabled(False):
        for group, (weights, gradients, averages, squares, max_squares, counts) in zip(optimizer.param_groups, groups):
            adam(
                *(weights, gradients, averages, squares, max_squares, counts),
                fused=True,
                amsgrad=False,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                lr=group["lr"],
                weight_decay=group["weight_decay"],
                decoupled_weight_decay=group["decoupled_weight_decay"],
                eps=group["eps"],
                maximize=group["maximize"],
                grad_scale=attributes.get("grad_scale"),
                found_inf=attributes.get("found_inf"),
            )
    mark_as_stepped(optimizer)
