"""The memory that a model's state needs on each engine, worked out without allocating it."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch
from tabulate import tabulate
from torch import nn

from powertrain import flags
from powertrain.backends.mesh.memory_estimate import shares_on_mesh
from powertrain.comparison.subject import with_scripts_runner
from powertrain.compute.workload import Workload
from powertrain.engines.registry import PRESETS, Preset, check_name
from powertrain.errors import ConfigError, PowertrainError
from powertrain.runners.runner import Runner
from powertrain.runners.trials.job_summary import Survey
from powertrain.scripts import Script
from powertrain.sharding.shape_only_init import weightless
from powertrain.sharding.zero.flat_shards import is_cut, settings_of, shadow_of
from powertrain.sizes import show_bytes

LEFT_OUT = (
    "Left out: activations, which grow with the micro-batch; the block that a sharded engine has gathered; buffers for "
    "communication; the process itself, and on a GPU its context; and an unsharded engine's copy for a background "
    "save, on the host. So an engine that barely fits here will not run. `powertrain compare` measures all of it."
)


@dataclasses.dataclass(frozen=True)
class Need:
    """Bytes on the process that needs the most. Master weights count as the optimizer's."""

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
    parameter_count: int
    trained_count: int
    nproc: int
    precision: str
    memory: int | None
    needs: list[Need]

    def fits(self, need: Need) -> bool | None:
        return None if self.memory is None or need.reason else need.total <= self.memory

    def as_dict(self) -> dict[str, Any]:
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
        heads = ["engine", "parameters", "gradients", "optimizer", "a process", *["fits"] * bool(self.memory)]
        table = [
            [need.name, *map(show_bytes, (need.parameters, need.gradients, need.optimizer, need.total))]
            + ["yes" if self.fits(need) else "no"] * bool(self.memory)
            for need in able
        ]
        lines = [
            f"{self.parameter_count:,} parameters, {self.trained_count:,} of them trained, in {self.precision} on "
            f"{self.nproc} process{'es' * (self.nproc > 1)}. These are estimates.\n",
            tabulate(table, heads, disable_numparse=True, colalign=["left", *["right"] * (len(heads) - 1)]) + "\n",
            *(f"{need.name}: {need.reason}" for need in self.needs if need.reason),
            LEFT_OUT,
        ]
        if self.memory:
            names = ", ".join(need.name for need in able if self.fits(need))
            lines.append(f"Within {show_bytes(self.memory)}: {names or 'none. Add processes, or offload'}.")
        return "\n".join(lines)


def _precision_of(runner: Runner) -> str:
    """An engine that is given by name need not run on this machine."""
    engine = runner._scripted_engine()
    if isinstance(engine, str):
        preset = PRESETS.get(check_name(engine))
        scripted = preset.options.get("precision", "fp32") if preset else "fp32"
    else:
        scripted = engine.precision
    return flags.given_options().get("precision") or scripted


def estimate(script: Script, nproc: int, memory: int | None) -> Estimate:
    def use(runner: Runner) -> Estimate:
        precision = _precision_of(runner)
        if precision not in ("fp32", "bf16", "fp16", "amp"):
            raise ConfigError(f"precision must be fp32, bf16, fp16 or amp, not {precision!r}.")
        return estimate_for(Survey().build_here(runner), nproc, memory, precision)

    with weightless():  # around the whole script, which may build its model at the top
        return with_scripts_runner(script, use)


def estimate_for(work: Workload, nproc: int, memory: int | None = None, precision: str = "fp32") -> Estimate:
    states = _state_counts(work)
    needs = []
    for name, preset in PRESETS.items():
        if preset.footprint is not None and (precision != "fp32" or not preset.needs_cuda):
            try:
                needs.append(_need(name, preset, work, states, nproc, is_mixed=precision != "fp32"))
            except PowertrainError as error:
                needs.append(Need(name, reason=str(error)))
    counts = [sum(parameter.numel() for parameter in some) for some in (work.module.parameters(), states)]
    return Estimate(counts[0], counts[1], nproc, precision, memory, needs)


def _state_counts(work: Workload) -> dict[nn.Parameter, float]:
    """For each trained parameter, the values of state for each of its own, as a step on a small one shows."""
    counts = {}
    for optimizer in work.optimizers.values():
        for group in optimizer.param_groups:
            small = nn.Parameter(torch.ones(32, 32))
            small.grad = (
                torch.ones_like(small).to_sparse(1) if "Sparse" in type(optimizer).__name__ else small.detach() * 1
            )
            trial = shadow_of(optimizer, [{**settings_of(group), "params": [small]}])
            try:
                trial.step()
            except Exception as error:
                raise ConfigError(
                    f"Cannot tell the state of {type(optimizer).__name__} from a trial step ({error}). "
                    "Measure it with `powertrain compare`."
                ) from error
            size = sum(value.nbytes for key, value in trial.state[small].items() if is_cut(key, value))
            counts.update({parameter: size / small.nbytes for parameter in group["params"] if parameter.requires_grad})
    return counts


def _need(
    name: str, preset: Preset, work: Workload, states: dict[nn.Parameter, float], nproc: int, is_mixed: bool
) -> Need:
    footprint = preset.footprint
    assert footprint is not None
    parameters = list(work.module.parameters())
    processes = shares_on_mesh(work, footprint.mesh, nproc) if footprint.mesh else [dict.fromkeys(parameters, 1.0)]
    is_narrow = is_mixed and footprint.narrows
    parts = [1 / nproc if footprint.stage >= level else 1.0 for level in (3, 2, 1)]
    needs = []
    for shares in processes:
        weights = gradients = state = 0.0
        for parameter, share in shares.items():
            count, is_trained = parameter.numel() * share, parameter in states
            width = max(parameter.element_size(), 4 if is_mixed and is_trained else 0)
            weights += count * (2 if is_narrow and is_trained else width) * parts[0]
            if is_trained:
                gradients += count * (2 if is_narrow and not footprint.wide_gradients else width) * parts[1]
                state += count * width * (states[parameter] + (footprint.has_masters or is_narrow)) * parts[2]
        needs.append(Need(name, math.ceil(weights), math.ceil(gradients), math.ceil(state)))
    return max(needs, key=lambda need: need.total)
