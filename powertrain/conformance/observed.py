"""What is compared, and how."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

Observed = dict[str, torch.Tensor]


def final_state(model: nn.Module, optimizers: Mapping[str, Optimizer]) -> Observed:
    values = {f"weight {name}": value for name, value in model.state_dict().items() if torch.is_tensor(value)}
    names: dict[Any, str] = {parameter: name for name, parameter in model.named_parameters()}
    for optimizer in optimizers.values():
        for parameter, state in optimizer.state.items():
            for key, value in state.items():
                # LBFGS keeps ratios of small differences, which magnify rounding; its weights are compared.
                if isinstance(value, (torch.Tensor, int)) and not isinstance(optimizer, torch.optim.LBFGS):
                    values[f"optimizer {key} of {names[parameter]}"] = torch.as_tensor(value)
    return {name: tensor.detach().to("cpu", torch.float64, copy=True) for name, tensor in values.items()}


def numbers(prefix: str, values: Mapping[str, Any]) -> Observed:
    return {f"{prefix} {name}": torch.tensor(float(value), dtype=torch.float64) for name, value in values.items()}


def differences(actual: Observed, expected: Observed) -> dict[str, float]:
    """The largest difference under each name: absolute for weights, else relative where the value is over 1."""
    found = {}
    for name in [
        *expected,
        *(name for name in actual if name not in expected and name.startswith(("weight", "optimizer"))),
    ]:
        if name not in actual or name not in expected or actual[name].shape != expected[name].shape:
            found[name] = math.inf
            continue
        scale = 1.0 if name.startswith("weight") else expected[name].abs().clamp(min=1)
        found[name] = ((actual[name] - expected[name]).abs() / scale).nan_to_num(math.inf).max().item()
    return found
