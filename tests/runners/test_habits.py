"""Things that people write without a second thought, which must work or say why not."""

import copy
import dataclasses
import logging

import pytest
import torch
from jobs import Classifier, assert_same, classify, each_family, mlp, on, plain_loop, points, train
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, IterableDataset

import powertrain as pt
from powertrain.compute.devices import move_batch

LOADER = DataLoader(points(13), 6)


def run(kind=Classifier, **settings):
    runner = kind(**settings)
    runner.run()
    return runner


@each_family
def test_channels_last_resumes_under_a_fused_kernel(engine, folder):
    class Convolves(Classifier):
        def get_model(self):
            layers = [nn.Unflatten(1, (2, 2, 1)), nn.Conv2d(2, 3, (2, 1)), nn.Flatten()]
            return nn.Sequential(*layers).to(memory_format=torch.channels_last)

        def get_optimizer(self, model):
            return torch.optim.AdamW(model.parameters(), 0.05, fused=True)

    for steps in (2, 6):
        resumed = run(Convolves, engine=engine, max_steps=steps, logdir=folder, resume="auto")
    assert_same(resumed.model, run(Convolves, max_steps=6).model)


@each_family
def test_predictions_that_list_their_samples(engine):
    class Detects(pt.Runner):
        def predict_batch(self, batch):
            return [{"boxes": torch.full((2, 4), number)} for number in batch.tolist()]

    batches = Detects(engine=engine, micro_batch_size=2).predict_loader(DataLoader(range(8), 4), model=mlp())
    assert [row["boxes"].tolist() for batch in batches for row in batch] == [[[i] * 4] * 2 for i in range(8)]


def test_predictions_of_mixed_precision_are_fp32():
    assert pt.Runner(engine="amp").predict_loader(LOADER, model=mlp())[0].dtype == torch.float32


def test_a_packed_sequence_keeps_its_sizes_on_the_host():
    moved = move_batch([pack_sequence([torch.ones(2), torch.ones(1)])], torch.device("meta"))[0]
    assert (moved.data.is_meta, moved.batch_sizes.is_cpu) == (True, True)


def test_a_returned_loss_is_never_replaced():
    class Penalised(pt.SupervisedRunner):
        def handle_batch(self, batch):
            super().handle_batch(batch)
            return self.criterion(self.batch["logits"], self.batch["targets"]) + 50

    arguments = {"model": mlp(), "criterion": nn.CrossEntropyLoss()}
    assert Penalised().evaluate_loader(LOADER, **arguments)["loss"] > 50
    with pytest.raises(pt.ConfigError, match="would replace 'loss'"):
        Penalised().evaluate_loader(LOADER, callbacks=[pt.CriterionCallback()], **arguments)


def test_a_plateau_scheduler_that_points_the_wrong_way():
    class Plateau(Classifier):
        def get_scheduler(self, optimizer):
            return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)

    with pytest.raises(pt.ConfigError, match="mode='min', and would follow 'accuracy01'"):
        run(Plateau, valid_metric="accuracy01")


def test_guesses_and_likely_slips_are_said(tmp_path, caplog):
    class Slips(Classifier):
        def get_scheduler(self, optimizer):
            return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=self.total_steps)

        def handle_batch(self, batch):
            self.batch_metrics["goodness"] = 1.0
            loss = super().handle_batch(batch)
            if self.is_train_loader:
                self.engine.backward(loss)
            return loss

    with caplog.at_level(logging.WARNING):
        run(Slips, logdir=tmp_path, valid_metric="goodness")
    for words in ("lowest 'goodness' counts as the best", "mode='batch'", "step() has never been called"):
        assert caplog.text.count(words) == 1


def test_a_runners_own_batch_size_survives_a_run():
    runner = type("Own", (Classifier,), {"batch_size": 8})()
    runner.run()
    assert runner.batch_size == 8
    with pytest.raises(pt.ConfigError, match=r"Own\.step is in the way"):
        type("Own", (Classifier,), {"step": lambda self, batch: None})


def test_a_runner_may_be_a_dataclass():
    @dataclasses.dataclass
    class Configured(Classifier):
        num_epochs: int = 2

    assert (run(Configured).step, run(Configured, num_epochs=3).step) == (6, 9)


