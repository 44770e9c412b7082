"""Finds the largest micro-batch that fits into memory."""

from __future__ import annotations

from collections.abc import Callable

import torch

from powertrain.compute import devices
from powertrain.engines.engine import Engine
from powertrain.runners.trials.launcher import Failure, TrialLauncher
from powertrain.runners.trials.timing import Timing, TimingTrial

_GPU_FRACTION = 0.9  # the rest is for the allocator's gaps, and for batches larger than the first


def with_headroom(engine: Engine) -> Engine:
    """The engine with a memory limit a little below the GPU's size, unless it has a limit already."""
    if not devices.is_discrete(engine.device) or engine.memory_limit:
        return engine
    properties = torch.get_device_module(engine.device).get_device_properties(engine.device)
    return engine.replace(memory=_GPU_FRACTION * properties.total_memory)


def largest_micro_batch_size(
    launcher: TrialLauncher, engine: Engine, batch_size: int, say: Callable[[str], None]
) -> tuple[int, Timing]:
    """Bisect the micro-batch size, with a short trial for each.

    Args:
        launcher: Runs the trials.
        engine: To run them on.
        batch_size: Of the global batch.
        say: Gets a line of progress for each trial.

    Returns:
        The size, and its trial's timing.

    Raises:
        Failure: If none fits, or if a trial fails for another reason.
    """
    engine = with_headroom(engine)

    def attempt(size: int) -> Timing | Failure:
        try:
            found: Timing | Failure = launcher.run(engine, TimingTrial(steps=0, seconds=0, micro_batch_size=size))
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
