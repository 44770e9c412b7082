"""For `scale.py`: what stands in for the other ranks and for the disk, and how bytes are counted."""

from __future__ import annotations

import collections
import contextlib
import os
import pickle
import threading
import types
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from powertrain.checkpoints import contents, draft, plan, stored, tensor_files, writer
from powertrain.checkpoints.layout import MANIFEST
from powertrain.checkpoints.storage import LocalStorage
from powertrain.comparison.dry_run.fake_job import Collective
from powertrain.comparison.dry_run.fake_tensors import Allocation, FakeTensors
from powertrain.compat.patching import replaced
from powertrain.distributed.collectives import GroupCollectives
from powertrain.engines import replica_sync
from powertrain.runners.checkpointing import scratch_files, slices
from powertrain.runners.checks import replicas
from powertrain.sharding import lazy_init

_SMALL_BYTES = 2**12  # a chunk up to this size is really written: a counter, or some JSON


class UncountedWeights(FakeTensors):
    """Leaves out the full tensors that have addresses but no pages: `lazy_init`'s weights, and a resume's zeros."""

    _is_building = False

    @contextlib.contextmanager
    def leave_uncounted(self) -> Iterator[None]:
        self._is_building = True
        try:
            yield
        finally:
            self._is_building = False

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        zeros_like = slices._zeros_like

        def untouched_zeros(*args: Any) -> torch.Tensor:
            with self.leave_uncounted():
                self.add(zeros := zeros_like(*args), is_fake=True)
            return zeros

        with (
            replaced(slices, "_zeros_like", untouched_zeros),
            replaced(replica_sync, "clear_unread", self.leave_uncounted()(replica_sync.clear_unread)),
            # With these, lazy_init computes and compares the initial values, outside any dispatch mode.
            replaced(lazy_init, "_crc", lambda storage: 0),
            replaced(lazy_init, "_replayed", lambda entry: torch.UntypedStorage()),
            replaced(lazy_init, "_as_bytes", lambda storage: torch.empty(0)),
            super().active(),
        ):
            yield

    def _size_of(self, storage: torch.UntypedStorage, allocation: Allocation) -> int:
        if self._is_building:
            allocation.made_by = "without pages"
        return 0 if allocation.made_by == "without pages" else storage.nbytes()


class Meter:
    """Bytes by phase and figure. "holds" is the peak of all tensors, on the device and on the host."""

    def __init__(self, tensors: FakeTensors) -> None:
        self._tensors = tensors
        self.counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        self.phase = "before"
        self._threads: set[int] = set()  # those whose collectives are for the manifest

    @contextlib.contextmanager
    def for_manifest(self) -> Iterator[None]:
        self._threads.add(threading.get_ident())
        yield
        self._threads.remove(threading.get_ident())

    def enter(self, phase: str) -> None:
        counts = self.counts[self.phase]
        counts["holds"] = max(counts["holds"], self._tensors.peak)
        self._tensors.peak, self.phase = self._tensors.nbytes, phase

    def add(self, figure: str, nbytes: int, is_for_manifest: bool = False) -> None:
        suffix = ", for the manifest" if is_for_manifest or threading.get_ident() in self._threads else ""
        self.counts[self.phase][figure + suffix] += nbytes

    def add_collective(self, call: Collective) -> None:
        """As a ring moves it, with (W - 1) / W taken as 1. That is the bound which it approaches."""
        if call.size == 1 or call.kind == "barrier":
            return
        written, read = (sum(tensor.nbytes for tensor in tensors) for tensors in (call.outputs, call.inputs))
        sends, receives = {
            "all-reduce": (2 * written, 2 * written),
            "reduce-scatter": (read, read),
            "gather": (read, written),
            "scatter": (read, written),
        }.get(call.kind, (written, written))
        self.add("sends", sends)
        self.add("receives", receives)


