"""Safetensors files as streams of bytes, so that they can be written, compared and checked a little at a time.

The library's own writer wants a local path and whole tensors, and gives no checksums.
"""

from __future__ import annotations

import base64
import dataclasses
import json
import math
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from powertrain.checkpoints.storage import Storage
from powertrain.errors import CheckpointError
from powertrain.heartbeat import beat

BLOCK_BYTES = 2**18  # each has its checksum, so this is about the least that a rank can read of a file
CHUNK_BYTES = 2**22

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class TensorSpec(NamedTuple):
    """One tensor of a file."""

    key: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def in_header(self) -> dict[str, Any]:
        dtype, shape = self.dtype, list(self.shape)
        if dtype.is_complex:  # as pairs: safetensors lacks some complex types, and its older versions all
            dtype, shape = dtype.to_real(), [*shape, 2]
        if dtype == torch.float4_e2m1fn_x2 and shape:  # safetensors counts the values, and torch their pairs
            shape[-1] *= 2
        if dtype not in _DTYPE_NAMES:
            raise CheckpointError(f"Cannot save {self.key}: safetensors holds no {dtype}. View it as torch.uint8.")
        return {"dtype": _DTYPE_NAMES[dtype], "shape": shape}


class FileLayout:
    """Where each tensor lies in a file. The widest types come first, so that all are aligned.

    Attributes:
        starts: By key, counted from the end of the header.
    """

    def __init__(self, specs: Iterable[TensorSpec]) -> None:
        self.specs = sorted(specs, key=lambda spec: -spec.dtype.itemsize)
        self.starts: dict[str, int] = {}
        self.data_bytes = 0
        entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        for spec in self.specs:
            start = self.starts[spec.key] = self.data_bytes
            self.data_bytes += spec.nbytes
            entries[spec.key] = {**spec.in_header(), "data_offsets": [start, self.data_bytes]}
        text = json.dumps(entries, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self.header = len(text).to_bytes(8, "little") + text


Chunk = tuple[TensorSpec, np.ndarray]  # some of that tensor's bytes


class FileData(Protocol):
    """The values of a file's tensors."""

    layout: FileLayout

    def chunks(self) -> Iterator[Chunk]:
        """In the file's order. All implementations split at the same places."""


def _spans(nbytes: int) -> Iterator[slice]:
    return (slice(start, min(start + CHUNK_BYTES, nbytes)) for start in range(0, nbytes, CHUNK_BYTES))


@dataclasses.dataclass
class LiveData:
    """The run's own tensors, by key, on any device. They must not change while this is in use."""

    layout: FileLayout
    tensors: Mapping[str, torch.Tensor]

    def chunks(self) -> Iterator[Chunk]:
        for spec in self.layout.specs:
            tensor = self.tensors[spec.key].detach().to("cpu", spec.dtype).resolve_conj().resolve_neg().contiguous()
            values = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
            yield from ((spec, values[span]) for span in _spans(spec.nbytes))


class HostCopy:
    """A copy in host memory, in one allocation, since torch rounds each pinned one up to a power of two."""

    def __init__(self, layout: FileLayout, is_pinned: bool = False) -> None:
        self.layout = layout
        with torch.inference_mode(False):  # it is filled again later, in any mode
            self._bytes = torch.empty(layout.data_bytes, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)

    def touch(self) -> HostCopy:
        """Have the system hand out the pages, which takes longer than filling them."""
        self._bytes.numpy().fill(0)
        return self

    def fill(self, tensors: Mapping[str, torch.Tensor]) -> HostCopy:
        for spec in self.layout.specs:
            if spec.nbytes:
                self._bytes_of(spec).view(spec.dtype).view(spec.shape).copy_(tensors[spec.key].detach())
        return self

    def _bytes_of(self, spec: TensorSpec) -> torch.Tensor:
        return self._bytes.narrow(0, self.layout.starts[spec.key], spec.nbytes)

    def chunks(self) -> Iterator[Chunk]:
        for spec in self.layout.specs:
            values = self._bytes_of(spec).numpy()
            yield from ((spec, values[span]) for span in _spans(spec.nbytes))


@dataclasses.dataclass
class WrittenData:
    """A file that has been written."""

    layout: FileLayout
    storage: Storage
    path: Path

    def chunks(self) -> Iterator[Chunk]:
        buffer = np.empty(min(CHUNK_BYTES, self.layout.data_bytes), np.uint8)
        for spec in self.layout.specs:
            start = len(self.layout.header) + self.layout.starts[spec.key]
            for span in _spans(spec.nbytes):
                values = buffer[: span.stop - span.start]
                self.storage.read_into(self.path, start + span.start, values.data)
                yield spec, values


def are_same(one: FileData, other: FileData) -> bool:
    """Whether two files would have the same bytes."""
    if one.layout.header != other.layout.header:
        return False
    for (_, mine), (_, theirs) in zip(one.chunks(), other.chunks()):
        word = np.uint8 if len(mine) % 8 else np.uint64
        if not np.array_equal(mine.view(word), theirs.view(word)):
            return False
    return True


def file_bytes(data: FileData) -> Iterator[Any]:
    yield data.layout.header
    for _, values in data.chunks():
        beat()
        yield values


class FileCheck:
    """Takes the checksums of a file as its bytes pass, and looks for NaN and infinity in some of its tensors."""

    def __init__(self, data: FileData, must_be_finite: Mapping[str, str]) -> None:
        """``must_be_finite`` gives the weight's name by key."""
        self._data = data
        self._must_be_finite = must_be_finite
        self._checksums: list[int] = []
        self._size = 0
        self.nonfinite: list[str] = []

    def __iter__(self) -> Iterator[Any]:
        """The file's bytes. An upload that has failed starts over."""
        self._checksums, self._size, self.nonfinite = [], 0, []
        self._add(memoryview(self._data.layout.header))
        yield self._data.layout.header
        for spec, values in self._data.chunks():
            self._add(values.data)
            if spec.key in self._must_be_finite and not _is_finite(values, spec.dtype):
                self.nonfinite.append(self._must_be_finite[spec.key])
            beat()
            yield values

    def _add(self, rest: memoryview) -> None:
        while len(rest):
            filled = self._size % BLOCK_BYTES
            part, rest = rest[: BLOCK_BYTES - filled], rest[BLOCK_BYTES - filled :]
            self._checksums.append(zlib.crc32(part, self._checksums.pop() if filled else 0))
            self._size += len(part)

    def entry(self) -> dict[str, Any]:
        """The file's entry in the manifest, once all its bytes have passed."""
        packed = struct.pack(f"<{len(self._checksums)}I", *self._checksums)
        return {"bytes": self._size, "block_bytes": BLOCK_BYTES, "block_crc32": base64.b64encode(packed).decode()}


def block_checksums(entry: Mapping[str, Any]) -> tuple[int, Any]:
    """The size of a file's blocks, and their checksums. In format 1 a file is one block."""
    if "block_bytes" not in entry:
        return entry["bytes"], [entry["crc32"]]
    size, packed = entry["block_bytes"], base64.b64decode(entry["block_crc32"])
    if not isinstance(size, int) or size < 1 or len(packed) != 4 * -(-entry["bytes"] // size):
        raise ValueError("it has not one checksum for each block")
    return size, np.frombuffer(packed, "<u4")


def _is_finite(values: np.ndarray, dtype: torch.dtype) -> bool:
    tensor = torch.from_numpy(values).view(dtype.to_real())
    extremes = torch.aminmax(tensor if dtype.itemsize > 1 else tensor.float())  # one pass, which keeps a NaN
    return all(math.isfinite(extreme) for extreme in extremes)
