"""Sends a job to workers and its result back, so that what was sent can come home as the original object."""

from __future__ import annotations

import collections
import contextlib
import io
import pickle
import sys
import types
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.data import DataLoader, Dataset
from torch.utils.hooks import RemovableHandle

from powertrain.distributed.launcher import library_files, module_changes
from powertrain.distributed.launcher.pickling import Call, Reader, Writer, autograd_state
from powertrain.distributed.launcher.spool import Channel, Spool
from powertrain.errors import UnsendableError

# Never worth a copy on the way back. A copied class would also overwrite the caller's own methods.
_ALWAYS_BY_REFERENCE = (type, types.FunctionType, Dataset, DataLoader)
_BUILT_IN_CONTAINERS = (dict, list, set)
_LONGEST_SEARCHED = 1000  # members of a container, for further containers
_ADVICE = "inside a hook such as get_loaders or on_experiment_start, which runs in each process."

# In a worker. Storages and plain tensors are held weakly, so that sharding frees them.
_received: dict[int, tuple[int, Any]] = {}  # id of an object, to its number and itself
_received_storages: dict[int, tuple[int, StorageWeakRef]] = {}
_by_reference: set[int] = set()


class Originals(NamedTuple):
    """What the caller has sent, in the order that its workers know."""

    objects: list[Any]
    storages: list[torch.UntypedStorage]


ORIGINALS = Originals([], [])  # in a reply, this stands for the caller's


class _JobWriter(Writer):
    def __init__(self, spool: Spool | None) -> None:
        super().__init__(spool)
        self.sent: dict[int, Any] = {}
        self._owned: set[int] = set()  # containers in attributes; the rows of a data set are too many to note

    def persistent_id(self, obj: Any) -> Any:
        if id(obj) in self._owned and type(obj) in _BUILT_IN_CONTAINERS:
            self.sent[id(obj)] = obj
            return None
        return super().persistent_id(obj)

    def reducer_override(self, obj: Any) -> Any:
        self.sent[id(obj)] = obj
        if not issubclass(type(obj), (*_ALWAYS_BY_REFERENCE, types.ModuleType)):
            with contextlib.suppress(AttributeError):
                self._note_containers(object.__getattribute__(obj, "__dict__").values())
        return super().reducer_override(obj)

    def _note_containers(self, values: Iterable[Any], depth: int = 4) -> None:
        for value in values:
            if issubclass(type(value), (*_BUILT_IN_CONTAINERS, tuple)) and id(value) not in self._owned:
                self._owned.add(id(value))
                if depth and type(value).__module__ in ("builtins", "collections") and len(value) <= _LONGEST_SEARCHED:
                    self._note_containers(value.values() if isinstance(value, dict) else value, depth - 1)


class _Probe(Writer):
    """Tries a value, and takes what has been sent already for granted."""

    def __init__(self, sent: Mapping[int, Any], by_value: set[int]) -> None:
        super().__init__(None)
        self._sent, self.by_value = sent, by_value

    def persistent_id(self, obj: Any) -> Any:
        return 0 if id(obj) in self._sent else super().persistent_id(obj)


class Sending:
    """The caller's side. The job goes first, and then what differs from the imports that it has caused in a worker."""

    def __init__(self, job: Any, described: Any) -> None:
        """An error names the way from ``described``, a part of the job, to what cannot be sent."""
        self._writer = writer = _JobWriter(Spool())
        try:
            writer.dump(job)
        except OSError:
            raise
        except Exception as error:
            culprit = find_unsendable(described, "the job") or "the job"
            raise UnsendableError(
                f"Cannot send {culprit} to the worker processes ({error}). Create it {_ADVICE}"
            ) from None
        self._kinds = module_changes.modules_to_compare(writer.sent.values())
        writer.dump(self._kinds)
        self.originals = Originals([], writer.storages)

    def send_job(self, channels: Sequence[Channel]) -> None:
        self._send(channels)
        self._comparison = module_changes.Comparison(self._kinds, dict(self._writer.sent))

    def send_module_state(self, channels: Sequence[Channel], baseline: Spool) -> None:
        writer = self._writer
        writer.spool = Spool()
        writer.dump(self._sendable(self._comparison.changes(pickle.loads(baseline.last()))))
        self.originals.objects.extend(writer.sent.values())
        writer.dump(self.originals.objects)
        self._send(channels)
        del self._writer, self._comparison

    def _send(self, channels: Sequence[Channel]) -> None:
        spool, self._writer.spool = self._writer.seal(), None
        for channel in channels:
            with contextlib.suppress(ConnectionError):  # the launcher will find that worker dead
                channel.send("job", [spool])

    def _sendable(self, changes: list[module_changes.Change]) -> list[module_changes.Change]:
        writer, kept, incomplete = self._writer, [], set()
        for change in changes:
            value, (is_item, key) = change.value, change.path[-1]
            if type(value) is types.FunctionType:
                value = vars(value).get("_torchdynamo_orig_callable", value)
            writer.by_value.update(map(id, module_changes.nameless_functions(change)))
            if is_item and type(key) is int and key in writer.sent:  # a table by id()
                key = Call(id, (writer.sent[key],))
            sendable = change._replace(path=(*change.path[:-1], (is_item, key)), value=value)
            try:
                _Probe(writer.sent, writer.by_value).dump(sendable)
                kept.append(sendable)
            except Exception as error:
                words = f"Cannot send {change.name}, which this process has set, to the worker processes ({error})."
                if self._comparison.is_needed(change):
                    raise UnsendableError(f"{words} Set it {_ADVICE}") from None
                if self._comparison.is_users_data(change):
                    warnings.warn(f"{words} They have it as an import leaves it. Set it {_ADVICE}", stacklevel=2)
                incomplete.add(change.module)
        # A private flag may say that what stays behind is there.
        return [
            change
            for change in kept
            if not (change.module in incomplete and change.value is True and change.path[0][1].startswith("_"))
        ]


