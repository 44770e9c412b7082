"""What kind of operation one of torch's functions is, by its name."""

# ruff: noqa: SIM905

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch

from powertrain.sharding.placeholders import METADATA

OF_SHAPE = frozenset(
    """
    __len__ nbytes nelement new new_empty new_full new_ones new_zeros numel rand_like randint_like randn_like shape size
    """.split()
)
_FILLED_LIKE = frozenset("empty_like full_like ones_like zeros_like".split())
NEED_SHAPE = OF_SHAPE | _FILLED_LIKE
OF_MEMORY = frozenset("__dlpack__ _typed_storage data_ptr storage untyped_storage".split())
_VALUE_ATTRIBUTES = frozenset("H T __cuda_array_interface__ _grad data grad imag mH mT real".split())
# They may give the tensor itself.
CONVERSIONS = frozenset("bfloat16 bool contiguous cpu cuda double float half int long to type type_as".split())
# They need no values of the tensor that they fill.
OVERWRITING = frozenset("constant_ copy_ fill_ kaiming_uniform_ normal_ uniform_ zero_".split())

_ARITHMETIC = "add sub mul div truediv floordiv mod pow and or xor".split()
_IN_PLACE_OPERATORS = frozenset(f"__i{name}__" for name in _ARITHMETIC)
_OPERATORS = frozenset(
    [f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r", "i")]
    + [f"__{name}__" for name in "abs neg pos invert eq ne lt le gt ge".split()]
)
_UNTAGGED = frozenset("clone constant copy fill masked_fill multiply divide subtract zero".split())
_NOT_ALWAYS = frozenset("equal max min rrelu".split())


@functools.cache
def _is_tagged(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() and name[0] != "_" else None
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()  # type: ignore[union-attr]
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)


def is_elementwise(name: str, args: Any) -> bool:
    if name in _OPERATORS or name in CONVERSIONS or name in _FILLED_LIKE:
        return True
    name = name.removesuffix("_")
    if name in _NOT_ALWAYS or (name == "where" and len(args) == 1):
        return False
    return name in _UNTAGGED or _is_tagged(name)


def is_metadata(func: Any, name: str) -> bool:
    """Of a tensor's attributes, to which each torch adds some, few have its values."""
    is_attribute = getattr(func, "__name__", "") in ("__get__", "__set__")
    return name in METADATA or (is_attribute and name not in _VALUE_ATTRIBUTES)


def target_of(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """The tensor that the call writes to, if any."""
    is_in_place = name.endswith("_") and not name.endswith("__")
    if is_in_place or name in _IN_PLACE_OPERATORS or name == "__setitem__" or kwargs.get("inplace"):
        target = args[0] if args else kwargs.get("tensor")
        return target[0] if isinstance(target, list) else target
    return kwargs.get("out")


def shares_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch._C._is_alias_of(one, other)  # type: ignore[attr-defined]


def each(args: Any, kwargs: dict[str, Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The arguments of a ``_foreach_`` function, with lists of one member each."""

    def member(value: Any, index: int) -> Any:
        return [value[index]] if isinstance(value, (list, tuple)) else value

    for index in range(len(args[0])):
        yield [member(value, index) for value in args], {key: member(value, index) for key, value in kwargs.items()}
