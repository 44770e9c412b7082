"""The trial for speed and memory, with the script's own settings."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import time
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

from powertrain.compute import devices
from powertrain.compute.workload import Forward, Step
from powertrain.loader_names import of_evaluation
from powertrain.runners.data.feed import Feed
from powertrain.runners.loop import Loop
from powertrain.runners.trials.traits import Traits, TraitWatch
from powertrain.runners.trials.trial import Trial

PHASES = ("data", "forward_backward", "update")
_WARM_UP, _BLOCKS = 3, 10


@dataclasses.dataclass
class Timing:
    rates: list[float]  # samples a second, in consecutive blocks of steps
    timed_steps: int
    step_seconds: dict[str, float]  # the mean of each phase
    startup_seconds: float
    peak_memory: int | None  # of the largest process
    job_memory: int | None
    job_host_memory: int | None
    first_step: dict[str, float]  # its metrics
    valid_metrics: dict[str, dict[str, float]]
    traits: Traits
    engine: dict[str, Any]

    @property
    def rate(self) -> float:
        return float(np.median(self.rates))


class _Moments(NamedTuple):
    samples: int
    marks: list[Any]  # the end of the step before, this one's start, the end of its micro-batches, its end


@dataclasses.dataclass
class Timed(Trial[Timing]):
    """After the warm-up it makes ``steps``, and goes on until they have taken ``seconds``."""

    steps: int = 10
    seconds: float = 3.0
    is_full_run: bool = False

    def run(self, stack: contextlib.ExitStack) -> Timing:
        self._began = self.launched_at or time.time()
        self._moments: list[_Moments] = []
        self._marks: list[Any] = []
        return super().run(stack)

    def built(self, feeds: list[Feed]) -> None:
        self._watch = TraitWatch(self.runner, self.task.work, [feed for feed in feeds if feed.train])

    def wrap_forward(self, forward: Forward, train: bool) -> Forward:
        return self._watch.around(forward) if train and not self._moments else forward

    def after_forward_backward(self) -> None:
        self._marks.append(self._mark())

    def _mark(self) -> Any:
        if not devices.is_discrete(self.engine.device):
            return time.perf_counter()
        # On the GPU's own timeline, so that nothing has to wait.
        event = torch.get_device_module(self.engine.device).Event(enable_timing=True)
        event.record()
        return event

    def pause(self) -> None:
        self._marks = [self._mark()]

    def before_step(self, step: Step) -> None:
        self._marks.append(self._mark())

    def after_step(self, loop: Loop, step: Step) -> None:
        runner, marks = self.runner, [*self._marks, self._mark()]
        if runner.step == 1:
            self._startup, self._first_step = time.time() - self._began, dict(runner.batch_metrics)
            self._batch_size = step.samples
            loop.saver.background.wait()
        if runner.step <= _WARM_UP:
            self._loaders_memory, self._warm_at = _memory_of_children(), time.monotonic()
        if len(marks) > len(PHASES) or not self._moments:  # else a validation has come between
            self._moments.append(_Moments(step.samples, [*(marks * 3)[:3], marks[-1]]))
        is_enough = runner.step + 1 >= _WARM_UP + self.steps and time.monotonic() - self._warm_at >= self.seconds
        if is_enough and not self.is_full_run and self.engine.rank == 0:
            runner.stop()  # the others hear of it with the next step's message
        self.pause()

    def findings(self) -> Timing:
        engine, progress = self.engine, self.runner.experiment_metrics
        moments = self._moments[min(max(_WARM_UP, len(self._moments) // 10), len(self._moments) // 2) :]
        seconds = np.array([[_between(*pair) for pair in itertools.pairwise(marks)] for _, marks in moments])
        samples = np.array([moment.samples for moment in moments])
        blocks = np.array_split(np.arange(len(moments)), min(_BLOCKS, len(moments)))
        host, shared = devices.peak_memory(torch.device("cpu")) or 0, _shared_memory()
        shares = engine.gather_from_all((engine.peak_memory() or 0, host - shared + self._loaders_memory))
        peaks, job_host = [peak for peak, _ in shares], sum(own for _, own in shares) + shared
        valid = {key: values for epoch in progress.values() for key, values in epoch.items()}
        return Timing(
            [float(samples[block].sum() / seconds[block].sum()) for block in blocks],
            len(moments),
            dict(zip(PHASES, seconds.mean(0).tolist())),
            self._startup,
            max(peaks) or None,
            (sum(peaks) if devices.is_discrete(engine.device) else job_host) or None,
            job_host or None,
            {name: value for name, value in self._first_step.items() if isinstance(value, float)},
            of_evaluation(valid),
            self._watch.traits(self._batch_size),
            engine.describe(),
        )


def _between(start: Any, end: Any) -> float:
    if isinstance(start, float):
        return end - start
    end.synchronize()
    return start.elapsed_time(end) / 1000


def _shared_memory() -> int:
    """Libraries' pages, which all of a job's processes have in common."""
    return getattr(psutil.Process().memory_info(), "shared", 0)


def _memory_of_children() -> int:
    total = 0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += child.memory_full_info().uss
    return total
