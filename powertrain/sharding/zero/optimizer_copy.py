"""The copy of the user's optimizer that a library steps on shards. The user's keeps its groups and schedulers."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from powertrain.compat.optimizers import mark_as_stepped, step_hook_tables


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    """A parameter group without its parameters."""
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def attributes_of(optimizer: Optimizer) -> dict[str, Any]:
    """What an optimizer keeps beside its groups, its state and its hooks."""
    left_out = ("state", "param_groups", "step")
    return {key: value for key, value in vars(optimizer).items() if key not in left_out and not key.endswith("_hooks")}


def optimizer_like(optimizer: Optimizer, groups: list[dict[str, Any]]) -> Optimizer:
    """An optimizer of the same class and attributes, with these ``groups``, no state and no hooks."""
    copy = object.__new__(type(optimizer))
    vars(copy).update({key: value for key, value in vars(optimizer).items() if key != "step"})
    vars(copy).update({key: collections.OrderedDict() for key in vars(optimizer) if key.endswith("_hooks")})
    copy.state, copy.param_groups = collections.defaultdict(dict), groups
    return copy


class OptimizerSync:
    """Keeps the settings and attributes of the library's optimizer equal to those of the user's.

    A library may call ``step`` once for each group or bucket, and an optimizer may count its steps in its groups or
    attributes. So each call starts from the values before the update, and its changes reach the user's optimizer once.

    Args:
        user_optimizer: The one that the user has built.
        library_optimizer: The one that the library steps.
        group_numbers: For each of the latter's groups, the index of the user's group that it comes from.
        before_each_step: Runs before each call of the latter's ``step``.
    """

    def __init__(
        self,
        user_optimizer: Optimizer,
        library_optimizer: Optimizer,
        group_numbers: Sequence[int],
        before_each_step: Callable[[], None],
    ) -> None:
        self._user_optimizer, self._library_optimizer = user_optimizer, library_optimizer
        self._group_numbers, self._before_each_step = group_numbers, before_each_step
        # Torch's own keep all that changes in their state.
        self._is_torchs = type(user_optimizer).__module__.startswith("torch.")
        self._targets: dict[int, dict[str, Any]] = {}  # by the id of a dict of the library's: the user's counterpart
        self._changes: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._step = library_optimizer.step
        # Not a pre-hook: torch calls those twice where a subclass's step calls its parent's.
        vars(library_optimizer)["step"] = self._one_call

    def update(self, step_library: Callable[[], None]) -> None:
        """Make one update by calling ``step_library``."""
        user_optimizer, library_optimizer = self._user_optimizer, self._library_optimizer
        mark_as_stepped(user_optimizer)
        self._targets = {id(vars(library_optimizer)): vars(user_optimizer)}
        self._changes = []
        for group, number in zip(library_optimizer.param_groups, self._group_numbers):
            group.update(settings_of(user_optimizer.param_groups[number]))
            self._targets[id(group)] = user_optimizer.param_groups[number]
        if not self._is_torchs:
            vars(library_optimizer).update(attributes_of(user_optimizer))
        step_library()
        for target, changes in self._changes:
            target.update(changes)

    def _one_call(self, *args: Any, **kwargs: Any) -> Any:
        self._before_each_step()
        if self._is_torchs:
            return self._step(*args, **kwargs)
        earlier = self._values()
        for holder, values in earlier:  # a counter that is a tensor would be changed in place
            holder.update({key: value.clone() for key, value in values.items() if _is_scalar_tensor(value)})
        result = self._step(*args, **kwargs)
        for (holder, before), (_, after) in zip(earlier, self._values()):
            changes = {key: value for key, value in after.items() if key not in before or value is not before[key]}
            self._changes.append((self._targets[id(holder)], changes))
            for key in after.keys() - before.keys():
                del holder[key]
            holder.update(before)
        return result

    def _values(self) -> list[tuple[dict[str, Any], Mapping[str, Any]]]:
        """Each dict that a step may change, with a copy of what it holds."""
        groups = [(group, settings_of(group)) for group in self._library_optimizer.param_groups]
        return [(vars(self._library_optimizer), attributes_of(self._library_optimizer)), *groups]


def _is_scalar_tensor(value: Any) -> bool:
    return type(value) is torch.Tensor and value.numel() == 1


def users_step_hooks(optimizer: Optimizer) -> tuple[list[Any], list[Any]]:
    """The user's pre-hooks and post-hooks of its step. The copy has none of them, since its tensors are shards."""
    before, after = step_hook_tables(optimizer)
    return list(filter(_is_users, before.values())), list(filter(_is_users, after.values()))


def _is_users(hook: Any) -> bool:
    function = hook.func if isinstance(hook, functools.partial) else hook
    return not (getattr(function, "__module__", None) or "").startswith("powertrain.")
