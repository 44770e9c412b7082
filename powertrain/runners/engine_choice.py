"""Builds the engine from what the script and the command line ask for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from powertrain import flags
from powertrain.engine_options import DistributedOptions, EngineOptions
from powertrain.engines.engine import Engine
from powertrain.engines.registry import get_engine
from powertrain.validation import field_types


def choose_engine(scripted: Any, name: str | None = None, **overrides: Any) -> Engine:
    """Flags beat the script, and the arguments beat both."""
    name, options = name or flags.given_settings().get("engine"), {**flags.given_options(), **overrides}
    if not isinstance(scripted, Engine):
        return get_engine(name or scripted, **options)
    if name in (None, scripted.name):
        return scripted.replace(**options) if options else scripted
    return get_engine(name, **{**carried_over(scripted.given_options), **options})


def carried_over(options: Mapping[str, Any]) -> dict[str, Any]:
    """What still holds on another engine. A job on several hosts must not fall apart into one on each."""
    kept = field_types(EngineOptions).keys() - {"precision"}
    if options.get("nnodes") not in (None, 1) or options.get("world_size") not in (None, options.get("nproc")):
        kept = field_types(DistributedOptions).keys() - {"precision", "backend"}
    return {key: value for key, value in options.items() if key in kept}
