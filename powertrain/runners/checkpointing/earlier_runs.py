"""Moves the run that is in a logdir out of the way, for scripts that start anew there."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
from pathlib import Path
from typing import Any

from powertrain.checkpoints.layout import MANIFEST, SHARED_FILES
from powertrain.errors import StorageError
from powertrain.loggers.csv import attached_files
from powertrain.paths.folders import any_path, is_remote
from powertrain.paths.remote_path import RemotePath, in_threads
from powertrain.runners.checkpointing.lock import locked
from powertrain.runners.checkpointing.run_folder import RunFolder

log = logging.getLogger("powertrain")
_failed: set[Path] = set()  # the logdirs of this process's runs that an error has ended within their first epoch


def note_failure(logdir: str | os.PathLike[str]) -> None:
    folder = RunFolder(logdir)
    with contextlib.suppress(StorageError):  # which would hide the run's own error
        if not folder.summary.exists():
            _failed.add(folder.path.resolve())


def move_failed_run_aside(logdir: str | os.PathLike[str], starts_anew: bool) -> None:
    """A script may catch an error and try again, say with a smaller batch. What the error has saved is kept."""
    if (path := any_path(logdir).resolve()) in _failed:
        _failed.remove(path)
        if starts_anew and not RunFolder(logdir).summary.exists():  # else another job has trained there since
            move_aside(logdir)


def move_aside(logdir: str | os.PathLike[str]) -> None:
    """Catalyst's own files of weights stay, since the next run may start from one."""
    folder = RunFolder(logdir)
    if not folder.holds_other_run(None):
        return
    with locked(folder.path):
        target = next(path for n in itertools.count(1) if not (path := folder.path / f"earlier-{n}").exists())
        logs = [*folder.logs(), *attached_files(folder.path), *folder.path.glob("rescued*")]
        paths = [path for path in (*folder.checkpoints(), folder.last.with_name(SHARED_FILES), *logs) if path.exists()]
        if is_remote(folder.path):
            _move_objects(paths, folder.path, target)
        else:
            for path in paths:
                os.renames(path, target / path.relative_to(folder.path))
    log.warning("Note: The run that was in %s has moved to %s.", logdir, target)


def _move_objects(paths: list[Any], root: RemotePath, target: Any) -> None:
    """A manifest is copied after its files and deleted before them, so a kill leaves no checkpoint damaged."""
    objects = [file for path in paths for file in ([path] if path.is_file() else path.sizes())]
    manifests = [path for path in objects if path.name == MANIFEST]
    others = [path for path in objects if path.name != MANIFEST]
    for group in (others, manifests):
        in_threads(lambda path: (target / path.relative_to(root)).copy_from(path), group)
    for group in (manifests, others):
        in_threads(RemotePath.unlink, group)
