"""Makes this process one rank of a job whose other ranks do not exist. They are taken to give what this one gives."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from powertrain.comparison.dry_run.fake_tensors import FakeTensors, ValuesNeededError
from powertrain.compat.dispatch import dispatch_modes_disabled, tree_leaves
from powertrain.compat.fakes import finished_work, forget_device_meshes, only_fake_groups, replaced_kernels, schema_of
from powertrain.compat.patching import replaced
from powertrain.distributed import process_groups
from powertrain.distributed.cluster_env import RankInfo

# By c10d's operator. Its first argument is what it writes, and its second what it reads, if that is another.
_KINDS = {
    **dict.fromkeys(["allreduce_", "allreduce_coalesced_"], "all-reduce"),
    **dict.fromkeys(["allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_"], "all-gather"),
    **dict.fromkeys(["reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"], "reduce-scatter"),
    **dict.fromkeys(["alltoall_", "alltoall_base_"], "all-to-all"),
    **{f"{kind}_": kind for kind in ("broadcast", "reduce", "gather", "scatter", "recv")},
    **{kind: kind for kind in ("barrier", "send")},
}
_reduce_op: contextvars.ContextVar[Any] = contextvars.ContextVar("reduce_op", default=dist.ReduceOp.SUM)


class Collective(NamedTuple):
    """One call. ``rank`` and ``size`` are within its ``group``, whose name is the same on all its ranks."""

    kind: str
    outputs: list[torch.Tensor]
    inputs: list[torch.Tensor]
    rank: int
    size: int
    group: str
    op: Any  # a ReduceOp; SUM for all but an all-reduce


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _answer(call: Collective) -> None:
    if call.kind in ("all-reduce", "reduce") and call.op == dist.ReduceOp.SUM:
        for tensor in call.outputs:
            tensor.mul_(call.size)
    elif call.kind in ("all-gather", "gather"):
        each = len(call.outputs) // len(call.inputs)  # one for each rank, or one for all
        for position, output in enumerate(call.outputs):
            if (source := call.inputs[position // each]).numel():
                output.view(-1, source.numel()).copy_(source.reshape(1, -1))
    elif call.kind in ("reduce-scatter", "scatter", "all-to-all") and call.inputs:
        if len(call.inputs) == 1 and call.inputs[0].numel() % call.size == 0:
            parts = [call.inputs[0].reshape(call.size, -1)[call.rank]]
        else:
            parts = call.inputs[call.rank : call.rank + 1] if len(call.inputs) == call.size else []
        if not parts or any(output.numel() % max(1, parts[0].numel()) for output in call.outputs):
            raise ValuesNeededError(f"its {call.kind} needs the other ranks' data")
        terms = call.size if call.kind == "reduce-scatter" else 1
        for output in call.outputs:
            output.view(-1, parts[0].numel()).copy_(parts[0].reshape(1, -1) * terms)


def _run(name: str, tensors: FakeTensors, listener: Callable[[Collective], None] | None, *values: Any) -> Any:
    schema = schema_of(getattr(torch.ops.c10d, name).default)
    arguments = dict(zip((argument.name for argument in schema.arguments), values))
    group = dist.ProcessGroup.unbox(arguments["process_group"])
    outputs, inputs = _tensors(values[0]), _tensors(values[1])
    call = Collective(_KINDS[name], outputs, inputs, group.rank(), group.size(), group.group_name, _reduce_op.get())
    if call.kind == "recv":
        raise ValuesNeededError("it waits for a message from another rank")
    with dispatch_modes_disabled(), torch.no_grad():
        if not any(map(tensors.is_fake, (*outputs, *inputs))):
            _answer(call)
        if listener:
            listener(call)
    work = finished_work(outputs)
    return (values[0], work) if len(schema.returns) == 2 else work


def _noting_op(
    all_reduce: Callable[..., Any], tensor: Any, op: Any = dist.ReduceOp.SUM, *args: Any, **kwargs: Any
) -> Any:
    """On torch 2.9, a kernel cannot read the op that it is given."""
    token = _reduce_op.set(op)
    try:
        return all_reduce(tensor, op, *args, **kwargs)
    finally:
        _reduce_op.reset(token)


@contextlib.contextmanager
def fake_job(
    place: RankInfo, tensors: FakeTensors, listener: Callable[[Collective], None] | None = None
) -> Iterator[None]:
    """A context in which an engine finds itself in a job, and no collective leaves this process.

    Args:
        place: This process's rank, in a world of any size.
        tensors: Tells which tensors are fake. A collective leaves those alone.
        listener: Is given each collective, and may change its outputs.
    """
    kernels = {name: functools.partial(_run, name, tensors, listener) for name in _KINDS}
    with contextlib.ExitStack() as stack:
        stack.enter_context(only_fake_groups())
        stack.enter_context(replaced_kernels("c10d", "CPU", kernels))
        stack.enter_context(replaced(dist, "all_reduce", functools.partial(_noting_op, dist.all_reduce)))
        process_groups.set_rank_info(place)
        stack.callback(process_groups.set_rank_info, None)
        stack.enter_context(replaced(sys, "excepthook", sys.excepthook))  # torch has its own print the rank
        dist.init_process_group("fake", store=dist.HashStore(), rank=place.rank, world_size=place.world_size)
        stack.callback(forget_device_meshes)
        stack.callback(process_groups.disconnect)
        yield
