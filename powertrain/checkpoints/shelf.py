"""Moves whole checkpoints between their names, so that a kill at any moment leaves one to go on from."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from powertrain.checkpoints.layout import FORMAT, MANIFEST, previous_of
from powertrain.errors import CheckpointError


def sync(path: Path) -> None:
    """Have the disk hold a file's bytes, or a folder's names."""
    if os.name == "posix" or path.is_file():  # Windows opens no folder
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def own_files(folder: Path) -> list[Path]:
    """The files of a checkpoint, even a damaged one, without those that the user has put beside them."""
    tensors = [path for stem in ("model", "state") for path in folder.glob(f"{stem}-{'[0-9]' * 5}.safetensors")]
    manifest = folder / MANIFEST
    if not tensors and manifest.is_file():
        with manifest.open("rb") as file:
            return [manifest] if FORMAT.encode() in file.read(4096) else []
    return [manifest, *tensors] if tensors else []


def refuse_foreign(folder: Path) -> None:
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir()) and not own_files(folder)):
        raise CheckpointError(f"{folder} exists and is not a checkpoint. Move it, or save elsewhere.")


def put_in_place(draft: Path, places: Sequence[Path]) -> None:
    """Give the draft the first of ``places``. What was there moves on by one, and the last is dropped."""
    folder, *later = places
    previous = previous_of(folder)
    if folder.exists():
        _empty(previous, keeper=folder)
        folder.rename(previous)
    draft.rename(folder)
    sync(folder.parent)
    if later and (previous / MANIFEST).is_file():
        _hand_over(previous, folder)
        free = next((place for place in later if not (place / MANIFEST).is_file()), later[-1])
        _empty(free, keeper=folder)
        moved = [previous, *later[: later.index(free) + 1]]
        for source, target in zip(reversed(moved[:-1]), reversed(moved)):
            source.rename(target)
    _empty(previous, keeper=folder)


def _hand_over(folder: Path, keeper: Path) -> None:
    for path in set(folder.glob("*")) - set(own_files(folder)):
        target = keeper / path.name
        while target.exists():
            target = target.with_name(f"{target.name}~")
        path.rename(target)


def _empty(folder: Path, keeper: Path) -> None:
    """Remove a checkpoint, its manifest first. Files that the user has put into it go to ``keeper``."""
    _hand_over(folder, keeper)
    (folder / MANIFEST).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)


def set_aside(folder: Path) -> None:
    """Keep a damaged checkpoint under a name that no run looks at."""
    target = folder.with_name(f"{folder.name.lstrip('.')}.damaged")
    _empty(target, keeper=folder)
    folder.rename(target)


def remove_checkpoint(folder: Path) -> None:
    for place in (previous_of(folder), folder):
        for path in own_files(place):
            path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # it is not there, or holds the user's files
            place.rmdir()
