"""What a script has changed in the modules that it has imported, which a fresh import would not have.

That is global variables, attributes of classes, entries of tables and patched functions. The first worker takes
fingerprints of them as its own imports have left them, and the caller sends what differs. In the user's own modules
that is everything. A library also holds caches and the state of its process, so of it only registrations, patches and
switches are sent.
"""

from __future__ import annotations

import argparse
import ast
import collections
import contextlib
import functools
import importlib
import itertools
import re
import sys
import types
import weakref
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from powertrain.distributed.launcher import library_files
from powertrain.distributed.launcher.pickling import is_dense

# A "model library" defines modules or optimizers. A "library" is any other that the job refers to.
Kind = Literal["own", "model library", "library", "torch"]
Step = tuple[bool, Any]  # whether it is an item rather than an attribute, and its key
Fingerprints = dict[Any, tuple[Any, "Fingerprints | None"]]

_TORCH_MODULES = re.compile(
    r"torch(\.(nn|optim|distributions|utils\.data|ao\.quantization)(\..*)?|\.(functional|autograd|utils\.(_pytree|checkpoint)))?"
)
_GLOBAL_HOOKS = re.compile(r"_global_\w*hook\w*")
_CACHE = re.compile(r"cache|memo($|[^r])", re.IGNORECASE)
_SETTER = re.compile(r"(set|enable|disable|use)_")
_LAUNCH_VARIABLE = re.compile(r"\b(LOCAL_)?(RANK|WORLD_SIZE)'")
_SCALARS = (type(None), bool, int, float, complex, str, bytes, torch.dtype)
_SEQUENCES = (list, tuple, set, frozenset, collections.deque, weakref.WeakSet)
_WEAK_TABLES = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_DEEPEST = 3  # steps from a module to a table
_LONGEST = 2000  # members of a container that are looked at


class Baseline(NamedTuple):
    modules: dict[str, Fingerprints]
    preloaded: set[str]  # modules that every process imports when it starts


class Change(NamedTuple):
    module: str
    path: tuple[Step, ...]
    value: Any
    is_shared: bool = False  # the job holds the value too

    @property
    def name(self) -> str:
        return self.module + "".join(f"[{key!r}]" if is_item else f".{key}" for is_item, key in self.path)


def _is(value: Any, kinds: Any) -> bool:
    """``isinstance`` would ask a proxy for its ``__class__``, and so wake it."""
    return issubclass(type(value), kinds)


def _package(module: Any) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


def _attributes(value: Any) -> Mapping[str, Any]:
    with contextlib.suppress(AttributeError, TypeError):
        return vars(value) if _is(value, type) else object.__getattribute__(value, "__dict__")
    return {}


def _items(value: Any) -> list[tuple[Any, Any]]:
    """As they are stored, since a registry's own methods may import or translate."""
    return list(dict.items(value)) if _is(value, dict) else list(value.items()) if _is(value, _WEAK_TABLES) else []


def _members(owner: Any) -> Iterator[tuple[Step, Any]]:
    if not _is(owner, _WEAK_TABLES):
        for name, value in list(_attributes(owner).items()):
            is_machinery = str(name).startswith(("__", "_abc_", "@")) and not _is(value, types.FunctionType)
            if not is_machinery and not _is(value, types.ModuleType):
                yield (False, name), value
    yield from (((True, key), value) for key, value in _items(owner) if not _is(value, types.ModuleType))


def _unwrapped(value: Any) -> Any:
    if _is(value, (staticmethod, classmethod)):
        return value.__func__
    if type(value) is types.FunctionType:  # torch wraps an optimizer's step at its first instance
        compiled = vars(value).get("_torchdynamo_orig_callable")
        return compiled or (vars(value).get("__wrapped__", value) if "hooked" in vars(value) else value)
    return value.fget if type(value) is property else value


def _parts(value: Any) -> list[Any]:
    if _is(value, _SEQUENCES):
        return list(itertools.islice(value, _LONGEST))
    if type(value) is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    if type(value) is types.MethodType:
        return [value.__func__, type(value.__self__)]
    return [part for item in _items(value)[:_LONGEST] for part in item]


