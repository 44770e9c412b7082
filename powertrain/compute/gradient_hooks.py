"""Runs the hooks on parameters once a step, on the whole gradient, as a plain loop's one backward does."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")


def hook_tables(parameter: nn.Parameter) -> tuple[Any, Any]:
    return parameter._backward_hooks, parameter._post_accumulate_grad_hooks  # torch has no public way


class HeldHooks:
    """In a micro-batch's backward a hook would see a scaled part of the gradient, on which a clamp does other things.

    Only hooks that are there before the step are held. One that a forward adds belongs to its micro-batch.
    """

    def __init__(self, parameters: Iterable[nn.Parameter] = ()) -> None:
        hooked = [p for p in parameters if p._backward_hooks or p._post_accumulate_grad_hooks]
        self._keys = {p: [list(table or ()) for table in hook_tables(p)] for p in hooked}

    def __bool__(self) -> bool:
        return bool(self._keys)

    def _hooks(self, parameter: nn.Parameter, kind: int) -> dict[int, Any]:
        table = hook_tables(parameter)[kind]
        return {key: table[key] for key in self._keys[parameter][kind] if key in table}

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        held = [(hook_tables(p)[kind], hooks) for p in self._keys for kind in (0, 1) if (hooks := self._hooks(p, kind))]
        for table, hooks in held:
            table.update(dict.fromkeys(hooks, _nothing))
        try:
            yield
        finally:
            for table, hooks in held:
                table.update({key: hook for key, hook in hooks.items() if key in table})

    def _with_gradients(self, parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
        return [parameter for parameter in parameters if parameter in self._keys and parameter.grad is not None]

    def run_on_gradients(self, parameters: Iterable[nn.Parameter]) -> None:
        """Those of ``register_hook``."""
        for parameter in self._with_gradients(parameters):
            for hook in self._hooks(parameter, 0).values():
                with torch.set_grad_enabled(parameter.grad.requires_grad):  # type: ignore[union-attr]
                    changed = hook(parameter.grad)
                if changed is not None:  # it may be a tensor that the hook keeps, and clipping writes to this
                    parameter.grad = changed.clone(memory_format=torch.preserve_format)

    @torch.no_grad()
    def run_after_accumulation(self, parameters: Iterable[nn.Parameter]) -> None:
        for parameter in self._with_gradients(parameters):
            for hook in self._hooks(parameter, 1).values():
                hook(parameter)


def _nothing(_: torch.Tensor) -> None:
    pass
