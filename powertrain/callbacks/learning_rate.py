from __future__ import annotations

from powertrain.callbacks.base import Callback, CallbackKind, by_key, rank_invariant
from powertrain.callbacks.runner_protocol import RunnerLike


@rank_invariant
class LearningRateCallback(Callback):
    """Logs the rate and momentum that each update has used, for every parameter group.

    The names are ``lr/GROUP`` and ``momentum/GROUP``: a group's ``name`` or number, after its optimizer's key if
    there are several. The first group's rate is logged as ``lr`` without this.
    """

    kind = CallbackKind.METRIC

    def __init__(self) -> None:
        self._latest: dict[str, float] = {}

    def on_step_end(self, runner: RunnerLike) -> None:
        optimizers, self._latest = by_key(runner.optimizer), {}
        for key, optimizer in optimizers.items():
            for number, group in enumerate(optimizer.param_groups):
                name = f"{key}/" * (len(optimizers) > 1) + str(group.get("name", number))
                values = {"lr": group.get("lr"), "momentum": group.get("betas", [group.get("momentum")])[0]}
                self._latest.update({f"{what}/{name}": float(v) for what, v in values.items() if v is not None})
        runner.batch_metrics.update(self._latest)

    def on_loader_end(self, runner: RunnerLike) -> None:
        if runner.is_train_loader:
            runner.loader_metrics.update(self._latest)
