"""ColossalAI's low-level ZeRO, stages 1 and 2."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import sys
import warnings
from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer

from powertrain.compute import gradients
from powertrain.compute.workload import Scalar
from powertrain.sharding.zero.flat_shards import Share
from powertrain.sharding.zero.half_weights import keep_changes
from powertrain.sharding.zero.optimizer import NarrowOptions, PartitionedEngine
from powertrain.validation import Count


@dataclasses.dataclass(frozen=True)
class ColossalOptions(NarrowOptions):
    stage: Literal[1, 2] = 2
    reduce_bucket_size: Count = 12 * 2**20  # elements
    overlap_communication: bool = True  # on GPUs, at stage 2


@contextlib.contextmanager
def _with_jit_script() -> Iterator[None]:
    """Its import compiles some functions with ``torch.jit.script``, which torch 2.16 has dropped. ZeRO calls none."""
    if hasattr(torch.jit, "script"):
        yield
        return
    vars(torch.jit)["script"] = lambda function: function
    try:
        yield
    finally:
        del vars(torch.jit)["script"]


@functools.cache
def _import_library() -> Any:
    # Hidden, or its import would start torch-xla, and have bitsandbytes ask the hub for kernels (0.5.0).
    hidden = [name for name in ("torch_xla", "kernels") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    notices = logging.getLogger("bitsandbytes")  # it and ColossalAI ask for packages that ZeRO does not use
    level = notices.level
    try:
        notices.setLevel(logging.ERROR)
        with warnings.catch_warnings(), _with_jit_script():
            warnings.filterwarnings("ignore", "Please install")
            import colossalai.zero
    finally:
        notices.setLevel(level)
        for name in hidden:
            del sys.modules[name]
    return colossalai


def _host_accelerator(library: Any) -> Any:
    """ColossalAI's ZeRO asks for CUDA by name and for streams, and needs neither (0.5.0)."""

    class Host(library.accelerator.CpuAccelerator):
        name = "cuda"

        def device_count(self) -> int:
            return 1

        def Stream(self, *args: Any, **kwargs: Any) -> None:
            return None

        def current_stream(self, device: Any = None) -> None:
            return None

        def stream(self, stream: Any) -> Any:
            return contextlib.nullcontext()

    return Host()


def start_colossalai(device: torch.device) -> Any:
    library = _import_library()
    library.accelerator.set_accelerator("cuda" if device.type == "cuda" else _host_accelerator(library))
    return library


class ColossalZeroEngine(PartitionedEngine):
    Options = ColossalOptions
    options: ColossalOptions
    _zero: Any

    def _start_library(self, groups: list[dict[str, Any]]) -> Optimizer:
        library, is_on_gpu = start_colossalai(self.device), self.device.type == "cuda"
        inner = self._inner_for(groups)
        self._group_of = {parameter: number for number, group in enumerate(groups) for parameter in group["params"]}
        self._zero = library.zero.LowLevelZeroOptimizer(
            inner,
            partition_grad=self.options.stage == 2,
            reduce_bucket_size=self.options.reduce_bucket_size,
            overlap_communication=is_on_gpu and self.options.stage == 2 and self.options.overlap_communication,
            communication_dtype=torch.bfloat16 if is_on_gpu and self.precision == "bf16" else None,
            master_weights=self.narrow_dtype is not None,
        )
        self._zero.mixed_precision_mixin = None  # the loss scale is the engine's, as on any other
        for handle in self._zero.grad_handles:
            self._library.enter_context(handle)
        return inner

    def _forget_library(self) -> None:
        self._zero = None

    def _share_of(self, parameter: nn.Parameter) -> Share:
        master = self._zero.working_to_master_param[id(parameter)]
        start = min(self.rank * len(master), parameter.numel())  # the last shards end in padding
        return Share(master, 0, start, min(len(master), parameter.numel() - start))

    def _backward(self, loss: torch.Tensor, retain_graph: bool) -> None:
        can_wait = self.options.stage == 1 and self.micro_batch is not self._step.micro_batches[-1]
        with self._zero.no_sync() if can_wait else contextlib.nullcontext():
            self._order.backward(loss, self._zero.backward)

    def _finish_reduction(self) -> None:
        self._report_unused(self._order.take_unused())

    def _own_gradient(self, parameter: nn.Parameter) -> torch.Tensor | None:
        shards = self._zero.get_partitioned_gradients_by_param_id(self._group_of[parameter], id(parameter))
        if not shards:  # it has been dropped
            return None
        return self._share_of(parameter).of_master(shards[0 if self.options.stage == 2 else self.rank])

    def _local_gradients(self, parameters: list[nn.Parameter]) -> tuple[list[torch.Tensor], Scalar]:
        own = [gradient for gradient in map(self._own_gradient, self._trained) if gradient is not None]
        return own, gradients.squared_norm(own)

    def _drop_gradient(self, parameter: nn.Parameter) -> None:
        store = self._zero.pid_to_grad_store[id(parameter)]
        del store._grads_of_params[self._group_of[parameter]][id(parameter)]

    def _working_shards(self) -> list[torch.Tensor]:
        return [self._share_of(parameter).of_whole(parameter) for parameter in self._mastered]

    def _keep_changes(self) -> None:
        for parameter in self._mastered:
            share = self._share_of(parameter)
            keep_changes(share.of_master(share.master), share.of_whole(parameter))

    def _step_library(self) -> None:
        self._zero.step()

    def zero_grad(self) -> None:
        super().zero_grad()
        if self._inner is not None:
            self._zero.zero_grad()
