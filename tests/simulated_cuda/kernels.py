"""Operators that torch calls on an accelerator and has no CPU kernel for. Each function has its operator's name."""

import torch

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")


def install(dispatch_key: str) -> None:
    sync_batch_norm = [
        batch_norm_stats,
        batch_norm_gather_stats_with_counts,
        batch_norm_elemt,
        batch_norm_backward_reduce,
        batch_norm_backward_elemt,
    ]
    rnn_cells = [_thnn_fused_lstm_cell, _thnn_fused_gru_cell]
    softmaxes = [_softmax, _log_softmax, _softmax_backward_data, _log_softmax_backward_data]
    for kernel in sync_batch_norm + rnn_cells + softmaxes:
        _library.impl(kernel.__name__, kernel, dispatch_key)
    for kernel in rnn_cells:  # autograd then records the operators within, and needs no backward kernel
        _library.impl(kernel.__name__, kernel, f"Autograd{dispatch_key}")
    if dispatch_key == "PrivateUse1":
        _library.impl("_has_compatible_shallow_copy_type", _has_compatible_shallow_copy_type, dispatch_key)


def _has_compatible_shallow_copy_type(tensor, other):
    """Torch's own knows only its built-in devices, and would refuse ``parameter.data = parameter.to(device)``."""
    return tensor.layout == other.layout


# SyncBatchNorm


def _at_least_fp32(tensor):
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _all_but_channels(x):
    return [dim for dim in range(x.ndim) if dim != 1]


def _per_channel(vector, x):
    """The vector, shaped to broadcast along the channels of ``x``."""
    return vector.view(-1, *[1] * (x.ndim - 2))


def batch_norm_stats(x, eps):
    variance, mean = torch.var_mean(_at_least_fp32(x), _all_but_channels(x), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(x, means, invstds, running_mean, running_var, momentum, eps, counts):
    expected = x.dtype if running_mean is None else running_mean.dtype
    if counts.dtype != expected:  # as CUDA's kernel
        raise RuntimeError(f"Expected counts to have type {expected} but got {counts.dtype}")
    total = counts.sum()
    counts = counts[:, None]

    def average_over_ranks(values):
        return torch.where(counts > 0, values * counts, 0).sum(0) / total

    mean = average_over_ranks(means)
    variances = invstds**-2 - eps
    variance = average_over_ranks(variances + (means - mean) ** 2)
    if running_mean is not None:
        running_mean.data.lerp_(mean.to(running_mean.dtype), momentum)
    if running_var is not None:
        unbiased = variance * total / (total - 1)
        running_var.data.lerp_(unbiased.to(running_var.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(x, weight, bias, mean, invstd, eps):
    scale = invstd if weight is None else invstd * weight
    y = (x - _per_channel(mean, x)) * _per_channel(scale, x)
    if bias is not None:
        y = y + _per_channel(bias, x)
    return y.to(x.dtype)


def batch_norm_backward_reduce(dy, x, mean, invstd, weight, input_g, weight_g, bias_g):
    sum_dy = _at_least_fp32(dy).sum(_all_but_channels(x))
    sum_dy_xmu = (dy * (x - _per_channel(mean, x))).sum(_all_but_channels(x))
    dtype = mean.dtype if weight is None else weight.dtype
    weight_gradient = (sum_dy_xmu * invstd).to(dtype)
    bias_gradient = sum_dy.to(dtype, copy=True)
    return sum_dy, sum_dy_xmu, weight_gradient, bias_gradient


def batch_norm_backward_elemt(dy, x, mean, invstd, weight, sum_dy, sum_dy_xmu, counts):
    total = counts.sum()
    through_mean = _per_channel(sum_dy / total, x)
    through_variance = (x - _per_channel(mean, x)) * _per_channel(invstd**2 * sum_dy_xmu / total, x)
    scale = invstd if weight is None else invstd * weight
    return ((dy - through_mean - through_variance) * _per_channel(scale, x)).to(x.dtype)


# RNN cells. The last result of each is a workspace for the backward kernel, which never runs here.


def _thnn_fused_lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = input_gates + hidden_gates
    if input_bias is not None:
        gates = gates + (input_bias + hidden_bias)
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell, gates


def _thnn_fused_gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        input_gates = input_gates + input_bias
        hidden_gates = hidden_gates + hidden_bias
    input_reset, input_update, input_new = input_gates.chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = hidden_gates.chunk(3, 1)
    reset = (input_reset + hidden_reset).sigmoid()
    update = (input_update + hidden_update).sigmoid()
    new = (input_new + reset * hidden_new).tanh()
    return new + update * (hidden - new), input_gates


# Softmax, which on CUDA can take fp16 and give fp32. The `out` overloads reach the CPU's kernels.


def _softmax(x, dim, half_to_float):
    x = x.float() if half_to_float else x
    return aten._softmax.out(x, dim, False, out=x.new_empty(x.shape))


def _log_softmax(x, dim, half_to_float):
    x = x.float() if half_to_float else x
    return aten._log_softmax.out(x, dim, False, out=x.new_empty(x.shape))


def _softmax_backward_data(dy, y, dim, input_dtype):
    return aten._softmax_backward_data.out(dy, y, dim, y.dtype, grad_input=y.new_empty(y.shape)).to(input_dtype)


def _log_softmax_backward_data(dy, y, dim, input_dtype):
    return aten._log_softmax_backward_data.out(dy, y, dim, y.dtype, out=y.new_empty(y.shape)).to(input_dtype)
