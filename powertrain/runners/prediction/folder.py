"""A folder of predictions: how its parts are written and committed, and how it is read back.

A *part* holds some consecutive batches, in a JSON file and a safetensors file from each data-parallel rank. It counts
once the manifest lists it.
"""

from __future__ import annotations

import bisect
import dataclasses
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from powertrain.checkpoints import codec
from powertrain.checkpoints.storage import storage_for
from powertrain.checkpoints.stored import StoredFile
from powertrain.checkpoints.tensor_files import FileCheck, FileLayout, LiveData, TensorSpec
from powertrain.compute.batch_splitting import join_batches
from powertrain.errors import CheckpointError, ConfigError
from powertrain.paths.folders import any_path, is_remote

MANIFEST = "predictions.json"
_FORMAT = "powertrain predictions 1"
_PART_FILE = re.compile(r"part-(\d{6,})-rank-\d{5,}\.(json|safetensors)")
_ENTRY_BYTES = 1000  # about what Python takes for a micro-batch's entry or a tensor, beside the values


@dataclasses.dataclass
class Manifest:
    """What a folder holds. The fields' names are keys of the file.

    Attributes:
        source: The weights and the loader that the predictions are of.
        parts: For each, how many ``ranks`` have written it, and the ``batches`` and ``results`` up to its end.
        call_id: Of the call that has written to the folder last.
    """

    source: dict[str, Any]
    parts: list[dict[str, int]] = dataclasses.field(default_factory=list)
    is_complete: bool = False
    call_id: str = ""

    @property
    def batches(self) -> int:
        """How many of the loader's batches are finished."""
        return self.parts[-1]["batches"] if self.parts else 0

    @property
    def results(self) -> int:
        """How many of those have predictions: all, unless ``collate_fn`` has dropped every sample of some."""
        return self.parts[-1]["results"] if self.parts else 0

    @classmethod
    def read(cls, folder: Path) -> Manifest | None:
        path = folder / MANIFEST
        try:
            fields = json.loads(path.read_bytes())
            if fields.pop("format") != _FORMAT:
                raise ValueError("another format")
            return cls(**fields)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ConfigError(
                f"{path} is damaged, or this version of predict_loader has not written it. Choose another folder."
            ) from None

    def write(self, folder: Path) -> None:
        """Whatever happens meanwhile, the folder has either this manifest or the one before it."""
        storage, path = storage_for(folder), folder / MANIFEST
        text = json.dumps({"format": _FORMAT, **vars(self)}).encode()
        if is_remote(path):  # an object appears all at once
            path.write_bytes(text)
            return
        draft = folder / f".{MANIFEST}"
        storage.write(draft, [text])
        storage.sync(draft)
        os.replace(draft, path)
        storage.sync(folder)


def remove_parts_from(folder: Path, first: int) -> None:
    """Remove the files of the parts from the number ``first`` on, such as a killed call has left."""
    for path in list(folder.iterdir()):
        if (found := _PART_FILE.fullmatch(path.name)) and int(found[1]) >= first:
            path.unlink()


def _files_of(folder: Path, part: int, rank: int) -> tuple[Path, Path]:
    stem = f"part-{part:06d}-rank-{rank:05d}"
    return folder / f"{stem}.json", folder / f"{stem}.safetensors"


def _plain(value: Any) -> Any:
    """With dicts for dataclasses and lists for arrays of text, which the files could not hold."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "USO":
        return _plain(value.tolist())
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value


class PartBuffer:
    """One rank's predictions since the last part was written.

    Attributes:
        nbytes: About the memory that they take.
    """

    def __init__(self) -> None:
        self._entries: list[dict[str, Any]] = []
        self._tensors: dict[str, torch.Tensor] = {}
        self.nbytes = 0

    def add(self, batch: int, index: int, rows: int, prediction: Any) -> None:
        """Take the predictions of a batch's micro-batch ``index``. Their tensors must not change afterwards."""
        name = f"{batch:012d}-{index:06d}"  # which sorts in the loader's order
        tensors: dict[str, torch.Tensor] = {}

        def store(key: str, tensor: Any) -> Any:
            while key in tensors:  # a dict's key may hold a slash
                key += "_"
            tensors[key] = tensor
            return {"complex": key} if tensor.is_complex() else key

        try:
            encoded = codec.encode(_plain(prediction), store, name)
        except CheckpointError as error:
            cause = str(error).replace(name, "the prediction").replace("a checkpoint holds", "the files hold")
            raise ConfigError(cause.replace("Keep state in", "Have predict_batch return")) from None
        self._entries.append({"name": name, "batch": batch, "rows": rows, "prediction": encoded})
        self._tensors.update(tensors)
        self.nbytes += _ENTRY_BYTES + len(json.dumps(encoded)) + sum(_ENTRY_BYTES + t.nbytes for t in tensors.values())

    def write(self, folder: Path, part: int, rank: int) -> None:
        storage, checks = storage_for(folder), None
        index_path, tensors_path = _files_of(folder, part, rank)
        if self._tensors:
            layout = FileLayout(TensorSpec(key, t.dtype, tuple(t.shape)) for key, t in self._tensors.items())
            file = FileCheck(LiveData(layout, self._tensors), {})
            storage.write(tensors_path, file)
            storage.sync(tensors_path)
            checks = file.entry()
        storage.write(index_path, [json.dumps({"micro_batches": self._entries, "safetensors": checks}).encode()])
        storage.sync(index_path)


