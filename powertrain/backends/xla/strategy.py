"""torch-xla: one XLA device, or all of a host's through SPMD."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar, TypeVar
from unittest import mock

import torch

from powertrain.backends.single import SingleDeviceEngine
from powertrain.backends.xla.workarounds import AsOnOtherDevices, device_module, move_in_place
from powertrain.batches import leaves, map_tensors
from powertrain.compat.module_calls import Call, routed
from powertrain.compute import devices
from powertrain.compute.gradients import is_in_backward
from powertrain.compute.workload import Forward, Loss, MicroBatch, Workload
from powertrain.distributed.launcher.spawn import spawn_one
from powertrain.engine_options import EngineOptions
from powertrain.engines.engine import Engine
from powertrain.errors import UnsupportedError

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class XLAOptions(EngineOptions):
    host_dropout: bool = False  # draw its masks as a run on the CPU does, which is slow
    cache_dir: str | os.PathLike | None = None  # keeps compiled programs between runs


@functools.cache
def _import_library() -> Any:
    with mock.patch.object(logging.root, "handlers", list(logging.root.handlers)):  # its import adds one
        import torch_xla
        import torch_xla.distributed.spmd
    return torch_xla


def _product_precision() -> str:
    """XLA's name for torch's setting. Left to itself, a TPU rounds the factors of an fp32 product to bf16."""
    try:
        return {"highest": "highest", "high": "high", "medium": "default"}[torch.get_float32_matmul_precision()]
    except RuntimeError:  # torch refuses to tell once TF32 is on through its newer switches
        return "high"


def _holds_tpu() -> bool:
    xla = sys.modules.get("torch_xla")
    return xla is not None and xla._XLAC._xla_runtime_is_initialized() and xla.runtime.device_type() == "TPU"


def _set_fused(optimizer: torch.optim.Optimizer, groups: list[int], is_fused: bool) -> None:
    for number in groups:
        optimizer.param_groups[number]["fused"] = is_fused
    optimizer.load_state_dict(optimizer.state_dict())  # takes the counts of steps to where the kernel wants them


class _XLA(Engine):
    """It runs in a process of its own, unless this one uses XLA already: a TPU belongs to one at a time."""

    Options = XLAOptions
    options: XLAOptions
    refusals: Mapping[str, str] = {
        "sparse gradients": "XLA has no sparse tensors. Use --engine=de or ddp.",
        "lazy layers": "they have no values to move to XLA. Call the model once on a sample when you build it.",
    }
    conformance_options: ClassVar[dict[str, Any]] = {"host_dropout": True}

    def __init__(self, name: str | None = None, **options: Any) -> None:
        super().__init__(name, **options)
        if self.options.compile:
            raise UnsupportedError(f"The engine {self.name!r} compiles every step already. Unset compile.")

    def _choose_device(self) -> torch.device:
        if str(self.options.device or "xla") not in ("xla", "cpu"):
            raise UnsupportedError(
                f"The engine {self.name!r} runs on XLA's own device, not on {self.options.device}. "
                "PJRT_DEVICE chooses its kind, and device='cpu' means PJRT_DEVICE=CPU."
            )
        return torch.device("xla", 0)

    @property
    def spawns(self) -> bool:
        """Autograd serves only the devices that it knew at its first backward, so a late import would fail."""
        return "torch_xla" not in sys.modules

    def launch(self, job: Callable[[], T]) -> T:
        if self.spawns:
            self._refuse_to_join()
            if _holds_tpu() and str(self.options.device) != "cpu":
                raise UnsupportedError(
                    f"The engine {self.name!r} needs the TPU for a process of its own, and this one holds it. "
                    "Start afresh, and call torch_xla.runtime.use_spmd() before any other use of XLA."
                )
            return spawn_one(functools.partial(self._launch_in_child, job))
        return super().launch(job)

    def _launch_in_child(self, job: Callable[[], T]) -> T:
        self._start_in_child()
        return self.launch(job)

    def _start_in_child(self) -> None:
        if str(self.options.device) == "cpu":
            os.environ["PJRT_DEVICE"] = "CPU"
        self._start_runtime()

    def _start_runtime(self) -> None:
        self._xla = _import_library()
        own = self._xla._XLAC._xla_get_mat_mul_precision()
        self._products = _product_precision() if own == "default" else own
        if self.options.cache_dir and not self._xla._XLAC._xla_computation_cache_is_initialized():
            # A program's key leaves out the precision of its products (2.9).
            self._xla.runtime.initialize_cache(os.path.join(os.path.expanduser(self.options.cache_dir), self._products))

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        self._start_runtime()
        self.device = self._xla.device()
        if (hosts := self._xla.runtime.process_count()) > 1:
            raise UnsupportedError(f"The engine {self.name!r} runs on one host, and this TPU slice has {hosts}.")
        module = getattr(torch, "xla", None) or device_module(self._xla.core.xla_model)
        with super()._on_device(), mock.patch.object(torch, "xla", module, create=True), contextlib.ExitStack() as undo:
            bindings = self._xla._XLAC  # the public setter warns at each call
            undo.callback(bindings._xla_set_mat_mul_precision, bindings._xla_get_mat_mul_precision())
            bindings._xla_set_mat_mul_precision(self._products)
            yield

    def notes(self) -> list[str]:
        notes = super().notes()
        if self._xla.runtime.device_type() == "TPU" and self.precision == "fp32" and self._products == "highest":
            notes.append("A product in fp32 takes a TPU six passes. With precision='bf16' it takes one.")
        return notes

    def _runs_on(self, count: int) -> str:
        kind = self._xla.runtime.device_type()
        return f"XLA runs on {count} {kind} device{'s' * (count > 1)}, and compiles again for each new shape of batch."

    def differences(self, draws_in_forward: bool) -> list[str]:
        words = (
            "XLA draws dropout from a generator of its own. The option host_dropout mends that, but for attention's."
        )
        return [words] if draws_in_forward else []

    def prepare(self, work: Workload) -> None:
        models: list[Any] = [model for model in work.module.modules() if getattr(model, "use_kernels", None) is True]
        for model in (model for model in models if hasattr(model, "reset_kernels")):
            model.reset_kernels()  # transformers 5 would look for hub kernels at each train(), and fail on this device
        for optimizer in work.optimizers.values():  # XLA fuses by itself, and torch's kernel refuses its tensors
            if fused := [number for number, group in enumerate(optimizer.param_groups) if group.get("fused")]:
                _set_fused(optimizer, fused, False)
                self._undo.callback(_set_fused, optimizer, fused, True)
        super().prepare(work)
        for block in self._recomputation.blocks if self._recomputation else ():
            self._undo.enter_context(routed(block, self._kept_apart))

    def _kept_apart(self, call: Call) -> Call:
        """XLA would merge a block's second run with its first, and so keep the activations after all."""

        def behind_barrier(*args: Any, **kwargs: Any) -> Any:
            if is_in_backward():
                inputs = [leaf for leaf in leaves([args, kwargs]) if getattr(leaf, "is_xla", False)]
                if inputs:
                    self._xla.core.xla_model.optimization_barrier_(inputs)
            return call(*args, **kwargs)

        return behind_barrier

    def _move(self, device: torch.device) -> None:
        self._xla.sync()
        move_in_place(self.work.module, device)
        self.work.move_optimizer_state()

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self._xla.manual_seed(seed)

    def _forward(self, micro_batch: MicroBatch, forward: Forward) -> dict[str, Loss]:
        with AsOnOtherDevices(self.options.host_dropout):
            return forward(micro_batch)

    def _recomputing(self) -> AbstractContextManager[Any]:
        return AsOnOtherDevices(self.options.host_dropout)

    def _run_micro_batch(self, micro_batch: MicroBatch, forward: Forward) -> None:
        super()._run_micro_batch(micro_batch, forward)
        self._xla.sync()  # else the read of the step's numbers would run the micro-batch, and the update again

    def update(self, closure: Callable[[str], torch.Tensor] | None = None) -> None:
        super().update(closure)
        self._xla.sync()

    def peak_memory(self) -> int | None:
        if self._xla.runtime.device_type() != "TPU":
            return devices.peak_memory(torch.device("cpu"))
        if self._xla.runtime.is_spmd():  # it has no figure for the chips, and the host's would pass for one (2.9)
            return None
        return self._xla.core.xla_model.get_memory_info(self.device)["peak_bytes_used"]


