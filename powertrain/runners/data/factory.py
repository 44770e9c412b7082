"""Checks a user's loader, and wraps it in the ``DistributedLoader`` that suits it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from powertrain.errors import ConfigError
from powertrain.runners.data.distributed_loader import Batching, DistributedLoader, known_length
from powertrain.runners.data.iterable import IterableLoader
from powertrain.runners.data.map_style import MapStyleLoader, is_indexed
from powertrain.runners.data.per_process import PerProcess, PerProcessLoader, distributed_sampler
from powertrain.runners.data.sharded_loader import ShardedLoader
from powertrain.runners.data.sharded_stream import ShardedStream


def check_loader(key: str, loader: Any) -> None:
    if isinstance(loader, Dataset) and not isinstance(loader, IterableDataset):
        raise ConfigError(f"The loader {key!r} is a data set. Wrap it: DataLoader(dataset, batch_size=...).")
    if not isinstance(loader, Iterable) or isinstance(loader, (str, Mapping, torch.Tensor)):
        raise ConfigError(
            f"The loader {key!r} is a {type(loader).__name__}. Give a DataLoader, or an iterable of batches."
        )
    if isinstance(loader, PerProcess) and isinstance(loader.loader, ShardedStream):
        raise ConfigError(f"The loader {key!r} is a ShardedStream, which splits itself. Leave pt.PerProcess out.")
    if not isinstance(loader, PerProcess) and known_length(loader) == 0:
        raise empty_loader_error(key, loader)


def empty_loader_error(key: str, loader: Any) -> ConfigError:
    samples = known_length(getattr(loader, "dataset", None))
    if samples and getattr(loader, "drop_last", False):
        fix = f"drop_last drops its {samples} samples. Lower batch_size from {loader.batch_size}, or unset drop_last."
    elif isinstance(loader, ShardedStream):
        fix = "Check its data, and that open_shard gives a new iterable at each call."
    elif known_length(loader) == 0:
        fix = "Check the path, split or filter of its data."
    else:
        fix = "Check its data. A generator is used up after one pass: give an object that can be iterated again."
    return ConfigError(f"The loader {key!r} gives no batches. {fix}")


def distribute(key: str, loader: Any, batching: Batching, train: bool) -> DistributedLoader:
    if isinstance(loader, ShardedStream):
        return ShardedLoader(key, loader, batching, train)
    if isinstance(loader, PerProcess):
        return PerProcessLoader(key, loader.loader, batching, train)
    if distributed_sampler(loader) is not None:
        return PerProcessLoader(key, loader, batching, train)
    return (MapStyleLoader if is_indexed(loader) else IterableLoader)(key, loader, batching, train)


def in_order(loader: Any) -> Any:
    """For prediction: the loader without the DistributedSampler that would interleave its samples."""
    if not is_indexed(loader) or type(loader.sampler) is not DistributedSampler:
        return loader
    return DataLoader(
        loader.dataset,
        loader.batch_size * loader.sampler.num_replicas,
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
    )
