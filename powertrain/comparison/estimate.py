"""``powertrain estimate``: the memory of a model's state on each engine, worked out without allocating it."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch
from tabulate import tabulate
from torch import nn

from powertrain import flags
from powertrain.backends.mesh.memory_estimate import fractions_on_mesh
from powertrain.comparison.capture import with_scripts_runner
from powertrain.compute.workload import Workload
from powertrain.engines.registry import PRESETS, Preset, check_name
from powertrain.errors import ConfigError, PowertrainError
from powertrain.runners.engine_choice import scripted_engine
from powertrain.runners.runner import Runner
from powertrain.runners.trials.job_summary import SummaryTrial
from powertrain.scripts import Script
from powertrain.sharding.shape_only_init import shape_only_init
from powertrain.sharding.zero.flat_shards import is_shardable_state
from powertrain.sharding.zero.optimizer_copy import optimizer_like, settings_of
from powertrain.sizes import show_bytes

LEFT_OUT = (
    "Left out: activations, which grow with the micro-batch; the block that a sharded engine has gathered; buffers for "
    "communication; the process itself, and on a GPU its context; and an unsharded engine's copy for a background "
    "save, on the host. So an engine that barely fits here will not run. `powertrain compare` measures all of it."
)


@dataclasses.dataclass(frozen=True)
class Need:
    """An engine's bytes on the rank that needs the most. Master weights count as the optimizer's."""

    name: str
    parameters: int = 0
    gradients: int = 0
    optimizer: int = 0
    reason: str | None = None  # why this engine cannot take the model

    @property
    def total(self) -> int:
        return self.parameters + self.gradients + self.optimizer


@dataclasses.dataclass
class Estimate:
    """Every engine's need for one model. It prints as a table."""

    parameter_count: int
    trained_count: int
    nproc: int
    precision: str
    memory: int | None  # bytes of one device
    needs: list[Need]

    def fits(self, need: Need) -> bool | None:
        """None if no memory was given, or if the engine cannot take the model."""
        return None if self.memory is None or need.reason else need.total <= self.memory

    def as_dict(self) -> dict[str, Any]:
        """What ``--json`` prints."""
        parts = ("parameters", "gradients", "optimizer", "total")
        engines = [
            {"name": need.name, "fits": self.fits(need), "reason": need.reason}
            | {f"{part}_bytes": None if need.reason else getattr(need, part) for part in parts}
            for need in self.needs
        ]
        facts = {key: value for key, value in vars(self).items() if key not in ("needs", "memory")}
        return {**facts, "memory_bytes": self.memory, "engines": engines, "left_out": LEFT_OUT}

    def __str__(self) -> str:
        able = [need for need in self.needs if not need.reason]
        heads = ["engine", "parameters", "gradients", "optimizer", "a process"]
        table = [
            [need.name, *map(show_bytes, (need.parameters, need.gradients, need.optimizer, need.total))]
            for need in able
        ]
        if self.memory:
            heads.append("fits")
            for line, need in zip(table, able):
                line.append("yes" if self.fits(need) else "no")
        lines = [
            f"{self.parameter_count:,} parameters, {self.trained_count:,} of them trained, in {self.precision} on "
            f"{self.nproc} process{'es' if self.nproc > 1 else ''}. These are estimates.\n",
            tabulate(table, heads, disable_numparse=True, colalign=["left", *["right"] * (len(heads) - 1)]) + "\n",
            *(f"{need.name}: {need.reason}" for need in self.needs if need.reason),
            LEFT_OUT,
        ]
        if self.memory:
            names = ", ".join(need.name for need in able if self.fits(need))
            lines.append(f"Within {show_bytes(self.memory)}: {names or 'none. Add processes, or offload'}.")
        return "\n".join(lines)


def _precision_of(runner: Runner) -> str:
    """An engine that is given by name is not built, since it need not run on this machine."""
    engine = scripted_engine(runner)
    if isinstance(engine, str):
        preset = PRESETS.get(check_name(engine))
        scripted = preset.options.get("precision", "fp32") if preset else "fp32"
    else:
        scripted = engine.precision
    return flags.given_options().get("precision") or scripted


