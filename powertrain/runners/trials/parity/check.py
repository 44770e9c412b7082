"""The parity check: records a few steps on a reference engine and on others, and compares them."""

from __future__ import annotations

import dataclasses
import shutil
from collections.abc import Callable
from pathlib import Path

import torch

from powertrain.checkpoints.reader import Checkpoint
from powertrain.engines.engine import Engine
from powertrain.runners.trials.job_properties import JobProperties
from powertrain.runners.trials.launcher import TrialLauncher
from powertrain.runners.trials.parity import diagnose
from powertrain.runners.trials.parity.record import RecordingTrial, Trace
from powertrain.runners.trials.parity.tolerances import TOLERANCES, Mismatch, TraceComparer, movement_gap

_LOSS_SCALE = 1024.0  # the usual one overflows at first, and the skipped updates would be a mismatch


@dataclasses.dataclass
class Agreement:
    """One engine's result. The lists have an entry for each step. The fields' names are keys of ``report.json``."""

    agrees: bool | None  # None if it cannot be told
    precision: str  # whose tolerance applies
    losses: list[float | None]
    loss_differences: list[float] = dataclasses.field(default_factory=list)
    weight_differences: list[float] = dataclasses.field(default_factory=list)  # relative to their movement
    allowed_weight_differences: list[float] = dataclasses.field(default_factory=list)
    weight_difference: float = 0.0  # the largest, after the last step
    mismatch: Mismatch | None = None
    finding: str = ""
    cause: str = ""
    is_identical: bool = False  # in exact mode: the losses, gradient norms and last weights have the same bits


