"""Where a run stands."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from powertrain.runners.metric_reduction import Sums, means

LoaderMetrics = dict[str, dict[str, float]]


@dataclass
class Progress:
    run_id: str
    epoch: int = 1  # the one in progress, or else the next
    step: int = 0
    validated_step: int = -1
    is_ended: bool = False  # by early stopping
    experiment_metrics: dict[int, LoaderMetrics] = field(default_factory=dict)
    last_metrics: LoaderMetrics = field(default_factory=dict)
    checks: dict[str, Any] = field(default_factory=dict)  # what the run's checks of itself have found

    # Of the epoch in progress, by train loader.
    positions: dict[str, int] = field(default_factory=dict)
    finished: list[str] = field(default_factory=list)
    unclosed: str = ""  # the one that has run out, and whose on_loader_end is still to come
    sums: dict[str, Sums] = field(default_factory=dict)
    skipped: dict[str, int] = field(default_factory=dict)

    @property
    def is_mid_epoch(self) -> bool:
        return any(self.positions.values())

    def clear_epoch(self) -> None:
        self.positions, self.finished, self.sums, self.skipped = {}, [], {}, {}
        self.unclosed = ""

    def train_metrics(self, key: str) -> dict[str, float]:
        skipped = self.skipped.get(key)
        return means(self.sums[key]) | ({"skipped_steps": float(skipped)} if skipped else {})
