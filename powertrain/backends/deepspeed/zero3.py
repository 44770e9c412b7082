"""DeepSpeed's ZeRO 3. It is given a flat proxy for each parameter, and never sees the user's modules."""

from __future__ import annotations

import contextlib
import dataclasses
from contextlib import AbstractContextManager
from typing import Any, Literal

import torch
from torch import nn

from powertrain.backends.deepspeed.offload import OffloadOptions, Swap
from powertrain.backends.deepspeed.startup import Startup, local_gradients
from powertrain.checkpoints.pages import drop_file_pages
from powertrain.compat.autograd import are_saved_tensor_hooks_active
from powertrain.compat.patching import replaced
from powertrain.compat.tensors import base_of
from powertrain.compute.workload import Scalar
from powertrain.sharding.zero.block_gatherer import CAPABILITIES, BlockGatherer, BlockLibrary, GatheringOptions
from powertrain.sharding.zero.flat_collectives import Span
from powertrain.sharding.zero.flat_shards import FlatShard
from powertrain.sharding.zero.library import Groups, is_plain_float
from powertrain.sharding.zero.proxy_parameters import Proxies, ProxyBlock, Run, Weights
from powertrain.sharding.zero.sharded_optimizer import ShardedOptimizer, delegates_to
from powertrain.strategy import Context, MultiProcessRuntime, Strategy

# So that DeepSpeed frees and prefetches the conformance suite's tiny weights, as it does large ones.
_FOR_TINY_MODELS = {
    "stage3_param_persistence_threshold": 5,
    "stage3_max_reuse_distance": 0,
    "stage3_prefetch_bucket_size": 20,
}


@dataclasses.dataclass(frozen=True)
class Zero3Options(GatheringOptions, OffloadOptions):
    stage: Literal[3] = 3
    offload_parameters: bool = True  # along with the optimizer


class Zero3Block(ProxyBlock):
    """DeepSpeed's hooks on the proxy module all-gather it. The root is called through the ``DeepSpeedEngine``."""

    engine: Any = None

    @property
    def _parameter_offload(self) -> Any:
        """Without an optimizer, it takes that one's place."""
        return getattr(self.engine.optimizer, "parameter_offload", self.engine.optimizer)

    def through_library(self, dummy: torch.Tensor, run: Run) -> torch.Tensor:
        if not self.is_root or self.engine is None:
            return self.module(dummy, run)
        kind = dummy.device.type
        autocast = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        with torch.autocast(kind, enabled=False):  # DeepSpeed turns off one that is outside its forward
            return self.engine(dummy, autocast(run))

    def regather(self) -> None:
        """As its hooks do (0.20). ``GatheredParameters`` would free them too early, and bypass the coordinator."""
        if any(proxy.ds_status.name != "AVAILABLE" for proxy in self.proxies):  # type: ignore[attr-defined]
            coordinator = self._parameter_offload.get_param_coordinator()
            coordinator.trace_prologue(self.module)
            if coordinator.is_record_trace():
                coordinator.record_module(self.module)
            coordinator.fetch_sub_module(self.module, forward=True)

    def reshard(self) -> None:
        if self.is_root and self.engine is not None:
            self._parameter_offload.partition_all_parameters()

    def around_forward(self, weights: Weights) -> AbstractContextManager[Any]:
        """It frees a weight by dropping its memory, which a view that is saved for backward would keep."""
        if self.is_root or are_saved_tensor_hooks_active():  # activation checkpointing saves nothing
            return contextlib.nullcontext()
        proxies = {id(weights[parameter]): proxy for proxy, (parameter,) in self.proxies.items()}

        def pack(tensor: torch.Tensor) -> Any:
            base = base_of(tensor)
            proxy = proxies.get(id(tensor if base is None else base))
            # cuDNN moves an RNN's weights to memory of its own.
            if proxy is None or tensor.untyped_storage().data_ptr() != proxy.untyped_storage().data_ptr():
                return tensor.detach()
            return proxy, tensor.shape, tensor.stride(), tensor.storage_offset() - proxy.storage_offset()

        def unpack(saved: Any) -> torch.Tensor:
            if isinstance(saved, torch.Tensor):
                return saved
            proxy, shape, strides, offset = saved
            return proxy.data.as_strided(shape, strides, proxy.storage_offset() + offset)

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


