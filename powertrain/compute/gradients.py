"""Operations on the gradients that one rank holds: their norm, scaling, and keeping NaN out of them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from powertrain.compat.tensors import flatten_dense, foreach_mul_, foreach_norm
from powertrain.compute.workload import Scalar

# For more than a few tensors with at most this many elements, one copy on the CPU costs less than a call for each.
_FEW, _MAX_FLATTENED = 8, 100_000
# FairScale's Pipe passes gradients between CUDA streams in these autograd nodes. They compute nothing, and a hook on
# them would run on a stream that the next node does not wait for.
_PIPE_COPY_NODES = {"WaitBackward", "CopyBackward"}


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
    """The sum of all squares: a float on the CPU, and elsewhere a tensor, so that nothing waits for the device."""
    if not tensors:
        return 0.0
    on_host = [tensor for tensor in tensors if tensor.is_cpu]
    if 0 < len(on_host) < len(tensors):  # some are offloaded
        return squared_norm(on_host) + squared_norm([tensor for tensor in tensors if not tensor.is_cpu])
    if not on_host:
        if tensors[0].dtype in (torch.float16, torch.bfloat16):  # a norm in 16 bits is coarse, or overflows
            tensors = foreach_norm(list(tensors), 2, dtype=torch.float32)
        return torch.nn.utils.get_total_norm(tensors).float().square()
    if len(tensors) > _FEW and sum(map(torch.numel, tensors)) <= _MAX_FLATTENED:
        tensors = [flatten_dense(tensors)]
    total = 0.0
    for tensor in tensors:
        if tensor.dtype == torch.float32:  # BLAS is several times faster than torch's norm on a CPU
            flat = tensor.ravel()
            total += flat.dot(flat).item()
        else:
            total += tensor.abs().double().square().sum().item()
    return total


def clip_factor(norm: float, limit: float | None) -> float:
    """What ``torch.nn.utils.clip_grad_norm_`` would multiply gradients of this norm by."""
    return 1.0 if limit is None else min(1.0, limit / (norm + 1e-6))


def scale(tensors: list[torch.Tensor], factor: Scalar) -> None:
    """Multiply in place."""
    if not tensors or (not isinstance(factor, torch.Tensor) and factor == 1):
        return
    if isinstance(factor, torch.Tensor) and tensors[0].dtype != torch.float64:
        factor = factor.float()  # torch's fast kernel needs the tensors' type
    with torch.no_grad():
        foreach_mul_(tensors, factor)


def set_aside(parameters: Iterable[nn.Parameter]) -> dict[nn.Parameter, torch.Tensor | None]:
    """Set the parameters' gradients to None, and return what they were."""
    held = {parameter: parameter.grad for parameter in parameters}
    for parameter in held:
        parameter.grad = None
    return held


def copy_new_gradients(parameters: Iterable[nn.Parameter], copied: set[nn.Parameter]) -> None:
    """Let gradients accumulate under CUDA graphs, whose next replay overwrites the memory of a first gradient.

    Starting from zeros would avoid that too, but then an unused parameter would decay.

    Args:
        parameters: Those whose gradients to clone.
        copied: Those that this step has done already. The others are added.
    """
    for parameter in parameters:
        if parameter not in copied and type(parameter.grad) is torch.Tensor:
            parameter.grad = parameter.grad.clone()
            copied.add(parameter)


def silence_nan(*losses: Any, excluded: Iterable[Any] = (), once: bool = False) -> None:
    """Make backward from ``losses`` pass on zeros in place of NaN.

    A fully masked micro-batch has the loss 0/0, which stays NaN at loss weight zero. Its backward must still run,
    because other ranks wait in its collectives.

    Args:
        *losses: Those of the masked micro-batch.
        excluded: Losses in whose graphs a NaN is a real fault, and is left as it is.
        once: Only in the next backward.
    """
    for node in _inner_nodes(losses) - _inner_nodes(excluded):
        if node.name() not in _PIPE_COPY_NODES:
            handle = node.register_hook(_finite)
            if once:
                node.register_hook(lambda *_, handle=handle: handle.remove())


def _finite(gradients: tuple[torch.Tensor | None, ...], _: object) -> tuple[torch.Tensor | None, ...]:
    # Only plain tensors: on a DTensor this could start a collective that no other rank joins.
    return tuple(g.nan_to_num(0, 0, 0) if type(g) is torch.Tensor and not g.is_sparse else g for g in gradients)


def _inner_nodes(losses: Iterable[Any]) -> set[Any]:
    """The autograd nodes behind the losses, without those that accumulate a leaf's gradient."""
    found = set()
    waiting = [getattr(loss, "grad_fn", None) for loss in losses]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found and node.next_functions:
            found.add(node)
            waiting.extend(following for following, _ in node.next_functions)
    return found


@contextlib.contextmanager
def outside_inference_mode() -> Iterator[None]:
    """``no_grad`` in its place, for making tensors that are written to or trained later."""
    with torch.inference_mode(False), torch.no_grad():
        yield
