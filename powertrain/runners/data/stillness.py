"""Tells whether a data set is left alone between epochs, so that its loader's workers may be kept."""

from __future__ import annotations

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_DEPTH = 4
_LONGEST = 64  # of a container whose members are looked at
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def fingerprint(value: Any, depth: int = _DEPTH) -> Any:
    """It changes with any attribute near the surface, and each time for what counts or draws by itself."""
    if isinstance(value, _GENERATORS) or (depth and callable(getattr(value, "set_epoch", None))):
        return object()
    if isinstance(value, (bool, int, float, str, type(None))):
        return value
    if isinstance(value, torch.Tensor):
        return id(value), 0 if value.is_inference() else value._version
    members = value.values() if isinstance(value, Mapping) else value if isinstance(value, (list, tuple, set)) else None
    if members is None:
        members = list(getattr(value, "__dict__", {}).values())
    inner = [fingerprint(member, depth - 1) for member in members] if depth and len(members) <= _LONGEST else []
    return id(value), len(members), inner
