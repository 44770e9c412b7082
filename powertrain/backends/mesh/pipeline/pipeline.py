"""Pipeline parallelism for an ordinary ``handle_batch``: wraps the layers' calls, and orders forward and backward."""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from powertrain.backends.mesh.device_mesh import STAGE, NamedMesh
from powertrain.backends.mesh.pipeline.on_demand import CallKey, ScheduleOnDemand
from powertrain.backends.mesh.pipeline.p2p import P2PChannel
from powertrain.backends.mesh.pipeline.remote_tensors import refuse_remote
from powertrain.backends.mesh.pipeline.schedules import (
    LayerResult,
    Schedule,
    Schedule1F1B,
    ScheduleSequential,
    StageFinished,
    StageInfo,
)
from powertrain.backends.mesh.pipeline.side_effects import LeakDetector, Recorder, SideEffects, hooked_modules, replay
from powertrain.backends.mesh.pipeline.tracing import DataflowTrace
from powertrain.compat.autograd import is_in_backward
from powertrain.compat.module_calls import Call, routed
from powertrain.compute.devices import generator_of
from powertrain.compute.placeholders import unguarded
from powertrain.compute.workload import Forward, Loss, MicroBatch
from powertrain.errors import UnsupportedError

log = logging.getLogger("powertrain")
_NO_CONTEXT = contextlib.nullcontext()


