"""Records the operations that give a storage its values, so that a rank can compute those again by itself."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

from powertrain.checkpoints.pages import clear_pages, drop_file_pages, is_mapped_from_file
from powertrain.checkpoints.shards import Shard
from powertrain.compat.dispatch import tree_flatten, tree_leaves, tree_unflatten

_MOST_OPERATIONS = 64  # of one replay. A weight that is filled row by row, or from all before it, would take too long.


def is_host_tensor(value: Any) -> bool:
    """Whether it is a plain, dense tensor in host memory."""
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_quantized and not value.is_nested
    return is_plain and value.is_cpu and value.layout == torch.strided


@dataclasses.dataclass(frozen=True, eq=False)
class Zeros:
    """A storage that has not been written to, or that is about to be overwritten."""

    nbytes: int
    operation_count = 0

    def replay(self) -> torch.UntypedStorage:
        storage = torch.UntypedStorage(self.nbytes, device="cpu")
        clear_pages(storage)
        return storage


@dataclasses.dataclass(frozen=True, eq=False)
class Result:
    """A storage as an operation has left it.

    Attributes:
        operation: It has made the storage, or written to it.
        position: Of a tensor on that storage, among the leaves of the operation's arguments and then of its result.
    """

    operation: Operation
    position: int

    @property
    def operation_count(self) -> int:
        return self.operation.operation_count

    def replay(self) -> torch.UntypedStorage:
        return self.operation.run()[self.position].untyped_storage()


@dataclasses.dataclass(frozen=True)
class _View:
    """Stands for a large tensor among an operation's arguments."""

    history: History
    dtype: torch.dtype
    geometry: tuple[Any, ...]  # the offset, shape and strides

    def on(self, storage: torch.UntypedStorage) -> torch.Tensor:
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, *self.geometry)


@contextlib.contextmanager
def _set_to(read: Callable[[], Any], write: Callable[[Any], Any], value: Any) -> Iterator[None]:
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


class Operation:
    """A call of one of torch's operators, with all that its result depends on."""

    def __init__(self, func: Any, leaves: list[Any], structure: Any) -> None:
        self._func, self._leaves, self._structure = func, leaves, structure
        self._histories = {leaf.history for leaf in leaves if isinstance(leaf, _View)}
        self.operation_count: int = 1 + sum(history.operation_count for history in self._histories)
        self._default_dtype = torch.get_default_dtype()
        self._generator = next((leaf for leaf in leaves if isinstance(leaf, torch.Generator)), torch.default_generator)
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        self._generator_state = self._generator.get_state() if is_random else None

    @classmethod
    def record(
        cls, func: Any, arguments: Any, history_of: Callable[[torch.Tensor], History | None], small_bytes: int
    ) -> Operation | None:
        """Call this just before the operator. Returns None if it cannot be replayed.

        Args:
            func: The operator.
            arguments: Its positional and keyword arguments.
            history_of: Of a tensor's storage, if that is known.
            small_bytes: A tensor of fewer bytes needs no history, since it is copied.
        """
        leaves, structure = tree_flatten(arguments)
        for position, leaf in enumerate(leaves):
            if not isinstance(leaf, (torch.Tensor, torch.UntypedStorage, torch.TypedStorage)):
                continue
            if not isinstance(leaf, torch.Tensor) or not is_host_tensor(leaf):
                return None
            if (history := history_of(leaf)) is not None:
                leaves[position] = _View(history, leaf.dtype, (leaf.storage_offset(), leaf.shape, leaf.stride()))
            elif min(leaf.nbytes, leaf.untyped_storage().nbytes()) < small_bytes:
                leaves[position] = _compact_copy(leaf)
            elif is_mapped_from_file(leaf.untyped_storage()):
                leaves[position] = leaf.detach()
            else:
                return None
        operation = cls(func, leaves, structure)
        return operation if operation.operation_count <= _MOST_OPERATIONS else None

    def run(self) -> list[Any]:
        """Returns the leaves of its arguments and of its result. It leaves no trace in any generator."""
        storages = {history: history.replay() for history in self._histories}
        leaves = [leaf.on(storages[leaf.history]) if isinstance(leaf, _View) else leaf for leaf in self._leaves]
        args, kwargs = tree_unflatten(leaves, self._structure)
        with contextlib.ExitStack() as stack:
            stack.enter_context(_set_to(torch.get_default_dtype, torch.set_default_dtype, self._default_dtype))
            if self._generator_state is not None:
                stack.enter_context(
                    _set_to(self._generator.get_state, self._generator.set_state, self._generator_state)
                )
            result = self._func(*args, **kwargs)
        for leaf in self._leaves:
            if isinstance(leaf, torch.Tensor):
                drop_file_pages(leaf)
        return [*leaves, *tree_leaves(result)]


def _compact_copy(tensor: torch.Tensor) -> torch.Tensor:
    """An expanded tensor stays expanded."""
    first = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
    return tensor.detach()[first].clone().expand(tensor.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class FileCopy:
    """A copy of a contiguous tensor that is mapped from a file. It is put off, since a rank may need only a slice.

    Attributes:
        source: The mapped tensor.
        dtypes: Those that it is cast to, in turn.
    """

    source: torch.Tensor
    dtypes: tuple[torch.dtype, ...] = ()
    operation_count = 1

    def cast(self, dtype: torch.dtype) -> FileCopy:
        return FileCopy(self.source, (*self.dtypes, dtype))

    def overlaps(self, tensor: torch.Tensor) -> bool:
        """Whether a write to ``tensor`` may change the source. Several storages may map one part of a file."""
        start, end = _addresses(tensor)
        own_start, own_end = _addresses(self.source)
        return start < own_end and own_start < end

    def read_into(self, shard: Shard) -> None:
        values = shard.within(self.source)
        for dtype in self.dtypes:
            values = values.to(dtype)
        shard.tensor.copy_(values)
        drop_file_pages(self.source)

    def replay(self) -> torch.UntypedStorage:
        copy = torch.empty_like(self.source, dtype=self.dtypes[-1])
        self.read_into(Shard.of_all(copy))
        return copy.untyped_storage()


History = Zeros | Result | FileCopy  # how to compute a storage's values again


def _addresses(tensor: torch.Tensor) -> tuple[int, int]:
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr(), tensor.data_ptr() + span * tensor.itemsize
