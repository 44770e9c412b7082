"""The properties of a job that make its result depend on the micro-batch size or the world size."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING

from torch import nn

from powertrain.compute import devices
from powertrain.compute.model_structure import has_dropout
from powertrain.compute.workload import Forward, Loss, MicroBatch, Workload
from powertrain.distributed.batchnorm import batchnorm_layers
from powertrain.runners.data.distributed_loader import DistributedLoader
from powertrain.seeding import has_used_rng_since, preserved_generators

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner


@dataclasses.dataclass
class JobProperties:
    """They decide how agreement is checked, and help to explain a mismatch."""

    batch_size: int  # of the first global batch
    micro_batch_size: int | None  # the script's own
    has_batchnorm: bool
    has_sync_bn: bool
    uses_rng_in_forward: bool  # as dropout does
    uses_rng_in_loading: bool  # as augmentation does
    gathers: bool  # its loss uses an engine.gather that cannot see more than the micro-batches that run together
    is_per_process: bool  # a train loader gives each rank its own batches
    has_16_bit_weights: bool

    @property
    def uses_rng(self) -> bool:
        return self.uses_rng_in_forward or self.uses_rng_in_loading

    @property
    def couples_ranks(self) -> bool:
        """Whether it combines the ranks' micro-batches. That agrees only if together they are the global batch."""
        return self.gathers or (self.has_batchnorm and self.has_sync_bn)

    @property
    def needs_fixed_micro_batches(self) -> bool:
        """Whether two engines can agree only on the same micro-batches."""
        return (self.uses_rng or self.has_batchnorm) and not self.couples_ranks


class PropertyProbe:
    """Finds a job's properties, from its model and loaders and by watching its first training step."""

    def __init__(self, runner: Runner, workload: Workload, loaders: list[DistributedLoader]) -> None:
        self.runner = runner
        self.engine = runner.engine
        self.loaders = loaders
        self.batchnorm_layers = batchnorm_layers(workload.module)
        self.uses_rng = has_dropout(workload.module)
        self.has_16_bit_weights = any(p.requires_grad and p.element_size() == 2 for p in workload.module.parameters())
        self.gathers = False

    def around(self, forward: Forward) -> Forward:
        """``forward``, watched for its use of the generators and of ``engine.gather``."""
        return functools.partial(self._watch, forward)

    def _watch(self, forward: Forward, micro_batch: MicroBatch) -> dict[str, Loss]:
        device = self.engine.device
        self.engine.gathers_gradients = False
        losses = forward(micro_batch)
        self.gathers |= self.engine.gathers_gradients
        with preserved_generators(device):
            self.uses_rng |= has_used_rng_since(micro_batch.seed) or devices.has_used_rng_since(
                device, micro_batch.seed
            )
        return losses

    def result(self, batch_size: int) -> JobProperties:
        """What it has found, given the size of the first global batch."""
        has_sync_layers = any(isinstance(layer, nn.SyncBatchNorm) for layer in self.batchnorm_layers)
        return JobProperties(
            batch_size=batch_size,
            micro_batch_size=self.runner.micro_batch_size,
            has_batchnorm=bool(self.batchnorm_layers),
            has_sync_bn=self.engine.options.sync_bn or has_sync_layers,
            uses_rng_in_forward=self.uses_rng,
            uses_rng_in_loading=any(loader.uses_rng_in_loading() for loader in self.loaders),
            gathers=self.gathers
            and bool(self.engine.user_collectives.why_no_cache or self.engine.workload.has_handle_step),
            is_per_process=any(loader.is_per_process for loader in self.loaders),
            has_16_bit_weights=self.has_16_bit_weights,
        )
