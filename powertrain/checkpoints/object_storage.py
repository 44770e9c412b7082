"""Checkpoints in object storage, which has no rename and no link.

Files never change and never move: those of a save lie in a folder named by its id. A checkpoint is a manifest that
points to them, so one request commits it, and rotation copies only manifests. A run's checkpoints keep their files in
``checkpoints/shared-files``, where two may point to the same one. Any other checkpoint keeps them within its folder.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, cast

from powertrain.checkpoints.layout import (
    FORMAT,
    MANIFEST,
    SAVE_ID,
    SHARED_FILES,
    is_marked,
    manifest_checksum,
    position_in_series,
    series,
)
from powertrain.errors import CheckpointError, StorageError
from powertrain.paths.folders import copy_file, is_remote
from powertrain.paths.remote_path import RemotePath, in_threads
from powertrain.paths.working_folder import upload_logs

_FOLDER = re.compile(rf"(\.\./{SHARED_FILES}/)?{SAVE_ID.pattern}")
_FILE_NAME = re.compile(r"\w[\w.-]*")


def holds(path: Path) -> bool:
    return is_remote(path)


def _remote(path: Path) -> RemotePath:
    assert is_remote(path)
    return path


class ObjectStorage:
    """The ``Storage`` of a URL."""

    is_local = False

    def read_into(self, path: Path, start: int, buffer: memoryview) -> None:
        data = _remote(path).read_bytes(start, start + len(buffer))
        if len(data) != len(buffer):
            raise OSError(f"{path} ends too early")
        buffer[:] = data

    def draft(self, folder: Path, save_id: str) -> Path:
        return _home(folder) / save_id

    def write(self, path: Path, chunks: Iterable[Any]) -> None:
        assert not isinstance(chunks, Iterator), "An upload that fails starts over."

        def write(stream: BinaryIO) -> None:
            for chunk in chunks:
                stream.write(chunk)

        _remote(path).write_from(write)

    def sync(self, path: Path) -> None: ...

    def folder_of(self, path: Path, folder: Path) -> str | None:
        return _reference(path.parent, folder)

    def after_commit(self, path: Path, folder: Path) -> Path:
        return path

    def version_of(self, path: Path) -> Any:
        return path  # it never changes

    def reuse(self, earlier: Path, version: Any, target: Path) -> Path | None:
        return earlier if earlier.parent.parent == target.parent.parent and earlier.is_file() else None

    def begin(self, draft: Path, folder: Path) -> None: ...

    def commit(self, draft: Path, manifest: bytes, folder: Path, older_folders: Sequence[Path]) -> None:
        _check_uploaded(manifest, folder)
        upload_logs()
        _put_in_place(manifest, itertools.chain([folder], () if is_marked(folder, "provisional") else older_folders))

    def discard(self, draft: Path) -> None:
        # A commit whose answer was lost has still happened, so the manifests are asked here too.
        with contextlib.suppress(StorageError):
            _delete_unnamed(_remote(draft).sizes(), draft.parent)


def _home(folder: Path) -> Path:
    """Holds the folders of the saves that a checkpoint may point to."""
    return folder.with_name(SHARED_FILES) if folder.parent.name == "checkpoints" else folder


def _reference(save: Path, folder: Path) -> str:
    return save.name if save.parent == folder else f"../{SHARED_FILES}/{save.name}"


def _read(folder: Path) -> bytes | None:
    try:
        return (folder / MANIFEST).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None


def _entries(manifest: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    for name, entry in itertools.chain(manifest["files"].items(), manifest["state"].get("history", {}).items()):
        if not _FILE_NAME.fullmatch(name) or ("folder" in entry and not _FOLDER.fullmatch(entry["folder"])):
            raise ValueError(name)
        yield name, entry


def _file(folder: Path, name: str, entry: dict[str, Any]) -> Path:
    place = entry.get("folder", "")
    return (folder.parent / place[3:] if place.startswith("../") else folder / place) / name


def _parse(text: bytes) -> Any:
    """The manifest, or None if it is damaged."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        manifest = json.loads(text)
        if manifest["format"] == FORMAT and manifest_checksum(manifest) == manifest["crc32"]:
            list(_entries(manifest))
            return manifest
    return None


def _named_by(text: bytes | None, folder: Path) -> set[Path]:
    """The files of a manifest. For a damaged one, the folder of every save that it still mentions."""
    if text is None:
        return set()
    if manifest := _parse(text):
        return {_file(folder, name, entry) for name, entry in _entries(manifest)}
    return {_home(folder) / save_id for save_id in SAVE_ID.findall(text.decode("ascii", "replace"))}


def _is_shared(file: Path) -> bool:
    return file.parent.parent.name == SHARED_FILES


def _check_uploaded(text: bytes, folder: Path) -> None:
    files = _named_by(text, folder)
    listings = in_threads(lambda save: _remote(save).sizes(), {file.parent for file in files})
    if missing := files.difference(*listings):
        raise CheckpointError(
            f"Cannot write the checkpoint {folder}: {min(missing)} is not there. All nodes have to reach the same "
            "store. An earlier checkpoint there is unharmed."
        )


def _delete_unnamed(files: Iterable[Any], home: Path) -> None:
    """Delete those of ``files`` that no checkpoint points to."""
    if not (candidates := set(files)):
        return
    folders = [path for path in home.parent.iterdir() if path != home] if home.name == SHARED_FILES else [home]
    named = set().union(*in_threads(lambda folder: _named_by(_read(folder), folder), folders))
    unnamed = (file for file in candidates - named if file.parent not in named and _is_data(file))
    in_threads(lambda file: file.unlink(missing_ok=True), unnamed)


