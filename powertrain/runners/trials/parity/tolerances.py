"""Decides whether a trace differs from the reference's by more than rounding.

Training amplifies rounding, by an amount that depends on the model. To measure that drift, the reference engine runs
twice more from slightly perturbed weights. These are the control runs.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from powertrain.runners.trials.parity.record import Sketches, Trace


class Tolerance(NamedTuple):
    """Relative differences that always pass. So does ``DRIFT_FACTOR`` times the drift of the control runs.

    The fields' names are keys of ``report.json``.
    """

    nudge: float  # the relative perturbation of the control runs' initial weights
    loss: float
    gradient: float  # of the first step
    movement: float  # the weights' change since the start
    size_at_most: float  # for the norm of the first gradient, whatever the drift


TOLERANCES = {
    "fp32": Tolerance(nudge=2**-20, loss=1e-4, gradient=1e-3, movement=1e-2, size_at_most=0.02),
    "fp16": Tolerance(nudge=2**-11, loss=2e-3, gradient=1e-2, movement=5e-2, size_at_most=0.1),
    "bf16": Tolerance(nudge=2**-8, loss=1e-2, gradient=3e-2, movement=1e-1, size_at_most=0.2),
}
DRIFT_FACTOR = 5.0
_LAST_DIGITS = 1e-5  # of the weights: a movement below this is mostly rounding


@dataclasses.dataclass
class Mismatch:
    """A difference from the reference. It is a failure where it exceeds ``allowed``."""

    step: int
    quantity: str  # "samples", "loss", "gradient", "weights", "buffers" or "validation"
    difference: float  # relative
    allowed: float
    parameter: str | None = None
    factor: float | None = None  # where the quantity is simply that many times the reference's


def norm(sketches: Iterable[torch.Tensor]) -> float:
    """The L2 norm of all of them together."""
    return math.sqrt(sum(float(sketch.square().sum()) for sketch in sketches))


def _gap(ours: Sketches, theirs: Sketches, names: Iterable[str]) -> float:
    """The norm of the difference. A gradient that one side lacks counts as zero, and NaN on both sides as equal."""
    zero = torch.zeros((), dtype=torch.float64)
    pairs = ((ours.get(name, zero), theirs.get(name, zero)) for name in names)
    return norm(
        torch.where(a.isnan() & b.isnan(), 0, a - b).nan_to_num(math.inf, math.inf, -math.inf) for a, b in pairs
    )


def relative(value: float, expected: float, scale: float = 0.0) -> float:
    """The difference relative to ``expected``, or to ``scale`` if that is larger. NaN on both sides is equal."""
    if value == expected or (math.isnan(value) and math.isnan(expected)):
        return 0.0
    gap = abs(value - expected)
    scale = max(abs(expected), scale)
    return gap / scale if scale and math.isfinite(gap) else math.inf


def movement_gap(trace: Trace, reference: Trace, number: int, of_buffers: bool = False) -> float:
    """How far apart the weights are after step ``number``, from 0, relative to how far the reference's have moved."""
    expected = reference.steps[number].movement
    names = [name for name in expected if (name in reference.parameters) != of_buffers]
    moved = norm(expected[name].nan_to_num() for name in names)
    rounding = _LAST_DIGITS * norm(reference.start[name] for name in names)
    return relative(_gap(trace.steps[number].movement, expected, names), 0.0, moved + rounding)


