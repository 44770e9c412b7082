"""Refuses classes and probabilities that are out of range, without waiting for a device."""

from __future__ import annotations

import torch

from powertrain.callbacks.base import Callback, rank_invariant
from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.errors import ConfigError

_FLAG = "_out_of_range"


@rank_invariant
class RangeCheckingCallback(Callback):
    """On the CPU it raises at once. On a device it raises after the training step, or when an evaluation ends."""

    def __init__(self) -> None:
        self._strays: dict[str, torch.Tensor] = {}  # by the error's words: a value out of range, or else 0

    def _check_range(self, values: torch.Tensor, highest: int, words: str) -> None:
        """The values have to lie from 0 to ``highest``. In ``words``, ``{}`` stands for one that does not."""
        if not values.numel():
            return
        least, most = values.min(), values.max()
        stray = torch.where(most > highest, most, least.clamp(max=0))
        earlier = self._strays.get(words)
        self._strays[words] = stray if earlier is None else torch.where(earlier != 0, earlier, stray)
        if values.is_cpu:
            self._raise_for_strays()

    def _check_classes(self, classes: torch.Tensor, count: int, fix: str) -> None:
        self._check_range(classes, count - 1, f"has met the class {{}}, and knows 0 to {count - 1}. {fix}")

    def _read_strays(self) -> str | None:
        """The error's message, if there is one. This reads the device, if anything has been checked there."""
        strays = dict(self._strays)
        self._strays.clear()
        for words, stray in strays.items():
            if value := stray.item():
                return f"{type(self).__name__} {words.format(value)}"
        return None

    def _raise_for_strays(self) -> None:
        if message := self._read_strays():
            raise ConfigError(message)

    def _flag_strays(self, runner: RunnerLike) -> None:
        """Have a training step's one read tell of a stray: a metric of weight 0 is left out of the step's metrics."""
        if not runner.is_train_loader:  # an evaluation may have no read until it ends
            return
        for stray in self._strays.values():
            count, others = (stray != 0).float(), runner.callback_context.metric_weights.get(_FLAG)
            if isinstance(others, torch.Tensor):
                count = count + others.to(count.device)  # a pipeline's inputs and outputs lie on different ones
            runner.log_metric(_FLAG, 0.0, weight=count)

    def on_loader_start(self, runner: RunnerLike) -> None:
        self._strays.clear()

    def on_global_batch_end(self, runner: RunnerLike) -> None:
        if _FLAG in runner.batch_metrics:  # in every process, so that none goes on to log or save this step
            if message := next(filter(None, runner.engine.gather_from_all(self._read_strays())), None):
                raise ConfigError(message)
        elif runner.is_train_loader:  # so that the next step is the same program as this one
            self._strays.clear()

    def on_loader_end(self, runner: RunnerLike) -> None:
        self._raise_for_strays()
