"""The collectives on ``torch.distributed``.

Ranks do not always make the same calls. One may run a padding micro-batch and so skip the metric callbacks, or take
another path through a sharded model. Where that can happen they go in *lockstep*: before each collective they
all-reduce a header that says what each wants next, and all join in whichever comes first.
"""

from __future__ import annotations

import contextlib
import pickle
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from powertrain.compute.workload import Loss, Scalar
from powertrain.distributed.collectives import pickled
from powertrain.distributed.collectives.base import Collectives
from powertrain.distributed.collectives.buckets import in_buckets
from powertrain.distributed.collectives.header import Call, Header, Kind, all_reduce_header, signature_of
from powertrain.distributed.collectives.pickled import Pickled
from powertrain.distributed.collectives.tensors import (
    AllGather,
    DummyEdge,
    Op,
    all_reduce,
    all_reduce_small,
    padded_all_gather,
    reduce_rows,
)
from powertrain.distributed.collectives.usual_calls import UsualCalls
from powertrain.distributed.sync_batchnorm import is_synchronising
from powertrain.errors import ConfigError

T = TypeVar("T")
_DIFFERENT_CALLS = "The processes called different collectives. Make the same calls on each."


class _TensorSpec(NamedTuple):
    """What a rank tells the others before an all-gather of tensors."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    on_cpu: bool
    requires_grad: bool


class _ReduceSpec(NamedTuple):
    """What the ranks have to agree on in an all-reduce."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    on_cpu: bool
    op: Op


