"""Tries an ``auto`` engine's candidates within its budget, and keeps the fastest that fits and agrees."""

from __future__ import annotations

import dataclasses
import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from powertrain.engines.candidates import Candidates, Variant
from powertrain.engines.engine import Engine
from powertrain.engines.registry import get_engine
from powertrain.errors import ConfigError, UnsendableError, UnsupportedError
from powertrain.runners.trials.autotune.micro_batch_size import largest_micro_batch_size, with_headroom
from powertrain.runners.trials.job_summary import JobSummary
from powertrain.runners.trials.launcher import Failure, TrialLauncher
from powertrain.runners.trials.parity.check import ParityCheck, common_micro_batch_size
from powertrain.runners.trials.parity.diagnose import unexplained_gap
from powertrain.runners.trials.timing import Timing, TimingTrial
from powertrain.sizes import show_bytes

_MIN_SPEEDUP = 1.03  # a later candidate is more complex, so it has to be this much faster
_MIN_SECONDS_TO_COMPILE = 60.0  # of training; compiling takes about as long
_MIN_STEP_SECONDS_TO_SWITCH = 0.005  # a shorter step has no large tensors for the switches to gain on
_AGREEMENT_STEPS = 4
_CLOSE = 0.3  # two speeds whose log-ratio is within this are timed again
_MAX_ROUNDS = 3


class Choice(NamedTuple):
    """The result of a search. The fields' names are the keys of the cache's files."""

    variant: Variant
    reason: str
    most_steps: float | None = None  # of a run that it holds for; a longer one would pay for compiling


class _Entry(NamedTuple):
    variant: Variant
    engine: Engine
    timing: Timing


def build(variant: Variant, candidates: Candidates) -> Engine:
    """The variant's engine, with the options that all candidates share."""
    return get_engine(variant.name, **{**candidates.shared_options, **variant.options})