class XLAEngine(_XLA, SingleDeviceEngine):
    def notes(self) -> list[str]:
        return [*super().notes(), self._runs_on(1)]


class SPMDEngine(_XLA):
    """One process, which cuts each micro-batch across the devices. ``nproc`` counts them."""

    uses_nproc = True

    @property
    def spawns(self) -> bool:
        """SPMD holds for a whole process, so it gets one of its own unless it is on already."""
        return os.environ.get("XLA_USE_SPMD") != "1"

    def _start_in_child(self) -> None:
        os.environ["CPU_NUM_DEVICES"] = str(self.options.nproc or os.environ.get("CPU_NUM_DEVICES", 2))
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # else each compilation warns of XLA's own plans (2.9)
        super()._start_in_child()
        self._xla.runtime.use_spmd()

    def _place(self) -> None:
        count = self._xla.runtime.global_runtime_device_count()
        if self.options.nproc not in (None, count):
            raise UnsupportedError(f"SPMD uses all of XLA's {count} devices, and nproc={self.options.nproc}. Unset it.")
        self.mesh = self._xla.distributed.spmd.Mesh(list(range(count)), (count,), ("data",))
        super()._place()

    def notes(self) -> list[str]:
        return [*super().notes(), self._runs_on(len(self.mesh.device_ids))]

    def to_device(self, batch: Any) -> Any:
        def cut(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.ndim == 1 and not tensor.is_floating_point() and len(tensor) % self.mesh.size():
                return tensor  # XLA 2.9 aborts on a scatter by a row of indexes that it has to pad
            if self.micro_batch is not None and tensor.shape[:1] == (self.micro_batch.rows,) and self.mesh.size() > 1:
                self._xla.distributed.spmd.mark_sharding(tensor, self.mesh, ("data", *[None] * (tensor.ndim - 1)))
            return tensor

        return map_tensors(super().to_device(batch), cut)