def estimate(script: Script, nproc: int, memory: int | None) -> Estimate:
    """Run a script up to its training, with weights that have shapes but no values, and estimate for its model."""

    def use(runner: Runner) -> Estimate:
        precision = _precision_of(runner)
        if precision not in ("fp32", "bf16", "fp16", "amp"):
            raise ConfigError(f"precision must be fp32, bf16, fp16 or amp, not {precision!r}.")
        return estimate_for(SummaryTrial().build_here(runner), nproc, memory, precision)

    with shape_only_init():  # around the whole script, which may build its model at the top
        return with_scripts_runner(script, use)


def estimate_for(workload: Workload, nproc: int, memory: int | None = None, precision: str = "fp32") -> Estimate:
    """Estimate each engine's memory for weights, gradients and optimizer state.

    Args:
        workload: The model and its optimizers. Only the weights' shapes and types are read.
        nproc: The world size.
        memory: Bytes of one device, to say which engines fit.
        precision: "fp32", or a mixed one.
    """
    states = _state_counts(workload)
    needs = []
    for name, preset in PRESETS.items():
        if preset.footprint is not None and (precision != "fp32" or not preset.needs_cuda):
            try:
                needs.append(_need(name, preset, workload, states, nproc, is_mixed=precision != "fp32"))
            except PowertrainError as error:
                needs.append(Need(name, reason=str(error)))
    parameter_count = sum(parameter.numel() for parameter in workload.module.parameters())
    trained_count = sum(parameter.numel() for parameter in states)
    return Estimate(parameter_count, trained_count, nproc, precision, memory, needs)


def _state_counts(workload: Workload) -> dict[nn.Parameter, float]:
    """For each trained parameter, its optimizer state as a multiple of its size, found by a step on a small tensor."""
    counts = {}
    for optimizer in workload.optimizers.values():
        for group in optimizer.param_groups:
            small = nn.Parameter(torch.ones(32, 32))
            small.grad = torch.ones_like(small)
            if "Sparse" in type(optimizer).__name__:
                small.grad = small.grad.to_sparse(1)
            trial = optimizer_like(optimizer, [{**settings_of(group), "params": [small]}])
            try:
                trial.step()
            except Exception as error:
                raise ConfigError(
                    f"Cannot tell the state of {type(optimizer).__name__} from a trial step ({error}). "
                    "Measure it with `powertrain compare`."
                ) from error
            size = sum(value.nbytes for key, value in trial.state[small].items() if is_shardable_state(key, value))
            counts.update({parameter: size / small.nbytes for parameter in group["params"] if parameter.requires_grad})
    return counts


def _need(
    name: str, preset: Preset, workload: Workload, states: dict[nn.Parameter, float], nproc: int, is_mixed: bool
) -> Need:
    footprint = preset.footprint
    assert footprint is not None
    parameters = list(workload.module.parameters())
    ranks = fractions_on_mesh(workload, footprint.mesh, nproc) if footprint.mesh else [dict.fromkeys(parameters, 1.0)]
    has_16_bit_weights = is_mixed and footprint.narrows
    has_16_bit_gradients = has_16_bit_weights and not footprint.wide_gradients
    master_copies = 1 if footprint.has_masters or has_16_bit_weights else 0
    # What a rank keeps of each: ZeRO shards the optimizer state from stage 1, gradients from 2 and weights at 3.
    state_shard, gradient_shard, weight_shard = (1 / nproc if footprint.stage >= stage else 1.0 for stage in (1, 2, 3))
    needs = []
    for fractions in ranks:
        weights = gradients = state = 0.0
        for parameter, fraction in fractions.items():
            count = parameter.numel() * fraction
            if parameter not in states:  # frozen
                weights += count * parameter.element_size() * weight_shard
                continue
            width = max(parameter.element_size(), 4) if is_mixed else parameter.element_size()
            weights += count * (2 if has_16_bit_weights else width) * weight_shard
            gradients += count * (2 if has_16_bit_gradients else width) * gradient_shard
            state += count * width * (states[parameter] + master_copies) * state_shard
        needs.append(Need(name, math.ceil(weights), math.ceil(gradients), math.ceil(state)))
    return max(needs, key=lambda need: need.total)
