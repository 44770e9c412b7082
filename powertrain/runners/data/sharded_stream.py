"""A stream in shards, of which each rank reads only its own."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset

from powertrain.compute.batch_splitting import count_samples, join_batches
from powertrain.errors import ConfigError
from powertrain.runners.data.accumulated import AccumulatedLoader
from powertrain.runners.data.combined import CombinedLoader
from powertrain.runners.data.distributed_loader import parts_of, pass_epoch_to
from powertrain.runners.data.per_process import distributed_sampler
from powertrain.validation import check_value


class ShardedStream:
    """A loader whose global batch is the next micro-batch of every shard. A rank opens only its own shards.

    Each shard's ``state_dict``, if it has one, is in the checkpoint, so a run can go on with any number of processes.
    An epoch lasts until every shard has ended. Iterating over the stream yourself gives the global batches.

    Args:
        open_shard: Is called as ``open_shard(index, num_shards)`` at the start of each epoch, and gives a new
            iterable of that shard's micro-batches, such as a DataLoader.
        num_shards: How many shards the data has. Choose a multiple of every process count that the run may have.
        length: How many global batches an epoch has, if you know it. It serves ``total_steps`` and the progress bar.
    """

    def __init__(
        self, open_shard: Callable[[int, int], Iterable[Any]], num_shards: int, *, length: int | None = None
    ) -> None:
        if not callable(open_shard):
            raise ConfigError(
                f"open_shard must be a function of (index, num_shards), not a {type(open_shard).__name__}."
            )
        self.open_shard = open_shard
        self.num_shards: int = check_value("num_shards", num_shards, int)
        self.length: int | None = check_value("The length of a ShardedStream", length, int | None)
        for name, value in (("num_shards", self.num_shards), ("length", self.length)):
            if value is not None and value < 1:
                raise ConfigError(f"The {name} of a ShardedStream must be at least 1, not {value}.")
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """For a loop of your own: the epoch, from 0, for the shards and their data sets that have ``set_epoch``."""
        self._epoch = epoch

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("This ShardedStream was given no length.")
        return self.length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        shards = [open_checked(self, index) for index in range(self.num_shards)]
        for shard in shards:
            pass_epoch_to(parts_of(shard), self._epoch)
        expected = [getattr(shard, "batch_size", None) for shard in shards]
        for batches in itertools.zip_longest(*shards):
            found = [(batch, count_samples(batch, size)) for batch, size in zip(batches, expected) if batch is not None]
            if found:
                micro_batches, sizes = zip(*found)
                yield join_batches(micro_batches, sizes, [len(found)])[0]
            else:
                yield None


def open_checked(stream: ShardedStream, index: int) -> Iterable[Any]:
    shard = stream.open_shard(index, stream.num_shards)
    call = f"open_shard({index}, {stream.num_shards})"
    if isinstance(shard, Dataset) and not isinstance(shard, IterableDataset):
        raise ConfigError(f"{call} gave a data set. Wrap it: DataLoader(dataset, batch_size=...).")
    if not isinstance(shard, Iterable) or isinstance(shard, (str, Mapping, torch.Tensor)):
        raise ConfigError(f"{call} gave a {type(shard).__name__}. Give a DataLoader, or an iterable of micro-batches.")
    if isinstance(shard, (CombinedLoader, AccumulatedLoader)):
        raise ConfigError(
            f"{call} gave a {type(shard).__name__}, which makes global batches. Give an iterable of micro-batches: mix "
            "the sources within its data set, and raise num_shards to accumulate more."
        )
    sampler = distributed_sampler(shard)
    if sampler is not None and (sampler.rank, sampler.num_replicas) != (index, stream.num_shards):
        raise ConfigError(
            f"{call} gave a DistributedSampler for rank {sampler.rank} of {sampler.num_replicas}. Split the data by "
            "index and num_shards, not by the rank."
        )
    if getattr(shard, "num_workers", 0) > 1 and getattr(shard, "in_order", True) is False:
        raise ConfigError(f"{call} gave a loader with in_order=False, whose order no resume could repeat. Unset it.")
    return shard
