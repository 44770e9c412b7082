"""Writes a checkpoint's weights as one file that needs no powertrain."""

from __future__ import annotations

import functools
import json
import logging
import os
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError, deserialize
from safetensors.torch import save

from powertrain.checkpoints.pages import drop_file_pages
from powertrain.checkpoints.reader import Checkpoint
from powertrain.errors import CheckpointError, ConfigError

log = logging.getLogger("powertrain")


def export_weights(
    checkpoint: str | os.PathLike[str], file: Path, overwrite: bool = False, averaged: bool = False
) -> int:
    """Write ``file`` in the format that its suffix names, and return the number of entries."""
    if file.suffix not in (".safetensors", ".pth", ".pt"):
        raise ConfigError(f"Cannot tell the format of {file}: end its name in .safetensors or .pth.")
    if file.exists() and not overwrite:
        raise ConfigError(f"{file} exists. Choose another name, or pass --overwrite.")
    source = Checkpoint(checkpoint)
    weights = source.weights(averaged, mapped=True)
    left_out = source.left_out
    draft = file.with_name(f".{file.name}.new")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            write = _write_safetensors if file.suffix == ".safetensors" else _write_pth
            write(weights, draft)
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Cannot write {file}: {error}.") from error
    if left_out:
        log.warning(
            "%s lacks %d frozen weights (save_frozen=False). Load it over the base model with strict=False.",
            file,
            len(left_out),
        )
    return len(weights)


def _write_safetensors(weights: dict[str, Any], file: Path) -> None:
    """Only one tensor is in memory at a time: the others are memory-mapped, and their pages are released."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    for name, value in weights.items():
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            raise ConfigError(f"{name} is not a tensor, so safetensors cannot hold it. Export to .pth.")
        try:
            _dtype_name(value.dtype)
        except (KeyError, RuntimeError, SafetensorError):
            raise ConfigError(f"{name} is of {value.dtype}, which safetensors cannot hold. Export to .pth.") from None
    # The library's own writer wants all tensors at once, and refuses tied weights, which a strict load needs.
    names = sorted(weights, key=lambda name: -weights[name].element_size())  # the widest first, to align them
    start = 0
    for name in names:
        tensor = weights[name]
        offsets = [start, start + tensor.nbytes]
        header[name] = {"dtype": _dtype_name(tensor.dtype), "shape": list(tensor.shape), "data_offsets": offsets}
        start += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            _copy_into(stream, weights[name])


@functools.cache
def _dtype_name(dtype: torch.dtype) -> str:
    return deserialize(save({"": torch.zeros(1, dtype=dtype)}))[0][1]["dtype"]


def _copy_into(stream: BinaryIO, tensor: torch.Tensor) -> None:
    stream.write(tensor.reshape(-1).view(torch.uint8).numpy().data)
    drop_file_pages(tensor)


def _write_pth(weights: dict[str, Any], file: Path) -> None:
    def own(tensor: torch.Tensor) -> torch.Tensor:
        """The same memory as a storage of its own, since a mapped tensor's storage is its whole file."""
        if tensor.layout != torch.strided or tensor.is_quantized or not tensor.numel():
            return tensor.clone()
        raw = torch.frombuffer(tensor.reshape(-1).view(torch.uint8).numpy().data, dtype=tensor.dtype)
        return raw.view(tensor.shape)

    copies = {id(value): own(value) for value in weights.values() if isinstance(value, torch.Tensor)}  # ties stay ties
    with file.open("wb") as stream:
        releasing: Any = _PageReleasingFile(stream, copies)
        torch.save({name: copies.get(id(value), value) for name, value in weights.items()}, releasing)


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
