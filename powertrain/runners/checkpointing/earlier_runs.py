"""Moves the run that is in a logdir out of the way, for scripts that start anew there."""

from __future__ import annotations

import itertools
import logging
import os
from pathlib import Path

from powertrain.loggers.csv import attached_files
from powertrain.runners.checkpointing.lock import locked
from powertrain.runners.checkpointing.run_folder import RunFolder

log = logging.getLogger("powertrain")
_failed: set[Path] = set()  # the logdirs of this process's runs that an error has ended within their first epoch


def note_failure(logdir: str | os.PathLike[str]) -> None:
    folder = RunFolder(logdir)
    if not folder.summary.exists():
        _failed.add(folder.path.resolve())


def move_failed_run_aside(logdir: str | os.PathLike[str], starts_anew: bool) -> None:
    """A script may catch an error and try again, say with a smaller batch. What the error has saved is kept."""
    if (path := Path(logdir).resolve()) in _failed:
        _failed.remove(path)
        if starts_anew and not RunFolder(logdir).summary.exists():  # else another job has trained there since
            move_aside(logdir)


def move_aside(logdir: str | os.PathLike[str]) -> None:
    """Catalyst's own files of weights stay, since the next run may start from one."""
    folder = RunFolder(os.path.expanduser(logdir))
    if not folder.holds_other_run(None):
        return
    with locked(folder.path):
        target = next(path for n in itertools.count(1) if not (path := folder.path / f"earlier-{n}").exists())
        logs = [*folder.logs(), *attached_files(folder.path), *folder.path.glob("rescued*")]
        for path in (path for path in (*folder.checkpoints(), *logs) if path.exists()):
            os.renames(path, target / path.relative_to(folder.path))
    log.warning("Note: The run that was in %s has moved to %s.", logdir, target)
