"""Moves the optimizers over to the DTensors that FSDP puts in place of the user's parameters, and back again."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from powertrain.backends.fsdp import dtensors, torch_internals
from powertrain.batches import map_tensors
from powertrain.checkpoints.optimizers import move_state, with_inner
from powertrain.compat.optimizers import first_step_post_hook
from powertrain.compute.placeholders import is_placeholder, make_placeholder, restore
from powertrain.compute.workload import Workload
from powertrain.sharding.access.sharded_tensors import Alias, mixed_class
from powertrain.sharding.parameter_slots import slots_of


class ParameterSwap:
    """Make it before ``fully_shard``. The user's parameters are placeholders until ``undo`` gives them values again."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self._workload = workload
        self._original_device = workload.device(device)
        self._slots = slots_of(workload.module)
        self._shards: dict[nn.Parameter, Any] = {}  # by the user's parameter
        self._stepped_apart: list[Optimizer] = []
        self._kernel_choices: list[tuple[list[Any], dict[Any, Any]]] = []  # a group's parameters, and its settings

    def free_replaced(self) -> None:
        """Free the memory of the parameters that have been sharded so far."""
        for slot in self._slots:
            if slot.original not in self._shards and slot.current is not slot.original:
                self._shards[slot.original] = slot.current
                if type(slot.original) is nn.Parameter:
                    make_placeholder(slot.original, self._original_device)

    def rebind_optimizers(self) -> None:
        """Give the optimizers the DTensors, and shard the state that they have."""

        def shard(tensor: torch.Tensor, parameter: Any) -> torch.Tensor:
            is_sharded = tensor.ndim and isinstance(parameter, DTensor)
            return dtensors.shard_like(tensor, parameter) if is_sharded else tensor.clone()

        self._replace_parameters(self._shards, shard)
        for optimizer in self._workload.optimizers.values():
            # Kernels that take a list of tensors fail on a mix of DTensors and plain ones.
            mixed = [group for group in optimizer.param_groups if _is_mixed(group["params"])]
            if mixed and type(optimizer) in (torch.optim.Adam, torch.optim.AdamW):
                self._stepped_apart.append(optimizer)
                continue
            for group in mixed:
                choices = {key: group[key] for key in ("foreach", "fused") if key in group}
                self._kernel_choices.append((group["params"], choices))
                group.update(dict.fromkeys(choices, False))

    @contextlib.contextmanager
    def stepping(self, optimizer: Optimizer) -> Iterator[None]:
        """Around its step. Within the user's hooks on that, Adam gets DTensors and plain ones as separate groups."""
        if optimizer not in self._stepped_apart:
            yield
            return
        groups = optimizer.param_groups

        def split(*_: Any) -> None:
            optimizer.param_groups = [
                {**group, "params": [p for p in group["params"] if isinstance(p, DTensor) == is_sharded]}
                for group in groups
                for is_sharded in (True, False)
            ]

        def join(*_: Any) -> None:
            optimizer.param_groups = groups

        with optimizer.register_step_pre_hook(split), first_step_post_hook(optimizer, join):
            try:
                yield
            finally:
                join()

    def undo(self, keep_state: bool) -> None:
        """Put the user's parameters back. With ``keep_state``, all-gather their values and their optimizer state."""
        module, device = self._workload.module, self._original_device
        for original, shard in self._shards.items():
            original.requires_grad_(shard.requires_grad)
            if keep_state:
                restore(original, dtensors.full_tensor(shard).to(device, copy=True))
        for slot in self._slots:
            slot.set(slot.original)
        for parameter in filter(is_placeholder, module.parameters()):
            make_placeholder(parameter, device)
        module.to(device)
        torch_internals.remove_traces(module)
        for group in self._groups():
            for parameters, choices in self._kernel_choices:
                if parameters is group["params"]:
                    group.update(choices)

        def all_gather(tensor: torch.Tensor, parameter: Any) -> torch.Tensor:
            full = dtensors.full_tensor(tensor)
            return full.to(device, copy=True) if tensor.ndim else full

        originals = {shard: original for original, shard in self._shards.items()}
        self._replace_parameters(originals, all_gather if keep_state else None)
        for shard, original in originals.items():
            _retire(shard, original)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._workload.optimizers.values() for group in optimizer.param_groups]

    def _replace_parameters(self, replacements: dict[Any, Any], convert: Callable[..., torch.Tensor] | None) -> None:
        """Each tensor of the state becomes ``convert(tensor, new parameter)``. With None, the state is dropped."""
        for optimizer in self._workload.optimizers.values():
            for states in _states_of(optimizer):
                for old in [key for key in states if isinstance(key, torch.Tensor)]:
                    new, state = replacements.get(old, old), states.pop(old)
                    if state and convert:
                        states[new] = map_tensors(state, functools.partial(convert, parameter=new))
            for group in (group for inner in with_inner(optimizer) for group in inner.param_groups):
                group["params"][:] = [replacements.get(old, old) for old in group["params"]]
            move_state(optimizer)


def _retire(shard: Any, original: nn.Parameter) -> None:
    """Free a shard's memory, whoever still holds it. For those, it leads to the user's parameter from here on."""
    shard.grad = None
    torch_internals.free(shard)
    shard.__class__ = mixed_class(Alias, shard.__class__)
    shard._target = lambda: original


def reduce_partial_state(optimizer: Optimizer) -> None:
    """An optimizer may keep a norm as one term on each rank. That has no local shard, so sum it. All ranks call."""
    for states in _states_of(optimizer):
        for state in states.values():
            if isinstance(state, dict):
                state.update({k: dtensors.without_partial(v) for k, v in state.items() if dtensors.is_partial(v)})


def _states_of(optimizer: Optimizer) -> list[dict[Any, Any]]:
    """A wrapper may share its ``state`` with the optimizer within it, or have none."""
    return list({id(inner.state): inner.state for inner in with_inner(optimizer) if hasattr(inner, "state")}.values())


def _is_mixed(parameters: list[nn.Parameter]) -> bool:
    return len({isinstance(p, DTensor) for p in parameters if not is_placeholder(p)}) > 1
