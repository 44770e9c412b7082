"""Which modules a run puts into train mode."""

import copy

import pytest
import torch
from jobs import (
    GATHERING,
    PARTITIONED,
    assert_same,
    in_full,
    mlp,
    plain_loop,
    points,
    train,
)
from runs import said
from torch import nn
from torch.utils.data import DataLoader


class Distilled(nn.ModuleDict):
    def __init__(self):
        super().__init__({"student": mlp(), "teacher": nn.Sequential(nn.Linear(4, 3), nn.Dropout()).eval()})


def distance(models, batch):
    with torch.no_grad():
        target = models["teacher"](batch[0])
    return (models["student"](batch[0]) - target).square().mean()


@pytest.mark.engines("de", "ddp:2", "fsdp:2", *PARTITIONED[:1], *in_full(*GATHERING[:2], *PARTITIONED[1:3], "tp:2"))
def test_a_model_in_eval_mode_and_in_no_optimizer_stays_so(engine):
    models, loader = dict(Distilled()), DataLoader(points(), 8)
    models["student"].eval()  # as from_pretrained leaves it
    expected = nn.ModuleDict(copy.deepcopy(models))
    plain_loop(expected, list(loader) * 2, distance, torch.optim.SGD(expected["student"].parameters(), 0.1))

    def handle(runner, batch):
        assert runner.model["student"].training
        return distance(runner.model, batch)

    optimizer = torch.optim.SGD(models["student"].parameters(), 0.1)
    runner = train(engine, handle, models, loader, optimizer=optimizer, num_epochs=2)
    assert_same(nn.ModuleDict(runner.model), expected)


@pytest.mark.once
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_part_that_loses_its_eval_mode_is_pointed_out(is_frozen, caplog):
    model = nn.Module()
    model.pair = Distilled()
    model.pair["teacher"].requires_grad_(not is_frozen)
    optimizer = torch.optim.SGD(model.pair["student"].parameters(), 0.1)
    train("de", lambda r, batch: distance(r.model.pair, batch), model, DataLoader(points(), 8), optimizer=optimizer)
    assert ["'pair.teacher' is in eval mode" in note for note in said(caplog)] == [True] * (not is_frozen)
