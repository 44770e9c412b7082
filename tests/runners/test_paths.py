"""Paths that a user gives: URLs, and folders that cannot be written."""

import os
from pathlib import Path

import pytest
from jobs import (
    Classifier,
    assert_same,
    on,
)

import powertrain as pt
from powertrain import dl, utils
from powertrain.cli.main import main
from powertrain.paths.folders import as_local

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


@pytest.mark.once
@pytest.mark.parametrize("taker", TAKERS)
def test_a_url_is_never_taken_for_a_local_path(taker, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = "nosuch://bucket/run.pt2"
    for form in (url, Path(url), os.path.abspath(url), f"simplecache::{url}"):
        with pytest.raises(pt.ConfigError, match="is a URL"):
            TAKERS[taker](form)
    assert not list(tmp_path.iterdir())


@pytest.mark.once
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


@pytest.mark.parametrize(
    "writer",
    [
        pt.SavePretrainedCallback,
        lambda p: pt.ProfilerCallback(folder=p),
        lambda p: pt.ExportCallback(p / "a.pt2"),
    ],
)
def test_a_folder_that_cannot_be_written_is_refused_before_the_first_step(writer, tmp_path):
    (tmp_path / "file").write_text("mine")
    runner = Classifier()
    with pytest.raises(pt.ConfigError, match="file is not a folder"):
        runner.train(callbacks=[writer(tmp_path / "file")])
    assert runner.step == 0
