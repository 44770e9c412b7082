"""Opens checkpoints. Nothing in one is ever run."""

from __future__ import annotations

import contextlib
import errno
import functools
import json
import logging
import math
import os
import re
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from powertrain.checkpoints.background import wait_for_writes
from powertrain.checkpoints.codec import decode, dtype_named, name_of
from powertrain.checkpoints.layout import (
    AVERAGE,
    FORMAT,
    MANIFEST,
    MANIFEST_BYTES,
    MAX_FILES,
    SECTION_KEYS,
    VERSION,
    locate,
    manifest_checksum,
    series,
)
from powertrain.checkpoints.matching import load_matching
from powertrain.checkpoints.metric_history import read_segment
from powertrain.checkpoints.plan import file_name, shard_key
from powertrain.checkpoints.rotation import own_files
from powertrain.checkpoints.storage import Storage, storage_for
from powertrain.checkpoints.stored import StoredFile, StoredShard, StoredTensor
from powertrain.checkpoints.weight_files import find_weight_file, read_weight_file
from powertrain.errors import CheckpointError, ConfigError, DamagedCheckpointError
from powertrain.paths.folders import any_path, is_remote

log = logging.getLogger("powertrain")
_FILE_NAME = re.compile(r"\w[\w.-]{0,200}")
_SHARED_FOLDER = re.compile(r"((\.\./shared-files/)?[0-9a-f]{32})?")