@delegates_to("zero")
class DeepSpeedZero3(Strategy):
    Options = Zero3Options
    Runtime = MultiProcessRuntime
    capabilities = dataclasses.replace(
        CAPABILITIES,
        lazy_init=True,
        zeroes_unused=True,
        conformance_options={**CAPABILITIES.conformance_options, "config": {"zero_optimization": _FOR_TINY_MODELS}},
    )
    block_class = Zero3Block

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.startup = Startup(context, context.options.offload_parameters)
        self.zero = ShardedOptimizer(context, BlockGatherer(context, self, self.startup.half_dtype))
        self._initial_values: dict[nn.Parameter, torch.Tensor] = {}  # by proxy, until that is sharded

    def setup(self) -> None:
        self.startup.check_workload()
        self.context.cleanup.callback(self._initial_values.clear)
        self.zero.setup()

    def can_shard(self, parameter: nn.Parameter, trained: set[nn.Parameter]) -> bool:
        return is_plain_float(parameter)

    def make_proxies(self, parameters: list[nn.Parameter], trained: set[nn.Parameter]) -> Proxies:
        """They stay empty, and so take no memory, until their turn to be sharded."""
        proxies = {}
        for parameter in parameters:
            dtype = self.startup.half_dtype if parameter in trained else None
            proxy = nn.Parameter(parameter.new_empty(parameter.numel(), dtype=dtype), parameter in trained)
            self._initial_values[proxy] = parameter.data
            proxies[proxy] = [parameter]
        return proxies

    def start_library(self, groups: Groups, blocks: list[Any], cleanup: contextlib.ExitStack) -> Zero3Library | None:
        if not self._initial_values:
            return None
        return Zero3Library(self.startup, groups, blocks, self._initial_values, cleanup)


