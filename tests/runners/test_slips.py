"""A default or a slip must not do the wrong thing without a word, and a right script hears nothing."""

import argparse
import copy
import logging
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from jobs import (
    GATHERING,
    PARTITIONED,
    Classifier,
    assert_same,
    each_family,
    in_full,
    mlp,
    on,
    plain_loop,
    points,
    python,
    train,
)
from torch import nn
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain import dl, utils
from powertrain.cli.main import main
from powertrain.folders import as_local
from powertrain.loader_names import for_validation

once = pytest.mark.once


def said(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


# Which loader decides


@once
@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        ("train test val", "val"),
        ("train val valid", "valid"),
        ("train test_matched validation_matched validation_mismatched", "validation_matched"),
        ("train eval dev-clean", "dev-clean"),
        ("train eval_train eval_test cifarVal", "cifarVal"),
        ("train Test holdout", "holdout"),
        ("train interval val2017", "val2017"),
        ("train test infer", "test"),
        ("train_a train_b", "train_a"),
    ],
)
def test_a_validation_loader_is_preferred(names, chosen):
    assert for_validation(names.split()) == chosen


@once
def test_best_and_early_stopping_follow_validation_and_the_run_says_so(tmp_path, capsys, caplog):
    class Scored(Classifier):
        def get_loaders(self):
            return dict.fromkeys(("train", "test", "val"), DataLoader(points(), 8))

        def on_loader_end(self, runner):
            self.loader_metrics["loss"] = self.epoch_step * (1.0 if self.loader_key == "test" else -1.0)

    runner = Scored(num_epochs=3, logdir=tmp_path, verbose=True)
    runner.train(callbacks=[pt.EarlyStoppingCallback(1)])
    assert runner.epoch_step == 3
    assert_same(pt.load_weights(tmp_path / "checkpoints/best"), runner.model)
    assert "best: lowest loss on valid_loader='val'" in capsys.readouterr().out
    assert not said(caplog)


@once
def test_early_stopping_does_not_resume_with_another_loaders_best(tmp_path):
    class Scored(Classifier):
        def get_loaders(self):
            return dict.fromkeys(("train", "test", "val"), DataLoader(points(), 8))

        def on_loader_end(self, runner):
            self.loader_metrics["loss"] = (100.0 if self.loader_key == "val" else 0.0) - self.epoch_step

    Scored(logdir=tmp_path, valid_loader="test").train(callbacks=[pt.EarlyStoppingCallback(1)])
    runner = Scored(logdir=tmp_path, num_epochs=3, resume="auto")
    runner.train(callbacks=[pt.EarlyStoppingCallback(1)])
    assert runner.epoch_step == 3


# Names that nothing uses


@once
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


@once
def test_an_event_with_another_trainers_arguments_is_pointed_out_before_it_fails(caplog):
    with pytest.raises(TypeError):
        Classifier().train(callbacks=[on(validation_end=lambda trainer, module: None)])
    assert "On.on_validation_end will fail" in said(caplog)[0]


@once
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


@once
@pytest.mark.parametrize(
    ("keyword", "ours"),
    [("ckpt_path", "resume"), ("devices", "nproc"), ("gradient_accumulation_steps", "micro_batch_size")],
)
def test_another_trainers_keyword_is_answered_with_ours(keyword, ours):
    with pytest.raises(pt.ConfigError, match=rf"{keyword}'\. (Did you mean '|In its place, use .*){ours}"):
        Classifier().train(**{keyword: 2})


# Train and eval mode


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


@once
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_part_that_loses_its_eval_mode_is_pointed_out(is_frozen, caplog):
    model = nn.Module()
    model.pair = Distilled()
    model.pair["teacher"].requires_grad_(not is_frozen)
    optimizer = torch.optim.SGD(model.pair["student"].parameters(), 0.1)
    train("de", lambda r, batch: distance(r.model.pair, batch), model, DataLoader(points(), 8), optimizer=optimizer)
    assert ["'pair.teacher' is in eval mode" in note for note in said(caplog)] == [True] * (not is_frozen)


# What is logged


@each_family
def test_log_metric_counts_in_the_events_of_a_loader_and_an_epoch(engine):
    def logs(name):
        return lambda runner: runner.log_metric(name, torch.tensor(float(runner.step)))

    callback = on(loader_end=logs("fid"), validation_end=logs("bleu"), epoch_end=logs("wer"))
    runner = Classifier(engine=engine, num_epochs=2)
    runner.train(callbacks=[callback])
    first = runner.experiment_metrics[1]
    assert (first["valid"]["fid"], first["_epoch_"]) == (3, {"bleu": 3, "wer": 3})


