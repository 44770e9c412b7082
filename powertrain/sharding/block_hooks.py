"""Makes a sharded model's units whole whenever a module inside one is called, on whichever processes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from powertrain.batches import leaves, map_tensors
from powertrain.compat.module_calls import Call, routed
from powertrain.compute.gradients import is_in_backward
from powertrain.distributed.collectives import GroupCollectives
from powertrain.errors import UnsupportedError


def refuse_transforms() -> None:
    if torch._C._are_functorch_transforms_active():
        raise UnsupportedError(
            "A transform of torch.func, such as vmap or jacrev, cannot pass through a layer that the ranks share. "
            "Use --engine=ddp."
        )


class Unit(nn.Module):
    """Holds the modules that are gathered together. FSDP wraps this, so the user's stay plain."""

    is_open = False
    around: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext  # entered while the weights are whole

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
        return map_tensors(output, lambda t: t.clone() if t.requires_grad and t._base is not None else t)


class Router:
    """Sends each call of a user's module through the unit that holds its weights."""

    def __init__(
        self, root: Any, blocks: list[Any], peers: GroupCollectives, lockstep: bool, autocast: Callable[[], Any]
    ) -> None:
        self.root, self.blocks, self.peers, self.autocast = root, blocks, peers, autocast
        self._root_request = 4 * len(blocks)
        self.lockstep = lockstep and bool(blocks) and peers.size > 1
        self.is_bypassed = False  # all weights are whole already
        self._is_static = not lockstep and bool(blocks) and peers.size > 1
        self._calls: list[int] | None = None  # with static blocks, the requests of this micro-batch so far
        self._usual: dict[bool, list[int]] = {True: [], False: []}  # in training, and in evaluation
        self._settled: set[bool] = set()
        self._is_training = False

    @contextlib.contextmanager
    def installed(self, module: nn.Module) -> Iterator[None]:
        homes: dict[nn.Module, int | None] = dict.fromkeys(module.modules())
        for index, block in enumerate(self.blocks):
            homes.update(dict.fromkeys(block.members[0].modules(), index))
        with contextlib.ExitStack() as undo:
            for part, home in homes.items():
                if next(part.parameters(), None) is not None:
                    undo.enter_context(routed(part, functools.partial(self._route, home)))
            self.peers.serve = self._serve
            yield

    @contextlib.contextmanager
    def bypassed(self) -> Iterator[None]:
        before, self.is_bypassed = self.is_bypassed, True
        try:
            yield
        finally:
            self.is_bypassed = before

    @contextlib.contextmanager
    def micro_batch(self, is_training: bool) -> Iterator[bool]:
        """Gives whether it runs in lockstep. With static blocks the first ones do, to learn the usual calls."""
        if not self._is_static:
            yield self.lockstep
            return
        self._is_training, self._calls, self.lockstep = is_training, [], is_training not in self._settled
        try:
            yield self.lockstep
            if self._calls != self._usual[is_training][: len(self._calls)]:
                self._usual[is_training] = self._calls
        finally:
            self._calls, self.lockstep = None, False

    def catch_up(self) -> None:
        """With static blocks, go through the calls that a skipped or failed micro-batch has left out."""
        usual = self._usual[self._is_training]
        if self._calls is not None and not self.lockstep and self._calls == usual[: len(self._calls)]:
            for request in usual[len(self._calls) :]:
                self._serve(request)

    def settle(self, is_training: bool) -> None:
        """A step has run to its end, so the usual calls are known, if it has made any."""
        if self._usual[is_training]:
            self._settled.add(is_training)

    def _route(self, index: int | None, call: Call) -> Call:
        unit = self.root if index is None else self.blocks[index]

        def through_unit(*args: Any, **kwargs: Any) -> Any:
            if unit.is_open or self.is_bypassed:
                return call(*args, **kwargs)
            if is_in_backward():  # backward is recomputing a forward
                return call(*args, **kwargs) if index is None else unit(call, *args, **kwargs)
            if index is None or not self.root.is_open:
                self.peers.meet(self._root_request)
                return self._through_root(lambda: through_unit(*args, **kwargs))
            if self.lockstep or self._calls is not None:
                refuse_transforms()
                has_grad = torch.is_grad_enabled()
                inputs = leaves([args, kwargs])
                input_grad = has_grad and any(isinstance(t, torch.Tensor) and t.requires_grad for t in inputs)
                request = 4 * index + 2 * has_grad + input_grad
                if self.lockstep:
                    self.peers.meet(request)
                if self._calls is not None:
                    self._calls.append(request)
            return self._call_block(unit, call, args, kwargs)

        return through_unit

    def _call_block(self, block: Any, call: Call, args: Any, kwargs: Any) -> Any:
        return self._keep_in_backward(block(call, *args, **kwargs))

    def _serve(self, request: int) -> None:
        """Go through a block's collectives, forward and backward, for a process that is calling it."""
        if request == self._root_request:
            self._through_root(lambda: None)
            return
        if self._calls is not None:
            self._calls.append(request)
        block, has_grad, input_grad = self.blocks[request // 4], bool(request & 2), bool(request & 1)
        is_trained = any(parameter.requires_grad for parameter in block.parameters())
        device = self.peers.device
        with torch.set_grad_enabled(has_grad):
            weight = torch.zeros(1, device=device, requires_grad=is_trained)
            self._keep_in_backward(block(weight.add, torch.zeros(1, device=device, requires_grad=input_grad)))

    def _keep_in_backward(self, output: Any) -> Any:
        if (self.lockstep or self._calls is not None) and torch.is_grad_enabled():
            for leaf in leaves(output):
                if isinstance(leaf, torch.Tensor) and leaf.requires_grad:
                    self.peers.reach_in_backward(leaf)
        return output

    def _through_root(self, work: Callable[[], Any]) -> Any:
        """For a call outside a micro-batch, such as from a callback."""
        outer = self.peers.in_lockstep, self.peers.may_be_absent

        def in_lockstep() -> Any:
            self.peers.in_lockstep, self.peers.may_be_absent = self.lockstep, True
            with self.autocast():
                output = work()
            self.peers.finish_lockstep()
            return output

        output = self.root(in_lockstep)
        (self.peers.in_lockstep, self.peers.may_be_absent), self.peers.loose_ends = outer, []
        self.reshard()
        return output

    def reshard(self) -> None:
        """Backends keep weights whole for a backward, which after evaluation never comes."""
        for unit in (self.root, *self.blocks):
            unit.reshard()
