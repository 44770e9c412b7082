"""A pickler that loses nothing of torch's objects, and writes the storages of tensors to a ``SharedFile``.

torch's own drops a tensor's hooks and gradient, a parameter's class and all but three attributes of an optimizer,
and gives storages that cannot be resized.
"""

from __future__ import annotations

import importlib
import io
import marshal
import pickle
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle
import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized
from torch.optim import Optimizer

from powertrain.compat.autograd import HOOK_TABLES
from powertrain.compat.optimizers import enable_step_hooks
from powertrain.compat.tensors import make_subclass, storage_id, untyped
from powertrain.compute.placeholders import is_placeholder, unguarded
from powertrain.compute.unread import UnreadState
from powertrain.distributed.launcher import library_files
from powertrain.distributed.launcher.ipc import SharedFile

_TORCHS_REDUCERS = [kind.__reduce_ex__ for kind in (torch.Tensor, nn.Parameter, nn.UninitializedParameter)]


class Call:
    """Is unpickled as ``function(*arguments)``, with the further entries of a ``__reduce__``."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...], *rest: Any) -> None:
        self._reduced = function, arguments, *rest

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its values are a view of one storage, and no subclass keeps them elsewhere."""
    kind = type(tensor)
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or kind.__reduce_ex__ not in _TORCHS_REDUCERS:
        return False
    with unguarded():
        is_special = tensor.is_quantized or tensor.is_nested or tensor.device.type == "xla"
        return tensor.layout == torch.strided and not is_special


def autograd_state(tensor: torch.Tensor) -> dict[str, Any]:
    with unguarded():
        if not tensor.is_leaf:
            return {}
        state = {name: getattr(tensor, name) for name in (*HOOK_TABLES, "grad")}
    if is_placeholder(tensor) or is_placeholder(state["grad"]):
        state["grad"] = None
    return state


def set_autograd_state(tensor: torch.Tensor, state: dict[str, Any]) -> None:
    with unguarded():
        for name, value in state.items():
            if name == "grad" and value is not None:
                value = value.to(tensor.device) if (value.shape, value.dtype) == (tensor.shape, tensor.dtype) else None
            if getattr(tensor, name) is not value:
                setattr(tensor, name, value)


