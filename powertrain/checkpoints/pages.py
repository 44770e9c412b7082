"""Gives memory back to Linux while the tensors that lie in it stay valid."""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
from pathlib import Path

import torch

_WORTH_LOOKING = 2**20  # bytes


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def discard_pages(start: int, end: int) -> None:
    """The whole pages between two addresses. They read as zeros afterwards, or as the file that they map."""
    start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    if start < end:
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def is_mapped_from_file(storage: torch.UntypedStorage) -> bool:
    for line in () if storage.resizable() else Path("/proc/self/maps").read_bytes().splitlines():
        addresses, _, _, _, inode, *_ = line.split()
        start, end = (int(address, 16) for address in addresses.split(b"-"))
        if start <= storage.data_ptr() < end:
            return inode != b"0"
    return False


def drop_file_pages(tensor: torch.Tensor) -> None:
    """If the tensor is mapped from a file and unchanged, let what has been read of it leave this process's memory."""
    if sys.platform != "linux" or type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not tensor.is_cpu:
        return
    if tensor.is_sparse or tensor.nbytes < _WORTH_LOOKING or not tensor.is_contiguous():
        return
    first, end = -(-tensor.data_ptr() // mmap.PAGESIZE), (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE
    try:
        with Path("/proc/self/pagemap").open("rb", buffering=0) as file:
            file.seek(8 * first)
            flags = memoryview(file.read(8 * (end - first))).cast("Q")
    except OSError:
        return
    # A page that is present or swapped, and is no longer its file's, has been written to.
    if len(flags) == end - first and not any(flag >> 62 and not flag >> 61 & 1 for flag in flags):
        discard_pages(first * mmap.PAGESIZE, end * mmap.PAGESIZE)
