"""Loaders and helpers that the tests of callbacks share."""

from jobs import points
from torch.nn import functional as F
from torch.utils.data import DataLoader

LOADER, VALID = DataLoader(points(17), 8), DataLoader(points(7, 1), 4)  # the last batch leaves a process idle

BOTH = {"train": LOADER, "valid": VALID}


def resumed(run, folder, stop_at, **settings):
    """Stop ``run(**settings)`` after an update, and have a second call, with new objects, finish it."""
    run(max_steps=stop_at, logdir=folder, **settings)
    return run(logdir=folder, resume="auto", **settings)


def history(runner, loader, name):
    return [epoch[loader].get(name) for epoch in runner.experiment_metrics.values()]


def valid_loss(model):
    return F.cross_entropy(model(VALID.dataset.tensors[0]), VALID.dataset.tensors[1]).item()
