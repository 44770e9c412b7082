import csv
import json
import logging
import re

import pytest
import torch
from jobs import Classifier, classify, points, train
from torch import nn
from torch.utils.data import DataLoader

import powertrain as pt


def read(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_run_folder(tmp_path):
    runner = Classifier(logdir=tmp_path, num_epochs=2, hparams={"lr": torch.tensor(0.5), "odd": float("nan")})
    runner.run()
    summary = json.loads((tmp_path / "summary.json").read_text(), parse_constant=pytest.fail)
    assert (summary["engine"], summary["step"], summary["metrics"]) == ("de", 6, runner.experiment_metrics[2])
    assert summary["settings"]["hparams"] == {"lr": 0.5, "odd": None}
    assert summary["peak_memory_bytes"] > 0
    rows = read(tmp_path / "metrics.csv")
    assert [(row["epoch"], row["loader"]) for row in rows] == [(e, name) for e in "12" for name in ("train", "valid")]
    assert float(rows[3]["accuracy01"]) == summary["metrics"]["valid"]["accuracy01"]
    assert len(read(tmp_path / "steps.csv")) == 6


def test_users_names_stay_text_in_the_csv_log(tmp_path):
    class Late(Classifier):
        def get_loaders(self):
            return {"train": DataLoader(points(), 8), '=HYPERLINK("x"),\n': DataLoader(points(), 8)}

        def on_batch_end(self, runner):
            if self.epoch_step == 2:
                self.batch_metrics.update({"@é": -1.0, "step": 0.5})

    Late(logdir=tmp_path, num_epochs=2).run()
    rows = read(tmp_path / "metrics.csv")
    assert rows[1]["loader"] == '\'=HYPERLINK("x"),\n'
    assert [row["'@é"] for row in rows] == ["", "", "-1.0", "-1.0"]
    assert (rows[3]["step"], rows[3]["metric/step"]) == ("6", "0.5")


def test_a_log_that_a_spreadsheet_has_saved_goes_on(tmp_path):
    Classifier(logdir=tmp_path).run()
    log = tmp_path / "metrics.csv"
    log.write_bytes(b"\xef\xbb\xbf" + log.read_bytes().replace(b"\n", b"\r\n").rstrip())
    Classifier(logdir=tmp_path, num_epochs=2, resume="auto").run()
    assert [row["step"] for row in read(log)] == ["3", "3", "6", "6"]


def test_the_bar_shows_loss_speed_and_time_left(capsys, monkeypatch):
    monkeypatch.setattr("powertrain.loggers.console._REFRESH_SECONDS", 0)
    Classifier().train(loggers=[pt.ConsoleLogger(progress_bar=True)])
    assert re.search(r"epoch 1/1 train .*2/3, loss [\d.]+, [\d,]+ samples/s, \d\d:\d\d left", capsys.readouterr().out)


def test_a_quiet_run_prints_nothing(capsys):
    Classifier(verbose=False).run()
    assert capsys.readouterr() == ("", "")


class Remembers(pt.Logger):
    def __init__(self):
        self.scopes = []

    def log_metrics(self, metrics, scope, runner):
        self.scopes.append(scope)


@pytest.mark.engines("de", "ddp:2")
def test_loggers_run_in_the_first_process_only(engine):
    logger = Remembers()
    Classifier(engine=engine).train(loggers=[logger])
    expected = ["batch"] * 3 + ["loader"] + ["batch"] * 2 + ["loader", "epoch"]
    assert logger.scopes == (expected if engine.rank == 0 else [])


@pytest.mark.engines("ddp:2")
@pytest.mark.parametrize(
    ("layer", "settings", "sync_bn", "words"),
    [
        (nn.BatchNorm1d(3), {}, False, ["BatchNorm normalises"]),
        (nn.BatchNorm1d(3), {}, True, []),
        (nn.BatchNorm1d(3), {"micro_batch_size": 2}, False, []),
        (nn.BatchNorm1d(3), {"micro_batch_size": 2}, True, ["sync_bn normalises"]),
        (nn.Dropout(), {}, False, ["Dropout"]),
        (nn.Dropout(0), {}, False, []),
        (nn.Dropout(), {"micro_batch_size": 8}, False, ["leaves 1 of 2 processes without one"]),
        (nn.Identity(), {"criterion": nn.CrossEntropyLoss(torch.ones(3))}, False, ["class weights"]),
    ],
)
def test_what_cannot_match_is_said_once(engine, layer, settings, sync_bn, words):
    notes, handler = [], logging.Handler()
    handler.emit = lambda record: notes.append(record.getMessage())
    logging.getLogger("powertrain").addHandler(handler)
    model = nn.Sequential(nn.Linear(4, 3), layer)
    train(engine.replace(sync_bn=sync_bn), classify, model, DataLoader(points(16), 8), num_epochs=2, **settings)
    logging.getLogger("powertrain").removeHandler(handler)
    assert len(notes) == (len(words) if engine.rank == 0 else 0)
    assert all(word in note for word, note in zip(words, notes))


@pytest.mark.engines("fsdp:2")
def test_fsdp_says_that_muon_rounds_otherwise(engine):
    model = nn.Linear(4, 3, bias=False)
    runner = train(engine, classify, model, DataLoader(points(), 8), optimizer=torch.optim.Muon(model.parameters()))
    assert any("Muon" in note for note in runner.engine.notes())
