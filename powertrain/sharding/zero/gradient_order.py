"""Hands a library every gradient of a backward pass, in the same order on all ranks."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from powertrain.compat.autograd import call_at_end_of_backward, hook_tables, hooks_suspended
from powertrain.distributed.collectives import Collectives
from powertrain.sharding.zero.parameter_hooks import ParameterHooks


class GradientOrder:
    """ZeRO 2 fills its buckets as gradients arrive, so a rank that skips a layer would mix them up.

    A gradient that comes out of turn is held back until backward ends, and one that never comes is zero.
    The order is that of rank 0's first backward, so as a rule nothing is held back after that one.
    Gradients that come while backward still has collectives of ours to run, as with ``sync_bn``, are held back too,
    and go last in the order.
    """

    def __init__(self, hooks: ParameterHooks, collectives: Collectives) -> None:
        self._parameters, self._hooks, self._collectives = hooks.parameters, hooks, collectives
        # Parameters are known by their positions in that list.
        self._order: list[int] = []
        self._turn = 0  # how many of that order the library has got in this backward
        self._held: dict[int, torch.Tensor] = {}
        self._early: set[int] = set()  # came before our own collectives were over
        self._used: set[int] = set()
        self._is_watching = self._is_holding = False
        self._nodes: list[Any] = []  # a node that nobody holds is dropped, with its hooks
        self._on_nodes = contextlib.ExitStack()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Enter once the library has put its hooks on the parameters."""
        for parameter in self._parameters:
            hooks = hook_tables(parameter)[1] or {}
            for key in hooks.keys() & self._hooks.library_keys:
                hooks[key] = self._unless_held(hooks[key])
        with self._on_nodes:
            self.find_nodes()
            yield

    def find_nodes(self) -> None:
        """Hook each parameter's autograd node. Torch makes a new one when its ``data`` has had another type."""
        self._nodes = [torch.autograd.graph.get_gradient_edge(parameter).node for parameter in self._parameters]
        self._on_nodes.close()
        for position, node in enumerate(self._nodes):
            self._on_nodes.enter_context(node.register_prehook(functools.partial(self._arrive, position)))

    def backward(self, loss: torch.Tensor, library_backward: Callable[[torch.Tensor], Any]) -> None:
        """Call ``library_backward(loss)``, with the gradients in order and the user's hooks held back."""
        self._turn = 0
        self._held, self._early = {}, set()
        self._is_watching = True
        # At the end of autograd's pass, and so before what the library does after it.
        loss.register_hook(lambda _: call_at_end_of_backward(self._release))
        with self._hooks.held():
            library_backward(loss)

    def _unless_held(self, hook: Callable[..., Any]) -> Callable[..., None]:
        """For a library's hook, since torch calls hooks for a gradient that is held back as well."""

        def guarded(*args: Any) -> None:
            if not self._is_holding:
                hook(*args)

        return guarded

    def take_unused(self) -> list[nn.Parameter]:
        """The parameters that have got only made-up zeros since the last call."""
        used, self._used = self._used, set()
        return [parameter for position, parameter in enumerate(self._parameters) if position not in used]

    def _arrive(self, position: int, gradients: tuple[Any, ...]) -> tuple[None] | None:
        self._is_holding = gradients[0] is None
        if not self._is_watching or self._is_holding:
            return None
        self._used.add(position)
        if self._collectives.are_due_in_backward():
            self._early.add(position)
        elif self._turn < len(self._order) and self._order[self._turn] == position:
            self._turn += 1
            return None
        self._held[position] = gradients[0] + self._held[position] if position in self._held else gradients[0]
        self._is_holding = True
        return (None,)

    def _release(self) -> None:
        self._is_watching = False
        if not self._order:
            arrivals = self._collectives.broadcast(sorted(self._held, key=self._early.__contains__), 0)
            self._order = list(dict.fromkeys([*arrivals, *range(len(self._parameters))]))
        for position in self._order[self._turn :]:
            parameter, gradient = self._parameters[position], self._held.pop(position, None)
            with hooks_suspended([parameter]):
                parameter.backward(torch.zeros_like(parameter) if gradient is None else gradient)
