import csv
import json

import pytest
import torch
from jobs import (
    Classifier,
    also_in_full,
    assert_same,
    each_family,
    everywhere,
    files_of,
    on,
    on_one_engine,
    points,
    processes,
)
from torch import nn
from torch.utils.data import DataLoader, Dataset

import powertrain as pt

pytestmark = pytest.mark.portable


class Augmented(Dataset):
    def __init__(self, count):
        self.data, self.loaded = points(count), []

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        self.loaded.append(index)
        x, y = self.data[index]
        return x + 0.1 * torch.randn(4), y


class Noisy(Classifier):
    """Six steps an epoch."""

    micro_batch_size = 2
    count, size = 24, 4

    def get_loaders(self):
        self.data = Augmented(self.count)
        return {"train": DataLoader(self.data, self.size, shuffle=True), "valid": DataLoader(points(7, 1), 4)}

    def get_model(self):
        return nn.Sequential(nn.Linear(4, 7), nn.Dropout(0.2), nn.Tanh(), nn.Linear(7, 3))

    def get_scheduler(self, optimizer):
        return torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2], 0.5)


def run(kind=Noisy, **settings):
    runner = kind(**settings)
    runner.run()
    return runner


def assert_same_metrics(actual, expected):
    torch.testing.assert_close(actual.experiment_metrics, expected.experiment_metrics, atol=1e-5, rtol=0)


def with_the_dropout_of(engine):
    """The settings of a run to compare with: on one device, unless the engine declares that its dropout differs."""
    return {"engine": engine} if "dropout" in engine.differing_layers else {}


def rows(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


@each_family
@pytest.mark.parametrize("stop", [8, *on_one_engine(1, 6, 12)])
def test_a_stopped_run_goes_on_as_an_unbroken_one(engine, stop, folder):
    unbroken = run(num_epochs=3, **with_the_dropout_of(engine))
    first = run(engine=engine, num_epochs=3, max_steps=stop, logdir=folder)
    assert first.step == stop
    assert "valid" in first.epoch_metrics
    resumed = run(engine=engine, num_epochs=3, logdir=folder, resume="auto")
    assert_same(resumed.model, unbroken.model)
    assert_same_metrics(resumed, unbroken)
    assert sum(engine.gather_objects(len(resumed.data.loaded))) == 4 * (18 - stop)
    assert [int(row["step"]) for row in rows(folder / "steps.csv")] == list(range(1, 19))


@pytest.mark.slow
def test_a_checkpoint_moves_between_engines_and_process_counts(tmp_path):
    unbroken = run(num_epochs=3)
    sharded, replicated = pt.get_engine("fsdp", **processes(2)), pt.get_engine("ddp", **processes(3))
    for engine, steps in (sharded, 4), (replicated, 8), ("de", 18):
        resumed = run(engine=engine, max_steps=steps, logdir=tmp_path, resume="auto")
    assert_same(resumed.model, unbroken.model)
    assert_same_metrics(resumed, unbroken)


@pytest.mark.slow
def test_a_refused_resume_does_not_speak_of_lost_updates(tmp_path, caplog):
    class Wider(Noisy):
        def get_model(self):
            return nn.Sequential(nn.Linear(4, 9), nn.Dropout(0.2), nn.Tanh(), nn.Linear(9, 3))

    run(logdir=tmp_path)
    (tmp_path / "checkpoints/last").rename(tmp_path / "moved")
    with pytest.raises(pt.CheckpointError, match="another model"):
        run(Wider, engine=pt.get_engine("fsdp", nproc=2, device="cpu"), num_epochs=2, resume=tmp_path / "moved")
    assert "keep the updates" not in caplog.text


def test_a_crash_loses_only_the_steps_since_the_last_checkpoint(tmp_path):
    def crash(runner):
        if runner.step == 11:
            raise KeyboardInterrupt

    class Crashes(Noisy):
        def get_callbacks(self):
            return [*super().get_callbacks(), on(step_end=crash)]

    settings = {"num_epochs": 3, "valid_every_steps": 4, "checkpoint_every": 4}
    unbroken = run(logdir=tmp_path / "unbroken", **settings)
    with pytest.raises(KeyboardInterrupt):
        run(Crashes, logdir=tmp_path / "run", **settings)
    assert_same(run(logdir=tmp_path / "run", resume="auto", **settings).model, unbroken.model, 0)
    for name in ("metrics.csv", "steps.csv"):
        assert rows(tmp_path / "run" / name) == rows(tmp_path / "unbroken" / name)


@also_in_full(each_family, "de")
def test_more_epochs_run_only_the_new_ones(engine, folder):
    run(engine=engine, num_epochs=4, logdir=folder)
    with pytest.raises(pt.CheckpointError, match="nowhere"):
        run(engine=engine, num_epochs=8, logdir=folder, resume=folder / "nowhere")
    longer = run(engine=engine, num_epochs=8, logdir=folder, resume="auto")
    assert sum(engine.gather_objects(len(longer.data.loaded))) == 4 * 24
    assert list(longer.experiment_metrics) == list(range(1, 9))


@also_in_full(each_family, "de")
@pytest.mark.parametrize("settings", [{"num_epochs": 2}, {"max_steps": 8}])
def test_a_finished_run_makes_no_update(engine, folder, settings):
    def files():
        engine.barrier()
        found = files_of(folder)
        engine.barrier()
        return found

    first = run(engine=engine, logdir=folder, **settings)
    before = files()
    again = run(engine=engine, logdir=folder, resume="auto", **settings)
    assert (again.data.loaded, again.step) == ([], first.step)
    assert (again.experiment_metrics, again.epoch_metrics) == (first.experiment_metrics, first.epoch_metrics)
    assert_same(again.model, first.model, 0)
    assert {path for path, content in files().items() if before[path] != content} == {folder / "summary.json"}


def test_a_longer_run_gets_the_schedule_of_its_new_length(tmp_path):
    class OneCycle(Noisy):
        def get_scheduler(self, optimizer):
            return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=self.total_steps)

        def get_callbacks(self):
            return [pt.SchedulerCallback(mode="batch")]

    run(OneCycle, num_epochs=1, logdir=tmp_path / "a")
    run(OneCycle, num_epochs=3, logdir=tmp_path / "a", resume="auto")
    run(OneCycle, num_epochs=3, logdir=tmp_path / "b")
    rates = [[row["lr"] for row in rows(tmp_path / name / "steps.csv")[6:]] for name in "ab"]
    assert rates[0] == rates[1]


