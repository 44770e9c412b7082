"""Reads a config file and its overrides into plain values."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from powertrain.errors import ConfigError, suggest
from powertrain.runners.settings import NAMES

PARTS = ("loaders", "model", "criterion", "optimizer", "scheduler", "callbacks", "loggers")
SECTIONS = ("runner", "engine", *PARTS, "search_path")
TOTAL_STEPS = "<total_steps>"  # what ${total_steps} stays until the loaders are built


class Config(NamedTuple):
    file: str
    values: dict[str, Any]
    is_catalysts: bool = False

    def error(self, key: str, words: str) -> ConfigError:
        return ConfigError(f"{self.file}, {key}: {words}" if key else f"{self.file}: {words}")


def read_config(file: str, overrides: Sequence[str] = ()) -> Config:
    blank = Config(file, {})
    try:
        with open(file, "rb") as stream:
            tree = OmegaConf.load(stream)
    except yaml.YAMLError as error:
        raise blank.error("", f"this is no valid YAML in UTF-8. {' '.join(str(error).split())}") from None
    except (OSError, OmegaConfBaseException) as error:
        raise blank.error("", f"this cannot be read as a config. {str(error).splitlines()[0]}") from None
    if not isinstance(tree, DictConfig) or not tree:
        raise blank.error("", "a config is a mapping, with entries such as model, loaders and optimizer.")
    referred = _referred_to(tree)
    try:
        for override in overrides:
            _override(blank, tree, override)
        tree.setdefault("total_steps", TOTAL_STEPS)
        values: Any = OmegaConf.to_container(tree, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise blank.error(str(error.full_key or ""), _explained(error, tree)) from None
    is_catalysts = "run" in values
    config = Config(file, _from_catalysts_layout(blank, values) if is_catalysts else values, is_catalysts)
    _sort_out(config, {*referred, *_referred_to(tree), "total_steps"})
    return config


def _referred_to(tree: DictConfig) -> set[str]:
    return set(re.findall(r"\$\{\s*([\w-]+)", str(OmegaConf.to_container(tree))))


def _override(config: Config, tree: DictConfig, text: str) -> None:
    key, equals, value = text.partition("=")
    path = (key := key.strip().lstrip("+")).split(".")
    if not equals or not all(path):
        raise config.error("", f"an override is KEY=VALUE, such as optimizer.lr=3e-4, not {text!r}.")
    if path[0] == "engine" and len(path) > 1 and not isinstance(tree.get("engine"), DictConfig):
        tree.engine = {"name": tree.get("engine") or "de"}
    parent = OmegaConf.select(tree, ".".join(path[:-1]), throw_on_missing=False)
    # Within the sections a wrong name shows later. Among the file's own variables it would change nothing.
    if path[0] not in (*SECTIONS, *NAMES) and isinstance(parent, DictConfig) and path[-1] not in parent.keys():  # noqa: SIM118
        known = [*map(str, parent), *([*SECTIONS, *NAMES] if len(path) == 1 else [])]
        raise config.error(key, f"there is no such key to override. {suggest(path[-1], set(known))}")
    try:
        tree.merge_with_dotlist([f"{key}={value}"])
    except (yaml.YAMLError, LookupError, TypeError, ValueError) as error:
        raise config.error(key, f"it cannot be set to {value!r}. {str(error).splitlines()[0]}") from None


def _explained(error: OmegaConfBaseException, tree: DictConfig) -> str:
    words = str(error).splitlines()[0]
    if missing := re.search(r"Interpolation key '(.+)' not found", words):
        *above, name = missing[1].split(".")
        parent = OmegaConf.select(tree, ".".join(above), throw_on_resolution_failure=False)
        known = map(str, parent if isinstance(parent, DictConfig) else tree)
        return f"${{{missing[1]}}} names nothing. {suggest(name, known)}"
    return (
        f"it has no value yet. Give {error.full_key}=VALUE after the file." if "Missing mandatory" in words else words
    )


def _from_catalysts_layout(config: Config, values: dict[str, Any]) -> dict[str, Any]:
    """There the runner holds the model, and ``run`` lists calls with all else."""
    calls = values.pop("run")
    if not isinstance(calls, list) or [isinstance(c, Mapping) and c.get("_call_") for c in calls] != ["train"]:
        raise config.error("run", "it may list one call, `_call_: train`. Give each stage a file of its own.")
    runner = values.get("runner") or {"_target_": "SupervisedRunner"}
    given = {key: runner.pop(key) for key in ("model", "engine") if key in runner}
    given.update({key: value for key, value in calls[0].items() if key != "_call_"})
    kept = {key: value for key, value in values.items() if key in (*SECTIONS, *NAMES)}
    return _without_variables({**given, **kept, "runner": runner})


def _without_variables(node: Any) -> Any:
    """Catalyst hands on the model's parameters and the optimizer by ``_var_``. Here that goes without saying."""
    if isinstance(node, list):
        return list(map(_without_variables, node))
    if not isinstance(node, dict):
        return node
    implied = {
        key
        for key in ("params", "optimizer", "model")
        if isinstance(node.get(key), dict) and list(node[key]) == ["_var_"]
    }
    return {k: _without_variables(v) for k, v in node.items() if k not in implied and (k != "_var_" or len(node) == 1)}


def _sort_out(config: Config, variables: set[str]) -> None:
    """Leave only sections and settings, and let targets be imported from beside the file."""
    values = config.values
    if "defaults" in values:
        raise config.error("defaults", "a config is one file. Merge the others into it, or use overrides.")
    for key in [key for key in values if key not in (*SECTIONS, *NAMES)]:
        if key not in variables and not str(key).startswith("_"):
            raise config.error(
                str(key),
                f"this is no section or setting, and no ${{{key}}} uses it. {suggest(key, {*SECTIONS, *NAMES})}",
            )
        if key != "total_steps" and not str(key).startswith("_"):
            values["hparams"] = {key: values[key], **(values.get("hparams") or {})}
        del values[key]
    folder, given = Path(config.file).resolve().parent, values.get("search_path") or ["."]
    paths = [os.fspath((folder / str(path)).resolve()) for path in ([given] if isinstance(given, str) else given)]
    values["search_path"] = paths
    sys.path[:0] = [*paths, os.getcwd()]
