"""Averages of the weights over a run."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch

from powertrain.callbacks.base import Callback, CallbackKind, rank_invariant
from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.checkpoints.codec import Deferred
from powertrain.checkpoints.layout import AVERAGE
from powertrain.checkpoints.modules import module_state, plain_name
from powertrain.validation import Count, Fraction, check_value

if TYPE_CHECKING:
    from powertrain.engines.engine import Engine


@rank_invariant
class AveragingCallback(Callback):
    """Where an engine shards, each tensor's average lies with one process. BatchNorm's statistics are averaged too."""

    kind = CallbackKind.TRANSFORM  # so that other callbacks see the average in evaluation, and at the end

    def __init__(self, evaluate: bool, apply_on_end: bool) -> None:
        self.evaluate, self.apply_on_end = evaluate, apply_on_end
        self.weights: dict[str, torch.Tensor] = {}  # whole, in the first process, once the run has ended
        self._names: dict[str, int] = {}  # of all processes' averages, with their numbers
        self._count = 0
        self._live: dict[str, torch.Tensor] | None = None

    def on_experiment_start(self, runner: RunnerLike) -> None:
        self._engine: Engine = runner.engine
        self._keeps_frozen = runner.save_frozen
        if runner.callback_context.is_training_run:
            self.weights, self._names, self._count, self._live = {}, {}, 0, None

    def let_go(self) -> None:
        """The model has other weights now, which this is not the average of."""
        self._names = {}

    def _is_mine(self, name: str) -> bool:
        engine = self._engine
        return not engine.sharded or self._names[name] % engine.world_size == engine.rank

    def _names_to_average(self) -> set[str]:
        """A frozen weight that an optimizer holds may be thawed. Where checkpoints leave those out, so does this."""
        work = self._engine.workload
        held = work.optimized_parameters()
        names = {
            name for name, p in work.named_parameters().items() if p.requires_grad or (p in held and self._keeps_frozen)
        }
        names.update(self._names)
        buffers = (plain_name(name) for name, _ in work.model.named_buffers())
        return names | {name for name in buffers if name.endswith(("running_mean", "running_var"))}

    @torch.no_grad()
    def _blend(self, share: float) -> None:
        """Move the averages by ``share`` of the way to the weights."""
        engine, wanted = self._engine, self._names_to_average()
        averages, weights, present = [], [], set()
        for name, weight in engine.whole_weights():
            if name not in wanted or not weight.is_floating_point():
                continue
            present.add(name)
            if name not in self._names:
                self._names[name] = max(self._names.values(), default=-1) + 1
            if not self._is_mine(name):
                continue
            weight = weight.detach().to(torch.promote_types(weight.dtype, torch.float32))
            if name not in self.weights or self.weights[name].shape != weight.shape:  # a layer may be resized
                self.weights[name] = weight.clone()
            elif self.weights[name].device != weight.device:
                self.weights[name] = self.weights[name].to(weight.device).lerp_(weight, share)
            elif engine.sharded:  # at once, so that only one tensor is whole
                self.weights[name].lerp_(weight, share)
            else:
                averages.append(self.weights[name])
                weights.append(weight)
        if averages:
            torch._foreach_lerp_(averages, weights, share)
        self._keep_only(present)
        self._count += 1

    def _keep_only(self, names: set[str]) -> None:
        """Layers may leave the model during a run."""
        for name in self._names.keys() - names:
            del self._names[name]
            self.weights.pop(name, None)

    def _fetch(self, held: dict[str, torch.Tensor], name: str) -> torch.Tensor:
        """From whichever process has it."""
        engine = self._engine
        if engine.world_size == 1 or all(engine.gather_from_all(name in held)):
            return held[name]
        shares = engine.gather_from_all(held[name].cpu() if name in held else None)
        return next(share for share in shares if share is not None)

    @torch.no_grad()
    def _put_in(self, held: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Give the model these values, and return this process's share of those that it had."""
        engine = self._engine
        with engine.full_parameters():
            state = module_state(engine.workload.model)
            resized = {name for name in held.keys() & state.keys() if held[name].shape != state[name].shape}
            self._keep_only(state.keys() - resized)
            before = {name: state[name].detach().to("cpu", copy=True) for name in self._names if self._is_mine(name)}
            for name in self._names:
                state[name].copy_(self._fetch(held, name))
        return before

    def on_loader_start(self, runner: RunnerLike) -> None:
        self._engine = runner.engine
        if self.evaluate and self._names and not runner.is_train_loader:
            self._live = self._put_in(self.weights)

    def on_loader_closed(self, runner: RunnerLike) -> None:
        live, self._live = self._live, None
        if live is not None:
            self._put_in(live)

    def on_exception(self, runner: RunnerLike) -> None:
        """The caller keeps this model. The other ranks may not be here, so nothing is communicated."""
        if runner.engine.world_size == 1:
            self.on_loader_closed(runner)
        elif self._live is not None and not runner.engine.sharded:
            state, live, self._live = module_state(runner.engine.workload.model), self._live, None
            for name, weight in live.items():
                state[name].detach().copy_(weight)

    def on_experiment_end(self, runner: RunnerLike) -> None:
        if self.apply_on_end and self._names:
            self._put_in(self.weights)
        wholes = ((name, self._fetch(self.weights, name).cpu()) for name in self._names)
        self.weights = {name: whole for name, whole in wholes if runner.engine.rank == 0 or self._is_mine(name)}

    def state_dict(self) -> dict[str, Any]:
        if not self._engine.sharded:
            return {"count": self._count, AVERAGE: dict(self.weights)}
        later = {name: Deferred(functools.partial(self._fetch, self.weights, name)) for name in self._names}
        return {"count": self._count, AVERAGE: later}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count, self._names = state["count"], {name: number for number, name in enumerate(state[AVERAGE])}
        self.weights = {name: weight.clone() for name, weight in state[AVERAGE].items() if self._is_mine(name)}


