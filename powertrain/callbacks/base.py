"""The events of a run, and the order in which callbacks hear them."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from powertrain.batches import open_container
from powertrain.errors import ConfigError, suggest
from powertrain.folders import local_path

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner

Handler = Callable[[Any], None]


class CallbackKind(enum.IntEnum):
    """Callbacks run by kind, and within a kind in the order given."""

    TRANSFORM = 10
    LOSS = 20
    LOSS_SUM = 25
    METRIC = 30
    USER = 40
    SCHEDULE = 50
    STOPPING = 60
    SAVING = 70


class Callback:
    """Override the events that you need. They fire in every process."""

    kind: CallbackKind = CallbackKind.USER
    _stays_behind: tuple[str, ...] = ("_engine_in_use",)  # attributes that a worker process does not send back

    def on_experiment_start(self, runner: Runner) -> None:
        """Once the model is placed. A resumed run fires the start events again."""

    def on_epoch_start(self, runner: Runner) -> None:
        """``runner.epoch_step`` counts from 1."""

    def on_loader_start(self, runner: Runner) -> None:
        """Before a pass over the loader ``runner.loader_key``."""

    def on_batch_start(self, runner: Runner) -> None:
        """Before ``handle_batch``, for each micro-batch."""

    def on_batch_end(self, runner: Runner) -> None:
        """After ``handle_batch`` and before backward, for each micro-batch."""

    def on_step_end(self, runner: Runner) -> None:
        """After each update. ``runner.batch_metrics`` holds the values of the global batch."""

    def on_loader_end(self, runner: Runner) -> None:
        """What is put in ``runner.loader_metrics`` here is logged with the pass's other metrics."""

    def on_validation_end(self, runner: Runner) -> None:
        """After all the evaluation loaders, whose metrics are in ``runner.epoch_metrics``."""

    def on_epoch_end(self, runner: Runner) -> None:
        """Also when a stop cuts the epoch short; ``runner.is_epoch_finished`` tells."""

    def on_experiment_end(self, runner: Runner) -> None:
        """After the last checkpoint is on the disk; not after an error or a signal."""

    def on_exception(self, runner: Runner) -> None:
        """In the process that raised ``runner.exception``. Call no collective here."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint should keep. Called in every process; what differs between ranks is saved for each."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called in every process of a resumed run, after the start events."""

    def _on_global_batch(self, runner: Runner) -> None:
        """After each batch of any loader, with its means in ``runner.batch_metrics``."""

    def _on_loader_closed(self, runner: Runner) -> None:
        """After every ``on_loader_end``."""

    def _on_epoch_trained(self, runner: Runner) -> None:
        """When all train loaders of an epoch have run out, before its validation."""

    def _on_return(self, runner: Runner) -> None:
        """In the process that has called ``run()``, just before that returns."""

    def _handler(self, event: str) -> Handler | None:
        """What to call for an event, or None if this callback does not listen to it."""
        handler = getattr(self, event)
        return None if getattr(handler, "__func__", handler) is getattr(Callback, event) else handler

    def _counts_micro_batches(self) -> bool:
        """Whether a micro-batch may change what ``state_dict`` returns, before its step has ended."""
        has_state = type(self).state_dict is not Callback.state_dict and self._wrapped_callback() is None
        return has_state and any(map(self._handler, ("on_batch_start", "on_batch_end")))

    def _wrapped_callback(self) -> Callback | None:
        return None


def with_wrapped(callbacks: Iterable[Callback]) -> Iterator[Callback]:
    """The callbacks, and those within any that wraps another."""
    for callback in callbacks:
        yield callback
        if (inner := callback._wrapped_callback()) is not None:
            yield from with_wrapped([inner])


def read_batch(runner: Runner, key: Any, reader: Callback) -> Any:
    batch = runner.batch
    try:
        return batch[key]
    except (KeyError, IndexError, TypeError):
        found = suggest(key, map(str, batch)) if isinstance(batch, Mapping) else f"It is a {type(batch).__name__}."
        raise ConfigError(
            f"{type(reader).__name__} reads runner.batch[{key!r}], which is not there. {found} "
            f"In handle_batch, set self.batch = {{{key!r}: ..., ...}}; before it, a tuple's keys are 0, 1..."
        ) from None


def write_batch(runner: Runner, entries: Mapping[Any, Any]) -> None:
    """Replace ``runner.batch`` by a changed copy: the loader may give the same object again."""
    batch = runner.batch
    if isinstance(batch, Mapping) and not entries.keys() <= batch.keys():
        runner.batch = {**batch, **entries}
        return
    members, rebuild = open_container(batch) or ([], list)
    keys = list(batch) if isinstance(batch, Mapping) else range(len(members))
    for key in (key for key in entries if key not in keys):
        raise ConfigError(f"A batch that is a {type(batch).__name__} has no place {key!r}. Use a position in it.")
    runner.batch = rebuild([entries.get(key, member) for key, member in zip(keys, members)])


def by_key(objects: Any) -> dict[str, Any]:
    """Optimizers, schedulers or criteria as a dict, though there may be only one or none."""
    return dict(objects) if isinstance(objects, Mapping) else {} if objects is None else {"default": objects}


def choose(objects: Any, key: str | None, what: str) -> dict[str, Any]:
    """The entry ``key`` of a dict of optimizers, schedulers or criteria; without a key, all of them."""
    named = by_key(objects)
    if key is None:
        return named
    if key not in named:
        raise ConfigError(f"There is no {what} named {key!r}. {suggest(key, named)}")
    return {key: named[key]}


def output_folder(callback: Callback, runner: Runner, given: str | os.PathLike[str] | None, name: str) -> Path:
    """The folder given to a callback, or else ``name`` in the logdir."""
    if not given and runner.logdir is None:
        raise ConfigError(f"{type(callback).__name__} has nowhere to write. Give it a folder, or the runner a logdir.")
    return local_path(given or Path(runner.logdir) / name, f"{type(callback).__name__}'s folder")
