"""Any part of a tensor comes back from a checkpoint, however ranks had split it. The ranks here are threads."""

import itertools
import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import powertrain as pt
from powertrain.checkpoints import background, stored, tensor_files
from powertrain.checkpoints.reader import Checkpoint
from powertrain.checkpoints.shards import Shard, ShardedDict, ShardedValue
from powertrain.checkpoints.storage import LocalStorage
from powertrain.checkpoints.writer import CheckpointWriter


class ThreadRank:
    def __init__(self, rank, posts, barrier):
        self.rank, self.size, self.posts, self.barrier = rank, len(posts), posts, barrier

    def all_gather(self, value):
        self.posts[self.rank] = value
        self.barrier.wait()
        values = list(self.posts)
        self.barrier.wait()
        return values

    def any_of(self, flags):
        return [any(column) for column in zip(*self.all_gather(flags))]

    def gather_object(self, value):
        values = self.all_gather(value)
        return [] if self.rank else values

    def scatter_object(self, values):
        return self.all_gather(values)[0][self.rank]

    def broadcast_object(self, value, source=0):
        return self.all_gather(value)[source]


def save_together(folder, states):
    posts, barrier = [None] * len(states), threading.Barrier(len(states), timeout=30)

    def save(rank):
        ranks = ThreadRank(rank, posts, barrier)
        CheckpointWriter(ranks, lambda: ranks).write(folder, states[rank])

    # A process has one write at a time, and this one stands for several.
    with mock.patch.object(background, "_under_way", list), ThreadPoolExecutor(len(states)) as pool:
        list(pool.map(save, range(len(states))))


def sharded(full, shards):
    return ShardedValue(lambda: pytest.fail("It was all-gathered."), tuple(full.shape), full.dtype, lambda: shards)


@st.composite
def splits(draw, full):
    """Shards that cover a tensor: a grid of boxes, or ranges of its elements."""
    shape = tuple(full.shape) if draw(st.booleans()) else (full.numel(),)
    edges = [sorted({0, size, *draw(st.lists(st.integers(0, size), max_size=2))}) for size in shape]
    return [
        Shard(full.view(shape)[tuple(slice(*span) for span in box)], tuple(start for start, _ in box), shape)
        for box in itertools.product(*map(itertools.pairwise, edges))
    ]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    shape=st.lists(st.integers(0, 5), max_size=4),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.int8, torch.complex128]),
    data=st.data(),
)
def test_any_split_is_read_as_any_other(tmp_path_factory, shape, dtype, data):
    folder = tmp_path_factory.mktemp("slices") / "c"
    full = torch.randperm(math.prod(shape)).view(shape).to(dtype)
    saved = data.draw(splits(full))
    holders = [data.draw(st.sets(st.integers(0, 2), min_size=1)) for _ in saved]
    by_rank = [[shard for shard, ranks in zip(saved, holders) if rank in ranks] for rank in range(3)]
    with mock.patch.object(tensor_files, "BLOCK_BYTES", 64), mock.patch.object(stored, "_READ_BYTES", 48):
        save_together(folder, [{"model": {"w": sharded(full, shards)}} for shards in by_rank])
        for wanted in data.draw(splits(full)):
            values = torch.full(wanted.tensor.shape, -1, dtype=dtype)
            Checkpoint(folder).stored("model")["w"].read_into(Shard(values, wanted.offsets, wanted.global_shape))
            assert torch.equal(values, wanted.tensor)
    assert torch.equal(pt.load_weights(folder)["w"], full)
    assert sum(tensor.nbytes for file in folder.glob("model-*") for tensor in load_file(file).values()) == full.nbytes


def test_only_the_blocks_that_are_read_are_checked(tmp_path, monkeypatch):
    full = torch.randn(64, 2**14)  # 16 blocks
    save_together(tmp_path / "c", [{"model": {"w": full}}])
    file = tmp_path / "c/model-00000.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\x7f")
    counts, read_into = [], LocalStorage.read_into
    monkeypatch.setattr(LocalStorage, "read_into", lambda *args: counts.append(len(args[3])) or read_into(*args))
    weight, rows = Checkpoint(tmp_path / "c").stored("model")["w"], torch.empty(16, 2**14)
    assert not counts
    weight.read_into(Shard(rows, (16, 0), (64, 2**14)))
    assert torch.equal(rows, full[16:32])
    assert sum(counts) < rows.nbytes + 3 * tensor_files.BLOCK_BYTES
    with pytest.raises(pt.CheckpointError, match=r"model-00000\.safetensors does not match its checksum"):
        weight.read_into(Shard(rows, (48, 0), (64, 2**14)))


def test_a_rank_looks_only_at_the_files_that_it_reads(tmp_path):
    full, row = torch.arange(6.0).view(3, 2), torch.empty(1, 2)
    shards = [Shard(full[rank : rank + 1], (rank, 0), (3, 2)) for rank in range(3)]
    save_together(tmp_path / "c", [{"model": {"w": sharded(full, [shard])}} for shard in shards])
    (tmp_path / "c/model-00002.safetensors").unlink()
    weight = Checkpoint(tmp_path / "c", lazily=True).stored("model")["w"]
    weight.read_into(Shard(row, (1, 0), (3, 2)))
    assert row.tolist() == [[2, 3]]
    with pytest.raises(pt.CheckpointError, match=r"model-00002\.safetensors is missing"):
        weight.read()


@pytest.mark.parametrize("starts", [(0,), (0, 1, 2)])
def test_shards_with_a_gap_or_an_overlap_are_refused(tmp_path, starts):
    full = torch.ones(4)
    states = [{"model": {"w": sharded(full, [Shard(full[start : start + 2], (start,), (4,))])}} for start in starts]
    with pytest.raises(pt.CheckpointError, match=f"model/w: the ranks' shards have {2 * len(starts)} elements"):
        save_together(tmp_path / "c", states)
    assert not any(tmp_path.iterdir())


def test_each_rank_writes_its_entries_of_a_sharded_dict_outside_the_manifest(tmp_path):
    entries = [{"a": {"buffer": ["long text"] * 3, "rows": torch.arange(3)}}, {}, {"b": (1, None), "c": None}]
    save_together(tmp_path / "c", [{"model": {}, "data": {"shards": ShardedDict(own)}} for own in entries])
    manifest = (tmp_path / "c/manifest.json").read_text()
    assert "long text" not in manifest
    assert list(json.loads(manifest)["files"]) == ["rank-00000-00000.safetensors", "rank-00002-00000.safetensors"]
    assert repr(sorted(Checkpoint(tmp_path / "c").read("data")["shards"].items())) == repr(
        sorted((entries[0] | entries[2]).items())
    )


def test_every_type_of_tensor_comes_back_and_opens_with_safetensors(tmp_path):
    bits = torch.arange(32, dtype=torch.uint8).view(2, 16) % 2
    weights = {name: bits.clone().view(dtype) for name, dtype in tensor_files.DTYPES.items()}
    save_together(tmp_path / "c", [{"model": weights}])
    for found in (pt.load_weights(tmp_path / "c"), load_file(tmp_path / "c/model-00000.safetensors")):
        assert {name: tensor.dtype for name, tensor in found.items()} == tensor_files.DTYPES
        assert all(torch.equal(tensor.view(torch.uint8), bits) for tensor in found.values())
