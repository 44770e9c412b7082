"""BatchNorm's running statistics over ranks and micro-batches, worked out by hand."""

import pytest
import torch
from jobs import also_in_full, everywhere, identity, train
from torch import nn
from torch.utils.data import DataLoader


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
def test_batchnorm_advances_as_if_micro_batches_ran_in_order(engine):
    layer = run_batchnorm(engine, [0.0, 2, 10, 12], micro_batch_size=2)
    assert layer.running_mean.item() == pytest.approx(1.19)
    assert layer.num_batches_tracked.item() == 2


@everywhere
def test_a_single_sample_joins_the_micro_batch_before_it(engine):
    layer = run_batchnorm(engine, [float(i) for i in range(33)], micro_batch_size=32)
    assert layer.running_mean.item() == pytest.approx(1.6)


@also_in_full(pytest.mark.engines(*everywhere.args, "ddp:8"), "ddp:3")
def test_one_more_sample_than_ranks_leaves_no_micro_batch_of_one(engine):
    layer = run_batchnorm(engine, [float(i) for i in range(engine.data_size + 1)])
    means = {1: [0.5], 2: [1], 3: [0.5, 2.5], 8: [1, 3.5, 5.5, 7.5]}  # nine samples make micro-batches of 3, 2, 2 and 2
    expected = 0.0
    for mean in means[engine.data_size]:
        expected = 0.9 * expected + 0.1 * mean
    assert layer.running_mean.item() == pytest.approx(expected)
