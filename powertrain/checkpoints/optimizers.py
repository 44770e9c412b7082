"""Moves an optimizer's state in and out through its own state dict, with parameters by name."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from powertrain.checkpoints.python_objects import with_objects, without_objects
from powertrain.compat.optimizers import has_state_dict_hooks, supports_hooks
from powertrain.errors import CheckpointError

# These choose a kernel, not a result, so they stay as the resuming script has them.
_KERNEL_CHOICES = ("foreach", "fused", "capturable", "differentiable")
_FIX = "Build the optimizer that it was saved from, or load only its weights with pt.load_weights(path)."


def group_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: group[key] for key in group if key not in ("params", "param_names", *_KERNEL_CHOICES)}


def _parameters(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _wrapped(optimizer: Optimizer) -> dict[str, Optimizer]:
    """The optimizers among its attributes, and within lists and dicts there."""
    found = {}
    for name, value in vars(optimizer).items():
        if name in ("state", "param_groups"):
            continue
        members: Any = [value]
        if isinstance(value, (dict, list, tuple)):
            members = value.values() if isinstance(value, dict) else value
        for index, member in enumerate(members):
            if isinstance(member, Optimizer) and member is not optimizer:
                found[name if member is value else f"{name}.{index}"] = member
    return found


def with_inner(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer, and all those that it wraps."""
    found = [optimizer]
    for outer in found:
        found += [inner for inner in _wrapped(outer).values() if inner not in found]
    return found


def _is_sharded(optimizer: Optimizer) -> bool:
    """As torch's ZeroRedundancyOptimizer is, which has a state dict only on the rank that has collected it."""
    return hasattr(optimizer, "consolidate_state_dict")


def is_loaded_as_is(optimizer: Optimizer) -> bool:
    """Whether torch's own code copies its state in and out, unseen by an override, a hook or a wrapper."""
    methods = optimizer.state_dict, optimizer.load_state_dict, optimizer.__setstate__
    is_torchs = all((getattr(method, "__module__", None) or "").startswith("torch.optim.") for method in methods)
    return is_torchs and supports_hooks(optimizer) and not has_state_dict_hooks(optimizer) and not _wrapped(optimizer)


def _own_state_dict(optimizer: Any) -> Any:
    if _is_sharded(optimizer):
        optimizer.consolidate_state_dict()
        return {} if optimizer.rank else optimizer.state_dict()
    is_inherited = type(optimizer).state_dict is Optimizer.state_dict
    if is_inherited and not supports_hooks(optimizer):
        return {}  # it has skipped Optimizer.__init__, without which that fails
    try:
        return optimizer.state_dict()
    except KeyError:
        if not is_inherited:
            raise
        return {}  # it has state for a parameter that has left its groups


def _has_torch_layout(packed: Any, optimizer: Optimizer) -> bool:
    """Whether a state dict has torch's layout."""
    try:
        sizes = [len(group["params"]) for group in packed["param_groups"]]
        return isinstance(packed["state"], Mapping) and sizes == [len(g["params"]) for g in optimizer.param_groups]
    except (LookupError, TypeError):
        return False


def optimizer_state(optimizer: Optimizer, names: Mapping[nn.Parameter, str]) -> dict[str, Any]:
    """The optimizer's state, keyed by parameter name. Parameters that have left the model are left out."""
    packed = _own_state_dict(optimizer)
    parameters = _parameters(optimizer)
    saved: dict[str, Any] = {"class": type(optimizer).__name__}
    if _has_torch_layout(packed, optimizer):
        groups = packed["param_groups"]
        numbered = dict(zip((number for group in groups for number in group["params"]), parameters))
        state = {numbered[key]: own for key, own in packed["state"].items() if key in numbered}
        extra = {key: value for key, value in packed.items() if key not in ("state", "param_groups")}
        if shared := {key: value for key, value in packed["state"].items() if key not in numbered}:
            extra["state"] = shared
        if extra:
            saved["extra"] = extra
    else:
        groups = optimizer.param_groups
        state = getattr(optimizer, "state", {})
        if packed:
            saved["state_dict"] = packed
    parameters = [parameter for parameter in parameters if parameter in names]
    saved["groups"] = [
        {**group_settings(group), "params": [names[parameter] for parameter in live["params"] if parameter in names]}
        for group, live in zip(groups, optimizer.param_groups)
    ]
    saved["state"] = {names[parameter]: state[parameter] for parameter in parameters if _is_set(state.get(parameter))}
    if uncast := {names[p]: keys for p in parameters if (keys := _uncast_keys(p, state.get(p)))}:
        saved["uncast"] = uncast
    saved = without_objects(saved, optimizer)
    # SAM, for one, has a state dict without the state of the optimizer that it wraps.
    wrapped = {} if _is_sharded(optimizer) else _wrapped(optimizer)
    held = set(_tensor_ids(saved)) if wrapped else set()
    for key, inner in wrapped.items():
        is_left_out = not held.issuperset(_tensor_ids(getattr(inner, "state", {})))
        if is_left_out and optimizer not in with_inner(inner) and all(p in names for p in _parameters(inner)):
            saved.setdefault("inner", {})[key] = optimizer_state(inner, names)
    return saved


