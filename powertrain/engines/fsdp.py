"""torch's ``fully_shard``: parameters, gradients and optimizer state cut across the processes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, Literal
from unittest import mock

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial

from powertrain.engines import devices, dtensors, gradients
from powertrain.engines.in_blocks import BlockEngine
from powertrain.engines.options import BlockOptions
from powertrain.engines.precision import DTYPES
from powertrain.engines.pretrained import generating_alone
from powertrain.engines.units import Router, Unit
from powertrain.engines.work import Forward, Loss, Piece, Scalar, Step
from powertrain.errors import UnsupportedError


@dataclasses.dataclass(frozen=True)
class FSDPOptions(BlockOptions):
    reshard_after_forward: bool | None = None
    mp_policy: MixedPrecisionPolicy | None = None
    offload: Literal["cpu"] | None = None  # of the shards of weights, gradients and optimizer state


def _leave_unflattened() -> None:
    """cuDNN would move an RNN's weights out of the memory that FSDP gathers into, and no update would reach them."""


class FSDPEngine(BlockEngine):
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
        for parameter in (*self._replicated, *(p for p in absent if p.device != self.device)):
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
        dtensors.drop_state_dict_hooks(module)
        for layer in (layer for layer in module.modules() if isinstance(layer, nn.RNNBase)):
            self._undo.enter_context(mock.patch.object(layer, "flatten_parameters", _leave_unflattened))

        self._used: set[nn.Parameter] = set()
        self._groups = [g for unit in (root, *blocks) if (g := fully_shard.state(unit)._fsdp_param_group)]  # type: ignore[attr-defined]
        for group in self._groups:
            group.post_backward = functools.partial(self._reduce_unit, group, group.post_backward)
        autocast = self.autocast if policy.param_dtype else contextlib.nullcontext
        self._router = Router(root, blocks, self.collectives, not self.options.static_blocks, autocast)
        self._undo.enter_context(self._router.installed(module))
        if not self.options.static_blocks:
            self._undo.enter_context(generating_alone())

    def _reduce_unit(self, group: Any, post_backward: Any, *args: Any) -> None:
        """FSDP reduces only the gradients that exist, so every process must have the same ones."""
        if group._training_state.name == "PRE_BACKWARD":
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

    def run_pieces(self, step: Step, forward: Forward, train: bool) -> None:
        self._used.clear()
        super().run_pieces(step, forward, train)
        if not train:
            self._router.reshard()

    def _forward(self, piece: Piece, forward: Forward) -> dict[str, Loss]:
        router = self._router
        return router.root(lambda: self._forward_in_step(piece, forward, router.lockstep))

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
        in_graph = self.piece is not None and torch.is_grad_enabled()
        slots = [slot for slot in self._binding.slots if isinstance(slot.current, DTensor)]
        wholes: dict[Any, torch.Tensor] = {}
        self._wait_for_all()
        for shard in dict.fromkeys(slot.current for slot in slots):
            if in_graph and shard.requires_grad:
                wholes[shard] = dtensors.on_its_mesh(shard).full_tensor(grad_placements=[Partial("avg")])
                wholes[shard].register_hook(functools.partial(self._before_own_gradient, shard))
            else:
                wholes[shard] = nn.Parameter(dtensors.whole(shard), shard.requires_grad)
        shards = [slot.current for slot in slots]
        for slot, shard in zip(slots, shards):
            slot.set(wholes[shard])
        try:
            with self._router.bypassed():
                yield
        finally:
            for slot, shard in zip(slots, shards):
                slot.set(shard)
        if not in_graph:
            for shard, tensor in wholes.items():
                dtensors.write_back(shard, tensor)

    def _before_own_gradient(self, shard: nn.Parameter, gradient: torch.Tensor) -> None:
        self._used.add(shard)
        if devices.is_discrete(self.device):  # it is added to one that FSDP may still be writing on its own stream
            torch.accelerator.synchronize(self.device)

    def export_state(self) -> dict[str, Any]:
        return dtensors.defer(super().export_state())

    def close(self, keep_state: bool = True) -> None:
        self._keeps_state = keep_state
        super().close(keep_state)
