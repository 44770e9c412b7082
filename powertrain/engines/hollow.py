"""Parameters that keep their identity and shape while their values are elsewhere."""

from __future__ import annotations

import math

import torch
from torch import nn

from powertrain.checkpoints.pages import drop_file_pages


def blank_like(tensor: torch.Tensor, device: torch.device, shape: torch.Size | None = None) -> torch.Tensor:
    """It takes no memory, and reads as NaN, so that a stale reference does not go unnoticed."""
    value = math.nan if tensor.is_floating_point() else 0
    return torch.full((), value, dtype=tensor.dtype, device=device).expand(tensor.shape if shape is None else shape)


def is_hollow(parameter: torch.Tensor) -> bool:
    return parameter.numel() > 1 and parameter.layout == torch.strided and not any(parameter.stride())


def hollow(parameter: nn.Parameter, device: torch.device | None = None) -> None:
    """Free a parameter's memory."""
    is_plain = type(parameter) is nn.Parameter and parameter.is_floating_point() and parameter.is_contiguous()
    if is_plain and parameter.numel() > 1:
        drop_file_pages(parameter)
        parameter.data, parameter.grad = blank_like(parameter, device or parameter.device), None


def make_room(module: nn.Module) -> None:
    """Give hollow parameters memory again, to load values into."""
    for parameter in filter(is_hollow, module.parameters()):
        parameter.data = torch.empty_like(parameter, memory_format=torch.contiguous_format)
