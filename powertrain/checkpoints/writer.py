"""Writes a checkpoint a few tensors at a time, beside its target, and renames it into place."""

from __future__ import annotations

import dataclasses
import itertools
import json
import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from powertrain.checkpoints.codec import Deferred, encode, fetched
from powertrain.checkpoints.layout import (
    FORMAT,
    MANIFEST,
    MANIFEST_BYTES,
    MAX_FILES,
    VERSION,
    draft_of,
    file_checksum,
    is_marked,
    manifest_checksum,
)
from powertrain.checkpoints.metric_history import Segment, write_segments
from powertrain.checkpoints.rotation import link, put_in_place, sync
from powertrain.errors import CheckpointError
from powertrain.heartbeat import beat

FILE_BYTES = 128 * 2**20  # the most that waits in memory, but for one larger tensor


@dataclasses.dataclass(frozen=True)
class WriteOptions:
    """How a checkpoint is to be written."""

    must_be_finite: Collection[str] = ()  # names of weights
    older_folders: Sequence[Path] | None = None  # in a series: the names that the earlier checkpoints move on to
    is_copy: bool = False  # the tensors are contiguous CPU copies already
    is_scratch: bool = False  # it is read at once, so it needs no checksums and no sync
    is_provisional: bool = False  # the next of its series replaces it, and hard-links its unchanged files
    history: tuple[Segment, ...] = ()
    neighbours: Sequence[Path] = ()  # checkpoints that may have the files of that history


class _TensorFiles:
    """Collects tensors into numbered files. With no folder it only takes part in fetching them."""

    def __init__(self, folder: Path | None, stem: str, how: WriteOptions, replaced: Path | None) -> None:
        self.folder = folder
        self.stem = stem
        self.how = how
        self.replaced = replaced
        self.files: dict[str, dict[str, int]] = {}
        self.nonfinite: list[str] = []
        self._waiting: dict[str, torch.Tensor] = {}
        self._waiting_bytes = 0
        self._stored: dict[int, tuple[Any, list[str]]] = {}

    def store(self, key: str, value: torch.Tensor | Deferred) -> list[str]:
        if id(value) not in self._stored:  # a tied weight is written once
            tensor = fetched(value)
            while key in self._waiting:
                key += "~"
            reference = [self._file_name(), key]
            if tensor.is_complex():  # saved as pairs: safetensors lacks some complex types, and its older versions all
                reference.append("complex")
            self._stored[id(value)] = value, reference
            if self.folder is not None:
                self._add(key, tensor)
        return self._stored[id(value)][1]

    def _add(self, key: str, tensor: torch.Tensor) -> None:
        tensor = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=not self.how.is_copy)
        if self.stem == "model" and key in self.how.must_be_finite and not tensor.isfinite().all():
            self.nonfinite.append(key)
        self._waiting[key] = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        self._waiting_bytes += tensor.nbytes
        if self._waiting_bytes >= FILE_BYTES:
            self.flush()

    def _file_name(self) -> str:
        return f"{self.stem}-{len(self.files):05d}.safetensors"

    def flush(self) -> None:
        if self.folder is None or not self._waiting:
            return
        path = self.folder / self._file_name()
        earlier = self.replaced and self.replaced / path.name
        try:
            if not (earlier and _holds(earlier, self._waiting) and link(earlier, path)):
                save_file(self._waiting, path, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"{path}: {error}") from error
        beat()
        self.files[path.name] = {"bytes": path.stat().st_size}
        if not self.how.is_scratch:
            self.files[path.name]["crc32"] = file_checksum(path)
            sync(path)
        self._waiting = {}
        self._waiting_bytes = 0


def _holds(path: Path, tensors: Mapping[str, torch.Tensor]) -> bool:
    """Whether a file has just these tensors, bit for bit."""

    def are_same(one: torch.Tensor, other: torch.Tensor) -> bool:
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            return False
        kind = {8: torch.int64, 4: torch.int32, 2: torch.int16}.get(one.element_size(), torch.uint8)
        return torch.equal(one.view(kind), other.view(kind))

    try:
        with safe_open(path, framework="pt") as file:
            has_same_keys = set(file.keys()) == tensors.keys() and not path.is_symlink()
            return has_same_keys and all(are_same(file.get_tensor(key), tensor) for key, tensor in tensors.items())
    except (OSError, SafetensorError):
        return False


def write_checkpoint(folder: Path | None, state: Mapping[str, Any], how: WriteOptions = WriteOptions()) -> list[str]:
    """Write ``state``, whose ``"model"`` entry holds the weights.

    Ranks that pass no folder write nothing, but fetch each deferred tensor in the same order.
    Returns those of the weights ``must_be_finite`` that are not; if there are any, nothing is replaced.
    """
    if folder is None:
        _write_files(None, state, how)
        return []
    # Tensor files are linked only from a checkpoint that is going away, or one damaged file would cost two.
    replaced = folder if is_marked(folder, "provisional") else None
    draft = draft_of(folder)
    try:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        nonfinite = _write_files(draft, state, how, replaced)
        if not nonfinite:
            put_in_place(draft, [folder] if replaced else itertools.chain([folder], how.older_folders or ()))
        return nonfinite
    except OSError as error:
        raise CheckpointError(
            f"Cannot write the checkpoint {folder}: {error}. An earlier checkpoint there is unharmed."
        ) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write_files(
    folder: Path | None, state: Mapping[str, Any], how: WriteOptions, replaced: Path | None = None
) -> list[str]:
    weights, others = (_TensorFiles(folder, stem, how, replaced) for stem in ("model", "state"))
    model = encode(state["model"], weights.store)
    weights.flush()
    rest = encode({key: value for key, value in state.items() if key != "model"}, others.store)
    others.flush()
    if folder is not None:
        if how.history:
            rest["history"] = write_segments(folder, how.history, list(how.neighbours))
        _write_manifest(folder, weights.files | others.files, {**rest, "model": model}, how)
    return weights.nonfinite


def _write_manifest(folder: Path, files: dict[str, Any], state: dict[str, Any], how: WriteOptions) -> None:
    content = {"files": files, "state": state}
    head = {"format": FORMAT, "version": VERSION, "in_series": how.older_folders is not None}
    manifest = {**head, "provisional": how.is_provisional, "crc32": manifest_checksum(content), **content}
    text = json.dumps(manifest, allow_nan=False)
    if len(text) > MANIFEST_BYTES or len(files) > MAX_FILES:
        largest = max(state, key=lambda section: len(json.dumps(state[section])))
        raise CheckpointError(
            f"A checkpoint has at most {MAX_FILES:,} files and a manifest of {MANIFEST_BYTES >> 20} MiB. This one has "
            f"{len(files):,} and {len(text) >> 20} MiB, most of it in {largest!r}. Keep long lists as tensors."
        )
    (folder / MANIFEST).write_text(text, encoding="utf-8")
    sync(folder / MANIFEST)
    sync(folder)
