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

from powertrain.backends.mesh.device_mesh import Mesh
from powertrain.backends.mesh.pipeline.p2p import Failure, Link
from powertrain.backends.mesh.pipeline.remote_tensors import refuse_absent
from powertrain.backends.mesh.pipeline.schedules import InTurns, Leave, Overlapped, Trip
from powertrain.backends.mesh.pipeline.side_effects import Leaks, Recording, SideEffects, hooked_modules, repeat
from powertrain.backends.mesh.pipeline.tracing import Flow
from powertrain.compat.module_calls import Call, routed
from powertrain.compute.devices import generator_of
from powertrain.compute.gradients import is_in_backward
from powertrain.compute.workload import Forward, Loss, MicroBatch
from powertrain.errors import UnsupportedError
from powertrain.sharding.placeholders import unguarded

_NO_CONTEXT = contextlib.nullcontext()


class Pipeline:
    """The first micro-batch goes through in turns, and is followed. If its order allows, the others run 1F1B."""

    def __init__(self, stages: dict[nn.Module, int], mesh: Mesh, may_overlap: bool, repeats_hooks: bool) -> None:
        self.stages, self.may_overlap, self.device = stages, may_overlap, mesh.device
        self.stage, self.count, self.ranks = mesh.grid.place("stage"), mesh.grid.sizes["stage"], mesh.grid.line("stage")
        self.peers = mesh.peers("stage")
        # NCCL warns that a group's messages queue up, as those of a link are meant to.
        os.environ.setdefault("TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING", "0")
        self._links = [
            Link(self.ranks, mesh.group("stage", way, on_host=True), mesh.group("stage", way), mesh.device)
            for way in ("forward", "backward")
        ]
        self._generator, self._repeats_hooks = generator_of(mesh.device), repeats_hooks
        self._facts = self.stage, self.count, self._generator, mesh.device
        self.on_stale_buffer: Callable[[nn.Module, str], None] = lambda module, name: None
        self._hooked: dict[tuple[int, int], bool] = {}  # a layer and a module in it; whether they are this stage's
        self._unheard: set[tuple[int, int]] = set()  # those that have hooks on their own stage only
        self._leaks: Leaks | None = None
        self.flow: Flow | None = None
        self.is_bypassed = False  # all weights are here
        self._trip: Trip | None = None
        self._is_in_layer = self._is_overlapped = False
        self._backwards: collections.deque[Callable[[], None]] = collections.deque()
        self._sending: collections.deque[list[Any]] = collections.deque()  # of each micro-batch

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for number, (layer, stage) in enumerate(self.stages.items()):
                undo.enter_context(routed(layer, functools.partial(self._route, layer, number, stage)))
            yield

    def _route(self, layer: nn.Module, number: int, stage: int, call: Call) -> Call:
        modules = list(layer.modules())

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
            hooked = hooked_modules(modules) if self._repeats_hooks else []
            trip = self._trip or InTurns(self.peers, self.ranks, None, *self._facts)

            def run() -> tuple[Any, SideEffects]:
                heard = hooked
                if self._is_overlapped and self._trip is not None:
                    is_last = stage == self.count - 1
                    heard = [place for place in hooked if not is_last and (number, place) not in self._unheard]
                recording, first = Recording(modules, args, kwargs, heard), torch.autograd._get_sequence_nr()
                # Between steps the stage's own weights are guarded too.
                with self._in_layer(), recording.listening(), _NO_CONTEXT if self._trip else unguarded():
                    output = call(*args, **kwargs)
                refuse_absent(output, "reaches a layer of this one")
                effects = recording.finish()
                if self._leaks is not None:
                    self._leaks.note(layer, first, (output, effects))
                return output, effects

            output, effects = trip.call(number, stage, run, [args, kwargs])
            for (place, name), value in effects.attributes.items():
                vars(modules[place])[name] = value
            self._hooked.update(((number, place), stage == self.stage) for place in hooked)
            if stage != self.stage:
                self._follow(effects, modules, hooked, args, kwargs)
            return output

        return in_its_stage

    @contextlib.contextmanager
    def _in_layer(self) -> Iterator[None]:
        self._is_in_layer = True
        try:
            yield
        finally:
            self._is_in_layer = False

    def _follow(
        self, effects: SideEffects, modules: list[nn.Module], hooked: list[int], args: Any, kwargs: Any
    ) -> None:
        """Do here what another stage's layer has done besides giving its output."""
        if unheard := sorted(set(hooked) - set(effects.hooked)):
            raise UnsupportedError(
                f"A {type(modules[unheard[0]]).__name__} has a forward hook on this rank, and none on the stage that "
                "runs it. Register the hook on every rank, before the first step; or use -o schedule=turns."
            )
        for place, name in effects.buffers:
            self.on_stale_buffer(modules[place], name)
        if effects.are_untraced:
            state = self._generator.get_state()
            with self._in_layer():
                repeat(effects, modules, args, kwargs)
            self._generator.set_state(state)

    def forward(
        self, micro_batch: MicroBatch, forward: Forward, objectives: Sequence[str], micro_batches: int
    ) -> dict[str, Loss]:
        """Without ``objectives`` the micro-batch is only evaluated."""
        could_overlap = self.may_overlap and micro_batches > 1 and len(objectives) == 1
        flow = Flow(self.count) if could_overlap and self.flow is None else None
        self._is_overlapped = could_overlap and self.flow is not None and self.flow.obstacle is None
        is_last = self.stage == self.count - 1
        trip: InTurns | Overlapped
        if self._is_overlapped and self.flow is not None:
            self._sending.append([])
            trip = Overlapped(self._links[0], self._links[1], self.flow, self._sending[-1], *self._facts)
        else:
            trip = InTurns(self.peers, self.ranks, flow, *self._facts)
        self._trip, trip.is_in_forward, self._hooked = trip, True, {}
        self._leaks = Leaks() if objectives and not self._is_overlapped and not is_last else None
        try:
            with flow or _NO_CONTEXT:
                losses = forward(micro_batch)
            self._check(losses)
        except Leave:
            losses = {
                name: Loss(torch.zeros(()), micro_batch.weight if micro_batch.size else 0.0) for name in objectives
            }
        except Exception as error:
            if isinstance(trip, InTurns):
                trip.all_gather_object(Failure.of(error))
            raise
        finally:
            self._trip, self._leaks, trip.is_in_forward = None, None, False
        if isinstance(trip, Overlapped):
            trip.finish()
        else:
            self._end_turns(trip, flow, losses)
        # Only the last stage's loss counts. The others' gradients come from it, through these ends.
        nothing = sum(trip.ends, torch.zeros((), device=self.device, requires_grad=True) * 1)
        return {name: Loss(nothing + (value if is_last else 0), weight) for name, (value, weight) in losses.items()}

    def _check(self, losses: dict[str, Loss]) -> None:
        values = [loss.value for loss in losses.values()]
        if self.stage == self.count - 1:
            refuse_absent(values, "the loss needs it on the last")
        elif self._leaks is not None and (layer := self._leaks.find(values)) is not None:
            raise UnsupportedError(
                f"A tensor goes from within a {type(layer).__name__} to the loss by a way that the pipeline cannot "
                "follow, such as a global list or a buffer, so the last stage would lack it. Return it from the layer, "
                "keep it in an attribute of the layer, or collect it with a forward hook; or use --engine=fsdp."
            )

    def _end_turns(self, trip: InTurns, flow: Flow | None, losses: dict[str, Loss]) -> None:
        is_skipped = all(type(loss.weight) is float and not loss.weight for loss in losses.values())
        endings = trip.all_gather_object((is_skipped, {key for key, is_own in self._hooked.items() if not is_own}))
        if flow is None:
            return
        flow.forget_tensors()
        # A micro-batch that was skipped, or has failed, says nothing about the others.
        if endings and all(type(ending) is tuple and not ending[0] for ending in endings):
            self.flow, self._unheard = flow, self._hooked.keys() - set().union(*(heard for _, heard in endings))

    def backward(self, run: Callable[[], None], is_last: bool) -> None:
        """A stage runs as many forwards ahead as there are stages after it, and then one of each in turn."""
        self._backwards.append(run)
        ahead = self.count - 1 - self.stage if self._is_overlapped and not is_last else 0
        while len(self._backwards) > ahead:
            self._backwards.popleft()()
        while len(self._sending) > (0 if is_last else 2 * self.count):  # older ones have arrived
            for message in self._sending.popleft():
                message.wait()
