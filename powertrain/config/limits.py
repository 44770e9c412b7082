"""How large a config may be. Each limit is checked before the work that it guards against."""

from __future__ import annotations

import io
import os
import re
from typing import Any, NamedTuple

import yaml

from powertrain.config.tree import members
from powertrain.errors import ConfigError

MAX_BYTES = 4 * 2**20
MAX_VALUES = 100_000
MAX_DEPTH = 40


class TooLargeError(ConfigError):
    """Its message is to follow the file's name."""


class Extent(NamedTuple):
    """The size of a value, with all that it refers to written out."""

    values: int = 1
    characters: int = 0
    depth: int = 0

    def holding(self, inner: Extent) -> Extent:
        """This size with ``inner`` added as a member."""
        return Extent(self.values + inner.values, self.characters + inner.characters, max(self.depth, inner.depth + 1))

    def check(self) -> Extent:
        """Raise if it is past a limit."""
        if self.depth > MAX_DEPTH:
            raise TooLargeError(f"it nests deeper than the limit of {MAX_DEPTH} levels. Build that part in a function.")
        if self.values > MAX_VALUES or self.characters > MAX_BYTES:
            raise TooLargeError(
                f"with its aliases and references written out, it is past the limit of {MAX_VALUES:,} keys and values "
                f"or {MAX_BYTES >> 20} MiB. Build that part in a function."
            )
        return self


def read_within_limits(file: str | os.PathLike[str]) -> io.BytesIO:
    """The file's content, checked. It stays bytes, since YAML's reader knows the encoding by the byte-order mark."""
    with open(file, "rb") as source:
        stream = io.BytesIO(source.read(MAX_BYTES + 1))
    stream.name = os.fspath(file)  # for YAML's errors
    if len(stream.getvalue()) > MAX_BYTES:
        raise TooLargeError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB. Keep data in a file of its own.")
    check_yaml(stream)
    stream.seek(0)
    return stream


def check_yaml(text: str | io.BytesIO) -> None:
    """Check the limits on the parser's events, which come without recursion and with aliases not yet expanded."""
    anchored: dict[str, Extent | None] = {}  # None until its end
    anchors: list[str | None] = []
    unfinished = [Extent(0)]
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            anchors.append(event.anchor)
            if event.anchor:
                anchored[event.anchor] = None
            unfinished.append(Extent())
            Extent(depth=len(anchors)).check()
            continue
        if isinstance(event, yaml.AliasEvent):
            anchor, extent = None, anchored.get(str(event.anchor), Extent())
            if extent is None:
                raise TooLargeError(f"the alias *{event.anchor} is within what it names, so it has no end. Remove it.")
        elif isinstance(event, yaml.ScalarEvent):
            anchor, extent = event.anchor, Extent(characters=len(event.value))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, extent = anchors.pop(), unfinished.pop()
        else:
            continue
        if anchor:
            anchored[anchor] = extent
        unfinished[-1] = unfinished[-1].holding(extent.check()) if anchors else Extent(0)
        unfinished[-1].check()


def check_references(root: Any) -> None:
    """Check the limits with each ``${...}`` expanded. A key that is itself computed counts as all it might name."""
    measured: dict[tuple[str, ...], Extent] = {}

    def measure(path: tuple[str, ...], node: Any) -> Extent:
        if path in measured:
            return measured[path]
        measured[path] = Extent()  # a cycle is OmegaConf's to report
        extent = Extent(characters=len(node) if isinstance(node, str) else 0)
        for name, member in members(node):
            extent = extent.holding(measure((*path, str(name)), member)).check()
        for key in _keys_in(node):
            if found := _follow(root, path, key):
                other = measure(*found)
                depth = max(extent.depth, other.depth)
                extent = Extent(extent.values + other.values, extent.characters + other.characters, depth).check()
        measured[path] = extent
        return extent

    measure((), root)


def _keys_in(text: Any) -> list[str]:
    """The keys that a string refers to, as ``${key}`` or as a resolver's first argument, ``${oc.select:key}``."""
    if not isinstance(text, str):
        return []
    return re.findall(r"\$\{\s*(?:[\w.]+\s*:\s*['\"]?)?([\w.\[\]-]+)", text)


def _follow(root: Any, path: tuple[str, ...], key: str) -> tuple[tuple[str, ...], Any] | None:
    """The path and the value that ``key`` names, seen from ``path``. It stops early at another reference."""
    dots = len(key) - len(key.lstrip("."))
    node = root
    followed = []
    for name in [*(path[:-dots] if dots else ()), *re.findall(r"[\w-]+", key)]:
        if isinstance(node, str):
            break
        if isinstance(node, dict) and name in node:
            node = node[name]
        elif isinstance(node, list) and name.isdecimal() and int(name) < len(node):
            node = node[int(name)]
        else:
            return None
        followed.append(name)
    return tuple(followed), node
