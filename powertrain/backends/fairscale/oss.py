"""FairScale's OSS with ShardedDataParallel: each parameter's optimizer state lies in full on one rank."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import torch
from fairscale.nn.data_parallel import ShardedDataParallel
from fairscale.optim import OSS
from torch import nn

from powertrain.compute import gradients
from powertrain.compute.workload import Scalar
from powertrain.sharding.zero.flat_shards import FlatShard
from powertrain.sharding.zero.library import CAPABILITIES, REFUSALS, Groups, users_optimizer
from powertrain.sharding.zero.optimizer_copy import optimizer_like
from powertrain.sharding.zero.replicated_weights import ReplicatedLibrary, ReplicatedWeights
from powertrain.sharding.zero.sharded_optimizer import ShardedOptimizer, delegates_to
from powertrain.strategy import Context, DistributedOptions, Loss, MultiProcessRuntime, Strategy


@dataclasses.dataclass(frozen=True)
class OSSOptions(DistributedOptions):
    reduce_fp16: bool | None = None  # unset: under fp16 on GPUs


@delegates_to("zero")
class FairScaleOSS(Strategy):
    Options = OSSOptions
    Runtime = MultiProcessRuntime
    capabilities = dataclasses.replace(CAPABILITIES, refusals=REFUSALS)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        start_library = functools.partial(OSSLibrary, context)
        weights = ReplicatedWeights(context, start_library, can_train=lambda dtypes: len(dtypes) < 2)
        self.zero = ShardedOptimizer(context, weights, layout="by parameter")


class OSSLibrary(ReplicatedLibrary):
    """The private names here are those of FairScale 0.4.13, its last release, which has no public ones for them."""

    def __init__(self, context: Context, groups: Groups, cleanup: contextlib.ExitStack) -> None:
        trained = [parameter for group in groups for parameter in group["params"]]
        self._oss = OSS(groups, optim=lambda own_groups, **_: optimizer_like(users_optimizer(context), own_groups))
        reduce_fp16 = context.options.reduce_fp16
        if reduce_fp16 is None:
            reduce_fp16 = context.precision == "fp16" and context.device.type == "cuda"
        self._ddp = ShardedDataParallel(
            context.workload.module,
            self._oss,
            broadcast_buffers=False,
            sync_models_at_startup=False,
            reduce_buffer_size=0,  # with a buffer, gradients set to None silently give wrong weights (0.4.13)
            auto_refresh_trainable=False,
            reduce_fp16=reduce_fp16,
        )
        self._ddp.refresh_trainable()
        # Its hooks would take a gradient that is being held back for one that has come.
        for handle in self._ddp._grad_hooks:
            handle.remove()
        for parameter, reduce in zip(self._ddp._trainable_params, self._ddp._manual_reduce):
            cleanup.enter_context(parameter.register_post_accumulate_grad_hook(reduce))
        self.optimizer = self._oss.optim
        self._owned = dict.fromkeys(p for p in trained if self._oss._param_to_rank[p] == context.rank)

    def shard_of(self, parameter: nn.Parameter) -> FlatShard | None:
        return FlatShard(parameter, 0, 0, parameter.numel()) if parameter in self._owned else None

    def forward(self, run: Callable[[], dict[str, Loss]], is_last: bool) -> dict[str, Loss]:
        return self._ddp(run)

    def backward(self, loss: torch.Tensor, is_last: bool) -> None:
        with contextlib.nullcontext() if is_last else self._ddp.no_sync():
            loss.backward()

    def finish_reduction(self) -> None:
        self._ddp._consume_work_handles()  # by itself it waits only for the reductions that began within backward

    def gradient_of(self, parameter: nn.Parameter) -> torch.Tensor | None:
        return parameter.grad.view(-1) if parameter in self._owned and parameter.grad is not None else None

    def local_gradients(self) -> tuple[list[torch.Tensor], Scalar]:
        tensors = gradients.dense_gradients(self._owned)
        return tensors, gradients.squared_norm(tensors)

    def step(self) -> None:
        OSS._sync_param_groups(self._oss.optim.param_groups, self._oss.param_groups)  # its step copies the other way
        self._oss.step()
