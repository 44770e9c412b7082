"""ShuffleBuffer and FileStream, alone and with Hugging Face's streams, WebDataset and torchdata's workers."""

import collections
import functools
import itertools
import os

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import Scripted, also_in_full, each_family, warnings_heard
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import powertrain as pt
from powertrain.checkpoints.codec import decode, encode

LAST = "checkpoints/last"


def through_a_checkpoint(state):
    return decode(encode(state, lambda _, tensor: tensor.clone()), lambda tensor: tensor)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(0, 6), max_size=5), st.integers(1, 9), st.lists(st.integers(0, 8), max_size=5))
def test_any_stops_give_the_order_of_an_unbroken_pass(lengths, size, stops):
    def build():
        files = pt.FileStream(range(len(lengths)), lambda file: [(file, row) for row in range(lengths[file])])
        return pt.ShuffleBuffer(files, size)

    torch.manual_seed(0)
    unbroken = list(build())
    assert sorted(unbroken) == [(file, row) for file, length in enumerate(lengths) for row in range(length)]
    torch.manual_seed(0)
    stream, seen = build(), []
    for stop in [*stops, None]:
        seen += itertools.islice(iter(stream), stop)
        state, stream = through_a_checkpoint(stream.state_dict()), build()
        stream.load_state_dict(state)
    assert seen == unbroken
    assert (list(stream), sorted(stream)) == ([], sorted(unbroken))


def test_the_order_is_shuffled_and_follows_the_global_generator():
    stream = pt.ShuffleBuffer(pt.FileStream([50], range), 10)
    torch.manual_seed(0)
    first, second = list(stream), list(stream)
    assert list(range(50)) != first != second


def test_a_saved_sample_keeps_its_values_and_types():
    def sample(number):
        values = torch.arange(6.0).view(2, 3).T + number
        return {"x": values.bfloat16(), "array": values.numpy(), "rest": (b"\xff", [number, 0.5], None), "n": number}

    def build():
        return pt.ShuffleBuffer(pt.FileStream([3], lambda count: map(sample, range(count))), 3)

    stream, resumed = build(), build()
    next(iter(stream))
    resumed.load_state_dict(through_a_checkpoint(stream.state_dict()))
    rest = list(resumed)
    assert len(rest) == 2
    for found in rest:
        expected = sample(found["n"])
        assert found.pop("rest") == expected.pop("rest") and type(found["array"]) is np.ndarray
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("sample", [object(), {"y": np.float32(1)}, collections.namedtuple("Pair", "x y")(1, 2)])
def test_a_sample_that_cannot_be_saved_is_refused(sample):
    stream = pt.ShuffleBuffer(pt.FileStream([3], lambda count: [sample] * count), 2)
    next(iter(stream))
    with pytest.raises(pt.ConfigError, match="collate_fn"):
        stream.state_dict()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pt.ShuffleBuffer(range(3), 2), "no state_dict"),
        (lambda: pt.ShuffleBuffer(pt.FileStream([], range), 0), "at least 1"),
        (lambda: pt.FileStream("a-{0..9}.tar", range), "list of files"),
        (lambda: pt.FileStream([], None), "read_file must be"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(pt.ConfigError, match=message):
        make()


def test_files_may_move_but_not_change_their_order():
    def resumed(*files):
        stream = pt.FileStream(files, lambda file: file[-1] * 2)
        stream.load_state_dict(state)
        return list(stream)

    stream = pt.FileStream(["old/a", "old/b"], lambda file: file[-1] * 2)
    assert list(itertools.islice(stream, 3)) == list("aab")
    state = stream.state_dict()
    assert resumed("new/a", "new/b", "new/c") == list("bcc")
    with pytest.raises(pt.CheckpointError, match="stopped in b, and now has old/a"):
        resumed("old/b", "old/a")


class Recording(Scripted):
    def on_experiment_start(self, runner):
        self.seen = collections.defaultdict(list)

    def handle_batch(self, batch):
        if not self.is_padding:
            self.seen[self.step].append((self.engine.micro_batch.index, batch.tolist()))
        return self.model(batch.float().mean().view(1)).sum()


def batches_seen(engine, stream, **settings):
    """The rows of each global batch, in order."""
    runner, model = Recording(None, engine=engine, self_check=False), nn.Linear(1, 1)
    runner.train(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.0), loaders={"train": stream}, **settings)
    by_rank = runner.engine.gather_objects(dict(runner.seen))
    steps = sorted(set().union(*by_rank))
    parts = [sorted(part for seen in by_rank for part in seen.get(step, ())) for step in steps]
    return [[row for _, rows in step for row in rows] for step in parts]