class Zero3Library(BlockLibrary):
    """A ``DeepSpeedEngine`` on the blocks' proxies.

    Its ``safe_get_*`` and ``safe_set_*`` serve for gradients and for all-gathers. For a rank's own shards they do not
    (0.20): they skip frozen weights, cannot create optimizer state, copy offloaded shards to the device, and with NVMe
    read a whole sub-group for each tensor. So ``shard_of`` and ``refresh`` use the optimizer's inner tables.
    """

    zeroes_unused = True

    def __init__(
        self,
        startup: Startup,
        groups: Groups,
        blocks: list[Zero3Block],
        initial_values: dict[nn.Parameter, torch.Tensor],
        cleanup: contextlib.ExitStack,
    ) -> None:
        context = self._context = startup.context
        self._deepspeed = startup.import_deepspeed()
        self._is_offloaded = self.scales_in_step = bool(startup.offload.optimizer)
        self.swaps_shards = "nvme" in (startup.offload.optimizer, startup.offload.parameters)
        self._proxy_of: dict[nn.Parameter, Any] = {
            parameter: proxy for block in blocks for proxy, (parameter,) in block.proxies.items()
        }
        root = blocks[0].module
        root.blocks = nn.ModuleList(block.module for block in blocks[1:])
        trained = [parameter for group in groups for parameter in group["params"]]
        self._deepspeed.comm.init_distributed(context.runtime.backend, dist_init_required=False, verbose=False)
        cleanup.enter_context(startup.groups_with_our_timeout())
        self._shard(root, initial_values, startup.final_config(trained, cleanup))
        for group in groups:
            group["params"] = [self._proxy_of[parameter] for parameter in group["params"]]
        self.optimizer = startup.make_optimizer(groups) if groups else None
        with contextlib.ExitStack() as undo:
            for proxy in self._proxy_of.values():  # it all-gathers each only to hook it, which needs no values (0.20)
                undo.enter_context(replaced(proxy, "all_gather", lambda: None))
            self.engine = startup.initialize(root, self.optimizer, trained, cleanup)
        for block in blocks:
            block.engine = self.engine
        self._zero = self.engine.optimizer
        self._swap = Swap(self._zero)
        self._wait_for_shards()

    def _shard(self, root: nn.Module, initial_values: dict[nn.Parameter, torch.Tensor], config: dict[str, Any]) -> None:
        context = self._context

        class OneAtATime(self._deepspeed.zero.Init):  # type: ignore[name-defined]
            def _zero_init_param(self, param: Any) -> None:
                """0.20 has no public hook between two parameters, and would broadcast what all ranks have already."""
                full = initial_values.pop(param)
                span = Span.even(full.numel(), context.rank, context.world_size)
                with context.workload.materialized([full]):
                    span.of(param.data).copy_(span.of(full.reshape(-1)))
                drop_file_pages(full)
                self._convert_to_deepspeed_param(param)
                param.partition()
                param.ds_secondary_tensor = None  # ZeRO++ has taken this from the rest, which has no values

        OneAtATime(module=root, config_dict_or_path=config)

    def _wait_for_shards(self) -> None:
        """It gathers on a stream of its own, which does not wait for the one that has written the shards (0.20)."""
        if self._context.device.type == "cuda":
            torch.cuda.current_stream(self._context.device).synchronize()

    def _span(self, parameter: nn.Parameter) -> tuple[int, int]:
        """The start and the length of this rank's shard. The last shards end in padding."""
        size = self._proxy_of[parameter].partition_numel()
        start = min(self._context.rank * size, parameter.numel())
        return start, min(size, parameter.numel() - start)

    def shard_of(self, parameter: nn.Parameter) -> FlatShard:
        proxy, (start, length) = self._proxy_of[parameter], self._span(parameter)
        if not proxy.requires_grad:
            self._swap.read_frozen(proxy)
            return FlatShard(proxy.ds_tensor, 0, start, length)
        group, offset, _ = self._zero.grad_position[self._zero.get_param_id(proxy)]
        self._swap.read_group(group)
        return FlatShard(self._zero.fp32_partitioned_groups_flat[group], offset, start, length)

    def all_gather(self, parameter: nn.Parameter, key: str | None) -> torch.Tensor | None:
        proxy, utils = self._proxy_of[parameter], self._deepspeed.utils
        if self.swaps_shards or not proxy.requires_grad:
            return None
        full = utils.safe_get_full_fp32_param(proxy) if key is None else utils.safe_get_full_optimizer_state(proxy, key)
        is_padded = full.untyped_storage().nbytes() > full.nbytes
        return full.clone() if is_padded else full

    def refresh(self) -> None:
        if self._context.device.type == "cuda":  # its prefetch may still be reading the offloaded shards
            torch.cuda.synchronize(self._context.device)
        if self.optimizer is not None:
            for group in range(len(self._zero.fp16_groups)):
                self._swap.read_group(group)
                self._zero._reassign_or_swap_out_partitioned_parameters(group)  # as after its own step
        for proxy in self._proxy_of.values():  # ZeRO++'s second shard, which its own step drops too
            proxy.ds_secondary_tensor = None
        self._swap.write_back()
        self._wait_for_shards()

    # One step

    def before_forward(self) -> None:
        self._swap.write_back()

    def backward(self, loss: torch.Tensor, is_last: bool) -> None:
        self.engine.set_gradient_accumulation_boundary(is_last)
        self.engine.backward(loss)

    def local_gradients(self) -> tuple[list[torch.Tensor], Scalar]:
        return local_gradients(self._zero, self._is_offloaded)

    def gradient_of(self, parameter: nn.Parameter) -> torch.Tensor:
        padded = self._deepspeed.utils.safe_get_local_grad(self._proxy_of[parameter])  # perhaps a copy
        return padded[: self._span(parameter)[1]]

    def all_gather_gradient(self, parameter: nn.Parameter) -> torch.Tensor:
        return self._deepspeed.utils.safe_get_full_grad(self._proxy_of[parameter])

    def set_gradient(self, parameter: nn.Parameter, full: torch.Tensor) -> None:
        proxy, (start, length) = self._proxy_of[parameter], self._span(parameter)
        padded = nn.functional.pad(full.reshape(-1)[start : start + length], (0, proxy.partition_numel() - length))
        self._deepspeed.utils.safe_set_local_grad(proxy, padded)

    def step(self) -> None:
        self.engine.step()
        self._wait_for_shards()

    def zero_grad(self) -> None:
        """Its step does this too, but a skipped update has none."""
        if self.optimizer is not None:
            self._zero.zero_grad()
            if self._is_offloaded:
                self._zero.reset_cpu_buffers()
