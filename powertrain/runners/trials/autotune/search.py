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
from powertrain.runners.trials.autotune.micro_batch_size import largest_piece, with_headroom
from powertrain.runners.trials.job_summary import Outline
from powertrain.runners.trials.launcher import Bench, Failure
from powertrain.runners.trials.parity.check import Referee, common_piece
from powertrain.runners.trials.parity.diagnose import unexplained_gap
from powertrain.runners.trials.timing import Timed, Timing
from powertrain.sizes import show_bytes

_WORTH_CHANGING = 1.03  # a later candidate is less plain, so it has to be this much faster
_WORTH_COMPILING = 60.0  # seconds of training; compiling takes about as long
_WORTH_SWITCHING = 0.005  # seconds of a step
_AGREEMENT_STEPS = 4
_CLOSE, _MOST_RACES = 0.3, 3


class Choice(NamedTuple):
    variant: Variant
    reason: str
    most_steps: float | None = None  # of a run that it holds for; a longer one would pay for compiling


class _Entry(NamedTuple):
    variant: Variant
    engine: Engine
    timing: Timing


def build(variant: Variant, candidates: Candidates) -> Engine:
    return get_engine(variant.name, **{**candidates.shared_options, **variant.options})


class Search:
    def __init__(
        self, bench: Bench, candidates: Candidates, outline: Outline, may_cut: bool, say: Callable[[str], None]
    ) -> None:
        """``may_cut`` allows smaller micro-batches, if nothing fits without."""
        self.bench, self.candidates, self.outline, self.may_cut, self.say = bench, candidates, outline, may_cut, say
        self.deadline = time.monotonic() + candidates.budget
        self.first: _Entry | None = None
        self.best: _Entry | None = None
        self.referee: Referee | None = None
        self.failures: dict[str, Failure] = {}
        self.tried = 0

    def run(self) -> Choice:
        candidates = self.candidates
        self._try(candidates.plain[0])
        switched = self._try_switches()
        for variant in candidates.plain[1:]:
            self._try(variant.but(**switched))
        is_short_of_memory = any(failure.status == "out of memory" for failure in self.failures.values())
        if is_short_of_memory or (self.best and self.best.engine.world_size > 1):
            for variant in candidates.thrifty:
                self._try(variant.but(**switched))
        for variant in (*candidates.plain, *candidates.thrifty) if self.may_cut else ():
            if self.best is None and getattr(self.failures.get(str(variant)), "status", "") == "out of memory":
                self._try_in_pieces(variant)
        if self.best is None:
            raise self._nothing_ran()
        most_steps = None
        for options in candidates.tunings:
            if "compile" in options and self._run_seconds(self.best) < _WORTH_COMPILING:
                self.say("compile: not tried, since the run is too short to pay for it")
                most_steps = 2 * _WORTH_COMPILING / sum(self.best.timing.step_seconds.values())
            else:
                self._try(self.best.variant.but(**options))
        return Choice(self.best.variant, self._reason(self.best), most_steps)

    def _try_switches(self) -> dict[str, bool]:
        """Those that have paid. A small step has no large tensors to gain on."""
        switched = {}
        for name in self.candidates.switches:
            best = self.best
            if best is None or sum(best.timing.step_seconds.values()) < _WORTH_SWITCHING:
                break
            if name != "channels_last" or self.outline.has_convolutions:
                self._try(best.variant.but(**{name: True}), most_races=2)
                switched.update({name: True} if self.best is not best else {})
        return switched

    def _run_seconds(self, entry: _Entry) -> float:
        return (self.outline.total_steps or float("inf")) * sum(entry.timing.step_seconds.values())

    def _seconds_left(self) -> float | None:
        return None if self.best is None else max(self.deadline - time.monotonic(), 0.0)

    def _try(self, variant: Variant, most_races: int = _MOST_RACES) -> None:
        if self._seconds_left() == 0:
            self.say(f"{variant}: not tried within the budget of {self.candidates.budget:g} s")
            return
        self.tried += 1
        try:
            engine = self._build(variant)
            entry = _Entry(variant, engine, self._time(variant, engine))
            self.say(f"{variant}: {entry.timing.rate:,.0f} samples/s, {show_bytes(entry.timing.peak_memory or 0)}")
            self.first = self.first or entry
            if self.best is None or (self._beats(entry, self.best, most_races) and self._agrees(entry)):
                self.best = entry
        except Failure as failure:
            self.failures[str(variant)] = failure
            is_late = failure.status == "timed out" and self._seconds_left() == 0
            self.say(
                f"{variant}: {f'not done within the budget of {self.candidates.budget:g} s' if is_late else failure}"
            )

    def _time(self, variant: Variant, engine: Engine) -> Timing:
        trial = Timed(steps=8, seconds=3.0, micro_batch_size=variant.micro_batch_size)
        return self.bench.run(with_headroom(engine), trial, self._seconds_left())

    def _beats(self, entry: _Entry, best: _Entry, most_races: int) -> bool:
        """A machine's speed wanders, so a close race is run again, with the two in turn."""
        ratios = [entry.timing.rate / best.timing.rate]
        while len(ratios) < most_races and abs(math.log(statistics.median(ratios))) < _CLOSE / len(ratios):
            left = self._seconds_left() or 0.0
            if left < self.candidates.budget / 2:  # the rest is for the check of agreement, and for the others
                break
            rates = [self._time(one.variant, one.engine).rate for one in (best, entry)]
            ratios.append(rates[1] / rates[0])
            self.say(f"{entry.variant} against {best.variant} again: {ratios[-1]:.2f}x")
        return statistics.median(ratios) > _WORTH_CHANGING

    def _build(self, variant: Variant) -> Engine:
        try:
            return build(variant, self.candidates)
        except UnsupportedError as error:
            raise Failure("refused", str(error)) from error

    def _try_in_pieces(self, variant: Variant) -> None:
        try:
            engine = self._build(variant)
            size, timing = largest_piece(
                self.bench, engine, self.outline.batch_size, lambda line: self.say(f"{variant}: {line}")
            )
        except Failure as failure:
            self.failures[str(variant)] = failure
        else:
            self.first = self.best = _Entry(dataclasses.replace(variant, micro_batch_size=size), engine, timing)

    def _agrees(self, entry: _Entry) -> bool:
        first = self.first
        assert first is not None
        if self.referee is None:
            sizes = [variant.options.get("nproc", 1) for variant in (*self.candidates.plain, *self.candidates.thrifty)]
            micro_batch = common_piece(first.timing.traits, [*sizes, entry.engine.data_size], [])
            self.referee = Referee(
                self.bench, first.engine, first.timing.traits, micro_batch, _AGREEMENT_STEPS, self._seconds_left
            )
        found = self.referee.check(entry.engine)
        cause = unexplained_gap(entry.timing, first.timing) if found.agrees else found.cause
        if cause is not None:
            self.say(f"{entry.variant}: dropped, for it does not agree with {first.variant}. {cause}")
        return cause is None

    def _reason(self, best: _Entry) -> str:
        first, rate = self.first, f"{best.timing.rate:,.0f} samples/s"
        assert first is not None
        if best is not first:
            micro_batch = (
                None if first.timing.traits.micro_batch_size else self.referee and self.referee.micro_batch_size
            )
            given = f" given --micro-batch-size={micro_batch}" if micro_batch else ""
            return f"{rate}, {best.timing.rate / first.timing.rate:.2f}x {first.variant}, with which it agrees{given}"
        if any(failure.status == "out of memory" for failure in self.failures.values()) and (
            first.variant != self.candidates.plain[0]
        ):
            return f"{rate}; it fits, where {self.candidates.plain[0]} does not, and so was not checked against that"
        return f"{rate}; no other of the {self.tried} tried is faster and agrees" if self.tried > 1 else rate

    def _nothing_ran(self) -> BaseException:
        failures = list(self.failures.values())
        if failures[0].status == "crashed" or isinstance(failures[0].__cause__, UnsendableError):
            return failures[0].__cause__ or failures[0]  # the script's own error, as any engine would raise it
        lines = "".join(f"\n  {name}: {failure}" for name, failure in self.failures.items())
        return ConfigError(f"No engine that 'auto' has tried can run this job. Allow more memory, or name one.{lines}")
