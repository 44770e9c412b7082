"""A released base class for engines whose library shards the weights too. New backends write a ``Strategy`` instead."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import torch
from torch import nn

from powertrain.compute.workload import Forward, Loss, MicroBatch
from powertrain.engines.partitioned import OverridesLibrary, PartitionedEngine, PartitionedOverrides
from powertrain.sharding.zero.block_gatherer import CAPABILITIES, BlockGatherer, BlockLibrary, GatheringOptions
from powertrain.sharding.zero.library import Groups, is_plain_float
from powertrain.sharding.zero.proxy_parameters import Proxies, ProxyBlock, Weights
from powertrain.strategy import ActiveStep

__all__ = ["GatheringEngine", "GatheringOptions", "LentUnit"]


class LentUnit(ProxyBlock):
    """``ProxyBlock`` under its released names."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.bundles, self.store = self.proxies, self.module

    def while_lent(self, weights: Weights) -> AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def around_forward(self, weights: Weights) -> AbstractContextManager[Any]:
        return self.while_lent(weights)


class OverridesBlockLibrary(OverridesLibrary, BlockLibrary):
    def backward(self, loss: torch.Tensor, is_last: bool) -> None:
        self.engine._backward_library(loss)

    def refresh(self) -> None:
        self.engine._refresh_library()


class GatheringOverrides(PartitionedOverrides):
    """It is also the ``BlockBackend`` of its gatherer."""

    capabilities = CAPABILITIES

    def make_weights(self) -> BlockGatherer:
        self.block_class = self.engine.Unit
        self.gatherer = BlockGatherer(self.context, self, self.engine.narrow_dtype)
        return self.gatherer

    def forward_backward(self, step: ActiveStep) -> None:
        self.gatherer.forward_backward(step, self.engine._forward, self.engine._backward)

    def can_shard(self, parameter: nn.Parameter, trained: set[nn.Parameter]) -> bool:
        return self.engine._can_shard(parameter)

    def make_proxies(self, parameters: list[nn.Parameter], trained: set[nn.Parameter]) -> Proxies:
        return self.engine._stand_ins(parameters, trained)

    def start_library(self, groups: Groups, blocks: list[ProxyBlock], cleanup: contextlib.ExitStack) -> BlockLibrary:
        return OverridesBlockLibrary(self.engine, groups)


class GatheringEngine(PartitionedEngine):
    """A subclass also overrides ``_stand_ins``, ``_backward_library`` and ``_refresh_library``, and may set ``Unit``.

    The user's parameters stay in the model and the optimizer, as placeholders outside their block's call.
    """

    strategy: GatheringOverrides
    _base_strategy = GatheringOverrides
    Options: Any = GatheringOptions
    Unit: ClassVar[type[LentUnit]] = LentUnit
    shards_weights = True
    conformance_options: Mapping[str, Any] = CAPABILITIES.conformance_options

    def _can_shard(self, parameter: nn.Parameter) -> bool:
        return is_plain_float(parameter)

    def _stand_ins(self, parameters: list[nn.Parameter], trained: set[nn.Parameter]) -> Proxies:
        """The flat proxies that the library gets in place of a block's parameters, and which of those each holds."""
        raise NotImplementedError

    def _backward_library(self, loss: torch.Tensor) -> None:
        """Run backward, and reduce the proxies' gradients."""
        raise NotImplementedError

    def _refresh_library(self) -> None:
        """The masters have been written to. Bring the weights that the model computes with up to date."""
        raise NotImplementedError

    @property
    def _units(self) -> list[ProxyBlock]:
        """The root, and then the blocks."""
        return self.strategy.gatherer.blocks

    def _forward(self, piece: MicroBatch, forward: Forward) -> dict[str, Loss]:
        return self.strategy.gatherer.forward(piece, forward)

    def _backward(self, loss: torch.Tensor, retain_graph: bool) -> None:
        self.strategy.gatherer.backward(loss, retain_graph)
