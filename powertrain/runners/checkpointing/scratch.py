"""Keeps sharded tensors in a hidden checkpoint, from which any rank can read them alone once the run is over."""

from __future__ import annotations

import contextlib
import logging
import tempfile
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from powertrain.checkpoints.codec import Deferred
from powertrain.checkpoints.quantized import inner_tensors
from powertrain.checkpoints.stored import StoredTensor
from powertrain.checkpoints.tensor_files import DTYPES
from powertrain.checkpoints.writer import CheckpointWriter, WriteOptions, write_checkpoint
from powertrain.distributed.launcher.pickling import is_dense
from powertrain.errors import CheckpointError
from powertrain.paths.folders import is_remote
from powertrain.runners.checkpointing import scratch_files
from powertrain.runners.checkpointing.run_folder import RunFolder
from powertrain.runners.checkpointing.scratch_files import ScratchFiles

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner

log = logging.getLogger("powertrain")
_IN_MEMORY = Path("/dev/shm")

Keys = tuple[Hashable, ...]


class _Place(NamedTuple):
    parent: Path
    is_in_logdir: bool


def _is_storable(value: Any) -> bool:
    """Sparse and quantized tensors are not sharded, and stay as they are."""
    if not isinstance(value, torch.Tensor):
        return isinstance(value, Deferred)
    return is_dense(value) and not value.is_meta and not inner_tensors(value) and value.dtype in DTYPES.values()


def _mapped(value: Any, change: Callable[[Any, Keys], Any], keys: Keys = ()) -> Any:
    """``change`` gets each leaf, and the keys that lead to it."""
    if isinstance(value, dict) and all(isinstance(key, (str, int)) for key in value):
        return {key: _mapped(item, change, (*keys, key)) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, change, (*keys, index)) for index, item in enumerate(value))
    return change(value, keys)


def keep_in_files(runner: Runner, state: Mapping[str, Any], is_like_last: bool = False) -> dict[str, Any] | None:
    """Have each rank write its shards of ``state``. Every rank calls this.

    Args:
        runner: It is running.
        state: It may hold any objects. Its plain tensors have to be the same on all ranks.
        is_like_last: It has the sections of ``export_state``. Files that the latest checkpoint has are only linked.

    Returns:
        ``state`` with a ``StoredTensor`` for each tensor and ``ShardedValue``. The files exist for as long as those
        do. None, on all ranks, if there is no room anywhere.
    """
    sections = dict(state) if is_like_last else {"tensors": dict(state)}
    tensors = _mapped(sections, lambda value, _: value if _is_storable(value) else None)
    files = _Writing(runner, {"model": {}, **tensors}, is_like_last).write()
    if files is None:
        return None
    stored: dict[int, StoredTensor] = {}  # tied weights stay one object

    def replace(value: Any, keys: Keys) -> Any:
        return stored.setdefault(id(value), files.tensor(keys, value)) if _is_storable(value) else value

    kept = _mapped(sections, replace)
    return kept if is_like_last else kept["tensors"]


class _Writing:
    """Tries one place after another. All ranks take the same path."""

    def __init__(self, runner: Runner, state: dict[str, Any], is_like_last: bool) -> None:
        self._runtime, self._world, self._state = runner.engine.runtime, runner.engine.runtime.world, state
        self._pid, training = runner._run_state.caller_pid, runner._run_state.training
        self._holds_lock = training is not None
        self._saver = training.saver if training and is_like_last else None
        logdir = None if runner._run_state.is_fast_dev_run else runner.logdir  # which is deleted before they are read
        self._checkpoints = None if logdir is None else RunFolder(logdir).last.parent.absolute()

    def write(self) -> ScratchFiles | None:
        own = (scratch_files.new_name(self._pid), self._places()) if self._world.rank == 0 else ("", [])
        name, places = self._world.broadcast(own)
        for place in places:
            if files := self._write_shards(place, name):
                return files
        return None if self._runtime.is_single_node else self._write_on_each_node(name)

    def _places(self) -> list[_Place]:
        temporary = []
        with contextlib.suppress(OSError):
            temporary.append(_Place(Path(tempfile.gettempdir()), False))
        logdir = [] if self._checkpoints is None else [_Place(self._checkpoints, True)]
        if not self._runtime.is_single_node:
            return logdir + temporary
        can_link = self._saver and self._checkpoints and scratch_files.keeps_open_files(self._checkpoints)
        in_memory = [_Place(_IN_MEMORY, False)] if _IN_MEMORY.is_dir() else []
        return (logdir + temporary if can_link else temporary + logdir) + in_memory

    def _write_shards(self, place: _Place, name: str) -> ScratchFiles | None:
        world, folder = self._world, place.parent / name
        writer, options = CheckpointWriter(world, lambda: world), WriteOptions(is_scratch=True)
        if place.is_in_logdir and self._saver:
            writer = self._saver.writer
            options = WriteOptions(self._saver.progress.step, shares_files=True, is_scratch=True)
        if world.rank == 0:
            scratch_files.remove_abandoned(place.parent, is_locked=place.is_in_logdir and self._holds_lock)
        checkpoint = folder if place.is_in_logdir else self._within_private(folder, world.rank == 0)
        with contextlib.suppress(CheckpointError):  # which all ranks raise
            if writer.is_shared(checkpoint.parent):
                writer.write(checkpoint, self._state, options)
                return self._hold(checkpoint, folder, self._runtime.is_single_node)
        if world.rank == 0:
            scratch_files.remove(folder)
        return None

    @staticmethod
    def _within_private(folder: Path, makes_it: bool) -> Path:
        """Other users can look into the temporary folder."""
        if makes_it:
            with contextlib.suppress(OSError):  # then the write fails too
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder / "state"

    def _write_on_each_node(self, name: str) -> ScratchFiles | None:
        """Without a folder that all nodes see, each node's first rank is sent the full tensors, one at a time."""
        if self._world.rank == 0:
            log.warning(
                "Note: The nodes share no folder, so each is sent the full weights and optimizer state, to keep them "
                "in its TMPDIR. To avoid that, put the logdir on a shared file system or in object storage."
            )
        is_writer, has_failed = self._runtime.local_rank == 0, False
        folder = Path(tempfile.gettempdir()) / name
        if is_writer:
            scratch_files.remove_abandoned(folder.parent, is_locked=False)
        checkpoint = self._within_private(folder, is_writer)
        try:
            write_checkpoint(checkpoint if is_writer else None, self._state, WriteOptions(is_scratch=True))
        except CheckpointError:
            has_failed = True
        if not self._world.on_any_rank(has_failed):
            with contextlib.suppress(CheckpointError):
                return self._hold(checkpoint, folder, is_on_this_node=True)
        if is_writer:
            scratch_files.remove(folder)
        return None

    def _hold(self, checkpoint: Path, folder: Path, is_on_this_node: bool) -> ScratchFiles:
        files = ScratchFiles(checkpoint, folder, self._pid)
        if is_on_this_node and not is_remote(folder):
            can_remove = self._runtime.local_rank != 0 or scratch_files.keeps_open_files(folder)
            if not self._world.on_any_rank(not can_remove) and self._succeeds_on_all_ranks(files.open):
                if self._runtime.local_rank == 0:
                    scratch_files.remove(folder)
                return files
        if not self._succeeds_on_all_ranks(files.mark):
            raise CheckpointError(f"Not all ranks can write to {folder}.")
        return files

    def _succeeds_on_all_ranks(self, action: Callable[[], None]) -> bool:
        has_failed = True
        with contextlib.suppress(OSError, CheckpointError):
            action()
            has_failed = False
        return not self._world.on_any_rank(has_failed)