def _is_set(state: Any) -> bool:
    return bool(state) if isinstance(state, Mapping) else state is not None


def _tensor_ids(value: Any) -> Iterator[int]:
    if isinstance(value, torch.Tensor):
        yield id(value)
    elif isinstance(value, (Mapping, list, tuple)):
        for member in value.values() if isinstance(value, Mapping) else value:
            yield from _tensor_ids(member)


def _uncast_keys(parameter: torch.Tensor, state: Any) -> list[Any]:
    """The keys of the state that torch's ``load_state_dict`` would corrupt, by a cast to the parameter's dtype."""

    def is_corrupted(value: Any) -> bool:
        if isinstance(value, torch.Tensor):
            return value.dtype != parameter.dtype
        if isinstance(value, (Mapping, list, tuple)):
            return any(map(is_corrupted, value.values() if isinstance(value, Mapping) else value))
        return isinstance(value, str)  # which it takes for a sequence

    items = state.items() if isinstance(state, Mapping) else ()
    return [key for key, value in items if key != "step" and is_corrupted(value)]


def _uncast(loaded: Any, original: Any) -> Any:
    if isinstance(loaded, torch.Tensor) and isinstance(original, torch.Tensor):
        is_cast = loaded.dtype != original.dtype and loaded.shape == original.shape
        return original.to(loaded.device, copy=True) if is_cast else loaded
    if isinstance(loaded, dict) and isinstance(original, dict):
        return {key: _uncast(value, original.get(key)) for key, value in loaded.items()}
    if type(loaded) in (list, tuple) and type(original) is type(loaded) and len(loaded) == len(original):
        return type(loaded)(map(_uncast, loaded, original))
    return original if isinstance(loaded, str) and isinstance(original, str) else loaded


def _undo_casts(optimizer: Optimizer, originals: Mapping[nn.Parameter, Mapping[Any, Any]]) -> None:
    for member, (parameter, values) in itertools.product(with_inner(optimizer), originals.items()):
        state = getattr(member, "state", {}).get(parameter, {})
        for key in values.keys() & state.keys():
            state[key] = _uncast(state[key], values[key])


@contextlib.contextmanager
def _keeping_containers(optimizer: Optimizer) -> Iterator[None]:
    """Loading makes new groups and a new state, and a wrapper, a scheduler or the user may hold the old ones."""
    held = [vars(member) for member in with_inner(optimizer)]
    before = [(own.get("param_groups"), own.get("state")) for own in held]
    members = [list(groups or ()) for groups, _ in before]
    yield
    for own, (groups, state), old_groups in zip(held, before, members):
        if isinstance(groups, list) and len(own["param_groups"]) == len(old_groups):
            for old, new in zip(old_groups, own["param_groups"]):
                _refill(old, new)
            groups[:] = old_groups
            own["param_groups"] = groups
        if isinstance(state, dict):
            own["state"] = _refill(state, own["state"])


def _refill(old: dict[Any, Any], new: dict[Any, Any]) -> dict[Any, Any]:
    if old is not new:
        old.clear()
        old.update(new)
    return old


def move_state(optimizer: Optimizer) -> None:
    """Move each parameter's state to that parameter's device."""
    for member in reversed(with_inner(optimizer)):
        state = getattr(member, "state", {})
        if _is_sharded(member) or not (packed := _own_state_dict(member)):
            continue
        originals = {p: {key: state[p][key] for key in _uncast_keys(p, state.get(p))} for p in _parameters(member)}
        if member is optimizer or state:
            with _keeping_containers(optimizer):
                member.load_state_dict(packed)
            _undo_casts(optimizer, {parameter: values for parameter, values in originals.items() if values})


def check_optimizer(optimizer: Optimizer, saved: Mapping[str, Any], parameters: Mapping[str, nn.Parameter]) -> None:
    if saved["class"] != type(optimizer).__name__:
        raise CheckpointError(
            f"The checkpoint's optimizer is {saved['class']}, and this one is {type(optimizer).__name__}. {_FIX}"
        )
    names = {parameter: name for name, parameter in parameters.items()}
    is_by_position = any(_tensor_ids([saved.get("extra"), saved.get("state_dict")]))
    for index, group in enumerate(optimizer.param_groups):
        mine = [names[parameter] for parameter in group["params"] if parameter in names]
        theirs = saved["groups"][index]["params"] if index < len(saved["groups"]) else []
        if differing := sorted(set(mine) ^ set(theirs)):
            raise CheckpointError(
                f"The checkpoint's optimizer has other parameters in group {index}: {differing[0]} is in "
                f"only one of the two. {_FIX}"
            )
        if is_by_position and mine != theirs:
            raise CheckpointError(
                f"The checkpoint's optimizer has the parameters of group {index} in another order, and its state "
                f"dict goes by that order. {_FIX}"
            )


