"""Finds what ``_target_`` entries name, and checks their arguments before anything is built."""

from __future__ import annotations

import difflib
import importlib
import inspect
import re
import types
import typing
import warnings
from collections.abc import Callable
from typing import Any

import torch

from powertrain.config.tree import TOTAL_STEPS, Config, as_bool, nearest, walk
from powertrain.errors import ConfigError, PowertrainError, suggest
from powertrain.other_trainers import instead_of_setting
from powertrain.runners.runner import Runner
from powertrain.runners.settings import NAMES
from powertrain.validation import check_value

# A name without a dot, as Catalyst's configs have them, is looked for in these.
_MODULES = ("powertrain", "torch.nn", "torch.optim", "torch.optim.lr_scheduler", "torch.utils.data", "powertrain.dl")
_RESERVED = ("_target_", "_partial_", "_args_", "_recursive_", "_convert_", "_mode_")
_PLAIN = (bool, int, float, str)


def check_targets(config: Config, key: str, entry: Any, gets_first_argument: bool = False) -> None:
    """Check every ``_target_`` within an entry, and rewrite the entry in node_key as Hydra spells it.

    Args:
        config: For messages, and for its layout.
        key: The entry's dotted key.
        entry: Its value.
        gets_first_argument: The run will supply the first argument, as an optimizer's parameters.
    """
    for node_key, node in walk(entry, key):
        if not isinstance(node, dict):
            continue
        for name in node:
            if re.fullmatch(r"_\w+_|_+target|target_+", str(name)) and name not in _RESERVED:
                raise config.error(f"{node_key}.{name}", f"this key means nothing here. {suggest(name, _RESERVED)}")
        if "_target_" not in node:
            continue
        node["_target_"], target = find(config, f"{node_key}._target_", node["_target_"])
        mode = node.pop("_mode_", "auto" if config.has_catalysts_layout else None)
        if mode not in (None, "auto", "call", "partial"):
            raise config.error(
                f"{node_key}._mode_", f"it cannot be {mode!r}. {suggest(mode, ['auto', 'call', 'partial'])}"
            )
        if mode == "partial" or (mode and not isinstance(target, type)):
            node.setdefault("_partial_", mode != "call")  # Catalyst calls a class, but passes a function as it is
        _check_arguments(config, node_key, node, target, supplied=int(gets_first_argument and node is entry))


def find(config: Config, key: str, name: Any) -> tuple[str, Any]:
    """Import a target. Returns its fully qualified name and the class or function."""
    if not isinstance(name, str) or not all(part.isidentifier() for part in name.split(".")):
        raise config.error(key, f"it is a name such as torch.optim.AdamW, not {name!r}.")
    name = re.sub(r"^catalyst\.(dl|core|runners|callbacks|loggers|engines)(\.\w+)*\.(?=\w+$)", "catalyst.dl.", name)
    name = re.sub(r"^catalyst\.", "powertrain.", name)
    if "." not in name:
        name = f"{_module_of(config, key, name)}.{name}"
    parts = name.split(".")
    found = None
    for depth, part in enumerate(parts, 1):
        path = ".".join(parts[:depth])
        try:
            found = getattr(found, part) if depth > 1 and hasattr(found, part) else importlib.import_module(path)
        except (ImportError, PowertrainError) as error:
            if getattr(error, "name", None) != path:
                raise config.error(key, f"{path} cannot be imported: {error}") from None
            if depth == 1:
                raise config.error(key, f"there is no module {part!r}. Install it, or set search_path.") from None
            above = ".".join(parts[: depth - 1])
            raise config.error(key, f"{above} has no {part!r}. {nearest(part, _public(found))}") from None
    if not callable(found):
        raise config.error(key, f"{name} cannot be called. Name a class or a function.")
    return name, found


def _public(module: Any) -> list[str]:
    return [name for name in dir(module) if not name.startswith("_")]


