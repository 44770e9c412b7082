"""Assigns a model's layers, and with them its parameters, to the stages of a pipeline."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from powertrain.compute.workload import Workload
from powertrain.sharding.pipeline_stages import check_balance, even_balance, find_layers


def assign_stages(workload: Workload, count: int, balance: Sequence[int] | None) -> dict[nn.Module, int]:
    """The stage of each layer. A model with too few layers leaves the first stages empty.

    Args:
        workload: Each of its models is divided by itself.
        count: The number of stages.
        balance: The number of layers in each stage. By default the stages get about equally many parameters.
    """
    stage_of: dict[nn.Module, int] = {}
    for model in workload.called_models():
        layers = find_layers(model, with_buffers=True)
        if balance:
            check_balance(layers, balance)
        sizes = balance or even_balance(list(layers.values()), count)
        stages = [stage for stage, size in enumerate(sizes, start=count - len(sizes)) for _ in range(size)]
        stage_of = dict(zip(layers.values(), stages)) | stage_of
    nested = {module for layer in stage_of for child in layer.children() for module in child.modules()}
    return {layer: stage for layer, stage in stage_of.items() if layer not in nested}


def stages_of_parameters(
    root: nn.Module, stage_of: dict[nn.Module, int], count: int
) -> dict[nn.Parameter, tuple[int, ...]]:
    """The stages that hold each parameter: those of the layers that share it, or all if it is outside any layer."""
    found: dict[nn.Parameter, set[int]] = {parameter: set() for parameter in root.parameters()}

    def visit(module: nn.Module) -> None:
        is_layer = module in stage_of
        for parameter in module.parameters(recurse=is_layer):
            found[parameter].update([stage_of[module]] if is_layer else range(count))
        if not is_layer:
            for child in module.children():
                visit(child)

    visit(root)
    return {parameter: tuple(sorted(stages)) for parameter, stages in found.items()}
