"""Finds the largest micro-batch that fits into memory."""

from __future__ import annotations

from collections.abc import Callable

import torch

from powertrain.compute import devices
from powertrain.engines.engine import Engine
from powertrain.runners.trials.launcher import Bench, Failure
from powertrain.runners.trials.timing import Timed, Timing

_GPU_SHARE = 0.9  # the rest is for the allocator's gaps, and for batches larger than the first


def with_headroom(engine: Engine) -> Engine:
    if not devices.is_discrete(engine.device) or engine.memory_limit:
        return engine
    properties = torch.get_device_module(engine.device).get_device_properties(engine.device)
    return engine.replace(memory=_GPU_SHARE * properties.total_memory)


def largest_piece(bench: Bench, engine: Engine, batch_size: int, say: Callable[[str], None]) -> tuple[int, Timing]:
    """Raises a Failure if none fits, or if a trial fails for another reason."""
    engine = with_headroom(engine)

    def attempt(size: int) -> Timing | Failure:
        try:
            found: Timing | Failure = bench.run(engine, Timed(steps=0, seconds=0, micro_batch_size=size))
        except Failure as failure:
            if failure.status != "out of memory":
                raise
            found = failure
        say(f"a micro-batch of {size} {'does not fit' if isinstance(found, Failure) else 'fits'}")
        return found

    # The smallest come early, to tell at once if none fits. 2 is before 1, on which BatchNorm cannot train.
    too_large = -(-batch_size // engine.data_size) + 1
    for size in (too_large - 1, 2, 1):
        if size < too_large:
            if isinstance(best := attempt(size), Timing):
                break
            too_large = size
    if isinstance(best, Failure):
        raise best
    while too_large - size > 1:
        middle = (size + too_large) // 2
        if isinstance(found := attempt(middle), Timing):
            size, best = middle, found
        else:
            too_large = middle
    return size, best
