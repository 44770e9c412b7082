"""Rotates checkpoints (``last``, ``last-2``, ...) by renames, so that a kill at any moment leaves one to resume.

What is in object storage is handed on to ``object_storage``, which does the same without renames.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from powertrain.checkpoints import object_storage
from powertrain.checkpoints.layout import (
    FORMAT,
    HISTORY_FILES,
    MANIFEST,
    SAVE_ID,
    SHARED_FILES,
    draft_of,
    is_marked,
    position_in_series,
    previous_of,
    series,
)
from powertrain.errors import CheckpointError

_NUMBER = "[0-9]" * 5


def sync(path: Path) -> None:
    """Flush a file's bytes, or a folder's entries, to the disk."""
    if os.name == "posix" or path.is_file():  # Windows opens no folder
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def own_files(folder: Path) -> list[Path]:
    """The files of a checkpoint, even a damaged one, without those that the user has put beside them."""
    if object_storage.holds(folder) and folder.parent.name == "checkpoints":  # there the others are shared
        return [folder / MANIFEST] if (folder / MANIFEST).is_file() else []
    stems = ("model", "state", f"rank-{_NUMBER}")
    tensors = [path for stem in stems for path in folder.glob(f"{stem}-{_NUMBER}.safetensors")]
    manifest = folder / MANIFEST
    if not tensors and manifest.is_file():
        with manifest.open("rb") as file:
            return [manifest, *folder.glob(HISTORY_FILES)] if FORMAT.encode() in file.read(4096) else []
    return [manifest, *tensors, *folder.glob(HISTORY_FILES)] if tensors else []


def link(source: Path, target: Path) -> bool:
    """Make a hard link, if the file is there and the file system has them."""
    try:
        os.link(source, target)
    except OSError:
        return False
    return True


def check_replaceable(folder: Path) -> None:
    # In object storage, a killed save leaves the folder of its files.
    has_content = folder.is_dir() and not all(SAVE_ID.fullmatch(path.name) for path in folder.iterdir())
    if folder.is_file() or (has_content and not own_files(folder)):
        raise CheckpointError(f"{folder} exists and is not a checkpoint. Move it, or save elsewhere.")


def put_in_place(draft: Path, names: Iterable[Path]) -> None:
    """Rename the draft to the first of ``names``. What was there moves on by one name, and the last is dropped.

    The draft is renamed last, so after a kill ``repair`` has only to undo, and the run saves it again.
    """
    folders = []
    for folder in names:
        folders.append(folder)
        if not (folder / MANIFEST).is_file():
            break
    dropped = previous_of(folders[-1])
    if folders[-1].exists():
        _delete(dropped, user_files_to=folders[-1])
        folders[-1].rename(dropped)
    for source, target in zip(reversed(folders[:-1]), reversed(folders)):
        source.rename(target)
    draft.rename(folders[0])
    sync(draft.parent)
    if len(folders) > 1:
        _move_user_files(folders[1], folders[0])
    _delete(dropped, user_files_to=folders[0])


def bring_to_front(source: Path, first: Path) -> None:
    """Put a checkpoint at the head of a series, and drop no other. One of that series moves; any other is copied."""
    if object_storage.holds(first):
        object_storage.bring_to_front(source, first)
        return
    name, position = position_in_series(source)
    is_member = source.with_name(name).resolve() == first.resolve()
    draft = draft_of(first)
    try:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        if is_member:
            for path in own_files(source):
                if not link(path, draft / path.name):
                    shutil.copyfile(path, draft / path.name)
        else:
            (draft / MANIFEST).write_bytes(object_storage.copy_files(source, lambda name: (draft / name, None)))
        for path in (*draft.iterdir(), draft):
            sync(path)
        put_in_place(draft, series(first, position) if is_member else series(first))
    except OSError as error:
        raise CheckpointError(f"Cannot make {source} the checkpoint {first}: {error}. Both are unharmed.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def repair(root: Path) -> None:
    """Undo what a kill has left half done in a folder of checkpoints, and close the gaps in each series."""
    if object_storage.holds(root):
        object_storage.repair(root)
        return
    for draft in root.glob(f".*.new-{'[0-9a-f]' * 8}"):
        shutil.rmtree(draft, ignore_errors=True)
    for dropped in root.glob(".*.old"):
        folder = dropped.with_name(dropped.name[1:].removesuffix(".old"))
        if folder.exists():
            _delete(dropped, user_files_to=folder)
        else:
            dropped.rename(folder)
    found: dict[str, list[tuple[int, Path]]] = {}
    for path in filter(own_files, root.glob("[!.]*")):
        name, position = position_in_series(path)
        found.setdefault(name, []).append((position, path))
    for name, members in found.items():
        if name == "last" or all(is_marked(path, "in_series") for _, path in members):  # not the user's `epoch-3`
            for (_, path), target in zip(sorted(members), series(root / name, len(members))):
                if not target.exists():
                    path.rename(target)
    object_storage.collect_unused(root / SHARED_FILES)  # of a run that has been downloaded


def _move_user_files(folder: Path, destination: Path) -> None:
    for path in set(folder.glob("*")) - set(own_files(folder)):
        target = destination / path.name
        while target.exists():
            target = target.with_name(f"{target.name}~")
        path.rename(target)


def _delete(folder: Path, user_files_to: Path) -> None:
    """Remove a checkpoint, its manifest first. Files that the user has put into it are kept."""
    _move_user_files(folder, user_files_to)
    (folder / MANIFEST).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)


def set_aside(folder: Path) -> None:
    """Keep a damaged checkpoint under a name that no run looks at."""
    target = folder.with_name(f"{folder.name.lstrip('.')}.damaged")
    if object_storage.holds(folder):
        object_storage.set_aside(folder, target)
    else:
        _delete(target, user_files_to=folder)
        folder.rename(target)


def remove_checkpoint(folder: Path) -> None:
    if object_storage.holds(folder):
        object_storage.remove_checkpoint(folder)
        return
    for version in (previous_of(folder), folder):
        for path in own_files(version):
            path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # it is not there, or holds the user's files
            version.rmdir()
