"""A script with one input of each kind that engines and ways of starting have got wrong in silence.

`everyday_job.py ENGINE LOGDIR fail` meets an error in its first validation. With `finish` it goes on from there, and
fails unless it ends as a plain loop does.
"""

import json
import sys
from pathlib import Path

import torch
from jobs import assert_same, plain_loop, points
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, default_collate

import powertrain as pt


class Net(nn.Sequential):
    """Has a hook on a weight, and state that is no tensor."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
        self[0].weight.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
        self.temperature = 1.0

    def get_extra_state(self):
        return self.temperature

    def set_extra_state(self, state):
        self.temperature = state


def loader():
    samples = [None if i in (2, 8, 9, 10, 11, 21) else sample for i, sample in enumerate(points(24))]
    return DataLoader(samples, 8, collate_fn=lambda rows: default_collate([row for row in rows if row is not None]))


def loss(model, batch):
    return F.cross_entropy(model(batch[0]) / model.temperature, batch[1])


def change(model, epoch):
    model[2].weight.data.mul_(0.5)
    model.temperature = 0.5 if epoch == 1 else model.temperature


class Job(pt.Runner):
    num_epochs, resume, verbose, fails = 2, "auto", False, False

    def handle_batch(self, batch):
        if self.fails and not self.is_train_loader:
            raise OSError("a corrupt sample")
        self.batch_metrics["largest"] = batch[0].max()
        return loss(self.model, batch)

    def on_epoch_start(self, runner):
        with self.engine.full_parameters():
            change(self.model, self.epoch_step)

    def on_epoch_ends(self, runner): ...


def trained(name, logdir, fails):
    model, runner = Net(), Job(engine=pt.get_engine(name, device="cpu", nproc=2), logdir=logdir)
    runner.fails = fails
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    runner.train(model=model, optimizer=optimizer, loaders={"train": loader(), "valid": loader()}, micro_batch_size=4)
    return model


if __name__ == "__main__":
    name, logdir, stage = sys.argv[1:]
    model = trained(name, logdir, fails=stage == "fail")
    expected = Net()
    optimizer = torch.optim.SGD(expected.parameters(), 0.1, momentum=0.9)
    for epoch in (1, 2):
        change(expected, epoch)
        plain_loop(expected, loader(), loss, optimizer)
    assert_same(dict(model.named_parameters()), dict(expected.named_parameters()))
    assert "'largest'" in json.loads(Path(logdir, "summary.json").read_text())["checks"]["cut"]["train"]["detail"]
