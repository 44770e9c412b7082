"""What predictions are of: hashes of the weights and of the data, which no engine or world size changes."""

from __future__ import annotations

import contextlib
import hashlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, SequentialSampler

from powertrain.checkpoints import codec
from powertrain.checkpoints.shards import Shard, ShardedValue
from powertrain.compute import devices
from powertrain.compute.precision import DTYPES
from powertrain.compute.workload import Step
from powertrain.engines.engine import Engine
from powertrain.errors import CheckpointError
from powertrain.heartbeat import beat
from powertrain.runners.data.distributed_loader import DistributedLoader, digest_of
from powertrain.runners.data.main_module import iterate
from powertrain.runners.data.map_style import is_indexed
from powertrain.seeding import derive_seed, seed_host

_SAMPLES = 16
_CHUNK = 2**19  # elements that are hashed at a time
_MIXERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)  # odd, with well-spread bits
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _short_hash(value: Any) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()


def _chunks(shard: Shard) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Some rows at a time: the values, and their positions in the flattened full tensor."""
    tensor = torch.atleast_1d(shard.tensor.detach())
    device = tensor.device if devices.is_discrete(tensor.device) else torch.device("cpu")
    rows = max(1, _CHUNK // math.prod(tensor.shape[1:]))
    first, *others = shard.offsets or (0,)
    for start in range(0, len(tensor), rows):
        values = tensor[start : start + rows].to(device)
        positions = torch.zeros((), dtype=torch.int64, device=device)
        for offset, size, full_size in zip((first + start, *others), values.shape, shard.global_shape or (1,)):
            positions = positions[..., None] * full_size + torch.arange(offset, offset + size, device=device)
        yield values, positions


def _hash_of_shard(shard: Shard, float_type: torch.dtype) -> int:
    """A sum over the elements, so that the shards of a tensor add up to the same however it is split."""
    total: Any = 0
    for values, positions in _chunks(shard):
        if values.is_complex():
            values = values.real + 2 * values.imag
        if values.dtype in (torch.float32, torch.float16, torch.bfloat16):  # an engine may hold them in either
            values = values.to(float_type)
        mixed = positions.add_(1).mul_(_MIXERS[0]).add_(values.view(_INTEGERS[values.element_size()]))
        for mixer in _MIXERS:
            mixed.mul_(mixer).bitwise_xor_(mixed >> 29)
        total += mixed.sum()
        beat()
    return int(total)


def hash_of_weights(engine: Engine) -> str:
    """Of the model's parameters and buffers, on rank 0. Every rank calls this, and reads only its own shards."""
    float_type = DTYPES[engine.precision]
    own: dict[tuple[Any, ...], int] = {}

    def add(name: str, value: Any) -> None:
        if isinstance(value, ShardedValue):
            shards = value.shards()
        else:
            full = codec.fetched(value)
            shards = [] if engine.rank or torch.nn.parameter.is_lazy(full) else [Shard.of_all(full)]
        for shard in shards:
            if shard.tensor.numel():
                own[name, shard.offsets, tuple(shard.tensor.shape)] = _hash_of_shard(shard, float_type)

    for name, value in engine.sharded_weights().items():
        with contextlib.suppress(CheckpointError):  # a layer's extra state may be any object
            codec.encode(value, add, name)
    by_place = {place: part for of_rank in engine.runtime.world.gather_object(own) for place, part in of_rank.items()}
    totals: dict[str, int] = {}
    for (name, *_), part in by_place.items():
        totals[name] = (totals.get(name, 0) + part) % 2**64
    return _short_hash(sorted(totals.items()))


def _hash_of_samples(loader: DistributedLoader, first_indexes: list[Any]) -> str:
    """Of a few samples of a map-style data set: spread over all of it if it is read in order, or else the first."""
    given, indexes = loader.wrapped, first_indexes[:_SAMPLES]
    if type(getattr(given.batch_sampler, "sampler", None)) is SequentialSampler:
        last = len(given.dataset) - 1
        indexes = sorted({last * number // (_SAMPLES - 1) for number in range(_SAMPLES)})
    few = DataLoader(
        given.dataset,
        batch_sampler=[[index] for index in indexes],  # those of different batches may differ in shape
        collate_fn=given.collate_fn,
        num_workers=min(1, given.num_workers),  # a file that this process opened would be shared by later workers
        worker_init_fn=given.worker_init_fn,
        multiprocessing_context=given.multiprocessing_context,
    )
    seed_host(derive_seed(*loader.seed_key(0), "source"))
    return _short_hash([digest_of(first_indexes), digest_of(list(iterate(few)))])


def first_step_with_hash(loader: DistributedLoader, steps: Iterator[Step]) -> tuple[Step | None, str]:
    """The first of the loader's ``steps``, and on rank 0 a hash to know its data by. Every rank calls this."""
    runtime = loader.engine.runtime
    seen: list[Any] = []
    loader.on_global_batch = seen.append
    first = next(steps, None)
    loader.on_global_batch = None
    if first is None:
        return None, ""
    if not seen:  # no rank sees the global batch, so the loader itself has made the micro-batches
        own = [(one.index, digest_of(one.batch)) for one in first.micro_batches if one.size]
        return first, _short_hash(sorted(set().union(*runtime.world.gather_object(own))))
    if runtime.rank:
        return first, ""
    return first, _hash_of_samples(loader, seen[0]) if is_indexed(loader.wrapped) else _short_hash(digest_of(seen[0]))
