"""Leaves each rank its shards of the weights and the optimizer state, lists them, and all-gathers them again."""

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
from powertrain.backends.mesh.pipeline.stage_assignment import stages_of_parameters
from powertrain.backends.mesh.tensor_parallel.collectives import ShardingSpec
from powertrain.checkpoints.codec import fetched
from powertrain.checkpoints.modules import module_state, plain_name
from powertrain.checkpoints.optimizers import with_inner
from powertrain.checkpoints.pages import drop_file_pages
from powertrain.compute.placeholders import make_placeholder, restore, unguarded
from powertrain.compute.workload import Workload
from powertrain.sharding.parameter_slots import slots_of, substituted
from powertrain.sharding.zero.flat_shards import is_shardable_state
from powertrain.strategy import Shard, ShardedValue

OptimizerState = dict[str, dict[str, Any]]  # by the parameter's name


class TensorMetadata(NamedTuple):
    """Of a full tensor."""

    shape: torch.Size
    dtype: torch.dtype


class MeshState:
    """The user's parameter objects stay in the model. Each holds this rank's shard, or is a placeholder.

    Every rank has to call the methods that all-gather.

    Args:
        workload: With its full weights still.
        specs: Of the weights that tensor parallelism shards.
        pipeline: If there is more than one stage.
        device: This rank's.

    Attributes:
        stage: This rank's.
        stages_of: The stages that hold each parameter.
        remote: The parameters that only other stages hold.
        derives_entries: The state dict has more than the parameters and buffers themselves, such as copies of them.
    """

    def __init__(
        self,
        workload: Workload,
        specs: Mapping[nn.Parameter, ShardingSpec],
        pipeline: Pipeline | None,
        device: torch.device,
    ) -> None:
        self.workload, self.specs, self._pipeline, self._device = workload, specs, pipeline, device
        self.stage = pipeline.stage.number if pipeline else 0
        stage_of, stage_count = (pipeline.stage_of, pipeline.stage_count) if pipeline else ({}, 1)
        self.stages_of = stages_of_parameters(workload.module, stage_of, stage_count)
        self.remote = {parameter for parameter, stages in self.stages_of.items() if self.stage not in stages}
        self.slots = slots_of(workload.module)
        self._shapes = {parameter: parameter.shape for parameter in self.stages_of}
        self._original_device = workload.device(device)
        self._named = workload.named_parameters()
        self._state_dict_entries = {
            section: {plain_name(name): p for name, p in module.named_parameters(remove_duplicate=False)}
            | module_state(module)
            for section, module in (("model", workload.model), ("criterion", workload.criterion))
        }
        buffers = set(map(id, workload.module.buffers()))
        self.derives_entries = any(
            not isinstance(value, nn.Parameter) and id(value) not in buffers
            for entries in self._state_dict_entries.values()
            for value in entries.values()
        )
        self._optimizers = [inner for outer in workload.optimizers.values() for inner in with_inner(outer)]

    def _optimizer_states(self) -> list[dict[Any, Any]]:
        """A wrapper may share its state with the optimizer that it wraps."""
        states = (getattr(optimizer, "state", None) for optimizer in self._optimizers)
        return list({id(state): state for state in states if state is not None}.values())

    def shard(self, copies_state: bool) -> None:
        """Free all that other ranks hold.

        Args:
            copies_state: False leaves views of the optimizers' full state, for FSDP to copy its own part of.
        """
        take = self._take_shard if copies_state else self._view_shard
        for parameter in self.stages_of:
            with self.workload.materialized([parameter]):
                full = parameter.data
                if parameter in self.remote:
                    make_placeholder(parameter, self._device)
                else:
                    parameter.data = self._take_shard(parameter, full)
                drop_file_pages(full)
            for states in self._optimizer_states():
                state = states.pop(parameter, None)
                if state and parameter not in self.remote:
                    states[parameter] = {
                        key: take(parameter, value) if is_shardable_state(key, value) else value
                        for key, value in state.items()
                    }

    def _take_shard(self, parameter: nn.Parameter, full: torch.Tensor) -> torch.Tensor:
        local = self.specs[parameter].take_shard(full) if parameter in self.specs else full.clone()
        drop_file_pages(full)
        return local

    def _view_shard(self, parameter: nn.Parameter, full: torch.Tensor) -> torch.Tensor:
        return self.specs[parameter].view_shard(full) if parameter in self.specs else full

    def unshard(self, keep_state: bool) -> None:
        """Make the model and the optimizers plain again. Without ``keep_state``, they are left without values."""
        device = self._original_device
        for buffer in self.workload.module.buffers():
            buffer.data = buffer.data.to(device)
        if not keep_state:
            for parameter, shape in self._shapes.items():
                make_placeholder(parameter, device, shape)
            for states in self._optimizer_states():
                states.clear()
            return
        names: dict[Any, str] = {parameter: name for name, parameter in self._named.items()}
        for states in self._optimizer_states():
            own = {names[parameter]: state for parameter, state in states.items() if state and parameter in names}
            for name, state in self._sharded_optimizer_state(own).items():
                states[self._named[name]] = {  # one at a time, since a GPU has room for its own shards only
                    key: value.fetch().to(device) if isinstance(value, ShardedValue) else value
                    for key, value in state.items()
                }
        for parameter in self.stages_of:
            parameter.grad = None
            full = self.all_gather(parameter, parameter).to(device)
            if full.shape != parameter.shape and full.is_floating_point():
                # A graph that lives on would hold it to the shard's shape. A change of dtype gives it a new node.
                other = torch.float32 if full.dtype == torch.float64 else torch.float64
                restore(parameter, torch.empty(0, dtype=other, device="cpu"))
            restore(parameter, full)
        self.workload.move_optimizer_state()

    # All-gathering

    @torch.no_grad()
    def all_gather(self, parameter: nn.Parameter, local: Any, metadata: TensorMetadata | None = None) -> torch.Tensor:
        """A full weight, or a full tensor that is sharded as that is.

        Args:
            parameter: The user's.
            local: This rank's part. It is not used on a stage that does not hold the parameter.
            metadata: Of the result, if it is not the weight itself.
        """
        stage = self.stages_of[parameter][-1]
        with unguarded():
            if stage != self.stage:
                return self.broadcast_from(stage, None, *(metadata or (self._shapes[parameter], parameter.dtype)))
            full = fetched(local).detach().to_dense().to(self._device).contiguous()
            if parameter in self.specs:
                full = self.specs[parameter].all_gather(full)
            return self.broadcast_from(stage, full, full.shape, full.dtype)

    def broadcast_from(self, stage: int, own: Any, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        """The tensor ``own`` of one stage, on all."""
        if stage == self.stage:
            tensor = own.to(self._device).contiguous()
        else:
            tensor = torch.empty(shape, dtype=dtype, device=self._device)
        if self._pipeline is not None and tensor.numel():
            info = self._pipeline.stage
            dist.broadcast(as_bytes(tensor), info.ranks[stage], info.collectives.group_for(tensor))
        return tensor

    def _stages_of_buffers(self, pipeline: Pipeline) -> dict[torch.Tensor, tuple[int, ...]]:
        """Only a layer's own stage keeps its buffers up to date. Of those outside layers, the last stage's count."""
        everywhere = dict.fromkeys(self.workload.module.buffers(), tuple(range(pipeline.stage_count)))
        return everywhere | {b: (stage,) for layer, stage in pipeline.stage_of.items() for b in layer.buffers()}

    def broadcast_buffers(self) -> None:
        """Bring every stage's buffers up to date."""
        if self._pipeline is None:
            return
        info, stages_of = self._pipeline.stage, self._stages_of_buffers(self._pipeline)
        for stage in sorted({stages[-1] for stages in stages_of.values()}):
            source = dist.get_group_rank(info.collectives.host_group, info.ranks[stage])
            info.collectives.broadcast_tensors([b for b, stages in stages_of.items() if stages[-1] == stage], source)

    @contextlib.contextmanager
    def all_gathered(self) -> Iterator[None]:
        """A context in which the model has full weights. What is written to them goes back into the shards."""
        local = {slot.original: slot.current for slot in self.slots}
        with unguarded():
            self.broadcast_buffers()
            full: dict[nn.Parameter, torch.Tensor] = {
                parameter: nn.Parameter(self.all_gather(parameter, shard), shard.requires_grad)
                for parameter, shard in local.items()
            }
        with substituted(self.slots, full):
            yield
        with torch.no_grad(), unguarded():
            for parameter, shard in local.items():
                weight = full[parameter]
                shard.requires_grad_(weight.requires_grad)
                if parameter not in self.remote:
                    shard.copy_(self.specs[parameter].take_shard(weight) if parameter in self.specs else weight)

    # The state dict

    def as_sharded_values(self, state: dict[str, Any]) -> dict[str, Any]:
        """Turn this rank's state dict into the full model's, with a ``ShardedValue`` for each tensor that is spread.

        Args:
            state: ``context.state_dict()``. A tensor that FSDP has sharded further is a ``ShardedValue`` already.
        """
        stages_of_buffers = self._stages_of_buffers(self._pipeline) if self._pipeline else {}
        values: dict[torch.Tensor, ShardedValue] = {}  # tied tensors stay tied
        for section, entries in self._state_dict_entries.items():
            for name, local in state[section].items():
                if isinstance(parameter := entries.get(name), nn.Parameter):
                    metadata = TensorMetadata(self._shapes[parameter], parameter.dtype)
                    state[section][name] = values.setdefault(parameter, self._sharded(parameter, local, metadata))
                elif isinstance(local, torch.Tensor) and local in stages_of_buffers:
                    state[section][name] = values.setdefault(local, self._buffer(local, stages_of_buffers[local]))
        optimizers = list(state["optimizers"].values())
        for saved in optimizers:
            saved["state"] = self._sharded_optimizer_state(saved["state"])
            optimizers += saved.get("inner", {}).values()
        return state

    def _sharded(self, parameter: nn.Parameter, local: Any, metadata: TensorMetadata) -> ShardedValue:
        def shards() -> list[Shard]:
            if parameter in self.remote or local is None:
                return []
            with unguarded():
                own = local.shards() if isinstance(local, ShardedValue) else [Shard.of_all(local.detach())]
            if parameter not in self.specs:
                return own
            return [located for shard in own for located in self.specs[parameter].locate(shard)]

        fetch = functools.partial(self.all_gather, parameter, local, metadata)
        return ShardedValue(fetch, tuple(metadata.shape), metadata.dtype, shards)

    def _buffer(self, buffer: torch.Tensor, stages: tuple[int, ...]) -> ShardedValue:
        own = buffer.detach()
        fetch = functools.partial(self.broadcast_from, stages[-1], own, own.shape, own.dtype)
        shards = [Shard.of_all(own)] if self.stage == stages[-1] else []
        return ShardedValue(fetch, tuple(own.shape), own.dtype, shards.copy)

    def all_gather_metadata(self, own: OptimizerState) -> OptimizerState:
        """An optimizer's state on all stages, with ``TensorMetadata`` in place of each tensor but the counters."""

        def describe(parameter: nn.Parameter, key: str, value: Any) -> Any:
            if not isinstance(value, ShardedValue) and not is_shardable_state(key, value):
                return value
            shape = self._shapes[parameter] if parameter in self.specs else torch.Size(value.shape)
            return TensorMetadata(shape, value.dtype)

        described = {
            name: {key: describe(self._named[name], key, value) for key, value in state.items()}
            for name, state in own.items()
            if self.stages_of[self._named[name]][-1] == self.stage
        }
        if self._pipeline is not None:
            for of_stage in self._pipeline.stage.collectives.all_gather_object(described).values():
                described = of_stage | described
        return described

    def _sharded_optimizer_state(self, own: OptimizerState) -> OptimizerState:
        described = self.all_gather_metadata(own)

        def entry(name: str, key: str, value: Any) -> Any:
            local = own.get(name, {})
            if isinstance(value, TensorMetadata):
                return self._sharded(self._named[name], local.get(key), value)
            return local.get(key, value)  # this stage's own counter, so that load_shards writes to it

        return {
            name: {key: entry(name, key, value) for key, value in described[name].items()}
            for name in self._named
            if name in described
        }