def receive_job(channel: Channel, is_first: bool, is_alone: bool) -> Any:
    """A lone process has the caller's devices, and one of several a device of its own."""
    reader, preloaded = Reader(keeps_devices=is_alone), set(sys.modules)
    reader.open(*channel.receive())
    job, kinds = reader.load(), reader.load()
    if is_first:
        channel.send("baseline", [Spool().seal(pickle.dumps(module_changes.take_baseline(kinds, preloaded)))])
    reader.open(*channel.receive())
    changes, objects = reader.load(), reader.load()
    module_changes.apply(changes)
    for number, obj in enumerate(objects):
        _received[id(obj)] = number, weakref.ref(obj) if type(obj) is torch.Tensor else lambda obj=obj: obj
        if issubclass(type(obj), _ALWAYS_BY_REFERENCE) or type(obj) is object:
            _by_reference.add(id(obj))
    _received_storages.update({s._cdata: (number, StorageWeakRef(s)) for number, s in reader.storages.items()})
    _name_scripts_classes(objects)
    reader.storages.clear()
    reader.memo.clear()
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


def number_of(obj: Any) -> int | None:
    """In a worker: the place of ``obj`` among the caller's originals, if the caller has sent it."""
    entry = _received.get(id(obj))
    return entry[0] if entry and entry[1]() is obj else None


def number_of_storage(storage: torch.UntypedStorage) -> int | None:
    return _received_storages.get(storage._cdata, (None,))[0]


def was_received(obj: Any) -> bool:
    return number_of(obj) is not None


def return_by_reference(objects: Iterable[Any]) -> None:
    """In a worker: in the reply, those of ``objects`` that the caller sent stand for its own, unchanged."""
    _by_reference.update(id(obj) for obj in objects if was_received(obj))


class ReplyWriter(Writer):
    def __init__(self, spool: Spool | None) -> None:
        super().__init__(spool)
        self.attached: list[Spool] = []

    def persistent_id(self, obj: Any) -> Any:
        if id(obj) in _by_reference and (number := number_of(obj)) is not None:
            return "original", number
        if obj is ORIGINALS:
            return ("originals",)
        if type(obj) is Spool:
            self.attached.append(obj)
            return "spool", len(self.attached) - 1
        return super().persistent_id(obj)

    def reducer_override(self, obj: Any) -> Any:
        if type(obj).__name__ == "DTensor":
            raise pickle.PicklingError("it holds a shard; copy weights inside engine.full_parameters()")
        if type(obj) is torch.Tensor and obj.device.type == "xla":  # its own pickle would start XLA in the caller
            return torch.Tensor.detach, (obj.detach().cpu(),)
        return super().reducer_override(obj)


class ReplyReader(Reader):
    def __init__(self, spools: Sequence[Spool], originals: Originals) -> None:
        super().__init__()
        self.originals, self._attached = originals, spools[1:]
        self.open(spools[0])

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] == "original":
            return self.originals.objects[pid[1]]
        if pid[0] == "originals":
            return self.originals
        return self._attached[pid[1]] if pid[0] == "spool" else super().persistent_load(pid)


def pack_reply(value: Any) -> list[Spool]:
    writer = ReplyWriter(Spool())
    writer.dump((value, RemovableHandle.next_id))
    return [writer.seal(), *writer.attached]


def unpack_reply(spools: Sequence[Spool], originals: Originals) -> Any:
    value, next_hook = ReplyReader(spools, originals).load()
    RemovableHandle.next_id = max(RemovableHandle.next_id, next_hook)  # a hook with a used id replaces the other
    return value


def why_unsendable(value: Any) -> str | None:
    """The reason that ``value`` cannot be pickled, if there is one."""
    try:
        ReplyWriter(None).dump(value)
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
        if library_files.library_of(value):
            slots["__globals__"] = {}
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
    if isinstance(value, torch.Tensor):
        attributes += [(f".{name}", item) for name, item in autograd_state(value).items()]
    return [*attributes, (type(value).__name__, type(value))]
