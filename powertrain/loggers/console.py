"""Prints a run's progress and metrics."""

from __future__ import annotations

import sys
import time
from collections.abc import Mapping
from typing import Any

from powertrain import output
from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.loggers.base import Logger, Scope, may_come_late

_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}{postfix}, {remaining} left"
_COUNT_FORMAT = "{desc} {n_fmt} batches{postfix}, {elapsed}"
_REFRESH_SECONDS = 0.1


class ConsoleLogger(Logger):
    """Prints a line for each epoch, and a progress bar.

    Args:
        progress_bar: Whether to show the bar. By default, only on a terminal or in a notebook.
    """

    def __init__(self, progress_bar: bool | None = None) -> None:
        self.progress_bar = progress_bar
        self._bar: Any = None
        self._loader = ""
        self._samples = 0
        self._began = self._next_refresh = 0.0

    def start(self, runner: RunnerLike) -> None:
        self._shows_bar = (_is_terminal() or output.in_notebook()) if self.progress_bar is None else self.progress_bar
        self._epoch_began = time.monotonic()

    @may_come_late
    def log_metrics(self, metrics: Mapping[str, Any], scope: Scope, runner: RunnerLike) -> None:
        if scope == "batch":
            if self._shows_bar:
                self._advance(metrics, runner)
            return
        self.close()
        if scope == "epoch":
            now = time.monotonic()
            self._print(runner, metrics, f" | {now - self._epoch_began:.1f}s")
            self._epoch_began = now
        elif not runner.is_train_loader and runner.is_mid_epoch_validation:
            self._print(runner, {runner.loader_key: metrics})

    def _print(self, runner: RunnerLike, loaders: Mapping[str, Mapping[str, float]], end: str = "") -> None:
        parts = [f"{_epoch(runner)}, step {runner.step}"]
        for loader, metrics in loaders.items():
            if metrics:
                parts.append(f"{loader}: " + ", ".join(f"{name} {value:.4g}" for name, value in metrics.items()))
        output.show(" | ".join(parts) + end)

    def _advance(self, metrics: Mapping[str, float], runner: RunnerLike) -> None:
        now = time.monotonic()
        if self._bar is None or self._loader != runner.loader_key:
            self._open(runner, now)
        else:
            self._samples += runner.global_batch_size
        if now >= self._next_refresh:
            self._next_refresh = now + _REFRESH_SECONDS
            parts = [f"{name} {value:.4g}" for name, value in metrics.items() if "loss" in name][:2]
            if self._samples:
                parts.append(f"{self._samples / (now - self._began):,.0f} samples/s")
            self._bar.n = runner.loader_batch_step
            self._bar.set_postfix_str(", ".join(parts))

    def _open(self, runner: RunnerLike, now: float) -> None:
        from tqdm import tqdm

        self.close()
        self._loader = runner.loader_key
        self._began = self._next_refresh = now
        self._samples = 0
        done, total = runner.loader_batch_step, runner.loader_batch_len
        if runner.is_train_loader and runner.max_steps is not None:
            last = done + runner.max_steps - runner.step
            total = last if total is None else min(total, last)
        self._bar = tqdm(
            desc=f"{_epoch(runner)} {runner.loader_key}",
            total=total,
            initial=done,
            bar_format=_BAR_FORMAT if total else _COUNT_FORMAT,
            file=output.SafeStream(sys.stdout),
            leave=False,
            dynamic_ncols=True,
        )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _is_terminal() -> bool:
    try:
        return sys.stdout.isatty()
    except (AttributeError, ValueError):  # there is none, or it is closed
        return False


def _epoch(runner: RunnerLike) -> str:
    return f"epoch {runner.epoch_step}" + (f"/{runner.num_epochs}" if runner.num_epochs else "")
