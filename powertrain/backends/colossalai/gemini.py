"""ColossalAI's Gemini: weights, gradients and masters in sharded chunks. It needs CUDA and 16 bits."""

from __future__ import annotations

import dataclasses
import functools
import gc
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, Literal
from unittest import mock

import torch
from torch import nn
from torch.optim import Optimizer

from powertrain.backends.apex.fused_kernels import fused_norms
from powertrain.backends.colossalai.zero import start_colossalai
from powertrain.compute.precision import DTYPES
from powertrain.engine_options import BlockOptions
from powertrain.engines.requirements import APEX
from powertrain.errors import UnsupportedError
from powertrain.sharding.zero.library_adam import library_adam, why_no_library_adam
from powertrain.sharding.zero.optimizer import FLAT_REFUSALS
from powertrain.sharding.zero.proxy_parameters import LentUnit, Work
from powertrain.sharding.zero.sliced_optimizer import SlicedEngine
from powertrain.validation import Count, Fraction, Natural, Positive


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


class _Unit(LentUnit):
    """Gemini follows each operation on a weight. Here a whole unit counts as one."""

    gemini: Any = None

    def through_library(self, token: torch.Tensor, work: Work) -> torch.Tensor:
        if self.gemini is None:
            return work(token)

        def as_one_operation(token: torch.Tensor) -> torch.Tensor:
            self._tell(self.gemini.param_op_hook.pre_forward)
            anchor = work(token)
            self._tell(self.gemini.param_op_hook.post_forward)
            if anchor.requires_grad:
                anchor.register_hook(lambda _: self.regather())
            return anchor

        if not self.is_root:
            return as_one_operation(token)
        manager = self.gemini.gemini_manager
        if torch.is_grad_enabled() or not manager.is_warmup():
            return self.gemini(token, lambda _: as_one_operation(token))
        # Under placement_policy="auto" it refuses to evaluate before the first backward, whose plan of the
        # chunks' order this would enter (0.5.0).
        anchor = self.gemini._inference_forward(token, as_one_operation)
        manager.compute_list.clear()
        return anchor

    def _tell(self, hook: Any) -> None:
        with torch._C.DisableTorchFunction():
            hook(list(self.bundles))

    def regather(self) -> None:
        self._tell(self.gemini.param_op_hook.pre_backward)


