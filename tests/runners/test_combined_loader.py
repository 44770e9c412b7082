import itertools

import pytest
import torch
from composite_jobs import BudgetSampler, Endless, Recorded, Shuffled, X, Y, check_resumes
from faults import Fault, Faults
from jobs import (
    Classifier,
    Scripted,
    assert_same,
    classify,
    in_full,
    mlp,
    on,
    plain_loop,
    points,
    train,
    warnings_heard,
)
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, default_collate

import powertrain as pt

main_engines = pytest.mark.engines("de", "ddp:2", "fsdp:2", *in_full("ddp:3", "ds-zero2:2", "pp:2"))
two_engines = pytest.mark.engines("de", "ddp:2")


def sum_of_means(model, batch):
    batches = batch.values() if isinstance(batch, dict) else batch
    return sum(place * F.cross_entropy(model(one[0]), one[1]) for place, one in enumerate(batches, 1) if one)


def handle(runner, batch):
    return sum_of_means(runner.model, batch)


def chunks(rows, size):
    return [(X[rows[first : first + size]], Y[rows[first : first + size]]) for first in range(0, len(rows), size)]


def zipped(mode, short, long):
    if mode == "max_size":
        return list(itertools.zip_longest(short, long))
    return list(zip(itertools.cycle(short) if mode == "max_size_cycle" else short, long))


@pytest.mark.portable
@main_engines
@pytest.mark.parametrize(
    ("mode", "sizes", "micro_batch_size"),
    [("min_size", (6, 9), None), ("max_size_cycle", (4, 8), 3), ("max_size", (6, 9), 5), ("max_size_cycle", (5, 7), 4)],
)
def test_a_sum_of_means_is_that_of_a_plain_loop(engine, mode, sizes, micro_batch_size):
    short, long = chunks(range(11), sizes[0]), chunks(range(20, 51), sizes[1])
    loader = pt.CombinedLoader({"a": DataLoader(Recorded(range(11)), sizes[0]), "b": long}, mode)
    loaders = {"train": loader, "valid": loader}
    runner = train(engine, handle, mlp(), loaders, micro_batch_size=micro_batch_size, num_epochs=2)
    batches = zipped(mode, short, long)
    expected = plain_loop(mlp(), batches * 2, sum_of_means)
    assert_same(runner.model, expected)
    assert runner.total_steps == runner.step == 2 * len(loader) == 2 * len(batches)
    torch.testing.assert_close([tuple(batch.values()) for batch in loader], batches)
    samples = [sum(len(one[0]) for one in batch if one) for batch in batches]
    loss = sum(count * sum_of_means(expected, batch).item() for count, batch in zip(samples, batches)) / sum(samples)
    assert runner.epoch_metrics["valid"]["loss"] == pytest.approx(loss, abs=1e-5)


@two_engines
def test_a_rank_loads_only_its_samples_and_a_right_script_hears_nothing(engine, folder):
    first, second, sizes = Recorded(range(16)), Recorded(range(16, 48)), set()

    def noting(runner, batch):
        sizes.add((runner.batch_size, len(batch[0][0]), len(batch[1][0])))
        return handle(runner, batch)

    loader = pt.CombinedLoader([DataLoader(first, 8, shuffle=True), DataLoader(second, 16, shuffle=True)])
    train(engine, noting, mlp(), loader, micro_batch_size=6, self_check=False)
    assert sizes == {(6, 2, 4)}
    assert len(first.loaded + second.loaded) == 48 // engine.data_size
    assert sorted(itertools.chain(*engine.gather_from_all(first.loaded + second.loaded))) == list(range(48))
    with warnings_heard() as heard:
        train(engine, handle, mlp(), loader, micro_batch_size=6, logdir=folder)
    engine.barrier()
    assert heard == []
    assert '"agrees"' in (folder / "summary.json").read_text()


def test_the_self_check_finds_a_loss_that_cannot_be_split(caplog):
    loader = pt.CombinedLoader([DataLoader(points(8), 8), chunks(range(16), 16)])
    train("de", lambda runner, batch: runner.model(batch[1][0]).sum(), mlp(), loader, micro_batch_size=12)
    assert "The loss looks like a sum" in caplog.text


@pytest.mark.engines("ddp:2")
def test_terms_over_other_things_than_samples_are_weighted_by_a_loss_sum(engine):
    def terms(model, batch):
        return [(F.cross_entropy(model(x), y, ignore_index=0), int((y != 0).sum())) for x, y in batch]

    def log_terms(runner, batch):
        for name, (loss, count) in zip("ab", terms(runner.model, batch)):
            runner.log_metric(name, loss, weight=count)

    batches = chunks(range(16), 8), chunks(range(20, 44), 12)
    callbacks = [pt.LossSumCallback({"a": 1, "b": 1})]
    runner = train(engine, log_terms, mlp(), pt.CombinedLoader(batches), callbacks=callbacks)
    assert_same(runner.model, plain_loop(mlp(), zip(*batches), lambda *both: sum(loss for loss, _ in terms(*both))))


