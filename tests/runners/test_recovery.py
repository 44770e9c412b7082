"""A job with min_nproc loses workers in real processes, and is compared with an unbroken run."""

import atexit
import copy
import csv
import functools
import json
import os
import signal
import time

import fsspec
import psutil
import pytest
import torch
from buckets import moto_server
from exact_jobs import Job, StreamJob, bits_of, rows
from faults import Fault, Faults, RowsInFile, StepsOfProcess, break_device, die, freeze, get_stuck
from jobs import processes
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import powertrain as pt
from powertrain.callbacks.base import listed
from powertrain.checkpoints.reader import Checkpoint

pytestmark = pytest.mark.slow
full = pytest.mark.full


@pytest.fixture
def elastic(request):
    def build(name="ddp", nproc=3, min_nproc=1, **options):
        options = {"device": request.config.getoption("device"), "timeout": 120, **processes(nproc), **options}
        return pt.get_engine(name, min_nproc=min_nproc, **options)

    return build


def hybrid(elastic, **options):
    return elastic("fsdp", 4, 2, replicas=2, min_block_parameters=1, **options)


def disturbed(kind, folder, faults=(), size=0, **settings):
    """An exact job of three steps an epoch. Torchmetrics would take each new worker seconds to import."""

    class Disturbed(kind):
        def get_callbacks(self):
            metrics = [pt.AccuracyCallback(), pt.PrecisionRecallF1Callback(), pt.DiceCallback("shares", "mask")]
            others = [pt.GradientNormCallback(2), pt.EMACallback(0.7), pt.SchedulerCallback(mode="batch")]
            others += getattr(self, "more_callbacks", list)()
            return [*metrics, *others, Faults(folder, faults, size), StepsOfProcess(folder)]

        def get_scheduler(self, optimizer):
            return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)

        def get_loggers(self):
            return [RowsInFile(folder / "rows")]

    folder.mkdir()
    return Disturbed(logdir=folder / "logs", **settings)


def run_both(kind, tmp_path, engine, faults, size=0, **settings):
    """Returns the recoveries, once all that the two runs have left has proved the same."""
    folder, unbroken = tmp_path / "disturbed", tmp_path / "unbroken"
    job = disturbed(kind, folder, faults, size, engine=engine, **settings)
    job.run()
    reference = disturbed(kind, unbroken, engine=pt.get_engine("de", device=engine.device.type), **settings)
    reference.run()
    witness = job.callbacks[-2]
    witness.assert_all_have_struck()
    assert bits_of(folder / "logs") == bits_of(unbroken / "logs")
    best = (pt.load_weights(run / "logs/checkpoints/best") for run in (folder, unbroken))
    torch.testing.assert_close(*best, rtol=0, atol=0)
    torch.testing.assert_close(job.model.state_dict(), reference.model.state_dict(), rtol=0, atol=0)
    assert job.experiment_metrics == reference.experiment_metrics
    seen = StepsOfProcess(folder).by_process()
    assert not any(map(psutil.pid_exists, seen))
    assert not (folder / "on_exception").exists()
    recoveries = json.loads((folder / "logs/summary.json").read_text())["recoveries"]
    if not any(one["restarted"] for one in recoveries):
        assert witness.steps == list(range(1, job.step + 1))
        assert all(steps == sorted(set(steps)) for steps in seen.values())
        assert (folder / "rows").read_text() == (unbroken / "rows").read_text()
    return recoveries


EVERYWHERE = [
    Fault("on_batch_start", 0, (1,)),
    Fault("forward", 4, (0,)),
    Fault("collective", 7, (1,)),
    Fault("validation", 9, (0,)),
    Fault("on_step_end", 11, (0,)),
    Fault("on_global_batch_end", 13, (1,)),
    Fault("validation", 16, (1,)),
    Fault("on_epoch_end", 18, (0,)),
    Fault("on_epoch_start", 21, (1,)),
    Fault("on_experiment_end", 24, (0,)),
]


@pytest.mark.costly
@pytest.mark.portable
@pytest.mark.every_torch
def test_ddp_outlives_workers_anywhere_in_a_run(tmp_path, elastic):
    settings = {"num_epochs": 8, "valid_every_steps": 8, "checkpoint_every": 2}
    recoveries = run_both(Job, tmp_path, elastic(), EVERYWHERE, size=3, **settings)
    assert sum(len(one["causes"]) for one in recoveries) == len(EVERYWHERE)
    assert not any(one["restarted"] for one in recoveries)
    assert sum(one["joined"] for one in recoveries) >= len(EVERYWHERE) - 1
    assert recoveries[0]["causes"] == ["Worker 1 was killed by SIGKILL."]


