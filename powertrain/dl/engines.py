"""Catalyst's engine classes, each of which builds the matching engine of ours, and its engines' methods."""

from __future__ import annotations

import functools
import warnings
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from powertrain.compute.workload import Workload
from powertrain.engines import engine as base
from powertrain.engines.registry import get_engine
from powertrain.errors import ConfigError

_RENAMED = {
    "address": "master_addr",
    "port": "master_port",
    "workers_dist_rank": "dist_rank",
    "num_node_workers": "nproc",
    "init_scale": "initial_loss_scale",
}
_OPTION_GROUPS = ("process_group_kwargs", "ddp_kwargs", "scaler_kwargs", "apex_kwargs", "pipe_kwargs")


def half_precision(cpu: bool = False) -> str:
    """What ``fp16=True`` asks for. On a CPU, bf16 stands for it."""
    return "fp16" if torch.cuda.is_available() and not cpu else "amp"


def _options(given: dict[str, Any]) -> dict[str, Any]:
    """Catalyst's arguments as an engine's options."""
    given = {key: value for key, value in given.items() if value is not None}
    for group in _OPTION_GROUPS:
        given.update(given.pop(group, {}))
    options = {_RENAMED.get(key, key): value for key, value in given.items()}
    if options.pop("cpu", False):
        options["device"] = "cpu"
    mixed = options.pop("mixed_precision", "no")
    if options.pop("fp16", False) or mixed != "no":
        options["precision"] = mixed if mixed == "bf16" else half_precision(options.get("device") == "cpu")
    if "master_port" in options:
        options["master_port"] = int(options["master_port"])
    if hasattr(options.get("timeout"), "total_seconds"):
        options["timeout"] = options["timeout"].total_seconds()
    if options.get("master_addr", "localhost") in ("localhost", "127.0.0.1") and "world_size" in options:
        options.setdefault("nproc", options["world_size"])
    if config := options.pop("deepspeed_kwargs", {}).get("config"):
        options["config"] = config
    options.pop("train_batch_size", None)  # the loader's batch size counts
    return options


class Engine:
    """Calling this, or one of its subclasses, gives a ``pt.Engine``."""

    _name: ClassVar[str] = "de"
    _implied: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls) -> None:
        if cls.__module__ != __name__:
            raise ConfigError(f"{cls.__name__} cannot subclass one of Catalyst's engines. Subclass powertrain.Engine.")

    def __new__(cls, device: Any = None, **given: Any) -> Any:
        options = _options({**cls._implied, **given, **({} if device is None else {"device": device})})
        name = cls._name
        if name == "ds-ddp" and isinstance(options.get("config"), dict):
            stage = options["config"].get("zero_optimization", {}).get("stage")
            name = f"ds-zero{stage}" if stage else name
        if cls._implied.get("precision") == "amp":
            options["precision"] = half_precision(str(options.get("device")) == "cpu")
        if cls is GPUEngine and not torch.cuda.is_available():
            warnings.warn("GPUEngine finds no CUDA device, and takes the best that there is.", stacklevel=2)
        return get_engine(name, **options)


def _named(title: str, name: str, **implied: Any) -> type[Engine]:
    return type(title, (Engine,), {"_name": name, "_implied": implied, "__module__": __name__})


CPUEngine = _named("CPUEngine", "de", device="cpu")
GPUEngine = _named("GPUEngine", "de")
DataParallelEngine = _named("DataParallelEngine", "dp")
DistributedDataParallelEngine = _named("DistributedDataParallelEngine", "ddp")
DistributedXLAEngine = _named("DistributedXLAEngine", "xla-ddp")

# Those of 21.12.
IEngine = Engine
DeviceEngine = _named("DeviceEngine", "de")
AMPEngine = _named("AMPEngine", "amp", precision="amp")
DataParallelAMPEngine = _named("DataParallelAMPEngine", "amp-dp", precision="amp")
DistributedDataParallelAMPEngine = _named("DistributedDataParallelAMPEngine", "amp-ddp", precision="amp")
APEXEngine = _named("APEXEngine", "apex")
DataParallelAPEXEngine = DataParallelApexEngine = _named("DataParallelAPEXEngine", "apex-dp")
DistributedDataParallelAPEXEngine = _named("DistributedDataParallelAPEXEngine", "apex-ddp")
DistributedDataParallelApexEngine = DistributedDataParallelAPEXEngine
DistributedDataParallelDeepSpeedEngine = _named("DistributedDataParallelDeepSpeedEngine", "ds-ddp")
PipelineParallelFairScaleEngine = _named("PipelineParallelFairScaleEngine", "fs-pp")
SharedDataParallelFairScaleEngine = _named("SharedDataParallelFairScaleEngine", "fs-ddp")
SharedDataParallelFairScaleAMPEngine = _named("SharedDataParallelFairScaleAMPEngine", "fs-ddp-amp", precision="amp")
FullySharedDataParallelFairScaleEngine = _named("FullySharedDataParallelFairScaleEngine", "fs-fddp")
XLAEngine = _named("XLAEngine", "xla")


