"""Chooses a device, and does the few things that differ between kinds of device."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from powertrain.batches import leaves, map_tensors
from powertrain.errors import ConfigError, UnsupportedError
from powertrain.seeding import has_own_generator


def accelerator() -> str | None:
    """The kind of accelerator that torch finds on this machine, such as "cuda", "xpu" or "mps"."""
    found = torch.accelerator.current_accelerator(check_available=True)
    return None if found is None or found.type == "xla" else found.type  # XLA has engines of its own


def all_device_types() -> tuple[str, ...]:
    """The kinds of device that torch supports by itself or through a plug-in, the best first."""
    return tuple(dict.fromkeys(filter(None, [accelerator(), "cuda", "xpu", "mps", "cpu"])))


def is_discrete(device: torch.device) -> bool:
    """Whether it is like a CUDA GPU: one of several, with streams and memory of its own."""
    return device.type not in ("cpu", "mps", "xla", "meta")


def count(device: torch.device) -> int:
    """How many discrete devices of this kind are visible."""
    return torch.get_device_module(device).device_count() if is_discrete(device) else 0


@functools.cache
def has_float64(device: torch.device) -> bool:
    """False for MPS and some of Intel's GPUs. Torch 2.9 has no way to ask, so this tries it."""
    try:
        torch.ones(1, device=device).double().add(1)
    except (TypeError, RuntimeError):
        return False
    return True


def choose_device(wanted: str | torch.device | None, kinds: tuple[str, ...] | None = None) -> torch.device:
    """Check or choose a device.

    Args:
        wanted: The option ``device``.
        kinds: The device types that the engine supports, best first. By default, all.

    Returns:
        The device wanted; or with None, the first of ``kinds`` that this machine has.
    """
    kinds = kinds or all_device_types()
    if wanted is None:
        return torch.device(next(kind for kind in kinds if torch.get_device_module(kind).is_available()))
    try:
        device = torch.device(wanted)
    except RuntimeError:
        raise ConfigError(f"Unknown device {wanted!r}. Use one of {', '.join(kinds)}.") from None
    if device.type not in kinds:
        raise UnsupportedError(f"This engine runs on {', '.join(kinds)}, not on {device.type}.")
    module = torch.get_device_module(device.type)
    visible = module.device_count() if module.is_available() else 0
    if (device.index or 0) >= visible:
        raise UnsupportedError(
            f"The device {device} was asked for, and torch {torch.__version__} sees {visible} of that kind. "
            "Check the driver and torch's build, or use device='cpu'."
        )
    return device


def pin(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in pinned memory."""
    if not tensor.is_cpu or tensor.layout != torch.strided:
        return tensor
    return _without_gaps(tensor).pin_memory()


def has_pinned(batch: Any) -> bool:
    """Whether a tensor of the batch is in pinned memory."""
    tensors = (leaf for leaf in leaves(batch) if isinstance(leaf, torch.Tensor))
    return any(tensor.is_cpu and tensor.layout == torch.strided and tensor.is_pinned() for tensor in tensors)


def _without_gaps(tensor: torch.Tensor) -> torch.Tensor:
    """Torch pins all that a view spans, such as the whole corpus of ``corpus[:, i:j]``, and refuses an expanded one."""
    outermost_first = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor if tensor.permute(outermost_first).is_contiguous() else tensor.contiguous()


def move_batch(batch: Any, device: torch.device) -> Any:
    """Copy a batch to the device; to a GPU from pinned memory, without waiting for the copy."""

    def move(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value.to(device)
        if is_discrete(device):
            return pin(value).to(device, non_blocking=True)
        if device.type == "mps" and value.dtype == torch.float64:  # MPS lacks it, and Python's floats become it
            value = value.float()
        return value.to(device)

    return map_tensors(batch, move, methods=("to",))


@functools.cache
def _copying_stream(device: torch.device) -> torch.Stream:
    return torch.get_device_module(device).Stream(device)


def move_on_side_stream(batch: Any, device: torch.device) -> Callable[[], Any]:
    """Start to copy a batch on a side stream, so that the copy overlaps with the step in progress.

    Returns:
        A function that makes the current stream wait for the copy, and returns the batch.
    """
    movable = [leaf for leaf in leaves(batch) if hasattr(leaf, "to")]
    if not all(isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided for leaf in movable):
        return lambda: batch  # we could not call record_stream on what such an object holds
    module = torch.get_device_module(device)
    copying = _copying_stream(device)
    if not all(tensor.is_cpu for tensor in movable):  # the computing stream may still be writing it
        copying.wait_stream(module.current_stream(device))
    with module.stream(copying):
        moved = move_batch(batch, device)

    def wait() -> Any:
        computing = module.current_stream(device)
        computing.wait_stream(copying)
        for leaf in leaves(moved):
            if isinstance(leaf, torch.Tensor) and not leaf.is_cpu:
                leaf.record_stream(computing)  # or its memory could go to the next copy while it is being read
        return moved

    return wait


def generator_of(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def seed_device(device: torch.device, seed: int) -> None:
    """Seed the generator of the accelerator that is in use."""
    if has_own_generator(device):
        torch.get_device_module(device).manual_seed(seed)


def has_used_rng_since(device: torch.device, seed: int) -> bool:
    """Whether the accelerator has drawn a random number since ``seed_device``. It is left freshly seeded."""
    if not has_own_generator(device):
        return False
    module = torch.get_device_module(device)
    state = module.get_rng_state(device)
    seed_device(device, seed)
    return not torch.equal(state, module.get_rng_state(device))


@contextlib.contextmanager
def cudnn_settings(**wanted: bool | None) -> Iterator[None]:
    """A context with these attributes of ``torch.backends.cudnn``. None leaves one as it is."""
    before = {name: getattr(torch.backends.cudnn, name) for name, value in wanted.items() if value is not None}
    for name in before:
        setattr(torch.backends.cudnn, name, wanted[name])
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(torch.backends.cudnn, name, value)


def peak_memory(device: torch.device) -> int | None:
    """The most bytes in use so far: by tensors on a GPU, else by this whole process."""
    if is_discrete(device):
        return torch.get_device_module(device).max_memory_allocated(device)
    if sys.platform == "linux":  # getrusage would count the peak of the parent as well
        found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
        return int(found[1]) * 1024 if found else None
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return None
