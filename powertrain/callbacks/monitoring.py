"""Callbacks that log gradient norms, learning rates and memory."""

from __future__ import annotations

import math
from collections.abc import Mapping

import psutil
import torch

from powertrain.callbacks.base import Callback, CallbackKind, by_key, rank_invariant
from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.compute import devices
from powertrain.validation import Count, check_value


def _log_for_step(runner: RunnerLike, values: Mapping[str, float]) -> None:
    for name, value in values.items():
        runner.log_metric(name, value)


@rank_invariant
class GradientNormCallback(Callback):
    """Logs the gradient norm of each parameter as ``grad_norm/NAME``, before clipping.

    The total, ``grad_norm``, needs no callback.

    Args:
        every_steps: Log after every this many updates.
        depth: Log one norm for the parameters whose names share their first ``depth`` parts.
    """

    kind = CallbackKind.METRIC

    def __init__(self, every_steps: int = 10, *, depth: int | None = None) -> None:
        self.every_steps = check_value("every_steps", every_steps, Count)
        self.depth = check_value("depth", depth, Count | None)

    def on_batch_start(self, runner: RunnerLike) -> None:
        if runner.is_train_loader and (runner.step + 1) % self.every_steps == 0:
            runner.engine.measure_gradients()

    def on_step_end(self, runner: RunnerLike) -> None:
        if runner.step % self.every_steps == 0:
            groups: dict[str, list[float]] = {}
            for name, norm in runner.engine.gradient_norms().items():
                groups.setdefault(".".join(name.split(".")[: self.depth]), []).append(norm)
            _log_for_step(runner, {f"grad_norm/{name}": math.hypot(*norms) for name, norms in groups.items()})


@rank_invariant
class LearningRateCallback(Callback):
    """Logs the rate and momentum that each update has used, for every parameter group.

    The names are ``lr/GROUP`` and ``momentum/GROUP``: a group's ``name`` or number, after its optimizer's key if
    there are several. The first group's rate is logged as ``lr`` without this.
    """

    kind = CallbackKind.METRIC

    def __init__(self) -> None:
        self._latest: dict[str, float] = {}

    def on_step_end(self, runner: RunnerLike) -> None:
        optimizers = by_key(runner.optimizer)
        self._latest = {}
        for key, optimizer in optimizers.items():
            for number, group in enumerate(optimizer.param_groups):
                name = str(group.get("name", number))
                if len(optimizers) > 1:
                    name = f"{key}/{name}"
                values = {"lr": group.get("lr"), "momentum": group.get("betas", [group.get("momentum")])[0]}
                self._latest.update({f"{what}/{name}": float(v) for what, v in values.items() if v is not None})
        _log_for_step(runner, self._latest)

    def on_loader_end(self, runner: RunnerLike) -> None:
        if runner.is_train_loader:
            runner.loader_metrics.update(self._latest)


@rank_invariant
class MemoryCallback(Callback):
    """Logs the memory in use and its peak, in MB, as the maximum over the ranks.

    The names are ``host_memory``, ``peak_host_memory``, ``device_memory`` and ``peak_device_memory``.

    Args:
        every_steps: Log after every this many updates, which takes one more collective. It also logs after each loader.
    """

    kind = CallbackKind.METRIC

    def __init__(self, every_steps: int = 10) -> None:
        self.every_steps = check_value("every_steps", every_steps, Count)

    def on_step_end(self, runner: RunnerLike) -> None:
        if runner.step % self.every_steps == 0:
            _log_for_step(runner, self._measure(runner))

    def on_loader_end(self, runner: RunnerLike) -> None:
        runner.loader_metrics.update(self._measure(runner))

    def _measure(self, runner: RunnerLike) -> dict[str, float]:
        engine = runner.engine
        now = psutil.Process().memory_info().rss
        own = {"host_memory": now, "peak_host_memory": max(devices.peak_memory(torch.device("cpu")) or 0, now)}
        if devices.is_discrete(engine.device):
            allocated = torch.get_device_module(engine.device).memory_allocated(engine.device)
            own.update(device_memory=allocated, peak_device_memory=engine.peak_memory() or 0)
        elif engine.device.type == "mps":  # it keeps no peak
            own.update(device_memory=torch.mps.current_allocated_memory())
        return {name: most / 1e6 for name, most in zip(own, engine.runtime.world.max_of(list(own.values())))}
