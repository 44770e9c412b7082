"""Decides whether two traces differ by more than rounding."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from powertrain.runners.trials.parity.record import Sketches, Trace


class Tolerance(NamedTuple):
    """Relative differences that always pass. So does ``DRIFT_FACTOR`` times what the nudge itself causes."""

    nudge: float
    loss: float
    gradient: float
    movement: float
    size_at_most: float  # of the first gradient as a whole, whatever the drift


TOLERANCES = {
    "fp32": Tolerance(nudge=2**-20, loss=1e-4, gradient=1e-3, movement=1e-2, size_at_most=0.02),
    "fp16": Tolerance(nudge=2**-11, loss=2e-3, gradient=1e-2, movement=5e-2, size_at_most=0.1),
    "bf16": Tolerance(nudge=2**-8, loss=1e-2, gradient=3e-2, movement=1e-1, size_at_most=0.2),
}
DRIFT_FACTOR = 5.0
_LAST_DIGITS = 1e-5  # of the weights: a movement below this is mostly rounding


@dataclasses.dataclass
class Mismatch:
    step: int
    quantity: str  # "samples", "loss", "gradient", "weights", "buffers" or "validation"
    difference: float  # relative
    allowed: float
    parameter: str | None = None
    factor: float | None = None  # where the quantity is simply that many times the first engine's


def norm(sketches: Iterable[torch.Tensor]) -> float:
    return math.sqrt(sum(float(sketch.square().sum()) for sketch in sketches))


def _gap(ours: Sketches, theirs: Sketches, names: Iterable[str]) -> float:
    """A gradient that one side lacks counts as zero, and NaN on both sides as equal."""
    zero = torch.zeros((), dtype=torch.float64)
    pairs = ((ours.get(name, zero), theirs.get(name, zero)) for name in names)
    return norm(
        torch.where(a.isnan() & b.isnan(), 0, a - b).nan_to_num(math.inf, math.inf, -math.inf) for a, b in pairs
    )


def relative(value: float, expected: float, scale: float = 0.0) -> float:
    if value == expected or (math.isnan(value) and math.isnan(expected)):
        return 0.0
    gap, scale = abs(value - expected), max(abs(expected), scale)
    return gap / scale if scale and math.isfinite(gap) else math.inf


def movement_gap(trace: Trace, first: Trace, number: int, of_buffers: bool = False) -> float:
    """How far the weights are apart, against how far the first engine has moved them."""
    expected = first.steps[number].movement
    names = [name for name in expected if (name in first.parameters) != of_buffers]
    moved = norm(expected[name].nan_to_num() for name in names) + _LAST_DIGITS * norm(
        first.start[name] for name in names
    )
    return relative(_gap(trace.steps[number].movement, expected, names), 0.0, moved)


class Judge:
    """Holds traces to the first engine's. ``controls`` are that engine's own, from weights nudged both ways."""

    def __init__(self, first: Trace, controls: Sequence[Trace], tolerance: Tolerance) -> None:
        self.first, self.controls, self.tolerance = first, controls, tolerance

    def _allowed(self, floor: float, gap: Callable[[Trace, int], float], number: int) -> float:
        drifts = (gap(control, n) for control in self.controls for n in range(min(number + 1, len(control.steps))))
        return max(floor, DRIFT_FACTOR * max(drifts, default=0.0))

    def allowed_movement(self, number: int, of_buffers: bool = False) -> float:
        return self._allowed(self.tolerance.movement, lambda t, n: movement_gap(t, self.first, n, of_buffers), number)

    def loss_gap(self, trace: Trace, number: int) -> float:
        own = trace.steps[number].losses
        gaps = (
            relative(own.get(name, math.nan), value, self._loss_scale(name))
            for name, value in self.first.steps[number].losses.items()
        )
        return max(gaps, default=0.0)

    def _loss_scale(self, name: str) -> float:
        """A loss may pass through zero, where no relative difference is small."""
        values = [abs(value) for step in self.first.steps if math.isfinite(value := step.losses.get(name, math.nan))]
        return sorted(values)[len(values) // 2] if values else 0.0

    def allowed_loss(self, number: int) -> float:
        return self._allowed(self.tolerance.loss, self.loss_gap, number)

    def first_mismatch(self, trace: Trace) -> Mismatch | None:
        count = min(len(trace.steps), len(self.first.steps))
        for number in range(count):
            if found := [m for m in self._checks(trace, number) if not m.difference <= m.allowed]:
                mismatch = found[0]
                mismatch.parameter = next((m.parameter for m in found if m.parameter), self._worst(trace, number))
                mismatch.factor = next((m.factor for m in found if m.factor), None)
                return mismatch
        if len(trace.steps) != len(self.first.steps):
            return Mismatch(count + 1, "samples", math.inf, 0.0)
        gap, allowed = self._valid_gap(trace), max(self.allowed_loss(count - 1), self._valid_drift())
        return None if gap <= allowed else Mismatch(count, "validation", gap, allowed)

    def _valid_gap(self, trace: Trace) -> float:
        gaps = (
            relative(trace.valid_losses.get(name, math.nan), value, self._loss_scale(name.rpartition(" ")[2]))
            for name, value in self.first.valid_losses.items()
        )
        return max(gaps, default=0.0)

    def _valid_drift(self) -> float:
        return DRIFT_FACTOR * max(map(self._valid_gap, self.controls), default=0.0)

    def _checks(self, trace: Trace, number: int) -> Iterator[Mismatch]:
        ours, theirs, step = trace.steps[number], self.first.steps[number], number + 1
        yield Mismatch(step, "samples", relative(ours.samples, theirs.samples), 0.0)
        yield Mismatch(step, "loss", self.loss_gap(trace, number), self.allowed_loss(number))
        if not number:
            yield from self._gradient_checks(trace)
        for quantity, of_buffers in (("weights", False), ("buffers", True)):
            gap, allowed = (
                movement_gap(trace, self.first, number, of_buffers),
                self.allowed_movement(number, of_buffers),
            )
            found = Mismatch(step, quantity, gap, allowed)
            if gap > allowed:
                found.parameter = self._worst(trace, number, of_buffers)
                names = [name for name in theirs.movement if name in self.first.parameters]
                found.factor = None if of_buffers else _factor(ours.movement, theirs.movement, names)
            yield found
        # Drift turns the weights' way long before it changes its length, as a wrong learning rate does.
        allowed = self._allowed(self.tolerance.size_at_most, self._length_gap, number)
        yield Mismatch(step, "weights", self._length_gap(trace, number), allowed, factor=self._length(trace, number))

    def _length(self, trace: Trace, number: int) -> float:
        """How far the weights have moved, against the first engine's."""
        names = self.first.parameters.intersection(self.first.start)
        least = _LAST_DIGITS * norm(self.first.start[name] for name in names)
        ours, theirs = (norm(one.steps[number].movement[name] for name in names) + least for one in (trace, self.first))
        return 1.0 if ours == theirs or math.isnan(ours + theirs) else ours / theirs if theirs else math.inf

    def _length_gap(self, trace: Trace, number: int) -> float:
        return abs(self._length(trace, number) - 1)

    def _gradient_checks(self, trace: Trace) -> Iterator[Mismatch]:
        """Adam and clipping hide a wrong factor from the weights, and later steps drown it in drift."""
        expected, tolerance = self.first.gradients, self.tolerance
        names = list({**expected, **trace.gradients})
        for key, size in self.first.steps[0].norms.items():

            def size_gap(other: Trace, number: int, key: str = key, size: float = size) -> float:
                return relative(other.steps[number].norms.get(key, math.nan), size)

            allowed = min(self._allowed(tolerance.gradient, size_gap, 0), tolerance.size_at_most)
            is_parallel = _factor(trace.gradients, expected, names) is not None and size
            factor = trace.steps[0].norms.get(key, 0.0) / size if is_parallel and size_gap(trace, 0) > allowed else None
            yield Mismatch(1, "gradient", size_gap(trace, 0), allowed, factor=factor)
        whole = norm(expected.values())

        def check(names: list[str]) -> Mismatch:
            # Where the true gradient is zero there is only rounding, of the size of the others'.
            size = max(norm(expected[name] for name in names if name in expected), 0.01 * whole)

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
        yield Mismatch(1, "gradient", relative(along, whole**2), tolerance.size_at_most + min(together.allowed, 0.1))

    def _worst(self, trace: Trace, number: int, of_buffers: bool = False) -> str | None:
        ours, theirs = trace.steps[number].movement, self.first.steps[number].movement
        gaps = {name: _gap(ours, theirs, [name]) for name in theirs if (name in self.first.parameters) != of_buffers}
        return max(gaps, key=gaps.__getitem__) if any(gaps.values()) else None


def _factor(ours: Sketches, theirs: Sketches, names: list[str]) -> float | None:
    """The number that turns theirs into ours, if one does."""
    names = [name for name in names if name in ours and name in theirs]
    sizes = norm(ours[name] for name in names), norm(theirs[name] for name in names)
    along = sum(float(ours[name] @ theirs[name]) for name in names)
    return sizes[0] / sizes[1] if along > 0.98 * sizes[0] * sizes[1] else None
