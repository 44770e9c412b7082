"""Reads the user's accelerate config as options of an engine."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import yaml
from accelerate.commands.config import config_args

from powertrain.errors import ConfigError, UnsupportedError, suggest

_SUPPORTED = ("NO", "MULTI_CPU", "MULTI_GPU")
_OTHER_ENGINES = {"DEEPSPEED": "ds-zero2 or ds-zero3", "FSDP": "fsdp", "XLA": "xla-ddp", "TPU": "xla-ddp"}
_PRECISIONS = {None: None, False: "fp32", "no": "fp32", "bf16": "bf16", "fp16": "fp16"}  # YAML reads no as false


def read_options(path: str | os.PathLike[str] | None) -> tuple[dict[str, Any], str]:
    """The engine options that an accelerate config stands for.

    Args:
        path: Its file. With None, it is what ``accelerate launch`` has passed on, or else the user's default config.

    Returns:
        The options, and where they come from, for messages.
    """
    config, source = _read_config(path)
    return _as_options(config, source) if config else {}, source


def _read_config(path: str | os.PathLike[str] | None) -> tuple[dict[str, Any], str]:
    env = os.environ
    if path is None and "ACCELERATE_MIXED_PRECISION" in env:
        plugins = ("DEEPSPEED", "FSDP", "MEGATRON_LM")
        kind = next((name for name in plugins if env.get(f"ACCELERATE_USE_{name}", "").lower() == "true"), "NO")
        return {
            "distributed_type": kind,
            "mixed_precision": env["ACCELERATE_MIXED_PRECISION"],
            "use_cpu": env.get("ACCELERATE_USE_CPU", "").lower() == "true",
            "dynamo_config": {
                f"dynamo_{key}": env.get(f"ACCELERATE_DYNAMO_{key.upper()}") for key in ("backend", "mode")
            },
        }, "accelerate launch"
    file = Path(path or config_args.default_config_file).expanduser()
    if path is None and not file.is_file():
        return {}, "no config"
    try:
        config = (json.loads if file.suffix == ".json" else yaml.safe_load)(file.read_bytes())
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise ConfigError(f"Cannot read the accelerate config {file}: {error}") from None
    if not isinstance(config, dict) or "distributed_type" not in config:
        raise ConfigError(f"The accelerate config {file} has no distributed_type. `accelerate config` writes one.")
    known = [*config_args.ClusterConfig.__dataclass_fields__, "fp16", "dynamo_backend"]
    for key in config:
        if key not in known:
            raise ConfigError(f"The accelerate config {file} has the unknown key {key!r}. {suggest(str(key), known)}")
    return config_args.ClusterConfig.process_config(config), f"the accelerate config {file}"


def _as_options(config: dict[str, Any], source: str) -> dict[str, Any]:
    kind = config["distributed_type"] or "NO"
    precision = config.get("mixed_precision")
    if kind not in _SUPPORTED:
        raise UnsupportedError(
            f"The engine 'accelerate' serves {', '.join(_SUPPORTED)}, and {source} asks for {kind}, under which "
            f"Accelerate would step and save by itself. Use --engine={_OTHER_ENGINES.get(kind, 'ddp')}."
        )
    if precision not in list(_PRECISIONS):
        raise UnsupportedError(f"{source} has mixed_precision {precision!r}. Use no, bf16 or fp16.")
    gpus = str(config.get("gpu_ids", "all")).replace(" ", "").strip("[]")
    if gpus not in ("all", "None", os.environ.get("CUDA_VISIBLE_DEVICES")) and not config.get("use_cpu"):
        raise ConfigError(f"{source} has gpu_ids {gpus}. Set CUDA_VISIBLE_DEVICES={gpus}, or use accelerate launch.")
    machines = config.get("num_machines") or 1
    processes = 1 if kind == "NO" else config.get("num_processes")
    if not all(type(count) is int for count in (machines, processes or 0)):
        raise ConfigError(f"num_machines and num_processes of {source} must be whole numbers.")
    options = {
        "precision": _PRECISIONS[precision],
        "device": "cpu" if config.get("use_cpu") else {"MULTI_CPU": "cpu", "MULTI_GPU": "cuda"}.get(kind),
        "nproc": processes // machines if processes and processes > 0 else None,
        "compile": _compile_arguments(config.get("dynamo_config") or {}),
    }
    if machines > 1:
        options.update(nnodes=machines, node_rank=config.get("machine_rank"))
        options.update(master_addr=config.get("main_process_ip"), master_port=config.get("main_process_port"))
    return {key: value for key, value in options.items() if value is not None}


def _compile_arguments(dynamo: dict[str, Any]) -> dict[str, Any] | None:
    backend = str(dynamo.get("dynamo_backend") or "no").lower()
    names = {"mode": "dynamo_mode", "fullgraph": "dynamo_use_fullgraph", "dynamic": "dynamo_use_dynamic"}
    arguments = {name: dynamo[key] for name, key in names.items() if dynamo.get(key) not in (None, "default")}
    return None if backend == "no" else {"backend": backend, **arguments}
