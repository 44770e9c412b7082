"""FairScale's FullyShardedDataParallel."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from fairscale.internal import reduce_scatter_bucketer
from fairscale.internal.parallel import ProcessGroupName
from fairscale.nn.data_parallel import fully_sharded_data_parallel
from torch import nn

from powertrain.sharding.zero.parameters import GatheringOptions
from powertrain.sharding.zero.proxy_parameters import LentUnit, Work
from powertrain.sharding.zero.sliced_optimizer import SlicedEngine
from powertrain.validation import Natural


@dataclasses.dataclass(frozen=True)
class FairScaleFSDPOptions(GatheringOptions):
    bucket_cap_mb: Natural = 25
    fp32_reduce_scatter: bool | None = None  # unset: under fp16, where a sum can overflow though no part does


class _HostTorch:
    cuda = torch.cpu  # which has the same calls for streams

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


@contextlib.contextmanager
def _on_host() -> Iterator[None]:
    """FairScale's FSDP assumes CUDA streams and NCCL's collectives, and needs neither (0.4.13)."""
    with contextlib.ExitStack() as undo:
        for owner, name, replacement in (
            (fully_sharded_data_parallel, "torch", _HostTorch()),
            (fully_sharded_data_parallel, "enable_nccl_base_collectives", False),
            (reduce_scatter_bucketer, "enable_nccl_base_collectives", False),
            (torch.Tensor, "record_stream", lambda tensor, stream: None),
        ):
            getattr(owner, name)  # mock's own error for a missing name does not tell whose it is
            undo.enter_context(mock.patch.object(owner, name, replacement))
        yield


class _Unit(LentUnit):
    wrapper: Any = None

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.hooks: list[Any] = []

    def through_library(self, token: torch.Tensor, work: Work) -> torch.Tensor:
        if self.wrapper is None:
            return work(token)
        anchor = self.wrapper(token, work)
        if anchor.requires_grad:
            # It adds a hook to each weight at each call, removes none, and keeps frozen weights whole (0.4.13).
            self.hooks += [stand_in._shard_bwd_hook for stand_in in self.wrapper.params if stand_in.requires_grad]
            token.register_hook(lambda _: None if self.is_pinned else self.reshard())
        return anchor

    def regather(self) -> None:
        self.wrapper._rebuild_full_params()

    def reshard(self) -> None:
        if self.wrapper is not None:
            self.wrapper._free_full_params()
            self.wrapper._use_fp32_param_shard()


class FairScaleFSDPEngine(SlicedEngine):
    Options = FairScaleFSDPOptions
    options: FairScaleFSDPOptions
    Unit = _Unit
    _units: list[Any]

    def _can_shard(self, parameter: nn.Parameter) -> bool:
        return super()._can_shard(parameter) and parameter.dtype == torch.float32

    def _stand_ins(self, parameters: list[nn.Parameter], trained: set[nn.Parameter]) -> dict[Any, list[nn.Parameter]]:
        bundles = {is_trained: [p for p in parameters if (p in trained) == is_trained] for is_trained in (True, False)}
        return {
            nn.Parameter(torch.cat([parameter.data.reshape(-1) for parameter in bundle]), is_trained): bundle
            for is_trained, bundle in bundles.items()
            if bundle
        }

    def _wrap_units(self) -> None:
        if self.device.type == "cpu":
            self._library.enter_context(_on_host())
        warnings.filterwarnings("ignore", "TypedStorage is deprecated", module="fairscale")
        warnings.filterwarnings("ignore", r"`torch.distributed._(all_gather|reduce_scatter)_base` is a private")
        dtype, in_fp32 = self.narrow_dtype, self.options.fp32_reduce_scatter
        wrap = functools.partial(
            fully_sharded_data_parallel.FullyShardedDataParallel,
            process_group=dist.group.WORLD,
            process_group_reduce_scatter=ProcessGroupName.default,
            flatten_parameters=False,  # the stand-ins are flat already
            mixed_precision=dtype is not None,
            compute_dtype=dtype,
            fp32_reduce_scatter=dtype is not None and (dtype == torch.float16 if in_fp32 is None else in_fp32),
            bucket_cap_mb=self.options.bucket_cap_mb,
            compute_device=self.device,
        )
        root, *blocks = self._units
        for block in blocks:
            block.wrapper = wrap(block.store).to(self.device)
        root.store.blocks = nn.ModuleList(block.wrapper for block in blocks)
        root.wrapper = wrap(root.store).to(self.device)
        for unit in self._units:
            unit.wrapper._lazy_init()
        self._gradients: dict[nn.Parameter, torch.Tensor] = {}

    def _shard_of(self, stand_in: Any) -> tuple[torch.Tensor, int]:
        return stand_in._fp32_shard, -self.rank * len(stand_in._fp32_shard)

    def _backward_library(self, loss: torch.Tensor) -> None:
        loss.backward()
        for unit in self._units:
            while unit.hooks:
                unit.hooks.pop()[1].remove()
            # It would take the shard of a one-element gradient for a whole one, and reduce it again (0.4.13).
            for stand_in in (stand_in for stand_in in unit.bundles if stand_in.grad is not None):
                gradient, stand_in.grad = stand_in.grad.float(), None
                earlier = self._gradients.get(stand_in)
                self._gradients[stand_in] = gradient if earlier is None else earlier.add_(gradient)

    def _gradient_of(self, stand_in: nn.Parameter) -> torch.Tensor:
        return self._gradients[stand_in]

    def _refresh_library(self) -> None:
        """It gathers from the masters themselves."""

    def zero_grad(self) -> None:
        super().zero_grad()
        self._gradients = {}
