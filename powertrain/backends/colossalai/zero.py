"""ColossalAI's low-level ZeRO, stages 1 and 2."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from typing import Literal

import torch
from torch import nn

from powertrain.backends.colossalai.startup import start_colossalai
from powertrain.compute import gradients
from powertrain.compute.workload import Scalar
from powertrain.sharding.zero.flat_shards import FlatShard
from powertrain.sharding.zero.half_weights import HalfWeightOptions, half_dtype, keep_changes
from powertrain.sharding.zero.library import CAPABILITIES, Groups, users_optimizer
from powertrain.sharding.zero.optimizer_copy import optimizer_like
from powertrain.sharding.zero.replicated_weights import ReplicatedLibrary, ReplicatedWeights
from powertrain.sharding.zero.sharded_optimizer import ShardedOptimizer, delegates_to
from powertrain.strategy import Context, MultiProcessRuntime, Strategy
from powertrain.validation import Count


@dataclasses.dataclass(frozen=True)
class ColossalOptions(HalfWeightOptions):
    stage: Literal[1, 2] = 2
    reduce_bucket_size: Count = 12 * 2**20  # elements
    overlap_communication: bool = True  # on GPUs, at stage 2


@delegates_to("zero")
class ColossalZero(Strategy):
    Options = ColossalOptions
    Runtime = MultiProcessRuntime
    capabilities = CAPABILITIES

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        weights = ReplicatedWeights(context, functools.partial(LowLevelZeroLibrary, context), half_dtype(context))
        self.zero = ShardedOptimizer(context, weights)


class LowLevelZeroLibrary(ReplicatedLibrary):
    """A ``LowLevelZeroOptimizer``, which pads each parameter and divides it evenly among the ranks."""

    def __init__(self, context: Context, groups: Groups, cleanup: contextlib.ExitStack) -> None:
        options: ColossalOptions = context.options
        is_on_gpu = context.device.type == "cuda"
        self._rank, self._stage = context.rank, options.stage
        self._has_masters = half_dtype(context) is not None  # otherwise it steps views of the weights themselves
        self._group_of = {parameter: number for number, group in enumerate(groups) for parameter in group["params"]}
        self.optimizer = optimizer_like(users_optimizer(context), groups)
        self._zero = start_colossalai(context.device).zero.LowLevelZeroOptimizer(
            self.optimizer,
            partition_grad=options.stage == 2,
            reduce_bucket_size=options.reduce_bucket_size,
            overlap_communication=is_on_gpu and options.stage == 2 and options.overlap_communication,
            communication_dtype=torch.bfloat16 if is_on_gpu and context.precision == "bf16" else None,
            master_weights=self._has_masters,
        )
        self._zero.mixed_precision_mixin = None  # the loss scale is the engine's, as on any other
        for handle in self._zero.grad_handles:
            cleanup.enter_context(handle)

    def shard_of(self, parameter: nn.Parameter) -> FlatShard:
        master = self._zero.working_to_master_param[id(parameter)]
        start = min(self._rank * len(master), parameter.numel())  # the last shards end in padding
        return FlatShard(master, 0, start, min(len(master), parameter.numel() - start))

    def backward(self, loss: torch.Tensor, is_last: bool) -> None:
        can_wait = self._stage == 1 and not is_last  # stage 2 has no room for unreduced gradients
        with self._zero.no_sync() if can_wait else contextlib.nullcontext():
            self._zero.backward(loss)

    def gradient_of(self, parameter: nn.Parameter) -> torch.Tensor | None:
        shards = self._zero.get_partitioned_gradients_by_param_id(self._group_of[parameter], id(parameter))
        if not shards:  # it has been dropped
            return None
        return self.shard_of(parameter).of_master(shards[0 if self._stage == 2 else self._rank])

    def local_gradients(self) -> tuple[list[torch.Tensor], Scalar]:
        tensors = [gradient for gradient in map(self.gradient_of, self._group_of) if gradient is not None]
        return tensors, gradients.squared_norm(tensors)

    def drop_gradient(self, parameter: nn.Parameter) -> None:
        store = self._zero.pid_to_grad_store[id(parameter)]
        del store._grads_of_params[self._group_of[parameter]][id(parameter)]  # 0.5.0 can only reset a whole group

    def working_shards(self) -> list[torch.Tensor]:
        if not self._has_masters:
            return []
        return [self.shard_of(parameter).of_full(parameter) for parameter in self._group_of]

    def keep_changes(self) -> None:
        for parameter in self._group_of:
            shard = self.shard_of(parameter)
            keep_changes(shard.of_master(shard.master), shard.of_full(parameter))

    def step(self) -> None:
        self._zero.step()

    def zero_grad(self) -> None:
        self._zero.zero_grad()
