"""What the user's code sees of the weights, gradients, buffers and optimizer state that other stages hold.

Between steps, using one of them broadcasts it from its stage. Within a micro-batch the stages cannot wait for each
other, so there it is a ``RemoteTensor``.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from powertrain.backends.mesh.pipeline.pipeline import Pipeline
from powertrain.backends.mesh.pipeline.remote_tensors import Origin, RemoteState, RemoteTensor
from powertrain.backends.mesh.state import MeshState, OptimizerState, TensorMetadata
from powertrain.compat.modules import own_buffers
from powertrain.compute.placeholders import blank_like, unguarded
from powertrain.sharding.access.layout import Label, Layout
from powertrain.sharding.access.user_view import UserView
from powertrain.strategy import ActiveStep, Context, StepStats


class OtherStagesView:
    """The ``OtherStages`` of a ``UserView``. That protocol documents the first four methods."""

    def __init__(self, context: Context, view: UserView, pipeline: Pipeline, state: MeshState) -> None:
        self._context, self._view, self._pipeline, self._state = context, view, pipeline, state
        self._module_names = {module: name for name, module in context.workload.model.named_modules()}
        self._buffers: dict[str, tuple[nn.Module, str]] = {}
        self._stale_buffers: set[tuple[nn.Module, str]] = set()  # which another stage is known to change
        self._with_gradients: set[str] = set()  # the weights that have one, on whichever stage
        # These two last for one event.
        self._placeholders: dict[Label, Any] = {}
        self._state_metadata: dict[int, OptimizerState] = {}
        view.requests.services["optimizer state"] = self._serve_state_metadata
        pipeline.on_stale_buffer = self._mark_stale
        for layer, stage in pipeline.stage_of.items():
            is_own, fetch = stage == state.stage, functools.partial(state.broadcast_from, stage)
            for module in layer.modules():
                for key in own_buffers(module):  # also those that are None so far
                    name = f"{self._module_names[module]}.{key}"
                    self._buffers[name] = module, key
                    layout = Layout(name, (stage,), torch.clone, fetch, is_full=is_own, is_absent=not is_own)
                    view.guard.layouts[name] = layout

    def guard_tensors(self) -> None:
        view = self._view
        self._placeholders.clear()
        self._state_metadata.clear()
        if not view.guard.is_in_micro_batch:
            for name in self._buffers:
                if type(buffer := self._buffer(name)) is torch.Tensor and buffer.layout == torch.strided:
                    view.guard.hold(buffer, (name,))
            return
        for name, layout in view.layouts.items():
            if layout.is_absent:
                view.guard.swap(view.parameters[name], RemoteTensor, "_origin", self._origin(name))
        for module, key in list(self._stale_buffers):
            self._mark_stale(module, key)

    def find(self, label: Label) -> Any:
        name = label[0]
        if name in self._buffers:
            return self._buffer(name) if len(label) == 1 else None
        if name not in self._with_gradients:
            return None
        if label not in self._placeholders:
            with unguarded():
                parameter = self._view.parameters[name]
                self._placeholders[label] = self._placeholder(label, TensorMetadata(parameter.shape, parameter.dtype))
        return self._placeholders[label]

    def optimizer_state(self, number: int, name: str) -> Any:
        is_absent = self._view.layouts[name].is_absent
        if self._view.guard.why_no_gather is not None:
            return RemoteState(self._origin(name)) if is_absent else None
        described = self._metadata_of(number).get(name, {})  # on every stage, so that none runs ahead and changes it
        if is_absent and (name, number) not in self._placeholders:
            self._placeholders[name, number] = {
                key: self._placeholder((name, number, key), value) if isinstance(value, TensorMetadata) else value
                for key, value in described.items()
            }
        return self._placeholders.get((name, number))

    def parameters_with_state(self, number: int) -> list[nn.Parameter]:
        if self._view.guard.why_no_gather is not None:
            raise self._origin("A part of the optimizer's state").error("cannot be listed here")
        return [self._view.parameters[name] for name in self._metadata_of(number)]

    def _origin(self, name: str) -> Origin:
        return Origin(name, lambda: self._context.micro_batch is None or self._pipeline.stage.is_last)

    def _placeholder(self, label: Label, metadata: TensorMetadata) -> torch.Tensor:
        blank = blank_like(torch.empty(0, dtype=metadata.dtype), self._context.device, metadata.shape)
        return self._view.guard.hold(blank, label)

    def _metadata_of(self, number: int) -> OptimizerState:
        if number not in self._state_metadata:
            self._view.requests.ask("optimizer state", number)
        return self._state_metadata[number]

    def _serve_state_metadata(self, is_asker: bool, number: int) -> None:
        state = self._view.optimizers.states[number]
        with unguarded():
            own = {name: state[parameter] for name, parameter in self._view.parameters.items() if state.get(parameter)}
            self._state_metadata[number] = self._state.all_gather_metadata(own)

    # Buffers

    def _buffer(self, name: str) -> Any:
        module, key = self._buffers[name]
        return own_buffers(module).get(key)

    def _mark_stale(self, module: nn.Module, key: str) -> None:
        self._stale_buffers.add((module, key))
        guard, buffer = self._view.guard, own_buffers(module).get(key)
        if guard.is_in_micro_batch and type(buffer) is torch.Tensor:
            guard.swap(buffer, RemoteTensor, "_origin", self._origin(f"{self._module_names[module]}.{key}"))

    @contextlib.contextmanager
    def plain_buffers(self) -> Iterator[None]:
        """Within ``full_parameters()`` the buffers are up to date on all stages, and what is written to them stays."""
        guard = self._view.guard
        held = {name: b for name in self._buffers if guard.is_active and (b := self._buffer(name)) is not None}
        guard.release(*held.values())
        try:
            yield
        finally:
            if self._context.micro_batch is None:
                for name, buffer in held.items():
                    guard.hold(buffer, (name,))

    # Gradients

    def report_gradients(self, step: ActiveStep) -> None:
        """Have the step's all-reduce tell all stages which weights have gradients."""
        for name, layout in self._view.layouts.items():
            parameter = self._view.parameters[name]
            if not layout.is_absent and parameter.requires_grad and parameter.grad is None:
                step.stats.without_gradient[name] = 1.0
        step.after_all_reduce(self._note_gradients)

    def _note_gradients(self, totals: StepStats) -> None:
        if any(totals.loss_weights.values()):
            with unguarded():
                trainable = (name for name, parameter in self._view.parameters.items() if parameter.requires_grad)
                self._with_gradients = {name for name in trainable if not totals.without_gradient.get(name)}

    def zero_grad(self) -> None:
        self._with_gradients = set()
