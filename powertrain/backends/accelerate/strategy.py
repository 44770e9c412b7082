"""Hugging Face Accelerate, with the user's accelerate config."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from typing import Any, Literal
from unittest import mock

import torch
from accelerate import Accelerator, DDPCommunicationHookType, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import check_cuda_p2p_ib_support
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from powertrain.backends.accelerate.config import options_of, read_config
from powertrain.backends.ddp import DDPEngine, DDPOptions
from powertrain.errors import ConfigError, UnsupportedError


@dataclasses.dataclass(frozen=True)
class AccelerateOptions(DDPOptions):
    config: str | os.PathLike | None = None  # unset: the one that `accelerate config` has saved, if any
    comm_hook: Literal["no", "fp16", "bf16"] = "no"  # the type that gradients travel in


class AccelerateEngine(DDPEngine):
    """Loaders and schedulers are not prepared: it would pad the former, and step the latter once a process."""

    Options = AccelerateOptions
    options: AccelerateOptions
    serves_any_accelerator = False
    _nccl_switches: tuple[str, ...] = ()  # those that this engine has set

    def __init__(self, name: str | None = None, **options: Any) -> None:
        given = self._checked(name, options)
        config, self._source = read_config(given.get("config"))
        implied = options_of(config, self._source)
        theirs, ours = implied.get("precision"), given.get("precision")
        if "config" in given and theirs and ours and theirs != ours and (ours != "amp" or theirs == "fp32"):
            raise ConfigError(
                f"{self._source} has mixed_precision for {theirs}, and the run has precision={ours!r}. "
                "Make them agree, or give only one."
            )
        super().__init__(name, **{**implied, **given})
        self.given_options = given
        self._implied = {key: value for key, value in implied.items() if key not in given}

    def notes(self) -> list[str]:
        taken = ", ".join(f"{key}={value}" for key, value in self._implied.items())
        notes = super().notes() + ([f"From {self._source}: {taken}."] if taken else [])
        if self._nccl_switches:
            switches = " and ".join(f"{name}=1" for name in self._nccl_switches)
            notes.append(f"Accelerate needs {switches} on RTX 40 cards with this driver, so that is set.")
        return notes

    def _connect(self) -> None:
        if self.device.type == "cuda" and not check_cuda_p2p_ib_support():  # as `accelerate launch` does
            self._nccl_switches = tuple(n for n in ("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE") if n not in os.environ)
            os.environ.update(dict.fromkeys(self._nccl_switches, "1"))
        super()._connect()

    def _place(self) -> None:
        super()._place()
        for state in (PartialState, AcceleratorState, GradientState):  # process-wide, and perhaps the user's
            self._undo.enter_context(mock.patch.dict(state._shared_state, clear=True))
        local_rank = self.local_rank if self.device.index is None else self.device.index
        place = {"RANK": self.rank, "WORLD_SIZE": self.world_size, "LOCAL_RANK": local_rank}
        place.update(LOCAL_WORLD_SIZE=self.world_size, OMP_NUM_THREADS=torch.get_num_threads())
        ddp = DistributedDataParallelKwargs(
            gradient_as_bucket_view=self.options.gradient_as_bucket_view,
            comm_hook=DDPCommunicationHookType(self.options.comm_hook),
        )
        ddp.bucket_cap_mb = self.options.bucket_cap_mb or ddp.bucket_cap_mb
        with mock.patch.dict(os.environ, {key: str(value) for key, value in place.items()}):
            # Autocast, the loss scale and compiling are the engine's, so that they are the same on any other.
            self.accelerator = Accelerator(
                cpu=self.device.type == "cpu", mixed_precision="no", dynamo_backend="no", kwargs_handlers=[ddp]
            )
        if self.accelerator.distributed_type not in ("MULTI_CPU", "MULTI_GPU"):
            raise UnsupportedError(
                f"Accelerate has chosen {self.accelerator.distributed_type.value}. Beside torch-xla, set "
                "USE_TORCH_XLA=0, or use --engine=xla."
            )
        if (steps := self.accelerator.gradient_accumulation_steps) != 1:
            raise ConfigError(
                f"Accelerate has gradient_accumulation_steps={steps}, and the run makes an update of each batch of "
                f"{sum(self.work.micro_batch_sizes) or 'the loader'}. Raise the batch size, and set micro_batch_size."
            )
        self._prepared = {
            optimizer: self.accelerator.prepare_optimizer(optimizer, device_placement=False)
            for optimizer in self.work.optimizers.values()
        }

    def _wrap(self, module: nn.Module) -> DistributedDataParallel | None:
        self.accelerator._models.clear()
        prepared = self.accelerator.prepare_model(module, device_placement=False)
        vars(module).pop("_is_accelerate_prepared", None)
        return None if prepared is module else prepared  # it does not wrap for a lone GPU

    def _run_backward(self, loss: torch.Tensor, retain_graph: bool) -> None:
        self.accelerator.backward(loss, retain_graph=retain_graph)

    def _step_optimizer(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> None:
        self._prepared.get(optimizer, optimizer).step(closure)  # one that this very step has put in is not yet
