"""Callbacks and loggers where two meet, or where a run follows another."""

import csv

import pytest
import torch
from jobs import Classifier, assert_same, classify, mlp, on, points, train
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain import dl
from powertrain.callbacks.metrics.layout import as_rows

pytestmark = pytest.mark.once


class Averaged(Classifier):
    def get_callbacks(self):
        return [pt.EMACallback(0.9)]


def test_two_averages_cannot_both_be_in_the_model():
    with pytest.raises(pt.ConfigError, match="room for one average"):
        Classifier().train(callbacks=[pt.EMACallback(), pt.SWACallback()])


def test_an_average_stands_only_for_its_own_weights(tmp_path):
    runner, loader = Averaged(logdir=tmp_path, num_epochs=2), DataLoader(points(7, 1), 4)
    runner.run()
    averaged = runner.epoch_metrics["valid"]["loss"]
    assert runner.evaluate_loader(loader, model=mlp())["loss"] == Classifier().evaluate_loader(loader)["loss"]
    assert runner.evaluate_loader(loader)["loss"] == averaged
    assert Averaged().evaluate_loader(loader, resume=tmp_path / "checkpoints/last")["loss"] == averaged
    first = runner.evaluate_loader(loader, resume=tmp_path / "checkpoints/last-2")["loss"]
    assert first == runner.experiment_metrics[1]["valid"]["loss"] != averaged


def test_an_average_starts_from_loaded_weights_and_spares_a_mask():
    model = mlp()
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    load = on(experiment_start=lambda runner: runner.model[2].bias.data.fill_(5))
    train("cpu", classify, model, DataLoader(points(), 8), lr=0, callbacks=[pt.EMACallback(apply_on_end=True), load])
    assert (model[2].bias.tolist(), model.mask.tolist()) == ([5] * 3, [0, -torch.inf])


@pytest.mark.parametrize("form", ["one channel", "no channel", "one-hot"])
def test_pixels_that_are_all_right(form):
    mask = torch.arange(40).view(2, 1, 4, 5) % 3 == 0
    scores, targets = mask * 2.0 - 1, mask.float() if form == "one channel" else mask[:, 0].long()
    if form == "one-hot":
        scores = targets = torch.cat([~mask, mask], 1).float()
    rows, classes = as_rows(None, scores, targets)
    assert rows.argmax(-1).flatten().tolist() == classes.flatten().tolist() == mask.flatten().tolist()


def test_a_causal_models_scores_are_held_to_the_next_token():
    import transformer_jobs

    model, tokens = transformer_jobs.build("llama").eval(), torch.arange(12).view(2, 6)
    labels = torch.cat([tokens[:, :1], model(tokens).logits.argmax(-1)[:, :-1]], 1)
    runner = pt.SupervisedRunner(engine="cpu")
    values = runner.evaluate_loader(
        [{"input_ids": tokens, "labels": labels}], model=model, callbacks=[pt.AccuracyCallback()]
    )
    assert values["accuracy01"] == 1


@pytest.mark.parametrize("order", [1, -1])
def test_thawing_spares_what_others_have_frozen(order):
    model = mlp()
    model[2].bias.requires_grad_(False)
    callbacks = [pt.FreezeCallback(["0", "2.bias"], thaw_step=1), pt.FreezeCallback("0.weight")][::order]
    train("cpu", classify, model, DataLoader(points(), 8), callbacks=callbacks)
    changed = [not torch.equal(now, then) for now, then in zip(model.parameters(), mlp().parameters())]
    assert changed == [False, True, True, False]
    assert [parameter.requires_grad for parameter in model.parameters()] == [True, True, True, False]


def test_a_csv_log_of_its_own_keeps_the_run_before_and_plain_cells(tmp_path):
    add = on(step_end=lambda runner: runner.batch_metrics.update(note="=1+1", half=torch.tensor(0.5)))
    for epochs in (2, 1):
        Classifier(num_epochs=epochs).train(callbacks=[add], loggers=[pt.CSVLogger(tmp_path)])
    now, before = (
        list(csv.DictReader((tmp_path / name).read_text().splitlines()))
        for name in ("steps.csv", "steps-earlier-1.csv")
    )
    assert (len(now), len(before), now[0]["note"], now[0]["half"]) == (3, 6, "'=1+1", "0.5")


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
