"""Steps in which handle_batch calls engine.backward and the optimizers itself."""

import pytest
import torch
from callback_jobs import LOADER, resumed
from jobs import assert_same, classify, in_full, mlp, points, train
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import powertrain as pt

BATCHES_OF_FOUR = DataLoader(points(8), 4)


def adversaries():
    model = nn.ModuleDict({"generator": nn.Sequential(mlp(), nn.Linear(3, 4)), "critic": mlp()})
    return model, {name: torch.optim.Adam(net.parameters(), 0.01, (0.5, 0.9)) for name, net in model.items()}


def gan_step(model, optimizers, real, backward):
    def update(name, loss):
        optimizers[name].zero_grad()
        backward(loss)
        optimizers[name].step()

    fake, critic = model["generator"](real.flip(1)), model["critic"]
    for _ in range(2):
        update("critic", F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean())
    update("generator", F.softplus(-critic(fake)).mean())


@pytest.mark.portable
@pytest.mark.engines("de", "ddp:2", "ddp:3", *in_full("dp", "fs-pp", "accelerate:2", "xla-ddp:2"))
def test_a_gan_resumes_with_both_optimizers(engine, folder):
    def handle(runner, batch):
        gan_step(runner.model, runner.optimizer, batch[0], runner.engine.backward)

    def run(**settings):
        model, optimizers = adversaries()
        return train(engine, handle, model, LOADER, optimizer=optimizers, num_epochs=2, **settings)

    model, optimizers = adversaries()
    for x, _ in [*LOADER] * 2:
        gan_step(model, optimizers, x, torch.Tensor.backward)
    runner = resumed(run, folder, 4)
    assert_same(runner.model, model)
    for name, optimizer in optimizers.items():
        assert_same(runner.optimizer[name].state_dict()["state"], optimizer.state_dict()["state"])


@pytest.mark.engines("de", "ddp:2")
def test_a_manual_step_refuses_several_micro_batches(engine):
    with pytest.raises(pt.UnsupportedError, match="micro_batch_size"):
        train(engine, lambda r, b: r.engine.backward(classify(r, b)), mlp(), BATCHES_OF_FOUR, micro_batch_size=1)
