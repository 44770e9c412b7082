"""DeepSpeed without ZeRO, and with its stages 1 and 2."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer

from powertrain.backends.deepspeed.offload import OffloadOptions
from powertrain.backends.deepspeed.startup import Startup, local_gradients
from powertrain.compute import gradients
from powertrain.compute.workload import Scalar, StepModule
from powertrain.sharding.zero.flat_shards import FlatShard
from powertrain.sharding.zero.half_weights import keep_changes
from powertrain.sharding.zero.library import CAPABILITIES, Groups, users_optimizer
from powertrain.sharding.zero.replicated_weights import ReplicatedLibrary, ReplicatedWeights, is_one_real_dtype
from powertrain.sharding.zero.sharded_optimizer import ShardedOptimizer, delegates_to
from powertrain.strategy import Context, Loss, MultiProcessRuntime, Strategy


@dataclasses.dataclass(frozen=True)
class DeepSpeedOptions(OffloadOptions):
    stage: Literal[0, 1, 2] = 2


@delegates_to("zero")
class DeepSpeed(Strategy):
    Options = DeepSpeedOptions
    Runtime = MultiProcessRuntime
    capabilities = dataclasses.replace(CAPABILITIES, zeroes_unused=True)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        startup = self.startup = Startup(context)
        start_library = functools.partial(Zero12Library if startup.stage else Zero0Library, startup)
        weights = ReplicatedWeights(context, start_library, startup.half_dtype, self._can_train)
        self.zero = ShardedOptimizer(context, weights, "flat" if startup.stage else "replicated")

    def setup(self) -> None:
        self.startup.check_workload()
        self.zero.setup()

    def _can_train(self, dtypes: set[torch.dtype]) -> bool:
        can_reduce = dtypes <= set(self.startup.import_deepspeed().get_accelerator().supported_dtypes())
        if not self.startup.stage:
            return can_reduce
        groups = users_optimizer(self.context).param_groups  # it has a buffer for each
        is_uniform = all(len({p.dtype for p in group["params"] if p.requires_grad}) < 2 for group in groups)
        return is_one_real_dtype(dtypes, self.startup.half_dtype) or (can_reduce and is_uniform)


class _DeepSpeedLibrary(ReplicatedLibrary):
    """A ``DeepSpeedEngine`` on the trained parameters alone, since it would cast the frozen ones as well."""

    zeroes_unused = True

    def __init__(self, startup: Startup, optimizer: Optimizer, cleanup: contextlib.ExitStack) -> None:
        self.optimizer = optimizer
        self._trained = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        cleanup.enter_context(startup.groups_with_our_timeout())
        module = StepModule(nn.ParameterList(self._trained), nn.ModuleDict())
        self.engine = startup.initialize(module, optimizer, self._trained, cleanup)

    def forward(self, run: Callable[[], dict[str, Loss]], is_last: bool) -> dict[str, Loss]:
        self.engine.set_gradient_accumulation_boundary(is_last)
        return self.engine(run)

    def backward(self, loss: torch.Tensor, is_last: bool) -> None:
        self.engine.backward(loss)

    def step(self) -> None:
        self.engine.step()


class Zero0Library(_DeepSpeedLibrary):
    """Nothing is sharded, so DeepSpeed steps the user's own optimizer."""

    def __init__(self, startup: Startup, groups: Groups, cleanup: contextlib.ExitStack) -> None:
        self._context = startup.context
        handle = torch.optim.SGD([{"params": group["params"]} for group in groups])
        vars(handle)["step"] = lambda: users_optimizer(startup.context).step()
        super().__init__(startup, handle, cleanup)

    def shard_of(self, parameter: nn.Parameter) -> FlatShard:
        return FlatShard(parameter, 0, 0, parameter.numel())

    def gradient_of(self, parameter: nn.Parameter) -> torch.Tensor | None:
        return None if parameter.grad is None else parameter.grad.view(-1)

    def all_gather_gradient(self, parameter: nn.Parameter) -> torch.Tensor:
        return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.clone()

    def local_gradients(self) -> tuple[list[torch.Tensor], Scalar]:
        groups = users_optimizer(self._context).param_groups
        tensors = gradients.dense_gradients(parameter for group in groups for parameter in group["params"])
        return tensors, gradients.squared_norm(tensors) / self._context.data_size

    def step(self) -> None:
        kept = {parameter: parameter.grad for parameter in self._trained}
        self.engine.step()
        for parameter, gradient in kept.items():  # it has dropped them, and on_step_end may read them
            parameter.grad = gradient


