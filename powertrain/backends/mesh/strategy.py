"""``tp``, ``pp`` and their hybrids. Each process's part of the model is trained data parallel, whole or sharded."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Hashable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Literal, TypeVar
from unittest import mock

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from powertrain.backends.fsdp import dtensors
from powertrain.backends.fsdp.strategy import FSDPEngine, FSDPOptions
from powertrain.backends.mesh.device_mesh import COLUMNS, ROWS, DataPeers, Grid, Mesh, read_tp
from powertrain.backends.mesh.gradient_sync import Copies
from powertrain.backends.mesh.pipeline.pipeline import Pipeline
from powertrain.backends.mesh.pipeline.stage_assignment import assign_stages, holders_of
from powertrain.backends.mesh.state import Spread
from powertrain.backends.mesh.tensor_parallel.collectives import Axis
from powertrain.backends.mesh.tensor_parallel.layers import TensorParallel, plain
from powertrain.backends.mesh.tensor_parallel.plans import find_plan
from powertrain.backends.mesh.user_view import MeshGuarding
from powertrain.checkpoints.optimizers import with_inner
from powertrain.compat.module_calls import Call, routed
from powertrain.compat.transformers import refusing_outputs, without_caches
from powertrain.compute.blocks import blocks_within
from powertrain.compute.workload import Forward, Loss, MicroBatch, Scalar, Step, Workload
from powertrain.distributed.collectives import GroupCollectives
from powertrain.distributed.fingerprint import has_plain_values
from powertrain.distributed.watchdog.monitor import DEFAULT_SECONDS
from powertrain.errors import ConfigError, UnsupportedError
from powertrain.sharding.block_hooks import refuse_transforms
from powertrain.sharding.optimizer_check import why_not_shardable
from powertrain.sharding.parameter_slots import substituted
from powertrain.sharding.placeholders import unguarded
from powertrain.validation import Count, check_value

T = TypeVar("T")
log = logging.getLogger("powertrain")
_NAN_IN_STAGES = (
    " In a pipeline, another stage's activations that the first micro-batch did not need read as NaN; "
    "-o schedule=turns sends them all. Read another stage's weights within engine.full_parameters()."
)
_OF_SHARDING = {"offload", "mp_policy", "reshard_after_forward", "block_classes", "static_blocks"}
_CUT = "it needs whole matrices, and tensor parallel cuts them. Use --engine=pp or ddp."


@dataclasses.dataclass(frozen=True)
class MeshOptions(FSDPOptions):
    tp: Count | str | None = None
    pp: Count | None = None
    shard: bool = False  # across the processes that are left to data parallel, as fsdp does
    balance: list | tuple | None = None  # the layers in each stage
    schedule: Literal["1f1b", "turns"] = "1f1b"


class MeshEngine(MeshGuarding):
    """The axis that the engine is named after takes all processes, unless its size is given."""

    Options = MeshOptions
    options: MeshOptions
    sharded = shards_weights = builds_lazily = True
    serves_any_accelerator = False  # the stages pass on the state of CUDA's generator, or the host's
    conformance_options: ClassVar[dict[str, Any]] = {"min_block_parameters": 1}
    refusals: Mapping[str, str] = {
        "manual steps": "a process has only a part of the gradients that your step would clip. Use --engine=ddp.",
        "LBFGS": "it works on one flat vector of all weights, which no process holds. Use --engine=ddp.",
    }

    def __new__(cls, name: str | None = None, **options: Any) -> Any:
        return super().__new__(ShardedMeshEngine if cls is MeshEngine and options.get("shard") is True else cls)

    def __init__(self, name: str | None = None, **options: Any) -> None:
        given = self._checked(name, options)
        balance = [check_value("Each of balance", count, Count) for count in given.get("balance", ())]
        stages = given.get("pp") or len(balance) or None
        if balance and stages != len(balance):
            raise ConfigError(f"balance={balance} is for {len(balance)} stages, and pp={stages}.")
        rows, columns = read_tp(given.get("tp", 1))
        self._open = ("stage" if not stages else None) if name == "pp" else (COLUMNS if "tp" not in given else None)
        self._sizes = {"stage": stages or 1, ROWS: rows, COLUMNS: columns}
        super().__init__(name, **options)
        self._lay_out()
        if self.options.compile and self.grid.sizes[ROWS] * self.grid.sizes[COLUMNS] > 1:
            raise UnsupportedError("Tensor parallel does not run under torch.compile. Unset compile, or use fsdp.")
        for option in given.keys() & _OF_SHARDING if not self.options.shard else ():
            raise ConfigError(f"On the engine {self.name!r}, {option} needs the option shard=true.")

    def replace(self, **options: Any) -> Any:
        kind = MeshEngine if type(self) is ShardedMeshEngine else type(self)
        return kind(self.name, **{**self.given_options, **options})

    def _default_nproc(self) -> int:
        needed = math.prod(self._sizes.values()) * (2 if self._open else 1)
        return super()._default_nproc() if self.device.type != "cpu" else max(needed, 2)

    def _lay_out(self) -> None:
        sizes = dict(self._sizes)
        rest, excess = divmod(self.world_size, needed := math.prod(sizes.values()))
        if excess:
            raise ConfigError(
                f"tp={self.options.tp or 1} and pp={sizes['stage']} need {needed} processes, or a multiple for data "
                f"parallel, and there are {self.world_size}. Set nproc to {needed * max(rest, 1)}."
            )
        sizes.update({"data": 1, self._open: rest} if self._open else {"data": rest})
        self.grid = Grid(sizes, self.rank)
        if sizes[ROWS] * sizes[COLUMNS] > 1:
            self.refusals = {**type(self).refusals, "Muon": _CUT, "Adafactor": _CUT}

    @property
    def data_rank(self) -> int:
        return self.grid.place("data")

    @property
    def data_size(self) -> int:
        return self.grid.sizes["data"]

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "mesh": dict(self.grid.sizes)}

    def layout(self) -> str:
        stage, rows, columns, data = (self.grid.sizes[axis] for axis in ("stage", ROWS, COLUMNS, "data"))
        sizes = {
            "tp": f"{rows}x{columns}" if rows > 1 else columns,
            "pp": stage,
            "fsdp" if self.options.shard else "dp": data,
        }
        return " x ".join(f"{axis} {size}" for axis, size in sizes.items() if size != 1)

    def notes(self) -> list[str]:
        notes = super().notes() + self._plan_notes
        if pipeline := self._pipeline:
            if (used := len(set(pipeline.stages.values()))) < pipeline.count:
                notes.append(f"The model has layers for only {used} of the pipeline's {pipeline.count} stages.")
            elif 0 < len(self.work.micro_batch_sizes) <= self.data_size:
                notes.append(
                    "With one micro-batch a batch the stages take turns. Set micro_batch_size to let them overlap."
                )
        return notes

    def differences(self, draws_in_forward: bool) -> list[str]:
        words = "Between two layers that tensor parallel has cut, each process draws dropout masks of its own."
        return super().differences(draws_in_forward) + ([words] if draws_in_forward and self._tensor else [])

    # Preparing

    def _connect(self) -> None:
        super()._connect()
        self._lay_out()
        self._mesh = Mesh(self.grid, self.backend, self.device, self.options.timeout or DEFAULT_SECONDS)
        self.collectives = DataPeers(self._mesh, self.world)

    def prepare(self, work: Workload) -> None:
        sizes, mesh = self.grid.sizes, self._mesh
        self._tensor: TensorParallel | None = None
        self._pipeline: Pipeline | None = None
        self._plan_notes: list[str] = []
        self._keeps_parts = False
        axes = {axis: Axis(mesh.along(axis) if sizes[axis] > 1 else None) for axis in (ROWS, COLUMNS)}
        if sizes[ROWS] * sizes[COLUMNS] > 1:
            plan, note = find_plan(work.model, work.parallel_plan(), sizes[COLUMNS])
            self._tensor = TensorParallel(plan, axes[ROWS], axes[COLUMNS], self.device)
            self._plan_notes = [note] if note else []
        self._refuse_loose_state(work)
        if self.grid.model_size > 1:
            self._check_optimizers(work)
        stages = assign_stages(work, sizes["stage"], self.options.balance) if sizes["stage"] > 1 else {}
        if stages:
            recomputes_sync = (
                self.options.sync_bn and self.options.activation_checkpointing
            )  # in another micro-batch's turn
            self.nonfinite_hint = _NAN_IN_STAGES
            may_overlap = self.options.schedule == "1f1b" and not recomputes_sync
            self._pipeline = Pipeline(stages, mesh, may_overlap, repeats_hooks=not self.options.compile)
        cuts, holders = self._tensor.cuts if self._tensor else {}, holders_of(work.module, stages, sizes["stage"])
        self._spread = Spread(work, cuts, holders, self._pipeline, self.device)
        self._copies = Copies(mesh, self._spread, axes)
        super().prepare(work)

    def replica_group(self, tensor: torch.Tensor) -> Hashable | None:
        """Data peers hold the same part. A weight that is not cut is the same on all that have it."""
        if not has_plain_values(tensor):
            return None
        if isinstance(tensor, nn.Parameter) and tensor in self._spread.holders and tensor not in self._spread.cuts:
            return "stages", self._spread.holders[tensor]
        return "part", self.rank % self.grid.model_size

    def _check_optimizers(self, work: Workload) -> None:
        is_cut = self._tensor is not None
        for optimizer in (inner for outer in work.optimizers.values() for inner in with_inner(outer)):
            is_tried = len(with_inner(optimizer)) == 1 and not type(optimizer).step.__module__.startswith("torch.")
            if is_tried and why_not_shardable(optimizer, self.device, is_flat=is_cut):
                why = _CUT if is_cut else "it works on all weights together, and a stage has some. Use --engine=ddp."
                raise UnsupportedError(f"The engine {self.name!r} cannot serve {type(optimizer).__name__}: {why}")

    def _compile_targets(self) -> list[nn.Module]:
        return self._own_layers() if self._pipeline else super()._compile_targets()

    def _own_layers(self) -> list[nn.Module]:
        stages = self._pipeline.stages if self._pipeline else {}
        return [layer for layer, stage in stages.items() if stage == self._spread.stage]

    def _checkpointed_blocks(self) -> list[nn.Module]:
        blocks = super()._checkpointed_blocks()
        return blocks_within(self._own_layers(), blocks) if self._pipeline else blocks

    def _place(self) -> None:
        self._undo.callback(lambda: self._spread.undo(self._keeps_parts))
        self._spread.cut()
        if self._tensor:
            self._undo.enter_context(self._tensor.installed(self.work.module))
        super()._place()
        if self._pipeline:
            self._undo.enter_context(self._pipeline.installed())
            self._undo.enter_context(without_caches(self.work.module))
        for layer in self._pipeline.stages if self._pipeline else self._tensor.plan if self._tensor else ():
            self._undo.enter_context(routed(layer, self._with_all))
        if self._pipeline or self._tensor:
            flags = ["output_attentions", *["output_hidden_states"] * bool(self._pipeline)]
            self._undo.enter_context(refusing_outputs(self.work.module, flags))

    def _move(self, device: torch.device) -> None:
        if device == self.device:  # the way back is the spread's, and the buffers'
            super()._move(device)

    def _export_state(self) -> dict[str, Any]:
        return self._spread.defer(super()._export_state())

    def close(self, keep_state: bool = True) -> None:
        self._keeps_parts = keep_state
        if keep_state and hasattr(self, "_spread"):
            self._spread.share_buffers()
        super().close(keep_state)
        vars(self).pop("_spread", None)

    # One step

    def forward_backward(self, step: Step, forward: Forward, train: bool) -> None:
        def on_this_part(micro_batch: MicroBatch) -> dict[str, Loss]:
            if self._tensor:
                self._tensor.forget_draws()
            return self._through_stages(micro_batch, forward, train) if self._pipeline else forward(micro_batch)

        super().forward_backward(step, on_this_part, train)

    def _forward(self, micro_batch: MicroBatch, forward: Forward) -> dict[str, Loss]:
        with self._guarded("outside its layer's call"):
            return super()._forward(micro_batch, forward)

    def _adapt_to_trainable(self) -> None:
        with unguarded():
            super()._adapt_to_trainable()

    def _through_stages(self, micro_batch: MicroBatch, forward: Forward, train: bool) -> dict[str, Loss]:
        pipeline = self._pipeline
        assert pipeline is not None
        is_first = pipeline.flow is None
        losses = pipeline.forward(
            micro_batch, forward, list(self.work.objectives) if train else [], len(self._step.micro_batches)
        )
        if is_first and pipeline.flow is not None and pipeline.flow.obstacle and self.rank == 0:
            log.warning("Note: The pipeline's stages take turns, since %s.", pipeline.flow.obstacle)
        return losses

    def _backward(self, loss: torch.Tensor, retain_graph: bool) -> None:
        run = functools.partial(super()._backward, loss, retain_graph)
        self._pipeline.backward(
            run, is_last=self.micro_batch is self._step.micro_batches[-1]
        ) if self._pipeline else run()

    def _recomputing(self) -> AbstractContextManager[Any]:
        if self._tensor:
            self._tensor.forget_draws()
        return super()._recomputing()

    def _finish_reduction(self) -> None:
        self._reduce_over_data()
        self._report_unused(self._copies.reconcile(self._parameters))
        self._report_gradients()

    def _reduce_over_data(self) -> None:
        if self.data_size > 1:
            self.collectives.average_gradients(self._parameters)

    def _holders_of(self, position: int) -> int:
        return self.world_size // self.grid.sizes["stage"] * len(self._copies.stages_of(position))

    def _local_gradients(self, parameters: list[nn.Parameter]) -> tuple[list[torch.Tensor], Scalar]:
        tensors: list[torch.Tensor] = []
        square: Scalar = 0.0
        for count, alike in self._copies.by_count(self._parameters, parameters).items():
            own, part = super()._local_gradients(alike)
            tensors, square = tensors + own, square + part / count
        return tensors, square

    # For users. Between steps, one process speaks for those that hold the same samples.

    def _circle(self) -> tuple[GroupCollectives, bool]:
        if self.micro_batch is None:
            return self.world, self.rank % self.grid.model_size == 0
        return self.collectives, self.micro_batch.size > 0

    def broadcast(self, value: T, source: int = 0) -> T:
        if self.micro_batch is not None:
            return super().broadcast(value, source)
        rank = source * self.grid.model_size
        return self.world.all_gather_object(value, self.rank == rank)[rank]

    def _with_all(self, call: Call) -> Call:
        def met(*args: Any, **kwargs: Any) -> Any:
            is_whole = any(part.is_bypassed for part in (self._tensor, self._pipeline) if part)
            if not is_whole:
                refuse_transforms()
                if self.world.in_lockstep:  # in an event: an error, not a hang, if some stay away
                    self.world.all_gather_object(None)
            return call(*args, **kwargs)

        return met

    @contextlib.contextmanager
    def full_parameters(self) -> Iterator[None]:
        parts = [part for part in (self._tensor, self._pipeline) if part]
        if any(part.is_bypassed for part in parts):
            yield
            return
        in_graph = self.micro_batch is not None and self._training
        if in_graph and self._pipeline:
            raise UnsupportedError(
                "A pipeline's stages work on different micro-batches, so full_parameters() cannot be entered within a "
                "training batch. Enter it in on_step_end, or use --engine=fsdp."
            )
        if self.micro_batch is None:
            self.barrier()
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._whole_over_data())
            stack.enter_context(self._joined_in_graph() if in_graph else self._spread.all_here())
            stack.enter_context(self._with_wholes())
            for part in parts:
                stack.enter_context(mock.patch.object(part, "is_bypassed", True))
            yield

    @contextlib.contextmanager
    def _whole_over_data(self) -> Iterator[None]:
        yield

    @contextlib.contextmanager
    def _joined_in_graph(self) -> Iterator[None]:
        slots, cuts = self._spread.slots, self._spread.cuts
        shards = {slot.original: slot.current for slot in slots if slot.original in cuts}
        joined = {weight: cuts[weight].join(plain(shard)).clone() for weight, shard in shards.items()}

        def store(name: str) -> None:
            weight = self._originals[name]
            dtensors.write_back(self._present[name].data, cuts[weight].take(joined[weight]))

        wholes = {name: joined[weight] for name, weight in self._originals.items() if weight in joined}
        with self._keeping_writes(wholes, store), substituted(slots, joined):
            yield


class ShardedMeshEngine(MeshEngine, FSDPEngine):
    """What ``MeshEngine`` becomes with the option ``shard``."""

    options: MeshOptions
    refusals: Mapping[str, str] = {**FSDPEngine.refusals, **MeshEngine.refusals}

    def _place(self) -> None:
        if self._pipeline and not self.options.static_blocks:
            # Replicas that take different paths would wait for each other's blocks while their stages wait for them.
            self._blocks = []
        # FSDP turns a missing gradient into zeros, so a block that only some tensor peers have would part their ways.
        scant = {weight for weight, cut in self._spread.cuts.items() if cut.leaves_one_empty}
        self._blocks = [block for block in self._blocks if scant.isdisjoint(block.parameters())]
        super()._place()

    def _data_mesh(self) -> DeviceMesh:
        return self._mesh.along("data", "fsdp")

    def _left_alone(self) -> set[nn.Parameter]:
        return self._spread.foreign | {parameter for parameter in self._spread.holders if not parameter.numel()}

    @contextlib.contextmanager
    def _whole_over_data(self) -> Iterator[None]:
        with FSDPEngine._whole_over_data(self):
            yield

    def _reduce_over_data(self) -> None:
        FSDPEngine._finish_reduction(self)
