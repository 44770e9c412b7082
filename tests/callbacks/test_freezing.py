"""FreezeCallback, against plain loops."""

import itertools

import pytest
import torch
from callback_jobs import BOTH, LOADER, VALID, resumed
from jobs import assert_same, classify, each_family, mlp, plain_loop, points, train
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import powertrain as pt


def with_momentum(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.1)


@pytest.mark.portable
@each_family
@pytest.mark.parametrize(
    ("options", "frozen_steps", "stop_at"),
    [({"unfreeze_step": 2}, range(2), 1), ({"start_epoch": 2, "thaw_epoch": 3}, range(3, 6), 4)],
    ids=["by step", "by epoch"],
)
def test_freezing_and_unfreezing_equal_a_plain_loop_across_a_resume(engine, options, frozen_steps, stop_at, folder):
    def run(**settings):
        model, callbacks = mlp(), [pt.FreezeCallback("0", **options)]
        return train(engine, classify, model, BOTH, optimizer=with_momentum(model), callbacks=callbacks, **settings)

    model = mlp()
    optimizer = with_momentum(model)
    for step, batch in enumerate([*LOADER] * 3):
        model[0].requires_grad_(step not in frozen_steps)
        plain_loop(model, [batch], optimizer=optimizer)
    assert_same(resumed(run, folder, stop_at, num_epochs=3).model, model)


@pytest.mark.portable
@pytest.mark.once
@pytest.mark.parametrize(("eval_mode", "batches"), [(True, 2), (False, 6)])
def test_a_frozen_batchnorm_keeps_its_statistics(eval_mode, batches):
    model, callbacks = (
        nn.Sequential(nn.BatchNorm1d(4), mlp()),
        [pt.FreezeCallback("[0]", unfreeze_step=4, eval_mode=eval_mode)],
    )
    loaders = {"train": DataLoader(points(), 8), "valid": VALID}
    train("de", classify, model, loaders, callbacks=callbacks, num_epochs=2, valid_every_steps=2)
    assert model[0].num_batches_tracked == batches


@pytest.mark.once
@pytest.mark.parametrize("order", [1, -1])
def test_unfreezing_leaves_alone_what_others_have_frozen(order):
    model = mlp()
    model[2].bias.requires_grad_(False)
    callbacks = [pt.FreezeCallback(["0", "2.bias"], unfreeze_step=1), pt.FreezeCallback("0.weight")][::order]
    train("cpu", classify, model, DataLoader(points(), 8), callbacks=callbacks)
    changed = [not torch.equal(now, then) for now, then in zip(model.parameters(), mlp().parameters())]
    assert changed == [False, True, True, False]
    assert [parameter.requires_grad for parameter in model.parameters()] == [True, True, True, False]


def test_the_released_names_are_aliases():
    callback = pt.FreezeCallback("0", thaw_epoch=2, thaw_step=5)
    assert (callback.unfreeze_epoch, callback.unfreeze_step) == (callback.thaw_epoch, callback.thaw_step) == (2, 5)
    callback.thaw_step = 7
    assert callback.unfreeze_step == 7
    with pytest.raises(pt.ConfigError, match="thaw_step is another name for unfreeze_step"):
        pt.FreezeCallback("0", unfreeze_step=1, thaw_step=2)


@pytest.mark.engines("ddp:2")
def test_a_layer_that_handle_batch_freezes(engine):
    def loss(model, batch, step):
        model[0].requires_grad_(step < 1)
        return F.cross_entropy(model(batch[0]), batch[1])

    batches, steps = DataLoader(points(), 8), itertools.count()
    runner = train(engine, lambda runner, batch: loss(runner.model, batch, runner.step), mlp(), batches)
    assert_same(runner.model, plain_loop(mlp(), batches, lambda model, batch: loss(model, batch, next(steps))))
