"""An error or a signal costs no finished update, and the resumed run is an undisturbed one."""

import os
import signal
import time

import doomed
import pytest
import torch
from disks import before_each_file
from doomed import Doomed, assert_undisturbed, saved_step
from jobs import (
    Classifier,
    Scripted,
    also_in_full,
    assert_same,
    classify,
    each_family,
    in_full,
    mlp,
    on,
    plain_loop,
    points,
)
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import powertrain as pt
from powertrain.runners.checkpointing import save_on_error

pytestmark = pytest.mark.once


def fail_if(condition):
    if condition:
        raise KeyError("boom")


def failing(event, step, train=None, ranks=None):
    def handle(runner):
        is_mine = ranks is None or runner.engine.rank in ranks
        fail_if(runner.step == step and train in (None, runner.is_train_loader) and is_mine)

    return on(**{event: handle})


def assert_resumes(engine, logdir, step):
    engine.gather_from_all(None)
    assert saved_step(logdir) == step
    Doomed(engine=engine, logdir=logdir, resume="auto").run()
    if engine.rank == 0:
        assert_undisturbed(logdir, "de" if engine.device.type == "cuda" else "cpu")


@also_in_full(each_family, "de")
@pytest.mark.parametrize(
    ("event", "step", "train"),
    [
        ("batch_start", 5, False),
        ("batch_start", 6, False),
        ("batch_end", 8, True),
        ("step_end", 5, True),
        ("loader_end", 6, True),
        ("loader_end", 12, False),
        ("validation_end", 10, None),
        ("epoch_end", 6, None),
        ("epoch_start", 6, None),
        ("experiment_end", 12, None),
    ],
)
def test_an_error_in_any_event_costs_no_update(engine, folder, event, step, train):
    if (engine.name, event) == ("pp", "batch_end"):  # only the last stage hears it, and cannot skip alone
        return
    with pytest.raises(KeyError):
        Doomed(engine=engine, logdir=folder / "l").train(callbacks=[failing(event, step, train), pt.AccuracyCallback()])
    assert_resumes(engine, folder / "l", step)


@also_in_full(each_family, "ddp:2")
@pytest.mark.parametrize("event", ["step_end", "batch_start", "batch_end"])
def test_an_error_of_one_rank_is_saved_by_all(engine, folder, event):
    if event != "step_end" and engine.data_size < engine.world_size:  # there ranks cannot skip a micro-batch alone
        return
    last = engine.world_size - 1
    with pytest.raises(KeyError if engine.rank == last else pt.WorkerError, match="boom"):
        Doomed(engine=engine, logdir=folder / "l").train(
            callbacks=[failing(event, 3, ranks=[last]), pt.AccuracyCallback()]
        )
    assert_resumes(engine, folder / "l", 3)


@also_in_full(each_family, "de", "fsdp:2")
def test_an_error_in_the_middle_of_the_model_is_saved(engine, folder):
    class Breaks(Doomed):
        def get_model(self):
            model = super().get_model()
            model[2].register_forward_hook(lambda *_: fail_if(self.step == 3))
            return model

    if engine.name == "pp":  # where one stage alone has that layer
        return
    with pytest.raises(KeyError):
        Breaks(engine=engine, logdir=folder / "l").run()
    assert_resumes(engine, folder / "l", 3)


@each_family
def test_a_sample_that_one_rank_cannot_load_costs_no_update(engine, folder):
    class Corrupt(doomed.Noisy):
        def __getitem__(self, index):
            fail_if(runner.step == 8 and engine.data_rank == engine.data_size - 1)
            return super().__getitem__(index)

    class Reads(Doomed):
        def get_loaders(self):
            return {**super().get_loaders(), "train": DataLoader(Corrupt(), 4, shuffle=True)}

    runner = Reads(engine=engine, logdir=folder / "l")
    with pytest.MonkeyPatch.context() as patch, pytest.raises((KeyError, pt.WorkerError), match="boom"):
        patch.setattr(save_on_error, "_RENDEZVOUS_SECONDS", 0.2 if engine.data_size > 1 else 3)
        runner.run()
    assert_resumes(engine, folder / "l", runner.step)
    assert runner.step in (8, 9)  # a device that loads ahead has the step's batch already


