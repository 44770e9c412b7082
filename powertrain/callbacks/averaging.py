"""Averages of the weights over a run: EMA and SWA."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch

from powertrain.callbacks.base import Callback, CallbackKind, rank_invariant
from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.checkpoints.codec import Deferred
from powertrain.checkpoints.layout import AVERAGE
from powertrain.checkpoints.modules import module_state, plain_name
from powertrain.compat.tensors import foreach_lerp_
from powertrain.validation import Count, Fraction, check_value

if TYPE_CHECKING:
    from powertrain.engines.engine import Engine


@rank_invariant
class AveragingCallback(Callback):
    """Averages trainable weights and BatchNorm's statistics. On a sharded engine, one rank owns each tensor."""

    kind = CallbackKind.TRANSFORM  # so that other callbacks see the average in evaluation, and at the end

    def __init__(self, evaluate: bool, apply_on_end: bool) -> None:
        self.evaluate = evaluate
        self.apply_on_end = apply_on_end
        self.weights: dict[str, torch.Tensor] = {}  # this rank's; all of them on rank 0 once the run has ended
        self._names: dict[str, int] = {}  # of all ranks' averages, each with the number that decides its owner
        self._count = 0
        self._live: dict[str, torch.Tensor] | None = None  # the trained weights, while the average is in the model

    def on_experiment_start(self, runner: RunnerLike) -> None:
        self._engine_in_use: Engine = runner.engine
        self._keeps_frozen = runner.save_frozen
        if runner.callback_context.is_training_run:
            self.weights = {}
            self._names = {}
            self._count = 0
            self._live = None

    def let_go(self) -> None:
        """Stop evaluating with the average, since the model has been given other weights."""
        self._names = {}

    def _is_mine(self, name: str) -> bool:
        engine = self._engine_in_use
        return not engine.sharded or self._names[name] % engine.world_size == engine.rank

    def _names_to_average(self) -> set[str]:
        """Frozen weights that an optimizer holds count too, as they may be unfrozen, unless checkpoints omit them."""
        workload = self._engine_in_use.workload
        held = workload.optimized_parameters() if self._keeps_frozen else set()
        names = {name for name, p in workload.named_parameters().items() if p.requires_grad or p in held}
        names.update(self._names)
        buffers = (plain_name(name) for name, _ in workload.model.named_buffers())
        return names | {name for name in buffers if name.endswith(("running_mean", "running_var"))}

    @torch.no_grad()
    def _blend(self, fraction: float) -> None:
        """Move the averages by ``fraction`` of the way to the weights."""
        engine = self._engine_in_use
        wanted = self._names_to_average()
        averages = []
        weights = []
        present = set()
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
                self.weights[name] = self.weights[name].to(weight.device).lerp_(weight, fraction)
            elif engine.sharded:  # at once, so that only one full tensor is alive
                self.weights[name].lerp_(weight, fraction)
            else:
                averages.append(self.weights[name])
                weights.append(weight)
        if averages:
            foreach_lerp_(averages, weights, fraction)
        self._keep_only(present)
        self._count += 1

    def _keep_only(self, names: set[str]) -> None:
        """Layers may leave the model during a run."""
        for name in self._names.keys() - names:
            del self._names[name]
            self.weights.pop(name, None)

    def _fetch(self, held: dict[str, torch.Tensor], name: str) -> torch.Tensor:
        """The tensor ``name``, from whichever rank has it in ``held``."""
        engine = self._engine_in_use
        if engine.world_size == 1 or all(engine.gather_from_all(name in held)):
            return held[name]
        by_rank = engine.gather_from_all(held[name].cpu() if name in held else None)
        return next(tensor for tensor in by_rank if tensor is not None)

    @torch.no_grad()
    def _swap_in(self, held: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Give the model these values, and return its previous ones for the tensors that this rank owns."""
        engine = self._engine_in_use
        with engine.full_parameters():
            state = module_state(engine.workload.model)
            resized = {name for name in held.keys() & state.keys() if held[name].shape != state[name].shape}
            self._keep_only(state.keys() - resized)
            before = {name: state[name].detach().to("cpu", copy=True) for name in self._names if self._is_mine(name)}
            for name in self._names:
                state[name].copy_(self._fetch(held, name))
        return before

    def on_loader_start(self, runner: RunnerLike) -> None:
        self._engine_in_use = runner.engine
        if self.evaluate and self._names and not runner.is_train_loader:
            self._live = self._swap_in(self.weights)

    def on_loader_closed(self, runner: RunnerLike) -> None:
        live, self._live = self._live, None
        if live is not None:
            self._swap_in(live)

    def on_exception(self, runner: RunnerLike) -> None:
        """Put the trained weights back for the caller. The other ranks may not be here, so nothing is communicated."""
        if runner.engine.world_size == 1:
            self.on_loader_closed(runner)
        elif self._live is not None and not runner.engine.sharded:
            state = module_state(runner.engine.workload.model)
            live, self._live = self._live, None
            for name, weight in live.items():
                state[name].detach().copy_(weight)

    def on_experiment_end(self, runner: RunnerLike) -> None:
        if self.apply_on_end and self._names:
            self._swap_in(self.weights)
        fetched = ((name, self._fetch(self.weights, name).cpu()) for name in self._names)
        self.weights = {name: tensor for name, tensor in fetched if runner.engine.rank == 0 or self._is_mine(name)}

    def state_dict(self) -> dict[str, Any]:
        if not self._engine_in_use.sharded:
            return {"count": self._count, AVERAGE: dict(self.weights)}
        later = {name: Deferred(functools.partial(self._fetch, self.weights, name)) for name in self._names}
        return {"count": self._count, AVERAGE: later}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count = state["count"]
        self._names = {name: number for number, name in enumerate(state[AVERAGE])}
        self.weights = {name: weight.clone() for name, weight in state[AVERAGE].items() if self._is_mine(name)}


@rank_invariant
class EMACallback(AveragingCallback):
    """Keeps an exponential moving average of the weights, starting from the initial ones.

    BatchNorm's running statistics are averaged too. After the run, the attribute ``weights`` holds the average.

    Args:
        decay: Each time, the average moves by ``1 - decay`` of the way to the weights.
        every_steps: Move the average after every this many updates.
        warmup: Cap the decay at ``(1 + n) / (10 + n)`` for the n-th move.
        evaluate: Run the evaluation loaders with the average in place of the weights.
        apply_on_end: Leave the average in the model when the run ends.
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
            cap = (1 + self._count) / (10 + self._count) if self.warmup else 1
            self._blend(1 - min(self.decay, cap))


@rank_invariant
class SWACallback(AveragingCallback):
    """Keeps the equally weighted mean of the weights (stochastic weight averaging).

    BatchNorm's running statistics are averaged too. After the run, the attribute ``weights`` holds the mean.

    Args:
        start_epoch: The first epoch that adds to the mean, counted from 1.
        every_steps: Add the weights after every this many updates. By default, after each epoch.
        evaluate: Once there is a mean, run the evaluation loaders with it in place of the weights.
        apply_on_end: Leave the mean in the model when the run ends.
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