class Pipeline:
    """Runs each layer on its own stage.

    The first micro-batch runs through the stages one after another, so that we can trace which outputs each stage
    needs. If it has visited the stages in order, later ones run 1F1B: one forward, one backward.

    Args:
        stage_of: The stage of each layer.
        mesh: The job's.
        may_overlap: False to keep to the sequential schedule, in evaluation too.
        replays_hooks: Call a layer's forward hooks on the other stages too.

    Attributes:
        trace: That of the first micro-batch that has run to its end.
        is_bypassed: While True, this rank has all the weights and runs every layer itself.
        is_overlapped: The latest micro-batch has run under 1F1B.
        on_stale_buffer: Called with a module and a name, when another stage has changed that buffer.
    """

    def __init__(self, stage_of: dict[nn.Module, int], mesh: NamedMesh, may_overlap: bool, replays_hooks: bool) -> None:
        ranks, collectives = mesh.ranks_along(STAGE), mesh.collectives(STAGE)
        # NCCL warns that a group's sends queue up, as those of a channel are meant to.
        os.environ.setdefault("TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING", "0")
        activations, gradients = (
            P2PChannel(ranks, mesh.group(STAGE, purpose, on_host=True), mesh.group(STAGE, purpose), mesh.device)
            for purpose in ("forward", "backward")
        )
        generator = generator_of(mesh.device)
        self.stage = StageInfo(
            mesh.coordinate(STAGE), ranks, collectives, activations, gradients, generator, mesh.device
        )
        self.stage_of, self.stage_count = stage_of, len(ranks)
        self.trace: DataflowTrace | None = None
        self.is_bypassed = False
        self.on_stale_buffer: Callable[[nn.Module, str], None] = lambda module, name: None
        self._may_overlap, self._replays_hooks, self._logs = may_overlap, replays_hooks, mesh.rank == 0
        # Modules with forward hooks, each as the index of a layer and its own index in that layer.
        self._hooked: dict[tuple[int, int], bool] = {}  # in this micro-batch, and whether the layer is this stage's
        self._hooked_only_here: set[tuple[int, int]] = set()
        self._leak_detector: LeakDetector | None = None
        self._used_in_evaluation: dict[CallKey, bool] = {}
        stages = [*stage_of.values(), -1]
        self._final_layers = {index for index in range(len(stage_of)) if stages[index + 1] < stages[index]}  # of models
        self._schedule: Schedule | None = None  # while a micro-batch's forward runs
        self._is_in_layer = self.is_overlapped = False
        self._pending_backwards: collections.deque[Callable[[], None]] = collections.deque()
        self._pending_sends: collections.deque[list[Any]] = collections.deque()  # a list for each micro-batch

    @property
    def own_layers(self) -> list[nn.Module]:
        return [layer for layer, owner in self.stage_of.items() if owner == self.stage.number]

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """A context in which each call of a layer goes through the schedule."""
        with contextlib.ExitStack() as cleanup:
            for index, (layer, owner) in enumerate(self.stage_of.items()):
                cleanup.enter_context(routed(layer, functools.partial(self._wrap_call, layer, index, owner)))
            yield

    def _wrap_call(self, layer: nn.Module, index: int, owner: int, call: Call) -> Call:
        modules = list(layer.modules())
        is_own = owner == self.stage.number

        def call_on_its_stage(*args: Any, **kwargs: Any) -> Any:
            if self.is_bypassed or self._is_in_layer:
                return call(*args, **kwargs)
            if is_in_backward():  # activation checkpointing is recomputing a forward
                if not is_own:
                    raise UnsupportedError(
                        "The model checkpoints activations across the stages of the pipeline. Turn that off, and "
                        "use the option activation_checkpointing."
                    )
                return call(*args, **kwargs)
            if any(type(value).__name__.endswith("Cache") for value in (*args, *kwargs.values())):
                raise UnsupportedError("The stages of a pipeline cannot share a key-value cache. Pass use_cache=False.")
            hooked = hooked_modules(modules) if self._replays_hooks else []

            def run() -> LayerResult:
                recorder = Recorder(modules, args, kwargs, self._hooks_to_record(index, hooked))
                # Between steps there is no schedule, and the stage's own weights are guarded too.
                with self._in_layer(), recorder.recording_hooks(), _NO_CONTEXT if self._schedule else unguarded():
                    output = call(*args, **kwargs)
                refuse_remote(output, "reaches a layer of this one")
                effects = recorder.finish()
                if self._leak_detector is not None:
                    self._leak_detector.note_call(layer, recorder.first_node, (output, effects))
                return output, effects

            schedule = self._schedule or ScheduleSequential(self.stage)
            output, effects = schedule.call_layer(index, owner, run, [args, kwargs])
            for (number, name), value in effects.attributes.items():
                vars(modules[number])[name] = value
            self._hooked.update(((index, number), is_own) for number in hooked)
            if not is_own:
                self._replay(effects, modules, hooked, args, kwargs)
            return output

        return call_on_its_stage

    def _hooks_to_record(self, layer: int, hooked: list[int]) -> list[int]:
        """Under 1F1B only later stages replay them, and only those that they have too."""
        if not isinstance(self._schedule, Schedule1F1B):
            return hooked
        if self.stage.is_last:
            return []
        return [number for number in hooked if (layer, number) not in self._hooked_only_here]

    @contextlib.contextmanager
    def _in_layer(self) -> Iterator[None]:
        self._is_in_layer = True
        try:
            yield
        finally:
            self._is_in_layer = False

    def _replay(
        self, effects: SideEffects, modules: list[nn.Module], hooked: list[int], args: Any, kwargs: Any
    ) -> None:
        """Repeat here what another stage's layer has done besides returning its output."""
        if unrecorded := sorted(set(hooked) - set(effects.hooked)):
            raise UnsupportedError(
                f"A {type(modules[unrecorded[0]]).__name__} has a forward hook on this rank, and none on the stage "
                "that runs it. Register the hook on every rank, before the first step; or use -o schedule=sequential."
            )
        for number, name in effects.buffers:
            self.on_stale_buffer(modules[number], name)
        if effects.are_untraced:
            rng_state = self.stage.generator.get_state()
            with self._in_layer():
                replay(effects, modules, args, kwargs)
            self.stage.generator.set_state(rng_state)

    def forward(
        self, user_forward: Forward, objectives: Sequence[str], micro_batch_count: int, micro_batch: MicroBatch
    ) -> dict[str, Loss]:
        """Run this stage's part of a micro-batch's forward.

        Args:
            user_forward: Runs ``handle_batch``.
            objectives: The names of the losses. There are none in evaluation.
            micro_batch_count: This rank's, in the step.
            micro_batch: The one to run.

        Returns:
            The losses to call ``backward`` on. They are zeros on all stages but the last.
        """
        could_overlap = self._may_overlap and micro_batch_count > 1 and len(objectives) == 1
        new_trace = DataflowTrace(self.stage_count) if could_overlap and self.trace is None else None
        schedule: Schedule1F1B | ScheduleSequential
        if could_overlap and self.trace is not None and self.trace.why_no_overlap is None:
            self._pending_sends.append([])
            schedule = Schedule1F1B(self.stage, self.trace, self._pending_sends[-1])
        elif self._may_overlap and not torch.is_grad_enabled():
            schedule = ScheduleOnDemand(self.stage, self._used_in_evaluation, self._final_layers)
        else:
            schedule = ScheduleSequential(self.stage, new_trace)
            if objectives and not self.stage.is_last:
                self._leak_detector = LeakDetector()
        self.is_overlapped = isinstance(schedule, Schedule1F1B)
        self._schedule, self._hooked = schedule, {}
        schedule.is_in_forward = True
        try:
            with new_trace or _NO_CONTEXT:
                losses = user_forward(micro_batch)
            self._check_losses(losses)
        except StageFinished:
            weight = micro_batch.weight if micro_batch.size else 0.0
            losses = {name: Loss(torch.zeros(()), weight) for name in objectives}
        except Exception as error:
            if isinstance(schedule, ScheduleSequential):
                schedule.fail(error)
            raise
        finally:
            self._schedule = self._leak_detector = None
            schedule.is_in_forward = False
        if isinstance(schedule, Schedule1F1B):
            schedule.send_outputs()
        else:
            self._finish_sequential(schedule, new_trace, losses)
        # Only the last stage's loss counts. The others get their gradients from it, through the dummy edges.
        zero = sum(schedule.dummy_edges, torch.zeros((), device=self.stage.device, requires_grad=True) * 1)
        counts = self.stage.is_last
        return {name: Loss(zero + (value if counts else 0), weight) for name, (value, weight) in losses.items()}

    def start_evaluation(self) -> None:
        """Of a loader, whose code may use other outputs than the last one's."""
        self._used_in_evaluation.clear()

    def fetch_unsent(self) -> None:
        """Within a micro-batch, before the stages make other collectives together. Every stage calls this."""
        if isinstance(self._schedule, ScheduleOnDemand):
            self._schedule.fetch_all()

    def _check_losses(self, losses: dict[str, Loss]) -> None:
        values = [loss.value for loss in losses.values()]
        if self.stage.is_last:
            refuse_remote(values, "the loss needs it on the last")
        elif self._leak_detector is not None and (layer := self._leak_detector.find(values)) is not None:
            raise UnsupportedError(
                f"A tensor goes from within a {type(layer).__name__} to the loss by a way that the pipeline cannot "
                "follow, such as a global list or a buffer, so the last stage would lack it. Return it from the layer, "
                "keep it in an attribute of the layer, or collect it with a forward hook; or use --engine=fsdp."
            )

    def _finish_sequential(
        self, schedule: ScheduleSequential, new_trace: DataflowTrace | None, losses: dict[str, Loss]
    ) -> None:
        is_complete = schedule.finish()
        if new_trace is None:
            return
        new_trace.release_tensors()
        if not is_complete:
            return
        is_skipped = all(type(loss.weight) is float and not loss.weight for loss in losses.values())
        replayed_hooks = {key for key, is_own in self._hooked.items() if not is_own}
        reports = self.stage.collectives.all_gather_object((is_skipped, replayed_hooks)).values()
        # A micro-batch that was skipped, or has failed, says nothing about the later ones.
        if not any(skipped for skipped, _ in reports):
            self.trace = new_trace
            self._hooked_only_here = self._hooked.keys() - set().union(*(hooks for _, hooks in reports))
            if new_trace.why_no_overlap and self._logs:
                log.warning("Note: The pipeline's stages run one at a time, since %s.", new_trace.why_no_overlap)

    def backward(self, run: Callable[[], None], is_last: bool) -> None:
        """Queue a micro-batch's backward, and run those that are due.

        Under 1F1B a stage first runs as many forwards ahead as there are stages after it, and then alternates.

        Args:
            run: Runs that backward.
            is_last: The micro-batch is the step's last, so all are due.
        """
        self._pending_backwards.append(run)
        ahead = self.stage_count - 1 - self.stage.number if self.is_overlapped and not is_last else 0
        while len(self._pending_backwards) > ahead:
            self._pending_backwards.popleft()()
        while len(self._pending_sends) > (0 if is_last else 2 * self.stage_count):  # older ones have arrived
            for request in self._pending_sends.popleft():
                request.wait()
