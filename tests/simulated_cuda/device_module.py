"""What ``torch.cuda`` and ``torch.sim`` have in common, on the accelerator interface that native/ serves.

It calls the bindings behind ``torch.accelerator``, whose Python functions would call back into the device's module.
"""

import dataclasses
from typing import Any

import torch
from torch import _C

Device = torch.device | str | int | None

_SYNC_DEBUG_MODES = ["default", "warn", "error"]


def shared_names() -> dict[str, Any]:
    """What both modules get."""
    members = [
        Event,
        Stream,
        current_device,
        current_stream,
        default_stream,
        device_count,
        get_device_properties,
        get_sync_debug_mode,
        is_available,
        is_bf16_supported,
        is_current_stream_capturing,
        mem_get_info,
        set_stream,
        set_sync_debug_mode,
        synchronize,
    ]
    return {member.__name__: member for member in members} | {
        "_initialized": True,
        "_exchange_device": exchange_device,
        "_maybe_exchange_device": exchange_device,
        "_sleep": sleep,
        "default_generators": tuple(torch.ops.simulated.default_generator(index) for index in range(device_count())),
    }


def device_type() -> str:
    return _C._accelerator_getAccelerator().type


def is_available() -> bool:
    return True


def device_count() -> int:
    return torch.ops.simulated.device_count()


def current_device() -> int:
    return _C._accelerator_getDeviceIndex()


def index_of(device: Device) -> int:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return current_device() if index is None else index


def exchange_device(index: int) -> int:
    """Make a device the current one, and return the one before. A negative index does nothing."""
    return -1 if index < 0 else _C._accelerator_exchangeDevice(index)


@dataclasses.dataclass(frozen=True)
class DeviceProperties:
    name: str
    total_memory: int
    major: int = 8  # the first with bf16
    minor: int = 0
    multi_processor_count: int = 1
    is_integrated: bool = False


def get_device_properties(device: Device = None) -> DeviceProperties:
    _, total = mem_get_info(device)
    return DeviceProperties("Simulated CUDA" if device_type() == "cuda" else "Simulated accelerator", total)


def mem_get_info(device: Device = None) -> tuple[int, int]:
    return _C._accelerator_getMemoryInfo(index_of(device))


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        return torch.Event(device_type(), enable_timing=enable_timing)  # elapsed_time refuses a subclass


class Stream(torch.Stream):
    def __new__(cls, device: Device = None, priority: int = 0, **identity: int):
        if identity:  # of a stream that exists
            return super().__new__(cls, **identity)
        return super().__new__(cls, device=torch.device(device_type(), index_of(device)))

    def record_event(self, event: torch.Event | None = None) -> torch.Event:
        if event is None:
            event = Event()
        event.record(self)
        return event


def current_stream(device: Device = None) -> Stream:
    stream = _C._accelerator_getStream(index_of(device))
    return Stream(stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type)


def default_stream(device: Device = None) -> Stream:
    stream = _C._accelerator_getStream(index_of(device))
    return Stream(stream_id=0, device_index=stream.device_index, device_type=stream.device_type)


def set_stream(stream: torch.Stream | None) -> None:
    if stream is not None:
        _C._accelerator_setStream(stream)


def is_current_stream_capturing() -> bool:
    return False


def synchronize(device: Device = None) -> None:
    _C._accelerator_synchronizeDevice(index_of(device))


def sleep(cycles: int) -> None:
    """It takes no time. The stream is busy until the host has waited for it, or has asked once."""
    torch.ops.simulated.sleep()


def get_sync_debug_mode() -> int:
    return torch.ops.simulated.get_sync_debug_mode()


def set_sync_debug_mode(mode: int | str) -> None:
    torch.ops.simulated.set_sync_debug_mode(_SYNC_DEBUG_MODES.index(mode) if isinstance(mode, str) else mode)
