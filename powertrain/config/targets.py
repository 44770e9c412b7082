"""Finds what ``_target_`` entries name, and checks their arguments before anything is built."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import re
import types
import typing
from collections.abc import Callable
from typing import Any

from hydra.utils import get_object

from powertrain.config.read import TOTAL_STEPS, Config
from powertrain.errors import ConfigError, PowertrainError, suggest
from powertrain.validation import check_value

# A name without a dot, as Catalyst's configs have them, is looked for in these.
_HOMES = ("powertrain", "torch.nn", "torch.optim", "torch.optim.lr_scheduler", "torch.utils.data", "powertrain.dl")
_RESERVED = ("_target_", "_partial_", "_args_", "_recursive_", "_convert_", "_mode_")
_PLAIN = (bool, int, float, str)


def _find(config: Config, key: str, name: Any) -> tuple[str, Any]:
    """A target's whole name, and what it names."""
    if not isinstance(name, str) or not name.strip():
        raise config.error(key, f"it is a name such as torch.optim.AdamW, not {name!r}.")
    name = re.sub(r"^catalyst\.(dl|core|runners|callbacks|loggers|engines)(\.\w+)*\.(?=\w+$)", "powertrain.dl.", name)
    if "." not in name:
        homes = [
            importlib.import_module(home)
            for home in sorted(_HOMES, key=lambda h: config.is_catalysts and h != "powertrain.dl")
        ]
        home = next((home for home in homes if name in dir(home)), None)
        if home is None:
            raise config.error(key, f"nothing is named {name!r}. {_nearest(name, homes)}Give its module too.")
        name = f"{home.__name__}.{name}"
    try:
        return name, get_object(name)
    except ImportError as error:
        if isinstance(error.__cause__, PowertrainError):
            raise config.error(key, str(error.__cause__)) from None
        above, _, last = name.rpartition(".")
        while above:
            with contextlib.suppress(ImportError):
                raise config.error(
                    key, f"{above} has no {last!r}. {_nearest(last, [get_object(above)])}{_cause(error, last)}"
                ) from None
            above, _, last = above.rpartition(".")
        raise config.error(
            key, f"{last!r} cannot be imported: {error.__cause__}. Install it, or set search_path."
        ) from None


def _cause(error: ImportError, name: str) -> str:
    return "" if name in str(error.__cause__) else f"({error.__cause__})"


def _nearest(name: str, homes: list[Any]) -> str:
    words = suggest(name, {known for home in homes for known in dir(home) if not known.startswith("_")})
    return words.partition("Known:")[0]


def check_targets(config: Config, key: str, node: Any, supplied: int = 0) -> None:
    """Also rewrites each entry as Hydra spells it. ``supplied`` counts the first arguments that the run will add."""
    if isinstance(node, list):
        for number, member in enumerate(node):
            check_targets(config, f"{key}.{number}", member)
    if not isinstance(node, dict):
        return
    for name in (name for name in node if re.fullmatch(r"_\w+_|_target|target_", str(name)) and name not in _RESERVED):
        raise config.error(f"{key}.{name}", f"this key means nothing here. {suggest(name, _RESERVED)}")
    if "_target_" in node:
        node["_target_"], target = _find(config, f"{key}._target_", node["_target_"])
        if not callable(target):
            raise config.error(f"{key}._target_", f"{node['_target_']} cannot be called. Name a class or a function.")
        if node.pop("_mode_", None) == "partial":
            node["_partial_"] = True
        _check_arguments(config, key, node, target, supplied)
    for name, member in node.items():
        check_targets(config, f"{key}.{name}", member)


def _check_arguments(config: Config, key: str, node: dict[str, Any], target: Callable[..., Any], supplied: int) -> None:
    try:
        parameters = inspect.signature(target.__init__ if _has_generic_new(target) else target).parameters
    except (TypeError, ValueError):  # native code has no signature
        return
    named = {n: p for n, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and n != "self"}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    given = {name: value for name, value in node.items() if name not in _RESERVED}
    for name, value in given.items():
        if name in named:
            _check_type(config, f"{key}.{name}", value, named[name], target)
        elif not takes_any:
            raise config.error(f"{key}.{name}", f"{node['_target_']} takes no such argument. {suggest(name, named)}")
    for name in list(named)[supplied + len(node.get("_args_", ())) :]:
        if name not in given and named[name].default is inspect.Parameter.empty and not node.get("_partial_"):
            slip = next((f" Is that {other!r}?" for other in given if other not in named), "")
            raise config.error(key, f"{node['_target_']} needs the argument {name!r}.{slip}")


def _has_generic_new(target: Any) -> bool:
    return isinstance(target, type) and inspect.isfunction(inspect.getattr_static(target, "__init__", None))


def _check_type(config: Config, key: str, value: Any, parameter: inspect.Parameter, target: Any) -> None:
    """Only where a plain value is given for a plain type: hints are often narrower than what a function takes."""
    hint = parameter.annotation
    if isinstance(hint, str):
        with contextlib.suppress(Exception):
            hint = typing.get_type_hints(getattr(target, "__init__" * isinstance(target, type), target))[parameter.name]
    if hint is parameter.empty:
        hint = float if type(parameter.default) is float else bool if type(parameter.default) is bool else Any
    kinds = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)
    plain = [kind for kind in kinds if kind in _PLAIN]
    others = [kind for kind in kinds if kind not in (*_PLAIN, type(None))]
    may_be_text = any(getattr(kind, "__name__", "") not in ("Tensor", "tuple", "Tuple", "list") for kind in others)
    if not plain or may_be_text or not isinstance(value, _PLAIN) or value == TOTAL_STEPS:
        return
    faults = []
    for kind in plain:
        try:
            check_value("it", bool(value) if kind is bool and value in (0, 1) else value, kind)
            return
        except ConfigError as error:
            faults.append(str(error))
    raise config.error(key, faults[0] + (" Put it in quotes." if plain == [str] else ""))
