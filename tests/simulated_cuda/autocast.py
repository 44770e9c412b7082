"""Autocast for the kind "sim". Torch has a table for CUDA, and leaves other accelerators to bring their own."""

import functools

import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten

_IN_16_BITS = [
    aten.linear.default,
    aten.matmul.default,
    aten.mm.default,
    aten.addmm.default,
    aten.bmm.default,
    aten.baddbmm.default,
    aten.conv1d.default,
    aten.conv2d.default,
    aten.conv3d.default,
    aten.convolution.default,
    aten.scaled_dot_product_attention.default,
]
_IN_FP32 = [
    aten.softmax.int,
    aten.log_softmax.int,
    aten.layer_norm.default,
    aten.group_norm.default,
    aten.cross_entropy_loss.default,
    aten.nll_loss.default,
    aten.binary_cross_entropy_with_logits.default,
    aten.kl_div.default,
    aten.mse_loss.default,
    aten.l1_loss.default,
    aten.smooth_l1_loss.default,
    aten.huber_loss.default,
]

_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
_table = torch.library.Library("aten", "IMPL", "AutocastPrivateUse1")
_all_others = torch.library.Library("_", "IMPL", "AutocastPrivateUse1")


def install() -> None:
    _all_others.fallback(torch.library.fallthrough_kernel)
    for op in _IN_16_BITS:
        _table.impl(op, functools.partial(_run_in_16_bits, op))
    for op in _IN_FP32:
        _table.impl(op, functools.partial(_run_in, torch.float32, op))


def _run_in_16_bits(op, *args, **kwargs):
    return _run_in(torch.get_autocast_dtype("sim"), op, *args, **kwargs)


def _run_in(dtype, op, /, *args, **kwargs):
    def cast(tensor):
        is_eligible = tensor.is_sim and tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if is_eligible else tensor

    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
        return op(*args, **kwargs)
