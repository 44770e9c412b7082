"""Snapshots of imported Python modules: a fingerprint of each global variable, class attribute and registry entry."""

from __future__ import annotations

import collections
import itertools
import re
import sys
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from powertrain.distributed.launcher import introspection, library_files
from powertrain.distributed.launcher.introspection import Step, attributes, fingerprint, has_type, top_package

# Whose a module is. A "model library" defines nn.Modules or optimizers. A "library" is any other that the job uses.
Kind = Literal["user", "model library", "library", "torch"]
Fingerprints = dict[Any, tuple[Any, "Fingerprints | None"]]  # a snapshot without its values, which can be pickled

GLOBAL_HOOKS = re.compile(r"_global_\w*hook\w*")  # torch's tables of hooks for all modules or optimizers
_TORCH_MODULES = re.compile(
    r"torch(\.(nn|optim|distributions|utils\.data|ao\.quantization)(\..*)?|\.(functional|autograd|utils\.(_pytree|checkpoint)))?"
)
_CACHE = re.compile(r"cache|memo($|[^r])", re.IGNORECASE)
_MAX_DEPTH = 3  # steps from a module to a registry


class Entry(NamedTuple):
    step: Step
    value: Any
    fingerprint: Any
    inner: Snapshot | None  # if the value is compared member by member


Snapshot = dict[Any, Entry]  # under keys that are the same in every process


class Baseline(NamedTuple):
    """A worker's modules, as its own imports have left them."""

    modules: dict[str, Fingerprints]
    preloaded: set[str]  # modules that every process imports when it starts


def modules_to_compare(sent: Iterable[Any]) -> dict[str, Kind]:
    """In the caller: the modules on which a job that holds the objects ``sent`` may depend."""
    names = [
        name for name in list(sys.modules) if library_files.file_of(name) and name not in ("__main__", "__mp_main__")
    ]
    kinds: dict[str, Kind] = {
        name: "user" for name in names if library_files.is_user_module(name) and top_package(name) != "torch"
    }
    used = itertools.chain(sent, *(list(attributes(sys.modules[name]).values()) for name in kinds))
    libraries: dict[str, Kind] = dict.fromkeys(map(_package_of, used), "library")
    for subclass in _subclasses(nn.Module) | _subclasses(Optimizer):
        libraries[top_package(subclass.__module__)] = "model library"
    for package in ("torch", "powertrain", *sys.stdlib_module_names):
        libraries.pop(package, None)
    for name in names:
        if _TORCH_MODULES.fullmatch(name):
            kinds[name] = "torch"
        elif top_package(name) in libraries:
            kinds.setdefault(name, libraries[top_package(name)])
    return kinds


def _subclasses(kind: type) -> set[type]:
    found: set[type] = set()
    waiting = [kind]
    while waiting:
        new: set[type] = set(type.__subclasses__(waiting.pop())) - found
        found |= new
        waiting += new
    return found


def _package_of(value: Any) -> str:
    if has_type(value, types.ModuleType):
        return top_package(attributes(value).get("__name__"))
    return top_package((value if has_type(value, (type, types.FunctionType)) else type(value)).__module__)


def take_snapshots(kinds: Mapping[str, Kind]) -> dict[str, Snapshot]:
    """Of those of the named modules that this process has imported."""
    cache: dict[Any, Snapshot] = {}  # one registry may be reachable under many names
    return {
        name: _snapshot(name, kind, sys.modules[name], cache) for name, kind in kinds.items() if name in sys.modules
    }


def _snapshot(module: str, kind: Kind, owner: Any, cache: dict[Any, Snapshot], depth: int = 0) -> Snapshot:
    if (id(owner), kind, depth) in cache:
        return cache[id(owner), kind, depth]
    snapshot: Snapshot = {}
    repeats: collections.Counter[str] = collections.Counter()
    for step, value in introspection.members(owner):
        key: Any = step
        if type(step.key) is not str:
            summary = repr(fingerprint(step.key, 2))
            repeats[summary] += 1
            key = summary, repeats[summary]
        if depth < _MAX_DEPTH and _is_compared_by_member(module, kind, step, value):
            snapshot[key] = Entry(step, value, fingerprint(value, 0), _snapshot(module, kind, value, cache, depth + 1))
        elif kind == "user" or (kind == "torch" and GLOBAL_HOOKS.fullmatch(str(step.key))):
            snapshot[key] = Entry(step, value, fingerprint(value, 4), None)
        else:
            snapshot[key] = Entry(step, value, fingerprint(value, 1 if step.is_item else 0), None)
    cache[id(owner), kind, depth] = snapshot
    return snapshot


def _is_compared_by_member(module: str, kind: Kind, step: Step, value: Any) -> bool:
    if type(step.key) is not str:
        return False
    if has_type(value, type):
        return library_files.is_python_class(value) and value.__module__ == module and not step.is_item
    if kind == "library" or (kind != "user" and (_CACHE.search(step.key) or GLOBAL_HOOKS.fullmatch(step.key))):
        return False
    if has_type(value, dict) or (kind == "user" and has_type(value, introspection.WEAK_DICTS)):
        return len(introspection.items(value)) <= introspection.MAX_MEMBERS
    if kind == "user":
        return introspection.is_record(value) or type(value).__name__.endswith("Registry")
    return top_package(type(value).__module__) == top_package(module) and not has_type(value, (nn.Module, torch.Tensor))


def containers(snapshot: Snapshot, path: tuple[Step, ...] = ()) -> Iterator[tuple[tuple[Step, ...], Any]]:
    """The values that are compared member by member, each after its path."""
    for entry in snapshot.values():
        if entry.inner is not None:
            yield (*path, entry.step), entry.value
            yield from containers(entry.inner, (*path, entry.step))


def take_baseline(kinds: Mapping[str, Kind], preloaded: Collection[str]) -> Baseline:
    """In a worker, once it has imported what the job needs."""
    cache: dict[int, Fingerprints] = {}

    def fingerprints(snapshot: Snapshot) -> Fingerprints:
        if id(snapshot) not in cache:
            cache[id(snapshot)] = {
                key: (entry.fingerprint, None if entry.inner is None else fingerprints(entry.inner))
                for key, entry in snapshot.items()
            }
        return cache[id(snapshot)]

    return Baseline({name: fingerprints(snapshot) for name, snapshot in take_snapshots(kinds).items()}, set(preloaded))
