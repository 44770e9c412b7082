"""Opens checkpoints. Nothing in one is ever run."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from powertrain.checkpoints.codec import decode
from powertrain.checkpoints.layout import FORMAT, MANIFEST, SECTION_KEYS, VERSION, locate
from powertrain.errors import CheckpointError


class Checkpoint:
    """A checkpoint whose manifest has been read, and whose files are there at their full size."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.folder = _find(Path(path).expanduser())
        manifest = _read_manifest(self.folder / MANIFEST)
        self._state: dict[str, Any] = manifest["state"]
        self._files: dict[str, Any] = manifest["files"]
        for name, facts in self._files.items():
            self._check_file(name, facts)

    def _check_file(self, name: str, facts: Any) -> None:
        file = self.folder / name
        if file.name != name or not isinstance(facts, dict):
            raise self._damaged(f"its manifest has a bad entry for the file {name!r}")
        if not file.is_file():
            raise self._damaged(f"{name} is missing")
        if file.stat().st_size != facts.get("bytes"):
            raise self._damaged(f"{name} has {file.stat().st_size} bytes, not {facts.get('bytes')}")

    def _damaged(self, cause: str) -> CheckpointError:
        return CheckpointError(f"The checkpoint {self.folder} is damaged: {cause}. Copy it again, or use another.")

    def read(self, section: str, mapped: bool = False) -> Any:
        """One section of the state. ``mapped`` tensors stay in their files until they are used."""
        handles: dict[str, Any] = {}
        tensors: dict[tuple[str, str], torch.Tensor] = {}

        def fetch(reference: list[str]) -> torch.Tensor:
            name, key = reference
            if name not in self._files:
                raise self._damaged(f"its manifest points to {name!r}, which is not one of its files")
            if (name, key) not in tensors:
                try:
                    if name not in handles:
                        handles[name] = safe_open(self.folder / name, framework="pt")
                    tensor = handles[name].get_tensor(key)
                except (SafetensorError, OSError) as error:
                    raise self._damaged(f"{name} cannot be read ({error})") from None
                tensors[name, key] = tensor if mapped else tensor.clone()
            return tensors[name, key]

        try:
            for key in SECTION_KEYS.get(section, set()) - set(self._state[section]):
                raise KeyError(key)
            return decode(self._state[section], fetch)
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise self._damaged(f"the part {section!r} of its manifest is malformed ({error!r})") from None


def _find(path: Path) -> Path:
    if path.name == MANIFEST:
        path = path.parent
    if (found := locate(path)) is not None:
        return found
    if not path.exists():
        raise CheckpointError(f"There is no checkpoint at {path}: the path does not exist.")
    for inner in (path / "checkpoints" / "last", path / "last"):
        if locate(inner):
            raise CheckpointError(f"{path} is not a checkpoint, but holds one. Did you mean {inner}?")
    raise CheckpointError(
        f"{path} is not a checkpoint: that is a folder with a {MANIFEST}, such as LOGDIR/checkpoints/last."
    )


def _read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads(path.read_bytes())
    except (ValueError, OSError, RecursionError) as error:
        raise CheckpointError(f"{path} cannot be read: {error}. Copy it again, or use another.") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise CheckpointError(f"{path} is not the manifest of a powertrain checkpoint.")
    version = manifest.get("version")
    if isinstance(version, int) and version > VERSION:
        raise CheckpointError(
            f"{path.parent} has checkpoint format {version}, and this powertrain reads up to {VERSION}. "
            "Upgrade powertrain to open it."
        )
    if version != VERSION or not all(isinstance(manifest.get(key), dict) for key in ("state", "files")):
        raise CheckpointError(f"{path} is damaged: it lacks its version, state or files.")
    return manifest


def load_weights(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A checkpoint's weights, as a state dict that loads strictly into the plain model.

    The names of a dict of models start with their keys, as in an ``nn.ModuleDict``.
    """
    return Checkpoint(path).read("model")
