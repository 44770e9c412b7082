"""Moments in a run whose host may be ahead of its GPU."""

from __future__ import annotations

import time
from typing import Any

import torch

from powertrain.compute import devices


class Timestamp:
    """Now on the host's clock, and when a GPU has done the work queued so far. Taking one does not wait."""

    def __init__(self, device: torch.device) -> None:
        self.on_host = time.perf_counter()
        self._event: Any = None
        if devices.is_discrete(device):
            self._event = torch.get_device_module(device).Event(enable_timing=True)
            self._event.record()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_event": None}

    def seconds_since(self, earlier: Timestamp) -> float:
        """On the device's timeline. It waits if the device has not got here yet."""
        if self._event is None or earlier._event is None:
            return self.on_host - earlier.on_host
        if not self._event.query():
            self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1000