@also_in_full(each_family, "ddp:2")
def test_a_rank_whose_own_loader_fails_is_saved_by_all(engine, folder):
    def batches(is_broken):
        for seed in range(4):
            fail_if(is_broken and (seed, engine.data_rank) == (3, engine.data_size - 1))
            yield points(4, seed).tensors

    with pytest.raises((KeyError, pt.WorkerError), match="boom"):
        train_plainly(folder, mlp(), {"train": pt.PerProcess(batches(True))}, engine=engine)
    engine.gather_from_all(None)
    assert saved_step(folder) == 3
    model = train_plainly(folder, mlp(), {"train": pt.PerProcess(batches(False))}, engine=engine)
    assert_same(model, plain_loop(mlp(), batches(False)))


@also_in_full(each_family, "de")
@pytest.mark.parametrize(("scope", "step"), [("batch", 3), ("loader", 5), ("epoch", 12), ("state", 6)])
def test_a_loggers_error_waits_for_the_save(engine, folder, scope, step):
    class Broken(pt.Logger):
        def log_metrics(self, metrics, now, runner):
            fail_if((now, runner.step) == (scope, step))

        def state_dict(self):
            fail_if(("state", runner.step) == (scope, step))
            return {}

    runner = Doomed(engine=engine, logdir=folder / "l")
    with pytest.raises(pt.WorkerError if engine.rank else KeyError, match="boom"):
        runner.train(loggers=[Broken()])
    assert step <= runner.step <= step + (engine.world_size > 1)
    assert_resumes(engine, folder / "l", runner.step)


@also_in_full(each_family, "de", "fsdp:2")
@pytest.mark.parametrize("step", [5, *in_full(12)])
def test_a_signal_ends_a_validation_within_a_batch(engine, folder, step):
    def send(runner):
        if runner.step == step and not runner.is_train_loader and engine.rank == 0:
            os.kill(os.getpid(), signal.SIGTERM)

    runner = Doomed(engine=engine, logdir=folder / "l")
    with pytest.raises(pt.Interrupted):
        runner.train(callbacks=[on(loader_start=send), pt.AccuracyCallback()])
    assert (runner.loader_key, runner.loader_batch_step, runner.loader_batch_len) == ("valid", 1, 2)
    assert_resumes(engine, folder / "l", step)


