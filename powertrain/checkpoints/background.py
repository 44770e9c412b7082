"""Copies a run's state, and writes the copy while training goes on."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch

from powertrain.checkpoints.codec import Deferred, decode, encode, fetched

_IN_FLIGHT = 2  # `best` and `last` come one right after the other

Buffers = dict[tuple[Any, ...], torch.Tensor]


class _Write(threading.Thread):
    error: BaseException | None = None

    def __init__(self, write: Callable[[], None], buffers: Buffers, earlier: _Write | None) -> None:
        super().__init__(daemon=True)  # so that a second Ctrl-C need not wait
        self.write, self.buffers, self.earlier = write, buffers, earlier

    def run(self) -> None:
        try:
            if self.earlier is not None:
                self.earlier.join()
                # A `last` without the `best` before it would keep a resumed run from making that again.
                self.error, self.earlier = self.earlier.error, None
            if self.error is None:
                self.write()
        except BaseException as error:
            self.error = error


def _buffer_for(tensor: torch.Tensor) -> torch.Tensor:
    can_pin = tensor.device.type not in ("cpu", "mps", "xla", "meta")
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=can_pin)


def wait_for_writes() -> None:
    """For all of this process's, whichever run began them."""
    for thread in threading.enumerate():
        if isinstance(thread, _Write):
            thread.join()


class BackgroundWriter:
    def __init__(self) -> None:
        self._writes: collections.deque[_Write] = collections.deque()
        self._spare: Buffers = {}  # fresh memory would cost several times the copy itself
        self._room: _Write | None = None

    def make_room(self, state: Mapping[str, Any]) -> None:
        """Touch the memory for a copy of ``state`` in the background, so that the first save is as quick as any."""
        if self._writes or self._spare:
            return
        found: dict[int, Any] = {}
        encode(state, lambda path, value: found.setdefault(id(value), value) is None)
        buffers: Buffers = {}

        def touch() -> None:
            for number, tensor in enumerate(found.values()):
                if isinstance(tensor, torch.Tensor):
                    buffers[number, tensor.shape, tensor.dtype] = _buffer_for(tensor).zero_()
            found.clear()

        self._room = _Write(touch, buffers, None)
        self._writes.append(self._room)
        self._room.start()

    def start(self, state: Mapping[str, Any], write: Callable[[Mapping[str, Any]], None]) -> None:
        """Copy ``state`` now, and call ``write`` on the copy once the earlier writes have ended."""
        self.wait(leave=0 if self._room in self._writes else _IN_FLIGHT - 1)
        self._room = None
        spare, self._spare = self._spare, {}
        buffers: Buffers = {}
        copies: dict[int, tuple[Any, torch.Tensor]] = {}

        def copy(path: str, value: torch.Tensor | Deferred) -> int:
            if id(value) not in copies:  # a tied weight stays one
                tensor = fetched(value).detach()
                key = len(copies), tensor.shape, tensor.dtype
                if key not in spare:
                    spare[key] = _buffer_for(tensor)
                buffers[key] = spare.pop(key).copy_(tensor)
                copies[id(value)] = value, buffers[key]
            return id(value)

        encoded = encode(state, copy)
        tensors = {number: tensor for number, (_, tensor) in copies.items()}
        earlier = self._writes[-1] if self._writes else None
        self._writes.append(_Write(lambda: write(decode(encoded, tensors.__getitem__)), buffers, earlier))
        self._writes[-1].start()

    def check(self) -> None:
        """Raise the error of a write that has failed."""
        while self._writes and not self._writes[0].is_alive():
            write = self._writes.popleft()
            self._spare = write.buffers
            if write.error is not None:
                raise write.error

    def wait(self, leave: int = 0, patience: float | None = None) -> None:
        """Until at most ``leave`` writes are under way."""
        with contextlib.suppress(IndexError):
            self._writes[-1 - leave].join(patience)
        self.check()
