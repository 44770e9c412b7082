from __future__ import annotations

import fnmatch
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import nn

from powertrain.callbacks.base import Callback, CallbackKind
from powertrain.checkpoints.plain import plain_name
from powertrain.errors import ConfigError, suggest
from powertrain.validation import Count, check_value

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner


class FreezeCallback(Callback):
    """Freezes the modules or parameters named, such as ``"encoder"`` or ``"blocks.[0-5]"``, and thaws them later.

    They are frozen from the epoch ``from_epoch``, and train again from the epoch ``thaw_epoch`` or after ``thaw_step``
    updates; the optimizer has to hold them then. With ``eval_mode``, frozen modules keep their BatchNorm statistics
    and drop nothing.
    """

    kind = CallbackKind.TRANSFORM

    def __init__(
        self,
        names: str | Sequence[str],
        thaw_epoch: int | None = None,
        thaw_step: int | None = None,
        from_epoch: int = 1,
        eval_mode: bool = True,
    ) -> None:
        self.names, self.eval_mode = [names] if isinstance(names, str) else list(names), eval_mode
        self.thaw_epoch = check_value("thaw_epoch", thaw_epoch, Count | None)
        self.thaw_step = check_value("thaw_step", thaw_step, Count | None)
        self.from_epoch = check_value("from_epoch", from_epoch, Count)

    def _parts(self, runner: Runner) -> tuple[list[nn.Module], list[nn.Parameter]]:
        model = runner.engine.work.model
        everything = [*model.named_modules(), *model.named_parameters(remove_duplicate=False)]
        known = {plain_name(name): part for name, part in everything if name}
        found = []
        for pattern in self.names:
            if not (matches := [known[name] for name in known if fnmatch.fnmatchcase(name, pattern)]):
                outer = [name for name in known if name.count(".") <= pattern.count(".")]
                raise ConfigError(f"FreezeCallback finds nothing named {pattern!r}. {suggest(pattern, outer)}")
            found += matches
        modules = [part for part in found if isinstance(part, nn.Module)]
        parameters = [p for part in found for p in (part.parameters() if isinstance(part, nn.Module) else [part])]
        return modules, [parameter for parameter in parameters if parameter.is_floating_point()]

    def on_experiment_start(self, runner: Runner) -> None:
        held = runner.engine.work.optimized_parameters()
        if not held.issuperset(self._parts(runner)[1]) and held and (self.thaw_epoch or self.thaw_step):
            raise ConfigError(
                f"FreezeCallback is to thaw {', '.join(self.names)}, and the optimizer lacks some of their parameters. "
                "Give it all of the model's: a frozen one does not change."
            )

    def on_loader_start(self, runner: Runner) -> None:
        if runner.is_train_loader and runner.epoch_step >= self.from_epoch:
            is_late = runner.epoch_step >= (self.thaw_epoch or float("inf"))
            self._set(runner, is_trained=is_late or runner.step >= (self.thaw_step or float("inf")))

    def on_step_end(self, runner: Runner) -> None:
        if runner.step == self.thaw_step:
            self._set(runner, is_trained=True)

    def _set(self, runner: Runner, is_trained: bool) -> None:
        modules, parameters = self._parts(runner)
        for parameter in parameters:
            parameter.requires_grad_(is_trained)
        for module in modules if self.eval_mode else ():
            module.train(is_trained)
