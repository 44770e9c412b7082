"""Autograd's private state. Torch 2.9 to 2.16 have no public way to any of this."""

from __future__ import annotations

from torch.utils.module_tracker import ModuleTracker

_TRACKER = ModuleTracker()


def is_in_backward() -> bool:
    """Whether this thread is running a backward pass, so that a forward is a recomputation."""
    return _TRACKER.is_bw
