"""The trial that measures speed and memory, with the script's own settings."""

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
from powertrain.compute.timestamp import Timestamp
from powertrain.compute.workload import Forward, Step
from powertrain.loader_names import of_evaluation
from powertrain.runners.active_run import TrainingRun
from powertrain.runners.data.distributed_loader import DistributedLoader
from powertrain.runners.trials.job_properties import JobProperties, PropertyProbe
from powertrain.runners.trials.trial import Trial

PHASES = ("data", "forward_backward", "update")
_WARM_UP = 3  # steps
_BLOCKS = 10  # of consecutive steps, each of which gives one rate


@dataclasses.dataclass
class Timing:
    """What a timing trial has measured. Memory is in bytes, and None where it is unknown."""

    rates: list[float]  # samples a second, in consecutive blocks of steps
    timed_steps: int
    step_seconds: dict[str, float]  # the mean of each phase
    startup_seconds: float
    peak_memory: int | None  # of the largest rank
    job_memory: int | None  # of all ranks, on their GPUs or else on the host
    job_host_memory: int | None
    first_step: dict[str, float]  # its metrics
    valid_metrics: dict[str, dict[str, float]]
    properties: JobProperties
    engine: dict[str, Any]  # from engine.describe()

    @property
    def rate(self) -> float:
        return float(np.median(self.rates))


class _StepTimes(NamedTuple):
    samples: int
    marks: list[Any]  # four: the end of the step before, this one's start, the end of its micro-batches, its end


@dataclasses.dataclass
class TimingTrial(Trial[Timing]):
    """Times the steps after a warm-up.

    Args:
        steps: The fewest to time.
        seconds: The least time to go on for.
        is_full_run: Train to the end, with the script's own validation and checkpoints.
    """

    steps: int = 10
    seconds: float = 3.0
    is_full_run: bool = False

    def run(self, stack: contextlib.ExitStack) -> Timing:
        self._began = self.launched_at or time.time()
        self._step_times: list[_StepTimes] = []
        self._marks: list[Any] = []
        return super().run(stack)

    def built(self, loaders: list[DistributedLoader]) -> None:
        self._probe = PropertyProbe(self.runner, self.task.workload, [loader for loader in loaders if loader.train])

    def wrap_forward(self, forward: Forward, train: bool) -> Forward:
        return self._probe.around(forward) if train and not self._step_times else forward

    def after_forward_backward(self) -> None:
        self._marks.append(self._mark())

    def _mark(self) -> Timestamp:
        return Timestamp(self.engine.device)

    def pause(self) -> None:
        self._marks = [self._mark()]

    def before_step(self, step: Step) -> None:
        self._marks.append(self._mark())

    def after_step(self, training: TrainingRun, step: Step) -> None:
        runner = self.runner
        marks = [*self._marks, self._mark()]
        if runner.step == 1:
            self._startup = time.time() - self._began
            self._first_step = dict(runner.batch_metrics)
            self._batch_size = step.samples
            training.saver.writer.wait()
        if runner.step <= _WARM_UP:
            self._loaders_memory = _memory_of_children()
            self._warm_at = time.monotonic()
        # A step whose marks a validation has reset is left out, unless it is the first: then they are padded.
        if len(marks) > len(PHASES) or not self._step_times:
            self._step_times.append(_StepTimes(step.samples, [*(marks * 3)[:3], marks[-1]]))
        is_enough = runner.step + 1 >= _WARM_UP + self.steps and time.monotonic() - self._warm_at >= self.seconds
        if is_enough and not self.is_full_run and self.engine.rank == 0:
            runner.stop()  # the other ranks hear of it in the next step's all-reduce
        self.pause()

    def findings(self) -> Timing:
        engine = self.engine
        count = len(self._step_times)
        warm_up = min(max(_WARM_UP, count // 10), count // 2)
        timed = self._step_times[warm_up:]
        seconds = np.array(
            [[end.seconds_since(start) for start, end in itertools.pairwise(step.marks)] for step in timed]
        )
        samples = np.array([step.samples for step in timed])
        blocks = np.array_split(np.arange(len(timed)), min(_BLOCKS, len(timed)))

        host_peak = devices.peak_memory(torch.device("cpu")) or 0
        shared = _shared_memory()
        of_ranks = engine.gather_from_all((engine.peak_memory() or 0, host_peak - shared + self._loaders_memory))
        peaks = [peak for peak, _ in of_ranks]
        job_host = sum(private for _, private in of_ranks) + shared

        latest = {key: values for epoch in self.runner.experiment_metrics.values() for key, values in epoch.items()}
        return Timing(
            rates=[float(samples[block].sum() / seconds[block].sum()) for block in blocks],
            timed_steps=len(timed),
            step_seconds=dict(zip(PHASES, seconds.mean(0).tolist())),
            startup_seconds=self._startup,
            peak_memory=max(peaks) or None,
            job_memory=(sum(peaks) if devices.is_discrete(engine.device) else job_host) or None,
            job_host_memory=job_host or None,
            first_step={name: value for name, value in self._first_step.items() if isinstance(value, float)},
            valid_metrics=of_evaluation(latest),
            properties=self._probe.result(self._batch_size),
            engine=engine.describe(),
        )


def _shared_memory() -> int:
    """Libraries' pages, which all of a job's processes have in common."""
    return getattr(psutil.Process().memory_info(), "shared", 0)


def _memory_of_children() -> int:
    """The private memory of this rank's loader workers."""
    total = 0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += child.memory_full_info().uss
    return total
