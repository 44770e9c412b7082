"""Runs the calls of an ordinary model through FairScale's Pipe, which itself takes only a Sequential."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator
from concurrent.futures import Executor
from typing import Any

import torch
from fairscale.nn import Pipe
from fairscale.nn.pipe.worker import join_workers
from torch import nn

from powertrain.backends.fairscale.pipe_devices import across_devices
from powertrain.backends.fairscale.pipe_threads import ChunkForward, Tensors, current_chunk
from powertrain.batches import even_sizes, leaves, map_tensors, shifts_labels
from powertrain.compat.autograd import is_in_backward
from powertrain.compat.module_calls import Call, routed
from powertrain.compute import devices
from powertrain.compute.batch_splitting import split_batch
from powertrain.compute.merge_outputs import loss_weight_of, merge_outputs
from powertrain.errors import ConfigError, UnsupportedError
from powertrain.strategy import Context


class _Partition(nn.Module):
    """One stage as Pipe sees it. Pipe calls it once for each chunk, in order."""

    def __init__(self, stage: int, layers: list[nn.Module], device: torch.device) -> None:
        super().__init__()
        self.stage = stage
        self.layers = nn.ModuleList(layers)
        self.device = device
        self.chunks: Iterator[ChunkForward] = iter(())

    def forward(self, tensors: Tensors) -> Tensors:
        return next(self.chunks).run_stage(self.stage, tensors) or (torch.zeros(1, device=self.device),)


class PipedModel:
    """Moves a model's layers to their stages' devices, and has Pipe schedule its calls until the engine closes.

    Args:
        context: The strategy's.
        model: Its own forward still decides which layers run.
        stages: The layers of each stage.
        threads: Runs the forwards. It needs a thread for each chunk.
    """

    def __init__(self, context: Context, model: nn.Module, stages: list[list[nn.Module]], threads: Executor) -> None:
        self._context = context
        self._threads = threads
        self._devices: list[torch.device] = context.runtime.devices
        self._chunk_count: int = context.options.chunks
        self._shifts_labels = shifts_labels(model)
        self._not_recomputable: set[nn.Module] = set()  # stages' first layers that have drawn random numbers
        self.pipe = self._build_pipe(stages)
        context.cleanup.callback(_stop_workers, self.pipe.pipeline)
        for stage, layers in enumerate(stages):
            for layer in layers:
                context.cleanup.enter_context(routed(layer, functools.partial(self._layer_call, layer, stage)))
        context.cleanup.enter_context(routed(model, self._model_call))

    def _build_pipe(self, stages: list[list[nn.Module]]) -> Any:
        partitions = nn.Sequential(*map(_Partition, range(len(stages)), stages, self._devices))
        # Pipe causes this warning between GPUs (0.4.13). Under our torch function mode it is attributed to that.
        for module in ("fairscale", across_devices.__module__):
            warnings.filterwarnings("ignore", "TypedStorage is deprecated", module=module)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fairscale.nn.Pipe has been upstreamed")
            balance = [1] * len(stages)
            return Pipe(partitions, balance, devices=self._devices, chunks=self._chunk_count, checkpoint="never")

    def _model_call(self, call: Call) -> Call:
        def through_pipe(*args: Any, **kwargs: Any) -> Any:
            if current_chunk() is not None:
                return call(*args, **kwargs)
            inputs = self._split(args, kwargs)
            outputs = self._run_chunks(call, inputs)
            if len(outputs) == 1:
                return self._moved(outputs[0], self._context.device)
            weights = [loss_weight_of(*arguments, self._shifts_labels) for arguments in inputs]
            return merge_outputs(outputs, weights, self._context.device)

        return through_pipe

    def _split(self, args: Any, kwargs: dict[str, Any]) -> list[tuple[Any, dict[str, Any]]]:
        """Each chunk's arguments and keywords."""
        micro_batch = self._context.micro_batch
        if micro_batch is None or (count := min(self._chunk_count, micro_batch.rows)) == 1:
            return [(args, kwargs)]
        sizes = list(even_sizes(micro_batch.rows, count))
        named: dict[Any, Any] = dict([*enumerate(args), *kwargs.items()])
        if not any(isinstance(leaf, torch.Tensor) and leaf.shape[:1] == (micro_batch.rows,) for leaf in leaves(named)):
            raise ConfigError(
                f"chunks splits the model's arguments along their first dimension, and none has the micro-batch's "
                f"{micro_batch.rows} samples there. Put the samples first, or unset chunks."
            )
        chunks = map(dict, split_batch(named, sizes))
        return [([chunk.pop(position) for position in range(len(args))], chunk) for chunk in chunks]

    def _run_chunks(self, call: Call, inputs: list[tuple[Any, dict[str, Any]]]) -> list[Any]:
        settings = _thread_settings(self._context.device)

        def forward(args: Any, kwargs: dict[str, Any]) -> Any:
            with contextlib.ExitStack() as stack:
                for setting in settings:
                    stack.enter_context(setting())
                stack.enter_context(across_devices(self._devices))
                return call(*args, **kwargs)

        chunks = [ChunkForward(functools.partial(forward, *arguments), self._threads) for arguments in inputs]
        for partition in self.pipe:
            partition.chunks = iter(chunks)
        try:
            self.pipe((torch.zeros(len(chunks), device=self._context.device),))  # a dummy row starts each chunk
        finally:
            for chunk in chunks:
                chunk.cancel()
            for partition in self.pipe:
                partition.chunks = iter(())
        return [chunk.result() for chunk in chunks]

    def _layer_call(self, layer: nn.Module, stage: int, call: Call) -> Call:
        device = self._devices[stage]
        generator = devices.generator_of(device)
        # Checkpointing saves the RNG state before the layer waits for its stage. It is the right state to restore
        # only if no other chunk draws meanwhile, and the stage has the same generator.
        is_rng_restored = self._chunk_count == 1 and len(set(self._devices)) == 1

        def in_its_stage(*args: Any, **kwargs: Any) -> Any:
            if layer in self._not_recomputable and is_in_backward():
                raise UnsupportedError(
                    f"Activation checkpointing would draw other dropout masks for a stage's first "
                    f"{type(layer).__name__} than its forward did. Turn one of the two off, or use --engine=fsdp."
                )
            chunk = current_chunk()
            inputs = [args, kwargs]
            rng_state = None
            if chunk is not None and chunk.stage < stage:
                inputs = self._send_to_stage(chunk, stage, inputs)
                rng_state = None if is_rng_restored else generator.get_state()
            args, kwargs = self._moved(inputs, device)
            with across_devices(self._devices), torch.cuda.device(device if device.type == "cuda" else -1):
                output = call(*args, **kwargs)
            if rng_state is not None and not torch.equal(rng_state, generator.get_state()):
                self._not_recomputable.add(layer)
            return output

        return in_its_stage

    def _send_to_stage(self, chunk: ChunkForward, stage: int, inputs: Any) -> Any:
        """``inputs``, once Pipe has copied the activations among them to ``stage``."""
        tensors = [leaf for leaf in leaves(inputs) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]
        # Pipe would make a mask require a gradient if it went along with an activation.
        sent = list(dict.fromkeys([tensor for tensor in tensors if tensor.requires_grad] or tensors))
        source = self._devices[chunk.stage]  # Pipe copies their gradients back to this device
        arrived = chunk.send_to_stage(stage, tuple(t.to(source) for t in sent) or (torch.zeros(1, device=source),))
        copies = dict(zip(sent, arrived))
        return map_tensors(inputs, lambda tensor: copies.get(tensor, tensor))

    def _moved(self, values: Any, device: torch.device) -> Any:
        return map_tensors(values, lambda tensor: tensor.to(device) if tensor.device in self._devices else tensor)


def _thread_settings(device: torch.device) -> list[Any]:
    """This thread's grad mode, autocast and device, as functions that give contexts for another thread."""
    kind = device.type
    return [
        functools.partial(torch.inference_mode, torch.is_inference_mode_enabled()),
        functools.partial(torch.set_grad_enabled, torch.is_grad_enabled()),
        functools.partial(torch.autocast, kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)),
        functools.partial(torch.cuda.device, device if kind == "cuda" else -1),
    ]


def _stop_workers(pipeline: Any) -> None:
    """Pipe would do this when it is garbage-collected, which hangs at the interpreter's exit (0.4.13)."""
    join_workers(pipeline.in_queues, pipeline.out_queues)
    pipeline.in_queues, pipeline.out_queues = [], []
