"""A config as a tree of plain dicts and lists, and functions that walk it."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

from powertrain.errors import ConfigError, did_you_mean

PARTS = ("loaders", "model", "criterion", "optimizer", "scheduler", "callbacks", "loggers")
SECTIONS = ("runner", "engine", *PARTS, "search_path")
TOTAL_STEPS = "<total_steps>"  # the placeholder for ${total_steps}, until the loaders are built


class Config(NamedTuple):
    """A file's name, for messages, and its values."""

    file: str
    values: dict[str, Any]

    @property
    def has_catalysts_layout(self) -> bool:
        return "run" in self.values

    def error(self, key: str, message: str) -> ConfigError:
        """An error that names the file and, unless it is empty, the dotted key."""
        where = f"{self.file}, {key}" if key else self.file
        return ConfigError(f"{where}: {message}".strip())


def nearest(name: str, known: Collection[str]) -> str:
    """A "Did you mean" for a misspelt name, or nothing. Unlike ``suggest``, it never lists the known names."""
    same_letters = [choice for choice in known if choice.lower() == name.lower()]
    if same_letters:
        return f"Did you mean {min(same_letters)!r}? "
    return did_you_mean(name, known)


def members(node: Any) -> Iterable[tuple[Any, Any]]:
    """A dict's keys or a list's indexes, each with its value. Anything else has none."""
    if isinstance(node, dict):
        return node.items()
    return enumerate(node) if isinstance(node, list) else ()


def walk(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """A node and all that it holds, each with its dotted key."""
    yield key, node
    for name, member in members(node):
        yield from walk(member, f"{key}.{name}" if key else str(name))


def map_text(node: Any, function: Callable[[str], Any]) -> Any:
    """A copy of the tree, with ``function`` applied to each string."""
    if isinstance(node, dict):
        return {name: map_text(member, function) for name, member in node.items()}
    if isinstance(node, list):
        return [map_text(member, function) for member in node]
    return function(node) if isinstance(node, str) else node


def escaped(node: Any, total_steps: Any) -> Any:
    """Prepare resolved values for OmegaConf to read again: fill in ``total_steps``, and escape each ``${`` left."""
    return map_text(node, lambda text: total_steps if text == TOTAL_STEPS else re.sub(r"(\\*)\$\{", r"\1\1\\${", text))


def as_bool(value: Any) -> Any:
    """YAML 1.1 has ``y`` and ``n`` for true and false, and PyYAML leaves them text."""
    return {"y": True, "n": False}.get(value.lower(), value) if isinstance(value, str) else value
