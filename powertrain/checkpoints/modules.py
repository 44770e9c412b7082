"""Moves a module's state in and out through its own ``state_dict`` and ``load_state_dict``."""

from __future__ import annotations

import collections
import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from powertrain.checkpoints import quantized
from powertrain.compat.compiler import original_module, original_name
from powertrain.compat.modules import (
    copy_state_dict_metadata,
    has_load_post_hooks,
    has_load_pre_hooks,
    keeping_vars,
    load_method,
    own_buffers,
    own_parameters,
    persistent_buffer_names,
    save_method,
    state_dict_hooks,
)
from powertrain.compat.patching import replaced_items
from powertrain.errors import CheckpointError

_EXTRA_STATE = "_extra_state"  # torch's key for what get_extra_state returns


def plain_name(name: str) -> str:
    """A name without the level that ``torch.compile`` adds."""
    return original_name(name)


def _members(module: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """The modules that a plain loop would save, by prefix. Torch calls no child's ``load_state_dict``."""
    module = original_module(module)
    if type(module) is not nn.ModuleDict or own_parameters(module) or own_buffers(module) or state_dict_hooks(module):
        return {prefix: module}
    found = (_members(child, f"{prefix}{key}.") for key, child in module.items() if child is not None)
    return {name: member for members in found for name, member in members.items()}


def _call(method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """An override may take none of torch's keywords."""
    try:
        inspect.signature(method).bind(*arguments, **keywords)
    except TypeError:
        keywords = {}
    return method(*arguments, **keywords)


def _own_state(module: nn.Module) -> dict[str, Any]:
    """Its state dict with the parameters themselves, even if an override does not pass ``keep_vars`` on."""
    layers = list(module.modules())
    with contextlib.ExitStack() as undo:
        if not all(_is_torchs(layer.state_dict) for layer in layers):
            for layer in layers:
                undo.enter_context(keeping_vars(layer))
        return _call(module.state_dict, keep_vars=True)


def _is_torchs(method: Any) -> bool:
    return (getattr(method, "__module__", None) or "").startswith(("torch.", "powertrain."))


def module_state(module: nn.Module) -> dict[str, Any]:
    """The state dict under plain names. Tied weights are one object under several names."""
    return {
        prefix + plain_name(name): value
        for prefix, member in _members(module).items()
        for name, value in _own_state(member).items()
    }


@contextlib.contextmanager
def parameters_as_state(module: nn.Module) -> Iterator[None]:
    """Here ``module_state`` gives the parameters and buffers as they are. A module's own may omit or convert them."""
    with contextlib.ExitStack() as undo:
        for member in _members(module).values():
            undo.enter_context(replaced_items(vars(member), {"state_dict": _listing_parameters(member)}))
        yield


def _listing_parameters(module: nn.Module) -> Callable[..., dict[str, torch.Tensor]]:
    def state_dict(*_: Any, **__: Any) -> dict[str, torch.Tensor]:
        found: dict[str, torch.Tensor] = {}
        for prefix, layer in module.named_modules(remove_duplicate=False):  # in the order of torch's own
            buffers = {name: own_buffers(layer)[name] for name in persistent_buffer_names(layer)}
            own = (*own_parameters(layer).items(), *buffers.items())
            found.update({f"{prefix}.{name}".lstrip("."): tensor for name, tensor in own if tensor is not None})
        return found

    return state_dict


def load_module(module: nn.Module, saved: Mapping[str, Any], what: str, left_out: Collection[str] = ()) -> None:
    """Load ``saved``, or raise an error that calls the module ``what``. Weights in ``left_out`` keep their values."""
    members, layers = _members(module), _layers(module)
    mismatches = _mismatches(module_state(module), saved, layers, what, left_out)
    # A custom loader may make the module fit. Any other module with a mismatch is left as it was.
    if not mismatches or any(map(_has_custom_loader, layers.values())):
        taken: set[str] = set()
        try:
            quantized.restore_quant_states(layers, saved)
            _fit_buffers(layers, saved)
            for prefix, member in members.items():
                own = {name.removeprefix(prefix): value for name, value in saved.items() if name.startswith(prefix)}
                taken.update(prefix + name for name in _load_member(member, own))
        except (RuntimeError, KeyError):
            if not mismatches:
                raise
        else:
            mismatches = mismatches and _mismatches(module_state(module), saved, layers, what, left_out, taken)
    if mismatches:
        more = f"; and {len(mismatches) - 3} more" if len(mismatches) > 3 else ""
        raise CheckpointError(
            f"The checkpoint is of another {what}: {'; '.join(mismatches[:3])}{more}. "
            f"Build the {what} that it was saved from, or start a new run without `resume`."
        )


def _owner(layers: Mapping[str, nn.Module], name: str) -> tuple[nn.Module | None, str]:
    path, dot, attribute = name.rpartition(".")
    return layers.get(path + dot), attribute


def _mismatches(
    current: Mapping[str, Any],
    saved: Mapping[str, Any],
    layers: Mapping[str, nn.Module],
    what: str,
    left_out: Collection[str],
    taken: Collection[str] = (),
) -> list[str]:
    def exists(name: str) -> bool:
        layer, attribute = _owner(layers, name)
        return layer is not None and (
            attribute in own_buffers(layer) or own_parameters(layer).get(attribute) is not None
        )

    lacking = [name for name in current if name not in saved and name not in left_out]
    mismatches = [f"it lacks {name}" for name in lacking if not quantized.describes_weight(name, current)]
    surplus = [name for name in saved if name not in current and name not in taken and not exists(name)]
    mismatches += [f"it has {name}, which this {what} lacks" for name in surplus]
    for name, mine in current.items():
        theirs = saved.get(name)
        is_comparable = isinstance(mine, nn.Parameter) and isinstance(theirs, torch.Tensor)
        if is_comparable and not nn.parameter.is_lazy(mine) and mine.shape != theirs.shape:  # type: ignore[union-attr]
            mismatches.append(f"{name} is {tuple(theirs.shape)} there and {tuple(mine.shape)} here")  # type: ignore[union-attr]
    return mismatches


def _has_custom_loader(layer: nn.Module) -> bool:
    methods = layer.load_state_dict, load_method(layer), save_method(layer)
    is_torchs = all(getattr(method, "__module__", "").startswith("torch.nn.modules.") for method in methods)
    return not is_torchs or has_load_pre_hooks(layer)


def loaded_as_is(module: nn.Module, names: Collection[str]) -> set[str]:
    """Those of the state dict's ``names`` that torch's own code copies in and out, unseen by an override or a hook."""
    layers = _layers(module)
    is_custom = {
        prefix: _has_custom_loader(layer) or _has_custom_saver(layer) or has_load_post_hooks(layer)
        for prefix, layer in layers.items()
    }

    def is_as_is(name: str) -> bool:
        prefixes = ["", *(name[: end + 1] for end, letter in enumerate(name) if letter == ".")]
        if any(is_custom.get(prefix, True) for prefix in prefixes):
            return False
        # A layer's set_extra_state runs once its own weights are loaded, and may read them.
        has_extra_state = type(layers[prefixes[-1]]).set_extra_state is not nn.Module.set_extra_state
        return not has_extra_state or name.endswith(_EXTRA_STATE)

    return set(filter(is_as_is, names))


def _fit_buffers(layers: Mapping[str, nn.Module], saved: Mapping[str, Any]) -> None:
    """A buffer may have grown in the run, or have been None at its start."""
    for name, value in saved.items():
        layer, attribute = _owner(layers, name)
        if layer is not None and attribute in own_buffers(layer) and isinstance(value, torch.Tensor):
            _fit_buffer(layer, attribute, value)


def _fit_buffer(layer: nn.Module, name: str, value: torch.Tensor) -> torch.Tensor:
    buffer = own_buffers(layer)[name]
    if buffer is None or (not nn.parameter.is_lazy(buffer) and buffer.shape != value.shape):
        beside = next(layer.parameters(), value) if buffer is None else buffer
        buffer = own_buffers(layer)[name] = value.to(beside.device, copy=True)
    return buffer


@torch.no_grad()
def _load_member(module: nn.Module, saved: Mapping[str, Any]) -> list[str]:
    """Returns the names that the module says it has taken."""
    current = _own_state(module)
    names = {plain_name(name): name for name in current}
    state: Any = collections.OrderedDict()
    copy_state_dict_metadata(current, state)
    for name, theirs in saved.items():
        mine: Any = current.get(names.get(name, name))
        state[names.get(name, name)] = quantized.like(mine, theirs)
        is_half = isinstance(mine, torch.Tensor) and mine.dtype in (torch.float16, torch.bfloat16)
        if is_half and getattr(theirs, "dtype", None) == torch.float32 and not nn.parameter.is_lazy(mine):
            mine.data = mine.data.float()  # master weights must not be rounded
    given = dict(state)
    unread = getattr(_call(module.load_state_dict, state, strict=False), "unexpected_keys", None)
    for name in unread or ():  # what it writes into its state dict, and does not read back
        mine, theirs = current.get(name), given.get(name)
        if isinstance(mine, torch.Tensor) and isinstance(theirs, torch.Tensor) and mine.shape == theirs.shape:
            mine.copy_(theirs)
    return [] if unread is None else [plain_name(name) for name in given.keys() - set(unread)]


def _layers(module: nn.Module) -> dict[str, nn.Module]:
    """All submodules, by the prefix of their keys in the state dict."""
    return {plain_name(f"{name}.").lstrip("."): layer for name, layer in module.named_modules(remove_duplicate=False)}


def untrained_entries(module: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    """The buffers and the extra state among ``state``, which may differ between the ranks."""
    layers = _layers(module)
    found = {}
    for name, value in state.items():
        layer, attribute = _owner(layers, name)
        if layer is not None and (attribute in own_buffers(layer) or attribute == _EXTRA_STATE):
            found[name] = value
    return found


def running_statistics(module: nn.Module) -> set[str]:
    """The names of the buffers of normalization layers, on which no update depends."""
    layers = {prefix: layer for prefix, layer in _layers(module).items() if hasattr(layer, "track_running_stats")}
    return {prefix + name for prefix, layer in layers.items() for name in own_buffers(layer)}


@torch.no_grad()
def load_entries(module: nn.Module, entries: Mapping[str, Any]) -> None:
    """Write entries of a state dict straight into their layers. The other weights may be sharded meanwhile."""
    layers = _layers(module) if entries else {}
    for name, value in entries.items():
        layer, attribute = _owner(layers, name)
        if layer is not None and attribute == _EXTRA_STATE:
            layer.set_extra_state(value)
        elif layer is not None and attribute in own_buffers(layer):
            _fit_buffer(layer, attribute, value).copy_(value)
        elif layer is not None and (parameter := own_parameters(layer).get(attribute)) is not None:
            parameter.copy_(value)


def omitted_names(module: nn.Module, trained: Collection[str]) -> list[str]:
    """The trained weights and the buffers that an overridden state dict leaves out, or holds only converted."""
    layers = _layers(module)
    if not any(map(_has_custom_saver, layers.values())):
        return []
    held = {id(value) for value in module_state(module).values()}
    found = [name for name, p in _parameters(module).items() if name in trained and id(p) not in held]
    for prefix, layer in layers.items():
        kept = {name: own_buffers(layer)[name] for name in persistent_buffer_names(layer)}
        found += [prefix + name for name, buffer in kept.items() if buffer is not None and id(buffer) not in held]
    return found


def _has_custom_saver(layer: nn.Module) -> bool:
    if isinstance(layer, torch.jit.ScriptModule):  # which wraps its tensors anew each time
        return False
    methods = layer.state_dict, save_method(layer), *state_dict_hooks(layer)
    return not all(map(_is_torchs, methods))


def _parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return {plain_name(name): parameter for name, parameter in module.named_parameters()}


def read_entries(module: nn.Module, names: Collection[str]) -> dict[str, torch.Tensor]:
    layers = _layers(module)
    return {name: getattr(*_owner(layers, name)).detach().to("cpu", copy=True) for name in names}
