"""One checkpoint while it is being written: each rank's files, and then the manifest, with which rank 0 commits it."""

from __future__ import annotations

import collections
import dataclasses
import json
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from powertrain.checkpoints.layout import FORMAT, MANIFEST_BYTES, MAX_FILES, VERSION, manifest_checksum
from powertrain.checkpoints.metric_history import Segment, write_segments
from powertrain.checkpoints.shards import Ranks
from powertrain.checkpoints.storage import storage_for
from powertrain.checkpoints.tensor_files import FileCheck, FileData, HostCopy, WrittenData, file_bytes
from powertrain.errors import CheckpointError
from powertrain.paths.remote_path import in_threads

log = logging.getLogger("powertrain")
_UPLOADS_AT_ONCE = 4  # each buffers a part


@dataclasses.dataclass(frozen=True)
class WriteOptions:
    """How a checkpoint is to be written.

    Attributes:
        step: The run's.
        shares_files: Checkpoints of one step and one parent folder that have this share their unchanged files.
        must_be_finite: The names of weights. If one is not finite, that is logged, and nothing is replaced.
        rank_specific: The names of the model's entries that differ between ranks.
        older_folders: In a series, the names that the earlier checkpoints move on to.
        in_background: Return as soon as the state may change again.
        is_memory_short: Keep no copy of what is on the host already, if it can go straight to a local file.
        is_scratch: It is of no use after a crash, so its tensors need not be synced to the disk.
        is_provisional: The next of its series replaces it.
        history: The metrics of earlier epochs.
        neighbours: Checkpoints that may have the files of that history.
        after_commit: Called on rank 0.
    """

    step: int = 0
    shares_files: bool = False
    must_be_finite: Collection[str] = ()
    rank_specific: tuple[str, ...] = ()
    older_folders: Sequence[Path] | None = None
    in_background: bool = False
    is_memory_short: bool = False
    is_scratch: bool = False
    is_provisional: bool = False
    history: tuple[Segment, ...] = ()
    neighbours: Sequence[Path] = ()
    after_commit: Callable[[], None] | None = None


@dataclasses.dataclass(eq=False)
class DraftFile:
    """A file that this rank writes.

    Attributes:
        path: Where it is, once it has been written.
        entry: For the manifest, once it has been checked.
        version: Of the file in its storage, once it is complete.
        is_committed: Its checkpoint has been, so the next may share it.
        same_as: A file of the previous checkpoint that has the same bytes.
    """

    name: str
    data: FileData
    same_as: DraftFile | None = None
    path: Path | None = None
    entry: dict[str, Any] | None = None
    version: Any = None
    is_committed: bool = False
    nonfinite: Sequence[str] = ()


class _Report(NamedTuple):
    """What a rank tells rank 0 once its files are safe."""

    files: dict[str, Any]
    dict_entries: dict[str, dict[str, Any]]
    nonfinite: list[str]
    failure: str | None


