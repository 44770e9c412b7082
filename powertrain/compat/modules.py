"""The private tables of ``nn.Module``, which are the same in torch 2.9 to 2.16."""

from __future__ import annotations

import torch
from torch import nn


def move_own_tensors(module: nn.Module, device: torch.device) -> None:
    """``module.to(device)`` without its children."""
    module._apply(lambda tensor: tensor.to(device), recurse=False)
