"""Losses, metrics and gradients are those of the global batch, with values worked out by hand."""

import weakref

import pytest
import torch
from hand_worked import mean_of_batch, weights
from jobs import Scripted, assert_same, classify, everywhere, identity, mlp, plain_loop, points, train
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import powertrain as pt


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
def test_micro_batches_are_weighted_by_their_tokens(engine, micro_batches):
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
def test_infonce_has_no_stray_factor(engine):
    def infonce(model, x, gather=lambda tensor: tensor):
        return F.cross_entropy(gather(model(x)) @ gather(model(-x)).T, torch.arange(7, device=x.device))

    x = points(7).tensors[0]
    runner = train(engine, lambda r, batch: infonce(r.model, batch, r.engine.gather), mlp(), DataLoader(x, 7))
    assert runner.epoch_metrics["train"]["loss"] == pytest.approx(infonce(mlp(), x).item(), abs=1e-6)
    assert_same(runner.model, plain_loop(mlp(), [x], infonce), 1e-6)


@pytest.mark.engines("de", "fs-pp", "ddp:2", "fsdp:2", "ds-zero2:2")
def test_the_graph_of_a_micro_batch_is_freed_before_the_next_forward(engine):
    class Keeping(torch.autograd.Function):
        """Backward frees saved tensors, but an attribute lives as long as the graph."""

        @staticmethod
        def forward(ctx, loss):
            ctx.kept = torch.zeros(1)
            alive.add(ctx.kept)
            return loss.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    def handle(runner, batch):
        counts.append(len(alive))
        return Keeping.apply(classify(runner, batch))

    alive, counts = weakref.WeakSet(), []
    train(engine, handle, mlp(), DataLoader(points(8), 8), micro_batch_size=2, self_check=False)
    assert len(counts) > 1 and not any(counts)
