"""Finds what a script has changed in the Python modules that it has imported, and repeats that in a worker.

A worker imports its modules afresh, so it lacks the global variables that the script has set, the functions that it has
patched and the classes that it has registered. So the first worker sends a baseline of its modules, the caller
compares its own with that, and every worker applies the differences.

Of the user's own modules every difference is sent. A library also holds caches and the state of its process, so of a
library only registrations, patches and switches are sent.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import functools
import importlib
import re
import sys
import types
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from powertrain.compat.python import is_being_imported
from powertrain.distributed.launcher import library_files, module_snapshot
from powertrain.distributed.launcher.introspection import (
    SCALARS,
    Step,
    attributes,
    code_in,
    defining_module,
    get_member,
    has_type,
    items,
    top_package,
    unwrapped,
)
from powertrain.distributed.launcher.module_snapshot import GLOBAL_HOOKS, Baseline, Fingerprints, Kind, Snapshot

_SETTER = re.compile(r"(set|enable|disable|use)_")
_LAUNCH_VARIABLE = re.compile(r"\b(LOCAL_)?(RANK|WORLD_SIZE)'")
_MISSING = object()


class Change(NamedTuple):
    """An assignment of ``value`` to what ``path`` leads to from ``module``."""

    module: str
    path: tuple[Step, ...]
    value: Any
    is_shared: bool = False  # the job holds the value too, so it has to keep its identity

    @property
    def name(self) -> str:
        return self.module + "".join(f"[{key!r}]" if is_item else f".{key}" for is_item, key in self.path)


class Comparison:
    """In the caller. It takes its snapshots when it is built, while the workers are still starting."""

    def __init__(self, kinds: Mapping[str, Kind], sent: Mapping[int, Any]) -> None:
        self._kinds = kinds
        self._sent = sent  # the job's objects, by id
        self._snapshots = module_snapshot.take_snapshots(kinds)
        self._class_names = _names_of(
            obj for obj in sent.values() if has_type(obj, type) and issubclass(obj, nn.Module)
        )
        self._baseline = Baseline({}, set())
        self._seen: set[tuple[int, bool]] = set()  # one registry may be reachable under many names

    def changes(self, baseline: Baseline) -> list[Change]:
        """What a worker with this baseline has to apply."""
        self._baseline = baseline
        changes: list[Change] = []
        for name, snapshot in self._snapshots.items():
            if self._kinds[name] != "user" or (name in baseline.modules and name not in baseline.preloaded):
                changes += self._compare(name, (), sys.modules[name], snapshot, baseline.modules.get(name, {}))
        return changes

    def is_needed(self, change: Change) -> bool:
        """Whether it is a hook, a patch or a registration of the user's, without which the job would run otherwise."""
        is_item, key = change.path[-1]
        if is_item and any(has_type(one, type) and id(one) not in self._sent for one in (key, change.value)):
            return False  # of a class that the job may never use
        is_code = callable(unwrapped(change.value)) or not self.is_in_user_module(change)
        return is_code and any(map(self._is_user_code, code_in(change.value)))

    def is_in_user_module(self, change: Change) -> bool:
        return self._kinds[change.module] == "user"

    def _is_user_code(self, code: Any) -> bool:
        module = defining_module(code) or ""
        if module == "__main__":
            return True
        if module in sys.modules:
            return self._kinds.get(module) == "user" and module not in self._baseline.preloaded
        if has_type(code, type):
            return False
        file = code.__code__.co_filename
        return not file.startswith("<") and not library_files.is_library_file(file)

    def _compare(
        self, module: str, path: tuple[Step, ...], owner: Any, snapshot: Snapshot, baseline: Fingerprints
    ) -> Iterator[Change]:
        has_baseline = module in self._baseline.modules
        if (id(snapshot), has_baseline) in self._seen:
            return
        self._seen.add((id(snapshot), has_baseline))
        is_users = self._kinds[module] == "user"
        for key, (step, value, fingerprint, inner) in snapshot.items():
            before, inner_baseline = baseline.get(key, (None, None))
            is_shared = is_users and id(value) in self._sent and not has_type(value, (type, types.FunctionType))
            if before == fingerprint and inner is None and not is_shared:
                continue
            is_same_container = before == fingerprint and inner_baseline is not None
            is_searched = not has_baseline and not step.is_item  # without a baseline, only for the user's code
            if inner is not None and not is_shared and (is_same_container or is_searched):
                yield from self._compare(module, (*path, step), value, inner, inner_baseline or {})
                continue
            change = Change(module, (*path, step), value, is_shared)
            if _is_sent_from_user_module(change) if is_users else self._is_sent_from_library(change, owner, before):
                yield change

    def _is_sent_from_library(self, change: Change, owner: Any, before: Any) -> bool:
        """``owner`` holds the value, and ``before`` is its fingerprint in the baseline, if it has one."""
        kind = self._kinds[change.module]
        is_item, key = change.path[-1]
        if is_item:
            return self._is_patch_or_registration(change, before)
        if kind == "torch" and GLOBAL_HOOKS.fullmatch(key):
            return bool(change.value) or change.value is False
        if type(change.value) in SCALARS:
            is_variable = before is not None and kind != "torch" and has_type(owner, (type, types.ModuleType))
            is_switch = is_variable and (not key.startswith("_") or _has_setter(change.module, key))
            return is_switch and not _depends_on_rank(change)
        return callable(unwrapped(change.value)) and self._is_patch_or_registration(change, before)

    def _is_patch_or_registration(self, change: Change, before: Any) -> bool:
        kind = self._kinds[change.module]
        is_item, key = change.path[-1]
        code = [*code_in(key), *code_in(change.value)]
        if any(map(self._is_user_code, code)):
            return all(_can_be_imported(one) for one in code if has_type(one, type))
        if kind == "library" or change.module not in self._baseline.modules:
            return False
        if is_item and type(key) is str and key in self._class_names:
            return True
        if not code or any(library_files.found_by_name(one) is not one for one in code):
            return False
        was_code = isinstance(before, tuple) and before[0] == "code"
        if kind == "torch":  # it patches itself as it goes, and so do the libraries of other engines
            packages = {top_package(defining_module(one)) for one in code}
            return was_code and "torch" not in packages and packages <= self._baseline.modules.keys()
        return is_item or was_code


