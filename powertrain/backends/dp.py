"""``torch.nn.DataParallel``: one process, with a thread for each GPU."""

from __future__ import annotations

import contextlib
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
from powertrain.compute import devices
from powertrain.compute.merge_outputs import average_scalars, weight_of
from powertrain.distributed.batchnorm import batchnorm_layers
from powertrain.engines.engine import Engine
from powertrain.errors import UnsupportedError
from powertrain.seeding import preserved_generators

_CUTS_AGAIN = "DataParallel cuts each micro-batch again, so BatchNorm and dropout differ from other engines."


class _Replica(nn.Module):
    """DataParallel's threads inherit that autocast is on, but not its type."""

    def __init__(self, model: nn.Module, autocast: Callable[[], AbstractContextManager[Any]]) -> None:
        super().__init__()
        self.model, self.autocast = model, autocast

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self.autocast():
            return self.model(*args, **kwargs)


class _DataParallel(nn.DataParallel):
    """Gives back a loss that the model computes as one number, where torch gives one for each GPU."""

    @functools.cached_property
    def is_shifted(self) -> bool:
        return shifts_labels(self.module)

    def scatter(self, inputs: Any, kwargs: Any, device_ids: Any) -> Any:
        # Together: cut apart, a flag among the keywords also goes to the GPUs that a short batch leaves without rows.
        self.shares: Any = tuple(zip(*scatter((inputs, kwargs), device_ids)))
        return self.shares

    def replicate(self, module: Any, device_ids: Any) -> Any:
        # Torch's copy for a lone GPU, which a batch of one sample gets, fails in backward on a sparse gradient.
        if len(device_ids) == 1 and any(getattr(layer, "sparse", None) is True for layer in module.modules()):
            return [module]
        return super().replicate(module, device_ids)

    def gather(self, outputs: Any, output_device: Any) -> Any:
        shares, self.shares = self.shares, None
        scalars = [leaf for leaf in leaves(outputs[0]) if isinstance(leaf, torch.Tensor) and leaf.ndim == 0]
        if not scalars:
            return super().gather(outputs, output_device)
        weights = [weight_of(args, kwargs, self.is_shifted) for args, kwargs in zip(*shares)]
        means = iter(average_scalars(outputs, weights, output_device))
        is_scalar = iter([leaf.ndim == 0 for leaf in leaves(outputs[0]) if isinstance(leaf, torch.Tensor)])
        whole = super().gather([map_tensors(output, torch.atleast_1d) for output in outputs], output_device)
        return map_tensors(whole, lambda tensor: next(means) if next(is_scalar) else tensor)


class DataParallelEngine(Engine):
    """``nproc`` counts the GPUs to use."""

    def __init__(self, name: str | None = None, **options: Any) -> None:
        super().__init__(name, **options)
        self.gpus: list[int] = []
        if self.device.type == "cuda":
            first, visible = self.device.index or 0, torch.cuda.device_count()
            self.device = torch.device("cuda", first)
            self.gpus = list(range(first, first + (self.options.nproc or visible - first)))
            self.uses_nproc = True
            if self.gpus[-1] >= visible:
                raise UnsupportedError(f"nproc={self.options.nproc}, and {visible} GPUs are visible. Lower it.")
        self.zeroes_unused = len(self.gpus) > 1  # all weights are copied in one node of the graph
        if len(self.gpus) > 1:
            self.differing_layers = {"dropout", "BatchNorm"}
        if len(self.gpus) > 1 and (self.options.sync_bn or self.options.compile):
            raise UnsupportedError(
                f"The engine {self.name!r} cannot serve sync_bn or compile on several GPUs: its threads share "
                "no statistics, and it copies the model at each call. Use --engine=ddp."
            )

    def _choose_device(self) -> torch.device:
        return devices.choose_device(self.options.device, ("cuda", "cpu"))

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        with super()._on_device(), contextlib.ExitStack() as stack:
            for gpu in self.gpus[1:]:
                stack.enter_context(preserved_generators(torch.device("cuda", gpu)))
            yield

    def notes(self) -> list[str]:
        if len(self.gpus) > 1:
            note = _CUTS_AGAIN
        else:
            note = f"DataParallel uses one device here ({self.device}). --engine=ddp runs several processes."
        return [*super().notes(), note]

    def differences(self, draws_in_forward: bool) -> list[str]:
        is_noticed = draws_in_forward or batchnorm_layers(self.work.module)
        own = [f"{_CUTS_AGAIN} Use ddp."] if is_noticed and len(self.gpus) > 1 else []
        return super().differences(draws_in_forward) + own

    def seed(self, seed: int) -> None:
        super().seed(seed)
        for offset, gpu in enumerate(self.gpus[1:], 1):
            torch.cuda.default_generators[gpu].manual_seed(seed + offset)

    def _place(self) -> None:
        super()._place()
        if not self.gpus and torch.accelerator.is_available():  # DataParallel would move the model there
            return
        for model in self.work.called_models():
            self._undo.enter_context(routed(model, functools.partial(self._parallel_call, model)))

    def _parallel_call(self, model: nn.Module, call: Call) -> Call:
        parallel = _DataParallel(_Replica(model, self.autocast), self.gpus or None)
        # Replicas copy the model's attributes, so they must not find this route in them.
        inner = None if len(self.gpus) > 1 else lambda _: call
        owner = threading.get_ident()

        def parallel_call(*args: Any, **kwargs: Any) -> Any:
            if self.micro_batch is None or threading.get_ident() != owner:
                return call(*args, **kwargs)
            with routed(model, inner):
                return parallel(*args, **kwargs)

        return parallel_call
