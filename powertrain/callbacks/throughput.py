from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

import torch

from powertrain.callbacks.base import Callback, CallbackKind, current_micro_batch, rank_invariant, read_batch
from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.compute.workload import as_scalar

_TOKENS = "tokens_per_sample"


@rank_invariant
class ThroughputCallback(Callback):
    """Logs ``step_seconds``, ``samples_per_second`` and ``tokens_per_second`` of training, for all processes together.

    Tokens are the elements of ``batch[tokens_key]``; without a key, those of a mapping's ``input_ids`` that its
    ``attention_mask`` keeps; their mean is logged as ``tokens_per_sample``. A loader's figures leave out validation,
    and the first step of a run.
    """

    kind = CallbackKind.METRIC

    def __init__(self, tokens_key: Any = None) -> None:
        self.tokens_key = tokens_key
        self._totals = {"steps": 0.0, "seconds": 0.0, "samples": 0.0, "tokens": 0.0}
        self._since, self._is_warm = 0.0, False
        self._tokens: Any = None

    def on_experiment_start(self, runner: RunnerLike) -> None:
        self._is_warm = False

    def on_loader_start(self, runner: RunnerLike) -> None:
        if runner.is_train_loader:
            self._totals, self._since = dict.fromkeys(self._totals, 0.0), time.perf_counter()

    def on_validation_end(self, runner: RunnerLike) -> None:
        self._since = time.perf_counter()

    def on_batch_start(self, runner: RunnerLike) -> None:
        batch, self._tokens = runner.batch, None
        if self.tokens_key is not None:
            self._tokens = read_batch(runner, self.tokens_key, self).numel()
        elif isinstance(batch, Mapping) and isinstance(batch.get("input_ids"), torch.Tensor):
            mask = batch.get("attention_mask")
            is_padding = isinstance(mask, torch.Tensor) and mask.shape == batch["input_ids"].shape
            self._tokens = as_scalar(batch["attention_mask"].sum()) if is_padding else batch["input_ids"].numel()

    def on_batch_end(self, runner: RunnerLike) -> None:
        if self._tokens is not None and runner.is_train_loader:  # as a metric, it rides on the step's one message
            samples = current_micro_batch(runner).planned or runner.batch_size
            runner.log_metric(_TOKENS, self._tokens / samples, weight=samples)

    def on_step_end(self, runner: RunnerLike) -> None:
        now, samples = time.perf_counter(), runner.global_batch_size
        tokens = runner.batch_metrics.get(_TOKENS, 0.0) * samples
        step = {"steps": 1.0, "seconds": now - self._since, "samples": samples, "tokens": tokens}
        runner.batch_metrics.update(_rates(step))
        if self._is_warm:
            self._totals = {name: total + step[name] for name, total in self._totals.items()}
        self._since, self._is_warm = now, True

    def on_loader_end(self, runner: RunnerLike) -> None:
        if runner.is_train_loader and self._totals["steps"]:
            runner.loader_metrics.update(_rates(self._totals))


def _rates(totals: Mapping[str, float]) -> dict[str, float]:
    rates = {f"{name}_per_second": totals[name] / totals["seconds"] for name in ("samples", "tokens") if totals[name]}
    return {"step_seconds": totals["seconds"] / totals["steps"], **rates}
