"""Profiles a few training steps."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch

from powertrain.callbacks.base import Callback, CallbackKind, output_folder, rank_invariant
from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.paths.folders import check_writable
from powertrain.paths.working_folder import staged
from powertrain.validation import Count, Natural, check_value


@rank_invariant
class ProfilerCallback(Callback):
    """Runs ``torch.profiler`` over some updates.

    Each rank writes a trace, ``rank-N.json``, and a table, ``rank-N.txt``.

    Args:
        steps: How many updates to profile.
        skip: How many updates to let pass first, after each start or resume. A short run skips fewer.
        folder: Where to write. By default ``logdir/profile``.
        **options: Passed to ``torch.profiler.profile``.
    """

    kind = CallbackKind.SAVING

    def __init__(
        self, steps: int = 3, *, skip: int = 2, folder: str | os.PathLike[str] | None = None, **options: Any
    ) -> None:
        self.steps = check_value("steps", steps, Count)
        self.skip = check_value("skip", skip, Natural)
        self.folder = folder
        self.options = options
        self._profile: Any = None

    def on_experiment_start(self, runner: RunnerLike) -> None:
        self.on_exception(runner)  # a worker may have been lost while it was profiling
        folder = output_folder(self, runner, self.folder, "profile")
        check_writable(folder, f"write the profile to {folder}")
        left = (runner.total_steps or float("inf")) - runner.step
        self._first = runner.step + int(max(0, min(self.skip, left - self.steps)))
        self._start_if_due(runner)

    def _start_if_due(self, runner: RunnerLike) -> None:
        if runner.step == self._first and not runner.callback_context.is_trial:
            self._profile = torch.profiler.profile(**self.options)
            self._profile.start()

    def on_step_end(self, runner: RunnerLike) -> None:
        if runner.step == self._first + self.steps:
            self._finish(runner)
        self._start_if_due(runner)

    def on_experiment_end(self, runner: RunnerLike) -> None:
        self._finish(runner)

    def on_exception(self, runner: RunnerLike) -> None:
        profile, self._profile = self._profile, None
        if profile is not None:
            profile.stop()

    def _finish(self, runner: RunnerLike) -> None:
        profile, self._profile = self._profile, None
        if profile is None:
            return
        profile.stop()
        if runner.step == self._first:  # no update was left, and an earlier start's trace should stay
            return
        with staged(output_folder(self, runner, self.folder, "profile")) as folder:
            self._write(profile, folder, runner)

    def _write(self, profile: Any, folder: Path, runner: RunnerLike) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        trace, table = (folder / f"rank-{runner.engine.rank}.{suffix}" for suffix in ("json", "txt"))
        if "on_trace_ready" not in self.options:  # torch exports a trace only once
            profile.export_chrome_trace(os.fspath(trace))
        averages = profile.key_averages()
        is_device_timed = any(average.self_device_time_total for average in averages)  # torch does not time every kind
        column = "self_device_time_total" if is_device_timed else "self_cpu_time_total"
        table.write_text(averages.table(sort_by=column, row_limit=40), encoding="utf-8")
        runner.log_file(table)
