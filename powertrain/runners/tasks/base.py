"""What the launcher needs of any call of a runner."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from powertrain.checkpoints.reader import load_weights
from powertrain.compute.workload import Workload
from powertrain.runners.settings import read_setting, read_settings

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner

T = TypeVar("T")
R = TypeVar("R")


class Task(Generic[T]):
    """One call of a runner, which returns a ``T``. It is pickled to the workers, if the engine spawns any."""

    workload: Workload
    resumed: Path | None = None
    changes_weights = False
    is_in_worker = False  # of our own launcher, so only the result of a node's first rank is used

    def __init__(self, runner: Runner, settings: Mapping[str, Any]) -> None:
        self.runner, self.settings = runner, settings

    def check(self) -> None:
        """Find what is wrong before any process starts."""
        read_settings(self.runner, with_properties=False)

    def note_failure(self) -> None:
        """In the calling process, when ``run`` has raised."""

    def before_workers(self, stack: contextlib.ExitStack) -> None:
        """In the calling process. ``stack`` lasts as long as the workers."""

    def in_worker(self, attempt: Callable[[], R]) -> R:
        """Around all of a worker's part."""
        return attempt()

    def run(self, stack: contextlib.ExitStack) -> T:
        """Build the objects, have the engine prepare ``self.workload``, and do the work."""
        raise NotImplementedError


def load_initial_weights(runner: Runner) -> None:
    if (path := read_setting(runner, "initial_weights")) is not None:
        load_weights(path, into=runner.model, skip=read_setting(runner, "skip_weights") or ())
