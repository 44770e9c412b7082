"""The option ``lazy_init``: builds a model by its own code, while each rank keeps only a shard of each large tensor.

A sharded tensor keeps its shape and address, and returns the memory pages outside its rank's shard to the operating
system. An operation that needs its values all-gathers it first. So the initial weights are exactly those of an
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

from powertrain.checkpoints.pages import discard_pages, drop_file_pages, is_mapped_from_file
from powertrain.compat.dispatch import TorchDispatchMode, dispatch_modes_disabled, torch_function_disabled, tree_leaves
from powertrain.compat.patching import replaced_items
from powertrain.distributed.collectives import GroupCollectives
from powertrain.errors import ConfigError
from powertrain.heartbeat import beat

MIN_BYTES = 2**14  # a smaller tensor is left alone
_KEPT_FULL = 2  # the latest tensors, since an initialiser works on one several times
_aten = torch.ops.aten
_OVERWRITES = {_aten.normal_, _aten.uniform_, _aten.fill_, _aten.zero_, _aten.copy_}
_NEED_NO_VALUES = {
    _aten.empty_like,
    _aten.zeros_like,
    _aten.ones_like,
    _aten.full_like,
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
    """A large storage that the build has made."""

    number: int  # the same on every rank, since all run the same code
    is_full: bool = True


def loading_in_this_thread() -> AbstractContextManager[Any]:
    """``transformers`` would load weights in other threads, to which a dispatch mode does not apply."""
    return replaced_items(os.environ, {"HF_DEACTIVATE_ASYNC_LOAD": "1"})


def _host_tensors(value: Any) -> list[torch.Tensor]:
    tensors = (leaf for leaf in tree_leaves(value) if type(leaf) in (torch.Tensor, torch.nn.Parameter))
    return [t for t in tensors if not torch.nn.parameter.is_lazy(t) and t.is_cpu and t.layout == torch.strided]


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

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or func.namespace != "aten":
            return func(*args, **kwargs)
        inputs = [] if func.overloadpacket in _NEED_NO_VALUES else _host_tensors([args, kwargs])
        overwrites_first = func.overloadpacket in _OVERWRITES and bool(inputs) and inputs[0] is args[0]
        for position, tensor in reversed(list(enumerate(inputs))):  # the target last, since it may be a source too
            storage = tensor.untyped_storage()
            is_target = overwrites_first and position == 0
            self._all_gather(storage, is_target and tensor.nbytes == storage.nbytes() and tensor.is_contiguous())
        result = func(*args, **kwargs)
        used = {tensor.untyped_storage(): tensor for tensor in inputs}
        for tensor in _host_tensors(result):
            storage = tensor.untyped_storage()
            if storage not in used and storage not in self._entries and storage.nbytes() >= MIN_BYTES:
                self._entries[storage] = entry = _Entry(next(self._numbers))
                self._storages[entry.number] = storage
            used[storage] = tensor
        for storage, tensor in used.items():
            if storage in self._entries:
                self._recent[self._entries[storage].number] = None
                self._recent.move_to_end(self._entries[storage].number)
            elif tensor.nbytes >= MIN_BYTES:
                drop_file_pages(tensor)
        self._shard_oldest(keep=_KEPT_FULL)
        return result

    def _shard_bytes(self, storage: torch.UntypedStorage) -> int:
        return storage.nbytes() // self._world.size  # every rank keeps the few bytes that are left over

    def _shard_oldest(self, keep: int) -> None:
        while len(self._recent) > keep:
            storage = self._storages.get(self._recent.popitem(last=False)[0])
            if storage is not None and storage in self._entries:
                start, size, rank = storage.data_ptr(), self._shard_bytes(storage), self._world.rank
                discard_pages(start, start + rank * size)
                discard_pages(start + (rank + 1) * size, start + self._world.size * size)
                self._entries[storage].is_full = False
                beat()

    def _all_gather(self, storage: torch.UntypedStorage, will_be_overwritten: bool = False) -> None:
        entry = self._entries.get(storage)
        if entry is None or entry.is_full:
            return
        entry.is_full = True
        if will_be_overwritten:
            return
        with dispatch_modes_disabled(), torch_function_disabled():
            self._check_same((entry.number, storage.nbytes()))
            as_bytes = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
            size = self._shard_bytes(storage)
            for rank in range(self._world.size):
                dist.broadcast(as_bytes[rank * size : (rank + 1) * size], group=self._world.host_group, group_src=rank)

    def _check_same(self, value: Any) -> None:
        if len(set(self._world.all_gather_object(value).values())) > 1:
            raise ConfigError(_RANKS_DIFFER)

    def release(self, tensors: Iterable[torch.Tensor]) -> None:
        """All-gather tensors, and never shard them again. Every rank calls this, with the same ones."""
        for tensor in _host_tensors(list(tensors)):
            self._all_gather(tensor.untyped_storage())
            self._entries.pop(tensor.untyped_storage(), None)

    @contextlib.contextmanager
    def materialized(self, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
        """A context in which tensors have all their values, for a backend to copy. Every rank enters it."""
        entries = (self._entries.get(tensor.untyped_storage()) for tensor in _host_tensors(list(tensors)))
        for number in [entry.number for entry in entries if entry]:
            self._all_gather(self._storages[number])
            self._recent[number] = None
        yield
        self._shard_oldest(keep=0)

    def needs_no_broadcast(self, tensor: torch.Tensor) -> bool:
        """Whether it is the same on all ranks anyway, because it is all-gathered from shards or mapped from a file."""
        storage = tensor.untyped_storage() if _host_tensors(tensor) else None
        return storage is not None and (storage in self._entries or is_mapped_from_file(storage))

    def finish(self, parameters: Iterable[torch.Tensor]) -> None:
        """Leave ``parameters`` sharded, and all-gather all else that the build has made, such as buffers."""
        self._shard_oldest(keep=0)
        gc.collect()
        weights = {parameter.untyped_storage() for parameter in _host_tensors(list(parameters))}
        others = {entry.number: storage for storage, entry in self._entries.items() if storage not in weights}
        self._check_same(frozenset(others))
        for number in sorted(others):
            self._all_gather(others[number])
            del self._entries[others[number]]


class _MemoryAccess(TorchFunctionMode):
    """Catches the calls that read or give out a tensor's memory without reaching the dispatcher."""

    def __init__(self, lazy_init: LazyInit) -> None:
        super().__init__()
        self._lazy_init = lazy_init

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _EXPOSE_MEMORY:
            self._lazy_init.release(args[:1])
        return func(*args, **(kwargs or {}))
