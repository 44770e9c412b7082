"""Keeps the ranks' copies of the model the same: initial weights, new parameters, buffers and BatchNorm statistics."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from powertrain.checkpoints import pages
from powertrain.compute import precision
from powertrain.compute.model_structure import layout_of
from powertrain.compute.workload import MicroBatch
from powertrain.distributed import sync_batchnorm
from powertrain.distributed.batchnorm import RunningStatistics, batchnorm_layers
from powertrain.distributed.buffers import BufferSync, buffer_at, persistent_buffers
from powertrain.distributed.fingerprint import differing_copies, has_plain_values
from powertrain.engines.unread_weights import clear_unread
from powertrain.errors import ConfigError, UnsupportedError
from powertrain.heartbeat import beat
from powertrain.sharding.lazy_init import LazyInit
from powertrain.sharding.replay import is_host_tensor
from powertrain.strategy import ActiveStep, Context, StepStats


def _checksum(tensor: torch.Tensor) -> int:
    beat()
    if pages.is_as_in_file(tensor):  # of which a rank may need only a slice
        return pages.sampled_crc(tensor)
    values = tensor.detach().contiguous()
    return pages.crc_of_memory(values.data_ptr(), values.nbytes)


class ReplicaSync:
    """The engine holds one whenever the job runs on ``torch.distributed``, whatever the strategy."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.lazy_init: LazyInit | None = None  # while the model is being built
        self._is_sharded = self._has_warned_of_buffers = self._compares_buffers = False
        self._has_synced_layers = False
        self._is_batchnorm_regular = True
        self._known: dict[nn.Parameter, Any] = {}  # each parameter's shape and type at the last set-up
        self._known_buffers: set[tuple[nn.Module, str]] = set()
        self._frozen: list[nn.Parameter] = []

    # Setting up

    def building_lazily(self) -> AbstractContextManager[None]:
        if sys.platform != "linux":
            raise UnsupportedError("lazy_init needs Linux, to give memory back. Unset it.")
        self.lazy_init = self.lazy_init or LazyInit(self._context.world)
        return self.lazy_init.building()

    def broadcast_model(self) -> None:
        """Give every rank the weights and buffers of rank 0. Only those that differ are sent."""
        context, workload = self._context, self._context.workload
        layouts = [layout_of(tensor) for tensor in (*workload.module.parameters(), *workload.module.buffers())]
        if not context.world.is_same(layouts):
            raise ConfigError("The processes built models of different shapes. get_model must not depend on the rank.")
        lazy_init, self.lazy_init = self.lazy_init, None
        context.is_lazy = lazy_init is not None
        clear_unread(workload)
        if lazy_init is not None:
            self._finish_lazy_init(lazy_init)
        tensors = [*workload.module.parameters(), *workload.module.buffers()]
        tensors = [tensor for tensor in tensors if tensor not in workload.unread and not is_lazy(tensor)]
        self._broadcast_differing([tensor for tensor in tensors if not (lazy_init and lazy_init.is_sharded(tensor))])

    def _finish_lazy_init(self, lazy_init: LazyInit) -> None:
        context, workload = self._context, self._context.workload
        if context.precision != "fp32" and workload.optimizers:
            with lazy_init.building():
                precision.upcast_trainable(workload.module)
        weights = [parameter for parameter in workload.module.parameters() if parameter.is_floating_point()]
        workload.unread = lazy_init.finish(weights) | workload.unread
        clear_unread(workload)
        workload.materialized = lazy_init.materialized
        context.cleanup.callback(setattr, workload, "materialized", contextlib.nullcontext)

    def _broadcast_differing(self, tensors: list[torch.Tensor]) -> None:
        world = self._context.world
        # A tensor that has no checksum gets a number that differs between the ranks.
        checksums = [_checksum(tensor) if is_host_tensor(tensor) else -1 - world.rank for tensor in tensors]
        ranges = world.ranges_of(checksums)
        world.broadcast_tensors([tensor.detach() for tensor, (least, most) in zip(tensors, ranges) if least != most])

    def broadcast_new_tensors(self) -> None:
        """The same for the parameters and buffers that are new since the last set-up."""
        workload, world = self._context.workload, self._context.world
        parameters = workload.named_parameters()
        self._check_same_layouts(parameters)
        buffers = {name: (slot, buffer_at(slot)) for name, slot in persistent_buffers(workload.module).items()}
        new = {name: b for name, (slot, b) in buffers.items() if b is not None and slot not in self._known_buffers}
        new |= {name: p for name, p in parameters.items() if not is_lazy(p) and self._known.get(p) != layout_of(p)}
        names = sorted(new)
        if not world.is_same([(name, layout_of(new[name])) for name in names]):
            by_rank = world.all_gather_object({(name, layout_of(tensor)) for name, tensor in new.items()})
            names = sorted(name for name, _ in set.intersection(*by_rank.values()))
        self._broadcast_differing([new[name] for name in names])

    def _check_same_layouts(self, parameters: dict[str, nn.Parameter]) -> None:
        own = {name: layout_of(parameters[name]) for name in sorted(parameters)}
        if self._context.world.is_same(own):
            return
        layouts = self._context.world.all_gather_object(own)
        for rank, theirs in layouts.items():
            if differing := sorted(name for name, _ in theirs.items() ^ layouts[0].items()):
                raise ConfigError(
                    f"The ranks have changed the model in different ways: rank {rank} lacks {differing[0]} or has it "
                    "in another shape, or rank 0 does. Make the same change on every rank, in an event such as "
                    "on_epoch_start or on_step_end; and call a lazy layer once when you build the model."
                )

    def after_setup(self, is_sharded: bool) -> None:
        context, module = self._context, self._context.workload.module
        self._is_sharded = is_sharded
        self._known = {p: layout_of(p) for p in context.parameters if not is_lazy(p)}
        self._known_buffers = {slot for slot in persistent_buffers(module).values() if buffer_at(slot) is not None}
        layers = batchnorm_layers(module)
        synced = [layer for layer in layers if context.options.sync_bn or isinstance(layer, nn.SyncBatchNorm)]
        self._has_synced_layers = bool(synced) and context.data_size > 1
        context.cleanup.enter_context(sync_batchnorm.synchronisable(synced))
        self._statistics = RunningStatistics(
            [] if context.workload.exact else [one for one in layers if one not in synced]
        )
        self._buffers = BufferSync(module, set(layers), same_on_all_ranks=not context.is_setting_up_again)
        self._is_batchnorm_regular = self._compares_buffers = True
        self._has_warned_of_buffers &= context.is_setting_up_again

    def find_buffers_again(self) -> None:
        module = self._context.workload.module
        self._buffers = BufferSync(module, set(batchnorm_layers(module)), same_on_all_ranks=False)

    def compare_buffers(self) -> None:
        self._compares_buffers |= self._buffers.has_buffers

    # One step

    def on_trainable_changed(self) -> None:
        if not (self._is_sharded or self._context.workload.exact or self._context.placement.balancer):
            self._frozen = [parameter for parameter in self._context.parameters if not parameter.requires_grad]

    def has_unfrozen_within_step(self) -> bool:
        """The backend does not know of such a parameter, and so has not reduced its gradient."""
        return any(parameter.grad is not None for parameter in self._frozen)

    def before_micro_batches(self) -> None:
        self._statistics.begin()

    @contextlib.contextmanager
    def around_micro_batch(self, micro_batch: MicroBatch) -> Iterator[None]:
        if self._has_synced_layers:
            with sync_batchnorm.synchronised(self._context.collectives.device_group, is_padding=not micro_batch.size):
                yield
        else:
            yield
        self._statistics.record(micro_batch.index if micro_batch.size else None)

    def after_micro_batches(self, step: ActiveStep) -> None:
        context, collectives = self._context, self._context.collectives
        # Assuming one call of each BatchNorm a micro-batch saves a collective. The step's all-reduce tells if it held.
        # That takes a read of the device, which would cost a step that needs no other more than the collective.
        is_assumed = step.train and self._is_batchnorm_regular and not (context.is_manual_step or context.may_defer)
        self._statistics.merge(step.batch.micro_batch_count, collectives.device_group, is_assumed)
        if is_assumed and self._statistics.layers:
            step.stats.flags["batchnorm irregular"] = self._statistics.irregularity()
            step.after_all_reduce(self._merge_again_if_irregular)
        if step.train:
            if self._buffers.are_resized():
                step.stats.flags["buffers resized"] = 1.0
        elif step.batch.micro_batches[-1].runs_beside_padding:
            self._broadcast_buffers(are_resized=collectives.any_of([self._buffers.are_resized()])[0])

    def _merge_again_if_irregular(self, totals: StepStats) -> None:
        if totals.flags.get("batchnorm irregular"):
            self._is_batchnorm_regular = False
            self._statistics.merge(self._context.step.batch.micro_batch_count, self._context.collectives.device_group)

    def average_new_gradients(self) -> None:
        """Of the parameters that have been added or unfrozen within the step."""
        if self._is_sharded:
            return
        context, workload = self._context, self._context.workload
        late = workload.optimized_parameters() - (self._known.keys() - set(self._frozen))
        new = {name: p for name, p in workload.named_parameters().items() if p in late and not is_lazy(p)}
        self._check_same_layouts(new)
        plain = {name: parameter for name, parameter in new.items() if has_plain_values(parameter)}
        if differing := differing_copies({0: plain}, context.collectives):
            name, where = next(iter(differing.items()))
            raise ConfigError(
                f"{name} has got its first values within a batch, and they differ on {where}. Make it in an event such "
                "as on_epoch_start or on_step_end, or call the model once on a sample when you build it."
            )
        if not context.is_manual_step:
            context.collectives.average_gradients(list(new.values()))

    def after_reduction(self, totals: StepStats) -> None:
        if self._compares_buffers and self._context.data_size > 1 and not self._has_warned_of_buffers:
            self._has_warned_of_buffers = self._buffers.warn_if_different(self._context.collectives)
        self._compares_buffers = False
        self._broadcast_buffers(are_resized=bool(totals.flags.get("buffers resized")))

    def _broadcast_buffers(self, are_resized: bool) -> None:
        """From a rank that has run no padding micro-batch."""
        collectives, source = self._context.collectives, self._context.step.batch.leader
        if are_resized:
            self._buffers.resize_to_match(collectives, source)
        self._buffers.broadcast(collectives, source)
