"""Lets code that was written for one device run on a model that is spread over several."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from powertrain.compat.dispatch import tree_leaves, tree_map_only

_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__iand__", "__ior__"}
_MEANT_TO_CROSS = {"to", "copy_", "type_as", "backward", "grad"}
_local = threading.local()  # as torch's stack of modes is


@contextlib.contextmanager
def across_devices(devices: list[torch.device]) -> Iterator[None]:
    """Enter ``CrossDeviceMode``, unless all stages are on one device or this thread is in it already."""
    if len(set(devices)) == 1 or getattr(_local, "is_active", False):
        yield
        return
    _local.is_active = True
    try:
        with CrossDeviceMode(devices):
            yield
    finally:
        _local.is_active = False


class CrossDeviceMode(TorchFunctionMode):
    """Moves the operands of an operation to one device, if they are on those of several stages.

    That is the device of the tensor that it writes to, or else of its parameter, or else of the latest stage.
    """

    def __init__(self, devices: list[torch.device]) -> None:
        super().__init__()
        self._stage_of = {device: stage for stage, device in enumerate(devices)}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor) and t.device in self._stage_of]
        if len({tensor.device for tensor in tensors}) > 1 and name not in _MEANT_TO_CROSS:
            is_in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
            fixed = tensors[:1] if is_in_place else [tensor for tensor in tensors if isinstance(tensor, nn.Parameter)]
            target = max((tensor.device for tensor in fixed or tensors), key=self._stage_of.__getitem__)
            args, kwargs = tree_map_only(
                torch.Tensor,
                lambda tensor: tensor.to(target) if tensor.device in self._stage_of else tensor,
                (args, kwargs),
            )
        return func(*args, **kwargs)
