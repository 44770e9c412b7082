"""Opens checkpoints. Nothing in one is ever run."""

from __future__ import annotations

import errno
import json
import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from powertrain.checkpoints.background import wait_for_writes
from powertrain.checkpoints.codec import decode
from powertrain.checkpoints.layout import (
    AVERAGE,
    FORMAT,
    MANIFEST,
    MANIFEST_BYTES,
    MAX_FILES,
    SECTION_KEYS,
    VERSION,
    file_checksum,
    locate,
    manifest_checksum,
    series,
)
from powertrain.checkpoints.metric_history import read_segment
from powertrain.checkpoints.rotation import own_files
from powertrain.errors import CheckpointError, DamagedCheckpointError
from powertrain.folders import local_path

log = logging.getLogger("powertrain")
_FILE_NAME = re.compile(r"\w[\w.-]{0,200}")


class Checkpoint:
    """A checkpoint whose manifest is intact, and whose files are there at their full size.

    With ``verify``, a file's checksum is checked before it is first read.
    """

    def __init__(self, path: str | os.PathLike[str], verify: bool = True) -> None:
        self.folder = _find(local_path(path, "The checkpoint"))
        self._refuse_link(self.folder / MANIFEST)
        manifest = _read_manifest(self.folder / MANIFEST)
        self._state: dict[str, Any] = manifest["state"]
        self._files: dict[str, Any] = manifest["files"]
        for name, entry in self._files.items():
            self._check_file(name, entry)
        self.checksum = manifest_checksum(manifest)
        if self.checksum != manifest.get("crc32"):
            raise self._damaged(f"{MANIFEST} does not match its checksum")
        self._unverified = set(self._files) if verify else set()

    def verify(self, names: Iterable[str] | None = None) -> None:
        for name in sorted(self._unverified.intersection(self._files if names is None else names)):
            try:
                is_intact = file_checksum(self.folder / name) == self._files[name].get("crc32")
            except OSError as error:
                raise _unreadable(self.folder / name, error) from None
            if not is_intact:
                raise self._damaged(f"{name} does not match its checksum")
            self._unverified.remove(name)

    def _refuse_link(self, file: Path) -> None:
        if file.is_symlink() and file.resolve().parent != self.folder.resolve():
            raise CheckpointError(
                f"{file} is a link out of its checkpoint's folder, which is not followed. Copy the folder with cp -rL."
            )

    def _check_file(self, name: str, entry: Any) -> None:
        file = self.folder / name
        if not _FILE_NAME.fullmatch(name) or not isinstance(entry, dict):
            raise self._damaged(f"its manifest has a bad entry for the file {name!r}")
        self._refuse_link(file)
        if not file.is_file():
            raise self._damaged(f"{name} is missing")
        if file.stat().st_size != entry.get("bytes"):
            raise self._damaged(f"{name} has {file.stat().st_size} bytes, not {entry.get('bytes')}")

    def _damaged(self, cause: str) -> CheckpointError:
        return _damaged(self.folder, cause)

    def read(self, section: str, mapped: bool = False) -> Any:
        """One section of the state. ``mapped`` tensors stay in their files until they are used."""
        state = self._read(section, mapped)
        if section == "progress" and "history" in self._state:
            state["experiment_metrics"] = {**self._earlier_epochs(), **state["experiment_metrics"]}
        return state

    @property
    def position(self) -> dict[str, Any]:
        """The section ``progress``, without reading the metrics of earlier epochs."""
        return self._read("progress")

    def has(self, section: str) -> bool:
        return section in self._state

    def _earlier_epochs(self) -> dict[Any, Any]:
        """Checkpoints share these files, and damage to one should not keep them all from resuming."""
        entries = self._read("history")
        epochs: dict[Any, Any] = {}
        if not isinstance(entries, dict) or not all(map(_FILE_NAME.fullmatch, entries)):
            raise self._damaged("the part 'history' of its manifest is malformed")
        for name, entry in entries.items():
            if (found := read_segment(self.folder / name, entry)) is None:
                log.warning("%s is missing or damaged, so experiment_metrics lacks its epochs.", self.folder / name)
            epochs.update(found or {})
        return epochs

    def _read(self, section: str, mapped: bool = False) -> Any:
        handles: dict[str, Any] = {}
        tensors: dict[tuple[str, str], torch.Tensor] = {}

        def fetch(reference: list[str]) -> torch.Tensor:
            name, key, *marks = reference
            if name not in self._files:
                raise self._damaged(f"its manifest points to {name!r}, which is not one of its files")
            if (name, key) not in tensors:
                try:
                    if name not in handles:
                        self.verify([name])
                        handles[name] = safe_open(self.folder / name, framework="pt")
                    tensor = handles[name].get_tensor(key)
                except (SafetensorError, OSError) as error:
                    raise self._damaged(f"{name} cannot be read ({error})") from None
                if "complex" in marks:  # a copy, since complex128 has to be aligned as the file's pairs are not
                    tensor = torch.view_as_complex(tensor.clone())
                tensors[name, key] = tensor if mapped else tensor.clone()
            return tensors[name, key]

        try:
            if missing := SECTION_KEYS.get(section, set()) - set(self._state[section]):
                raise KeyError(min(missing))
            return decode(self._state[section], fetch)
        except CheckpointError:
            raise
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            raise self._damaged(f"the part {section!r} of its manifest is malformed ({error!r})") from None

    @property
    def left_out(self) -> dict[str, list[float]]:
        """The frozen weights that ``save_frozen=False`` has not saved, with a few values of each."""
        return self.read("run").get("left_out", {})

    def average(self, mapped: bool = True) -> dict[str, Any] | None:
        states = self.read("callbacks", mapped).values()
        return next((state[AVERAGE] for state in states if isinstance(state, dict) and state.get(AVERAGE)), None)

    def weights(self, averaged: bool = False, mapped: bool = False) -> dict[str, Any]:
        weights = self.read("model", mapped)
        if not averaged:
            return weights
        average = self.average(mapped)
        if average is None:
            raise CheckpointError(f"{self.folder} has no averaged weights: no EMACallback or SWACallback had begun.")
        ties = {id(weights[name]): value for name, value in average.items() if name in weights}
        return {name: ties.get(id(value), value) for name, value in weights.items()}


