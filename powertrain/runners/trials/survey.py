"""What a runner's job looks like, found by building it."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib

import torch

from powertrain.batches import leaves
from powertrain.runners.data.feed import Feed
from powertrain.runners.progress import Progress
from powertrain.runners.trials.trial import Trial


@dataclasses.dataclass
class Outline:
    batch_size: int  # of the first global batch
    digest: str  # of all that is known to bear on speed and memory
    total_steps: int | None


@dataclasses.dataclass
class Survey(Trial[Outline]):
    def run(self, stack: contextlib.ExitStack) -> Outline:
        runner = self.runner
        _, feeds, _ = self.task._build(Progress("survey"))
        work, feed = self.task.work, next(feed for feed in feeds if feed.train)
        with contextlib.closing(feed.steps(1)) as steps:
            step = next(steps, None)
        facts = [
            [(name, p.shape, p.dtype, p.requires_grad) for name, p in work.module.named_parameters()],
            [type(part).__name__ for part in (*work.module.modules(), *work.optimizers.values())],
            [_loading(feed) for feed in feeds],
            step and [t.shape for t in leaves(step.pieces[0].batch) if isinstance(t, torch.Tensor)],
        ]
        digest = hashlib.sha256(repr(facts).encode()).hexdigest()
        return Outline(max(feed.batch_size() or 1, step.samples if step else 1), digest, runner.total_steps)


def _loading(feed: Feed) -> tuple[object, ...]:
    return feed.key, feed.batch_size(), getattr(feed.loader, "num_workers", None)
