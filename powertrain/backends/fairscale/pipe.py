"""FairScale's Pipe: one process, with the model's layers in stages on several devices."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import torch
from fairscale.nn import Pipe
from fairscale.nn.pipe.worker import join_workers
from torch import nn
from torch.optim import Optimizer

from powertrain.backends.fairscale.pipe_devices import FollowWeights
from powertrain.backends.fairscale.pipe_threads import Passage, Tensors, current_passage
from powertrain.batches import leaves, map_tensors, shifts_labels
from powertrain.compat.module_calls import Call, routed
from powertrain.compute import devices
from powertrain.compute.blocks import blocks_within
from powertrain.compute.gradients import is_in_backward
from powertrain.compute.merge_outputs import merge_outputs, weight_of
from powertrain.compute.workload import Forward, Loss, MicroBatch, Workload
from powertrain.engine_options import EngineOptions
from powertrain.engines.engine import Engine
from powertrain.errors import ConfigError, UnsupportedError
from powertrain.rows import split_batch
from powertrain.sharding.pipeline_stages import balanced_stages, find_layers, given_stages
from powertrain.validation import Count, check_value

_CUTS_AGAIN = "chunks cuts each micro-batch again, so BatchNorm and dropout differ from other engines."


@dataclasses.dataclass(frozen=True)
class PipeOptions(EngineOptions):
    devices: list | tuple | None = None  # one for each stage
    balance: list | tuple | None = None  # the layers with weights in each stage
    chunks: Count = 1  # micro-batches that a micro-batch is cut into, so that the stages work at once


class _Stage(nn.Module):
    """A partition for Pipe, which calls it with the micro-batches in order."""

    def __init__(self, number: int, layers: list[nn.Module], device: torch.device) -> None:
        super().__init__()
        self.number, self.layers, self.device = number, nn.ModuleList(layers), device
        self.passages: Iterator[Passage] = iter(())

    def forward(self, tensors: Tensors) -> Tensors:
        return next(self.passages).advance(self.number, tensors) or (torch.zeros(1, device=self.device),)


class PipeEngine(Engine):
    """``nproc`` counts the stages."""

    Options = PipeOptions
    options: PipeOptions
    uses_nproc = True

    def __init__(self, name: str | None = None, **options: Any) -> None:
        super().__init__(name, **options)
        given, balance = self.options.devices, self.options.balance
        for count in balance or ():
            check_value("Each of balance", count, Count)
        counts = {"nproc": self.options.nproc, "devices": len(given or ()), "balance": len(balance or ())}
        if len(set(filter(None, counts.values()))) > 1:
            found = " and ".join(f"{option} gives {count}" for option, count in counts.items() if count)
            raise ConfigError(f"The options disagree on the number of stages: {found}.")
        first = self.device.index or 0
        visible = torch.cuda.device_count() - first if self.device.type == "cuda" else 0
        stages = next(filter(None, counts.values()), visible or 2)
        if given:
            self.devices = list(map(_stage_device, given))
        elif self.device.type == "cpu":
            self.devices = [self.device] * stages
        elif stages <= visible:
            self.devices = [torch.device("cuda", first + stage) for stage in range(stages)]
        else:
            raise UnsupportedError(f"{stages} stages need as many GPUs, and {visible} are visible. Lower nproc.")
        if len({device.type for device in self.devices}) > 1:
            raise ConfigError(f"The devices of a pipeline must be of one kind, not {list(given or ())}.")
        self.device, self._following = self.devices[0], threading.local()
        if self.options.chunks > 1:
            self.differing_layers = {"dropout", "BatchNorm"}
        elif len(set(self.devices)) > 1:
            self.differing_layers = {"dropout"}

    def _choose_device(self) -> torch.device:
        wanted = self.options.devices[0] if self.options.devices else self.options.device
        return _stage_device(wanted)

    def notes(self) -> list[str]:
        notes, count = super().notes(), max(map(len, self.stages.values()))
        if count < max(len(self.devices), 2):
            why = "it has no more layers that can be parted" if count < len(self.devices) else "there is one device"
            notes.append(f"The model runs in {count} stage{'s' * (count > 1)}: {why}.")
        if self.options.chunks > 1:
            notes.append(_CUTS_AGAIN)
        elif len(set(self.devices)) > 1:
            notes.append("The stages take turns. With -o chunks=4 or more they work at once.")
        return notes

    def differences(self, draws_in_forward: bool) -> list[str]:
        own = [f"{_CUTS_AGAIN} Unset it."] if self.options.chunks > 1 else []
        if draws_in_forward and len(set(self.devices)) > 1:
            own.append("Each stage's GPU draws dropout from a generator of its own. Use fsdp for the same masks.")
        return super().differences(draws_in_forward) + own

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        later = [device for device in dict.fromkeys(self.devices[1:]) if device.type == "cuda"]
        with super()._on_device(), torch.random.fork_rng(later, device_type="cuda"):
            for device in later:
                torch.cuda.reset_peak_memory_stats(device)
            yield

    def seed(self, seed: int) -> None:
        super().seed(seed)
        for offset, device in enumerate(list(dict.fromkeys(self.devices))[1:], 1):
            torch.cuda.default_generators[device.index].manual_seed(seed + offset)

    def peak_memory(self) -> int | None:
        return max(filter(None, map(devices.peak_memory, self.devices)), default=None)

    def prepare(self, work: Workload) -> None:
        balance = self.options.balance
        self.stages = {
            model: given_stages(layers, balance) if balance else balanced_stages([*layers.values()], len(self.devices))
            for model in work.called_models()
            if (layers := find_layers(model))
        }
        super().prepare(work)

    def _compile_targets(self) -> list[nn.Module]:
        return [layer for stages in self.stages.values() for layers in stages for layer in layers]

    def _checkpointed_blocks(self) -> list[nn.Module]:
        return blocks_within(self._compile_targets(), super()._checkpointed_blocks())

    def _place(self) -> None:
        module = self.work.module
        self._undo.callback(self._move, self.work.device(self.device))
        placed = {part for layer in self._compile_targets() for part in layer.modules()}
        for part in (part for part in module.modules() if part not in placed):
            part._apply(lambda tensor: tensor.to(self.device), recurse=False)
        self._drew_after_crossing: set[nn.Module] = set()
        self._threads = self._undo.enter_context(ThreadPoolExecutor(self.options.chunks))
        self.pipes = {model: self._build_pipe(model, stages) for model, stages in self.stages.items()}
        self.work.move_optimizer_state()

    def _build_pipe(self, model: nn.Module, stages: list[list[nn.Module]]) -> Any:
        partitions = nn.Sequential(*map(_Stage, range(len(stages)), stages, self.devices))
        # Pipe causes this between GPUs (0.4.13). Under FollowWeights it is reported as that module's.
        for module in ("fairscale", FollowWeights.__module__):
            warnings.filterwarnings("ignore", "TypedStorage is deprecated", module=module)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fairscale.nn.Pipe has been upstreamed")
            pipe = Pipe(
                partitions, [1] * len(stages), devices=self.devices, chunks=self.options.chunks, checkpoint="never"
            )
        self._undo.callback(_end_workers, pipe.pipeline)
        for stage, layers in enumerate(stages):
            for layer in layers:
                self._undo.enter_context(routed(layer, functools.partial(self._layer_call, layer, stage)))
        self._undo.enter_context(routed(model, functools.partial(self._piped_call, pipe, shifts_labels(model))))
        return pipe

    @contextlib.contextmanager
    def _across_devices(self) -> Iterator[None]:
        is_needed = len(set(self.devices)) > 1 and not getattr(self._following, "is_on", False)
        with contextlib.ExitStack() as stack:
            if is_needed:
                stack.enter_context(FollowWeights(self.devices))
                self._following.is_on = True
                stack.callback(setattr, self._following, "is_on", False)
            yield

    def user_code(self) -> AbstractContextManager[None]:
        return self._across_devices()

    def _forward(self, micro_batch: MicroBatch, forward: Forward) -> dict[str, Loss]:
        with self._across_devices():
            losses = forward(micro_batch)
        return {name: Loss(value.to(self.device), weight) for name, (value, weight) in losses.items()}

    def _step_optimizer(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> None:
        # LBFGS joins the gradients of all stages in one vector.
        with contextlib.nullcontext() if closure is None else self._across_devices():
            super()._step_optimizer(optimizer, closure)

    def _layer_call(self, layer: nn.Module, stage: int, call: Call) -> Call:
        device = self.devices[stage]
        generator = devices.generator_of(device)
        can_replay = self.options.chunks == 1 and len(set(self.devices)) == 1

        def in_its_stage(*args: Any, **kwargs: Any) -> Any:
            passage, inputs = current_passage(), [args, kwargs]
            if layer in self._drew_after_crossing and is_in_backward():
                raise UnsupportedError(
                    f"Activation checkpointing would draw other dropout masks for a stage's first "
                    f"{type(layer).__name__} than its forward did. Turn one of the two off, or use --engine=fsdp."
                )
            before = None
            if passage is not None and passage.stage < stage:
                inputs = self._carried(passage, stage, inputs)
                before = None if can_replay else generator.get_state()
            args, kwargs = map_tensors(inputs, lambda t: t.to(device) if t.device in self.devices else t)
            with self._across_devices(), torch.cuda.device(device if device.type == "cuda" else -1):
                output = call(*args, **kwargs)
            if before is not None and not torch.equal(before, generator.get_state()):
                self._drew_after_crossing.add(layer)
            return output

        return in_its_stage

    def _carried(self, passage: Passage, stage: int, inputs: Any) -> Any:
        """The inputs, once Pipe has brought their activations to ``stage``."""
        tensors = [leaf for leaf in leaves(inputs) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]
        # Pipe would give a mask a gradient if it went along with an activation.
        carried = list(dict.fromkeys([tensor for tensor in tensors if tensor.requires_grad] or tensors))
        source = self.devices[passage.stage]  # where Pipe takes their gradients back to
        arrived = passage.cross(stage, tuple(t.to(source) for t in carried) or (torch.zeros(1, device=source),))
        replaced = dict(zip(carried, arrived))
        return map_tensors(inputs, lambda tensor: replaced.get(tensor, tensor))

    def _piped_call(self, pipe: Any, is_shifted: bool, call: Call) -> Call:
        def through_pipe(*args: Any, **kwargs: Any) -> Any:
            if current_passage() is not None:
                return call(*args, **kwargs)
            parts, settings = self._cut(args, kwargs), _thread_settings(self.device)

            def forward(part: Any) -> Any:
                with contextlib.ExitStack() as stack:
                    for setting in (*settings, self._across_devices):
                        stack.enter_context(setting())
                    return call(*part[0], **part[1])

            passages = [Passage(functools.partial(forward, part), self._threads) for part in parts]
            for stage in pipe:
                stage.passages = iter(passages)
            try:
                pipe((torch.zeros(len(parts), device=self.device),))
            finally:
                for passage in passages:
                    passage.abandon()
                for stage in pipe:
                    stage.passages = iter(())
            outputs = [passage.result() for passage in passages]
            if len(outputs) == 1:
                return map_tensors(outputs[0], lambda t: t.to(self.device) if t.device in self.devices else t)
            return merge_outputs(outputs, [weight_of(own, named, is_shifted) for own, named in parts], self.device)

        return through_pipe

    def _cut(self, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        count = min(self.options.chunks, self.micro_batch.rows) if self.micro_batch else 1
        if count == 1 or self.micro_batch is None:
            return [(args, kwargs)]
        size, larger = divmod(self.micro_batch.rows, count)
        sizes = [size + 1] * larger + [size] * (count - larger)
        named: dict[Any, Any] = dict([*enumerate(args), *kwargs.items()])
        if not any(
            isinstance(leaf, torch.Tensor) and leaf.shape[:1] == (self.micro_batch.rows,) for leaf in leaves(named)
        ):
            raise ConfigError(
                f"chunks cuts the model's arguments by their first dimension, and none has the micro-batch's "
                f"{self.micro_batch.rows} samples there. Put the samples first, or unset chunks."
            )
        return [
            ([part.pop(place) for place in range(len(args))], part) for part in map(dict, split_batch(named, sizes))
        ]


def _stage_device(wanted: Any) -> torch.device:
    device = devices.choose_device(f"cuda:{wanted}" if isinstance(wanted, int) else wanted, ("cuda", "cpu"))
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else torch.device("cpu")


def _thread_settings(device: torch.device) -> list[Any]:
    """What a thread has to take over from this one, as functions that give contexts."""
    kind = device.type
    return [
        functools.partial(torch.inference_mode, torch.is_inference_mode_enabled()),
        functools.partial(torch.set_grad_enabled, torch.is_grad_enabled()),
        functools.partial(torch.autocast, kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)),
        functools.partial(torch.cuda.device, device if kind == "cuda" else -1),
    ]


def _end_workers(pipeline: Any) -> None:
    """It would do this when it is collected, which at the interpreter's exit waits for ever (0.4.13)."""
    join_workers(pipeline.in_queues, pipeline.out_queues)
    pipeline.in_queues, pipeline.out_queues = [], []
