"""Reads numbers from an accelerator without waiting for it."""

from __future__ import annotations

import torch

from powertrain.compute import devices


def can_read_later(device: torch.device) -> bool:
    """Whether a step's sums can stay on the device, for an ``AsyncRead``."""
    return device.type == "xla" or (devices.is_discrete(device) and devices.has_float64(device))


class AsyncRead:
    """A copy of a vector to pinned memory, queued behind the work on the device's current stream.

    XLA cannot tell whether a value is ready, so there it counts as arrived. Reading it waits for its own program only.
    """

    def __init__(self, vector: torch.Tensor) -> None:
        self._values, self._has_arrived = vector, vector.device.type == "xla"
        if self._has_arrived:
            return
        self._values = vector.to("cpu", non_blocking=True)
        self._copied = torch.get_device_module(vector.device).current_stream(vector.device).record_event()

    def has_arrived(self) -> bool:
        """It does not wait."""
        self._has_arrived = self._has_arrived or self._copied.query()
        return self._has_arrived

    def tolist(self) -> list[float]:
        """Waits for the copy, unless it has arrived. Work queued since then goes on."""
        if not self.has_arrived():
            self._copied.synchronize()
            self._has_arrived = True
        self._values = self._values.cpu()
        return self._values.tolist()
