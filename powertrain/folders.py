"""Checks the paths that a user gives, before the work starts: that they are local, and can be written."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote

from powertrain.errors import ConfigError

P = TypeVar("P", bound="str | os.PathLike[str] | None")

# One slash is enough, since pathlib makes s3:/bucket of s3://bucket. fsspec chains protocols with "::".
_URL = re.compile(r"\s*(\w+::)*[A-Za-z][\w+.-]+:/")
_FILE_URL = re.compile(r"file://(localhost)?(?=/)", re.IGNORECASE)


def as_local(path: P, label: str) -> P | str:
    """``path`` as it is, or the path of a ``file://`` URL. Any other URL is an error that starts with ``label``."""
    if path is None:
        return path
    text = str(path)  # os.fspath would give a cloud path's local cache
    if start := _FILE_URL.match(text):
        return unquote(text[start.end() :])
    if os.path.isabs(text) and ":/" in text:  # abspath() puts the working directory before a URL
        text = text.removeprefix(os.path.join(os.getcwd(), ""))
    if start := _URL.match(text):
        stray = start[0].rstrip("/")
        found = f" The local folder {stray!r} is no part of that storage; rename it to use what it holds."
        raise ConfigError(
            f"{label} is a URL, {text}, and only local paths can be read and written. Give a local folder or one "
            f"where the storage is mounted, and copy from there.{found if os.path.isdir(stray) else ''}"
        )
    return path


def local_path(path: str | os.PathLike[str], label: str) -> Path:
    """A path that the user has given, ready for use."""
    return Path(as_local(path, label)).expanduser()


def check_writable(folder: Path, action: str) -> None:
    """``folder`` need not exist yet. ``action`` completes "Cannot ..."."""
    as_local(folder, f"Cannot {action}: that")
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        why = "not writable" if nearest.is_dir() else "not a folder"
        raise ConfigError(f"Cannot {action}: {nearest} is {why}. Choose another.")
