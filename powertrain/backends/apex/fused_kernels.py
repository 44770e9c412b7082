"""Has APEX's fused kernels do the work of torch's optimizers and norms, whose state and names stay torch's."""

from __future__ import annotations

import collections
import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from powertrain.compute import gradients


def _norms() -> Any:
    return importlib.import_module("apex.normalization.fused_layer_norm")


class _FusedLayerNorm(nn.LayerNorm):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.weight is None:
            return _norms().fused_layer_norm(input, self.normalized_shape, self.eps)
        bias = torch.zeros_like(self.weight) if self.bias is None else self.bias
        return _norms().fused_layer_norm_affine(input, self.weight, bias, self.normalized_shape, self.eps)


class _FusedRMSNorm(nn.RMSNorm):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if self.eps is None else self.eps
        if self.weight is None:
            return _norms().fused_rms_norm(x, self.normalized_shape, eps)
        return _norms().fused_rms_norm_affine(x, self.weight, self.normalized_shape, eps)


_FUSED_NORMS: dict[type, type] = {nn.LayerNorm: _FusedLayerNorm, nn.RMSNorm: _FusedRMSNorm}
_LAYOUTS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
TWINS: dict[type, str] = {torch.optim.Adam: "FusedAdam", torch.optim.AdamW: "FusedAdam", torch.optim.SGD: "FusedSGD"}


@contextlib.contextmanager
def fused_norms(module: nn.Module) -> Iterator[int]:
    """Gives the number of layers swapped."""
    kinds = {layer: type(layer) for layer in module.modules() if type(layer) in _FUSED_NORMS}
    for layer, kind in kinds.items():
        layer.__class__ = _FUSED_NORMS[kind]
    try:
        yield len(kinds)
    finally:
        for layer, kind in kinds.items():
            layer.__class__ = kind


def why_no_twin(optimizer: Optimizer) -> str | None:
    if type(optimizer) not in TWINS:
        return f"APEX has no fused {type(optimizer).__name__}"
    for group in optimizer.param_groups:
        for setting in (setting for setting in ("amsgrad", "maximize", "capturable") if group.get(setting)):
            return f"APEX's {TWINS[type(optimizer)]} is not used with {setting}"
        if any(parameter.requires_grad and parameter.dtype != torch.float32 for parameter in group["params"]):
            return "its kernels are used on fp32 weights only"
    return None


def _suits_kernels(parameter: nn.Parameter, state: dict[str, Any]) -> bool:
    """They read all as flat memory. And an empty tensor at a list's end keeps the others from being stepped."""
    if parameter.grad is None or not parameter.numel():
        return False
    tensors = [parameter, parameter.grad, *(value for key, value in state.items() if key != "step")]
    return any(all(tensor.is_contiguous(memory_format=layout) for tensor in tensors) for layout in _LAYOUTS)


class FusedTwin:
    """Makes the update within the user's ``optimizer.step()``, which then finds only what the kernels cannot take."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.is_adam = optimizer, TWINS[type(optimizer)] == "FusedAdam"
        kind = getattr(importlib.import_module("apex.optimizers"), TWINS[type(optimizer)])
        self.fused = kind(self._parameters()[:1], lr=0.0)

    def _parameters(self) -> list[nn.Parameter]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with self.optimizer.register_step_pre_hook(self._step), self.optimizer.register_step_post_hook(self._restore):
            yield

    def _step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        with torch.enable_grad():
            loss = closure() if closure else None
        stepped = []
        with torch.no_grad():
            for group in optimizer.param_groups:
                # APEX counts steps for a whole group, so each age takes a call of its own.
                ages = collections.defaultdict(list)
                for parameter in (p for p in group["params"] if _suits_kernels(p, optimizer.state.get(p, {}))):
                    ages[self._age(parameter, group)].append(parameter)
                    stepped.append(parameter)
                for age, parameters in ages.items():
                    self._step_group({**group, "params": parameters, "lr": float(group["lr"])}, age)
        self._gradients = gradients.set_aside(stepped)
        return args[:1], {"closure": lambda: loss}

    def _age(self, parameter: nn.Parameter, group: dict[str, Any]) -> int:
        if not self.is_adam:
            return int("momentum_buffer" in self.optimizer.state.get(parameter, ()))
        state = self.optimizer.state[parameter]
        if not state:
            state.update(exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
        age = int(state.get("step", 0))
        state["step"] = torch.tensor(age + 1.0, dtype=torch.float32, device="cpu")
        return age

    def _step_group(self, group: dict[str, Any], age: int) -> None:
        fused = self.fused
        fused.param_groups, fused.state = [group], self.optimizer.state
        if self.is_adam:
            group.update(step=age, bias_correction=True, betas=tuple(map(float, group["betas"])))
            fused.adam_w_mode = int(group["decoupled_weight_decay"])
            fused.param_groups_master = [{"params": [None] * len(group["params"])}]
        elif not group["momentum"]:  # it wants buffers all the same, and never reads them
            fused.state = {parameter: {"momentum_buffer": parameter.grad} for parameter in group["params"]}
        fused.step()

    def _restore(self, *_: Any) -> None:
        for parameter, gradient in self._gradients.items():
            parameter.grad = gradient
        self._gradients = {}
