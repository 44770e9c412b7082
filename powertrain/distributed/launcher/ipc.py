"""Communication between a launcher and its workers: unnamed files, and the socket that passes their descriptors.

Nothing that cleans the temporary folder can delete such a file, and it goes with the last process that has it open.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import socket
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from powertrain.heartbeat import beat
from powertrain.paths.folders import is_url

_CHUNK = 2**23  # bytes
_ALIGNMENT = 64
_MAX_FILES = 64  # in one datagram
_MORE = "more"  # the tag of a datagram whose files belong to the next message


def _bytes_of(storage: torch.UntypedStorage) -> memoryview:
    """Not through numpy, after which the storage could never be resized again."""
    size = storage.nbytes()
    return memoryview((ctypes.c_char * size).from_address(storage.data_ptr()) if size else bytearray()).cast("B")


def _file_in(folder: str | os.PathLike[str] | None) -> int | None:
    with contextlib.suppress(OSError), tempfile.TemporaryFile(prefix="powertrain-", dir=folder) as file:
        return os.dup(file.fileno())
    return None


def memory_file() -> int | None:
    """Conda's Python is built without ``memfd_create``, and macOS has neither."""
    return os.memfd_create("powertrain") if hasattr(os, "memfd_create") else _file_in("/dev/shm")


def allow_more_files(count: int) -> bool:
    """Raise this process's limit on open files by ``count``, if those are many. Returns False if it cannot."""
    if count >= _MAX_FILES:
        import resource  # which Windows lacks

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft == resource.RLIM_INFINITY:
            return True
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft + count, hard))
        except (OSError, ValueError):
            return count < soft // 4
    return True


def _new_files(fallback: str | os.PathLike[str] | None) -> Iterator[int]:
    for make in (
        lambda: _file_in(None),
        lambda: _file_in(fallback) if fallback and not is_url(fallback) else None,
        memory_file,
        lambda: _file_in("."),
    ):
        if (descriptor := make()) is not None:
            yield descriptor


class SharedFile:
    """An unnamed, append-only file that one process writes and others read.

    When the temporary folder is full, it moves to the folder ``fallback``, and then to memory.
    """

    def __init__(self, descriptor: int | None = None, fallback: str | os.PathLike[str] | None = None) -> None:
        self._others = _new_files(fallback)
        descriptor = next(self._others, None) if descriptor is None else descriptor
        if descriptor is None:
            raise OSError("There is no folder for what the processes hand to each other. Set TMPDIR to one.")
        self._take(descriptor)
        self.size = os.fstat(self.descriptor).st_size

    def _take(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._close = weakref.finalize(self, os.close, descriptor)
        self._close.atexit = False

    def append(self, data: bytes | memoryview) -> int:
        """Returns the offset at which ``data`` starts."""
        start = self.size + -self.size % _ALIGNMENT
        view = memoryview(data)
        done = 0
        while done < len(view):
            try:
                done += os.pwrite(self.descriptor, view[done : done + _CHUNK], start + done)
            except OSError as error:
                self._move(error)
            beat()
        self.size = start + done
        return start

    def _move(self, cause: OSError) -> None:
        for descriptor in self._others:
            try:
                with open(descriptor, "wb", closefd=False) as file:
                    while chunk := os.pread(self.descriptor, _CHUNK, file.tell()):
                        file.write(chunk)
                        beat()
            except OSError:
                os.close(descriptor)
                continue
            self._close()
            self._take(descriptor)
            return
        raise OSError(
            cause.errno,
            f"{cause.strerror}: there is no room for what the processes hand to each other. Set TMPDIR to a folder "
            "that can take the model and its optimizer's state.",
        ) from cause

    def read(self, offset: int, size: int) -> bytes:
        starts = range(offset, offset + size, _CHUNK)
        return b"".join(os.pread(self.descriptor, min(_CHUNK, offset + size - start), start) for start in starts)

    def seal(self, data: bytes | memoryview) -> SharedFile:
        """Write the last entry, which ``last`` finds without its offset."""
        self.append(self.append(data).to_bytes(8, "little") + len(data).to_bytes(8, "little"))
        return self

    def last(self) -> bytes:
        footer = self.read(self.size - 16, 16)
        return self.read(int.from_bytes(footer[:8], "little"), int.from_bytes(footer[8:], "little"))

    def append_storage(self, storage: torch.UntypedStorage) -> int:
        on_host = storage.cpu()
        return self.append(_bytes_of(on_host))

    def read_storage(self, offset: int, size: int) -> torch.UntypedStorage:
        storage = torch.UntypedStorage(size, device="cpu")
        self.read_into(offset, _bytes_of(storage))
        return storage

    def read_into(self, offset: int, buffer: memoryview) -> None:
        done = 0
        while done < len(buffer):
            if not (count := os.preadv(self.descriptor, [buffer[done : done + _CHUNK]], offset + done)):
                raise OSError("it ends too early")
            done += count

    def update_storage(self, offset: int, storage: torch.UntypedStorage) -> None:
        """Overwrite only the chunks that differ, since the storage may be mapped from a read-only file."""
        view = _bytes_of(storage)
        for start in range(0, len(view), _CHUNK):
            part = view[start : start + _CHUNK]
            if (new := self.read(offset + start, len(part))) != part.tobytes():
                part[:] = new


class Channel:
    """One end of a socket pair. A message is a tag and some files, and outlives its sender."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._socket.settimeout(None)
        self.descriptor = descriptor
        self._files: list[SharedFile] = []  # of a message that has not all come

    @classmethod
    def pair(cls) -> tuple[Channel, Channel]:
        left, right = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        return cls(left.detach()), cls(right.detach())

    def send(self, tag: str, files: Sequence[SharedFile]) -> None:
        descriptors = [file.descriptor for file in files]
        allow_more_files(len(descriptors))  # those on their way count too
        while len(descriptors) > _MAX_FILES:
            socket.send_fds(self._socket, [_MORE.encode()], descriptors[:_MAX_FILES])
            del descriptors[:_MAX_FILES]
        socket.send_fds(self._socket, [tag.encode()], descriptors)

    def receive(self) -> list[SharedFile]:
        """Waits for the next message."""
        return self._next()[1]

    def arrived(self) -> dict[str, list[SharedFile]]:
        """The messages that have come since the last call."""
        messages = {}
        self._socket.setblocking(False)
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while (message := self._next())[0]:
                messages[message[0]] = message[1]
        self._socket.setblocking(True)
        return messages

    def _next(self) -> tuple[str, list[SharedFile]]:
        tag = _MORE.encode()
        while tag == _MORE.encode():
            tag, descriptors, _, _ = socket.recv_fds(self._socket, 64, _MAX_FILES)
            allow_more_files(len(descriptors))
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            self._files += map(SharedFile, descriptors)
        files, self._files = self._files, []
        return tag.decode(), files

    def close(self) -> None:
        self._socket.close()

    def __enter__(self) -> Channel:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()