def note_in(log, value):
    """Also from a loader's worker."""
    with open(log, "a") as file:
        file.write(f"{value}\n")


def noted(log):
    values = list(map(int, log.read_text().split())) if log.exists() else []
    log.unlink(missing_ok=True)
    return values


def documents(log, files):
    for file in files:
        for number in range(100 * file, 100 * file + 5 + file % 4):
            note_in(log, number)
            yield {"tokens": [number] * (1 + number % 3)}


def pack(rows):
    tokens = [*itertools.chain(*rows["tokens"])]
    tokens += [-1] * (-len(tokens) % 3)
    return {"tokens": [tokens[first : first + 3] for first in range(0, len(tokens), 3)]}


def mixed_and_packed(folder, index, num_shards):
    import datasets

    sources = [
        datasets.IterableDataset.from_generator(documents, gen_kwargs={"log": folder / "log", "files": list(files)})
        for files in (range(12), range(12, 24))
    ]
    sources = [source.shard(num_shards, index) for source in sources]
    features = datasets.Features({"tokens": datasets.List(datasets.Value("int64"))})
    mixed = datasets.interleave_datasets(
        [source.cast(features) for source in sources],
        [0.6, 0.4],
        seed=index,
        stopping_strategy="all_exhausted_without_replacement",
    )
    return mixed.map(pack, batched=True, batch_size=4)


def hugging_face_shard(folder, workers, index, num_shards, shuffle=True):
    from torchdata.stateful_dataloader import StatefulDataLoader

    rows = mixed_and_packed(folder, index, num_shards)
    return StatefulDataLoader(
        pt.ShuffleBuffer(rows, 5) if shuffle else rows,
        3,
        num_workers=workers,
        collate_fn=lambda rows: torch.tensor([row["tokens"] for row in rows]),
    )


def write_tar_files(folder):
    import webdataset

    for file in range(12):
        draft = folder / f"draft-{os.getpid()}"
        with webdataset.TarWriter(str(draft)) as writer:
            for number in range(100 * file, 100 * file + 9 + file % 4):
                writer.write({"__key__": str(number), "cls": number})
        draft.replace(folder / f"{file:02}.tar")


def webdataset_shard(folder, workers, index, num_shards):
    import webdataset
    from torchdata.stateful_dataloader import StatefulDataLoader

    def read_file(path):
        for sample in webdataset.tarfile_samples([{"url": str(path)}]):
            note_in(folder / "log", sample["__key__"])
            yield sample

    decode = webdataset.autodecode.Decoder([])
    files = pt.FileStream(sorted(folder.glob("*.tar"))[index::num_shards], read_file)
    return StatefulDataLoader(
        pt.ShuffleBuffer(files, 5),
        3,
        num_workers=workers,
        collate_fn=lambda samples: torch.tensor([[decode(sample)["cls"]] for sample in samples]),
    )


SHARDS = {"hugging face": hugging_face_shard, "webdataset": webdataset_shard}
SAMPLES = {
    "hugging face": [n for f in range(24) for n in range(100 * f, 100 * f + 5 + f % 4) for _ in range(1 + n % 3)],
    "webdataset": [n for f in range(12) for n in range(100 * f, 100 * f + 9 + f % 4)],
}


def stream_of(kind, folder, workers, **options):
    write_tar_files(folder)
    return pt.ShardedStream(functools.partial(SHARDS[kind], folder, workers, **options), 3)


def values_in(batches):
    return sorted(value for batch in batches for row in batch for value in row if value >= 0)


@pytest.mark.library
@also_in_full(pytest.mark.engines("ddp:2", "ddp:3", "fsdp:2"), "ddp:2")
@pytest.mark.parametrize("kind", SHARDS)
def test_a_shuffled_stream_with_workers_goes_on_with_another_process_count(engine, kind, folder):
    own = folder / str(engine.rank)
    own.mkdir()
    stream, alone = stream_of(kind, own, workers=2), pt.get_engine("cpu")
    before = batches_seen(engine, stream, max_steps=11, logdir=folder / "run")
    read = engine.gather_objects(set(noted(own / "log")))
    assert sum(map(len, read)) == len(set().union(*read))
    if engine.rank:
        return
    with warnings_heard() as heard:
        after = batches_seen(alone, stream, resume=folder / "run" / LAST)
    assert not heard
    read_again = noted(own / "log")
    assert before + after == batches_seen(alone, stream)
    assert values_in(before + after) == SAMPLES[kind]
    assert values_in(before[:1]) != sorted(SAMPLES[kind])[: len(values_in(before[:1]))]
    # At most the files that were open are read again: each worker has finished its first of two.
    assert len({number // 100 for number in read_again}) < len({number // 100 for number in SAMPLES[kind]})


@pytest.mark.library
@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "workers", "options"),
    [
        *((kind, workers, {}) for kind in SHARDS for workers in (0, 2)),
        ("hugging face", 2, {"shuffle": False}),
    ],
)
def test_a_run_that_is_stopped_again_and_again_loses_no_sample(kind, workers, options, folder):
    stream = stream_of(kind, folder, workers, **options)
    unbroken = batches_seen("cpu", stream, num_epochs=2)
    assert values_in(unbroken) == sorted(SAMPLES[kind] * 2)
    seen, epoch = [], len(unbroken) // 2
    with warnings_heard() as heard:
        for stop in (1, 2, 3, 4, 9, *range(epoch - 3, epoch + 3)):
            seen += batches_seen("cpu", stream, max_steps=stop, logdir=folder / "run", resume="auto")
    assert seen == unbroken[: len(seen)] and len(seen) == stop
    assert not heard


