"""Data that the user has already split between the ranks."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Generator, Iterable, Iterator
from typing import Any, TypeVar

from torch.utils.data import DistributedSampler

from powertrain.compute.workload import MicroBatch, Step
from powertrain.distributed.watchdog.failed_ranks import OtherRankError
from powertrain.errors import ConfigError
from powertrain.runners.data.distributed_loader import Batching
from powertrain.runners.data.iterable import IterableLoader
from powertrain.runners.data.probe import Probe, probe_of_stream
from powertrain.seeding import derive_seed

T = TypeVar("T")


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


class PerProcessLoader(IterableLoader):
    """The ranks all-gather their micro-batch sizes at each step, and those with fewer micro-batches add padding."""

    is_per_process = True

    def __init__(self, key: str, loader: Any, batching: Batching, train: bool) -> None:
        super().__init__(key, loader, batching, train)
        engine = self.engine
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
        self.is_length_exact = all(engine.gather_objects(self.is_length_exact))

    def measure(self, epoch: int) -> None:
        super().measure(epoch)
        self._take_longest()

    def _take_longest(self) -> None:
        lengths = self.engine.gather_objects(self.length)
        self.length = None if None in lengths else max(lengths)  # type: ignore[type-var]

    def signature(self) -> dict[str, Any]:
        return {**self.engine.broadcast(super().signature()), "processes": self.engine.data_size}

    def state_dict(self) -> Any:
        return self.engine.gather_objects(super().state_dict())

    def resume(self, epoch: int, state: Any) -> None:
        super().resume(epoch, state and state[self.engine.data_rank])

    def _local_micro_batches(self, epoch: int, start: int) -> Iterator[list[tuple[Any, int]]]:
        left = self._real_samples
        for number, batch in self.batches(epoch, start):
            samples = 0 if self.is_dropped(batch) else self.count(batch, number)
            if left is not None:
                if 0 < left < samples:
                    batch = self.split(batch, [left, samples - left])[0]
                samples, left = min(samples, left), max(0, left - samples)
            sizes = self.sizes(samples) if samples else ()
            self._latest = batch, sizes
            yield list(zip(self.split(batch, sizes), sizes)) if sizes else []

    def _steps(self, epoch: int, start: int) -> Generator[Step, None, None]:
        engine, seed_key = self.engine, self.seed_key(epoch)
        local = self._local_micro_batches(epoch, start)
        padding: tuple[Any, int] | None = None  # a real micro-batch, to repeat where this rank has fewer than another
        for number in itertools.count(start):
            own, error = None, None
            try:
                own = next(local, None)
            except Exception as caught:
                if number == start:
                    raise
                error = caught
            if number == start:
                self.check_replica_agrees(own)
            reports = self._gather_reports((None if own is None else [size for _, size in own], padding is None), error)
            if all(sizes is None for sizes, _ in reports):
                return
            sizes_by_rank = [sizes or [] for sizes, _ in reports]
            rounds = max(map(len, sizes_by_rank))
            if not rounds:
                continue
            leader = [len(sizes) for sizes in sizes_by_rank].index(rounds)
            padding = copy.deepcopy(own[-1]) if own and padding is None else padding
            if any(lacks_padding and not sizes for sizes, lacks_padding in reports):
                of_leader = engine.broadcast(padding if engine.data_rank == leader else None, leader)
                padding = padding or of_leader
            assert padding is not None
            micro_batches, index = [], 0
            for position in range(rounds):
                is_real = [position < len(sizes) for sizes in sizes_by_rank]
                mine = index + sum(is_real[: engine.data_rank])
                batch, rows = own[position] if own and position < len(own) else copy.deepcopy(padding)
                size = rows if is_real[engine.data_rank] else 0
                micro_batches.append(
                    MicroBatch(batch, size, mine, derive_seed(*seed_key, number, mine), rows, not all(is_real))
                )
                index += sum(is_real)
            samples = sum(map(sum, sizes_by_rank))
            step = Step(micro_batches, samples, index, leader, is_short=self.is_short(samples, number))
            self.report_sizes([size for sizes in sizes_by_rank for size in sizes])
            if self.is_probed(number, step):
                step.probe = engine.broadcast(self._probe() if engine.data_rank == leader else None, leader)
            yield step

    def _gather_reports(self, report: T, error: Exception | None) -> list[T]:
        """If one rank could not load its batch, all raise, so that they can save together."""
        gathered = self.engine.gather_objects((report, error and f"{type(error).__name__}: {error}"))
        for rank, (_, summary) in enumerate(gathered):
            if summary:
                raise error or OtherRankError(f"The loader {self.key!r} failed on data rank {rank}: {summary}")
        return [report for report, _ in gathered]

    def _probe(self) -> Probe:
        """Batches that are collated already cannot be joined, so this splits one rank's."""
        batch, sizes = self._latest
        if len(sizes) > 1:
            return probe_of_stream(batch, sizes, self.split)
        if sizes[0] == 1:
            return Probe(obstacle="a process's batch has one sample")
        half = sizes[0] // 2
        probe = probe_of_stream(batch, [half, half, sizes[0] % 2], self.split)
        probe.outgrows_step = False
        return probe
