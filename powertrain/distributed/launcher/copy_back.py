"""Updates the caller's objects in place with the state of their copies in a worker.

An object that the caller has sent goes back as a reference, followed by its present state; anything else goes back as a
copy. So whoever holds a layer, a weight, an optimizer or a list sees the change, as if the job had run in the caller.
"""

from __future__ import annotations

import collections
import contextlib
import copyreg
import dataclasses
import os
import types
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized
from torch.optim import Optimizer

from powertrain.compat.compiler import COMPILED_CALL
from powertrain.compute.placeholders import is_placeholder, unguarded
from powertrain.distributed.launcher import transport
from powertrain.distributed.launcher.ipc import SharedFile
from powertrain.distributed.launcher.pickling import autograd_state, is_dense, set_autograd_state

_DICTS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
_SEQUENCES = (list, set, collections.deque)
_OWN_PICKLE = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__new__")


class _Unchanged:
    """Marks a value that is not sent back: the caller keeps what it has."""


class _State(NamedTuple):
    kind: type
    members: dict[Any, Any]  # items or attributes
    content: Any = None  # a sequence's members, a tensor's values and hooks, or a parametrized module's properties


def _is_plain(kind: Any) -> bool:
    """Whether its instances are nothing but their attributes."""
    is_default = all(getattr(kind, name, None) is getattr(object, name, None) for name in _OWN_PICKLE)
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    return is_default and not has_slots and kind.__dictoffset__ != 0 and kind not in copyreg.dispatch_table


def _has_custom_reduce(obj: Any) -> bool:
    return isinstance(obj, nn.Module) and type(obj).__reduce__ is not object.__reduce__


def _not_pickled(obj: Any) -> set[str]:
    """The names of the attributes that stay in their process."""
    names = set(getattr(type(obj), "_stays_behind", ()))
    if isinstance(obj, nn.Module):
        names.add(COMPILED_CALL)
    defaults = nn.Module.__getstate__, getattr(object, "__getstate__", None)
    is_custom = getattr(type(obj), "__getstate__", None) not in defaults
    if is_custom and not isinstance(obj, (Optimizer, torch.Tensor)):
        with contextlib.suppress(Exception):  # a parametrized module refuses
            if isinstance(state := obj.__getstate__(), dict):
                names |= vars(obj).keys() - state.keys()
    return names


def _properties(kind: type) -> dict[str, property]:
    return {name: value for name, value in vars(kind).items() if isinstance(value, property)}


def _state_of(obj: Any) -> _State:
    kind = type(obj)
    if kind in _DICTS:
        return _State(kind, dict(obj))
    if kind in _SEQUENCES:
        return _State(kind, {}, list(obj))
    left_out = _not_pickled(obj)
    attributes = {name: value for name, value in vars(obj).items() if name not in left_out}
    if is_placeholder(obj):
        attributes.pop("_stands_for", None)
        return _State(obj._plain_class, attributes, (None, obj.requires_grad, autograd_state(obj)))
    if isinstance(obj, torch.Tensor):
        with unguarded():
            return _State(kind, attributes, (obj.detach(), obj.requires_grad, autograd_state(obj)))
    if _has_custom_reduce(obj) and not transport.was_received(kind):  # a traced module, with a class of its own
        return _State(_Unchanged, attributes)
    return _State(kind, attributes, _properties(kind) if isinstance(obj, nn.Module) and is_parametrized(obj) else None)


