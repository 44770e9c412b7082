from __future__ import annotations

import psutil
import torch

from powertrain.callbacks.base import Callback, CallbackKind, rank_invariant
from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.compute import devices
from powertrain.validation import Count, check_value


@rank_invariant
class MemoryCallback(Callback):
    """Logs the largest process's memory in MB, now and at its peak: ``host_memory`` and ``device_memory``.

    It does so after every ``every_steps`` updates, which takes one more message, and after each loader.
    """

    kind = CallbackKind.METRIC

    def __init__(self, every_steps: int = 10) -> None:
        self.every_steps = check_value("every_steps", every_steps, Count)

    def on_step_end(self, runner: RunnerLike) -> None:
        if runner.step % self.every_steps == 0:
            runner.batch_metrics.update(self._measure(runner))

    def on_loader_end(self, runner: RunnerLike) -> None:
        runner.loader_metrics.update(self._measure(runner))

    def _measure(self, runner: RunnerLike) -> dict[str, float]:
        engine, now = runner.engine, psutil.Process().memory_info().rss
        own = {"host_memory": now, "peak_host_memory": max(devices.peak_memory(torch.device("cpu")) or 0, now)}
        if devices.is_discrete(engine.device):
            allocated = torch.get_device_module(engine.device).memory_allocated(engine.device)
            own.update(device_memory=allocated, peak_device_memory=engine.peak_memory() or 0)
        elif engine.device.type == "mps":  # it keeps no peak
            own.update(device_memory=torch.mps.current_allocated_memory())
        shares = engine.gather_from_all(own)
        return {name: max(share[name] for share in shares) / 1e6 for name in own}
