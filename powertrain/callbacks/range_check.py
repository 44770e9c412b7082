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
        self._bad_values: dict[str, torch.Tensor] = {}  # by error message: a value out of range, or else 0

    def _check_range(self, values: torch.Tensor, highest: int, message: str) -> None:
        """The values have to lie from 0 to ``highest``. In ``message``, ``{}`` stands for one that does not."""
        if not values.numel():
            return
        least, most = values.min(), values.max()
        bad = torch.where(most > highest, most, least.clamp(max=0))
        earlier = self._bad_values.get(message)
        self._bad_values[message] = bad if earlier is None else torch.where(earlier != 0, earlier, bad)
        if values.is_cpu:
            self._raise_for_bad_values()

    def _check_classes(self, classes: torch.Tensor, count: int, fix: str) -> None:
        self._check_range(classes, count - 1, f"has met the class {{}}, and knows 0 to {count - 1}. {fix}")

    def _read_bad_values(self) -> str | None:
        """The error's message, if there is one. This reads the device, if anything has been checked there."""
        bad_values = dict(self._bad_values)
        self._bad_values.clear()
        for message, bad in bad_values.items():
            if value := bad.item():
                return f"{type(self).__name__} {message.format(value)}"
        return None

    def _raise_for_bad_values(self) -> None:
        if message := self._read_bad_values():
            raise ConfigError(message)

    def _flag_bad_values(self, runner: RunnerLike) -> None:
        """Report bad values through the step's all-reduce, as the weight of a metric. With weight 0 it is left out."""
        if not runner.is_train_loader:  # an evaluation may have no device sync until it ends
            return
        for bad in self._bad_values.values():
            count = (bad != 0).float()
            others = runner.callback_context.metric_weights.get(_FLAG)
            if isinstance(others, torch.Tensor):
                count = count + others.to(count.device)  # a pipeline's inputs and outputs are on different devices
            runner.log_metric(_FLAG, 0.0, weight=count)

    def on_loader_start(self, runner: RunnerLike) -> None:
        self._bad_values.clear()

    def on_global_batch_end(self, runner: RunnerLike) -> None:
        if not runner.is_train_loader:
            return
        if _FLAG not in runner.batch_metrics:
            self._bad_values.clear()  # so that the next step is the same program as this one
        elif message := runner.engine.runtime.world.first_of(self._read_bad_values() or None):
            raise ConfigError(message)  # on every rank, so that none goes on to log or save this step

    def on_loader_end(self, runner: RunnerLike) -> None:
        self._raise_for_bad_values()