def test_a_short_batch_that_cannot_be_split_is_named_before_the_first_step(caplog):
    loader = pt.CombinedLoader([DataLoader(points(19), 8), DataLoader(points(48), 16)])
    train("de", handle, mlp(), loader, micro_batch_size=6, max_steps=1)
    assert caplog.text.count("a batch of 3 + 16 samples") == 1
    assert "at least 19 samples, and micro_batch_size is 6" in caplog.text


def test_dropped_samples_that_upset_the_proportion_are_named(caplog):
    dropping = DataLoader(Recorded(range(8)), 8, collate_fn=lambda samples: default_collate(samples[1:]))
    train("de", handle, mlp(), pt.CombinedLoader([dropping, DataLoader(points(8), 8)]), micro_batch_size=8)
    assert caplog.text.count("out of proportion") == 1


@pytest.mark.parametrize("generator", [None, torch.Generator()], ids=["global", "shared"])
def test_each_member_epoch_and_cycle_has_an_order_of_its_own(generator):
    first, second, long = Recorded(range(12)), Recorded(range(12)), Recorded(range(24))
    members = [DataLoader(one, 12, shuffle=True, generator=generator) for one in (first, second, long)]
    train("de", handle, mlp(), pt.CombinedLoader(members, "max_size_cycle"), num_epochs=2)
    orders = {tuple(one.loaded[start : start + 12]) for one in (first, second) for start in range(0, 48, 12)}
    assert len(orders) == 8
    assert all(sorted(order) == list(range(12)) for order in orders)


def test_a_sampler_hears_its_pass_and_a_data_set_the_epoch():
    passes, epochs, dataset = [], [], Recorded(range(4))
    dataset.set_epoch = epochs.append
    sampler = type("Sampler", (list,), {"set_epoch": lambda _, number: passes.append(number)})(range(4))
    loader = pt.CombinedLoader([DataLoader(dataset, 4, sampler=sampler), chunks(range(12), 4)], "max_size_cycle")
    train("de", handle, mlp(), loader, num_epochs=2)
    assert (passes, epochs) == (list(range(6)), [0, 1])


def files(rows):
    return pt.FileStream([rows[:5], rows[5:]], lambda own: [(X[row], Y[row]) for row in own])


def cycling(workers=0):
    generator = torch.Generator().manual_seed(3)
    members = {
        "shuffled": DataLoader(points(10), 4, shuffle=True, generator=generator, num_workers=workers),
        "longest": DataLoader(points(40, 2), 8, shuffle=True, generator=generator),
        "with state": DataLoader(pt.ShuffleBuffer(files(range(30, 40)), 3), 4),
        "replayed": DataLoader(Shuffled(range(40, 52)), 4),
        "own sampler": DataLoader(points(7, 3), batch_sampler=BudgetSampler(7)),
    }
    return pt.CombinedLoader(members, "max_size_cycle")


def cut_short():
    members = [DataLoader(points(12), 4, shuffle=True), DataLoader(Endless(), 2), DataLoader(files(range(30)), 4)]
    return pt.CombinedLoader([*members, DataLoader(points(50, 3), batch_sampler=BudgetSampler(50))])


def running_out():
    members = [DataLoader(points(20), 4, shuffle=True), DataLoader(files(range(6)), 4), DataLoader(files(range(8)), 4)]
    return pt.CombinedLoader(members, "max_size")


@pytest.mark.engines("ddp:2", *in_full("de", "fsdp:2"))
@pytest.mark.parametrize(
    ("build", "stops"),
    [(cycling, [3, 5, 9]), (cut_short, [3]), pytest.param(running_out, [2, 4, 10], marks=pytest.mark.full)],
)
def test_it_resumes_on_another_engine(engine, folder, build, stops):
    check_resumes(engine, folder, handle, build, stops, num_epochs=3)


@pytest.mark.full
def test_workers_that_read_ahead_change_neither_the_order_nor_a_resume(folder):
    for stop in (2, 5, 7, None):
        resumed = train("de", handle, mlp(), cycling(2), num_epochs=2, logdir=folder, resume="auto", max_steps=stop)
    assert_same(resumed.model, train("de", handle, mlp(), cycling(), num_epochs=2).model, 0)


@pytest.mark.full
@pytest.mark.engines("ddp:2")
def test_a_balanced_load_and_exact_mode_give_the_bits_of_one_process(engine):
    settings = {"exact": True, "micro_batch_size": 3}
    loader = pt.CombinedLoader([DataLoader(points(12), 6, shuffle=True), chunks(range(48), 12)], "max_size_cycle")
    balanced = train(engine.replace(load_balance=True), handle, mlp(), loader, **settings)
    assert_same(balanced.model, train("de", handle, mlp(), loader, **settings).model, 0)


