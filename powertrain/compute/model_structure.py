"""Notices that layers, parameters or parameter groups have been added, removed or replaced."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from powertrain.compute.workload import Workload
from powertrain.distributed.batchnorm import batchnorm_layers
from powertrain.errors import UnsupportedError


class Members:
    """What some dicts and lists hold, by identity."""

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
    return None if is_lazy(tensor) else tensor.shape, tensor.dtype


def refusal(conflict: str, engine_name: str, saved_in: object = None) -> UnsupportedError:
    """For what ``Structure.conflict_with`` has found."""
    saved = "" if saved_in is None else f" The run up to that change is saved in {saved_in}."
    is_weight = conflict.startswith("the parameter") and conflict.endswith("replaced")
    other_way = " To change only its values, copy_ into it within engine.full_parameters()." if is_weight else ""
    return UnsupportedError(
        f"During the run {conflict}, and the engine {engine_name!r} has sharded the model and its optimizer as they "
        f"were.{saved} Make the change in get_model or get_optimizer, or between two calls of train(); or use "
        f"--engine=ddp.{other_way}"
    )


class Structure:
    """A prepared workload as it is now. ``has_changed`` runs at every step, so it walks no tree."""

    def __init__(self, work: Workload, is_sharded: bool, shards_weights: bool) -> None:
        self._is_sharded, self._shards_weights = is_sharded, shards_weights
        modules = [module for module in work.module.modules() if not isinstance(module, torch.jit.ScriptModule)]
        self._children = {module: module._modules for module in modules}
        self._layers = Members(self._children.values())
        self._weights = Members(module._parameters for module in modules)
        self._buffers = Members(module._buffers for module in modules)
        self._optimizers = dict(work.optimizers)
        self._groups = [(optimizer, list(optimizer.param_groups)) for optimizer in self._optimizers.values()]
        self._group_sizes = self._count_groups()
        self._grouped = Members(group["params"] for _, groups in self._groups for group in groups)
        self.parameters = work.named_parameters()
        self._lazy = [tensor for tensor in (*self.parameters.values(), *work.module.buffers()) if is_lazy(tensor)]
        self._layouts = self._read_layouts()
        self._norms = set(batchnorm_layers(work.module))

    def _count_groups(self) -> list[int]:
        return [len(group["params"]) for optimizer, _ in self._groups for group in optimizer.param_groups]

    def _read_layouts(self) -> list[Any]:
        """A write to ``.data`` can resize or cast a parameter. So can an engine that shards."""
        if self._is_sharded:
            return [] if self._shards_weights else [parameter.shape for parameter in self.parameters.values()]
        return list(map(layout_of, self.parameters.values()))

    def has_changed(self, within_step: bool = False) -> bool:
        may_be_gathered = within_step and self._shards_weights  # other tensors stand in for the shards then
        return (
            self._layers.has_changed()
            or (self._weights.has_other_count() if may_be_gathered else self._weights.has_changed())
            or self._buffers.has_other_count()
            or self._count_groups() != self._group_sizes
            or not all(map(is_lazy, self._lazy))
            or (not within_step and self.is_resized())
        )

    def is_resized(self) -> bool:
        return self._read_layouts() != self._layouts

    def conflict_with(self, work: Workload) -> str | None:
        """What of ``work`` an engine that has sharded this structure cannot serve. A new frozen layer is no matter."""
        if work.optimizers != self._optimizers:
            return "the optimizer has been replaced"
        now = work.named_parameters()
        for name, parameter in self.parameters.items():
            if now.get(name) is not parameter:
                return f"the parameter {name} has been {'replaced' if name in now else 'removed or renamed'}"
        held = work.optimized_parameters()
        for name, parameter in now.items():
            if name not in self.parameters and parameter in held:
                return f"the parameter {name} has been added"
        if any(layer.training and layer not in self._norms for layer in batchnorm_layers(work.module)):
            return "a BatchNorm layer has been added"
        return "a parameter has been resized" if self.is_resized() else None

    def restore(self) -> None:
        """Put the layers, parameters and parameter groups back, and take new buffers away."""
        for module, children in self._children.items():
            vars(module)["_modules"] = children  # a container that loses a layer numbers the others in a new dict
        self._layers.restore()
        self._weights.restore()
        self._buffers.drop_new_keys()
        self._grouped.restore()
        for optimizer, groups in self._groups:
            del optimizer.param_groups[len(groups) :]
