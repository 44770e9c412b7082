"""Finds the part of an object that cannot be pickled, so that an error can name it."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import torch

from powertrain.compat.python import pickled_function_state
from powertrain.distributed.launcher import library_files
from powertrain.distributed.launcher.pickling import autograd_state


def find_unsendable(value: Any, path: str, fails: Callable[[Any], Any], seen: set[int] | None = None) -> str:
    """The path of the innermost part of ``value`` that ``fails`` to pickle. ``path`` names ``value`` itself."""
    seen = set() if seen is None else seen
    seen.add(id(value))
    for step, member in _members(value):
        if id(member) not in seen and fails(member):
            found = find_unsendable(member, step if step[0].isalpha() else path + step, fails, seen)
            if found:
                return found
    # What fails only through an object that is already on the path is not the culprit.
    return "" if any(id(member) in seen and fails(member) for _, member in _members(value)) else path


def _members(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(f"[{key!r}]", item) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return [(f"[{index}]", item) for index, item in enumerate(value[:100])]
    if isinstance(value, types.FunctionType):
        slots = pickled_function_state(value)
        if library_files.library_of(value):
            slots["__globals__"] = {}
        cells = zip(value.__code__.co_freevars, (cell.cell_contents for cell in slots["__closure__"] or ()))
        return [(f"the variable {name}", item) for name, item in (*slots["__globals__"].items(), *cells)]
    if isinstance(value, types.MethodType):
        return [(f"{type(value.__self__).__name__}", value.__self__)]
    if isinstance(value, type):
        return [(f"{value.__name__}.{name}", item) for name, item in vars(value).items() if name[:2] != "__"] + [
            (base.__name__, base) for base in value.__bases__
        ]
    if hasattr(value, "func") and hasattr(value, "args"):  # a partial
        return [(type(item).__name__, item) for item in (value.func, *value.args)]
    attributes = [(f".{name}", item) for name, item in getattr(value, "__dict__", {}).items()]
    if isinstance(value, torch.Tensor):
        attributes += [(f".{name}", item) for name, item in autograd_state(value).items()]
    return [*attributes, (type(value).__name__, type(value))]
