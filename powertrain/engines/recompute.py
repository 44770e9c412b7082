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
from torch.utils.checkpoint import checkpoint

from powertrain.engines.pretrained import without_caches

_LARGEST_STATE = 2**16  # elements; a larger buffer is a mask or a table, which a forward leaves alone


class Recomputation:
    """It changes the blocks' class for a while, which puts it outside any engine's route, and into DP's replicas."""

    def __init__(
        self, root: nn.Module, blocks: Sequence[nn.Module], around: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        self.root, self.blocks, self.around = root, blocks, around
        self._kinds = {kind: self._subclass(kind) for kind in set(map(type, blocks))}

    def _subclass(self, kind: type[nn.Module]) -> type[nn.Module]:
        def call(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
            plain = functools.partial(kind.__call__, block, **kwargs)
            if not torch.is_grad_enabled() or getattr(block, "gradient_checkpointing", False) is True:
                return plain(*args)
            return checkpoint(plain, *args, use_reentrant=False, context_fn=functools.partial(self._contexts, block))

        members = {"__call__": call, "__module__": kind.__module__}
        return types.new_class(kind.__name__, (kind,), exec_body=lambda namespace: namespace.update(members))

    def _contexts(self, block: nn.Module) -> tuple[Any, Any]:
        """The second run works on copies of the buffers as they were, so BatchNorm counts the piece once."""
        before = {
            part: {
                name: b.clone() for name, b in part._buffers.items() if b is not None and b.numel() <= _LARGEST_STATE
            }
            for part in block.modules()
            if part._buffers
        }
        return contextlib.nullcontext(), _Again(before, self.around)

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

    def __init__(self, buffers: dict[nn.Module, dict[str, torch.Tensor]], around: Callable[[], Any]) -> None:
        self.buffers, self.around = buffers, around

    def __enter__(self) -> None:
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(self.around())
        for part, buffers in self.buffers.items():
            self._undo.enter_context(mock.patch.dict(part._buffers, {name: b.clone() for name, b in buffers.items()}))

    def __exit__(self, *_: Any) -> None:
        self._undo.close()
