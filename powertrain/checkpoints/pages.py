"""Releases the memory pages under live tensors with ``madvise``, on Linux. The tensors' addresses stay valid."""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
from pathlib import Path

import torch

_MIN_BYTES = 2**20
_IS_FILE_PAGE, _IS_SWAPPED, _IS_PRESENT = 1 << 61, 1 << 62, 1 << 63  # bits of an entry in /proc/self/pagemap


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def discard_pages(start: int, end: int) -> None:
    """Release the pages that lie between two addresses. They read as zeros afterwards, or as the file they map."""
    start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    if start < end:
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def is_mapped_from_file(storage: torch.UntypedStorage) -> bool:
    if storage.resizable():
        return False
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, _, _, _, inode, *_ = line.split()
        start, end = (int(address, 16) for address in addresses.split(b"-"))
        if start <= storage.data_ptr() < end:
            return inode != b"0"
    return False


def drop_file_pages(tensor: torch.Tensor) -> None:
    """Release the pages of a tensor that is mapped from a file and unchanged. They are read again when needed."""
    if sys.platform != "linux" or type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not tensor.is_cpu:
        return
    if tensor.is_sparse or tensor.nbytes < _MIN_BYTES or not tensor.is_contiguous():
        return
    first = -(-tensor.data_ptr() // mmap.PAGESIZE)
    end = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE
    try:
        with Path("/proc/self/pagemap").open("rb", buffering=0) as file:
            file.seek(8 * first)
            flags = memoryview(file.read(8 * (end - first))).cast("Q")
    except OSError:
        return
    is_written = any(flag & (_IS_PRESENT | _IS_SWAPPED) and not flag & _IS_FILE_PAGE for flag in flags)
    if len(flags) == end - first and not is_written:
        discard_pages(first * mmap.PAGESIZE, end * mmap.PAGESIZE)
