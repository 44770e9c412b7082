"""What engines share that make the weights whole a block at a time."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, ClassVar

from torch import nn

from powertrain.compute.blocks import block_notes, choose_blocks
from powertrain.compute.workload import Workload
from powertrain.engine_options import BlockOptions
from powertrain.engines.distributed import DistributedEngine


class BlockEngine(DistributedEngine):
    options: BlockOptions
    sharded = shards_weights = True
    conformance_options: ClassVar[dict[str, Any]] = {"min_block_parameters": 1}

    def notes(self) -> list[str]:
        return super().notes() + self._block_notes

    def prepare(self, work: Workload) -> None:
        self._blocks = choose_blocks(work.module, self.options)
        self._block_notes = block_notes(work, self._blocks, self.data_size)
        super().prepare(work)

    def _compile_targets(self) -> list[nn.Module]:
        return self._blocks or super()._compile_targets()

    def user_code(self) -> AbstractContextManager[None]:
        return self.collectives.serving()
