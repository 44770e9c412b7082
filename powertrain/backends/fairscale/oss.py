"""FairScale's OSS with ShardedDataParallel: each parameter's state lives whole on one process."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from fairscale.nn.data_parallel import ShardedDataParallel
from fairscale.optim import OSS
from torch import nn
from torch.optim import Optimizer

from powertrain.compute import gradients
from powertrain.compute.workload import Forward, Loss, MicroBatch, Scalar
from powertrain.engine_options import DistributedOptions
from powertrain.sharding.zero.flat_shards import Share
from powertrain.sharding.zero.optimizer import REFUSALS, PartitionedEngine


@dataclasses.dataclass(frozen=True)
class OSSOptions(DistributedOptions):
    reduce_fp16: bool | None = None  # unset: under fp16 on GPUs


class OSSEngine(PartitionedEngine):
    Options = OSSOptions
    options: OSSOptions
    refusals: Mapping[str, str] = REFUSALS
    has_flat_shards = False
    _oss: Any
    _wrapper: Any

    def _start_library(self, groups: list[dict[str, Any]]) -> Optimizer:
        self._oss = OSS(groups, optim=lambda own_groups, **_: self._inner_for(own_groups))
        is_narrow = self.precision == "fp16" and self.device.type == "cuda"
        self._wrapper = ShardedDataParallel(
            self.work.module,
            self._oss,
            broadcast_buffers=False,
            sync_models_at_startup=False,
            reduce_buffer_size=0,  # with a buffer, gradients set to None silently give wrong weights (0.4.13)
            auto_refresh_trainable=False,
            reduce_fp16=is_narrow if self.options.reduce_fp16 is None else self.options.reduce_fp16,
        )
        self._wrapper.refresh_trainable()
        # Its hooks would take a gradient that is being held back for one that has come.
        for handle in self._wrapper._grad_hooks:
            handle.remove()
        for parameter, reduce in zip(self._wrapper._trainable_params, self._wrapper._manual_reduce):
            self._library.enter_context(parameter.register_post_accumulate_grad_hook(reduce))
        return self._oss.optim

    def _serves(self, dtypes: set[torch.dtype]) -> bool:
        return len(dtypes) < 2

    def _forget_library(self) -> None:
        self._oss = self._wrapper = None

    def _share_of(self, parameter: nn.Parameter) -> Share | None:
        return Share(parameter, 0, 0, parameter.numel()) if self._oss._param_to_rank[parameter] == self.rank else None

    def _forward(self, micro_batch: MicroBatch, forward: Forward) -> dict[str, Loss]:
        if not self._training:
            return self._forward_in_step(micro_batch, forward)
        return self._wrapper(lambda: self._forward_in_step(micro_batch, forward))

    def _backward(self, loss: torch.Tensor, retain_graph: bool) -> None:
        if self.micro_batch is self._step.micro_batches[-1]:
            self._order.backward(loss, torch.Tensor.backward)
        else:
            with self._wrapper.no_sync():
                self._order.backward(loss, torch.Tensor.backward)

    def _finish_reduction(self) -> None:
        self._wrapper._consume_work_handles()  # it waits only for the reductions that began within backward
        self._report_unused(self._order.take_unused())

    def _own_gradient(self, parameter: nn.Parameter) -> torch.Tensor | None:
        return parameter.grad.view(-1) if self._share_of(parameter) and parameter.grad is not None else None

    def _local_gradients(self, parameters: list[nn.Parameter]) -> tuple[list[torch.Tensor], Scalar]:
        own = gradients.dense_gradients(parameter for parameter in self._trained if self._share_of(parameter))
        return own, gradients.squared_norm(own)

    def _step_library(self) -> None:
        OSS._sync_param_groups(self._oss.optim.param_groups, self._oss.param_groups)
        self._oss.step()
