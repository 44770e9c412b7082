"""Steps whose numbers are still on a GPU. Each is recorded and logged, in order, once they have reached the host."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from powertrain.engines.deferred import DeferredResult
from powertrain.loggers.base import accepts_late_metrics
from powertrain.strategy.stats import StepResult

if TYPE_CHECKING:
    from powertrain.runners.active_run import ActiveRun

Metrics = dict[str, Any]

# With this many, the host waits for all but the last two: once in ten steps, and the device never runs dry.
_MOST_PENDING = 13
_SECONDS_AFTER_ERROR = 10.0


class _RunnerAtStep:
    """The runner, with its counters as they were when a step ended."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self.step, self.loader_batch_step = runner.step, runner.loader_batch_step
        self.global_batch_size = runner.global_batch_size

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)


@dataclasses.dataclass
class _PendingStep:
    result: DeferredResult
    record: Callable[[StepResult], Metrics]
    readers: list[Callable[[Metrics], None]] = dataclasses.field(default_factory=list)
    runner: _RunnerAtStep | None = None  # None until the step has ended


class PendingSteps:
    """Nothing here is a collective, so each rank may catch up when it likes.

    While the latest step is pending the runner has no ``batch_metrics`` of its own, and reading them calls ``finish``.
    """

    def __init__(self, run: ActiveRun) -> None:
        self._run = run
        self._steps: collections.deque[_PendingStep] = collections.deque()

    def __bool__(self) -> bool:
        return bool(self._steps)

    def is_allowed(self) -> bool:
        """Whether this rank's loggers can do with a step's metrics a few steps later."""
        return all(accepts_late_metrics(logger) for logger in self._run.state.loggers)

    def add(self, result: DeferredResult, record: Callable[[StepResult], Metrics]) -> None:
        """``record`` adds the result to the loader's sums, and returns the step's ``batch_metrics``."""
        self._steps.append(_PendingStep(result, record))
        vars(self._run.runner).pop("batch_metrics", None)

    @property
    def is_latest_pending(self) -> bool:
        """Whether ``batch_metrics`` stands for numbers that have not arrived."""
        return bool(self._steps) and "batch_metrics" not in vars(self._run.runner)

    def add_reader(self, reader: Callable[[Metrics], None]) -> None:
        """Have ``reader`` called with the latest step's metrics, before they are logged."""
        self._steps[-1].readers.append(reader)

    def end_step(self) -> None:
        """Log the step that has just ended: now, or once its numbers are here."""
        steps, run = self._steps, self._run
        if steps and not self.is_latest_pending:  # the user's code has replaced them, unread
            self.finish()
        if not steps:
            run.log(run.runner.batch_metrics, "batch")
            return
        steps[-1].runner = _RunnerAtStep(run.runner)
        if len(steps) == _MOST_PENDING and not steps[1].result.has_arrived():
            steps[-3].result.read()
        # Once the next step's numbers are here, all that this one has queued is done too, such as its update.
        while len(steps) > 1 and steps[1].result.has_arrived():
            self._finish_oldest()

    def finish(self) -> None:
        """Wait for all the steps."""
        if self._steps:
            self._steps[-1].result.read()  # one wait, since those before it have arrived by then
        while self._steps:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        run, result = self._run, self._steps[0].result.read()
        step = self._steps.popleft()
        metrics = step.record(result)
        if not self._steps:
            vars(run.runner).setdefault("batch_metrics", metrics)
        for reader in step.readers:
            reader(metrics)
        if step.runner is not None:
            for logger in run.loggers:
                logger.log_metrics(metrics, "batch", step.runner)

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Around a run. After an error, the steps before it are still logged, unless the device or a rank is lost."""
        state = self._run.state
        state.pending = self
        try:
            yield
        finally:
            deadline = time.monotonic() + _SECONDS_AFTER_ERROR
            with contextlib.suppress(Exception):  # the run's own error is the one to raise
                while self._steps and time.monotonic() < deadline:
                    if self._steps[0].result.has_arrived():
                        self._finish_oldest()
                    else:
                        time.sleep(0.001)
            self._steps.clear()
            vars(self._run.runner).setdefault("batch_metrics", {})
            state.pending = None
