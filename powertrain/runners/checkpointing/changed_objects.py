"""Tells which objects a run has changed since its hooks built them. A resume builds them as they were at first."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from powertrain.compute.workload import Workload


class ObjectOutline:
    """Which model, optimizers and schedulers a run has, with their shapes and groups, but without values."""

    def __init__(self, workload: Workload, schedulers: Mapping[str, Any]) -> None:
        parameters = workload.named_parameters()
        names = {parameter: name for name, parameter in parameters.items()}
        self.model = workload.model
        self.shapes = {name: None if nn.parameter.is_lazy(p) else tuple(p.shape) for name, p in parameters.items()}
        self.buffers = {name for name, _ in workload.module.named_buffers()}
        self.optimizers, self.schedulers = dict(workload.optimizers), dict(schedulers)
        self.groups = {
            key: [[names.get(parameter) for parameter in group["params"]] for group in optimizer.param_groups]
            for key, optimizer in workload.optimizers.items()
        }

    def changes_since(self, earlier: ObjectOutline) -> set[str]:
        """Groups that have only been added are no change, since a resume adds them too."""
        is_changed = {
            "model": (self.model, self.shapes, self.buffers) != (earlier.model, earlier.shapes, earlier.buffers),
            "optimizer": _differ(self.optimizers, earlier.optimizers)
            or any(self.groups[key][: len(groups)] != groups for key, groups in earlier.groups.items()),
            "scheduler": _differ(self.schedulers, earlier.schedulers),
        }
        return {part for part, is_so in is_changed.items() if is_so}


def _differ(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    return one.keys() != other.keys() or any(one[key] is not other[key] for key in one)
