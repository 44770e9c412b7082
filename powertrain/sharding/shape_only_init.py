"""Builds models whose large weights have shapes and addresses, and take no memory."""

from __future__ import annotations

import contextlib
import os
import sys
import weakref
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from powertrain.checkpoints.pages import discard_pages
from powertrain.sharding.lazy_init import LEAST_BYTES


class _Weightless(TorchDispatchMode):
    """Layers allocate with ``torch.empty``, which costs nothing until it is written to. So nothing is written.

    Unlike the meta device, this leaves the data and all other tensors real, and ``from_pretrained`` working.
    """

    def __init__(self) -> None:
        super().__init__()
        self.storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def note(self, module: Any, name: str, parameter: Any) -> None:
        if _is_plain(parameter) and parameter.nbytes >= LEAST_BYTES:
            self.storages.add(storage := parameter.untyped_storage())
            if storage.resizable() and sys.platform == "linux":  # torch.randn has written to it already
                discard_pages(storage.data_ptr(), storage.data_ptr() + storage.nbytes())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = filter(_is_plain, tree_leaves((args, kwargs)))
        if func.is_view or not any(tensor.untyped_storage() in self.storages for tensor in tensors):
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            return func(*args, **kwargs) if torch.Tag.inplace_view in func.tags else kwargs.get("out", args[0])
        try:
            shapes = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
            result = func(*shapes[0], **{**shapes[1], **({"device": "meta"} if "device" in kwargs else {})})
        except (RuntimeError, NotImplementedError):  # its result depends on the values
            return func(*args, **kwargs)
        return tree_map_only(torch.Tensor, self._room, result)

    def _room(self, like: torch.Tensor) -> torch.Tensor:
        if like.nbytes < LEAST_BYTES:
            return torch.zeros_like(like, device="cpu")
        tensor = torch.empty_like(like, device="cpu")
        self.storages.add(tensor.untyped_storage())
        return tensor


def _is_plain(value: Any) -> bool:
    return type(value) in (torch.Tensor, nn.Parameter) and value.is_cpu and value.layout == torch.strided


@contextlib.contextmanager
def weightless() -> Iterator[None]:
    mode = _Weightless()
    noting = nn.modules.module.register_module_parameter_registration_hook(mode.note)
    with mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"), noting, mode:
        yield
