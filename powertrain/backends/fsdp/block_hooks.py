"""Keeps FSDP's collectives in step when a block raises, or the forward pass itself takes gradients."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.fsdp import fully_shard

from powertrain.batches import leaves
from powertrain.compat.module_calls import Call
from powertrain.sharding.block_hooks import Router, Unit


class FSDPRouter(Router):
    """FSDP takes any backward for the step's own. But the graph that ``torch.autograd.grad(create_graph=True)``
    leaves uses a block's weights past FSDP's hooks, so such a block is pinned: whole until the real backward ends.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        states = {unit: fully_shard.state(unit) for unit in (self.root, *self.blocks)}  # type: ignore[attr-defined]
        self.groups: dict[Unit, Any] = {unit: s._fsdp_param_group for unit, s in states.items() if s._fsdp_param_group}
        self.pinned: dict[Unit, None] = {}
        self.on_pin: Callable[[Unit], None] = lambda unit: None
        self._is_in_forward = self._holds_pins = False
        for index, block in enumerate(self.blocks):
            if block in self.groups:
                state, group = states[block], self.groups[block]
                state._pre_backward = functools.partial(self._before_backward, index, state._pre_backward)
                group.post_backward = functools.partial(self._unless_pinned, block, group.post_backward)
                group.reshard = functools.partial(self._unless_pinned, block, group.reshard)
        root = states[self.root]
        at_the_end = functools.partial(self._end_backward, root._root_post_backward_final_callback)
        for state in states.values():  # whichever is reached first queues its own
            state._root_post_backward_final_callback = at_the_end

    def _call_block(self, block: Any, call: Call, args: Any, kwargs: Any) -> Any:
        """A block that raises still has to leave through FSDP, and to take part in backward as on the other ranks."""
        errors: list[Exception] = []

        def caught(*args: Any, **kwargs: Any) -> Any:
            try:
                return call(*args, **kwargs)
            except Exception as error:
                errors.append(error)
                is_trained = any(parameter.requires_grad for parameter in block.parameters())
                inputs = [t for t in leaves([args, kwargs]) if isinstance(t, torch.Tensor) and t.requires_grad]
                weight = torch.zeros(1, device=self.peers.device, requires_grad=is_trained)
                return _Reaching.apply(weight, *inputs)

        output = super()._call_block(block, caught, args, kwargs)
        if errors:
            raise errors.pop()
        return output

    @contextlib.contextmanager
    def micro_batch(self, is_training: bool) -> Iterator[bool]:
        self.pinned, self._is_in_forward, self._holds_pins = {}, True, True
        try:
            with super().micro_batch(is_training) as lockstep:
                yield lockstep
        finally:
            self._is_in_forward = self._holds_pins = False

    def is_pinned(self, group: Any) -> bool:
        return any(self.groups[block] is group for block in self.pinned)

    def hold_pins(self) -> None:
        """Before each backward of a micro-batch. The one before it has resharded them."""
        self._holds_pins = True
        for block in self.pinned:
            block.unshard()  # type: ignore[operator]

    def _before_backward(self, index: int, pre_backward: Call, gradient: Any) -> Any:
        if not self._is_in_forward:
            return pre_backward(gradient)
        if self.blocks[index] not in self.pinned:
            if self.lockstep:
                self.peers.meet(self._root_request + 1 + index)
            self._pin(self.blocks[index])
        return gradient

    def _serve(self, request: int) -> None:
        if request > self._root_request:
            self._pin(self.blocks[request - self._root_request - 1])
        else:
            super()._serve(request)

    def _pin(self, block: Any) -> None:
        self.pinned[block] = None
        with torch.no_grad():
            block.unshard()
        self.on_pin(block)

    def _unless_pinned(self, block: Unit, call: Call, *args: Any) -> None:
        if not (self._holds_pins and block in self.pinned):
            call(*args)

    def _end_backward(self, final_callback: Call) -> None:
        self._holds_pins = False
        final_callback()


class _Reaching(torch.autograd.Function):
    """A zero that leads backward to its inputs, and brings them no gradient."""

    @staticmethod
    def forward(ctx: Any, *inputs: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(inputs[0])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)