@full
@pytest.mark.every_torch
def test_hybrid_sharding_outlives_workers_anywhere_in_a_run(tmp_path, elastic):
    settings = {"num_epochs": 8, "valid_every_steps": 8, "checkpoint_every": 2}
    recoveries = run_both(Job, tmp_path, hybrid(elastic), EVERYWHERE, size=4, **settings)
    assert not any(one["restarted"] for one in recoveries)


def test_shards_of_a_stream_and_of_the_weights_pass_to_other_ranks(tmp_path, elastic):
    """Ranks 0 and 3 are of different replicas, and hold different shards. Ranks 1 and 3 hold the same."""
    faults = [Fault("forward", 2, (0, 3)), Fault("validation", 6, (2,)), Fault("on_batch_start", 10, (1, 3))]
    shards = [[3] * 6, [4] * 6, [2] * 4, [3] * 6, [3] * 2]
    recoveries = run_both(StreamJob, tmp_path, hybrid(elastic), faults, size=4, shards=shards, checkpoint_every=4)
    assert [one["step"] for one in recoveries if one["restarted"]] == [8]


@full
def test_a_frozen_worker_and_a_stuck_one_are_replaced(tmp_path, elastic):
    faults = [Fault("forward", 1, (0,), freeze), Fault("on_batch_start", 4, (1,), get_stuck)]
    recoveries = run_both(Job, tmp_path, elastic(heartbeat_timeout=4, timeout=8), faults, size=3)
    causes = [cause for one in recoveries for cause in one["causes"]]
    assert causes[0] == "Worker 0 has been silent for 4 s."
    assert "Stuck: rank 1" in causes[1]
    assert "get_stuck" in causes[1]
    assert causes[2].endswith("is stuck.")


@full
def test_a_loss_within_a_recovery_and_one_before_the_first_step(tmp_path, elastic):
    faults = [Fault("on_experiment_start", 0, (1,)), Fault("forward", 1, (2,)), Fault("on_experiment_start", 1, (0,))]
    recoveries = run_both(Job, tmp_path, elastic(), faults, size=3)
    assert [one["restarted"] for one in recoveries[:2]] == [True, False]
    assert len(recoveries[1]["causes"]) == 2


@full
@pytest.mark.parametrize("step", [1, 4])
def test_a_job_without_a_copy_restarts_from_its_checkpoint_or_its_start(tmp_path, elastic, step):
    engine = elastic("fsdp", 2, 2, min_block_parameters=1)
    (recovery,) = run_both(Job, tmp_path, engine, [Fault("forward", step, (1,))])
    assert (recovery["restarted"], recovery["step"]) == (True, 3 * (step // 3))


@full
def test_a_run_that_stops_within_an_epoch_and_waits_for_its_workers(tmp_path, elastic):
    faults = [Fault("forward", 3, (0,)), Fault("validation", 5, (1,)), Fault("on_experiment_end", 5, (2,))]
    recoveries = run_both(Job, tmp_path, elastic(min_nproc=3, load_balance=True), faults, max_steps=5)
    assert [one["world_size"] for one in recoveries] == [3, 3, 3]


class Elaborate(Job):
    """Two train loaders, of which one is a stream with a state, and callbacks that change the run as it goes."""

    load_best_on_end, keep_last = True, 2

    def get_loaders(self):
        return {"train": super().get_loaders()["train"], "train too": Counting(), "valid": DataLoader(rows(23, 1), 10)}

    def more_callbacks(self):
        frozen = pt.FreezeCallback("stem", unfreeze_step=7)
        return [
            frozen,
            pt.SWACallback(2, evaluate=False, apply_on_end=False),
            pt.EarlyStoppingCallback(2),
            SavesAtSix(),
        ]


class Counting:
    position = 0

    def __iter__(self):
        while self.position < 2:
            self.position += 1
            yield list(rows(9, self.position).tensors)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class SavesAtSix(pt.Callback):
    def on_step_end(self, runner):
        if runner.step == 6:
            runner.save_checkpoint(runner.logdir / "six")


@full
@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_a_run_with_many_features_ends_as_an_unbroken_one(tmp_path, elastic, name):
    engine = (elastic if name == "ddp" else functools.partial(hybrid, elastic))(activation_checkpointing="Block")
    places = {3: "forward", 4: "forward", 6: "on_step_end", 7: "forward", 10: "validation", 14: "collective"}
    faults = [Fault(place, step, (step % 2,)) for step, place in places.items()]
    recoveries = run_both(Elaborate, tmp_path, engine, faults, size=engine.world_size, num_epochs=30)
    assert not any(one["restarted"] for one in recoveries)
    assert saved_step(tmp_path / "disturbed/logs") < 150
    six = (pt.load_weights(tmp_path / run / "logs/six") for run in ("disturbed", "unbroken"))
    torch.testing.assert_close(*six, rtol=0, atol=0)


# Ordinary runs, against a plain loop


def data():
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randn(48, 6, generator=generator), torch.randn(48, 1, generator=generator))


class Scaled(nn.Sequential):
    scale = 1.0

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 1))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += self.training
        return super().forward(x) * self.scale


