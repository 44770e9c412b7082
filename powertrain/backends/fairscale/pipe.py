"""FairScale's Pipe: one process, with the model's layers in stages on several devices."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from powertrain.backends.fairscale.pipe_devices import across_devices
from powertrain.backends.fairscale.pipe_model import PipedModel
from powertrain.compat.modules import move_own_tensors
from powertrain.compute import devices
from powertrain.compute.model_structure import has_dropout
from powertrain.errors import ConfigError, UnsupportedError
from powertrain.sharding.pipeline_stages import balanced_stages, find_layers, given_stages
from powertrain.strategy import ActiveStep, Capabilities, Context, EngineOptions, Loss, Runtime, Strategy
from powertrain.validation import Count, check_value

_SPLITS_AGAIN = "chunks splits each micro-batch again, so BatchNorm and dropout differ from other engines."


@dataclasses.dataclass(frozen=True)
class PipeOptions(EngineOptions):
    devices: list | tuple | None = None  # one for each stage
    balance: list | tuple | None = None  # how many layers with weights each stage has
    chunks: Count = 1  # each micro-batch is split into this many, so that the stages work at once


class PipeRuntime(Runtime):
    """One process that drives all stages. The option ``nproc`` counts them.

    Attributes:
        devices: Each stage's. The first is ``device``.
    """

    uses_nproc = True

    def __init__(self, name: str, options: PipeOptions, device_types: tuple[str, ...] | None) -> None:
        super().__init__(name, options, device_types)
        first = self.device.index or 0
        visible = torch.cuda.device_count() - first if self.device.type == "cuda" else 0
        stages = _given_stage_count(options) or visible or 2
        if options.devices:
            self.devices = list(map(_stage_device, options.devices))
        elif self.device.type == "cpu":
            self.devices = [self.device] * stages
        elif stages <= visible:
            self.devices = [torch.device("cuda", first + stage) for stage in range(stages)]
        else:
            raise UnsupportedError(f"{stages} stages need as many GPUs, and {visible} are visible. Lower nproc.")
        if len({device.type for device in self.devices}) > 1:
            raise ConfigError(f"The devices of a pipeline must be of one kind, not {list(options.devices or ())}.")
        self._other_gpus = list(dict.fromkeys(self.devices))[1:]

    @property
    def device_count(self) -> int:
        return len(set(self.devices))

    def choose_device(self, device_types: tuple[str, ...] | None) -> torch.device:
        return _stage_device(self.options.devices[0] if self.options.devices else self.options.device)

    @contextlib.contextmanager
    def on_device(self) -> Iterator[None]:
        with super().on_device(), torch.random.fork_rng(self._other_gpus, device_type="cuda"):
            for device in self._other_gpus:
                torch.cuda.reset_peak_memory_stats(device)
            yield

    def seed(self, seed: int) -> None:
        super().seed(seed)
        for offset, device in enumerate(self._other_gpus, 1):
            torch.cuda.default_generators[device.index].manual_seed(seed + offset)

    def peak_memory(self) -> int | None:
        return max(filter(None, map(devices.peak_memory, self.devices)), default=None)


def _given_stage_count(options: PipeOptions) -> int | None:
    balance = options.balance or ()
    for layer_count in balance:
        check_value("Each of balance", layer_count, Count)
    counts = {"nproc": options.nproc, "devices": len(options.devices or ()), "balance": len(balance)}
    given = {option: count for option, count in counts.items() if count}
    if len(set(given.values())) > 1:
        found = " and ".join(f"{option} gives {count}" for option, count in given.items())
        raise ConfigError(f"The options disagree on the number of stages: {found}.")
    return next(iter(given.values()), None)


def _stage_device(wanted: Any) -> torch.device:
    device = devices.choose_device(f"cuda:{wanted}" if isinstance(wanted, int) else wanted, ("cuda", "cpu"))
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else torch.device("cpu")


class FairScalePipe(Strategy):
    Options = PipeOptions
    Runtime = PipeRuntime

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.pipes: dict[nn.Module, Any] = {}  # FairScale's Pipe for each model that the user calls
        self._devices: list[torch.device] = context.runtime.devices
        self._has_several_gpus = len(set(self._devices)) > 1
        if context.options.chunks > 1:
            self.capabilities = Capabilities(differing_layers={"dropout", "BatchNorm"})
        elif self._has_several_gpus:
            self.capabilities = Capabilities(differing_layers={"dropout"})

    def setup(self) -> None:
        context, workload = self.context, self.context.workload
        stages_of = {model: stages for model in workload.called_models() if (stages := self._stages(model))}
        layers = [layer for stages in stages_of.values() for stage in stages for layer in stage]
        context.apply_model_options(compile_targets=layers, checkpoint_within=layers)
        context.cleanup.callback(context.runtime.move_workload, workload, workload.device(context.device))
        in_a_stage = {module for layer in layers for module in layer.modules()}  # Pipe moves these
        for module in workload.module.modules():
            if module not in in_a_stage:
                move_own_tensors(module, context.device)
        threads = context.cleanup.enter_context(ThreadPoolExecutor(context.options.chunks))
        self.pipes = {model: PipedModel(context, model, stages, threads).pipe for model, stages in stages_of.items()}
        workload.move_optimizer_state()
        self._describe_placement(max(map(len, stages_of.values()), default=1))

    def _stages(self, model: nn.Module) -> list[list[nn.Module]]:
        layers = find_layers(model)
        if not layers:
            return []
        if balance := self.context.options.balance:
            return given_stages(layers, balance)
        return balanced_stages(list(layers.values()), len(self._devices))

    def _describe_placement(self, stage_count: int) -> None:
        placement = self.context.placement
        stages = "1 stage" if stage_count == 1 else f"{stage_count} stages"
        if stage_count < len(self._devices):
            placement.notes.append(f"The model runs in {stages}: it has no more layers that can be separated.")
        elif stage_count == 1:
            placement.notes.append(f"The model runs in {stages}: there is one device.")
        if self.context.options.chunks > 1:
            placement.notes.append(_SPLITS_AGAIN)
            placement.differences.append(f"{_SPLITS_AGAIN} Unset it.")
        elif self._has_several_gpus:
            placement.notes.append("The stages take turns. With -o chunks=4 or more they work at once.")
        if self._has_several_gpus:
            placement.dropout_differences.append(
                "Each stage's GPU draws dropout from a generator of its own. Use fsdp for the same masks."
            )
            if self.context.workload.optimizers and has_dropout(self.context.workload.module):
                placement.notes += placement.dropout_differences

    def forward_backward(self, step: ActiveStep) -> None:
        device = self.context.device
        for micro_batch in step:
            with across_devices(self._devices):
                losses = step.forward(micro_batch)
            losses = {name: Loss(value.to(device), weight) for name, (value, weight) in losses.items()}
            step.backward(losses)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> None:
        if closure is None:
            optimizer.step()
            return
        with across_devices(self._devices):  # LBFGS concatenates the gradients of all stages
            optimizer.step(closure)

    def user_code(self, on_all_ranks: bool) -> AbstractContextManager[Any]:
        return across_devices(self._devices) if on_all_ranks else contextlib.nullcontext()
