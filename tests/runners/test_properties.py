import itertools
import math
import tempfile

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from jobs import also_in_full, assert_same, classify, everywhere, mlp, plain_loop, points, train
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain.compute.batch_splitting import count_samples, join_batches, split_batch
from powertrain.runners.data.assignment import assign_micro_batches, micro_batch_sizes

seeded = settings(derandomize=True, deadline=None, database=None)
micro_sizes = st.none() | st.integers(1, 9)


@seeded
@given(st.integers(1, 70), micro_sizes, st.integers(1, 9), st.booleans())
def test_each_micro_batch_runs_once_and_all_processes_run_equally_many(samples, micro, processes, avoid_single_sample):
    sizes = micro_batch_sizes(samples, micro, processes, avoid_single_sample)
    assert sum(sizes) == samples
    assert min(sizes) >= (2 if avoid_single_sample and samples > 1 and micro != 1 else 1)
    assert micro is None or sizes == micro_batch_sizes(samples, micro, 1, avoid_single_sample)
    turns = [assign_micro_batches(len(sizes), rank, processes) for rank in range(processes)]
    rounds = list(zip(*turns, strict=True))
    assert [turn.index for together in rounds for turn in together if not turn.is_padding] == list(range(len(sizes)))
    assert all({turn.runs_beside_padding for turn in together} == {together[-1].is_padding} for together in rounds)


BATCHES = [
    lambda n: torch.arange(n),
    lambda n: [torch.arange(n), torch.ones(n, 2)],
    lambda n: (torch.arange(n), tuple(map(str, range(n)))),
    lambda n: [str(i) for i in range(n)],
    lambda n: [{"id": i} for i in range(n)] if n > 1 else ["one"],
    lambda n: {"views": (torch.ones(n, 2), torch.zeros(n, 2)), "y": torch.arange(n), "flag": None},
    lambda n: {"tokens": [torch.ones(i + 1) for i in range(n)], "y": torch.arange(n)},
    lambda n: ([torch.full((3, i + 1, 2), i) for i in range(n)], [str(i) for i in range(n)]),
    lambda n: ([torch.full((3, 2, 2), i) for i in range(n)], [{"boxes": torch.full((2, 4), i)} for i in range(n)]),
    lambda n: [{"boxes": torch.full((2, 4), i)} for i in range(n)],
    lambda n: ([torch.rand(n, 3, 2, 2), torch.rand(n, 3, 1, 1)], torch.arange(n)),
    lambda n: {"boxes": [[i] * i for i in range(n)], "meta": {"names": [str(i) for i in range(n)]}},
]


@settings(seeded, max_examples=400)
@given(st.sampled_from(BATCHES), st.lists(st.integers(1, 3), min_size=2, max_size=3))
def test_cutting_and_joining_gives_the_batch_back(make, sizes):
    batch = make(sum(sizes))
    assert count_samples(batch) == sum(sizes)
    assert repr(join_batches(split_batch(batch, sizes), sizes, [len(sizes)])[0]) == repr(batch)


def test_a_batch_that_cannot_be_cut_says_so():
    with pytest.raises(pt.ConfigError, match=r"shape \(2, 9\).*split_batch"):
        split_batch({"x": torch.ones(4), "edges": torch.ones(2, 9)}, [2, 2])


def assert_ends_as_the_plain_loop(engine, logdir, samples, batch_size, micro, stop, is_stream):
    """With momentum, so that the optimizer has a state to lose at the stop."""

    def build():
        model = mlp()
        return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)

    loader = DataLoader(points(samples), batch_size)
    for max_steps in (stop, None):
        model, optimizer = build()
        arguments = {"micro_batch_size": micro, "max_steps": max_steps, "logdir": logdir, "resume": "auto"}
        batches = list(loader) if is_stream else loader
        runner = train(engine, classify, model, batches, optimizer=optimizer, num_epochs=2, **arguments)
        assert runner.step == min(max_steps or math.inf, 2 * len(loader))
    expected, optimizer = build()
    assert_same(model, plain_loop(expected, [*loader] * 2, optimizer=optimizer))


@settings(seeded, max_examples=25)
@given(st.integers(1, 20), st.integers(1, 8), micro_sizes, st.integers(1, 12), st.booleans())
def test_any_cut_and_any_stop_end_as_the_plain_loop(samples, batch_size, micro, stop, is_stream):
    with tempfile.TemporaryDirectory() as logdir:
        assert_ends_as_the_plain_loop("cpu", logdir, samples, batch_size, micro, stop, is_stream)


def test_a_list_that_could_be_samples_or_outputs():
    micro_batches = [[torch.zeros(2), torch.ones(2)]] * 2
    with pytest.raises(pt.ConfigError, match="in a tuple"):
        join_batches(micro_batches, [2, 2], [2])
    outputs, _ = join_batches([*micro_batches, [torch.zeros(1), torch.ones(1)]], [2, 2, 1], [2, 1])
    assert [output.tolist() for output in outputs] == [[0] * 4, [1] * 4]


@also_in_full(everywhere, "ddp:2", "fsdp:2", "ddp:3")
def test_any_process_count_and_any_stop_end_as_the_plain_loop(engine, folder):
    """Every process draws the same examples. None is shrunk, since they would then part ways."""
    numbers = itertools.count()

    @settings(seeded, max_examples=8, phases=[Phase.generate])
    @given(st.integers(1, 14), st.integers(1, 8), micro_sizes, st.booleans(), st.data())
    def check(samples, batch_size, micro, is_stream, data):
        stop = data.draw(st.integers(1, 2 * math.ceil(samples / batch_size) - 1), label="stop")  # before the run's end
        assert_ends_as_the_plain_loop(engine, folder / str(next(numbers)), samples, batch_size, micro, stop, is_stream)

    check()
