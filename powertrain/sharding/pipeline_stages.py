"""Splits a model into layers, and balances them over the stages of a pipeline."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence

from torch import nn

from powertrain.compat.compiler import is_compiled
from powertrain.compute.blocks import CONTAINERS
from powertrain.errors import ConfigError

_WRAPPER_SHARE = 0.8  # of the weights: a child with more, such as a pretrained body under a head, is split further


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def find_layers(model: nn.Module, with_buffers: bool = False) -> dict[str, nn.Module]:
    """The submodules that a pipeline does not split further.

    Args:
        model: The user's.
        with_buffers: Also count modules that have buffers but no parameters.

    Returns:
        Each by its name, in the order that the model lists them.
    """

    def has_state(module: nn.Module) -> bool:
        return bool(_size(module) or (with_buffers and module.state_dict()))

    def repeats(module: nn.Module) -> bool:
        return isinstance(module, CONTAINERS) and sum(map(bool, map(_size, module.children()))) > 1

    def search(name: str, module: nn.Module, is_member: bool) -> dict[str, nn.Module]:
        children = {f"{name}.{key}".lstrip("."): child for key, child in module.named_children() if has_state(child)}
        is_wrapper = _size(module) > _WRAPPER_SHARE * _size(model)
        has_stack = not is_member and any(map(repeats, module.modules()))
        if not children or is_compiled(module) or not (isinstance(module, CONTAINERS) or is_wrapper or has_stack):
            return {name: module}
        found = (search(key, child, isinstance(module, CONTAINERS)) for key, child in children.items())
        return {key: layer for layers in found for key, layer in layers.items()}

    names = {layer: name for name, layer in search("", model, is_member=False).items()}  # one for a shared layer
    return {name: layer for layer, name in names.items()}


def _first_tied(layers: Sequence[nn.Module]) -> list[int]:
    """For each layer, the index of the first that it is tied to by shared weights, however indirectly."""
    firsts = list(range(len(layers)))
    users: dict[nn.Parameter, int] = {}
    for number, layer in enumerate(layers):
        for parameter in layer.parameters():
            tied = {firsts[number], firsts[users.setdefault(parameter, number)]}
            if len(tied) > 1:
                firsts = [min(tied) if first in tied else first for first in firsts]
    return firsts


def even_runs(costs: Sequence[int], count: int) -> list[int]:
    """The lengths of ``count`` consecutive runs, none of them empty, whose largest sum is least."""

    def runs_under(limit: int) -> list[int]:
        runs, total = [0], 0
        for index, cost in enumerate(costs):
            if runs[-1] and (total + cost > limit or len(costs) - index <= count - len(runs)):
                runs.append(0)
                total = 0
            runs[-1] += 1
            total += cost
        return runs

    limits = range(max(costs), sum(costs) + 1)
    return runs_under(limits[bisect.bisect_left(limits, True, key=lambda limit: len(runs_under(limit)) <= count)])


def even_balance(layers: Sequence[nn.Module], count: int) -> list[int]:
    """How many layers each of at most ``count`` stages takes, so that they have about as many parameters."""
    return even_runs([_size(layer) or 1 for layer in layers], min(count, len(layers)))


def balanced_stages(layers: Sequence[nn.Module], count: int) -> list[list[nn.Module]]:
    """At most ``count`` stages of near-equal size, in which layers that share a weight stay together."""
    groups: dict[int, list[nn.Module]] = {}
    for layer, first in zip(layers, _first_tied(layers)):
        groups.setdefault(first, []).append(layer)
    waiting = iter(groups.values())
    runs = even_balance([nn.ModuleList(group) for group in groups.values()], count)
    return [[layer for group in itertools.islice(waiting, run) for layer in group] for run in runs]


def check_balance(layers: dict[str, nn.Module], balance: Sequence[int]) -> None:
    if sum(balance) != len(layers):
        raise ConfigError(
            f"balance={list(balance)} adds up to {sum(balance)}, and the model has {len(layers)} layers with "
            f"weights: {', '.join(layers)}."
        )


def given_stages(layers: dict[str, nn.Module], balance: Sequence[int]) -> list[list[nn.Module]]:
    """The stages of the sizes in ``balance``, which must keep layers that share a weight together."""
    names, modules = list(layers), list(layers.values())
    check_balance(layers, balance)
    stages = [stage for stage, count in enumerate(balance) for _ in range(count)]
    for number, first in enumerate(_first_tied(modules)):
        if stages[number] != stages[first]:
            raise ConfigError(
                f"balance={list(balance)} parts {names[first]} and {names[number]}, which share a weight. "
                "Keep them in one stage, or unset balance."
            )
    return [[layer for layer, own in zip(modules, stages) if own == stage] for stage in range(len(balance))]
