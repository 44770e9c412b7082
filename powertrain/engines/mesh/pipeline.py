"""Pipeline parallel for an ordinary ``handle_batch``: routes the layers' calls, and orders forwards and backwards."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from powertrain.engines.calls import Call, routed
from powertrain.engines.devices import generator_of
from powertrain.engines.gradients import is_in_backward
from powertrain.engines.mesh.flow import Flow
from powertrain.engines.mesh.grid import Mesh
from powertrain.engines.mesh.parcels import Link
from powertrain.engines.mesh.trips import InTurns, Leave, Overlapped, Trip
from powertrain.engines.work import Forward, Loss, Piece
from powertrain.errors import UnsupportedError


class Pipeline:
    """The first piece goes through in turns, and is followed. If its order allows, the others run 1F1B."""

    def __init__(self, stages: dict[nn.Module, int], mesh: Mesh, may_overlap: bool) -> None:
        self.stages, self.may_overlap, self.device = stages, may_overlap, mesh.device
        self.stage, self.count, self.ranks = mesh.grid.place("stage"), mesh.grid.sizes["stage"], mesh.grid.line("stage")
        self.peers = mesh.peers("stage")
        # NCCL warns that a group's messages queue up, as those of a link are meant to.
        os.environ.setdefault("TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING", "0")
        self._links = [
            Link(self.ranks, mesh.group("stage", way, on_host=True), mesh.group("stage", way), mesh.device)
            for way in ("forward", "backward")
        ]
        self._facts = self.stage, self.count, generator_of(mesh.device), mesh.device
        self.flow: Flow | None = None
        self.is_bypassed = False  # all weights are here
        self._trip: Trip | None = None
        self._is_in_layer = self._is_overlapped = False
        self._backwards: collections.deque[Callable[[], None]] = collections.deque()
        self._sending: collections.deque[list[Any]] = collections.deque()  # of each piece

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for number, (layer, stage) in enumerate(self.stages.items()):
                undo.enter_context(routed(layer, functools.partial(self._route, layer, number, stage)))
            yield

    def _route(self, layer: nn.Module, number: int, stage: int, call: Call) -> Call:
        parts = list(layer.modules())

        def in_its_stage(*args: Any, **kwargs: Any) -> Any:
            if self.is_bypassed or self._is_in_layer:
                return call(*args, **kwargs)
            if is_in_backward():  # backward is recomputing a forward
                if stage != self.stage:
                    raise UnsupportedError(
                        "The model checkpoints activations across the stages of the pipeline. Turn that off, and "
                        "use the option activation_checkpointing."
                    )
                return call(*args, **kwargs)
            if any(type(value).__name__.endswith("Cache") for value in (*args, *kwargs.values())):
                raise UnsupportedError("The stages of a pipeline cannot share a key-value cache. Pass use_cache=False.")

            def run() -> Any:
                before, self._is_in_layer = [dict(vars(part)) for part in parts], True
                try:
                    return call(*args, **kwargs), _changed_attributes(parts, before)
                finally:
                    self._is_in_layer = False

            trip = self._trip or InTurns(self.peers, self.ranks, None, *self._facts)
            output, changes = trip.call(number, stage, run, [args, kwargs])
            for (place, name), value in changes.items():
                vars(parts[place])[name] = value
            return output

        return in_its_stage

    def forward(self, piece: Piece, forward: Forward, objectives: Sequence[str], pieces: int) -> dict[str, Loss]:
        """Without ``objectives`` the piece is only evaluated."""
        could_overlap = self.may_overlap and pieces > 1 and len(objectives) == 1
        flow = Flow(self.count) if could_overlap and self.flow is None else None
        self._is_overlapped = could_overlap and self.flow is not None and self.flow.obstacle is None
        if self._is_overlapped and self.flow is not None:
            self._sending.append([])
            trip: Trip = Overlapped(self._links[0], self._links[1], self.flow, self._sending[-1], *self._facts)
        else:
            trip = InTurns(self.peers, self.ranks, flow, *self._facts)
        self._trip = trip
        try:
            with flow or contextlib.nullcontext():
                losses = forward(piece)
        except Leave:
            losses = {name: Loss(torch.zeros(()), piece.weight if piece.size else 0.0) for name in objectives}
        finally:
            self._trip = None
        trip.finish()
        if flow is not None:
            flow.forget_tensors()
            self.flow = flow
        # Only the last stage's loss counts. The others' gradients come from it, through these ends.
        nothing = sum(trip.ends, torch.zeros((), device=self.device, requires_grad=True) * 1)
        is_last = self.stage == self.count - 1
        return {name: Loss(nothing + (value if is_last else 0), weight) for name, (value, weight) in losses.items()}

    def backward(self, run: Callable[[], None], is_last: bool) -> None:
        """A stage runs as many forwards ahead as there are stages after it, and then one of each in turn."""
        self._backwards.append(run)
        ahead = self.count - 1 - self.stage if self._is_overlapped and not is_last else 0
        while len(self._backwards) > ahead:
            self._backwards.popleft()()
        while len(self._sending) > (0 if is_last else 2 * self.count):  # older ones have arrived
            for message in self._sending.popleft():
                message.wait()


def _changed_attributes(parts: list[nn.Module], before: list[dict[str, Any]]) -> dict[tuple[int, str], Any]:
    """Such as an auxiliary loss, which ``handle_batch`` reads afterwards. Not a weight that a hook has derived."""
    return {
        (place, name): value
        for place, part in enumerate(parts)
        for name, value in vars(part).items()
        if value is not before[place].get(name)
        and isinstance(value, (torch.Tensor, float, int))
        and not any(key.startswith(f"{name}_") for key in part._parameters)
    }
