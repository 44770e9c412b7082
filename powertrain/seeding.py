"""Seeds that follow the data rather than the process, so that no random state needs saving."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from hashlib import blake2b

import numpy as np
import torch


def derive_seed(*place: int | str) -> int:
    """A 32-bit seed for a place in a run. Checkpoints rely on this function never changing."""
    return int.from_bytes(blake2b(repr(place).encode(), digest_size=4).digest(), "little")


def seed_host(seed: int) -> None:
    """Seed the global generators of torch on the CPU, NumPy and Python.

    ``torch.manual_seed`` would visit every kind of device as well, at a hundred times the cost.
    """
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


@contextlib.contextmanager
def preserved_generators(device: torch.device) -> Iterator[None]:
    """Give the caller's random state back, as a run in other processes would leave it."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = [device] if device.type == "cuda" else []
    try:
        with torch.random.fork_rng(devices, device_type="cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
