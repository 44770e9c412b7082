"""Lets a library's own Adam kernel step in place of torch's Adam or AdamW, with state in torch's format."""

from __future__ import annotations

import os
import shutil
import sys
from typing import Any

import torch
from torch.optim import Optimizer

from powertrain.compat.patching import replaced_items
from powertrain.errors import UnsupportedError


def why_no_library_adam(optimizer: Optimizer) -> str | None:
    """Why such a kernel would not give this optimizer's result, or None if it would."""
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        return f"it is {type(optimizer).__name__}, not Adam or AdamW"
    if len({group["decoupled_weight_decay"] for group in optimizer.param_groups}) > 1:
        return "its groups decay in different ways"
    settings = (key for group in optimizer.param_groups for key in ("amsgrad", "maximize") if group[key])
    return next((f"it has {key}" for key in settings), None)


def library_adam(kind: Any, groups: list[dict[str, Any]], option: str) -> Optimizer:
    """Build the library's Adam. Its kernel is compiled at the first use, which takes a minute.

    Args:
        kind: Its class.
        groups: Parameter groups with the settings of torch's Adam.
        option: The engine's option that asks for it, for the error if it cannot be built.
    """
    path = os.environ.get("PATH", os.defpath)
    tools = path if shutil.which("ninja") else os.pathsep.join([path, os.path.dirname(sys.executable)])
    try:
        with replaced_items(os.environ, {"PATH": tools}):
            adam = kind(groups, adamw_mode=groups[0]["decoupled_weight_decay"])
    except (RuntimeError, OSError, AssertionError) as error:
        raise UnsupportedError(
            f"Cannot build the kernel of {kind.__name__}, which needs ninja and its library's compilers "
            f"({str(error.__cause__ or error)[:300]}). Set {option}=false for torch's own."
        ) from error
    adam.register_step_pre_hook(_count_in_numbers)
    adam.register_step_post_hook(_count_in_tensors)
    return adam


def _count_in_numbers(adam: Optimizer, *_: Any) -> None:
    for state in adam.state.values():
        if "step" in state:
            state["step"] = int(state["step"])


def _count_in_tensors(adam: Optimizer, *_: Any) -> None:
    for state in adam.state.values():
        if "step" in state:
            state["step"] = torch.tensor(float(state["step"]), device="cpu")
