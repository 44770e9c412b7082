"""Releases the memory pages under live tensors with ``madvise``, on Linux. The tensors' addresses stay valid."""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
import weakref
import zlib
from pathlib import Path

import torch

_MIN_BYTES = 2**20
_SAMPLED_PAGES = 16
_IS_FILE_PAGE, _IS_SWAPPED, _IS_PRESENT = 1 << 61, 1 << 62, 1 << 63  # bits of an entry in /proc/self/pagemap
_is_mapped: weakref.WeakKeyDictionary[torch.UntypedStorage, bool] = weakref.WeakKeyDictionary()


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def discard_pages(start: int, end: int) -> None:
    """Release the pages that lie between two addresses. They read as zeros afterwards, or as the file they map."""
    start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    if start < end:
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def clear_pages(storage: torch.UntypedStorage) -> None:
    """Fill a storage that torch has allocated on the host with zeros, which on Linux take no memory."""
    start, size = storage.data_ptr(), storage.nbytes()
    edge = min(size, mmap.PAGESIZE) if sys.platform == "linux" else size
    if edge < size:
        discard_pages(start, start + size)
    for address in {start, start + size - edge}:
        ctypes.memset(address, 0, edge)


def crc_of_memory(start: int, size: int) -> int:
    return zlib.crc32((ctypes.c_char * size).from_address(start)) if size else 0


def is_mapped_from_file(storage: torch.UntypedStorage) -> bool:
    """Memory that processes share and write to does not count."""
    if storage.resizable() or sys.platform != "linux":
        return False
    if storage not in _is_mapped:
        _is_mapped[storage] = _lies_in_file(storage.data_ptr())
    return _is_mapped[storage]


def _lies_in_file(address: int) -> bool:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, permissions, _, _, inode, *_ = line.split()
        start, end = (int(bound, 16) for bound in addresses.split(b"-"))
        if start <= address < end:
            return inode != b"0" and permissions != b"rw-s"
    return False


def _are_file_pages(first: int, end: int) -> bool:
    """Whether no page of that range has been written to, or is memory of the process's own."""
    try:
        with Path("/proc/self/pagemap").open("rb", buffering=0) as file:
            file.seek(8 * first)
            flags = memoryview(file.read(8 * (end - first))).cast("Q")
    except OSError:
        return False
    is_written = any(flag & (_IS_PRESENT | _IS_SWAPPED) and not flag & _IS_FILE_PAGE for flag in flags)
    return len(flags) == end - first and not is_written


def is_as_in_file(tensor: torch.Tensor) -> bool:
    """Whether a plain tensor on the host is contiguous, mapped from a file, and unchanged."""
    if not tensor.is_contiguous() or not is_mapped_from_file(tensor.untyped_storage()):
        return False
    start = tensor.data_ptr()
    return _are_file_pages(start // mmap.PAGESIZE, -(-(start + tensor.nbytes) // mmap.PAGESIZE))


def sampled_crc(tensor: torch.Tensor) -> int:
    """Of a few pages of a contiguous tensor on the host, so that a mapped file need not be read."""
    size = min(tensor.nbytes, mmap.PAGESIZE)
    starts = {(tensor.nbytes - size) * number // (_SAMPLED_PAGES - 1) for number in range(_SAMPLED_PAGES)}
    crc = zlib.crc32(b"".join(ctypes.string_at(tensor.data_ptr() + start, size) for start in sorted(starts)))
    drop_file_pages(tensor)
    return crc


def drop_file_pages(tensor: torch.Tensor) -> None:
    """Release the pages of a tensor that is mapped from a file and unchanged. They are read again when needed."""
    if sys.platform != "linux" or type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not tensor.is_cpu:
        return
    if tensor.is_sparse or tensor.nbytes < _MIN_BYTES or not tensor.is_contiguous():
        return
    first = -(-tensor.data_ptr() // mmap.PAGESIZE)
    end = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE
    if _are_file_pages(first, end):
        discard_pages(first * mmap.PAGESIZE, end * mmap.PAGESIZE)