class _Walk:
    """A breadth-first walk over the caller's objects. The pickler reports each one that it comes across."""

    def __init__(self, owners: Iterable[Any]) -> None:
        self._owners = set(map(id, owners))
        self._kinds: dict[type, bool] = {types.SimpleNamespace: True}
        self.waiting: collections.deque[Any] = collections.deque()
        self.names: dict[int, str] = {}  # the attribute through which each was first reached
        self.name = ""

    def visit(self, obj: Any) -> bool:
        """Whether ``obj``, which the caller has sent, can be updated in place. If so, it is queued once."""
        if id(obj) not in self.names:
            if not self._can_update(obj):
                return False
            self.names[id(obj)] = self.name
            self.waiting.append(obj)
        return True

    def _can_update(self, obj: Any) -> bool:
        kind = type(obj)
        if issubclass(kind, torch.Tensor):
            return is_placeholder(obj) or is_dense(obj)
        if kind not in self._kinds:
            self._kinds[kind] = (
                kind in _DICTS + _SEQUENCES or issubclass(kind, (nn.Module, Optimizer)) or _is_plain(kind)
            )
        return self._kinds[kind] or id(obj) in self._owners


class _Writer(transport.ReplyWriter):
    def __init__(self, file: SharedFile | None, walk: _Walk) -> None:
        super().__init__(file)
        self._walk = walk

    def persistent_id(self, obj: Any) -> Any:
        pid = super().persistent_id(obj)
        if pid is None and (number := transport.number_of(obj)) is not None and self._walk.visit(obj):
            return "original", number
        return pid

    def _origin_of(self, storage: torch.UntypedStorage) -> int | None:
        return transport.number_of_storage(storage)


class _Reader(transport.ReplyReader):
    def _read_storage(self, offset: int, size: int, device: torch.device, origin: int | None) -> torch.UntypedStorage:
        """A storage that has kept its size is overwritten in place, so that all its views follow."""
        own = None if origin is None else self.originals.storages[origin]
        if own is None or own.device.type != "cpu" or own.nbytes() != size:
            return super()._read_storage(offset, size, device, origin)
        self._file.update_storage(offset, own)
        return own


def why_unsendable(value: Any, walk: _Walk | None = None) -> str | None:
    """As ``transport.why_unsendable``, but for the caller's own objects, which go back attribute by attribute."""
    try:
        _Writer(None, walk or _Walk(())).dump(value)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


@dataclasses.dataclass
class Updates:
    """The part of a worker's reply that updates the caller's objects."""

    files: list[SharedFile]
    skipped: list[str]  # what could not be pickled, each with the reason
    originals: transport.Originals = transport.ORIGINALS

    def apply(self) -> Any:
        """In the caller: update its objects, and return the value that was packed."""
        reader = _Reader(self.files, self.originals)
        value = reader.load()
        states = []
        while batch := reader.load():
            states += batch
        for obj, state in states:
            _set_state(obj, state)
        return value


def pack(
    value: Any, owners: Collection[Any], fallback: str | os.PathLike[str] | None, restored: Collection[Any] = ()
) -> Updates:
    """In a worker: pack ``value``, and the state of each of the caller's objects that it or ``owners`` lead to.

    Args:
        value: What ``Updates.apply`` returns in the caller.
        owners: Objects whose attributes are sent back even if they pickle in their own way.
        fallback: A folder for the files, in case the temporary one is full.
        restored: Objects whose state the caller gets elsewhere, so that it needs no warning of what they lack.
    """
    try:
        return Updates(_write(value, owners, fallback, {}), [])
    except OSError:
        raise
    except Exception:
        states, skipped = _without_unsendable(value, owners, restored)
    return Updates(_write(value, owners, fallback, states), skipped)


def _write(value: Any, owners: Collection[Any], fallback: Any, states: dict[int, _State]) -> list[SharedFile]:
    walk = _Walk(owners)
    writer = _Writer(SharedFile(fallback=fallback), walk)
    writer.dump(value)
    writer.dump([(obj, None) for obj in owners if transport.was_received(obj)] or [(None, None)])
    while True:  # an empty batch ends them
        batch = [(obj, states.get(id(obj)) or _state_of(obj)) for obj in walk.waiting]
        walk.waiting.clear()
        writer.dump(batch)
        if not batch:
            return [writer.seal(), *writer.attached]


