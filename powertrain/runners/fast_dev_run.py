"""The setting ``fast_dev_run``: the first few batches of each loader, in a temporary logdir."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from powertrain.paths.folders import any_path
from powertrain.runners.checkpointing.resume_source import is_named_checkpoint
from powertrain.runners.settings import read_setting, read_settings

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner

_BATCHES = 3  # some of the run's checks come only after the second update


def batch_count(setting: bool | int) -> int:
    """For each loader; 0 in an ordinary run."""
    return _BATCHES if setting is True else int(setting)


@contextlib.contextmanager
def applied(runner: Runner) -> Iterator[bool]:
    """Around a training run. Yields whether it is such a trial.

    The run's planned length stays, so that the schedulers are those of the real run.
    """
    setting, sources = read_setting(runner, "fast_dev_run"), runner._run_state.sources
    if not setting or runner._run_state.is_running:
        yield False
        return
    count = batch_count(setting)
    limit = read_settings(runner, with_properties=False).max_valid_batches or count
    changed: dict[str, Any] = {"resume": None, "keep_last": 1}
    changed.update(valid_every_epochs=1, max_valid_batches=min(limit, count))
    with tempfile.TemporaryDirectory(prefix="powertrain-", ignore_cleanup_errors=True) as folder:
        if runner.logdir is not None:
            changed["logdir"] = folder if isinstance(runner.logdir, str) else Path(folder)
        sources.fast_dev_run = changed
        try:
            yield True
        finally:
            runner._run_state.sources.fast_dev_run = {}


def would_have_written(runner: Runner, resume: str | os.PathLike[str] | None) -> bool:
    """Whether a later call names a checkpoint that a real run would have left, in place of this runner's trial."""
    if resume is None or runner.logdir is None:
        return False
    if not (read_setting(runner, "fast_dev_run") and runner._run_state.has_trained):
        return False
    if resume == "auto" or is_named_checkpoint(resume):
        return True
    return str(any_path(resume).resolve()).startswith(str(any_path(runner.logdir).resolve() / "checkpoints"))
