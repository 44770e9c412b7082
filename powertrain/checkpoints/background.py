"""Copies a run's state to the CPU, and writes the copy in a thread while training goes on."""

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
    """Runs ``write`` once the ``earlier`` write has succeeded."""

    error: BaseException | None = None

    def __init__(self, write: Callable[[], None], buffers: Buffers, earlier: _Write | None) -> None:
        super().__init__(daemon=True)  # so that a second Ctrl-C need not wait
        self.write = write
        self.buffers = buffers
        self.earlier = earlier

    def run(self) -> None:
        try:
            if self.earlier is not None:
                self.earlier.join()
                # If `last` were written though the `best` before it has failed, a resumed run would never save that.
                self.error = self.earlier.error
                self.earlier = None
            if self.error is None:
                self.write()
        except BaseException as error:
            self.error = error


def _buffer_for(tensor: torch.Tensor) -> torch.Tensor:
    can_pin = tensor.device.type not in ("cpu", "mps", "xla", "meta")
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=can_pin)


def wait_for_writes() -> None:
    """Wait for all background writes of this process, whichever run began them."""
    for thread in threading.enumerate():
        if isinstance(thread, _Write):
            thread.join()


class BackgroundWriter:
    def __init__(self) -> None:
        self._writes: collections.deque[_Write] = collections.deque()
        self._free_buffers: Buffers = {}  # reused, since fresh memory would cost several times the copy itself
        self._preallocation: _Write | None = None

    def preallocate(self, state: Mapping[str, Any]) -> None:
        """Allocate and touch the buffers for ``state`` in the background, so that the first save is as quick as any."""
        if self._writes or self._free_buffers:
            return
        found: dict[int, Any] = {}
        encode(state, lambda path, value: found.update({id(value): value}))
        buffers: Buffers = {}

        def touch() -> None:
            for number, tensor in enumerate(found.values()):
                if isinstance(tensor, torch.Tensor):
                    buffers[number, tensor.shape, tensor.dtype] = _buffer_for(tensor).zero_()
            found.clear()

        self._preallocation = _Write(touch, buffers, None)
        self._writes.append(self._preallocation)
        self._preallocation.start()

    def start(self, state: Mapping[str, Any], write: Callable[[Mapping[str, Any]], None]) -> None:
        """Copy ``state`` now, and call ``write`` on the copy once the earlier writes have ended."""
        self.wait(leave=0 if self._preallocation in self._writes else _IN_FLIGHT - 1)
        self._preallocation = None
        free = self._free_buffers
        self._free_buffers = {}
        buffers: Buffers = {}
        copies: dict[int, tuple[Any, torch.Tensor]] = {}

        def copy(path: str, value: torch.Tensor | Deferred) -> int:
            if id(value) not in copies:  # a tied weight stays one
                tensor = fetched(value).detach()
                key = len(copies), tensor.shape, tensor.dtype
                if key not in free:
                    free[key] = _buffer_for(tensor)
                buffers[key] = free.pop(key).copy_(tensor)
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
            self._free_buffers = write.buffers
            if write.error is not None:
                raise write.error

    def wait(self, leave: int = 0, patience: float | None = None) -> None:
        """Wait until at most ``leave`` writes are under way, or for ``patience`` seconds."""
        with contextlib.suppress(IndexError):
            self._writes[-1 - leave].join(patience)
        self.check()
