"""The loop of ``predict_loader``."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from powertrain.batch_splitting import join_batches
from powertrain.batches import map_tensors
from powertrain.compute.workload import Loss, MicroBatch, Step
from powertrain.runners.data.factory import empty_loader_error, in_order
from powertrain.runners.modes import evaluating
from powertrain.runners.tasks import SingleLoaderTask


class Predict(SingleLoaderTask[list[Any]]):
    """``predict_loader()``."""

    def run(self, stack: contextlib.ExitStack) -> list[Any]:
        loader = self._prepare(in_order(self.loader), is_checked=False)
        self.runner.is_train_loader = False
        with evaluating(self.workload.module):
            steps = [parts for step in loader.steps(0) if (parts := self._predict(step))]
        if not steps:
            raise empty_loader_error(loader.key, loader.wrapped)
        _, sizes, outputs = zip(*(part for parts in steps for part in parts))
        return join_batches(outputs, sizes, [len(parts) for parts in steps])

    def _to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        is_16_bit = self.runner.engine.precision != "fp32" and tensor.dtype in (torch.float16, torch.bfloat16)
        return tensor.to("cpu", torch.float32 if is_16_bit else None)

    def _predict(self, step: Step) -> list[tuple[int, int, Any]]:
        """The index, size and predictions of each micro-batch, from all ranks."""
        runner, engine = self.runner, self.runner.engine
        own = []

        def forward(micro_batch: MicroBatch) -> dict[str, Loss]:
            if micro_batch.is_empty:
                return {}
            engine.seed(micro_batch.seed)
            runner.batch_size, runner.is_filler = micro_batch.rows, not micro_batch.size
            output = runner.predict_batch(engine.to_device(micro_batch.batch))
            if micro_batch.size:
                own.append((micro_batch.index, micro_batch.rows, map_tensors(output, self._to_host)))
            return {}

        engine.forward_backward(step, forward, train=False)
        return sorted((part for parts in engine.gather_objects(own) for part in parts), key=lambda part: part[0])
