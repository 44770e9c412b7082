"""Pauses a model's own forward at each stage boundary, so that Pipe can drive any model as a Sequential of stages."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

import torch

Tensors = tuple[torch.Tensor, ...]
_local = threading.local()


class _Cancelled(BaseException):
    """Another chunk has failed."""


def current_chunk() -> ChunkForward | None:
    """The chunk whose forward this thread is running, if any."""
    return getattr(_local, "chunk", None)


class ChunkForward:
    """The model's forward on one chunk, as a coroutine: it has a thread, and runs only while a stage waits for it.

    Attributes:
        stage: The stage that the forward is in, or is waiting for.
    """

    def __init__(self, forward: Callable[[], Any], threads: Executor) -> None:
        self.stage = 0
        self._forward = forward
        self._threads = threads
        self._future: Future[Any] | None = None
        self._to_pipe: queue.SimpleQueue[Tensors | None] = queue.SimpleQueue()
        self._to_model: queue.SimpleQueue[Tensors | None] = queue.SimpleQueue()

    def run_stage(self, stage: int, tensors: Tensors) -> Tensors | None:
        """Called by Pipe: resume the forward. Returns the next stage's inputs, or None once the forward has ended."""
        if self._future is None:
            self._future = self._threads.submit(self._run)
            self._future.add_done_callback(lambda _: self._to_pipe.put(None))
        elif self._future.done():
            return None
        elif stage < self.stage:  # the model calls no layer of this stage
            return tensors
        else:
            self._to_model.put(tensors)
        outputs = self._to_pipe.get()
        if outputs is None:
            self._future.result()  # raises the forward's error, if it has failed
        return outputs

    def send_to_stage(self, stage: int, tensors: Tensors) -> Tensors:
        """Called by the model: hand tensors to Pipe, and wait until it has copied them to a later stage."""
        self.stage = stage
        self._to_pipe.put(tensors)
        arrived = self._to_model.get()
        if arrived is None:
            raise _Cancelled
        return arrived

    def cancel(self) -> None:
        """End the forward, if it is still waiting for a stage."""
        self._to_model.put(None)

    def result(self) -> Any:
        assert self._future is not None
        return self._future.result()

    def _run(self) -> Any:
        _local.chunk = self
        try:
            return self._forward()
        finally:
            _local.chunk = None
