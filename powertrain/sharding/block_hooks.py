"""Has a sharded model's blocks all-gathered when they are called, also if the ranks call different ones.

A *unit* is a set of parameters that are all-gathered together: one for each block, and a root for the rest. Every rank
has to join a unit's collectives. So in *lockstep* a rank announces each call of a block first, and a rank that is not
making that call runs the unit on a dummy input. Calls that all ranks have made in the last micro-batches need no
announcement (``usual_calls.py``). With the option ``static_blocks``, a micro-batch's end needs none either.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from powertrain.batches import leaves, map_tensors
from powertrain.compat.autograd import is_in_backward, is_in_func_transform
from powertrain.compat.module_calls import Call, routed
from powertrain.compat.tensors import base_of
from powertrain.compute.gradients import outside_inference_mode
from powertrain.distributed.collectives import GroupCollectives
from powertrain.distributed.collectives.usual_calls import UsualCalls
from powertrain.errors import UnsupportedError

# The call of a block is announced as one number: _PER_BLOCK * its index, plus these flags.
_INPUT_NEEDS_GRAD, _GRAD_ENABLED, _PER_BLOCK = 1, 2, 4


def refuse_transforms() -> None:
    """Raise within a transform of ``torch.func``, which cannot pass through a collective."""
    if is_in_func_transform():
        raise UnsupportedError(
            "A transform of torch.func, such as vmap or jacrev, cannot pass through a layer that the ranks share. "
            "Use --engine=ddp."
        )


class Unit(nn.Module):
    """Holds the modules that are all-gathered together. A backend wraps this, so that the user's modules stay plain.

    Attributes:
        is_open: Its forward is running.
        around: Gives a context that is entered while the weights are all-gathered.
    """

    is_open = False
    around: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext

    def __init__(self, *members: nn.Module) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self.is_open = True
        try:
            with self.around():
                output = call(*args, **kwargs)
        finally:
            self.is_open = False
        # FSDP hooks the outputs, and a later in-place change of a view would drop that hook.
        return map_tensors(output, lambda t: t.clone() if t.requires_grad and base_of(t) is not None else t)


class Router:
    """Sends each call of a user's module through the unit that holds its weights.

    Args:
        root: Like the blocks, a ``Unit`` that has ``reshard()``, or anything that acts as one.
        blocks: The first of each one's ``members`` is the user's block.
        collectives: Among the data-parallel ranks.
        lockstep: False for ``static_blocks``.
        autocast: Gives the context for a call of the model outside a micro-batch.

    Attributes:
        is_bypassed: All weights are all-gathered already, so calls go straight to the modules.
    """

    def __init__(
        self, root: Any, blocks: list[Any], collectives: GroupCollectives, lockstep: bool, autocast: Callable[[], Any]
    ) -> None:
        self.root, self.blocks, self.collectives, self.autocast = root, blocks, collectives, autocast
        self._root_request = _PER_BLOCK * len(blocks)
        can_diverge = bool(blocks) and collectives.size > 1
        self.lockstep = lockstep and can_diverge
        self.is_bypassed = False
        self._is_static = not lockstep and can_diverge
        self._is_training = False
        self._expected = {is_training: UsualCalls(self._block_of) for is_training in (False, True)}
        # For static blocks: this micro-batch's calls so far, and the usual ones in training and in evaluation.
        self._calls: list[int] | None = None
        self._usual: dict[bool, list[int]] = {True: [], False: []}
        self._settled: set[bool] = set()

    @contextlib.contextmanager
    def installed(self, module: nn.Module) -> Iterator[None]:
        """A context in which the calls of ``module``, and of each module in it that has parameters, are routed."""
        block_of: dict[nn.Module, int | None] = dict.fromkeys(module.modules())
        for index, block in enumerate(self.blocks):
            block_of.update(dict.fromkeys(block.members[0].modules(), index))
        with contextlib.ExitStack() as stack:
            for layer, number in block_of.items():
                if next(layer.parameters(), None) is not None:
                    stack.enter_context(routed(layer, functools.partial(self._route, number)))
            self.collectives.serve_request = self._serve
            yield

    @contextlib.contextmanager
    def bypassed(self) -> Iterator[None]:
        """A context in which calls go straight to the modules."""
        before = self.is_bypassed
        self.is_bypassed = True
        try:
            yield
        finally:
            self.is_bypassed = before

    @contextlib.contextmanager
    def micro_batch(self, is_training: bool) -> Iterator[bool]:
        """The context of a micro-batch's forward. It gives whether that has to run in lockstep."""
        if not self._is_static:
            with self.collectives.expecting(self._expected[is_training]) if self.lockstep else contextlib.nullcontext():
                yield self.lockstep
            return
        self._is_training = is_training
        self._calls = []
        self.lockstep = is_training not in self._settled
        try:
            yield self.lockstep
            if self._calls != self._usual[is_training][: len(self._calls)]:
                self._usual[is_training] = self._calls
        finally:
            self._calls = None
            self.lockstep = False

    def _block_of(self, request: int) -> int | None:
        return request // _PER_BLOCK if request < self._root_request else None

    def catch_up(self) -> None:
        """With static blocks, make the usual calls that a skipped or failed micro-batch has left out."""
        usual = self._usual[self._is_training]
        if self._calls is not None and not self.lockstep and self._calls == usual[: len(self._calls)]:
            for request in usual[len(self._calls) :]:
                self._serve(request)

    def settle(self, is_training: bool) -> None:
        """A step has run to its end. If it has called any block, static blocks need no more lockstep in this mode."""
        if self._usual[is_training]:
            self._settled.add(is_training)

    def reshard(self) -> None:
        """Free all full weights. A backend keeps some for backward, which never comes after an evaluation."""
        for unit in (self.root, *self.blocks):
            unit.reshard()

    def _route(self, index: int | None, call: Call) -> Call:
        unit = self.root if index is None else self.blocks[index]

        def through_unit(*args: Any, **kwargs: Any) -> Any:
            if unit.is_open or self.is_bypassed:
                return call(*args, **kwargs)
            if torch.is_inference_mode_enabled():
                with outside_inference_mode():
                    return self._route(index, torch.inference_mode()(call))(*args, **kwargs)
            if is_in_backward():  # activation checkpointing is recomputing it
                return call(*args, **kwargs) if index is None else unit(call, *args, **kwargs)
            if index is None or not self.root.is_open:
                self.collectives.wait_for_turn(self._root_request)
                return self._through_root(lambda: through_unit(*args, **kwargs))
            if self.lockstep or self._calls is not None:
                self._announce(index, args, kwargs)
            return self._call_block(unit, call, args, kwargs)

        return through_unit

    def _announce(self, index: int, args: Any, kwargs: Any) -> None:
        refuse_transforms()
        request = _PER_BLOCK * index
        if torch.is_grad_enabled():
            request |= _GRAD_ENABLED
            if any(isinstance(leaf, torch.Tensor) and leaf.requires_grad for leaf in leaves([args, kwargs])):
                request |= _INPUT_NEEDS_GRAD
        if self.lockstep:
            self.collectives.wait_for_turn(request)
        if self._calls is not None:
            self._calls.append(request)

    def _call_block(self, block: Any, call: Call, args: Any, kwargs: Any) -> Any:
        return self._keep_in_backward(block(call, *args, **kwargs))

    def _serve(self, request: int) -> None:
        """Join a unit's collectives, in forward and later in backward, for another rank that is calling it."""
        if torch.is_inference_mode_enabled():
            with outside_inference_mode():
                return self._serve(request)
        if request == self._root_request:
            self._through_root(lambda: None)
            return
        if self._calls is not None:
            self._calls.append(request)
        block, device = self.blocks[request // _PER_BLOCK], self.collectives.device
        is_trained = any(parameter.requires_grad for parameter in block.parameters())
        with torch.set_grad_enabled(bool(request & _GRAD_ENABLED)):
            weight = torch.zeros(1, device=device, requires_grad=is_trained)
            dummy_input = torch.zeros(1, device=device, requires_grad=bool(request & _INPUT_NEEDS_GRAD))
            self._keep_in_backward(block(weight.add, dummy_input))

    def _keep_in_backward(self, output: Any) -> Any:
        """Have backward reach the block even if this rank's loss does not use it, since another rank's may."""
        if (self.lockstep or self._calls is not None) and torch.is_grad_enabled():
            for leaf in leaves(output):
                if isinstance(leaf, torch.Tensor) and leaf.requires_grad:
                    self.collectives.reach_in_backward(leaf)
        return output

    def _through_root(self, run: Callable[[], Any]) -> Any:
        """For a call outside a micro-batch, such as from a callback."""
        collectives = self.collectives
        outer = collectives.in_lockstep, collectives.may_be_absent

        def in_lockstep() -> Any:
            collectives.in_lockstep = self.lockstep
            collectives.may_be_absent = True
            with self.autocast():
                output = run()
            collectives.finish_lockstep()
            return output

        output = self.root(in_lockstep)
        collectives.in_lockstep, collectives.may_be_absent = outer
        collectives.dummy_edges = []
        self.reshard()
        return output