@everywhere
@pytest.mark.parametrize("event", ["batch_end", "step_end"])
def test_a_stop_on_one_process_stops_all_at_one_step(engine, event, folder):
    def stop(runner):
        ranks = runner.engine.data_size if event == "batch_end" else runner.engine.world_size  # that hear it
        if runner.engine.rank == min(1, ranks - 1) and runner.step == 2 + (event == "step_end"):
            runner.stop()

    class Stops(Noisy):
        def get_callbacks(self):
            return [on(**{event: stop})]

    assert run(Stops, engine=engine, num_epochs=2, logdir=folder).step == 3
    assert json.loads((folder / "checkpoints/last/manifest.json").read_text())["state"]["progress"]["step"] == 3


class Scored(Noisy):
    """Its processes disagree on a score, whose mean is best after the second epoch."""

    valid_metric = "score"

    def on_loader_end(self, runner):
        offset = 10 * (2 * self.engine.data_rank - self.engine.data_size + 1) * (-1) ** self.epoch_step
        self.loader_metrics["score"] = [1, 3, 2, 3, 0, 0, 0, 0][self.epoch_step - 1] + offset


@pytest.mark.one_engine
@each_family
def test_best_follows_one_joint_score_across_a_resume(engine, folder):
    for epochs in (3, 5):
        runner = run(Scored, engine=engine, num_epochs=epochs, logdir=folder, resume="auto")
    assert [epoch["valid"]["score"] for epoch in runner.experiment_metrics.values()] == [1, 3, 2, 3, 0]
    assert_same(pt.load_weights(folder / "checkpoints/best"), run(num_epochs=2, **with_the_dropout_of(engine)).model)


