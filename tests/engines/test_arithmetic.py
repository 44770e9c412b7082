"""Small inputs with values worked out by hand."""

import logging
import math

import pytest
import torch
from jobs import Scripted, also_in_full, assert_same, classify, everywhere, identity, mlp, on, plain_loop, points, train
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import powertrain as pt


class Weights(nn.Module):
    def __init__(self, *values):
        super().__init__()
        self.w = nn.Parameter(torch.tensor(values))

    def forward(self):
        return self.w.float() * 1


class Table(nn.Module):
    """The same weights as the rows of a layer, which tensor parallel can cut."""

    def __init__(self, *values):
        super().__init__()
        self.rows, self.count = nn.Embedding.from_pretrained(torch.tensor(values)[:, None], freeze=False), len(values)

    @property
    def w(self):
        return self.rows.weight[:, 0]

    def forward(self):
        return self.rows(torch.arange(self.count))[:, 0].float()


def weights(engine, *values):
    return (Table if engine.name == "tp" else Weights)(*values)


def mean_of_batch(runner, batch):
    return batch.mean() + 0 * runner.model().sum()


@everywhere
def test_epoch_loss_is_the_mean_over_samples(engine):
    loader = DataLoader(torch.tensor([0.0, 0, 0, 0, 10]), 4)
    runner = train(engine, mean_of_batch, weights(engine, 1.0), {"train": loader, "valid": loader})
    assert runner.epoch_metrics["train"]["loss"] == runner.epoch_metrics["valid"]["loss"] == 2.0


@everywhere
@pytest.mark.parametrize(("count", "batch_size"), [(7, 4), (7, 7), (2, 4)])
def test_each_validation_sample_counts_once(engine, count, batch_size):
    targets = torch.tensor([1] + [0] * (count - 1))
    loader = DataLoader(TensorDataset(torch.tensor([[1.0, 0.0]] * count), targets), batch_size)
    runner = pt.SupervisedRunner(engine=engine)
    metrics = runner.evaluate_loader(loader, model=identity(engine, 2), callbacks=[pt.AccuracyCallback()])
    assert metrics == {"accuracy01": pytest.approx((count - 1) / count, abs=1e-12)}


class AUC(pt.Callback):
    def on_loader_start(self, runner):
        self.rows = []

    def on_batch_end(self, runner):
        self.rows.append(torch.stack(runner.batch, 1))

    def on_loader_end(self, runner):
        scores, labels = runner.engine.gather(torch.cat(self.rows) if self.rows else torch.empty(0)).T
        runner.loader_metrics["auc"] = (scores[labels == 1, None] > scores[labels == 0]).float().mean()


@everywhere
@pytest.mark.parametrize("batch_size", [4, 1])
def test_a_whole_set_metric_sees_the_whole_set(engine, batch_size):
    loader = DataLoader(TensorDataset(torch.tensor([0.1, 0.2, 0.8, 0.9]), torch.tensor([0.0, 1, 0, 1])), batch_size)
    runner = Scripted(lambda runner, batch: None, engine=engine)
    assert runner.evaluate_loader(loader, model=weights(engine, 1.0), callbacks=[AUC()]) == {"auc": 0.75}


@everywhere
@pytest.mark.parametrize("micro_batches", [2, 3])
def test_pieces_count_by_their_tokens(engine, micro_batches):
    labels = torch.tensor([[4, -100, -100], [0, 0, 0], [-100, -100, -100]])[:micro_batches]

    def token_loss(runner, batch):
        mask = batch["labels"] != -100
        return (batch["labels"] * runner.model() * mask).sum() / mask.sum()

    loader = DataLoader([{"labels": row} for row in labels], micro_batches)
    runner = train(engine, token_loss, weights(engine, 1.0), loader, micro_batch_size=1)
    assert runner.epoch_metrics["train"]["loss"] == 1.0
    assert runner.model.w.item() == pytest.approx(0.9)


@everywhere
def test_a_batch_with_no_tokens_makes_no_update(engine):
    loader = DataLoader([{"labels": torch.tensor([-100, -100])}] * 2 + [{"labels": torch.tensor([1, 1])}], 2)
    model = weights(engine, 1.0)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, weight_decay=1.0)

    def loss(runner, batch):
        return runner.model().sum() / (batch["labels"] != -100).any()

    runner = train(engine, loss, model, loader, optimizer=optimizer, on_nonfinite="raise")
    assert (runner.step, runner.epoch_metrics["train"]["loss"]) == (2, 1.0)
    assert model.w.item() == pytest.approx(0.8)


