"""Follows one micro-batch through the code between the layers, to learn which stage needs which layer's output."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.overrides import TorchFunctionMode

from powertrain.batches import leaves
from powertrain.sharding.access.sharded_tensors import Alias, Sharded
from powertrain.sharding.placeholders import Placeholder, unguarded

# They hand values to Python, where they may decide what happens next.
_READS = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__array__", "__bool__", "__int__", "__float__"}
_NO_OUTPUTS = (Alias, Placeholder, Sharded)


def _tensors(value: Any) -> list[torch.Tensor]:
    found = (leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor) and not isinstance(leaf, _NO_OUTPUTS))
    return [tensor for tensor in found if tensor.layout == torch.strided and not is_functorch_wrapped_tensor(tensor)]


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage:
    with unguarded():
        return tensor.untyped_storage()


class Flow(TorchFunctionMode):
    def __init__(self, stage_count: int) -> None:
        super().__init__()
        self.last = stage_count - 1
        self.calls: list[tuple[int, int]] = []  # the layer and the stage of each
        self.needs: dict[int, set[int]] = collections.defaultdict(set)  # for a stage, places among the calls
        self._sources: dict[torch.UntypedStorage, set[int]] = {}
        self._is_paused = False

    @property
    def obstacle(self) -> str | None:
        """Why the stages cannot work on different micro-batches at once."""
        stages = [stage for _, stage in self.calls]
        if stages != sorted(stages):
            return "handle_batch goes back to an earlier stage, by a second call of the model or of a layer"
        return None if self.last in stages else "the last stage has nothing to do"

    def _sources_of(self, value: Any) -> set[int]:
        return set().union(*(self._sources.get(_storage(tensor), ()) for tensor in _tensors(value)))

    @contextlib.contextmanager
    def calling(self, layer: int, stage: int, inputs: Any) -> Iterator[list[Any]]:
        """Gives a list to put the call's output in."""
        self._is_paused = True
        try:
            self.needs[stage] |= self._sources_of(inputs)
            self.calls.append((layer, stage))
            outputs: list[Any] = []
            yield outputs
            self._sources.update({_storage(tensor): {len(self.calls) - 1} for tensor in _tensors(outputs)})
        finally:
            self._is_paused = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._is_paused or not (sources := self._sources_of([args, kwargs])):
            return result
        name = getattr(func, "__name__", "")
        made = _tensors(args[:1] if name == "__setitem__" else result)
        for tensor in made:
            self._sources.setdefault(_storage(tensor), set()).update(sources)
        is_read = name in _READS or not all(tensor.is_floating_point() for tensor in made)
        if self.calls[-1][1] == self.last:
            self.needs[self.last] |= sources if made or is_read else set()
        elif is_read:
            for stage in range(self.last + 1):
                self.needs[stage] |= sources
        return result

    def forget_tensors(self) -> None:
        self._sources.clear()
