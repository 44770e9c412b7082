from __future__ import annotations

import fnmatch
import math
from collections.abc import Sequence
from typing import Any

from torch import nn

from powertrain.callbacks.base import Callback, CallbackKind, listed, rank_invariant, with_wrapped
from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.checkpoints.modules import plain_name
from powertrain.errors import ConfigError, suggest
from powertrain.validation import Count, check_value


@rank_invariant
class FreezeCallback(Callback):
    """Freezes the modules or parameters named, such as ``"encoder"`` or ``"blocks.[0-5]"``, and thaws them later.

    They are frozen from the epoch ``start_epoch``, and train again from the epoch ``thaw_epoch`` or after ``thaw_step``
    updates; the optimizer has to hold them then. With ``eval_mode``, frozen modules keep their BatchNorm statistics
    and drop nothing.
    """

    kind = CallbackKind.TRANSFORM

    def __init__(
        self,
        names: str | Sequence[str],
        *,
        thaw_epoch: int | None = None,
        thaw_step: int | None = None,
        start_epoch: int = 1,
        eval_mode: bool = True,
    ) -> None:
        self.names, self.eval_mode = [names] if isinstance(names, str) else list(names), eval_mode
        self.thaw_epoch = check_value("thaw_epoch", thaw_epoch, Count | None)
        self.thaw_step = check_value("thaw_step", thaw_step, Count | None)
        self.start_epoch = check_value("start_epoch", start_epoch, Count)
        self._trainable: list[str] = []

    def _parts(self, runner: RunnerLike) -> tuple[list[nn.Module], dict[str, nn.Parameter]]:
        work = runner.engine.workload
        everything = [*work.model.named_modules(), *work.model.named_parameters(remove_duplicate=False)]
        known = {plain_name(name): part for name, part in everything if name}
        found = []
        for pattern in self.names:
            if not (matches := [known[name] for name in known if fnmatch.fnmatchcase(name, pattern)]):
                outer = [name for name in known if name.count(".") <= pattern.count(".")]
                raise ConfigError(f"FreezeCallback finds nothing named {pattern!r}. {suggest(pattern, outer)}")
            found += matches
        inside = {p for part in found for p in (part.parameters() if isinstance(part, nn.Module) else [part])}
        parameters = {name: p for name, p in work.named_parameters().items() if p in inside and p.is_floating_point()}
        return [part for part in found if isinstance(part, nn.Module)], parameters

    def _own(self, runner: RunnerLike) -> list[nn.Parameter]:
        """Those that were trainable at first; or all, if the user had frozen them all already."""
        parameters = self._parts(runner)[1]
        return [parameters[name] for name in self._trainable or parameters]

    def on_experiment_start(self, runner: RunnerLike) -> None:
        self._trainable = [name for name, parameter in self._parts(runner)[1].items() if parameter.requires_grad]
        held = runner.engine.workload.optimized_parameters()
        is_thawed = (self.thaw_epoch or self.thaw_step) and not runner.is_resumed
        if is_thawed and held and not held.issuperset(self._own(runner)):
            raise ConfigError(
                f"FreezeCallback is to thaw {', '.join(self.names)}, and the optimizer lacks some of their parameters. "
                "Give it all of the model's: a frozen one does not change."
            )

    def _is_freezing(self, runner: RunnerLike) -> bool:
        is_late = runner.epoch_step >= (self.thaw_epoch or math.inf) or runner.step >= (self.thaw_step or math.inf)
        return runner.epoch_step >= self.start_epoch and not is_late

    def on_loader_start(self, runner: RunnerLike) -> None:
        if runner.is_train_loader and runner.epoch_step >= self.start_epoch:
            self._apply(runner)

    def on_step_end(self, runner: RunnerLike) -> None:
        if runner.step == self.thaw_step:
            self._apply(runner)

    def _apply(self, runner: RunnerLike) -> None:
        """Where two of these name one part, it is frozen while either says so."""
        listeners = with_wrapped(listed(runner.callbacks))
        freezing = [other for other in listeners if isinstance(other, FreezeCallback) and other._is_freezing(runner)]
        for callback, is_trained in [(self, True), *((other, False) for other in freezing)]:
            for parameter in callback._own(runner):
                parameter.requires_grad_(is_trained)
            for module in callback._parts(runner)[0] if callback.eval_mode else ():
                module.train(is_trained)

    def on_experiment_end(self, runner: RunnerLike) -> None:
        """A later run without this callback should not find them frozen."""
        for parameter in self._own(runner) if self._trainable else ():
            parameter.requires_grad_(True)

    def state_dict(self) -> dict[str, Any]:
        return {"trainable": self._trainable}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._trainable = list(state["trainable"])
