from __future__ import annotations

import datetime
import logging
import time
from typing import Any

from powertrain.callbacks.base import Callback, CallbackKind, rank_invariant
from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.validation import Positive, check_value

log = logging.getLogger("powertrain")


@rank_invariant
class TimeLimitCallback(Callback):
    """Stops the run once it has trained for ``minutes``. It then validates and saves, so leave time for that.

    Each start has the whole limit, as a cluster's job has; with ``across_resumes`` all starts share it.
    """

    kind = CallbackKind.STOPPING

    def __init__(self, minutes: float | datetime.timedelta, *, across_resumes: bool = False) -> None:
        given = minutes.total_seconds() / 60 if isinstance(minutes, datetime.timedelta) else minutes
        self.minutes, self.across_resumes = check_value("minutes", given, Positive), across_resumes

    def on_experiment_start(self, runner: RunnerLike) -> None:
        self._began, self._earlier, self._has_asked = time.monotonic(), 0.0, False

    def _seconds(self) -> float:
        return self._earlier + time.monotonic() - self._began

    def on_step_end(self, runner: RunnerLike) -> None:
        if runner.engine.rank == 0 and not self._has_asked and self._seconds() > 60 * self.minutes:
            self._has_asked = True
            log.warning("The limit of %g minutes has passed, so the run stops.", self.minutes)
            runner.stop(final=self.across_resumes)

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self._seconds()} if self.across_resumes else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._earlier = state["seconds"] * self.across_resumes
