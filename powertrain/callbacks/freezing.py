"""Freezes parts of a model, and unfreezes them later."""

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


def _either(name: str, value: int | None, alias: str, aliased: int | None) -> int | None:
    if aliased is None:
        return check_value(name, value, Count | None)
    if value is not None:
        raise ConfigError(f"{alias} is another name for {name}. Give FreezeCallback only {name}.")
    return check_value(alias, aliased, Count)


def _alias_of(name: str) -> Any:
    return property(lambda self: getattr(self, name), lambda self, value: setattr(self, name, value))


@rank_invariant
class FreezeCallback(Callback):
    """Freezes modules or parameters, and can unfreeze them later. For that, the optimizer has to hold them.

    Args:
        names: Names or shell-style patterns of modules or parameters, such as ``"encoder"`` or ``"blocks.[0-5]"``.
        unfreeze_epoch: They train again from this epoch on. By default they stay frozen.
        unfreeze_step: They train again after this many updates. With both, the earlier one counts.
        start_epoch: The first epoch in which they are frozen, counted from 1.
        eval_mode: Put frozen modules into eval mode, so that BatchNorm keeps its statistics and dropout is off.
        thaw_epoch: Another name for ``unfreeze_epoch``.
        thaw_step: Another name for ``unfreeze_step``.
    """

    kind = CallbackKind.TRANSFORM
    thaw_epoch = _alias_of("unfreeze_epoch")
    thaw_step = _alias_of("unfreeze_step")

    def __init__(
        self,
        names: str | Sequence[str],
        *,
        unfreeze_epoch: int | None = None,
        unfreeze_step: int | None = None,
        start_epoch: int = 1,
        eval_mode: bool = True,
        thaw_epoch: int | None = None,
        thaw_step: int | None = None,
    ) -> None:
        self.names = [names] if isinstance(names, str) else list(names)
        self.unfreeze_epoch = _either("unfreeze_epoch", unfreeze_epoch, "thaw_epoch", thaw_epoch)
        self.unfreeze_step = _either("unfreeze_step", unfreeze_step, "thaw_step", thaw_step)
        self.start_epoch = check_value("start_epoch", start_epoch, Count)
        self.eval_mode = eval_mode
        self._trainable: list[str] = []

    def _matches(self, runner: RunnerLike) -> tuple[list[nn.Module], dict[str, nn.Parameter]]:
        """The modules that ``names`` match, and the floating-point parameters that match or are within those."""
        workload = runner.engine.workload
        everything = [*workload.model.named_modules(), *workload.model.named_parameters(remove_duplicate=False)]
        known = {plain_name(name): part for name, part in everything if name}
        found = []
        for pattern in self.names:
            if not (matches := [known[name] for name in known if fnmatch.fnmatchcase(name, pattern)]):
                outer = [name for name in known if name.count(".") <= pattern.count(".")]
                raise ConfigError(f"FreezeCallback finds nothing named {pattern!r}. {suggest(pattern, outer)}")
            found += matches
        inside = {p for part in found for p in (part.parameters() if isinstance(part, nn.Module) else [part])}
        named = workload.named_parameters()
        parameters = {name: p for name, p in named.items() if p in inside and p.is_floating_point()}
        return [part for part in found if isinstance(part, nn.Module)], parameters

    def _parameters(self, runner: RunnerLike) -> list[nn.Parameter]:
        """The matching ones that were trainable at first; or all, if the user had frozen them all already."""
        parameters = self._matches(runner)[1]
        return [parameters[name] for name in self._trainable or parameters]

    def on_experiment_start(self, runner: RunnerLike) -> None:
        self._trainable = [name for name, parameter in self._matches(runner)[1].items() if parameter.requires_grad]
        held = runner.engine.workload.optimized_parameters()
        will_unfreeze = (self.unfreeze_epoch or self.unfreeze_step) and not runner.is_resumed
        if will_unfreeze and held and not held.issuperset(self._parameters(runner)):
            raise ConfigError(
                f"FreezeCallback is to unfreeze {', '.join(self.names)}, and the optimizer lacks some of their "
                "parameters. Give it all of the model's: a frozen one does not change."
            )

    def _is_freezing(self, runner: RunnerLike) -> bool:
        is_within_epochs = self.start_epoch <= runner.epoch_step < (self.unfreeze_epoch or math.inf)
        return is_within_epochs and runner.step < (self.unfreeze_step or math.inf)

    def on_loader_start(self, runner: RunnerLike) -> None:
        if runner.is_train_loader and runner.epoch_step >= self.start_epoch:
            self._apply(runner)

    def on_step_end(self, runner: RunnerLike) -> None:
        if runner.step == self.unfreeze_step:
            self._apply(runner)

    def _apply(self, runner: RunnerLike) -> None:
        """Where two of these callbacks name one part, it is frozen while either says so."""
        self._set_trainable(runner, True)
        for callback in with_wrapped(listed(runner.callbacks)):
            if isinstance(callback, FreezeCallback) and callback._is_freezing(runner):
                callback._set_trainable(runner, False)

    def _set_trainable(self, runner: RunnerLike, is_trainable: bool) -> None:
        for parameter in self._parameters(runner):
            parameter.requires_grad_(is_trainable)
        if self.eval_mode:
            for module in self._matches(runner)[0]:
                module.train(is_trainable)

    def on_experiment_end(self, runner: RunnerLike) -> None:
        """A later run without this callback should not find them frozen."""
        if self._trainable:
            for parameter in self._parameters(runner):
                parameter.requires_grad_(True)

    def state_dict(self) -> dict[str, Any]:
        return {"trainable": self._trainable}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._trainable = list(state["trainable"])
