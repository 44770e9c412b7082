"""Builds a model whose large weights take no memory, so that its size can be measured before a run."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from powertrain.checkpoints.pages import discard_pages
from powertrain.compat.dispatch import TorchDispatchMode, is_mutating, tree_leaves, tree_map_only
from powertrain.sharding.lazy_init import MIN_BYTES, loading_in_this_thread


class _ShapeOnlyMode(TorchDispatchMode):
    """Skips every write to a large weight. Layers allocate with ``torch.empty``, which is free until written to."""

    def __init__(self) -> None:
        super().__init__()
        self.storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def add_parameter(self, module: Any, name: str, parameter: Any) -> None:
        if _is_plain(parameter) and parameter.nbytes >= MIN_BYTES:
            self.storages.add(storage := parameter.untyped_storage())
            if storage.resizable() and sys.platform == "linux":  # torch.randn has written to it already
                discard_pages(storage.data_ptr(), storage.data_ptr() + storage.nbytes())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = filter(_is_plain, tree_leaves((args, kwargs)))
        if func.is_view or not any(tensor.untyped_storage() in self.storages for tensor in tensors):
            return func(*args, **kwargs)
        if is_mutating(func):
            return func(*args, **kwargs) if torch.Tag.inplace_view in func.tags else kwargs.get("out", args[0])
        try:
            meta_args, meta_kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
            if "device" in kwargs:
                meta_kwargs["device"] = "meta"
            result = func(*meta_args, **meta_kwargs)
        except (RuntimeError, NotImplementedError):  # its result depends on the values
            return func(*args, **kwargs)
        return tree_map_only(torch.Tensor, self._uninitialised, result)

    def _uninitialised(self, like: torch.Tensor) -> torch.Tensor:
        if like.nbytes < MIN_BYTES:
            return torch.zeros_like(like, device="cpu")
        tensor = torch.empty_like(like, device="cpu")
        self.storages.add(tensor.untyped_storage())
        return tensor


def _is_plain(value: Any) -> bool:
    return type(value) in (torch.Tensor, nn.Parameter) and value.is_cpu and value.layout == torch.strided


@contextlib.contextmanager
def shape_only_init() -> Iterator[None]:
    """A context in which large weights get shapes and addresses, but no values.

    Unlike the meta device, it leaves the data and all other tensors real, and ``from_pretrained`` working.
    """
    mode = _ShapeOnlyMode()
    hook = nn.modules.module.register_module_parameter_registration_hook(mode.add_parameter)
    with loading_in_this_thread(), hook, mode:
        yield
