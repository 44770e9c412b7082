"""The weights and optimizer state at the end of a run, apart from the objects that they belong to."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from powertrain.checkpoints.modules import plain_name
from powertrain.checkpoints.optimizers import with_inner
from powertrain.checkpoints.stored import StoredTensor
from powertrain.compute import unread
from powertrain.compute.placeholders import make_placeholder, restore
from powertrain.compute.workload import Workload
from powertrain.distributed.launcher.pickling import is_dense
from powertrain.engines.engine import Engine
from powertrain.engines.unread_weights import exporting_parameters
from powertrain.runners.checkpointing.scratch import keep_in_files

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner


@dataclasses.dataclass
class FinalState:
    """How a sharded run hands on its result, without any rank holding the full model.

    Attributes:
        weights: The parameters' values, by section and name.
        optimizers: Their states, by key.
    """

    weights: dict[tuple[str, str], StoredTensor | torch.Tensor]
    optimizers: dict[str, Any]

    @classmethod
    def write(cls, runner: Runner) -> FinalState | None:
        """Every rank calls this, before the engine closes. None if there is no room for the files."""
        with exporting_parameters(runner.engine.workload):
            state = runner.engine.export_state()
        stored = keep_in_files(runner, {key: state[key] for key in ("model", "criterion", "optimizers")}, True)
        if stored is None:
            return None
        entries = ((section, *item) for section in ("model", "criterion") for item in stored[section].items())
        weights = {(section, name): value for section, name, value in entries if isinstance(value, StoredTensor)}
        return cls(dict(weights), stored["optimizers"])

    @classmethod
    def in_memory(cls, engine: Engine) -> FinalState:
        """Of the plain objects, once the engine has closed."""
        weights = {key: parameter.detach() for key, parameter in _parameters(engine.workload) if is_dense(parameter)}
        return cls(dict(weights), engine.context.state_dict()["optimizers"])

    def free(self, workload: Workload) -> None:
        """Take from the objects what this holds, so that they are small enough to be sent."""
        for key, parameter in _parameters(workload):
            if key in self.weights:
                make_placeholder(parameter)
        for member in (member for optimizer in workload.optimizers.values() for member in with_inner(optimizer)):
            getattr(member, "state", {}).clear()

    def hand_to(self, workload: Workload) -> None:
        """What is in files is read only when it is used."""
        for key, parameter in _parameters(workload):
            values = self.weights.get(key)
            if isinstance(values, StoredTensor):
                unread.leave_weight_unread(parameter, values)
            elif values is not None:
                restore(parameter, values.to(parameter.device))
        parameters = workload.named_parameters()
        for name, optimizer in workload.optimizers.items():
            unread.leave_optimizer_unread(optimizer, self.optimizers[name], parameters)


def _parameters(workload: Workload) -> Iterator[tuple[tuple[str, str], nn.Parameter]]:
    for section, module in workload.sections().items():
        for name, parameter in module.named_parameters():
            if not nn.parameter.is_lazy(parameter):
                yield (section, plain_name(name)), parameter


def take_up_unread(engine: Engine, workload: Workload) -> None:
    """Before ``engine.prepare``, for weights that an earlier run has left in files. Every rank calls this."""
    weights = {p: stored for p, stored in unread.unread_weights(workload.module).items() if p not in workload.unread}
    takes_slices = engine.shards_weights and engine.can_load_shards
    # A rank that has read some may have changed them, and then rank 0's count.
    if takes_slices and engine.runtime.world.is_same([p in weights for p in workload.module.parameters()]):
        workload.unread.update(weights)
        return
    for parameter in weights:
        unread.read_weight(parameter)
