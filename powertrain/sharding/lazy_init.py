"""The option ``lazy_init``: builds a model by its own code, while each rank keeps only a shard of each large tensor.

A sharded tensor keeps its shape and address, and returns the memory pages outside its rank's shard to the operating
system. When its values are needed, each rank replays the operations that made them, and checks the result against a
checksum. Only if that fails on some rank are the shards all-gathered. So the initial weights are exactly those of an
ordinary build, which the meta device could not give.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import gc
import itertools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from powertrain.checkpoints import pages
from powertrain.checkpoints.shards import Shard
from powertrain.compat.dispatch import (
    TorchDispatchMode,
    dispatch_modes_disabled,
    torch_function_disabled,
    tree_leaves,
    written_arguments,
)
from powertrain.compat.patching import replaced_items
from powertrain.distributed.collectives import GroupCollectives
from powertrain.errors import ConfigError
from powertrain.heartbeat import beat
from powertrain.sharding.replay import FileCopy, History, Operation, Result, Zeros, is_host_tensor

MIN_BYTES = 2**14  # a smaller tensor is left alone
_KEPT_FULL = 2  # the latest tensors, since an initialiser works on one several times
_aten = torch.ops.aten
_OVERWRITES = {_aten.normal_, _aten.uniform_, _aten.fill_, _aten.zero_, _aten.copy_}
_ALLOCATES = {_aten.empty, _aten.empty_strided, _aten.empty_like, _aten.new_empty}
_NEED_NO_VALUES = {
    _aten.empty_like,
    _aten.zeros_like,
    _aten.ones_like,
    _aten.full_like,
    _aten.rand_like,
    _aten.randn_like,
    _aten.new_empty,
    _aten.new_zeros,
}
_EXPOSE_MEMORY = {"numpy", "tolist", "__array__", "__reduce_ex__", "__dlpack__", "untyped_storage", "storage"}
_RANKS_DIFFER = (
    "With lazy_init, all ranks have to make and read the same tensors while the model is built. "
    "Let nothing in get_model, get_optimizer or get_callbacks depend on the rank."
)


@dataclasses.dataclass
class _Entry:
    """A large storage that the build has made.

    Attributes:
        number: The same on every rank, since all run the same code.
        history: None if its values cannot be computed again.
        is_full: Whether all its values are in its memory.
        crc: Of all its values, when it was last sharded.
        file_copy: A copy into it that has been put off. Until that is made, it holds no values.
    """

    number: int
    history: History | None = None
    is_full: bool = True
    crc: int = 0
    file_copy: FileCopy | None = None


def loading_in_this_thread() -> AbstractContextManager[Any]:
    """``transformers`` would load weights in other threads, to which a dispatch mode does not apply."""
    return replaced_items(os.environ, {"HF_DEACTIVATE_ASYNC_LOAD": "1"})


def _host_tensors(value: Any) -> list[torch.Tensor]:
    return list(filter(is_host_tensor, tree_leaves(value)))


def _fills_storage(tensor: torch.Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes() and tensor.is_contiguous()


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def _as_zeros(tensor: torch.Tensor) -> Zeros:
    return Zeros(tensor.untyped_storage().nbytes())


def _crc(storage: torch.UntypedStorage) -> int:
    return pages.crc_of_memory(storage.data_ptr(), storage.nbytes())


class LazyInit(TorchDispatchMode):
    """Every rank builds the model in ``building``, calls ``finish``, and takes the weights in ``materialized``.

    Args:
        world: The collectives of all ranks.
    """

    def __init__(self, world: GroupCollectives) -> None:
        super().__init__()
        self._world = world
        self._entries: weakref.WeakKeyDictionary[torch.UntypedStorage, _Entry] = weakref.WeakKeyDictionary()
        self._storages: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()
        self._recent: collections.OrderedDict[int, None] = collections.OrderedDict()  # the numbers of the full ones
        self._numbers = itertools.count()

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """The context in which new tensors are sharded."""
        with loading_in_this_thread(), _MemoryAccess(self), self:
            yield

    # Following the build

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        if func.namespace != "aten":  # a library's own operator, or a collective, which may still run after the call
            self.release(_host_tensors([args, kwargs]))
            return func(*args, **kwargs)
        if (target := self._put_off_file_copy(func, args, kwargs)) is not None:
            return target
        written = _host_tensors(written_arguments(func, args, kwargs))
        self._before_write(written)
        inputs = [] if func.overloadpacket in _NEED_NO_VALUES else _host_tensors([args, kwargs])
        overwritten = None
        if func.overloadpacket in _OVERWRITES and written and _fills_storage(written[0]):
            overwritten = written[0].untyped_storage()
            if any(source.untyped_storage() is overwritten for source in inputs[1:]):
                overwritten = None
        for tensor in inputs:
            if tensor.untyped_storage() is not overwritten:
                self._restore(tensor.untyped_storage())
        if overwritten is not None and (entry := self._entries.get(overwritten)):
            entry.history, entry.is_full, entry.file_copy = Zeros(overwritten.nbytes()), True, None
        result = self._call_and_record(func, args, kwargs, {tensor.untyped_storage() for tensor in written})
        self._note_use([*inputs, *_host_tensors(result)])
        return result

    def _call_and_record(self, func: Any, args: Any, kwargs: Any, written: set[torch.UntypedStorage]) -> Any:
        operation = None
        if all(storage in self._entries for storage in written):  # a replay must write to nothing of the user's
            history_of = _as_zeros if func.overloadpacket in _NEED_NO_VALUES else self._history_of
            operation = Operation.record(func, (args, kwargs), history_of, MIN_BYTES)
        before = {tensor.untyped_storage() for tensor in _host_tensors([args, kwargs])}
        result = func(*args, **kwargs)
        for position, tensor in enumerate([*tree_leaves((args, kwargs)), *tree_leaves(result)]):
            if not is_host_tensor(tensor):
                continue
            storage = tensor.untyped_storage()
            is_new = storage not in before and self._add(storage)
            if is_new and func.overloadpacket in _ALLOCATES:  # so that what is computed from it can be replayed too
                pages.clear_pages(storage)
                self._entries[storage].history = Zeros(storage.nbytes())
            elif is_new or (storage in written and storage in self._entries):
                self._entries[storage].history = Result(operation, position) if operation else None
        return result

    def _add(self, storage: torch.UntypedStorage) -> bool:
        """Follow it from here on, if it is large and not followed yet."""
        if storage in self._entries or storage.nbytes() < MIN_BYTES or pages.is_mapped_from_file(storage):
            return False
        self._entries[storage] = entry = _Entry(next(self._numbers))
        self._storages[entry.number] = storage
        return True

    def _history_of(self, tensor: torch.Tensor) -> History | None:
        entry = self._entries.get(tensor.untyped_storage())
        return entry.history if entry else None

    def _note_use(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            if entry := self._entries.get(tensor.untyped_storage()):
                self._recent[entry.number] = None
                self._recent.move_to_end(entry.number)
            elif tensor.nbytes >= MIN_BYTES:
                pages.drop_file_pages(tensor)
        while len(self._recent) > _KEPT_FULL:
            self._shard_oldest()

    # Copies from mapped files

    def _file_copy_of(self, tensor: Any) -> FileCopy | None:
        if not is_host_tensor(tensor) or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            return None
        if (entry := self._entries.get(tensor.untyped_storage())) is None:
            return FileCopy(tensor.detach()) if pages.is_mapped_from_file(tensor.untyped_storage()) else None
        copy = entry.file_copy
        return copy if copy and (copy.source.shape, copy.dtypes[-1]) == (tensor.shape, tensor.dtype) else None

    def _put_off_file_copy(self, func: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
        """If the operator copies or casts all of a mapped tensor: its result, which has no values yet."""
        if func is _aten.copy_.default:
            target, copy = args[0], self._file_copy_of(args[1])
            if copy is None or not is_host_tensor(target) or target.untyped_storage() not in self._entries:
                return None
            if target.shape != copy.source.shape or not _fills_storage(target):
                return None
        elif func in (_aten._to_copy.default, _aten.clone.default) and (copy := self._file_copy_of(args[0])):
            options = {key: value for key, value in kwargs.items() if key != "non_blocking"}
            if torch.device(options.get("device") or "cpu").type != "cpu" or options.get("pin_memory"):
                return None
            target = torch.empty_like(args[0], **options)
            if not _fills_storage(target) or not self._add(target.untyped_storage()):
                return None
        else:
            return None
        entry = self._entries[target.untyped_storage()]
        entry.history, entry.is_full, entry.file_copy = None, False, copy.cast(target.dtype)
        pages.clear_pages(target.untyped_storage())
        beat()
        return target

    def _before_write(self, tensors: list[torch.Tensor]) -> None:
        """Make the copies that have been put off, before their source changes."""
        for tensor in tensors:
            if pages.is_mapped_from_file(tensor.untyped_storage()):
                for storage, entry in list(self._entries.items()):
                    if entry.file_copy and entry.file_copy.overlaps(tensor):
                        self._restore(storage)
                        self._note_use([_as_bytes(storage)])

    def _make_file_copy(self, storage: torch.UntypedStorage, entry: _Entry, copy: FileCopy) -> None:
        target = _as_bytes(storage).view(copy.dtypes[-1]).view(copy.source.shape)
        copy.read_into(Shard.of_all(target))
        entry.history, entry.file_copy = copy, None

    # Sharding a storage, and getting its values back

    def _shard_bytes(self, storage: torch.UntypedStorage) -> int:
        return storage.nbytes() // self._world.size  # every rank keeps the few bytes that are left over

    def _shard_oldest(self) -> None:
        storage = self._storages.get(self._recent.popitem(last=False)[0])
        if storage is not None and storage in self._entries and self._entries[storage].is_full:
            self._entries[storage].crc = _crc(storage)
            self._shard(storage)

    def _shard(self, storage: torch.UntypedStorage) -> None:
        start, size, rank = storage.data_ptr(), self._shard_bytes(storage), self._world.rank
        pages.discard_pages(start, start + rank * size)
        pages.discard_pages(start + (rank + 1) * size, start + self._world.size * size)
        self._entries[storage].is_full = False
        beat()

    def _restore(self, storage: torch.UntypedStorage) -> None:
        """Give a storage all its values. Every rank calls this."""
        entry = self._entries.get(storage)
        if entry is None or entry.is_full:
            return
        entry.is_full = True
        with dispatch_modes_disabled(), torch_function_disabled(), torch.no_grad():
            if entry.file_copy:
                self._make_file_copy(storage, entry, entry.file_copy)
                return
            replayed = _replayed(entry)
            numbers, sizes, crcs, (_, has_any_failed) = self._world.ranges_of(
                [entry.number, storage.nbytes(), entry.crc, replayed is None]
            )
            if numbers[0] != numbers[1] or sizes[0] != sizes[1]:
                raise ConfigError(_RANKS_DIFFER)
            as_bytes, group = _as_bytes(storage), self._world.host_group
            if replayed is None or has_any_failed:
                size = self._shard_bytes(storage)
                for rank in range(self._world.size):
                    dist.broadcast(as_bytes[rank * size : (rank + 1) * size], group=group, group_src=rank)
                return
            as_bytes.copy_(_as_bytes(replayed))
            if crcs[0] != crcs[1]:  # as after an ordinary build, rank 0's values count
                dist.broadcast(as_bytes, group=group, group_src=0)

    def release(self, tensors: Iterable[torch.Tensor]) -> None:
        """Give tensors all their values, and never shard them again. Every rank calls this, with the same ones."""
        with dispatch_modes_disabled(), torch_function_disabled():
            plain = _host_tensors(list(tensors))
            self._before_write(plain)
            for tensor in plain:
                self._restore(tensor.untyped_storage())
                self._entries.pop(tensor.untyped_storage(), None)

    # After the build

    def finish(self, parameters: Iterable[torch.nn.Parameter]) -> dict[torch.nn.Parameter, FileCopy]:
        """Leave ``parameters`` sharded, and give all else that the build has made, such as buffers, its values.

        Returns:
            The parameters that are nothing but copies from mapped files. Each rank can read its own slice of them.
        """
        while self._recent:
            self._shard_oldest()
        gc.collect()
        weights = list(parameters)
        storages = {weight.untyped_storage() for weight in _host_tensors(weights)}
        others = {entry.number: storage for storage, entry in self._entries.items() if storage not in storages}
        if not self._world.is_same(sorted(others)):
            raise ConfigError(_RANKS_DIFFER)
        for number in sorted(others):
            self._restore(others[number])
            del self._entries[others[number]]
        copies = {weight: self._file_copy_of(weight) for weight in weights}
        ranges = self._world.ranges_of([_identity(copy) for copy in copies.values()])
        agreed = {}
        for (weight, copy), (least, greatest) in zip(copies.items(), ranges):
            if least != greatest:  # the ranks have read different files
                self.release([weight])
            elif copy and least >= 0:
                agreed[weight] = copy
        return agreed

    def is_sharded(self, tensor: torch.Tensor) -> bool:
        """If so, it has values only within ``materialized``, and there the same on all ranks."""
        return is_host_tensor(tensor) and tensor.untyped_storage() in self._entries

    @contextlib.contextmanager
    def materialized(self, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
        """A context in which tensors have all their values, for a backend to copy. Every rank enters it."""
        numbers = [self._entries[tensor.untyped_storage()].number for tensor in tensors if self.is_sharded(tensor)]
        for number in numbers:
            self._restore(self._storages[number])
        yield
        for number in numbers:
            if (storage := self._storages.get(number)) is not None:  # the backend has usually dropped it
                self._shard(storage)


def _identity(copy: FileCopy | None) -> int:
    """A number that tells the ranks whether they have the same file. It is -1 if there is none to rely on."""
    return pages.sampled_crc(copy.source) if copy and pages.is_as_in_file(copy.source) else -1


def _replayed(entry: _Entry) -> torch.UntypedStorage | None:
    """None if the values may not be the same again, as after a write that no operator has made."""
    try:
        storage = None if entry.history is None else entry.history.replay()
    except (RuntimeError, IndexError):
        return None
    beat()
    return storage if storage is not None and _crc(storage) == entry.crc else None


class _MemoryAccess(TorchFunctionMode):
    """Catches the calls that read or give out a tensor's memory without reaching the dispatcher."""

    def __init__(self, lazy_init: LazyInit) -> None:
        super().__init__()
        self._lazy_init = lazy_init

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _EXPOSE_MEMORY:
            self._lazy_init.release(args[:1])
        return func(*args, **(kwargs or {}))
