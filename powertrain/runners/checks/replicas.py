"""Checks that the ranks' copies of the model and the optimizers are still copies."""

from __future__ import annotations

import logging
import math
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from powertrain.callbacks.base import by_key
from powertrain.checkpoints.optimizers import group_settings
from powertrain.compute.workload import Workload
from powertrain.distributed.buffers import buffer_at, persistent_buffers
from powertrain.distributed.fingerprint import differing_copies
from powertrain.errors import ConfigError
from powertrain.runners.data.distributed_loader import DistributedLoader

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner

log = logging.getLogger("powertrain")

_SETTINGS = ("num_epochs", "max_steps", "grad_clip_norm", "valid_every_epochs", "valid_every_steps")
_SAME_VALUE = (
    "Each rank runs the hooks and callbacks by itself. Choose such a value before the run, or share one rank's with "
    "engine.broadcast(value); a metric is the same on all ranks in epoch_metrics, and in on_step_end."
)
_SAME_WRITE = (
    "Code has written to it, or to its gradient, on some ranks only or from a rank's own samples. Make the same "
    "change on every rank; engine.gather and engine.reduce give values that all share."
)


def _comparable(value: Any) -> Any:
    """Plain numbers and text. Of anything else, ranks have objects of their own."""
    if isinstance(value, (list, tuple)):
        return [_comparable(member) for member in value]
    if isinstance(value, np.generic) or (type(value) is torch.Tensor and value.numel() == 1):
        return value.item()
    return value if isinstance(value, (bool, int, float, str)) else None


def _is_same(mine: Any, theirs: Any) -> bool:
    if isinstance(mine, list) and isinstance(theirs, list):
        return len(mine) == len(theirs) and all(map(_is_same, mine, theirs))
    if isinstance(mine, float) and isinstance(theirs, float):
        return math.isclose(mine, theirs, rel_tol=1e-5) or (math.isnan(mine) and math.isnan(theirs))
    return bool(mine == theirs)


def first_difference(by_rank: list[Mapping[str, Any]]) -> str | None:
    """Such as ``lr is 0.1 on rank 0 and 0.2 on rank 1``, from each rank's values by name."""
    for rank, theirs in enumerate(by_rank):
        for name in {**by_rank[0], **theirs}:
            if not _is_same(first := by_rank[0].get(name), other := theirs.get(name)):
                return f"{name} is {first!r} on rank 0 and {other!r} on rank {rank}"
    return None


class ReplicaCheck:
    """Every rank makes each call. Trained weights or settings that differ are an error; other tensors, a warning."""

    def __init__(self, runner: Runner, workload: Workload, loaders: list[DistributedLoader]) -> None:
        self.runner, self.engine, self.workload = runner, runner.engine, workload
        self.loaders = loaders
        self.is_due = False
        self.checked_step = runner.step
        self._warned: set[str] = set()

    def check_settings(self, with_schedulers: bool = False) -> None:
        if fault := self._differing_setting(with_schedulers):
            raise ConfigError(fault)

    def check(self, step: int) -> None:
        self.is_due = False
        self.checked_step = step
        if fault := self._differing_setting() or self._differing_weight():
            raise ConfigError(fault)
        self.engine.compare_buffers()

    def warn(self) -> None:
        """Where no update follows, an error would only cost the result."""
        if (fault := self._differing_weight()) and self.engine.rank == 0:
            log.warning("%s The run's result is rank 0's.", fault)

    def _differing_setting(self, with_schedulers: bool = False) -> str | None:
        if self.engine.world_size == 1:
            return None
        own = {f"the setting {name}": getattr(self.runner, name) for name in _SETTINGS}
        if not any(loader.is_per_process for loader in self.loaders):
            own["the setting micro_batch_size"] = self.runner.micro_batch_size  # all split the same batch
        for key, optimizer in self.workload.optimizers.items():
            title = "the optimizer" if key == "default" else f"the optimizer {key!r}"
            own[title] = type(optimizer).__name__
            for number, group in enumerate(optimizer.param_groups):
                values = {**group_settings(group), "the number of parameters": len(group["params"])}
                own.update({f"{name} in group {number} of {title}": value for name, value in values.items()})
        for key, scheduler in by_key(self.runner.scheduler).items():
            title = "the scheduler" if key == "default" else f"the scheduler {key!r}"
            own[title] = type(scheduler).__name__
            numbers = getattr(scheduler, "__dict__", {}) if with_schedulers else {}
            own.update({f"{name} of {title}": numbers[name] for name in numbers if _is_plan(name, numbers[name])})
        own = {name: _comparable(value) for name, value in own.items()}
        if self.engine.runtime.world.is_same(own):
            return None
        difference = first_difference(self.engine.gather_from_all(own))
        return difference and f"The ranks would train different models: {difference}. {_SAME_VALUE}"

    def _differing_weight(self) -> str | None:
        engine = self.engine
        if engine.world_size == 1:
            return None
        parameters = self.workload.named_parameters()
        buffers = {name.removeprefix("model."): slot for name, slot in persistent_buffers(self.workload.module).items()}
        groups: dict[Hashable, dict[str, torch.Tensor]] = {}
        for name, tensor in {**{name: buffer_at(slot) for name, slot in buffers.items()}, **parameters}.items():
            if tensor is not None and (group := engine.replica_group(tensor)) is not None:
                groups.setdefault(group, {})[name] = tensor
        differing = differing_copies(groups, engine.runtime.world)
        held = self.workload.optimized_parameters()
        trained = [name for name in differing if name in parameters and parameters[name] in held]
        if trained:
            return self._describe("weight", trained, differing)
        if others := [name for name in differing if name not in self._warned]:
            self._warned.update(others)
            if engine.rank == 0:
                log.warning("%s", self._describe("weight" if others[0] in parameters else "buffer", others, differing))
        return None

    def _describe(self, kind: str, names: list[str], differing: Mapping[str, str]) -> str:
        more = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
        return (
            f"The ranks no longer hold the same model: after step {self.runner.step}, the {kind} {names[0]}{more} "
            f"differs between {differing[names[0]]}. {_SAME_WRITE}"
        )


def _is_plan(name: str, value: Any) -> bool:
    """Not what a scheduler may note of its own process, such as whether it prints or when it began."""
    return type(value) in (int, float) and not any(word in name for word in ("rank", "time", "verbose"))
