"""Callbacks that log gradient norms, learning rates, memory and throughput."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import psutil
import torch

from powertrain.callbacks.base import Callback, CallbackKind, by_key, current_micro_batch, rank_invariant, read_batch
from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.compute import devices
from powertrain.compute.timestamp import Timestamp
from powertrain.compute.workload import as_scalar
from powertrain.validation import Count, check_value

_TOKENS = "tokens_per_sample"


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


@rank_invariant
class ThroughputCallback(Callback):
    """Logs ``step_seconds``, ``samples_per_second`` and ``tokens_per_second`` of training, for all ranks together.

    It also logs ``tokens_per_sample``. A loader's figures leave out validation, and the first step of a run.

    Args:
        tokens_key: The key of a tensor in ``runner.batch`` whose elements count as tokens. By default they are a
            mapping's ``input_ids``, where its ``attention_mask`` is 1.
    """

    kind = CallbackKind.METRIC

    def __init__(self, tokens_key: Any = None) -> None:
        self.tokens_key = tokens_key
        self._totals = {"steps": 0.0, "seconds": 0.0, "samples": 0.0, "tokens": 0.0}
        self._since = Timestamp(torch.device("cpu"))
        self._was_host_ahead = False  # of the device, at that moment
        self._is_warm = False
        self._tokens: Any = None

    def on_experiment_start(self, runner: RunnerLike) -> None:
        self._is_warm = False

    def on_loader_start(self, runner: RunnerLike) -> None:
        if runner.is_train_loader:
            self._totals = dict.fromkeys(self._totals, 0.0)
            self._since, self._was_host_ahead = Timestamp(runner.engine.device), False

    def on_validation_end(self, runner: RunnerLike) -> None:
        self._since, self._was_host_ahead = Timestamp(runner.engine.device), False

    def on_batch_start(self, runner: RunnerLike) -> None:
        batch = runner.batch
        self._tokens = None
        if self.tokens_key is not None:
            self._tokens = read_batch(runner, self.tokens_key, self).numel()
        elif isinstance(batch, Mapping) and isinstance(batch.get("input_ids"), torch.Tensor):
            mask = batch.get("attention_mask")
            is_padding = isinstance(mask, torch.Tensor) and mask.shape == batch["input_ids"].shape
            self._tokens = as_scalar(batch["attention_mask"].sum()) if is_padding else batch["input_ids"].numel()

    def on_batch_end(self, runner: RunnerLike) -> None:
        if self._tokens is not None and runner.is_train_loader:  # as a metric, it is part of the step's one all-reduce
            samples = current_micro_batch(runner).planned or runner.batch_size
            runner.log_metric(_TOKENS, self._tokens / samples, weight=samples)

    def on_step_end(self, runner: RunnerLike) -> None:
        since, now = self._since, Timestamp(runner.engine.device)
        samples, is_warm = runner.global_batch_size, self._is_warm

        def add_step(metrics: dict[str, Any]) -> None:
            # A step that has waited for its numbers is timed on the host, which saves a second wait.
            is_late = self._since is not since
            seconds = now.seconds_since(since) if is_late or self._was_host_ahead else now.on_host - since.on_host
            step = {"steps": 1.0, "seconds": seconds, "samples": samples, "tokens": metrics.get(_TOKENS, 0.0) * samples}
            metrics.update(_rates(step))
            if is_warm:
                self._totals = {name: total + step[name] for name, total in self._totals.items()}
            self._was_host_ahead = is_late

        runner.callback_context.with_batch_metrics(runner, add_step)
        self._since = now
        self._is_warm = True

    def on_loader_end(self, runner: RunnerLike) -> None:
        if runner.is_train_loader and self._totals["steps"]:
            runner.loader_metrics.update(_rates(self._totals))


def _rates(totals: Mapping[str, float]) -> dict[str, float]:
    rates = {f"{name}_per_second": totals[name] / totals["seconds"] for name in ("samples", "tokens") if totals[name]}
    return {"step_seconds": totals["seconds"] / totals["steps"], **rates}
