"""DeepSpeed's own JSON, with "auto" filled in and checked against the run."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from powertrain.errors import ConfigError

# The runner and its hooks decide these. A config may repeat them, or say "auto".
_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


def read_config(config: str | os.PathLike[str] | Mapping[str, Any] | None) -> dict[str, Any]:
    """A copy of a config that is given as a dict, or what the JSON file of that name holds."""
    if config is None or isinstance(config, Mapping):
        return copy.deepcopy(dict(config or {}))
    try:
        values = json.loads(Path(config).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read the DeepSpeed config {config}: {error}.") from None
    if not isinstance(values, dict):
        raise ConfigError(f"The DeepSpeed config {config} must hold a JSON object.")
    return values


def check_config(config: Mapping[str, Any], run: Mapping[str, tuple[Any, str]]) -> None:
    """Raise if the config contradicts the run, or has settings for an optimizer or scheduler.

    Args:
        config: As the user has written it.
        run: For a dotted key of the config, the run's own value, and how an error is to describe that.
    """
    given = dict(_flattened(config))
    for key, (value, words) in run.items():
        if key in given and given[key] != "auto" and given[key] != value:
            raise ConfigError(
                f"The DeepSpeed config has {key}={json.dumps(given[key])}, and the run has {words}. "
                'Make them agree, or write "auto".'
            )
    for key, value in given.items():
        section, *path = key.split(".")
        if section in ("optimizer", "scheduler") and path[:1] == ["params"] and value != "auto":
            raise ConfigError(
                f"The DeepSpeed config has {key}={json.dumps(value)}, and the runner's own {section} is "
                'used. Set it there, and leave this out or write "auto".'
            )


def final_config(config: Mapping[str, Any], stage: int, half: str | None = None) -> dict[str, Any]:
    """What DeepSpeed gets. Batches, loss scale and clipping stay with the engine, as on any other.

    ``half`` names the precision of the weights, where they are 16-bit copies of fp32 masters.
    """
    taken = ("optimizer", "scheduler", "fp16", "bf16", "bfloat16", "amp", "torch_autocast", *_BATCH_KEYS)
    final = _without_auto({key: value for key, value in config.items() if key not in taken})
    final["zero_optimization"] = {**final.get("zero_optimization", {}), "stage": stage}
    final.update(train_micro_batch_size_per_gpu=1, gradient_accumulation_steps=1, zero_allow_untested_optimizer=True)
    final["gradient_clipping"] = 0.0  # its default is 1.0
    final.setdefault("timers", {"throughput": {"synchronized": False}})  # else it waits for the GPU at each micro-batch
    if half:
        final[half] = {"enabled": True, "loss_scale": 1} if half == "fp16" else {"enabled": True}
        types = final.setdefault("data_types", {})
        if stage == 1:  # with fp32 it would switch to an optimizer of another kind (0.20)
            types.pop("grad_accum_dtype", None)
        else:
            types.setdefault("grad_accum_dtype", "fp32")
    return final


def _without_auto(config: Mapping[str, Any]) -> dict[str, Any]:
    """What is left out gets DeepSpeed's default."""
    kept = {key: value for key, value in config.items() if value != "auto"}
    return {key: _without_auto(value) if isinstance(value, Mapping) else value for key, value in kept.items()}


def _flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
