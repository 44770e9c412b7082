"""Mixed precision: which dtype to compute in, and the loss scale that fp16 needs."""

from __future__ import annotations

import contextlib
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from powertrain.compat.modules import NormBase
from powertrain.compat.tensors import cpu_has_bf16
from powertrain.errors import UnsupportedError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_NO_CONTEXT = contextlib.nullcontext()


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.version.hip) or torch.cuda.get_device_capability(device)[0] >= 8
    if device.type == "xla":
        return True
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    if device.type == "cpu":
        return cpu_has_bf16()
    module = torch.get_device_module(device)
    return hasattr(module, "is_bf16_supported") and module.is_bf16_supported()


def choose_precision(wanted: str, device: torch.device) -> str:
    """A key of ``DTYPES`` for the option ``precision``. "amp" is bf16, or fp16 on an accelerator that lacks it."""
    if wanted in ("fp32", "fp16"):
        return wanted
    if device.type == "cpu" or has_native_bf16(device):
        return "bf16"
    if wanted == "amp":
        return "fp16"
    raise UnsupportedError(f"The device {device} has no native bf16. Use precision='fp16' or 'fp32'.")


def autocast(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    return _NO_CONTEXT if precision == "fp32" else torch.autocast(device.type, DTYPES[precision])


def upcast_trainable(module: nn.Module) -> None:
    """Cast trainable 16-bit weights to fp32, where small updates are not rounded away."""
    for parameter in module.parameters():
        if parameter.requires_grad and parameter.dtype in (torch.float16, torch.bfloat16):
            parameter.data = parameter.data.float()
    for layer in module.modules():  # BatchNorm's kernels need statistics of their weight's dtype
        if isinstance(layer, NormBase) and layer.affine and layer.weight.requires_grad:
            layer.to(layer.weight.dtype)


class LossScale:
    """The dynamic loss scale of fp16, on the schedule of ``torch.amp.GradScaler``.

    That class looks for overflows on each rank. Here they show in the global gradient norm, which the step reads
    anyway, and which is the same on all ranks.
    """

    GROWTH_INTERVAL = 2000

    def __init__(self, initial: float, enabled: bool) -> None:
        self.enabled = enabled
        self.value = initial if enabled else 1.0
        self.good_steps = 0

    def update(self, overflowed: bool) -> None:
        if not self.enabled:
            return
        self.good_steps = 0 if overflowed else self.good_steps + 1
        if overflowed:
            self.value /= 2
        elif self.good_steps == self.GROWTH_INTERVAL:
            self.value *= 2
            self.good_steps = 0

    def explains_overflow(self) -> bool:
        """Below 1 the scale shrinks gradients, so it is no longer what makes them infinite."""
        return self.enabled and self.value >= 1

    def state_dict(self) -> dict[str, float] | None:
        return {"value": self.value, "good_steps": self.good_steps} if self.enabled else None

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if self.enabled and state:
            self.value, self.good_steps = state["value"], state["good_steps"]
