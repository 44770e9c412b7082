"""Keeps the optimizer that a library steps in line with the user's own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from powertrain.sharding.zero.flat_shards import attributes_of, settings_of


class Shadow:
    """A library may call ``step`` once for each group or bucket, and the optimizer may count its steps.

    So each call starts from the settings and attributes that the user's optimizer had before the update, and
    what the calls change in them reaches the user's optimizer once, afterwards.
    """

    def __init__(self, own: Optimizer, inner: Optimizer, sources: Sequence[int], before: Callable[[], None]) -> None:
        """``sources`` has the number of the user's group for each of ``inner``'s. ``before`` precedes each call."""
        self.own, self.inner, self.sources, self.before = own, inner, sources, before
        self._is_torchs = type(own).__module__.startswith("torch.")  # these keep all that changes in their state
        self._targets: dict[int, dict[str, Any]] = {}  # by the id of a dict of the inner's: the user's like it
        self._changes: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._step = inner.step
        # Not a pre-hook: torch calls those twice where a subclass's step calls its parent's.
        vars(inner)["step"] = self._one_call

    def update(self, step_library: Callable[[], None]) -> None:
        self._targets, self._changes = {id(vars(self.inner)): vars(self.own)}, []
        for group, number in zip(self.inner.param_groups, self.sources):
            group.update(settings_of(self.own.param_groups[number]))
            self._targets[id(group)] = self.own.param_groups[number]
        if not self._is_torchs:
            vars(self.inner).update(attributes_of(self.own))
        step_library()
        for target, changes in self._changes:
            target.update(changes)

    def _one_call(self, *args: Any, **kwargs: Any) -> Any:
        self.before()
        if self._is_torchs:
            return self._step(*args, **kwargs)
        earlier = self._values()
        for holder, values in earlier:  # a counter that is a tensor would be changed in place
            holder.update({key: value.clone() for key, value in values.items() if _is_scalar_tensor(value)})
        result = self._step(*args, **kwargs)
        for (holder, then), (_, now) in zip(earlier, self._values()):
            changes = {key: value for key, value in now.items() if key not in then or value is not then[key]}
            self._changes.append((self._targets[id(holder)], changes))
            for key in now.keys() - then.keys():
                del holder[key]
            holder.update(then)
        return result

    def _values(self) -> list[tuple[dict[str, Any], Mapping[str, Any]]]:
        groups = [(group, settings_of(group)) for group in self.inner.param_groups]
        return [(vars(self.inner), attributes_of(self.inner)), *groups]


def _is_scalar_tensor(value: Any) -> bool:
    return type(value) is torch.Tensor and value.numel() == 1


def users_step_hooks(optimizer: Optimizer) -> tuple[list[Any], list[Any]]:
    """Those before its step, and those after it. The shadow has none of them, since its tensors are shards."""
    before, after = (getattr(optimizer, f"_optimizer_step_{when}_hooks", {}).values() for when in ("pre", "post"))
    return list(filter(_is_users, before)), list(filter(_is_users, after))


def _is_users(hook: Any) -> bool:
    function = hook.func if isinstance(hook, functools.partial) else hook
    return not (getattr(function, "__module__", None) or "").startswith("powertrain.")
