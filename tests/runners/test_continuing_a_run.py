"""A resumed run equals an uninterrupted one, whatever the user's events and streams do."""

import pytest
import torch
from jobs import Classifier, assert_same, classify, each_family, mlp, points, train
from runs import run
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import powertrain as pt

LOADER = DataLoader(points(13), 6)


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
