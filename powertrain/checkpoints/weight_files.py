"""Reads the state dict in another program's file: ``.pth``, ``.ckpt``, ``.safetensors`` or an index."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from powertrain.checkpoints.modules import plain_name
from powertrain.checkpoints.torch_files import SkippedObject, read_torch_file
from powertrain.compat.dispatch import dispatch_modes_disabled
from powertrain.errors import CheckpointError
from powertrain.heartbeat import beat
from powertrain.paths.folders import copy_file, is_url

_IN_FOLDER = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
# Where Lightning, Catalyst, torch's tutorials and DeepSpeed put the weights among the rest of a checkpoint.
_KEYS = ("state_dict", "model_state_dict", "model", "module")


def find_weight_file(path: Path) -> Path | None:
    """``path`` if it is a file, or else the weights that ``save_pretrained`` has left in it."""
    return next((file for file in (path, *(path / name for name in _IN_FOLDER)) if file.is_file()), None)


def read_weight_file(file: Path, mapped: bool) -> dict[str, Any]:
    """``mapped`` tensors stay in their files until they are used."""
    weights: dict[str, Any] = {}
    for part in _parts_in_index(file) if file.suffix == ".json" else [file]:
        weights.update(_state_dict_in(_read(part, mapped), part))
        beat()
    return {plain_name(name): value for name, value in weights.items()}


def _parts_in_index(index: Path) -> list[Path]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if outside := [name for name in names if Path(name).name != name]:
            raise ValueError(f"{outside[0]} is not in its folder")
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(
            f"{index} is not an index of weights, such as model.safetensors.index.json: {error!r}."
        ) from None
    return [index.with_name(name) for name in names]


def _read(file: Path, mapped: bool) -> Any:
    if not is_url(file):
        return _read_local(file, mapped, file)
    with tempfile.TemporaryDirectory(prefix="powertrain-") as folder:  # a mapping outlasts its file's name
        copy_file(file, copy := Path(folder, file.name))
        return _read_local(copy, mapped, file)


def _read_local(file: Path, mapped: bool, shown: Path) -> Any:
    try:
        with dispatch_modes_disabled():  # lazy_init is to see only what is copied into the model
            if file.suffix != ".safetensors":
                return read_torch_file(file, mapped)
            return {name: tensor if mapped else tensor.clone() for name, tensor in load_file(file).items()}
    except Exception as error:  # a damaged pickle may raise anything
        cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".") or type(error).__name__
        if "TorchScript" in cause:
            cause = "it is TorchScript, which is code. If you trust it, use torch.jit.load(path).state_dict()"
        raise CheckpointError(
            f"Cannot read weights from {shown}: {cause}. Give a complete .pth, .ckpt or .safetensors file."
        ) from None


def _is_all_tensors(value: Any) -> bool:
    return isinstance(value, Mapping) and bool(value) and all(isinstance(one, torch.Tensor) for one in value.values())


def _state_dict_in(content: Any, file: Path) -> dict[str, Any]:
    if isinstance(content, Mapping):
        content = next((content[key] for key in _KEYS if isinstance(content.get(key), Mapping)), content)
    if isinstance(content, SkippedObject) and not content:
        raise CheckpointError(
            f"{file} has a pickled {content.pickled_as} in place of a state dict, and only its own code could rebuild "
            "that. If you trust the file, open it with torch.load(path, weights_only=False), and save its state_dict()."
        )
    entries = dict(content) if isinstance(content, Mapping) else {}
    models = {
        key: one for key, one in entries.items() if _is_all_tensors(one) and not str(key).endswith("_extra_state")
    }
    if models:  # such as {"generator": ..., "critic": ..., "optimizer": ..., "epoch": 3}
        entries = {key: value for key, value in entries.items() if isinstance(value, torch.Tensor)}
        entries |= {f"{key}.{name}": value for key, state in models.items() for name, value in state.items()}
    for name, value in entries.items():
        if skipped := _skipped_in(value):
            raise CheckpointError(
                f"The entry {name} of {file} has a pickled {skipped}, which only its own code could rebuild. If you "
                "trust the file, allow that class with torch.serialization.add_safe_globals, or use torch.load."
            )
    if not any(isinstance(value, torch.Tensor) for value in entries.values()):
        raise CheckpointError(f"{file} has no state dict, neither at its top nor under {', '.join(_KEYS)}.")
    return {str(name): value for name, value in entries.items()}


def _skipped_in(value: Any) -> str | None:
    if isinstance(value, SkippedObject) or (isinstance(value, type) and issubclass(value, SkippedObject)):
        return value.pickled_as
    members = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
    return next(filter(None, map(_skipped_in, members)), None)