class Checkpoint:
    """A checkpoint whose manifest is intact, and whose files are there at their full size.

    Args:
        verify: Check each block of a file when it is first read.
        storage: To read through, in place of the folder's own.
        lazily: Look at a file only once it is needed, as a rank should that reads a few of thousands.
    """

    def __init__(
        self, path: str | os.PathLike[str], verify: bool = True, storage: Storage | None = None, lazily: bool = False
    ) -> None:
        self.folder = _find(any_path(path, "The checkpoint"))
        self.storage = storage or storage_for(self.folder)
        self._refuse_link(self.folder / MANIFEST)
        manifest = _read_manifest(self.folder / MANIFEST)
        self._state: dict[str, Any] = manifest["state"]
        self._listings: dict[Any, dict[Any, int]] = {}
        self._entries: dict[str, Any] = manifest["files"]
        self._verifies = verify
        self._opened = {} if lazily else {name: self._open(name, entry) for name, entry in self._entries.items()}
        self.checksum = manifest_checksum(manifest)
        if self.checksum != manifest.get("crc32"):
            raise self._damaged(f"{MANIFEST} does not match its checksum")

    @property
    def files(self) -> dict[str, StoredFile]:
        return {name: self._file(name) for name in self._entries}

    def verify(self, names: Iterable[str] | None = None) -> None:
        """Check all of these files, by default of every one."""
        for name in sorted(self._entries if names is None else names):
            self._file(name).verify()

    def _refuse_link(self, file: Path) -> None:
        if self.storage.is_local and file.is_symlink() and file.resolve().parent != file.parent.resolve():
            raise CheckpointError(
                f"{file} is a link out of its checkpoint's folder, which is not followed. Copy the folder with cp -rL."
            )

    def _path_of(self, name: str, entry: Any) -> Path:
        """In object storage, checkpoints keep their files in folders that they share."""
        place = entry.get("folder", "") if isinstance(entry, dict) else None
        if not _FILE_NAME.fullmatch(name) or not isinstance(place, str) or not _SHARED_FOLDER.fullmatch(place):
            raise self._damaged(f"its manifest has a bad entry for the file {name!r}")
        if place.startswith("../"):
            return self.folder.absolute().parent / place.removeprefix("../") / name
        return self.folder / place / name if place else self.folder / name

    def _open(self, name: str, entry: Any) -> StoredFile:
        path = self._path_of(name, entry)
        self._refuse_link(path)
        if (size := self._size_of(path)) is None:
            raise self._damaged(f"{name} is missing")
        if size != entry.get("bytes"):
            raise self._damaged(f"{name} has {size} bytes, not {entry.get('bytes')}")
        try:
            return StoredFile(self.storage, path, entry, self._verifies, functools.partial(_failure, self.folder))
        except (LookupError, TypeError, ValueError):
            raise self._damaged(f"its manifest has a bad entry for the file {name!r}") from None

    def _size_of(self, path: Path) -> int | None:
        if not is_remote(path):
            return path.stat().st_size if path.is_file() else None
        if path.parent not in self._listings:  # one request for a thousand files
            self._listings[path.parent] = path.parent.sizes()
        return self._listings[path.parent].get(path)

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
            if (found := read_segment(path := self._path_of(name, entry), entry)) is None:
                log.warning("%s is missing or damaged, so experiment_metrics lacks its epochs.", path)
            epochs.update(found or {})
        return epochs

    def stored(self, section: str) -> Any:
        """As ``read``, with a ``StoredTensor`` in place of each plain tensor. None of those is read."""
        return self._read(section, is_lazy=True)

    def _read(self, section: str, mapped: bool = False, is_lazy: bool = False) -> Any:
        mappings: dict[StoredFile, Any] = {}
        # A tied weight is one object. Tensors are held weakly, since a StoredDict may keep `fetch` for long.
        stored: dict[str, StoredTensor] = {}
        tensors: weakref.WeakValueDictionary[StoredTensor, torch.Tensor] = weakref.WeakValueDictionary()

        def find(reference: Any) -> StoredTensor:
            identity = repr(
                reference[:2] if isinstance(reference, list) else (reference.get("file"), reference["name"])
            )
            if identity not in stored:
                stored[identity] = self._stored_tensor(reference)
            return stored[identity]

        def fetch(reference: Any) -> torch.Tensor:
            found = find(reference)
            if (tensor := tensors.get(found)) is None:
                tensor = tensors[found] = found.mapped(mappings) if mapped else found.read()
            return tensor

        with self._reporting_malformed(section):
            if missing := SECTION_KEYS.get(section, set()) - set(self._state[section]):
                raise KeyError(min(missing))
            return decode(self._state[section], fetch, find if is_lazy else None)

    @contextlib.contextmanager
    def _reporting_malformed(self, section: str) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise self._damaged(f"the part {section!r} of its manifest is malformed ({error!r})") from None

    def _file(self, name: str) -> StoredFile:
        if name not in self._entries:
            raise self._damaged(f"its manifest points to {name!r}, which is not one of its files")
        if name not in self._opened:
            self._opened[name] = self._open(name, self._entries[name])
        return self._opened[name]

    def _stored_tensor(self, reference: Any) -> StoredTensor:
        if isinstance(reference, list):  # format 1
            name, key, *marks = reference
            _, dtype, shape = self._file(name).find(key)[0]
            if "complex" in marks:
                dtype, shape = dtype.to_complex(), shape[:-1]
            reference = {"name": key, "dtype": name_of(dtype), "shape": shape, "file": name}
        shards = functools.partial(self._shards_of, reference)
        return StoredTensor(reference["shape"], dtype_named(reference["dtype"]), shards)

    def _shards_of(self, reference: dict[str, Any]) -> list[StoredShard]:
        key, shape = reference["name"], tuple(reference["shape"])
        if "file" in reference:
            return [StoredShard(functools.partial(self._file, reference["file"]), key, (0,) * len(shape), shape)]
        with self._reporting_malformed("shards"):
            places = self._state["shards"][reference["shards"]]
            if sum(math.prod(size) for _, size in places) != math.prod(shape):
                raise ValueError(f"they do not cover {key}")
            names = [file_name(reference["stem"], number) for number in reference["files"]]
            return [
                StoredShard(functools.partial(self._file, name), shard_key(key, offsets), tuple(offsets), tuple(size))
                for name, (offsets, size) in zip(names, places, strict=True)
            ]

    @property
    def left_out(self) -> dict[str, list[float]]:
        """The frozen weights that ``save_frozen=False`` has not saved, with a few values of each."""
        return self.read("run").get("left_out", {})

    def weights(self, averaged: bool = False, is_lazy: bool = False) -> dict[str, Any]:
        """With ``is_lazy``, as ``stored`` gives them."""
        weights = self._read("model", is_lazy=is_lazy)
        if not averaged:
            return weights
        states = self._read("callbacks", is_lazy=is_lazy).values()
        average = next((state[AVERAGE] for state in states if isinstance(state, dict) and state.get(AVERAGE)), None)
        if average is None:
            raise CheckpointError(f"{self.folder} has no averaged weights: no EMACallback or SWACallback had begun.")
        ties = {id(weights[name]): value for name, value in average.items() if name in weights}
        return {name: ties.get(id(value), value) for name, value in weights.items()}