def _without_unsendable(
    value: Any, owners: Collection[Any], restored: Collection[Any]
) -> tuple[dict[int, _State], list[str]]:
    """Each object's state without what cannot be pickled, by id; and what was dropped, each with the reason."""
    walk = _Walk(owners)
    states: dict[int, _State] = {}
    skipped: list[str] = []
    quiet = tuple(f"{type(obj).__name__}." for obj in restored)

    def is_sendable(member: Any, name: str) -> bool:
        walk.name = name
        reason = why_unsendable(member, walk)
        if reason and isinstance(member, nn.Module):  # keep a new layer, and drop only the attributes that fail
            for layer in (layer for layer in member.modules() if not transport.was_received(layer)):
                for key in vars(layer).keys() - vars(nn.Module()).keys() - _not_pickled(layer):
                    if not is_sendable(vars(layer)[key], f"{type(layer).__name__}.{key}"):
                        del vars(layer)[key]
            reason = why_unsendable(member, walk)
        if reason and not name.startswith(quiet):
            skipped.append(f"{name} ({reason})")
        return not reason

    for root in (value, *filter(transport.was_received, owners)):
        why_unsendable(root, walk)
    while walk.waiting:
        obj = walk.waiting.popleft()
        kind, members, content = _state_of(obj)
        name = walk.names[id(obj)]
        for key, member in members.items():
            if not is_sendable(member, f"{name}[{key!r}]" if kind in _DICTS else f"{type(obj).__name__}.{key}"):
                members[key] = _Unchanged
        if kind in _DICTS:
            members = {key: member for key, member in members.items() if is_sendable(key, f"A key of {name}")}
        if isinstance(obj, torch.Tensor):
            values, requires_grad, autograd = content
            autograd = {key: item for key, item in autograd.items() if is_sendable(item, f"{name}.{key}")}
            content = values, requires_grad, autograd
        elif not is_sendable(content, name):
            content = _Unchanged
        states[id(obj)] = _State(kind if is_sendable(kind, f"The class of {name}") else _Unchanged, members, content)
    return states, skipped


def _set_state(obj: Any, state: _State | None) -> None:
    if state is None:
        return
    kind, members, content = state
    if type(obj) in _SEQUENCES:
        if content is not _Unchanged:
            obj.clear()
            add_all = obj.update if isinstance(obj, set) else obj.extend
            add_all(content)
        return
    held = obj if type(obj) in _DICTS else vars(obj)
    before = dict(held)
    if type(obj) not in _DICTS:
        members = {**members, **dict.fromkeys(_not_pickled(obj), _Unchanged)}
        if _has_custom_reduce(obj):  # the worker may never have had some attributes
            members = {**dict.fromkeys(before, _Unchanged), **members}
    held.clear()
    for key, member in members.items():
        if member is not _Unchanged or key in before:
            held[key] = before[key] if member is _Unchanged else member
    if kind not in (type(obj), _Unchanged):  # a lazy layer has become a plain one, or a layer parametrized
        obj.__class__ = kind
    if isinstance(obj, torch.Tensor):
        _set_tensor(obj, *content)
    elif isinstance(content, dict):
        for name in _properties(kind).keys() - content.keys():
            delattr(kind, name)
        for name, getter in content.items():
            setattr(kind, name, getter)


def _set_tensor(tensor: torch.Tensor, values: torch.Tensor | None, requires_grad: bool, autograd: Any) -> None:
    with unguarded():
        if tensor.is_leaf and not requires_grad:  # first, since the new values may be integers
            tensor.requires_grad = False
        if values is not None:
            is_same_layout = (values.shape, values.dtype) == (tensor.shape, tensor.dtype)
            is_in_place = is_same_layout and values.is_cpu and values.data_ptr() == tensor.data_ptr()
            if is_same_layout and not tensor.is_cpu and not values.is_meta and all(tensor.stride()):
                tensor.data.copy_(values)
            elif not is_in_place or values.stride() != tensor.stride():
                tensor.data = values.to(tensor.device)
        if tensor.is_leaf:
            if requires_grad != tensor.requires_grad:
                tensor.requires_grad = requires_grad
            set_autograd_state(tensor, autograd)
