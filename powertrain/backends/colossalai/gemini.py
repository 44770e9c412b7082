"""ColossalAI's Gemini: weights, gradients and masters in sharded chunks. It needs CUDA and 16 bits."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import warnings
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer

from powertrain.backends.apex.fused_kernels import fused_norms
from powertrain.backends.colossalai.startup import start_colossalai
from powertrain.compat.dispatch import torch_function_disabled
from powertrain.compat.patching import replaced
from powertrain.compute.precision import DTYPES
from powertrain.engine_options import BlockOptions
from powertrain.errors import UnsupportedError
from powertrain.requirements import APEX
from powertrain.sharding.zero.block_gatherer import CAPABILITIES, BlockGatherer
from powertrain.sharding.zero.library import Groups, is_plain_float, users_optimizer
from powertrain.sharding.zero.library_adam import library_adam, why_no_library_adam
from powertrain.sharding.zero.optimizer_copy import optimizer_like
from powertrain.sharding.zero.proxy_parameters import Proxies, ProxyBlock, Run
from powertrain.sharding.zero.sharded_optimizer import ShardedOptimizer, delegates_to
from powertrain.sharding.zero.sliced_optimizer import ProxyLibrary, SlicedOptimizer
from powertrain.strategy import Context, MultiProcessRuntime, Strategy
from powertrain.validation import Count, Fraction, Natural, Positive

_NO_FP32 = "Gemini computes with 16-bit weights only. Use precision='bf16' or 'fp16', or --engine=fsdp."
_FOR_TINY_MODELS = {"min_chunk_size_m": 2**-15, "search_range_m": 0, "hidden_dim": 8}  # so that they are sharded


@dataclasses.dataclass(frozen=True)
class GeminiOptions(BlockOptions):
    min_chunk_size_m: Positive = 32  # in 2**20 elements
    search_range_m: Natural = 32
    hidden_dim: Count | None = None  # the step of the search for a chunk size
    placement_policy: Literal["static", "auto"] = "static"
    shard_param_frac: Fraction = 1.0
    offload_optim_frac: Fraction = 0.0
    offload_param_frac: Fraction = 0.0
    warmup_non_model_data_ratio: Fraction = 0.8
    steady_cuda_cap_ratio: Fraction = 0.9
    pin_memory: bool = False
    hybrid_adam: bool = False  # ColossalAI's kernels for Adam and AdamW, on the host and the GPU
    fused_norms: bool = False  # APEX's, as in ColossalAI's own plugin


_PASSED_ON = (
    "search_range_m",
    "hidden_dim",
    "placement_policy",
    "shard_param_frac",
    "offload_optim_frac",
    "offload_param_frac",
    "warmup_non_model_data_ratio",
    "steady_cuda_cap_ratio",
    "pin_memory",
)


class GeminiBlock(ProxyBlock):
    """Gemini follows each operation on a weight, to all-gather its chunk. Here a block's call counts as one."""

    gemini: Any = None

    def through_library(self, dummy: torch.Tensor, run: Run) -> torch.Tensor:
        if self.gemini is None:
            return run(dummy)

        def as_one_operation(dummy: torch.Tensor) -> torch.Tensor:
            self._call_hook(self.gemini.param_op_hook.pre_forward)
            output = run(dummy)
            self._call_hook(self.gemini.param_op_hook.post_forward)
            if output.requires_grad:
                output.register_hook(lambda _: self.regather())
            return output

        if not self.is_root:
            return as_one_operation(dummy)
        manager = self.gemini.gemini_manager
        if torch.is_grad_enabled() or not manager.is_warmup():
            return self.gemini(dummy, lambda _: as_one_operation(dummy))
        # Under placement_policy="auto" its forward refuses to evaluate before the first backward, which records the
        # order of the chunks (0.5.0). So go around that check, and leave no trace in the record.
        output = self.gemini._inference_forward(dummy, as_one_operation)
        manager.compute_list.clear()
        return output

    def _call_hook(self, hook: Callable[[list[nn.Parameter]], None]) -> None:
        with torch_function_disabled():
            hook(list(self.proxies))

    def regather(self) -> None:
        self._call_hook(self.gemini.param_op_hook.pre_backward)


@delegates_to("zero")
class Gemini(Strategy):
    Options = GeminiOptions
    Runtime = MultiProcessRuntime
    capabilities = dataclasses.replace(
        CAPABILITIES,
        refusals={**CAPABILITIES.refusals, "fp32": _NO_FP32},
        instead_of_cuda="ds-zero3",
        conformance_options={**CAPABILITIES.conformance_options, **_FOR_TINY_MODELS},
    )
    block_class = GeminiBlock

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if context.precision == "fp32":
            raise UnsupportedError(f"The engine {context.name!r} cannot serve fp32: {_NO_FP32}")
        if context.options.fused_norms and (reason := APEX.why_missing()):
            raise UnsupportedError(f"fused_norms {reason}")
        self._dtype = DTYPES[context.precision]
        self._weights = BlockGatherer(context, self, self._dtype)
        self.zero = ShardedOptimizer(context, self._weights)

    def setup(self) -> None:
        self.zero.setup(self._place)

    def _place(self) -> None:
        self._weights.place()
        if self.context.options.fused_norms:
            self.context.cleanup.enter_context(fused_norms(self.context.workload.module))

    def can_shard(self, parameter: nn.Parameter, trained: set[nn.Parameter]) -> bool:
        """It waits for a gradient of all that is in a chunk, so in training frozen weights stay out."""
        return is_plain_float(parameter) and (not trained or parameter in trained)

    def make_proxies(self, parameters: list[nn.Parameter], trained: set[nn.Parameter]) -> Proxies:
        return {nn.Parameter(p.data.reshape(-1).to(self._dtype, copy=True)): [p] for p in parameters}

    def start_library(self, groups: Groups, blocks: list[Any], cleanup: contextlib.ExitStack) -> SlicedOptimizer | None:
        if not any(block.proxies for block in blocks):
            return None
        return SlicedOptimizer(GeminiLibrary(self.context, blocks, cleanup), blocks, groups)


