"""Reads numbers from a GPU without waiting for it."""

from __future__ import annotations

import torch


class AsyncRead:
    """A copy of a vector to pinned memory, queued behind the work on the device's current stream."""

    def __init__(self, vector: torch.Tensor) -> None:
        self._values = vector.to("cpu", non_blocking=True)
        self._copied = torch.get_device_module(vector.device).current_stream(vector.device).record_event()
        self._has_arrived = False

    def has_arrived(self) -> bool:
        """It does not wait."""
        self._has_arrived = self._has_arrived or self._copied.query()
        return self._has_arrived

    def tolist(self) -> list[float]:
        """Waits for the copy, unless it has arrived. Work queued since then goes on."""
        if not self.has_arrived():
            self._copied.synchronize()
            self._has_arrived = True
        return self._values.tolist()
