"""Keeps engines working that subclass ``Engine`` and override its members, as version 0.1 told authors to.

Such an engine gets ``OverridesStrategy``, which calls its overrides. New backends write a ``Strategy`` instead.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import nn

from powertrain.compute.workload import Forward, Loss, MicroBatch, Scalar, Step, Workload
from powertrain.engine_options import EngineOptions
from powertrain.engines import work as released
from powertrain.errors import UnsupportedError
from powertrain.strategy import ActiveStep, Context, LocalGradients, Shard, StepStats, Strategy
from powertrain.strategy.stats import StepResult


class OverridesStrategy(Strategy):
    engine: Any

    def setup(self) -> None:
        if self.engine.sharded:  # set in the subclass's body, or on the instance
            self.capabilities = dataclasses.replace(self.capabilities, sharded=True, runs_gradient_hooks=True)
        self.context.apply_model_options()
        self.engine._place()

    def before_step(self, trainable_changed: bool) -> None:
        if trainable_changed:
            self.engine._adapt_to_trainable()

    def forward_backward(self, step: ActiveStep) -> None:
        for micro_batch in step:
            with self.context.autocast():
                losses = dict(self.engine._forward(micro_batch, step.forward_without_autocast))  # backward empties it
            step.backward(losses, self.engine._backward)

    def reduce_gradients(self, step: ActiveStep) -> None:
        if self.context.runtime.is_distributed:
            self.engine._finish_reduction()

    def local_gradients(self, parameters: list[nn.Parameter]) -> LocalGradients:
        return LocalGradients(*self.engine._local_gradients(parameters))

    def load_shards(self, shards: Iterable[Shard]) -> None:
        raise UnsupportedError(
            f"The engine {self.context.name!r} subclasses Engine, and so cannot load shards. Write it as a Strategy."
        )


class _Delegated:
    """An attribute of one of the engine's parts. A subclass may still set it, in its body or on an instance."""

    def __init__(self, part: Callable[[Any], Any], default: Any = None) -> None:
        self._part, self._default = part, default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, engine: Any, owner: type | None = None) -> Any:
        return self._default if engine is None else getattr(self._part(engine), self._name)


def _capability(default: Any) -> Any:
    return _Delegated(lambda engine: engine.strategy.capabilities, default)


def _of_runtime() -> Any:
    return _Delegated(lambda engine: engine.runtime)


class Subclassable:
    """The base of ``Engine``: the members that a subclass declares, overrides or uses, under their released names."""

    context: Context
    strategy: Strategy
    _base_strategy: ClassVar[type[OverridesStrategy]] = OverridesStrategy

    Options: Any = _Delegated(lambda engine: engine.strategy, EngineOptions)
    sharded: bool = _capability(False)
    shards_weights: bool = _capability(False)
    zeroes_unused: bool = _capability(False)
    refusals: Mapping[str, str] = _capability({})
    differing_layers: Collection[str] = _capability(())
    nonfinite_hint: str = _capability("")
    conformance_options: Mapping[str, Any] = _capability({})
    collectives: Any = _of_runtime()
    nproc: int = _of_runtime()
    backend: str = _of_runtime()

    def __init_subclass__(cls, **keywords: Any) -> None:
        """The runner calls two methods by their present names, so lead those to the subclass's overrides."""
        super().__init_subclass__(**keywords)
        if Subclassable in cls.__bases__:
            cls._forward_backward, cls._reduce_gradients = cls.forward_backward, cls.reduce_gradients  # type: ignore[attr-defined]
        if cls.run_pieces is not Subclassable.run_pieces:
            cls.forward_backward = _through_run_pieces  # type: ignore[attr-defined]
        if cls.reduce_step is not Subclassable.reduce_step:
            cls.reduce_gradients = _through_reduce_step  # type: ignore[attr-defined]

    def _strategy_for_overrides(self) -> type[Strategy]:
        base = self._base_strategy
        return type(base.__name__, (base,), {"engine": self, "Options": type(self).Options})

    @property
    def work(self) -> Workload:
        return self.context.workload

    @work.setter
    def work(self, workload: Workload) -> None:
        self.context.workload = workload

    @property
    def piece(self) -> MicroBatch | None:
        return self.context.micro_batch

    @property
    def _undo(self) -> contextlib.ExitStack:
        return self.context.cleanup

    @property
    def _step(self) -> released.Step:
        return released.Step.of(self.context.step.batch)

    @property
    def _training(self) -> bool:
        return self.context.step.train

    def _place(self) -> None:
        self.context.move_to_device()

    def _adapt_to_trainable(self) -> None:
        Strategy.before_step(self.strategy, trainable_changed=True)

    def _forward(self, piece: MicroBatch, forward: Forward) -> dict[str, Loss]:
        return forward(piece)

    def _backward(self, loss: torch.Tensor, retain_graph: bool) -> None:
        loss.backward(retain_graph=retain_graph)

    def _local_gradients(self, parameters: list[nn.Parameter]) -> tuple[list[torch.Tensor], Scalar]:
        tensors, squared_norm, _ = Strategy.local_gradients(self.strategy, parameters)
        return tensors, squared_norm

    def run_pieces(self, step: released.Step, forward: Forward, train: bool) -> None:
        self._forward_backward(step.renamed(), forward, train)  # type: ignore[attr-defined]

    def reduce_step(self, sums: dict[Any, Scalar]) -> released.Outcome:
        totals, status, norms = self._reduce_gradients(released.to_stats(sums))  # type: ignore[attr-defined]
        return released.Outcome(released.to_sums(totals), status, norms)


def _through_run_pieces(engine: Subclassable, step: Step, forward: Forward, train: bool) -> None:
    engine.run_pieces(released.Step.of(step), forward, train)


def _through_reduce_step(engine: Subclassable, reported: StepStats) -> StepResult:
    sums, status, norms = engine.reduce_step(released.to_sums(reported))
    return StepResult(released.to_stats(sums), status, norms)
