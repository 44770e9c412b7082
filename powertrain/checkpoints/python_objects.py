"""Saves and restores the Python objects that optimizers and schedulers put into their state dicts, without pickle."""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from powertrain.checkpoints.quantized import inner_tensors
from powertrain.errors import CheckpointError

_KIND = "__object__"


def without_objects(state: Any, owner: object) -> Any:
    """``owner``'s state with a dict in place of each function, stateful object, and object of its own library."""
    packages = _packages(owner)
    within = {id(owner)}  # the objects being converted, to cut cycles

    def convert(value: Any) -> Any:
        kind = type(value)
        if isinstance(value, dict):
            return _mapped(value, {key: convert(item) for key, item in value.items()})
        if kind in (list, tuple):
            return kind(map(convert, value))
        if inspect.isroutine(value) or isinstance(value, (type, functools.partial)) or id(value) in within:
            return {_KIND: _name(kind)}
        if hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict"):
            field, content = "state_dict", value.state_dict()
        elif _is_record(kind, packages) and isinstance(value, torch.Tensor):
            field, content = "tensor", _unflatten_arguments(value)
        elif _is_record(kind, packages) and isinstance(value, enum.Enum):
            field, content = "member", value.name
        elif _is_record(kind, packages) and hasattr(value, "__dict__"):
            field, content = "attributes", vars(value)
        else:
            return value
        within.add(id(value))
        converted = {_KIND: _name(kind), field: convert(content)}
        within.remove(id(value))
        return converted

    return convert(state)


def _unflatten_arguments(tensor: Any) -> list[Any]:
    """The arguments of its ``__tensor_unflatten__``."""
    return [inner_tensors(tensor), tensor.__tensor_flatten__()[1], tensor.shape, tensor.stride()]


def is_function(saved: Mapping[Any, Any]) -> bool:
    return saved.keys() == {_KIND}


def with_objects(saved: Any, fresh: Any, owner: object) -> Any:
    """Undo ``without_objects``. Functions and stateful objects are taken from ``fresh``, the state of ``owner`` now."""
    find = functools.cache(functools.partial(_find_class, owner=owner))
    return _restore(saved, fresh, find)


def _restore(saved: Any, fresh: Any, find: Callable[[str], Any]) -> Any:
    if type(saved) in (list, tuple):
        members = dict(enumerate(fresh)) if isinstance(fresh, (list, tuple)) else {}
        return type(saved)(_restore(item, members.get(index), find) for index, item in enumerate(saved))
    if not isinstance(saved, dict):
        return saved
    if _KIND not in saved:
        known = fresh if isinstance(fresh, Mapping) else {}
        return _mapped(saved, {key: _restore(item, known.get(key), find) for key, item in saved.items()})
    if "tensor" in saved:
        return find(saved[_KIND]).__tensor_unflatten__(*_restore(saved["tensor"], None, find))
    if "member" in saved:
        return find(saved[_KIND])[saved["member"]]
    if "attributes" in saved:
        is_same_kind = _name(type(fresh)) == saved[_KIND]
        made = fresh if is_same_kind else object.__new__(find(saved[_KIND]))
        vars(made).update(_restore(saved["attributes"], vars(made), find))
        return made
    if fresh is None:
        raise CheckpointError(
            f"The checkpoint has the state of a {saved[_KIND]}, and this run has none to load it into. "
            "Build it with its optimizer or scheduler."
        )
    if "state_dict" in saved:
        fresh.load_state_dict(_restore(saved["state_dict"], fresh.state_dict(), find))
    return fresh


def _mapped(original: dict[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    """A Counter, as of a scheduler's milestones, stays one."""
    is_same = type(original) is not dict and all(items[key] is original[key] for key in items)
    return original if is_same else items


def _name(kind: type) -> str:
    return f"{kind.__module__.replace('__mp_main__', '__main__')}.{kind.__qualname__}"


def _packages(owner: object) -> set[str]:
    return {_name(kind).partition(".")[0] for kind in type(owner).__mro__} - {"torch", "builtins", "abc", "typing"}


def _is_record(kind: type, packages: set[str]) -> bool:
    """Whether it is a class of these packages that can be rebuilt from its attributes, name or inner tensors."""
    if _name(kind).partition(".")[0] not in packages:
        return False
    if issubclass(kind, torch.Tensor):
        return hasattr(kind, "__tensor_unflatten__")
    return issubclass(kind, enum.Enum) or (kind.__new__ is object.__new__ and not hasattr(kind, "__del__"))


def _find_class(name: str, owner: object) -> type:
    """Nothing is imported: a checkpoint can name only a class that the owner's library has defined already."""
    packages = _packages(owner)
    waiting: list[type] = [object]
    while waiting:
        kind = waiting.pop()
        waiting += type.__subclasses__(kind)
        is_named = kind.__qualname__ in name and isinstance(kind.__module__, str) and _name(kind) == name
        if is_named and _is_record(kind, packages):
            return kind
    raise CheckpointError(
        f"The checkpoint's {type(owner).__name__} holds a {name}, which its library does not define here. "
        "Use the version that the checkpoint was saved with."
    )
