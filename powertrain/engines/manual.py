"""Steps that the user makes: ``engine.backward(loss)``, then the optimizers' own ``step``."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from powertrain.engines import gradients
from powertrain.engines.work import Piece, Verdict
from powertrain.errors import ConfigError

if TYPE_CHECKING:
    from powertrain.engines.base import Engine

log = logging.getLogger("powertrain")
_LONGEST_ACCUMULATION = 200  # steps


class ManualSteps:
    """After each backward the gradients are those of the global batch, unscaled, on every process.

    So whatever the user does with them before ``optimizer.step()`` is the same everywhere.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.share: float | None = None  # of this piece in the global batch; None until a backward
        self.was_finite, self._has_stepped, self._steps = True, False, 0
        self.norms: dict[str, float] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for optimizer in self.engine.work.optimizers.values():
                undo.enter_context(optimizer.register_step_pre_hook(self._before_step))
                undo.enter_context(optimizer.register_step_post_hook(self._after_step))
            yield
        self._warn_if_idle(at_least=1)

    def _warn_if_idle(self, at_least: int) -> None:
        if not self._has_stepped and self._steps >= at_least and self.engine.rank == 0:
            self._has_stepped = True
            log.warning("engine.backward() makes the step your own, and optimizer.step() has never been called.")

    def backward(self, loss: torch.Tensor, piece: Piece, **options: Any) -> None:
        engine = self.engine
        if self.share is None:
            total = sum(engine.collectives.exchange(piece.weight).values())
            self.share, self.was_finite, self.norms = piece.weight / total if total else 0.0, True, {}
        parameters = list(engine.work.module.parameters())
        earlier = gradients.set_aside(parameters)
        if not self.share:
            gradients.silence_nan(loss)
        with torch.autocast(engine.device.type, enabled=False):
            (loss * (self.share * engine.loss_scale.value)).backward(**options)
        engine.collectives.average_gradients(parameters)
        gradients.scale(gradients.dense_gradients(parameters), engine.data_size / engine.loss_scale.value)
        for parameter, gradient in earlier.items():
            if gradient is not None:
                parameter.grad = gradient if parameter.grad is None else gradient + parameter.grad

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.engine.piece is None:
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._check_gradients(optimizer)
            return None
        return args[:1], {**kwargs, "closure": lambda: self._joint_loss(optimizer, closure)}

    def _joint_loss(self, optimizer: Optimizer, closure: Callable[[], torch.Tensor]) -> torch.Tensor:
        """A line search has to see the loss of the global batch, or the processes part ways."""
        torch.clear_autocast_cache()
        loss = closure().detach()
        self._check_gradients(optimizer)
        part = loss * self.share if self.share else torch.zeros_like(loss)
        return self.engine.collectives.gather(part.reshape(1)).sum()

    def _check_gradients(self, optimizer: Optimizer) -> None:
        if self.share is None:
            raise ConfigError(
                "handle_batch called optimizer.step() without self.engine.backward(loss). Use that in place "
                "of loss.backward(), or return the loss and leave the update to the runner."
            )
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        dense = gradients.dense_gradients(parameters)
        norm = math.sqrt(gradients.squared_norm(dense))
        if math.isfinite(norm):
            key = next(key for key, other in self.engine.work.optimizers.items() if other is optimizer)
            self.norms[key] = norm
            if self.engine._squares is not None:
                self.engine._note_squares(parameters, 1.0)
            gradients.scale(dense, gradients.clip_factor(norm, self.engine.work.grad_clip_norm))
        else:  # an optimizer leaves a parameter without a gradient alone
            self.was_finite = False
            gradients.set_aside(parameters)

    def _after_step(self, *_: Any) -> None:
        if self.engine.piece is not None:  # autocast would go on using its copies of the old weights
            torch.clear_autocast_cache()
        self._has_stepped = True

    def finish(self) -> tuple[Verdict, dict[str, float]]:
        self._steps += 1
        self._warn_if_idle(at_least=_LONGEST_ACCUMULATION)
        self.share = None
        return "manual" if self.was_finite else "nonfinite gradient", self.norms
