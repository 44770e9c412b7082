"""Reads a config file and its overrides into plain values."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from powertrain.config import catalyst, limits
from powertrain.config.tree import SECTIONS, TOTAL_STEPS, Config
from powertrain.engine_options import EngineOptions
from powertrain.errors import suggest
from powertrain.other_trainers import instead_of_setting
from powertrain.runners.settings import NAMES
from powertrain.validation import field_types

_KNOWN = (*SECTIONS, *NAMES)


def read_config(file: str, overrides: Sequence[str] = ()) -> Config:
    """Read a config, and put its folder or its ``search_path`` on ``sys.path``.

    Args:
        file: The YAML file, in our layout or in Catalyst's.
        overrides: Such as ``"optimizer.lr=3e-4"``.

    Returns:
        Its sections and settings, in our layout, with every ``${...}`` resolved.
    """
    try:
        return _read(file, overrides)
    except limits.TooLargeError as error:
        raise Config(file, {}).error("", str(error)) from None
    except RecursionError:
        raise Config(file, {}).error("", "its ${...} references go round in a circle, or too deep.") from None


def _read(file: str, overrides: Sequence[str]) -> Config:
    written = Config(file, _load(file))
    try:
        tree = OmegaConf.create(catalyst.rearranged(written) if written.has_catalysts_layout else written.values)
        for override in overrides:
            _override(written, tree, override)
        limits.check_references(OmegaConf.to_container(tree))
        tree.setdefault("total_steps", TOTAL_STEPS)
        values: Any = OmegaConf.to_container(tree, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        key = re.sub(r"\[(\d+)\]", r".\1", str(error.full_key or ""))
        raise written.error(key, _explained(error, key, written.values)) from None
    del values["total_steps"]
    config = Config(file, values)
    _set_variables_aside(config, used=set(re.findall(r"\$\{\s*([\w-]+)", f"{written.values} {overrides}")))
    _extend_path(config)
    return config


def _load(file: str) -> dict[str, Any]:
    blank = Config(file, {})
    try:
        values: Any = OmegaConf.to_container(OmegaConf.load(limits.read_within_limits(file)))
    except limits.TooLargeError:
        raise
    except yaml.reader.ReaderError as error:
        raise blank.error("", f"this is no text in UTF-8 ({error.reason} at {error.position}). Save it so.") from None
    except yaml.YAMLError as error:
        raise blank.error("", f"this is no valid YAML: {' '.join(str(error).split())}") from None
    except (OSError, ValueError, OmegaConfBaseException) as error:
        key = str(getattr(error, "full_key", None) or "")
        raise blank.error(key, f"this cannot be read as a config. {str(error).splitlines()[0]}") from None
    if not isinstance(values, dict) or all(value is None for value in values.values()):
        raise blank.error("", "a config is a mapping, with entries such as model, loaders and optimizer.")
    return values


def _override(config: Config, tree: DictConfig, text: str) -> None:
    key, equals, value = text.partition("=")
    key = key.strip().lstrip("+")
    path = key.split(".")
    if not equals or not all(path):
        raise config.error("", f"an override is KEY=VALUE, such as optimizer.lr=3e-4, not {text!r}.")
    if path[0] == "engine" and len(path) > 1 and not isinstance(tree.get("engine"), DictConfig):
        tree.engine = {"name": tree.get("engine") or "de"}
    # A misspelt argument of a target is found later. Any other misspelt name would silently change nothing.
    node: Any = OmegaConf.to_container(tree)
    for depth, name in enumerate(path):
        known = {*map(str, node), *(_KNOWN if depth == 0 else ())} if isinstance(node, dict) else {name}
        if name not in known and path[0] not in _KNOWN:
            hint = _misplaced(name) if depth == 0 else ""
            raise config.error(key, hint or f"there is no such key to override. {suggest(name, known)}")
        if name not in known and "_target_" not in node and path[depth + 1 :] not in ([], ["_target_"]):
            raise config.error(key, f"there is no {name!r} to override. {suggest(name, known)}")
        node = node.get(name) if isinstance(node, dict) else None
    try:
        limits.Extent(depth=len(path)).check()
        limits.check_yaml(value)
        tree.merge_with_dotlist([f"{key}={value}"])
    except limits.TooLargeError as error:
        raise config.error(path[0], str(error)) from None
    except (yaml.YAMLError, LookupError, TypeError, ValueError) as error:
        raise config.error(key, f"it cannot be set to {value!r}. {str(error).splitlines()[0]}") from None


def _misplaced(name: str) -> str:
    """Advice for a top-level key that is an engine's option or another trainer's setting. Empty for any other."""
    if name in field_types(EngineOptions):
        return f"this is an option of the engine: engine.{name}."
    instead = re.sub(r"engine=pt.get_engine\(NAME, (\w+)=.*\)", r"engine.\1", instead_of_setting(name))
    return instead and f"this is another trainer's setting. {instead}"


def _explained(error: OmegaConfBaseException, key: str, node: Any) -> str:
    message = str(error).splitlines()[0]
    if isinstance(error, MissingMandatoryValue):
        return f"it has no value yet. Give {key}=VALUE after the file."
    if "RecursionError" in message:
        return "its ${...} references go round in a circle, or too deep."
    if not (missing := re.search(r"Interpolation key '(.+)' not found", message)):
        return message
    node = {**node, "total_steps": None}
    for name in missing[1].split("."):
        if isinstance(node, dict) and name not in node:
            return f"${{{missing[1]}}} names nothing. {suggest(name, map(str, node))}"
        node = node[name] if isinstance(node, dict) else None
    return message


def _set_variables_aside(config: Config, used: set[str]) -> None:
    """Leave only sections and settings. The file's own variables join ``hparams``."""
    values = config.values
    variables = {}
    if "defaults" in values:
        raise config.error("defaults", "a config is one file. Merge the others into it, or use overrides.")
    for key in [key for key in values if key not in (*_KNOWN, "run")]:
        value = values.pop(key)
        if key in used:
            variables[key] = value
        elif not str(key).startswith("_"):
            message = f"this is no section or setting, and no ${{{key}}} uses it. {suggest(key, set(_KNOWN))}"
            raise config.error(str(key), _misplaced(key) or message)
    if variables and isinstance(values.get("hparams") or {}, dict):
        values["hparams"] = {**variables, **(values.get("hparams") or {})}


def _extend_path(config: Config) -> None:
    folder = Path(config.file).resolve().parent
    given = config.values.get("search_path") or "."
    paths = [os.fspath((folder / str(path)).resolve()) for path in (given if isinstance(given, list) else [given])]
    config.values["search_path"] = paths
    sys.path[:0] = [*paths, os.getcwd()]
