"""Private parts of torch's ``DataLoader`` (2.9 to 2.16), of torchdata's (0.11), and of Hugging Face's streams."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils import collate


def iterates_as_torchs(loader: DataLoader[Any]) -> bool:
    """False for a subclass that overrides how batches are made, as torchdata's ``StatefulDataLoader`` does."""
    kind = type(loader)
    return (kind.__iter__, kind._get_iterator) == (DataLoader.__iter__, DataLoader._get_iterator)


def stop_persistent_workers(loader: DataLoader[Any]) -> None:
    """Torch would stop them only when the loader is garbage-collected."""
    if loader._iterator is not None:
        loader._iterator._shutdown_workers()  # type: ignore[attr-defined]


def has_run_out(iterator: Any) -> bool:
    """Whether a DataLoader without workers has reached the end of its stream, as it does to fill a short batch."""
    return getattr(getattr(iterator, "_dataset_fetcher", None), "ended", False)


def has_shuffle_buffer(stream: Any) -> bool:
    """Whether ``shuffle`` has been called on an ``IterableDataset`` of ``datasets``, or on one of its sources."""
    if type(stream).__name__ == "BufferShuffledExamplesIterable":
        return True
    sources = [getattr(stream, name, None) for name in ("_ex_iterable", "ex_iterable")]
    return any(map(has_shuffle_buffer, filter(None, [*sources, *getattr(stream, "ex_iterables", ())])))


def is_fast_forwarded(loader: Any, state: Any) -> bool:
    """Whether it is a ``StatefulDataLoader`` whose stream has no state, and which would resume by reading it again."""
    if not isinstance(loader, DataLoader) or not isinstance(state, dict):
        return False
    workers = state.get("_snapshot", {}).get("_worker_snapshots", {"": state}).values()
    return any(
        (fetcher := worker.get("fetcher_state"))
        and fetcher.get("dataset_iter_state") is None
        and worker.get("dataset_state") is None
        for worker in workers
    )


def steps_until_state_is_complete(loader: Any) -> int:
    """The batches that a ``StatefulDataLoader`` has to give until its state is from after a sample of every worker.

    Before its first sample, a Hugging Face stream reports neither the state that it has loaded nor its worker's seed.
    """
    workers = getattr(loader, "num_workers", 0)
    return workers and workers + (getattr(loader, "snapshot_every_n_steps", 1) or 1) - 1


def collates_tuples_as_torch_does() -> bool:
    """False if the user has told ``default_collate`` another way for tuples or tensors."""
    functions = collate.default_collate_fn_map
    return functions.get(torch.Tensor) is collate.collate_tensor_fn and tuple not in functions
