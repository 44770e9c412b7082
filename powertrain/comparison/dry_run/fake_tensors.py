"""Fake tensors, which have shapes but no values, and a count of the memory that they would take.

The weights are fake, and so is all that is computed from them. Torch's ``FakeTensorMode`` would make the data and the
run's own bookkeeping fake too, and DDP does not take its tensors. Here a fake tensor is a plain CPU tensor whose memory
is never written, and so takes none. An operator on one is skipped, and its meta kernel gives the results' shapes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import mmap
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from powertrain.compat.dispatch import TorchDispatchMode, torch_function_disabled, tree_map_only
from powertrain.compat.fakes import is_tracing_shapes, schema_of
from powertrain.compat.patching import replaced
from powertrain.compat.tensors import storage_id

_aten = torch.ops.aten
_LARGE_BYTES = 2**20  # a new floating-point tensor of this size is fake, also if no weight has entered it
_MAP_NORESERVE = 0x4000  # Linux's
_READ_NO_VALUES = {
    *(_aten.empty_like, _aten.zeros_like, _aten.ones_like, _aten.full_like, _aten.rand_like, _aten.randn_like),
    *(_aten.new_empty, _aten.new_empty_strided, _aten.new_zeros, _aten.new_ones, _aten.new_full),
}


class ValuesNeededError(BaseException):
    """The code cannot go on without a fake tensor's values. No ``except Exception`` of the user's takes a way round."""


@dataclasses.dataclass
class Allocation:
    """One storage that is alive. ``made_by`` is the operator, if it was made during the dry run."""

    nbytes: int = 0
    is_fake: bool = False
    made_by: Any = None


class _Result(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int  # of its storage
    offset: int
    view_of: int | None  # the position of the input whose storage it shares


def _is_wrapper(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _tensors_in(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _tensors_in(value)


def _signature(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_signature, value)) if isinstance(value, (list, tuple)) else (type(value), value)


def _untouched_storage(nbytes: int) -> torch.UntypedStorage:
    try:
        return torch.UntypedStorage(nbytes, device="cpu")
    except RuntimeError:  # the system refuses one allocation that exceeds its memory
        if sys.platform != "linux":
            raise
        pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        return torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()


class FakeTensors(TorchDispatchMode):
    """Within ``active()``, every parameter is fake. A number that is read from a fake tensor is 1.

    Attributes:
        allocations: By the storage's id.
        nbytes: Of them all.
        peak: The most that ``nbytes`` has been. It may be set back.
        on_read: Is given each fake tensor whose values are read.
        on_weights: Is called whenever an operator takes a parameter.
    """

    def __init__(self) -> None:
        super().__init__()
        self.allocations: dict[int, Allocation] = {}
        self.nbytes = self.peak = 0
        self.on_read: Callable[[torch.Tensor], None] | None = None
        self.on_weights: Callable[[], None] | None = None
        self._results: dict[Any, Any] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        resize, to_list, to_numpy = torch.UntypedStorage.resize_, torch.Tensor.tolist, torch.Tensor.numpy

        # These three reach no dispatch mode.
        def counted_resize(storage: torch.UntypedStorage, nbytes: int) -> Any:
            result = resize(storage, nbytes)
            if storage_id(storage) in self.allocations:
                self._count(storage)
            return result

        def listed(tensor: torch.Tensor) -> Any:
            if self._reads_fake(tensor):  # in a list of flags, each would stand for a fault
                tensor = torch.full(tensor.shape, tensor.dtype != torch.bool).to(tensor.dtype)
            return to_list(tensor)

        def as_array(tensor: torch.Tensor, **options: Any) -> Any:
            self._reads_fake(tensor)
            return to_numpy(tensor, **options)

        with (
            replaced(torch.UntypedStorage, "resize_", counted_resize),
            replaced(torch.Tensor, "tolist", listed),
            replaced(torch.Tensor, "numpy", as_array),
            self,
        ):
            yield

    # Memory

    def add(self, tensor: torch.Tensor, is_fake: bool = False, made_by: Any = None) -> None:
        """Count the tensor's storage, and with ``is_fake`` take its values for unknown from here on."""
        if tensor.layout == torch.strided and not tensor.is_meta and not _is_wrapper(tensor):
            self._count(tensor.untyped_storage(), made_by).is_fake |= is_fake

    def _count(self, storage: torch.UntypedStorage, made_by: Any = None) -> Allocation:
        key = storage_id(storage)
        if (allocation := self.allocations.get(key)) is None:
            allocation = self.allocations[key] = Allocation(made_by=made_by)
            weakref.finalize(storage, self._release, key).atexit = False
        size = self._size_of(storage, allocation)
        self.nbytes += size - allocation.nbytes
        allocation.nbytes = size
        self.peak = max(self.peak, self.nbytes)
        return allocation

    def _size_of(self, storage: torch.UntypedStorage, allocation: Allocation) -> int:
        return storage.nbytes()

    def _release(self, key: int) -> None:
        self.nbytes -= self.allocations.pop(key).nbytes

    def is_fake(self, tensor: torch.Tensor) -> bool:
        with torch_function_disabled():
            if tensor.layout != torch.strided or _is_wrapper(tensor):
                return False
            allocation = self.allocations.get(storage_id(tensor.untyped_storage()))
        return allocation is not None and allocation.is_fake

    def _reads_fake(self, tensor: torch.Tensor) -> bool:
        is_fake = self.is_fake(tensor)
        if is_fake and self.on_read:
            self.on_read(tensor)
        return is_fake

    # Operators

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_tracing_shapes():
            return func(*args, **kwargs)
        with torch_function_disabled():
            inputs = list(_tensors_in((*args, *kwargs.values())))
            for tensor in inputs:
                if isinstance(tensor, nn.Parameter):
                    self.add(tensor, is_fake=True)
                    if self.on_weights:
                        self.on_weights()
            if not any(map(_is_wrapper, inputs)):
                return self._run(func, args, kwargs, inputs)
        return NotImplemented  # a subclass such as DTensor goes first, and comes back with the tensors within it

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[torch.Tensor]) -> Any:
        if func.is_view or any(tensor.is_meta for tensor in inputs) or str(kwargs.get("device")) == "meta":
            return func(*args, **kwargs)
        has_fake = any(map(self.is_fake, inputs))
        if func.namespace in ("c10d", "_c10d_functional"):  # the fake process group takes these
            return self._run_real(func, args, kwargs, inputs, gives_fake=has_fake)
        if torch.Tag.inplace_view in func.tags or func.overloadpacket in (_aten.set_, _aten.resize_):
            return self._run_real(func, args, kwargs, inputs)
        if func.overloadpacket in _READ_NO_VALUES or (not inputs and "device" in kwargs):
            results = self._results_of(func, args, kwargs, inputs) if has_fake or not inputs else None
            if isinstance(results, _Result) and results.dtype.is_floating_point and results.nbytes >= _LARGE_BYTES:
                return self._build(results, func, inputs)
            has_fake = False
        if not has_fake:
            return self._run_real(func, args, kwargs, inputs)
        if torch.Tag.data_dependent_output in func.tags:
            is_number = func is _aten._local_scalar_dense.default
            if self.on_read:
                self.on_read(args[0] if is_number else torch.ones((), dtype=torch.bool))
            return func(torch.ones((), dtype=args[0].dtype)) if is_number else True
        return self._run_fake(func, args, kwargs, inputs)

    def _run_real(
        self, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[torch.Tensor], gives_fake: bool = False
    ) -> Any:
        if gives_fake and func.namespace == "c10d":  # its first argument is what it writes
            for tensor in _tensors_in(args[:1]):
                self.add(tensor, is_fake=True)
        result = func(*args, **kwargs)
        given = {storage_id(tensor.untyped_storage()) for tensor in inputs if tensor.layout == torch.strided}
        for tensor in _tensors_in([result]):
            if tensor.layout == torch.strided:
                key = storage_id(tensor.untyped_storage())
                if key not in given or key in self.allocations:  # so a view of the data set does not count that
                    self.add(tensor, gives_fake, func)
        return result

    def _run_fake(self, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[torch.Tensor]) -> Any:
        schema = schema_of(func)
        given = {**dict(zip((argument.name for argument in schema.arguments), args)), **kwargs}
        written = [given.get(one.name) for one in schema.arguments if one.alias_info and one.alias_info.is_write]
        outs = [given[one.name] for one in schema.arguments if one.is_out]
        for tensor in _tensors_in(written):
            self.add(tensor, is_fake=True)
        if not schema.returns:
            return None
        if written and all(one.alias_info for one in schema.returns):
            if any(not out.numel() for out in _tensors_in(outs)):  # the operator would give it its shape
                results = self._results_of(func, args, kwargs, inputs)
                for out, result in zip(outs, [results] if isinstance(results, _Result) else results):
                    self.add(out.resize_(result.shape))
            return written[0] if len(schema.returns) == 1 else tuple(outs or written)
        if func is _aten.index.Tensor:
            args = args[0], [index for one in args[1] for index in self._as_indexes(one)]
            inputs = list(_tensors_in(args))
        return self._build(self._results_of(func, args, kwargs, inputs), func, inputs)

    def _as_indexes(self, index: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        """A mask that the data has given, as in ``logits[labels >= 0]``, tells the result's shape."""
        is_known_mask = index is not None and index.dtype == torch.bool and not self.is_fake(index)
        return index.nonzero().unbind(1) if index is not None and is_known_mask else (index,)

    def _results_of(self, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[torch.Tensor]) -> Any:
        """What the operator returns, with a ``_Result`` for each tensor. Layers repeat, so this is cached."""
        if any(tensor.layout != torch.strided for tensor in inputs):
            raise ValuesNeededError("it has sparse tensors, whose size depends on their values")
        key = func, _signature(args), tuple(kwargs), _signature(tuple(kwargs.values()))
        if key in self._results:
            return self._results[key]
        meta_args, meta_kwargs = tree_map_only(torch.Tensor, _on_meta, (args, kwargs))
        if "device" in kwargs:
            meta_kwargs["device"] = torch.device("meta")
        if kwargs.get("pin_memory"):
            meta_kwargs["pin_memory"] = False
        try:
            results = (_grouped_mm if func is _aten._grouped_mm.default else func)(*meta_args, **meta_kwargs)
        except Exception as error:
            name = func.overloadpacket.__name__
            if torch.Tag.dynamic_output_shape in func.tags:
                raise ValuesNeededError(f"the shape of what `{name}` gives depends on computed values") from None
            cause = "" if isinstance(error, NotImplementedError) else f" ({str(error).splitlines()[0]})"
            raise ValuesNeededError(f"torch cannot run `{name}` on fake tensors{cause}") from None
        if any(tensor.layout != torch.strided for tensor in _tensors_in([results])):
            raise ValuesNeededError("it has sparse tensors, whose size depends on their values")
        sources = [storage_id(one.untyped_storage()) for one in _tensors_in((*meta_args, *meta_kwargs.values()))]
        self._results[key] = tree_map_only(torch.Tensor, functools.partial(_describe, sources=sources), results)
        return self._results[key]

    def _build(self, results: Any, func: Any, inputs: list[torch.Tensor]) -> Any:
        if not isinstance(results, _Result):
            is_several = isinstance(results, (list, tuple))
            return type(results)([self._build(one, func, inputs) for one in results]) if is_several else results
        if results.view_of is None:
            tensor = torch.empty(0, dtype=results.dtype, device="cpu")
            tensor.set_(_untouched_storage(results.nbytes), results.offset, results.shape, results.strides)
        else:
            source = inputs[results.view_of]
            tensor = source.as_strided(results.shape, results.strides, source.storage_offset() + results.offset)
        self.add(tensor, is_fake=True, made_by=func)
        return tensor


def _grouped_mm(first: torch.Tensor, second: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """For a mixture's experts. The meta kernel takes only bf16, where the real ones take any type."""
    return _aten._grouped_mm(first.bfloat16(), second.bfloat16(), *args, **kwargs).to(first.dtype)


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _describe(tensor: torch.Tensor, sources: list[int]) -> _Result:
    storage = tensor.untyped_storage()
    view_of = sources.index(storage_id(storage)) if storage_id(storage) in sources else None
    offset = int(tensor.storage_offset())
    return _Result(tuple(tensor.shape), tensor.stride(), tensor.dtype, storage.nbytes(), offset, view_of)
