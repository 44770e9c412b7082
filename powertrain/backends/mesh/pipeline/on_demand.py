"""The schedule of evaluation: as the sequential one, but a layer's output goes only to the stages that use it.

A stage learns which outputs it never touches, and stops asking for them. It holds an ``Unsent`` tensor in their place,
which fetches the values if the code does use them after all. So any code gets the values that it would have got.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch

from powertrain.backends.mesh.pipeline.p2p import OutputMetadata, TensorSpec
from powertrain.backends.mesh.pipeline.schedules import LayerResult, ScheduleSequential, StageInfo, contiguous_copies
from powertrain.batches import leaves
from powertrain.compat.autograd import swap_tensor_impl
from powertrain.compat.dispatch import subclasses_disabled, tree_leaves, tree_map_only
from powertrain.compat.tensors import make_wrapper_subclass
from powertrain.compute.placeholders import name_of
from powertrain.errors import UnsupportedError

CallKey = tuple[int, int]  # a call's position in the micro-batch, and its layer
_ALL_FETCHED = 2**31  # where a stage is, beyond any layer
_METADATA = {"__len__", "device", "dim", "dtype", "is_cpu", "is_cuda", "layout", "ndim", "numel", "shape", "size"}


class Unsent(torch.Tensor):
    """Another stage's activation. Its first use makes it a plain tensor."""

    _read: Callable[[], torch.Tensor]

    @staticmethod
    def __new__(cls, spec: TensorSpec, device: torch.device, read: Callable[[], torch.Tensor]) -> Unsent:
        tensor = make_wrapper_subclass(cls, spec.shape, dtype=spec.dtype, device="cpu" if spec.is_on_host else device)
        tensor._read = read
        return tensor

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if name_of(func)[0] in _METADATA:
            with subclasses_disabled():
                return func(*args, **(kwargs or {}))
        _make_plain([*tree_leaves((args, kwargs)), *leaves([args, kwargs])])
        return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For TorchScript and C++, which hold on to this very tensor."""
        args, kwargs = tree_map_only(Unsent, lambda tensor: tensor._read(), (args, kwargs or {}))
        return func(*args, **kwargs)


def _make_plain(values: list[Any]) -> None:
    for value in values:
        if type(value) is Unsent:
            plain: Any = value._read().detach()
            del value._read
            value.__class__ = torch.Tensor  # type: ignore[assignment]
            swap_tensor_impl(value, plain)  # type: ignore[arg-type]


@dataclasses.dataclass
class _Output:
    """Of one call of a layer."""

    key: CallKey
    owner: int
    values: list[torch.Tensor] | None = None  # on the owner, as the layer has returned them, while a stage may ask
    unsent: list[weakref.ref[Any]] = dataclasses.field(default_factory=list)  # on the other stages

    def alive(self) -> list[Unsent]:
        return [tensor for reference in self.unsent if type(tensor := reference()) is Unsent]


class ScheduleOnDemand(ScheduleSequential):
    """Each meeting of the stages also says who wants the next output, and who asks for an earlier one.

    Args:
        stage: This rank's.
        is_used: Whether this stage has used each call's output in any micro-batch so far. It is updated.
        final_layers: Their outputs always come as plain tensors, since they may go to compiled code or an extension.
    """

    def __init__(self, stage: StageInfo, is_used: dict[CallKey, bool], final_layers: Collection[int]) -> None:
        super().__init__(stage)
        self._is_used, self._final_layers = is_used, final_layers
        self._calls = 0
        self._outputs: dict[int, _Output] = {}  # by position, until no stage has a stand-in; the same on all stages
        self._wants_next = True
        self._wanting: list[int] = []  # the stages, as of the last meeting

    def call_layer(self, layer: int, owner: int, run: Callable[[], LayerResult], inputs: Any) -> LayerResult:
        if owner == self.stage.number:
            _make_plain(list(leaves(inputs)))
        if layer in self._final_layers:
            self._is_used[self._calls, layer] = True
        # An output is sent the first time too. A stage that has to ask for it waits until the others meet again.
        self._wants_next = torch.is_grad_enabled() or self._is_used.get((self._calls, layer), True)
        return super().call_layer(layer, owner, run, inputs)

    def _share(self, owner: int, metadata: OutputMetadata, own_tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        stage, output = self.stage, _Output((self._calls, metadata.layer), owner)
        self._outputs[self._calls] = output
        self._calls += 1
        targets = [number for number in self._wanting if number != owner]
        if len(targets) == len(stage.ranks) - 1:
            values = super()._share(owner, metadata, own_tensors)
        elif owner == stage.number:
            values = contiguous_copies(own_tensors)
            output.values = contiguous_copies(own_tensors)  # the code may go on to change the others in place
            for target in targets:
                self._send(target, values)
        elif stage.number in targets:
            values = stage.activations.receive(owner)[1]
        else:
            return self._stand_ins(output, metadata)
        if owner == stage.number or torch.is_grad_enabled() or output.key in self._is_used:
            return values
        output.values, self._is_used[output.key] = values, False  # until one of the stand-ins is used
        return self._stand_ins(output, metadata)

    def _stand_ins(self, output: _Output, metadata: OutputMetadata) -> list[torch.Tensor]:
        def read(index: int) -> torch.Tensor:
            self._is_used[output.key] = True
            if output.values is None:
                output.values = self._fetch(output)
            return output.values[index]

        device = self.stage.device
        tensors = [Unsent(spec, device, functools.partial(read, index)) for index, spec in enumerate(metadata.specs)]
        output.unsent = list(map(weakref.ref, tensors))
        return list(tensors)

    def _send(self, target: int, values: list[torch.Tensor]) -> None:
        for request in self.stage.activations.send(target, None, values):
            request.wait()

    def _fetch(self, output: _Output) -> list[torch.Tensor]:
        if self._is_over:
            raise UnsupportedError(
                "This activation lies on another stage of the pipeline, and its micro-batch has failed before it was "
                "sent. -o schedule=sequential sends them all."
            )
        self._exchange([0, 0, 0], asked=output)
        assert output.values is not None
        return output.values

    def _all_reduce_max(self, own: list[int]) -> list[int]:
        while (result := self._exchange(own, asked=None)) is None:
            pass
        return result

    def _exchange(self, own: list[int], asked: _Output | None) -> list[int] | None:
        """One all-reduce. If a stage has asked for an output, that is sent, and None says to meet again."""
        number, count = self.stage.number, len(self.stage.ranks)
        wants, asks = [0] * count, [0] * count
        wants[number], asks[number] = self._wants_next, 0 if asked is None else asked.key[0] + 1
        are_alive = [int(bool(output.alive())) for output in self._outputs.values()]
        numbers = super()._all_reduce_max([*own, *wants, *asks, *are_alive])
        own, rest = numbers[: len(own)], numbers[len(own) :]
        wants, asks, are_alive = rest[:count], rest[count : 2 * count], rest[2 * count :]
        for target, position in enumerate(asks):
            if not position:
                continue
            output = self._outputs[position - 1]
            if number == output.owner:
                self._send(target, output.values or [])
            elif number == target:
                output.values = self.stage.activations.receive(output.owner)[1]
        if any(asks):
            return None
        self._outputs = dict(itertools.compress(self._outputs.items(), are_alive))
        self._wanting = [stage for stage in range(count) if wants[stage]]
        return own

    def _make_all_plain(self) -> None:
        if not self._is_over:
            _make_plain([tensor for output in self._outputs.values() for tensor in output.alive()])

    def fetch_all(self) -> None:
        """Afterwards no stage has to ask for an output made so far."""
        self._make_all_plain()
        self._meet(_ALL_FETCHED)

    def finish(self) -> bool:
        self._make_all_plain()  # the user's code has kept these
        return super().finish()
