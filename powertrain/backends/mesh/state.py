"""Leaves each process its part of the weights and optimizer state, and puts them together again."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from powertrain.backends.mesh.pipeline.p2p import as_bytes
from powertrain.backends.mesh.pipeline.pipeline import Pipeline
from powertrain.backends.mesh.tensor_parallel.collectives import Cut
from powertrain.checkpoints.codec import Deferred, fetched
from powertrain.checkpoints.optimizers import with_inner
from powertrain.checkpoints.pages import drop_file_pages
from powertrain.checkpoints.plain import module_state, plain_name
from powertrain.compute.workload import Workload
from powertrain.sharding.parameter_slots import slots_of, substituted
from powertrain.sharding.placeholders import make_placeholder, restore, unguarded
from powertrain.sharding.zero.flat_shards import is_cut


class Like(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


class Spread:
    """The user's parameters stay in place. One that is cut holds its shard; another stage's is a placeholder."""

    def __init__(
        self,
        work: Workload,
        cuts: Mapping[nn.Parameter, Cut],
        holders: Mapping[nn.Parameter, tuple[int, ...]],
        pipeline: Pipeline | None,
        device: torch.device,
    ) -> None:
        self.work, self.cuts, self.holders, self.pipeline, self.device = work, cuts, holders, pipeline, device
        self.slots = slots_of(work.module)
        self.stage = pipeline.stage if pipeline else 0
        self._shapes = {parameter: parameter.shape for parameter in holders}
        self._home = next((parameter.device for parameter in holders), device)
        self._named = work.named_parameters()
        self._entries = {
            section: {plain_name(n): p for n, p in module.named_parameters(remove_duplicate=False)}
            | module_state(module)
            for section, module in (("model", work.model), ("criterion", work.criterion))
        }
        self._optimizers = [inner for outer in work.optimizers.values() for inner in with_inner(outer)]
        self.foreign = {parameter for parameter, stages in holders.items() if self.stage not in stages}

    def _states(self) -> list[dict[Any, Any]]:
        """A wrapper may share its state with the optimizer that it wraps."""
        states = (getattr(optimizer, "state", None) for optimizer in self._optimizers)
        return list({id(state): state for state in states if state is not None}.values())

    def cut(self) -> None:
        for parameter in self.holders:
            with self.work.whole([parameter]):
                whole = parameter.data
                if parameter in self.foreign:
                    make_placeholder(parameter, self.device)
                else:
                    parameter.data = self._take(parameter, whole)
                drop_file_pages(whole)
            for states in self._states():
                state = states.pop(parameter, None)
                if state and parameter not in self.foreign:
                    states[parameter] = {
                        key: self._take(parameter, value) if is_cut(key, value) else value
                        for key, value in state.items()
                    }

    def _take(self, parameter: nn.Parameter, whole: torch.Tensor) -> torch.Tensor:
        part = self.cuts[parameter].take(whole) if parameter in self.cuts else whole.clone()
        drop_file_pages(whole)
        return part

    def _from_stage(self, tensor: torch.Tensor, stage: int) -> torch.Tensor:
        if self.pipeline is not None and tensor.numel():
            dist.broadcast(as_bytes(tensor), self.pipeline.ranks[stage], self.pipeline.peers.group_for(tensor))
        return tensor

    @torch.no_grad()
    def whole(self, parameter: nn.Parameter, own: Any, like: Like | None = None) -> torch.Tensor:
        """A weight, or optimizer state ``like`` that, from each process's ``own`` part. All have to call this."""
        stage = self.holders[parameter][-1]
        with unguarded():
            if stage != self.stage:
                shape, dtype = like or (self._shapes[parameter], parameter.dtype)
                return self._from_stage(torch.empty(shape, dtype=dtype, device=self.device), stage)
            part = fetched(own).detach().to(self.device).contiguous()
            return self._from_stage(self.cuts[parameter].join(part) if parameter in self.cuts else part, stage)

    def buffer_from(self, stage: int, own: Any, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        is_own = stage == self.stage
        part = own.to(self.device).contiguous() if is_own else torch.empty(shape, dtype=dtype, device=self.device)
        return self._from_stage(part, stage)

    def share_buffers(self) -> None:
        """Only a layer's own stage keeps its buffers up to date."""
        if self.pipeline is None:
            return
        stages = dict.fromkeys(self.work.module.buffers(), self.pipeline.count - 1)
        stages.update({buffer: stage for layer, stage in self.pipeline.stages.items() for buffer in layer.buffers()})
        for stage in sorted(set(stages.values())):
            source = dist.get_group_rank(self.pipeline.peers.host_group, self.pipeline.ranks[stage])
            self.pipeline.peers.broadcast_tensors([buffer for buffer in stages if stages[buffer] == stage], source)

    def defer(self, state: dict[str, Any]) -> dict[str, Any]:
        """An export of this process's parts, as one of whole tensors that are put together when written."""
        self.share_buffers()
        weights: dict[nn.Parameter, Deferred] = {}
        for section, entries in self._entries.items():
            for name, parameter in entries.items():
                if isinstance(parameter, nn.Parameter) and name in state[section]:
                    whole = Deferred(functools.partial(self.whole, parameter, state[section][name]))
                    state[section][name] = weights.setdefault(parameter, whole)
        waiting = list(state["optimizers"].values())
        for saved in waiting:
            saved["state"] = self._deferred_state(saved["state"])
            waiting += saved.get("inner", {}).values()
        return state

    def outlines(self, own: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """All stages' optimizer state, with a ``Like`` in place of each tensor that is spread. All call this."""

        def outline(parameter: nn.Parameter, key: str, value: Any) -> Any:
            if isinstance(value, Deferred):
                return Like(self._shapes[parameter], parameter.dtype)
            if not is_cut(key, value):
                return value
            return Like(self._shapes[parameter] if parameter in self.cuts else value.shape, value.dtype)

        outlines = {
            name: {key: outline(self._named[name], key, value) for key, value in state.items()}
            for name, state in own.items()
            if self.holders[self._named[name]][-1] == self.stage
        }
        for others in self.pipeline.peers.all_gather_object(outlines).values() if self.pipeline else ():
            outlines = {**others, **outlines}
        return outlines

    def _deferred_state(self, own: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        outlines = self.outlines(own)
        return {
            name: {
                key: Deferred(functools.partial(self._whole_state, parameter, own.get(name, {}).get(key), value))
                if isinstance(value, Like)
                else value
                for key, value in outlines[name].items()
            }
            for name, parameter in self._named.items()
            if name in outlines
        }

    def _whole_state(self, parameter: nn.Parameter, own: Any, like: Like) -> torch.Tensor:
        return self.whole(parameter, own if own is None else fetched(own).to_dense().to(like.dtype), like)

    @contextlib.contextmanager
    def all_here(self) -> Iterator[None]:
        """Whole weights in every slot. What is done to them is kept."""
        parts = {slot.original: slot.current for slot in self.slots}
        with unguarded():
            self.share_buffers()
            wholes: dict[nn.Parameter, torch.Tensor] = {
                parameter: nn.Parameter(self.whole(parameter, part), part.requires_grad)
                for parameter, part in parts.items()
            }
        with substituted(self.slots, wholes):
            yield
        with torch.no_grad(), unguarded():
            for parameter, part in parts.items():
                whole = wholes[parameter]
                part.requires_grad_(whole.requires_grad)
                if parameter not in self.foreign:
                    part.copy_(self.cuts[parameter].take(whole) if parameter in self.cuts else whole)

    def undo(self, keep_state: bool) -> None:
        for buffer in self.work.module.buffers():
            buffer.data = buffer.data.to(self._home)
        if not keep_state:
            for parameter, shape in self._shapes.items():
                make_placeholder(parameter, self._home, shape)
            for states in self._states():
                states.clear()
            return
        names: dict[Any, str] = {parameter: name for name, parameter in self._named.items()}
        for states in self._states():
            state = self._deferred_state({names[p]: own for p, own in states.items() if own and p in names})
            for name, own in state.items():
                states[self._named[name]] = {  # one by one, since a GPU has room for its own part only
                    key: value.fetch().to(self._home) if isinstance(value, Deferred) else value
                    for key, value in own.items()
                }
        for parameter in self.holders:
            parameter.grad = None
            whole = self.whole(parameter, parameter).to(self._home)
            if whole.shape != parameter.shape and whole.is_floating_point():
                # A graph that lives on would hold it to the shard's shape. A change of type gives it a new node.
                other = torch.float32 if whole.dtype == torch.float64 else torch.float64
                restore(parameter, torch.empty(0, dtype=other, device="cpu"))
            restore(parameter, whole)
        self.work.move_optimizer_state()
