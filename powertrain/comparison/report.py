"""The result of a comparison, and what follows from it."""

from __future__ import annotations

import dataclasses
import shlex
from typing import Any

from powertrain.comparison.rows import Row
from powertrain.compute.machine import describe_machine, installed_versions
from powertrain.runners.trials.parity.tolerances import DRIFT_FACTOR, TOLERANCES
from powertrain.sizes import show_bytes
from powertrain.strict_json import as_json

_LEAST_NOISE = 0.05
_FEWEST_STEPS = 5


@dataclasses.dataclass(repr=False)
class Report:
    """``engines``, ``passed``, ``recommendation`` and ``as_dict()`` are for users. It prints as its table."""

    title: str
    rows: list[Row]
    steps: int
    is_whole: bool
    first: Row | None = None  # the one that the others are held to
    micro_batch_size: int | None = None  # of the pass for agreement
    notes: list[str] = dataclasses.field(default_factory=list)

    def __repr__(self) -> str:
        from powertrain.comparison.tables import for_terminal

        return for_terminal(self)

    @property
    def engines(self) -> list[dict[str, Any]]:
        return [as_json(row.as_dict(self.is_whole)) for row in self.rows]

    @property
    def passed(self) -> bool:
        """Whether an engine has run, and none has crashed, timed out, or failed to show that it agrees."""
        return self.first is not None and not any(row.is_faulty or _is_undecided(row) for row in self.rows)

    @property
    def timed(self) -> list[Row]:
        return [row for row in self.rows if row.timings]

    @property
    def noise(self) -> float:
        """By how much an engine's speed has changed from one start to another, as a share of it."""
        medians = ([timing.rate for timing in row.timings] for row in self.timed)
        return max([_LEAST_NOISE, *(max(rates) / min(rates) - 1 for rates in medians)])

    def leaders(self) -> list[Row]:
        """The fastest of those that agree, and then all that it does not beat by more than the noise."""
        rows = sorted((row for row in self.timed if row.agrees and not row.failure), key=lambda row: -row.rate)
        is_brief = any(row.timing.timed_steps < _FEWEST_STEPS for row in rows)
        return [
            row
            for row in rows
            if is_brief or row.rates[2] >= rows[0].rates[0] or row.rate * (1 + self.noise) >= rows[0].rate
        ]

    @property
    def recommended(self) -> Row | None:
        """Among equals the first engine, or else the one that needs the least memory."""
        leaders = self.leaders()
        return min(leaders, key=lambda row: (row is not self.first, row.timing.job_memory or 0), default=None)

    @property
    def verdict(self) -> str:
        if self.first is None:
            return "No engine has run to the end."
        others = [row for row in self.rows if row is not self.first]
        kinds = [
            ([row for row in others if row.agrees is False], "disagrees", "disagree", f" with {self.first.label}"),
            ([row for row in others if row.status == "crashed"], "has crashed", "have crashed", ""),
            ([row for row in others if row.status == "timed out"], "has timed out", "have timed out", ""),
            ([row for row in others if _is_undecided(row)], "could not be judged", "could not be judged", ""),
        ]
        faults = [f"{_listed(rows)} {one if len(rows) == 1 else more}{end}" for rows, one, more, end in kinds if rows]
        agreeing = [row for row in others if row.agrees]
        if faults:
            return "; ".join(faults) + "."
        if len(agreeing) > 3:
            return f"All {len(agreeing)} other engines that ran agree with {self.first.label}."
        if agreeing:
            return f"{_listed(agreeing)} agree{'s' * (len(agreeing) == 1)} with {self.first.label}."
        return f"Only {self.first.label} has run, so there is nothing to compare."

    @property
    def recommendation(self) -> str:
        chosen, leaders, first = self.recommended, self.leaders(), self.first
        if chosen is None or first is None:
            return "There is no engine to recommend."
        sound = [row for row in self.timed if row.agrees and not row.failure]
        gain = "" if chosen is first else f", at {chosen.rate / first.rate:.2f}x the speed of {first.label}"
        if len(sound) == 1:
            why = "it is the only one that has run and is not in doubt"
        elif len(leaders) == 1:
            why = f"it is the fastest{gain}, by more than the noise of {self.noise:.0%}"
        else:
            is_brief = any(row.timing.timed_steps < _FEWEST_STEPS for row in leaders)
            tie = "the run is too short to rank them" if is_brief else f"{_listed(leaders)} are level within the noise"
            why = f"no engine wins, since {tie}; " + (
                "it is the first" if chosen is first else f"it needs the least memory of them{gain}"
            )
        words = f"Use {shlex.join(chosen.variant.flags())}: {why}."
        lean = min(sound, key=lambda row: row.timing.peak_memory or 0)
        least, own = lean.timing.peak_memory or 0, chosen.timing.peak_memory or 0
        if least < 0.9 * own:
            words += f" If memory is short, {lean.label} needs {show_bytes(least)} a process, not {show_bytes(own)}."
        return words

    def all_notes(self) -> list[str]:
        notes, first = list(self.notes), self.first
        if first is None or first.agreement is None:
            return notes
        traits = first.timing.traits
        if self.micro_batch_size and not traits.micro_batch_size and len(self.timed) > 1:
            kinds = {"BatchNorm": traits.has_batchnorm, "dropout": traits.draws_in_forward}
            found = [name for name, has in {**kinds, "augmentation": traits.draws_in_loading}.items() if has]
            why = (
                f" The script has {' and '.join(found)}: set that size to get the same result on each." if found else ""
            )
            notes.append(f"Agreement was checked with --micro-batch-size={self.micro_batch_size}.{why}")
        if (steps := len(first.agreement.losses)) < self.steps:
            notes.append(f"The run ends after {steps} step{'s' * (steps > 1)}, so only those were compared.")
        return notes

    def as_dict(self) -> dict[str, Any]:
        """What ``report.json`` holds."""
        chosen = self.recommended
        return {
            "format": "powertrain comparison",
            "version": 1,
            "job": self.title,
            "passed": self.passed,
            "verdict": self.verdict,
            "recommendation": self.recommendation,
            "recommended": chosen and chosen.label,
            "fastest": [row.label for row in self.leaders()],
            "noise": self.noise,
            "reference": self.first and self.first.label,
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


def _listed(rows: list[Row]) -> str:
    labels = [row.label for row in rows]
    if len(labels) > 5:
        labels[4:] = [f"{len(labels) - 4} more"]
    return " and ".join(filter(None, [", ".join(labels[:-1]), labels[-1]]))
