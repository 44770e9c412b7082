"""Finds the blocks of a model: the repeated parts that a backend can shard one at a time."""

from __future__ import annotations

import collections
from collections.abc import Collection

from torch import nn

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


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
        inner = [block for child in children for block in search(child, isinstance(module, _CONTAINERS))]
        if class_names or not is_member or len(inner) > 1 or type(module).forward is nn.Module.forward:
            return inner
        is_large = sum(parameter.numel() for parameter in module.parameters()) >= min_parameters
        return [module] if is_large and stands_alone(module) else inner

    return search(model, is_member=False)
