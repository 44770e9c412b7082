"""`--engine=auto` and `micro_batch_size="auto"`, with real trials."""

import json
import threading
import time

import pytest
import torch
from jobs import Classifier, assert_same, points, python
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import powertrain as pt
from powertrain.runners.trials.launcher import TrialLauncher

pytestmark = pytest.mark.once


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("POWERTRAIN_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def trials(monkeypatch):
    kinds, run = [], TrialLauncher.run
    monkeypatch.setattr(TrialLauncher, "run", lambda *args: kinds.append(type(args[2]).__name__) or run(*args))
    return kinds


def auto(**options):
    return pt.get_engine("auto", **{"device": "cpu", "nproc": 2, **options})


class Slow(Classifier):
    """It sleeps for each sample, so two processes are twice as fast on any machine."""

    verbose, num_epochs, width, factor = True, 3, 7, 1

    def get_model(self):
        return nn.Sequential(nn.Linear(4, self.width), nn.Dropout(0.1), nn.Linear(self.width, 3))

    def handle_batch(self, batch):
        time.sleep(0.02 * len(batch[0]))
        return super().handle_batch(batch) * self.factor**self.engine.rank


@pytest.mark.slow
@pytest.mark.full
def test_it_chooses_remembers_and_leaves_no_mark(tmp_path, capfd, trials):
    state = torch.get_rng_state()
    runner = Slow(engine=auto(engines="de,ddp:2"), logdir=tmp_path / "logs", micro_batch_size=4)
    runner.run()
    assert "auto: chose --engine=ddp --nproc=2: " in capfd.readouterr().out
    assert runner.engine.name == json.loads((tmp_path / "logs/summary.json").read_text())["engine"] == "ddp"
    assert torch.equal(state, torch.get_rng_state())
    (plain := Slow(engine="cpu", micro_batch_size=4)).run()
    assert_same(runner.model, plain.model)
    assert len((tmp_path / "logs/steps.csv").read_text().splitlines()) == 1 + 9

    trials.clear()
    Slow(engine=auto(engines="de,ddp:2"), micro_batch_size=4, max_steps=1).run()
    assert trials == ["SummaryTrial"]
    assert "Remembered in" in capfd.readouterr().out


@pytest.mark.full
def test_another_model_is_measured_again(trials):
    for width in (7, 9):
        runner = Slow(engine=auto(engines="de"), max_steps=1)
        runner.width = width
        trials.clear()
        runner.run()
        assert trials[:2] == ["SummaryTrial", "TimingTrial"]


@pytest.mark.full
def test_a_faster_engine_that_disagrees_is_dropped(capfd):
    runner = Slow(engine=auto())
    runner.factor = 2
    runner.run()
    assert runner.engine.name == "de"
    assert "ddp:2: dropped, for it does not agree with de" in capfd.readouterr().out


@pytest.mark.full
def test_the_budget_ends_the_search(capfd):
    Slow(engine=auto(budget=0.1), max_steps=1).run()
    assert "ddp:2: not tried within the budget" in capfd.readouterr().out


class Hungry(Classifier):
    """Takes 20 MB for each sample of a micro-batch, for real."""

    def get_loaders(self):
        return {"train": DataLoader(points(64), 32)}

    def handle_batch(self, batch):
        self.load = torch.ones(len(batch[0]), 5_000_000).sum()
        return super().handle_batch(batch)


@pytest.mark.full
def test_under_a_cap_that_ddp_exceeds_it_finds_what_fits(tmp_path):
    report = pt.compare(Hungry(engine="cpu"), "ddp", steps=1, seconds=0)
    cap = report.engines[0]["peak_memory_bytes"] - 150e6
    runner = Hungry(engine=auto(engines="ddp:2", memory=cap), logdir=tmp_path)
    runner.run()
    assert 4 <= runner.micro_batch_size <= 9
    assert json.loads((tmp_path / "summary.json").read_text())["peak_memory_bytes"] < cap + 20e6


class Limited(Classifier):
    most = 3

    def handle_batch(self, batch):
        if len(batch[0]) > self.most:
            raise torch.OutOfMemoryError("out of memory")
        return super().handle_batch(batch)


@pytest.mark.full
def test_the_largest_micro_batch_is_found_and_kept(tmp_path, trials):
    runner = Limited(engine="cpu", micro_batch_size="auto", logdir=tmp_path, max_steps=2)
    runner.run()
    assert runner.micro_batch_size == 3
    trials.clear()
    resumed = Classifier(engine="cpu", micro_batch_size="auto", logdir=tmp_path, resume="auto", max_steps=4)
    resumed.run()
    assert (resumed.micro_batch_size, trials) == (3, [])


@pytest.mark.full
def test_when_no_micro_batch_fits():
    runner = Limited(engine="cpu", micro_batch_size="auto")
    runner.most = 0
    with pytest.raises(pt.ConfigError, match="has found nothing that runs"):
        runner.run()


@pytest.mark.full
def test_the_scripts_own_error_keeps_its_type():
    class Broken(Classifier):
        def handle_batch(self, batch):
            raise KeyError("labels")

    with pytest.raises(KeyError, match="labels"):
        Broken(engine=auto(engines="de")).run()


def test_a_runner_that_cannot_be_sent_runs_on_one_device_and_says_so(capfd):
    runner = Classifier(engine=auto(), verbose=True)
    runner.lock = threading.Lock()
    runner.run()
    assert "chose de without trials. Cannot send Classifier.lock" in capfd.readouterr().out
    assert runner.evaluate_loader(DataLoader(points(7, 1), 4)) == runner.experiment_metrics[1]["valid"]


def test_under_torchrun_it_says_what_to_do():
    place = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    done = python("-c", "import jobs; jobs.Classifier(engine='auto').run()", env=place, check=False)
    assert "Run it once on one node" in done.stderr


def test_mixed_precision_is_tried_only_if_allowed(monkeypatch):
    monkeypatch.setattr("powertrain.compute.precision.has_native_bf16", lambda device: True)
    assert auto().candidates().tunings == [{"compile": True}]
    assert auto(allow_amp=True, compile=False).candidates().tunings == [{"precision": "amp"}]
    assert list(map(str, auto(nproc=8).candidates().plain)) == ["de", "ddp:8", "ddp:4", "ddp:2"]


def test_auto_offers_the_switches_that_the_user_has_left_open():
    assert pt.get_engine("auto", device="cpu").candidates().switches[0] == "channels_last"
    assert pt.get_engine("auto", channels_last=False, keep_freed_memory=True).candidates().switches == []


@pytest.mark.full
def test_auto_drops_channels_last_for_a_model_that_it_breaks(capsys):
    class Viewing(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution, self.head = torch.nn.Conv2d(8, 32, 5, padding=2), torch.nn.Linear(32 * 32 * 32, 3)

        def forward(self, x):
            return self.head(self.convolution(x).view(len(x), -1))

    model, images = Viewing(), TensorDataset(torch.randn(256, 8, 32, 32), torch.arange(256) % 3)
    engine = pt.get_engine("auto", device="cpu", engines="de", keep_freed_memory=False, remember=False)
    runner = pt.SupervisedRunner(engine=engine)
    optimizer, loaders = torch.optim.SGD(model.parameters(), 1e-4), {"train": DataLoader(images, 64)}
    runner.train(model=model, criterion=torch.nn.CrossEntropyLoss(), optimizer=optimizer, loaders=loaders)
    assert "de:channels_last=true: crashed" in capsys.readouterr().out
    assert runner.step == 4 and not runner.engine.options.channels_last
