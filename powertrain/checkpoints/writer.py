"""Writes a checkpoint a few tensors at a time, beside its target, and renames it into place."""

from __future__ import annotations

import contextlib
import json
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from powertrain.checkpoints.codec import Deferred, encode
from powertrain.checkpoints.layout import FORMAT, MANIFEST, VERSION, draft_of, previous_of
from powertrain.errors import CheckpointError

FILE_BYTES = 128 * 2**20  # the most that waits in memory, but for one larger tensor


class _TensorFiles:
    """Collects tensors into numbered files. With no folder it only takes part in fetching them."""

    def __init__(self, folder: Path | None, stem: str, must_be_finite: Collection[str] = ()) -> None:
        self.folder, self.stem, self.must_be_finite = folder, stem, must_be_finite
        self.sizes: dict[str, int] = {}
        self.nonfinite: list[str] = []
        self._waiting: dict[str, torch.Tensor] = {}
        self._waiting_bytes = 0
        self._stored: dict[int, tuple[Any, list[str]]] = {}

    def store(self, key: str, value: torch.Tensor | Deferred) -> list[str]:
        if id(value) not in self._stored:  # a tied weight is written once
            tensor = value.fetch() if isinstance(value, Deferred) else value
            while key in self._waiting:
                key += "~"
            self._stored[id(value)] = value, [self._file_name(), key]
            if self.folder is not None:
                self._add(key, tensor)
        return self._stored[id(value)][1]

    def _add(self, key: str, tensor: torch.Tensor) -> None:
        tensor = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        if key in self.must_be_finite and not tensor.isfinite().all():
            self.nonfinite.append(key)
        self._waiting[key] = tensor
        self._waiting_bytes += tensor.nbytes
        if self._waiting_bytes >= FILE_BYTES:
            self.flush()

    def _file_name(self) -> str:
        return f"{self.stem}-{len(self.sizes):05d}.safetensors"

    def flush(self) -> None:
        if self.folder is None or not self._waiting:
            return
        path = self.folder / self._file_name()
        try:
            save_file(self._waiting, path, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"{path}: {error}") from error
        self.sizes[path.name] = path.stat().st_size
        self._waiting, self._waiting_bytes = {}, 0


def refuse_foreign(folder: Path) -> None:
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir()) and not _own_files(folder)):
        raise CheckpointError(f"{folder} exists and is not a checkpoint. Move it, or save elsewhere.")


def write_checkpoint(folder: Path | None, state: Mapping[str, Any], must_be_finite: Collection[str] = ()) -> list[str]:
    """Write ``state``, whose ``"model"`` entry holds the weights.

    Processes that pass no folder write nothing, but fetch each deferred tensor in the same order.
    Returns those of the weights ``must_be_finite`` that are not; if there are any, nothing is replaced.
    """
    if folder is None:
        _write_files(None, state, ())
        return []
    draft = draft_of(folder)
    try:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        nonfinite = _write_files(draft, state, must_be_finite)
        if not nonfinite:
            _replace(folder, draft)
        return nonfinite
    except OSError as error:
        raise CheckpointError(
            f"Cannot write the checkpoint {folder}: {error}. An earlier checkpoint there is unharmed."
        ) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write_files(folder: Path | None, state: Mapping[str, Any], must_be_finite: Collection[str]) -> list[str]:
    weights, others = _TensorFiles(folder, "model", must_be_finite), _TensorFiles(folder, "state")
    model = encode(state["model"], weights.store)
    weights.flush()
    rest = encode({key: value for key, value in state.items() if key != "model"}, others.store)
    others.flush()
    if folder is not None:
        files = {name: {"bytes": size} for name, size in (weights.sizes | others.sizes).items()}
        manifest = {"format": FORMAT, "version": VERSION, "files": files, "state": {**rest, "model": model}}
        (folder / MANIFEST).write_text(json.dumps(manifest, allow_nan=False), encoding="utf-8")
    return weights.nonfinite


def _own_files(folder: Path) -> list[Path]:
    """The files of a checkpoint, even a damaged one, without those that the user has put beside them."""
    tensors = [path for stem in ("model", "state") for path in folder.glob(f"{stem}-{'[0-9]' * 5}.safetensors")]
    manifest = folder / MANIFEST
    is_ours = bool(tensors) or (manifest.is_file() and FORMAT.encode() in manifest.read_bytes())
    return [manifest, *tensors] if is_ours else []


def _replace(folder: Path, draft: Path) -> None:
    previous = previous_of(folder)
    if folder.exists():
        shutil.rmtree(previous, ignore_errors=True)
        folder.rename(previous)
    draft.rename(folder)
    for path in set(previous.glob("*")) - set(_own_files(previous)):
        path.rename(folder / path.name)
    shutil.rmtree(previous, ignore_errors=True)


def remove_checkpoint(folder: Path) -> None:
    for place in (previous_of(folder), folder):
        for path in _own_files(place):
            path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # it is not there, or holds the user's files
            place.rmdir()
