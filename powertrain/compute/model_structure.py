"""Notices that layers, parameters or parameter groups have been added, removed or replaced."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from powertrain.compat.modules import (
    BatchNormBase,
    DropoutBase,
    own_buffers,
    own_children,
    own_parameters,
    set_own_children,
)
from powertrain.compute.workload import Workload
from powertrain.errors import UnsupportedError


class Members:
    """A snapshot of the objects that some dicts and lists hold, to compare by identity or to put back."""

    def __init__(self, containers: Iterable[Any]) -> None:
        self._containers = list(containers)
        self._views = [held.values() if isinstance(held, Mapping) else held for held in self._containers]
        self._copies = [dict(held) if isinstance(held, Mapping) else list(held) for held in self._containers]
        self._members = list(itertools.chain.from_iterable(self._views))

    def has_changed(self) -> bool:
        now = list(itertools.chain.from_iterable(self._views))
        return len(now) != len(self._members) or not all(map(operator.is_, now, self._members))

    def has_other_count(self) -> bool:
        return sum(map(len, self._containers)) != len(self._members)

    def drop_new_keys(self) -> None:
        for container, copy in zip(self._containers, self._copies):
            for key in container.keys() - copy:
                del container[key]

    def restore(self) -> None:
        for container, copy in zip(self._containers, self._copies):
            if isinstance(container, dict):
                container.clear()
                container.update(copy)
            elif isinstance(container, list):
                container[:] = copy


def layout_of(tensor: torch.Tensor) -> tuple[torch.Size | None, torch.dtype]:
    """The shape and the dtype. A lazy tensor has no shape yet."""
    return None if is_lazy(tensor) else tensor.shape, tensor.dtype


def refusal(conflict: str, engine_name: str, saved_in: object = None) -> UnsupportedError:
    """The error for what ``Structure.conflict_with`` has found. ``saved_in`` is where the run was saved, if it was."""
    saved = "" if saved_in is None else f" The run up to that change is saved in {saved_in}."
    is_weight = conflict.startswith("the parameter") and conflict.endswith("replaced")
    other_way = " To change only its values, copy_ into it within engine.full_parameters()." if is_weight else ""
    return UnsupportedError(
        f"During the run {conflict}, and the engine {engine_name!r} has sharded the model and its optimizer as they "
        f"were.{saved} Make the change in get_model or get_optimizer, or between two calls of train(); or use "
        f"--engine=ddp.{other_way}"
    )


class Structure:
    """A snapshot of a prepared workload's layers, parameters and parameter groups.

    ``has_changed`` runs at every step, so it compares the modules' own tables instead of walking the model.
    """

    def __init__(self, workload: Workload, is_sharded: bool, shards_weights: bool) -> None:
        self._is_sharded = is_sharded
        self._shards_weights = shards_weights
        modules = [module for module in workload.module.modules() if not isinstance(module, torch.jit.ScriptModule)]
        self._children = {module: own_children(module) for module in modules}
        self._child_tables = Members(self._children.values())
        self._parameter_tables = Members(map(own_parameters, modules))
        self._buffer_tables = Members(map(own_buffers, modules))
        self._optimizers = dict(workload.optimizers)
        self._groups = [(optimizer, list(optimizer.param_groups)) for optimizer in self._optimizers.values()]
        self._group_sizes = self._count_groups()
        self._group_lists = Members(group["params"] for _, groups in self._groups for group in groups)
        self.parameters = workload.named_parameters()
        self._lazy = [tensor for tensor in (*self.parameters.values(), *workload.module.buffers()) if is_lazy(tensor)]
        self._layouts = self._read_layouts()
        self._batchnorms = {module for module in modules if isinstance(module, BatchNormBase)}

    def _count_groups(self) -> list[int]:
        return [len(group["params"]) for optimizer, _ in self._groups for group in optimizer.param_groups]

    def _read_layouts(self) -> list[Any]:
        """A write to ``.data`` can resize or cast a parameter. So can an engine that shards."""
        if self._is_sharded:
            return [] if self._shards_weights else [parameter.shape for parameter in self.parameters.values()]
        return list(map(layout_of, self.parameters.values()))

    def has_changed(self, within_step: bool = False) -> bool:
        may_be_gathered = within_step and self._shards_weights  # the tables then hold all-gathered tensors
        return (
            self._child_tables.has_changed()
            or (self._parameter_tables.has_other_count() if may_be_gathered else self._parameter_tables.has_changed())
            or self._buffer_tables.has_other_count()
            or self._count_groups() != self._group_sizes
            or not all(map(is_lazy, self._lazy))
            or (not within_step and self.is_resized())
        )

    def is_resized(self) -> bool:
        return self._read_layouts() != self._layouts

    def conflict_with(self, workload: Workload) -> str | None:
        """The first change that a sharded engine cannot follow, in words. A new frozen layer is fine."""
        if workload.optimizers != self._optimizers:
            return "the optimizer has been replaced"
        now = workload.named_parameters()
        for name, parameter in self.parameters.items():
            if now.get(name) is not parameter:
                return f"the parameter {name} has been {'replaced' if name in now else 'removed or renamed'}"
        held = workload.optimized_parameters()
        for name, parameter in now.items():
            if name not in self.parameters and parameter in held:
                return f"the parameter {name} has been added"
        for module in workload.module.modules():
            if isinstance(module, BatchNormBase) and module.training and module not in self._batchnorms:
                return "a BatchNorm layer has been added"
        return "a parameter has been resized" if self.is_resized() else None

    def restore(self) -> None:
        """Put the layers, parameters and parameter groups back, and take new buffers away."""
        for module, children in self._children.items():
            set_own_children(module, children)  # a container that loses a layer renumbers the others in a new dict
        self._child_tables.restore()
        self._parameter_tables.restore()
        self._buffer_tables.drop_new_keys()
        self._group_lists.restore()
        for optimizer, groups in self._groups:
            del optimizer.param_groups[len(groups) :]


def keeping_modes(model: torch.nn.Module) -> Callable[[], None]:
    """Returns a function that puts each layer back into the mode that it has now."""
    modes = [(module, module.training) for module in model.modules()]

    def restore() -> None:
        for module, is_training in modes:
            module.training = is_training

    return restore


def has_dropout(model: nn.Module) -> bool:
    """Whether any of torch's layers in it drops values in training."""
    return any(
        (isinstance(layer, DropoutBase) and layer.p > 0)
        or (isinstance(layer, (nn.MultiheadAttention, nn.RNNBase)) and layer.dropout > 0)
        for layer in model.modules()
    )
