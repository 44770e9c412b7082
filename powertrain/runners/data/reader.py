"""Loads and collates the micro-batches of a map-style data set, in this process or in a loader's worker."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import data
from torch.utils.data import DataLoader

from powertrain.compat.loaders import collates_tuples_as_torch_does
from powertrain.compute.workload import Step
from powertrain.distributed.launcher import loader_workers
from powertrain.runners.checks.snapshot import Snapshot
from powertrain.runners.data.collated import collated_rows
from powertrain.runners.data.probe import Collated, Probe, copy_batch
from powertrain.seeding import next_random_numbers, seed_host


def _index_tensors(dataset: Any, rows: list[Any]) -> list[torch.Tensor] | None:
    """What collating these samples would give, for data that can be indexed a whole micro-batch at once."""
    if type(dataset) is data.Subset and type(dataset.dataset) in (data.Subset, data.TensorDataset):
        indices = dataset.indices
        chosen = indices[rows].tolist() if hasattr(indices, "tolist") else [indices[row] for row in rows]  # type: ignore[call-overload]
        return _index_tensors(dataset.dataset, chosen)
    if type(dataset) is not data.TensorDataset or set(map(type, rows)) != {int}:
        return None
    if any(type(tensor) is not torch.Tensor or tensor.layout != torch.strided for tensor in dataset.tensors):
        return None
    index = torch.tensor(rows, device="cpu")
    return [tensor[index].contiguous() for tensor in dataset.tensors]


def _collate_plainly(samples: Any) -> Any:
    """``default_collate``, with a short way for the commonest samples: tuples of plain tensors."""
    first = samples[0] if type(samples) is list else None
    if type(first) is tuple and collates_tuples_as_torch_does() and data.get_worker_info() is None:
        is_plain = all(
            type(part) is torch.Tensor and part.layout is torch.strided and not part.is_nested for part in first
        )
        if is_plain and len(set(map(len, samples))) == 1:
            return [torch.stack(column) for column in zip(*samples)]
    return data.default_collate(samples)


class StepReader:
    """Replaces the indexes in a step with collated samples."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset, self.collate, self.init_worker = loader.dataset, loader.collate_fn, loader.worker_init_fn
        self.is_unbatched = loader.batch_size == 1  # its collate_fn may hand the sample on, whose rows are no samples

    def __reduce__(self) -> tuple[Any, ...]:  # where workers are not forked, local classes have to travel
        return _rebuild_reader, (loader_workers.pack_for_loader(vars(self)),)

    def __getitem__(self, step: Step) -> Step:
        is_plain = self.collate is data.default_collate
        for micro_batch in step.micro_batches:
            seed_host(micro_batch.seed ^ 1)  # the micro-batch's own seed is for its forward pass
            indexes = micro_batch.batch
            if is_plain:
                micro_batch.batch = _index_tensors(self.dataset, indexes) or _collate_plainly(self._load(indexes))
                continue
            micro_batch.batch, samples, rows = self._collate(self._load(indexes), len(indexes))
            if rows != samples:
                micro_batch.planned, micro_batch.is_empty = samples, not rows
                micro_batch.rows = min(samples, rows or samples)
                micro_batch.size = (rows or samples) if micro_batch.size else 0
        if step.probe is not None:
            step.probe = self._probe(*step.probe)
        return step

    def _load(self, indexes: list[Any]) -> Any:
        get_many = getattr(self.dataset, "__getitems__", None)
        return get_many(indexes) if get_many else [self.dataset[index] for index in indexes]

    def _collate(self, samples: Any, count: int) -> Collated:
        # On the whole batch, a collate_fn that drops bad samples may never be left with none.
        is_all_bad = type(samples) is list and all(sample is None for sample in samples)
        before = list(samples) if type(samples) is list else []
        try:
            batch = self.collate(samples)
        except (IndexError, ValueError, RuntimeError):
            if is_all_bad:
                return Collated(None, count, 0)
            raise
        if is_all_bad and batch is None:
            return Collated(None, count, 0)
        return Collated(batch, count, count if self.is_unbatched else collated_rows(batch, before, count))

    def _probe(self, halves: Sequence[list[Any]], seed: int, outgrows_step: bool) -> Probe:
        snapshot = Snapshot(0, with_code=True)
        snapshot.add_data(self.dataset, self.collate)
        if snapshot.data_has_iterator:
            return Probe(obstacle="the data set reads from an iterator")
        try:
            probe = self._load_apart_and_together(halves, seed, snapshot)
        except Exception as error:
            probe = Probe(obstacle=f"loading raised {error!r}")
        snapshot.restore()
        snapshot.rewind_generators()
        probe.outgrows_step = outgrows_step
        return probe

    def _load_apart_and_together(self, halves: Sequence[list[Any]], seed: int, snapshot: Snapshot) -> Probe:
        groups = [*halves, [*halves[0], *halves[1]]]
        seed_host(seed)
        untouched = next_random_numbers()
        seed_host(seed)
        samples = self._load(groups[2])
        uses_rng_in_loading = next_random_numbers() != untouched
        middle = len(halves[0])
        collated = []
        rng_states = set()
        for indexes, span in zip(groups, (slice(middle), slice(middle, None), slice(None))):
            seed_host(seed)
            snapshot.rewind_generators()
            # Loaded once, so that both sides have the same augmentation. __getitems__ may give a whole batch, though.
            loaded = copy_batch(samples[span]) if type(samples) is list else self._load(indexes)
            collated.append(self._collate(loaded, len(indexes)))
            rng_states.add(None if snapshot.rewind_generators() else next_random_numbers())
        # One choice for the whole batch, such as an image size, is the same on both sides. Torch draws for samples.
        is_same_on_both_sides = len(rng_states) == 1 and all(found and found[0] == untouched[0] for found in rng_states)
        obstacle = "" if is_same_on_both_sides else "collating draws random numbers"
        uses_rng_in_loading |= bool(rng_states - {None, untouched})
        return Probe(collated[:2], collated[2], uses_rng_in_loading=uses_rng_in_loading, obstacle=obstacle)


def _rebuild_reader(attributes: bytes) -> StepReader:
    reader = StepReader.__new__(StepReader)
    vars(reader).update(loader_workers.unpack_in_loader(attributes))
    return reader
