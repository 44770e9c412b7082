"""Finds the blocks of a model: the repeated parts that a backend can shard one at a time."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable
from typing import Any

from torch import nn

from powertrain.compute.workload import Workload
from powertrain.engine_options import BlockOptions
from powertrain.errors import ConfigError, suggest

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)

_LEFT_BY_LAYERS = 0.1  # of one layer's weights: the most that all layers like it may leave outside the blocks
_LARGE_MODEL = 100_000_000  # parameters
_LARGE_ROOT = 0.25  # of the model's weights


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
    """Those of the classes named, or else the members of containers that have layers of their own."""
    names = [] if wanted is True else read_class_names(model, wanted, "activation_checkpointing")
    members = _Members(model)

    def search(module: nn.Module, is_member: bool) -> list[nn.Module]:
        if type(module).__name__ in names:
            return [module]
        children = [] if is_compiled(module) else list(module.children())
        inner = [block for child in children for block in search(child, isinstance(module, CONTAINERS))]
        is_called = type(module).forward is not nn.Module.forward and next(module.parameters(), None) is not None
        if names or not (is_member and is_called and children):
            return inner
        is_stage = isinstance(module, CONTAINERS) and len(inner) > 1  # a pipeline may cut it between any two
        return inner if is_stage or members.gives_way(module, inner) else [module]

    return list(dict.fromkeys(search(model, is_member=False)))


def blocks_within(layers: Iterable[nn.Module], blocks: Iterable[nn.Module]) -> list[nn.Module]:
    """A block that reaches across a pipeline's stages cannot be run again by one of them."""
    inside = {part for layer in layers for part in layer.modules()}
    return [block for block in blocks if block in inside]


def block_notes(work: Workload, blocks: Iterable[nn.Module], rank_count: int) -> list[str]:
    """To be asked before the engine routes any call. ``rank_count`` is how many processes shard the blocks."""
    if any(map(is_compiled, work.called_models())):
        return ["A model that comes compiled is gathered whole. The option compile (--compile) keeps its blocks."]
    total = _count(work.module.parameters())
    if total < _LARGE_MODEL or rank_count == 1:
        return []
    # Embeddings, and heads of their shape, are outside the blocks of nearly every language model, and rightly so.
    tables = (layer for layer in work.module.modules() if isinstance(layer, (nn.Embedding, nn.EmbeddingBag)))
    table_shapes = {(table.num_embeddings, table.embedding_dim) for table in tables}
    inside = {parameter for block in blocks for parameter in block.parameters()}
    outside = {
        name: _count([parameter])
        for name, parameter in work.named_parameters().items()
        if parameter not in inside and tuple(parameter.size()) not in table_shapes
    }
    if (share := sum(outside.values()) / total) < _LARGE_ROOT:
        return []
    return [
        f"{share:.0%} of the weights, such as {max(outside, key=outside.__getitem__)}, are in no block, so each "
        "process holds them and their gradients whole throughout a step. Name the classes of the model's layers "
        "with the option block_classes, or lower min_block_parameters."
    ]


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def find_blocks(model: nn.Module, min_parameters: int, class_names: Collection[str] = ()) -> list[nn.Module]:
    """Disjoint modules that share no weight with the rest of the model.

    They are those of the classes named, or else the members of containers that have ``min_parameters``.
    A member that is mainly a holder of several such blocks gives way to them.
    """
    members = _Members(model)
    uses = collections.Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))

    def stands_alone(module: nn.Module) -> bool:
        inside = collections.Counter(p for _, p in module.named_parameters(remove_duplicate=False))
        return bool(inside) and all(uses[parameter] == count for parameter, count in inside.items())

    def search(module: nn.Module, is_member: bool) -> list[nn.Module]:
        if type(module).__name__ in class_names and stands_alone(module):
            return [module]
        children = () if is_compiled(module) else module.children()  # compiled code calls them past any route
        inner = [block for child in children for block in search(child, isinstance(module, CONTAINERS))]
        if class_names or not is_member or type(module).forward is nn.Module.forward:
            return inner
        is_large = _count(module.parameters()) >= min_parameters
        return [module] if is_large and stands_alone(module) and not members.gives_way(module, inner) else inner

    return search(model, is_member=False)


def _count(parameters: Iterable[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters if not nn.parameter.is_lazy(parameter))


class _Members:
    """The members of all containers in a model, with their sizes."""

    def __init__(self, model: nn.Module) -> None:
        containers = (module for module in model.modules() if isinstance(module, CONTAINERS))
        self._sizes: dict[type, list[int]] = collections.defaultdict(list)
        for member in {member for container in containers for member in container.children()}:
            self._sizes[type(member)].append(_count(member.parameters()))

    def gives_way(self, member: nn.Module, inner: list[nn.Module]) -> bool:
        """Whether the blocks within a member serve better than the member itself.

        What they leave over, in this member and in each one like it, is whole all through a step. So a layer that
        the model repeats stays one block, with its MLP or its experts, unless they are nearly all of it or would
        halve the memory, as in an ensemble. A member that occurs once or twice gives way whenever that saves memory.
        """
        if len(inner) < 2:
            return False
        size = _count(member.parameters())
        repeats = sum(size / 2 <= other <= 2 * size for other in self._sizes[type(member)])
        left_over = repeats * (size - _count({parameter for block in inner for parameter in block.parameters()}))
        whole_at_once = left_over + max(_count(block.parameters()) for block in inner)
        if repeats > 2:
            return left_over < _LEFT_BY_LAYERS * size or whole_at_once < size / 2
        return whole_at_once < size
