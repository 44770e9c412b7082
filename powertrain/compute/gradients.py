"""Arithmetic on lists of gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from powertrain.compute.workload import Scalar

_WORTH_JOINING = 100_000  # elements; up to here one copy costs less than a call for each tensor
# FairScale's Pipe hands gradients between streams in these. They compute nothing, and a hook on them would work on a
# stream that the next node does not wait for.
_STREAM_HANDOVERS = {"WaitBackward", "CopyBackward"}


def dense_gradients(parameters: Iterable[nn.Parameter]) -> list[torch.Tensor]:
    """The gradients that exist; of a sparse one, its values. Changing them changes the gradients."""
    gradients = []
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is None:
            continue
        if gradient.is_sparse:
            gradient = parameter.grad = gradient.coalesce()
            gradient = gradient.values()
        gradients.append(gradient)
    return gradients


def squared_norm(tensors: Sequence[torch.Tensor]) -> Scalar:
    """The sum of all squares: a float on the CPU, and elsewhere a tensor that has not been waited for."""
    if not tensors:
        return 0.0
    on_host = [tensor for tensor in tensors if tensor.is_cpu]
    if 0 < len(on_host) < len(tensors):  # some are offloaded
        return squared_norm(on_host) + squared_norm([tensor for tensor in tensors if not tensor.is_cpu])
    if not on_host:
        if tensors[0].dtype in (torch.float16, torch.bfloat16):  # a norm in 16 bits is coarse, or overflows
            tensors = torch._foreach_norm(list(tensors), 2, dtype=torch.float32)
        return torch.nn.utils.get_total_norm(tensors).float().square()
    if len(tensors) > 1 and sum(map(torch.numel, tensors)) <= _WORTH_JOINING:
        tensors = [torch._utils._flatten_dense_tensors(tensors)]
    total = 0.0
    for tensor in tensors:
        if tensor.dtype == torch.float32:  # BLAS is several times faster than torch's norm on a CPU
            flat = tensor if tensor.ndim == 1 else tensor.reshape(-1)
            total += flat.dot(flat).item()
        else:
            total += tensor.abs().double().square().sum().item()
    return total


def clip_factor(norm: float, limit: float | None) -> float:
    """As ``torch.nn.utils.clip_grad_norm_`` computes it."""
    return 1.0 if limit is None else min(1.0, limit / (norm + 1e-6))


def scale(tensors: list[torch.Tensor], factor: float) -> None:
    if factor != 1.0 and tensors:
        with torch.no_grad():
            torch._foreach_mul_(tensors, factor)


def set_aside(parameters: Iterable[nn.Parameter]) -> dict[nn.Parameter, torch.Tensor | None]:
    """Take the gradients off the parameters, and return them."""
    held = {parameter: parameter.grad for parameter in parameters}
    for parameter in held:
        parameter.grad = None
    return held


@contextlib.contextmanager
def hooks_suspended(parameters: Iterable[nn.Parameter], after_accumulation: bool = False) -> Iterator[None]:
    """For a backward of our own: its gradients have been through the user's hooks already, or are made-up zeros."""
    names = ["_backward_hooks", *["_post_accumulate_grad_hooks"] * after_accumulation]  # torch has no public way
    held = [(hooks, hooks.copy()) for parameter in parameters for name in names if (hooks := getattr(parameter, name))]
    for hooks, _ in held:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, before in held:
            hooks.update(before)


def is_in_backward() -> bool:
    """A forward that runs now is a recomputation. Torch has no public way to ask."""
    return torch._C._current_graph_task_id() != -1


def silence_nan(*losses: Any, spared: Iterable[Any] = ()) -> None:
    """Make backward from ``losses`` pass on zeros in place of NaN, but not within the graphs of ``spared``.

    A wholly masked micro-batch has the loss 0/0, which stays NaN at weight zero. Its backward must still run,
    because other processes wait in its collectives.
    """
    for node in _inner_nodes(losses) - _inner_nodes(spared):
        if node.name() not in _STREAM_HANDOVERS:
            node.register_hook(_finite)


def _finite(gradients: tuple[torch.Tensor | None, ...], _: object) -> tuple[torch.Tensor | None, ...]:
    # Only plain tensors: on a DTensor this could start a collective that no other process joins.
    return tuple(g.nan_to_num(0, 0, 0) if type(g) is torch.Tensor and not g.is_sparse else g for g in gradients)


def _inner_nodes(losses: Iterable[Any]) -> set[Any]:
    found, waiting = set(), [getattr(loss, "grad_fn", None) for loss in losses]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found and node.next_functions:
            found.add(node)
            waiting.extend(following for following, _ in node.next_functions)
    return found