class Plain(pt.Runner):
    """All that its events do to the model has to reach a new worker, and once only."""

    verbose, num_epochs, self_check = False, 3, False

    def handle_batch(self, batch):
        return F.mse_loss(self.model(batch[0]), batch[1])

    handle = None

    def on_experiment_start(self, runner):
        self.model[1].register_forward_hook(lambda layer, inputs, output: 2 * output)
        self.model.scale *= 0.5

    def on_epoch_start(self, runner):
        self.handle = self.handle or self.model[0].register_forward_hook(lambda layer, inputs, output: output + 1)

    def on_step_end(self, runner):
        self.optimizer.param_groups[0]["lr"] *= 0.9
        self.callbacks[0].strike("after the rate", runner)
        self.engine.barrier()

    def on_epoch_end(self, runner):
        self.model.scale *= 0.9


def train_plain(engine, faults, loader=None, runner=None, **settings):
    model = Scaled()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)
    loaders = {"train": loader or DataLoader(data(), 12)}
    (runner or Plain()).train(
        model=model, optimizer=optimizer, loaders=loaders, callbacks=listed(faults), engine=engine, **settings
    )
    return model


@pytest.mark.parametrize("name", ["ddp", pytest.param("fsdp", marks=full)])
def test_passed_objects_end_as_in_a_plain_loop_without_a_logdir(tmp_path, elastic, name):
    engine = elastic() if name == "ddp" else hybrid(elastic)
    plan = [Fault("forward", 2, (0,)), Fault("on_epoch_end", 4, (1,)), Fault("forward", 6, (0, 1))]
    plan += [Fault("after the rate", 9, (1,)), Fault("forward", 11, (2,), break_device)]
    faults = Faults(tmp_path, plan, engine.world_size)
    steps = faults.steps
    model = train_plain(engine, faults)

    expected = Scaled()
    expected[1].register_forward_hook(lambda layer, inputs, output: 2 * output)
    optimizer = torch.optim.AdamW([p for p in expected.parameters() if p.requires_grad], 0.01)
    expected[0].register_forward_hook(lambda layer, inputs, output: output + 1)
    expected.scale *= 0.5
    for _ in range(3):
        for x, y in DataLoader(data(), 12):
            F.mse_loss(expected(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] *= 0.9
        expected.scale *= 0.9
    faults.assert_all_have_struck()
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-6)
    assert steps == list(range(1, 13))


class Growing(pt.Runner):
    """Its hooks make a collective, and it replaces its optimizer."""

    verbose, num_epochs, micro_batch_size, exact, save_frozen = False, 3, 4, True, False

    def get_loaders(self):
        return {"train": DataLoader(data(), 12, num_workers=1)}

    def get_model(self):
        return nn.Sequential(*self.engine.broadcast(Scaled()))

    def get_optimizer(self, model):
        kind = torch.optim.SGD if self.step > 4 else torch.optim.Adam
        return kind([p for p in model.parameters() if p.requires_grad], 0.01)

    def on_step_end(self, runner):
        if self.step == 5:
            self.optimizer = self.get_optimizer(self.model)

    def handle_batch(self, batch):
        return F.mse_loss(self.model(batch[0]), batch[1])


@full
def test_hooks_that_communicate_and_objects_that_have_changed_are_built_again(tmp_path, elastic):
    faults = Faults(tmp_path, [Fault("forward", 2, (0,)), Fault("forward", 7, (1,))], 3)
    job, reference = Growing(engine=elastic(), logdir=tmp_path / "logs"), Growing()
    job.callbacks = [faults]
    job.run()
    reference.run()
    faults.assert_all_have_struck()
    torch.testing.assert_close(job.model.state_dict(), reference.model.state_dict(), rtol=0, atol=0)
    assert "2.weight" not in pt.load_weights(tmp_path / "logs/checkpoints/last")


