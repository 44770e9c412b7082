"""Moves state between plain models and optimizers and a checkpoint's sections, by parameter name."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from powertrain.errors import CheckpointError

# These choose a kernel, not a result, so they stay as the resuming script has them.
_KERNEL_CHOICES = ("foreach", "fused", "capturable", "differentiable")


def plain_name(name: str) -> str:
    """A name without the level that ``torch.compile`` adds."""
    return name.replace("_orig_mod.", "")


def module_state(module: nn.Module) -> dict[str, Any]:
    """The state dict under plain names. Tied weights are one object under several names."""
    return {plain_name(name): value for name, value in module.state_dict(keep_vars=True).items()}


def load_module(module: nn.Module, saved: Mapping[str, Any], what: str, left_out: Collection[str] = ()) -> None:
    """The weights named in ``left_out`` keep their values."""
    current = module.state_dict(keep_vars=True)
    names = {plain_name(name): name for name in current}
    faults = [f"it lacks {name}" for name in names if name not in saved and name not in left_out]
    faults += [f"it has {name}, which this {what} lacks" for name in saved if name not in names]
    widen = []
    for name in (name for name in names if name in saved):
        mine, theirs = current[names[name]], saved[name]
        if not isinstance(mine, torch.Tensor) or nn.parameter.is_lazy(mine):
            continue
        if isinstance(mine, nn.Parameter) and mine.shape != theirs.shape:
            faults.append(f"{name} is {tuple(theirs.shape)} there and {tuple(mine.shape)} here")
        elif mine.dtype in (torch.float16, torch.bfloat16) and theirs.dtype == torch.float32:
            widen.append(mine)  # master weights of mixed precision must not be rounded on the way
    if faults:
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise CheckpointError(
            f"The checkpoint is of another {what}: {'; '.join(faults[:3])}{more}. "
            f"Build the {what} that it was saved from, or start a new run without `resume`."
        )
    for tensor in widen:
        tensor.data = tensor.data.float()
    state = type(current)((names[name], value) for name, value in saved.items())
    state._metadata = getattr(current, "_metadata", None)  # type: ignore[attr-defined]
    module.load_state_dict(state, strict=not left_out)


def optimizer_state(optimizer: Optimizer, names: Mapping[nn.Parameter, str]) -> dict[str, Any]:
    groups = [
        {**group_settings(group), "params": [names[parameter] for parameter in group["params"]]}
        for group in optimizer.param_groups
    ]
    state = {
        names[parameter]: dict(optimizer.state[parameter])
        for group in optimizer.param_groups
        for parameter in group["params"]
        if optimizer.state.get(parameter)
    }
    return {"class": type(optimizer).__name__, "groups": groups, "state": state}


def group_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: group[key] for key in group if key not in ("params", "param_names", *_KERNEL_CHOICES)}


def load_optimizer(optimizer: Optimizer, saved: Mapping[str, Any], parameters: Mapping[str, nn.Parameter]) -> None:
    fix = "Build the optimizer that it was saved from, or load only its weights with pt.load_weights(path)."
    if saved["class"] != type(optimizer).__name__:
        raise CheckpointError(
            f"The checkpoint's optimizer is {saved['class']}, and this one is {type(optimizer).__name__}. {fix}"
        )
    names = {parameter: name for name, parameter in parameters.items()}
    for index, group in enumerate(optimizer.param_groups):
        theirs = saved["groups"][index]["params"] if index < len(saved["groups"]) else []
        if differing := sorted({names[parameter] for parameter in group["params"]} ^ set(theirs)):
            raise CheckpointError(
                f"The checkpoint's optimizer has other parameters in group {index}: {differing[0]} is in "
                f"only one of the two. {fix}"
            )
    for group in saved["groups"][len(optimizer.param_groups) :]:  # groups added while the run went on
        optimizer.add_param_group({"params": [parameters[name] for name in group["params"]]})
    packed = optimizer.state_dict()
    packed["state"] = {}
    for group, live, theirs in zip(packed["param_groups"], optimizer.param_groups, saved["groups"]):
        group.update(group_settings(theirs))
        for number, parameter in zip(group["params"], live["params"]):
            if names[parameter] in saved["state"]:
                state = saved["state"][names[parameter]]
                packed["state"][number] = {key: _laid_out_like(parameter, value) for key, value in state.items()}
    optimizer.load_state_dict(packed)


def _laid_out_like(parameter: torch.Tensor, value: Any) -> Any:
    """Fused kernels read a parameter and its state as flat memory, so channels_last has to be on both."""
    is_alike = isinstance(value, torch.Tensor) and value.shape == parameter.shape and not value.is_sparse
    if parameter.is_contiguous() or not is_alike:
        return value
    return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
