"""torch's ``fully_shard``: parameters, gradients and optimizer state cut across the processes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal
from unittest import mock

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from powertrain.backends.fsdp import dtensors
from powertrain.backends.fsdp.block_hooks import FSDPRouter
from powertrain.backends.fsdp.unsharded_writes import Watch
from powertrain.compat.transformers import generating_alone
from powertrain.compute import devices, gradients
from powertrain.compute.precision import DTYPES
from powertrain.compute.workload import Forward, Loss, MicroBatch, Scalar, Step, Workload
from powertrain.distributed.collective_requests import Requests
from powertrain.engine_options import BlockOptions
from powertrain.errors import UnsupportedError
from powertrain.sharding.access.sharded_tensors import Layout
from powertrain.sharding.access.user_view import GuardingEngine, is_same_weight
from powertrain.sharding.block_hooks import Unit
from powertrain.sharding.in_blocks import BlockEngine
from powertrain.sharding.parameter_slots import substituted
from powertrain.sharding.placeholders import is_placeholder, unguarded


@dataclasses.dataclass(frozen=True)
class FSDPOptions(BlockOptions):
    reshard_after_forward: bool | None = None
    mp_policy: MixedPrecisionPolicy | None = None
    offload: Literal["cpu"] | None = None  # of the shards of weights, gradients and optimizer state


def _leave_unflattened() -> None:
    """cuDNN would move an RNN's weights out of the memory that FSDP gathers into, and no update would reach them."""


