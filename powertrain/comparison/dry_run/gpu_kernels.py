"""Has CPU tensors take a GPU's way through torch, wherever that keeps other tensors for backward than the CPU's."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional

from powertrain.compat.dispatch import tree_map_only
from powertrain.compat.fakes import foreach_on_cpu, has_cuda_autocast_rule, replaced_kernels

# Autocast runs these in fp32 on a GPU, and in 16 bits on a CPU. Those whose results are small are left out.
_FP32_ON_A_GPU = (
    *("layer_norm", "native_layer_norm", "group_norm", "rms_norm", "softmax.int", "log_softmax.int", "softplus"),
    *("exp", "expm1", "log", "log2", "log10", "log1p", "reciprocal", "rsqrt", "sinh", "cosh", "tan", "acos", "asin"),
    *("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar", "erfinv", "cumsum", "cumprod", "cosine_similarity"),
    *(f"upsample_{kind}" for kind in ("nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d", "trilinear3d")),
    "upsample_bicubic2d",
)


def _in_fp32(name: str, *args: Any, **kwargs: Any) -> Any:
    def widen(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor

    packet, _, overload = name.partition(".")
    with torch.autocast("cpu", enabled=False):
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        return operator(*tree_map_only(torch.Tensor, widen, args), **kwargs)


def _dropout(values: torch.Tensor, probability: float, train: bool) -> torch.Tensor:
    """A GPU's mask has one byte an element, and a CPU's is of the values' type."""
    return torch.native_dropout(values, probability, train)[0] if train and probability else values


def _attention(
    query: Any, key: Any, value: Any, mask: Any = None, dropout: float = 0.0, *args: Any, **kwargs: Any
) -> Any:
    """Fused attention keeps no matrix of scores. A CPU's cannot drop out, and a GPU's does so without a mask."""
    dropout = 0.0 if torch.backends.cuda.flash_sdp_enabled() else dropout
    operator = torch.ops.aten.scaled_dot_product_attention.default
    return operator.decompose(query, key, value, mask, dropout, *args, **kwargs)


def _rms_norm(values: torch.Tensor, shape: list[int], weight: Any = None, eps: float | None = None) -> torch.Tensor:
    """A GPU has one kernel for it, which keeps what layer norm's does."""
    return functional.layer_norm(values, shape, weight)


@contextlib.contextmanager
def like_a_gpu() -> Iterator[None]:
    """A context for fake tensors only, since it changes what some operators compute."""
    in_fp32 = {name: functools.partial(_in_fp32, name) for name in _FP32_ON_A_GPU if has_cuda_autocast_rule(name)}
    fused = {"dropout": _dropout, "scaled_dot_product_attention": _attention, "rms_norm": _rms_norm}
    with (
        replaced_kernels("aten", "AutocastCPU", in_fp32),
        replaced_kernels("aten", "AutogradCPU", fused),  # type: ignore[arg-type]
        foreach_on_cpu(),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),  # its RNNs keep a buffer of unknown size
    ):
        yield
