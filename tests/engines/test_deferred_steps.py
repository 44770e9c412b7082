"""On a GPU a step does not wait for its numbers. All that a run learns, logs and saves is as if it had."""

import csv
import functools
import itertools
import math

import jobs
import pytest
import torch
from jobs import also_in_full, assert_same, classify, mlp, on, points, train, warnings_heard
from simulated_cuda import host_waits, is_active
from torch import nn
from torch.nn import functional as F
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain.compute.async_read import AsyncRead
from powertrain.compute.precision import LossScale
from powertrain.compute.timestamp import Timestamp

pytestmark = pytest.mark.gpu
simulated = pytest.mark.skipif(not is_active(), reason="only the simulation counts waits")
deferring = pytest.mark.engines("de", "ddp:2", "fsdp:2")
mainly_ddp = also_in_full(deferring, "de", "ddp:2")
STEPS = 24


def batches(bad_losses=(), bad_gradients=(), empty=()):
    """Inputs, targets, and a number whose root is added to the loss: at 0 its gradient is NaN, and below its value."""
    result = []
    for step, (x, y) in enumerate(DataLoader(points(8 * STEPS), 8), 1):
        under_root = torch.ones(8)
        under_root[-1] = -1 if step in bad_losses else 0 if step in bad_gradients else 1
        result.append((x, torch.full_like(y, -100) if step in empty else y, under_root))
    return result


