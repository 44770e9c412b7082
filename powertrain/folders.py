"""Finds out before the work that its result could not be written."""

from __future__ import annotations

import os
from pathlib import Path

from powertrain.errors import ConfigError


def check_writable(folder: Path, action: str) -> None:
    """``folder`` need not exist yet. ``action`` completes "Cannot ..."."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        why = "not writable" if nearest.is_dir() else "not a folder"
        raise ConfigError(f"Cannot {action}: {nearest} is {why}. Choose another.")