@everywhere
@pytest.mark.parametrize("micro_batch_size", [None, 1, 3])
def test_a_scheduler_steps_once_an_update(engine, micro_batch_size):
    model, rates = weights(engine, 1.0), []
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    callbacks = [pt.SchedulerCallback(mode="batch"), on(step_end=lambda r: rates.append(r.batch_metrics["lr"]))]
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.1)
    loader = DataLoader(torch.ones(10), 4)
    arguments = {"num_epochs": 2, "micro_batch_size": micro_batch_size, "optimizer": optimizer}
    train(engine, lambda r, b: r.model().sum(), model, loader, scheduler=scheduler, callbacks=callbacks, **arguments)
    assert rates == pytest.approx([1, 1, 0.1, 0.1, 0.01, 0.01])
    assert model.w.item() == pytest.approx(1 - 2.22)


class OneCycle(Scripted):
    def get_scheduler(self, optimizer):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=self.total_steps)


@everywhere
@pytest.mark.parametrize(("settings", "steps"), [({"num_epochs": 3}, 9), ({"max_steps": 7}, 7)])
def test_one_cycle_never_overruns(engine, settings, steps):
    model = weights(engine, 1.0)
    runner = OneCycle(mean_of_batch, engine=engine, micro_batch_size=1, **settings)
    runner.train(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), 1.0),
        loaders={"train": DataLoader(torch.ones(10), 4)},
        callbacks=[pt.SchedulerCallback(mode="batch")],
    )
    assert runner.total_steps == runner.step == runner.scheduler.last_epoch == steps


@everywhere
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_clipping_goes_by_the_true_global_norm(engine, precision):
    """Under fsdp and tp the two elements are in different shards."""

    def loss(runner, batch):
        return runner.model() @ torch.tensor([3.0, 4.0], device=engine.device)

    engine = engine.replace(precision=precision, initial_loss_scale=1024)
    runner = train(engine, loss, weights(engine, 0.0, 0.0), DataLoader(torch.ones(4), 4), lr=1.0, grad_clip_norm=1.0)
    assert runner.epoch_metrics["train"]["grad_norm"] == pytest.approx(5.0)
    assert runner.model.w.tolist() == pytest.approx([-0.6, -0.8], abs=1e-6)


@everywhere
def test_an_overflow_lowers_the_loss_scale_on_all_processes(engine):
    """Only the last sample's gradient overflows: 2 x 2^16 x 1/2 is over fp16's 65504."""
    scales = []
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    runner = train(
        engine.replace(precision="fp16"),
        lambda runner, batch: (runner.model(torch.ones_like(batch)).float() * batch).mean(),
        model,
        DataLoader(torch.tensor([[0.0], [2.0]]), 2),
        num_epochs=4,
        on_nonfinite="raise",
        callbacks=[on(step_end=lambda runner: scales.append(runner.engine.loss_scale.value))],
    )
    skipped = sum(epoch["train"].get("skipped_steps", 0) for epoch in runner.experiment_metrics.values())
    assert scales == [2.0**15] * 4
    assert skipped == 1
    assert model.weight.item() == pytest.approx(0.7, abs=1e-3)


@everywhere
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_small_updates_survive_bf16(engine, dtype):
    model = weights(engine, 1.0).to(dtype)
    model.frozen = nn.Parameter(torch.ones(4, dtype=torch.bfloat16), requires_grad=False)
    train(engine.replace(precision="bf16"), lambda r, b: r.model().sum(), model, DataLoader(torch.ones(300), 3), 1e-4)
    assert model.w.item() == pytest.approx(0.99, abs=1e-5)
    assert (model.w.dtype, model.frozen.dtype) == (torch.float32, torch.bfloat16)


def run_batchnorm(engine, values, **settings):
    loader = DataLoader(torch.tensor(values).unsqueeze(1), len(values))
    layer = nn.BatchNorm1d(1)
    model = nn.Sequential(layer, identity(engine)) if engine.name == "tp" else layer
    train(engine, lambda r, batch: r.model(batch).mean(), model, loader, **settings)
    return layer


@everywhere
def test_sync_bn_normalises_over_the_batch(engine):
    layer = run_batchnorm(engine.replace(sync_bn=True), [0.0, 2, 10, 12])
    assert layer.running_mean.item() == pytest.approx(0.6)
    assert layer.running_var.item() == pytest.approx(0.9 + 0.1 * 104 / 3)


