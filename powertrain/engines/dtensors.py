"""Moves a plain model's parameters and optimizer state into DTensors, and back."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from powertrain.batches import map_tensors
from powertrain.checkpoints.codec import Deferred
from powertrain.checkpoints.pages import drop_file_pages
from powertrain.engines.hollow import hollow, is_hollow
from powertrain.engines.slots import slots_of
from powertrain.engines.work import Workload, state_to_devices


def on_its_mesh(shard: DTensor) -> DTensor:
    """An offloaded shard lies on the host, where NCCL cannot reach it."""
    return shard if shard.device.type == shard.device_mesh.device_type else shard.to(shard.device_mesh.device_type)  # type: ignore[return-value]


@torch.no_grad()
def whole(tensor: torch.Tensor) -> torch.Tensor:
    return on_its_mesh(tensor).full_tensor() if isinstance(tensor, DTensor) else tensor


def _cut_like(tensor: torch.Tensor, parameter: DTensor) -> torch.Tensor:
    """This process's part of a tensor that every process has whole."""
    placements = parameter.placements if tensor.shape == parameter.shape else [Replicate()]
    part = distribute_tensor(tensor.detach().contiguous(), parameter.device_mesh, placements, src_data_rank=None)
    own = part.to(parameter.device, copy=True)  # it may still be a view of the whole, or of a checkpoint's file
    drop_file_pages(tensor)
    return own


@torch.no_grad()
def write_back(shard: DTensor, tensor: torch.Tensor) -> None:
    shard.copy_(_cut_like(tensor, shard))


def drop_state_dict_hooks(root: nn.Module) -> None:
    """FSDP's reshard the weights first. Ours are sharded between steps, or made whole on purpose."""
    for module in root.modules():
        for hooks in (
            module._state_dict_pre_hooks,
            module._load_state_dict_pre_hooks,
            module._load_state_dict_post_hooks,
        ):
            for key in [key for key, hook in hooks.items() if hook.__module__.startswith("torch.distributed")]:
                del hooks[key]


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
                hollow(slot.original, self.home)

    def rebind_optimizers(self) -> None:
        def place(tensor: torch.Tensor, parameter: Any) -> torch.Tensor:
            is_cut = tensor.ndim and isinstance(parameter, DTensor)
            return _cut_like(tensor, parameter) if is_cut else tensor.clone()

        self._swap(self._shards, place)
        for optimizer in self.work.optimizers.values():
            for group in optimizer.param_groups:
                if (
                    len({isinstance(parameter, DTensor) for parameter in group["params"] if not is_hollow(parameter)})
                    > 1
                ):
                    # Kernels that take a list of tensors fail on a mix of DTensors and plain ones.
                    choices = {key: group[key] for key in ("foreach", "fused") if key in group}
                    self._kernel_choices.append((group["params"], choices))
                    group.update(dict.fromkeys(choices, False))

    def _swap(self, replacements: dict[Any, Any], convert: Any) -> None:
        for optimizer in self.work.optimizers.values():
            for group in optimizer.param_groups:
                for index, old in enumerate(group["params"]):
                    new = group["params"][index] = replacements.get(old, old)
                    state = optimizer.state.pop(old, None)
                    if state and convert:
                        optimizer.state[new] = map_tensors(state, functools.partial(convert, parameter=new))
            state_to_devices(optimizer)

    def undo(self, keep_state: bool) -> None:
        for original, shard in self._shards.items():
            original.requires_grad_(shard.requires_grad)
            if keep_state:
                original.data = whole(shard).to(self.home, copy=True)
        for slot in self.slots:
            slot.set(slot.original)
        self.work.module.to(self.home)
        for module in self.work.module.modules():
            for mark in ("_is_fsdp_managed_module", "_fsdp_use_orig_params"):
                vars(module).pop(mark, None)
        for optimizer in self.work.optimizers.values():
            for group in optimizer.param_groups:
                for parameters, choices in self._kernel_choices:
                    group.update(choices if parameters is group["params"] else {})

        def gather(tensor: torch.Tensor, parameter: Any) -> torch.Tensor:
            return whole(tensor).to(self.home, copy=True) if tensor.ndim else whole(tensor)

        self._swap({shard: original for original, shard in self._shards.items()}, gather if keep_state else None)