def _is_sent_from_user_module(change: Change) -> bool:
    value, key = change.value, change.path[-1].key
    is_new_class = has_type(value, type) and (value.__module__, value.__qualname__) == (change.module, key)
    return not is_new_class and not _depends_on_rank(change)


def _names_of(classes: Iterable[type]) -> set[str]:
    """The strings under which a registry may list these classes."""
    return {name for c in classes for name in (str(c), c.__name__, f"{c.__module__}.{c.__qualname__}")}


def _has_setter(module: str, name: str) -> bool:
    """Whether a function such as ``set_x`` or ``enable_x`` uses the module's private variable ``name``."""
    functions = (item for item in attributes(sys.modules[module]).items() if type(item[1]) is types.FunctionType)
    return any(_SETTER.match(key) and name in function.__code__.co_names for key, function in functions)


def _depends_on_rank(change: Change) -> bool:
    return change.path[0].key in _rank_dependent_names(library_files.file_of(change.module))


@functools.cache
def _rank_dependent_names(file: str) -> set[str]:
    """The variables that a module computes from RANK or WORLD_SIZE when it is imported. Each worker keeps its own."""
    found: set[str] = set()
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        for statement in ast.parse(Path(file).read_bytes()).body:
            names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
            is_dependent = _LAUNCH_VARIABLE.search(ast.unparse(statement)) or any(n.id in found for n in names)
            if is_dependent and not isinstance(statement, ast.ClassDef):
                stored = {name.id for name in names if isinstance(name.ctx, ast.Store)}
                found |= {statement.name} if isinstance(statement, ast.FunctionDef) else stored
    return found


def _can_be_imported(code: Any) -> bool:
    """False if its module was loaded by path, or if the import of that module is what has started the training."""
    module = defining_module(code) or ""
    if module == "__main__" or not library_files.is_user_module(module):
        return True
    if is_being_imported(attributes(sys.modules[module]).get("__spec__")):
        return False
    return any(finder.find_spec(top_package(module), None) for finder in sys.meta_path if hasattr(finder, "find_spec"))


def functions_to_send_by_value(change: Change) -> Iterator[types.FunctionType]:
    """The functions in a change that a worker would not find under their names."""
    for code in code_in(change.value):
        has_replaced_its_name = f"{code.__module__}.{code.__qualname__}" == change.name
        if type(code) is types.FunctionType and (has_replaced_its_name or not _can_be_imported(code)):
            yield code


def registrations_of(classes: Collection[type]) -> list[Change]:
    """In a worker: the entries for these classes or their names, in the registries of the modules that define them."""
    names = _names_of(classes)
    found = {}
    for module in {base.__module__ for kind in classes for base in kind.__mro__}:
        if not library_files.file_of(module) or top_package(module) in ("__main__", "torch", *sys.stdlib_module_names):
            continue
        snapshot = module_snapshot.take_snapshots({module: "model library"})[module]
        for path, registry in module_snapshot.containers(snapshot):
            for key, value in items(registry):
                if (type(key) is str and key in names) or (has_type(key, type) and key in classes):
                    found[id(registry), key] = Change(module, (*path, Step(True, key)), value)
    return list(found.values())


def apply(changes: Iterable[Change], overwrite: bool = True) -> None:
    """Make the changes in this process. Without ``overwrite``, only where there is no value yet."""
    for module, path, value, is_shared in changes:
        owner: Any = importlib.import_module(module)
        for step in path[:-1]:
            owner = get_member(owner, step, None)
        if owner is None:  # the library has created this registry on demand, and will do so here too
            continue
        held = get_member(owner, path[-1], _MISSING)
        if held is not _MISSING and not overwrite:
            continue
        is_item, key = path[-1]
        if type(held) is type(value) and has_type(held, (list, set, dict, weakref.WeakSet)) and not is_shared:
            if held is not value:  # in place, since other modules may have imported it
                held.clear()
                add_all = held.extend if has_type(held, list) else held.update
                add_all(value)
        elif is_item:
            base = next(kind for kind in (collections.OrderedDict, dict, type(owner)) if has_type(owner, kind))
            base.__setitem__(owner, key, value)
        elif has_type(owner, type):
            type.__setattr__(owner, key, value)
        else:
            vars(owner)[key] = value
