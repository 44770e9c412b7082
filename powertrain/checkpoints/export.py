"""Writes a checkpoint's weights as one file that needs no powertrain, with one tensor in memory at a time."""

from __future__ import annotations

import collections
import functools
import json
import logging
import mmap
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError, deserialize
from safetensors.torch import save

from powertrain.checkpoints.pages import drop_file_pages
from powertrain.checkpoints.reader import Checkpoint
from powertrain.checkpoints.stored import StoredTensor
from powertrain.errors import CheckpointError, ConfigError
from powertrain.paths.folders import is_remote, write_file

log = logging.getLogger("powertrain")
_ALIGNMENT = 64  # bytes


def export_weights(
    checkpoint: str | os.PathLike[str], file: Path, overwrite: bool = False, averaged: bool = False
) -> int:
    """Write ``file`` in the format that its suffix names, and return the number of entries."""
    if file.suffix not in (".safetensors", ".pth", ".pt"):
        raise ConfigError(f"Cannot tell the format of {file}: end its name in .safetensors or .pth.")
    if is_remote(file):
        file.check_bucket()
    if file.exists() and not overwrite:
        raise ConfigError(f"{file} exists. Choose another name, or pass --overwrite.")
    source = Checkpoint(checkpoint)
    weights = source.weights(averaged, is_lazy=True)
    left_out = source.left_out
    try:
        (_export_safetensors if file.suffix == ".safetensors" else _write_pth)(weights, file)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Cannot write {file}: {error}.") from error
    if left_out:
        log.warning(
            "%s lacks %d frozen weights (save_frozen=False). Load it over the base model with strict=False.",
            file,
            len(left_out),
        )
    return len(weights)


def _export_safetensors(weights: dict[str, Any], file: Path) -> None:
    for name, value in weights.items():
        if (
            not isinstance(value, (StoredTensor, torch.Tensor))
            or getattr(value, "layout", torch.strided) != torch.strided
        ):
            raise ConfigError(f"{name} is not a tensor, so safetensors cannot hold it. Export to .pth.")
        try:
            _dtype_name(value.dtype)
        except (KeyError, RuntimeError, SafetensorError):
            raise ConfigError(f"{name} is of {value.dtype}, which safetensors cannot hold. Export to .pth.") from None
    write_safetensors(file, weights, lambda name: _read(weights[name]))


def write_safetensors(file: Path, weights: Mapping[str, Any], read: Callable[[str], torch.Tensor]) -> None:
    """Write one tensor at a time. ``weights`` only have to have shapes and dtypes; ``read`` gives a name's values."""
    # The library's own writer wants all tensors at once, and refuses tied weights, which a strict load needs.
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    names = sorted(weights, key=lambda name: -weights[name].dtype.itemsize)  # the widest first, to align them
    start = 0
    for name in names:
        tensor = weights[name]
        offsets = [start, start + tensor.nbytes]
        header[name] = {"dtype": _dtype_name(tensor.dtype), "shape": list(tensor.shape), "data_offsets": offsets}
        start += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    def write(stream: BinaryIO) -> None:
        stream.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            stream.write(_bytes_of(read(name)))

    write_file(file, write)


@functools.cache
def _dtype_name(dtype: torch.dtype) -> str:
    return deserialize(save({"": torch.zeros(1, dtype=dtype)}))[0][1]["dtype"]


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data


def _read(value: Any) -> Any:
    """With the tensors in it, as a module's extra state may have."""
    if isinstance(value, StoredTensor):
        return value.read()
    if type(value) is dict:
        return {key: _read(item) for key, item in value.items()}
    if type(value) is collections.deque:
        return collections.deque(map(_read, value), value.maxlen)
    return type(value)(map(_read, value)) if type(value) in (list, tuple) else value


def _write_pth(weights: dict[str, Any], file: Path) -> None:
    large = dict.fromkeys(value for value in weights.values() if isinstance(value, StoredTensor) and value.nbytes)
    if not is_remote(file):
        file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(prefix="powertrain-", dir=None if is_remote(file) else file.parent) as scratch:
        mapped = _mapped(large, scratch)
        state = {
            name: mapped[id(value)] if id(value) in mapped else _read(value) for name, value in weights.items()
        }  # ties stay ties
        write_file(file, lambda stream: torch.save(state, _PageReleasingFile(stream, mapped)))  # type: ignore[arg-type]


def _mapped(tensors: Iterable[StoredTensor], scratch: Any) -> dict[int, torch.Tensor]:
    """By id. ``torch.save`` wants all at once, so they are mapped: from the checkpoint, or else from ``scratch``."""
    mappings: dict[Any, Any] = {}
    found: dict[int, torch.Tensor] = {}
    offsets: dict[StoredTensor, int] = {}
    for stored in tensors:
        tensor = stored.mapped(mappings)
        if tensor.untyped_storage().resizable():  # it had to be read
            offsets[stored] = scratch.seek(-scratch.tell() % _ALIGNMENT, os.SEEK_CUR)
            scratch.write(_bytes_of(tensor))
        else:  # a storage of its own, since a mapped tensor's storage is its whole file
            found[id(stored)] = torch.frombuffer(_bytes_of(tensor), dtype=stored.dtype).view(stored.shape)
    if offsets:
        scratch.flush()
        memory = mmap.mmap(scratch.fileno(), 0, access=mmap.ACCESS_COPY)
        for stored, offset in offsets.items():
            values = torch.frombuffer(memory, dtype=stored.dtype, count=stored.shape.numel(), offset=offset)
            found[id(stored)] = values.view(stored.shape)
    return found


class _PageReleasingFile:
    """Releases a mapped tensor's pages once torch has written it. It knows the tensor by the size of the write."""

    def __init__(self, stream: BinaryIO, tensors: dict[int, torch.Tensor]) -> None:
        self.stream = stream
        self.flush = stream.flush
        self.by_size: dict[int, list[torch.Tensor]] = {}
        for tensor in tensors.values():
            if tensor.layout == torch.strided:
                self.by_size.setdefault(tensor.nbytes, []).append(tensor)

    def write(self, data: Any) -> int:
        count = self.stream.write(data)
        if waiting := self.by_size.get(count):
            drop_file_pages(waiting.pop(0))
        return count
