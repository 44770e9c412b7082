"""Reads any part of a checkpoint's tensor, however it was sharded, and checks only the blocks that it reads."""

from __future__ import annotations

import functools
import itertools
import json
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from powertrain.checkpoints.shards import Shard
from powertrain.checkpoints.storage import Storage
from powertrain.checkpoints.tensor_files import CHUNK_BYTES, DTYPES, TensorSpec, block_checksums
from powertrain.errors import CheckpointError
from powertrain.heartbeat import beat

_READ_BYTES = 2**24  # at a time, unless one row of a tensor has more
_REMOTE_THREADS = 8

Shape = tuple[int, ...]


class StoredFile:
    """One safetensors file of a checkpoint.

    Args:
        entry: Its entry in the manifest.
        verify: Whether a block is checked when it is first read.
        failure: Makes the error for a cause, which is a sentence's end or an ``OSError``.
    """

    def __init__(
        self,
        storage: Storage,
        path: Path,
        entry: Mapping[str, Any],
        verify: bool,
        failure: Callable[[Path, str | OSError], CheckpointError],
    ) -> None:
        self.storage, self.path, self.size = storage, path, entry["bytes"]
        self._block_bytes, self._checksums = block_checksums(entry)
        self._is_checked = bytearray([not verify]) * len(self._checksums)
        self._failure = failure

    def _read_unchecked(self, start: int, end: int) -> np.ndarray:
        buffer = np.empty(end - start, np.uint8)
        try:
            if len(buffer):
                self.storage.read_into(self.path, start, buffer.data)
        except OSError as error:
            raise self._failure(self.path, error) from None
        beat()
        return buffer

    def _unchecked_blocks(self, start: int, end: int) -> list[int]:
        blocks = range(start // self._block_bytes, -(-end // self._block_bytes))
        return [block for block in blocks if not self._is_checked[block]]

    def _span(self, block: int) -> tuple[int, int]:
        return block * self._block_bytes, min((block + 1) * self._block_bytes, self.size)

    def _check(self, block: int, checksum: int) -> None:
        if self._checksums[block] != checksum:
            raise self._failure(self.path, "does not match its checksum")
        self._is_checked[block] = True

    def verify(self, start: int = 0, end: int | None = None) -> None:
        """Check the blocks between two positions, by default all."""
        end = self.size if end is None else min(end, self.size)
        if self._block_bytes <= CHUNK_BYTES:
            for first in range(start, end, _READ_BYTES):
                if self._unchecked_blocks(first, last := min(first + _READ_BYTES, end)):
                    self.read(first, last)
            return
        for block in self._unchecked_blocks(start, end):
            checksum, (first, last) = 0, self._span(block)
            for position in range(first, last, CHUNK_BYTES):
                checksum = zlib.crc32(self._read_unchecked(position, min(position + CHUNK_BYTES, last)).data, checksum)
            self._check(block, checksum)

    def read(self, start: int, end: int) -> np.ndarray:
        if not 0 <= start <= end <= self.size:
            raise self._failure(self.path, "is shorter than its header says")
        if self._block_bytes > CHUNK_BYTES:
            self.verify(start, end)
        if not (blocks := self._unchecked_blocks(start, end)):
            return self._read_unchecked(start, end)
        first, last = min(start, self._span(blocks[0])[0]), max(end, self._span(blocks[-1])[1])
        buffer = self._read_unchecked(first, last)
        for block in blocks:
            block_start, block_end = self._span(block)
            self._check(block, zlib.crc32(buffer[block_start - first : block_end - first].data))
        return buffer[start - first : end - first]

    @functools.cached_property
    def _header(self) -> dict[str, tuple[TensorSpec, int]]:
        """By key: the tensor, and where it starts in the file."""
        # In format 1 a check would take the whole file. The header is checked with the first values that are read.
        read = self.read if self._block_bytes <= CHUNK_BYTES else self._read_unchecked
        try:
            data_start = 8 + int.from_bytes(read(0, 8).tobytes(), "little")
            if data_start > self.size:
                raise ValueError("its header is longer than the file")
            entries = json.loads(read(8, data_start).tobytes())
            entries.pop("__metadata__", None)
            return {key: (_spec(key, entry), data_start + entry["data_offsets"][0]) for key, entry in entries.items()}
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise self._failure(self.path, f"cannot be read ({error})") from None

    def find(self, key: str, nbytes: int | None = None) -> tuple[TensorSpec, int]:
        """A tensor, and where it starts in the file."""
        found = self._header.get(key)
        if found is None or nbytes not in (None, found[0].nbytes):
            raise self._failure(self.path, f"lacks the tensor {key} that the manifest describes")
        return found

    def mapping(self) -> Any:
        """A new private mapping of the file. It is not checked."""
        try:
            return safe_open(self.path, framework="pt")
        except (SafetensorError, OSError) as error:
            raise self._failure(self.path, f"cannot be read ({error})") from None


def _spec(key: str, entry: Mapping[str, Any]) -> TensorSpec:
    dtype, shape = DTYPES[entry["dtype"]], list(entry["shape"])
    if dtype == torch.float4_e2m1fn_x2 and shape:
        shape[-1] //= 2
    return TensorSpec(key, dtype, tuple(shape))


class StoredShard(NamedTuple):
    """Its file is looked at only when it is needed, or each rank would ask the storage about those of all ranks."""

    open_file: Callable[[], StoredFile]
    key: str
    offsets: Shape
    shape: Shape

    @property
    def file(self) -> StoredFile:
        return self.open_file()


class _Box(NamedTuple):
    """A rectangular part of a tensor that is contiguous within a shard, from that shard's element ``position``."""

    offsets: Shape
    shape: Shape
    position: int


def _boxes(offsets: Shape, shape: Shape, full_shape: Shape) -> list[_Box]:
    """A shard as boxes. One that is a range of the flattened tensor takes up to two for each dimension."""
    if len(offsets) == len(full_shape):
        return [_Box(offsets, shape, 0)]
    if not full_shape:
        return [_Box((), (), 0)] if math.prod(shape) else []
    (start,), (length,) = offsets, shape
    strides = _strides(full_shape)
    boxes, position = [], start
    while position < start + length:
        index = tuple(position // stride % size for stride, size in zip(strides, full_shape))
        left = start + length - position
        dim = next(dim for dim, stride in enumerate(strides) if position % stride == 0 and stride <= left)
        count = min(left // strides[dim], full_shape[dim] - index[dim])
        boxes.append(_Box(index, (*[1] * dim, count, *full_shape[dim + 1 :]), position - start))
        position += count * strides[dim]
    return boxes


def _strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _overlaps(one: _Box, other: _Box, itemsize: int) -> Iterator[tuple[Shape, Shape]]:
    """The offsets and shape of what two boxes share, a few of the rows of ``other`` at a time."""
    starts = tuple(map(max, one.offsets, other.offsets))
    ends = (min(a + m, b + n) for a, m, b, n in zip(one.offsets, one.shape, other.offsets, other.shape))
    shape = tuple(end - start for start, end in zip(starts, ends))
    if not shape:
        yield (), ()
    elif min(shape) > 0:
        rows = max(1, _READ_BYTES // (itemsize * math.prod(other.shape[1:])))
        for row in range(0, shape[0], rows):
            yield (starts[0] + row, *starts[1:]), (min(rows, shape[0] - row), *shape[1:])


def _copy(target: torch.Tensor, values: torch.Tensor) -> None:
    if target.dtype == values.dtype == torch.float4_e2m1fn_x2:  # torch 2.9 has no kernel that copies this type
        target, values = target.view(torch.uint8), values.view(torch.uint8)
    target.copy_(values)


class StoredTensor:
    """A tensor of a checkpoint, of which nothing has been read yet.

    Args:
        shards: Gives the shards that it was saved as. They are looked up only when it is read.
    """

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, shards: Callable[[], list[StoredShard]]) -> None:
        self.shape, self.dtype, self.shards = torch.Size(shape), dtype, shards

    def __repr__(self) -> str:
        return f"StoredTensor({tuple(self.shape)}, {self.dtype})"

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def read(self) -> torch.Tensor:
        """The full tensor, on the host."""
        full = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.read_into(Shard.of_all(full))
        return full

    @torch.no_grad()
    def read_into(self, shard: Shard) -> None:
        """Fill ``shard.tensor``, which may be on any device and of another type."""
        shape, target = tuple(self.shape), shard.tensor.detach()
        if tuple(shard.global_shape) not in (shape, (self.shape.numel(),)):
            raise CheckpointError(f"{shard.name or 'A tensor'} is {shape} there and {tuple(shard.global_shape)} here.")
        sources = [(one, box) for one in self.shards() for box in _boxes(one.offsets, one.shape, shape)]
        for box in _boxes(tuple(shard.offsets), tuple(target.shape), shape):
            is_flat = target.ndim != len(shape)
            view = target.narrow(0, box.position, math.prod(box.shape)).view(box.shape) if is_flat else target
            for stored, source in sources:
                for offsets, size in _overlaps(box, source, self.dtype.itemsize):
                    where = (slice(a - b, a - b + n) for a, b, n in zip(offsets, box.offsets, size))
                    _copy(view[tuple(where)], self._read_part(stored, source, offsets, size))

    def _read_part(self, stored: StoredShard, box: _Box, offsets: Shape, shape: Shape) -> torch.Tensor:
        """All from its first element to its last is read, also what lies between its rows."""
        itemsize, strides = self.dtype.itemsize, _strides(box.shape)
        first = box.position + sum((a - b) * stride for a, b, stride in zip(offsets, box.offsets, strides))
        count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
        file = stored.file
        start = file.find(stored.key, math.prod(stored.shape) * itemsize)[1] + first * itemsize
        values = file.read(start, start + count * itemsize)
        if values.ctypes.data % itemsize:
            values = values.copy()
        return torch.from_numpy(values).view(self.dtype).as_strided(shape, strides)

    def mapped(self, mappings: dict[StoredFile, Any]) -> torch.Tensor:
        """The full tensor, left in its file until it is used, if it lies whole in a local one.

        Args:
            mappings: The files that have been mapped so far.
        """
        shards = self.shards()
        if len(shards) != 1 or self.dtype.is_complex or not shards[0].file.storage.is_local:
            return self.read()
        file, key = shards[0].file, shards[0].key
        start = file.find(key, self.nbytes)[1]
        file.verify(start, start + self.nbytes)
        if file not in mappings:
            mappings[file] = file.mapping()
        return mappings[file].get_tensor(key).view(self.shape)


def read_shards(pairs: Iterable[tuple[StoredTensor, Shard]]) -> None:
    """``read_into`` for many. From object storage, where each request waits long, several are read at once."""
    pairs = list(pairs)
    first = next(itertools.chain.from_iterable(stored.shards() for stored, _ in pairs), None)
    if first is None or first.file.storage.is_local:
        for stored, shard in pairs:
            stored.read_into(shard)
        return
    with ThreadPoolExecutor(_REMOTE_THREADS) as pool:
        for start in range(0, len(pairs), _REMOTE_THREADS):
            group = pairs[start : start + _REMOTE_THREADS]
            # Only this thread touches the device, whose current stream is its own.
            for (_, shard), values in zip(group, pool.map(_read_to_host, group)):
                shard.tensor.detach().copy_(values)


def _read_to_host(pair: tuple[StoredTensor, Shard]) -> torch.Tensor:
    stored, shard = pair
    values = torch.empty(shard.tensor.shape, dtype=stored.dtype, device="cpu")
    stored.read_into(Shard(values, shard.offsets, shard.global_shape, shard.name))
    return values
