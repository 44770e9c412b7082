"""Loads a checkpoint into a run's objects, and takes back what the start events do to them when they fire again."""

from __future__ import annotations

import contextlib
import copy
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from powertrain.batches import leaves
from powertrain.checkpoints import modules, optimizers
from powertrain.checkpoints.python_objects import with_objects, without_objects
from powertrain.checkpoints.rank_state import RankStates
from powertrain.checkpoints.reader import Checkpoint
from powertrain.compat.tensors import version_of
from powertrain.errors import CheckpointError, DamagedCheckpointError, StorageError
from powertrain.runners.checkpointing import frozen, slices
from powertrain.runners.checkpointing.callback_states import CallbackStates, is_built_in_average
from powertrain.runners.checkpointing.changed_objects import ObjectOutline
from powertrain.runners.checkpointing.loading import load_optimizers_into, read_weights_in_full
from powertrain.runners.checkpointing.schedules import (
    GroupSettings,
    check_schedulers,
    ignoring_known_groups,
    restore_schedulers,
)

if TYPE_CHECKING:
    from powertrain.runners.checkpointing.save import Saver

log = logging.getLogger("powertrain")
_PARTS = ("model", "optimizer", "scheduler")  # each rests on the one before


class Resume:
    """What the earlier run had changed about its objects may not fit them until the start events have run."""

    def __init__(self, saver: Saver, checkpoint: Checkpoint) -> None:
        self.saver, self.checkpoint, self.run = saver, checkpoint, checkpoint.read("run")
        self.engine, self.workload = engine, workload = saver.engine, saver.workload
        self.changed = set(self.run.get("changed", ()))
        section = checkpoint.read("ranks", mapped=True) if checkpoint.has("ranks") else {}
        self.ranks = RankStates(section, engine.rank, engine.world_size, engine.data_size)
        if saver.runner.strict_resume:
            others = [*saver.listeners, *(f"scheduler {key}" for key in saver.schedulers)]
            statistics = {"model": modules.running_statistics(workload.model), "criterion": ()}
            self.ranks.check({**dict.fromkeys(others, ()), **statistics})
        self._waiting, self._fault = set(_PARTS), ""
        self._sliced = slices.SlicedLoad(engine, workload)
        self._loaded_listeners: dict[str, Any] = {}  # since the latest start event that may have reset them
        self._groups, self._built_schedulers = GroupSettings([]), list(saver.schedulers.values())
        self._outline: ObjectOutline | None = None  # of the objects as they were last loaded, once the engine has them

    def load(self) -> None:
        """Load the parts that are waiting, as far as they fit."""
        at_start = GroupSettings(self.workload.optimizers.values())
        self._groups.restore()
        for part in (part for part in _PARTS if part in self._waiting):
            try:
                self._load(part, at_start)
            except (DamagedCheckpointError, StorageError):
                raise
            except CheckpointError as error:
                if part not in self.changed:
                    raise
                self._fault = f"{error} {self._advice(part)}"
                if self.engine.sharded and part != "scheduler":
                    raise CheckpointError(self._fault) from None
                break
            self._waiting.remove(part)
        self._groups = GroupSettings(self.workload.optimizers.values())

    def read_rest(self) -> None:
        """Once the engine is prepared. Afterwards all that this rank needs has been checked. Every rank calls this."""
        self._sliced.read()
        self._callback_states = CallbackStates(self.engine, self.checkpoint, self.saver.listeners)

    @property
    def has_unread_parts(self) -> bool:
        """Whether the weights or the optimizers' state fit only after a start event."""
        return bool(self._waiting - {"scheduler"})

    def _advice(self, part: str) -> str:
        way = f"Have get_{part} build it as it was then (self.step and self.epoch_step are set by that time)"
        if part == "scheduler" or not self.engine.sharded:
            way += ", or have your callback note the change in its state_dict and repeat it in load_state_dict"
        return f"The run itself had changed its {part} before step {self.saver.progress.step}. {way}."

    def _load(self, part: str, at_start: GroupSettings) -> None:
        workload, checkpoint, is_prepared = self.workload, self.checkpoint, self._outline is not None
        if part == "model":
            self._load_model(is_prepared)
        elif part == "optimizer":
            if is_prepared and self.engine.sharded:
                raise CheckpointError(
                    f"A start event has changed the optimizer's state, which the engine {self.engine.name!r} cannot "
                    "load again once it is sharded. A resumed run fires the start events again: leave that change "
                    "out when runner.step is still the step that get_optimizer saw and runner.is_resumed is true."
                )
            if is_prepared:
                load_optimizers_into(workload, checkpoint, regroup="optimizer" in self.changed)
            else:
                self._sliced.load_optimizers(checkpoint, regroup="optimizer" in self.changed)
        else:
            schedulers, saved = self.saver.schedulers, checkpoint.read("schedulers")
            saved = {key: self.ranks.merged(f"scheduler {key}", state) for key, state in saved.items()}
            is_length_changed = self.run["total_steps"] != self.saver.planned_steps
            if "scheduler" in self.changed:
                is_new = not any(s is built for s in schedulers.values() for built in self._built_schedulers)
                check_schedulers(schedulers, saved, self.run["schedulers"], is_new and is_length_changed)
            restore_schedulers(schedulers, saved, self.run, at_start, is_length_changed)

    def _load_model(self, is_prepared: bool) -> None:
        engine, workload, checkpoint = self.engine, self.workload, self.checkpoint
        if not engine.sharded:
            with engine.full_parameters() if is_prepared else contextlib.nullcontext():
                frozen.check_same_base(workload, checkpoint)
                read_weights_in_full(workload, checkpoint)()
        elif is_prepared:
            slices.read_weights(engine, workload, checkpoint)()
        else:
            frozen.check_same_base(workload, checkpoint)
            self._restore_trainable()  # which decides what a ZeRO library shards
            self._sliced.load_weights(checkpoint)
        self._restore_trainable()

    def _restore_trainable(self) -> None:
        parameters = self.workload.named_parameters()
        for name in self.run["trainable"].keys() & parameters.keys():
            parameters[name].requires_grad_(self.run["trainable"][name])

    @contextlib.contextmanager
    def replaying(self, runs_user_code: bool) -> Iterator[None]:
        """Around a start event that fires again. Afterwards, what it has reset or replaced is loaded again."""
        workload, saver = self.workload, self.saver
        self._outline = ObjectOutline(workload, saver.schedulers)
        versions = [version_of(parameter) for parameter in workload.module.parameters()]
        averages = {key: listener for key, listener in self._loaded_listeners.items() if is_built_in_average(listener)}
        with contextlib.ExitStack() as undo:
            for optimizer in workload.optimizers.values():
                undo.enter_context(ignoring_known_groups(optimizer))
            if runs_user_code:
                undo.enter_context(self._keeping_states())
            yield
        is_written = versions != [version_of(parameter) for parameter in workload.module.parameters()]
        if runs_user_code and (is_written or not self.engine.shards_weights):  # a write to .data shows in no version
            self._waiting.add("model")
        elif runs_user_code:
            self._restore_trainable()
        self._loaded_listeners = averages
        self.load_replaced()

    @contextlib.contextmanager
    def _keeping_states(self) -> Iterator[None]:
        """An epoch may start by stepping a scheduler, or by clearing the optimizer's state."""
        schedules = [(s, copy.deepcopy(without_objects(s.state_dict(), s))) for s in self.saver.schedulers.values()]
        members = [member for outer in self.workload.optimizers.values() for member in optimizers.with_inner(outer)]
        states = [(o, {p: copy.copy(own) for p, own in o.state.items()}) for o in members if hasattr(o, "state")]
        tensors = [leaf for _, state in states for leaf in leaves(state) if isinstance(leaf, torch.Tensor)]
        versions = [version_of(tensor) for tensor in tensors]
        yield
        for scheduler, state in schedules:
            if not _is_equal(without_objects(scheduler.state_dict(), scheduler), state):
                scheduler.load_state_dict(with_objects(state, scheduler.state_dict(), scheduler))
        for optimizer, state in states:
            if state:
                optimizer.state.clear()
                optimizer.state.update(state)
        if versions != [version_of(tensor) for tensor in tensors]:
            self._waiting.add("optimizer")

    def load_replaced(self) -> None:
        """Load into the objects that have come since the last time."""
        if self._outline is not None:
            changes = ObjectOutline(self.workload, self.saver.schedulers).changes_since(self._outline)
            self._waiting |= changes | ({"scheduler"} if "optimizer" in changes else set())
        self.load()
        self._outline = ObjectOutline(self.workload, self.saver.schedulers)
        if "model" not in self._waiting:  # only now, since an engine starts all ranks from the first one's buffers
            modules.load_entries(self.workload.model, self.ranks.own("model"))
            modules.load_entries(self.workload.criterion, self.ranks.own("criterion"))
        for key, listener in list(self.saver.listeners.items()):
            if self._loaded_listeners.get(key) is listener:
                continue
            self._loaded_listeners[key] = listener
            if state := self.ranks.merged(key, self._callback_states.state_for(key, listener, self.checkpoint)):
                with self.engine.lone_user_code():  # it may copy a full tensor into a shard
                    listener.load_state_dict(state)

    def finish(self) -> None:
        if self._waiting:
            self.load_replaced()
        if self._waiting:
            raise CheckpointError(self._fault)
        for key in self.run.get("added_callbacks", ()):
            if key not in self.saver.listeners and not key.startswith("callback implied") and self.engine.rank == 0:
                log.warning(
                    "The %s had been added during the run, and the resumed run lacks it. To keep it, have "
                    "get_callbacks return it from that step on (self.step is set by that time).",
                    key,
                )


def _is_equal(one: Any, other: Any) -> bool:
    try:
        return bool(one == other)
    except (RuntimeError, ValueError):  # it holds tensors or arrays
        return False
