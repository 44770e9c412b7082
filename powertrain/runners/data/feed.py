"""What all sources of steps share."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from powertrain.batches import leaves
from powertrain.compute.workload import MicroBatch, Step
from powertrain.engines.engine import Engine
from powertrain.errors import ConfigError
from powertrain.runners.data.assignment import deal, micro_batch_sizes
from powertrain.runners.data.probe import PROBED_BATCHES
from powertrain.seeding import derive_seed, seed_host

Cut = Callable[[Any, Sequence[int]], Sequence[Any]]


@dataclass
class Dealing:
    """What decides how a loader's batches become micro-batches."""

    engine: Engine
    seed: int
    micro_batch_size: int | None
    join_lone: bool
    get_batch_size: Callable[[Any], int]
    split_batch: Cut
    is_checked: bool = False  # some steps carry a probe


class Feed:
    is_per_process = False
    is_unwatched = False  # no event runs user code, which might change the data between steps
    on_first_cut: Callable[[Sequence[int]], None] | None = None  # hears the sizes of the first batch's micro-batches
    _told_epoch = 0

    def __init__(self, key: str, loader: Any, dealing: Dealing, train: bool) -> None:
        self.key, self.loader, self.dealing, self.train = key, loader, dealing, train
        self.engine = dealing.engine
        self.length = known_length(loader)
        self._largest = 0
        self._given = self._given_before = 0  # steps; the second is less those that this pass has passed over
        self.is_length_exact = not isinstance(getattr(loader, "dataset", loader), IterableDataset)

    def steps(self, epoch: int, start: int = 0) -> Generator[Step, None, None]:
        """The steps of ``epoch``, from its batch number ``start``."""
        self._given_before = self._given - start
        with contextlib.closing(self._steps(epoch, start)) as steps:
            for step in steps:
                self._given += 1
                yield step

    def _steps(self, epoch: int, start: int) -> Generator[Step, None, None]:
        raise NotImplementedError

    def is_probed(self, number: int, step: Step) -> bool:
        """Whether the batch ``number`` of this pass carries a probe. It is the same on all ranks."""
        return (
            self._given_before + number + 1 in PROBED_BATCHES and step.micro_batch_count > 1 and self.dealing.is_checked
        )

    def is_cut_foreseen(self) -> bool:
        """Whether the loader's batch size tells how a batch will be cut."""
        return self.batch_size() is not None

    def tell_cut(self, sizes: Sequence[int]) -> None:
        listener, self.on_first_cut = self.on_first_cut, None
        if listener is not None:
            listener(sizes)

    def measure(self, epoch: int) -> None:
        """Tell the data its epoch, and take its length anew. Every process calls this."""
        self.set_epoch(epoch)
        seed_host(derive_seed(*self.place(epoch), "order"))  # a sampler may draw its batches to count them
        self.length = known_length(self.loader)

    def close(self) -> None:
        """When the run ends."""

    def is_finished_at(self, position: int) -> bool:
        return self.is_length_exact and position == self.length

    def signature(self) -> dict[str, Any]:
        """What has to be unchanged for a position within an epoch to mean the same samples."""
        return {
            "batches": self.length,
            "batch size": self.batch_size(),
            "samples": known_length(self.loader.dataset) if isinstance(self.loader, DataLoader) else None,
        }

    def batch_size(self) -> int | None:
        owners = (getattr(self.loader, "batch_sampler", None), self.loader)
        sizes = (getattr(owner, "batch_size", None) for owner in owners)
        return next((size for size in sizes if isinstance(size, int)), None)

    def draws_for_pieces(self) -> bool:
        """Whether loading draws random numbers for each micro-batch, as augmentation does."""
        return False

    def state_dict(self) -> Any:
        """The state of a stream that can resume by itself. Every process calls this."""

    def resume(self, epoch: int, state: Any) -> None:
        """Get ready to go on in ``epoch``."""

    def sizes(self, samples: int) -> tuple[int, ...]:
        dealing = self.dealing
        processes = 1 if self.is_per_process else self.engine.data_size
        return micro_batch_sizes(samples, dealing.micro_batch_size, processes, dealing.join_lone and self.train)

    def full_batch(self) -> tuple[int, ...]:
        """The micro-batches of a whole global batch, if the loader tells its size."""
        size = self.batch_size()
        return self.sizes(size) * (self.engine.data_size if self.is_per_process else 1) if size else ()

    def place(self, epoch: int) -> tuple[int, str, int]:
        """What all seeds of a pass derive from. Every evaluation sees the same noise."""
        return (self.dealing.seed, self.key, epoch) if self.train else (self.dealing.seed, "", 0)

    def set_epoch(self, epoch: int) -> None:
        if self.train and self._told_epoch == epoch:  # a user's set_epoch may be costly, or shuffle in place
            return
        self._told_epoch, loader = epoch, self.loader
        batch_sampler = getattr(loader, "batch_sampler", None)
        parts = [loader, batch_sampler, getattr(batch_sampler, "sampler", None)]
        parts += [getattr(loader, "sampler", None), getattr(loader, "dataset", None)]
        self._parts = list({id(part): part for part in parts if part is not None}.values())
        for part in self._parts:
            if callable(getattr(part, "set_epoch", None)):
                part.set_epoch(epoch - 1 if self.train else 0)

    def own_generators(self) -> list[torch.Generator]:
        found = (getattr(part, "generator", None) for part in self._parts)
        return list(
            {id(g): g for g in found if isinstance(g, torch.Generator) and g is not torch.default_generator}.values()
        )

    def reseed_own_generators(self, epoch: int) -> Callable[[], None]:
        """Make a sampler's own generator follow the epoch, not its past. Returns the way back."""
        states = [(generator, generator.get_state()) for generator in self.own_generators()]
        for generator, _ in states:
            generator.manual_seed(derive_seed(*self.place(epoch), generator.initial_seed()))

        def restore() -> None:
            for generator, state in states:
                generator.set_state(state)

        return restore

    def own_share(self, batch: Any, samples: int, cut: Cut, place: tuple[Any, ...], number: int) -> Step:
        """This process's micro-batches of the global batch ``number``."""
        if not samples:
            raise ConfigError(f"Batch {number + 1} of the loader {self.key!r} is empty. Have the loader leave it out.")
        sizes = self.sizes(samples)
        self.tell_cut(sizes)
        parts = cut(batch, sizes) if len(sizes) > 1 else [batch]
        micro_batches = [
            MicroBatch(
                parts[i],
                0 if is_filler else sizes[i],
                i,
                derive_seed(*place, number, i),
                sizes[i],
                runs_beside_padding,
            )
            for i, is_filler, runs_beside_padding in deal(len(sizes), self.engine.data_rank, self.engine.data_size)
        ]
        return Step(micro_batches, samples, len(sizes), is_short=self.is_short(samples, number))

    def is_short(self, samples: int, number: int) -> bool:
        """Whether the batch ``number`` is a pass's last, and smaller than one before it."""
        self._largest = max(self._largest, samples)
        is_last = number + 1 == self.length if self.length else samples < (self.batch_size() or 0)
        return is_last and samples < self._largest

    def _differs_within(self, group: int, batch: Any) -> bool:
        seen = set(self.engine.gather_from_all((group, _digest(batch)))) if self.engine.world_size > 1 else set()
        return len(seen) > len(dict(seen))

    def check_agreement(self, first_batch: Any) -> None:
        """Cutting a global batch is right only if every process sees the same one."""
        if self._differs_within(0, first_batch):
            raise ConfigError(
                f"The loader {self.key!r} gives each process different batches. If it splits the data by itself, "
                "wrap it in pt.PerProcess(loader). If it shuffles with a generator of its own, give that a seed."
            )

    def check_peers_agree(self, first_batch: Any) -> None:
        """Processes that share one copy of the model have to get the same samples."""
        engine = self.engine
        if engine.world_size > engine.data_size and self._differs_within(engine.data_rank, first_batch):
            raise ConfigError(
                f"The loader {self.key!r} gives different batches to processes that share one copy of the model. "
                "Split it by engine.data_rank and engine.data_size, not by the rank."
            )


def known_length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def _digest(batch: Any) -> str:
    digest = hashlib.blake2b()
    for leaf in leaves(batch):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
            digest.update(leaf.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes())
        elif isinstance(leaf, np.ndarray) and leaf.dtype != object:
            digest.update(leaf.tobytes())
        elif isinstance(leaf, (str, bytes, int, float, np.number)):
            digest.update(repr(leaf).encode())
    return digest.hexdigest()
