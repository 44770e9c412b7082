from __future__ import annotations

import math

from powertrain.callbacks.base import Callback, CallbackKind, rank_invariant
from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.validation import Count, check_value


@rank_invariant
class GradientNormCallback(Callback):
    """Logs ``grad_norm/NAME`` after every ``every_steps`` updates, before clipping. ``grad_norm`` needs no callback.

    Parameters whose names share their first ``depth`` parts count together. With None each stands alone.
    """

    kind = CallbackKind.METRIC

    def __init__(self, every_steps: int = 10, *, depth: int | None = None) -> None:
        self.every_steps = check_value("every_steps", every_steps, Count)
        self.depth = check_value("depth", depth, Count | None)

    def on_batch_start(self, runner: RunnerLike) -> None:
        if runner.is_train_loader and (runner.step + 1) % self.every_steps == 0:
            runner.engine.measure_gradients()

    def on_step_end(self, runner: RunnerLike) -> None:
        if runner.step % self.every_steps == 0:
            groups: dict[str, list[float]] = {}
            for name, norm in runner.engine.gradient_norms().items():
                groups.setdefault(".".join(name.split(".")[: self.depth]), []).append(norm)
            runner.batch_metrics.update({f"grad_norm/{name}": math.hypot(*norms) for name, norms in groups.items()})