class Normalised(Classifier):
    """With state that a batch changes before its update, and weights that a validation swaps."""

    num_epochs, micro_batch_size = 2, 4

    def get_model(self):
        return nn.Sequential(nn.Linear(4, 7), nn.BatchNorm1d(7), nn.Linear(7, 3))

    def get_scheduler(self, optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def get_callbacks(self):
        return [pt.EMACallback(0.5), pt.PrecisionRecallF1Callback(), pt.SchedulerCallback(mode="batch"), *self.more]


@also_in_full(each_family, "de")
@pytest.mark.parametrize(("event", "step", "train"), [("batch_end", 4, 1), ("batch_start", 3, 0), ("step_end", 4, 1)])
def test_statistics_metrics_averages_and_schedules_resume_exactly(engine, folder, event, step, train):
    if (engine.name, event) == ("pp", "batch_end"):  # only the last stage hears it, and cannot skip alone
        return
    if "BatchNorm" in engine.differing_layers:
        return
    unbroken, broken = Normalised(engine=engine), Normalised(engine=engine, logdir=folder, resume="auto")
    unbroken.more, broken.more = [], [failing(event, step, train)]
    unbroken.run()
    with pytest.raises(KeyError):
        broken.run()
    engine.gather_from_all(None)
    assert saved_step(folder) == step
    resumed = Normalised(engine=engine, logdir=folder, resume="auto")
    resumed.more = []
    resumed.run()
    assert_same(resumed.model, unbroken.model)
    torch.testing.assert_close(resumed.experiment_metrics, unbroken.experiment_metrics)


class Endless(IterableDataset):
    """Three batches a pass, which go on where the last pass has ended."""

    read = 0

    def __iter__(self):
        for _ in range(3):
            self.read += 1
            yield points(4, seed=self.read).tensors

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.read = state["read"]


def train_plainly(logdir, model, loaders, handle=classify, **arguments):
    optimizer = arguments.pop("optimizer", None) or torch.optim.SGD(model.parameters(), 0.1)
    Scripted(handle, logdir=logdir, resume="auto").train(model=model, optimizer=optimizer, loaders=loaders, **arguments)
    return model


def test_a_stream_that_has_run_out_is_not_read_again(tmp_path):
    def train(*callbacks):
        loaders = {"train": Endless(), "valid": [points(4).tensors]}
        return train_plainly(tmp_path, mlp(), loaders, callbacks=list(callbacks), num_epochs=3)

    for step in (3, 6):
        with pytest.raises(KeyError):
            train(failing("batch_start", step, train=False))
        assert saved_step(tmp_path) == step
    with pytest.raises(KeyError):
        train(failing("epoch_start", 6))
    assert_same(train(), plain_loop(mlp(), [points(4, seed).tensors for seed in range(1, 10)]))
    assert [row["loader"] for row in doomed.rows(tmp_path / "metrics.csv")] == ["train", "valid"] * 3


class Counts(pt.Callback):
    seen = 0

    def on_batch_start(self, runner):
        self.seen += 1

    def state_dict(self):
        return {"seen": self.seen}


@pytest.mark.parametrize("cause", ["Counts", "_u", "'train' has read on"])
def test_a_checkpoint_that_may_hold_a_part_of_a_batch_is_kept_beside_the_last(tmp_path, caplog, cause):
    def build():
        model = mlp()
        if cause == "_u":
            nn.utils.parametrizations.spectral_norm(model[0], n_power_iterations=1)
        return model

    batches = [points(4, seed).tensors for seed in (1, 2, 3)]
    loaders = {"train": Endless() if "train" in cause else batches}
    with pytest.raises(KeyError):
        train_plainly(
            tmp_path, build(), loaders, callbacks=[failing("batch_start", 2), *[Counts()] * (cause == "Counts")]
        )
    assert cause in caplog.text
    assert not (tmp_path / "checkpoints/last").exists()
    assert_same(pt.load_weights(tmp_path / "rescued"), plain_loop(build(), batches[:2]))


@pytest.mark.parametrize("is_manual", [False, True])
def test_half_an_update_is_never_saved(tmp_path, is_manual):
    model, steps = mlp(), []
    optimizers = {name: torch.optim.SGD(model[place].parameters(), 0.1) for name, place in (("a", 0), ("b", 2))}
    optimizers["b"].register_step_pre_hook(lambda *_: steps.append(1) or fail_if(len(steps) == 3))

    def by_hand(runner, batch):
        runner.engine.backward(classify(runner, batch))
        for optimizer in optimizers.values():
            optimizer.step()
            optimizer.zero_grad()

    with pytest.raises(KeyError):
        loaders = {"train": DataLoader(points(), 4)}
        train_plainly(tmp_path, model, loaders, by_hand if is_manual else classify, optimizer=optimizers)
    assert not [*tmp_path.glob("checkpoints/*"), *tmp_path.glob("rescued*")]


@pytest.mark.slow
@pytest.mark.parametrize("place", ["validation", *in_full("step_end", "backward")])
def test_an_error_of_one_spawned_worker_comes_after_the_save(tmp_path, place):
    def write_slowly(runner):
        before_each_file(lambda _: time.sleep(1)).start()

    def break_backward(runner):
        if (runner.step, runner.engine.rank, runner.is_train_loader) == (3, 1, True):
            runner.batch["logits"].register_hook(lambda _: fail_if(True))

    fault = {
        "validation": failing("batch_start", 5, train=False, ranks=[1]),
        "step_end": failing("step_end", 5, ranks=[1]),
        "backward": on(batch_end=break_backward),
    }[place]
    runner = Doomed(engine=pt.get_engine("ddp", device="cpu"), logdir=tmp_path / "l")
    with pytest.raises(KeyError, match="boom"):
        runner.train(callbacks=[on(experiment_start=write_slowly), fault, pt.AccuracyCallback()])
    if place == "backward":
        plain = Doomed(engine="cpu", max_steps=3)
        plain.run()
        assert_same(torch.load(tmp_path / "l/rescued.pth"), plain.model)
    else:
        assert_resumes(pt.get_engine("cpu"), tmp_path / "l", 5)


@pytest.mark.full
def test_an_error_that_cannot_reach_the_others_is_not_shown_as_a_hang(tmp_path):
    def handle(runner):
        fail_if(runner.step == 2 and runner.engine.rank == 1)
        runner.engine.gather_objects(1)

    with pytest.raises(KeyError, match="boom"):
        Doomed(engine=pt.get_engine("ddp", device="cpu", timeout=20), logdir=tmp_path).train(
            callbacks=[on(step_end=handle)]
        )


@pytest.mark.engines("de", "ddp:2")
def test_a_script_may_catch_an_error_and_start_anew_in_the_same_logdir(engine, folder):
    with pytest.raises(ZeroDivisionError):
        Classifier(engine=engine, logdir=folder).train(callbacks=[on(step_end=lambda runner: 1 / (2 - runner.step))])
    Classifier(engine=engine, logdir=folder).run()
    assert (saved_step(folder / "earlier-1"), saved_step(folder)) == (2, 3)
    with pytest.raises(pt.CheckpointError, match="holds another run"):
        Classifier(engine=engine, logdir=folder).run()
