"""DeepSpeed's ZeRO 3."""

from __future__ import annotations

import contextlib
import dataclasses
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Literal

import torch
from torch import nn
from torch.optim import Optimizer

from powertrain.backends.deepspeed.offload import OffloadOptions, Swap
from powertrain.backends.deepspeed.zero12 import DeepSpeedBase
from powertrain.checkpoints.pages import drop_file_pages
from powertrain.compute.workload import Forward, Step
from powertrain.sharding.zero.flat_shards import Share
from powertrain.sharding.zero.parameters import GatheringEngine, GatheringOptions
from powertrain.sharding.zero.proxy_parameters import LentUnit, Weights, Work


@dataclasses.dataclass(frozen=True)
class Zero3Options(GatheringOptions, OffloadOptions):
    stage: Literal[3] = 3
    offload_parameters: bool = True  # along with the optimizer


class _Unit(LentUnit):
    engine: Any = None

    @property
    def _is_root(self) -> bool:
        return self.engine is not None and self.engine.module is self.store

    @property
    def _offload(self) -> Any:
        return getattr(self.engine.optimizer, "parameter_offload", self.engine.optimizer)

    def through_library(self, token: torch.Tensor, work: Work) -> torch.Tensor:
        if not self._is_root:
            return self.store(token, work)
        kind = token.device.type
        autocast = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        with torch.autocast(kind, enabled=False):  # DeepSpeed turns off one that is outside its forward
            return self.engine(token, autocast(work))

    def regather(self) -> None:
        if any(stand_in.ds_status.name != "AVAILABLE" for stand_in in self.bundles):  # type: ignore[attr-defined]
            coordinator = self._offload.get_param_coordinator()
            coordinator.trace_prologue(self.store)
            if coordinator.is_record_trace():
                coordinator.record_module(self.store)
            coordinator.fetch_sub_module(self.store, forward=True)

    def reshard(self) -> None:
        if self._is_root:
            self._offload.partition_all_parameters()

    def while_lent(self, weights: Weights) -> AbstractContextManager[Any]:
        """It frees a weight by dropping its memory, which a view that is saved for backward would keep."""
        if self._is_root or torch._C._autograd._top_saved_tensors_default_hooks(True):  # checkpointing saves nothing
            return contextlib.nullcontext()
        owners = {id(weights[p]): owner for owner, (p,) in self.bundles.items()}

        def pack(tensor: torch.Tensor) -> Any:
            owner = owners.get(id(tensor if tensor._base is None else tensor._base))
            # cuDNN moves an RNN's weights to memory of its own.
            if owner is None or tensor.untyped_storage().data_ptr() != owner.untyped_storage().data_ptr():
                return tensor.detach()
            return owner, tensor.shape, tensor.stride(), tensor.storage_offset() - owner.storage_offset()

        def unpack(saved: Any) -> torch.Tensor:
            if isinstance(saved, torch.Tensor):
                return saved
            owner, shape, strides, offset = saved
            return owner.data.as_strided(shape, strides, owner.storage_offset() + offset)

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