def common_micro_batch_size(properties: JobProperties, data_sizes: list[int], given: list[int | None]) -> int | None:
    """The micro-batch size with which all engines are checked.

    Args:
        properties: Of the job.
        data_sizes: Each engine's data-parallel world size.
        given: Each engine's own micro-batch size, if it has one.

    Returns:
        None for a job that should not need one, so that a loss which depends on it is reported.
    """
    if sizes := [size for size in (properties.micro_batch_size, *given) if size]:
        return min(sizes)
    return max(2, -(-properties.batch_size // max(data_sizes))) if properties.needs_fixed_micro_batches else None


class ParityCheck:
    """Records the reference engine's steps at once. ``check`` then compares another engine with them.

    Args:
        launcher: Runs the trials.
        reference: The reference engine.
        properties: Of the job, from a timing trial.
        micro_batch_size: For all engines.
        steps: How many are compared.
        seconds: Gives the time limit of the next trial.
        log: A file for the reference's output.
    """

    def __init__(
        self,
        launcher: TrialLauncher,
        reference: Engine,
        properties: JobProperties,
        micro_batch_size: int | None,
        steps: int,
        seconds: Callable[[], float | None],
        log: Path | None = None,
    ) -> None:
        self.launcher = launcher
        self.engine = reference
        self.properties = properties
        self.micro_batch_size = micro_batch_size
        self.steps = steps
        self.seconds = seconds
        self.log = log
        self.folder = launcher.scratch / "agreement"
        shutil.rmtree(self.folder, ignore_errors=True)
        self.reference = self._trace(reference, log, "expected")
        self._comparers: dict[str, TraceComparer] = {}

    def _trace(self, engine: Engine, log: Path | None, keep_as: str | None = None, nudge: float = 0.0) -> Trace:
        if engine.precision == "fp16" and "initial_loss_scale" not in engine.given_options:
            engine = engine.replace(initial_loss_scale=_LOSS_SCALE)
        trial = RecordingTrial(
            self.steps,
            self.folder / "start",
            self.folder / keep_as if keep_as else None,
            nudge,
            self.properties.uses_rng_in_forward,
            micro_batch_size=self.micro_batch_size,
        )
        return self.launcher.run(engine, trial, self.seconds(), log)

    def _comparer(self, precision: str, needs_drift: bool) -> TraceComparer:
        tolerance = TOLERANCES[precision]
        if needs_drift and precision not in self._comparers:
            # Both ways, so that an activation at the edge of a kink crosses it in one of them.
            controls = [self._trace(self.engine, self.log, nudge=sign * tolerance.nudge) for sign in (1, -1)]
            self._comparers[precision] = TraceComparer(self.reference, controls, tolerance)
        return self._comparers.get(precision) or TraceComparer(self.reference, [], tolerance)

    def of_reference(self) -> Agreement:
        """The reference's own entry."""
        return Agreement(True, self.engine.precision, _losses(self.reference))

    def check(self, engine: Engine, log: Path | None = None) -> Agreement:
        """Record ``engine``'s steps, with its output in ``log``, and compare them. A failed trial raises Failure."""
        trace = self._trace(engine, log, "actual")
        reference = self.reference
        precisions = {engine.precision, self.engine.precision}
        if self.properties.has_16_bit_weights:
            precisions.add("bf16")
        precision = max(precisions, key=lambda name: TOLERANCES[name].nudge)
        comparer = self._comparer(precision, needs_drift=False)
        if comparer.first_mismatch(trace):  # only then are the control runs worth their time
            comparer = self._comparer(precision, needs_drift=True)
        mismatch = comparer.first_mismatch(trace)
        numbers = range(min(len(trace.steps), len(reference.steps)))
        found = Agreement(
            mismatch is None,
            precision,
            _losses(trace),
            [comparer.loss_gap(trace, number) for number in numbers],
            [movement_gap(trace, reference, number) for number in numbers],
            [comparer.allowed_movement(number) for number in numbers],
            _largest_difference(self.folder / "actual", self.folder / "expected", reference.parameters),
            mismatch,
        )
        if mismatch is not None:
            has_same_micro_batches = self.micro_batch_size is not None or engine.data_size == self.engine.data_size
            found.finding = diagnose.describe(mismatch)
            found.cause = diagnose.likely_cause(mismatch, trace, reference, self.properties, has_same_micro_batches)
        elif trace.exact_conditions is not None and trace.exact_conditions == reference.exact_conditions:
            found.agrees = found.is_identical = not found.weight_difference and _numbers(trace) == _numbers(reference)
            found.finding = "" if found.is_identical else "It is close, but exact mode promises the same bits."
            found.cause = (
                "" if found.is_identical else "Look for code that depends on the rank, or keeps state on each."
            )
        if doubt := self._doubt(trace, comparer, mismatch):
            found.agrees = None
            found.cause = doubt
        elif trace.had_other_weights and mismatch is None:
            found.finding = "get_model built other initial weights here, so the first engine's were loaded."
        return found

    def _doubt(self, trace: Trace, comparer: TraceComparer, mismatch: Mismatch | None) -> str | None:
        """Why the comparison says nothing, or None if it is valid."""
        reference = self.reference
        if mismatch and (trace.has_overflowed or reference.has_overflowed):
            return "fp16 overflowed and skipped an update, so the steps do not line up. Lower initial_loss_scale."
        if not any(step.norms or any(step.movement[n].any() for n in step.movement) for step in reference.steps):
            return "The first engine made no update, so there is nothing to agree with. Check that its loss is finite."
        if any(diagnose.has_other_data(control, reference, 1) for control in comparer.controls) or (
            comparer.controls
            and min(comparer.loss_gap(control, 0) for control in comparer.controls) > 10 * comparer.tolerance.loss
        ):
            return (
                "The first engine does not repeat its own first step. Draw from the global generators of torch, "
                "NumPy or Python, or seed your own."
            )
        return None


def _numbers(trace: Trace) -> str:
    """As text, in which a NaN equals itself."""
    tables = [table for step in trace.steps for table in (step.losses, step.norms)]
    return repr([sorted(table.items()) for table in (*tables, trace.valid_losses)])


def _losses(trace: Trace) -> list[float | None]:
    return [sum(step.losses.values()) if step.losses else None for step in trace.steps]


def _largest_difference(actual: Path, expected: Path, names: set[str]) -> float:
    ours, theirs = (Checkpoint(path, verify=False).read("model", mapped=True) for path in (actual, expected))
    gaps = [
        (ours[name] - tensor).abs().masked_fill(ours[name] == tensor, 0).nan_to_num(torch.inf).max().item()
        for name, tensor in theirs.items()
        if name in names and tensor.numel() and tensor.is_floating_point()
    ]
    return max(gaps, default=0.0)
