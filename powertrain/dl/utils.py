"""Catalyst's ``utils``, with its arguments. Users import them as ``powertrain.utils``."""

from __future__ import annotations

import argparse
import copy
import json
import os
import random
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from powertrain.batches import map_tensors
from powertrain.checkpoints.reader import load_weights
from powertrain.dl import engines
from powertrain.errors import ConfigError, UnsupportedError
from powertrain.extras import require
from powertrain.paths.folders import any_path, as_local, is_remote, write_file

_PathLike = str | os.PathLike[str]


def set_global_seed(seed: int) -> None:
    """Seed the generators of Python, NumPy and torch."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def prepare_cudnn(deterministic: bool | None = None, benchmark: bool | None = None) -> None:
    """Set cuDNN's two flags. None turns a flag on."""
    torch.backends.cudnn.deterministic = True if deterministic is None else deterministic
    torch.backends.cudnn.benchmark = True if benchmark is None else benchmark


def get_device() -> torch.device:
    """CUDA if it is available, or else the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def get_available_gpus() -> list[int]:
    """The indexes of the visible GPUs."""
    return list(range(torch.cuda.device_count()))


def get_available_engine(cpu: bool = False, fp16: bool = False, ddp: bool = False) -> Any:
    """ "ddp" if asked for, "dp" on several GPUs, or else one device."""
    return engines.get_available_engine(cpu, fp16, ddp)


def get_rank() -> int:
    """-1 outside a job of several processes."""
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else -1


def get_world_size() -> int:
    """1 outside a job of several processes."""
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1


def get_nn_from_ddp_module(model: nn.Module) -> nn.Module:
    """The model within a ``DataParallel`` or ``DistributedDataParallel``, or else ``model`` itself."""
    return model.module if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)) else model


def any2device(value: Any, device: Any) -> Any:
    """A module, or a nest of tensors and NumPy arrays, on ``device``."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
            leaf = torch.tensor(leaf)
        return leaf.to(device) if isinstance(leaf, torch.Tensor) else leaf

    if isinstance(value, nn.Module):
        return value.to(device)
    return map_tensors(value, move, methods=("__array__", "astype"))


def get_requires_grad(model: nn.Module) -> dict[str, bool]:
    """Each parameter's ``requires_grad``, by name."""
    return {name: parameter.requires_grad for name, parameter in model.named_parameters()}


def set_requires_grad(model: nn.Module, requires_grad: bool | Mapping[str, bool]) -> None:
    """Set ``requires_grad`` to one value, or to one for each parameter's name."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(requires_grad[name] if isinstance(requires_grad, Mapping) else bool(requires_grad))


@torch.no_grad()
def soft_update(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Move each of ``target``'s parameters the fraction ``tau`` of the way to ``source``'s."""
    for target_weight, source_weight in zip(target.parameters(), source.parameters()):
        target_weight.lerp_(source_weight, tau)


def mixup_batch(batch: Sequence[torch.Tensor], alpha: float = 0.2, mode: str = "replace") -> list[torch.Tensor]:
    """Mix each sample with the next one, by a random ratio of its own. ``mode="add"`` keeps the unmixed ones too."""
    ratios = torch.from_numpy(np.random.beta(alpha, alpha, len(batch[0])) if alpha else np.ones(len(batch[0])))
    mixed = []
    for tensor in (tensor if tensor.is_floating_point() else tensor.float() for tensor in batch):
        blend = tensor.roll(-1, 0).lerp(tensor, ratios.to(tensor).reshape(-1, *[1] * (tensor.ndim - 1)))
        mixed.append(torch.cat([tensor, blend]) if mode == "add" else blend)
    return mixed