class Zero12Library(_DeepSpeedLibrary):
    """Stages 1 and 2, where each group's parameters lie end to end in a buffer that the ranks divide evenly.

    DeepSpeed 0.20 has public functions for full tensors only: ``safe_get_local_*`` need stage 3. So whatever is to
    stay on one rank goes through a parameter's ``_hp_mapping`` and the optimizer's inner tables. So do
    all-gathers of masters, since ``safe_get_full_fp32_param`` all-reduces a full tensor that is mostly zeros.
    """

    def __init__(self, startup: Startup, groups: Groups, cleanup: contextlib.ExitStack) -> None:
        super().__init__(startup, startup.make_optimizer(groups), cleanup)
        self._zero = self.engine.optimizer
        self._utils = startup.import_deepspeed().utils
        self._rank = startup.context.rank
        self._is_offloaded = self.scales_in_step = bool(startup.offload.optimizer)

    def shard_of(self, parameter: Any) -> FlatShard | None:
        mapping = parameter._hp_mapping
        if mapping is None:
            return None
        master = self._zero.single_partition_of_fp32_groups[mapping.param_group_index]
        address = mapping.lp_fragment_address
        return FlatShard(master, mapping.hp_fragment_address.start, address.start, address.numel)

    def _wait_for_gradients(self) -> None:
        if self._is_offloaded:  # they are copied to the host on another stream, and no public function waits for that
            self._zero._wait_for_offload_copies()

    def gradient_of(self, parameter: Any) -> torch.Tensor | None:
        if parameter._hp_mapping is None:
            return None
        self._wait_for_gradients()
        return parameter._hp_mapping.get_lp_grad_fragment(parameter._index_in_param_group).view(-1)

    def all_gather_gradient(self, parameter: nn.Parameter) -> torch.Tensor | None:
        if parameter.dtype == torch.float64:  # it would be rounded to fp32
            return None
        self._wait_for_gradients()
        return self._utils.safe_get_full_grad(parameter)

    def set_gradient(self, parameter: nn.Parameter, full: torch.Tensor) -> None:
        # safe_set_full_grad would wait for the device, to look for an overflow that the engine finds by itself.
        super().set_gradient(parameter, full)
        if self._is_offloaded and (shard := self.shard_of(parameter)):
            self._zero.norm_for_param_grads[self._zero.get_param_id(parameter)] = shard.of_full(full).norm()

    def local_gradients(self) -> tuple[list[torch.Tensor], Scalar]:
        return local_gradients(self._zero, self._is_offloaded)

    def working_shards(self) -> list[torch.Tensor]:
        return [shards[self._rank] for shards in self._zero.parallel_partitioned_bit16_groups]

    def keep_changes(self) -> None:
        for group, working in enumerate(self.working_shards()):
            if self._is_offloaded:  # through the buffer on the host that its step is about to overwrite
                working = self._zero.param_buffer_of_bit16_for_cpu_offload_groups[group].copy_(working)
            keep_changes(self._zero.single_partition_of_fp32_groups[group], working)

    def zero_grad(self) -> None:
        """Its step does all this, and it has no public way to skip a step."""
        zero = self._zero
        zero.zero_grad()
        zero._release_preflattened_grad_buffers()
        for number in zero.averaged_gradients:
            zero.averaged_gradients[number] = zero.all_grad_tensors[number] = None
        if self._is_offloaded:
            for name in ("accumulated", "partition_only", "unpublished"):
                setattr(zero, f"_offload_{name}_param_ids", set())
            zero.reset_cpu_buffers()
