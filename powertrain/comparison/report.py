"""The result of a comparison: a row for each engine, a summary of their agreement, and a recommendation."""

from __future__ import annotations

import dataclasses
import shlex
from typing import Any

from powertrain.comparison.rows import Row
from powertrain.engines.machine import describe_machine, installed_versions
from powertrain.runners.trials.parity.tolerances import DRIFT_FACTOR, TOLERANCES
from powertrain.sizes import show_bytes
from powertrain.strict_json import as_json

_MIN_NOISE = 0.05  # a smaller difference in speed never counts
_MIN_TIMED_STEPS = 5  # with fewer, no engine is ranked above another


@dataclasses.dataclass(repr=False)
class Report:
    """What ``compare`` returns. It prints as its table.

    ``engines``, ``passed``, ``recommendation`` and ``as_dict()`` are public; the rest may change.
    """

    title: str
    rows: list[Row]
    steps: int
    is_full_run: bool
    reference: Row | None = None  # the engine that the others are compared with
    micro_batch_size: int | None = None  # with which agreement was checked
    notes: list[str] = dataclasses.field(default_factory=list)

    def __repr__(self) -> str:
        from powertrain.comparison.tables import for_terminal

        return for_terminal(self)

    @property
    def engines(self) -> list[dict[str, Any]]:
        """An entry for each engine, as in ``report.json``."""
        return [as_json(row.as_dict(self.is_full_run)) for row in self.rows]

    @property
    def passed(self) -> bool:
        """Whether an engine has run, and none has crashed, timed out, or failed to show that it agrees."""
        return self.reference is not None and not any(row.is_faulty or _is_undecided(row) for row in self.rows)

    @property
    def timed(self) -> list[Row]:
        return [row for row in self.rows if row.timings]

    @property
    def noise(self) -> float:
        """The largest relative difference in speed between two runs of the same engine."""
        medians = ([timing.rate for timing in row.timings] for row in self.timed)
        return max([_MIN_NOISE, *(max(rates) / min(rates) - 1 for rates in medians)])

    @property
    def _agreeing(self) -> list[Row]:
        return [row for row in self.timed if row.agrees and not row.failure]

    def fastest(self) -> list[Row]:
        """The fastest engine of those that agree, followed by all that it does not beat by more than the noise."""
        rows = sorted(self._agreeing, key=lambda row: -row.rate)
        if not rows or _is_too_short(rows):
            return rows
        lower_quartile, best, _ = rows[0].rates
        return [row for row in rows if row.rates[2] >= lower_quartile or row.rate * (1 + self.noise) >= best]

    @property
    def recommended(self) -> Row | None:
        """Among the fastest, the reference; or else the one that needs the least memory."""
        return min(
            self.fastest(), key=lambda row: (row is not self.reference, row.timing.job_memory or 0), default=None
        )

    @property
    def summary(self) -> str:
        """One sentence on which engines agree with the reference, or on what went wrong."""
        if self.reference is None:
            return "No engine has run to the end."
        label = self.reference.label
        others = [row for row in self.rows if row is not self.reference]
        problems = [
            _clause(
                [row for row in others if row.agrees is False], f"disagrees with {label}", f"disagree with {label}"
            ),
            _clause([row for row in others if row.status == "crashed"], "has crashed", "have crashed"),
            _clause([row for row in others if row.status == "timed out"], "has timed out", "have timed out"),
            _clause([row for row in others if _is_undecided(row)], "could not be judged", "could not be judged"),
        ]
        if any(problems):
            return "; ".join(filter(None, problems)) + "."
        agreeing = [row for row in others if row.agrees]
        if len(agreeing) > 3:
            return f"All {len(agreeing)} other engines that ran agree with {label}."
        if agreeing:
            return f"{_clause(agreeing, 'agrees', 'agree')} with {label}."
        return f"Only {label} has run, so there is nothing to compare."

    @property
    def recommendation(self) -> str:
        """The flags of the engine to use, and why."""
        chosen, fastest, reference = self.recommended, self.fastest(), self.reference
        if chosen is None or reference is None:
            return "There is no engine to recommend."
        gain = "" if chosen is reference else f", at {chosen.rate / reference.rate:.2f}x the speed of {reference.label}"
        if len(self._agreeing) == 1:
            why = "it is the only one that has run and is not in doubt"
        elif len(fastest) == 1:
            why = f"it is the fastest{gain}, by more than the noise of {self.noise:.0%}"
        else:
            tie = f"{_listed(fastest)} are level within the noise"
            if _is_too_short(fastest):
                tie = "the run is too short to rank them"
            choice = "it is the first" if chosen is reference else f"it needs the least memory of them{gain}"
            why = f"no engine wins, since {tie}; {choice}"
        text = f"Use {shlex.join(chosen.variant.flags())}: {why}."
        smallest = min(self._agreeing, key=lambda row: row.timing.peak_memory or 0)
        least, own = smallest.timing.peak_memory or 0, chosen.timing.peak_memory or 0
        if least < 0.9 * own:
            text += f" If memory is short, {smallest.label} needs {show_bytes(least)} a process, not {show_bytes(own)}."
        return text

    def all_notes(self) -> list[str]:
        """``notes``, and those on how agreement was checked."""
        notes = list(self.notes)
        reference = self.reference
        if reference is None or reference.agreement is None:
            return notes
        properties = reference.timing.properties
        if self.micro_batch_size and not properties.micro_batch_size and len(self.timed) > 1:
            kinds = {"BatchNorm": properties.has_batchnorm, "dropout": properties.uses_rng_in_forward}
            found = [name for name, has in {**kinds, "augmentation": properties.uses_rng_in_loading}.items() if has]
            note = f"Agreement was checked with --micro-batch-size={self.micro_batch_size}."
            if found:
                note += f" The script has {' and '.join(found)}: set that size to get the same result on each."
            notes.append(note)
        if (steps := len(reference.agreement.losses)) < self.steps:
            notes.append(f"The run ends after {steps} step{'s' if steps > 1 else ''}, so only those were compared.")
        return notes

    def as_dict(self) -> dict[str, Any]:
        """What ``report.json`` holds."""
        chosen = self.recommended
        return {
            "format": "powertrain comparison",
            "version": 1,
            "job": self.title,
            "passed": self.passed,
            "verdict": self.summary,
            "recommendation": self.recommendation,
            "recommended": chosen and chosen.label,
            "fastest": [row.label for row in self.fastest()],
            "noise": self.noise,
            "reference": self.reference and self.reference.label,
            "steps": self.steps,
            "micro_batch_size": self.micro_batch_size,
            "tolerances": {name: tolerance._asdict() for name, tolerance in TOLERANCES.items()},
            "drift_factor": DRIFT_FACTOR,
            "notes": self.all_notes(),
            "engines": self.engines,
            "hardware": describe_machine(),
            "versions": installed_versions(),
        }


def _is_undecided(row: Row) -> bool:
    return bool(row.timings) and row.agrees is None and not row.is_faulty


def _is_too_short(rows: list[Row]) -> bool:
    return any(row.timing.timed_steps < _MIN_TIMED_STEPS for row in rows)


def _clause(rows: list[Row], singular: str, plural: str) -> str:
    """Such as "ddp and fsdp have crashed". Empty without rows."""
    if not rows:
        return ""
    return f"{_listed(rows)} {singular if len(rows) == 1 else plural}"


def _listed(rows: list[Row]) -> str:
    labels = [row.label for row in rows]
    if len(labels) > 5:
        labels[4:] = [f"{len(labels) - 4} more"]
    return " and ".join(filter(None, [", ".join(labels[:-1]), labels[-1]]))
