"""Decides which rank writes which tensor into which file. Only names and shapes pass between the ranks."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from powertrain.checkpoints.codec import name_of
from powertrain.checkpoints.tensor_files import TensorSpec
from powertrain.errors import CheckpointError

FILE_BYTES = 128 * 2**20  # the most in a file, but for one larger tensor

Shape = tuple[int, ...]
Place = tuple[Shape, Shape]  # the offsets and the shape of a shard


class Holding(NamedTuple):
    """What one rank holds of a tensor."""

    dtype: torch.dtype
    shape: Shape  # of the full tensor
    places: tuple[Place, ...]

    @property
    def whole(self) -> Place:
        return (0,) * len(self.shape), self.shape


class Item(NamedTuple):
    """A shard, or a full tensor, that a rank is to write."""

    name: str
    place: Place
    spec: TensorSpec


@dataclasses.dataclass
class Plan:
    """Rank 0 makes it, and sends each rank its entry of ``files``.

    Attributes:
        files: For each rank, the items of each file that it writes.
        references: For the manifest, by tensor name.
        shard_lists: For the manifest: the places of a tensor's shards. Tensors of one shape mostly share a list.
        file_counts: By stem.
    """

    files: list[dict[str, list[Item]]]
    references: dict[str, Any]
    shard_lists: list[tuple[Place, ...]]
    file_counts: collections.Counter[str]


def stem_and_key(name: str) -> tuple[str, str]:
    """Weights have files of their own, and are stored under their plain names."""
    section, _, rest = name.partition("/")
    return ("model", rest) if section == "model" else ("state", name)


def shard_key(key: str, offsets: Sequence[int]) -> str:
    return f"{key}@{','.join(map(str, offsets))}"


def file_name(stem: str, number: int) -> str:
    return f"{stem}-{number:05d}.safetensors"


def whole_reference(file: str, spec: TensorSpec) -> dict[str, Any]:
    return {"name": spec.key, "dtype": name_of(spec.dtype), "shape": list(spec.shape), "file": file}


def make_plan(holdings: Sequence[Mapping[str, Holding]]) -> Plan:
    """``holdings`` are by rank. Those of rank 0 name all tensors, also those of which it holds nothing."""
    tensors = holdings[0]
    writers = _choose_writers(tensors, _holders(holdings))
    plan = Plan([{} for _ in holdings], {}, [], collections.Counter())
    open_files: dict[tuple[int, str], tuple[int, int]] = {}  # by rank and section: the number, and the bytes so far
    list_numbers: dict[tuple[Place, ...], int] = {}
    for name, tensor in tensors.items():
        stem, key = stem_and_key(name)
        places = tuple(sorted(writers[name]))
        is_whole = places == (tensor.whole,)
        # Sections keep apart, so that a change to one does not have the others written again. So do the counters,
        # which every rank reads: between rank 0's shards, each would cost a block.
        section = name.partition("/")[0] if tensor.shape or len(holdings) == 1 else f"{stem} counters"
        numbers = []
        for place in places:
            spec = TensorSpec(key if is_whole else shard_key(key, place[0]), tensor.dtype, place[1])
            rank = writers[name][place]
            number, size = open_files.get((rank, section), (-1, 0))
            if number < 0 or size + spec.nbytes > FILE_BYTES:
                number, size = plan.file_counts[stem], 0
                plan.file_counts[stem] += 1
            open_files[rank, section] = number, size + spec.nbytes
            plan.files[rank].setdefault(file_name(stem, number), []).append(Item(name, place, spec))
            numbers.append(number)
        if is_whole:
            plan.references[name] = whole_reference(file_name(stem, numbers[0]), spec)
        else:
            plan.references[name] = {
                "name": key,
                "dtype": name_of(tensor.dtype),
                "shape": list(tensor.shape),
                "shards": list_numbers.setdefault(places, len(list_numbers)),
                "stem": stem,
                "files": numbers,
            }
    plan.shard_lists = list(list_numbers)
    return plan


def _holders(holdings: Sequence[Mapping[str, Holding]]) -> dict[str, dict[Place, list[int]]]:
    holders: dict[str, dict[Place, list[int]]] = {}
    for name, tensor in holdings[0].items():
        by_place = holders[name] = collections.defaultdict(list)
        for rank, held in enumerate(holdings):
            if (own := held.get(name)) is not None and (own.dtype, own.shape) == (tensor.dtype, tensor.shape):
                for place in own.places:
                    by_place[place].append(rank)
        count = sum(math.prod(shape) for _, shape in by_place)
        if count != math.prod(tensor.shape):
            raise CheckpointError(
                f"Cannot save {name}: the ranks' shards have {count} elements, and its shape {tensor.shape} has "
                f"{math.prod(tensor.shape)}. Shards have to cover a tensor, and may overlap only if they are the same."
            )
    return holders


def _choose_writers(
    tensors: Mapping[str, Holding], holders: Mapping[str, Mapping[Place, list[int]]]
) -> dict[str, dict[Place, int]]:
    """What several ranks hold goes, the largest first, to the one that has least to write."""
    loads: collections.Counter[int] = collections.Counter()
    writers: dict[str, dict[Place, int]] = {name: {} for name in tensors}
    shards = [
        (len(ranks) > 1, -math.prod(place[1]) * tensors[name].dtype.itemsize, name, place, ranks)
        for name, by_place in holders.items()
        for place, ranks in by_place.items()
    ]
    for _, negated_size, name, place, ranks in sorted(shards, key=lambda shard: shard[:2]):
        rank = writers[name][place] = min(ranks, key=loads.__getitem__)
        loads[rank] -= negated_size
    return writers
