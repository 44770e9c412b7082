"""Moves a plain model's parameters and optimizer state into DTensors, and back."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_tensor

from powertrain.batches import map_tensors
from powertrain.checkpoints.codec import Deferred
from powertrain.checkpoints.optimizers import with_inner
from powertrain.checkpoints.pages import drop_file_pages
from powertrain.compute.workload import Workload, state_to_devices
from powertrain.sharding.parameter_slots import slots_of
from powertrain.sharding.placeholders import is_placeholder, make_placeholder, restore, unguarded


def on_its_mesh(shard: DTensor) -> DTensor:
    """An offloaded shard lies on the host, where NCCL cannot reach it."""
    return shard if shard.device.type == shard.device_mesh.device_type else shard.to(shard.device_mesh.device_type)  # type: ignore[return-value]


@torch.no_grad()
def whole(tensor: torch.Tensor) -> torch.Tensor:
    with unguarded():
        return on_its_mesh(tensor).full_tensor() if isinstance(tensor, DTensor) else tensor


class AllGather(torch.autograd.Function):
    """Its backward is a reduce-scatter, which a rank that has no gradient joins with zeros."""

    @staticmethod
    def forward(ctx: Any, shard: DTensor, on_backward: Callable[[bool], None]) -> torch.Tensor:
        ctx.shard, ctx.on_backward = shard, on_backward
        ctx.set_materialize_grads(False)
        return whole(shard).clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor, None]:
        shard, mesh = ctx.shard, ctx.shard.device_mesh
        ctx.on_backward(gradient is not None)
        if gradient is None:
            gradient = torch.zeros(shard.shape, dtype=shard.dtype, device=mesh.device_type)
        parts = DTensor.from_local(gradient.contiguous() / mesh.size(), mesh, [Partial()])
        return parts.redistribute(mesh, shard.placements).to(shard.device), None


def cut_like(tensor: torch.Tensor, parameter: DTensor) -> torch.Tensor:
    """This process's part of a tensor that every process has whole."""
    placements = parameter.placements if tensor.shape == parameter.shape else [Replicate()]
    part = distribute_tensor(tensor.detach().contiguous(), parameter.device_mesh, placements, src_data_rank=None)
    own = part.to(parameter.device, copy=True)  # it may still be a view of the whole, or of a checkpoint's file
    drop_file_pages(tensor)
    return own


@torch.no_grad()
def write_back(shard: torch.Tensor, tensor: torch.Tensor) -> None:
    shard.copy_(cut_like(tensor, shard) if isinstance(shard, DTensor) else tensor)


def defer(state: Any) -> Any:
    """``state`` with each DTensor put together only when it is written. Ties stay ties."""
    deferred: dict[int, Deferred] = {}

    def replace(tensor: torch.Tensor) -> Any:
        if not isinstance(tensor, DTensor):
            return tensor
        return deferred.setdefault(id(tensor), Deferred(functools.partial(whole, tensor)))

    return map_tensors(state, replace)


class Binding:
    """Remembers the plain parameters while DTensors stand in for them."""

    def __init__(self, work: Workload, device: torch.device) -> None:
        self.work, self.device = work, device
        self.home = work.device(device)
        self.slots = slots_of(work.module)
        self._shards: dict[nn.Parameter, Any] = {}
        self._kernel_choices: list[tuple[list[Any], dict[Any, Any]]] = []

    def release_replaced(self) -> None:
        """Free the memory of the parameters that have been sharded so far."""
        for slot in self.slots:
            if slot.original not in self._shards and slot.current is not slot.original:
                self._shards[slot.original] = slot.current
                if type(slot.original) is nn.Parameter:
                    make_placeholder(slot.original, self.home)

    def rebind_optimizers(self) -> None:
        def place(tensor: torch.Tensor, parameter: Any) -> torch.Tensor:
            is_cut = tensor.ndim and isinstance(parameter, DTensor)
            return cut_like(tensor, parameter) if is_cut else tensor.clone()

        self._swap(self._shards, place)
        for optimizer in self.work.optimizers.values():
            for group in optimizer.param_groups:
                if len({isinstance(p, DTensor) for p in group["params"] if not is_placeholder(p)}) > 1:
                    # Kernels that take a list of tensors fail on a mix of DTensors and plain ones.
                    choices = {key: group[key] for key in ("foreach", "fused") if key in group}
                    self._kernel_choices.append((group["params"], choices))
                    group.update(dict.fromkeys(choices, False))

    def _swap(self, replacements: dict[Any, Any], convert: Any) -> None:
        for optimizer in self.work.optimizers.values():
            members = with_inner(optimizer)  # they may share their groups, or their state
            for states in {id(m.state): m.state for m in members if hasattr(m, "state")}.values():
                for old in [key for key in states if isinstance(key, torch.Tensor)]:
                    new, state = replacements.get(old, old), states.pop(old)
                    if state and convert:
                        states[new] = map_tensors(state, functools.partial(convert, parameter=new))
            for group in (group for member in members for group in member.param_groups):
                group["params"][:] = [replacements.get(old, old) for old in group["params"]]
            state_to_devices(optimizer)

    def undo(self, keep_state: bool) -> None:
        for original, shard in self._shards.items():
            original.requires_grad_(shard.requires_grad)
            if keep_state:
                restore(original, whole(shard).to(self.home, copy=True))
        for slot in self.slots:
            slot.set(slot.original)
        for parameter in self.work.module.parameters():
            vars(parameter).pop("_fsdp_orig_uid", None)
            if is_placeholder(parameter):
                make_placeholder(parameter, self.home)
        self.work.module.to(self.home)
        for module in self.work.module.modules():
            if isinstance(module, nn.RNNBase):  # it keeps a list of the weights that it last ran with
                module._flat_weights = [getattr(module, name, None) for name in module._flat_weights_names]
                module._flat_weight_refs = [None if w is None else weakref.ref(w) for w in module._flat_weights]
            for mark in ("_is_fsdp_managed_module", "_fsdp_use_orig_params"):
                vars(module).pop(mark, None)
        for optimizer in self.work.optimizers.values():
            for group in optimizer.param_groups:
                for parameters, choices in self._kernel_choices:
                    group.update(choices if parameters is group["params"] else {})

        def gather(tensor: torch.Tensor, parameter: Any) -> torch.Tensor:
            return whole(tensor).to(self.home, copy=True) if tensor.ndim else whole(tensor)

        self._swap({shard: original for original, shard in self._shards.items()}, gather if keep_state else None)
