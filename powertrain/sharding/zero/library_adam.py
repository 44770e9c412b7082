"""Has a library's own Adam step for torch's, with torch's state."""

from __future__ import annotations

import os
import shutil
import sys
from typing import Any
from unittest import mock

import torch
from torch.optim import Optimizer

from powertrain.errors import UnsupportedError


def why_no_library_adam(optimizer: Optimizer) -> str | None:
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        return f"it is {type(optimizer).__name__}, not Adam or AdamW"
    if len({group["decoupled_weight_decay"] for group in optimizer.param_groups}) > 1:
        return "its groups decay in different ways"
    settings = (key for group in optimizer.param_groups for key in ("amsgrad", "maximize") if group[key])
    return next((f"it has {key}" for key in settings), None)


def library_adam(kind: Any, groups: list[dict[str, Any]], option: str) -> Optimizer:
    """Its kernel is compiled at the first use, which takes a minute."""
    path = os.environ.get("PATH", os.defpath)
    tools = path if shutil.which("ninja") else os.pathsep.join([path, os.path.dirname(sys.executable)])
    try:
        with mock.patch.dict(os.environ, PATH=tools):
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
        state.update({"step": int(state["step"])} if "step" in state else {})


def _count_in_tensors(adam: Optimizer, *_: Any) -> None:
    for state in adam.state.values():
        state.update({"step": torch.tensor(float(state["step"]), device="cpu")} if "step" in state else {})
