"""The time that the self-check of micro-batching adds to 1,000 steps, measured within one run."""

import argparse
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import powertrain as pt
from powertrain.runners.checks.self_check import SelfCheck
from powertrain.runners.data.reader import StepReader

STEPS = 1000


def small_mlp():
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    return model, torch.randn(32 * STEPS, 64), 32


def convnet():
    blocks = [(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in ((3, 32), (32, 64), (64, 64))]
    model = nn.Sequential(*(layer for block in blocks for layer in block), nn.Flatten(), nn.Linear(1024, 10))
    return model, torch.randn(16 * STEPS, 3, 32, 32), 16


def transformer():
    """The worst case: micro-batches so small that a probe is as large as one."""
    layer = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
    model = nn.Sequential(nn.Embedding(100, 64), nn.TransformerEncoder(layer, 4), nn.Flatten(), nn.Linear(2048, 10))
    return model, torch.randint(100, (4 * STEPS, 32)), 4


class Timed(pt.SupervisedRunner):
    verbose = False

    def on_experiment_start(self, runner):
        self.checking, self.originals = (
            0.0,
            {(SelfCheck, "check"): SelfCheck.check, (StepReader, "_probe"): StepReader._probe},
        )
        for (owner, name), method in self.originals.items():
            setattr(owner, name, self.timed(method))
        self.start = time.perf_counter()

    def timed(self, method):
        def call(*arguments, **keywords):
            start = time.perf_counter()
            result = method(*arguments, **keywords)
            self.checking += time.perf_counter() - start
            return result

        return call

    def on_experiment_end(self, runner):
        self.training = time.perf_counter() - self.start - self.checking
        for (owner, name), method in vars(self).pop("originals").items():
            setattr(owner, name, method)


if __name__ == "__main__":
    pt.add_arguments(argparse.ArgumentParser(description=__doc__)).parse_args()
    for job in (small_mlp, convnet, transformer):
        model, inputs, batch_size = job()
        runner = Timed(micro_batch_size=batch_size // 2)
        runner.train(
            model=model,
            criterion=nn.CrossEntropyLoss(),
            optimizer=torch.optim.AdamW(model.parameters(), 1e-3),
            loaders={"train": DataLoader(TensorDataset(inputs, torch.randint(10, (len(inputs),))), batch_size)},
        )
        print(
            f"{job.__name__}: {1000 * runner.training / STEPS:.2f} ms a step, {1000 * runner.checking:.0f} ms of "
            f"checks, which add {runner.checking / runner.training:.2%}"
        )
