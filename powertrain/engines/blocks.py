"""Finds the blocks of a model: the repeated parts that a backend can shard one at a time."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable
from typing import Any

from torch import nn

from powertrain.engines.options import BlockOptions
from powertrain.engines.work import Workload
from powertrain.errors import ConfigError, suggest

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def read_class_names(model: nn.Module, given: Any, option: str) -> list[str]:
    names = given.split(",") if isinstance(given, str) else [getattr(name, "__name__", name) for name in given]
    present = {type(module).__name__ for module in model.modules()}
    for name in (name for name in names if name not in present):
        raise ConfigError(f"{option} names {name!r}, which the model lacks. {suggest(name, present)}")
    return names


def choose_blocks(model: nn.Module, options: BlockOptions) -> list[nn.Module]:
    names = read_class_names(model, options.block_classes, "block_classes")
    blocks = find_blocks(model, options.min_block_parameters, names)
    return blocks if len(blocks) > 1 or names else []  # a lone block would save no memory


def blocks_to_recompute(model: nn.Module, wanted: Any) -> list[nn.Module]:
    """Those of the classes named, or else the outermost members of containers that have layers of their own."""
    names = [] if wanted is True else read_class_names(model, wanted, "activation_checkpointing")

    def search(module: nn.Module, is_member: bool) -> list[nn.Module]:
        if type(module).__name__ in names:
            return [module]
        children = [] if is_compiled(module) else list(module.children())
        inner = [block for child in children for block in search(child, isinstance(module, CONTAINERS))]
        is_called = type(module).forward is not nn.Module.forward and next(module.parameters(), None) is not None
        return [module] if is_member and is_called and children and len(inner) < 2 and not names else inner

    return list(dict.fromkeys(search(model, is_member=False)))


def blocks_within(layers: Iterable[nn.Module], blocks: Iterable[nn.Module]) -> list[nn.Module]:
    """A block that reaches across a pipeline's stages cannot be run again by one of them."""
    inside = {part for layer in layers for part in layer.modules()}
    return [block for block in blocks if block in inside]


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
