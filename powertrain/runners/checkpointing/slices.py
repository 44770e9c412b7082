"""Loads a checkpoint on a sharded engine, where each rank reads and checks only the slices that it holds."""

from __future__ import annotations

import collections
import dataclasses
import functools
import logging
import mmap
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from powertrain.checkpoints import modules, optimizers
from powertrain.checkpoints.reader import Checkpoint
from powertrain.checkpoints.shards import Shard, ShardedValue
from powertrain.checkpoints.stored import StoredTensor, read_shards
from powertrain.compute.unread import plain_class
from powertrain.compute.workload import Workload
from powertrain.engines.engine import Engine
from powertrain.errors import UnsupportedError
from powertrain.runners.checkpointing import loading
from powertrain.strategy.shards import local_shards, named_leaves

log = logging.getLogger("powertrain")
_BUCKETS = 16  # at most, since each costs a call of load_shards
_MIN_BUCKET_BYTES = 2**28  # on one rank
_NOTED_BYTES = 2**28


class _Target(NamedTuple):
    """A tensor of the engine's state dict, and what is to be loaded into it."""

    name: str
    value: Any
    stored: StoredTensor


def reads_slices(engine: Engine) -> bool:
    return engine.sharded and engine.can_load_shards


class SlicedLoad:
    """Loads into plain objects all but their weights and elementwise optimizer state, which it reads once sharded.

    The engine shards zeros in their place. What an override or a hook may look at is loaded in full. So is everything
    on an engine that cannot load shards.
    """

    def __init__(self, engine: Engine, workload: Workload) -> None:
        self._engine, self._workload = engine, workload
        self._stored: dict[str, StoredTensor] = {}  # by the name of their shards
        self._in_full: collections.Counter[str] = collections.Counter()  # bytes that could be sharded, by the cause

    def load_weights(self, checkpoint: Checkpoint) -> None:
        workload = self._workload
        if not reads_slices(self._engine):
            loading.read_weights_in_full(workload, checkpoint)()
            if self._engine.shards_weights:
                self._count_all(checkpoint.stored("model"))
            return
        self._load_module("model", workload.model, checkpoint.stored("model"), checkpoint.left_out)
        if checkpoint.has("omitted"):
            modules.load_entries(workload.model, checkpoint.read("omitted", mapped=True))
        if loading.takes_criterion(workload, saved := checkpoint.stored("criterion")):
            self._load_module("criterion", workload.criterion, saved, ())

    def _load_module(self, section: str, module: nn.Module, saved: dict[str, Any], left_out: Collection[str]) -> None:
        later = self._weights_to_put_off(section, module, saved)
        rest = loading.read_in_full({name: value for name, value in saved.items() if name not in later})
        modules.load_module(module, rest, section, {*left_out, *later})
        for name, weight in later.items():
            if weight.dtype in (torch.float16, torch.bfloat16) and saved[name].dtype == torch.float32:
                weight.data = torch.empty_like(weight, dtype=torch.float32)  # master weights must not be rounded
            self._workload.unread[weight] = None
            self._stored[f"{section}/{name}"] = saved[name]

    def _weights_to_put_off(self, section: str, module: nn.Module, saved: dict[str, Any]) -> dict[str, nn.Parameter]:
        state, engine = modules.module_state(module), self._engine
        weights = {
            name: weight
            for name, weight in state.items()
            if _fits(weight, saved.get(name)) and (engine.shards_weights or weight.requires_grad)
        }
        # An optimizer's own loader may read the weights, as Lookahead's does.
        seen = {
            parameter: f"the optimizer {type(optimizer).__name__}"
            for optimizer in self._workload.optimizers.values()
            if not optimizers.is_loaded_as_is(optimizer)
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
        as_is = modules.loaded_as_is(module, weights)
        seen |= {weight: f"a layer of the {section}" for name, weight in weights.items() if name not in as_is}
        if engine.shards_weights:
            for weight in seen.keys() & set(weights.values()):
                self._in_full[f"{seen[weight]} has its own way to load or save its state"] += weight.nbytes
        return {name: weight for name, weight in weights.items() if weight not in seen}

    def load_optimizers(self, checkpoint: Checkpoint, regroup: bool) -> None:
        """With ``regroup``, the checkpoint decides which parameters are in which group."""
        workload, engine = self._workload, self._engine
        if not reads_slices(engine):
            loading.load_optimizers_into(workload, checkpoint, engine.sharded, regroup)
            if engine.sharded:
                self._count_all(checkpoint.stored("optimizers"))
            return
        saved, parameters = checkpoint.stored("optimizers"), workload.named_parameters()
        loading.check_optimizer_keys(workload, saved)
        for key, optimizer in workload.optimizers.items():
            if regroup:
                optimizers.regroup(optimizer, saved[key], parameters)
            if optimizers.is_loaded_as_is(optimizer) and "state_dict" not in saved[key]:
                self._load_optimizer(f"optimizers/{key}", optimizer, saved[key])
            else:
                optimizers.load_optimizer(optimizer, loading.read_in_full(saved[key]), parameters)
                cause = f"the optimizer {type(optimizer).__name__} has its own way to load or save its state"
                self._in_full[cause] += _bytes_of(saved[key])

    def _load_optimizer(self, path: str, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        parameters = self._workload.named_parameters()
        later = {
            name: {key: value for key, value in own.items() if _fits(parameters.get(name), value)}
            for name, own in saved["state"].items()
            if isinstance(own, dict)
        }
        later = {name: own for name, own in later.items() if own}
        rest = {name: _without(saved["state"][name], own) for name, own in later.items()}
        optimizers.load_optimizer(
            optimizer, loading.read_in_full({**saved, "state": saved["state"] | rest}), parameters
        )
        for name, own in later.items():
            parameter, uncast = parameters[name], saved.get("uncast", {}).get(name, ())
            state = {**saved["state"][name], **optimizer.state[parameter]}  # with the keys in their saved order
            for key, stored in own.items():
                state[key] = _zeros_like(parameter, stored.dtype if key in uncast else parameter.dtype)
                self._stored[f"{path}/state/{name}/{key}"] = stored
            optimizer.state[parameter] = state

    def _count_all(self, saved: Any) -> None:
        self._in_full[f"the engine {self._engine.name!r} subclasses Engine, and cannot load shards"] += _bytes_of(saved)

    def read(self) -> None:
        """Every rank calls this, once the engine is prepared."""
        engine, stored, self._stored = self._engine, self._stored, {}
        self._workload.unread.clear()
        _note_full_read(engine, self._in_full)
        if not stored:
            return
        state = dict(named_leaves(engine.export_state()))
        if missing := [name for name in stored if not _has_shape_of(state.get(name), stored[name])]:
            raise UnsupportedError(
                f"The engine {engine.name!r} cannot resume: its sharded_state_dict lacks {missing[0]}, or has it in "
                "another shape. From setup on, that has to list all that the plain model and optimizers held."
            )
        for bucket in _buckets(_targets(state, stored), engine.world_size):
            # In place, though a shard may be a copy: a bucket is all that a rank holds twice.
            pairs = [(target.stored, shard) for target in bucket for shard in local_shards(target.value, target.name)]
            with loading.sharing_errors(engine):
                read_shards(pairs)
            engine.load_shards([shard for _, shard in pairs], weights_only=not any(map(_is_optimizer_state, bucket)))


def _fits(weight: Any, stored: Any) -> bool:
    """Whether ``stored`` has one value for each element of a plain weight."""
    is_plain = plain_class(weight) is nn.Parameter and weight.layout == torch.strided
    if not is_plain or not isinstance(stored, StoredTensor):
        return False
    is_real = weight.is_floating_point() and stored.dtype.is_floating_point
    return is_real and weight.numel() > 1 and weight.shape == stored.shape


def _has_shape_of(value: Any, stored: Any) -> bool:
    is_tensor = isinstance(value, (torch.Tensor, ShardedValue)) and isinstance(stored, StoredTensor)
    return is_tensor and tuple(value.shape) == tuple(stored.shape)


def _without(entries: Mapping[Any, Any], keys: Collection[Any]) -> dict[Any, Any]:
    return {key: value for key, value in entries.items() if key not in keys}


def _bytes_of(state: Any) -> int:
    return sum(value.nbytes for value in {leaf for _, leaf in named_leaves(state) if isinstance(leaf, StoredTensor)})


def _zeros_like(parameter: nn.Parameter, dtype: torch.dtype) -> torch.Tensor:
    """On the host, in pages that take memory only once they are written to."""
    pages = mmap.mmap(-1, parameter.numel() * dtype.itemsize, access=mmap.ACCESS_COPY)
    zeros = torch.frombuffer(pages, dtype=dtype)
    if parameter.is_contiguous():
        return zeros.view(parameter.shape)
    return zeros.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())


def _targets(state: Mapping[str, Any], stored: Mapping[str, StoredTensor]) -> list[_Target]:
    """A tied weight is read once. If it was not tied when it was saved, its last name counts, as in torch."""
    return list({id(state[name]): _Target(name, state[name], source) for name, source in stored.items()}.values())


def _is_optimizer_state(target: _Target) -> bool:
    return target.name.startswith("optimizers/")


def _buckets(targets: list[_Target], world_size: int) -> Iterator[list[_Target]]:
    """The same on every rank."""
    limit = max(sum(target.stored.nbytes for target in targets) / _BUCKETS, _MIN_BUCKET_BYTES * world_size)
    bucket, size = [], 0
    for target in targets:
        bucket.append(target)
        size += target.stored.nbytes
        if size >= limit or target is targets[-1]:
            yield bucket
            bucket, size = [], 0


def _note_full_read(engine: Engine, by_cause: collections.Counter[str]) -> None:
    if by_cause.total() >= _NOTED_BYTES and engine.world_size > 1 and engine.rank == 0:
        log.warning(
            "Note: Every rank reads %.1f GB of the checkpoint in full, and not just its own slices: %s.",
            by_cause.total() / 1e9,
            by_cause.most_common(1)[0][0],
        )


# Once the engine has the model


def read_weights(
    engine: Engine, workload: Workload, checkpoint: Checkpoint, average: Mapping[str, Any] | None = None
) -> Callable[[], None]:
    """Read and check the weights for a prepared engine. Every rank calls this, and then the result, which loads them.

    Args:
        average: Of ``StoredTensor``. It is loaded over the checkpoint's weights, which the model has already.
    """
    saved = {"model": checkpoint.stored("model"), "criterion": checkpoint.stored("criterion")}
    if average is not None or not loading.takes_criterion(workload, saved["criterion"]):
        del saved["criterion"]
    ties = {id(saved["model"][name]): value for name, value in (average or {}).items() if name in saved["model"]}
    averaged = {name: ties[id(value)] for name, value in saved["model"].items() if id(value) in ties}
    if reads_slices(engine) and not checkpoint.has("omitted"):
        state = engine.export_state() if saved.get("criterion") else {"model": engine.sharded_weights()}
        sections = workload.sections()
        if all(_fits_shards(sections[key], own, state.get(key, {}), checkpoint.left_out) for key, own in saved.items()):
            return _read_slices(engine, workload, saved if average is None else {"model": averaged}, state)
    with loading.sharing_errors(engine):
        if average is None:
            load = loading.read_weights_in_full(workload, checkpoint)
        else:
            weights, left_out = loading.read_in_full(saved["model"] | averaged), checkpoint.left_out
            load = functools.partial(modules.load_module, workload.model, weights, "model", left_out)

    def load_in_full() -> None:
        with engine.full_parameters():
            load()

    return load_in_full


def _fits_shards(module: nn.Module, saved: dict[str, Any], state: Mapping[str, Any], left_out: Collection[str]) -> bool:
    """Whether a copy of each entry is all that the module's ``load_state_dict`` would do."""
    if any(name not in saved and name not in left_out for name in state):
        return False
    weights = _without(saved, modules.untrained_entries(module, saved))
    are_same_shapes = all(_has_shape_of(state.get(name), stored) for name, stored in weights.items())
    return are_same_shapes and modules.loaded_as_is(module, saved) == saved.keys()


def _read_slices(
    engine: Engine, workload: Workload, saved: Mapping[str, dict[str, Any]], state: Mapping[str, Any]
) -> Callable[[], None]:
    sections = workload.sections()
    buffers = {key: modules.untrained_entries(sections[key], own) for key, own in saved.items()}
    stored = {f"{key}/{name}": one for key, own in saved.items() for name, one in _without(own, buffers[key]).items()}
    targets = _targets(dict(named_leaves(state)), stored)
    pairs = [(one.stored, on_host_like(shard)) for one in targets for shard in local_shards(one.value, one.name)]
    with loading.sharing_errors(engine):
        buffers = loading.read_in_full(buffers)
        read_shards(pairs)

    def load() -> None:
        engine.load_shards([shard for _, shard in pairs], weights_only=True)
        for key, entries in buffers.items():
            modules.load_entries(sections[key], entries)

    return load


def on_host_like(shard: Shard, dtype: torch.dtype | None = None) -> Shard:
    """Room for other values of a shard."""
    room = torch.empty(shard.tensor.shape, dtype=dtype or shard.tensor.dtype, device="cpu")
    return dataclasses.replace(shard, tensor=room)
