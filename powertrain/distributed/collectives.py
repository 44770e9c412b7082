"""The collectives of a process group: on objects, on tensors with gradients, and on a step's numbers.

Ranks do not always make the same calls. One may run a padding micro-batch and so skip the metric callbacks, or take
another path through a sharded model. Where that can happen they go in *lockstep*: before each collective they
all-gather what each wants next, and all join in whichever comes first.
"""

from __future__ import annotations

import contextlib
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from powertrain.batches import map_tensors
from powertrain.compute.workload import Loss, Scalar
from powertrain.distributed.sync_batchnorm import is_synchronising
from powertrain.errors import ConfigError

BUCKET_BYTES = 64 * 2**20
_FEW_BYTES = 2**20  # of all ranks together
_MOST_FOR_ONE_HOP = 16
_DONE, _ALL_GATHER = -2, -1  # what a rank wants next in lockstep; numbers from 0 are a strategy's own requests


def _is_latency_bound(size_in_bytes: int, group: Any) -> bool:
    size = dist.get_world_size(group)
    return dist.get_backend(group) == "gloo" and size <= _MOST_FOR_ONE_HOP and size_in_bytes * size <= _FEW_BYTES


def all_reduce_small(tensor: torch.Tensor, group: Any) -> torch.Tensor:
    """The sum over the group. For a few numbers, gloo's all-reduce takes three times as long as one all-to-all."""
    if not _is_latency_bound(tensor.nbytes, group):
        dist.all_reduce(tensor, group=group)
        return tensor
    # Not an all-gather, which users' collectives are: if a rank skipped one, gloo would pair it with this and abort.
    copies = tensor.expand(dist.get_world_size(group), *tensor.shape).contiguous()
    parts = torch.empty_like(copies)
    dist.all_to_all_single(parts, copies, group=group)
    return parts.sum(0)


class _TensorSpec(NamedTuple):
    """What a rank tells the others before an all-gather of tensors."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    on_cpu: bool
    requires_grad: bool


class _ForOwnDevice:
    """Unpickles on the receiver's GPU, where a pickled tensor would land on the sender's."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.methodcaller("to", self.tensor.device.type), (self.tensor.detach().cpu(),)


class Collectives:
    """The collectives of a job with one rank, which communicate nothing."""

    rank = 0
    size = 1

    def all_gather_object(self, value: Any, present: bool = True) -> dict[int, Any]:
        """The ``value`` of each rank that is ``present``, by rank."""
        return {0: value}

    def gather_object(self, value: Any) -> list[Any]:
        """On rank 0, every rank's ``value``; on the others, an empty list. Not for use in lockstep."""
        return [value]

    def scatter_object(self, values: Sequence[Any]) -> Any:
        """This rank's entry of rank 0's ``values``. Not for use in lockstep."""
        return values[0]

    def broadcast_object(self, value: Any, source: int = 0) -> Any:
        """The ``value`` of the rank ``source``. Not for use in lockstep."""
        return value

    def gather(self, tensor: torch.Tensor, present: bool = True) -> torch.Tensor:
        """The rows of each rank that is ``present``, concatenated. Gradients flow back."""
        return tensor

    def sum_by_name(self, values: Mapping[Any, Scalar]) -> dict[Any, float]:
        """All-reduce numbers, with one read of the device. A missing name counts as 0."""
        sums: dict[Any, Any] = dict(values)
        if set(map(type, sums.values())) - {float}:
            waiting = [name for name, value in sums.items() if type(value) is not float]
            device = sums[waiting[0]].device  # a pipeline's numbers lie on several
            sums.update(zip(waiting, torch.stack([sums[name].to(device, torch.float32) for name in waiting]).tolist()))
        return sums

    def any_of(self, flags: list[bool]) -> list[bool]:
        """For each flag, whether any rank has set it. On the host, so that no device is waited for."""
        return flags

    def average_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """All-reduce the parameters' gradients to their mean. One that no rank has stays None."""

    def broadcast_tensors(self, tensors: Sequence[torch.Tensor], source: int = 0) -> None:
        """Overwrite the tensors with those of the rank ``source``."""

    def are_due_in_backward(self) -> bool:
        """Whether backward has yet to run collectives of ours, which a backend's reductions then have to wait for.

        NCCL may hang unless all ranks launch their collectives in one order, across communicators too. A rank
        that skips a layer starts the backend's later than the others do.
        """
        return False


