"""The run's folder: whose it is, and its summary."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from powertrain.checkpoints.layout import MANIFEST, locate
from powertrain.checkpoints.reader import Checkpoint
from powertrain.checkpoints.writer import remove_checkpoint
from powertrain.errors import CheckpointError, ConfigError


class RunFolder:
    def __init__(self, logdir: str | os.PathLike[str]) -> None:
        self.path = Path(logdir)
        self.last = self.path / "checkpoints" / "last"
        self.summary = self.path / "summary.json"

    def checkpoints(self) -> list[Path]:
        """All that are here, ``last`` first. A draft that was never renamed is not one."""
        found = (manifest.parent for manifest in sorted(self.last.parent.glob(f"*/{MANIFEST}")))
        others = [path for path in found if not path.name.startswith(".") and path != self.last]
        return [self.last] * bool(locate(self.last)) + others

    def check_writable(self) -> None:
        nearest = next(path for path in (self.last.parent, *self.last.absolute().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            why = "not a folder" if not nearest.is_dir() else "not writable"
            raise ConfigError(f"Cannot use the logdir {self.path}: {nearest} is {why}. Choose another.")

    def holds_other_run(self, run_id: str | None) -> bool:
        found = self.checkpoints()
        if not found:
            return self.summary.exists()
        if run_id is None:
            return True
        for path in found:
            try:
                return Checkpoint(path).read("progress")["run_id"] != run_id
            except CheckpointError:  # the user is resuming from another because this one is damaged
                continue
        return True

    def clear(self) -> None:
        for path in self.checkpoints():
            remove_checkpoint(path)
        for name in ("summary.json", "metrics.csv", "steps.csv"):
            (self.path / name).unlink(missing_ok=True)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        draft = self.summary.with_name(".summary.json.new")
        draft.write_text(json.dumps(_as_json(summary), indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
        draft.replace(self.summary)


def find_resumed(resume: str | os.PathLike[str] | None, logdir: str | os.PathLike[str] | None) -> Path | None:
    if resume is None:
        return None
    if resume != "auto":
        return Checkpoint(resume).folder
    if logdir is None:
        raise ConfigError("resume='auto' goes on from logdir, which is not set. Set it, or give a checkpoint's path.")
    return next(iter(RunFolder(logdir).checkpoints()), None)


def _as_json(value: Any) -> Any:
    """Strict JSON, which has no NaN, from whatever the user has put in hparams."""
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_as_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, (int, str)):
        return value
    return _as_json(value.tolist()) if hasattr(value, "tolist") else str(value)
