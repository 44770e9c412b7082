"""CriterionCallback and LossSumCallback, against plain loops."""

import pytest
import torch
from callback_jobs import BOTH, LOADER, valid_loss
from jobs import assert_same, each_family, mlp, plain_loop, points, train
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import powertrain as pt

BATCHES_OF_SIX = DataLoader(points(13), 6)


def sum_two_terms(engine, **settings):
    def handle(runner, batch):
        logits = runner.model(batch[0])
        runner.batch = {"logits": logits, "targets": batch[1]}
        runner.batch_metrics["size"] = logits.square().mean()

    x, y = points(22).tensors
    loader = DataLoader(TensorDataset(x, y.index_fill(0, torch.tensor([0, 1, 2, 3, 5, 9, 20]), -100)), 8)
    callbacks = [pt.LossSumCallback({"task": 2, "size": 0.3}), pt.CriterionCallback(metric_key="task")]
    runner = train(engine, handle, mlp(), loader, criterion=nn.CrossEntropyLoss(), callbacks=callbacks, **settings)
    return runner.model, loader


@pytest.mark.portable
@each_family
def test_a_sum_of_means_over_different_things_equals_a_plain_loop(engine):
    model, loader = sum_two_terms(engine)
    expected = plain_loop(
        mlp(), loader, lambda m, b: 2 * F.cross_entropy(m(b[0]), b[1]) + 0.3 * m(b[0]).square().mean()
    )
    assert_same(model, expected)


@pytest.mark.portable
@each_family
def test_a_term_over_nothing_spoils_no_gradient(engine):
    def terms(model, batch):
        logits, is_rare = model(batch[0]), batch[0][:, 0] > 1
        return F.cross_entropy(logits, batch[1]), (logits[:, 0] * is_rare).sum(), is_rare.sum()

    def handle(runner, batch):
        runner.batch_metrics["task"], total, count = terms(runner.model, batch)
        runner.log_metric("rare", total / count, weight=count)

    def whole(model, batch):
        task, total, count = terms(model, batch)
        return task + 0.5 * total / count.clamp(min=1)

    loader = DataLoader(points(22), 4)
    assert {0, 1} <= {int((x[:, 0] > 1).sum()) for x, _ in loader}
    runner = train(engine, handle, mlp(), loader, callbacks=[pt.LossSumCallback({"task": 1, "rare": 0.5})])
    assert_same(runner.model, plain_loop(mlp(), loader, whole))


@pytest.mark.portable
@pytest.mark.once
def test_a_sum_that_micro_batches_make_inexact_says_so_once(caplog):
    model, _ = sum_two_terms("de", micro_batch_size=2)
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert caplog.text.count("means over different things") == 1


@pytest.mark.portable
@pytest.mark.engines("de", "ddp:2", "ddp:3")
@pytest.mark.parametrize("micro_batch_size", [None, 3])
def test_a_sum_of_means_over_samples_equals_a_plain_loop(engine, micro_batch_size):
    def handle(runner, batch):
        runner.batch = {"logits": runner.model(batch[0]), "targets": batch[1]}
        runner.batch_metrics["size"] = runner.batch["logits"].square().mean()

    callbacks = [pt.CriterionCallback(metric_key="task"), pt.LossSumCallback({"task": 1, "size": 0.3})]
    settings = {"criterion": nn.CrossEntropyLoss(), "callbacks": callbacks, "micro_batch_size": micro_batch_size}
    runner = train(engine, handle, mlp(), BOTH, **settings)
    expected = plain_loop(mlp(), LOADER, lambda m, b: F.cross_entropy(m(b[0]), b[1]) + 0.3 * m(b[0]).square().mean())
    assert_same(runner.model, expected)
    values = runner.epoch_metrics["valid"]
    assert values["loss"] == pytest.approx(valid_loss(expected) + 0.3 * values["size"], abs=1e-5)


def test_a_returned_loss_is_never_replaced():
    class Penalised(pt.SupervisedRunner):
        def handle_batch(self, batch):
            super().handle_batch(batch)
            return self.criterion(self.batch["logits"], self.batch["targets"]) + 50

    arguments = {"model": mlp(), "criterion": nn.CrossEntropyLoss()}
    assert Penalised().evaluate_loader(BATCHES_OF_SIX, **arguments)["loss"] > 50
    with pytest.raises(pt.ConfigError, match="would replace 'loss'"):
        Penalised().evaluate_loader(BATCHES_OF_SIX, callbacks=[pt.CriterionCallback()], **arguments)