class GroupCollectives(Collectives):
    """Collectives on torch.distributed, for tensors on the host and on the device."""

    def __init__(self, host_group: Any, device_group: Any, device: torch.device) -> None:
        self.host_group, self.device_group, self.device = host_group, device_group, device
        self.rank, self.size = dist.get_rank(host_group), dist.get_world_size(host_group)
        self.in_lockstep = False
        self.may_be_absent = True  # in lockstep, whether a rank may leave out a user's collective
        self.serve_request: Callable[[int], None] = lambda request: None
        self.dummy_edges: list[torch.Tensor] = []  # zeros to add to the loss; see reach_in_backward
        self.open_gathers: weakref.WeakSet[Any] = weakref.WeakSet()  # autograd nodes that backward has yet to reach
        self._indexes: dict[Any, int] = {}

    def are_due_in_backward(self) -> bool:
        return bool(self.open_gathers) or is_synchronising()

    def group_for(self, tensor: torch.Tensor) -> Any:
        return self.host_group if tensor.is_cpu else self.device_group

    def wait_for_turn(self, request: int) -> None:
        """In lockstep, wait for this request's turn, and meanwhile join in the other ranks' requests."""
        while self.in_lockstep:
            requests = [torch.empty(1, dtype=torch.int64, device="cpu") for _ in range(self.size)]
            dist.all_gather(requests, torch.tensor([request], device="cpu"), self.host_group)
            wanted = [int(other) for other in requests]
            turn = min((other for other in wanted if other >= 0), default=max(wanted))
            if turn == _ALL_GATHER and _DONE in wanted and not self.may_be_absent:
                raise ConfigError(
                    "Only some processes have called a collective, entered engine.full_parameters(), or called a "
                    "tensor- or pipeline-parallel model. Do that on all of them, and test the rank afterwards."
                )
            if turn == request:
                return
            if turn == _ALL_GATHER:
                specs = self._all_gather_object(None, present=False)
                if any(isinstance(spec, _TensorSpec) for spec in specs.values()):
                    self._all_gather_rows(None, specs)
            else:
                self.serve_request(turn)

    def start_micro_batch(self, in_lockstep: bool) -> None:
        self.in_lockstep, self.dummy_edges = in_lockstep, []

    def with_dummy_edges(self, losses: dict[str, Loss]) -> dict[str, Loss]:
        """The same values, whose backward also reaches the tensors that ``reach_in_backward`` was given."""
        zeros, self.dummy_edges = self.dummy_edges, []
        if not zeros:
            return losses
        zero = torch.stack(zeros).sum()
        return {name: Loss(value + zero, weight) for name, (value, weight) in losses.items()}

    def wait_in_full_parameters(self) -> None:
        """A barrier that raises, and does not hang, if a rank has not entered ``full_parameters()``."""
        if len(self.all_gather_object(None)) < self.size:
            raise ConfigError(
                "Every process has to enter engine.full_parameters(). A process without samples skips "
                "on_batch_end, so enter it in handle_batch or on_step_end."
            )

    def finish_lockstep(self) -> None:
        self.wait_for_turn(_DONE)
        self.in_lockstep = False

    @contextlib.contextmanager
    def lockstep(self) -> Iterator[None]:
        """Lockstep between steps, so that one rank alone may call a sharded model."""
        self.in_lockstep, self.may_be_absent = True, False
        try:
            yield
            self.finish_lockstep()
        finally:
            self.in_lockstep, self.may_be_absent, self.dummy_edges = False, True, []

    def _all_gather_object(self, value: Any, present: bool) -> dict[int, Any]:
        boxes: list[Any] = [None] * self.size
        if self.device.type != "cpu":
            value = map_tensors(value, lambda tensor: tensor if tensor.is_cpu else _ForOwnDevice(tensor))
        dist.all_gather_object(boxes, (value,) if present else (), self.host_group)
        return {rank: box[0] for rank, box in enumerate(boxes) if box}

    def all_gather_object(self, value: Any, present: bool = True) -> dict[int, Any]:
        self.wait_for_turn(_ALL_GATHER)
        return self._all_gather_object(value, present)

    def gather_object(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.size if self.rank == 0 else []
        dist.gather_object(value, values or None, group=self.host_group, group_dst=0)
        return values

    def scatter_object(self, values: Sequence[Any]) -> Any:
        box = [None]
        dist.scatter_object_list(box, list(values) if self.rank == 0 else None, group=self.host_group, group_src=0)
        return box[0]

    def broadcast_object(self, value: Any, source: int = 0) -> Any:
        box = [value]
        dist.broadcast_object_list(box, group=self.host_group, group_src=source)
        return box[0]

    def gather(self, tensor: torch.Tensor, present: bool = True) -> torch.Tensor:
        tensor = tensor if present else tensor[:0]
        needs_grad = tensor.requires_grad and torch.is_grad_enabled()
        specs = self.all_gather_object(_TensorSpec(tuple(tensor.shape), tensor.dtype, tensor.is_cpu, needs_grad))
        return self._all_gather_rows(tensor, specs)

    def _all_gather_rows(self, tensor: torch.Tensor | None, specs: dict[int, Any]) -> torch.Tensor:
        if not all(isinstance(spec, _TensorSpec) for spec in specs.values()):
            raise ConfigError("The processes called different collectives. Make the same calls on each.")
        filled = [spec for spec in specs.values() if spec.shape[0]] or list(specs.values())[:1]
        if len({(spec.shape[1:], spec.dtype, spec.on_cpu) for spec in filled}) > 1:
            found = ", ".join(f"{spec.shape} {spec.dtype}" for spec in filled)
            raise ConfigError(
                f"gather needs tensors that differ only in their first dimension, and got {found}. "
                "Pad them, or use gather_objects."
            )
        like, rows = filled[0], [specs[rank].shape[0] if rank in specs else 0 for rank in range(self.size)]
        device = torch.device("cpu") if like.on_cpu else self.device
        if tensor is None:
            tensor = torch.empty(0)
        if not rows[self.rank]:
            tensor = tensor.to(device, like.dtype).reshape(0, *like.shape[1:])
        if not any(spec.requires_grad for spec in specs.values()):
            return self._padded_all_gather(tensor.detach(), rows)
        with torch.enable_grad():
            gathered = _AllGather.apply(
                tensor if tensor.requires_grad else tensor.detach().requires_grad_(), rows, self
            )
        if self.in_lockstep:
            self.reach_in_backward(gathered)
        return gathered

    def reach_in_backward(self, tensor: torch.Tensor) -> None:
        """Have this micro-batch's backward pass through ``tensor``, as it may on other ranks."""
        self.dummy_edges.append(_DummyEdge.apply(tensor, self.device))

    def _padded_all_gather(self, tensor: torch.Tensor, rows: list[int]) -> torch.Tensor:
        padded = tensor.new_zeros(max(rows), *tensor.shape[1:])
        padded[: len(tensor)] = tensor
        parts = [torch.empty_like(padded) for _ in rows]
        if padded.numel():  # as bytes, since no backend takes every type
            as_bytes = [part.view(-1).view(torch.uint8) for part in (padded, *parts)]
            dist.all_gather(as_bytes[1:], as_bytes[0], self.group_for(tensor))
        return torch.cat([part[:count] for part, count in zip(parts, rows)])

    def sum_by_name(self, values: Mapping[Any, Scalar]) -> dict[Any, float]:
        # One vector in an agreed order of names. Its first entry counts the ranks that have new names.
        while True:
            known = {self._indexes[name]: value for name, value in values.items() if name in self._indexes}
            numbers = [float(len(known) < len(values))] + [0.0] * len(self._indexes)
            tensors = {index: value for index, value in known.items() if isinstance(value, torch.Tensor)}
            for index in known.keys() - tensors.keys():
                numbers[index] = float(known[index])
            vector = torch.tensor(numbers, dtype=torch.float64, device="cpu")
            if tensors or self.device.type != "cpu":
                vector = vector.to(self.device, non_blocking=True)
                parts = [tensor.to(self.device, torch.float64) for tensor in tensors.values()]
                indexes = torch.tensor(list(tensors), dtype=torch.int64, device="cpu").to(
                    self.device, non_blocking=True
                )
                vector = vector.index_copy(0, indexes, torch.stack(parts)) if parts else vector
            has_new_names, *sums = all_reduce_small(vector, self.group_for(vector)).tolist()
            if not has_new_names:
                return dict(zip(self._indexes, sums))
            for names in self._all_gather_object(list(values), present=True).values():
                for name in names:
                    self._indexes.setdefault(name, len(self._indexes) + 1)

    def any_of(self, flags: list[bool]) -> list[bool]:
        vector = torch.tensor(flags, dtype=torch.int32, device="cpu")
        return list(map(bool, all_reduce_small(vector, self.host_group).tolist()))

    def average_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        if not parameters:
            return
        kinds = torch.tensor([0 if p.grad is None else 1 if p.grad.is_sparse else 2 for p in parameters], device="cpu")
        dist.all_reduce(kinds, dist.ReduceOp.MAX, self.host_group)
        dense = []
        for parameter, kind in zip(parameters, kinds.tolist()):
            if kind == 1:
                parameter.grad = self._average_sparse(parameter)
            elif kind == 2:
                gradient = parameter.grad
                parameter.grad = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
                dense.append(parameter.grad)
        self.in_buckets(dense, lambda flat: dist.all_reduce(flat.div_(self.size), group=self.group_for(flat)))

    def _average_sparse(self, parameter: nn.Parameter) -> torch.Tensor:
        if parameter.grad is None:
            indices, values = parameter.new_empty(0, dtype=torch.int64), parameter.new_empty(0)
        else:
            gradient = parameter.grad.coalesce()
            indices, values = gradient.indices().T, gradient.values()
        indices, values = self.gather(indices).T, self.gather(values) / self.size
        return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False).coalesce()

    def broadcast_tensors(self, tensors: Sequence[torch.Tensor], source: int = 0) -> None:
        """Overwrite the tensors with those of the rank ``source``."""
        self.in_buckets(
            tensors,
            lambda flat: dist.broadcast(flat.view(torch.uint8), group=self.group_for(flat), group_src=source),
        )

    @torch.no_grad()
    def in_buckets(self, tensors: Sequence[torch.Tensor], collective: Callable[[torch.Tensor], Any]) -> None:
        """Run an in-place collective on the tensors, flattened into a few large buffers."""
        buckets: list[list[torch.Tensor]] = []
        filling: dict[torch.dtype, tuple[list[torch.Tensor], int]] = {}
        for tensor in (tensor for tensor in tensors if tensor.numel()):
            bucket, size = filling.get(tensor.dtype, ([], BUCKET_BYTES))
            if size >= BUCKET_BYTES:
                bucket, size = [], 0
                buckets.append(bucket)
            bucket.append(tensor)
            filling[tensor.dtype] = bucket, size + tensor.nbytes
        for bucket in buckets:
            flat = torch.cat([tensor.reshape(-1).to(self.device) for tensor in bucket])
            collective(flat)
            for tensor, part in zip(bucket, flat.split([tensor.numel() for tensor in bucket])):
                tensor.copy_(part.view_as(tensor))


class _DummyEdge(torch.autograd.Function):
    """A zero that leads backward to a tensor, and brings it no gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        return torch.zeros((), device=device)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None]:
        return None, None


class _AllGather(torch.autograd.Function):
    """Each rank's loss depends on all rows, so a row's gradient is the sum over the ranks."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, rows: list[int], collectives: GroupCollectives) -> torch.Tensor:
        ctx.rows, ctx.collectives = rows, collectives
        collectives.open_gathers.add(ctx)
        return collectives._padded_all_gather(tensor, rows)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.collectives.group_for(total))
        ctx.collectives.open_gathers.discard(ctx)
        return total.split(ctx.rows)[ctx.collectives.rank], None, None