class GeminiLibrary(ProxyLibrary):
    """A ``GeminiDDP`` on the blocks' proxies.

    Its ``GeminiOptimizer`` takes only ColossalAI's own Adams, and scales and clips by itself. So the methods here do
    that one's work on the chunks, through attributes that ColossalAI 0.5.0 does not document.
    """

    def __init__(self, context: Context, blocks: list[GeminiBlock], cleanup: contextlib.ExitStack) -> None:
        self._context = context
        options: GeminiOptions = context.options
        root = blocks[0].module
        root.blocks = nn.ModuleList(block.module for block in blocks[1:])
        for proxy in root.parameters():  # before Gemini's own hook, which expects it
            cleanup.enter_context(proxy.register_hook(functools.partial(self._end_operation, proxy)))
        warnings.filterwarnings("ignore", "TypedStorage is deprecated", module="colossalai")
        total = sum(proxy.numel() for proxy in root.parameters())
        self.gemini: Any = start_colossalai(context.device).zero.GeminiDDP(
            root,
            mixed_precision=DTYPES[context.precision],
            enable_gradient_accumulation=True,
            enable_async_reduce=False,  # it would free a chunk that NCCL is still reading (0.5.0)
            min_chunk_size_m=min(options.min_chunk_size_m, total / 2**20),  # else it shards nothing
            **{name: getattr(options, name) for name in _PASSED_ON},
        )
        self.chunks: Any = self.gemini.chunk_manager
        for block in blocks:
            block.gemini = self.gemini

    def _end_operation(self, proxy: nn.Parameter, gradient: torch.Tensor) -> None:
        with torch_function_disabled():
            self.gemini.param_op_hook.post_backward([proxy])

    def shard_of(self, proxy: nn.Parameter) -> tuple[torch.Tensor, int]:
        chunk = self.chunks.get_chunk(proxy)
        offset = int(chunk.tensors_info[proxy].offset - chunk.shard_begin)  # its search gives NumPy integers
        return chunk.paired_chunk.payload, offset

    def make_optimizer(self, groups: Groups) -> Optimizer:
        optimizer = users_optimizer(self._context)
        if not self._context.options.hybrid_adam:
            return optimizer_like(optimizer, groups)
        if reason := why_no_library_adam(optimizer):
            raise UnsupportedError(f"HybridAdam cannot step for this optimizer: {reason}. Unset hybrid_adam.")
        from colossalai.nn.optimizer import HybridAdam

        return library_adam(HybridAdam, groups, "hybrid_adam")

    def backward(self, loss: torch.Tensor) -> None:
        self.gemini.backward(loss)

    def gradient_of(self, proxy: nn.Parameter) -> torch.Tensor:
        return self.chunks.get_chunk(proxy).grad_chunk.payload

    def step(self, optimizer: Optimizer) -> None:
        if not self._context.options.hybrid_adam:
            optimizer.step()
            return
        # On a GPU it takes the step count of a group's last weight for all, though some may have been unused (0.5.0).
        by_count: dict[tuple[int, int], dict[str, Any]] = {}
        for number, group in enumerate(optimizer.param_groups):
            for master in group["params"]:
                count = int(optimizer.state.get(master, {}).get("step", 0))
                by_count.setdefault((number, count), {**group, "params": []})["params"].append(master)
        with replaced(optimizer, "param_groups", list(by_count.values())):
            optimizer.step()

    def refresh(self) -> None:
        for chunk in self.chunks.get_chunks(self.gemini.fp16_params):
            if not chunk.keep_gathered:  # it updates a chunk only from a master in the same place and state
                if chunk.is_gathered:
                    self.chunks.release_chunk(chunk)
                if chunk.payload.device != chunk.paired_chunk.payload.device:
                    self.chunks.move_chunk(chunk, chunk.paired_chunk.payload.device)
            chunk.optim_update()

    def zero_grad(self) -> None:
        self.chunks.accumulating_grads = False

    def close(self) -> None:
        self.gemini.gemini_manager._get_layout_info.cache_clear()  # else it keeps every chunk for ever (0.5.0)
        self.gemini = self.chunks = None
        gc.collect()  # only its finalizer removes the hooks that hold the chunks, which the next collection frees
