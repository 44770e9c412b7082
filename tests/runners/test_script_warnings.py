"""Misspelt names, other trainers' names and likely mistakes get one warning. A right script gets none."""

import argparse
import logging
import os

import pytest
import torch
from jobs import (
    Classifier,
    mlp,
    on,
    python,
)
from runs import run, said
from torch import nn

import powertrain as pt


@pytest.mark.once
def test_misspelt_and_foreign_names_are_pointed_out(caplog, monkeypatch, tmp_path):
    monkeypatch.setattr("sys.argv", [str(tmp_path / "train.py")])  # else the other tests count as its program

    class Net(nn.Sequential):
        def on_train_epoch_end(self): ...

    class Sampler(pt.Callback):
        def on_evaluate(self, *arguments): ...

        def on_epoch_ends(self, runner):
            super().on_epoch_ends(runner)

    class Sheet(pt.Logger):
        def log_hparam(self, *arguments): ...

    class Ported(Classifier):
        gradient_clip_val, num_epoch, precision = 0.1, 3, "bf16"

        def __init__(self, args):
            super().__init__()
            self.max_epochs = args.max_epochs

        def get_schedular(self, optimizer): ...

        def validation_step(self, batch, index): ...

    args = argparse.Namespace(max_epochs=3)
    Ported(args).train(model=Net(*mlp()), callbacks=[Sampler()], loggers=[Sheet()])
    notes = {note.split()[1]: note for note in said(caplog)}
    expected = {
        "Ported.gradient_clip_val": "grad_clip_norm",
        "Ported.num_epoch": "'num_epochs'",
        "Ported.precision": "get_engine",
        "Ported.max_epochs": "num_epochs",
        "Ported.get_schedular": "'get_scheduler'",
        "Ported.validation_step": "handle_batch",
        "Sampler.on_evaluate": "on_validation_end",
        "Sampler.on_epoch_ends": "'on_epoch_end'",
        "Sheet.log_hparam": "'log_hparams'",
        "Net.on_train_epoch_end": "on_epoch_end",
    }
    assert notes.keys() == expected.keys()
    assert not [name for name, words in expected.items() if words not in notes[name]]


@pytest.mark.once
def test_an_event_with_another_trainers_arguments_is_pointed_out_before_it_fails(caplog):
    with pytest.raises(TypeError):
        Classifier().train(callbacks=[on(validation_end=lambda trainer, module: None)])
    assert "On.on_validation_end will fail" in said(caplog)[0]


@pytest.mark.once
def test_helpers_that_the_program_uses_itself_get_no_note(caplog):
    class Own(Classifier):
        n_epochs = 2
        num_epochs = property(lambda self: self.n_epochs)

        def handle_batch(self, batch):
            return self.training_step(batch)

        def training_step(self, batch):
            return super().handle_batch(batch)

        def on_epoch_end(self, runner):
            getattr(self, f"on_done_{self.loader_key}")()

        def on_done_valid(self): ...

        def on_new_record(self): ...

        def predict_step(self): ...

        def self_check(self):
            return "the user's"

    runner = Own()
    runner.train(callbacks=[on(step_end=lambda runner: runner.on_new_record())])
    runner.predict_step()
    assert (runner.step, runner.self_check(), said(caplog)) == (6, "the user's", [])


@pytest.mark.once
@pytest.mark.parametrize(
    ("keyword", "ours"),
    [("ckpt_path", "resume"), ("devices", "nproc"), ("gradient_accumulation_steps", "micro_batch_size")],
)
def test_another_trainers_keyword_is_answered_with_ours(keyword, ours):
    with pytest.raises(pt.ConfigError, match=rf"{keyword}'\. (Did you mean '|In its place, use .*){ours}"):
        Classifier().train(**{keyword: 2})


def test_guesses_and_likely_mistakes_get_one_warning_each(tmp_path, caplog):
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


SPAWNED = """
import sys
from jobs import Classifier

class Ported(Classifier):
    max_epochs = 3

    def on_train_batch_end(self): ...

    def test_step(self): ...

    def on_batch_end(self, runner):
        self.log_metric("vector", self.batch["logits"])

runner = Ported(logdir=sys.argv[1])
runner.run()
runner.test_step()
"""


@pytest.mark.slow
def test_spawned_workers_say_each_thing_once(tmp_path):
    (script := tmp_path / "script.py").write_text(SPAWNED)
    command = ["-m", "powertrain", "run", "--engine=ddp", "--nproc=2", script, (tmp_path / "run").as_uri()]
    errors = python(
        *command, env={"PYTHONPATH": os.pathsep.join([os.path.dirname(__file__), os.environ["PYTHONPATH"]])}
    ).stderr
    counts = [errors.count(words) for words in ("max_epochs", "on_train_batch_end", "'vector'", "test_step", "Runner")]
    assert counts == [1, 1, 1, 0, 0]
    assert (tmp_path / "run/summary.json").exists()
