"""Builds the engine from what the script and the command line ask for."""

from __future__ import annotations

from typing import Any

from powertrain import flags
from powertrain.engines.base import Engine
from powertrain.engines.options import EngineOptions
from powertrain.engines.registry import get_engine
from powertrain.validation import field_types


def choose_engine(scripted: Any) -> Engine:
    """Flags beat the script. Another ``--engine`` keeps the script's options that any engine takes."""
    name, options = flags.given_settings().get("engine"), flags.given_options()
    if not isinstance(scripted, Engine):
        return get_engine(name or scripted, **options)
    if name in (None, scripted.name):
        return scripted.replace(**options) if options else scripted
    common = field_types(EngineOptions).keys() - {"precision"}
    kept = {key: value for key, value in scripted.given_options.items() if key in common}
    return get_engine(name, **{**kept, **options})
