"""The trial for the parity check. It records each step's loss and weights, and the first step's gradients."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from powertrain.batches import leaves
from powertrain.checkpoints.codec import Deferred, fetched
from powertrain.checkpoints.modules import load_module, module_state
from powertrain.checkpoints.reader import Checkpoint
from powertrain.checkpoints.writer import WriteOptions, write_checkpoint
from powertrain.compute.backend_flags import without_tf32
from powertrain.compute.workload import Forward, Loss, MicroBatch, Step
from powertrain.loader_names import of_evaluation
from powertrain.runners.active_run import TrainingRun
from powertrain.runners.data.distributed_loader import DistributedLoader
from powertrain.runners.exact import conditions_of
from powertrain.runners.trials.parity.rank_reads import watching_rank_reads
from powertrain.runners.trials.trial import Trial

Sketches = dict[str, torch.Tensor]
_BUCKETS = 251  # a prime, so that they do not line up with a weight's rows
_GRADIENT = "powertrain_gradient"


def sketch(tensor: torch.Tensor) -> torch.Tensor:
    """A random projection of the tensor to at most 251 numbers, which keeps its norm to about 10%.

    It is linear, so the difference of two sketches is the sketch of the difference.
    """
    flat = tensor.detach().cpu().to_dense()
    flat = (torch.view_as_real(flat) if flat.is_complex() else flat).reshape(-1)
    if flat.is_floating_point():  # a mask may hold infinities
        flat = flat.nan_to_num(math.nan, 0, 0)
    if len(flat) <= _BUCKETS:
        return flat.to(torch.float64, copy=True)
    signs = torch.Generator().manual_seed(0)
    total = torch.zeros(_BUCKETS, dtype=torch.float64)
    for part in flat.split(4096 * _BUCKETS):
        rows = torch.nn.functional.pad(part.double(), (0, -len(part) % _BUCKETS)).view(-1, _BUCKETS)
        total += (torch.randint(2, (len(rows),), generator=signs).double() * 2 - 1) @ rows
    return total


@dataclasses.dataclass
class TracedStep:
    """What is recorded after one step."""

    samples: int
    data: float  # a checksum of the global batch, whatever its micro-batches
    losses: dict[str, float]
    norms: dict[str, float]  # of the gradients
    movement: Sketches  # the change of each weight and buffer since the start


@dataclasses.dataclass
class Trace:
    """The record of one engine's run."""

    steps: list[TracedStep]
    start: Sketches  # the initial weights and buffers
    gradients: Sketches  # of the first step, as the optimizer gets them
    parameters: set[str]  # the other names are buffers'
    valid_losses: dict[str, float]
    rank_reads: list[str]
    differences: list[str]  # known reasons why this engine may learn otherwise
    had_other_weights: bool
    has_overflowed: bool
    exact_conditions: dict[str, Any] | None = None  # of an exact run. Those with the same have the same bits.


