"""Deals a model's layers to the stages of a pipeline."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from torch import nn

from powertrain.compute.workload import Workload
from powertrain.sharding.pipeline_stages import check_balance, even_balance, find_layers


def assign_stages(work: Workload, count: int, balance: Sequence[int] | None) -> dict[nn.Module, int]:
    """The stage of each layer. A model with too few leaves the first stages empty."""
    stages: dict[nn.Module, int] = {}
    for model in work.called_models():
        layers = find_layers(model, with_buffers=True)
        if balance:
            check_balance(layers, balance)
        runs = balance or even_balance(list(layers.values()), count)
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
