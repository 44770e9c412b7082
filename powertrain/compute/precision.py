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

    That class looks for overflows on each rank. Here they show in the global gradient norm, which is the same on all
    ranks. While the steps do not read that, the scale stays on the device too.
    """

    GROWTH_INTERVAL = 2000

    def __init__(self, initial: float, enabled: bool) -> None:
        self.enabled = enabled
        self._value = initial if enabled else 1.0
        self._good_steps = 0
        self._on_device: tuple[torch.Tensor, torch.Tensor] | None = None  # those two, where they are newer

    def _fetch(self) -> None:
        if self._on_device is not None:
            self._value, good_steps = torch.stack(self._on_device).tolist()
            self._good_steps, self._on_device = int(good_steps), None

    @property
    def value(self) -> float:
        """Reading it may wait for the device."""
        self._fetch()
        return self._value

    @value.setter
    def value(self, value: float) -> None:
        self._fetch()
        self._value = value

    @property
    def good_steps(self) -> int:
        """Since the scale has last changed."""
        self._fetch()
        return self._good_steps

    @good_steps.setter
    def good_steps(self, count: int) -> None:
        self._fetch()
        self._good_steps = count

    @property
    def wherever_it_is(self) -> float | torch.Tensor:
        """The value, without a wait."""
        return self._value if self._on_device is None else self._on_device[0]

    def unscaled(self, number: float | torch.Tensor) -> float | torch.Tensor:
        """``number`` divided by the scale, without a wait."""
        if not self.enabled:
            return number
        return number / (self._value if self._on_device is None else self._on_device[0].double())

    def update_on_device(self, has_updated: torch.Tensor, has_nonfinite_gradient: torch.Tensor) -> torch.Tensor:
        """As ``update``, without a wait. Returns whether the step has overflowed."""
        value, good_steps = self._on_device or (
            torch.full((), number, dtype=torch.float32, device=has_updated.device)
            for number in (self._value, self._good_steps)
        )
        overflowed = has_nonfinite_gradient & (value >= 1)
        good_steps = good_steps + has_updated
        grows = good_steps == self.GROWTH_INTERVAL
        value = torch.where(overflowed, value / 2, torch.where(grows, value * 2, value))
        self._on_device = value, good_steps.masked_fill(overflowed | grows, 0)
        return overflowed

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