def _unreadable(path: Path, cause: object) -> CheckpointError:
    what = cause if isinstance(cause, str) else f"cannot be read ({cause})"
    return CheckpointError(f"The predictions' file {path} {what}. If it is lost, predict again with overwrite=True.")


def _tensor_reader(file: StoredFile | None) -> Callable[[Any], torch.Tensor]:
    def read(reference: Any) -> torch.Tensor:
        if isinstance(reference, dict):
            return torch.view_as_complex(read(reference["complex"]))
        assert file is not None
        spec, start = file.find(reference)
        tensor = torch.empty(spec.shape, dtype=spec.dtype, device="cpu")
        if spec.nbytes:
            tensor.view(-1).view(torch.uint8).numpy()[:] = file.read(start, start + spec.nbytes)
        return tensor

    return read


_MicroBatches = list[tuple[dict[str, Any], StoredFile | None]]


class Predictions(Sequence[Any]):
    """The predictions for each of a loader's batches, which are read from their folder one batch at a time."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._folder, self._parts = folder, manifest.parts
        self._ends = [part["results"] for part in manifest.parts]
        self._open: tuple[int, dict[int, _MicroBatches]] = (-1, {})  # the part that was read last

    def __repr__(self) -> str:
        return f"<the predictions for {len(self)} batches, in {self._folder}>"

    def __len__(self) -> int:
        return self._ends[-1] if self._ends else 0

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        if not -len(self) <= index < len(self):
            raise IndexError(f"There are predictions for {len(self)} batches, and so none for number {index}.")
        number = int(index) % len(self)
        found = self._index_of(bisect.bisect_right(self._ends, number))[number]
        found.sort(key=lambda pair: pair[0]["name"])
        outputs = [codec.decode(entry["prediction"], _tensor_reader(file)) for entry, file in found]
        return join_batches(outputs, [entry["rows"] for entry, _ in found], [len(found)])[0]

    def _index_of(self, part: int) -> dict[int, _MicroBatches]:
        opened, batches = self._open
        if opened == part:
            return batches
        storage, batches = storage_for(self._folder), {}
        for rank in range(self._parts[part]["ranks"]):
            index_path, tensors_path = _files_of(self._folder, part, rank)
            try:
                index = json.loads(index_path.read_bytes())
                checks = index["safetensors"]
                file = checks and StoredFile(storage, tensors_path, checks, True, _unreadable)
                for entry in index["micro_batches"]:
                    batches.setdefault(entry["batch"], []).append((entry, file))
            except (OSError, ValueError, LookupError, TypeError) as error:
                raise _unreadable(index_path, error) from None
        self._open = part, batches
        return batches


def load_predictions(folder: str | os.PathLike[str]) -> Sequence[Any]:
    """Open what ``predict_loader(loader, output=folder)`` has written.

    Args:
        folder: A path or a URL. The call that writes to it has to have finished.

    Returns:
        The predictions for each of the loader's batches, in its order. A batch is read when it is asked for.
    """
    path = any_path(folder, "The folder of predictions")
    manifest = Manifest.read(path)
    if manifest is None:
        raise ConfigError(f"{path} has no {MANIFEST}. Give the folder that was predict_loader's output.")
    if not manifest.is_complete:
        raise ConfigError(
            f"The predictions in {path} are not complete: {manifest.batches} batches are there. Call predict_loader "
            "with that output again, and it goes on from there."
        )
    return Predictions(path, manifest)
