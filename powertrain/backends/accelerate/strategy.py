"""Hugging Face Accelerate, with the user's accelerate config."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from accelerate import Accelerator, DDPCommunicationHookType, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import check_cuda_p2p_ib_support
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from powertrain.backends.accelerate.config import read_options
from powertrain.backends.ddp import DDPOptions, DDPReducer
from powertrain.compat.patching import replaced_items
from powertrain.errors import ConfigError, UnsupportedError
from powertrain.strategy import ActiveStep, Capabilities, Context, EngineOptions, MultiProcessRuntime, Strategy
from powertrain.validation import check_fields


@dataclasses.dataclass(frozen=True)
class AccelerateOptions(DDPOptions):
    config: str | os.PathLike | None = None  # unset: the one that `accelerate config` has saved, if any
    comm_hook: Literal["no", "fp16", "bf16"] = "no"  # the dtype in which gradients are all-reduced

    @classmethod
    def from_given(cls, given: Mapping[str, Any]) -> EngineOptions:
        """The accelerate config supplies the options that are not given."""
        from_config, source = read_options(given.get("config"))
        theirs, ours = from_config.get("precision"), given.get("precision")
        if "config" in given and theirs and ours and theirs != ours and (ours != "amp" or theirs == "fp32"):
            raise ConfigError(
                f"{source} has mixed_precision for {theirs}, and the run has precision={ours!r}. "
                "Make them agree, or give only one."
            )
        return cls(**check_fields(cls, {**from_config, **given}, "accelerate engine option"))


class AccelerateRuntime(MultiProcessRuntime):
    """Sets NCCL's environment for RTX 40 cards, as ``accelerate launch`` does."""

    _nccl_variables: tuple[str, ...] = ()  # those that it has set

    def connect(self) -> None:
        if self.device.type == "cuda" and not check_cuda_p2p_ib_support():
            self._nccl_variables = tuple(n for n in ("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE") if n not in os.environ)
            os.environ.update(dict.fromkeys(self._nccl_variables, "1"))
        super().connect()

    def notes(self) -> list[str]:
        notes = super().notes()
        if self._nccl_variables:
            settings = " and ".join(f"{name}=1" for name in self._nccl_variables)
            notes.append(f"Accelerate needs {settings} on RTX 40 cards with this driver, so that is set.")
        return notes


class Accelerate(Strategy):
    """An ``Accelerator`` prepares the model and the optimizers, and runs backward.

    Loaders and schedulers are not prepared: it would pad the former, and step the latter once for each process.
    """

    Options = AccelerateOptions
    Runtime = AccelerateRuntime
    capabilities = Capabilities(device_types=("cuda", "cpu"))

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        given = context.given_options
        from_config, source = read_options(given.get("config"))
        taken = ", ".join(f"{key}={value}" for key, value in from_config.items() if key not in given)
        self._notes = [f"From {source}: {taken}."] if taken else []

    def setup(self) -> None:
        super().setup()
        context = self.context
        context.placement.notes += self._notes
        self.accelerator = _new_accelerator(context)
        self._prepared = {
            optimizer: self.accelerator.prepare_optimizer(optimizer, device_placement=False)
            for optimizer in context.workload.optimizers.values()
        }
        self.reducer = DDPReducer(context, self._prepare_model, self._backward)

    def _prepare_model(self, module: nn.Module) -> DistributedDataParallel | None:
        # Accelerate 1.16 prepares a model only once, and keeps the wrapper alive. Unfreezing needs a new one.
        self.accelerator._models.clear()
        prepared = self.accelerator.prepare_model(module, device_placement=False)
        vars(module).pop("_is_accelerate_prepared", None)
        return None if prepared is module else prepared  # it does not wrap for a single GPU

    def _backward(self, loss: torch.Tensor, retain_graph: bool) -> None:
        self.accelerator.backward(loss, retain_graph=retain_graph)

    def before_step(self, trainable_changed: bool) -> None:
        super().before_step(trainable_changed)
        if trainable_changed:
            self.reducer.rebuild()

    def forward_backward(self, step: ActiveStep) -> None:
        self.reducer.forward_backward(step)

    def reduce_gradients(self, step: ActiveStep) -> None:
        self.reducer.average_the_rest()

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> None:
        self._prepared.get(optimizer, optimizer).step(closure)  # one that this step has added is not prepared yet


def _new_accelerator(context: Context) -> Accelerator:
    """One for the process group that the engine has started. The user's own is left as it is."""
    options, device = context.options, context.device
    for state in (PartialState, AcceleratorState, GradientState):
        # These are process-wide singletons, and Accelerate 1.16 has no public way to set them aside.
        context.cleanup.enter_context(replaced_items(state._shared_state, clear=True))
    environment = {
        "RANK": context.rank,
        "WORLD_SIZE": context.world_size,
        "LOCAL_RANK": context.runtime.local_rank if device.index is None else device.index,
        "LOCAL_WORLD_SIZE": context.world_size,
        "OMP_NUM_THREADS": torch.get_num_threads(),
    }
    ddp = DistributedDataParallelKwargs(
        gradient_as_bucket_view=options.gradient_as_bucket_view, comm_hook=DDPCommunicationHookType(options.comm_hook)
    )
    ddp.bucket_cap_mb = options.bucket_cap_mb or ddp.bucket_cap_mb
    with replaced_items(os.environ, {name: str(value) for name, value in environment.items()}):
        # The engine does autocast, loss scaling and compiling, so that they are the same as on any other backend.
        accelerator = Accelerator(
            cpu=device.type == "cpu", mixed_precision="no", dynamo_backend="no", kwargs_handlers=[ddp]
        )
    if accelerator.distributed_type not in ("MULTI_CPU", "MULTI_GPU"):
        raise UnsupportedError(
            f"Accelerate has chosen {accelerator.distributed_type.value}. Beside torch-xla, set "
            "USE_TORCH_XLA=0, or use --engine=xla."
        )
    if (steps := accelerator.gradient_accumulation_steps) != 1:
        batch = sum(context.workload.micro_batch_sizes) or "the loader"
        raise ConfigError(
            f"Accelerate has gradient_accumulation_steps={steps}, and the run makes an update of each batch of "
            f"{batch}. Raise the batch size, and set micro_batch_size."
        )
    return accelerator