class Decays(Classifier):
    def get_scheduler(self, optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def get_callbacks(self):
        return [pt.SchedulerCallback(mode="batch")]


def test_a_checkpoint_from_on_step_end_resumes_exactly(tmp_path):
    saves = Decays(num_epochs=2)
    saves.on_step_end = lambda runner: runner.step == 2 and runner.save_checkpoint(tmp_path / "mine")
    saves.run()
    assert_same(run(Decays, num_epochs=2, resume=tmp_path / "mine").model, saves.model, 0)


def test_evaluating_takes_the_constructors_checkpoint_and_keeps_the_runners_model(tmp_path):
    trained = run(logdir=tmp_path)
    model, expected = trained.model, trained.evaluate_loader(LOADER)
    assert Classifier(resume=tmp_path / "checkpoints/last").evaluate_loader(LOADER, model=mlp()) == expected
    assert trained.evaluate_loader(LOADER, model=mlp(), callbacks=[]).keys() == {"loss"}
    assert trained.model is model
    assert trained.evaluate_loader(LOADER) == expected


class CountsEpochs(IterableDataset):
    epoch = position = 0

    def __iter__(self):
        data = points(8, seed=self.epoch)
        while self.position < 8:
            self.position += 1
            yield data[self.position - 1]
        self.epoch, self.position = self.epoch + 1, 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("epochs", [1, 2])
def test_a_streams_state_outlasts_the_epoch(tmp_path, epochs):
    for count in (epochs, 3):
        loader = DataLoader(CountsEpochs(), 4)
        runner = train("de", classify, mlp(), loader, num_epochs=count, logdir=tmp_path, resume="auto")
    assert_same(runner.model, train("de", classify, mlp(), DataLoader(CountsEpochs(), 4), num_epochs=3).model, 0)


@each_family
def test_start_events_that_initialise_and_add_groups_resume(engine, folder):
    class SetsUp(Classifier):
        def get_optimizer(self, model):
            return torch.optim.SGD(model[2].parameters(), 0.1, momentum=0.9)

        def on_experiment_start(self, runner):
            with self.engine.full_parameters():
                nn.init.constant_(self.model[2].weight, 0.1)

        def on_epoch_start(self, runner):
            if self.epoch_step == 2:
                self.optimizer.add_param_group({"params": self.model[0].parameters()})

    for steps in (2, 3, 4, 8):
        resumed = run(SetsUp, engine=engine, max_steps=steps, logdir=folder, resume="auto")
    assert_same(resumed.model, run(SetsUp, max_steps=8).model)


@each_family
def test_a_thawed_16_bit_layer_gets_fp32_updates(engine):
    model = nn.Linear(1, 1)
    model.weight = nn.Parameter(torch.ones(1, 1, dtype=torch.bfloat16), requires_grad=False)
    thaw = on(epoch_start=lambda runner: runner.model.weight.requires_grad_())
    job = (engine.replace(precision="bf16"), lambda r, b: r.model(b).float().mean(), model)
    if engine.name == "fsdp":
        model.bias = nn.Parameter(model.bias.detach().bfloat16(), requires_grad=False)
        with pytest.raises(pt.UnsupportedError, match="thawed"):
            train(*job, DataLoader(torch.ones(200, 1), 2), 1e-4, callbacks=[thaw])
    else:
        train(*job, DataLoader(torch.ones(200, 1), 2), 1e-4, callbacks=[thaw])
        assert model.weight.item() == pytest.approx(0.99, abs=1e-5)


@each_family
def test_weights_can_be_loaded_during_a_run(engine):
    def go_back(runner):
        if runner.step == 1:
            with runner.engine.full_parameters():
                runner.model.load_state_dict(mlp().state_dict())

    model = train(engine, classify, mlp(), LOADER, callbacks=[on(step_end=go_back)]).model
    assert_same(model, plain_loop(mlp(), list(LOADER)[1:]))


@each_family
def test_one_process_alone_may_call_the_model_in_an_event(engine):
    outputs = []

    def sample(runner):
        if runner.engine.rank == 0:
            outputs.append(runner.model(torch.ones(4, device=engine.device)).detach().cpu())

    if engine.data_size < engine.world_size:  # a call needs the others' parts of the model
        with pytest.raises(pt.ConfigError, match="Do that on all of them"):
            train(engine, classify, mlp(), LOADER, callbacks=[on(step_end=sample)])
        return
    model = train(engine, classify, mlp(), LOADER, callbacks=[on(step_end=sample)]).model
    assert_same(model, plain_loop(mlp(), LOADER))
    torch.testing.assert_close(outputs[2:], [model(torch.ones(4))] * (engine.rank == 0))


@pytest.mark.engines("fsdp:2")
def test_one_process_alone_may_not_make_weights_whole(engine):
    def look(runner):
        if runner.engine.rank == 0:
            with runner.engine.full_parameters():
                copy.deepcopy(runner.model.state_dict())

    with pytest.raises(pt.ConfigError, match="Only some processes"):
        train(engine, classify, mlp(), LOADER, callbacks=[on(epoch_end=look)])


@each_family
def test_numbers_added_at_the_end_of_an_epoch(engine):
    def add(runner):
        runner.epoch_metrics["gap"] = 1
        runner.epoch_metrics["train"]["extra"] = F.relu(torch.tensor(2.0))

    metrics = train(engine, classify, mlp(), LOADER, callbacks=[on(epoch_end=add)], verbose=True).experiment_metrics[1]
    assert repr((metrics["_epoch_"], metrics["train"]["extra"])) == "({'gap': 1.0}, 2.0)"
