"""Builds the engine from what the script and the command line ask for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from powertrain import flags
from powertrain.engine_options import DistributedOptions, EngineOptions
from powertrain.engines.engine import Engine
from powertrain.engines.registry import get_engine
from powertrain.runners.settings import Setting, given_setting
from powertrain.validation import field_types


class EngineSetting(Setting):
    """Reads as the engine itself, though it may be given as a name."""

    def __get__(self, runner: Any, owner: type | None = None) -> Any:
        if runner is None:
            return self
        state = runner._run_state
        if state.engine is None:
            state.engine = choose_engine(scripted_engine(runner))
        return state.engine

    def __set__(self, runner: Any, value: Any) -> None:
        super().__set__(runner, value)
        runner._run_state.engine = None


def scripted_engine(runner: Any) -> str | Engine:
    """What the script asks for, whatever the flags say."""
    sources = runner._run_state.sources
    is_given = any("engine" in source for source in (sources.pinned, sources.call, sources.assigned))
    return (given_setting(runner, "engine") if is_given else runner.get_engine()) or "de"


def has_built_engine(runner: Any) -> bool:
    """Whether the script has read ``runner.engine``, and so may have derived something from it."""
    return runner._run_state.engine is not None


def choose_engine(scripted: Any, name: str | None = None, **overrides: Any) -> Engine:
    """Flags beat the script, and the arguments beat both."""
    name, options = name or flags.given_settings().get("engine"), {**flags.given_options(), **overrides}
    if not isinstance(scripted, Engine):
        return get_engine(name or scripted, **options)
    if name in (None, scripted.name):
        return scripted.replace(**options) if options else scripted
    return get_engine(name, **{**carried_over(scripted.given_options), **options})


def carried_over(options: Mapping[str, Any]) -> dict[str, Any]:
    """What still holds on another engine. A job on several nodes must not fall apart into one on each."""
    kept = field_types(EngineOptions).keys() - {"precision"}
    if options.get("nnodes") not in (None, 1) or options.get("world_size") not in (None, options.get("nproc")):
        kept = field_types(DistributedOptions).keys() - {"precision", "backend"}
    return {key: value for key, value in options.items() if key in kept}
