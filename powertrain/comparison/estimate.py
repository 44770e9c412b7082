"""``powertrain estimate``: the memory of a model's state and of a step on each engine, without allocating it."""

from __future__ import annotations

import collections
import dataclasses
import math
from typing import Any

import torch
from tabulate import tabulate
from torch import nn

from powertrain import flags
from powertrain.backends.mesh.memory_estimate import fractions_on_mesh
from powertrain.comparison.capture import with_scripts_runner
from powertrain.comparison.dry_run.step_memory import NoDryRunError, StepMemory, step_memory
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
from powertrain.validation import Count, check_value

LEFT_OUT = (
    "Left out: activations, which grow with the micro-batch; the block that a sharded engine has gathered; buffers for "
    "communication; the process itself, and on a GPU its context; and an unsharded engine's copy for a background "
    "save, on the host. So an engine that barely fits here will not run. `powertrain compare` measures all of it."
)
LEFT_OUT_OF_PEAK = (
    "The peak is that of the tensors in a step on the first batch, from a dry run on fake tensors. It leaves out a "
    "GPU's context, the kernels' workspaces, NCCL's buffers and the allocator's fragmentation, so leave some room. "
    "Without a peak, activations and the all-gathered block are left out too. `powertrain compare` measures all of it."
)


@dataclasses.dataclass(frozen=True)
class Need:
    """An engine's bytes on the rank that needs the most. Master weights count as the optimizer's."""

    name: str
    parameters: int = 0
    gradients: int = 0
    optimizer: int = 0
    reason: str | None = None  # why this engine cannot take the model
    step: StepMemory | None = None
    why_no_step: str | None = None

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

    def step_fits(self, need: Need) -> bool | None:
        """None if no memory was given, or if the peak is unknown and the model's state alone fits."""
        if self.memory is None or need.step is None:
            return False if self.fits(need) is False else None
        return need.step.peak <= self.memory

    @property
    def left_out(self) -> str:
        return LEFT_OUT_OF_PEAK if any(need.step for need in self.needs) else LEFT_OUT

    def as_dict(self) -> dict[str, Any]:
        """What ``--json`` prints."""
        parts = ("parameters", "gradients", "optimizer", "total")
        engines = [
            {"name": need.name, "fits": self.fits(need), "reason": need.reason}
            | {f"{part}_bytes": None if need.reason else getattr(need, part) for part in parts}
            | {
                "micro_batch_size": need.step and need.step.samples,
                "activations_bytes": need.step and need.step.activations,
                "peak_bytes": need.step and need.step.peak,
                "step_fits": self.step_fits(need),
                "no_dry_run": need.why_no_step,
            }
            for need in self.needs
        ]
        facts = {key: value for key, value in vars(self).items() if key not in ("needs", "memory")}
        return {**facts, "memory_bytes": self.memory, "engines": engines, "left_out": self.left_out}

    def __str__(self) -> str:
        able = [need for need in self.needs if not need.reason]
        heads = ["engine", "parameters", "gradients", "optimizer", "a process"]
        table = [
            [need.name, *map(show_bytes, (need.parameters, need.gradients, need.optimizer, need.total))]
            for need in able
        ]
        has_steps = any(need.step for need in able)
        if has_steps:
            heads[-1:] = ["state", "micro-batch", "activations", "peak"]
            for line, step in zip(table, (need.step for need in able)):
                line += [str(step.samples), show_bytes(step.activations), show_bytes(step.peak)] if step else ["-"] * 3
        verdicts = {need.name: self.step_fits(need) if has_steps else self.fits(need) for need in able}
        if self.memory:
            heads.append("fits")
            for line, verdict in zip(table, verdicts.values()):
                line.append({True: "yes", False: "no", None: "unknown"}[verdict])
        without_step = collections.defaultdict(list)
        for need in able:
            if need.why_no_step:
                without_step[need.why_no_step].append(need.name)
        lines = [
            f"{self.parameter_count:,} parameters, {self.trained_count:,} of them trained, in {self.precision} on "
            f"{self.nproc} process{'es' if self.nproc > 1 else ''}. These are estimates.\n",
            tabulate(table, heads, disable_numparse=True, colalign=["left", *["right"] * (len(heads) - 1)]) + "\n",
            *(f"{need.name}: {need.reason}" for need in self.needs if need.reason),
            *(f"No dry run on {', '.join(names)}: {why}." for why, names in without_step.items()),
            self.left_out,
        ]
        if self.memory:
            names = [name for name, verdict in verdicts.items() if verdict]
            if unsure := [name for name, verdict in verdicts.items() if verdict is None]:
                names.append(f"{'and ' if names else ''}perhaps {', '.join(unsure)}")
            fix = "Lower micro_batch_size" if any(map(self.fits, able)) else "Add processes, or offload"
            lines.append(f"Within {show_bytes(self.memory)}: {', '.join(names) or f'none. {fix}'}.")
        return "\n".join(lines)


def _options_of(runner: Runner) -> dict[str, Any]:
    """An engine that is given by name is not built, since it need not run on this machine."""
    engine = scripted_engine(runner)
    if isinstance(engine, str):
        preset = PRESETS.get(check_name(engine))
        scripted = {"precision": "fp32", **(preset.options if preset else {})}
    else:
        scripted = {**engine.given_options, "precision": engine.precision}
    return {**scripted, **{key: value for key, value in flags.given_options().items() if value is not None}}


def estimate(script: Script, nproc: int, memory: int | None) -> Estimate:
    """Run a script up to its training, with weights that have shapes but no values, and estimate for its model."""

    def use(runner: Runner) -> Estimate:
        options = _options_of(runner)
        precision, replicas = options["precision"], check_value("replicas", options.get("replicas", 1), Count)
        if precision not in ("fp32", "bf16", "fp16", "amp"):
            raise ConfigError(f"precision must be fp32, bf16, fp16 or amp, not {precision!r}.")
        found = estimate_for(SummaryTrial().build_here(runner), nproc, memory, precision, replicas)
        found.needs = [need if need.reason else _with_step(need, runner, nproc, options) for need in found.needs]
        return found

    with shape_only_init():  # around the whole script, which may build its model at the top
        return with_scripts_runner(script, use)


def _with_step(need: Need, runner: Runner, nproc: int, options: dict[str, Any]) -> Need:
    try:
        return dataclasses.replace(need, step=step_memory(runner, need.name, nproc, options))
    except NoDryRunError as error:
        return dataclasses.replace(need, why_no_step=str(error))


def estimate_for(
    workload: Workload, nproc: int, memory: int | None = None, precision: str = "fp32", replicas: int = 1
) -> Estimate:
    """Estimate each engine's memory for weights, gradients and optimizer state.

    Args:
        workload: The model and its optimizers. Only the weights' shapes and types are read.
        nproc: The world size.
        memory: Bytes of one device, to say which engines fit.
        precision: "fp32", or a mixed one.
        replicas: The option of ``fsdp``.
    """
    states = _state_counts(workload)
    needs = []
    for name, preset in PRESETS.items():
        if preset.footprint is not None and (precision != "fp32" or not preset.needs_cuda):
            try:
                if name == "fsdp" and nproc % replicas:
                    raise ConfigError(f"replicas={replicas} does not divide the world size, {nproc}.")
                shards = nproc // replicas if name == "fsdp" else nproc
                needs.append(_need(name, preset, workload, states, shards, is_mixed=precision != "fp32"))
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