def _is_data(file: Path) -> bool:
    return bool(SAVE_ID.fullmatch(file.parent.name)) or file.suffix in (".safetensors", ".jsonl")


def collect_unused(home: Path) -> None:
    """Delete the files of killed saves and of deleted checkpoints. No save may be under way."""
    found: Iterable[Any] = home.sizes() if is_remote(home) else home.glob("*/*")
    files = [file for file in found if file.parent.parent == home and SAVE_ID.fullmatch(file.parent.name)]
    _delete_unnamed(files, home)
    if not is_remote(home):
        for folder in (*{file.parent for file in files}, home):
            with contextlib.suppress(OSError):  # it is still in use
                folder.rmdir()


def _release(files: set[Path], folder: Path) -> None:
    """After a manifest is gone. What this fails to delete, the next start collects."""
    with contextlib.suppress(StorageError):
        _delete_unnamed(files, _home(folder))
        if _home(folder) == folder:  # nothing else cleans up here
            collect_unused(folder)


def copy_files(source: Path, place: Callable[[str], tuple[Path, str | None]]) -> bytes:
    """Copy a checkpoint's files, and return the manifest for the copy.

    ``place`` takes a file's name, and gives its new path and the ``folder`` of its entry.
    """
    manifest = _parse(_read(source) or b"")
    if manifest is None:
        raise CheckpointError(f"Cannot copy the checkpoint {source}: its manifest is missing or damaged.")

    def copy(item: tuple[str, dict[str, Any]]) -> None:
        name, entry = item
        target, reference = place(name)
        try:
            copy_file(_file(source, name, entry), target)
        except FileNotFoundError:
            if name in manifest["files"]:  # a checkpoint resumes without a part of its history
                raise
        entry.pop("folder", None)
        entry.update({"folder": reference} if reference else {})

    in_threads(copy, _entries(manifest))
    return json.dumps({**manifest, "crc32": manifest_checksum(manifest)}).encode()


def _copy_for(source: Path, folder: Path) -> bytes:
    save = _home(folder) / uuid.uuid4().hex
    return copy_files(source, lambda name: (save / name, _reference(save, folder)))


def _movable(text: bytes, folder: Path) -> bytes:
    """The manifest for another name beside ``folder``. One that was uploaded from a disk has to leave its folder."""
    if _parse(text) is None or all(map(_is_shared, _named_by(text, folder))):
        return text
    try:
        return _copy_for(folder, folder)
    except FileNotFoundError:  # it is damaged, and stays so
        return text


def _put_in_place(manifest: bytes, names: Iterable[Path]) -> None:
    """What has the first of ``names`` moves on by one name, and the last is dropped.

    The oldest moves first, so a kill leaves one checkpoint under two names, which ``repair`` mends.
    """
    before: dict[Path, bytes | None] = {}
    for folder in names:
        before[folder] = _read(folder)
        if before[folder] is None:
            break
    folders = list(before)
    for source, target in zip(reversed(folders[:-1]), reversed(folders)):
        (target / MANIFEST).write_bytes(_movable(cast(bytes, before[source]), source))
    (folders[0] / MANIFEST).write_bytes(manifest)
    # Those that have moved still point to their shared files.
    left = {file for folder in folders[:-1] for file in _named_by(before[folder], folder) if not _is_shared(file)}
    _release(left | _named_by(before[folders[-1]], folders[-1]), folders[0])


def bring_to_front(source: Path, first: Path) -> None:
    if source.parent != first.parent:
        _put_in_place(_copy_for(source, first), series(first))
        return
    text = (source / MANIFEST).read_bytes()
    if (movable := _movable(text, source)) != text:
        _put_in_place(movable, [source])
    _put_in_place(movable, series(first))
    _close_gaps(first.parent)  # which drops its older name, if that is of this series


def _close_gaps(root: Path) -> None:
    """In each series, keep a checkpoint under its first name only, and number them without a gap."""
    found: dict[str, list[tuple[int, Path, bytes]]] = {}
    folders = [path for path in root.glob("[!.]*") if path.name != SHARED_FILES]
    for folder, text in zip(folders, in_threads(_read, folders)):
        if text is not None:
            name, position = position_in_series(folder)
            found.setdefault(name, []).append((position, folder, text))
    for name, members in found.items():
        if name != "last" and not all(b'"in_series": true' in text[:200] for _, _, text in members):
            continue  # the user's `epoch-3`
        targets = iter(series(root / name))
        seen = set()
        for _, folder, text in sorted(members):
            target = None if text in seen else next(targets)
            seen.add(text)
            if target != folder:
                _move(folder, text, target)


def _move(folder: Path, text: bytes, target: Path | None) -> None:
    if target is not None:
        (target / MANIFEST).write_bytes(_movable(text, folder))
    (folder / MANIFEST).unlink(missing_ok=True)
    _release(_named_by(text, folder), folder)


def repair(root: Path) -> None:
    _close_gaps(root)
    collect_unused(root / SHARED_FILES)
    _remote(root / SHARED_FILES).abort_uploads()


def set_aside(folder: Path, target: Path) -> None:
    if (text := _read(folder)) is not None:
        remove_checkpoint(target)
        _move(folder, text, target)


def remove_checkpoint(folder: Path) -> None:
    if (text := _read(folder)) is not None:
        _move(folder, text, None)
