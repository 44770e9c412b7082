"""Names that the reader and the writer share."""

from __future__ import annotations

from pathlib import Path

FORMAT = "powertrain-checkpoint"
VERSION = 1
MANIFEST = "manifest.json"
# What these sections always hold.
SECTION_KEYS = {
    "progress": {"run_id", "epoch", "step", "positions", "experiment_metrics", "last_metrics"},
    "run": {"seed", "total_steps", "loss_scale", "trainable"},
}


def draft_of(folder: Path) -> Path:
    """Where a checkpoint is written before it takes the place of ``folder``."""
    return folder.with_name(f".{folder.name}.new")


def previous_of(folder: Path) -> Path:
    """Where the old checkpoint waits between the two renames that replace it."""
    return folder.with_name(f".{folder.name}.old")


def locate(folder: Path) -> Path | None:
    """The whole checkpoint that goes by the name ``folder``, if there is one."""
    candidates = (folder, previous_of(folder)) if folder.name else (folder,)
    return next((path for path in candidates if (path / MANIFEST).is_file()), None)
