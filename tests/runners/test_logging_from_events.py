"""Metrics and images that the user's events log."""

import numpy as np
import pytest
import torch
from jobs import (
    Classifier,
    classify,
    each_family,
    mlp,
    on,
    points,
    train,
)
from runs import said
from torch.nn import functional as F
from torch.utils.data import DataLoader

LOADER = DataLoader(points(13), 6)


@each_family
def test_numbers_added_at_the_end_of_an_epoch_become_floats(engine):
    def add(runner):
        runner.epoch_metrics["gap"] = 1
        runner.epoch_metrics["train"]["extra"] = F.relu(torch.tensor(2.0))

    metrics = train(engine, classify, mlp(), LOADER, callbacks=[on(epoch_end=add)], verbose=True).experiment_metrics[1]
    assert repr((metrics["_epoch_"], metrics["train"]["extra"])) == "({'gap': 1.0}, 2.0)"


@each_family
def test_log_metric_counts_in_the_events_of_a_loader_and_an_epoch(engine):
    def logs(name):
        return lambda runner: runner.log_metric(name, torch.tensor(float(runner.step)))

    callback = on(loader_end=logs("fid"), validation_end=logs("bleu"), epoch_end=logs("wer"))
    runner = Classifier(engine=engine, num_epochs=2)
    runner.train(callbacks=[callback])
    first = runner.experiment_metrics[1]
    assert (first["valid"]["fid"], first["_epoch_"]) == (3, {"bleu": 3, "wer": 3})


@pytest.mark.once
def test_what_cannot_be_logged_as_it_is_gets_one_warning(tmp_path, caplog):
    from torchmetrics import MeanMetric

    def log(runner):
        runner.log_metric("object", MeanMetric())
        runner.log_metric("vector", torch.ones(3))
        runner.log_metric("nothing", None)
        runner.log_image("signed", torch.linspace(-1, 1, 64).view(8, 8))
        runner.log_image("floats to 255", np.linspace(0, 255, 64).reshape(8, 8))
        runner.log_image("diverged", torch.full((8, 8), torch.nan))
        runner.log_image("overshoots", torch.linspace(-0.03, 1.03, 64).view(8, 8))
        runner.log_image("bytes", np.arange(256, dtype=np.uint8).reshape(16, 16))

    Classifier(logdir=tmp_path, num_epochs=2).train(callbacks=[on(batch_end=log)])
    assert [note.split("'")[1] for note in said(caplog)] == ["object", "vector", "signed", "floats to 255", "diverged"]
    assert "TorchMetricsCallback" in said(caplog)[0]
