"""Sends objects to workers and back, so that what was sent comes home as the original object."""

from __future__ import annotations

import collections
import contextvars
import copyreg
import importlib
import io
import marshal
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch.nn.utils.parametrize import is_parametrized
from torch.utils.data import DataLoader, Dataset

# Never worth a copy on the way back. A copied class would also overwrite the caller's own methods.
_ALWAYS_BY_REFERENCE = (type, types.FunctionType, Dataset, DataLoader)

_originals: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("originals")
_received: dict[int, tuple[int, Any]] = {}  # in a worker: id of an object, to its number and itself
_by_reference: set[int] = set()


def _save(value: Any, file: Any, reduce: Callable[[Any], Any]) -> None:
    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, obj: Any) -> Any:
            if (reduced := reduce(obj)) is not None:
                return reduced
            if isinstance(obj, types.CodeType):  # cloudpickle would drop the file's name from tracebacks
                return marshal.loads, (marshal.dumps(obj),)
            if isinstance(obj, types.ModuleType) and type(obj) is not types.ModuleType:  # torch.backends.cudnn
                for name in (name for name, module in list(sys.modules.items()) if module is obj):
                    return importlib.import_module, (name,)
            # An optimizer's own pickle drops attributes that LBFGS needs; a parametrized module's refuses.
            is_optimizer = isinstance(obj, torch.optim.Optimizer)
            if is_optimizer or (isinstance(obj, torch.nn.Module) and is_parametrized(obj)):
                state = {key: item for key, item in vars(obj).items() if not (is_optimizer and key == "step")}
                return copyreg.__newobj__, (type(obj),), state  # type: ignore[attr-defined]
            return super().reducer_override(obj)

    module = types.ModuleType("cloudpickle")
    vars(module).update(Pickler=Pickler, dump=cloudpickle.dump)
    # torch.save writes a storage once, where pickle would write it again for each view of it.
    torch.save(value, file, pickle_module=module, pickle_protocol=pickle.HIGHEST_PROTOCOL)


def _load(file: Any, keeps_devices: bool = False) -> Any:
    return torch.load(file, map_location=None if keeps_devices else "cpu", weights_only=False)


def send_job(job: Any, path: Path) -> list[Any]:
    """Write ``job`` for the workers, and return the objects in it, in the order that they will know."""
    sent: list[Any] = []
    end = object()

    def note(obj: Any) -> Any:
        if obj is end:
            return list, (tuple(sent),)
        sent.append(obj)
        return None

    _save((job, end), path, note)
    return sent


def receive_job(path: Path, is_alone: bool) -> Any:
    """A lone process has the caller's devices, and one of several a device of its own."""
    job, objects = _load(path, keeps_devices=is_alone)
    _received.update({id(obj): (number, obj) for number, obj in enumerate(objects)})
    _by_reference.update(id(obj) for obj in objects if isinstance(obj, _ALWAYS_BY_REFERENCE))
    _name_scripts_classes(objects)
    return job


def _name_scripts_classes(objects: Iterable[Any]) -> None:
    """A loader's worker sends batches by plain pickle, which looks the script's classes up in ``__main__``."""
    for obj in objects:
        if isinstance(obj, type) and obj.__module__ == "__main__" and obj.__qualname__ == obj.__name__:
            setattr(sys.modules["__main__"], obj.__name__, obj)


def pack_for_loader(value: Any, reducers: Mapping[type, Any] | None = None) -> bytes:
    """For a loader's worker that is not forked, and may not have imported the script."""
    classes: list[type] = []
    table = collections.ChainMap(dict(reducers or {}), cloudpickle.Pickler.dispatch_table)

    class Pickler(cloudpickle.Pickler):
        dispatch_table = table

        def reducer_override(self, obj: Any) -> Any:
            if isinstance(obj, type):
                classes.append(obj)
            return super().reducer_override(obj)

    file = io.BytesIO()
    pickler = Pickler(file)
    pickler.dump(value)
    pickler.dump(list(classes))
    return file.getvalue()


def unpack_in_loader(packed: bytes) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(packed))
    value = unpickler.load()
    _name_scripts_classes(unpickler.load())
    return value


def was_received(obj: Any) -> bool:
    return id(obj) in _received


def return_by_reference(objects: Iterable[Any]) -> None:
    """In a worker: let those of ``objects`` that the caller sent stand for the caller's own in the reply."""
    _by_reference.update(id(obj) for obj in objects if was_received(obj))


def _original(number: int) -> Any:
    return _originals.get()[number]


def send_reply(value: Any, file: Any) -> None:
    def refer(obj: Any) -> Any:
        if type(obj).__name__ == "DTensor":
            raise pickle.PicklingError("it holds a shard; copy weights inside engine.full_parameters()")
        if id(obj) in _by_reference and obj is not _original:
            return _original, (_received[id(obj)][0],)
        if type(obj) is torch.Tensor and obj.device.type == "xla":  # its own pickle would start XLA in the caller
            return torch.Tensor.detach, (obj.detach().cpu(),)
        return None

    _save(value, file, refer)


def receive_reply(file: Any, sent: list[Any]) -> Any:
    token = _originals.set(sent)
    try:
        return _load(file)
    finally:
        _originals.reset(token)


class _Discard(io.RawIOBase):
    def write(self, data: Any) -> int:
        return memoryview(data).nbytes


def why_unsendable(value: Any) -> str | None:
    """The reason that ``value`` cannot be pickled, if there is one."""
    try:
        send_reply(value, _Discard())
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def find_unsendable(value: Any, path: str, seen: set[int] | None = None) -> str:
    """The path of the innermost part of ``value`` that cannot be pickled."""
    seen = set() if seen is None else seen
    seen.add(id(value))
    for step, member in _members(value):
        if id(member) not in seen and why_unsendable(member):
            found = find_unsendable(member, step if step[0].isalpha() else path + step, seen)
            if found:
                return found
    # What fails only through an object that is already on the path is not the culprit.
    return "" if any(id(member) in seen and why_unsendable(member) for _, member in _members(value)) else path


def _members(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(f"[{key!r}]", item) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return [(f"[{index}]", item) for index, item in enumerate(value[:100])]
    if isinstance(value, types.FunctionType):
        _, slots = cloudpickle.cloudpickle._function_getstate(value)
        cells = zip(value.__code__.co_freevars, (cell.cell_contents for cell in slots["__closure__"] or ()))
        return [(f"the variable {name}", item) for name, item in (*slots["__globals__"].items(), *cells)]
    if isinstance(value, types.MethodType):
        return [(f"{type(value.__self__).__name__}", value.__self__)]
    if isinstance(value, type):
        return [(f"{value.__name__}.{name}", item) for name, item in vars(value).items() if name[:2] != "__"] + [
            (base.__name__, base) for base in value.__bases__
        ]
    if hasattr(value, "func") and hasattr(value, "args"):  # a partial
        return [(type(item).__name__, item) for item in (value.func, *value.args)]
    attributes = [(f".{name}", item) for name, item in getattr(value, "__dict__", {}).items()]
    return [*attributes, (type(value).__name__, type(value))]
