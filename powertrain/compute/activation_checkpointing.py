"""Activation checkpointing: a block keeps only its inputs, and runs again in backward."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from powertrain.compat.dispatch import tree_flatten, tree_unflatten
from powertrain.compat.modules import is_data_parallel_replica, own_buffers
from powertrain.compat.patching import replaced_items
from powertrain.compat.tensors import version_of
from powertrain.compat.transformers import without_caches

_ALWAYS_COPIED = 2**16  # elements; a larger buffer may be a mask or a table, which no forward changes
_Buffers = dict[tuple[nn.Module, str], torch.Tensor]  # by module and name


class Recomputation:
    """Runs blocks under ``torch.utils.checkpoint``, so that their second run has no side effects.

    It swaps each block's class for a subclass. The checkpoint is then outside any wrapper that a strategy has put on
    the block's call, and DataParallel's replicas have it too.

    Args:
        root: The module that holds the blocks.
        blocks: The modules to checkpoint.
        recompute_context: Gives the context for a block's second run.
    """

    def __init__(
        self, root: nn.Module, blocks: Sequence[nn.Module], recompute_context: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        self.blocks = blocks
        self._root = root
        self._recompute_context = recompute_context
        self._is_constant: dict[tuple[nn.Module, str], bool] = {}  # for each large buffer
        self._subclasses = {kind: self._subclass(kind) for kind in set(map(type, blocks))}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """The context for a training step's micro-batches."""
        with contextlib.ExitStack() as undo:
            undo.enter_context(without_caches(self._root))
            for block in self.blocks:
                undo.callback(setattr, block, "__class__", type(block))
                block.__class__ = self._subclasses.get(type(block)) or self._subclass(type(block))
            yield

    def _subclass(self, kind: type[nn.Module]) -> type[nn.Module]:
        def call(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled() or getattr(block, "gradient_checkpointing", False) is True:
                return kind.__call__(block, *args, **kwargs)
            return self._checkpoint(block, functools.partial(kind.__call__, block), args, kwargs)

        members = {"__call__": call, "__module__": kind.__module__}
        return types.new_class(kind.__name__, (kind,), exec_body=lambda namespace: namespace.update(members))

    def _checkpoint(self, block: nn.Module, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """The second run gets copies of the argument lists and of the buffers, as they were before the first.

        So a block may append to a list that it is given, and BatchNorm counts the micro-batch once.
        """
        leaves, spec = tree_flatten((args, kwargs))
        first_run = [(args, kwargs)]

        def run(*_: torch.Tensor) -> Any:
            run_args, run_kwargs = first_run.pop() if first_run else tree_unflatten(leaves, spec)
            return call(*run_args, **run_kwargs)

        buffers = {(m, name): b for m in block.modules() for name, b in own_buffers(m).items() if b is not None}
        versions = {key: version_of(buffer) for key, buffer in buffers.items()}
        copies = {key: buffer.clone() for key, buffer in buffers.items() if not self._is_constant.get(key)}
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]  # torch finds the devices by them
        contexts = contextlib.nullcontext(), _SecondRun(copies, self._recompute_context)
        output = checkpoint(run, *tensors, use_reentrant=False, context_fn=lambda: contexts)
        for (module, name), buffer in buffers.items():
            if buffer.numel() <= _ALWAYS_COPIED or is_data_parallel_replica(module):  # a replica lasts for one call
                continue
            is_same = own_buffers(module)[name] is buffer and version_of(buffer) == versions[module, name]
            if (module, name) not in self._is_constant:  # compared once, since a write to .data shows in no version
                self._is_constant[module, name] = torch.equal(buffer, copies[module, name])
            self._is_constant[module, name] &= is_same
        return output


class _SecondRun:
    """A class rather than a generator, since each backward through the block enters it again."""

    def __init__(self, buffers: _Buffers, recompute_context: Callable[[], AbstractContextManager[Any]]) -> None:
        self._buffers_before = buffers
        self._recompute_context = recompute_context
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> None:
        self._undo.enter_context(self._recompute_context())
        for (module, name), buffer in self._buffers_before.items():
            self._undo.enter_context(replaced_items(own_buffers(module), {name: buffer.clone()}))

    def __exit__(self, *_: Any) -> None:
        self._undo.close()
