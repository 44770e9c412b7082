"""The trial that builds a job without training it, and sums it up for ``auto`` and ``estimate``."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import inspect
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from powertrain.batches import leaves
from powertrain.compute.tuning import convolutions
from powertrain.compute.workload import Workload
from powertrain.engines.registry import get_engine
from powertrain.runners.data.distributed_loader import DistributedLoader
from powertrain.runners.setup import build_loaders
from powertrain.runners.trials.trial import Trial
from powertrain.sharding.shape_only_init import shape_only_init

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner


@dataclasses.dataclass
class JobSummary:
    """What ``auto`` needs to know of a job before it times anything."""

    batch_size: int  # of the first global batch
    digest: str  # a hash of all that is known to bear on speed and memory, for the cache's key
    total_steps: int | None
    has_convolutions: bool = False


@dataclasses.dataclass
class SummaryTrial(Trial[JobSummary]):
    """Builds the model, optimizers and loaders, and loads one batch."""

    def _build(self, has_weights: bool) -> list[DistributedLoader]:
        build_loaders(self.runner)
        with contextlib.nullcontext() if has_weights else shape_only_init():
            return self.task.build()[1]

    def build_here(self, runner: Runner) -> Workload:
        """Build in this process, with weights that have shapes but no values. The runner is of no use afterwards."""
        with tempfile.TemporaryDirectory(prefix="powertrain-") as folder:
            self._attach(runner, get_engine("cpu"), Path(folder))
            self._build(has_weights=False)
        return self.task.workload

    def run(self, stack: contextlib.ExitStack) -> JobSummary:
        # With real weights where they fit, since a hook may cache what it builds.
        loaders = self._build(has_weights=not self.engine.options.lazy_init)
        runner, workload = self.runner, self.task.workload
        loader = next(loader for loader in loaders if loader.train)
        with contextlib.closing(loader.steps(1)) as steps:
            step = next(steps, None)
        facts = [
            [(name, p.shape, p.dtype, p.requires_grad) for name, p in workload.module.named_parameters()],
            [type(part).__name__ for part in (*workload.module.modules(), *workload.optimizers.values())],
            [
                _code(value)
                for kind in type(runner).__mro__
                for value in vars(kind).values()
                if inspect.isfunction(value)
            ],
            [_loading(loader) for loader in loaders],
            step and [t.shape for t in leaves(step.micro_batches[0].batch) if isinstance(t, torch.Tensor)],
        ]
        digest = hashlib.sha256(repr(facts).encode()).hexdigest()
        size = max(loader.batch_size() or 1, step.samples if step else 1)
        return JobSummary(size, digest, runner.total_steps, bool(convolutions(workload.module)))


def _loading(loader: DistributedLoader) -> tuple[object, ...]:
    return loader.key, loader.batch_size(), getattr(loader.wrapped, "num_workers", None)


def _code(function: Any) -> tuple[object, ...]:
    """The bytecode, since a notebook has no script whose text would show a change."""
    code = function.__code__
    return code.co_code, code.co_names, [value for value in code.co_consts if isinstance(value, (int, float, str))]
