"""Catalyst's clipping for each optimizer, and its second run in one logdir."""

import pytest
import torch
from jobs import assert_same, mlp, points
from torch.utils.data import DataLoader

from powertrain import dl

pytestmark = pytest.mark.once


def test_catalysts_optimizers_clip_by_their_own_limits():
    class Two(dl.Runner):
        def handle_batch(self, batch):
            self.batch_metrics.update({key: 3 * part.weight.sum() for key, part in self.model.items()})

    models, limits = {key: torch.nn.Linear(1, 1, bias=False) for key in "ab"}, {"a": 1.0, "b": 100.0}
    before = {key: model.weight.detach().clone() for key, model in models.items()}
    callbacks = [
        dl.OptimizerCallback(key, key, grad_clip_fn="clip_grad_norm_", grad_clip_params={"max_norm": limit})
        for key, limit in limits.items()
    ]
    optimizers = {key: torch.optim.SGD(model.parameters(), 1.0) for key, model in models.items()}
    Two().train(model=models, optimizer=optimizers, loaders={"train": [torch.ones(1)]}, callbacks=callbacks, cpu=True)
    assert_same(
        {key: before[key] - models[key].weight for key in "ab"}, {"a": torch.ones(1, 1), "b": torch.full((1, 1), 3.0)}
    )


def test_a_second_catalyst_run_moves_only_the_first_ones_files(tmp_path):
    class Painter(dl.SupervisedRunner):
        def on_epoch_end(self, runner):
            self.log_image(f"of {self.num_epochs}", torch.zeros(2, 2))

    (mine := tmp_path / "images/mine.png").parent.mkdir()
    mine.touch()
    for epochs in (1, 2):
        parts = {"model": (model := mlp()), "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
        loaders, criterion = {"train": DataLoader(points(), 22)}, torch.nn.CrossEntropyLoss()
        Painter().train(**parts, criterion=criterion, loaders=loaders, logdir=tmp_path, num_epochs=epochs, cpu=True)
    assert mine.exists() and (tmp_path / "earlier-1/images/of 1-1.png").exists()
