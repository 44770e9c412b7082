"""Applies a function to entries of each micro-batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from powertrain.callbacks.base import Callback, CallbackKind, rank_invariant, read_batch, write_batch
from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.errors import ConfigError
from powertrain.validation import check_value


def _as_keys(given: Any) -> list[Any]:
    return list(given) if isinstance(given, (list, tuple)) else [given]


@rank_invariant
class BatchTransformCallback(Callback):
    """Sets ``batch[output_key]`` to ``transform(batch[input_key])``, for each micro-batch, on the device.

    Args:
        transform: The function.
        scope: ``"on_batch_start"`` to run before ``handle_batch``, or ``"on_batch_end"`` to run after it.
        input_key: The key of its argument, or a list of several. By default it gets the batch and returns a new one.
        output_key: The key for its result, or a list of several. By default, ``input_key``.
    """

    kind = CallbackKind.TRANSFORM

    def __init__(
        self,
        transform: Callable[..., Any],
        scope: Literal["on_batch_start", "on_batch_end"],
        input_key: Any = None,
        output_key: Any = None,
    ) -> None:
        if not callable(transform):
            raise ConfigError(f"BatchTransformCallback takes a function, such as torch.sigmoid, not {transform!r}.")
        if input_key is None and output_key is not None:
            raise ConfigError("BatchTransformCallback has an output_key and no input_key. Give both, or neither.")
        self.scope = check_value("The scope", scope, Literal["on_batch_start", "on_batch_end"])
        self.transform = transform
        self.input_key = input_key
        self.output_key = input_key if output_key is None else output_key

    def on_batch_start(self, runner: RunnerLike) -> None:
        if self.scope == "on_batch_start":
            self._apply(runner)

    def on_batch_end(self, runner: RunnerLike) -> None:
        if self.scope == "on_batch_end":
            self._apply(runner)

    def _apply(self, runner: RunnerLike) -> None:
        if self.input_key is None:
            runner.batch = self.transform(runner.batch)
            return
        output = self.transform(*(read_batch(runner, key, self) for key in _as_keys(self.input_key)))
        keys = _as_keys(self.output_key)
        values = list(output) if len(keys) > 1 and isinstance(output, (list, tuple)) else [output]
        if len(values) != len(keys):
            raise ConfigError(f"The transform has returned {len(values)} values for the keys {keys}. Set output_key.")
        write_batch(runner, dict(zip(keys, values)))