def _module_of(config: Config, key: str, name: str) -> str:
    known: set[str] = set()
    for module in ("powertrain.dl", *_MODULES) if config.has_catalysts_layout else _MODULES:
        known.update(_public(importlib.import_module(module)))
        if name in known:
            return module
    raise config.error(key, f"nothing is named {name!r}. {nearest(name, known)}A name of your own needs its module.")


def _check_arguments(config: Config, key: str, node: dict[str, Any], target: Callable[..., Any], supplied: int) -> None:
    # A class's own signature may be that of a __new__ which takes anything.
    has_init = isinstance(target, type) and inspect.isfunction(inspect.getattr_static(target, "__init__"))
    function = inspect.getattr_static(target, "__init__") if has_init else target
    try:
        parameters = list(inspect.signature(function).parameters.values())[has_init:]
    except (TypeError, ValueError):  # native code has no signature
        return
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    for parameter in parameters:
        if parameter.kind is parameter.VAR_POSITIONAL and isinstance(node.get(parameter.name), list):
            node["_args_"] = node.pop(parameter.name)  # Catalyst's spelling
    # A decorator may take more than the function that it wraps, as that of Hugging Face's configs does.
    outer = inspect.signature(function, follow_wrapped=False).parameters.values() if has_init else ()
    takes_any = next((p.name for p in (*parameters, *outer) if p.kind is p.VAR_KEYWORD), None)
    known = set(named)
    if takes_any == "settings" and isinstance(target, type) and issubclass(target, Runner):
        takes_any = None
        known.update(NAMES)
    for name in [name for name in node if name not in _RESERVED]:
        if name in named:
            node[name] = _checked(
                config, f"{key}.{name}", node[name], _hint(function, named[name]), named[name].default
            )
        elif not takes_any and name not in known:
            advice = (instead_of_setting(name) if known >= set(NAMES) else "") or suggest(name, known)
            raise config.error(f"{key}.{name}", f"{node['_target_']} takes no such argument. {advice}")
        elif typos := difflib.get_close_matches(str(name), known - node.keys(), n=1, cutoff=0.85):
            message = f"{node['_target_']} takes any argument, and does not list this one. Did you mean {typos[0]!r}?"
            warnings.warn(str(config.error(f"{key}.{name}", message)), stacklevel=1)
    for name in list(named)[supplied + len(node.get("_args_") or ()) :]:
        is_missing = name not in node and named[name].default is inspect.Parameter.empty
        if is_missing and (supplied or not node.get("_partial_")):
            raise config.error(key, f"{node['_target_']} needs the argument {name!r}.")


def _hint(function: Any, parameter: inspect.Parameter) -> Any:
    """One parameter's type. It is resolved alone, since another's may name what only a type checker imports."""
    holder = types.SimpleNamespace(__annotations__={"it": parameter.annotation})
    try:
        return typing.get_type_hints(holder, getattr(inspect.unwrap(function), "__globals__", {}))["it"]
    except Exception:
        return Any


def _checked(config: Config, key: str, value: Any, hint: Any, default: Any) -> Any:
    """Check a scalar against a scalar type hint. Nothing else is checked: hints are often too narrow."""
    if hint is inspect.Parameter.empty:
        hint = type(default) if type(default) in (bool, float) else Any
    kinds = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)
    plain = [kind for kind in kinds if kind in _PLAIN]
    is_open = any((typing.get_origin(k) or k) not in (*_PLAIN, type(None), torch.Tensor, tuple, list) for k in kinds)
    if not plain or is_open or not isinstance(value, _PLAIN) or value == TOTAL_STEPS or type(value) is type(default):
        return value
    if bool in plain and str not in plain and as_bool(value) in (0, 1):
        return as_bool(value)
    errors = []
    for kind in plain:
        try:
            return check_value("it", value, kind)
        except ConfigError as error:
            errors.append(str(error))
    raise config.error(key, errors[0] + (" Put it in quotes." if plain == [str] else ""))
