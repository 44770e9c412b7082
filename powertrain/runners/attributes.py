"""The runner's attributes whose values are worked out, or fetched, when they are read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from powertrain.compute.unread import read_all
from powertrain.seeding import preserved_generators, seed_host

T = TypeVar("T")


class Computed(Generic[T]):
    """A property that gives way to an attribute of the same name, which a user's older subclass may have."""

    def __init__(self, read: Callable[[Any], T]) -> None:
        self._read = read
        self.__doc__ = read.__doc__

    def __get__(self, runner: Any, owner: type | None = None) -> T:
        return self if runner is None else self._read(runner)  # type: ignore[return-value]


class BatchMetrics:
    """Asked only while the runner has no attribute of this name, because the latest step's numbers are on a GPU."""

    def __get__(self, runner: Any, owner: type | None = None) -> Any:
        if runner is None:
            raise AttributeError("batch_metrics is an attribute of a runner, and not of its class.")
        runner._run_state.finish_pending_steps()
        return vars(runner).setdefault("batch_metrics", {})


class Part:
    """The model or what belongs to it. After a sharded run its full weights are loaded when it is first read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, runner: Any, owner: type | None = None) -> Any:
        if runner is None:
            return self
        if (load_parts := runner._run_state.load_parts) is not None:
            runner._run_state.load_parts = None
            load_parts()
        part = runner._run_state.parts.get(self.name)
        if self.name in runner._run_state.unread_parts:
            read_all(part)
            runner._run_state.unread_parts.discard(self.name)
        return part

    def __set__(self, runner: Any, value: Any) -> None:
        runner._run_state.parts[self.name] = value


class Loaders:
    """Loaders that a hook built in the workers are not sent back, but built again when first asked for."""

    def __get__(self, runner: Any, owner: type | None = None) -> Any:
        if runner is None:
            return self
        if runner._run_state.must_rebuild_loaders:
            runner._run_state.must_rebuild_loaders = False
            with preserved_generators(torch.device("cpu")):
                seed_host(runner.seed % 2**32)
                runner.loaders = runner.get_loaders()
        return vars(runner).get("loaders")

    def __set__(self, runner: Any, value: Any) -> None:
        vars(runner)["loaders"] = value
        runner._run_state.must_rebuild_loaders = False
