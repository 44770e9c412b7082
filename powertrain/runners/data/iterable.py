"""A loader that can only be iterated: every rank reads each global batch, and keeps its own micro-batches."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from torch.utils.data import IterableDataset, default_collate

from powertrain import batch_splitting
from powertrain.compat.loaders import has_shuffle_buffer
from powertrain.compute.workload import Step
from powertrain.errors import ConfigError
from powertrain.heartbeat import beat
from powertrain.runners.data.distributed_loader import DistributedLoader
from powertrain.runners.data.main_module import iterate
from powertrain.runners.data.probe import probe_of_stream
from powertrain.seeding import derive_seed, seed_host

log = logging.getLogger("powertrain")
_END = object()


class IterableLoader(DistributedLoader):
    _resumed_state: Any = None

    def _stateful(self) -> Any:
        """The loader or its data set, if it can save its position. A data set in workers cannot."""
        dataset = getattr(self.wrapped, "dataset", None)
        # The state of a Hugging Face stream leaves out the samples that wait in that buffer.
        if has_shuffle_buffer(self.wrapped if dataset is None else dataset):
            return None
        if getattr(self.wrapped, "num_workers", 0) or not isinstance(dataset, IterableDataset):
            dataset = None
        candidates = (self.wrapped, dataset)
        return next((c for c in candidates if hasattr(c, "state_dict") and hasattr(c, "load_state_dict")), None)

    def state_dict(self) -> Any:
        if self._resumed_state is not None:  # the stream has yet to load it
            return self._resumed_state
        stateful = self._stateful()
        return None if stateful is None else stateful.state_dict()

    def resume(self, epoch: int, state: Any) -> None:
        self._resumed_state = state

    def batches(self, epoch: int, start: int) -> Iterator[tuple[int, Any]]:
        """Numbered batches from ``start``, reached through the saved state or else by replay."""
        seed_key = self.seed_key(epoch)
        self.set_epoch(epoch)
        state, self._resumed_state = self._resumed_state, None
        first = 0
        is_loaded = state is not None and self._stateful() is not None
        if is_loaded:
            self._stateful().load_state_dict(state)
            first = start
        restore_generators = self.reseed_own_generators(epoch)
        try:
            seed_host(derive_seed(*seed_key, "order"))
            iterator = iterate(self.wrapped)
            for number in itertools.count(first):
                seed_host(derive_seed(*seed_key, "read", number))
                batch = next(iterator, _END)
                if batch is _END and is_loaded and number == 0:  # its state was that of a finished epoch
                    seed_host(derive_seed(*seed_key, "order"))
                    iterator = iterate(self.wrapped)
                    seed_host(derive_seed(*seed_key, "read", number))
                    batch = next(iterator, _END)
                if batch is _END:
                    return
                beat()  # a long replay is no hang
                if number >= start:
                    yield number, batch
        finally:
            restore_generators()

    def split(self, batch: Any, sizes: Sequence[int]) -> Sequence[Any]:
        if len(sizes) == 1:
            return [batch]
        micro_batches = list(self.batching.split_batch(batch, sizes))
        if len(micro_batches) != len(sizes):
            raise ConfigError(
                f"split_batch was asked for {len(sizes)} micro-batches, and returned {len(micro_batches)}."
            )
        return micro_batches

    def are_sizes_known(self) -> bool:
        return getattr(self.wrapped, "collate_fn", None) is default_collate and super().are_sizes_known()

    def is_dropped(self, batch: Any) -> bool:
        """Whether its collate_fn has dropped every sample."""
        return batch is None and "get_batch_size" not in self.batching.overridden_hooks

    def count(self, batch: Any, number: int) -> int:
        """The samples in the batch ``number``. A layout that the first leaves in doubt is refused."""
        if "get_batch_size" in self.batching.overridden_hooks:
            return self.batching.get_batch_size(batch)
        expected = self.batch_size()
        samples = batch_splitting.count_samples(batch, expected)
        if number == 0 and (self.batching.micro_batch_size or self.engine.data_size > 1):
            self._check_layout(batch, samples, expected)
        return samples

    def _check_layout(self, batch: Any, samples: int, expected: int | None) -> None:
        if self.are_sizes_known() or "split_batch" in self.batching.overridden_hooks:
            return
        if self.is_per_process and not self.batching.micro_batch_size:
            return
        fix = "Override the runner's get_batch_size(batch) and split_batch(batch, sizes)"
        if reason := batch_splitting.why_ambiguous(batch, samples, expected):
            raise ConfigError(f"Cannot tell the samples in a batch of the loader {self.key!r}. {reason}. {fix}.")
        is_unsplit = samples == 1 and expected and len(self.sizes(expected)) > 1
        if is_unsplit and self.length != 1 and self.engine.rank == 0:
            log.warning(
                "Note: The loader %r collates its %d samples into one row, which cannot be split: micro_batch_size has "
                "no effect, and one process does all the work. %s, or give each process its own by pt.PerProcess.",
                self.key,
                expected,
                fix,
            )

    def _steps(self, epoch: int, start: int) -> Generator[Step, None, None]:
        seed_key = self.seed_key(epoch)
        batches = self.batches(epoch, start)
        first = list(itertools.islice(batches, 1))
        self.check_ranks_agree(first)
        for number, batch in itertools.chain(first, batches):
            if self.is_dropped(batch):
                yield self._step_without_samples(seed_key, number)
                continue
            samples = self.count(batch, number)
            step = self.local_step(batch, samples, self.split, seed_key, number)
            if self.is_probed(number, step):
                step.probe = probe_of_stream(batch, self.sizes(samples), self.split)
            yield step

    def _step_without_samples(self, seed_key: tuple[Any, ...], number: int) -> Step:
        step = self.local_step(None, 1, self.split, seed_key, number)
        step.micro_batches[0].is_empty = True
        return step