@once
def test_what_cannot_be_logged_as_it_is_gets_one_warning(tmp_path, caplog):
    from torchmetrics import MeanMetric

    def log(runner):
        runner.log_metric("object", MeanMetric())
        runner.log_metric("vector", torch.ones(3))
        runner.log_metric("nothing", None)
        runner.log_image("signed", torch.linspace(-1, 1, 64).view(8, 8))
        runner.log_image("floats to 255", np.linspace(0, 255, 64).reshape(8, 8))
        runner.log_image("diverged", torch.full((8, 8), torch.nan))
        runner.log_image("overshoots", torch.linspace(-0.03, 1.03, 64).view(8, 8))
        runner.log_image("bytes", np.arange(256, dtype=np.uint8).reshape(16, 16))

    Classifier(logdir=tmp_path, num_epochs=2).train(callbacks=[on(batch_end=log)])
    assert [note.split("'")[1] for note in said(caplog)] == ["object", "vector", "signed", "floats to 255", "diverged"]
    assert "TorchMetricsCallback" in said(caplog)[0]


# URLs

TAKERS = {
    "logdir": lambda url: Classifier(logdir=url).run(),
    "logdir of a class": lambda url: type("Own", (Classifier,), {"logdir": url})().run(),
    "resume": lambda url: Classifier(resume=url).run(),
    "load_weights": pt.load_weights,
    "save_checkpoint": lambda url: Classifier().train(callbacks=[on(epoch_end=lambda r: r.save_checkpoint(url))]),
    "csv": lambda url: Classifier().train(loggers=[pt.CSVLogger(url)]),
    "tensorboard": lambda url: Classifier().train(loggers=[pt.TensorBoardLogger(url)]),
    "profiler": lambda url: Classifier().train(callbacks=[pt.ProfilerCallback(folder=url)]),
    "export": pt.ExportCallback,
    "compare": lambda url: pt.compare(Classifier(), engines="de", out=url),
    "dl logdir": lambda url: dl.SupervisedRunner().train(loaders={}, logdir=url),
    "dl checkpoint": dl.CheckpointCallback,
    "dl csv": lambda url: dl.CSVLogger(url, use_logdir_postfix=True),
    "utils": lambda url: utils.save_checkpoint({}, url),
}


@once
@pytest.mark.parametrize("taker", TAKERS)
def test_a_url_is_never_taken_for_a_local_path(taker, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = "nosuch://bucket/run.pt2"
    for form in (url, Path(url), os.path.abspath(url), f"simplecache::{url}"):
        with pytest.raises(pt.ConfigError, match="is a URL"):
            TAKERS[taker](form)
    assert not list(tmp_path.iterdir())


@once
def test_local_paths_and_their_urls_work(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for path in ("runs/12:30/a", "2026-01-01T12:30", "C:/runs", "logs/hf://org/set", "lr:0.1/x", "/mnt/s3:/x"):
        assert as_local(path, "It") == path
    runner = Classifier(logdir=(tmp_path / "a run").as_uri())
    runner.run()
    last = (tmp_path / "a run/checkpoints/last").as_uri()
    assert_same(pt.load_weights(last), runner.model)
    assert main(["export", last, "nosuch://bucket/weights.pth"]) == 1
    assert "is a URL" in capsys.readouterr().err
    assert os.listdir() == ["a run"]


# The command line and the process count


@once
@pytest.mark.parametrize(
    ("body", "before", "after", "words"),
    [
        ("pass", ["--engine=ddp"], [], "started no Runner"),
        ("raise SystemExit(0)", ["--seed=1"], [], "started no Runner"),
        ("from jobs import Classifier; Classifier().run()", [], ["--engine", "ddp"], "run --engine=ddp"),
        ("from jobs import Classifier; Classifier().run()", ["--engine=cpu"], ["--engine=vllm"], None),
        ("pass", [], [], None),
    ],
)
def test_run_says_when_its_flags_come_to_nothing(body, before, after, words, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["powertrain"])
    monkeypatch.syspath_prepend(tmp_path)
    (script := tmp_path / "script.py").write_text(body)
    try:
        assert main(["run", *before, str(script), *after]) == 0
    except SystemExit as end:
        assert end.code == 0
    errors = capsys.readouterr().err
    assert words in errors if words else "warning" not in errors


@once
@pytest.mark.parametrize(
    ("name", "options"),
    [("ddp", {"nproc": 10**12}), ("auto", {"nproc": 10**6}), ("tp", {"tp": 10**6}), ("ddp", {"nnodes": 10**12})],
)
def test_a_huge_process_count_is_refused_before_any_starts(name, options, monkeypatch):
    monkeypatch.setattr("powertrain.strategy.multi_process.spawn", lambda *_: pytest.fail("it would start them"))
    with pytest.raises(pt.ConfigError, match=r"past the limit of \d+ processes|from 1 to 1,048,576"):
        pt.get_engine(name, **options).launch(int)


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
