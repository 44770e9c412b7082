"""Helps a model compute with 16-bit weights whose fp32 masters are elsewhere."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

_NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm)


def _widen(layer: nn.Module, args: Any) -> None:
    narrow = {name: weight for name, weight in layer._parameters.items() if weight is not None}
    vars(layer)["_narrow_weights"] = narrow
    layer._parameters.update({name: weight.float() for name, weight in narrow.items()})  # type: ignore[misc]


def _restore(layer: nn.Module, args: Any, output: Any) -> None:
    layer._parameters.update(vars(layer).pop("_narrow_weights", {}))


@contextlib.contextmanager
def widened_norms(module: nn.Module, narrowed: set[nn.Parameter]) -> Iterator[None]:
    """Kernels of norms take 16-bit inputs with fp32 weights, but not 16-bit weights with fp32 statistics."""
    with contextlib.ExitStack() as undo:
        for layer in module.modules():
            if isinstance(layer, _NORMS) and not narrowed.isdisjoint(layer.parameters(recurse=False)):
                undo.enter_context(layer.register_forward_pre_hook(_widen))
                undo.enter_context(layer.register_forward_hook(_restore, always_call=True))
        yield


@torch.no_grad()
def keep_changes(master: torch.Tensor, working: torch.Tensor) -> None:
    """Carry into a master what the user has done to the model's own weights, such as clamping."""
    if master.dtype == working.dtype:
        master.copy_(working)
    else:
        master.copy_(torch.where(master.to(working.dtype) == working, master, working))
