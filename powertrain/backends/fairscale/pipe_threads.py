"""Runs a model's own forward a stage at a time, so that any model can pose as a Sequential of stages."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

import torch

Tensors = tuple[torch.Tensor, ...]
_local = threading.local()


class _Abandoned(BaseException):
    """Another micro-batch has failed."""


def current_passage() -> Passage | None:
    return getattr(_local, "passage", None)


class Passage:
    """One micro-batch. Its forward has a thread, and runs only while a stage waits for it."""

    def __init__(self, forward: Callable[[], Any], threads: Executor) -> None:
        self.forward, self.threads = forward, threads
        self.stage = 0  # the one that it is in, or waits for
        self._outcome: Future[Any] | None = None
        self._to_stage: queue.SimpleQueue[Tensors | None] = queue.SimpleQueue()
        self._to_model: queue.SimpleQueue[Tensors | None] = queue.SimpleQueue()

    def advance(self, stage: int, tensors: Tensors) -> Tensors | None:
        """For the pipeline: run this stage's part. Gives what the next stage needs, or None at the end."""
        if self._outcome is None:
            self._outcome = self.threads.submit(self._run)
            self._outcome.add_done_callback(lambda _: self._to_stage.put(None))
        elif self._outcome.done():
            return None
        elif stage < self.stage:  # it calls no layer of this stage
            return tensors
        else:
            self._to_model.put(tensors)
        passed = self._to_stage.get()
        if passed is None:
            self._outcome.result()
        return passed

    def cross(self, stage: int, tensors: Tensors) -> Tensors:
        """For the model: hand tensors to the pipeline, and wait until it has brought them to a later stage."""
        self.stage = stage
        self._to_stage.put(tensors)
        arrived = self._to_model.get()
        if arrived is None:
            raise _Abandoned
        return arrived

    def abandon(self) -> None:
        self._to_model.put(None)

    def result(self) -> Any:
        assert self._outcome is not None
        return self._outcome.result()

    def _run(self) -> Any:
        _local.passage = self
        try:
            return self.forward()
        finally:
            _local.passage = None
