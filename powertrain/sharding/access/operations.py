"""Classifies a torch function by its name: whether it is elementwise, needs only metadata, or writes to a tensor."""

# ruff: noqa: SIM905

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch

from powertrain.compute.placeholders import METADATA

# These need only the full shape.
OF_SHAPE = frozenset(
    """
    __len__ nbytes nelement new new_empty new_full new_ones new_zeros numel rand_like randint_like randn_like shape size
    """.split()
)
_FILLED_LIKE = frozenset("empty_like full_like ones_like zeros_like".split())
NEED_SHAPE = OF_SHAPE | _FILLED_LIKE
# These give out the address of the values.
OF_MEMORY = frozenset("__dlpack__ _typed_storage data_ptr storage untyped_storage".split())
_VALUE_ATTRIBUTES = frozenset("H T __cuda_array_interface__ _grad data grad imag mH mT real".split())
# These may return the tensor itself.
CONVERSIONS = frozenset("bfloat16 bool contiguous cpu cuda double float half int long to type type_as".split())
# These need no values of the tensor that they fill.
OVERWRITING = frozenset("constant_ copy_ fill_ kaiming_uniform_ normal_ uniform_ zero_".split())

_ARITHMETIC = "add sub mul div truediv floordiv mod pow and or xor".split()
_IN_PLACE_OPERATORS = frozenset(f"__i{name}__" for name in _ARITHMETIC)
_OPERATORS = frozenset(
    [f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r", "i")]
    + [f"__{name}__" for name in "abs neg pos invert eq ne lt le gt ge".split()]
)
# Elementwise, though torch has not tagged them as pointwise.
_UNTAGGED = frozenset("clone constant copy fill masked_fill multiply divide subtract zero".split())
# Tagged as pointwise, though some of their overloads reduce or draw random numbers.
_NOT_ALWAYS = frozenset("equal max min rrelu".split())


@functools.cache
def _is_tagged(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() and name[0] != "_" else None
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()  # type: ignore[union-attr]
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)


def is_elementwise(name: str, args: Any) -> bool:
    """Whether the operation gives a shard of its result when it is run on shards."""
    if name in _OPERATORS or name in CONVERSIONS or name in _FILLED_LIKE:
        return True
    name = name.removesuffix("_")
    if name in _NOT_ALWAYS or (name == "where" and len(args) == 1):
        return False
    return name in _UNTAGGED or _is_tagged(name)


def is_metadata(func: Any, name: str) -> bool:
    """Whether it needs no values. An unknown attribute counts as metadata, since each release of torch adds some."""
    is_attribute = getattr(func, "__name__", "") in ("__get__", "__set__")
    return name in METADATA or (is_attribute and name not in _VALUE_ATTRIBUTES)


def target_of(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """The tensor that the call writes to, if any."""
    is_in_place = name.endswith("_") and not name.endswith("__")
    if is_in_place or name in _IN_PLACE_OPERATORS or name == "__setitem__" or kwargs.get("inplace"):
        target = args[0] if args else kwargs.get("tensor")
        return target[0] if isinstance(target, list) else target
    return kwargs.get("out")


def each(args: Any, kwargs: dict[str, Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Split the arguments of a ``_foreach_`` call into those of one call for each tensor."""

    def member(value: Any, index: int) -> Any:
        return [value[index]] if isinstance(value, (list, tuple)) else value

    for index in range(len(args[0])):
        yield [member(value, index) for value in args], {key: member(value, index) for key, value in kwargs.items()}
