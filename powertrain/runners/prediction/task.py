"""The loop of ``predict_loader``, which either collects the predictions or writes them to a folder."""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from powertrain.batches import map_tensors
from powertrain.compute.batch_splitting import join_batches
from powertrain.compute.workload import Loss, MicroBatch, Step
from powertrain.distributed.launcher import signals
from powertrain.heartbeat import beat
from powertrain.paths.folders import check_writable
from powertrain.runners.data.distributed_loader import DistributedLoader
from powertrain.runners.data.factory import distribute, empty_loader_error, in_order
from powertrain.runners.data.map_style import MapStyleLoader
from powertrain.runners.exact import fixed_kernels
from powertrain.runners.modes import evaluating
from powertrain.runners.prediction import source
from powertrain.runners.prediction.folder import Manifest
from powertrain.runners.prediction.output import Output
from powertrain.runners.settings import read_settings
from powertrain.runners.setup import make_batching
from powertrain.runners.tasks.inference import SingleLoaderTask

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner

T = TypeVar("T")
log = logging.getLogger("powertrain")
_Predicted = list[tuple[int, int, Any]]  # the index, rows and predictions of each micro-batch


class _PredictionTask(SingleLoaderTask[T]):
    def _distribute(self) -> DistributedLoader:
        batching = make_batching(self.runner, self.workload, is_checked=False)
        return distribute("valid", in_order(self.loader), batching, train=False)

    def _start(self, stack: contextlib.ExitStack) -> DistributedLoader:
        stack.enter_context(fixed_kernels(self.runner))
        self._prepare()
        loader = self.distributed
        for inner in loader.inner_loaders():
            inner.batching.splits_packed_rows = False  # the predictions for their parts could not be joined again
        self.runner.is_train_loader = False
        stack.enter_context(evaluating(self.workload.module))
        stack.callback(loader.close)
        return loader

    def _to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy, since a view such as ``hidden[:, 0]`` would keep all of ``hidden``."""
        is_16_bit = self.runner.engine.precision != "fp32" and tensor.dtype in (torch.float16, torch.bfloat16)
        return tensor.to("cpu", torch.float32 if is_16_bit else None, copy=True)

    def _predict(self, step: Step) -> _Predicted:
        """For this rank's micro-batches."""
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
        return own


class Predict(_PredictionTask[list[Any]]):
    """``predict_loader()`` without ``output``."""

    def run(self, stack: contextlib.ExitStack) -> list[Any]:
        loader = self._start(stack)
        steps = [parts for step in loader.steps(0) if (parts := self._collect(self._predict(step)))]
        if self.is_in_worker and self.runner.engine.runtime.local_rank:
            return []
        if not steps:
            raise empty_loader_error(loader.key, loader.wrapped)
        _, sizes, outputs = zip(*(part for parts in steps for part in parts))
        return join_batches(outputs, sizes, [len(parts) for parts in steps])

    def _collect(self, own: _Predicted) -> _Predicted:
        """All ranks' micro-batches, on the ranks whose result reaches a caller: under torchrun, that is each one."""
        engine = self.runner.engine
        runtime = engine.runtime
        if self.is_in_worker and runtime.is_single_node:
            by_rank = runtime.world.gather_object(own if runtime.is_replica_leader else [])
        else:
            by_rank = engine.gather_objects(own)
        if self.is_in_worker and runtime.local_rank:
            return []
        return sorted(itertools.chain.from_iterable(by_rank), key=lambda part: part[0])


class PredictToFolder(_PredictionTask[Manifest]):
    """``predict_loader(output=folder)``."""

    def __init__(self, runner: Runner, loader: Any, settings: Mapping[str, Any], folder: Path) -> None:
        super().__init__(runner, loader, settings)
        self.folder = folder

    def check(self) -> None:
        super().check()
        manifest = Manifest.read(self.folder)
        if manifest is None or not manifest.is_complete or self.runner.overwrite:
            check_writable(self.folder, f"write predictions to {self.folder}")

    def run(self, stack: contextlib.ExitStack) -> Manifest:
        output, steps = self._open(self._start(stack), stack)
        if output.manifest.is_complete:
            return output.manifest

        def on_signal(number: int) -> None:
            output.is_signalled = True

        with signals.caught(on_signal):
            while True:
                try:
                    if (step := next(steps, None)) is None:
                        break
                    predicted = self._predict(step)
                except BaseException:
                    if self.runner.engine.world_size == 1:  # other ranks would not come to the commit
                        output.commit()
                    raise
                output.add(predicted)
            output.commit(is_complete=True)
        return output.manifest

    def _open(self, loader: DistributedLoader, stack: contextlib.ExitStack) -> tuple[Output, Iterator[Step]]:
        """Returns the folder, and the steps whose predictions it lacks."""
        engine, settings = self.runner.engine, read_settings(self.runner, with_properties=False)
        weights = source.hash_of_weights(engine)
        steps = stack.enter_context(contextlib.closing(loader.steps(0)))
        first, data = source.first_step_with_hash(loader, steps)
        if first is None:
            raise empty_loader_error(loader.key, loader.wrapped)
        facts = {"weights": weights, "precision": engine.precision, "data": data, **loader.signature()}
        output = Output(self.folder, facts, engine, settings, stack)
        if output.manifest.batches and _can_skip(loader):
            steps.close()
            return output, stack.enter_context(contextlib.closing(loader.steps(0, output.manifest.batches)))
        is_read_again = output.manifest.batches and not output.manifest.is_complete
        if is_read_again and engine.rank == 0 and not isinstance(loader.wrapped, (list, tuple)):
            log.warning("Note: The stream is read again from its start, to skip %d batches.", output.manifest.batches)
        return output, _unfinished(itertools.chain([first], steps), output)


def _can_skip(loader: DistributedLoader) -> bool:
    """Whether it can start again at any batch, without loading those before it."""
    if not isinstance(loader, MapStyleLoader):
        return False
    return not any(isinstance(one, Iterator) for one in (loader.wrapped.sampler, loader.wrapped.batch_sampler))


def _unfinished(steps: Iterator[Step], output: Output) -> Iterator[Step]:
    """A stream is read again up to where the folder ends."""
    finished = output.manifest.batches
    for count in range(finished):
        if next(steps, None) is None:
            raise output.of_another_source(f"they are for {finished} batches, and this loader ends after {count}")
        beat()
    yield from steps
