"""What of a job makes its result depend on how batches are cut."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
from torch import nn

from powertrain.compute import devices
from powertrain.compute.workload import Forward, Loss, MicroBatch, Workload
from powertrain.distributed.batchnorm import batchnorm_layers
from powertrain.runners.checks.startup_report import drops_out
from powertrain.runners.data.feed import Feed
from powertrain.seeding import has_used_rng_since, preserved_generators

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner


@dataclasses.dataclass
class Traits:
    batch_size: int
    micro_batch_size: int | None  # the script's own
    has_batchnorm: bool
    is_synced: bool
    draws_in_forward: bool
    draws_in_loading: bool
    gathers: bool  # with gradients
    is_per_process: bool
    has_16_bit_weights: bool

    @property
    def draws(self) -> bool:
        return self.draws_in_forward or self.draws_in_loading

    @property
    def spans_pieces(self) -> bool:
        """Whether it works on the micro-batches that run together, which only the whole batch makes the same."""
        return self.gathers or (self.has_batchnorm and self.is_synced)

    @property
    def needs_fixed_pieces(self) -> bool:
        return (self.draws or self.has_batchnorm) and not self.spans_pieces


class TraitWatch:
    def __init__(self, runner: Runner, work: Workload, feeds: list[Feed]) -> None:
        self.runner, self.engine, self.feeds = runner, runner.engine, feeds
        self.layers = batchnorm_layers(work.module)
        self.draws = any(map(drops_out, work.module.modules()))
        self.is_narrow = any(p.requires_grad and p.element_size() == 2 for p in work.module.parameters())
        self.gathers = False

    def around(self, forward: Forward) -> Forward:
        return functools.partial(self._watch, forward)

    def _watch(self, forward: Forward, micro_batch: MicroBatch) -> dict[str, Loss]:
        device, gather = self.engine.device, self.engine.gather

        def noted(tensor: torch.Tensor) -> Any:
            self.gathers |= tensor.requires_grad
            return gather(tensor)

        with mock.patch.object(self.engine, "gather", noted):
            losses = forward(micro_batch)
        with preserved_generators(device):
            self.draws |= has_used_rng_since(micro_batch.seed) or devices.has_used_rng_since(device, micro_batch.seed)
        return losses

    def traits(self, batch_size: int) -> Traits:
        return Traits(
            batch_size,
            self.runner.micro_batch_size,
            bool(self.layers),
            self.engine.options.sync_bn or any(isinstance(layer, nn.SyncBatchNorm) for layer in self.layers),
            self.draws,
            any(feed.draws_for_pieces() for feed in self.feeds),
            self.gathers,
            any(feed.is_per_process for feed in self.feeds),
            self.is_narrow,
        )