class Zero3Engine(DeepSpeedBase, GatheringEngine):
    Options = Zero3Options
    options: Zero3Options
    Unit = _Unit
    builds_lazily = True
    _swap: Swap | None = None
    _units: list[Any]
    conformance_options: ClassVar[dict[str, Any]] = {
        **GatheringEngine.conformance_options,
        "config": {
            "zero_optimization": {
                "stage3_param_persistence_threshold": 5,
                "stage3_max_reuse_distance": 0,
                "stage3_prefetch_bucket_size": 20,
            }
        },
    }

    def _hand_over(self) -> dict[nn.Parameter, torch.Tensor]:
        self._values: dict[nn.Parameter, torch.Tensor] = {}
        return super()._hand_over()

    def _stand_ins(self, parameters: list[nn.Parameter], trained: set[nn.Parameter]) -> dict[Any, list[nn.Parameter]]:
        """They stay empty, and so take no memory, until their turn to be sharded."""
        bundles = {}
        for parameter in parameters:
            dtype = self.narrow_dtype if parameter in trained else None
            stand_in = nn.Parameter(parameter.new_empty(parameter.numel(), dtype=dtype), parameter in trained)
            self._values[stand_in], bundles[stand_in] = parameter.data, [parameter]
        return bundles

    def _shard(self, store: nn.Module, library: Any) -> None:
        values, work = self._values, self.work

        class OneAtATime(library.zero.Init):
            def _zero_init_param(self, param: nn.Parameter) -> None:
                with work.whole([whole := values.pop(param)]):
                    param.data.view(whole.shape).copy_(whole)
                drop_file_pages(whole)
                super()._zero_init_param(param)

        OneAtATime(module=store, config_dict_or_path=self._final_config())

    def _start_library(self, groups: list[dict[str, Any]]) -> Optimizer | None:
        self._stand_in_of = {p: stand_in for unit in self._units for stand_in, (p,) in unit.bundles.items()}
        if not self._stand_in_of:
            return None
        root, *blocks = self._units
        root.store.blocks = nn.ModuleList(block.store for block in blocks)
        library = self._import_library()
        library.comm.init_distributed(self.backend, dist_init_required=False, verbose=False)
        self._give_groups_our_timeout()
        self._shard(root.store, library)
        for group in groups:
            group["params"] = [self._stand_in_of[parameter] for parameter in group["params"]]
        inner = self._inner_for(groups) if groups else None
        self._initialize(root.store, inner)
        for unit in self._units:
            unit.engine = self._engine
        self._swap = Swap(self._engine.optimizer)
        self._wait_for_shards()
        return inner

    def _forget_library(self) -> None:
        super()._forget_library()
        self._swap, self._stand_in_of = None, {}

    def _wait_for_shards(self) -> None:
        """It gathers on a stream of its own, which does not wait for the one that has written the shards (0.20)."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def _share_of(self, parameter: nn.Parameter) -> Share | None:
        stand_in, zero = self._stand_in_of[parameter], self._engine.optimizer
        size = stand_in.partition_numel()
        start = min(self.rank * size, parameter.numel())  # the last shards end in padding
        length = min(size, parameter.numel() - start)
        assert self._swap is not None
        if not stand_in.requires_grad:
            self._swap.fetch_frozen(stand_in)
            return Share(stand_in.ds_tensor, 0, start, length)
        group, offset, _ = zero.grad_position[zero.get_param_id(stand_in)]
        self._swap.fetch_group(group)
        return Share(zero.fp32_partitioned_groups_flat[group], offset, start, length)

    def _own_gradient(self, parameter: nn.Parameter) -> torch.Tensor:
        stand_in = self._stand_in_of[parameter]
        shard = self._import_library().utils.safe_get_local_grad(stand_in)  # perhaps a copy
        return shard[: max(parameter.numel() - self.rank * stand_in.partition_numel(), 0)]

    def _whole_gradient(self, parameter: nn.Parameter) -> torch.Tensor:
        whole = self._import_library().utils.safe_get_full_grad(self._stand_in_of[parameter])
        return whole.view(parameter.shape).to(self._dtypes[parameter])

    def _set_gradient(self, parameter: nn.Parameter, whole: torch.Tensor) -> None:
        stand_in = self._stand_in_of[parameter]
        size = stand_in.partition_numel()
        own = whole.reshape(-1)[self.rank * size : (self.rank + 1) * size]
        self._import_library().utils.safe_set_local_grad(stand_in, nn.functional.pad(own, (0, size - len(own))))

    def forward_backward(self, step: Step, forward: Forward, train: bool) -> None:
        if self._swap:
            self._swap.put_back()
        super().forward_backward(step, forward, train)

    def _adapt_to_trainable(self) -> None:
        super()._adapt_to_trainable()
        if self._swap:
            self._swap.put_back()

    def _backward_library(self, loss: torch.Tensor) -> None:
        self._engine.set_gradient_accumulation_boundary(self.micro_batch is self._step.micro_batches[-1])
        self._engine.backward(loss)

    def _step_library(self) -> None:
        self._engine.step()
        self._wait_for_shards()

    def _refresh_library(self) -> None:
        if self.device.type == "cuda":  # its prefetch may still be reading the offloaded shards that this overwrites
            torch.cuda.synchronize(self.device)
        for group in range(len(self._engine.optimizer.fp16_groups) if self._inner else 0):
            assert self._swap is not None
            self._swap.fetch_group(group)
            self._engine.optimizer._reassign_or_swap_out_partitioned_parameters(group)
        if self._swap:
            self._swap.put_back()
        self._wait_for_shards()

    def zero_grad(self) -> None:
        super().zero_grad()
        if self._inner is not None:  # its step does this, but a skipped update has none
            self._engine.optimizer.zero_grad()
            if self.offload.optimizer:
                self._engine.optimizer.reset_cpu_buffers()
