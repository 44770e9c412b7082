"""Checks the paths and URLs that a user gives before the work starts, and writes files to either."""

from __future__ import annotations

import os
import re
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, TypeGuard, TypeVar, cast
from urllib.parse import unquote

from powertrain.errors import ConfigError, UnsupportedError
from powertrain.paths.remote_path import RemotePath

P = TypeVar("P", bound="str | os.PathLike[str] | None")

# One slash is enough, since pathlib makes s3:/bucket of s3://bucket. fsspec chains protocols with "::".
_URL = re.compile(r"\s*(\w+::)*[A-Za-z][\w+.-]+:/")
_FILE_URL = re.compile(r"file://(localhost)?(?=/)", re.IGNORECASE)
_COPY_BYTES = 32 * 2**20


def _url_in(path: object) -> str | None:
    text = str(path)  # os.fspath would give a cloud path's local cache
    if os.path.isabs(text) and ":/" in text:  # abspath() puts the working directory before a URL
        text = text.removeprefix(os.path.join(os.getcwd(), ""))
    return text.strip() if _URL.match(text) and not _FILE_URL.match(text) else None


def is_url(path: object) -> bool:
    """Whether a path that the user has given is in object storage."""
    return _url_in(path) is not None


def is_remote(path: object) -> TypeGuard[RemotePath]:
    """Whether a result of ``any_path`` is in object storage."""
    return isinstance(path, RemotePath)


def as_local(path: P, label: str) -> P | str:
    """``path`` as it is, or the path of a ``file://`` URL. Any other URL is an error that starts with ``label``."""
    if start := _FILE_URL.match(str(path)):
        return unquote(str(path)[start.end() :])
    if url := _url_in(path):
        raise ConfigError(
            f"{label} is a URL, {url}, and has to be a local path. Give a local one, or one where the storage is "
            "mounted, and copy from there."
        )
    return path


def as_local_or_url(path: P, label: str) -> P | str:
    """As ``as_local``, but a URL that fsspec can open comes back as text."""
    url = _url_in(path)
    if url is None:
        return as_local(path, label)
    import fsspec  # which torch requires

    protocol, rest = re.split(r":/+", url, maxsplit=1)
    protocol = protocol.lower()
    if protocol not in (*fsspec.available_protocols(), *fsspec.registry) or protocol in ("file", "local"):
        raise ConfigError(
            f"{label} is a URL, {url}, of no known storage. Give a local path, or one like s3://bucket/run."
        )
    if not rest:
        raise ConfigError(f"{label} is a URL, {url}, without a bucket. Give one like s3://bucket/run.")
    if getattr(path, "storage_options", None):
        raise ConfigError(
            f"{label} is a URL with storage options, which are not read. Give it as text, and set the options in the "
            "environment or in fsspec's configuration."
        )
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        fix = (
            'It needs s3fs. In a clone of powertrain, run: pip install ".[s3]"' if protocol.startswith("s3") else error
        )
        raise UnsupportedError(f"{label} is a URL, {url}. {fix}") from None
    return f"{protocol}://{rest}"


def any_path(path: str | os.PathLike[str], label: str = "The path") -> Path:
    """A path or a URL that the user has given, ready for use. For a URL it is a ``RemotePath``, in a Path's place."""
    if is_remote(path):
        return cast(Path, path)
    checked = as_local_or_url(path, label)
    return cast(Path, RemotePath.of(str(checked))) if is_url(checked) else Path(checked).expanduser()


def local_path(path: str | os.PathLike[str], label: str) -> Path:
    """A path that the user has given, ready for use."""
    return Path(as_local(path, label)).expanduser()


def check_writable(folder: Path, action: str) -> None:
    """``folder`` need not exist yet. ``action`` completes "Cannot ..."."""
    if is_remote(folder):
        folder.check_bucket()
        probe = folder / f".probe-{uuid.uuid4().hex}"
        probe.write_bytes(b"")
        probe.unlink()
        return
    as_local(folder, f"Cannot {action}: that")
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        why = "not writable" if nearest.is_dir() else "not a folder"
        raise ConfigError(f"Cannot {action}: {nearest} is {why}. Choose another.")


def write_file(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """The file appears whole, or not at all. For object storage, ``write`` is called again if the upload fails."""
    if is_remote(path):
        path.write_from(write)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.new")
    try:
        with draft.open("wb") as stream:
            write(stream)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def copy_file(source: Path, target: Path) -> None:
    """From and to a disk or object storage, with little memory."""

    def copy(stream: BinaryIO) -> None:
        with source.open("rb") as file:
            shutil.copyfileobj(file, stream, _COPY_BYTES)

    if is_remote(source) and is_remote(target) and source.store == target.store:
        target.copy_from(source)
    else:
        write_file(target, copy)
