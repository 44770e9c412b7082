"""FairScale's FullyShardedDataParallel, on flat proxies of each block's weights.

The private names here are those of FairScale 0.4.13, its last release. Its public ``summon_full_params`` cannot be
entered within a forward or a backward.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from fairscale.internal import reduce_scatter_bucketer
from fairscale.internal.parallel import ProcessGroupName
from fairscale.nn.data_parallel import fully_sharded_data_parallel
from torch import nn
from torch.optim import Optimizer

from powertrain.compat.patching import replaced
from powertrain.sharding.zero.block_gatherer import CAPABILITIES, BlockGatherer, GatheringOptions
from powertrain.sharding.zero.half_weights import half_dtype
from powertrain.sharding.zero.library import Groups, is_plain_float, users_optimizer
from powertrain.sharding.zero.optimizer_copy import optimizer_like
from powertrain.sharding.zero.proxy_parameters import Proxies, ProxyBlock, Run
from powertrain.sharding.zero.sharded_optimizer import ShardedOptimizer, delegates_to
from powertrain.sharding.zero.sliced_optimizer import ProxyLibrary, SlicedOptimizer
from powertrain.strategy import Context, MultiProcessRuntime, Strategy
from powertrain.validation import Natural


@dataclasses.dataclass(frozen=True)
class FairScaleFSDPOptions(GatheringOptions):
    bucket_cap_mb: Natural = 25
    fp32_reduce_scatter: bool | None = None  # unset: under fp16, where a sum can overflow though no part does


class FSDPBlock(ProxyBlock):
    """Its proxy module has a ``FullyShardedDataParallel`` wrapper of its own."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.wrapper: Any = None
        self.hooks: list[Any] = []  # that the wrapper has added in this micro-batch

    def through_library(self, dummy: torch.Tensor, run: Run) -> torch.Tensor:
        if self.wrapper is None:
            return run(dummy)
        output = self.wrapper(dummy, run)
        if output.requires_grad:
            # It adds a hook to each weight at each call, removes none, and never reshards frozen weights (0.4.13).
            self.hooks += [proxy._shard_bwd_hook[1] for proxy in self.wrapper.params if proxy.requires_grad]
            dummy.register_hook(self._after_backward)
        return output

    def remove_hooks(self) -> None:
        while self.hooks:
            self.hooks.pop().remove()

    def _after_backward(self, gradient: torch.Tensor) -> None:
        if not self.is_pinned:
            self.reshard()

    def regather(self) -> None:
        self.wrapper._rebuild_full_params()

    def reshard(self) -> None:
        if self.wrapper is not None:
            self.wrapper._free_full_params()
            self.wrapper._use_fp32_param_shard()


@delegates_to("zero")
class FairScaleFSDP(Strategy):
    Options = FairScaleFSDPOptions
    Runtime = MultiProcessRuntime
    capabilities = CAPABILITIES
    block_class = FSDPBlock

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.zero = ShardedOptimizer(context, BlockGatherer(context, self, half_dtype(context)))

    def can_shard(self, parameter: nn.Parameter, trained: set[nn.Parameter]) -> bool:
        return is_plain_float(parameter) and parameter.dtype == torch.float32

    def make_proxies(self, parameters: list[nn.Parameter], trained: set[nn.Parameter]) -> Proxies:
        """One for the block's trained parameters, and one for its frozen ones."""
        proxies = {}
        for is_trained in (True, False):
            if members := [parameter for parameter in parameters if (parameter in trained) == is_trained]:
                flat = torch.cat([parameter.data.reshape(-1) for parameter in members])
                proxies[nn.Parameter(flat, is_trained)] = members
        return proxies

    def start_library(self, groups: Groups, blocks: list[Any], cleanup: contextlib.ExitStack) -> SlicedOptimizer | None:
        if not any(block.proxies for block in blocks):
            return None
        if self.context.device.type == "cpu":
            cleanup.enter_context(_running_on_cpu())
        return SlicedOptimizer(FSDPLibrary(self.context, blocks), blocks, groups)


