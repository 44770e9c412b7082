"""NVIDIA APEX: torch's autocast on one device, DP or DDP, with APEX's fused optimizers and norms swapped in."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from powertrain.backends.apex.fused_kernels import TWINS, FusedTwin, fused_norms, why_no_twin
from powertrain.backends.ddp import DDPEngine, DDPOptions
from powertrain.backends.dp import DataParallelEngine
from powertrain.backends.single import SingleDeviceEngine
from powertrain.compute.workload import Workload
from powertrain.engine_options import EngineOptions
from powertrain.engines.engine import Engine
from powertrain.errors import ConfigError, UnsupportedError

_LEVELS = {"O0": "fp32", "O1": "fp16", "O2": "fp16", "O3": "fp16"}


@dataclasses.dataclass(frozen=True)
class ApexOptions(EngineOptions):
    opt_level: Literal["O0", "O1", "O2", "O3"] | None = None  # a name for a precision
    fused_norms: bool = True


@dataclasses.dataclass(frozen=True)
class ApexDDPOptions(ApexOptions, DDPOptions):
    pass


class _Apex(Engine):
    options: Any
    instead_of_cuda = "amp"
    refusals: Mapping[str, str] = {
        "LBFGS": "APEX has no fused LBFGS. Use --engine=amp or amp-ddp.",
        "sparse gradients": "APEX's kernels take dense ones only. Use --engine=amp or amp-ddp.",
    }

    def __init__(self, name: str | None = None, **options: Any) -> None:
        given = self._checked(name, options)
        level, precision = given.get("opt_level"), given.get("precision", "amp")
        if level and precision not in ("amp", _LEVELS[level]):
            raise ConfigError(
                f"opt_level={level!r} means {_LEVELS[level]}, and the run has precision={precision!r}. Give only one."
            )
        super().__init__(
            name, **{**given, "precision": _LEVELS[level] if level else precision, "fused_optimizer": False}
        )
        self.given_options = given

    def notes(self) -> list[str]:
        swaps = [f"{TWINS[type(twin.optimizer)]} steps for {type(twin.optimizer).__name__}" for twin in self._twins]
        swaps += [f"{self._norm_count} norm layers are fused"] if self._norm_count else []
        return super().notes() + ([f"Through APEX, {' and '.join(dict.fromkeys(swaps))}."] if swaps else [])

    def prepare(self, work: Workload) -> None:
        super().prepare(work)
        self._twins = []
        for optimizer in work.optimizers.values():
            if type(optimizer).__module__.startswith("apex."):
                continue
            if reason := why_no_twin(optimizer):
                raise UnsupportedError(
                    f"The engine {self.name!r} cannot serve this optimizer: {reason}. Use --engine=amp or amp-ddp."
                )
            self._twins.append(FusedTwin(optimizer))
            self._undo.enter_context(self._twins[-1].installed())
        self._norm_count = self._undo.enter_context(fused_norms(work.module)) if self.options.fused_norms else 0


class ApexEngine(_Apex, SingleDeviceEngine):
    Options = ApexOptions


class ApexDataParallelEngine(_Apex, DataParallelEngine):
    Options = ApexOptions


class ApexDDPEngine(_Apex, DDPEngine):
    Options = ApexDDPOptions
