"""Where on the mesh each weight, gradient, buffer and optimizer state lies, for the user's code to find it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from powertrain.backends.fsdp import dtensors
from powertrain.backends.mesh.pipeline.pipeline import Pipeline
from powertrain.backends.mesh.pipeline.remote_tensors import Absent, AbsentState, Origin
from powertrain.backends.mesh.state import Like, Spread
from powertrain.compute.workload import Workload
from powertrain.sharding.access.sharded_tensors import Label, Layout, ShardGuard
from powertrain.sharding.access.user_view import GuardingEngine
from powertrain.sharding.placeholders import blank_like, unguarded


class MeshGuarding(GuardingEngine):
    """Between steps all ranks guard a stage's tensors alike. In a micro-batch the stages cannot wait for each other."""

    _spread: Spread
    _pipeline: Pipeline | None

    def prepare(self, work: Workload) -> None:
        super().prepare(work)
        assert self._guard is not None
        self._requests.services["outline"] = self._serve_outline
        self._lent: dict[Any, Any] = {}  # stand-ins for another stage's gradients and state, during an event
        self._stale: set[tuple[nn.Module, str]] = set()  # another stage's buffers that are known to change
        self._buffers: dict[str, tuple[nn.Module, str]] = {}
        self._module_names = {module: name for name, module in work.model.named_modules()}
        if pipeline := self._pipeline:
            pipeline.on_stale_buffer = self._note_stale
            for layer, stage in pipeline.stages.items():
                for module, key in ((part, key) for part in layer.modules() for key in part._buffers):
                    name, is_own = f"{self._module_names[module]}.{key}", stage == pipeline.stage
                    join = functools.partial(self._spread.buffer_from, stage)
                    self._guard.layouts[name] = Layout(name, (stage,), torch.clone, join, None, is_own, not is_own)
                    self._buffers[name] = module, key

    def _layout_of(self, name: str, original: nn.Parameter, present: nn.Parameter) -> Layout | None:
        spread, count = self._spread, self._pipeline.count if self._pipeline else 1
        cut, stages, is_absent = spread.cuts.get(original), spread.holders[original], original in spread.foreign
        if cut is None and len(stages) == count and not isinstance(present, DTensor):
            return None

        def take(whole: torch.Tensor) -> torch.Tensor:
            if is_absent:
                return blank_like(whole, whole.device)
            part = whole if cut is None else cut.take(whole)
            return dtensors.cut_like(part, present) if isinstance(present, DTensor) else part.to(self.device, copy=True)

        def join(part: Any, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
            return spread.whole(original, None if is_absent else dtensors.whole(part), Like(shape, dtype))

        kind = stages if cut is None else (stages, tuple(cut.dimensions.items()), cut.parts)
        is_whole = cut is None and not is_absent and not isinstance(present, DTensor)
        return Layout(name, kind, take, join, cut.shape if cut else None, is_whole, is_absent)

    def _origin(self, name: str) -> Origin:
        pipeline = self._pipeline
        assert pipeline is not None
        return Origin(name, lambda: self.micro_batch is None or pipeline.stage == pipeline.count - 1)

    def _hold_all(self, guard: ShardGuard) -> None:
        self._lent = {}
        if not guard.is_in_micro_batch:
            super()._hold_all(guard)
            for name, (module, key) in self._buffers.items():
                if type(buffer := module._buffers.get(key)) is torch.Tensor and buffer.layout == torch.strided:
                    guard.hold(buffer, (name,))
            return
        for name, layout in self._layouts.items():
            if layout.is_absent:
                guard.swap(self._present[name], Absent, "_origin", self._origin(name))
            elif not layout.is_whole:
                self._hold(guard, name)
        for module, key in list(self._stale):
            self._note_stale(module, key)

    def _note_stale(self, module: nn.Module, key: str) -> None:
        self._stale.add((module, key))
        buffer = module._buffers.get(key)
        if self._guard is not None and self._guard.is_in_micro_batch and type(buffer) is torch.Tensor:
            self._guard.swap(buffer, Absent, "_origin", self._origin(f"{self._module_names[module]}.{key}"))

    def _find(self, label: Label) -> Any:
        name = label[0]
        if name in self._buffers:
            module, key = self._buffers[name]
            return module._buffers.get(key) if len(label) == 1 else None
        if label[1:] != ("grad",) or name not in self._layouts or not self._layouts[name].is_absent:
            return super()._find(label)
        if name not in self._with_gradients:
            return None
        if label not in self._lent:
            with unguarded():
                self._lent[label] = self._stand_in(label, Like(self._present[name].shape, self._present[name].dtype))
        return self._lent[label]

    def _stand_in(self, label: Label, like: Like) -> torch.Tensor:
        assert self._guard is not None
        return self._guard.hold(blank_like(torch.empty(0, dtype=like.dtype), self.device, like.shape), label)

    # Which weights have gradients, on whichever stage, travels in the step's message.

    _with_gradients: frozenset[str] = frozenset()

    def _report_gradients(self) -> None:
        if self._pipeline:
            own = ((name, p) for name, p in self._present.items() if name in self._layouts)
            held = ((name, p) for name, p in own if not self._layouts[name].is_absent)
            self._sums.update({("no gradient", name): 1.0 for name, p in held if p.requires_grad and p.grad is None})

    def _after_reduction(self, totals: dict[Any, float]) -> None:
        if self._pipeline and any(totals.get(("weight", name)) for name in self.work.objectives):
            with unguarded():
                trained = (name for name, parameter in self._present.items() if parameter.requires_grad)
                self._with_gradients = frozenset(name for name in trained if not totals.get(("no gradient", name)))
        super()._after_reduction(totals)

    def zero_grad(self) -> None:
        self._with_gradients = frozenset()
        with unguarded():
            super().zero_grad()

    # Optimizer state

    def _guarded_state(self, number: int, parameter: Any, state: dict[Any, Any]) -> Any:
        assert self._guard is not None
        name = self._name_of(parameter)
        layout = self._layouts.get(name or "")
        if name is None or layout is None:
            return state[parameter]
        if self._guard.why_no_gather is not None and (layout.is_absent or layout.is_whole):
            return AbsentState(self._origin(name)) if layout.is_absent else state[parameter]
        if self._pipeline and self._guard.why_no_gather is None:
            outline = self._outline(number).get(name, {})  # on every stage, so that none runs ahead and changes it
            if layout.is_absent:
                if (name, number) not in self._lent:
                    self._lent[name, number] = {
                        key: self._stand_in((name, number, key), value) if isinstance(value, Like) else value
                        for key, value in outline.items()
                    }
                return self._lent[name, number]
        return super()._guarded_state(number, parameter, state)

    def _state_elsewhere(self, number: int) -> list[nn.Parameter]:
        assert self._guard is not None
        if not self._pipeline:
            return []
        if self._guard.why_no_gather is not None:
            raise self._origin("A part of the optimizer's state").error("cannot be listed here")
        return [self._present[name] for name in self._outline(number)]

    def _outline(self, number: int) -> dict[str, dict[str, Any]]:
        if number not in self._lent:
            self._requests.ask("outline", number)
        return self._lent[number]

    def _serve_outline(self, askers: list[int], number: int) -> None:
        state = self._views[number].state
        with unguarded():
            own = {name: state[parameter] for name, parameter in self._present.items() if state.get(parameter)}
            self._lent[number] = self._spread.outlines(own)

    def _find_state(self, name: str, number: int, key: Any) -> Any:
        return None if self._layouts[name].is_absent else super()._find_state(name, number, key)

    @contextlib.contextmanager
    def _with_wholes(self) -> Iterator[None]:
        """The buffers are up to date on all stages, and what is written to them stays."""
        assert self._guard is not None
        buffers = {name: module._buffers.get(key) for name, (module, key) in self._buffers.items()}
        held = {name: buffer for name, buffer in buffers.items() if buffer is not None and self._guard.is_active}
        self._guard.release(*held.values()) if held else None
        try:
            with super()._with_wholes():
                yield
        finally:
            for name, buffer in held.items() if self.micro_batch is None else ():
                self._guard.hold(buffer, (name,))
