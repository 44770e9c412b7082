"""The events of a run, and the order in which callbacks hear them."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from powertrain.errors import ConfigError, suggest

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner


class CallbackKind(enum.IntEnum):
    """Callbacks run by kind, and within a kind in the order given."""

    TRANSFORM = 10
    LOSS = 20
    METRIC = 30
    USER = 40
    SCHEDULE = 50
    STOPPING = 60
    SAVING = 70


class Callback:
    """Override the events that you need. They fire in every process."""

    kind: CallbackKind = CallbackKind.USER

    def on_experiment_start(self, runner: Runner) -> None: ...

    def on_epoch_start(self, runner: Runner) -> None: ...

    def on_loader_start(self, runner: Runner) -> None: ...

    def on_batch_start(self, runner: Runner) -> None:
        """Before ``handle_batch``, for each piece."""

    def on_batch_end(self, runner: Runner) -> None:
        """After ``handle_batch`` and before backward, for each piece."""

    def on_step_end(self, runner: Runner) -> None:
        """After each update. ``runner.batch_metrics`` holds the values of the global batch."""

    def on_loader_end(self, runner: Runner) -> None: ...

    def on_validation_end(self, runner: Runner) -> None:
        """After all the evaluation loaders, whose metrics are in ``runner.epoch_metrics``."""

    def on_epoch_end(self, runner: Runner) -> None:
        """Also when a stop cuts the epoch short; ``runner.is_epoch_finished`` tells."""

    def on_experiment_end(self, runner: Runner) -> None: ...

    def on_exception(self, runner: Runner) -> None:
        """In the process that raised ``runner.exception``. Call no collective here."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint should keep. Called in every process; the first one's is saved."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called in every process of a resumed run, after the start events."""


def read_batch(runner: Runner, key: Any, reader: Callback) -> Any:
    batch = runner.batch
    try:
        return batch[key]
    except (KeyError, IndexError, TypeError):
        found = suggest(key, map(str, batch)) if isinstance(batch, Mapping) else f"It is a {type(batch).__name__}."
        raise ConfigError(
            f"{type(reader).__name__} reads runner.batch[{key!r}], which is not there. {found} "
            f"In handle_batch, set self.batch = {{{key!r}: ..., ...}}."
        ) from None


def choose(objects: Any, key: str | None, what: str) -> dict[str, Any]:
    """The entry ``key`` of a dict of optimizers, schedulers or criteria; without a key, all of them."""
    named = dict(objects) if isinstance(objects, Mapping) else {} if objects is None else {"default": objects}
    if key is None:
        return named
    if key not in named:
        raise ConfigError(f"There is no {what} named {key!r}. {suggest(key, named)}")
    return {key: named[key]}
