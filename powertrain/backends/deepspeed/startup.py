"""What all of DeepSpeed's stages share: checking the config against the run, and ``deepspeed.initialize``."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from powertrain.backends.deepspeed.config import check_config, final_config, read_config
from powertrain.backends.deepspeed.offload import Offload
from powertrain.compat.patching import replaced
from powertrain.compute import gradients
from powertrain.compute.workload import Scalar, as_scalar
from powertrain.distributed import process_groups
from powertrain.errors import UnsupportedError
from powertrain.sharding.zero.half_weights import half_dtype
from powertrain.sharding.zero.library import Groups, users_optimizer
from powertrain.sharding.zero.optimizer_copy import optimizer_like
from powertrain.strategy import Context


class Startup:
    """Reads the options and DeepSpeed's own config as it is built, and raises if they contradict each other.

    Args:
        context: The strategy's, whose options have a ``stage`` and those of ``OffloadOptions``.
        offload_parameters: Whether the option ``offload`` applies to the parameters too.

    Attributes:
        half_dtype: The type of the model's weights, if they are 16-bit copies of masters.
    """

    def __init__(self, context: Context, offload_parameters: bool = False) -> None:
        self.context = context
        self.stage: int = context.options.stage
        self.half_dtype = half_dtype(context) if self.stage else None  # unsharded masters would save nothing
        self._config = read_config(context.options.config)
        precision = f"precision={context.precision!r}"
        run: dict[str, Any] = {f"{kind}.enabled": (context.precision == kind, precision) for kind in ("fp16", "bf16")}
        check_config(self._config, {**run, "zero_optimization.stage": (self.stage, f"the engine {context.name}")})
        self.offload = Offload(context.options, self.stage, self._config, offload_parameters)

    def check_workload(self) -> None:
        """Raise if the config contradicts the batch sizes or the clipping, and leave notes for the user."""
        context, workload = self.context, self.context.workload
        if workload.optimizers:
            run = {"gradient_clipping": (workload.grad_clip_norm or 0, f"grad_clip_norm={workload.grad_clip_norm}")}
            if sizes := workload.micro_batch_sizes:
                batch = f"batch {sum(sizes)} in {len(sizes)} micro-batches"
                per_rank = -(-len(sizes) // context.data_size)
                run["train_batch_size"] = sum(sizes), batch
                run["train_micro_batch_size_per_gpu"] = sizes[0], f"{batch} of {sizes[0]}"
                run["gradient_accumulation_steps"] = per_rank, f"{batch}, {per_rank} for each process"
            check_config(self._config, run)
        context.placement.notes += self.offload.notes(workload.optimizers.values(), context.device)
        context.placement.differences.append(
            "If a parameter is unused in a step, DeepSpeed gives it a zero gradient, so that it decays. Freeze it."
        )

    def import_deepspeed(self) -> Any:
        """It reads its device from the environment as it is imported."""
        device = self.context.device
        os.environ.setdefault("DS_ACCELERATOR", device.type)
        os.environ["LOCAL_RANK"] = str(self.context.runtime.local_rank if device.index is None else device.index)
        import deepspeed

        if device.type == "cpu":
            # Else the first start compiles for a minute, and leaves files in /dev/shm. 0.20 has no public switch.
            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        if "DS_LOG_LEVEL" not in os.environ:
            deepspeed.utils.logger.setLevel(logging.ERROR)
        if self.half_dtype == torch.float16 and not deepspeed.get_accelerator().is_fp16_supported():
            raise UnsupportedError(f"DeepSpeed has no fp16 weights on this {device.type}. Unset narrow_weights.")
        return deepspeed

    def groups_with_our_timeout(self) -> contextlib.AbstractContextManager[Any]:
        """DeepSpeed makes its process groups without one (0.20), and NCCL's default is ten minutes.

        It is given as they are made, since they carry collectives already within ``initialize``.
        """
        timeout = process_groups.group_timeout(self.context.runtime.timeout)
        return replaced(self.import_deepspeed().comm, "new_group", functools.partial(dist.new_group, timeout=timeout))

    def final_config(self, trained: list[nn.Parameter], cleanup: contextlib.ExitStack) -> dict[str, Any]:
        """What DeepSpeed gets. ``cleanup`` removes any folder for NVMe offload."""
        context, device = self.context, self.context.device
        config = final_config(self._config, self.stage, context.precision if self.half_dtype else None)
        if device.type == "cuda" and context.precision == "bf16":
            config.setdefault("communication_data_type", "bf16")
        # It allocates full buckets, of 2 GB by default, however small the model is.
        bucket = min(sum(map(torch.numel, trained)), 2**22 if device.type == "cpu" else 5 * 10**8)
        config["zero_optimization"].setdefault("reduce_bucket_size", max(bucket, 1))
        largest = max((parameter.numel() for parameter in context.parameters), default=1)
        return self.offload.added_to(config, device, -(-largest // context.world_size), cleanup)

    def make_optimizer(self, groups: Groups) -> Optimizer:
        """The one that DeepSpeed steps on its shards: its CPU Adam, or a copy of the user's."""
        self.import_deepspeed()
        optimizer = users_optimizer(self.context)
        return self.offload.cpu_adam(optimizer, groups) or optimizer_like(optimizer, groups)

    def initialize(
        self, module: nn.Module, optimizer: Optimizer | None, trained: list[nn.Parameter], cleanup: contextlib.ExitStack
    ) -> Any:
        """Returns a ``DeepSpeedEngine``, which ``cleanup`` destroys."""
        engine, *_ = self.import_deepspeed().initialize(
            model=module, optimizer=optimizer, config=self.final_config(trained, cleanup), dist_init_required=False
        )
        cleanup.callback(engine.destroy)
        if optimizer and self.stage:  # for Adagrad it builds another optimizer, without the groups' settings (0.20)
            engine.optimizer.optimizer = optimizer
        return engine


def local_gradients(zero: Any, is_offloaded: bool) -> tuple[list[torch.Tensor], Scalar]:
    """As ``Library.local_gradients``, for DeepSpeed's optimizer of any stage from 1.

    It reads two inner tables (0.20): ``safe_get_full_grad`` would communicate, and ``safe_get_local_grad`` copy.
    """
    if is_offloaded:  # they are on their way to the host or the disk, and are scaled there
        return [], sum((as_scalar(norm.square()) for norm in zero.norm_for_param_grads.values()), 0.0)
    tensors = [tensor for tensors in zero.averaged_gradients.values() for tensor in tensors or ()]
    return tensors, gradients.squared_norm(tensors)
