"""Keeps FSDP's collectives in the same order on all ranks when a block raises, or a forward computes gradients."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from powertrain.backends.fsdp import torch_internals
from powertrain.backends.fsdp.torch_internals import UnitState
from powertrain.batches import leaves
from powertrain.compat.dispatch import tree_flatten, tree_leaves, tree_unflatten
from powertrain.compat.module_calls import Call
from powertrain.distributed.collectives import GroupCollectives
from powertrain.sharding.block_hooks import Router, Unit


class FSDPRouter(Router):
    """A ``Router`` for units that ``fully_shard`` has been applied to.

    A forward may call ``torch.autograd.grad(create_graph=True)``, as for a gradient penalty. FSDP would take that for
    the step's backward, and free weights that the new graph uses without passing FSDP's hooks. So a block that such a
    call reaches is *pinned*: it stays all-gathered until the real backward has ended.

    Attributes:
        states: Of the root and the blocks.
        pinned: The blocks that this micro-batch has pinned, in order.
        on_pin: Called with each, once it is all-gathered.
        keeps_aliases: A tensor that a block is given twice stays one tensor, where FSDP would make two views of it.
    """

    def __init__(
        self, root: Unit, blocks: list[Unit], collectives: GroupCollectives, lockstep: bool, autocast: Callable[[], Any]
    ) -> None:
        super().__init__(root, blocks, collectives, lockstep, autocast)
        self.states = {unit: UnitState(unit) for unit in (root, *blocks)}
        self.pinned: dict[Unit, None] = {}
        self.on_pin: Callable[[Unit], None] = lambda unit: None
        self._is_in_forward = self._holds_pins = self.keeps_aliases = False
        for index, block in enumerate(blocks):
            if (state := self.states[block]).parameters:
                state.wrap_pre_backward(functools.partial(self._before_backward, index))
                state.wrap_reshard(functools.partial(self._reshard_unless_held, block))
        self.states[root].wrap_end_of_backward(self._end_backward, list(self.states.values()))

    def _call_block(self, block: Any, call: Call, args: Any, kwargs: Any) -> Any:
        """A block that raises still has to run FSDP's post-forward hook, and to join backward as on the other ranks."""
        errors: list[Exception] = []
        call = _with_aliases_of((args, kwargs), call) if self.keeps_aliases else call

        def caught(*args: Any, **kwargs: Any) -> Any:
            torch_internals.pass_on_missing_gradients(leaves([args, kwargs]))
            try:
                return call(*args, **kwargs)
            except Exception as error:
                errors.append(error)
                is_trained = any(parameter.requires_grad for parameter in block.parameters())
                inputs = [t for t in leaves([args, kwargs]) if isinstance(t, torch.Tensor) and t.requires_grad]
                weight = torch.zeros(1, device=self.collectives.device, requires_grad=is_trained)
                return _DummyOutput.apply(weight, *inputs)

        output = super()._call_block(block, caught, args, kwargs)
        if errors:
            raise errors.pop()
        return output

    @contextlib.contextmanager
    def micro_batch(self, is_training: bool) -> Iterator[bool]:
        self.pinned = {}
        self._is_in_forward = self._holds_pins = True
        try:
            with super().micro_batch(is_training) as lockstep:
                yield lockstep
        finally:
            self._is_in_forward = self._holds_pins = False

    def hold_pins(self) -> None:
        """Call this before each backward of a micro-batch, since the one before it has resharded the pinned blocks."""
        self._holds_pins = True
        for block in self.pinned:
            block.unshard()  # type: ignore[operator]

    def is_held(self, unit: Unit) -> bool:
        """Whether the unit has to stay all-gathered, with its gradients unreduced, for now."""
        return self._holds_pins and unit in self.pinned

    def _before_backward(self, index: int, pre_backward: Call, gradient: Any) -> Any:
        if not self._is_in_forward:
            return pre_backward(gradient)
        if self.blocks[index] not in self.pinned:
            if self.lockstep:
                self.collectives.wait_for_turn(self._root_request + 1 + index)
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

    def _reshard_unless_held(self, block: Unit, reshard: Call) -> None:
        if not self.is_held(block):
            reshard()

    def _end_backward(self, final_callback: Call) -> None:
        self._holds_pins = False
        final_callback()


def _with_aliases_of(arguments: Any, call: Call) -> Call:
    """``call``, for arguments of the same structure, of which it makes those one tensor that are one here."""
    first: dict[torch.Tensor, int] = {}
    sources = [
        first.setdefault(leaf, index) if isinstance(leaf, torch.Tensor) and leaf.requires_grad else index
        for index, leaf in enumerate(tree_leaves(arguments))
    ]
    if len(set(sources)) == len(sources):
        return call

    def aliased(*args: Any, **kwargs: Any) -> Any:
        given, structure = tree_flatten((args, kwargs))
        args, kwargs = tree_unflatten([given[source] for source in sources], structure)
        return call(*args, **kwargs)

    return aliased


class _DummyOutput(torch.autograd.Function):
    """A zero through which backward reaches the inputs, without giving them a gradient."""

    @staticmethod
    def forward(ctx: Any, *inputs: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(inputs[0])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)
