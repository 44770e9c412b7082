"""NVIDIA APEX: torch's autocast on one device, DP or DDP, with APEX's fused optimizers and norms swapped in."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from powertrain.backends.apex.fused_kernels import FusedStep, fused_norms, why_unsupported
from powertrain.backends.ddp import DDPOptions, DDPReducer
from powertrain.backends.dp import DataParallelRuntime, call_through_data_parallel, capabilities_under_data_parallel
from powertrain.errors import ConfigError, UnsupportedError
from powertrain.strategy import ActiveStep, Capabilities, Context, EngineOptions, MultiProcessRuntime, Strategy

_LEVELS = {"O0": "fp32", "O1": "fp16", "O2": "fp16", "O3": "fp16"}
_CAPABILITIES = Capabilities(
    instead_of_cuda="amp",
    refusals={
        "LBFGS": "APEX has no fused LBFGS. Use --engine=amp or amp-ddp.",
        "sparse gradients": "APEX's kernels take dense ones only. Use --engine=amp or amp-ddp.",
    },
)


@dataclasses.dataclass(frozen=True)
class ApexOptions(EngineOptions):
    opt_level: Literal["O0", "O1", "O2", "O3"] | None = None  # a name for a precision
    fused_norms: bool = True

    @classmethod
    def from_given(cls, given: Mapping[str, Any]) -> EngineOptions:
        return cls(**_with_implied(given))


@dataclasses.dataclass(frozen=True)
class ApexDDPOptions(DDPOptions):
    opt_level: Literal["O0", "O1", "O2", "O3"] | None = None
    fused_norms: bool = True

    @classmethod
    def from_given(cls, given: Mapping[str, Any]) -> EngineOptions:
        return cls(**_with_implied(given))


def _with_implied(given: Mapping[str, Any]) -> dict[str, Any]:
    """Mixed precision is the default, and APEX's optimizer kernels take the place of torch's fused ones."""
    precision = given.get("precision", "amp")
    if level := given.get("opt_level"):
        if precision not in ("amp", _LEVELS[level]):
            raise ConfigError(
                f"opt_level={level!r} means {_LEVELS[level]}, and the run has precision={precision!r}. Give only one."
            )
        precision = _LEVELS[level]
    return {**given, "precision": precision, "fused_optimizer": False}


class ApexKernels:
    """Puts APEX's kernels into the workload's optimizers and norm layers, until the engine closes."""

    def __init__(self, context: Context) -> None:
        self._steps = []
        for optimizer in context.workload.optimizers.values():
            if type(optimizer).__module__.startswith("apex."):
                continue
            if reason := why_unsupported(optimizer):
                raise UnsupportedError(
                    f"The engine {context.name!r} cannot serve this optimizer: {reason}. Use --engine=amp or amp-ddp."
                )
            self._steps.append(FusedStep(optimizer, context.cleanup))
        swaps = [f"{step.name} steps for {type(step.optimizer).__name__}" for step in self._steps]
        module = context.workload.module
        if context.options.fused_norms and (count := context.cleanup.enter_context(fused_norms(module))):
            swaps.append(f"{count} norm layers are fused")
        if swaps:
            context.placement.notes.append(f"Through APEX, {' and '.join(dict.fromkeys(swaps))}.")

    def before_step(self) -> None:
        for step in self._steps:
            step.run_after_other_hooks()


class Apex(Strategy):
    Options = ApexOptions
    capabilities = _CAPABILITIES

    def setup(self) -> None:
        super().setup()
        self.kernels = ApexKernels(self.context)

    def before_step(self, trainable_changed: bool) -> None:
        super().before_step(trainable_changed)
        self.kernels.before_step()


class ApexDataParallel(Strategy):
    Options = ApexOptions
    Runtime = DataParallelRuntime
    capabilities = dataclasses.replace(_CAPABILITIES, device_types=("cuda", "cpu"))

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.capabilities = capabilities_under_data_parallel(self.capabilities, context)

    def setup(self) -> None:
        super().setup()
        call_through_data_parallel(self.context)
        self.kernels = ApexKernels(self.context)

    def before_step(self, trainable_changed: bool) -> None:
        super().before_step(trainable_changed)
        self.kernels.before_step()


class ApexDDP(Strategy):
    Options = ApexDDPOptions
    Runtime = MultiProcessRuntime
    capabilities = _CAPABILITIES

    def setup(self) -> None:
        super().setup()
        self.reducer = DDPReducer(self.context)
        self.kernels = ApexKernels(self.context)

    def before_step(self, trainable_changed: bool) -> None:
        super().before_step(trainable_changed)
        self.kernels.before_step()
        if trainable_changed:
            self.reducer.rebuild()

    def forward_backward(self, step: ActiveStep) -> None:
        self.reducer.forward_backward(step)

    def reduce_gradients(self, step: ActiveStep) -> None:
        self.reducer.average_the_rest()