class Draft:
    """Every rank adds its files in the training's thread, and then calls ``finish``, in any thread.

    Attributes:
        state: On rank 0, the manifest's section of that name.
        references: The dicts within it that refer to tensors, by name.
        dict_entries: The references to this rank's entries of each ``ShardedDict``, by name and key.
    """

    def __init__(self, folder: Path, save_id: str, options: WriteOptions) -> None:
        self.folder, self.options = folder, options
        self.storage = storage_for(folder)
        self.path = self.storage.draft(folder, save_id)
        self.files: dict[str, DraftFile] = {}
        self.state: dict[str, Any] = {}
        self.references: Mapping[str, dict[str, Any]] = {}
        self.dict_entries: dict[str, dict[str, Any]] = {}
        self._failure: str | None = None

    def add(self, file: DraftFile) -> None:
        """A file whose data is no copy is written at once."""
        self.files[file.name] = file
        if not isinstance(file.data, HostCopy):
            self._attempt(lambda: self._write(file, reads_back=self.storage.is_local))
            file.data = WrittenData(file.data.layout, self.storage, file.path or self.path)

    def _attempt(self, action: Callable[[], None]) -> None:
        """The other ranks are waiting for this one's report, so an error goes into that."""
        if self._failure is None:
            try:
                action()
            except CheckpointError as error:
                self._failure = str(error)
            except Exception as error:
                cause = error if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
                self._failure = (
                    f"Cannot write the checkpoint {self.folder}: {cause}. An earlier checkpoint there is unharmed."
                )

    def _write(self, file: DraftFile, reads_back: bool = False) -> None:
        """With ``reads_back``, the checksums are left for later, when training has gone on."""
        target, earlier, file.same_as = self.path / file.name, file.same_as, None
        if earlier is not None and earlier.path is not None and earlier.is_committed:
            file.path = self.storage.reuse(earlier.path, earlier.version, target)
            if file.path is not None:
                file.entry, file.nonfinite = earlier.entry, earlier.nonfinite
                return
        if reads_back:
            self.storage.write(target, file_bytes(file.data))
        else:
            self._check(file, lambda chunks: self.storage.write(target, chunks))
        file.path = target

    def _check(self, file: DraftFile, consume: Callable[[Any], Any]) -> None:
        keys = [spec.key for spec in file.data.layout.specs] if file.name.startswith("model-") else []
        names = {key: key if key in self.options.must_be_finite else key.rpartition("@")[0] for key in keys}
        check = FileCheck(file.data, {key: name for key, name in names.items() if name in self.options.must_be_finite})
        consume(check)
        file.entry, file.nonfinite = check.entry(), check.nonfinite

    def _complete_files(self) -> None:
        if not self.storage.is_local:  # one connection is far slower than the network
            in_threads(self._write, [file for file in self.files.values() if file.path is None], _UPLOADS_AT_ONCE)
        for file in self.files.values():
            if file.path is None:
                self._write(file)
            if file.entry is None:
                self._check(file, lambda chunks: collections.deque(chunks, maxlen=0))
            if not self.options.is_scratch:
                self.storage.sync(file.path or self.path)
            # Before the commit: NFS may go on showing another file under the new name.
            file.version = self.storage.version_of(file.path or self.path)

    def _entry_of(self, file: DraftFile) -> dict[str, Any]:
        folder = self.storage.folder_of(file.path or self.path, self.folder)
        return {**(file.entry or {}), **({} if folder is None else {"folder": folder})}

    def finish(self, ranks: Ranks) -> None:
        """Complete this rank's files, and wait for rank 0 to commit. Any rank's failure is raised on all."""
        is_committed = False
        try:
            if ranks.rank == 0:
                self._attempt(lambda: self.storage.begin(self.path, self.folder))
            self._attempt(self._complete_files)
            entries = {} if self._failure else {name: self._entry_of(file) for name, file in self.files.items()}
            nonfinite = [name for file in self.files.values() for name in file.nonfinite]
            reports = ranks.gather_object(_Report(entries, self.dict_entries, nonfinite, self._failure))
            if ranks.rank == 0:
                is_committed = self._commit_if_sound(reports)
            is_committed, failure = ranks.broadcast_object((is_committed, self._failure))
        finally:
            self.state, self.references = {}, {}
            if ranks.rank == 0 and not is_committed:
                self.storage.discard(self.path)
        if failure:
            raise CheckpointError(failure)
        if is_committed:
            self._follow_files()

    def _commit_if_sound(self, reports: list[_Report]) -> bool:
        self._failure = next((report.failure for report in reports if report.failure), None)
        if self._failure:
            return False
        if nonfinite := [name for report in reports for name in report.nonfinite]:
            first = min(nonfinite, key=[name.partition("/")[2] for name in self.references].index)
            log.warning("%s is not written at step %d: %s is not finite.", self.folder, self.options.step, first)
            return False
        self._attempt(lambda: self._commit(reports))
        return self._failure is None

    def _commit(self, reports: list[_Report]) -> None:
        options, files = self.options, {}
        for report in reversed(reports):
            files.update(report.files)
            for name, entries in report.dict_entries.items():
                self.references[name].update(entries)
        if options.history:
            self.state["history"] = write_segments(
                self.storage, self.path, self.folder, options.history, options.neighbours
            )
        manifest = _manifest(dict(sorted(files.items())), self.state, options)
        self.storage.commit(self.path, manifest, self.folder, options.older_folders or ())
        if options.after_commit:
            options.after_commit()

    def _follow_files(self) -> None:
        """Note where they are, for the next checkpoint of this step."""
        for file in self.files.values():
            file.path = self.storage.after_commit(file.path or self.path, self.folder)
            if isinstance(file.data, WrittenData):
                file.data.path = file.path
            file.is_committed = True


def _manifest(files: dict[str, Any], state: dict[str, Any], options: WriteOptions) -> bytes:
    content = {"files": files, "state": state}
    head = {"format": FORMAT, "version": VERSION, "in_series": options.older_folders is not None}
    manifest = {**head, "provisional": options.is_provisional, "crc32": manifest_checksum(content), **content}
    text = json.dumps(manifest, allow_nan=False)
    if len(text) > MANIFEST_BYTES or len(files) > MAX_FILES:
        largest = max(state, key=lambda section: len(json.dumps(state[section])))
        raise CheckpointError(
            f"A checkpoint has at most {MAX_FILES:,} files and a manifest of {MANIFEST_BYTES >> 20} MiB. This one has "
            f"{len(files):,} and {len(text) >> 20} MiB, most of it in {largest!r}. Keep long lists as tensors."
        )
    return text.encode()
