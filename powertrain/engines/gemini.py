"""ColossalAI's Gemini: weights, gradients and masters in sharded chunks. It needs CUDA and 16 bits."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from typing import Any, ClassVar

import torch
from torch import nn

from powertrain.engines.blocks import BlockOptions
from powertrain.engines.colossal import start_colossalai
from powertrain.engines.lending import LentUnit, Work
from powertrain.engines.partitioned import FLAT_REFUSALS
from powertrain.engines.precision import DTYPES
from powertrain.engines.sliced import SlicedEngine
from powertrain.validation import Count, Natural, Positive


@dataclasses.dataclass(frozen=True)
class GeminiOptions(BlockOptions):
    min_chunk_size_m: Positive = 32  # in 2**20 elements
    search_range_m: Natural = 32
    hidden_dim: Count | None = None  # the step of the search for a chunk size


class _Unit(LentUnit):
    """Gemini follows each operation on a weight. Here a whole unit counts as one."""

    gemini: Any = None
    is_root = False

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

        return self.gemini(token, lambda _: as_one_operation(token)) if self.is_root else as_one_operation(token)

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
    refusals: ClassVar[dict[str, str]] = {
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
            stand_in.register_hook(functools.partial(self._end_operation, stand_in))
        warnings.filterwarnings("ignore", "TypedStorage is deprecated", module="colossalai")
        total = sum(parameter.numel() for parameter in self._mastered)
        self._gemini = start_colossalai(self.device).zero.GeminiDDP(
            root.store,
            mixed_precision=self.narrow_dtype,
            enable_gradient_accumulation=True,
            enable_async_reduce=False,  # it would free a chunk that NCCL is still reading (0.5.0)
            min_chunk_size_m=min(self.options.min_chunk_size_m, total / 2**20),  # else it shards nothing
            search_range_m=self.options.search_range_m,
            hidden_dim=self.options.hidden_dim,
        )
        self._chunks = self._gemini.chunk_manager
        root.is_root = True
        for unit in self._units:
            unit.gemini = self._gemini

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

    def _refresh_library(self) -> None:
        for chunk in self._chunks.get_chunks(self._gemini.fp16_params):
            chunk.optim_update()

    def zero_grad(self) -> None:
        super().zero_grad()
        if self._mastered:
            self._chunks.accumulating_grads = False
