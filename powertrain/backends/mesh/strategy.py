"""``tp``, ``pp``, ``cp`` and their hybrids: each kind of parallelism is a transform on one device mesh."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from powertrain.backends.fsdp import dtensors
from powertrain.backends.fsdp.fully_shard import REFUSALS, FullyShard
from powertrain.backends.mesh.context_parallel.blocks import ContextParallel
from powertrain.backends.mesh.data_parallel import PlainDataParallel
from powertrain.backends.mesh.device_mesh import COLUMNS, CONTEXT, DATA, ROWS, STAGE, NamedMesh
from powertrain.backends.mesh.gradient_sync import GradientSync
from powertrain.backends.mesh.pipeline.other_stages import OtherStagesView
from powertrain.backends.mesh.pipeline.pipeline import Pipeline
from powertrain.backends.mesh.pipeline.stage_assignment import assign_stages
from powertrain.backends.mesh.runtime import ContextMeshRuntime, MeshOptions, MeshRuntime, PipelineMeshRuntime
from powertrain.backends.mesh.state import MeshState, TensorMetadata
from powertrain.backends.mesh.tensor_parallel.layers import TensorParallel, local_view
from powertrain.backends.mesh.tensor_parallel.plans import find_plan
from powertrain.checkpoints.optimizers import with_inner
from powertrain.compat.module_calls import Call, routed
from powertrain.compat.transformers import refusing_outputs, without_caches
from powertrain.compute.blocks import block_notes, blocks_within, choose_blocks
from powertrain.compute.placeholders import blank_like, unguarded
from powertrain.compute.workload import Scalar
from powertrain.distributed.fingerprint import has_plain_values
from powertrain.errors import ConfigError, UnsupportedError
from powertrain.sharding.access.layout import Layout
from powertrain.sharding.access.optimizer_view import refuse_loose_state
from powertrain.sharding.access.user_hooks import UserHooks
from powertrain.sharding.access.user_view import UserView
from powertrain.sharding.block_hooks import refuse_transforms
from powertrain.sharding.muon import ShardedMuon, check_other_muons, row_shard, uses_muon
from powertrain.sharding.optimizer_check import why_not_shardable
from powertrain.sharding.parameter_slots import substituted
from powertrain.strategy import ActiveStep, Capabilities, Context, LocalGradients, Shard, Strategy

_FSDP_OPTIONS = {"offload", "mp_policy", "reshard_after_forward", "block_classes", "static_blocks"}
_NEEDS_FULL_MATRICES = "it needs full matrices, and tensor parallel shards them. Use --engine=pp or ddp."
_NEEDS_ALL_WEIGHTS = "it works on all weights together, and a stage has some. Use --engine=ddp."
log = logging.getLogger("powertrain")
_OWN_MASKS = "Between two layers that tensor parallel has sharded, each rank draws dropout masks of its own."
_OWN_POSITIONS = "Under context parallel, each rank draws the dropout masks of its own positions."
_REPEATED_MASKS = (
    "Under compile, any dropout between a colwise and a rowwise layer, such as attention's, draws the same mask on all "
    "tensor-parallel ranks, so it drops their features or heads together. Unset compile for independent masks."
)
_NAN_IN_STAGES = (
    " In a pipeline, another stage's activations that the first micro-batch did not need read as NaN; "
    "-o schedule=sequential sends them all. Read another stage's weights within engine.full_parameters()."
)


class Mesh(Strategy):
    """Tensor, pipeline and data parallelism in any mix. If ``tp`` is unset, it takes the ranks that are left over."""

    Options = MeshOptions
    Runtime = MeshRuntime
    capabilities = Capabilities(
        sharded=True,
        shards_weights=True,
        runs_gradient_hooks=True,
        lazy_init=True,
        handle_step=True,
        device_types=("cuda", "cpu"),  # the stages pass on the state of CUDA's generator, or the host's
        conformance_options={"min_block_parameters": 1},
        refusals={
            "manual steps": "the ranks reduce gradients only after handle_batch has returned. Move them to "
            "handle_step(micro_batches), or use --engine=ddp.",
            "LBFGS": "it works on one flat vector of all weights, which no rank holds. Use --engine=ddp.",
        },
    )

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.options: MeshOptions = context.options
        if not self.options.shard and (unusable := sorted(context.given_options.keys() & _FSDP_OPTIONS)):
            raise ConfigError(f"On the engine {context.name!r}, {unusable[0]} needs the option shard=true.")
        if self.mesh.sizes[CONTEXT] > 1 and (self.mesh.sizes[STAGE] > 1 or self.options.compile):
            raise UnsupportedError("Context parallel cannot be combined with a pipeline or with compile. Unset one.")
        refusals = {**(REFUSALS if self.options.shard else {}), **self.capabilities.refusals}
        if self.mesh.tp_size > 1:
            refusals["Adafactor"] = _NEEDS_FULL_MATRICES
        hint = _NAN_IN_STAGES if self.mesh.sizes[STAGE] > 1 else ""
        self.capabilities = dataclasses.replace(self.capabilities, refusals=refusals, nonfinite_hint=hint)
        self.view = UserView(context)

    @property
    def mesh(self) -> NamedMesh:
        return self.context.runtime.mesh

    # Setting up

    def setup(self) -> None:
        context, workload = self.context, self.context.workload
        self.view = UserView(context)
        self._has_noted_masks = False
        originals = workload.named_parameters()
        self.tensor_parallel = self._plan_tensor_parallel() if self.mesh.tp_size > 1 else None
        self._check_optimizers()
        self.pipeline = self._plan_pipeline() if self.mesh.sizes[STAGE] > 1 else None
        self.context_parallel = self._apply_context_parallel() if self.mesh.sizes[CONTEXT] > 1 else None
        self._model_parallel = [part for part in (self.tensor_parallel, self.pipeline, self.context_parallel) if part]
        specs, axes = (self.tensor_parallel.specs, self.tensor_parallel.axes) if self.tensor_parallel else ({}, {})
        self.state = MeshState(workload, specs, self.pipeline, context.device)
        self.gradient_sync = GradientSync(self.mesh, self.state, axes)
        self._blocks = self._choose_fsdp_blocks() if self.options.shard else []
        own_layers = self.pipeline.own_layers if self.pipeline else None
        targets = self._compile_targets() if self.options.compile else []
        context.apply_model_options(targets, own_layers, self._recomputing)
        # Checkpointed blocks are compiled in place of the target around them, and backward calls them by themselves.
        checkpointed = context.recomputation.blocks if context.recomputation else []
        self._compiled = [module for target in targets for module in blocks_within([target], checkpointed) or [target]]

        context.cleanup.callback(lambda: self.state.unshard(context.keep_state))
        self.state.shard(copies_state=not self.options.shard)
        # Each transform wraps the layers' calls, the innermost first: a call goes to its pipeline stage, where FSDP
        # all-gathers the tensor-parallel shard, with which the layer then computes.
        for transform in (self._apply_tensor_parallel, self._apply_data_parallel, self._apply_pipeline):
            transform()
        self._check_calls()

        self.other_stages = OtherStagesView(context, self.view, self.pipeline, self.state) if self.pipeline else None
        fsdp = self.data_parallel if isinstance(self.data_parallel, FullyShard) else None
        self.view.install(originals, self._layout_of, fsdp, self.other_stages)
        self.hooks = UserHooks(context, self.view, self.local_gradients)
        if uses_muon(context) and (self.tensor_parallel or fsdp):
            group = self.mesh.group_across([DATA, ROWS, COLUMNS] if fsdp else [ROWS, COLUMNS], "muon")
            self.muon = ShardedMuon(context, self.view, group, self._shards_of_rank)
        context.placement.replica_group = self._replica_group
        context.placement.gather_kept_shards = functools.partial(self._end_run, context.placement.gather_kept_shards)
        context.cleanup.callback(self._before_close)

    def _plan_tensor_parallel(self) -> TensorParallel:
        workload, placement = self.context.workload, self.context.placement
        plan, note = find_plan(workload.model, workload.parallel_plan(), self.mesh.sizes[COLUMNS])
        if note:
            placement.notes.append(note)
        tensor_parallel = TensorParallel(workload.module, plan, self.mesh, bool(self.options.compile))
        if tensor_parallel.repeats_dropout_masks:
            placement.notes.append(_REPEATED_MASKS)
        placement.dropout_differences.append(_REPEATED_MASKS if tensor_parallel.repeats_dropout_masks else _OWN_MASKS)
        return tensor_parallel

    def _apply_context_parallel(self) -> ContextParallel:
        """Before all others, so that activation checkpointing recomputes a block on this rank's positions too."""
        context_parallel = ContextParallel(self.context, self.mesh)
        self.context.cleanup.enter_context(context_parallel.applied())
        self.context.placement.dropout_differences.append(_OWN_POSITIONS)
        return context_parallel

    def _plan_pipeline(self) -> Pipeline:
        context, options, count = self.context, self.options, self.mesh.sizes[STAGE]
        stage_of = assign_stages(context.workload, count, options.balance)
        if (used := len(set(stage_of.values()))) < count:
            context.placement.notes.append(f"The model has layers for only {used} of the pipeline's {count} stages.")
        elif 0 < len(context.workload.micro_batch_sizes) <= context.data_size:
            context.placement.notes.append(
                "With one micro-batch a batch the stages run one at a time. Set micro_batch_size to let them overlap."
            )
        # Under 1F1B a synchronised BatchNorm would be recomputed while another micro-batch is the current one.
        may_overlap = options.schedule == "1f1b" and not (options.sync_bn and options.activation_checkpointing)
        if may_overlap and context.workload.has_handle_step:  # 1F1B ends the user's code early on most stages
            may_overlap = False
            context.placement.notes.append("With handle_step, the pipeline's stages run one at a time.")
        return Pipeline(stage_of, self.mesh, may_overlap, replays_hooks=not options.compile)

    def _check_optimizers(self) -> None:
        context = self.context
        refuse_loose_state(context)
        is_split = self.mesh.tp_size > 1
        if is_split or self.options.shard:
            check_other_muons(context, is_split)
        if not is_split and self.mesh.sizes[STAGE] == 1:
            return
        for optimizer in (inner for outer in context.workload.optimizers.values() for inner in with_inner(outer)):
            is_unknown = len(with_inner(optimizer)) == 1 and not type(optimizer).step.__module__.startswith("torch.")
            if is_unknown and why_not_shardable(optimizer, context.device, is_flat=is_split):
                why = _NEEDS_FULL_MATRICES if is_split else _NEEDS_ALL_WEIGHTS
                raise UnsupportedError(f"The engine {context.name!r} cannot serve {type(optimizer).__name__}: {why}")

    def _shards_of_rank(self, name: str, rank: int) -> list[Shard]:
        """Of a matrix, on one of the ranks that hold this stage's weights together."""
        sizes, spec = self.mesh.sizes, self.state.specs.get(self.view.originals[name])
        data, within_grid = divmod(rank, self.mesh.tp_size)
        count = sizes[DATA] if self.options.shard else 1
        if spec is None or self.tensor_parallel is None:
            return [row_shard(self.view.parameters[name].shape, data, count)]
        ranks = dict(zip(self.tensor_parallel.axes.values(), divmod(within_grid, sizes[COLUMNS])))
        local = spec.view_shard(torch.empty(spec.shape, device="meta"), ranks)
        return spec.locate(row_shard(local.shape, data, count), ranks)

    def _choose_fsdp_blocks(self) -> list[nn.Module]:
        context = self.context
        blocks = choose_blocks(context.workload.module, self.options)
        context.placement.notes += block_notes(context.workload, blocks, context.data_size)
        if self.pipeline and not self.options.static_blocks:
            # Replicas that take different paths would wait for each other's blocks while their stages wait for them.
            return []
        # FSDP turns a missing gradient into zeros. For a block that is empty on some tensor-parallel ranks it would
        # do so only on the others, and their collectives would no longer match.
        partly_empty = {weight for weight, spec in self.state.specs.items() if spec.has_empty_shard}
        return [block for block in blocks if partly_empty.isdisjoint(block.parameters())]

    def _compile_targets(self) -> list[nn.Module]:
        """Compiled code would skip FSDP's all-gathers and the pipeline's schedule, so it has to lie within both."""
        if self.pipeline:
            layers = self.pipeline.own_layers
            return [target for layer in layers for target in blocks_within([layer], self._blocks) or [layer]]
        return self._blocks or self.context.workload.called_models()

    def _apply_tensor_parallel(self) -> None:
        if self.tensor_parallel:
            self.context.cleanup.enter_context(self.tensor_parallel.applied(self._compiled))

    def _apply_data_parallel(self) -> None:
        self.data_parallel: FullyShard | PlainDataParallel
        if self.options.shard:
            without_values = self.state.remote | {weight for weight in self.state.stages_of if not weight.numel()}
            submesh = self.mesh.submesh(DATA, "fsdp")
            self.data_parallel = FullyShard(self.context, self.view, submesh, self._blocks, without_values)
        else:
            self.data_parallel = PlainDataParallel(self.context, self._may_reduce_in_backward)

    def _may_reduce_in_backward(self) -> bool:
        """The sequential schedule has collectives in backward, and a replica that skips a layer reaches them sooner."""
        return self.pipeline is None or self.pipeline.is_overlapped

    def _apply_pipeline(self) -> None:
        if self.pipeline:
            self.context.cleanup.enter_context(self.pipeline.applied())
            self.context.cleanup.enter_context(without_caches(self.context.workload.module))

    def _check_calls(self) -> None:
        """Refuse the calls of the model that would hang, or give only this rank's part of a result."""
        cleanup, flags = self.context.cleanup, ["output_attentions"]
        if self.pipeline:
            layers = list(self.pipeline.stage_of)
            flags.append("output_hidden_states")
        elif self.tensor_parallel:
            layers = list(dict.fromkeys([*self.tensor_parallel.plan, *self._compiled]))
        else:
            return
        for layer in layers:
            cleanup.enter_context(routed(layer, self._on_all_ranks))
        cleanup.enter_context(refusing_outputs(self.context.workload.module, flags))

    def _on_all_ranks(self, call: Call) -> Call:
        def checked(*args: Any, **kwargs: Any) -> Any:
            if not self._has_full_parameters:
                refuse_transforms()
                if self.context.world.in_lockstep:  # in an event, this raises if some ranks do not make the call
                    self.context.world.barrier()
            return call(*args, **kwargs)

        return checked

    def _replica_group(self, tensor: Any) -> Hashable | None:
        """Data-parallel ranks hold the same shard. A weight that is not sharded is the same on all that hold it."""
        if not has_plain_values(tensor):
            return None
        if tensor in self.state.stages_of and tensor not in self.state.specs:
            return "stages", self.state.stages_of[tensor]
        return "shard", self.context.rank % self.context.runtime.model_size

    def _end_run(self, gather_kept_shards: Callable[[], None] | None) -> None:
        """The buffers stay in the model, also where the weights go to files."""
        if gather_kept_shards:
            gather_kept_shards()
        with self.view.paused():
            self.state.broadcast_buffers()

    def _before_close(self) -> None:
        if self.context.keep_state:
            self.state.broadcast_buffers()

    # One step

    def before_step(self, trainable_changed: bool) -> None:
        self.data_parallel.before_step(trainable_changed)

    def forward_backward(self, step: ActiveStep) -> None:
        forward = step.user_forward
        if self.pipeline:
            objectives = list(self.context.workload.objectives) if step.train else []
            forward = functools.partial(self.pipeline.forward, forward, objectives, len(step.batch.micro_batches))
            if step.batch.is_first and not step.train:
                self.pipeline.start_evaluation()
        for micro_batch in step:
            self._reset_rng()
            with self.context_parallel.splitting() if self.context_parallel else contextlib.nullcontext():
                with self.view.guarded("outside its layer's call"):
                    losses = self.data_parallel.forward(step, micro_batch, forward)
                if self.context_parallel:
                    self.context_parallel.check_losses(losses)
                self.hooks.backward(step, losses, functools.partial(self._backward, step.is_last(micro_batch)))
        self.data_parallel.after_micro_batches(step)
        self.view.check_writes(step)

    def _backward(self, is_last: bool, loss: torch.Tensor, retain_graph: bool) -> None:
        backward = self.data_parallel.last_backward if is_last else self.data_parallel.backward
        if self.pipeline:
            self.pipeline.backward(functools.partial(backward, loss, retain_graph), is_last)
        else:
            backward(loss, retain_graph)

    def _note_own_masks(self) -> None:
        """Only a step shows whether any dropout lies where the ranks have different parts of an activation."""
        for part, words in ((self.tensor_parallel, _OWN_MASKS), (self.context_parallel, _OWN_POSITIONS)):
            if part and part.rng.has_drawn and not self._has_noted_masks and self.context.rank == 0:
                self._has_noted_masks = True
                log.warning("Note: %s So the result differs from one device's, which fsdp and pp would give.", words)

    def _reset_rng(self) -> None:
        if self.tensor_parallel:
            self.tensor_parallel.rng.reset()

    def _recomputing(self) -> AbstractContextManager[Any]:
        self._reset_rng()
        return contextlib.nullcontext()

    def reduce_gradients(self, step: ActiveStep) -> None:
        self._note_own_masks()
        holders = self.gradient_sync.holder_count
        self.data_parallel.reduce_gradients(step, holders)
        step.report_unused(self.gradient_sync.all_reduce(self.context.parameters), holders)
        if self.other_stages:
            self.other_stages.report_gradients(step)
        self.hooks.run_after_all_reduce(step)

    def local_gradients(self, parameters: list[nn.Parameter]) -> LocalGradients:
        tensors: list[torch.Tensor] = []
        squared_norm: Scalar = 0.0
        for copies, group in self.gradient_sync.by_copy_count(self.context.parameters, parameters).items():
            local = self.data_parallel.local_gradients(group)
            tensors += local.tensors
            squared_norm = squared_norm + local.squared_norm / copies
        return LocalGradients(tensors, squared_norm)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> None:
        with self.data_parallel.updating(optimizer):
            self.hooks.optimizer_step(optimizer, closure)

    def zero_grad(self) -> None:
        if self.other_stages:
            self.other_stages.zero_grad()
        with unguarded():
            super().zero_grad()

    # State

    def sharded_state_dict(self) -> dict[str, Any]:
        with self.view.paused():
            if self.state.derives_entries:  # perhaps from another stage's buffers
                self.state.broadcast_buffers()
            return self.state.as_sharded_values(self.data_parallel.state_dict())

    def load_shards(self, shards: Iterable[Shard]) -> None:
        if self._has_full_parameters:
            raise ConfigError("Shards cannot be loaded within full_parameters(). Enter average_parameters first.")
        super().load_shards(shards)
        with self.view.paused():
            self.state.broadcast_buffers()  # the code between the layers reads them on every stage

    # The user's code

    def user_code(self, on_all_ranks: bool) -> AbstractContextManager[Any]:
        return self.view.user_code(on_all_ranks)

    def _layout_of(self, name: str, original: nn.Parameter, present: nn.Parameter) -> Layout | None:
        """Composes the three ways in which a weight may be spread. ``present`` is a DTensor if FSDP has sharded it."""
        state = self.state
        spec, stages, is_absent = state.specs.get(original), state.stages_of[original], original in state.remote
        is_full = spec is None and not is_absent and not isinstance(present, DTensor)
        if is_full and len(stages) == self.mesh.sizes[STAGE]:
            return None

        def take_shard(full: torch.Tensor) -> torch.Tensor:
            if is_absent:
                return blank_like(full, full.device)
            local = full if spec is None else spec.take_shard(full)
            if isinstance(present, DTensor):
                return dtensors.shard_like(local, present)
            return local.to(self.context.device, copy=True)

        def all_gather(shard: Any, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
            local = None if is_absent else dtensors.full_tensor(shard)
            return state.all_gather(original, local, TensorMetadata(shape, dtype))

        def locate(shard: Any) -> list[Shard] | None:
            if is_absent:
                return []
            own = dtensors.locate(shard)
            return own if own is None or spec is None else [located for one in own for located in spec.locate(one)]

        kind = stages if spec is None else (stages, tuple(spec.dims.items()), spec.fused)
        return Layout(name, kind, take_shard, all_gather, spec.shape if spec else None, is_full, is_absent, locate)

    @property
    def _has_full_parameters(self) -> bool:
        return any(part.is_bypassed for part in self._model_parallel)

    @contextlib.contextmanager
    def full_parameters(self) -> Iterator[None]:
        if self._has_full_parameters:
            yield
            return
        context = self.context
        is_in_graph = context.micro_batch is not None and context.step.train
        if is_in_graph and self.pipeline:
            raise UnsupportedError(
                "A pipeline's stages work on different micro-batches, so full_parameters() cannot be entered within a "
                "training batch. Enter it in on_step_end, or use --engine=fsdp."
            )
        if context.micro_batch is None:
            context.world.barrier()  # raises if some ranks have not entered
        elif self.pipeline:
            self.pipeline.fetch_unsent()
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.data_parallel.all_gathered())
            stack.enter_context(self._all_gathered_in_graph() if is_in_graph else self.state.all_gathered())
            if self.other_stages:
                stack.enter_context(self.other_stages.plain_buffers())
            stack.enter_context(self.view.full_weights())
            for part in self._model_parallel:
                part.is_bypassed = True
                stack.callback(setattr, part, "is_bypassed", False)
            yield

    @contextlib.contextmanager
    def _all_gathered_in_graph(self) -> Iterator[None]:
        """Full weights within a training micro-batch, whose gradients flow back to the tensor-parallel shards."""
        view, slots, specs = self.view, self.state.slots, self.state.specs
        shards = {slot.original: slot.current for slot in slots if slot.original in specs}
        full = {weight: specs[weight].all_gather(local_view(shard)).clone() for weight, shard in shards.items()}

        def store(name: str) -> None:
            weight = view.originals[name]
            dtensors.write_back(view.parameters[name].data, specs[weight].take_shard(full[weight]))

        by_name = {name: full[weight] for name, weight in view.originals.items() if weight in full}
        with view.keeping_writes(by_name, store), substituted(slots, full):
            yield


class PipelineMesh(Mesh):
    """The engine ``pp``: if ``pp`` and ``balance`` are unset, the pipeline takes the ranks that are left over."""

    Runtime = PipelineMeshRuntime


class ContextMesh(Mesh):
    """The engine ``cp``: if the option ``cp`` is unset, the ranks that are left over share each sequence."""

    Runtime = ContextMeshRuntime
