"""SyncBatchNorm across the data-parallel ranks, on any device, without replacing the user's layers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from powertrain.compat.modules import AnyShapeBatchNorm, SyncBatchNormFunction


class _Synchronise(TorchFunctionMode):
    """Intercepts ``F.batch_norm``, so that subclasses of BatchNorm keep their own forward."""

    group: Any = None  # set while a micro-batch runs
    is_padding = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm and self.group is not None:
            func = self._batch_norm
        return func(*args, **(kwargs or {}))

    def _batch_norm(
        self,
        input: torch.Tensor,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        weight: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> torch.Tensor:
        if not training:
            return F.batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
        wide = torch.promote_types(input.dtype, torch.float32)
        if input.is_cuda and running_mean is None:  # the kernel would take its fp32 counts for the input's type
            running_mean, running_var = input.new_zeros(2, input.shape[1], dtype=wide)
        layer = (weight, bias, running_mean, running_var, eps, momentum, self.group)
        if not input.is_cuda:
            return _SyncBatchNorm.apply(input, *layer, self.is_padding)
        if not self.is_padding:
            return SyncBatchNormFunction.apply(input, *layer, dist.get_world_size(self.group))
        # An empty input keeps a padding micro-batch out of the statistics. It needs the dtype of the other ranks' sums.
        empty = SyncBatchNormFunction.apply(input[:0].to(wide), *layer, dist.get_world_size(self.group))
        # Weight and bias need a gradient now, so that DDP's reductions start in the same order everywhere.
        touched = sum((tensor.sum() for tensor in (weight, bias) if tensor is not None), empty.sum())
        return (input + touched).to(input.dtype) * 0


# One for the process, so that the hooks are plain functions and a model with them can still be copied.
_MODE = _Synchronise()


def _enter(layer: nn.Module, args: Any) -> None:
    _MODE.__enter__()


def _leave(layer: nn.Module, args: Any, output: Any) -> None:
    _MODE.__exit__(None, None, None)


@contextlib.contextmanager
def synchronisable(layers: Sequence[nn.Module]) -> Iterator[None]:
    """Hook the layers, so that they take part in ``synchronised``."""
    with contextlib.ExitStack() as undo:
        for layer in layers:
            if type(layer) is nn.SyncBatchNorm:  # its own forward refuses CPU tensors, and would count padding
                layer.__class__ = AnyShapeBatchNorm  # type: ignore[assignment]
                undo.callback(setattr, layer, "__class__", nn.SyncBatchNorm)
            undo.enter_context(layer.register_forward_pre_hook(_enter))
            undo.enter_context(layer.register_forward_hook(_leave, always_call=True))
        yield


@contextlib.contextmanager
def synchronised(group: Any, is_padding: bool) -> Iterator[None]:
    """While this lasts, the layers made ``synchronisable`` normalise over ``group``."""
    _MODE.group = group
    _MODE.is_padding = is_padding
    try:
        yield
    finally:
        _MODE.group = None


def is_synchronising() -> bool:
    """Whether a micro-batch with synchronised layers is running, forward or backward."""
    return _MODE.group is not None


class _SyncBatchNorm(torch.autograd.Function):
    """The arithmetic of torch's SyncBatchNorm, whose kernels exist only for CUDA."""

    @staticmethod
    def forward(
        ctx: Any,
        input: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        eps: float,
        momentum: float,
        group: Any,
        is_padding: bool,
    ) -> torch.Tensor:
        dtype = torch.promote_types(input.dtype, torch.float32)
        sums = input.new_zeros(3, input.shape[1], dtype=torch.float64)
        if input.numel() and not is_padding:
            mean, variance = (s.double() for s in torch.batch_norm_update_stats(input.to(dtype), None, None, 0))
            sums = torch.stack([torch.ones_like(mean), mean, variance + mean**2]) * (input.numel() // len(mean))
        dist.all_reduce(sums, group=group)
        count = sums[0, 0].item()
        if count < 2:
            raise ValueError(f"Expected more than 1 value per channel when training, got {tuple(input.shape)}")
        mean = sums[1] / count
        variance = (sums[2] / count - mean**2).clamp(min=0)
        if running_mean is not None and running_var is not None:
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((variance * count / (count - 1)).to(running_var.dtype), momentum)
        mean, variance = mean.to(dtype), variance.to(dtype)
        weight = torch.ones_like(mean) if weight is None else weight.to(dtype)
        ctx.save_for_backward(input, weight, mean, variance)
        ctx.settings = eps, count, group, is_padding
        return F.batch_norm(input, mean, variance, weight, None if bias is None else bias.to(dtype), eps=eps)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, output_grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        input, weight, mean, variance = ctx.saved_tensors
        eps, count, group, is_padding = ctx.settings
        if is_padding:
            output_grad = torch.zeros_like(output_grad)
        # The gradient with the statistics held fixed. The term that goes through them is subtracted below.
        input_grad, weight_grad, bias_grad = torch.ops.aten.native_batch_norm_backward(
            output_grad, input, weight, mean, variance, None, None, False, eps, [True, True, True]
        )
        sums = torch.stack([weight_grad, bias_grad])
        dist.all_reduce(sums, group=group)
        if not is_padding:
            scale = weight * (variance + eps).rsqrt() / count
            input_grad -= F.batch_norm(input, mean, variance, sums[0] * scale, sums[1] * scale, eps=eps)
        gradients = (input_grad, weight_grad, bias_grad, *[None] * 6)
        return tuple(g if needed else None for g, needed in zip(gradients, ctx.needs_input_grad))
