"""Hands a library every gradient of a backward pass, in one order on all processes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from powertrain.compute.gradients import hooks_suspended
from powertrain.distributed.collectives import Collectives
from powertrain.sharding.zero.parameter_hooks import ParameterHooks


class GradientOrder:
    """ZeRO 2 fills its buckets as gradients arrive, so a process that skips a layer would mix them up.

    A gradient that comes out of turn is held back until backward ends, and one that never comes is zero.
    The order is that of the first process's first backward, so as a rule nothing waits after that one.
    Those that come before our own collectives are over, as with ``sync_bn``, are held back too, and are last in it.
    """

    def __init__(self, hooks: ParameterHooks, peers: Collectives) -> None:
        self.parameters, self.hooks, self.peers = hooks.parameters, hooks, peers
        self._used: set[int] = set()
        self._is_holding = False
        self._order: list[int] = []
        self._is_watching = False
        self._on_nodes = contextlib.ExitStack()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Enter once the library has put its hooks on the parameters."""
        for parameter in self.parameters:
            hooks = parameter._post_accumulate_grad_hooks or {}
            for key in hooks.keys() & self.hooks.librarys:
                hooks[key] = self._unless_held(hooks[key])
        with self._on_nodes:
            self.find_nodes()
            yield

    def find_nodes(self) -> None:
        """Torch gives a parameter a new node when its ``data`` has had another type."""
        self._nodes = [torch.autograd.graph.get_gradient_edge(parameter).node for parameter in self.parameters]
        self._on_nodes.close()
        for position, node in enumerate(self._nodes):
            self._on_nodes.enter_context(node.register_prehook(functools.partial(self._arrive, position)))

    def backward(self, loss: torch.Tensor, library_backward: Callable[[torch.Tensor], Any]) -> None:
        self._turn = 0
        self._held: dict[int, torch.Tensor] = {}
        self._early: set[int] = set()
        self._is_watching = True
        # At the end of autograd's pass, and so before what the library does after it.
        loss.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(self._release))
        with self.hooks.held():
            library_backward(loss)

    def _unless_held(self, hook: Callable[..., Any]) -> Callable[..., None]:
        """For a library's hook, since torch calls hooks for a gradient that is held back as well."""

        def guarded(*args: Any) -> None:
            if not self._is_holding:
                hook(*args)

        return guarded

    def take_unused(self) -> list[nn.Parameter]:
        """Those that got only made-up zeros since the last call."""
        used, self._used = self._used, set()
        return [parameter for position, parameter in enumerate(self.parameters) if position not in used]

    def _arrive(self, position: int, gradients: tuple[Any, ...]) -> tuple[None] | None:
        self._is_holding = gradients[0] is None
        if not self._is_watching or self._is_holding:
            return None
        self._used.add(position)
        if self.peers.are_due_in_backward():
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
            arrivals = self.peers.all_gather_object(sorted(self._held, key=self._early.__contains__))[0]
            self._order = list(dict.fromkeys([*arrivals, *range(len(self.parameters))]))
        for position in self._order[self._turn :]:
            parameter, gradient = self.parameters[position], self._held.pop(position, None)
            with hooks_suspended([parameter]):
                parameter.backward(torch.zeros_like(parameter) if gradient is None else gradient)
