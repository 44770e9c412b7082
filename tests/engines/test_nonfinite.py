"""A NaN skips one update on all ranks, and reaches no checkpoint."""

import logging
import math

import pytest
import torch
from hand_worked import weights
from jobs import assert_same, classify, everywhere, mlp, on, plain_loop, points, train
from torch.utils.data import DataLoader

import powertrain as pt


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
