"""Names of engines. A name is a preset of a strategy and its options. Imports no torch."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from powertrain.errors import ConfigError, UnsupportedError, suggest

if TYPE_CHECKING:
    from powertrain.engines.base import Engine

ENTRY_POINTS = "powertrain.engines"


@dataclass(frozen=True)
class Preset:
    strategy: str  # "module:Class"
    summary: str
    options: Mapping[str, Any] = field(default_factory=dict)
    requires: tuple[str, ...] = ("torch",)
    install: str = ""  # the command that gets them, where it is not pip with the module's name


_ONE = "powertrain.engines.single:SingleDeviceEngine"
_DP = "powertrain.engines.dp:DataParallelEngine"
_DDP = "powertrain.engines.ddp:DDPEngine"
_FSDP = "powertrain.engines.fsdp:FSDPEngine"
_AMP = {"precision": "amp"}


def _deepspeed(stage: int, summary: str) -> Preset:
    return Preset("powertrain.engines.deepspeed:DeepSpeedEngine", summary, {"stage": stage}, ("deepspeed",))


def _fairscale(summary: str, **options: Any) -> Preset:
    return Preset("powertrain.engines.fairscale_oss:OSSEngine", summary, options, ("fairscale",))


def _colossal(stage: int, summary: str) -> Preset:
    # It pins an old torch, and runs on today's.
    install = "pip install transformers accelerate && pip install --no-deps colossalai peft galore_torch bitsandbytes"
    return Preset("powertrain.engines.colossal:ColossalZeroEngine", summary, {"stage": stage}, ("colossalai",), install)


PRESETS = {
    "de": Preset(_ONE, "one device: CUDA, MPS or CPU"),
    "amp": Preset(_ONE, "one device, mixed precision", _AMP),
    "dp": Preset(_DP, "torch DataParallel"),
    "amp-dp": Preset(_DP, "torch DataParallel, mixed precision", _AMP),
    "ddp": Preset(_DDP, "torch DistributedDataParallel"),
    "amp-ddp": Preset(_DDP, "torch DistributedDataParallel, mixed precision", _AMP),
    "fsdp": Preset(_FSDP, "torch fully_shard"),
    "amp-fsdp": Preset(_FSDP, "torch fully_shard, mixed precision", _AMP),
    "ds-ddp": _deepspeed(0, "DeepSpeed without ZeRO"),
    "ds-zero1": _deepspeed(1, "DeepSpeed ZeRO 1: sharded optimizer state"),
    "ds-zero2": _deepspeed(2, "DeepSpeed ZeRO 2: sharded optimizer state and gradients"),
    "fs-ddp": _fairscale("FairScale OSS with ShardedDataParallel"),
    "fs-ddp-amp": _fairscale("FairScale OSS with ShardedDataParallel, mixed precision", **_AMP),
    "colossal-zero1": _colossal(1, "ColossalAI ZeRO 1: sharded optimizer state"),
    "colossal-zero2": _colossal(2, "ColossalAI ZeRO 2: sharded optimizer state and gradients"),
}

# Catalyst's other spellings.
ALIASES: dict[str, tuple[str, dict[str, Any]]] = {
    "e": ("de", {}),
    "cpu": ("de", {"device": "cpu"}),
    "gpu": ("de", {"device": "cuda"}),
    "gpu-amp": ("amp", {"device": "cuda"}),
    "dp-amp": ("amp-dp", {}),
    "ddp-amp": ("amp-ddp", {}),
    "colossal": ("colossal-zero2", {}),
}


def _all_presets() -> dict[str, Preset]:
    presets = dict(PRESETS)
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        summary = f"from the package {entry.dist.name}" if entry.dist else "from another package"
        presets.setdefault(entry.name, Preset(entry.value, summary, requires=(entry.module.split(".")[0],)))
    return presets


def _missing(preset: Preset) -> str | None:
    for module in preset.requires:
        if importlib.util.find_spec(module) is None:
            return f"needs the module {module}, which is not installed: {preset.install or f'pip install {module}'}"
    return None


def list_engines() -> list[dict[str, Any]]:
    """A row for each engine: its name, whether it runs here, and if not, why."""
    rows = []
    for name, preset in _all_presets().items():
        reason = _missing(preset)
        rows.append({"name": name, "available": not reason, "reason": reason or "", "summary": preset.summary})
    return rows


def get_engine(name: str = "de", **options: Any) -> Engine:
    """Build the engine ``name``. An unknown name or option is an error; None leaves an option unset."""
    if not isinstance(name, str):
        raise ConfigError(f"An engine is a name such as 'ddp' or a pt.Engine, not {name!r}.")
    name, implied = ALIASES.get(name, (name, {}))
    preset = PRESETS.get(name) or _all_presets().get(name)
    if preset is None:
        raise ConfigError(f"Unknown engine {name!r}. {suggest(name, _all_presets())}")
    if reason := _missing(preset):
        raise UnsupportedError(f"The engine {name!r} {reason}")
    try:
        strategy = pkgutil.resolve_name(preset.strategy)
    except ImportError as error:
        raise UnsupportedError(f"The engine {name!r} cannot be imported: {error}.") from error
    given = {key: value for key, value in options.items() if value is not None}
    return strategy(name, **{**preset.options, **implied, **given})
