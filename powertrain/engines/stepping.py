"""An engine's part in one step: weighted backward passes, one message, the verdict and the update."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import torch
from torch import nn
from torch.optim import Optimizer

from powertrain.engines import gradients
from powertrain.engines.batchnorm import RunningStatistics
from powertrain.engines.collectives import Collectives
from powertrain.engines.cuda_graphs import copy_new_gradients, may_use_cuda_graphs
from powertrain.engines.held_hooks import HeldHooks
from powertrain.engines.manual import ManualSteps
from powertrain.engines.peers import Peers
from powertrain.engines.precision import LossScale, autocast, widen_trainable
from powertrain.engines.recompute import Recomputation
from powertrain.engines.work import Forward, Loss, Outcome, Piece, Scalar, Step, Verdict, Workload, weighted_value
from powertrain.errors import ConfigError, UnsupportedError
from powertrain.heartbeat import beat
from powertrain.seeding import derive_seed

_NO_CONTEXT = contextlib.nullcontext()
_NO_HOOKS = HeldHooks()
# In the step's message: on how many ranks the user's code has changed the objects, and the first micro-batch's seed.
_FOLLOW, _SEED = ("request", "follow"), ("seed", None)


class Stepping(Peers):
    # What the backend cannot serve, with the reason: "manual steps", "several losses", an optimizer's class.
    refusals: Mapping[str, str] = {}

    # Engine sets these, as it is built and prepared.
    name: str
    device: torch.device
    precision: str
    work: Workload
    loss_scale: LossScale
    _manual: ManualSteps
    _parameters: list[nn.Parameter]
    _trainable: list[bool]
    _statistics: RunningStatistics
    _weight_per_sample: dict[str, float]
    _sums: dict[Any, Any]
    _recomputation: Recomputation | None = None
    _squares: dict[nn.Parameter, Scalar] | None = None  # this process's parts of each gradient's squared norm
    sharded: ClassVar[bool] = False  # one that is runs the hooks on parameters by itself
    _held_hooks = _NO_HOOKS
    _may_draw_in_update = False
    _begun_step: Step | None = None

    def seed(self, seed: int) -> None:
        raise NotImplementedError

    def _refuse(self, case: str) -> None:
        if case in self.refusals:
            raise UnsupportedError(f"The engine {self.name!r} cannot serve {case}: {self.refusals[case]}")

    def autocast(self) -> AbstractContextManager[Any]:
        """The context that a piece runs in, for the engine's precision."""
        return autocast(self.precision, self.device)

    def run_pieces(self, step: Step, forward: Forward, train: bool) -> None:
        """Call ``forward`` on each piece, and when training, add up the gradients of its losses."""
        self._step, self._training = step, train
        self._sums = {}
        if train:
            self.adapt()
            self._statistics.begin()
            self._begun_step = step
            is_partial = step.piece_count > 1 or self.data_size > 1 or self.loss_scale.enabled
            self._held_hooks = HeldHooks(self._parameters) if is_partial and not self.sharded else _NO_HOOKS
        copied: set[nn.Parameter] = set()
        try:
            with self._recomputation.active() if train and self._recomputation else _NO_CONTEXT:
                for self.piece in step.pieces:
                    beat()
                    self._run_piece(self.piece, forward)
                    if train and self.piece is not step.pieces[-1] and may_use_cuda_graphs():
                        copy_new_gradients(self._parameters, copied)
        finally:
            self.piece = None

    def adapt(self) -> None:
        """Follow what has been frozen or unfrozen since the last step, as ``run_pieces`` does. All ranks call this."""
        if self._trainable != (trainable := [parameter.requires_grad for parameter in self._parameters]):
            self._trainable = trainable
            self.work.note_trained()
            self._adapt_to_trainable()

    def discard_step(self, step: Step) -> None:
        """Put BatchNorm's statistics back to the start of ``step``, which has made no update."""
        if self._begun_step is step:
            self._statistics.restore()

    def _adapt_to_trainable(self) -> None:
        """Called before the first update, and again when parameters have been frozen or thawed."""
        if self.precision != "fp32":
            widen_trainable(self.work.module)

    def _run_piece(self, piece: Piece, forward: Forward) -> None:
        with self.autocast():
            losses = self._forward(piece, forward)
        if self._training and not self.is_manual_step:
            with self._held_hooks.held() if self._held_hooks else _NO_CONTEXT:
                self._backward_each(losses)

    def _backward_each(self, losses: dict[str, Loss]) -> None:
        if len(losses) == 1:
            ((name, loss),) = losses.items()
            self._backward(self._weighted(name, loss), retain_graph=False)
            return
        for position, (name, loss) in enumerate(losses.items(), 1):
            # An optimizer gets the gradient of its own loss alone.
            own = set(self.work.parameters_of(name))
            others = gradients.set_aside(parameter for parameter in self._parameters if parameter not in own)
            self._backward(self._weighted(name, loss), retain_graph=position < len(losses))
            for parameter, gradient in others.items():
                parameter.grad = gradient

    def _forward(self, piece: Piece, forward: Forward) -> dict[str, Loss]:
        return forward(piece)

    def _backward(self, loss: torch.Tensor, retain_graph: bool) -> None:
        loss.backward(retain_graph=retain_graph)

    def _weighted(self, name: str, loss: Loss) -> torch.Tensor:
        """The piece's part in the loss of the global batch, up to a factor that ``reduce_step`` mends.

        The batch's total weight is known only after all pieces, so an estimate stands in for it here.
        """
        value, weight = loss
        sums = self._sums
        sums["weight", name] = sums.get(("weight", name), 0.0) + weight
        sums["loss", name] = sums.get(("loss", name), 0.0) + weighted_value(value, weight)
        factor: Scalar = self.loss_scale.value
        if self._step.piece_count > 1 or self.data_size > 1:
            factor = weight * (factor / self._loss_divisor(name, weight))
            if type(weight) is float and not weight:
                gradients.silence_nan(value)
        return value if type(factor) is float and factor == 1 else value * factor

    def _loss_divisor(self, name: str, first_weight: Scalar = 0.0) -> float:
        if name not in self._weight_per_sample:
            # Measured once, to keep fp16 gradients in range. A power of two changes no rounding.
            first = self.collectives.exchange((float(first_weight), self._step.pieces[0].size)).values()
            ratio = sum(weight for weight, _ in first) / sum(size for _, size in first)
            self._weight_per_sample[name] = 2.0 ** round(math.log2(ratio)) if 0 < ratio < math.inf else 1.0
        expected = self._weight_per_sample[name] * self._step.samples
        # Backends average over the processes. Making up for that here saves a pass over the gradients,
        # but in fp16 more processes would then overflow sooner.
        return expected if self.loss_scale.enabled else expected / self.data_size

    @property
    def is_manual_step(self) -> bool:
        """Whether this step has called ``backward``."""
        return self._manual.share is not None

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        """Use in place of ``loss.backward(**options)``. The step becomes your own: call the optimizers too."""
        if self.piece is None or not self._training:
            raise ConfigError("engine.backward() works only in handle_batch, when self.is_train_loader is true.")
        self._refuse("manual steps")
        if len(self._step.pieces) > 1:
            raise UnsupportedError(
                f"A manual step needs one piece a process, and this batch gives each {len(self._step.pieces)}: "
                "the optimizer would step after every piece. Unset or raise micro_batch_size."
            )
        self._manual.backward(loss, self.piece, **options)

    def reduce_step(self, sums: dict[Any, Scalar]) -> Outcome:
        """Sum the runner's numbers over the processes, and unscale and clip the gradients.

        The engine's own numbers travel with them, so a step has one message and one read of the device.
        """
        if not self._training:
            return Outcome(self.collectives.sum_by_name(sums), "empty", {})
        if self._has_changed():
            sums = {**sums, _FOLLOW: 1.0}
        if self.is_manual_step:
            totals = self.collectives.sum_by_name(sums)
            if totals.get(_FOLLOW):
                self._follow_within_step()
            verdict, norms = self._manual.finish()
            if verdict != "manual" and not all(map(math.isfinite, totals.values())):
                verdict = "nonfinite loss"
            return Outcome(totals, self._settle(verdict), norms)
        if self._held_hooks or self._may_draw_in_update:
            first = self._step.pieces[0]
            sums = {**sums, _SEED: float(first.seed if first.size and not first.index else 0)}
        local, totals = self._sum_with_gradients(sums)
        self._after_reduction(totals)
        if totals.get(_FOLLOW):
            self._follow_within_step()
            local, totals = self._sum_with_gradients(sums)
        if self._held_hooks or self._may_draw_in_update:  # replicas have to draw the same noise
            self.seed(derive_seed(int(totals[_SEED]), "update"))
        verdict, norms = "empty", {}
        for name, tensors in local.items():
            weight = totals.get(("weight", name), 0.0)
            if not weight:
                gradients.set_aside(self.work.parameters_of(name))
                continue
            factor = self._gradient_factor(name, weight)
            norm = math.sqrt(totals["square", name]) * factor
            if self._held_hooks and (math.isfinite(norm) or not self.loss_scale.explains_overflow()):
                self._scale(tensors, factor)
                tensors, factor = self._run_held_hooks(self.work.parameters_of(name)), 1.0
                norm = math.sqrt(gradients.squared_norm(tensors))
            norms[name] = norm
            if not math.isfinite(totals["loss", name]):
                verdict = "nonfinite loss"
            elif not math.isfinite(norm) and verdict != "nonfinite loss":
                verdict = "nonfinite gradient"
            elif verdict in ("empty", "update"):
                verdict = "update"
                self._clip = gradients.clip_factor(norm, self.work.grad_clip_norm)
                if self._squares is not None:
                    self._note_squares(self.work.parameters_of(name), factor)
                self._scale(tensors, factor * self._clip)
        return Outcome(totals, self._settle(verdict), norms)

    def _gradient_factor(self, name: str, weight: float) -> float:
        """What makes the reduced gradients those of the global batch's mean loss, whose total ``weight`` is known."""
        factor = 1 / self.loss_scale.value
        if self._step.piece_count > 1 or self.data_size > 1:
            factor *= self._loss_divisor(name) * self.data_size / weight
        return factor

    def _sum_with_gradients(self, sums: dict[Any, Scalar]) -> tuple[dict[str, list[torch.Tensor]], dict[Any, float]]:
        local = {}
        for name in self.work.objectives:
            local[name], self._sums["square", name] = self._local_gradients(self.work.parameters_of(name))
        return local, self.collectives.sum_by_name(sums | self._sums)

    def _has_changed(self) -> bool:
        return self.work.has_changed()

    def _follow_within_step(self) -> None:
        """Enough for this update. The runner calls ``follow`` once the step is over."""
        self.work.refresh()

    def _run_held_hooks(self, parameters: list[nn.Parameter]) -> list[torch.Tensor]:
        self._held_hooks.run_on_gradients(parameters)
        self._held_hooks.run_after_accumulation(parameters)
        return gradients.dense_gradients(parameters)

    def _local_gradients(self, parameters: list[nn.Parameter]) -> tuple[list[torch.Tensor], Scalar]:
        """The reduced gradients that this process holds, and its part of their squared norm."""
        tensors = gradients.dense_gradients(parameters)
        return tensors, gradients.squared_norm(tensors) / self.data_size

    def _note_squares(self, parameters: list[nn.Parameter], factor: float) -> None:
        assert self._squares is not None
        self._squares.update({p: self._local_gradients([p])[1] * factor**2 for p in parameters if p.requires_grad})

    def _scale(self, tensors: list[torch.Tensor], factor: float) -> None:
        gradients.scale(tensors, factor)

    def _after_reduction(self, totals: dict[Any, float]) -> None:
        """A chance to act on the totals of what a backend has added to ``self._sums``."""

    def _settle(self, verdict: Verdict) -> Verdict:
        if verdict == "nonfinite loss":
            self._statistics.restore()
        elif verdict == "nonfinite gradient" and self.loss_scale.explains_overflow():
            self.loss_scale.update(overflowed=True)
            return "overflow"
        elif verdict in ("update", "manual"):
            self.loss_scale.update(overflowed=False)
        return verdict

    def update(self, closure: Callable[[str], torch.Tensor] | None = None) -> None:
        """Step the optimizers. ``closure(name)`` gives a loss and its gradients to those that search."""
        for name, keys in self.work.objectives.items():
            for key in keys:
                optimizer = self.work.optimizers[key]
                searches = closure is not None and needs_closure(optimizer)
                self._step_optimizer(optimizer, functools.partial(closure, name) if closure and searches else None)

    def stepped_optimizers(self) -> list[Optimizer]:
        """Those whose ``step`` makes the update: the user's, or what a library has put in their place."""
        return list(self.work.optimizers.values())

    def _step_optimizer(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> None:
        optimizer.step() if closure is None else optimizer.step(closure)

    def zero_grad(self) -> None:
        """Drop the gradients, after ``on_step_end``."""
        for parameter in self._parameters:
            parameter.grad = None
        self._begun_step = None

    def measure_gradients(self) -> None:
        """Have the next update keep what ``gradient_norms`` needs."""
        self._squares = {} if self._squares is None else self._squares

    def gradient_norms(self) -> dict[str, float]:
        """Each parameter's in the update just made, before clipping. Every process has to call this."""
        squares, self._squares = self._squares or {}, None
        own = {name: squares[p] for name, p in self.work.named_parameters().items() if p in squares}
        totals: dict[str, float] = {}
        for share in self.gather_from_all(Collectives().sum_by_name(own)):
            totals.update({name: totals.get(name, 0.0) + square for name, square in share.items()})
        return {name: math.sqrt(square) for name, square in totals.items()}


def needs_closure(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, torch.optim.LBFGS)
