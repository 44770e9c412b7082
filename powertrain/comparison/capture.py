"""Runs a script or a function until it would start to train, and captures its runner."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from powertrain import flags
from powertrain.distributed import process_groups
from powertrain.distributed.launcher import worker
from powertrain.engines.engine import Engine
from powertrain.errors import ConfigError
from powertrain.runners.observer import capturing_runs
from powertrain.runners.runner import Runner
from powertrain.runners.trials.launcher import launch
from powertrain.runners.trials.trial import Trial
from powertrain.scripts import Script
from powertrain.seeding import seed_host

T = TypeVar("T")


class _Done(BaseException):
    """Ends the script once its runner has been used. No ``except Exception`` of the script's catches it."""


def with_runner(start: Callable[[], Any], use: Callable[[Runner], T], leave: Callable[[Any], Any] | None = None) -> T:
    """Call ``start``, and ``use`` in place of its first training, while the script's temporary files still exist.

    Args:
        start: Calls a runner's ``run`` or ``train``, sooner or later. It is ended there.
        use: Gets that runner.
        leave: If given, ends the process with what ``use`` has returned or raised, so that ``start`` is not unwound.

    Returns:
        What ``use`` returns.
    """
    results: list[T] = []
    errors: list[BaseException] = []

    def capture(runner: Runner) -> None:
        if not results and not errors:
            try:
                results.append(use(runner))
            except BaseException as error:  # raised below, past the script's own handlers
                errors.append(error)
        if leave:
            leave([*results, *errors][0])
        raise _Done

    try:
        with capturing_runs(capture), contextlib.suppress(_Done):
            start()
    except SystemExit as end:
        if end.code and not results and not errors:
            raise
    if errors:
        raise errors[0]
    if not results:
        raise ConfigError(
            "The script has ended without a call of a Runner's run() or train(), so nothing was measured."
        )
    return results[0]


@contextlib.contextmanager
def _restoring_process_state() -> Iterator[None]:
    argv, path = list(sys.argv), list(sys.path)
    folder = os.getcwd()
    hook = sys.excepthook
    try:
        with flags.overridden({}, {}):
            yield
    finally:
        sys.argv[:], sys.path[:] = argv, path
        sys.excepthook = hook
        os.chdir(folder)


def with_scripts_runner(script: Script, use: Callable[[Runner], T]) -> T:
    """As ``with_runner``, for a script. Its changes to the flags, the paths and the working folder are undone."""
    with _restoring_process_state():
        seed_host(0)  # so that random data and weights made at the script's top are the same each time
        return with_runner(script.run, use, script.leave)


def rerun(script: Script, settings: Mapping[str, Any], engine: Engine, trial: Trial[T], folder: Path) -> T:
    """In a fresh process: run the script with these flags and this engine, and the trial in place of its training."""
    process_groups.set_rank_info(None)
    script.leave = worker.leave_with
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    with flags.overridden({**settings, "engine": engine.name}, engine.given_options):
        return with_scripts_runner(script, lambda runner: launch(runner, engine.replace(), trial, folder))
