"""The options ``channels_last`` and ``keep_freed_memory``, which the user or the engine ``auto`` turns on."""

from __future__ import annotations

import contextlib
import ctypes
import platform
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from powertrain.errors import UnsupportedError

_LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # parameters of mallopt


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


def has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """A context in which glibc keeps freed memory. Otherwise each step takes page faults for its large tensors."""
    if not has_glibc():
        raise UnsupportedError("keep_freed_memory sets glibc's allocator, which this system lacks. Unset it.")
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:  # mallopt has ended glibc's own tuning of the thresholds, so set them to where that would end up
        libc.mallopt(_MMAP_MAX, 65536)
        libc.mallopt(_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_TRIM_THRESHOLD, 2**26)
        libc.malloc_trim(0)