def _states(parts: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
    for kind, part in parts.items():
        members = {f"{kind}_{key}": value for key, value in part.items()} if isinstance(part, Mapping) else {kind: part}
        yield from ((f"{name}_state_dict", member) for name, member in members.items() if member is not None)


def pack_checkpoint(
    model: Any = None, criterion: Any = None, optimizer: Any = None, scheduler: Any = None, **others: Any
) -> dict[str, Any]:
    """A dict with each object's state under a key such as ``model_state_dict``, and with ``others``."""
    parts = {"model": model, "criterion": criterion, "optimizer": optimizer, "scheduler": scheduler}
    return {**others, **{name: member.state_dict() for name, member in _states(parts)}}


def _model_weights(checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
    """The weights in a packed checkpoint or a plain state dict. Several models' are named as in an nn.ModuleDict."""
    packed = {key[len("model_") : -len("_state_dict")]: state for key, state in checkpoint.items() if _is_model(key)}
    return {
        f"{key}.{name}".lstrip("."): value for key, state in packed.items() for name, value in state.items()
    } or checkpoint


def _is_model(key: str) -> bool:
    return key.startswith("model_") and key.endswith("_state_dict")


def unpack_checkpoint(
    checkpoint: Mapping[str, Any],
    model: Any = None,
    criterion: Any = None,
    optimizer: Any = None,
    scheduler: Any = None,
) -> None:
    """Load what ``pack_checkpoint`` has made into the objects given."""
    if model is not None:
        (nn.ModuleDict(model) if isinstance(model, Mapping) else model).load_state_dict(_model_weights(checkpoint))
    for name, member in _states({"criterion": criterion, "optimizer": optimizer, "scheduler": scheduler}):
        member.load_state_dict(checkpoint[name])


def save_checkpoint(checkpoint: Mapping[str, Any], path: _PathLike) -> None:
    """``torch.save``, atomically."""
    write_file(any_path(path, "The checkpoint"), lambda stream: torch.save(checkpoint, stream))


def load_checkpoint(path: _PathLike) -> Any:
    """A file of Catalyst's, which may hold only tensors and plain values, or the weights of a checkpoint's folder."""
    path = any_path(path, "The checkpoint")
    if path.is_dir():
        return load_weights(path)
    return torch.load(path.open("rb") if is_remote(path) else path, map_location="cpu", weights_only=True)


def trace_model(model: nn.Module, batch: Any, method_name: str = "forward") -> Any:
    """Trace one method with TorchScript, on an example ``batch``."""
    if not hasattr(torch.jit, "trace_module"):
        raise UnsupportedError(
            f"trace_model needs TorchScript, which torch {torch.__version__} has dropped. Use torch.export or "
            "pt.ExportCallback, or torch 2.13."
        )
    return torch.jit.trace_module(model, {method_name: batch})


def onnx_export(
    model: nn.Module,
    batch: Any,
    file: _PathLike,
    method_name: str = "forward",
    return_model: bool = False,
    verbose: bool = False,
    **options: Any,
) -> Any:
    """Export to an ONNX file. ``options`` go to ``torch.onnx.export``; ``return_model`` loads the result."""
    if method_name != "forward":
        raise ConfigError(f"ONNX takes a module's forward. Wrap {method_name} in a module of its own.")
    file = as_local(file, "The file")
    require("onnxscript", "onnx", "Export to ONNX")
    # Pruning leaves computed weights as attributes, which can be neither copied nor exported.
    computed = (value for module in model.modules() for value in vars(module).values() if torch.is_tensor(value))
    model = copy.deepcopy(model, {id(tensor): tensor.detach().clone() for tensor in computed}).eval()
    remove_reparametrization(model, [name.removesuffix("_orig").split(".")[-1] for name in get_requires_grad(model)])
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    options.setdefault("external_data", False)
    torch.onnx.export(model, batch if isinstance(batch, tuple) else (batch,), file, verbose=verbose, **options)
    if return_model:
        import onnx

        return onnx.load(os.fspath(file))
    return None


def quantize_model(model: nn.Module, qconfig_spec: Any = None, dtype: Any = "qint8") -> nn.Module:
    """A dynamically quantized copy of the model, which is moved to the CPU."""
    kind = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    return torch.ao.quantization.quantize_dynamic(model.cpu(), qconfig_spec, kind)


def _prunable(model: nn.Module, keys: Sequence[str], layers: Sequence[str] | None) -> Iterable[tuple[nn.Module, str]]:
    chosen = (module for name, module in model.named_modules() if layers is None or name in layers)
    return [(module, key) for module in chosen for key in keys if isinstance(getattr(module, key, None), torch.Tensor)]


def prune_model(
    model: nn.Module,
    pruning_fn: Any,
    amount: float,
    keys_to_prune: Sequence[str] | None = None,
    layers_to_prune: Sequence[str] | None = None,
    dim: int | None = None,
    l_norm: int | None = None,
) -> None:
    """Prune in place, with a function of ``torch.nn.utils.prune`` or its name."""
    from torch.nn.utils import prune

    function = getattr(prune, pruning_fn) if isinstance(pruning_fn, str) else pruning_fn
    options = {key: value for key, value in {"dim": dim, "n": l_norm}.items() if value is not None}
    for module, key in _prunable(model, keys_to_prune or ["weight"], layers_to_prune):
        function(module, name=key, amount=amount, **options)


def remove_reparametrization(
    model: nn.Module, keys_to_prune: Sequence[str], layers_to_prune: Sequence[str] | None = None
) -> None:
    """Make pruning permanent: the pruned weights become plain parameters again."""
    from torch.nn.utils import prune

    for module, key in _prunable(model, keys_to_prune, layers_to_prune):
        if hasattr(module, f"{key}_orig"):
            prune.remove(module, key)


def load_config(path: _PathLike) -> Any:
    """A YAML or JSON file as plain values."""
    from omegaconf import OmegaConf

    from powertrain.config.limits import TooLargeError, read_within_limits

    try:
        stream = read_within_limits(as_local(path, "The config"))
    except TooLargeError as error:
        raise ConfigError(f"{path}: {error}") from None
    return OmegaConf.to_container(OmegaConf.load(stream))


def save_config(config: Mapping[str, Any], path: _PathLike) -> None:
    """Write JSON if ``path`` ends in .json, or else YAML."""
    from omegaconf import OmegaConf

    text = json.dumps(config, indent=2) if Path(path).suffix == ".json" else OmegaConf.to_yaml(dict(config))
    Path(as_local(path, "The config")).write_text(text, encoding="utf-8")


def merge_dicts(*dicts: Mapping[str, Any]) -> dict[str, Any]:
    """Merge nested dicts. Later ones win."""
    merged: dict[str, Any] = {}
    for key, value in (item for mapping in dicts for item in (mapping or {}).items()):
        is_nested = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge_dicts(merged[key], value) if is_nested else value
    return merged


def flatten_dict(dictionary: Mapping[str, Any], parent_key: str = "", separator: str = "/") -> dict[str, Any]:
    """A nested dict as a flat one, with its keys joined by ``separator``."""
    flat = {}
    for key, value in dictionary.items():
        name = f"{parent_key}{separator}{key}" if parent_key else key
        flat.update(flatten_dict(value, name, separator) if isinstance(value, Mapping) else {name: value})
    return flat


def get_attr(obj: Any, key: str, inner_key: str | None = None) -> Any:
    """``obj.key``, or ``obj.key[inner_key]``."""
    return getattr(obj, key) if inner_key is None else getattr(obj, key)[inner_key]


def boolean_flag(
    parser: argparse.ArgumentParser, name: str, default: bool | None = False, help: str | None = None
) -> None:
    """Add ``--name`` and ``--no-name`` to a parser."""
    parser.add_argument(f"--{name}", action=argparse.BooleanOptionalAction, default=default, help=help)
