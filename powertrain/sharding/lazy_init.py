"""``lazy_init``: builds a model by its own code, while each process keeps only its share of every large tensor."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import gc
import itertools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from powertrain.checkpoints.pages import discard_pages, drop_file_pages, is_mapped_from_file
from powertrain.distributed.collectives import GroupCollectives
from powertrain.errors import ConfigError
from powertrain.heartbeat import beat

LEAST_BYTES = 2**14
_KEPT_WHOLE = 2  # the latest tensors, since an initialiser works on one several times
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
_NOT_ALIKE = (
    "With lazy_init, all processes have to make and read the same tensors while the model is built. "
    "Let nothing in get_model, get_optimizer or get_callbacks depend on the rank."
)
_PAST_TORCH = {"numpy", "tolist", "__array__", "__reduce_ex__", "__dlpack__", "untyped_storage", "storage"}


@dataclasses.dataclass
class _Entry:
    number: int  # the same in every process, since all run the same code
    is_whole: bool = True


def _on_host(value: Any) -> list[torch.Tensor]:
    tensors = (leaf for leaf in tree_leaves(value) if type(leaf) in (torch.Tensor, torch.nn.Parameter))
    return [t for t in tensors if not torch.nn.parameter.is_lazy(t) and t.is_cpu and t.layout == torch.strided]


class LazyInit(TorchDispatchMode):
    """A parked tensor keeps its shape and address, and gives back the memory of the other processes' shares.

    An operation that needs it gathers it first. So the values are exactly those of an ordinary build.
    """

    def __init__(self, peers: GroupCollectives) -> None:
        super().__init__()
        self.peers = peers
        self._entries: weakref.WeakKeyDictionary[torch.UntypedStorage, _Entry] = weakref.WeakKeyDictionary()
        self._storages: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()
        self._recent: collections.OrderedDict[int, None] = collections.OrderedDict()
        self._numbers = itertools.count()

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        # transformers would load in threads, which do not see this.
        with mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"), _Escapes(self), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or func.namespace != "aten":
            return func(*args, **kwargs)
        inputs = [] if func.overloadpacket in _NEED_NO_VALUES else _on_host([args, kwargs])
        is_replaced = func.overloadpacket in _OVERWRITES and bool(inputs) and inputs[0] is args[0]
        for place, tensor in reversed(list(enumerate(inputs))):  # the target last, since it may be a source too
            storage = tensor.untyped_storage()
            self._gather(
                storage, is_replaced and not place and tensor.nbytes == storage.nbytes() and tensor.is_contiguous()
            )
        result = func(*args, **kwargs)
        used = {tensor.untyped_storage(): tensor for tensor in inputs}
        for tensor in _on_host(result):
            storage = tensor.untyped_storage()
            if storage not in used and storage not in self._entries and storage.nbytes() >= LEAST_BYTES:
                self._entries[storage] = entry = _Entry(next(self._numbers))
                self._storages[entry.number] = storage
            used[storage] = tensor
        for storage, tensor in used.items():
            if storage in self._entries:
                self._recent[self._entries[storage].number] = None
                self._recent.move_to_end(self._entries[storage].number)
            elif tensor.nbytes >= LEAST_BYTES:
                drop_file_pages(tensor)
        self._park(keep=_KEPT_WHOLE)
        return result

    def _share(self, storage: torch.UntypedStorage) -> int:
        return storage.nbytes() // self.peers.size  # all keep the few bytes that are left over

    def _park(self, keep: int) -> None:
        while len(self._recent) > keep:
            storage = self._storages.get(self._recent.popitem(last=False)[0])
            if storage is not None and storage in self._entries:
                start, share, rank = storage.data_ptr(), self._share(storage), self.peers.rank
                discard_pages(start, start + rank * share)
                discard_pages(start + (rank + 1) * share, start + self.peers.size * share)
                self._entries[storage].is_whole = False
                beat()

    def _gather(self, storage: torch.UntypedStorage, is_replaced: bool = False) -> None:
        entry = self._entries.get(storage)
        if entry is None or entry.is_whole:
            return
        entry.is_whole = True
        if is_replaced:
            return
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            if len(set(self.peers.all_gather_object((entry.number, storage.nbytes())).values())) > 1:
                raise ConfigError(_NOT_ALIKE)
            raw, share = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage), self._share(storage)
            for rank in range(self.peers.size):
                dist.broadcast(raw[rank * share : (rank + 1) * share], group=self.peers.host_group, group_src=rank)

    def release(self, tensors: Iterable[torch.Tensor]) -> None:
        """Make them whole for good. Every process calls this, with the same ones."""
        for tensor in _on_host(list(tensors)):
            self._gather(tensor.untyped_storage())
            self._entries.pop(tensor.untyped_storage(), None)

    @contextlib.contextmanager
    def whole(self, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
        """For an engine that takes its copies. Afterwards they are parked again, if anything still holds them."""
        entries = (self._entries.get(tensor.untyped_storage()) for tensor in _on_host(list(tensors)))
        for number in [entry.number for entry in entries if entry]:
            self._gather(self._storages[number])
            self._recent[number] = None
        yield
        self._park(keep=0)

    def needs_no_broadcast(self, tensor: torch.Tensor) -> bool:
        """What is put together from shares, or mapped from a file, is the same everywhere."""
        storage = tensor.untyped_storage() if _on_host(tensor) else None
        return storage is not None and (storage in self._entries or is_mapped_from_file(storage))

    def finish(self, parameters: Iterable[torch.Tensor]) -> None:
        """Park all, and then release what is not among ``parameters``: buffers, say."""
        self._park(keep=0)
        gc.collect()
        weights = {parameter.untyped_storage() for parameter in _on_host(list(parameters))}
        others = {entry.number: storage for storage, entry in self._entries.items() if storage not in weights}
        if len(set(self.peers.all_gather_object(frozenset(others)).values())) > 1:
            raise ConfigError(_NOT_ALIKE)
        for number in sorted(others):
            self._gather(others[number])
            del self._entries[others[number]]


class _Escapes(TorchFunctionMode):
    """These calls read or hand out a tensor's memory without an operation."""

    def __init__(self, parking: LazyInit) -> None:
        super().__init__()
        self.parking = parking

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _PAST_TORCH:
            self.parking.release(args[:1])
        return func(*args, **(kwargs or {}))