def regroup(optimizer: Optimizer, saved: Mapping[str, Any], parameters: Mapping[str, nn.Parameter]) -> None:
    """Give an optimizer of the saved class the parameter groups that the saved one had."""
    is_simple = len(with_inner(optimizer)) == 1 and not saved.keys() & {"extra", "state_dict"}
    if is_simple and saved["class"] == type(optimizer).__name__:
        del optimizer.param_groups[len(saved["groups"]) :]
        for group, theirs in zip(optimizer.param_groups, saved["groups"]):
            group["params"] = [parameters[name] for name in theirs["params"]]
            if "param_names" in group:
                group["param_names"] = list(theirs["params"])
        optimizer.state.clear()


def load_optimizer(optimizer: Optimizer, saved: Mapping[str, Any], parameters: Mapping[str, nn.Parameter]) -> None:
    check_optimizer(optimizer, saved, parameters)
    for group in saved["groups"][len(optimizer.param_groups) :]:  # groups added while the run went on
        is_named = "param_names" in optimizer.param_groups[0]
        added = [(name, parameters[name]) if is_named else parameters[name] for name in group["params"]]
        optimizer.add_param_group({**group_settings(group), "params": added})
    inner = saved.get("inner", {})
    fresh = {} if _is_sharded(optimizer) else _own_state_dict(optimizer)
    template = {"extra": fresh, "state_dict": fresh, "groups": optimizer.param_groups}
    saved = with_objects({key: value for key, value in saved.items() if key != "inner"}, template, optimizer)
    state = {parameters[name]: _laid_out_like(parameters[name], own) for name, own in saved["state"].items()}
    # Taken first: an optimizer may change what it is given.
    originals = {
        parameters[name]: {key: state[parameters[name]][key] for key in keys if key in state[parameters[name]]}
        for name, keys in saved.get("uncast", {}).items()
    }
    has_torch_layout = "state_dict" not in saved and (_is_sharded(optimizer) or _has_torch_layout(fresh, optimizer))
    with _keeping_containers(optimizer):
        if has_torch_layout:
            optimizer.load_state_dict(_packed(optimizer, fresh, saved, state))
        elif "state_dict" in saved:
            optimizer.load_state_dict(saved["state_dict"])
    if not has_torch_layout:
        _fill_in(optimizer, saved["groups"], state)
    _undo_casts(optimizer, originals)
    for key, member in _wrapped(optimizer).items():
        if key in inner:
            load_optimizer(member, inner[key], parameters)


def _packed(optimizer: Optimizer, fresh: Any, saved: Mapping[str, Any], state: Mapping[Any, Any]) -> dict[str, Any]:
    """A state dict in torch's layout. What a checkpoint of format 1 lacks stays as in the ``fresh`` one."""
    numbers = {parameter: number for number, parameter in enumerate(dict.fromkeys(_parameters(optimizer)))}
    groups = [
        {**own, **group_settings(theirs), "params": [numbers[parameter] for parameter in live["params"]]}
        for own, live, theirs in zip(
            fresh.get("param_groups", optimizer.param_groups), optimizer.param_groups, saved["groups"]
        )
    ]
    extra = saved.get("extra", {})
    numbered = {numbers[parameter]: own for parameter, own in state.items()}
    return {**fresh, **extra, "state": {**extra.get("state", {}), **numbered}, "param_groups": groups}


def _fill_in(optimizer: Optimizer, groups: list[dict[str, Any]], state: Mapping[nn.Parameter, Any]) -> None:
    """Restore what a custom state dict has not brought back, such as state keyed by ``id``."""
    for group, theirs in zip(optimizer.param_groups, groups):
        group.update(group_settings(theirs))
    for parameter, own in state.items():
        if not _is_set(optimizer.state.get(parameter)):
            optimizer.state[parameter] = {
                key: value.to(parameter.device, copy=True) if isinstance(value, torch.Tensor) and value.ndim else value
                for key, value in own.items()
            }


def _laid_out_like(parameter: torch.Tensor, value: Any) -> Any:
    """Fused kernels read a parameter and its state as flat memory, so channels_last has to be on both."""
    if isinstance(value, dict):
        return {key: _laid_out_like(parameter, member) for key, member in value.items()}
    has_its_shape = isinstance(value, torch.Tensor) and value.shape == parameter.shape and not value.is_sparse
    if not has_its_shape or parameter.is_contiguous():
        return value
    return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
