"""Parameters that keep their identity and shape while their values are elsewhere."""

from __future__ import annotations

import math

import torch
from torch import nn


def hollow(parameter: nn.Parameter, device: torch.device | None = None) -> None:
    """Free a parameter's memory. It reads as NaN, so that a stale reference does not go unnoticed."""
    is_plain = type(parameter) is nn.Parameter and parameter.is_floating_point() and parameter.is_contiguous()
    if is_plain and parameter.numel() > 1:
        nan = torch.full((), math.nan, dtype=parameter.dtype, device=device or parameter.device)
        parameter.data, parameter.grad = nan.expand(parameter.shape), None


def make_room(module: nn.Module) -> None:
    """Give hollow parameters memory again, to load values into."""
    for parameter in module.parameters():
        if parameter.numel() > 1 and not any(parameter.stride()):
            parameter.data = torch.empty_like(parameter, memory_format=torch.contiguous_format)