@pytest.mark.one_engine
@each_family
def test_early_stopping_counts_across_a_stop_and_stays_ended(engine, folder):
    class Patient(Scored):
        def get_callbacks(self):
            return [pt.EarlyStoppingCallback(patience=3)]

    steps = [run(Patient, engine=engine, max_steps=n, logdir=folder, resume="auto").step for n in (20, 48, 48)]
    assert steps == [20, 30, 30]


def test_a_run_resumed_from_best_goes_on_as_an_unbroken_one(tmp_path):
    run(Scored, num_epochs=3, logdir=tmp_path)
    resumed = run(Scored, num_epochs=4, resume=tmp_path / "checkpoints/best")
    unbroken = run(Scored, num_epochs=4)
    assert_same(resumed.model, unbroken.model, 0)
    assert_same_metrics(resumed, unbroken)


def test_what_start_events_reset_is_taken_back(tmp_path):
    class Counts(pt.Callback):
        def on_epoch_start(self, runner):
            self.steps = 0
            runner.optimizer.param_groups[0]["lr"] *= 0.5

        def on_step_end(self, runner):
            self.steps += 1

        def on_epoch_end(self, runner):
            runner.epoch_metrics["train"]["steps"] = float(self.steps)

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = state["steps"]

    class Counted(Noisy):
        def get_callbacks(self):
            return [Counts()]

    for steps in (6, 8, 18):
        resumed = run(Counted, max_steps=steps, logdir=tmp_path, resume="auto")
    unbroken = run(Counted, num_epochs=3)
    assert_same(resumed.model, unbroken.model, 0)
    assert resumed.experiment_metrics == unbroken.experiment_metrics


@each_family
def test_layers_thawed_into_a_new_group_resume(engine, folder):
    class Thaws(Noisy):
        def get_optimizer(self, model):
            model[0].requires_grad_(False)
            return torch.optim.Adam(model[3].parameters(), 0.05)

        def on_step_end(self, runner):
            if self.step == 2:
                self.optimizer.add_param_group({"params": self.model[0].requires_grad_().parameters(), "lr": 0.01})

        def get_scheduler(self, optimizer):
            return None

    for steps in (4, 9):
        resumed = run(Thaws, engine=engine, max_steps=steps, logdir=folder, resume="auto")
    assert_same(resumed.model, run(Thaws, max_steps=9, **with_the_dropout_of(engine)).model)


def test_the_loss_scale_and_the_seed_resume(tmp_path):
    first = run(
        engine=pt.get_engine("de", precision="fp16", initial_loss_scale=2.0**20), seed=5, max_steps=8, logdir=tmp_path
    )
    resumed = run(engine=pt.get_engine("de", precision="fp16"), max_steps=8, logdir=tmp_path, resume="auto")
    assert first.engine.loss_scale.value < 2.0**20
    assert resumed.engine.loss_scale.state_dict() == first.engine.loss_scale.state_dict()
    assert json.loads((tmp_path / "summary.json").read_text())["settings"]["seed"] == 5


@pytest.mark.parametrize(
    ("change", "words"), [({"size": 8}, "batch size 4 then, 8 now"), ({"count": 23}, "samples 24")]
)
def test_changed_data_within_an_epoch_offers_a_restart(tmp_path, change, words):
    run(max_steps=8, logdir=tmp_path)
    before, changed = files_of(tmp_path), type("Changed", (Noisy,), change)
    with pytest.raises(pt.CheckpointError, match=f"{words}.*restart_epoch"):
        run(changed, num_epochs=2, logdir=tmp_path, resume="auto")
    assert files_of(tmp_path) == before
    restarted = run(changed, num_epochs=2, logdir=tmp_path, resume="auto", restart_epoch=True)
    assert sorted(restarted.data.loaded) == list(range(changed.count))


def test_a_fresh_runner_evaluates_a_checkpoint(tmp_path):
    trained = run(num_epochs=2, logdir=tmp_path)
    metrics = Noisy().evaluate_loader(DataLoader(points(7, 1), 4), resume=tmp_path / "checkpoints/last")
    assert metrics == trained.epoch_metrics["valid"]
