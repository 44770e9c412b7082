"""Lets gradients accumulate over micro-batches when ``torch.compile`` replays the model as CUDA graphs."""

from __future__ import annotations

import sys
from collections.abc import Iterable

import torch
from torch import nn

MODULE = "torch._inductor.cudagraph_trees"


def may_use_cuda_graphs() -> bool:
    """Torch imports this with the first graph, whether the option ``compile`` or the user's own code asks for one."""
    return MODULE in sys.modules


def copy_new_gradients(parameters: Iterable[nn.Parameter], copied: set[nn.Parameter]) -> None:
    """A parameter's first gradient lies in the graph's memory, which the next forward overwrites.

    Starting from zeros would avoid that too, but then an unused parameter would decay.
    """
    for parameter in parameters:
        if parameter not in copied and type(parameter.grad) is torch.Tensor:
            parameter.grad = parameter.grad.clone()
            copied.add(parameter)
