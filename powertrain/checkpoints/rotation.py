"""Moves whole checkpoints between their names, so that a kill at any moment leaves one to go on from."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from powertrain.checkpoints.layout import (
    FORMAT,
    HISTORY_FILES,
    MANIFEST,
    draft_of,
    is_marked,
    place_in_series,
    previous_of,
    series,
)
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
            return [manifest, *folder.glob(HISTORY_FILES)] if FORMAT.encode() in file.read(4096) else []
    return [manifest, *tensors, *folder.glob(HISTORY_FILES)] if tensors else []


def link(source: Path, target: Path) -> bool:
    """Make a hard link, if the file is there and the file system has them."""
    try:
        os.link(source, target)
    except OSError:
        return False
    return True


def refuse_foreign(folder: Path) -> None:
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir()) and not own_files(folder)):
        raise CheckpointError(f"{folder} exists and is not a checkpoint. Move it, or save elsewhere.")


def put_in_place(draft: Path, names: Iterable[Path]) -> None:
    """Give the draft the first of ``names``. What was there moves on by one, and the last is dropped.

    The draft goes in last, so after a kill ``repair`` has only to undo, and the run makes it again.
    """
    places = []
    for place in names:
        places.append(place)
        if not (place / MANIFEST).is_file():
            break
    dropped = previous_of(places[-1])
    if places[-1].exists():
        _empty(dropped, keeper=places[-1])
        places[-1].rename(dropped)
    for source, target in zip(reversed(places[:-1]), reversed(places)):
        source.rename(target)
    draft.rename(places[0])
    sync(draft.parent)
    for second in places[1:2]:
        _hand_over(second, keeper=places[0])
    _empty(dropped, keeper=places[0])


def bring_to_front(source: Path, first: Path) -> None:
    """Put a checkpoint at the head of a series, and drop no other. One of that series moves; any other is copied."""
    name, place = place_in_series(source)
    is_member = source.with_name(name).resolve() == first.resolve()
    draft = draft_of(first)
    try:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        for path in own_files(source):
            if not (is_member and link(path, draft / path.name)):
                sync(shutil.copyfile(path, draft / path.name))
        sync(draft)
        put_in_place(draft, series(first, place) if is_member else series(first))
    except OSError as error:
        raise CheckpointError(f"Cannot make {source} the checkpoint {first}: {error}. Both are unharmed.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def repair(shelf: Path) -> None:
    """Undo what a kill has left half done in a folder of checkpoints, and close the gaps in each series."""
    for dropped in shelf.glob(".*.old"):
        place = dropped.with_name(dropped.name[1:].removesuffix(".old"))
        if place.exists():
            _empty(dropped, keeper=place)
        else:
            dropped.rename(place)
    found: dict[str, list[tuple[int, Path]]] = {}
    for path in (path for path in shelf.glob("[!.]*") if own_files(path)):
        name, number = place_in_series(path)
        found.setdefault(name, []).append((number, path))
    for name, members in found.items():
        if name == "last" or all(is_marked(path, "in_series") for _, path in members):  # not the user's `epoch-3`
            for (_, path), target in zip(sorted(members), series(shelf / name, len(members))):
                if not target.exists():
                    path.rename(target)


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
