"""Weighted means of metrics, over a step and over a loader."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from powertrain.engines.engine import Engine

Sums = dict[str, list[float]]  # a metric's name: the weighted sum of its values, and their total weight


def add_to(sums: Sums, step: Mapping[str, tuple[float, float]]) -> None:
    for name, (total, weight) in step.items():
        entry = sums.setdefault(name, [0.0, 0.0])
        entry[0] += total
        entry[1] += weight


def means(sums: Mapping[str, Any]) -> dict[str, float]:
    return {name: total / weight for name, (total, weight) in sums.items()}


def is_number(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1
    return isinstance(value, (int, float, np.number, np.bool_)) or (isinstance(value, np.ndarray) and value.size == 1)


def as_float(number: Any) -> float:
    return float(number.item() if hasattr(number, "item") else number)


def average_over_ranks(metrics: Mapping[str, Any], engine: Engine) -> dict[str, float]:
    """The numbers among ``metrics``, as floats; where the ranks' values differ, their mean."""
    own = {name: as_float(value) for name, value in metrics.items() if is_number(value)}
    world = engine.runtime.world
    if world.is_same(own):
        return own
    own = own if engine.runtime.is_replica_leader else {}
    names = world.union(own)
    sums = world.sum_of([number for name in names for number in (own.get(name, 0.0), name in own)])
    bounds = world.max_of([sign * own[name] if name in own else -math.inf for name in names for sign in (1, -1)])
    return {
        name: greatest if greatest == -negated_least else total / count
        for name, total, count, greatest, negated_least in zip(names, sums[::2], sums[1::2], bounds[::2], bounds[1::2])
    }


def average_epoch_over_ranks(loaders: dict[str, Any], engine: Engine) -> None:
    """Make floats of what ``on_epoch_end`` has added. A number of no loader goes under ``_epoch_``."""
    for name in [name for name, value in loaders.items() if not isinstance(value, dict)]:
        loaders.setdefault("_epoch_", {})[name] = loaders.pop(name)
    for key in engine.runtime.world.union(loaders if engine.runtime.is_replica_leader else ()):
        values = average_over_ranks(loaders.setdefault(key, {}), engine)
        loaders[key].clear()
        loaders[key].update(values)
