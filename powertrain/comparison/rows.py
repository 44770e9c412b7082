"""A row of a comparison's report: one engine's timings, its agreement with the reference, or its failure."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from powertrain.engines.candidates import Variant
from powertrain.runners.trials.launcher import Failure
from powertrain.runners.trials.parity.check import Agreement
from powertrain.runners.trials.timing import PHASES, Timing


@dataclasses.dataclass(eq=False)
class Row:
    """Is filled in as the trials run."""

    variant: Variant
    label: str
    log: Path | None = None
    failure: Failure | None = None
    timings: list[Timing] = dataclasses.field(default_factory=list)  # one for each round
    agreement: Agreement | None = None

    @property
    def status(self) -> str:
        return self.failure.status if self.failure else "ok"

    @property
    def agrees(self) -> bool | None:
        return self.agreement.agrees if self.agreement else None

    @property
    def is_faulty(self) -> bool:
        """Whether it fails the comparison. One that is missing, refuses the job or lacks memory does not."""
        return self.status in ("crashed", "timed out") or self.agrees is False

    @property
    def timing(self) -> Timing:
        """That of the first round."""
        return self.timings[0]

    @property
    def rates(self) -> tuple[float, float, float]:
        """The lower quartile, median and upper quartile of the samples a second, over all rounds."""
        low, median, high = np.percentile([rate for timing in self.timings for rate in timing.rates], [25, 50, 75])
        return float(low), float(median), float(high)

    @property
    def rate(self) -> float:
        return self.rates[1]

    @property
    def step_seconds(self) -> dict[str, float]:
        return {phase: float(np.mean([timing.step_seconds[phase] for timing in self.timings])) for phase in PHASES}

    def as_dict(self, is_full_run: bool) -> dict[str, Any]:
        """Its entry in ``report.json``. Only a run to the end, ``is_full_run``, has validation metrics."""
        timing = self.timings[0] if self.timings else None
        agreement = self.agreement
        return {
            "name": self.variant.name,
            "label": self.label,
            "status": self.status,
            "reason": self.failure and self.failure.reason,
            "log": f"{self.log.parent.name}/{self.log.name}" if self.log and self.log.exists() else None,
            "flags": self.variant.flags(),
            "processes": timing and timing.engine["world_size"],
            "precision": timing and timing.engine["precision"],
            "engine_options": timing and timing.engine,
            "samples_per_second": timing and self.rate,
            "samples_per_second_quartiles": timing and list(self.rates[::2]),
            "timed_steps": sum(timing.timed_steps for timing in self.timings),
            "startup_seconds": timing and timing.startup_seconds,
            "step_seconds": timing and self.step_seconds,
            "peak_memory_bytes": timing and timing.peak_memory,
            "job_memory_bytes": timing and timing.job_memory,
            "job_host_memory_bytes": timing and timing.job_host_memory,
            "agrees": self.agrees,
            "weight_difference": agreement and agreement.weight_difference,
            "agreement": agreement and dataclasses.asdict(agreement),
            "metrics": timing.valid_metrics if timing and is_full_run else None,
        }
