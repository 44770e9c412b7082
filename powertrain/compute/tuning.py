"""The option ``channels_last``, which the user or the engine ``auto`` turns on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

_LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}


def convolutions(root: nn.Module) -> list[Any]:
    kinds = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)
    return [module for module in root.modules() if isinstance(module, kinds)]


def _input_to_channels_last(layer: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    if not args or not isinstance(args[0], torch.Tensor) or args[0].ndim != len(layer.kernel_size) + 2:
        return args
    return args[0].contiguous(memory_format=_LAYOUTS[args[0].ndim]), *args[1:]


@contextlib.contextmanager
def channels_last(root: nn.Module) -> Iterator[None]:
    """A context in which convolutions get their inputs in channels-last format, which decides their kernels.

    The weights stay contiguous, as sharding, fused optimizers and checkpoints need them.
    """
    with contextlib.ExitStack() as undo:
        for layer in convolutions(root):
            undo.enter_context(layer.register_forward_pre_hook(_input_to_channels_last))
        yield
