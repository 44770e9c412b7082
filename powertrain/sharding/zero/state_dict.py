"""The state dict under a ZeRO library, with its shards, and the way to overwrite those."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from powertrain.batches import map_tensors
from powertrain.sharding.zero.flat_collectives import Span, all_gather_flat
from powertrain.sharding.zero.master_weights import MasterWeights
from powertrain.sharding.zero.optimizer_state import OptimizerState
from powertrain.strategy import Context, Shard, ShardedValue
from powertrain.strategy.shards import copy_shards, local_shards, named_leaves


class StateDict:
    """Every rank makes one, for one use.

    Args:
        context: The strategy's.
        masters: If a library has them.
        replicated: Weights that every rank holds in full. Each rank lists an even shard of them, so that it saves,
            reads and averages no more than that.
        state: If the optimizer's is sharded.

    Attributes:
        entries: As ``Strategy.sharded_state_dict``.
    """

    def __init__(
        self,
        context: Context,
        masters: MasterWeights | None,
        replicated: Iterable[nn.Parameter],
        state: OptimizerState | None,
    ) -> None:
        self._context, self._masters, self._state = context, masters, state
        with state.placeholders_hidden() if state and not context.is_weights_only else contextlib.nullcontext():
            self.entries: dict[str, Any] = context.state_dict()
        self._weights = masters.sharded_values() if masters else {}
        self._weights |= {p: self._evenly_sharded(p) for p in replicated if p not in self._weights}
        for section in ("model", "criterion"):
            self.entries[section] = map_tensors(self.entries[section], lambda tensor: self._weights.get(tensor, tensor))
        self._states = {}
        if state and not context.is_weights_only:
            self._states = state.sharded_values()
            names = {parameter: name for name, parameter in context.workload.named_parameters().items()}
            for saved in self.entries["optimizers"].values():
                saved["state"].update({names[p]: own for p, own in state.with_users_changes(self._states).items()})

    def _evenly_sharded(self, parameter: nn.Parameter) -> ShardedValue:
        shards = functools.partial(_even_shards, self._context, parameter)
        return ShardedValue(parameter.detach, tuple(parameter.shape), parameter.dtype, shards)

    @torch.no_grad()
    def load_shards(self, shards: Iterable[Shard]) -> None:
        """As ``Strategy.load_shards``."""
        shards = list(shards)
        by_name = {shard.name: shard.tensor for shard in shards}
        named = [(name, value) for name, value in named_leaves(self.entries) if name in by_name]
        copy_shards(shards, (target for name, value in named for target in _targets(name, value)))
        given = {id(value): by_name[name] for name, value in named}
        if self._state:
            self._state.load(self._states, given)
        # A rank that has been given no shard of a weight still has to help bring the model's copy up to date.
        self._context.collectives.barrier()
        is_given = self._context.collectives.any_of([id(value) in given for value in self._weights.values()])
        loaded = {p: given.get(id(value)) for (p, value), flag in zip(self._weights.items(), is_given) if flag}
        if self._masters:
            self._masters.load_shards({p: loaded.pop(p) for p in self._masters.dtypes if p in loaded})
        for parameter, values in loaded.items():
            self._load_replicated(parameter, values)

    def _load_replicated(self, parameter: nn.Parameter, values: torch.Tensor | None) -> None:
        collectives = self._context.collectives
        spans = [Span.even(parameter.numel(), rank, collectives.size) for rank in range(collectives.size)]
        if values is None:
            values = spans[collectives.rank].of(parameter.detach().reshape(-1))
        parameter.data.copy_(all_gather_flat(collectives, spans, values, parameter.shape, parameter.dtype))
        torch.autograd.graph.increment_version(parameter)


def _even_shards(context: Context, parameter: nn.Parameter) -> list[Shard]:
    span = Span.even(parameter.numel(), context.rank, context.world_size)
    return [Shard(span.of(parameter.detach().reshape(-1)), (span.start,), (parameter.numel(),))] if span.length else []


def _targets(name: str, value: Any) -> Iterable[Shard]:
    """The shards of a ``ShardedValue`` may be copies, so they serve only to check the places of the new ones."""
    for shard in local_shards(value, name):
        if isinstance(value, ShardedValue):
            shard = dataclasses.replace(shard, tensor=torch.empty(shard.tensor.shape, device="meta"))
        yield shard
