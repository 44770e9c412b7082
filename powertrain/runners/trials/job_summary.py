"""What a runner's job looks like, found by building it."""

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
from powertrain.runners.data.feed import Feed
from powertrain.runners.setup import build_loaders
from powertrain.runners.trials.trial import Trial
from powertrain.sharding.shape_only_init import weightless

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner


@dataclasses.dataclass
class Outline:
    batch_size: int  # of the first global batch
    digest: str  # of all that is known to bear on speed and memory
    total_steps: int | None
    has_convolutions: bool = False


@dataclasses.dataclass
class Survey(Trial[Outline]):
    def _build(self, has_weights: bool) -> list[Feed]:
        build_loaders(self.runner)
        with contextlib.nullcontext() if has_weights else weightless():
            return self.task.build()[1]

    def build_here(self, runner: Runner) -> Workload:
        """The plain objects, with weights that have no values. The runner is of no use afterwards."""
        with tempfile.TemporaryDirectory(prefix="powertrain-") as folder:
            self._take(runner, get_engine("cpu"), Path(folder))
            self._build(has_weights=False)
        return self.task.work

    def run(self, stack: contextlib.ExitStack) -> Outline:
        # With real weights where they fit, since a hook may cache what it builds.
        runner, feeds = self.runner, self._build(has_weights=not self.engine.options.lazy_init)
        work, feed = self.task.work, next(feed for feed in feeds if feed.train)
        with contextlib.closing(feed.steps(1)) as steps:
            step = next(steps, None)
        facts = [
            [(name, p.shape, p.dtype, p.requires_grad) for name, p in work.module.named_parameters()],
            [type(part).__name__ for part in (*work.module.modules(), *work.optimizers.values())],
            [
                _code(value)
                for kind in type(runner).__mro__
                for value in vars(kind).values()
                if inspect.isfunction(value)
            ],
            [_loading(feed) for feed in feeds],
            step and [t.shape for t in leaves(step.micro_batches[0].batch) if isinstance(t, torch.Tensor)],
        ]
        digest = hashlib.sha256(repr(facts).encode()).hexdigest()
        size = max(feed.batch_size() or 1, step.samples if step else 1)
        return Outline(size, digest, runner.total_steps, bool(convolutions(work.module)))


def _loading(feed: Feed) -> tuple[object, ...]:
    return feed.key, feed.batch_size(), getattr(feed.loader, "num_workers", None)


def _code(function: Any) -> tuple[object, ...]:
    """A notebook has no script to tell a change by."""
    code = function.__code__
    return code.co_code, code.co_names, [value for value in code.co_consts if isinstance(value, (int, float, str))]