class FSDPLibrary(ProxyLibrary):
    """Wraps the blocks, and the root around them. It all-gathers from the fp32 shards themselves."""

    def __init__(self, context: Context, blocks: list[FSDPBlock]) -> None:
        self._context, self._blocks = context, blocks
        self._gradients: dict[nn.Parameter, torch.Tensor] = {}  # of the proxies' shards, summed over the micro-batches
        warnings.filterwarnings("ignore", "TypedStorage is deprecated", module="fairscale")
        warnings.filterwarnings("ignore", r"`torch.distributed._(all_gather|reduce_scatter)_base` is a private")
        dtype, in_fp32 = half_dtype(context), context.options.fp32_reduce_scatter
        if in_fp32 is None:
            in_fp32 = dtype == torch.float16
        wrap = functools.partial(
            fully_sharded_data_parallel.FullyShardedDataParallel,
            process_group=dist.group.WORLD,
            process_group_reduce_scatter=ProcessGroupName.default,
            flatten_parameters=False,  # the proxies are flat already
            mixed_precision=dtype is not None,
            compute_dtype=dtype,
            fp32_reduce_scatter=dtype is not None and in_fp32,
            bucket_cap_mb=context.options.bucket_cap_mb,
            compute_device=context.device,
        )
        root, *inner = blocks
        for block in inner:
            block.wrapper = wrap(block.module).to(context.device)
        root.module.blocks = nn.ModuleList(block.wrapper for block in inner)
        root.wrapper = wrap(root.module).to(context.device)
        for block in blocks:
            block.wrapper._lazy_init()  # which makes the shards; otherwise only its first forward would

    def shard_of(self, proxy: Any) -> tuple[torch.Tensor, int]:
        return proxy._fp32_shard, -self._context.rank * len(proxy._fp32_shard)

    def make_optimizer(self, groups: Groups) -> Optimizer:
        return optimizer_like(users_optimizer(self._context), groups)

    def backward(self, loss: torch.Tensor) -> None:
        loss.backward()
        for block in self._blocks:
            block.remove_hooks()
            # It would take the shard of a one-element gradient for a full one, and reduce it again (0.4.13).
            for proxy in block.proxies:
                if proxy.grad is not None:
                    gradient, proxy.grad = proxy.grad.float(), None
                    earlier = self._gradients.get(proxy)
                    self._gradients[proxy] = gradient if earlier is None else earlier.add_(gradient)

    def gradient_of(self, proxy: nn.Parameter) -> torch.Tensor:
        return self._gradients[proxy]

    def zero_grad(self) -> None:
        self._gradients.clear()

    def close(self) -> None:
        """A proxy holds its autograd node and that holds the proxy, in a cycle that Python cannot collect (0.4.13)."""
        for block in self._blocks:
            block.remove_hooks()
            for proxy in block.proxies:
                vars(proxy).pop("_shard_bwd_hook", None)


class _TorchOnCPU:
    cuda = torch.cpu  # which has the same calls for streams

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


@contextlib.contextmanager
def _running_on_cpu() -> Iterator[None]:
    """FairScale's FSDP assumes CUDA streams and NCCL's collectives, and needs neither (0.4.13)."""
    with contextlib.ExitStack() as undo:
        for owner, name, replacement in (
            (fully_sharded_data_parallel, "torch", _TorchOnCPU()),
            (fully_sharded_data_parallel, "enable_nccl_base_collectives", False),
            (reduce_scatter_bucketer, "enable_nccl_base_collectives", False),
            (torch.Tensor, "record_stream", lambda tensor, stream: None),
        ):
            getattr(owner, name)  # for a missing name, this error tells whose it is
            undo.enter_context(replaced(owner, name, replacement))
        yield
