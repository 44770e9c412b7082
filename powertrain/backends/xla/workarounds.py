"""Makes torch-xla 2.9 behave as torch's other devices do: in moving a model, BatchNorm, dropout and inference mode."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from powertrain.compat.autograd import swap_tensor_impl
from powertrain.compat.modules import own_buffers
from powertrain.compute.gradients import outside_inference_mode

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)


def move_in_place(module: nn.Module, device: torch.device) -> None:
    """``module.to`` would make new parameters, which unties weights and leaves the optimizers with the old ones."""
    for parameter in module.parameters():
        if parameter.device != device:
            parameter.grad = None
            moved = nn.Parameter(parameter.detach().to(device), parameter.requires_grad)
            swap_tensor_impl(parameter, moved)
    copies = {buffer: buffer.to(device) for buffer in module.buffers()}
    for buffers in map(own_buffers, module.modules()):
        buffers.update({name: copies[buffer] for name, buffer in buffers.items() if buffer is not None})


class MatchOtherDevices(TorchFunctionMode):
    """Corrects BatchNorm's running variance, and runs inference mode as ``no_grad``.

    With ``host_dropout``, it also draws dropout masks on the CPU.
    """

    def __init__(self, host_dropout: bool) -> None:
        super().__init__()
        self.host_dropout = host_dropout

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():  # in it, XLA cannot make a view of a weight
            with outside_inference_mode():
                return self.__torch_function__(func, types, args, kwargs)
        if func is F.batch_norm:
            return _batch_norm(*args, **kwargs)
        if self.host_dropout and func in _DROPOUTS and kwargs["training"] and kwargs["p"]:
            mask = func(torch.ones(args[0].shape, device="cpu"), **kwargs)
            return args[0] * mask.to(args[0].device, args[0].dtype)
        return func(*args, **kwargs)


def _batch_norm(input: torch.Tensor, running_mean: Any, running_var: Any, **settings: Any) -> torch.Tensor:
    """XLA's kernel keeps the biased variance, where torch's keep the unbiased one (2.9)."""
    if running_var is None or not settings["training"]:
        return F.batch_norm(input, running_mean, running_var, **settings)
    output = F.batch_norm(input, None, None, **settings)
    with torch.no_grad():
        variance, mean = torch.var_mean(input.to(running_var.dtype), [0, *range(2, input.ndim)])
        running_mean += (mean - running_mean) * settings["momentum"]
        running_var += (variance - running_var) * settings["momentum"]
    return output


def device_module(xla_model: Any) -> Any:
    """What torch.utils.checkpoint looks for as ``torch.xla``, to draw the same dropout masks again."""
    return types.SimpleNamespace(
        _initialized=True,
        is_available=lambda: False,  # to torch's other searches for devices
        device=lambda index: contextlib.nullcontext(),
        get_rng_state=lambda device=None: xla_model.get_rng_state(),
        set_rng_state=lambda state, device=None: xla_model.set_rng_state(state),
    )
