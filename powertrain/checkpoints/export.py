"""Writes a checkpoint's weights as one file that needs no powertrain."""

from __future__ import annotations

import os
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from powertrain.checkpoints.reader import Checkpoint
from powertrain.errors import CheckpointError, ConfigError


def export_weights(checkpoint: str | os.PathLike[str], file: Path, overwrite: bool = False) -> int:
    """Write ``file`` in the format that its suffix names, and return the number of entries."""
    if file.suffix not in (".safetensors", ".pth", ".pt"):
        raise ConfigError(f"Cannot tell the format of {file}: end its name in .safetensors or .pth.")
    if file.exists() and not overwrite:
        raise ConfigError(f"{file} exists. Choose another name, or pass --overwrite.")
    weights = Checkpoint(checkpoint).read("model", mapped=True)
    draft = file.with_name(f".{file.name}.new")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            _write(weights, draft, file.suffix)
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Cannot write {file}: {error}.") from error
    return len(weights)


def _write(weights: dict[str, torch.Tensor], file: Path, suffix: str) -> None:
    if suffix != ".safetensors":
        # Copies, since a mapped tensor's storage is its whole file; one for each, so ties stay ties.
        copies = {id(value): value.clone() for value in weights.values() if isinstance(value, torch.Tensor)}
        with file.open("wb") as stream:
            torch.save({name: copies.get(id(value), value) for name, value in weights.items()}, stream)
        return
    for name, value in weights.items():
        if not isinstance(value, torch.Tensor):
            raise ConfigError(f"{name} is not a tensor, so safetensors cannot hold it. Export to .pth.")
    # safetensors refuses shared memory, and a strict load needs every name of a tied weight.
    save_file({name: value.clone() for name, value in weights.items()}, file, metadata={"format": "pt"})
