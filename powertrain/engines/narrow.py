"""Helps a model compute with 16-bit weights whose fp32 masters are elsewhere."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

# Their kernels take 16-bit inputs with fp32 weights, but not 16-bit weights with fp32 statistics.
_ALWAYS_WIDE = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, ParametrizationList)
# Elements at a time, which bounds the temporaries: to what the host's cache holds, and to what keeps a device busy.
_HOST_CHUNK, _DEVICE_CHUNK = 2**17, 2**23


def _parts(layer: nn.Module) -> list[nn.Module]:
    return [layer, layer.out_proj] if isinstance(layer, nn.MultiheadAttention) else [layer]  # it calls no child


def _widen(layer: nn.Module, args: Any) -> None:
    weight = next(weight for weight in layer._parameters.values() if weight is not None)
    if isinstance(layer, _ALWAYS_WIDE) or not torch.is_autocast_enabled(weight.device.type):
        for part in _parts(layer):
            narrow = {name: p for name, p in part._parameters.items() if p is not None and p.is_floating_point()}
            vars(part)["_narrow_weights"] = narrow
            part._parameters.update({name: weight.float() for name, weight in narrow.items()})  # type: ignore[misc]


def _restore(layer: nn.Module, args: Any, output: Any) -> None:
    for part in (part for part in _parts(layer) if hasattr(part, "_narrow_weights")):
        part._parameters.update(vars(part).pop("_narrow_weights"))


@contextlib.contextmanager
def widened_where_needed(module: nn.Module, narrowed: set[nn.Parameter]) -> Iterator[None]:
    """Give fp32 copies to norms, and to any layer that is called with autocast off, as in a callback."""
    with contextlib.ExitStack() as undo:
        for layer in module.modules():
            if not narrowed.isdisjoint(layer.parameters(recurse=False)):
                undo.enter_context(layer.register_forward_pre_hook(_widen, prepend=True))
                undo.enter_context(layer.register_forward_hook(_restore, always_call=True))
        yield


@torch.no_grad()
def keep_changes(master: torch.Tensor, working: torch.Tensor) -> None:
    """Carry into a master what the user has done to the model's own weights, such as clamping."""
    if master.dtype == working.dtype:
        master.copy_(working)
        return
    size = _HOST_CHUNK if master.is_cpu else _DEVICE_CHUNK
    for exact, rounded in zip(master.view(-1).split(size), working.reshape(-1).split(size)):
        torch.where(exact.to(rounded.dtype) == rounded, exact, rounded, out=exact)