class FSDPEngine(GuardingEngine, BlockEngine):
    Options = FSDPOptions
    options: FSDPOptions
    builds_lazily = serves_any_accelerator = True
    refusals: Mapping[str, str] = {
        "manual steps": "FSDP reduces gradients only after handle_batch has returned. Use --engine=ddp, "
        "or give each optimizer its loss with OptimizerCallback.",
        "LBFGS": "it works on one flat vector of all weights, which no process holds. Use --engine=ddp.",
        "Adafactor": "its sums over rows and columns fail on torch's sharded tensors. Use --engine=ddp.",
    }

    def notes(self) -> list[str]:
        notes = super().notes()
        if any(isinstance(optimizer, torch.optim.Muon) for optimizer in self.work.optimizers.values()):
            notes.append("Muon works in bf16, which rounds otherwise on shards. --engine=ddp runs it on whole weights.")
        return notes

    def _policy(self) -> MixedPrecisionPolicy:
        if self.options.mp_policy is not None:
            return self.options.mp_policy
        if self.precision == "fp32" or self.device.type == "cpu":
            return MixedPrecisionPolicy()
        # A sum of fp16 gradients can overflow where no part does; bf16 has the range of fp32.
        reduce_dtype = torch.bfloat16 if self.precision == "bf16" else torch.float32
        return MixedPrecisionPolicy(DTYPES[self.precision], reduce_dtype, cast_forward_inputs=False)

    def _offload_policy(self) -> OffloadPolicy:
        if not self.options.offload:
            return OffloadPolicy()
        return CPUOffloadPolicy(pin_memory=devices.is_discrete(self.device))

    def _data_mesh(self) -> DeviceMesh:
        return DeviceMesh.from_group(torch.distributed.group.WORLD, self.device.type)  # type: ignore[arg-type]

    def _left_alone(self) -> set[nn.Parameter]:
        """Parameters that have no values here."""
        return set()

    def _place(self) -> None:
        module, policy = self.work.module, self._policy()
        # Replicated: what fully_shard cannot cut, and in 16 bits the norms whose kernels want fp32 weights.
        replicated = {p for p in module.parameters() if not p.ndim or not p.is_floating_point()}
        replicated.update(self.work.sparse_parameters())
        if policy.param_dtype is not None:
            norms = (layer for layer in module.modules() if isinstance(layer, nn.modules.batchnorm._NormBase))
            replicated.update(p for layer in norms for p in layer.parameters())
        absent = self._left_alone()
        self._replicated = [p for p in module.parameters() if p in replicated and p not in absent]
        self._binding = dtensors.Binding(self.work, self.device)
        self._undo.callback(lambda: self._binding.undo(self._keeps_state))
        self._keeps_state = False
        for parameter in (*self._replicated, *(p for p in absent if p.device != self.device and not is_placeholder(p))):
            with self.work.whole([parameter]):
                parameter.data = parameter.data.to(self.device, copy=self.is_lazy)

        settings = {"mesh": self._data_mesh(), "mp_policy": policy, "offload_policy": self._offload_policy()}
        blocks = [Unit(block) for block in self._blocks if absent.isdisjoint(block.parameters())]
        root = Unit(module, *blocks)
        for unit in (*blocks, root):
            taken = {p for p in unit.parameters() if p in replicated or p in absent or isinstance(p, DTensor)}
            reshard = False if unit is root else self.options.reshard_after_forward
            with self.work.whole(own := [parameter for parameter in unit.parameters() if parameter not in taken]):
                for parameter in own:  # fully_shard refuses channels_last
                    parameter.data = parameter.data.contiguous()
                fully_shard(unit, reshard_after_forward=reshard, ignored_params=taken, **settings)  # type: ignore[call-overload]
                self._binding.release_replaced()
        self._binding.rebind_optimizers()
        for layer in (layer for layer in module.modules() if isinstance(layer, nn.RNNBase)):
            self._undo.enter_context(mock.patch.object(layer, "flatten_parameters", _leave_unflattened))

        self._used: set[nn.Parameter] = set()
        self._groups = [g for unit in (root, *blocks) if (g := fully_shard.state(unit)._fsdp_param_group)]  # type: ignore[attr-defined]
        for group in self._groups:
            group.post_backward = functools.partial(self._reduce_unit, group, group.post_backward)
            # Its hooks would reshard in the middle of a forward, and expect shards within full_parameters().
            group._register_state_dict_hooks = lambda: None
            for entry in group.fsdp_params:
                entry._post_load_hook_handle.remove()
        self._entries = {entry.sharded_param: entry for group in self._groups for entry in group.fsdp_params}
        autocast = self.autocast if policy.param_dtype else contextlib.nullcontext
        self._router = FSDPRouter(root, blocks, self.collectives, not self.options.static_blocks, autocast)
        self._undo.enter_context(self._router.installed(module))
        self._watches: dict[Unit, list[Watch]] = {}
        self._router.on_pin = self._watch
        for unit in (root, *blocks):
            unit.around = functools.partial(self._watching, unit)
            unit.register_forward_pre_hook(self._before_all_gather, prepend=True)
        if not self.options.static_blocks:
            self._undo.enter_context(generating_alone())

    def prepare(self, work: Workload) -> None:
        super().prepare(work)
        assert self._guard is not None
        self._names = {parameter: name for name, parameter in self._present.items()}
        self._guard.whole_in_graph, self._guard.move_values = self._whole_in_graph, self._move_values
        self._data_requests = self._requests
        if self.collectives is not self.world:
            self._data_requests = Requests(self.collectives)
            self._undo.enter_context(self._data_requests.installed())
        self._data_requests.services["all_gather"] = self._all_gather

    # What the user's code sees of the shards

    def _layout_of(self, name: str, original: nn.Parameter, present: nn.Parameter) -> Layout | None:
        if not isinstance(present, DTensor):
            return None
        take = functools.partial(dtensors.cut_like, parameter=present)
        return Layout(name, "rows", take, lambda shard, *_: dtensors.whole(shard))

    def _copies_of(self, present: nn.Parameter) -> list[nn.Parameter]:
        whole = getattr(self._entries.get(present), "_unsharded_param", None)
        return [] if whole is None else [whole]

    def _move_values(self, shard: Any) -> None:
        """FSDP all-gathers from a padded tensor, of which the shard is a view."""
        if (entry := self._entries.get(shard)) is None:  # a gradient, or optimizer state
            shard._local_tensor = shard._local_tensor.clone()
            return
        padded, local = entry._sharded_param_data, shard._local_tensor
        entry._sharded_param_data = padded.clone().pin_memory() if entry.pin_memory else padded.clone()
        shard._local_tensor = entry._sharded_param_data[: local.numel()].view(local.shape)

    def _entries_of(self, unit: Unit) -> list[Any]:
        return self._router.groups[unit].fsdp_params if unit in self._router.groups else []

    def _before_all_gather(self, unit: Any, *_: Any) -> None:
        self._refuse_replaced(unit)
        self._finish_writes()

    def _finish_writes(self) -> None:
        """FSDP all-gathers on streams of its own, which wait for earlier work only as a micro-batch begins."""
        if self._guard is not None and self._guard.written and devices.is_discrete(self.device):
            torch.accelerator.synchronize(self.device)

    def _refuse_replaced(self, unit: Any) -> None:
        """FSDP would put its own parameter back without a word."""
        for entry in self._entries_of(unit):
            place = entry._module_info
            found = place.module._parameters.get(place.param_name)
            is_ours = found is entry.sharded_param or is_same_weight(found, getattr(entry, "_unsharded_param", None))
            if not is_ours and not self._router.is_bypassed:
                raise self._replaced(self._names[entry.sharded_param])

    @contextlib.contextmanager
    def _watching(self, unit: Unit) -> Iterator[None]:
        if gradients.is_in_backward():  # it is recomputing
            yield
            return
        router = self._router
        self._watch(unit)
        for block, group in router.groups.items() if unit is router.root else ():
            if group.is_unsharded:
                self._watch(block)
        try:
            yield
        finally:
            if unit is router.root:
                self._end_watches(list(self._watches), keeps_aliases=True)
            elif self.options.reshard_after_forward is not False and unit not in router.pinned:
                self._end_watches([unit], keeps_aliases=False)

    def _watch(self, unit: Unit) -> None:
        guard = self._guard
        if unit in self._watches or guard is None:
            return
        self._watches[unit] = []
        for entry in self._entries_of(unit):
            whole, name = entry.unsharded_param, self._names[entry.sharded_param]
            guard.release(whole)
            if self._layouts[name].shape is None:
                self._watches[unit].append(Watch(whole, entry.sharded_param, name))
                guard.wholes[name,] = whole
            elif guard.is_active:  # tensor parallel has cut it too
                guard.hold(whole, (name, "unsharded"))

    def _end_watches(self, units: list[Unit], keeps_aliases: bool) -> None:
        for watch in (watch for unit in units for watch in self._watches.pop(unit, ())):
            assert self._guard is not None
            self._guard.wholes.pop((watch.name,), None)
            if (mark := watch.end(keeps_aliases)) is not None:
                self._guard.written[watch.name,] = mark
        self._finish_writes()

    # One step

    def _reduce_unit(self, group: Any, post_backward: Any, *args: Any) -> None:
        """FSDP reduces only the gradients that exist, so every process must have the same ones."""
        if group._training_state.name == "PRE_BACKWARD" or self._router.is_pinned(group):
            for entry in group.fsdp_params:
                whole = entry.unsharded_param
                if whole.grad is not None:
                    self._used.add(entry.sharded_param)
                elif whole.requires_grad:
                    whole.grad = torch.zeros_like(whole)
        post_backward(*args)

    def _adapt_to_trainable(self) -> None:
        if self.precision != "fp32" and any(p.requires_grad and p.element_size() == 2 for p in self._parameters):
            raise UnsupportedError(
                "A 16-bit weight has been thawed, and its shards cannot be widened to take fp32 updates. "
                "Load the layers that you will thaw in fp32."
            )
        for group in self._groups:  # FSDP notes the gradients' types once, from what is trainable
            group._init_mp_dtypes()

    def forward_backward(self, step: Step, forward: Forward, train: bool) -> None:
        self._used.clear()
        super().forward_backward(step, forward, train)
        if not train:
            self._router.settle(is_training=False)
            self._router.reshard()

    def _forward(self, micro_batch: MicroBatch, forward: Forward) -> dict[str, Loss]:
        router = self._router

        def with_all_blocks(micro_batch: MicroBatch) -> dict[str, Loss]:
            losses = forward(micro_batch)
            router.catch_up()
            return losses

        with router.micro_batch(self._training) as lockstep:
            may_gather = lockstep or self.options.static_blocks or self.data_size == 1
            with self._guarded(None if may_gather else "within a batch"):
                return router.root(lambda: self._forward_in_step(micro_batch, with_all_blocks, lockstep))

    def _backward(self, loss: torch.Tensor, retain_graph: bool) -> None:
        self._finish_writes()
        self._router.hold_pins()
        super()._backward(loss, retain_graph)

    def update(self, closure: Callable[[str], torch.Tensor] | None = None) -> None:
        self._router.settle(is_training=True)
        super().update(closure)

    def _finish_reduction(self) -> None:
        self.collectives.average_gradients(self._replicated)
        self._report_unused([p for p in self._parameters if isinstance(p.grad, DTensor) and p not in self._used])

    def _local_gradients(self, parameters: list[nn.Parameter]) -> tuple[list[torch.Tensor], Scalar]:
        with torch.no_grad():
            shards = [p.grad.to_local() for p in parameters if isinstance(p.grad, DTensor)]
        whole, part = super()._local_gradients([p for p in parameters if not isinstance(p, DTensor)])
        return shards + whole, gradients.squared_norm(shards) + part

    @contextlib.contextmanager
    def full_parameters(self) -> Iterator[None]:
        if self._router.is_bypassed:
            yield
            return
        with self._whole_over_data(), self._with_wholes():
            yield

    @contextlib.contextmanager
    def _whole_over_data(self) -> Iterator[None]:
        slots = [slot for slot in self._slots if isinstance(slot.current, DTensor)]
        if self.micro_batch is None:
            self._wait_for_all()
            wholes = self._all_gather([], in_graph=False)
        else:  # a rank that skips its micro-batch joins in
            wholes = self._data_requests.ask("all_gather", torch.is_grad_enabled()) if slots else {}

        def store(name: str) -> None:
            dtensors.write_back(self._present[name].data, wholes[name])

        by_shard = {self._present[name]: whole for name, whole in wholes.items()}
        keeping = self._keeping_writes(wholes if self.micro_batch else {}, store)
        with keeping, substituted(slots, by_shard), self._router.bypassed():
            yield
        if self.micro_batch is None:
            with unguarded():
                for shard, whole in by_shard.items():
                    dtensors.write_back(shard.requires_grad_(whole.requires_grad), whole)

    def _all_gather(self, askers: list[int], in_graph: bool) -> dict[str, torch.Tensor]:
        sharded = {slot.original for slot in self._slots if isinstance(slot.current, DTensor)}
        with unguarded(), torch.set_grad_enabled(in_graph):
            return {
                name: self._whole_in_graph(shard)
                if in_graph and shard.requires_grad
                else nn.Parameter(dtensors.whole(shard), shard.requires_grad)
                for name, shard in self._present.items()
                if shard in sharded
            }

    def _whole_in_graph(self, shard: Any) -> torch.Tensor:
        whole = dtensors.AllGather.apply(shard, functools.partial(self._before_own_gradient, shard))
        self.collectives.reach_in_backward(whole)
        return whole

    def _before_own_gradient(self, shard: nn.Parameter, is_used: bool) -> None:
        if is_used:
            self._used.add(shard)
        if devices.is_discrete(self.device):  # it is added to one that FSDP may still be writing on its own stream
            torch.accelerator.synchronize(self.device)

    def _export_state(self) -> dict[str, Any]:
        return dtensors.defer(super()._export_state())

    def close(self, keep_state: bool = True) -> None:
        self._keeps_state = keep_state
        super().close(keep_state)
