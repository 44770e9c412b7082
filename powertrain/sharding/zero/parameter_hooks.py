"""Runs the user's hooks on a parameter once a step, on its full gradient, where a library shards that."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from powertrain.compat.autograd import hook_tables
from powertrain.compute.placeholders import unguarded
from powertrain.errors import UnsupportedError

Hook = Callable[[Any], Any]


class ParameterHooks:
    """Within backward a hook would see a scaled part of the gradient, or none, since the library has taken it.

    Make this object before the library starts, and call ``record_library_hooks`` afterwards.
    """

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self.parameters = parameters
        self._earlier = self._all_keys()
        self.library_keys: set[int] = set()  # the ids of the library's own hooks

    def _all_keys(self) -> set[int]:
        with unguarded():
            return {key for parameter in self.parameters for table in hook_tables(parameter) for key in table or ()}

    def record_library_hooks(self) -> None:
        self.library_keys = self._all_keys() - self._earlier

    def hooked(self) -> list[nn.Parameter]:
        """The parameters that have a hook of the user's."""
        are_of_library, hooked = self.library_keys.issuperset, []
        with unguarded():
            for parameter in self.parameters:
                before, after = hook_tables(parameter)
                if not (are_of_library(before or ()) and are_of_library(after or ())):
                    hooked.append(parameter)
        return hooked

    def _user_hooks(self, table: dict[int, Hook] | None) -> dict[int, Hook]:
        return {key: hook for key, hook in (table or {}).items() if key not in self.library_keys}

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """A context in which torch does not call the user's hooks."""
        held = [
            (table, self._user_hooks(table)) for parameter in self.hooked() for table in hook_tables(parameter) if table
        ]
        for table, hooks in held:
            table.update(dict.fromkeys(hooks, lambda _: None))
        try:
            yield
        finally:
            for table, hooks in held:
                table.update({key: hook for key, hook in hooks.items() if key in table})

    @torch.no_grad()
    def run(self, parameter: nn.Parameter, gradient: torch.Tensor) -> torch.Tensor:
        """Call the hooks on the full ``gradient``, which they may change in place, and return what they make of it."""
        before, after = map(self._user_hooks, hook_tables(parameter))
        for hook in before.values():
            changed = hook(gradient)
            gradient = gradient if changed is None else changed
        if not after:
            return gradient
        with unguarded():
            earlier, parameter.grad = parameter.grad, gradient.to(parameter.dtype, copy=True)
        try:
            for hook in after.values():
                hook(parameter)
            if parameter.grad is None:
                raise UnsupportedError(
                    "A hook of register_post_accumulate_grad_hook has dropped the gradient, as one does that steps an "
                    "optimizer within backward. This engine's library makes the update. Use --engine=ddp."
                )
            return parameter.grad.to(gradient.dtype)
        finally:
            with unguarded():
                parameter.grad = earlier