@pytest.mark.full
@pytest.mark.slow
def test_a_run_outlives_its_workers_with_the_same_data_and_tokens(tmp_path):
    class Job(Classifier):
        num_epochs = 2

        def get_loaders(self):
            return {"train": pt.AccumulatedLoader(cycling(), 2)}

        def get_callbacks(self):
            adding = pt.BatchTransformCallback(lambda batch: {**batch, "x": batch["own sampler"][0]}, "on_batch_start")
            return [pt.TokenCallback(tokens_key="x"), Faults(tmp_path, self.faults, 2 * bool(self.faults)), adding]

        def handle_batch(self, batch):
            return handle(self, {key: value for key, value in batch.items() if key != "x"})

    unbroken, disturbed = Job(), Job(engine=pt.get_engine("ddp", nproc=2, min_nproc=1, timeout=120))
    unbroken.faults, disturbed.faults = [], [Fault("forward", 1, (1,)), Fault("on_global_batch_end", 3, (0,))]
    unbroken.run()
    disturbed.run()
    disturbed.callbacks[1].assert_all_have_struck()
    assert_same(disturbed.model, unbroken.model)
    assert disturbed.callbacks[0].tokens_seen == unbroken.callbacks[0].tokens_seen > 0


@pytest.mark.library
@pytest.mark.parametrize("is_combined", [False, True])
def test_torchdatas_shuffling_resumes_at_the_end_of_an_epoch(folder, is_combined):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def run(**settings):
        model, loader = mlp(), StatefulDataLoader(points(8), 4, shuffle=True)
        if is_combined:
            return train("de", handle, model, pt.CombinedLoader([loader, BATCHES * 2], "max_size"), **settings).model
        return train("de", classify, model, loader, **settings).model

    run(logdir=folder, num_epochs=1)
    assert_same(run(logdir=folder, num_epochs=2, resume="auto"), run(num_epochs=2), 0)


def test_a_changed_member_is_refused_within_an_epoch(folder):
    def run(size, **settings):
        loader = pt.CombinedLoader({"a": DataLoader(points(40), size), "b": DataLoader(points(12), 4)})
        train("de", handle, mlp(), loader, logdir=folder, resume="auto", **settings)

    run(4, max_steps=1)
    with pytest.raises(pt.CheckpointError, match="batch size of 'train/a' 4 then, 8 now"):
        run(8)


def test_after_an_error_it_goes_on_from_the_last_step(folder):
    def fail(runner):
        if runner.step == 3 and not runner.is_resumed:
            raise RuntimeError("planted")

    settings = {"logdir": folder, "resume": "auto", "callbacks": [on(batch_end=fail)]}
    with pytest.raises(RuntimeError, match="planted"):
        train("de", handle, mlp(), cycling(), **settings)
    resumed = train("de", handle, mlp(), cycling(), **settings)
    assert resumed.is_resumed
    assert_same(resumed.model, train("de", handle, mlp(), cycling()).model, 0)


BATCHES = chunks(range(8), 4)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: pt.CombinedLoader({}), "a dict or a list of loaders, not {}"),
        (lambda: pt.CombinedLoader(DataLoader(points())), "not a DataLoader"),
        (lambda: pt.CombinedLoader([BATCHES], "sequential"), "give each its own name"),
        (lambda: pt.CombinedLoader([BATCHES], "longest"), "one of 'min_size'"),
        (lambda: pt.CombinedLoader({"a": points()}), "'train/a' is a data set"),
        (lambda: pt.CombinedLoader([BATCHES, []]), "'train/1' gives no batches"),
        (lambda: pt.CombinedLoader([pt.CombinedLoader([BATCHES])]), "into one CombinedLoader"),
        (lambda: pt.CombinedLoader([pt.ShardedStream(lambda *_: BATCHES, 1)]), "within open_shard"),
        (lambda: pt.CombinedLoader([DataLoader(points(), sampler=DistributedSampler(points(), 1, 0))]), "same data"),
        (lambda: pt.PerProcess(pt.CombinedLoader([BATCHES])), "Leave pt.PerProcess out"),
        (lambda: pt.ShardedStream(lambda *_: pt.CombinedLoader([BATCHES]), 1), "makes global batches"),
        (lambda: pt.CombinedLoader([iter(BATCHES), BATCHES * 2], "max_size_cycle"), "used up after one pass"),
        (lambda: pt.CombinedLoader([iter([]), BATCHES], "max_size"), "'0' .* gives no batches"),
        (lambda: {"train": {"a": BATCHES}}, "pt.CombinedLoader for several"),
    ],
)
def test_bad_input_is_refused(build, words):
    with pytest.raises(pt.ConfigError, match=words):
        train("de", handle, mlp(), build())


def test_prediction_is_refused():
    with pytest.raises(pt.ConfigError, match="Predict on each of its loaders"):
        Scripted(None).predict_loader(pt.CombinedLoader([BATCHES]), model=mlp())