def _damaged(folder: Path, cause: str) -> CheckpointError:
    return DamagedCheckpointError(f"The checkpoint {folder} is damaged: {cause}.{DamagedCheckpointError.ADVICE}")


def _failure(folder: Path, file: Path, cause: str | OSError) -> CheckpointError:
    if isinstance(cause, str):
        return _damaged(folder, f"{file.name} {cause}")
    if cause.errno == errno.EIO and storage_for(folder).is_local:  # a bucket's errors say nothing of its objects
        return _damaged(folder, f"{file.name} cannot be read ({cause.strerror})")
    return CheckpointError(f"Cannot read {file}: {cause.strerror or cause}.")


def _find(path: Path) -> Path:
    if path.name == MANIFEST:
        path = path.parent
    if (found := locate(path)) is not None:
        return found
    if not path.exists():
        if found := locate(series(path, 2)[1]):  # a save was killed after it had renamed the previous checkpoint
            return found
        raise CheckpointError(f"There is no checkpoint at {path}: the path does not exist.")
    if not path.is_file() and own_files(path):
        raise _damaged(path, f"{MANIFEST} is missing")
    if find_weight_file(path):
        raise CheckpointError(
            f"{path} is not a checkpoint of powertrain's, which is a folder such as LOGDIR/checkpoints/last. To start "
            f"a new run from its weights, give initial_weights={str(path)!r} (--initial-weights) in place of resume. "
            "pt.load_weights(path) reads them for model.load_state_dict."
        )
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
        raise _failure(path.parent, path, error) from None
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


def load_weights(
    path: str | os.PathLike[str],
    averaged: bool = False,
    *,
    into: nn.Module | Mapping[str, nn.Module] | None = None,
    skip: str | Iterable[str] = (),
) -> dict[str, Any]:
    """Read the weights of a checkpoint, whichever engine has written it, or of a file. No code in it is run.

    Args:
        path: A checkpoint's folder, such as ``LOGDIR/checkpoints/best``; a ``.pth``, a ``.safetensors`` or a Lightning
            ``.ckpt`` file; or a Hugging Face folder or index of such files.
        averaged: Return the weights that the run's ``EMACallback`` or ``SWACallback`` has averaged.
        into: A plain model, or a dict of them, to load the weights into. A prefix that it lacks, such as ``model.`` or
            ``module.``, is dropped. Under ``lazy_init``, each rank then reads only its slices of a file.
        skip: With ``into``, the layers or weights to leave out, such as ``"head"`` or ``"blocks.1[01]"``.

    Returns:
        A state dict on the CPU. That of a checkpoint loads strictly into the plain model. The names of a dict of
        models start with their keys, as in an ``nn.ModuleDict``. After ``save_frozen=False`` the frozen weights are
        missing. With ``into``, it has what was loaded, under the model's names, and may be mapped from the file.

    Raises:
        CheckpointError: The weights are missing or damaged, have no average, or do not fit ``into``.
    """
    if skip and into is None:
        raise ConfigError("skip names layers of a model. Give that too: load_weights(path, into=model, skip=...).")
    wait_for_writes()
    source = any_path(path, "The checkpoint")
    is_checkpoint = source.name == MANIFEST or locate(source) is not None
    if is_checkpoint or (file := find_weight_file(source)) is None:
        checkpoint = Checkpoint(source)
        weights = checkpoint.weights(averaged) if averaged or into is None else checkpoint.read("model", mapped=True)
    elif averaged:
        raise CheckpointError(f"{file} is not a checkpoint of powertrain's, so it has no average. Leave averaged out.")
    else:
        weights = read_weight_file(file, mapped=into is not None)
    return weights if into is None else load_matching(into, weights, skip, str(source))