class OtherRanks:
    """Answers one rank's collectives. Rank 0 runs first, and then any other.

    To rank 0, the others give what it gives itself, except for a checkpoint: their lists of shards come from their true
    offsets, and their reports and files from the plan that rank 0 has sent them. Another rank gets what rank 0 has
    really sent. Its own list and report have to be those that rank 0 was given for it.
    """

    def __init__(self, world_size: int, replicas: int) -> None:
        self.world_size, self.replicas = world_size, replicas
        self._sent: dict[str, collections.deque[Any]] = collections.defaultdict(collections.deque)  # by rank 0
        self._derived: collections.deque[list[Any]] = collections.deque()
        self._files: list[dict[str, list[plan.Item]]] = []

    @contextlib.contextmanager
    def answering(self, rank: int, meter: Meter, tensors: FakeTensors) -> Iterator[Callable[[Collective], None]]:
        """Yields the listener for `fake_job`."""
        gather, scatter = GroupCollectives.gather_object, GroupCollectives.scatter_object
        finish, exists, drafts = draft.Draft.finish, Path.exists, []

        def listener(call: Collective) -> None:
            meter.add_collective(call)
            if call.size == self.world_size and not any(map(tensors.is_fake, (*call.outputs, *call.inputs))):
                self._receive(call) if rank else self._record(call)

        def gather_object(world: GroupCollectives, value: Any) -> list[Any]:
            is_report = isinstance(value, draft._Report)
            if not is_report and not _is_holdings(value):
                return gather(world, value)
            if rank:
                derived, own = _outline(self._derived.popleft()[rank]), _outline(value)
                for name in {**derived, **own}:
                    assert derived.get(name) == own.get(name), f"{name} is {own.get(name)}, not {derived.get(name)}"
                values = [value]
            else:
                values = self._reports(value, drafts[-1].path) if is_report else self._holdings(value)
                self._derived.append(values)
            with meter.for_manifest():
                gather(world, max(values, key=lambda one: len(pickle.dumps(one))))  # torch pads all to the largest
            return [] if rank else values

        def scatter_object(world: GroupCollectives, values: Any) -> Any:
            self._files = list(values)
            with meter.for_manifest():
                return scatter(world, values)

        def finish_draft(own: draft.Draft, ranks: Any) -> None:
            drafts.append(own)
            finish(own, ranks)
            for path in own.path.glob("[ms]*.safetensors") if rank else ():  # rank 0 has committed its stand-ins
                path.replace(own.folder / path.name)

        with (
            replaced(replicas, "differing_copies", self._with_other_shards(replicas.differing_copies)),
            replaced(GroupCollectives, "gather_object", gather_object),
            replaced(GroupCollectives, "scatter_object", scatter_object),
            replaced(draft.Draft, "finish", finish_draft),
            # The file by which rank 0 has tested for a shared file system is gone when another rank runs.
            replaced(Path, "exists", lambda path, **how: path.name.startswith(".probe-") or exists(path, **how)),
        ):
            yield listener
        assert not rank or not any(self._sent.values()), "this rank has made fewer collectives than rank 0"

    def _with_other_shards(self, differing_copies: Callable[..., Any]) -> Callable[..., Any]:
        """Replicas compare their weights by a union of hashes, to which each shard's first rank adds one."""

        def compare(groups: Any, world: GroupCollectives) -> Any:
            if self.replicas == 1:
                return differing_copies(groups, world)
            is_same, first_of = world.is_same, world.first_of
            numbers = iter(range(self.world_size // self.replicas))

            def of_next_shard(own: Any) -> Any:
                number = next(numbers, None)
                return first_of(None if number is None else [(("shard", number), bytes(64))])

            with (
                replaced(world, "is_same", lambda value: is_same(None) and False),
                replaced(world, "first_of", of_next_shard),
            ):
                return differing_copies(groups, world)

        return compare

    def _record(self, call: Collective) -> None:
        kept = call.inputs if call.kind == "scatter" else call.outputs[:1]
        self._sent[call.group].append((call.kind, [tensor.clone() for tensor in kept]))

    def _receive(self, call: Collective) -> None:
        kind, sent = self._sent[call.group].popleft()
        assert kind == call.kind, f"rank 0 has made a {kind} where this rank makes a {call.kind}"
        if kind in ("gather", "barrier"):
            return
        output, source = call.outputs[0], sent[call.rank if kind == "scatter" else 0]
        if call.op == dist.ReduceOp.MAX:
            source = torch.maximum(output, source)
        if kind == "all-gather" and len(call.outputs) > 1:  # rank 0's part, which may have less padding
            output.zero_().view(-1)[: source.numel()] = source.view(-1)
        else:
            output.copy_(source)

    def _holdings(self, of_rank_0: dict[str, plan.Holding]) -> list[dict[str, plan.Holding]]:
        """FSDP splits rows as `torch.chunk` does, over the ranks of a replica."""
        shards = self.world_size // self.replicas

        def of_shard(number: int) -> dict[str, plan.Holding]:
            found = {}
            for name, held in of_rank_0.items():
                if held.places != (held.whole,):
                    rows = held.places[0][1][0]
                    own_rows = min(rows, held.shape[0] - number * rows)
                    place = (number * rows, *held.whole[0][1:]), (own_rows, *held.shape[1:])
                    found[name] = held._replace(places=(place,) if own_rows > 0 else ())
                elif held.shape:  # a counter is rank 0's alone
                    found[name] = held
            return found

        by_shard = [of_shard(number) for number in range(shards)]
        return [of_rank_0, *(by_shard[rank % shards] for rank in range(1, self.world_size))]

    def _reports(self, of_rank_0: Any, folder: Path) -> list[Any]:
        """This also puts the other ranks' files into the folder."""
        reports = [of_rank_0]
        for rank, files in list(enumerate(self._files))[1:]:
            entries, own = {}, f"rank-{rank:05d}"
            for name, items in files.items():
                layout = tensor_files.FileLayout(item.spec for item in items)
                check = tensor_files.FileCheck(None, {})
                check._size = len(layout.header) + layout.data_bytes
                check._checksums = [0] * -(-check._size // tensor_files.BLOCK_BYTES)
                entries[name] = check.entry()
                with (folder / name).open("wb") as file:
                    file.write(layout.header)
                    file.truncate(check._size)
            for name, entry in of_rank_0.files.items():
                if name.startswith("rank-00000"):
                    entries[name.replace("rank-00000", own)] = entry
                    os.link(folder / name, folder / name.replace("rank-00000", own))
            dict_entries = {
                name: {
                    str(rank): {**one, "file": one["file"].replace("rank-00000", own)} for one in references.values()
                }
                for name, references in of_rank_0.dict_entries.items()
            }
            reports.append(of_rank_0._replace(files=entries, dict_entries=dict_entries))
        return reports


def _is_holdings(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(next(iter(value.values()), None), plan.Holding)


def _outline(value: Any) -> Any:
    """A rank's own small state is as large as rank 0's, but for the digits of its number."""
    if _is_holdings(value):
        return value
    return {name: None if name.startswith("rank-") else entry for name, entry in value.files.items()}


class FakeDisk:
    """A checkpoint's files have their true sizes and headers, and holes for the large tensors. No checksum is taken."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter

    def _write(self, path: Path, chunks: Iterable[Any]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            for chunk in chunks:
                if isinstance(chunk, bytes) or len(chunk) <= _SMALL_BYTES or path.name.startswith("rank-"):
                    file.write(chunk)
                else:
                    file.seek(len(chunk), os.SEEK_CUR)
            self._meter.add("writes", file.truncate(), path.name == MANIFEST)

    def _read_into(self, path: Path, start: int, buffer: memoryview) -> None:
        self._meter.add("reads", len(buffer))
        with path.open("rb", buffering=0) as file, contextlib.suppress(OSError):  # only a hole is left
            if file.seek(start, os.SEEK_DATA) < start + len(buffer):
                os.preadv(file.fileno(), [buffer], start)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        read_bytes, mapped = Path.read_bytes, stored.StoredTensor.mapped

        def counted_read(path: Path) -> bytes:
            self._meter.add("reads", len(data := read_bytes(path)), path.name == MANIFEST)
            return data

        def counted_mapping(tensor: stored.StoredTensor, mappings: Any) -> torch.Tensor:
            self._meter.add("reads", tensor.nbytes)
            return mapped(tensor, mappings)

        no_checksums = types.SimpleNamespace(**{**vars(zlib), "crc32": lambda *_: 0})
        with (
            replaced(LocalStorage, "write", self._write),
            replaced(LocalStorage, "read_into", self._read_into),
            replaced(LocalStorage, "sync", lambda *_: None),
            replaced(Path, "read_bytes", counted_read),
            replaced(stored.StoredTensor, "mapped", counted_mapping),
            replaced(stored, "zlib", no_checksums),
            replaced(tensor_files, "zlib", no_checksums),
            replaced(tensor_files, "_is_finite", lambda *_: True),
            replaced(writer, "are_same", lambda one, other: one.layout.header == other.layout.header),  # within a step
            replaced(scratch_files, "remove", lambda folder: None),  # another rank has yet to run
            replaced(contents.Contents, "is_mostly_on_host", False),  # so a save makes its copy, as from a GPU
            replaced(tensor_files.HostCopy, "touch", lambda copy: copy),
        ):
            yield