def _is_own(module: str | None) -> bool:
    file = library_files.file_of(module)
    return module == "__main__" or (file is not None and not library_files.is_library_file(file))


def _is_record(value: Any) -> bool:
    """Whether it is an object of the user's that its attributes describe."""
    return not _is(value, (nn.Module, torch.Tensor)) and (_is(value, _NAMESPACES) or _is_own(type(value).__module__))


def _fingerprint(value: Any, depth: int) -> Any:
    """The same in two processes for values that the same code has made."""
    value = _unwrapped(value)
    kind = type(value)
    if kind in _SCALARS:
        text = hex(value) if kind is int else repr(value)
        return text if len(text) < 80 else zlib.crc32(text.encode(errors="replace"))
    if kind is types.FunctionType:
        return "code", value.__code__.co_filename, value.__qualname__, value.__code__.co_name
    if issubclass(kind, type) or kind is types.BuiltinFunctionType:
        return "code", str(value.__module__), value.__qualname__
    if depth <= 0:
        return kind.__qualname__
    parts = _parts(value)
    if issubclass(kind, torch.Tensor) and is_dense(value) and not (value.is_meta or nn.parameter.is_lazy(value)):
        sample = value.detach().reshape(-1)[:: value.numel() // _LONGEST + 1]
        parts = [repr(value.shape), value.dtype, value.requires_grad, repr(sample.tolist())]
    elif issubclass(kind, nn.Module):
        parts = [value.training, *value.parameters(), *value.buffers()]
    elif kind is np.ndarray and value.dtype != object:
        parts = [repr(value.shape), value.flat[:: value.size // _LONGEST + 1].tobytes()]
    elif issubclass(kind, (Path, torch.device, np.generic, range)):
        parts = [repr(value)]
    elif not parts and issubclass(kind, Mapping) and _package(kind.__module__) not in sys.stdlib_module_names:
        parts = [re.sub(r" at 0x\w+", "", repr(value))]  # a config
    elif not parts and _is_record(value):
        parts = [part for (_, name), member in _members(value) for part in (name, member)]
    marks = [repr(_fingerprint(part, depth - 1)) for part in parts]
    if issubclass(kind, (set, frozenset, weakref.WeakSet)):
        marks.sort()
    size = len(value) if kind in (list, tuple, set, dict) else 0
    return kind.__qualname__, size, zlib.crc32(repr(marks).encode(errors="replace"))


def _code_in(value: Any, depth: int = 4) -> Iterator[Any]:
    """The functions and classes that a value is, or holds."""
    value = _unwrapped(value)
    if _is(value, (type, types.FunctionType)):
        yield value
        for cell in (value.__closure__ or ()) if type(value) is types.FunctionType and depth else ():
            with contextlib.suppress(ValueError):  # it is empty
                if type(cell.cell_contents) is types.FunctionType:
                    yield from _code_in(cell.cell_contents, depth - 1)
    elif type(value) not in _SCALARS and not _is(value, types.ModuleType):
        if _is_own(type(value).__module__):
            yield type(value)
        elif depth and not _is(value, (nn.Module, torch.Tensor)):
            for part in (_parts(value) or list(_attributes(value).values()))[:50]:
                yield from _code_in(part, depth - 1)


def _home(code: Any) -> str | None:
    return code.__module__ if _is(code, type) else code.__globals__.get("__name__")


class _Slot(NamedTuple):
    step: Step
    value: Any
    fingerprint: Any
    inner: Slots | None


Slots = dict[Any, _Slot]  # under keys that are the same in every process


def _has_slots(module: str, kind: Kind, step: Step, value: Any) -> bool:
    """Whether a value is compared member by member."""
    if type(step[1]) is not str:
        return False
    if _is(value, type):
        return library_files.is_python_class(value) and value.__module__ == module and not step[0]
    if kind == "library" or (kind != "own" and (_CACHE.search(step[1]) or _GLOBAL_HOOKS.fullmatch(step[1]))):
        return False
    if _is(value, dict) or (kind == "own" and _is(value, _WEAK_TABLES)):
        return len(_items(value)) <= _LONGEST
    if kind == "own":
        return _is_record(value) or type(value).__name__.endswith("Registry")
    return _package(type(value).__module__) == _package(module) and not _is(value, (nn.Module, torch.Tensor))


def _slots(module: str, kind: Kind, owner: Any, known: dict[Any, Slots], depth: int = 0) -> Slots:
    """``known`` spares a second look at a table that has many names."""
    if (id(owner), kind, depth) in known:
        return known[id(owner), kind, depth]
    slots: Slots = {}
    repeats: collections.Counter[str] = collections.Counter()
    for step, value in _members(owner):
        is_open = depth < _DEEPEST and _has_slots(module, kind, step, value)
        is_deep = kind == "own" or (kind == "torch" and _GLOBAL_HOOKS.fullmatch(str(step[1])))
        fingerprint = _fingerprint(value, 0 if is_open else 4 if is_deep else int(step[0]))
        key: Any = step
        if type(step[1]) is not str:
            repeats[key := repr(_fingerprint(step[1], 2))] += 1
            key = key, repeats[key]
        inner = _slots(module, kind, value, known, depth + 1) if is_open else None
        slots[key] = _Slot(step, value, fingerprint, inner)
    known[id(owner), kind, depth] = slots
    return slots


def _read(kinds: Mapping[str, Kind]) -> dict[str, Slots]:
    known: dict[Any, Slots] = {}
    return {name: _slots(name, kind, sys.modules[name], known) for name, kind in kinds.items() if name in sys.modules}


def take_baseline(kinds: Mapping[str, Kind], preloaded: Collection[str]) -> Baseline:
    """In a worker, once it has imported what the job needs."""
    known: dict[int, Fingerprints] = {}

    def fingerprints(slots: Slots) -> Fingerprints:
        if id(slots) not in known:
            known[id(slots)] = {
                key: (slot.fingerprint, None if slot.inner is None else fingerprints(slot.inner))
                for key, slot in slots.items()
            }
        return known[id(slots)]

    return Baseline({name: fingerprints(slots) for name, slots in _read(kinds).items()}, set(preloaded))


def _subclasses(kind: type) -> set[type]:
    found: set[type] = set()
    waiting = [kind]
    while waiting:
        new: set[type] = set(type.__subclasses__(waiting.pop())) - found
        found |= new
        waiting += new
    return found


def _package_of(value: Any) -> str:
    if _is(value, types.ModuleType):
        return _package(_attributes(value).get("__name__"))
    return _package((value if _is(value, (type, types.FunctionType)) else type(value)).__module__)


def modules_to_compare(sent: Iterable[Any]) -> dict[str, Kind]:
    """In the caller: the modules on which a job that holds ``sent`` may depend."""
    names = [
        name for name in list(sys.modules) if library_files.file_of(name) and name not in ("__main__", "__mp_main__")
    ]
    kinds: dict[str, Kind] = {name: "own" for name in names if _is_own(name) and _package(name) != "torch"}
    used = itertools.chain(sent, *(list(_attributes(sys.modules[name]).values()) for name in kinds))
    libraries: dict[str, Kind] = dict.fromkeys(map(_package_of, used), "library")
    for subclass in _subclasses(nn.Module) | _subclasses(Optimizer):
        libraries[_package(subclass.__module__)] = "model library"
    for package in ("torch", "powertrain", *sys.stdlib_module_names):
        libraries.pop(package, None)
    for name in names:
        if _TORCH_MODULES.fullmatch(name):
            kinds[name] = "torch"
        elif _package(name) in libraries:
            kinds.setdefault(name, libraries[_package(name)])
    return kinds


def _names_of(classes: Iterable[type]) -> set[str]:
    return {name for c in classes for name in (str(c), c.__name__, f"{c.__module__}.{c.__qualname__}")}


@functools.cache
def _rank_dependent(file: str) -> set[str]:
    """The variables that a module computes from its process's place in the job, when it is imported."""
    found: set[str] = set()
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        for statement in ast.parse(Path(file).read_bytes()).body:
            names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
            is_dependent = _LAUNCH_VARIABLE.search(ast.unparse(statement)) or any(n.id in found for n in names)
            if is_dependent and not isinstance(statement, ast.ClassDef):
                stored = {name.id for name in names if isinstance(name.ctx, ast.Store)}
                found |= {statement.name} if isinstance(statement, ast.FunctionDef) else stored
    return found


class Comparison:
    """In the caller. It reads the modules when it is built, while the workers are still starting."""

    def __init__(self, kinds: Mapping[str, Kind], sent: Mapping[int, Any]) -> None:
        self._kinds, self._sent = kinds, sent
        self._slots = _read(kinds)
        self._class_names = _names_of(obj for obj in sent.values() if _is(obj, type) and issubclass(obj, nn.Module))

    def changes(self, baseline: Baseline) -> list[Change]:
        self._baseline = baseline
        self._own = {name for name, kind in self._kinds.items() if kind == "own"} - baseline.preloaded
        self._seen: set[tuple[int, bool]] = set()  # a table has many names
        changes: list[Change] = []
        for name, slots in self._slots.items():
            if self._kinds[name] != "own" or (name in baseline.modules and name not in baseline.preloaded):
                changes += self._compare(name, (), sys.modules[name], slots, baseline.modules.get(name, {}))
        return changes

    def is_users(self, code: Any) -> bool:
        home = _home(code)
        if home == "__main__" or home in sys.modules:
            return home == "__main__" or home in self._own
        file = "<" if _is(code, type) else code.__code__.co_filename
        return not file.startswith("<") and not library_files.is_library_file(file)

    def is_needed(self, change: Change) -> bool:
        """Whether it is a hook, a patch or a registration of the user's, without which the job would do otherwise."""
        is_item, key = change.path[-1]
        if is_item and any(_is(one, type) and id(one) not in self._sent for one in (key, change.value)):
            return False  # of a class that the job may never use
        is_code = callable(_unwrapped(change.value)) or self._kinds[change.module] != "own"
        return is_code and any(map(self.is_users, _code_in(change.value)))

    def is_users_data(self, change: Change) -> bool:
        return self._kinds[change.module] == "own"

    def _compare(
        self, module: str, path: tuple[Step, ...], owner: Any, slots: Slots, fresh: Fingerprints
    ) -> Iterator[Change]:
        if (id(slots), module in self._baseline.modules) in self._seen:
            return
        self._seen.add((id(slots), module in self._baseline.modules))
        is_own = self._kinds[module] == "own"
        for key, (step, value, fingerprint, inner) in slots.items():
            before, fresh_inner = fresh.get(key, (None, None))
            is_shared = is_own and id(value) in self._sent and not _is(value, (type, types.FunctionType))
            if before == fingerprint and inner is None and not is_shared:
                continue
            is_unseen = module not in self._baseline.modules and not step[0]  # then only the user's code stands out
            if (
                inner is not None
                and not is_shared
                and (is_unseen or (before == fingerprint and fresh_inner is not None))
            ):
                yield from self._compare(module, (*path, step), value, inner, fresh_inner or {})
                continue
            change = Change(module, (*path, step), value, is_shared)
            if self._is_wanted(change, owner, before):
                yield change

    def _is_wanted(self, change: Change, owner: Any, before: Any) -> bool:
        module, path, value, _ = change
        kind, (is_item, key) = self._kinds[module], path[-1]
        is_scalar = type(value) in _SCALARS
        if kind == "own":
            is_new_class = _is(value, type) and (value.__module__, value.__qualname__) == (module, key)
            return not is_new_class and path[0][1] not in _rank_dependent(library_files.file_of(module))
        if kind == "torch" and not is_item and _GLOBAL_HOOKS.fullmatch(key):
            return bool(value) or value is False
        if is_scalar and not is_item:
            is_variable = before is not None and kind != "torch" and _is(owner, (type, types.ModuleType))
            is_switch = is_variable and (not key.startswith("_") or self._has_setter(module, key))
            return is_switch and path[0][1] not in _rank_dependent(library_files.file_of(module))
        if not is_item and not callable(_unwrapped(value)):
            return False
        code = [*_code_in(key), *_code_in(value)]
        if any(map(self.is_users, code)):
            return all(_can_be_imported(one) for one in code if _is(one, type))
        if kind == "library" or module not in self._baseline.modules:
            return False
        if is_item and type(key) is str and key in self._class_names:
            return True
        if not code or any(library_files.found_by_name(one) is not one for one in code):
            return False
        was_code = isinstance(before, tuple) and before[0] == "code"
        homes = {_package(_home(one)) for one in code}
        if kind == "torch":  # it patches itself as it goes, and so do the libraries of other engines
            return was_code and homes.isdisjoint({"torch"}) and homes <= self._baseline.modules.keys()
        return is_item or was_code

    @staticmethod
    def _has_setter(module: str, name: str) -> bool:
        functions = (item for item in _attributes(sys.modules[module]).items() if type(item[1]) is types.FunctionType)
        return any(_SETTER.match(key) and name in function.__code__.co_names for key, function in functions)


def _can_be_imported(code: Any) -> bool:
    """Not a module that was loaded by its path, nor one whose import is what has started the training."""
    home = _home(code) or ""
    if home == "__main__" or not _is_own(home):
        return True
    if getattr(_attributes(sys.modules[home]).get("__spec__"), "_initializing", False):
        return False
    return any(finder.find_spec(_package(home), None) for finder in sys.meta_path if hasattr(finder, "find_spec"))


def nameless_functions(change: Change) -> Iterator[types.FunctionType]:
    """Those in a change that a worker would not find under their names."""
    for code in _code_in(change.value):
        is_in_its_slot = f"{code.__module__}.{code.__qualname__}" == change.name
        if type(code) is types.FunctionType and (is_in_its_slot or not _can_be_imported(code)):
            yield code


def registrations_of(classes: Collection[type]) -> list[Change]:
    """In a worker: the entries under these classes or their names, in the tables of the modules that define them."""
    names, modules = _names_of(classes), {base.__module__ for kind in classes for base in kind.__mro__}
    found = {}
    for module in modules:
        if library_files.file_of(module) and _package(module) not in ("__main__", "torch", *sys.stdlib_module_names):
            for path, table in _tables(_slots(module, "model library", sys.modules[module], {})):
                for key, value in _items(table):
                    if key in names if type(key) is str else _is(key, type) and key in classes:
                        found[id(table), key] = Change(module, (*path, (True, key)), value)
    return list(found.values())


def _tables(slots: Slots, path: tuple[Step, ...] = ()) -> Iterator[tuple[tuple[Step, ...], Any]]:
    for slot in slots.values():
        if slot.inner is not None:
            yield (*path, slot.step), slot.value
            yield from _tables(slot.inner, (*path, slot.step))


def apply(changes: Iterable[Change], overwrite: bool = True) -> None:
    for module, path, value, is_shared in changes:
        owner: Any = importlib.import_module(module)
        for step in path[:-1]:
            owner = _get(owner, step, None)
        if owner is None:  # the caller has made this table, and a worker's library will make its own
            continue
        held, (is_item, key) = _get(owner, path[-1], _get), path[-1]
        if held is not _get and not overwrite:
            continue
        if type(held) is type(value) and _is(held, (list, set, dict, weakref.WeakSet)) and not is_shared:
            if held is not value:  # in place, since other modules may have imported it
                held.clear()
                held.extend(value) if _is(held, list) else held.update(value)
        elif is_item:
            base = next(kind for kind in (collections.OrderedDict, dict, type(owner)) if _is(owner, kind))
            base.__setitem__(owner, key, value)
        elif _is(owner, type):
            type.__setattr__(owner, key, value)
        else:
            vars(owner)[key] = value


def _get(owner: Any, step: Step, default: Any) -> Any:
    if not step[0]:
        return _attributes(owner).get(step[1], default)
    return dict.get(owner, step[1], default) if _is(owner, dict) else dict(_items(owner)).get(step[1], default)
