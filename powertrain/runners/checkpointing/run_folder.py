"""A logdir: the checkpoints and logs in it, which run they belong to, and summary.json."""

from __future__ import annotations

import contextlib
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from powertrain.checkpoints.layout import draft_of, locate, position_in_series
from powertrain.checkpoints.reader import Checkpoint
from powertrain.checkpoints.rotation import own_files, remove_checkpoint, repair
from powertrain.errors import CheckpointError, StorageError
from powertrain.paths.folders import any_path, check_writable, is_remote
from powertrain.strict_json import as_json

log = logging.getLogger("powertrain")
# CSVLogger removes its pictures and files itself, since the user may have folders of those names.
_LOGS = ("summary.json", "metrics.csv", "steps.csv", "settings.csv", "evaluations.csv")
_PROFILES = ("profile/rank-*.json", "profile/rank-*.txt")
_TENSORBOARD_LOGS = ("tensorboard/events.out.tfevents.*", "tensorboard/files/*")
# A row for each metric, so that a call only ever appends, whichever metrics it has.
EVALUATION_COLUMNS = ("time", "loader", "checkpoint", "epoch", "step", "metric", "value")


def is_evaluation_log(content: bytes) -> bool:
    """A program may keep an ``evaluations.csv`` of its own. Ours may have been saved again by a spreadsheet."""
    return all(column.encode() in content.partition(b"\n")[0] for column in EVALUATION_COLUMNS)


class RunFolder:
    def __init__(self, logdir: str | os.PathLike[str]) -> None:
        self.path = any_path(logdir, "The setting 'logdir'")
        self.last = self.path / "checkpoints" / "last"
        self.summary = self.path / "summary.json"
        self._has_warned = False

    def checkpoints(self) -> list[Path]:
        """All that are here, damaged or not: ``last`` and those before it, then the others. A draft is not one."""

        def order(path: Path) -> tuple[bool, str, int]:
            name, place = position_in_series(path)
            return name != "last", name, place

        folders = (path for path in self.last.parent.glob("[!.]*") if not path.name.endswith(".damaged"))
        found = sorted(filter(own_files, folders), key=order)
        return [self.last] if not found and locate(self.last) else found

    def check_writable(self) -> None:
        check_writable(self.last.parent, f"use the logdir {self.path}")

    def holds_other_run(self, run_id: str | None) -> bool:
        found = self.checkpoints()
        if not found:
            return self.summary.exists()
        if run_id is None:
            return True
        for path in found:
            try:
                return Checkpoint(path, verify=False).position["run_id"] != run_id
            except StorageError:
                raise
            except CheckpointError:  # the user is resuming from another because this one is damaged
                continue
        return True

    def clear(self) -> None:
        for path in (*self.checkpoints(), self.path / "rescued"):
            remove_checkpoint(path)
        repair(self.last.parent)  # which deletes the files that they have shared
        (self.path / "rescued.pth").unlink(missing_ok=True)
        for path in self.logs():
            path.unlink()

    def logs(self) -> list[Path]:
        found = (path for pattern in (*_LOGS, *_PROFILES, *_TENSORBOARD_LOGS) for path in self.path.glob(pattern))
        files = (path for path in found if path.is_file())
        return [path for path in files if path.name != "evaluations.csv" or is_evaluation_log(path.read_bytes())]

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        """It is only a log, so a failure does not end the run."""
        text = json.dumps(as_json(summary), indent=2, ensure_ascii=False) + "\n"
        try:
            if is_remote(self.summary):
                self.summary.write_bytes(text.encode(errors="replace"))
            else:
                _replace(self.summary, text)
        except (OSError, StorageError) as error:
            if not self._has_warned:
                log.warning(
                    "Cannot write %s: %s. The run goes on, and tries again after each epoch.", self.summary, error
                )
            self._has_warned = True


def _replace(path: Path, text: str) -> None:
    draft = draft_of(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(text, encoding="utf-8", errors="replace")
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
