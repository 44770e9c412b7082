"""Another stage's weight within a micro-batch, and whatever is computed from it.

Every stage runs the code between the layers, such as ``x + self.positions.weight``, and most never use the result.
So computing is allowed, and only a real use is an error.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from powertrain.errors import UnsupportedError
from powertrain.sharding.access import operations
from powertrain.sharding.placeholders import LIKE_OTHER, name_of, unguarded

_NUMBERS = {"item", "__float__"}
_READS = {"tolist", "numpy", "equal", "allclose", "is_nonzero", "__array__", "__bool__", "__int__", "__index__"}


class Origin(NamedTuple):
    name: str
    is_counted: Callable[[], bool]  # whether the numbers that this stage logs now are used
    is_weight: bool = True  # or a view of one

    def error(self, use: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self.name} lies on another stage of the pipeline, and {use}. Use it within its layer's forward, or in "
            "on_step_end, where engine.full_parameters() also works; or use --engine=fsdp."
        )


class Absent(torch.Tensor):
    _origin: Origin

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (name, is_setter) = kwargs or {}, name_of(func)
        with unguarded():
            if operations.is_metadata(func, name) or (name in LIKE_OTHER and not isinstance(args[0], Absent)):
                return func(*args, **kwargs)
            absent = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Absent)]
            origin, target = absent[0]._origin, args[0] if is_setter else operations.target_of(name, args, kwargs)
            if name in ("grad", "_grad") and (not is_setter or args[1] is None):
                return None
            if name in _READS or name in operations.OF_MEMORY or (name in _NUMBERS and origin.is_counted()):
                raise origin.error(f"`{name}` needs its values")
            if isinstance(target, nn.Parameter) or (isinstance(target, Absent) and target._origin.is_weight):
                raise origin.error(f"`{name}` would write to it, or from it to a weight")
            result = func(*args, **kwargs)
            for leaf in tree_leaves([result, target]):
                if type(leaf) is torch.Tensor:
                    is_view = any(t._origin.is_weight and operations.shares_memory(leaf, t) for t in absent)
                    leaf.__class__, leaf._origin = Absent, origin._replace(is_weight=is_view)  # type: ignore[attr-defined]
            return result

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Absent({self._origin.name}, shape={tuple(self.shape)}; see engine.full_parameters())"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        raise self._origin.error("cannot be copied here")

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise self._origin.error("cannot be saved here")


def refuse_absent(value: Any, use: str) -> None:
    for leaf in tree_leaves(value):
        if isinstance(leaf, Absent):
            raise leaf._origin.error(use)


class AbsentState(dict[str, Any]):
    """An optimizer's state for such a weight. Code that asks whether there is any may go on without it."""

    def __init__(self, origin: Origin) -> None:
        super().__init__()
        self._origin = origin

    def __missing__(self, key: str) -> Any:
        raise self._origin.error(f"so does its optimizer state {key!r}")

    def get(self, key: str, default: Any = None) -> Any:
        return self[key]