@full
def test_a_generator_is_built_again_and_a_hook_that_is_lost_is_named(tmp_path, elastic, capfd):
    class Once(Growing):
        num_epochs = 1

        def get_loaders(self):
            return {"train": (batch for batch in DataLoader(data(), 8))}

        def get_model(self):
            return nn.Sequential(*Scaled())

        def get_optimizer(self, model):
            return torch.optim.Adam(model.parameters())

        def on_step_end(self, runner):
            if self.step == 1:
                self.model.register_forward_hook(lambda *_: None)

    job, reference = Once(engine=elastic()), Once()
    job.callbacks = [Faults(tmp_path, [Fault("forward", 2, (0,))], 3)]
    job.run()
    reference.run()
    torch.testing.assert_close(job.model.state_dict(), reference.model.state_dict(), rtol=0, atol=0)
    assert "had 2 of your hooks before the recovery, and has 1 now" in capfd.readouterr().err


@full
def test_a_replacement_that_cannot_start_does_not_cost_the_others_their_work(tmp_path, elastic):
    class Broken(Growing):
        def get_model(self):
            if self.is_resumed:
                raise OSError("no weights")
            return nn.Sequential(*Scaled())

    job = Broken(engine=elastic(nproc=2, min_nproc=2), logdir=tmp_path / "logs")
    job.callbacks = [Faults(tmp_path, [Fault("forward", 2, (0,))])]
    with pytest.raises(pt.WorkerError, match=r"5 times in a row.* OSError: no weights"):
        job.run()
    assert saved_step(tmp_path / "logs") == 2


@full
def test_a_replacement_that_is_stuck_as_it_builds_is_replaced(tmp_path, elastic, caplog):
    class Stuck(Job):
        def get_model(self):
            if self.is_resumed and not (tmp_path / "stuck").exists():
                (tmp_path / "stuck").touch()
                get_stuck()
            return super().get_model()

        def on_step_end(self, runner):
            time.sleep(0.5)
            if self.step > 3 and self.engine.world_size == 2:
                self.stop()

    faults = [Fault("forward", 2, (1,))]
    disturbed(Stuck, tmp_path / "run", faults, engine=elastic(nproc=2, timeout=30), num_epochs=60).run()
    assert "Worker 1 has not been ready to join for 30 s." in caplog.text
    recoveries = json.loads((tmp_path / "run/logs/summary.json").read_text())["recoveries"]
    assert [one["world_size"] for one in recoveries] == [1, 2]


@full
def test_lazy_init_and_an_evaluation_after_the_run(tmp_path, elastic):
    run_both(Job, tmp_path, hybrid(elastic, lazy_init=True), [Fault("forward", 1, (0,))], size=4)
    job = Job(resume=tmp_path / "unbroken/logs/checkpoints/last")
    loader, faults = job.get_loaders()["valid"], Faults(tmp_path, [Fault("validation", 0, (1,))])
    expected = copy.deepcopy(job).evaluate_loader(loader, callbacks=[])
    assert job.evaluate_loader(loader, callbacks=[faults], engine=elastic()) == expected
    faults.assert_all_have_struck()


@full
def test_a_step_that_overflows_halves_the_loss_scale_once(tmp_path, elastic):
    """The first rank's all-reduce is over when the second is lost, as it shares its tally."""

    class Lossy(pt.PrecisionRecallF1Callback):
        def on_batch_end(self, runner):
            self.runner = runner

        def step_tally(self, key):
            faults.strike("before the commit", self.runner)
            return {}

    faults = Faults(tmp_path, [Fault("before the commit", 0, (1,))], 2)
    options = {"precision": "fp16", "initial_loss_scale": 2.0**40}
    train_plain(elastic(nproc=2, **options), [faults, Lossy()], logdir=tmp_path / "logs", max_steps=3)
    faults.assert_all_have_struck()
    assert Checkpoint(tmp_path / "logs/checkpoints/last").read("run")["loss_scale"]["value"] == 2.0**37


@full
def test_a_time_limit_counts_from_the_start_of_the_job(tmp_path, elastic):
    plan = [Fault("on_batch_start", 1, (0,), lambda: (time.sleep(6), die()))]
    runner = Plain()
    train_plain(elastic(), [Faults(tmp_path, plan), pt.TimeLimitCallback(0.1)], runner=runner)
    assert runner.step <= 3


