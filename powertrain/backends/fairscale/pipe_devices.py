"""Lets code that was written for one device run on a model that lies on several."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__iand__", "__ior__"}
_MEANT_TO_CROSS = {"to", "copy_", "type_as", "backward", "grad"}


class FollowWeights(TorchFunctionMode):
    """An operation on tensors of several stages runs where its weight is, or else on the latest of them."""

    def __init__(self, devices: list[torch.device]) -> None:
        super().__init__()
        self.order = {device: stage for stage, device in enumerate(devices)}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor) and t.device in self.order]
        if len({tensor.device for tensor in tensors}) > 1 and name not in _MEANT_TO_CROSS:
            is_in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
            fixed = tensors[:1] if is_in_place else [tensor for tensor in tensors if isinstance(tensor, nn.Parameter)]
            target = max((tensor.device for tensor in fixed or tensors), key=self.order.__getitem__)
            args, kwargs = tree_map_only(
                torch.Tensor,
                lambda tensor: tensor.to(target) if tensor.device in self.order else tensor,
                (args, kwargs),
            )
        return func(*args, **kwargs)
