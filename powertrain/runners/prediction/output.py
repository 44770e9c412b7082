"""How the ranks write one folder of predictions together, and go on where an earlier call has stopped."""

from __future__ import annotations

import contextlib
import logging
import time
import uuid
from pathlib import Path
from typing import Any

from powertrain.engines.engine import Engine
from powertrain.errors import ConfigError, Interrupted, PowertrainError
from powertrain.runners.checkpointing.lock import locked
from powertrain.runners.prediction.folder import Manifest, PartBuffer, remove_parts_from
from powertrain.runners.settings import Settings

log = logging.getLogger("powertrain")
PART_BYTES = 2**26  # a part is written once a rank has this much
_FIRST_SECONDS, _MOST_SECONDS = 1.0, 60.0  # or after this long, which doubles with each part
_PATIENCE = 60.0  # seconds for which NFS may hide another node's file


class Output:
    """Every rank holds one, and calls its methods in the same order.

    Attributes:
        manifest: As last committed. It is the same on all ranks.
        is_signalled: Set by a signal's handler. The next batch is then the last.
    """

    def __init__(
        self, folder: Path, source: dict[str, Any], engine: Engine, settings: Settings, stack: contextlib.ExitStack
    ) -> None:
        """Take the folder, until ``stack`` is unwound. ``source`` is needed on rank 0 only."""
        self._folder, self._runtime, self._settings = folder, engine.runtime, settings
        self._buffer = PartBuffer()
        self.is_signalled = False
        found: Manifest | Exception | None = None
        if self._runtime.rank == 0:
            try:
                stack.enter_context(locked(folder))
                found = self._open(source)
            except (PowertrainError, OSError) as error:
                found = error
        found = self._runtime.world.broadcast_object(found)
        if isinstance(found, Exception):
            raise found
        assert found is not None
        self.manifest = found
        if not self._runtime.is_single_node and not found.is_complete:
            self._check_shared()
        self._batches, self._results = found.batches, found.results  # written or in the buffer
        self._written_at, self._seconds = time.monotonic(), _FIRST_SECONDS

    def _open(self, source: dict[str, Any]) -> Manifest:
        manifest = Manifest.read(self._folder)
        if manifest is None or not manifest.batches or self._settings.overwrite:
            manifest = Manifest(source)
        if differences := [_difference(name, manifest.source, source) for name in _differing(manifest.source, source)]:
            raise self.of_another_source(", and ".join(differences))
        if not manifest.is_complete:
            manifest.call_id = uuid.uuid4().hex
            manifest.write(self._folder)
            remove_parts_from(self._folder, len(manifest.parts))
        if manifest.batches and self._settings.verbose:
            rest = "which are all" if manifest.is_complete else "and the rest follow"
            print(f"{self._folder} has the predictions for {manifest.batches} batches, {rest}.", flush=True)
        return manifest

    def of_another_source(self, difference: str) -> ConfigError:
        return ConfigError(
            f"{self._folder} holds other predictions: {difference}. Choose another output, or replace them with "
            "overwrite=True."
        )

    def _check_shared(self) -> None:
        deadline = time.monotonic() + _PATIENCE
        while self._runtime.world.any_of([not self._sees_manifest()])[0]:
            if self._runtime.world.any_of([time.monotonic() > deadline])[0]:
                raise ConfigError(
                    f"Each rank writes its own predictions, and some nodes do not see rank 0's {self._folder}. Give "
                    "a folder on a file system that all nodes share, or the URL of one in a bucket."
                )
            time.sleep(0.5)

    def _sees_manifest(self) -> bool:
        if self._runtime.local_rank:
            return True
        seen = Manifest.read(self._folder)
        return seen is not None and seen.call_id == self.manifest.call_id

    def add(self, micro_batches: list[tuple[int, int, Any]]) -> None:
        """Take the index, rows and predictions of this rank's micro-batches of the next batch. Commit if due."""
        settings = self._settings
        if self._runtime.is_replica_leader:
            for index, rows, prediction in micro_batches:
                self._buffer.add(self._results, index, rows, prediction)
        seconds = 60 * settings.checkpoint_every_minutes if settings.checkpoint_every_minutes else self._seconds
        is_due = self._buffer.nbytes >= PART_BYTES or time.monotonic() - self._written_at >= seconds
        has_result, is_due, stops = self._runtime.world.any_of([bool(micro_batches), is_due, self.is_signalled])
        self._batches += 1
        self._results += has_result
        if is_due or stops or (settings.checkpoint_every and self._batches % settings.checkpoint_every == 0):
            self.commit()
        if stops:
            if self._runtime.rank == 0:
                words = "Stopped after %d batches, which are saved in %s. Make the same call to go on."
                log.warning(words, self._batches, self._folder)
            raise Interrupted

    def commit(self, is_complete: bool = False) -> None:
        """Write the batches so far as a part."""
        runtime, manifest = self._runtime, self.manifest
        if self._batches > manifest.batches:
            if runtime.is_replica_leader:
                self._buffer.write(self._folder, len(manifest.parts), runtime.data_rank)
            runtime.world.barrier()
            self._buffer = PartBuffer()
            manifest.parts.append({"batches": self._batches, "results": self._results, "ranks": runtime.data_size})
        manifest.is_complete = is_complete
        if runtime.rank == 0:
            manifest.write(self._folder)
        if is_complete:  # any rank may read the folder next
            runtime.world.barrier()
        self._written_at, self._seconds = time.monotonic(), min(2 * self._seconds, _MOST_SECONDS)


def _differing(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    names = [name for name in {**then, **now} if then.get(name) != now.get(name)]
    return [name for name in names if name != "weights" or "precision" not in names]  # which enters their hash


def _difference(name: str, then: dict[str, Any], now: dict[str, Any]) -> str:
    if name == "weights":
        return "the model had other weights"
    if name == "data":
        return "the loader gave other samples"
    return f"{name!r} was {then.get(name)} and is {now.get(name)}"
