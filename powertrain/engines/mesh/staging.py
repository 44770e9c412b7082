"""Deals a model's layers to the stages of a pipeline."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence

from torch import nn

from powertrain.engines.stages import check_balance, find_layers
from powertrain.engines.work import Workload


def _cost(layer: nn.Module) -> int:
    return sum(parameter.numel() for parameter in layer.parameters()) or 1


def even_runs(costs: Sequence[int], count: int) -> list[int]:
    """The lengths of ``count`` consecutive runs, none of them empty, whose largest sum is least."""

    def runs_under(limit: int) -> list[int]:
        runs, total = [0], 0
        for place, cost in enumerate(costs):
            if runs[-1] and (total + cost > limit or len(costs) - place <= count - len(runs)):
                runs, total = [*runs, 0], 0
            runs[-1], total = runs[-1] + 1, total + cost
        return runs

    limits = range(max(costs), sum(costs) + 1)
    return runs_under(limits[bisect.bisect_left(limits, True, key=lambda limit: len(runs_under(limit)) <= count)])


def assign_stages(work: Workload, count: int, balance: Sequence[int] | None) -> dict[nn.Module, int]:
    """The stage of each layer. A model with too few leaves the first stages empty."""
    stages: dict[nn.Module, int] = {}
    for model in work.called_models():
        layers = find_layers(model, with_buffers=True)
        if balance:
            check_balance(layers, balance)
        runs = balance or even_runs(list(map(_cost, layers.values())), min(count, len(layers)))
        places = itertools.chain(*([count - len(runs) + stage] * run for stage, run in enumerate(runs)))
        stages = {**dict(zip(layers.values(), places)), **stages}
    inner = {part for layer in stages for child in layer.children() for part in child.modules()}
    return {layer: stage for layer, stage in stages.items() if layer not in inner}


def holders_of(root: nn.Module, stages: dict[nn.Module, int], count: int) -> dict[nn.Parameter, tuple[int, ...]]:
    """The stages that hold each weight: those of the layers that share it, or all if it is outside any layer."""
    holders: dict[nn.Parameter, set[int]] = {parameter: set() for parameter in root.parameters()}

    def visit(module: nn.Module, places: set[int], is_inside: bool) -> None:
        if module in stages and not is_inside:
            places, is_inside = {stages[module]}, True
        for parameter in module.parameters(recurse=False):
            holders[parameter] |= places
        for child in module.children():
            visit(child, places, is_inside)

    visit(root, set(range(count)), is_inside=False)
    return {parameter: tuple(sorted(places)) for parameter, places in holders.items()}