class GeminiEngine(SlicedEngine):
    Options = GeminiOptions
    options: GeminiOptions
    Unit = _Unit
    instead_of_cuda = "ds-zero3"
    _units: list[Any]
    _gemini: Any = None
    _chunks: Any
    refusals: Mapping[str, str] = {
        **FLAT_REFUSALS,
        "fp32": "Gemini computes with 16-bit weights only. Use precision='bf16' or 'fp16', or --engine=fsdp.",
    }
    conformance_options: ClassVar[dict[str, Any]] = {
        **SlicedEngine.conformance_options,
        "min_chunk_size_m": 2**-15,
        "search_range_m": 0,
        "hidden_dim": 8,
    }

    def __init__(self, name: str | None = None, **options: Any) -> None:
        super().__init__(name, **options)
        self._refuse(self.precision)
        if self.options.fused_norms and (reason := APEX.why_missing()):
            raise UnsupportedError(f"fused_norms {reason}")

    def _place(self) -> None:
        super()._place()
        if self.options.fused_norms:
            self._undo.enter_context(fused_norms(self.work.module))

    def _inner_for(self, groups: list[dict[str, Any]]) -> Optimizer:
        if not self.options.hybrid_adam:
            return super()._inner_for(groups)
        if reason := why_no_library_adam(self._optimizer):
            raise UnsupportedError(f"HybridAdam cannot step for this optimizer: {reason}. Unset hybrid_adam.")
        from colossalai.nn.optimizer import HybridAdam

        return library_adam(HybridAdam, groups, "hybrid_adam")

    @property
    def narrow_dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def _can_shard(self, parameter: nn.Parameter) -> bool:
        """It waits for a gradient of all that is in a chunk, so in training frozen weights stay out."""
        return super()._can_shard(parameter) and (not self._trained or parameter in self._trained_set)

    def _hand_over(self) -> dict[nn.Parameter, torch.Tensor]:
        self._trained_set = set(self._trained)
        return super()._hand_over()

    def _stand_ins(self, parameters: list[nn.Parameter], trained: set[nn.Parameter]) -> dict[Any, list[nn.Parameter]]:
        return {nn.Parameter(p.data.reshape(-1).to(self.narrow_dtype, copy=True)): [p] for p in parameters}

    def _wrap_units(self) -> None:
        root, *blocks = self._units
        root.store.blocks = nn.ModuleList(block.store for block in blocks)
        for stand_in in root.store.parameters():  # before Gemini's own hook, which expects it
            self._library.enter_context(stand_in.register_hook(functools.partial(self._end_operation, stand_in)))
        warnings.filterwarnings("ignore", "TypedStorage is deprecated", module="colossalai")
        total = sum(parameter.numel() for parameter in self._mastered)
        self._gemini = start_colossalai(self.device).zero.GeminiDDP(
            root.store,
            mixed_precision=self.narrow_dtype,
            enable_gradient_accumulation=True,
            enable_async_reduce=False,  # it would free a chunk that NCCL is still reading (0.5.0)
            min_chunk_size_m=min(self.options.min_chunk_size_m, total / 2**20),  # else it shards nothing
            **{name: getattr(self.options, name) for name in _PASSED_ON},
        )
        self._chunks = self._gemini.chunk_manager
        for unit in self._units:
            unit.gemini = self._gemini

    def _forget_library(self) -> None:
        super()._forget_library()
        if self._gemini is not None:  # else its cache keeps every chunk for ever (0.5.0)
            self._gemini.gemini_manager._get_layout_info.cache_clear()
        self._gemini = self._chunks = None
        gc.collect()  # only its finalizer removes the hooks that hold the chunks, which the next collection frees

    def _end_operation(self, stand_in: nn.Parameter, gradient: torch.Tensor) -> None:
        with torch._C.DisableTorchFunction():
            self._gemini.param_op_hook.post_backward([stand_in])

    def _shard_of(self, stand_in: nn.Parameter) -> tuple[torch.Tensor, int]:
        chunk = self._chunks.get_chunk(stand_in)
        return chunk.paired_chunk.payload, chunk.tensors_info[stand_in].offset - chunk.shard_begin

    def _backward_library(self, loss: torch.Tensor) -> None:
        self._gemini.backward(loss)

    def _gradient_of(self, stand_in: nn.Parameter) -> torch.Tensor:
        return self._chunks.get_chunk(stand_in).grad_chunk.payload

    def _step_library(self) -> None:
        assert self._inner is not None
        if not self.options.hybrid_adam:
            return super()._step_library()
        # On a GPU it takes the count of steps of a group's last weight for all, though some may have rested (0.5.0).
        ages: dict[tuple[int, int], dict[str, Any]] = {}
        for number, group in enumerate(self._inner.param_groups):
            for master in group["params"]:
                age = int(self._inner.state.get(master, {}).get("step", 0))
                ages.setdefault((number, age), {**group, "params": []})["params"].append(master)
        with mock.patch.object(self._inner, "param_groups", list(ages.values())):
            super()._step_library()

    def _refresh_library(self) -> None:
        for chunk in self._chunks.get_chunks(self._gemini.fp16_params):
            if not chunk.keep_gathered:  # it updates a chunk only from a master in the same place and state
                if chunk.is_gathered:
                    self._chunks.release_chunk(chunk)
                if chunk.payload.device != chunk.paired_chunk.payload.device:
                    self._chunks.move_chunk(chunk, chunk.paired_chunk.payload.device)
            chunk.optim_update()

    def zero_grad(self) -> None:
        super().zero_grad()
        if self._mastered:
            self._chunks.accumulating_grads = False
