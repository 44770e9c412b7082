"""Micro-batches count by the rows that they really have, may be skipped, and are never cut by a guess."""

import collections

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import Scripted, assert_same, classify, each_family, mlp, plain_loop, points, train
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, IterableDataset, default_collate

import powertrain as pt
from powertrain.runners.data.collated import collated_rows

seeded = settings(derandomize=True, deadline=None, database=None)


def without_none(samples):
    good = [sample for sample in samples if sample is not None]
    return default_collate(good) if good else None


def with_holes(bad, collate=without_none):
    return DataLoader([None if i in bad else sample for i, sample in enumerate(points(24))], 8, collate_fn=collate)


def assert_equals_the_loop_over_good_samples(engine, bad, micro):
    model, loader = mlp(), with_holes(bad)
    runner = train(engine, classify, model, {"train": loader, "valid": loader}, micro_batch_size=micro)
    expected = plain_loop(mlp(), [batch for batch in loader if batch is not None])
    assert_same(model, expected)
    x, y = without_none(loader.dataset)
    assert runner.epoch_metrics["valid"]["loss"] == pytest.approx(F.cross_entropy(expected(x), y).item(), abs=1e-5)


@settings(seeded, max_examples=25)
@given(st.sets(st.integers(0, 23), max_size=20), st.none() | st.integers(1, 5))
def test_any_dropped_samples_give_the_plain_loops_result(bad, micro):
    assert_equals_the_loop_over_good_samples("cpu", bad, micro)


@each_family
@pytest.mark.parametrize("micro", [None, 2])
def test_dropped_samples_micro_batches_and_batches(engine, micro):
    assert_equals_the_loop_over_good_samples(engine, {0, 1, 2, 3, 5, *range(8, 16), 22}, micro)


def test_a_collate_function_need_not_expect_to_be_left_with_nothing():
    loader = with_holes({0, 1, 9}, lambda samples: default_collate([s for s in samples if s is not None]))
    model = mlp()
    train("de", classify, model, loader, micro_batch_size=2)
    assert_same(model, plain_loop(mlp(), loader))


def test_a_summed_criterion_with_dropped_samples():
    model, loader = mlp(), with_holes({0, 1, 2, 13})
    pt.SupervisedRunner(micro_batch_size=2, verbose=False).train(
        model=model,
        criterion=nn.CrossEntropyLoss(reduction="sum"),
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        loaders={"train": loader},
    )
    assert_same(model, plain_loop(mlp(), loader, lambda net, b: F.cross_entropy(net(b[0]), b[1], reduction="sum")))


def test_a_stream_may_give_none_for_a_batch():
    batches, model = list(with_holes(range(8))), mlp()
    train("de", classify, model, batches, micro_batch_size=4)
    assert_same(model, plain_loop(mlp(), batches[1:]))


def test_predictions_leave_out_dropped_samples():
    model, loader = mlp(), with_holes({0, 1, 2, 13, *range(16, 24)})
    predicted = pt.Runner(micro_batch_size=2).predict_loader(loader, model=model)
    torch.testing.assert_close(torch.cat(predicted), model(without_none(loader.dataset)[0]))


@each_family
@pytest.mark.parametrize("calls_the_model", [False, True])
def test_handle_batch_skips_a_micro_batch_by_returning_none(engine, calls_the_model):
    x, y = points(24).tensors
    is_bad = torch.tensor([True] * 4 + [False] * 4 + [True] * 8 + [False] * 4 + [True] * 4)

    def handle(runner, batch):
        loss = classify(runner, batch) if calls_the_model or not batch[2].any() else None
        return None if batch[2].any() else loss

    model = mlp()
    loader = DataLoader(torch.utils.data.TensorDataset(x, y, is_bad), 8)
    train(engine, handle, model, loader, micro_batch_size=4)
    assert_same(model, plain_loop(mlp(), [(x[4:8], y[4:8]), (x[16:20], y[16:20])]))


def test_metric_callbacks_pass_over_a_skipped_micro_batch():
    class Picky(pt.SupervisedRunner):
        def handle_batch(self, batch):
            return None if self.loader_batch_step == 1 else super().handle_batch(batch)

    model, (x, y) = mlp(), points(16).tensors
    found = Picky(verbose=False).evaluate_loader(
        DataLoader(points(16), 8), model=model, criterion=nn.CrossEntropyLoss(), callbacks=[pt.AccuracyCallback()]
    )
    assert found["accuracy01"] == pytest.approx((model(x[:8]).argmax(1) == y[:8]).float().mean().item())


