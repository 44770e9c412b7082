"""Marks another stage's weight within a micro-batch, and whatever is computed from it, as having no values here.

Every stage runs the code between the layers, such as ``x + self.positions.weight``, and most never use the result.
So computing with such a tensor is allowed. It is an error once a layer, the loss or Python needs the values.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from powertrain.compat.dispatch import tree_leaves
from powertrain.compat.tensors import GRAD_ATTRIBUTES, is_alias_of
from powertrain.compute.placeholders import LIKE_OTHER, name_of, unguarded
from powertrain.errors import UnsupportedError
from powertrain.sharding.access import operations

_NUMBERS = {"item", "__float__"}
_READS = {"tolist", "numpy", "equal", "allclose", "is_nonzero", "__array__", "__bool__", "__int__", "__index__"}


class Origin(NamedTuple):
    """The weight or buffer that a remote tensor comes from."""

    name: str
    is_counted: Callable[[], bool]  # whether the numbers that this stage logs at the moment are used
    is_weight: bool = True  # or a view of one

    def error(self, use: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self.name} lies on another stage of the pipeline, and {use}. Use it within its layer's forward, or in "
            "on_step_end, where engine.full_parameters() also works; or use --engine=fsdp."
        )


class RemoteTensor(torch.Tensor):
    _origin: Origin

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, is_setter = name_of(func)
        with unguarded():
            if operations.is_metadata(func, name) or (name in LIKE_OTHER and not isinstance(args[0], RemoteTensor)):
                return func(*args, **kwargs)
            remote = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, RemoteTensor)]
            origin = remote[0]._origin
            target = args[0] if is_setter else operations.target_of(name, args, kwargs)
            if name in GRAD_ATTRIBUTES and (not is_setter or args[1] is None):
                return None
            if name in _READS or name in operations.OF_MEMORY or (name in _NUMBERS and origin.is_counted()):
                raise origin.error(f"`{name}` needs its values")
            if isinstance(target, nn.Parameter) or (isinstance(target, RemoteTensor) and target._origin.is_weight):
                raise origin.error(f"`{name}` would write to it, or from it to a weight")
            result = func(*args, **kwargs)
            for leaf in tree_leaves([result, target]):
                if type(leaf) is torch.Tensor:
                    is_view = any(t._origin.is_weight and is_alias_of(leaf, t) for t in remote)
                    leaf.__class__ = RemoteTensor
                    leaf._origin = origin._replace(is_weight=is_view)  # type: ignore[attr-defined]
            return result

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"RemoteTensor({self._origin.name}, shape={tuple(self.shape)}; see engine.full_parameters())"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        raise self._origin.error("cannot be copied here")

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise self._origin.error("cannot be saved here")


def refuse_remote(value: Any, use: str) -> None:
    """Raise if ``value`` contains a remote tensor. ``use`` ends the sentence "It lies on another stage, and ..."."""
    for leaf in tree_leaves(value):
        if isinstance(leaf, RemoteTensor):
            raise leaf._origin.error(use)


class RemoteState(dict[str, Any]):
    """An optimizer's state for another stage's weight. Code that asks whether there is any may go on without it."""

    def __init__(self, origin: Origin) -> None:
        super().__init__()
        self._origin = origin

    def __missing__(self, key: str) -> Any:
        raise self._origin.error(f"so does its optimizer state {key!r}")

    def get(self, key: str, default: Any = None) -> Any:
        return self[key]
