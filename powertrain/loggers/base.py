from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner

Scope = Literal["batch", "loader", "epoch"]


class Logger:
    """Receives metrics that all processes have agreed on."""

    def start(self, runner: Runner) -> None:
        """Before the first step. After a resume, ``runner.step`` is where the run goes on."""

    def log_metrics(self, metrics: Mapping[str, Any], scope: Scope, runner: Runner) -> None:
        """Floats by name after each global batch and each loader; by loader and name after each epoch."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint should keep. This is also the moment to flush."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called before ``start`` in a resumed run."""

    def close(self) -> None:
        """When the run ends, in whatever way."""
