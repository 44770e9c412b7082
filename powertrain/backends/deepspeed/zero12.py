"""DeepSpeed without ZeRO, and with its stages 1 and 2."""

from __future__ import annotations

import dataclasses
import functools
import logging
import os
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from powertrain.backends.deepspeed.config import check_config, final_config, read_config
from powertrain.backends.deepspeed.offload import Offload, OffloadOptions
from powertrain.compute import gradients
from powertrain.compute.workload import Forward, Loss, MicroBatch, Scalar, StepModule, Workload, as_scalar
from powertrain.distributed import process_groups
from powertrain.distributed.watchdog.monitor import DEFAULT_SECONDS
from powertrain.errors import UnsupportedError
from powertrain.sharding.zero.flat_shards import Share
from powertrain.sharding.zero.half_weights import keep_changes
from powertrain.sharding.zero.optimizer import PartitionedEngine


@dataclasses.dataclass(frozen=True)
class DeepSpeedOptions(OffloadOptions):
    stage: Literal[0, 1, 2] = 2


class DeepSpeedBase(PartitionedEngine):
    """What all stages share: the config, and starting the library."""

    options: Any
    _engine: Any
    zeroes_unused = True

    def __init__(self, name: str | None = None, **options: Any) -> None:
        super().__init__(name, **options)
        self.config = read_config(self.options.config)
        precision = f"precision={self.precision!r}"
        run: dict[str, Any] = {f"{kind}.enabled": (self.precision == kind, precision) for kind in ("fp16", "bf16")}
        check_config(self.config, {**run, "zero_optimization.stage": (self.options.stage, f"the engine {self.name}")})
        self.offload = Offload(self.options, self.options.stage, self.config)

    def notes(self) -> list[str]:
        return super().notes() + self.offload.notes(self.work.optimizers.values(), self.device)

    @property
    def _scales_late(self) -> bool:
        return super()._scales_late or bool(self.offload.optimizer)

    def prepare(self, work: Workload) -> None:
        if work.optimizers:
            run = {"gradient_clipping": (work.grad_clip_norm or 0, f"grad_clip_norm={work.grad_clip_norm}")}
            if sizes := work.micro_batch_sizes:
                batch, rounds = f"batch {sum(sizes)} in {len(sizes)} micro-batches", -(-len(sizes) // self.data_size)
                run["train_batch_size"] = sum(sizes), batch
                run["train_micro_batch_size_per_gpu"] = sizes[0], f"{batch} of {sizes[0]}"
                run["gradient_accumulation_steps"] = rounds, f"{batch}, {rounds} for each process"
            check_config(self.config, run)
        super().prepare(work)

    def _give_groups_our_timeout(self) -> None:
        """DeepSpeed makes its process groups without one (0.20), and NCCL's default is ten minutes.

        It is given as they are made, since they carry collectives already within ``initialize``.
        """
        comm = self._import_library().comm
        timeout = process_groups.group_timeout(self.options.timeout or DEFAULT_SECONDS)
        self._library.callback(setattr, comm, "new_group", comm.new_group)
        comm.new_group = functools.partial(dist.new_group, timeout=timeout)

    def differences(self, draws_in_forward: bool) -> list[str]:
        unused = "If a parameter is unused in a step, DeepSpeed gives it a zero gradient, so that it decays. Freeze it."
        return [*super().differences(draws_in_forward), unused]

    def _import_library(self) -> Any:
        os.environ.setdefault("DS_ACCELERATOR", self.device.type)
        os.environ["LOCAL_RANK"] = str(self.local_rank if self.device.index is None else self.device.index)
        import deepspeed

        if self.device.type == "cpu":  # else the first start compiles for a minute, and leaves files in /dev/shm
            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        if "DS_LOG_LEVEL" not in os.environ:
            deepspeed.utils.logger.setLevel(logging.ERROR)
        if self.narrow_dtype == torch.float16 and not deepspeed.get_accelerator().is_fp16_supported():
            raise UnsupportedError(f"DeepSpeed has no fp16 weights on this {self.device.type}. Unset narrow_weights.")
        return deepspeed

    def _final_config(self) -> dict[str, Any]:
        config = final_config(self.config, self.options.stage, self.precision if self.narrow_dtype else None)
        if self.device.type == "cuda" and self.precision == "bf16":
            config.setdefault("communication_data_type", "bf16")
        # It allocates whole buckets, of 2 GB by default, however small the model is.
        bucket = min(sum(map(torch.numel, self._trained)), 2**22 if self.device.type == "cpu" else 5 * 10**8)
        config["zero_optimization"].setdefault("reduce_bucket_size", max(bucket, 1))
        largest = max((parameter.numel() for parameter in self._parameters), default=1)
        return self.offload.added_to(config, self.device, -(-largest // self.world_size), self._library)

    def _inner_for(self, groups: list[dict[str, Any]]) -> Optimizer:
        self._import_library()
        return self.offload.cpu_adam(self._optimizer, groups) or super()._inner_for(groups)

    def _initialize(self, module: nn.Module, inner: Optimizer | None) -> None:
        self._engine, *_ = self._import_library().initialize(
            model=module, optimizer=inner, config=self._final_config(), dist_init_required=False
        )
        self._library.callback(self._engine.destroy)
        if inner and self.options.stage:  # for Adagrad it builds another optimizer, without the groups' settings (0.20)
            self._engine.optimizer.optimizer = inner

    def _forget_library(self) -> None:
        super()._forget_library()
        self._engine = None

    def _local_gradients(self, parameters: list[nn.Parameter]) -> tuple[list[torch.Tensor], Scalar]:
        if not self.options.stage:
            return super()._local_gradients(parameters)
        if self.offload.optimizer:  # they are on their way to the host or the disk, and are scaled there
            norms = self._engine.optimizer.norm_for_param_grads.values()
            return [], sum((as_scalar(norm.square()) for norm in norms), 0.0)
        own = [part for parts in self._engine.optimizer.averaged_gradients.values() for part in parts or ()]
        return own, gradients.squared_norm(own)


class DeepSpeedEngine(DeepSpeedBase):
    Options = DeepSpeedOptions
    options: DeepSpeedOptions

    @property
    def narrow_dtype(self) -> torch.dtype | None:
        return super().narrow_dtype if self.options.stage else None  # unsharded masters would save nothing

    @property
    def shards_state(self) -> bool:
        return bool(self.options.stage)

    def _inner_for(self, groups: list[dict[str, Any]]) -> Optimizer:
        if self.options.stage:
            return super()._inner_for(groups)
        handle = torch.optim.SGD([{"params": group["params"]} for group in groups])
        vars(handle)["step"] = lambda: (
            self._optimizer.step()
        )  # nothing is sharded, so DeepSpeed steps the user's own optimizer
        return handle

    def _start_library(self, groups: list[dict[str, Any]]) -> Optimizer:
        self._give_groups_our_timeout()
        inner = self._inner_for(groups)
        # Only the trained weights, since it would cast the frozen ones as well.
        self._initialize(StepModule(nn.ParameterList(self._trained), nn.ModuleDict()), inner)
        return inner

    def _share_of(self, parameter: Any) -> Share | None:
        if not self.options.stage:
            return Share(parameter, 0, 0, parameter.numel())
        mapping = parameter._hp_mapping
        if mapping is None:
            return None
        master = self._engine.optimizer.single_partition_of_fp32_groups[mapping.param_group_index]
        own = mapping.lp_fragment_address
        return Share(master, mapping.hp_fragment_address.start, own.start, own.numel)

    def _serves(self, dtypes: set[torch.dtype]) -> bool:
        are_reduced = dtypes <= set(self._import_library().get_accelerator().supported_dtypes())
        if not self.options.stage:
            return are_reduced
        by_group = ({p.dtype for p in group["params"] if p.requires_grad} for group in self._optimizer.param_groups)
        return super()._serves(dtypes) or (are_reduced and all(len(own) < 2 for own in by_group))  # a buffer each

    def _own_gradient(self, parameter: Any) -> torch.Tensor | None:
        if not self.options.stage:
            return None if parameter.grad is None else parameter.grad.view(-1)
        if parameter._hp_mapping is None:
            return None
        if self.offload.optimizer:
            self._engine.optimizer._wait_for_offload_copies()
        return parameter._hp_mapping.get_lp_grad_fragment(parameter._index_in_param_group).view(-1)

    def _set_gradient(self, parameter: nn.Parameter, whole: torch.Tensor) -> None:
        super()._set_gradient(parameter, whole)
        if self.offload.optimizer and (share := self._share_of(parameter)):
            zero = self._engine.optimizer
            zero.norm_for_param_grads[zero.get_param_id(parameter)] = share.of_whole(whole).norm()

    def _forward(self, micro_batch: MicroBatch, forward: Forward) -> dict[str, Loss]:
        if not self._training:
            return self._forward_in_step(micro_batch, forward)

        def work() -> dict[str, Loss]:
            with self.autocast():  # DeepSpeed turns off one that is outside its forward
                return self._forward_in_step(micro_batch, forward)

        self._engine.set_gradient_accumulation_boundary(micro_batch is self._step.micro_batches[-1])
        with torch.autocast(self.device.type, enabled=False):
            return self._engine(work)

    def _backward(self, loss: torch.Tensor, retain_graph: bool) -> None:
        self._order.backward(loss.reshape(()), self._engine.backward)

    def _working_shards(self) -> list[torch.Tensor]:
        if not self.options.stage:
            return []
        return [parts[self.rank] for parts in self._engine.optimizer.parallel_partitioned_bit16_groups]

    def _keep_changes(self) -> None:
        zero = self._engine.optimizer
        for group, working in enumerate(self._working_shards()):
            if self.offload.optimizer:  # through the buffer on the host that its step is about to overwrite
                working = zero.param_buffer_of_bit16_for_cpu_offload_groups[group].copy_(working)
            keep_changes(zero.single_partition_of_fp32_groups[group], working)

    def _step_library(self) -> None:
        whole = {} if self.options.stage else {parameter: parameter.grad for parameter in self._trained}
        self._engine.step()
        for parameter, gradient in whole.items():  # it has dropped them, and on_step_end may read them
            parameter.grad = gradient

    def zero_grad(self) -> None:
        super().zero_grad()
        if self._inner is not None and self.options.stage:  # its step does this, but a skipped update has none
            zero = self._engine.optimizer
            zero.zero_grad()
            zero._release_preflattened_grad_buffers()
            for number in zero.averaged_gradients:
                zero.averaged_gradients[number] = zero.all_grad_tensors[number] = None
            if self.offload.optimizer:
                for name in ("accumulated", "partition_only", "unpublished"):
                    setattr(zero, f"_offload_{name}_param_ids", set())
                zero.reset_cpu_buffers()
