"""What predict_loader returns."""

import pytest
import torch
from hand_worked import weights
from jobs import (
    each_family,
    everywhere,
    mlp,
    points,
)
from torch.utils.data import DataLoader

import powertrain as pt

LOADER = DataLoader(points(13), 6)


@each_family
def test_predictions_that_list_their_samples_are_joined_in_order(engine):
    class Detects(pt.Runner):
        def predict_batch(self, batch):
            return [{"boxes": torch.full((2, 4), number)} for number in batch.tolist()]

    batches = Detects(engine=engine, micro_batch_size=2).predict_loader(DataLoader(range(8), 4), model=mlp())
    assert [row["boxes"].tolist() for batch in batches for row in batch] == [[[i] * 4] * 2 for i in range(8)]


def test_predictions_of_mixed_precision_are_fp32():
    assert pt.Runner(engine="amp").predict_loader(LOADER, model=mlp())[0].dtype == torch.float32


class Names(pt.Runner):
    def predict_batch(self, batch):
        return {"ids": batch["id"], "names": batch["name"]}


@everywhere
@pytest.mark.parametrize("micro_batch_size", [None, 1])
def test_predictions_come_back_complete_and_in_order(engine, micro_batch_size):
    loader = DataLoader([{"id": i, "name": f"{i}.png"} for i in range(11)], 4)
    batches = Names(engine=engine, micro_batch_size=micro_batch_size).predict_loader(loader, model=weights(engine, 1.0))
    assert [batch["ids"].tolist() for batch in batches] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10]]
    assert [name for batch in batches for name in batch["names"]] == [f"{i}.png" for i in range(11)]