def _set_tensor_state(tensor: torch.Tensor, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    vars(tensor).update(state[0])
    set_autograd_state(tensor, state[1])


def _same(value: Any) -> Any:
    return value


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    autograd = {name: value for name, value in autograd_state(tensor).items() if value is not None}
    if type(tensor) is torch.Tensor and not autograd and not vars(tensor):
        return NotImplemented
    if is_dense(tensor):
        with unguarded():
            arguments = type(tensor), tensor.detach(), tensor.requires_grad
        return make_subclass, arguments, (vars(tensor), autograd), None, None, _set_tensor_state
    if is_placeholder(tensor):
        with unguarded():
            build, outline, attributes = tensor.__reduce_ex__(2)
        return build, outline, (attributes, autograd), None, None, _set_tensor_state
    if not autograd:
        return NotImplemented
    return _same, (Call(*tensor.__reduce_ex__(2)),), ({}, autograd), None, None, _set_tensor_state


def _new_optimizer(kind: type[Optimizer], runs_hooks: bool) -> Optimizer:
    """torch wraps the class's ``step``, which a scheduler's patch refers to, only once there is an instance."""
    optimizer = object.__new__(kind)
    if runs_hooks:
        enable_step_hooks(optimizer)
    return optimizer


def _set_attributes(optimizer: Optimizer, attributes: dict[str, Any]) -> None:
    """Not by ``__setstate__``, which serves old pickles and adds to the settings."""
    vars(optimizer).update(attributes)


def _globals_of(module: str) -> dict[str, Any]:
    return vars(importlib.import_module(module))


def _find(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


class Writer(cloudpickle.Pickler):
    """Objects keep their identity from one ``dump`` to the next. With no file it only tests whether they pickle."""

    def __init__(self, file: SharedFile | None) -> None:
        self.file = file
        self._pickled = io.BytesIO()
        self.storages: list[torch.UntypedStorage] = []
        self.attached: list[SharedFile] = []  # other files that the objects hold, to be sent beside the pickle
        self.by_value: set[int] = set()  # functions whose name leads to another one in a fresh process
        self._records: dict[int, tuple[Any, ...]] = {}
        self._cells: dict[int, tuple[Any, Any]] = {}
        super().__init__(self._pickled, protocol=pickle.HIGHEST_PROTOCOL)

    def seal(self) -> SharedFile:
        """Append all that has been dumped since the last call to the file, and return that."""
        assert self.file is not None
        with self._pickled.getbuffer() as pickled:
            self.file.seal(pickled)
        self._pickled.seek(0)
        self._pickled.truncate()
        return self.file

    def persistent_id(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is torch.storage.TypedStorage:
            return "storage", *self._record(untyped(obj)), obj.dtype
        if kind is torch.UntypedStorage:
            return "storage", *self._record(obj), None
        if kind is SharedFile:
            self.attached.append(obj)
            return "file", len(self.attached) - 1
        return None

    def _record(self, storage: torch.UntypedStorage) -> tuple[Any, ...]:
        """A storage is written once, for all its views."""
        key = storage_id(storage)
        if key not in self._records:
            offset = self.file.append_storage(storage) if self.file else 0
            record = len(self.storages), offset, storage.nbytes(), str(storage.device), self._origin_of(storage)
            self._records[key] = record
            self.storages.append(storage)
        return self._records[key]

    def _origin_of(self, storage: torch.UntypedStorage) -> int | None:
        """The number of the reader's own storage that is to take the values."""
        return None

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if issubclass(kind, torch.Tensor):
            return _reduce_tensor(obj)
        if kind is UnreadState:  # its own pickle would read it
            return object.__new__, (kind,), dict(vars(obj))
        if kind is types.FunctionType:
            return self._reduce_function(obj)
        if kind is types.CodeType:  # cloudpickle would drop the file's name from tracebacks
            return marshal.loads, (marshal.dumps(obj),)
        if kind is weakref.ref and (target := obj()) is not None:  # in a scheduler's patch of optimizer.step
            return weakref.ref, (target,)
        if issubclass(kind, types.ModuleType) and kind is not types.ModuleType:  # torch.backends.cudnn
            names = [name for name, module in list(sys.modules.items()) if module is obj]
            if names:
                return importlib.import_module, (names[0],)
        if issubclass(kind, Optimizer):
            return _new_optimizer, (kind, hasattr(kind.step, "hooked")), dict(vars(obj)), None, None, _set_attributes
        if issubclass(kind, nn.Module) and is_parametrized(obj):  # its own pickle refuses
            return object.__new__, (kind,), dict(vars(obj))
        if issubclass(kind, type) and library_files.is_library(obj.__module__) and obj.__qualname__.isidentifier():
            successor = vars(sys.modules[obj.__module__]).get(obj.__qualname__, obj)
            if getattr(successor, "__module__", obj.__module__) != obj.__module__:
                return _find, (obj.__module__, obj.__qualname__)  # it has been patched here, and not yet in the worker
        return super().reducer_override(obj)

    def _reduce_function(self, function: types.FunctionType) -> Any:
        library = library_files.library_of(function)
        defined_in = function.__globals__.get("__name__")
        # functools.wraps gives a patch the name of what it replaces.
        is_patch = not library and defined_in != function.__module__
        is_patch = is_patch and (defined_in == "__main__" or library_files.is_library(function.__module__))
        is_forced = is_patch or id(function) in self.by_value
        reduced = self._dynamic_function_reduce(function) if is_forced else super().reducer_override(function)
        if reduced is NotImplemented:
            return reduced
        make, (code, variables, name, defaults, cells), (attributes, slots), *rest = reduced
        if library:  # with a copy of its global variables it would not share the library's state
            variables = Call(_globals_of, (library,))
            slots["__globals__"] = {}
        if cells:  # cloudpickle would give each function its own copy of a variable that several share
            pairs = zip(function.__closure__ or (), cells)
            cells = tuple(self._cells.setdefault(id(pair[0]), pair)[1] for pair in pairs)
        return make, (code, variables, name, defaults, cells), (attributes, slots), *rest


class Reader(pickle.Unpickler):
    """Loads what a ``Writer`` has dumped, in the same order. Tensors come to the CPU unless it ``keeps_devices``."""

    def __init__(self, keeps_devices: bool = False) -> None:
        self._pickled = io.BytesIO()
        self._keeps_devices = keeps_devices
        self.storages: dict[int, torch.UntypedStorage] = {}
        super().__init__(self._pickled)

    def open(self, file: SharedFile, *attached: SharedFile) -> None:
        self._file, self._attached = file, attached
        self._pickled.__init__(file.last())  # type: ignore[misc]

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] == "file":
            return self._attached[pid[1]]
        _, number, offset, size, device, origin, dtype = pid
        if number not in self.storages:
            self.storages[number] = self._read_storage(offset, size, torch.device(device), origin)
        storage = self.storages[number]
        return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype or torch.uint8, _internal=True)

    def _read_storage(self, offset: int, size: int, device: torch.device, origin: int | None) -> torch.UntypedStorage:
        storage = self._file.read_storage(offset, size)
        return storage.to(device=device) if self._keeps_devices and device.type != "cpu" else storage
