"""The kind "sim": an accelerator that is not CUDA, as XPU is, with ``torch.sim`` and the collective backend simccl."""

import contextlib
import types
from collections.abc import Iterator

import torch
import torch.distributed as dist

from simulated_cuda import autocast, collectives, device_module, kernels
from simulated_cuda.device_module import Device, index_of


def install() -> None:
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", _build_module())
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    kernels.install("PrivateUse1")
    autocast.install()
    collectives.install("PrivateUse1")
    dist.Backend.register_backend("simccl", collectives.ProcessGroupNCCL, devices=["sim"])


def _build_module() -> types.ModuleType:
    module = types.ModuleType("torch.sim")
    vars(module).update(
        device_module.shared_names(),
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        get_device_name=get_device_name,
        set_device=set_device,
        device=device,
        stream=stream,
        manual_seed=manual_seed,
        manual_seed_all=manual_seed_all,
        initial_seed=initial_seed,
        get_rng_state=get_rng_state,
        set_rng_state=set_rng_state,
        empty_cache=torch.accelerator.empty_cache,
        memory_stats=torch.accelerator.memory_stats,
        memory_allocated=torch.accelerator.memory_allocated,
        memory_reserved=torch.accelerator.memory_reserved,
        max_memory_allocated=torch.accelerator.max_memory_allocated,
        max_memory_reserved=torch.accelerator.max_memory_reserved,
        reset_peak_memory_stats=torch.accelerator.reset_peak_memory_stats,
    )
    return module


def get_device_name(device: Device = None) -> str:
    return device_module.get_device_properties(device).name


def set_device(device: Device) -> None:
    device_module.exchange_device(index_of(device))


@contextlib.contextmanager
def device(device: Device) -> Iterator[None]:
    before = device_module.exchange_device(index_of(device))
    try:
        yield
    finally:
        device_module.exchange_device(before)


@contextlib.contextmanager
def stream(stream: torch.Stream | None) -> Iterator[None]:
    if stream is None:
        yield
        return
    with device(stream.device):
        before = device_module.current_stream()
        device_module.set_stream(stream)
        try:
            yield
        finally:
            device_module.set_stream(before)


def _generator(device: Device = None) -> torch.Generator:
    return torch.sim.default_generators[index_of(device)]


def manual_seed(seed: int) -> None:
    _generator().manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    for generator in torch.sim.default_generators:
        generator.manual_seed(seed)


def initial_seed() -> int:
    return _generator().initial_seed()


def get_rng_state(device: Device = None) -> torch.Tensor:
    return _generator(device).get_state()


def set_rng_state(state: torch.Tensor, device: Device = None) -> None:
    _generator(device).set_state(state)
