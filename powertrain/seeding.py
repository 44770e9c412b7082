"""Seeds that follow the data rather than the process, so that no random state needs saving."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from hashlib import blake2b
from typing import Any

import numpy as np
import torch

# This runs twice a step, so it goes past the Python wrapper of random.seed, with the same result.
_python: Any = random.seed.__self__  # type: ignore[attr-defined]
_seed_python = super(random.Random, _python).seed
_seed_torch = torch.default_generator.manual_seed
_seed_numpy = np.random.seed


def derive_seed(*position: int | str) -> int:
    """A 32-bit seed for a position in a run. Checkpoints rely on this function never changing."""
    return int.from_bytes(blake2b(repr(position).encode(), digest_size=4).digest(), "little")


def seed_host(seed: int) -> None:
    """Seed the global generators of torch on the CPU, NumPy and Python.

    ``torch.manual_seed`` would visit every kind of device as well, at a hundred times the cost.
    """
    _seed_torch(seed)
    _seed_numpy(seed)
    _seed_python(seed)
    _python.gauss_next = None


def next_random_numbers() -> tuple[float, ...]:
    """A sample from each CPU generator, which tells its state. Normal ones too, as some generators cache those."""
    uniform, normal = torch.rand((), device="cpu").item(), torch.randn((), device="cpu").item()
    return uniform, normal, np.random.rand(), np.random.randn(), random.random(), random.gauss(0, 1)


def has_used_rng_since(seed: int) -> bool:
    """Whether a CPU generator has been used since ``seed_host(seed)``. This call advances the generators."""
    actual = next_random_numbers()
    seed_host(seed)
    return actual != next_random_numbers()


def has_own_generator(device: torch.device) -> bool:
    """Whether torch keeps a generator for the device, beside the CPU's. XLA's is torch-xla's own."""
    return device.type not in ("cpu", "xla")


@contextlib.contextmanager
def preserved_generators(device: torch.device) -> Iterator[None]:
    """Restore the caller's random state afterwards, as a run in other processes would leave it."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = [device] if has_own_generator(device) else []
    try:
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
