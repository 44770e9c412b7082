"""A config as plain values, and ways to walk them."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

from powertrain.errors import ConfigError, did_you_mean

PARTS = ("loaders", "model", "criterion", "optimizer", "scheduler", "callbacks", "loggers")
SECTIONS = ("runner", "engine", *PARTS, "search_path")
TOTAL_STEPS = "<total_steps>"  # what ${total_steps} stays until the loaders are built


class Config(NamedTuple):
    file: str
    values: dict[str, Any]

    @property
    def has_catalysts_layout(self) -> bool:
        return "run" in self.values

    def error(self, key: str, words: str) -> ConfigError:
        return ConfigError(f"{self.file}, {key}: {words}".strip() if key else f"{self.file}: {words}".strip())


def nearest(name: str, known: Collection[str]) -> str:
    """For where the known names are too many to list."""
    same_letters = [choice for choice in known if choice.lower() == name.lower()]
    if same_letters:
        return f"Did you mean {min(same_letters)!r}? "
    return did_you_mean(name, known)


def members(node: Any) -> Iterable[tuple[Any, Any]]:
    return node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()


def walk(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """A node and all that it holds, each with its dotted key."""
    yield key, node
    for name, member in members(node):
        yield from walk(member, f"{key}.{name}" if key else str(name))


def map_text(node: Any, function: Callable[[str], Any]) -> Any:
    if isinstance(node, dict):
        return {name: map_text(member, function) for name, member in node.items()}
    if isinstance(node, list):
        return [map_text(member, function) for member in node]
    return function(node) if isinstance(node, str) else node


def escaped(node: Any, total_steps: Any) -> Any:
    """Resolved values for OmegaConf to read again, so a ``${`` that is left is plain text."""
    return map_text(node, lambda text: total_steps if text == TOTAL_STEPS else re.sub(r"(\\*)\$\{", r"\1\1\\${", text))


def as_switch(value: Any) -> Any:
    """YAML 1.1 has ``y`` and ``n`` for true and false, and PyYAML leaves them text."""
    return {"y": True, "n": False}.get(value.lower(), value) if isinstance(value, str) else value
