"""Activation checkpointing: a block keeps only its inputs, and runs again in backward."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint

from powertrain.compat.transformers import without_caches

_ALWAYS_COPIED = 2**16  # elements; a larger buffer may be a mask or a table, which a forward leaves alone


class Recomputation:
    """It changes the blocks' class for a while, which puts it outside any engine's route, and into DP's replicas."""

    def __init__(
        self, root: nn.Module, blocks: Sequence[nn.Module], around: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        self.root, self.blocks, self.around = root, blocks, around
        self._is_constant: dict[tuple[nn.Module, str], bool] = {}
        self._kinds = {kind: self._subclass(kind) for kind in set(map(type, blocks))}

    def _subclass(self, kind: type[nn.Module]) -> type[nn.Module]:
        def call(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled() or getattr(block, "gradient_checkpointing", False) is True:
                return kind.__call__(block, *args, **kwargs)
            return self._checkpoint(block, functools.partial(kind.__call__, block), args, kwargs)

        members = {"__call__": call, "__module__": kind.__module__}
        return types.new_class(kind.__name__, (kind,), exec_body=lambda namespace: namespace.update(members))

    def _checkpoint(self, block: nn.Module, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """The second run gets lists and buffers as they were, and on copies: so BatchNorm counts the micro-batch once."""
        members, layout = tree_flatten((args, kwargs))
        waiting = [(args, kwargs)]

        def run(*_: torch.Tensor) -> Any:
            own, named = waiting.pop() if waiting else tree_unflatten(members, layout)
            return call(*own, **named)

        slots = {(part, name): b for part in block.modules() for name, b in part._buffers.items() if b is not None}
        marks = {slot: buffer._version for slot, buffer in slots.items()}
        before = {slot: buffer.clone() for slot, buffer in slots.items() if not self._is_constant.get(slot)}
        tensors = [member for member in members if isinstance(member, torch.Tensor)]  # torch finds the devices by them
        contexts = contextlib.nullcontext(), _Again(before, self.around)
        output = checkpoint(run, *tensors, use_reentrant=False, context_fn=lambda: contexts)
        for (part, name), buffer in slots.items():
            if buffer.numel() <= _ALWAYS_COPIED or getattr(part, "_is_replica", False):  # DataParallel's last a step
                continue
            is_same = part._buffers[name] is buffer and buffer._version == marks[part, name]
            if (part, name) not in self._is_constant:  # a write to .data shows in no version
                self._is_constant[part, name] = torch.equal(buffer, before[part, name])
            self._is_constant[part, name] &= is_same
        return output

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            undo.enter_context(without_caches(self.root))
            for block in self.blocks:
                undo.callback(setattr, block, "__class__", type(block))
                block.__class__ = self._kinds.get(type(block)) or self._subclass(type(block))
            yield


class _Again:
    """Can be entered once for each backward."""

    def __init__(self, buffers: dict[tuple[nn.Module, str], torch.Tensor], around: Callable[[], Any]) -> None:
        self.buffers, self.around = buffers, around

    def __enter__(self) -> None:
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(self.around())
        for (part, name), buffer in self.buffers.items():
            self._undo.enter_context(mock.patch.dict(part._buffers, {name: buffer.clone()}))

    def __exit__(self, *_: Any) -> None:
        self._undo.close()
