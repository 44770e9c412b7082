"""Loads a checkpoint's weights and optimizer state in full, through the objects' own ``load_state_dict``."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from powertrain.checkpoints import modules, optimizers
from powertrain.checkpoints.reader import Checkpoint
from powertrain.checkpoints.stored import StoredFile, StoredTensor
from powertrain.compute.workload import Workload
from powertrain.engines.engine import Engine
from powertrain.errors import CheckpointError, DamagedCheckpointError


@contextlib.contextmanager
def sharing_errors(engine: Engine) -> Iterator[None]:
    """Every rank enters this to read its own part of a checkpoint. If one of them cannot, all raise."""
    own = None
    try:
        yield
    except CheckpointError as error:
        own = error
    world, damage = engine.runtime.world, own if isinstance(own, DamagedCheckpointError) else None
    is_damaged, has_failed = world.any_of([damage is not None, own is not None])
    if is_damaged:  # which goes first, since all ranks have to fall back together
        raise world.first_of(damage) or AssertionError
    if has_failed:
        first = world.first_of(own)
        raise own or first or AssertionError


def map_state(state: Any, function: Callable[[Any], Any]) -> Any:
    """A checkpoint's state in new containers, with ``function`` of each leaf. Tied weights stay one object."""
    results: dict[int, Any] = {}

    def convert(value: Any) -> Any:
        if isinstance(value, dict):
            return type(value)({key: convert(member) for key, member in value.items()})
        if isinstance(value, collections.deque):
            return collections.deque(map(convert, value), value.maxlen)
        if isinstance(value, (list, tuple, set, frozenset)):
            return type(value)(map(convert, value))
        if id(value) not in results:
            results[id(value)] = function(value)
        return results[id(value)]

    return convert(state)


def read_in_full(state: Any) -> Any:
    """Read and check each ``StoredTensor`` in it. Those that can, stay in their files until they are used."""
    mappings: dict[StoredFile, Any] = {}
    return map_state(state, lambda value: value.mapped(mappings) if isinstance(value, StoredTensor) else value)


def takes_criterion(workload: Workload, saved: Mapping[str, Any]) -> bool:
    """Only a criterion that is being trained has to be the checkpoint's."""
    is_trained = bool(workload.optimizers) and next(workload.criterion.parameters(), None) is not None
    return is_trained or (bool(saved) and saved.keys() == modules.module_state(workload.criterion).keys())


def read_weights_in_full(workload: Workload, checkpoint: Checkpoint) -> Callable[[], None]:
    """Returns a function that loads them, so that nothing is written before all are checked."""
    model, criterion = checkpoint.read("model", mapped=True), checkpoint.read("criterion")
    omitted = checkpoint.read("omitted", mapped=True) if checkpoint.has("omitted") else {}
    left_out = checkpoint.left_out

    def load() -> None:
        modules.load_module(workload.model, model, "model", left_out)
        modules.load_entries(workload.model, omitted)
        if takes_criterion(workload, criterion):
            modules.load_module(workload.criterion, criterion, "criterion")

    return load


def check_optimizer_keys(workload: Workload, saved: Mapping[str, Any]) -> None:
    if saved.keys() != workload.optimizers.keys():
        raise CheckpointError(
            f"The checkpoint has the optimizers {sorted(saved)}, and this run has {sorted(workload.optimizers)}. "
            "Build those that it was saved from, or load only its weights with pt.load_weights(path)."
        )


def load_optimizers_into(
    workload: Workload, checkpoint: Checkpoint, mapped: bool = False, regroup: bool = False
) -> None:
    """With ``regroup``, the checkpoint decides which parameters are in which group."""
    saved, parameters = checkpoint.read("optimizers", mapped), workload.named_parameters()
    check_optimizer_keys(workload, saved)
    for key, optimizer in workload.optimizers.items():
        if regroup:
            optimizers.regroup(optimizer, saved[key], parameters)
        optimizers.load_optimizer(optimizer, saved[key], parameters)
