"""Private parts of torch's ``DataLoader`` (2.9 to 2.16), and of the streams of Hugging Face's ``datasets``."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader


def iterates_as_torchs(loader: DataLoader[Any]) -> bool:
    """False for a subclass that overrides how batches are made, as torchdata's ``StatefulDataLoader`` does."""
    kind = type(loader)
    return (kind.__iter__, kind._get_iterator) == (DataLoader.__iter__, DataLoader._get_iterator)


def stop_persistent_workers(loader: DataLoader[Any]) -> None:
    """Torch would stop them only when the loader is garbage-collected."""
    if loader._iterator is not None:
        loader._iterator._shutdown_workers()  # type: ignore[attr-defined]


def has_shuffle_buffer(stream: Any) -> bool:
    """Whether ``shuffle`` has been called on an ``IterableDataset`` of ``datasets``, or on one of its sources."""
    if type(stream).__name__ == "BufferShuffledExamplesIterable":
        return True
    sources = [getattr(stream, name, None) for name in ("_ex_iterable", "ex_iterable")]
    return any(map(has_shuffle_buffer, filter(None, [*sources, *getattr(stream, "ex_iterables", ())])))