@full
@pytest.mark.library
def test_logs_and_checkpoints_in_a_bucket_pass_to_a_new_rank_0(tmp_path, elastic):
    with moto_server() as server:
        logdir = f"{server.new_bucket()}/run"
        faults = Faults(tmp_path, [Fault("forward", 2, (0,)), Fault("forward", 7, (0,))], 2)
        model = train_plain(elastic(nproc=2), faults, logdir=logdir)
        with fsspec.open(f"{logdir}/steps.csv", "r") as file:
            assert [int(row["step"]) for row in csv.DictReader(file)] == list(range(1, 13))
        torch.testing.assert_close(pt.load_weights(f"{logdir}/checkpoints/last"), dict(model.state_dict()))
    faults.assert_all_have_struck()


# What ends the job


def saved_step(logdir):
    return Checkpoint(logdir / "checkpoints/last").position["step"]


def fail():
    raise ZeroDivisionError("a bad batch")


def test_an_exception_ends_the_job_with_a_save(tmp_path, elastic):
    faults = Faults(tmp_path, [Fault("forward", 1, (0,)), Fault("on_batch_start", 3, (1,), fail)], 3)
    with pytest.raises(ZeroDivisionError, match="a bad batch"):
        train_plain(elastic(), faults, logdir=tmp_path / "logs")
    assert 3 in [Checkpoint(path.parent).position["step"] for path in tmp_path.glob("logs/**/manifest.json")]


def test_a_failure_that_keeps_coming_back_ends_the_job_with_a_save(tmp_path, elastic):
    faults = Faults(tmp_path, [Fault("forward", 2, (1,), times=100)])
    with pytest.raises(pt.WorkerError, match=r"5 times.* was killed by SIGKILL"):
        train_plain(elastic(nproc=2, min_nproc=2), faults, logdir=tmp_path / "logs")
    assert saved_step(tmp_path / "logs") == 2


@full
def test_the_last_copy_without_a_logdir_is_an_error(tmp_path, elastic):
    with pytest.raises(pt.WorkerError, match="without a logdir there is no checkpoint"):
        train_plain(elastic(nproc=2), Faults(tmp_path, [Fault("forward", 2, (0, 1))]))


@full
def test_a_signal_within_a_recovery_saves_and_stops(tmp_path, elastic):
    plan = [
        Fault("forward", 2, (0,)),
        Fault("on_experiment_start", 2, (0,), lambda: signal.raise_signal(signal.SIGTERM)),
    ]
    plan.append(Fault("on_batch_start", 0, (1,), lambda: atexit.register((tmp_path / "exited").touch)))
    with pytest.raises(pt.Interrupted):
        train_plain(elastic(), Faults(tmp_path, plan), logdir=tmp_path / "logs")
    assert (tmp_path / "exited").exists()
    assert saved_step(tmp_path / "logs") in (2, 3)


class OwnState(Plain):
    def state_dict(self):
        return {"last": os.getpid()}


class Gathering(Plain):
    def state_dict(self):
        return {"all": self.engine.gather_objects(0)}


class Manual(Plain):
    def handle_batch(self, batch):
        self.engine.backward(super().handle_batch(batch))


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (OwnState, "the state_dict of the runner, which differs between the ranks under 'last'"),
        pytest.param(Gathering, "a state_dict that communicates", marks=full),
        pytest.param(Manual, "a manual step", marks=full),
        pytest.param(Plain, "the loader 'train', which is split by rank", marks=full),
    ],
)
def test_what_no_other_rank_could_take_over_is_refused(tmp_path, elastic, kind, words):
    loader = pt.PerProcess(DataLoader(data(), 12)) if kind is Plain else None
    with pytest.raises(pt.UnsupportedError, match=words):
        train_plain(elastic(nproc=2), Faults(tmp_path, []), loader, kind())


def test_bad_options_are_refused_before_any_process_starts(monkeypatch):
    with pytest.raises(pt.ConfigError, match="min_nproc=3 is more than the job's 2"):
        pt.get_engine("ddp", nproc=2, min_nproc=3, device="cpu")
    with pytest.raises(pt.ConfigError, match="min_nproc"):
        pt.get_engine("tp", min_nproc=1, device="cpu")
    torchrun = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    for name, value in torchrun.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(pt.UnsupportedError, match="not with torchrun"):
        pt.get_engine("ddp", min_nproc=1, device="cpu")