@rank_invariant
class EMACallback(AveragingCallback):
    """Keeps an exponential moving average of the weights, from the first ones on, and evaluates with it.

    It moves by ``1 - decay`` after every ``every_steps`` updates. ``warmup`` holds the decay under (1 + n) / (10 + n)
    at the n-th of those. ``apply_on_end`` leaves the average in the model.
    """

    def __init__(
        self,
        decay: float = 0.999,
        *,
        every_steps: int = 1,
        warmup: bool = False,
        evaluate: bool = True,
        apply_on_end: bool = False,
    ) -> None:
        super().__init__(evaluate, apply_on_end)
        self.decay = check_value("decay", decay, Fraction)
        self.every_steps = check_value("every_steps", every_steps, Count)
        self.warmup = warmup

    def on_loader_start(self, runner: RunnerLike) -> None:
        super().on_loader_start(runner)
        if runner.is_train_loader and not self._count:  # only now, since an earlier event may load other weights
            self._blend(1.0)

    def on_step_end(self, runner: RunnerLike) -> None:
        if runner.step % self.every_steps == 0:
            self._blend(1 - min(self.decay, (1 + self._count) / (10 + self._count) if self.warmup else 1))


@rank_invariant
class SWACallback(AveragingCallback):
    """Keeps the mean of the weights after each epoch from ``start_epoch``, or after every ``every_steps`` updates.

    From then on it evaluates with that mean, and it leaves it in the model when the run ends.
    """

    def __init__(
        self, start_epoch: int = 1, *, every_steps: int | None = None, evaluate: bool = True, apply_on_end: bool = True
    ) -> None:
        super().__init__(evaluate, apply_on_end)
        self.start_epoch = check_value("start_epoch", start_epoch, Count)
        self.every_steps = check_value("every_steps", every_steps, Count | None)
        self._taken_at = -1

    def on_experiment_start(self, runner: RunnerLike) -> None:
        super().on_experiment_start(runner)
        self._taken_at = -1  # a run that stops as an epoch ends closes that epoch again when it resumes

    def on_step_end(self, runner: RunnerLike) -> None:
        if self.every_steps and runner.epoch_step >= self.start_epoch and runner.step % self.every_steps == 0:
            self._blend(1 / (self._count + 1))

    def on_epoch_trained(self, runner: RunnerLike) -> None:
        if not self.every_steps and runner.epoch_step >= self.start_epoch and runner.step != self._taken_at:
            self._taken_at = runner.step
            self._blend(1 / (self._count + 1))

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "taken_at": self._taken_at}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._taken_at = state["taken_at"]
