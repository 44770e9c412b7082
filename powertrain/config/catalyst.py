"""Reads configs in Catalyst's layout: ``runner`` holds the model, ``run`` lists calls, ``_var_`` names objects."""

from __future__ import annotations

import itertools
from typing import Any

from powertrain.config.limits import Extent
from powertrain.config.tree import SECTIONS, Config, as_bool, walk
from powertrain.errors import suggest
from powertrain.runners.settings import NAMES

_SWITCHES = ("timeit", "check", "overfit", "profile", "cpu", "fp16", "amp", "ddp")


def rearranged(config: Config) -> dict[str, Any]:
    """The values in our layout. Only the switches that are Catalyst's own stay in ``run``."""
    values = dict(config.values)
    calls = values["run"]
    runner = values.get("runner") or {"_target_": "SupervisedRunner"}
    if not isinstance(calls, list) or [isinstance(call, dict) and call.get("_call_") for call in calls] != ["train"]:
        raise config.error("run", "it may list one call, `_call_: train`. Give each stage a file of its own.")
    if not isinstance(runner, dict):
        raise config.error("runner", "it has no _target_. Write `_target_: module.Name`, with its arguments beside it.")
    values.update({key: runner.pop(key) for key in ("model", "engine") if key in runner}, runner=runner)
    values.update({key: calls[0].pop(key) for key in list(calls[0]) if key in (*SECTIONS, *NAMES)})
    defined = {node.pop("_var_"): (key, node) for key, node in list(walk(values)) if _has_var(node) and len(node) > 1}

    node_count = itertools.count(1)

    def replaced(key: str, node: Any) -> Any:
        Extent(values=next(node_count), depth=key.count(".")).check()
        if _has_var(node):
            return _referred(config, key, str(node["_var_"]), defined, replaced)
        if isinstance(node, dict):
            return {name: replaced(f"{key}.{name}", member) for name, member in node.items()}
        return [replaced(f"{key}.{n}", member) for n, member in enumerate(node)] if isinstance(node, list) else node

    # Any other section only holds anchors and variables.
    return {key: replaced(key, node) for key, node in values.items() if key in (*SECTIONS, *NAMES, "run")}


def _has_var(node: Any) -> bool:
    return isinstance(node, dict) and "_var_" in node


def _referred(config: Config, key: str, text: str, defined: dict[str, tuple[str, Any]], replaced: Any) -> Any:
    """What replaces ``_var_: text``: the name of a submodule or an optimizer, or else a copy of the entry."""
    variable, *attributes = text.split(".")
    if variable not in defined:
        raise config.error(f"{key}._var_", f"no entry has `_var_: {variable}`. {suggest(variable, defined)}")
    defined_at, node = defined[variable]
    section, *path = defined_at.split(".")
    if section == "model" and key.startswith("optimizer") and attributes[-1:] == ["parameters"]:
        return ".".join([name for name in path if name != "args"] + attributes[:-1])
    if section == "optimizer" and key.startswith("scheduler") and not attributes:
        return ".".join(path)
    if attributes or section in ("model", "optimizer", "scheduler") or key.startswith(f"{defined_at}."):
        raise config.error(
            f"{key}._var_", f"{text} cannot be handed on here. Build both in a function, and name that as a _target_."
        )
    return replaced(key, node)


def switches(config: Config) -> dict[str, bool]:
    """Those keywords of Catalyst's ``train`` that are on, and are no settings of ours."""
    given = {name: as_bool(value) for name, value in config.values.get("run", [{}])[0].items() if name != "_call_"}
    for name, value in given.items():
        if name in (*SECTIONS, *NAMES):
            raise config.error(f"run.0.{name}", f"an override calls this {name}, without run.0.")
        if name not in _SWITCHES:
            known = {*SECTIONS, *NAMES, *_SWITCHES}
            raise config.error(f"run.0.{name}", f"train takes no such argument. {suggest(name, known)}")
        if not isinstance(value, bool):
            raise config.error(f"run.0.{name}", f"it must be true or false, not {value!r}.")
    return {name: True for name, is_on in given.items() if is_on}


def is_catalysts_runner(kind: type) -> bool:
    """Such a runner starts by ``train``, and its hooks add to the ``_callbacks`` and ``_loggers`` that it keeps."""
    return any((base.__module__, base.__name__) == ("powertrain.dl.runner", "Runner") for base in kind.__mro__)