class GroupCollectives(Collectives):
    """Collectives on torch.distributed, for tensors on the host and on the device."""

    def __init__(self, host_group: Any, device_group: Any, device: torch.device) -> None:
        self.host_group, self.device_group, self.device = host_group, device_group, device
        self.rank, self.size = dist.get_rank(host_group), dist.get_world_size(host_group)
        self.in_lockstep = False
        self.may_be_absent = True  # in lockstep, whether a rank may leave out a user's collective
        self.serve_request: Callable[[int], None] = lambda request: None
        self._usual_calls: UsualCalls | None = None
        self.dummy_edges: list[torch.Tensor] = []  # zeros to add to the loss; see reach_in_backward
        self._pending: weakref.WeakSet[Any] = weakref.WeakSet()  # autograd nodes that backward has yet to reach
        self._indexes: dict[Any, int] = {}

    def are_due_in_backward(self) -> bool:
        return bool(self._pending) or is_synchronising()

    def group_for(self, tensor: torch.Tensor) -> Any:
        return self.host_group if tensor.is_cpu else self.device_group

    def wait_for_turn(self, request: int) -> None:
        """In lockstep, wait for the turn of a strategy's request, and meanwhile join in the other ranks' requests."""
        usual = self._usual_calls
        if self.in_lockstep and not (usual and usual.take_turn(request, self.serve_request)):
            self._announce(Call(request=request))

    @contextlib.contextmanager
    def expecting(self, usual_calls: UsualCalls) -> Iterator[None]:
        """Around a micro-batch in lockstep."""
        usual_calls.start()
        self._usual_calls = usual_calls
        try:
            yield
        finally:
            self._usual_calls = None

    def _announce(self, call: Call) -> Header:
        """Returns when it is the call's turn. Until then this rank joins in what the others have called."""
        usual = self._usual_calls
        if usual and call.request is None:
            usual.take_turn(None, self.serve_request)
        while True:
            if usual:
                call = call._replace(has_served=usual.has_served)
            header = all_reduce_header(call, self.host_group, self.rank, self.size, self.in_lockstep)
            if header.request is not None:
                if header.request == call.request:
                    return header
                if usual:
                    usual.has_served = True
                self.serve_request(header.request)
            elif header.kind is not None and header.any_waits and not self.may_be_absent:
                raise ConfigError(
                    "Only some processes have called a collective, entered engine.full_parameters(), or called a "
                    "tensor- or pipeline-parallel model. Do that on all of them, and test the rank afterwards."
                )
            elif header.kinds_differ:
                raise ConfigError(_DIFFERENT_CALLS)
            elif header.kind == call.kind:
                return header
            else:
                self._join_without_value(header)

    def _join_without_value(self, header: Header) -> None:
        if header.kind == Kind.ALL_GATHER:
            specs = self._all_gather_pickles(Pickled(), header)
            if any(isinstance(spec, _TensorSpec) for spec in specs.values()):
                self._all_gather_rows(None, specs)
        elif header.kind == Kind.BROADCAST:
            self._broadcast_pickle(Pickled(), header)
        elif header.kind == Kind.REDUCE and header.first is not None:
            self._all_reduce(None, Pickled(), header)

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
        if self._announce(Call(Kind.HEADER_ONLY)).any_waits:
            raise ConfigError(
                "Every process has to enter engine.full_parameters(). A process without samples skips "
                "on_batch_end, so enter it in handle_batch or on_step_end."
            )

    def finish_lockstep(self) -> None:
        if self.in_lockstep:
            header = self._announce(Call())
            if self._usual_calls:
                self._usual_calls.finish(header.any_has_served)
                self._usual_calls = None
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

    def barrier(self) -> None:
        self._announce(Call(Kind.HEADER_ONLY))

    def is_same(self, value: Any) -> bool:
        return not self._announce(Call(Kind.HEADER_ONLY, signature=signature_of(value))).signatures_differ

    def on_any_rank(self, flag: bool) -> bool:
        return self._announce(Call(Kind.HEADER_ONLY, has_value=bool(flag))).first is not None

    def broadcast(self, value: T, source: int = 0) -> T:
        own = pickled.dumps_without_large_tensors(value, self.device) if self.rank == source else Pickled()
        header = self._announce(Call(Kind.BROADCAST, None, bool(own.data), signature_of(int(source)), len(own.data)))
        received = self._broadcast_pickle(own, header)
        if header.signatures_differ:
            raise ConfigError("The processes gave broadcast different sources. Give it the same on each.")
        if header.first is None:
            raise ConfigError(
                f"Rank {source}, the source of a broadcast, has not called it. A process without samples skips "
                "on_batch_end, so call it in handle_batch or on_step_end."
            )
        return received

    def first_of(self, value: T | None) -> T | None:
        own = Pickled() if value is None else pickled.dumps_without_large_tensors(value, self.device)
        header = self._announce(Call(Kind.BROADCAST, has_value=value is not None, nbytes=len(own.data)))
        return self._broadcast_pickle(own, header)

    def _broadcast_pickle(self, own: Pickled, header: Header) -> Any:
        if header.first is None:
            return None

        def broadcast(tensor: torch.Tensor) -> None:
            dist.broadcast(tensor, group=self.group_for(tensor), group_src=header.first)

        own = own if self.rank == header.first else Pickled()
        data = own.padded_to(header.nbytes)
        broadcast(data)
        return pickled.loads(data, own, self.device, broadcast)

    def all_gather_object(self, value: Any, present: bool = True) -> dict[int, Any]:
        own = pickled.dumps(value, self.device) if present else Pickled()
        header = self._announce(Call(Kind.ALL_GATHER, has_value=present, nbytes=len(own.data)))
        return self._all_gather_pickles(own, header)

    def _all_gather_pickles(self, own: Pickled, header: Header) -> dict[int, Any]:
        if header.first is None:
            return {}
        of_ranks = torch.zeros(self.size, header.nbytes, dtype=torch.uint8, device="cpu")
        dist.all_gather(list(of_ranks), own.padded_to(header.nbytes), self.host_group)
        return {rank: pickle.loads(row.data) for rank, row in enumerate(of_ranks.numpy()) if row[0]}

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
            raise ConfigError(_DIFFERENT_CALLS)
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
        group = self.group_for(tensor)
        if not any(spec.requires_grad for spec in specs.values()):
            return padded_all_gather(tensor.detach(), rows, group)
        return self._with_grad(tensor, lambda own: AllGather.apply(own, rows, group, self._pending))

    def reduce(self, tensor: torch.Tensor, op: Op, present: bool = True) -> torch.Tensor:
        spec = _ReduceSpec(tuple(tensor.shape), tensor.dtype, tensor.is_cpu, op)
        own = Pickled(pickle.dumps(spec)) if present else Pickled()
        needs_grad = tensor.requires_grad and torch.is_grad_enabled()
        signature = signature_of(spec) if present else None
        header = self._announce(Call(Kind.REDUCE, None, present, signature, len(own.data), needs_grad))
        if header.first is None:
            return reduce_rows(tensor.unsqueeze(0)[:0], op)
        return self._all_reduce(tensor, own, header)

    def _all_reduce(self, tensor: torch.Tensor | None, own: Pickled, header: Header) -> torch.Tensor:
        if header.signatures_differ:
            specs = dict.fromkeys(self._all_gather_pickles(own, header).values())
            found = ", ".join(
                f"the {spec.op} of {spec.shape} {spec.dtype}{' on the CPU' if spec.on_cpu else ''}" for spec in specs
            )
            raise ConfigError(
                f"reduce needs the same op, shape, type and kind of device on every rank, and got {found}. "
                "Pad the tensors, or use gather_objects."
            )
        counts = bool(own.data)
        spec: _ReduceSpec = self._broadcast_pickle(own, header) if header.any_lacks_value else pickle.loads(own.data)
        if tensor is None or not counts:  # zeros in the right shape, which backward still leads to the tensor
            zero = torch.zeros((), device="cpu") if tensor is None else tensor.flatten()[:0].sum()
            tensor = zero.to("cpu" if spec.on_cpu else self.device, spec.dtype).expand(spec.shape)
        op, group = "sum" if spec.op == "mean" else spec.op, self.group_for(tensor)
        count = self.size
        if spec.op == "mean" and header.any_lacks_value:
            count = int(all_reduce_small(torch.tensor([int(counts)], device="cpu"), self.host_group))

        def run(values: torch.Tensor) -> torch.Tensor:
            result = all_reduce(values, op, counts, group, self._pending)
            return result / count if spec.op == "mean" else result

        return self._with_grad(tensor, run) if header.needs_grad else run(tensor.detach())

    def _with_grad(self, tensor: torch.Tensor, collective: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """Some rank's tensor requires grad, so every rank has to run the collective's backward."""
        with torch.enable_grad():
            result = collective(tensor if tensor.requires_grad else tensor.detach().requires_grad_())
        if self.in_lockstep:
            self.reach_in_backward(result)
        return result

    def reach_in_backward(self, tensor: torch.Tensor) -> None:
        """Have this micro-batch's backward pass through ``tensor``, as it may on other ranks."""
        self.dummy_edges.append(DummyEdge.apply(tensor, self.device))

    def sum_by_name(self, values: Mapping[Any, Scalar], on_host: bool = False) -> dict[Any, float]:
        # One vector in an agreed order of names. Its first entry counts the ranks that have new names.
        while True:
            known = {self._indexes[name]: value for name, value in values.items() if name in self._indexes}
            numbers = [float(len(known) < len(values))] + [0.0] * len(self._indexes)
            tensors = {index: value for index, value in known.items() if isinstance(value, torch.Tensor)}
            for index in known.keys() - tensors.keys():
                numbers[index] = float(known[index])
            vector = torch.tensor(numbers, dtype=torch.float64, device="cpu")
            if tensors or not (on_host or self.device.type == "cpu"):
                vector = vector.to(self.device, non_blocking=True)
                parts = [tensor.to(self.device, torch.float64) for tensor in tensors.values()]
                indexes = torch.tensor(list(tensors), dtype=torch.int64, device="cpu").to(
                    self.device, non_blocking=True
                )
                vector = vector.index_copy(0, indexes, torch.stack(parts)) if parts else vector
            has_new_names, *sums = all_reduce_small(vector, self.group_for(vector)).tolist()
            if not has_new_names:
                return dict(zip(self._indexes, sums))
            for name in self.union(name for name in values if name not in self._indexes):
                self._indexes[name] = len(self._indexes) + 1

    def any_of(self, flags: list[bool]) -> list[bool]:
        vector = torch.tensor(flags, dtype=torch.int32, device="cpu")
        return list(map(bool, all_reduce_small(vector, self.host_group).tolist()))

    def sum_on_host(self, numbers: Sequence[float]) -> list[float]:
        return all_reduce_small(torch.tensor(numbers, dtype=torch.float64, device="cpu"), self.host_group).tolist()

    def sum_on_device(self, vector: torch.Tensor) -> torch.Tensor:
        return all_reduce_small(vector, self.device_group)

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
        in_buckets(dense, self.device, lambda flat: dist.all_reduce(flat.div_(self.size), group=self.group_for(flat)))

    def _average_sparse(self, parameter: nn.Parameter) -> torch.Tensor:
        if parameter.grad is None:
            indices, values = parameter.new_empty(0, dtype=torch.int64), parameter.new_empty(0)
        else:
            gradient = parameter.grad.coalesce()
            indices, values = gradient.indices().T, gradient.values()
        indices, values = self.gather(indices).T, self.gather(values) / self.size
        return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False).coalesce()

    def broadcast_tensors(self, tensors: Sequence[torch.Tensor], source: int = 0) -> None:
        in_buckets(
            tensors,
            self.device,
            lambda flat: dist.broadcast(flat.view(torch.uint8), group=self.group_for(flat), group_src=source),
        )
