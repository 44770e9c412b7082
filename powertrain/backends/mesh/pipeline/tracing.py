"""Traces one micro-batch through the code between the layers, to learn which stage needs which layer's output."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._functorch import is_functorch_wrapped_tensor  # these have no storage; no public test in 2.9 to 2.16
from torch.overrides import TorchFunctionMode

from powertrain.batches import leaves
from powertrain.compute.placeholders import Placeholder, unguarded
from powertrain.sharding.access.sharded_tensors import Alias, Sharded

T = TypeVar("T")
# These hand values to Python, where they may decide the control flow.
_READS = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__array__", "__bool__", "__int__", "__float__"}
_NOT_ACTIVATIONS = (Alias, Placeholder, Sharded)


def _activations(value: Any) -> list[torch.Tensor]:
    found = (v for v in leaves(value) if isinstance(v, torch.Tensor) and not isinstance(v, _NOT_ACTIVATIONS))
    return [tensor for tensor in found if tensor.layout == torch.strided and not is_functorch_wrapped_tensor(tensor)]


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage:
    with unguarded():
        return tensor.untyped_storage()


class DataflowTrace(TorchFunctionMode):
    """While it is entered, it notes for each tensor which calls of layers it was computed from.

    Attributes:
        calls: The layer's index and its stage, for each call in order.
        needed_by: For a stage, the indexes in ``calls`` whose outputs it needs.
    """

    def __init__(self, stage_count: int) -> None:
        super().__init__()
        self.calls: list[tuple[int, int]] = []
        self.needed_by: dict[int, set[int]] = collections.defaultdict(set)
        self._last_stage = stage_count - 1
        self._sources: dict[torch.UntypedStorage, set[int]] = {}
        self._is_in_layer = False

    @property
    def why_no_overlap(self) -> str | None:
        """Why the stages cannot work on different micro-batches at once; None if they can."""
        stages = [stage for _, stage in self.calls]
        if stages != sorted(stages):
            return "handle_batch goes back to an earlier stage, by a second call of the model or of a layer"
        return None if self._last_stage in stages else "the last stage has nothing to do"

    def _sources_of(self, value: Any) -> set[int]:
        return set().union(*(self._sources.get(_storage(tensor), ()) for tensor in _activations(value)))

    def record_call(self, layer: int, stage: int, inputs: Any, call: Callable[[], T]) -> T:
        """Return ``call()``, the output of a layer of ``stage`` for ``inputs``. What happens inside is not traced."""
        self._is_in_layer = True
        try:
            self.needed_by[stage] |= self._sources_of(inputs)
            self.calls.append((layer, stage))
            output = call()
            self._sources.update({_storage(tensor): {len(self.calls) - 1} for tensor in _activations([output])})
            return output
        finally:
            self._is_in_layer = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._is_in_layer or not (sources := self._sources_of([args, kwargs])):
            return result
        name = getattr(func, "__name__", "")
        written = _activations(args[:1] if name == "__setitem__" else result)
        for tensor in written:
            self._sources.setdefault(_storage(tensor), set()).update(sources)
        may_steer = name in _READS or not all(tensor.is_floating_point() for tensor in written)
        if self.calls[-1][1] == self._last_stage:  # from here on, the code computes the loss
            if written or may_steer:
                self.needed_by[self._last_stage] |= sources
        elif may_steer:
            for stage in range(self._last_stage + 1):
                self.needed_by[stage] |= sources
        return result

    def release_tensors(self) -> None:
        self._sources.clear()