def test_a_forgotten_return_is_still_an_error(caplog):
    with pytest.raises(pt.ConfigError, match="gave no loss"):
        train("de", lambda runner, batch: None, mlp(), DataLoader(points(24), 2))
    assert "The first 10 steps have made no update" in caplog.text


@pytest.mark.engines("ddp:2")
def test_a_skip_under_synchronised_batchnorm_is_refused(engine):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    with pytest.raises(pt.UnsupportedError, match="weight 0"):
        train(engine.replace(sync_bn=True), lambda runner, batch: None, model, DataLoader(points(8), 8))


def sequences(count):
    return [torch.ones(3 + i) for i in range(count)]


def scenes(count):
    return [(torch.ones(3, 5 + i, 5), {"boxes": torch.ones(i + 1, 4)}) for i in range(count)]


def rows_of(count):
    return [(torch.ones(4), torch.ones(2)) for _ in range(count)]


# How samples are made, how they are collated, and the rows that n samples then have.
COLLATIONS = [
    (rows_of, default_collate, lambda n: n),
    (rows_of, list, lambda n: n),
    (rows_of, lambda samples: default_collate(samples[1:]), lambda n: n - 1),
    (rows_of, lambda samples: default_collate(samples * 2), lambda n: 2 * n),
    (sequences, list, lambda n: n),
    (sequences, pad_sequence, lambda n: n),
    (sequences, lambda samples: (pad_sequence(samples), pad_sequence([s[1:] for s in samples])), lambda n: n),
    (lambda n: [torch.ones(4), *sequences(n - 1)], lambda s: (pad_sequence(s), pad_sequence(s)[1:]), lambda n: n),
    (sequences, lambda samples: [sample * 2 for sample in samples], lambda n: n),
    (sequences, lambda samples: {"x": pad_sequence(samples), "y": torch.ones(len(samples))}, lambda n: n),
    (sequences, lambda samples: pad_sequence(samples, batch_first=True), lambda n: n),
    (sequences, lambda samples: pack_sequence(samples, enforce_sorted=False), lambda n: n),
    (sequences, lambda samples: {"input_ids": torch.cat(samples)[None]}, lambda n: n),
    (sequences, torch.cat, lambda n: sum(range(3, 3 + n))),
    (sequences, lambda samples: (torch.cat(samples), torch.ones(len(samples))), lambda n: n),
    (sequences, lambda samples: (torch.cat(samples), [len(sample) for sample in samples]), lambda n: n),
    (sequences, lambda samples: {"x": torch.cat(samples), "starts": torch.ones(len(samples) + 1)}, lambda n: n),
    (scenes, lambda samples: tuple(zip(*samples)), lambda n: n),
    (scenes, lambda samples: tuple(zip(*samples[1:])), lambda n: n - 1),
    (scenes, lambda samples: object(), lambda n: n),
    (lambda n: ["text"] * n, list, lambda n: n),
    (lambda n: ["text"] * n, lambda samples: {"ids": torch.ones(len(samples) - 1, 20)}, lambda n: n - 1),
]


@pytest.mark.parametrize(("make", "collate", "rows"), COLLATIONS)
def test_the_rows_of_a_collated_micro_batch(make, collate, rows):
    samples = {count: make(count) for count in range(1, 9) if rows(count)}
    found = {count: collated_rows(collate(own), own, count) for count, own in samples.items()}
    assert found == {count: rows(count) for count in found}


def test_a_sample_that_is_handed_on_counts_once():
    loader = DataLoader([torch.ones(2, 1), torch.zeros(8, 1)], 1, collate_fn=lambda samples: samples[0] * 1)
    assert Scripted(lambda runner, x: x.mean()).evaluate_loader(loader, model=mlp())["loss"] == 0.5


def test_joined_rows_count_as_rows(caplog):
    loader, model = DataLoader([torch.randn(n, 4) for n in (1, 2, 9, 7)], 4, collate_fn=torch.cat), mlp()
    train("de", lambda runner, x: runner.model(x).square().mean(), model, loader, micro_batch_size=2)
    assert_same(model, plain_loop(mlp(), loader, lambda net, x: net(x).square().mean()))
    assert not caplog.text


