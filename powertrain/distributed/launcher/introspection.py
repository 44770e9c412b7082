"""Looks into arbitrary objects without running their code, and fingerprints them.

``isinstance``, ``getattr`` and ``items()`` can make a proxy, a lazy module or a registry import or build things. The
functions here read only what is stored.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import itertools
import re
import sys
import types
import weakref
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from powertrain.compat.compiler import original_function
from powertrain.distributed.launcher import library_files
from powertrain.distributed.launcher.pickling import is_dense

SCALARS = (type(None), bool, int, float, complex, str, bytes, torch.dtype)
WEAK_DICTS = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
MAX_MEMBERS = 2000  # of a container, that are looked at
_SEQUENCES = (list, tuple, set, frozenset, collections.deque, weakref.WeakSet)
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)


class Step(NamedTuple):
    """From an object to one of its members: ``obj[key]`` or ``obj.key``."""

    is_item: bool
    key: Any


def has_type(value: Any, kinds: Any) -> bool:
    """As ``isinstance``, without asking a proxy for its ``__class__``."""
    return issubclass(type(value), kinds)


def top_package(module: Any) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


def attributes(value: Any) -> Mapping[str, Any]:
    with contextlib.suppress(AttributeError, TypeError):
        return vars(value) if has_type(value, type) else object.__getattribute__(value, "__dict__")
    return {}


def items(value: Any) -> list[tuple[Any, Any]]:
    if has_type(value, dict):
        return list(dict.items(value))
    return list(value.items()) if has_type(value, WEAK_DICTS) else []


def members(owner: Any) -> Iterator[tuple[Step, Any]]:
    """Its attributes and items, apart from modules and Python's own bookkeeping."""
    if not has_type(owner, WEAK_DICTS):
        for name, value in list(attributes(owner).items()):
            is_internal = str(name).startswith(("__", "_abc_", "@")) and not has_type(value, types.FunctionType)
            if not is_internal and not has_type(value, types.ModuleType):
                yield Step(False, name), value
    for key, value in items(owner):
        if not has_type(value, types.ModuleType):
            yield Step(True, key), value


def get_member(owner: Any, step: Step, default: Any) -> Any:
    if not step.is_item:
        return attributes(owner).get(step.key, default)
    return dict.get(owner, step.key, default) if has_type(owner, dict) else dict(items(owner)).get(step.key, default)


def unwrapped(value: Any) -> Any:
    """The function behind a method's descriptor, a compiled function or an optimizer's hooked ``step``."""
    if has_type(value, (staticmethod, classmethod)):
        return value.__func__
    if type(value) is types.FunctionType:
        compiled = original_function(value)
        return compiled or (vars(value).get("__wrapped__", value) if "hooked" in vars(value) else value)
    return value.fget if type(value) is property else value


def _parts(value: Any) -> list[Any]:
    if has_type(value, _SEQUENCES):
        return list(itertools.islice(value, MAX_MEMBERS))
    if type(value) is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    if type(value) is types.MethodType:
        return [value.__func__, type(value.__self__)]
    return [part for item in items(value)[:MAX_MEMBERS] for part in item]


def is_record(value: Any) -> bool:
    """Whether it is a namespace, or an object of a user's class, and so is described by its attributes."""
    if has_type(value, (nn.Module, torch.Tensor)):
        return False
    return has_type(value, _NAMESPACES) or library_files.is_user_module(type(value).__module__)


def fingerprint(value: Any, depth: int) -> Any:
    """A small summary that is equal in two processes for values that the same code has made.

    That of a function or a class is a tuple that starts with ``"code"``. Containers are entered ``depth`` levels deep.
    """
    value = unwrapped(value)
    kind = type(value)
    if kind in SCALARS:
        text = hex(value) if kind is int else repr(value)
        return text if len(text) < 80 else zlib.crc32(text.encode(errors="replace"))
    if kind is types.FunctionType:
        return "code", value.__code__.co_filename, value.__qualname__, value.__code__.co_name
    if issubclass(kind, type) or kind is types.BuiltinFunctionType:
        return "code", str(value.__module__), value.__qualname__
    if depth <= 0:
        return kind.__qualname__
    parts = _parts(value)
    if issubclass(kind, torch.Tensor) and is_dense(value) and not (value.is_meta or nn.parameter.is_lazy(value)):
        sample = value.detach().reshape(-1)[:: value.numel() // MAX_MEMBERS + 1]
        parts = [repr(value.shape), value.dtype, value.requires_grad, repr(sample.tolist())]
    elif issubclass(kind, nn.Module):
        parts = [value.training, *value.parameters(), *value.buffers()]
    elif kind is np.ndarray and value.dtype != object:
        parts = [repr(value.shape), value.flat[:: value.size // MAX_MEMBERS + 1].tobytes()]
    elif issubclass(kind, (Path, torch.device, np.generic, range)):
        parts = [repr(value)]
    elif not parts and issubclass(kind, Mapping) and top_package(kind.__module__) not in sys.stdlib_module_names:
        parts = [re.sub(r" at 0x\w+", "", repr(value))]  # a config
    elif not parts and is_record(value):
        parts = [part for step, member in members(value) for part in (step.key, member)]
    summaries = [repr(fingerprint(part, depth - 1)) for part in parts]
    if issubclass(kind, (set, frozenset, weakref.WeakSet)):
        summaries.sort()
    size = len(value) if kind in (list, tuple, set, dict) else 0
    return kind.__qualname__, size, zlib.crc32(repr(summaries).encode(errors="replace"))


def code_in(value: Any, depth: int = 4) -> Iterator[Any]:
    """The functions and classes that a value is, or holds."""
    value = unwrapped(value)
    if has_type(value, (type, types.FunctionType)):
        yield value
        if type(value) is types.FunctionType and depth:
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # it is empty
                    if type(cell.cell_contents) is types.FunctionType:
                        yield from code_in(cell.cell_contents, depth - 1)
    elif type(value) not in SCALARS and not has_type(value, types.ModuleType):
        if library_files.is_user_module(type(value).__module__):
            yield type(value)
        elif depth and not has_type(value, (nn.Module, torch.Tensor)):
            for part in (_parts(value) or list(attributes(value).values()))[:50]:
                yield from code_in(part, depth - 1)


def defining_module(code: Any) -> str | None:
    """Of a function or a class. ``functools.wraps`` changes a function's ``__module__``, and not its globals."""
    return code.__module__ if has_type(code, type) else code.__globals__.get("__name__")
