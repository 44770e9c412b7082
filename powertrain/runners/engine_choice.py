"""Builds the engine from what the script and the command line ask for."""

from __future__ import annotations

from typing import Any

from powertrain import flags
from powertrain.engines.base import Engine
from powertrain.engines.options import EngineOptions
from powertrain.engines.registry import get_engine
from powertrain.validation import field_types


def choose_engine(scripted: Any, name: str | None = None, **overrides: Any) -> Engine:
    """Flags beat the script, and the arguments beat both. Another engine keeps the options that any takes."""
    name, options = name or flags.given_settings().get("engine"), {**flags.given_options(), **overrides}
    if not isinstance(scripted, Engine):
        return get_engine(name or scripted, **options)
    if name in (None, scripted.name):
        return scripted.replace(**options) if options else scripted
    common = field_types(EngineOptions).keys() - {"precision"}
    kept = {key: value for key, value in scripted.given_options.items() if key in common}
    return get_engine(name, **{**kept, **options})
