"""Finds the blocks of a model: the repeated parts that a backend can shard one at a time."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection

from torch import nn

from powertrain.engines.distributed import DistributedOptions
from powertrain.engines.work import Workload
from powertrain.errors import ConfigError, suggest
from powertrain.validation import Count

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


@dataclasses.dataclass(frozen=True)
class BlockOptions(DistributedOptions):
    min_block_parameters: Count = 1_000_000
    block_classes: str | list | tuple = ()  # names, in place of the search by size
    static_blocks: bool = False  # a promise that all processes call the same blocks in the same order


def choose_blocks(model: nn.Module, options: BlockOptions) -> list[nn.Module]:
    names = options.block_classes
    names = names.split(",") if isinstance(names, str) else [getattr(name, "__name__", name) for name in names]
    present = {type(module).__name__ for module in model.modules()}
    for name in names:
        if name not in present:
            raise ConfigError(f"block_classes names {name!r}, which the model lacks. {suggest(name, present)}")
    blocks = find_blocks(model, options.min_block_parameters, names)
    return blocks if len(blocks) > 1 or names else []  # a lone block would save no memory


def block_notes(work: Workload) -> list[str]:
    """To be asked before the engine routes any call."""
    note = "A model that comes compiled is gathered whole. The option compile (--compile) keeps its blocks."
    return [note] if any(map(is_compiled, work.called_models())) else []


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def find_blocks(model: nn.Module, min_parameters: int, class_names: Collection[str] = ()) -> list[nn.Module]:
    """Disjoint modules that share no weight with the rest of the model.

    They are those of the classes named, or else the members of containers that have ``min_parameters``.
    A member that itself holds several such blocks gives way to them.
    """
    uses = collections.Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))

    def stands_alone(module: nn.Module) -> bool:
        inside = collections.Counter(p for _, p in module.named_parameters(remove_duplicate=False))
        return bool(inside) and all(uses[parameter] == count for parameter, count in inside.items())

    def search(module: nn.Module, is_member: bool) -> list[nn.Module]:
        if type(module).__name__ in class_names and stands_alone(module):
            return [module]
        children = () if is_compiled(module) else module.children()  # compiled code calls them past any route
        inner = [block for child in children for block in search(child, isinstance(module, CONTAINERS))]
        if class_names or not is_member or len(inner) > 1 or type(module).forward is nn.Module.forward:
            return inner
        is_large = sum(parameter.numel() for parameter in module.parameters()) >= min_parameters
        return [module] if is_large and stands_alone(module) else inner

    return search(model, is_member=False)