class Search:
    """One search.

    Args:
        launcher: Runs the trials.
        candidates: What to try, and the time budget.
        summary: Of the job.
        may_split: Whether to try smaller micro-batches, if nothing fits without.
        say: Gets each line of progress.
    """

    def __init__(
        self,
        launcher: TrialLauncher,
        candidates: Candidates,
        summary: JobSummary,
        may_split: bool,
        say: Callable[[str], None],
    ) -> None:
        self.launcher = launcher
        self.candidates = candidates
        self.summary = summary
        self.may_split = may_split
        self.say = say
        self.deadline = time.monotonic() + candidates.budget
        self.first: _Entry | None = None  # the first that has run, with which the others have to agree
        self.best: _Entry | None = None
        self.parity: ParityCheck | None = None
        self.failures: dict[str, Failure] = {}
        self.tried = 0

    def run(self) -> Choice:
        """Try the plain engines, then sharded ones if they may help, then options on the best."""
        candidates = self.candidates
        self._try(candidates.plain[0])
        switched = self._try_switches()
        for variant in candidates.plain[1:]:
            self._try(variant.but(**switched))
        if self._is_short_of_memory() or (self.best and self.best.engine.world_size > 1):
            for variant in candidates.thrifty:
                self._try(variant.but(**switched))
        for variant in (*candidates.plain, *candidates.thrifty):
            failure = self.failures.get(str(variant))
            if self.may_split and self.best is None and failure and failure.status == "out of memory":
                self._try_smaller_micro_batches(variant)
        if self.best is None:
            raise self._nothing_ran()
        most_steps = None
        for options in candidates.tunings:
            if "compile" in options and self._run_seconds(self.best) < _MIN_SECONDS_TO_COMPILE:
                self.say("compile: not tried, since the run is too short to pay for it")
                most_steps = 2 * _MIN_SECONDS_TO_COMPILE / sum(self.best.timing.step_seconds.values())
            else:
                self._try(self.best.variant.but(**options))
        return Choice(self.best.variant, self._reason(self.best), most_steps)

    def _try_switches(self) -> dict[str, bool]:
        """Turn on each boolean option in turn, and return those that made the step faster."""
        switched = {}
        for name in self.candidates.switches:
            best = self.best
            if best is None or sum(best.timing.step_seconds.values()) < _MIN_STEP_SECONDS_TO_SWITCH:
                break
            if name != "channels_last" or self.summary.has_convolutions:
                self._try(best.variant.but(**{name: True}), max_rounds=2)
                if self.best is not best:
                    switched[name] = True
        return switched

    def _is_short_of_memory(self) -> bool:
        return any(failure.status == "out of memory" for failure in self.failures.values())

    def _run_seconds(self, entry: _Entry) -> float:
        return (self.summary.total_steps or float("inf")) * sum(entry.timing.step_seconds.values())

    def _seconds_left(self) -> float | None:
        return None if self.best is None else max(self.deadline - time.monotonic(), 0.0)

    def _try(self, variant: Variant, max_rounds: int = _MAX_ROUNDS) -> None:
        if self._seconds_left() == 0:
            self.say(f"{variant}: not tried within the budget of {self.candidates.budget:g} s")
            return
        self.tried += 1
        try:
            engine = self._build(variant)
            entry = _Entry(variant, engine, self._time(variant, engine))
            self.say(f"{variant}: {entry.timing.rate:,.0f} samples/s, {show_bytes(entry.timing.peak_memory or 0)}")
            self.first = self.first or entry
            if self.best is None or (self._beats(entry, self.best, max_rounds) and self._agrees(entry)):
                self.best = entry
        except Failure as failure:
            self.failures[str(variant)] = failure
            if failure.status == "timed out" and self._seconds_left() == 0:
                self.say(f"{variant}: not done within the budget of {self.candidates.budget:g} s")
            else:
                self.say(f"{variant}: {failure}")

    def _time(self, variant: Variant, engine: Engine) -> Timing:
        trial = TimingTrial(steps=8, seconds=3.0, micro_batch_size=variant.micro_batch_size)
        return self.launcher.run(with_headroom(engine), trial, self._seconds_left())

    def _beats(self, entry: _Entry, best: _Entry, max_rounds: int) -> bool:
        """Whether ``entry`` is faster. A machine's speed varies, so if it is close the two are timed again in turn."""
        ratios = [entry.timing.rate / best.timing.rate]
        while len(ratios) < max_rounds and abs(math.log(statistics.median(ratios))) < _CLOSE / len(ratios):
            left = self._seconds_left() or 0.0
            if left < self.candidates.budget / 2:  # the rest is for the check of agreement, and for the others
                break
            rates = [self._time(one.variant, one.engine).rate for one in (best, entry)]
            ratios.append(rates[1] / rates[0])
            self.say(f"{entry.variant} against {best.variant} again: {ratios[-1]:.2f}x")
        return statistics.median(ratios) > _MIN_SPEEDUP

    def _build(self, variant: Variant) -> Engine:
        try:
            return build(variant, self.candidates)
        except UnsupportedError as error:
            raise Failure("refused", str(error)) from error

    def _try_smaller_micro_batches(self, variant: Variant) -> None:
        try:
            engine = self._build(variant)
            size, timing = largest_micro_batch_size(
                self.launcher, engine, self.summary.batch_size, lambda line: self.say(f"{variant}: {line}")
            )
        except Failure as failure:
            self.failures[str(variant)] = failure
        else:
            self.first = self.best = _Entry(dataclasses.replace(variant, micro_batch_size=size), engine, timing)

    def _agrees(self, entry: _Entry) -> bool:
        first = self.first
        assert first is not None
        if self.parity is None:
            sizes = [variant.options.get("nproc", 1) for variant in (*self.candidates.plain, *self.candidates.thrifty)]
            micro_batch_size = common_micro_batch_size(first.timing.properties, [*sizes, entry.engine.data_size], [])
            self.parity = ParityCheck(
                self.launcher,
                first.engine,
                first.timing.properties,
                micro_batch_size,
                _AGREEMENT_STEPS,
                self._seconds_left,
            )
        found = self.parity.check(entry.engine)
        cause = unexplained_gap(entry.timing, first.timing) if found.agrees else found.cause
        if cause is not None:
            self.say(f"{entry.variant}: dropped, for it does not agree with {first.variant}. {cause}")
        return cause is None

    def _reason(self, best: _Entry) -> str:
        first = self.first
        rate = f"{best.timing.rate:,.0f} samples/s"
        assert first is not None
        if best is not first:
            size = self.parity.micro_batch_size if self.parity else None
            given = f" given --micro-batch-size={size}" if size and not first.timing.properties.micro_batch_size else ""
            return f"{rate}, {best.timing.rate / first.timing.rate:.2f}x {first.variant}, with which it agrees{given}"
        if self._is_short_of_memory() and first.variant != self.candidates.plain[0]:
            return f"{rate}; it fits, where {self.candidates.plain[0]} does not, and so was not checked against that"
        return f"{rate}; no other of the {self.tried} tried is faster and agrees" if self.tried > 1 else rate

    def _nothing_ran(self) -> BaseException:
        failures = list(self.failures.values())
        if failures[0].status == "crashed" or isinstance(failures[0].__cause__, UnsendableError):
            return failures[0].__cause__ or failures[0]  # the script's own error, as any engine would raise it
        lines = "".join(f"\n  {name}: {failure}" for name, failure in self.failures.items())
        return ConfigError(f"No engine that 'auto' has tried can run this job. Allow more memory, or name one.{lines}")
