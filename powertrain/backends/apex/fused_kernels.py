"""Runs torch's optimizers and norm layers on APEX's fused kernels. Their state dicts stay those of torch."""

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
_FUSED_OPTIMIZERS: dict[type, str] = {
    torch.optim.Adam: "FusedAdam",
    torch.optim.AdamW: "FusedAdam",
    torch.optim.SGD: "FusedSGD",
}


@contextlib.contextmanager
def fused_norms(module: nn.Module) -> Iterator[int]:
    """A context in which the LayerNorm and RMSNorm layers of ``module`` use APEX. It gives their number."""
    kinds = {layer: type(layer) for layer in module.modules() if type(layer) in _FUSED_NORMS}
    for layer, kind in kinds.items():
        layer.__class__ = _FUSED_NORMS[kind]
    try:
        yield len(kinds)
    finally:
        for layer, kind in kinds.items():
            layer.__class__ = kind


def why_unsupported(optimizer: Optimizer) -> str | None:
    """The reason why APEX cannot make this optimizer's update, or None if it can."""
    if type(optimizer) not in _FUSED_OPTIMIZERS:
        return f"APEX has no fused {type(optimizer).__name__}"
    for group in optimizer.param_groups:
        for setting in ("amsgrad", "maximize", "capturable"):
            if group.get(setting):
                return f"APEX's {_FUSED_OPTIMIZERS[type(optimizer)]} is not used with {setting}"
        if any(parameter.requires_grad and parameter.dtype != torch.float32 for parameter in group["params"]):
            return "its kernels are used on fp32 weights only"
    return None


def _suits_kernels(parameter: nn.Parameter, state: dict[str, Any]) -> bool:
    """They read tensors as flat memory, and update nothing if the last one in their list is empty."""
    if parameter.grad is None or not parameter.numel():
        return False
    tensors = [parameter, parameter.grad, *(value for key, value in state.items() if key != "step")]
    return any(all(tensor.is_contiguous(memory_format=layout) for tensor in tensors) for layout in _LAYOUTS)


class FusedStep:
    """Makes the update with APEX in a pre-hook of ``optimizer.step()``, and hides those gradients from the step itself.

    Torch's step then updates only the parameters that the kernels cannot take.

    Args:
        optimizer: The user's. APEX reads and writes its state.
        cleanup: Removes the hooks.

    Attributes:
        name: That of APEX's optimizer class.
    """

    def __init__(self, optimizer: Optimizer, cleanup: contextlib.ExitStack) -> None:
        self.optimizer = optimizer
        self.name = _FUSED_OPTIMIZERS[type(optimizer)]
        self._is_adam = self.name == "FusedAdam"
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        # Each call gives it another group and the state, so one parameter is enough to build it.
        self._fused = getattr(importlib.import_module("apex.optimizers"), self.name)(parameters[:1], lr=0.0)
        self._hidden_gradients: dict[nn.Parameter, torch.Tensor | None] = {}
        self._pre_hook = cleanup.enter_context(optimizer.register_step_pre_hook(self._step))
        cleanup.enter_context(optimizer.register_step_post_hook(self._restore_gradients))

    def run_after_other_hooks(self) -> None:
        """Pre-hooks that were registered later, such as the engine's for manual steps, have to precede the update."""
        pre_hooks: Any = self._pre_hook.hooks_dict_ref()
        pre_hooks.move_to_end(self._pre_hook.id)

    def _step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        with torch.enable_grad():
            loss = closure() if closure else None
        stepped = []
        with torch.no_grad():
            for group in optimizer.param_groups:
                # APEX has one step count for a group, so parameters with different counts need separate calls.
                by_step_count = collections.defaultdict(list)
                for parameter in group["params"]:
                    if _suits_kernels(parameter, optimizer.state.get(parameter, {})):
                        by_step_count[self._count_step(parameter)].append(parameter)
                        stepped.append(parameter)
                for step_count, parameters in by_step_count.items():
                    self._step_group({**group, "params": parameters, "lr": float(group["lr"])}, step_count)
        self._hidden_gradients = gradients.set_aside(stepped)
        return args[:1], {"closure": lambda: loss}

    def _count_step(self, parameter: nn.Parameter) -> int:
        """Count this step, and return how many came before it. For SGD it only matters whether any did."""
        if not self._is_adam:
            return int("momentum_buffer" in self.optimizer.state.get(parameter, ()))
        state = self.optimizer.state[parameter]
        if not state:
            state.update(exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
        step_count = int(state.get("step", 0))
        state["step"] = torch.tensor(step_count + 1.0, dtype=torch.float32, device="cpu")
        return step_count

    def _step_group(self, group: dict[str, Any], step_count: int) -> None:
        fused = self._fused
        fused.param_groups = [group]
        fused.state = self.optimizer.state
        if self._is_adam:
            group.update(step=step_count, bias_correction=True, betas=tuple(map(float, group["betas"])))
            fused.adam_w_mode = int(group["decoupled_weight_decay"])
            fused.param_groups_master = [{"params": [None] * len(group["params"])}]
        elif not group["momentum"]:  # it wants buffers all the same, and never reads them
            fused.state = {parameter: {"momentum_buffer": parameter.grad} for parameter in group["params"]}
        fused.step()

    def _restore_gradients(self, *_: Any) -> None:
        for parameter, gradient in self._hidden_gradients.items():
            parameter.grad = gradient
        self._hidden_gradients = {}