@dataclasses.dataclass
class RecordingTrial(Trial[Trace]):
    """Records a ``Trace``.

    Args:
        steps: How many to record.
        initial_weights: A checkpoint of the initial weights. The first trial writes it, and the others load it.
        final_weights: Where to write the final weights, if at all.
        nudge: For a control run: the relative size of a perturbation, with random signs, of each initial weight.
        uses_rng_in_forward: Whether the model uses random numbers.
    """

    steps: int
    initial_weights: Path
    final_weights: Path | None = None
    nudge: float = 0.0
    uses_rng_in_forward: bool = False

    def run(self, stack: contextlib.ExitStack) -> Trace:
        self._steps: list[TracedStep] = []
        self._gradients: Sketches = {}
        self._captured: dict[torch.Tensor, torch.Tensor] = {}
        self._hooks = stack.enter_context(contextlib.ExitStack())
        self._has_hooks = False
        self._exact_conditions: dict[str, Any] | None = None
        self._reads = stack.enter_context(watching_rank_reads(self.engine))
        stack.enter_context(without_tf32())
        return super().run(stack)

    def wrap_forward(self, forward: Forward, train: bool) -> Forward:
        def with_hooks(micro_batch: MicroBatch) -> dict[str, Loss]:
            self._register_hooks()  # only now has a library built its optimizer
            return forward(micro_batch)

        return with_hooks if train and not self._steps else forward

    def built(self, loaders: list[DistributedLoader]) -> None:
        workload, engine = self.task.workload, self.engine
        own = {"model": module_state(workload.model), "criterion": module_state(workload.criterion)}
        is_first = all(engine.gather_from_all(not self.initial_weights.exists()))
        self._had_other_weights = False
        if is_first:
            if not engine.options.lazy_init:  # or no rank could read them alone. The other trials have the same seed.
                write_checkpoint(None if engine.rank else self.initial_weights, own, WriteOptions(is_scratch=True))
        elif not any(torch.nn.parameter.is_lazy(parameter) for parameter in workload.module.parameters()):
            before = _sketches(own)
            saved = Checkpoint(self.initial_weights, verify=False)
            load_module(workload.model, saved.read("model", mapped=True), "model")
            load_module(workload.criterion, saved.read("criterion"), "criterion")
            self._had_other_weights = not all(map(torch.equal, before.values(), _sketches(own).values()))
        if self.nudge:
            self._perturb_weights()

    @torch.no_grad()
    def _perturb_weights(self) -> None:
        signs = torch.Generator().manual_seed(0)
        for parameter in self.task.workload.module.parameters():
            if not torch.nn.parameter.is_lazy(parameter) and parameter.is_floating_point():
                sign = torch.randint(2, parameter.shape, generator=signs, dtype=torch.int8) * 2 - 1
                size = math.copysign(max(abs(self.nudge), torch.finfo(parameter.dtype).eps), self.nudge)
                parameter.add_(parameter * sign.to(parameter.device), alpha=size)

    def before_step(self, step: Step) -> None:
        if not self._steps:
            self._start = _sketches(self.engine.export_state())
            self._first_scale = self.engine.loss_scale.value
        real = [leaf for micro_batch in step.micro_batches if micro_batch.size for leaf in leaves(micro_batch.batch)]
        tensors = [leaf for leaf in real if isinstance(leaf, torch.Tensor) and leaf.ndim and not leaf.is_sparse]
        own = sum(float((tensor if tensor.is_complex() else tensor.cpu().double()).abs().sum()) for tensor in tensors)
        self._data = sum(self.engine.gather_objects(own))

    def _register_hooks(self) -> None:
        """Keep the gradients as optimizer state, which every engine can all-gather under plain names."""
        if self._has_hooks:
            return
        for optimizer in self.engine.stepped_optimizers():
            self._hooks.enter_context(optimizer.register_step_pre_hook(self._capture_gradients))
            self._hooks.enter_context(optimizer.register_step_post_hook(self._store_in_state))
        self._has_hooks = True

    def _capture_gradients(self, optimizer: Optimizer, *_: Any) -> None:
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            if parameter.grad is not None and parameter not in self._captured:
                self._captured[parameter] = parameter.grad.detach().clone()

    def _store_in_state(self, optimizer: Optimizer, *_: Any) -> None:
        self._capture_gradients(optimizer)  # an earlier hook may have hidden them during the step
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            if parameter in self._captured:
                optimizer.state[parameter][_GRADIENT] = self._captured[parameter]

    def after_step(self, training: TrainingRun, step: Step) -> None:
        self._exact_conditions = conditions_of(training.progress.checks)
        state = self.engine.export_state()
        metrics = self.runner.batch_metrics
        if not self._steps:
            self._take_gradients(state)
        now = _sketches(state)
        losses = {name: metrics[name] for name in self._loss_names(metrics)}
        norms = {name: value for name, value in metrics.items() if name.startswith("grad_norm")}
        movement = {name: now[name] - start for name, start in self._start.items() if now[name].shape == start.shape}
        self._steps.append(TracedStep(step.samples, self._data, losses, norms, movement))
        if len(self._steps) == self.steps:
            training.stop_now()

    def _loss_names(self, metrics: Mapping[str, Any]) -> list[str]:
        named = [name for name in self.task.workload.objectives if name in metrics]
        return named or [name for name, value in metrics.items() if "loss" in name and isinstance(value, float)]

    def _take_gradients(self, state: dict[str, Any]) -> None:
        self._hooks.close()
        for saved in state["optimizers"].values():
            for name, own in saved["state"].items():
                if _GRADIENT in own:
                    self._gradients[name] = sketch(fetched(own[_GRADIENT]))
        for optimizer in self.engine.stepped_optimizers():
            for own in optimizer.state.values():
                own.pop(_GRADIENT, None)
        self._captured.clear()

    def findings(self) -> Trace:
        engine, metrics = self.engine, self.runner.epoch_metrics
        if self.final_weights is not None:
            weights = {"model": engine.export_state()["model"]}
            write_checkpoint(None if engine.rank else self.final_weights, weights, WriteOptions(is_scratch=True))
        valid = of_evaluation(metrics)
        return Trace(
            steps=self._steps,
            start=self._start,
            gradients=self._gradients,
            parameters=set(self.task.workload.named_parameters()),
            valid_losses={
                f"{key} {name}": values[name] for key, values in valid.items() for name in self._loss_names(values)
            },
            rank_reads=list(dict.fromkeys(read for reads in engine.gather_from_all(self._reads[:3]) for read in reads)),
            differences=engine.differences(self.uses_rng_in_forward),
            had_other_weights=self._had_other_weights,
            has_overflowed=engine.loss_scale.value < self._first_scale,
            exact_conditions=self._exact_conditions,
        )


def _tensors(state: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    seen = set()
    for section, prefix in (("model", ""), ("criterion", "criterion:")):
        for name, value in state[section].items():
            is_lazy = torch.nn.parameter.is_lazy(value)
            if isinstance(value, (torch.Tensor, Deferred)) and not is_lazy and id(value) not in seen:
                seen.add(id(value))
                yield prefix + name, fetched(value)


def _sketches(state: Mapping[str, Any]) -> Sketches:
    return {name: sketch(tensor) for name, tensor in _tensors(state)}
