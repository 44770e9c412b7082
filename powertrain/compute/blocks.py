"""Finds the blocks of a model: the repeated layers that are all-gathered, or recomputed, one at a time."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable
from typing import Any

from torch import nn

from powertrain.compat.compiler import is_compiled
from powertrain.compute.workload import Workload
from powertrain.engine_options import BlockOptions
from powertrain.errors import ConfigError, suggest

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)

_MAX_LEFT_OVER = 0.1  # what all repeats of a layer may leave outside their inner blocks, as a fraction of one repeat
_LARGE_MODEL = 100_000_000  # parameters
_MAX_OUTSIDE_BLOCKS = 0.25  # the fraction of such a model's weights from which the user gets a note


def read_class_names(model: nn.Module, given: Any, option: str) -> list[str]:
    """The value of an option that lists classes, as names. Each has to occur in the model."""
    names = given.split(",") if isinstance(given, str) else [getattr(name, "__name__", name) for name in given]
    present = {type(module).__name__ for module in model.modules()}
    for name in names:
        if name not in present:
            raise ConfigError(f"{option} names {name!r}, which the model lacks. {suggest(name, present)}")
    return names


def choose_blocks(model: nn.Module, options: BlockOptions) -> list[nn.Module]:
    """The blocks to shard separately, by the options ``block_classes`` and ``min_block_parameters``."""
    names = read_class_names(model, options.block_classes, "block_classes")
    blocks = find_blocks(model, options.min_block_parameters, names)
    return blocks if len(blocks) > 1 or names else []  # a single block would save no memory


def blocks_to_recompute(model: nn.Module, wanted: Any) -> list[nn.Module]:
    """The blocks for the option ``activation_checkpointing``.

    Args:
        model: Where to search.
        wanted: The blocks' classes. With True, they are the members of containers that have submodules and weights.
    """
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
        is_stage = isinstance(module, CONTAINERS) and len(inner) > 1  # a pipeline may split it between any two
        return inner if is_stage or members.prefers_inner(module, inner) else [module]

    return list(dict.fromkeys(search(model, is_member=False)))


def blocks_within(layers: Iterable[nn.Module], blocks: Iterable[nn.Module]) -> list[nn.Module]:
    """The blocks that lie within one of a pipeline's ``layers``. No stage could recompute one that spans several."""
    inside = {module for layer in layers for module in layer.modules()}
    return [block for block in blocks if block in inside]


def block_notes(workload: Workload, blocks: Iterable[nn.Module], rank_count: int) -> list[str]:
    """Notes for the user if much of the model is outside its blocks, so that sharding saves little memory.

    Args:
        workload: No call of it may be wrapped yet, since that would look like a compiled model.
        blocks: Those that were found.
        rank_count: How many ranks shard them.
    """
    if any(map(is_compiled, workload.called_models())):
        return [
            "A model that comes compiled is all-gathered in one go. The option compile (--compile) keeps its blocks."
        ]
    total = _count(workload.module.parameters())
    if total < _LARGE_MODEL or rank_count == 1:
        return []
    # Embeddings, and heads of their shape, are outside the blocks of nearly every language model, and rightly so.
    tables = (layer for layer in workload.module.modules() if isinstance(layer, (nn.Embedding, nn.EmbeddingBag)))
    table_shapes = {(table.num_embeddings, table.embedding_dim) for table in tables}
    inside = {parameter for block in blocks for parameter in block.parameters()}
    outside = {
        name: _count([parameter])
        for name, parameter in workload.named_parameters().items()
        if parameter not in inside and tuple(parameter.size()) not in table_shapes
    }
    if (fraction := sum(outside.values()) / total) < _MAX_OUTSIDE_BLOCKS:
        return []
    return [
        f"{fraction:.0%} of the weights, such as {max(outside, key=outside.__getitem__)}, are in no block, so each "
        "rank holds them and their gradients in full throughout a step. Name the classes of the model's layers "
        "with the option block_classes, or lower min_block_parameters."
    ]


def find_blocks(model: nn.Module, min_parameters: int, class_names: Collection[str] = ()) -> list[nn.Module]:
    """Disjoint modules that share no weight with the rest of the model.

    Args:
        model: Where to search.
        min_parameters: A container's member is a block from this size on, unless it mainly holds several others.
        class_names: If given, the blocks are the modules of these classes instead.
    """
    members = _Members(model)
    uses = collections.Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))

    def is_untied(module: nn.Module) -> bool:
        inside = collections.Counter(p for _, p in module.named_parameters(remove_duplicate=False))
        return bool(inside) and all(uses[parameter] == count for parameter, count in inside.items())

    def search(module: nn.Module, is_member: bool) -> list[nn.Module]:
        if type(module).__name__ in class_names and is_untied(module):
            return [module]
        children = () if is_compiled(module) else module.children()  # compiled code bypasses their wrappers
        inner = [block for child in children for block in search(child, isinstance(module, CONTAINERS))]
        if class_names or not is_member or type(module).forward is nn.Module.forward:
            return inner
        is_large = _count(module.parameters()) >= min_parameters
        return [module] if is_large and is_untied(module) and not members.prefers_inner(module, inner) else inner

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

    def prefers_inner(self, member: nn.Module, inner: list[nn.Module]) -> bool:
        """Whether to use the blocks within a member in place of the member itself.

        The weights that they leave over, in this member and in each repeat of it, stay unsharded for the whole step.
        So a repeated layer stays one block, unless its inner blocks are nearly all of it, or would halve the memory,
        as in an ensemble. A member that occurs once or twice is split whenever that saves memory.
        """
        if len(inner) < 2:
            return False
        size = _count(member.parameters())
        repeats = sum(size / 2 <= other <= 2 * size for other in self._sizes[type(member)])
        left_over = repeats * (size - _count({parameter for block in inner for parameter in block.parameters()}))
        peak = left_over + max(_count(block.parameters()) for block in inner)
        if repeats > 2:
            return left_over < _MAX_LEFT_OVER * size or peak < size / 2
        return peak < size
