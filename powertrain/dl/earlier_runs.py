"""Catalyst's scripts run again and again in one logdir. Here that moves the run before out of the way."""

from __future__ import annotations

import itertools
import logging
import os

from powertrain.loggers.csv import attached_files
from powertrain.runners.lock import locked
from powertrain.runners.run_folder import RunFolder

log = logging.getLogger("powertrain")


def move_aside(logdir: str | os.PathLike[str]) -> None:
    """Catalyst's own files of weights stay, since the next run may start from one."""
    folder = RunFolder(os.path.expanduser(logdir))
    if not folder.holds_other_run(None):
        return
    with locked(folder.path):
        target = next(path for n in itertools.count(1) if not (path := folder.path / f"earlier-{n}").exists())
        logs = [*folder.logs(), *attached_files(folder.path)]
        for path in (path for path in (*folder.checkpoints(), *logs) if path.exists()):
            os.renames(path, target / path.relative_to(folder.path))
    log.warning("Note: The run that was in %s has moved to %s.", logdir, target)