class Packing(IterableDataset):
    """Passes on a state that loses samples."""

    def __init__(self, documents):
        self.documents = documents
        self.state_dict, self.load_state_dict = documents.state_dict, documents.load_state_dict

    def __iter__(self):
        return (torch.tensor([document["x"]]) for document in self.documents)


@pytest.mark.library
@pytest.mark.parametrize(
    ("kind", "reason"),
    [("shuffle", "Use pt.ShuffleBuffer"), ("no state", "no state_dict"), ("workers", "StatefulDataLoader")],
)
def test_a_state_that_cannot_be_trusted_is_replayed(kind, reason, folder):
    import datasets
    from torchdata.stateful_dataloader import StatefulDataLoader

    class Stateless(IterableDataset):
        def __iter__(self):
            return iter(torch.rand(12, 1))

    def open_shard(index, num_shards):
        rows = datasets.Dataset.from_dict({"x": list(range(12))}).to_iterable_dataset()
        if kind == "workers":
            return DataLoader(Packing(rows), 3, num_workers=1)
        return StatefulDataLoader(Packing(rows.shuffle(seed=0, buffer_size=4)) if kind == "shuffle" else Stateless(), 3)

    stream = pt.ShardedStream(open_shard, 1)
    with warnings_heard() as heard:
        seen = batches_seen("cpu", stream, max_steps=2, logdir=folder) + batches_seen(
            "cpu", stream, resume=folder / LAST
        )
    assert seen == batches_seen("cpu", stream)
    assert len(heard) == 1 and reason in heard[0]


@pytest.mark.once
def test_an_ordinary_stream_that_passes_on_a_lossy_state_is_pointed_out(folder):
    import datasets

    def loader():
        rows = datasets.Dataset.from_dict({"x": list(range(24))}).to_iterable_dataset()
        return DataLoader(Packing(rows.shuffle(seed=0, buffer_size=4)), 3)

    batches_seen("cpu", loader(), max_steps=1, logdir=folder)
    with warnings_heard() as heard:
        batches_seen("cpu", loader(), resume=folder / LAST)
    assert len(heard) == 1 and "may lose samples" in heard[0]


@pytest.mark.library
def test_another_number_of_workers_is_refused(folder):
    batches_seen("cpu", stream_of("webdataset", folder, 0), max_steps=2, logdir=folder / "run")
    with pytest.raises(pt.CheckpointError, match="0 workers then, and has 1 now"):
        batches_seen("cpu", stream_of("webdataset", folder, 1), resume=folder / "run" / LAST)


@pytest.mark.library
@pytest.mark.parametrize("stop", [2, 5])
def test_a_shard_over_a_map_style_dataset_resumes(stop, folder):
    from torchdata.stateful_dataloader import StatefulDataLoader

    stream = pt.ShardedStream(lambda i, n: StatefulDataLoader(torch.arange(22)[i::n, None], 3, shuffle=True), 2)
    seen = batches_seen("cpu", stream, max_steps=stop, logdir=folder)
    seen += batches_seen("cpu", stream, num_epochs=2, resume=folder / LAST)
    assert seen == batches_seen("cpu", stream, num_epochs=2)
    assert seen[:4] != seen[4:]


@also_in_full(each_family, "de")
@pytest.mark.parametrize("stop", [2, 4, 6])
def test_an_ordinary_stream_resumes_from_a_shuffle_buffer(engine, stop, folder):
    def loader():
        return DataLoader(pt.ShuffleBuffer(pt.FileStream([7, 9], lambda count: torch.arange(count)[:, None]), 5), 4)

    seen = batches_seen(engine, loader(), max_steps=stop, logdir=folder)
    seen += batches_seen(engine, loader(), num_epochs=2, resume=folder / LAST)
    assert seen == batches_seen(engine, loader(), num_epochs=2)