def test_the_parts_of_a_loss_are_averaged_as_the_loss_is():
    def handle(runner, batch):
        runner.batch_metrics.update(task=classify(runner, batch), aux=batch[0].mean(), loss_aux=batch[0].mean())

    class Weighted(Scripted):
        def get_batch_weight(self, batch):
            return batch[0].abs().sum()

    runner = Weighted(handle, micro_batch_size=2, self_check=False)
    callbacks = [pt.LossSumCallback({"task": 1, "aux": 2})]
    found = runner.evaluate_loader(DataLoader(points(8), 8), model=mlp(), callbacks=callbacks)
    assert found["loss"] == pytest.approx(found["task"] + 2 * found["aux"])
    assert found["loss_aux"] == pytest.approx(found["aux"])


@each_family
def test_a_metric_object_in_the_model_does_not_count_padding(engine):
    class Seen(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows, self.kept = torch.zeros(()), []

    def handle(runner, batch):
        seen = runner.model["seen"]
        seen.rows += len(batch[0])
        seen.kept.append(1)
        return runner.model["net"](batch[0]).mean()

    model = nn.ModuleDict({"net": mlp(), "seen": Seen()})
    runner = Scripted(handle, engine=engine, micro_batch_size=2)
    counted = []
    count = lambda r: counted.extend(r.engine.gather_objects((model["seen"].rows.item(), len(model["seen"].kept))))  # noqa: E731
    callback = type("Count", (pt.Callback,), {"on_loader_end": staticmethod(count)})()
    runner.evaluate_loader(DataLoader(points(5), 4), model=model, callbacks=[callback])
    assert list(map(sum, zip(*counted))) == [5, 3]


# Streams

X, Y = points(8).tensors
Words = collections.namedtuple("Words", "packed target")


class Graph:
    def __init__(self):
        self.nodes = X


@pytest.mark.parametrize(
    "batch",
    [
        ({"x": X, "y": Y}, {"x": X, "y": Y}),
        [{"x": X, "y": Y}, {"u": torch.ones(24, 4)}],
        ([X, Y], [torch.ones(24, 4), torch.ones(24, 4)]),
        (X, torch.ones(24, 4)),
        (X, Graph()),
        {"x": X, "names": range(8)},
    ],
)
def test_a_layout_that_could_be_read_two_ways_is_refused_where_it_is_cut(batch):
    handle = lambda runner, _: runner.model(X).mean()  # noqa: E731
    with pytest.raises(pt.ConfigError, match="split_batch"):
        train("de", handle, mlp(), [batch], micro_batch_size=4)
    train("de", handle, mlp(), [batch])


def test_get_batch_size_alone_settles_zipped_loaders():
    class Zipped(Scripted):
        def get_batch_size(self, batch):
            return len(batch[0]["x"])

    def loss(net, batch):
        return sum(F.cross_entropy(net(task["x"]), task["y"]) for task in batch)

    model, batches = mlp(), [({"x": X, "y": Y}, {"x": -X, "y": Y})]
    Zipped(lambda runner, batch: loss(runner.model, batch), micro_batch_size=4).train(
        model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), loaders={"train": batches}
    )
    assert_same(model, plain_loop(mlp(), batches, loss))


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.ones(5) for _ in range(16))


def test_a_loaders_batch_size_tells_a_time_first_layout():
    with pytest.raises(pt.ConfigError, match=r"second dimension.*split_batch"):
        train("de", classify, mlp(), DataLoader(Stream(), 8, collate_fn=pad_sequence), micro_batch_size=4)


def test_a_batch_of_one_packed_row_is_said_to_be_uncut(caplog, capsys):
    loader = DataLoader(Stream(), 8, collate_fn=lambda samples: torch.cat(samples)[None])
    train("de", lambda r, x: r.model(x).mean(), nn.Linear(40, 1), loader, micro_batch_size=2, verbose=True)
    assert "micro_batch_size has no effect" in caplog.text
    shown = capsys.readouterr().out
    assert "batch 1 = 1 x 1" in shown
    assert "4 x 2" not in shown


@pytest.mark.parametrize("is_sorted", [False, True])
def test_packed_sequences_in_a_stream_are_cut(is_sorted):
    def build():
        torch.manual_seed(0)
        return nn.RNN(4, 3)

    def loss(net, batch):
        return F.cross_entropy(net(batch.packed)[1][0], batch.target)

    samples = sorted((X[i : i + 1 + i % 3] for i in range(6)), key=len if is_sorted else id, reverse=True)
    model, batches = build(), [Words(pack_sequence(samples, enforce_sorted=is_sorted), Y[:6])]
    train("de", lambda runner, batch: loss(runner.model, batch), model, batches, micro_batch_size=4)
    assert_same(model, plain_loop(build(), batches, loss))