class TraceComparer:
    """Compares traces with the reference's. A step's ``number`` counts from 0.

    Args:
        reference: The reference engine's trace.
        controls: Those of its control runs. Without any, only the fixed tolerances apply.
        tolerance: For the coarsest precision involved.
    """

    def __init__(self, reference: Trace, controls: Sequence[Trace], tolerance: Tolerance) -> None:
        self.reference = reference
        self.controls = controls
        self.tolerance = tolerance

    def _allowed(self, floor: float, gap: Callable[[Trace, int], float], number: int) -> float:
        """``floor``, or a multiple of the control runs' largest ``gap`` up to this step."""
        drifts = (gap(control, n) for control in self.controls for n in range(min(number + 1, len(control.steps))))
        return max(floor, DRIFT_FACTOR * max(drifts, default=0.0))

    def allowed_movement(self, number: int, of_buffers: bool = False) -> float:
        """The limit for ``movement_gap``."""
        return self._allowed(
            self.tolerance.movement, lambda t, n: movement_gap(t, self.reference, n, of_buffers), number
        )

    def loss_gap(self, trace: Trace, number: int) -> float:
        """The largest relative difference among a step's losses."""
        own = trace.steps[number].losses
        gaps = (
            relative(own.get(name, math.nan), value, self._loss_scale(name))
            for name, value in self.reference.steps[number].losses.items()
        )
        return max(gaps, default=0.0)

    def _loss_scale(self, name: str) -> float:
        """The loss's median size. It may pass through zero, where no relative difference is small."""
        values = [
            abs(value) for step in self.reference.steps if math.isfinite(value := step.losses.get(name, math.nan))
        ]
        return sorted(values)[len(values) // 2] if values else 0.0

    def _allowed_loss(self, number: int) -> float:
        return self._allowed(self.tolerance.loss, self.loss_gap, number)

    def first_mismatch(self, trace: Trace) -> Mismatch | None:
        """The earliest difference that is over its limit, or None if the trace agrees."""
        count = min(len(trace.steps), len(self.reference.steps))
        for number in range(count):
            if found := [m for m in self._checks(trace, number) if not m.difference <= m.allowed]:
                mismatch = found[0]
                mismatch.parameter = next((m.parameter for m in found if m.parameter), self._worst(trace, number))
                mismatch.factor = next((m.factor for m in found if m.factor), None)
                return mismatch
        if len(trace.steps) != len(self.reference.steps):
            return Mismatch(count + 1, "samples", math.inf, 0.0)
        gap = self._valid_gap(trace)
        allowed = max(self._allowed_loss(count - 1), self._valid_drift())
        return None if gap <= allowed else Mismatch(count, "validation", gap, allowed)

    def _valid_gap(self, trace: Trace) -> float:
        gaps = (
            relative(trace.valid_losses.get(name, math.nan), value, self._loss_scale(name.rpartition(" ")[2]))
            for name, value in self.reference.valid_losses.items()
        )
        return max(gaps, default=0.0)

    def _valid_drift(self) -> float:
        return DRIFT_FACTOR * max(map(self._valid_gap, self.controls), default=0.0)

    def _checks(self, trace: Trace, number: int) -> Iterator[Mismatch]:
        ours, theirs = trace.steps[number], self.reference.steps[number]
        step = number + 1
        yield Mismatch(step, "samples", relative(ours.samples, theirs.samples), 0.0)
        yield Mismatch(step, "loss", self.loss_gap(trace, number), self._allowed_loss(number))
        if not number:
            yield from self._gradient_checks(trace)
        for quantity, of_buffers in (("weights", False), ("buffers", True)):
            gap = movement_gap(trace, self.reference, number, of_buffers)
            allowed = self.allowed_movement(number, of_buffers)
            found = Mismatch(step, quantity, gap, allowed)
            if gap > allowed:
                found.parameter = self._worst(trace, number, of_buffers)
                names = [name for name in theirs.movement if name in self.reference.parameters]
                found.factor = None if of_buffers else _factor(ours.movement, theirs.movement, names)
            yield found
        # Drift changes the direction of the weights' movement long before its length. A wrong learning rate scales it.
        allowed = self._allowed(self.tolerance.size_at_most, self._length_gap, number)
        yield Mismatch(step, "weights", self._length_gap(trace, number), allowed, factor=self._length(trace, number))

    def _length(self, trace: Trace, number: int) -> float:
        """How far the weights have moved, relative to the reference's."""
        names = self.reference.parameters.intersection(self.reference.start)
        least = _LAST_DIGITS * norm(self.reference.start[name] for name in names)
        ours, theirs = (
            norm(one.steps[number].movement[name] for name in names) + least for one in (trace, self.reference)
        )
        if ours == theirs or math.isnan(ours + theirs):
            return 1.0
        return ours / theirs if theirs else math.inf

    def _length_gap(self, trace: Trace, number: int) -> float:
        return abs(self._length(trace, number) - 1)

    def _gradient_checks(self, trace: Trace) -> Iterator[Mismatch]:
        """Of the first step. In the weights, Adam and clipping would hide a wrong factor, and later so would drift."""
        expected = self.reference.gradients
        tolerance = self.tolerance
        names = list({**expected, **trace.gradients})
        for key, size in self.reference.steps[0].norms.items():

            def size_gap(other: Trace, number: int, key: str = key, size: float = size) -> float:
                return relative(other.steps[number].norms.get(key, math.nan), size)

            allowed = min(self._allowed(tolerance.gradient, size_gap, 0), tolerance.size_at_most)
            is_parallel = _factor(trace.gradients, expected, names) is not None and size
            factor = trace.steps[0].norms.get(key, 0.0) / size if is_parallel and size_gap(trace, 0) > allowed else None
            yield Mismatch(1, "gradient", size_gap(trace, 0), allowed, factor=factor)
        total = norm(expected.values())

        def check(names: list[str]) -> Mismatch:
            # Where the true gradient is zero there is only rounding, of the size of the others'.
            size = max(norm(expected[name] for name in names if name in expected), 0.01 * total)

            def gap(other: Trace, number: int) -> float:
                return relative(_gap(other.gradients, expected, names), 0.0, size)

            allowed = max(self._allowed(tolerance.gradient, gap, 0), together.allowed if len(names) == 1 else 0.0)
            return Mismatch(1, "gradient", gap(trace, 0), allowed, names[0] if len(names) == 1 else None)

        together = Mismatch(1, "gradient", 0.0, 0.0)
        together = check(names)
        each = sorted((check([name]) for name in names), key=lambda found: -found.difference / found.allowed)
        yield from each[:1]
        factor = _factor(trace.gradients, expected, names)
        yield dataclasses.replace(together, factor=factor if relative(factor or 1, 1) > together.allowed else None)
        along = sum(float(trace.gradients[name] @ expected[name]) for name in expected if name in trace.gradients)
        yield Mismatch(1, "gradient", relative(along, total**2), tolerance.size_at_most + min(together.allowed, 0.1))

    def _worst(self, trace: Trace, number: int, of_buffers: bool = False) -> str | None:
        ours, theirs = trace.steps[number].movement, self.reference.steps[number].movement
        gaps = {
            name: _gap(ours, theirs, [name]) for name in theirs if (name in self.reference.parameters) != of_buffers
        }
        return max(gaps, key=gaps.__getitem__) if any(gaps.values()) else None


def _factor(ours: Sketches, theirs: Sketches, names: list[str]) -> float | None:
    """The factor by which ours are a multiple of theirs, or None if they point in different directions."""
    names = [name for name in names if name in ours and name in theirs]
    sizes = norm(ours[name] for name in names), norm(theirs[name] for name in names)
    along = sum(float(ours[name] @ theirs[name]) for name in names)
    return sizes[0] / sizes[1] if along > 0.98 * sizes[0] * sizes[1] else None