def get_available_engine(cpu: bool = False, fp16: bool = False, ddp: bool = False) -> base.Engine:
    """The engine for the flags of Catalyst's ``train``."""
    name = "de"
    if ddp:
        name = "ddp"
    elif torch.cuda.device_count() > 1 and not cpu:
        name = "dp"
    return get_engine(name, **_options({"cpu": cpu, "fp16": fp16}))


if TYPE_CHECKING:
    _Mixin = base.Engine
else:
    _Mixin = object  # so that it comes before any engine, the plain one too


class _CatalystMethods(_Mixin):
    """The methods of Catalyst's engines, mixed into the engine of a Catalyst runner."""

    is_in_backward = False

    process_index = property(lambda self: self.rank)
    local_process_index = property(lambda self: self.local_rank)
    num_processes = property(lambda self: self.world_size)
    is_main_process = is_master_process = property(lambda self: self.rank == 0)
    is_local_main_process = property(lambda self: self.local_rank == 0)
    is_worker_process = property(lambda self: self.rank > 0)
    is_ddp = property(lambda self: self.world_size > 1)
    use_fp16 = property(lambda self: self.precision != "fp32")

    def __reduce__(self) -> tuple[Any, ...]:
        build, (kind, *rest) = super().__reduce__()
        return build, (kind.__bases__[1], *rest)

    def prepare(self, *objects: Any) -> Any:
        """The runner has prepared the user's objects already."""
        if isinstance(objects[0], Workload):
            return super().prepare(*objects)
        return objects[0] if len(objects) == 1 else objects

    def zero_grad(self, loss: Any = None, model: Any = None, optimizer: Any = None) -> None:
        if model is None:
            super().zero_grad()
        else:
            model.zero_grad()

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        self.is_in_backward = True
        try:
            super().backward(loss, **options)
        finally:
            self.is_in_backward = False

    def backward_loss(self, loss: torch.Tensor, model: Any = None, optimizer: Any = None) -> None:
        self.backward(loss)

    def optimizer_step(self, loss: Any, model: Any, optimizer: Any) -> None:
        optimizer.step()

    def wait_for_everyone(self) -> None:
        self.barrier()

    def unwrap_model(self, model: Any) -> Any:
        return model

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """They are unscaled after each backward."""

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> torch.Tensor:
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    def save(self, value: Any, path: Any) -> None:
        if self.rank == 0:
            torch.save(value, path)

    def print(self, *values: Any, **options: Any) -> None:
        if self.rank == 0:
            print(*values, **options)

    def sync_device(self, value: Any) -> Any:
        return self.to_device(value)

    def sync_tensor(self, tensor: torch.Tensor, mode: str) -> torch.Tensor:
        return self.gather(tensor) if mode == "all" else self.reduce(tensor, mode)  # type: ignore[arg-type]

    def mean_reduce_ddp_metrics(self, metrics: dict[str, Any]) -> dict[str, Any]:
        return {name: self.reduce(value) for name, value in metrics.items()}

    sync_metrics = mean_reduce_ddp_metrics


@functools.cache
def _with_methods(kind: type) -> type:
    return type(kind.__name__, (_CatalystMethods, kind), {"__module__": kind.__module__})


def with_catalyst_methods(engine: base.Engine) -> base.Engine:
    """Give this very engine Catalyst's methods.

    A script may keep the engine that it passes to a runner, and call ``backward`` or ``is_main_process`` on it. A
    copy would never be prepared, and a wrapper would leave that reference without the methods.
    """
    if not isinstance(engine, _CatalystMethods):
        kind: Any = type(engine)
        engine.__class__ = _with_methods(kind)
    return engine
