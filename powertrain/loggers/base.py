"""The base class of loggers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

if TYPE_CHECKING:
    import numpy as np

Scope = Literal["batch", "loader", "epoch"]
Method = TypeVar("Method", bound=Callable[..., None])
_MAY_COME_LATE = "powertrain_may_come_late"


def may_come_late(log_metrics: Method) -> Method:
    """Declares that for a batch, ``log_metrics`` reads only the runner's counters, so that it can be called later."""
    vars(log_metrics)[_MAY_COME_LATE] = True
    return log_metrics


def accepts_late_metrics(logger: Logger) -> bool:
    return getattr(logger.log_metrics, _MAY_COME_LATE, False) is True


class Logger:
    """Override the methods that you need. A logger runs on rank 0, and gets metrics that are reduced over all ranks."""

    def start(self, runner: Any) -> None:
        """Before the first step. After a resume, ``runner.step`` is where the run goes on."""

    @may_come_late
    def log_metrics(self, metrics: Mapping[str, Any], scope: Scope, runner: Any) -> None:
        """Record metrics.

        Args:
            metrics: Floats by name. For the scope ``"epoch"``, such a dict for each loader.
            scope: What has ended: a global ``"batch"``, a ``"loader"`` or an ``"epoch"``.
            runner: The ``pt.Runner``, for ``step``, ``epoch_step`` and ``loader_key``.
        """

    def log_hparams(self, hparams: Mapping[str, Any], runner: Any) -> None:
        """The runner's ``hparams``, after ``start``."""

    def log_image(self, name: str, image: np.ndarray, runner: Any) -> None:
        """What ``runner.log_image`` was given, as bytes of the shape (height, width, 3)."""

    def log_file(self, path: Path, runner: Any) -> None:
        """What ``runner.log_file`` was given. It may be gone once this returns."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint should keep. This is also the moment to flush."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called before ``start`` in a resumed run."""

    def close(self) -> None:
        """When the run ends, in whatever way."""