@everywhere
def test_batchnorm_advances_as_if_pieces_ran_in_order(engine):
    layer = run_batchnorm(engine, [0.0, 2, 10, 12], micro_batch_size=2)
    assert layer.running_mean.item() == pytest.approx(1.19)
    assert layer.num_batches_tracked.item() == 2


@everywhere
def test_a_lone_sample_joins_its_neighbour(engine):
    layer = run_batchnorm(engine, [float(i) for i in range(33)], micro_batch_size=32)
    assert layer.running_mean.item() == pytest.approx(1.6)


@also_in_full(everywhere, "ddp:8")
def test_one_more_sample_than_processes(engine):
    layer = run_batchnorm(engine, [float(i) for i in range(engine.data_size + 1)])
    means = {1: [0.5], 2: [1], 3: [0.5, 2.5], 8: [1, 3.5, 5.5, 7.5]}  # nine samples make micro-batches of 3, 2, 2 and 2
    expected = 0.0
    for mean in means[engine.data_size]:
        expected = 0.9 * expected + 0.1 * mean
    assert layer.running_mean.item() == pytest.approx(expected)


@everywhere
def test_infonce_has_no_stray_factor(engine):
    def infonce(model, x, gather=lambda tensor: tensor):
        return F.cross_entropy(gather(model(x)) @ gather(model(-x)).T, torch.arange(7, device=x.device))

    x = points(7).tensors[0]
    runner = train(engine, lambda r, batch: infonce(r.model, batch, r.engine.gather), mlp(), DataLoader(x, 7))
    assert runner.epoch_metrics["train"]["loss"] == pytest.approx(infonce(mlp(), x).item(), abs=1e-6)
    assert_same(runner.model, plain_loop(mlp(), [x], infonce), 1e-6)


def loader_with_nan_at_update_3():
    data = points(16)
    data.tensors[0][11] = math.nan
    return DataLoader(data, 4)


@everywhere
def test_a_nan_sample_skips_one_update_everywhere(engine, folder):
    loader, heard = loader_with_nan_at_update_3(), []
    handler = logging.Handler()
    handler.emit = lambda record: heard.append(record.getMessage())
    logging.getLogger("powertrain").addHandler(handler)
    runner = train(engine, classify, mlp(), loader, logdir=folder, checkpoint_every=1)
    logging.getLogger("powertrain").removeHandler(handler)
    expected = plain_loop(mlp(), [batch for number, batch in enumerate(loader) if number != 2])
    assert_same(runner.model, expected)
    assert_same(pt.load_weights(folder / "checkpoints/last"), expected)
    assert runner.epoch_metrics["train"]["skipped_steps"] == 1
    assert math.isfinite(runner.epoch_metrics["train"]["loss"])
    assert sum("not finite at step 3" in message for message in heard) == (runner.engine.rank == 0)


@everywhere
def test_a_nan_sample_can_raise_everywhere(engine):
    with pytest.raises(pt.NonFiniteError, match="step 3"):
        train(engine, classify, mlp(), loader_with_nan_at_update_3(), on_nonfinite="raise")


@everywhere
def test_a_nan_gradient_of_a_finite_loss_is_skipped(engine):
    runner = train(engine, lambda r, b: r.model().sqrt().sum(), weights(engine, 0.0, 1.0), DataLoader(torch.ones(4), 4))
    assert runner.model.w.tolist() == [0.0, 1.0]


@everywhere
def test_nan_weights_replace_no_checkpoint(engine, folder):
    def poison(runner):
        if runner.step == 2:
            with runner.engine.full_parameters(), torch.no_grad():
                runner.model[0].weight.fill_(math.nan)

    loader = DataLoader(points(12), 4)
    train(engine, classify, mlp(), loader, logdir=folder, checkpoint_every=1, callbacks=[on(step_end=poison)])
    assert_same(pt.load_weights(folder / "checkpoints/last"), plain_loop(mlp(), list(loader)[:1]))


class Names(pt.Runner):
    def predict_batch(self, batch):
        return {"ids": batch["id"], "names": batch["name"]}


@everywhere
@pytest.mark.parametrize("micro_batch_size", [None, 1])
def test_predictions_come_back_whole_and_in_order(engine, micro_batch_size):
    loader = DataLoader([{"id": i, "name": f"{i}.png"} for i in range(11)], 4)
    batches = Names(engine=engine, micro_batch_size=micro_batch_size).predict_loader(loader, model=weights(engine, 1.0))
    assert [batch["ids"].tolist() for batch in batches] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10]]
    assert [name for batch in batches for name in batch["names"]] == [f"{i}.png" for i in range(11)]