def _damaged(folder: Path, cause: str) -> CheckpointError:
    return DamagedCheckpointError(f"The checkpoint {folder} is damaged: {cause}.{DamagedCheckpointError.ADVICE}")


def _unreadable(file: Path, error: OSError) -> CheckpointError:
    if error.errno == errno.EIO:
        return _damaged(file.parent, f"{file.name} cannot be read ({error.strerror})")
    return CheckpointError(f"Cannot read {file}: {error.strerror}.")


def _find(path: Path) -> Path:
    if path.name == MANIFEST:
        path = path.parent
    if (found := locate(path)) is not None:
        return found
    if not path.exists():
        if found := locate(series(path, 2)[1]):  # a save was killed after it had renamed the previous checkpoint
            return found
        raise CheckpointError(f"There is no checkpoint at {path}: the path does not exist.")
    if own_files(path):
        raise _damaged(path, f"{MANIFEST} is missing")
    for inner in (path / "checkpoints" / "last", path / "last"):
        if locate(inner):
            raise CheckpointError(f"{path} is not a checkpoint, but holds one. Did you mean {inner}?")
    raise CheckpointError(
        f"{path} is not a checkpoint: that is a folder with a {MANIFEST}, such as LOGDIR/checkpoints/last."
    )


def _read_manifest(path: Path) -> dict[str, Any]:
    try:
        if (size := path.stat().st_size) > MANIFEST_BYTES:
            raise _damaged(path.parent, f"{MANIFEST} has {size >> 20} MiB, over the limit of {MANIFEST_BYTES >> 20}")
        manifest = json.loads(path.read_bytes())
    except OSError as error:
        raise _unreadable(path, error) from None
    except (ValueError, RecursionError) as error:
        raise _damaged(path.parent, f"{MANIFEST} cannot be read ({error})") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        if len(own_files(path.parent)) > 1:
            raise _damaged(path.parent, f"{MANIFEST} is not the manifest of a powertrain checkpoint")
        raise CheckpointError(f"{path} is not the manifest of a powertrain checkpoint.")
    version = manifest.get("version")
    if isinstance(version, int) and version > VERSION:
        raise CheckpointError(
            f"{path.parent} has checkpoint format {version}, and this powertrain reads up to {VERSION}. "
            "Upgrade powertrain to open it."
        )
    has_sections = all(isinstance(manifest.get(key), dict) for key in ("state", "files"))
    if version not in range(1, VERSION + 1) or not has_sections:
        raise _damaged(path.parent, f"{MANIFEST} lacks its version, state or files")
    if len(manifest["files"]) > MAX_FILES:
        raise _damaged(path.parent, f"{MANIFEST} lists {len(manifest['files']):,} files, over {MAX_FILES:,}")
    return manifest


def load_weights(path: str | os.PathLike[str], averaged: bool = False) -> dict[str, Any]:
    """Read a checkpoint's weights, whichever engine has written it.

    Args:
        path: The checkpoint's folder, such as ``LOGDIR/checkpoints/best``.
        averaged: Return the weights that the run's ``EMACallback`` or ``SWACallback`` has averaged.

    Returns:
        A state dict on the CPU that loads strictly into the plain model. The names of a dict of models start with
        their keys, as in an ``nn.ModuleDict``. After ``save_frozen=False`` the frozen weights are missing.

    Raises:
        CheckpointError: The checkpoint is missing or damaged, or has no averaged weights.
    """
    wait_for_writes()
    return Checkpoint(path).weights(averaged)