class Job(pt.Runner):
    verbose, grad_clip_norm, micro_batch_size = False, 0.5, 4

    def __init__(self, data, has_batchnorm=False, make_optimizer=torch.optim.AdamW, **settings):
        super().__init__(**settings)
        self.data, self.has_batchnorm, self.make_optimizer = data, has_batchnorm, make_optimizer

    def get_loaders(self):
        return {"train": self.data, "valid": batches()[:6]}

    def get_model(self):
        return nn.Sequential(nn.BatchNorm1d(4), mlp()) if self.has_batchnorm else mlp()

    def get_criterion(self):
        return nn.CrossEntropyLoss()

    def get_optimizer(self, model):
        return self.make_optimizer(model.parameters(), 0.02)

    def get_scheduler(self, optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def get_callbacks(self):
        own = [pt.CriterionCallback("logits", "targets"), pt.AccuracyCallback(), pt.SchedulerCallback(mode="batch")]
        return [*own, pt.LearningRateCallback(), *(self.callbacks or ())]

    def handle_batch(self, batch):
        x, y, under_root = batch
        logits = self.model(x)
        self.batch = {"logits": logits * (under_root + 0 * logits.sum(1)).sqrt()[:, None], "targets": y}


def finished(engine, data, callbacks=(), **arguments):
    runner = Job(data, engine=engine, **arguments)
    runner.callbacks = list(callbacks)
    runner.run()
    return runner


def plain_loop(data, has_batchnorm, make_optimizer):
    """On the CPU. Returns the model, and the loss and the rate of each step."""
    model = nn.Sequential(nn.BatchNorm1d(4), mlp()) if has_batchnorm else mlp()
    optimizer, rows = make_optimizer(model.parameters(), 0.02), []
    for step, (x, y, under_root) in enumerate(data):
        optimizer.param_groups[0]["lr"] = rate = 0.02 * 0.9**step
        optimizer.zero_grad()
        before = [buffer.clone() for buffer in model.buffers()]
        logits = torch.cat([model(part) for part in x.split(4)])
        loss = F.cross_entropy(logits * (under_root + 0 * logits.sum(1)).sqrt()[:, None], y)
        if (y == -100).all():
            rows.append((None, rate))
            continue
        rows.append((loss.item(), rate))
        loss.backward()
        if not loss.isfinite():
            for buffer, old in zip(model.buffers(), before):
                buffer.copy_(old)
        elif nn.utils.clip_grad_norm_(model.parameters(), 0.5).isfinite():
            optimizer.step()
    return model, rows


def with_momentum(parameters, rate):
    return torch.optim.SGD(parameters, rate, momentum=0.9)


def rows_of(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def waits_by_step(waits):
    return on(batch_start=lambda runner: waits.setdefault((runner.loader_key, runner.loader_batch_step), host_waits()))


def steady(waits, key="train", first=8):
    """The first steps have the run's own checks."""
    counts = [count for (loader, step), count in waits.items() if loader == key and step >= first]
    return [after - before for before, after in itertools.pairwise(counts)]


@simulated
@deferring
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_steady_step_does_not_wait(engine, precision, folder):
    waits, loggers = {}, [pt.ConsoleLogger(progress_bar=True)]
    runner = Job(batches(), True, engine=engine.replace(precision=precision), logdir=folder, self_check=False)
    runner.callbacks = [waits_by_step(waits), pt.ThroughputCallback(), pt.MemoryCallback(1), pt.EMACallback()]
    runner.loggers = loggers
    runner.run()
    assert steady(waits, first=3) == [0] * (STEPS - 4)
    assert steady(waits, "valid", first=1) == [0] * 4
    engine.barrier()
    rows = rows_of(folder / "steps.csv")
    assert [int(row["step"]) for row in rows] == list(range(1, STEPS + 1))
    assert all(row[name] for row in rows for name in ("loss", "accuracy01", "samples_per_second", "host_memory"))


@simulated
def test_a_slow_device_is_waited_for_once_in_ten_steps_and_never_runs_dry(monkeypatch):
    reads, waited, waits = [], [], {}
    start, tolist = AsyncRead.__init__, AsyncRead.tolist

    def has_arrived(read):
        """A read arrives only when the host has waited for it, or for a later one."""
        read._has_arrived = bool(waited) and reads.index(read) <= waited[-1][0]
        return read._has_arrived

    def noting_waits(read):
        if not read.has_arrived():
            waited.append((reads.index(read), len(reads) - 1))
            read._copied.synchronize()
        return tolist(read)

    monkeypatch.setattr(AsyncRead, "__init__", lambda read, vector: (start(read, vector), reads.append(read))[0])
    monkeypatch.setattr(AsyncRead, "has_arrived", has_arrived)
    monkeypatch.setattr(AsyncRead, "tolist", noting_waits)
    finished(pt.get_engine("de", device="cuda"), batches() * 2, [waits_by_step(waits)], self_check=False)
    assert [step for step, count in enumerate(steady(waits, first=3)) for _ in range(count)] == [10, 20, 30, 40]
    assert [latest - awaited for awaited, latest in waited[:4]] == [2] * 4


@deferring
@pytest.mark.parametrize("has_batchnorm", [False, True])
@pytest.mark.parametrize("make_optimizer", [torch.optim.AdamW, with_momentum])
def test_skipped_updates_logs_and_rates_are_a_plain_loops(engine, has_batchnorm, make_optimizer, folder):
    data = batches(bad_losses=(9, 10, STEPS), bad_gradients=(13,), empty=(16,))
    with warnings_heard() as heard:
        runner = finished(engine, data, has_batchnorm=has_batchnorm, make_optimizer=make_optimizer, logdir=folder)
    model, expected = plain_loop(data, has_batchnorm, make_optimizer)
    assert_same(pt.load_weights(folder / "checkpoints/last"), model)
    assert runner.epoch_metrics["train"]["skipped_steps"] == 4
    finite = [loss for loss, _ in expected if loss is not None and math.isfinite(loss)]
    assert runner.epoch_metrics["train"]["loss"] == pytest.approx(sum(finite) / len(finite), abs=1e-5)
    if engine.rank == 0:
        said = [" ".join(line.split()[1:8:6]) for line in heard if "not finite" in line]
        assert said == ["loss 9", "loss 10", "gradient 13", f"loss {STEPS}"]
        rows = rows_of(folder / "steps.csv")
        assert [float(row["lr"]) for row in rows] == pytest.approx([rate for _, rate in expected])
        assert [float(row["lr/0"]) for row in rows] == pytest.approx([rate for _, rate in expected])
        losses = [float(row["loss"]) if row["loss"] else None for row in rows]
        assert losses == pytest.approx([loss for loss, _ in expected], abs=1e-5, nan_ok=True)


@mainly_ddp
def test_the_loss_scale_follows_the_schedule_that_it_has_on_the_host(engine, folder):
    engine, data = engine.replace(precision="fp16", initial_loss_scale=2.0**12), batches((9,), (13,), (16,))
    interval, LossScale.GROWTH_INTERVAL = LossScale.GROWTH_INTERVAL, 2
    try:
        on_host = finished(engine, data, [on(global_batch_end=lambda runner: None)], logdir=folder / "host")
        state = on_host.engine.loss_scale.state_dict()
        on_device = finished(engine.replace(), data, logdir=folder / "device")
    finally:
        LossScale.GROWTH_INTERVAL = interval
    assert on_device.engine.loss_scale.state_dict() == state
    assert on_device.epoch_metrics == on_host.epoch_metrics
    assert on_device.epoch_metrics["train"]["skipped_steps"] > 2
    assert_same(*(pt.load_weights(folder / name / "checkpoints/last") for name in ("device", "host")), tolerance=0)


@mainly_ddp
def test_code_that_reads_a_steps_numbers_gets_them_on_one_rank_alone(engine, folder):
    seen, data = {}, batches(bad_losses=(12,))

    def look(runner):
        runner.log_metric("mine", runner.step)
        if runner.engine.rank == 0 and runner.step % 3 == 0:
            seen[runner.step] = runner.callback_context.is_batch_counted, dict(runner.batch_metrics)

    runner = finished(engine, data, [on(step_end=look)], logdir=folder)
    assert type(runner.batch_metrics) is dict and "accuracy01" in runner.batch_metrics
    if engine.rank == 0:
        rows = rows_of(folder / "steps.csv")
        assert [float(row["mine"]) for row in rows] == list(range(1, STEPS + 1))
        assert [step for step, (is_counted, _) in seen.items() if not is_counted] == [12]
        expected = [loss for loss, _ in plain_loop(data, False, torch.optim.AdamW)[1][2::3]]
        assert [metrics["loss"] for _, metrics in seen.values()] == pytest.approx(expected, abs=1e-5, nan_ok=True)


@mainly_ddp
def test_a_users_logger_is_called_at_each_steps_end(engine):
    calls = []

    class Own(pt.Logger):
        def log_metrics(self, metrics, scope, runner):
            if scope == "batch" and runner.is_train_loader:
                calls.append((runner.step, runner.scheduler.last_epoch))

    runner = Job(batches(), engine=engine)
    runner.loggers = [Own()]
    runner.run()
    assert calls == ([] if engine.rank else [(step, step) for step in range(1, STEPS + 1)])


@mainly_ddp
@pytest.mark.parametrize("how", ["stop", "error", "validation"])
def test_a_run_that_is_interrupted_has_all_steps_in_its_logs_and_resumes(engine, how, folder):
    data = batches(bad_losses=(14,))

    def interrupt(runner):
        if runner.step == 14 and runner.is_train_loader and not runner.is_resumed:
            raise ValueError("planted")

    unbroken = finished(engine, data, logdir=folder / "unbroken")
    settings = {"logdir": folder / "broken", "resume": "auto"}
    if how == "error":
        with pytest.raises(ValueError, match="planted"):
            finished(engine, data, [on(batch_start=interrupt)], **settings)
    elif how == "stop":
        finished(engine, data, [on(step_end=lambda runner: runner.step == 14 and runner.stop())], **settings)
    else:
        settings["valid_every_steps"] = 7
    resumed = finished(engine, data, [on()] if how != "validation" else [], **settings)
    assert resumed.epoch_metrics["train"] == pytest.approx(unbroken.epoch_metrics["train"], abs=1e-7)
    engine.barrier()
    assert rows_of(folder / "broken/steps.csv") == rows_of(folder / "unbroken/steps.csv")


@mainly_ddp
def test_raising_on_a_nan_does_so_at_its_step(engine):
    runner = Job(batches(bad_losses=(11,)), engine=engine, on_nonfinite="raise")
    with pytest.raises(pt.NonFiniteError, match="at step 11"):
        runner.run()
    assert runner.step == 10


def test_a_tensor_that_is_logged_after_a_step_has_that_steps_value(tmp_path):
    count = torch.zeros(())
    log = on(step_end=lambda runner: runner.log_metric("count", count.add_(1)))
    finished(pt.get_engine("de", device="cuda"), batches(), [log], logdir=tmp_path)
    assert [float(row["count"]) for row in rows_of(tmp_path / "steps.csv")] == list(range(1, STEPS + 1))


@simulated
def test_a_pinned_buffer_that_the_loader_fills_again_is_not_overwritten_in_flight():
    """The simulation would raise for the race."""
    buffer, data, waits = torch.empty(8, 4).pin_memory(), [batch[:2] for batch in batches()], {}
    refilled = ((buffer.copy_(x), y) for x, y in data)
    runner = train(pt.get_engine("de", device="cuda"), classify, mlp(), refilled, callbacks=[waits_by_step(waits)])
    assert set(steady(waits)) == {1}
    assert_same(runner.model, jobs.plain_loop(mlp(), data))


def test_throughput_is_timed_on_the_device_while_the_host_is_ahead(monkeypatch):
    monkeypatch.setattr(Timestamp, "seconds_since", lambda *_: 100.0)
    runner = finished(pt.get_engine("de", device="cuda"), batches(), [pt.ThroughputCallback()], self_check=False)
    assert runner.epoch_metrics["train"]["step_seconds"] == 100


@pytest.mark.parametrize("how", ["hook", "global hook", "wrapper"])
def test_the_users_code_around_the_optimizers_step_sees_no_skipped_update(how, request):
    engine, model, calls = pt.get_engine("de", device="cuda"), mlp(), []
    optimizer = torch.optim.Adam(model.parameters())
    if how == "wrapper":
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
        step = optimizer.step
        optimizer.step = functools.wraps(step)(lambda: calls.append(1) or step())
    else:
        register = optimizer.register_step_post_hook if how == "hook" else register_optimizer_step_post_hook
        request.addfinalizer(register(lambda *_: calls.append(1)).remove)
    data = [(x * math.nan if step == 9 else x, y) for step, (x, y, _) in enumerate(batches())]
    train(engine, classify, model, data, optimizer=optimizer, self_check=False)
    assert len(calls) == STEPS - 1


@pytest.mark.engines("de", "ddp:2")
def test_a_first_gradient_in_a_skipped_step_leaves_sgd_no_garbage(engine):
    def loss(model, x, y, step):
        return F.cross_entropy(model["late"](model["early"](x)) if step >= 9 else model["early"](x), y)

    def build():
        model = nn.ModuleDict({"early": mlp(), "late": nn.Linear(3, 3)})
        return model, torch.optim.SGD(model["early"].parameters(), 0.1, momentum=0.9, fused=True)

    data = [(x * math.nan if step == 9 else x, y) for step, (x, y, _) in enumerate(batches())]
    (model, optimizer), (expected, plain) = build(), build()
    for one, its in ((model, optimizer), (expected, plain)):
        its.add_param_group({"params": one["late"].parameters()})
    train(engine, lambda runner, batch: loss(runner.model, *batch, runner.step), model, data, optimizer=optimizer)
    for step, batch in enumerate(data):
        if step != 9:
            plain.zero_grad()
            loss(expected, *batch, step).backward()
            plain.step()
    assert_same(model, expected)
