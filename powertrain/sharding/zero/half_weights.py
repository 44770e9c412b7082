"""Lets a model compute with 16-bit weights whose fp32 masters a library holds in shards."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from powertrain.compat.dispatch import tree_leaves, tree_map_only
from powertrain.compat.modules import NormBase, own_parameters
from powertrain.compute.precision import DTYPES
from powertrain.engine_options import DistributedOptions
from powertrain.errors import ConfigError
from powertrain.strategy import Context

# Their kernels take 16-bit inputs with fp32 weights, but not 16-bit weights with fp32 statistics.
_ALWAYS_FP32 = (NormBase, nn.LayerNorm, nn.GroupNorm, ParametrizationList)
# Elements at a time, which bounds the temporaries: to what the host's cache holds, and to what keeps a device busy.
_HOST_CHUNK, _DEVICE_CHUNK = 2**17, 2**23
_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "lerp", "addcmul", "addcdiv", "addmm"}
_IN_PLACE = {form.format(name) for name in _ARITHMETIC for form in ("{}_", "__i{}__", "_foreach_{}_")}
_OUT_OF_PLACE = {form.format(name) for name in _ARITHMETIC for form in ("{}", "__{}__", "__r{}__")}
_MOST_LOST = 0.25  # of a change's norm


@dataclasses.dataclass(frozen=True)
class HalfWeightOptions(DistributedOptions):
    narrow_weights: bool | None = None  # 16-bit weights with fp32 masters, in mixed precision; unset: on GPUs


def half_dtype(context: Context) -> torch.dtype | None:
    """The type of the weights that the model computes with, if the options make them 16-bit copies of masters."""
    if context.precision == "fp32" or not isinstance(context.options, HalfWeightOptions):
        return None
    is_wanted = context.options.narrow_weights
    if is_wanted is None:
        is_wanted = context.device.type == "cuda"
    return DTYPES[context.precision] if is_wanted else None


@contextlib.contextmanager
def fp32_where_needed(module: nn.Module, half_weights: set[nn.Parameter]) -> Iterator[None]:
    """Give fp32 copies of ``half_weights`` to norms, and to any layer that is called with autocast off."""
    with contextlib.ExitStack() as undo:
        for layer in module.modules():
            if not half_weights.isdisjoint(layer.parameters(recurse=False)):
                undo.enter_context(layer.register_forward_pre_hook(_cast_to_fp32, prepend=True))
                undo.enter_context(layer.register_forward_hook(_restore, always_call=True))
        yield


def _parts(layer: nn.Module) -> list[nn.Module]:
    return [layer, layer.out_proj] if isinstance(layer, nn.MultiheadAttention) else [layer]  # it calls no child


def _cast_to_fp32(layer: nn.Module, args: Any) -> None:
    weight = next(weight for weight in own_parameters(layer).values() if weight is not None)
    if isinstance(layer, _ALWAYS_FP32) or not torch.is_autocast_enabled(weight.device.type):
        for part in _parts(layer):
            table = own_parameters(part)
            weights = {name: p for name, p in table.items() if p is not None and p.is_floating_point()}
            vars(part)["_half_weights"] = weights
            table.update({name: weight.float() for name, weight in weights.items()})


def _restore(layer: nn.Module, args: Any, output: Any) -> None:
    for part in _parts(layer):
        own_parameters(part).update(vars(part).pop("_half_weights", {}))


class RoundingGuard(TorchFunctionMode):
    """Raises if the user's code makes a change, such as a weight decay, that 16-bit weights would round away."""

    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._storages = {weight.untyped_storage().data_ptr() for weight in weights}
        self.has_seen_assignment = False  # such as to ``weight.data``, perhaps of another type
        self._sources: Any = WeakIdKeyDictionary()  # for a result of arithmetic on a weight, the call that made it

    def _is_weight(self, value: Any) -> bool:
        is_plain = type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided
        return is_plain and value.untyped_storage().data_ptr() in self._storages

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        self.has_seen_assignment |= name == "__set__"
        if name in _IN_PLACE and args and any(map(self._is_weight, tree_leaves(args[0]))):
            self._check(func, args, kwargs)
        elif name in ("__set__", "copy_") and len(args) > 1 and self._is_weight(args[0]):
            source = self._sources.get(args[1]) if isinstance(args[1], torch.Tensor) else None
            if source is not None and source[1][0].data_ptr() == args[0].data_ptr():  # as in p.data = p.data * 0.999
                self._check(*source)
        result = func(*args, **kwargs)
        is_from_weight = name in _OUT_OF_PLACE and args and self._is_weight(args[0])
        if is_from_weight and isinstance(result, torch.Tensor) and result.dtype == args[0].dtype:
            self._sources[result] = func, args, kwargs
        return result

    @torch.no_grad()
    def _check(self, func: Any, args: Any, kwargs: Any) -> None:
        fp32_args, fp32_kwargs = tree_map_only(torch.Tensor, lambda t: t.to(torch.float32, copy=True), (args, kwargs))
        result = func(*fp32_args, **fp32_kwargs)
        for weight, exact in zip(tree_leaves(args[0]), tree_leaves(fp32_args[0] if result is None else result)):
            if (exact.to(weight.dtype) - exact).norm() > _MOST_LOST * (exact - weight).norm():
                raise ConfigError(
                    f"`{func.__name__}` makes a change that is too small for a weight in {weight.dtype}, which is a "
                    "copy of a sharded fp32 master. Make it within `with runner.engine.full_parameters():`, on "
                    "every rank."
                )


@torch.no_grad()
def keep_changes(master: torch.Tensor, working: torch.Tensor) -> None:
    """Copy into ``master`` the elements that the user has changed in ``working``, the model's own copy of it."""
    if master.dtype == working.dtype:
        master.copy_(working)
        return
    size = _HOST_CHUNK if master.is_cpu else _DEVICE_CHUNK
    for exact, rounded in zip(master.view(-1).split(size), working.reshape(-1).split(size)):
        torch.where(exact.to(rounded.dtype) == rounded, exact, rounded, out=exact)
