"""The base class with the events of a run, the order of callbacks, and helpers for writing them."""

from __future__ import annotations

import enum
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from powertrain.batches import open_container
from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.compute.workload import MicroBatch
from powertrain.errors import ConfigError, suggest
from powertrain.paths.folders import any_path

T = TypeVar("T")
Handler = Callable[[Any], None]
_RANK_INVARIANT = "powertrain_rank_invariant"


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


def rank_invariant(target: T) -> T:
    """Declares that an event method or ``state_dict`` needs none of the run's precautions, as the built-in ones do.

    Around an event between steps, the run seeds all ranks identically and lets a sharded model be read. After it, the
    run looks for replaced objects and all-reduces calls of ``runner.stop()``. It also compares the ranks' state dicts.
    Declare this for a method that draws no random numbers, makes the same collectives on every rank, reaches the
    weights only through the engine, and replaces none of the run's objects or settings.

    Args:
        target: A method, or a class for all the methods in its body. A subclass's overrides are not covered.

    Returns:
        ``target`` itself.
    """
    members = vars(target).values() if isinstance(target, type) else [target]
    for function in filter(inspect.isfunction, members):
        vars(function)[_RANK_INVARIANT] = True
    return target


def is_rank_invariant(method: Any) -> bool:
    return getattr(method, _RANK_INVARIANT, False) is True


class Callback:
    """Override the events that you need. They fire on every rank, and each is given the ``pt.Runner``."""

    kind: CallbackKind = CallbackKind.USER

    # The runner is typed as Any here, so that an override may name pt.Runner or a subclass of it.

    def on_experiment_start(self, runner: Any) -> None:
        """Once the model is placed. A resumed run fires the start events again."""

    def on_epoch_start(self, runner: Any) -> None:
        """``runner.epoch_step`` counts from 1."""

    def on_loader_start(self, runner: Any) -> None:
        """Before an epoch of the loader ``runner.loader_key``."""

    def on_batch_start(self, runner: Any) -> None:
        """Before ``handle_batch``, for each micro-batch."""

    def on_batch_end(self, runner: Any) -> None:
        """After ``handle_batch`` and before backward, for each micro-batch."""

    def on_update_start(self, runner: Any) -> None:
        """The gradients are those of the global batch, and clipped. Not before a skipped or a manual update."""

    def on_global_batch_end(self, runner: Any) -> None:
        """After each global batch, in evaluation too, with its means in ``runner.batch_metrics``.

        The step counters do not count it yet. A training batch whose loss is not finite is left out.
        """

    def on_step_end(self, runner: Any) -> None:
        """After each update. ``runner.batch_metrics`` holds the values of the global batch."""

    def on_step_closed(self, runner: Any) -> None:
        """The step is logged and its gradients are cleared: the place to evaluate. A resumed run fires it again."""

    def on_loader_end(self, runner: Any) -> None:
        """What is put in ``runner.loader_metrics`` here is logged with the loader's other metrics."""

    def on_loader_closed(self, runner: Any) -> None:
        """After all callbacks' ``on_loader_end``: the place to undo what ``on_loader_start`` has done to the model."""

    def on_epoch_trained(self, runner: Any) -> None:
        """When all train loaders of an epoch have run out, before its validation."""

    def on_validation_end(self, runner: Any) -> None:
        """After all the evaluation loaders, whose metrics are in ``runner.epoch_metrics``."""

    def on_epoch_end(self, runner: Any) -> None:
        """Also when a stop cuts the epoch short; ``runner.is_epoch_finished`` tells."""

    def on_experiment_end(self, runner: Any) -> None:
        """After the last checkpoint is on the disk; not after an error or a signal."""

    def on_run_return(self, runner: Any) -> None:
        """In the process that has called ``run()``, just before that returns. The model is plain again."""

    def on_exception(self, runner: Any) -> None:
        """In the process that raised ``runner.exception``. Call no collective here."""

    @rank_invariant
    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint should keep. Called on every rank; what differs between ranks is saved for each."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called on every rank of a resumed run, after the start events."""

    def counts_micro_batches(self) -> bool:
        """Whether a micro-batch may change ``state_dict`` before its step has ended.

        If so, what is saved after an error within a step goes to ``rescued``, since it may not resume exactly.
        """
        has_state = type(self).state_dict is not Callback.state_dict and self.get_wrapped_callback() is None
        return has_state and any(map(self.get_event_handler, ("on_batch_start", "on_batch_end")))

    # For a callback that wraps another, as ControlFlowCallback does.

    def get_event_handler(self, event: str) -> Handler | None:
        """Asked when the callback joins a run. Override it to filter or forward events.

        Args:
            event: Such as ``"on_step_end"``.

        Returns:
            What to call with the runner, or None if this callback does not listen to the event.
        """
        handler = getattr(self, event)
        return None if getattr(handler, "__func__", handler) is getattr(Callback, event) else handler

    def get_wrapped_callback(self) -> Callback | None:
        """The callback within this one, so that the run knows it for a checkpoint, scheduler or criterion callback."""
        return None


