"""A released base class for engines whose library shards the optimizer. New backends write a ``Strategy`` instead."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from powertrain.compute import gradients
from powertrain.compute.workload import Scalar
from powertrain.engines.distributed import DistributedEngine, DistributedOverrides
from powertrain.engines.shares import Share
from powertrain.engines.work import Outcome
from powertrain.sharding.zero.half_weights import HalfWeightOptions as NarrowOptions
from powertrain.sharding.zero.half_weights import half_dtype
from powertrain.sharding.zero.library import CAPABILITIES, FLAT_REFUSALS, REFUSALS, Groups, users_optimizer
from powertrain.sharding.zero.optimizer_copy import optimizer_like
from powertrain.sharding.zero.replicated_weights import ReplicatedLibrary, ReplicatedWeights
from powertrain.sharding.zero.sharded_optimizer import ModelWeights, ShardedOptimizer, delegates_to
from powertrain.strategy import ActiveStep, Context

__all__ = ["FLAT_REFUSALS", "REFUSALS", "NarrowOptions", "PartitionedEngine", "Share"]


class OverridesLibrary(ReplicatedLibrary):
    """Leads what ``ShardedOptimizer`` asks of a library to the engine's overrides."""

    zeroes_unused = True  # the engine calls _report_unused itself, if it can drop gradients

    def __init__(self, engine: Any, groups: Groups) -> None:
        self.engine = engine
        engine._trained = [parameter for group in groups for parameter in group["params"]]
        self.optimizer = engine._start_library(groups)
        if self.optimizer is not None:
            self.optimizer.register_step_pre_hook(engine._measure_in_step)

    def shard_of(self, parameter: nn.Parameter) -> Share | None:
        return self.engine._share_of(parameter)

    def gradient_of(self, parameter: nn.Parameter) -> None:
        """The engine has no hook for that."""

    def backward(self, loss: torch.Tensor, is_last: bool) -> None:
        self.engine._backward(loss, False)

    def finish_reduction(self) -> None:
        self.engine._finish_reduction()

    def local_gradients(self) -> tuple[list[torch.Tensor], Scalar]:
        return self.engine._local_gradients(self.engine._trained)

    def step(self) -> None:
        self.engine._step_library()


@delegates_to("zero")
class PartitionedOverrides(DistributedOverrides):
    capabilities = CAPABILITIES
    forward_backward = DistributedOverrides.forward_backward
    load_shards = DistributedOverrides.load_shards

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        is_flat = "Muon" in type(self.engine).refusals
        self.zero = ShardedOptimizer(context, self.make_weights(), "flat" if is_flat else "by parameter")

    def make_weights(self) -> ModelWeights:
        engine = self.engine
        return ReplicatedWeights(
            self.context, lambda groups, _: OverridesLibrary(engine, groups), engine.narrow_dtype, lambda dtypes: True
        )

    def setup(self) -> None:
        self.zero.setup(self.engine._place)

    def before_step(self, trainable_changed: bool) -> None:
        if trainable_changed:
            self.engine._adapt_to_trainable()
        self.zero.before_step(trainable_changed=False)

    def reduce_gradients(self, step: ActiveStep) -> None:
        self.zero.reduce_gradients(step)
        step.stats.hooked.clear()  # without a parameter's reduced gradient, hooks on it are left to backward


class PartitionedEngine(DistributedEngine):
    """A subclass overrides ``_start_library``, ``_share_of`` and ``_step_library``, and reduces the gradients.

    The library starts at the first update, and again whenever the trained parameters change.
    """

    strategy: PartitionedOverrides
    _base_strategy = PartitionedOverrides
    sharded = True
    refusals: Mapping[str, str] = FLAT_REFUSALS
    _trained: list[nn.Parameter]
    _clip = 1.0  # this step's factor

    def _start_library(self, groups: Groups) -> Optimizer | None:
        """Have the library train ``groups``, and return the optimizer that holds this rank's state."""
        raise NotImplementedError

    def _inner_for(self, groups: Groups) -> Optimizer:
        """An optimizer like the user's, for the library to take over."""
        return optimizer_like(self._optimizer, groups)

    def _share_of(self, parameter: nn.Parameter) -> Share | None:
        """Where this rank's shard of the parameter's master weights lies, if it has one."""
        raise NotImplementedError

    def _step_library(self) -> None:
        """Make the update, and bring the model's weights up to date."""
        raise NotImplementedError

    def _drop_gradient(self, parameter: nn.Parameter) -> None:
        """Leave out of the update a parameter that all ranks have passed to ``_report_unused``."""
        parameter.grad = None

    def _report_unused(self, unused: list[nn.Parameter]) -> None:
        self.context.step.report_unused(unused, drop=self._drop_gradient)

    @property
    def narrow_dtype(self) -> torch.dtype | None:
        """The type of the weights that the model computes with, where they are 16-bit copies of masters."""
        return half_dtype(self.context)

    @property
    def _optimizer(self) -> Optimizer:
        return users_optimizer(self.context)

    @property
    def _inner(self) -> Optimizer | None:
        """What ``_start_library`` has returned."""
        library = self.strategy.zero.library
        return library.optimizer if library else None

    @property
    def _library(self) -> contextlib.ExitStack:
        """It is unwound when the library stops."""
        return self.strategy.zero.cleanup

    def _place(self) -> None:
        self.strategy.zero.weights.place()

    def _adapt_to_trainable(self) -> None:
        self.strategy.zero.before_step(trainable_changed=True)

    def reduce_step(self, sums: dict[Any, Scalar]) -> Outcome:
        outcome = super().reduce_step(sums)
        self._clip = gradients.clip_factor(max(outcome.norms.values(), default=0.0), self.work.grad_clip_norm)
        return outcome

    def _measure_in_step(self, *_: Any) -> None:
        """For ``gradient_norms``. Until the masters have them, only the library knows whose gradient lies where."""
        squared_norms = self._reduction.squared_norms
        if squared_norms is None:
            return
        for parameter in self._trained:
            if (share := self._share_of(parameter)) and share.master.grad is not None:
                squared_norms[parameter] = gradients.squared_norm([share.of_master(share.master.grad)]) / self._clip**2
