"""Runs the passes that agreement is judged by."""

from __future__ import annotations

import dataclasses
import shutil
from collections.abc import Callable
from pathlib import Path

import torch

from powertrain.checkpoints.reader import Checkpoint
from powertrain.engines.engine import Engine
from powertrain.runners.trials.launcher import Bench
from powertrain.runners.trials.parity import diagnose
from powertrain.runners.trials.parity.record import Trace, Traced
from powertrain.runners.trials.parity.tolerances import TOLERANCES, Judge, Mismatch, movement_gap
from powertrain.runners.trials.traits import Traits

_LOSS_SCALE = 1024.0  # the usual one overflows at first, and the skipped updates would be a mismatch


@dataclasses.dataclass
class Agreement:
    agrees: bool | None  # None if it cannot be told
    precision: str  # whose tolerance applies
    losses: list[float | None]
    loss_differences: list[float] = dataclasses.field(default_factory=list)
    weight_differences: list[float] = dataclasses.field(default_factory=list)  # against the weights' movement
    allowed_weight_differences: list[float] = dataclasses.field(default_factory=list)
    weight_difference: float = 0.0  # the largest, after the last step
    mismatch: Mismatch | None = None
    finding: str = ""
    cause: str = ""


def common_piece(traits: Traits, data_sizes: list[int], given: list[int | None]) -> int | None:
    """The micro-batch size of the pass. A script that needs none is held to agree without one."""
    if sizes := [size for size in (traits.micro_batch_size, *given) if size]:
        return min(sizes)
    return max(2, -(-traits.batch_size // max(data_sizes))) if traits.needs_fixed_pieces else None


class Referee:
    def __init__(
        self,
        bench: Bench,
        first: Engine,
        traits: Traits,
        micro_batch_size: int | None,
        steps: int,
        seconds: Callable[[], float | None],
        log: Path | None = None,
    ) -> None:
        self.bench, self.engine, self.traits, self.seconds, self.log = bench, first, traits, seconds, log
        self.micro_batch_size, self.steps = micro_batch_size, steps
        self.folder = bench.scratch / "agreement"
        shutil.rmtree(self.folder, ignore_errors=True)
        self.first = self._trace(first, log, "expected")
        self._judges: dict[str, Judge] = {}

    def _trace(self, engine: Engine, log: Path | None, keep_as: str | None = None, nudge: float = 0.0) -> Trace:
        if engine.precision == "fp16" and "initial_loss_scale" not in engine.given_options:
            engine = engine.replace(initial_loss_scale=_LOSS_SCALE)
        trial = Traced(
            self.steps,
            self.folder / "start",
            self.folder / keep_as if keep_as else None,
            nudge,
            self.traits.draws_in_forward,
            micro_batch_size=self.micro_batch_size,
        )
        return self.bench.run(engine, trial, self.seconds(), log)

    def _judge(self, precision: str, needs_drift: bool) -> Judge:
        tolerance = TOLERANCES[precision]
        if needs_drift and precision not in self._judges:
            # Both ways, so that an activation at the edge of a kink crosses it in one of them.
            controls = [self._trace(self.engine, self.log, nudge=sign * tolerance.nudge) for sign in (1, -1)]
            self._judges[precision] = Judge(self.first, controls, tolerance)
        return self._judges.get(precision) or Judge(self.first, [], tolerance)

    def of_first(self) -> Agreement:
        return Agreement(True, self.engine.precision, _losses(self.first))

    def check(self, engine: Engine, log: Path | None = None) -> Agreement:
        trace, first = self._trace(engine, log, "actual"), self.first
        precisions = {engine.precision, self.engine.precision, *["bf16"] * self.traits.has_16_bit_weights}
        precision = max(precisions, key=lambda name: TOLERANCES[name].nudge)
        judge = self._judge(precision, needs_drift=False)
        if judge.first_mismatch(trace):
            judge = self._judge(precision, needs_drift=True)
        mismatch, numbers = judge.first_mismatch(trace), range(min(len(trace.steps), len(first.steps)))
        found = Agreement(
            mismatch is None,
            precision,
            _losses(trace),
            [judge.loss_gap(trace, number) for number in numbers],
            [movement_gap(trace, first, number) for number in numbers],
            [judge.allowed_movement(number) for number in numbers],
            largest_difference(self.folder / "actual", self.folder / "expected", first.parameters),
            mismatch,
        )
        if mismatch is not None:
            has_same_pieces = self.micro_batch_size is not None or engine.data_size == self.engine.data_size
            found.finding = diagnose.describe(mismatch)
            found.cause = diagnose.likely_cause(mismatch, trace, first, self.traits, has_same_pieces)
        if doubt := self._doubt(trace, judge, mismatch):
            found.agrees, found.cause = None, doubt
        elif trace.had_other_weights and mismatch is None:
            found.finding = "get_model built other first weights here, so the first engine's were loaded."
        return found

    def _doubt(self, trace: Trace, judge: Judge, mismatch: Mismatch | None) -> str | None:
        first = self.first
        if mismatch and (trace.has_overflowed or first.has_overflowed):
            return "fp16 overflowed and skipped an update, so the steps do not line up. Lower initial_loss_scale."
        if not any(step.norms or any(step.movement[n].any() for n in step.movement) for step in first.steps):
            return "The first engine made no update, so there is nothing to agree with. Check that its loss is finite."
        if any(diagnose.has_other_data(control, first, 1) for control in judge.controls) or (
            judge.controls and min(judge.loss_gap(control, 0) for control in judge.controls) > 10 * judge.tolerance.loss
        ):
            return (
                "The first engine does not repeat its own first step. Draw from the global generators of torch, "
                "NumPy or Python, or seed your own."
            )
        return None


def _losses(trace: Trace) -> list[float | None]:
    return [sum(step.losses.values()) if step.losses else None for step in trace.steps]


def largest_difference(actual: Path, expected: Path, names: set[str]) -> float:
    ours, theirs = (Checkpoint(path, verify=False).read("model", mapped=True) for path in (actual, expected))
    gaps = [
        (ours[name] - tensor).abs().masked_fill(ours[name] == tensor, 0).nan_to_num(torch.inf).max().item()
        for name, tensor in theirs.items()
        if name in names and tensor.numel() and tensor.is_floating_point()
    ]
    return max(gaps, default=0.0)
