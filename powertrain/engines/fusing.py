"""Turns on torch's fused Adam kernel where the user has left the choice of kernel open."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from powertrain.engines.hollow import is_hollow


def can_fuse(optimizer: Optimizer) -> bool:
    """The kernel reads each tensor as flat memory, so all must be dense, contiguous and of one kind."""
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        return False
    for group in optimizer.param_groups:
        if group["fused"] is not None or group["foreach"] is not None or group["capturable"] or group["differentiable"]:
            return False
        if any(isinstance(value, torch.Tensor) for value in (group["lr"], *group["betas"])):
            return False
        for parameter in (parameter for parameter in group["params"] if not is_hollow(parameter)):
            if type(parameter).__name__ not in ("Parameter", "DTensor") or not (parameter.is_cpu or parameter.is_cuda):
                return False
            if not all(map(_is_flat, (parameter, *optimizer.state.get(parameter, {}).values()))):
                return False
    return True


def _is_flat(tensor: Any) -> bool:
    is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
    return is_dense and tensor.dtype == torch.float32 and tensor.is_contiguous()


@contextlib.contextmanager
def fused(optimizer: Optimizer) -> Iterator[None]:
    count = len(optimizer.param_groups)

    def switch(is_on: bool) -> None:
        for group in optimizer.param_groups[:count]:
            group["fused"] = is_on or None
            for parameter in group["params"]:  # the fused kernel counts steps on the device
                if state := optimizer.state.get(parameter):
                    state["step"] = state["step"].to(parameter.device if is_on else "cpu")

    switch(True)
    try:
        yield
    finally:
        switch(False)
