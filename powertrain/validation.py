"""Checks users' values against the type hints of a dataclass."""

from __future__ import annotations

import functools
import math
import numbers
import os
import types
import typing
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from powertrain.errors import ConfigError, suggest
from powertrain.other_trainers import instead_of_setting
from powertrain.paths.folders import as_local, as_local_or_url

T = TypeVar("T")


@dataclass(frozen=True)
class Range:
    """The numbers that a field takes, ends included, and how to say so."""

    low: float
    high: float
    words: str


Count = Annotated[int, Range(1, math.inf, "a whole number from 1")]
Natural = Annotated[int, Range(0, math.inf, "a whole number from 0")]
Positive = Annotated[float, Range(math.ulp(0), math.inf, "a number above 0")]
Seconds = Annotated[float, Range(0, 1e9, "a number of seconds from 0")]
Fraction = Annotated[float, Range(0, 1, "a number from 0 to 1")]
WorldSize = Annotated[int, Range(1, 2**20, f"a whole number from 1 to {2**20:,}")]
Port = Annotated[int, Range(1, 65535, "a port from 1 to 65535")]

_WORDS = {bool: "True or False", int: "a whole number", float: "a number", str: "text", type(None): "None"}


@functools.cache
def field_types(cls: type) -> dict[str, Any]:
    return typing.get_type_hints(cls, include_extras=True)


def check_value(label: str, value: Any, hint: Any, takes_url: bool = False) -> Any:
    """Return ``value``, with NumPy's numbers and file URLs made plain, or raise an error starting with ``label``."""
    if not isinstance(value, bool) and isinstance(value, numbers.Real):
        value = int(value) if isinstance(value, numbers.Integral) else float(value)
    if not _fits(value, hint):
        raise ConfigError(f"{label} must be {_describe(hint)}, not {value!r}.")
    is_path = isinstance(value, (str, os.PathLike)) and os.PathLike in typing.get_args(hint)
    if not is_path:
        return value
    return as_local_or_url(value, label) if takes_url else as_local(value, label)


def check_fields(cls: type, values: Mapping[str, Any], what: str, urls: Collection[str] = ()) -> dict[str, Any]:
    """The checked values for the fields of ``cls``. None means "not set", and is left out. ``urls`` may hold a URL."""
    hints = field_types(cls)
    for name in values:
        if name not in hints:
            raise ConfigError(f"Unknown {what} {name!r}. {instead_of_setting(name) or suggest(name, hints)}".strip())
    return {
        name: check_value(f"The {what} {name!r}", value, hints[name], name in urls)
        for name, value in values.items()
        if value is not None
    }


def _fits(value: Any, hint: Any) -> bool:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return True
    if origin is Annotated:
        return _fits(value, parts[0]) and parts[1].low <= value <= parts[1].high
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, part) for part in parts)
    if origin is Literal:
        return value in parts
    if hint in (int, float):
        return isinstance(value, (int, hint)) and not isinstance(value, bool)
    return isinstance(value, origin or hint)


def _describe(hint: Any) -> str:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return parts[1].words
    if origin in (typing.Union, types.UnionType):
        return " or ".join(_describe(part) for part in parts if part is not type(None))
    if origin is Literal:
        choices = ", ".join(map(repr, parts))
        return f"one of {choices}" if len(parts) > 1 else choices
    return _WORDS.get(hint) or f"a {(origin or hint).__name__}"
