"""A loader that can only be iterated: every rank reads each global batch, and keeps its own micro-batches."""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate

from powertrain.batches import shifts_labels
from powertrain.compat.loaders import has_run_out
from powertrain.compute import batch_splitting, packed_batches
from powertrain.compute.workload import Step
from powertrain.errors import ConfigError
from powertrain.heartbeat import beat
from powertrain.runners.data.distributed_loader import DistributedLoader
from powertrain.runners.data.main_module import iterate
from powertrain.runners.data.probe import probe_of_stream
from powertrain.runners.data.stream_state import has_state, stateful_part, why_no_state
from powertrain.seeding import derive_seed, seed_host

log = logging.getLogger("powertrain")
_END = object()
_RUN_OUT = "state_after_running_out"  # a key of the checkpoint format


class IterableLoader(DistributedLoader):
    _resumed_state: Any = None
    _may_be_finished = False  # it has loaded a state from the end of an epoch, and may give nothing from there
    _has_noted_packed_row = False
    has_run_out = False  # in this epoch; a short batch shows that before the next is asked for

    def notes(self) -> list[str]:
        ranks = self.engine.data_size
        if ranks == 1 or self.is_per_process or self.is_in_memory():
            return []
        return [
            f"Each of the {ranks} processes reads and decodes all of the stream {self.key!r}, and keeps 1/{ranks} of "
            "it. To have each read only its share, use pt.ShardedStream, or pt.PerProcess."
        ]

    def is_in_memory(self) -> bool:
        return isinstance(self.wrapped, (list, tuple))

    def state_dict(self, position: int) -> Any:
        state = self._own_state()
        # A data set that has run out may have reset its state, which would then repeat the epoch.
        return {_RUN_OUT: state} if position and self.has_run_out and state is not None else state

    def _own_state(self) -> Any:
        if self._resumed_state is not None:  # the stream has yet to load it
            return self._resumed_state
        stateful = stateful_part(self.wrapped)
        return None if stateful is None else stateful.state_dict()

    def is_state_ahead(self) -> bool:
        return self.engine.runtime.world.any_of([self._own_state() is not None])[0]

    def resume(self, epoch: int, state: Any) -> None:
        self.has_run_out = isinstance(state, dict) and _RUN_OUT in state
        self._resumed_state = state[_RUN_OUT] if self.has_run_out else state

    def batches(self, epoch: int, start: int) -> Iterator[tuple[int, Any]]:
        """Numbered batches from ``start``, reached through the saved state or else by replay."""
        self.set_epoch(epoch)
        state, self._resumed_state = self._resumed_state, None
        if state is not None and (stateful := stateful_part(self.wrapped)) is not None:
            stateful.load_state_dict(state)
            self._may_be_finished = not start or self.has_run_out
            if start and self.has_run_out:
                return iter(())
            if start and self.engine.rank == 0 and (reason := why_no_state(self.wrapped)):
                log.warning("Note: The stream %r goes on from a state that may lose samples: %s.", self.key, reason)
            if start and self.engine.rank == 0 and self.batching.is_exact and getattr(self.wrapped, "num_workers", 0):
                log.warning(
                    "Note: The state of the stream %r lacks its workers' random generators. If they draw from those, "
                    "the bits will not be an unbroken run's. As a pt.ShardedStream it would be exact.",
                    self.key,
                )
            return self.read(epoch, start, start)
        if start and not self.is_in_memory() and self.engine.rank == 0:
            log.warning(
                "Note: The stream %r is read again from the start of the epoch, to skip %d batches: %s.",
                *(self.key, start, why_no_state(self.wrapped) or "the checkpoint has no state of it"),
            )
        return self.read(epoch, 0, start)

    def read(self, epoch: int, first: int, start: int) -> Generator[tuple[int, Any], None, None]:
        """The same, from a loader that will give the batch ``first`` next."""
        seed_key = self.seed_key(epoch)
        may_be_finished, self._may_be_finished = self._may_be_finished, False
        if may_be_finished and not first:
            self._use_up_sampler_state(epoch)
        restore_generators = self.reseed_own_generators(epoch)
        try:
            seed_host(derive_seed(*seed_key, "order"))
            iterator = iterate(self.wrapped)
            for number in itertools.count(first):
                seed_host(derive_seed(*seed_key, "read", number))
                batch = next(iterator, _END)
                if batch is _END and may_be_finished and number == 0:
                    seed_host(derive_seed(*seed_key, "order"))
                    iterator = iterate(self.wrapped)
                    seed_host(derive_seed(*seed_key, "read", number))
                    batch = next(iterator, _END)
                self.has_run_out = batch is _END or has_run_out(iterator)
                if batch is _END:
                    return
                beat()  # a long replay is no hang
                if number >= start:
                    yield number, batch
        finally:
            restore_generators()

    def _use_up_sampler_state(self, epoch: int) -> None:
        """torchdata loads a state when it is next iterated, which would undo the seeding of its sampler's generator."""
        loader = self.wrapped
        if isinstance(loader, DataLoader) and has_state(loader) and not isinstance(loader.dataset, IterableDataset):
            restore_generators = self.reseed_own_generators(epoch)
            iterate(loader)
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
        # With a batch size of 1, a packed row is the user's own sample.
        if expected != 1 and (documents := self._count_documents(batch)):
            return documents
        samples = batch_splitting.count_samples(batch, expected)
        if number == 0 and self._may_split():
            self._check_layout(batch, samples, expected)
        return samples

    def _may_split(self) -> bool:
        batching = self.batching
        is_shared = self.engine.data_size > 1 and not self.is_per_process
        return batching.splits_batches and bool(batching.micro_batch_size or is_shared)

    def _count_documents(self, batch: Any) -> int | None:
        """The samples of a packed row: its documents, or 1 if it cannot be split. None for another batch."""
        hooks = self.batching.overridden_hooks
        if not self.batching.splits_packed_rows or "split_batch" in hooks or self.are_sizes_known():
            return None
        if (offsets := packed_batches.document_offsets(batch)) is None:
            return None
        if "labels" not in batch and "get_batch_weight" not in hooks:
            why = "has no labels to weight its loss by. Add them, or override get_batch_weight"
        elif self._shifts_labels and packed_batches.labels_first_tokens(batch, offsets):
            why = "has the model predict a document's first token from the one before it. Set those labels to -100"
        else:
            return len(offsets) - 1
        if self._may_split() and not self._has_noted_packed_row and self.engine.rank == 0:
            self._has_noted_packed_row = True
            log.warning("Note: A packed row of the loader %r is not split between its documents: it %s.", self.key, why)
        return 1

    @functools.cached_property
    def _shifts_labels(self) -> bool:
        return shifts_labels(self.engine.workload.model)

    def _check_layout(self, batch: Any, samples: int, expected: int | None) -> None:
        if self.are_sizes_known() or "split_batch" in self.batching.overridden_hooks:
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
                yield self.step_without_samples(seed_key, number)
                continue
            samples = self.count(batch, number)
            step = self.local_step(batch, samples, self.split, seed_key, number)
            if self.is_probed(number, step):
                step.probe = probe_of_stream(batch, self.sizes(samples), self.split)
            yield step
