"""``torch.nn.DataParallel``: one process, with a thread for each GPU."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import scatter

from powertrain.batches import leaves, map_tensors, shifts_labels
from powertrain.compat.module_calls import Call, routed
from powertrain.compute.merge_outputs import average_scalars, loss_weight_of
from powertrain.distributed.batchnorm import batchnorm_layers
from powertrain.errors import UnsupportedError
from powertrain.seeding import preserved_generators
from powertrain.strategy import Capabilities, Context, Runtime, Strategy

_SPLITS_AGAIN = "DataParallel splits each micro-batch again, so BatchNorm and dropout differ from other engines."
_LOSES_ATTRIBUTES = "It runs copies of the model, so an attribute that a forward sets is lost."


class DataParallelRuntime(Runtime):
    """One process that drives several GPUs. The option ``nproc`` counts them.

    Attributes:
        gpus: Their indexes, from that of ``device`` on. There are none on a CPU.
    """

    def __init__(self, name: str, options: Any, device_types: tuple[str, ...] | None) -> None:
        super().__init__(name, options, device_types)
        self.gpus: list[int] = []
        if self.device.type != "cuda":
            return
        first = self.device.index or 0
        visible = torch.cuda.device_count()
        self.device = torch.device("cuda", first)
        self.gpus = list(range(first, first + (options.nproc or visible - first)))
        self.uses_nproc = True
        if self.gpus[-1] >= visible:
            raise UnsupportedError(f"nproc={options.nproc}, and {visible} GPUs are visible. Lower it.")

    @property
    def device_count(self) -> int:
        return len(self.gpus) or 1

    @contextlib.contextmanager
    def on_device(self) -> Iterator[None]:
        with super().on_device(), contextlib.ExitStack() as stack:
            for gpu in self.gpus[1:]:
                stack.enter_context(preserved_generators(torch.device("cuda", gpu)))
            yield

    def seed(self, seed: int) -> None:
        super().seed(seed)
        for offset, gpu in enumerate(self.gpus[1:], 1):
            torch.cuda.default_generators[gpu].manual_seed(seed + offset)

    def notes(self) -> list[str]:
        if len(self.gpus) > 1:
            return [f"{_SPLITS_AGAIN} {_LOSES_ATTRIBUTES} --engine=ddp has neither limit."]
        return [f"DataParallel uses one device here ({self.device}). --engine=ddp runs several processes."]


class DataParallel(Strategy):
    Runtime = DataParallelRuntime
    capabilities = Capabilities(device_types=("cuda", "cpu"))

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.capabilities = capabilities_under_data_parallel(self.capabilities, context)

    def setup(self) -> None:
        super().setup()
        call_through_data_parallel(self.context)


def capabilities_under_data_parallel(capabilities: Capabilities, context: Context) -> Capabilities:
    """``capabilities`` as they are on the runtime's GPUs. It refuses the options that several GPUs rule out."""
    if len(context.runtime.gpus) <= 1:
        return capabilities
    if context.options.sync_bn or context.options.compile:
        raise UnsupportedError(
            f"The engine {context.name!r} cannot serve sync_bn or compile on several GPUs: its threads share "
            "no statistics, and it copies the model at each call. Use --engine=ddp."
        )
    # One autograd node replicates all weights, so backward gives each of them a gradient.
    return dataclasses.replace(capabilities, zeroes_unused=True, differing_layers={"dropout", "BatchNorm"})


def call_through_data_parallel(context: Context) -> None:
    """Until the engine closes, have each call of the model within a micro-batch go through ``nn.DataParallel``."""
    gpus, placement = context.runtime.gpus, context.placement
    if not gpus and torch.accelerator.is_available():  # DataParallel would move the model there
        return
    for model in context.workload.called_models():
        context.cleanup.enter_context(routed(model, functools.partial(_parallel_call, context, model)))
    if len(gpus) > 1:
        has_batchnorm = batchnorm_layers(context.workload.module)
        differences = placement.differences if has_batchnorm else placement.dropout_differences
        differences.append(f"{_SPLITS_AGAIN} Use ddp.")


def _parallel_call(context: Context, model: nn.Module, call: Call) -> Call:
    gpus = context.runtime.gpus
    parallel = _DataParallel(_Autocast(model, context.autocast), gpus or None)
    # Replicas copy the model's attributes, so they must not find this wrapper among them.
    inner = None if len(gpus) > 1 else lambda _: call
    main_thread = threading.get_ident()

    def parallel_call(*args: Any, **kwargs: Any) -> Any:
        if context.micro_batch is None or threading.get_ident() != main_thread:
            return call(*args, **kwargs)
        with routed(model, inner):
            return parallel(*args, **kwargs)

    return parallel_call


class _Autocast(nn.Module):
    """Enters autocast again in each replica: DataParallel's threads inherit that it is on, but not its dtype."""

    def __init__(self, model: nn.Module, autocast: Callable[[], AbstractContextManager[Any]]) -> None:
        super().__init__()
        self.model = model
        self.autocast = autocast

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self.autocast():
            return self.model(*args, **kwargs)


class _DataParallel(nn.DataParallel):
    """Returns a loss that the model computes as one weighted mean, where torch returns one for each GPU."""

    _scattered: Any = None  # the replicas' arguments and keywords, from scatter until gather

    @functools.cached_property
    def _shifts_labels(self) -> bool:
        return shifts_labels(self.module)

    def scatter(self, inputs: Any, kwargs: Any, device_ids: Any) -> Any:
        # If the keywords were scattered separately, a flag would also start the GPUs that get no rows of a short batch.
        self._scattered = tuple(zip(*scatter((inputs, kwargs), device_ids)))
        return self._scattered

    def replicate(self, module: Any, device_ids: Any) -> Any:
        # A batch of one sample goes to one GPU, and torch's replica for that fails in backward on a sparse gradient.
        if len(device_ids) == 1 and any(getattr(layer, "sparse", None) is True for layer in module.modules()):
            return [module]
        return super().replicate(module, device_ids)

    def gather(self, outputs: Any, output_device: Any) -> Any:
        scattered, self._scattered = self._scattered, None
        are_scalars = [leaf.ndim == 0 for leaf in leaves(outputs[0]) if isinstance(leaf, torch.Tensor)]
        if not any(are_scalars):
            return super().gather(outputs, output_device)
        weights = [loss_weight_of(args, kwargs, self._shifts_labels) for args, kwargs in zip(*scattered)]
        means = iter(average_scalars(outputs, weights, output_device))
        is_scalar = iter(are_scalars)
        gathered = super().gather([map_tensors(output, torch.atleast_1d) for output in outputs], output_device)
        return map_tensors(gathered, lambda tensor: next(means) if next(is_scalar) else tensor)