def with_wrapped(callbacks: Iterable[Callback]) -> Iterator[Callback]:
    """The callbacks, and those within any that wraps another."""
    for callback in callbacks:
        yield callback
        if (inner := callback.get_wrapped_callback()) is not None:
            yield from with_wrapped([inner])


def current_micro_batch(runner: RunnerLike) -> MicroBatch:
    """``runner.engine.micro_batch``, in ``on_batch_start`` and ``on_batch_end``, where there is one."""
    micro_batch = runner.engine.micro_batch
    assert micro_batch is not None
    return micro_batch


def read_batch(runner: RunnerLike, key: Any, reader: Callback) -> Any:
    """``runner.batch[key]``, or an error that names ``reader`` and the keys that there are."""
    batch = runner.batch
    try:
        return batch[key]
    except (KeyError, IndexError, TypeError):
        found = suggest(key, map(str, batch)) if isinstance(batch, Mapping) else f"It is a {type(batch).__name__}."
        raise ConfigError(
            f"{type(reader).__name__} reads runner.batch[{key!r}], which is not there. {found} "
            f"In handle_batch, set self.batch = {{{key!r}: ..., ...}}; before it, a tuple's keys are 0, 1..."
        ) from None


def write_batch(runner: RunnerLike, entries: Mapping[Any, Any]) -> None:
    """Replace ``runner.batch`` by a changed copy: the loader may give the same object again."""
    batch = runner.batch
    if isinstance(batch, Mapping) and not entries.keys() <= batch.keys():
        runner.batch = {**batch, **entries}
        return
    members, rebuild = open_container(batch) or ([], list)
    keys = list(batch) if isinstance(batch, Mapping) else range(len(members))
    if missing := [key for key in entries if key not in keys]:
        raise ConfigError(
            f"A batch that is a {type(batch).__name__} has no place {missing[0]!r}. Use a position in it."
        )
    runner.batch = rebuild([entries.get(key, member) for key, member in zip(keys, members)])


def listed(given: Any) -> list[Any]:
    """Callbacks, loggers or models as a list, though they may be a dict, or only one or none."""
    if isinstance(given, Mapping):
        return list(given.values())
    if isinstance(given, (list, tuple)):
        return list(given)
    return [] if given is None else [given]


def by_key(objects: Any) -> dict[str, Any]:
    """Optimizers, schedulers or criteria as a dict, though there may be only one or none."""
    if isinstance(objects, Mapping):
        return dict(objects)
    return {} if objects is None else {"default": objects}


def choose(objects: Any, key: str | None, what: str) -> dict[str, Any]:
    """The entry ``key`` of a dict of optimizers, schedulers or criteria; without a key, all of them."""
    named = by_key(objects)
    if key is None:
        return named
    if key not in named:
        raise ConfigError(f"There is no {what} named {key!r}. {suggest(key, named)}")
    return {key: named[key]}


def output_folder(callback: Callback, runner: RunnerLike, given: str | os.PathLike[str] | None, name: str) -> Path:
    """The folder given to a callback, or else ``name`` in the logdir."""
    if not given and runner.logdir is None:
        raise ConfigError(f"{type(callback).__name__} has nowhere to write. Give it a folder, or the runner a logdir.")
    return any_path(given or any_path(runner.logdir or "") / name, f"{type(callback).__name__}'s folder")
