"""Data that the user has already split between the ranks."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator
from typing import Any

from torch.utils.data import DistributedSampler

from powertrain.checkpoints.codec import ShardedDict
from powertrain.errors import ConfigError
from powertrain.runners.data.distributed_loader import Batching
from powertrain.runners.data.local_batches import LocalBatchesLoader, ShardBatch, shard_batch


class PerProcess:
    """Marks a loader that gives each data-parallel rank its own batches. Together they make up one global batch.

    Args:
        loader: This rank's loader. Split the data by ``engine.data_rank`` and ``engine.data_size``.
    """

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]


def distributed_sampler(loader: Any) -> DistributedSampler[Any] | None:
    samplers = (
        getattr(loader, "sampler", None),
        getattr(getattr(loader, "batch_sampler", None), "sampler", None),
    )
    return next((sampler for sampler in samplers if isinstance(sampler, DistributedSampler)), None)


class PerProcessLoader(LocalBatchesLoader):
    """Each data-parallel rank's loader is one shard."""

    is_per_process = True
    has_empty_steps = False

    def __init__(self, key: str, loader: Any, batching: Batching, train: bool) -> None:
        super().__init__(key, loader, batching, train)
        engine = self.engine
        self.num_shards = engine.data_size
        self._real_samples: int | None = None
        if (sampler := distributed_sampler(loader)) is not None:
            if (sampler.rank, sampler.num_replicas) != (engine.data_rank, engine.data_size):
                raise ConfigError(
                    f"The DistributedSampler of {key!r} is for rank {sampler.rank} of {sampler.num_replicas}, and "
                    f"this is rank {engine.data_rank} of {engine.data_size}. Leave the sampler out, or build it in "
                    "get_loaders with num_replicas=self.engine.data_size, rank=self.engine.data_rank."
                )
            if not train:  # what it yields beyond this is padding
                self._real_samples = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
        self._take_longest()
        self.is_length_exact = not engine.runtime.world.on_any_rank(not self.is_length_exact)

    def measure(self, epoch: int) -> None:
        super().measure(epoch)
        self._take_longest()

    def _take_longest(self) -> None:
        is_unknown, longest = self.engine.runtime.world.max_of([self.length is None, self.length or 0])
        self.length = None if is_unknown else int(longest)

    def signature(self) -> dict[str, Any]:
        return {**self.engine.broadcast(super().signature()), "processes": self.engine.data_size}

    def state_dict(self, position: int) -> Any:
        state = super().state_dict(position) if self.engine.runtime.is_replica_leader else None
        return ShardedDict({} if state is None else {str(self.engine.data_rank): state})

    def resume(self, epoch: int, state: Any) -> None:
        rank = self.engine.data_rank
        # Format 1 has a list of all ranks' states.
        super().resume(epoch, state[rank] if isinstance(state, list) else (state or {}).get(str(rank)))

    def own_indexes(self, counts: list[int]) -> list[int]:
        """First every rank's first micro-batch, then the second ones, and so on."""
        rank = self.engine.data_rank
        return [
            sum(min(count, position) for count in counts) + sum(count > position for count in counts[:rank])
            for position in range(counts[rank])
        ]

    def local_batches(self, epoch: int, start: int) -> Generator[dict[int, ShardBatch], None, None]:
        left = self._real_samples
        for number, batch in self.batches(epoch, start):
            samples = 0 if self.is_dropped(batch) else self.count(batch, number)
            if left is not None:
                if 0 < left < samples:
                    batch = self.split(batch, [left, samples - left])[0]
                samples, left = min(samples, left), max(0, left - samples)
            yield {self.engine.data_rank: shard_batch(self, batch, samples)}
