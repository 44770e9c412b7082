"""A loader that cannot be taken apart: every process reads each batch whole, and keeps its own pieces."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from torch.utils.data import IterableDataset

from powertrain.engines.work import Step
from powertrain.errors import ConfigError
from powertrain.heartbeat import beat
from powertrain.runners.data.feed import Feed
from powertrain.runners.data.main_module import iterate
from powertrain.seeding import derive_seed, seed_host

_END = object()


def _has_shuffle_buffer(stream: Any) -> bool:
    """The state of a Hugging Face stream leaves out the samples that wait in that buffer."""
    if type(stream).__name__ == "BufferShuffledExamplesIterable":
        return True
    sources = [getattr(stream, name, None) for name in ("_ex_iterable", "ex_iterable")]
    return any(map(_has_shuffle_buffer, filter(None, [*sources, *getattr(stream, "ex_iterables", ())])))


class StreamFeed(Feed):
    _resumed_state: Any = None

    def _stateful(self) -> Any:
        """The loader or its data set, if it can save its position. A data set in workers cannot."""
        dataset = getattr(self.loader, "dataset", None)
        if _has_shuffle_buffer(self.loader if dataset is None else dataset):
            return None
        if getattr(self.loader, "num_workers", 0) or not isinstance(dataset, IterableDataset):
            dataset = None
        candidates = (self.loader, dataset)
        return next((c for c in candidates if hasattr(c, "state_dict") and hasattr(c, "load_state_dict")), None)

    def state_dict(self) -> Any:
        stateful = self._stateful()
        return None if stateful is None else stateful.state_dict()

    def resume(self, epoch: int, state: Any) -> None:
        self._resumed_state = state

    def batches(self, epoch: int, start: int) -> Iterator[tuple[int, Any]]:
        """Numbered batches from ``start``, reached through the saved state or else by replay."""
        place = self.place(epoch)
        self.set_epoch(epoch)
        state, self._resumed_state = self._resumed_state, None
        first = 0
        is_loaded = state is not None and self._stateful() is not None
        if is_loaded:
            self._stateful().load_state_dict(state)
            first = start
        restore_generators = self.reseed_own_generators(epoch)
        try:
            seed_host(derive_seed(*place, "order"))
            iterator = iterate(self.loader)
            for number in itertools.count(first):
                seed_host(derive_seed(*place, "read", number))
                batch = next(iterator, _END)
                if batch is _END and is_loaded and number == 0:  # its state was that of a finished pass
                    seed_host(derive_seed(*place, "order"))
                    iterator = iterate(self.loader)
                    seed_host(derive_seed(*place, "read", number))
                    batch = next(iterator, _END)
                if batch is _END:
                    return
                beat()  # a long replay is no hang
                if number >= start:
                    yield number, batch
        finally:
            restore_generators()

    def cut(self, batch: Any, sizes: Sequence[int]) -> Sequence[Any]:
        if len(sizes) == 1:
            return [batch]
        pieces = list(self.dealing.split_batch(batch, sizes))
        if len(pieces) != len(sizes):
            raise ConfigError(f"split_batch was asked for {len(sizes)} pieces, and returned {len(pieces)}.")
        return pieces

    def steps(self, epoch: int, start: int = 0) -> Generator[Step, None, None]:
        place = self.place(epoch)
        batches = self.batches(epoch, start)
        first = list(itertools.islice(batches, 1))
        self.check_agreement(first)
        for number, batch in itertools.chain(first, batches):
            yield self.own_share(batch, self.dealing.get_batch_size(batch), self.cut, place, number)
