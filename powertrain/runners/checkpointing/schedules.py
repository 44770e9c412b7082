"""Brings schedulers and learning rates back from a checkpoint."""

from __future__ import annotations

import contextlib
import copy
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from powertrain.callbacks.scheduler import step_scheduler
from powertrain.checkpoints.optimizers import group_settings
from powertrain.checkpoints.python_objects import is_function, with_objects, without_objects
from powertrain.compat.optimizers import LAST_LR, mark_as_stepped
from powertrain.errors import CheckpointError

log = logging.getLogger("powertrain")


class GroupSettings:
    """The optimizers' learning rates and other settings, as they are now."""

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        self._saved = {o: copy.deepcopy([group_settings(group) for group in o.param_groups]) for o in optimizers}

    def restore(self, only: Optimizer | None = None) -> None:
        for optimizer, groups in self._saved.items():
            if only in (None, optimizer):
                for group, values in zip(optimizer.param_groups, groups):
                    group.update(copy.deepcopy(values))


@contextlib.contextmanager
def ignoring_known_groups(optimizer: Optimizer) -> Iterator[None]:
    """Let a start event add again the parameter group that has come back from the checkpoint."""
    add = optimizer.add_param_group

    def add_if_new(group: dict[str, Any]) -> None:
        given = [group["params"]] if isinstance(group["params"], torch.Tensor) else list(group["params"])
        if set(given) not in [set(known["params"]) for known in optimizer.param_groups]:
            add({**group, "params": given})

    vars(optimizer)["add_param_group"] = add_if_new
    try:
        yield
    finally:
        del vars(optimizer)["add_param_group"]


def check_schedulers(
    schedulers: Mapping[str, Any], saved: Mapping[str, Any], classes: Mapping[str, str], may_have_new_function: bool
) -> None:
    """For a run that had added or replaced one: these have to be the ones that it had come to."""
    mine = {key: type(scheduler).__name__ for key, scheduler in schedulers.items()}
    if mine != classes:
        then, now = (", ".join(names.values()) or "none" for names in (classes, mine))
        raise CheckpointError(f"The checkpoint's scheduler is {then}, and this run's is {now}.")
    for key, scheduler in schedulers.items():
        state = saved[key]
        if isinstance(scheduler, LambdaLR) and not may_have_new_function:  # its functions are not in its state
            factors = [function(state["last_epoch"]) for function in scheduler.lr_lambdas]
            if any(base * factor != rate for base, factor, rate in zip(state["base_lrs"], factors, state[LAST_LR])):
                raise CheckpointError("The checkpoint's LambdaLR has another function than this run's.")


def restore_schedulers(
    schedulers: Mapping[str, Any],
    saved: Mapping[str, Any],
    run: Mapping[str, Any],
    at_start: GroupSettings,
    is_length_changed: bool,
) -> None:
    """Load each state; but a schedule that was built on the run's old length follows the new one."""
    if schedulers.keys() - saved.keys():
        log.warning("The checkpoint has no state for a scheduler, which starts from its beginning.")
    known = {key: scheduler for key, scheduler in schedulers.items() if key in saved}
    classes, plans = run.get("schedulers", {}), run.get("plans", {})
    for key, scheduler in known.items():
        if classes.get(key, now := type(scheduler).__name__) != now:
            log.warning("The checkpoint's scheduler is a %s, whose state this run's %s takes.", classes[key], now)
    for optimizer in {getattr(scheduler, "optimizer", None) for scheduler in known.values()}:
        own = {key: s for key, s in known.items() if getattr(s, "optimizer", None) is optimizer}
        can_follow = all(_is_fresh(s) and "last_epoch" in saved[key] for key, s in own.items())
        if optimizer and is_length_changed and can_follow and not _are_same_plans(own, plans):
            loaded = GroupSettings([optimizer])
            at_start.restore(only=optimizer)
            for key, scheduler in own.items():
                mark_as_stepped(optimizer)
                for _ in range(saved[key]["last_epoch"]):
                    step_scheduler(scheduler)
            if not _are_same_plans(own, saved):
                continue
            loaded.restore()  # with any change that a callback has made to the rates
        for key, scheduler in own.items():
            scheduler.load_state_dict(with_objects(saved[key], scheduler.state_dict(), scheduler))


def _is_fresh(scheduler: Any) -> bool:
    is_counted = isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau)
    return is_counted and getattr(scheduler, "last_epoch", None) == 0


def scheduler_states(schedulers: Mapping[str, Any]) -> dict[str, Any]:
    return {key: without_objects(scheduler.state_dict(), scheduler) for key, scheduler in schedulers.items()}


def _are_same_plans(schedulers: Mapping[str, Any], saved: Mapping[str, Any]) -> bool:
    return all(_is_same_plan(state, saved.get(key)) for key, state in scheduler_states(schedulers).items())


def _is_same_plan(mine: Any, theirs: Any) -> bool:
    if isinstance(mine, dict) and isinstance(theirs, dict):
        if "lr_lambdas" in mine or is_function(mine):  # what a function depends on cannot be seen
            return False
        return all(_is_same_plan(value, theirs.get(key)) for key, value in mine.items() if key != LAST_LR)
    if isinstance(mine, list) and isinstance(theirs, list):
        return len(mine) == len(theirs) and all(map(_is_same_plan, mine, theirs))
    return bool(torch.as_tensor(mine == theirs).all())
