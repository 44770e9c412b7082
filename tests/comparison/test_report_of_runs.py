"""`powertrain report`."""

import base64
import csv
import json
import re
import shutil
import uuid
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from buckets import upload
from jobs import ROOT, Classifier

import powertrain as pt
from powertrain.cli.main import main
from powertrain.comparison.runs import charts
from powertrain.comparison.runs.run import Metric, read_run
from powertrain.paths.folders import any_path

pytestmark = pytest.mark.once
RELEASED = ROOT / "tests/released/format-1/run"
MARKUP = "<img src=x onerror=alert(1)> $\\frac{$ &amp; \x1b[31m"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tables, self.images, self._is_in_cell = [], {}, False
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        if tag == "table":
            self.tables.append([])
        elif tag == "tr":
            self.tables[-1].append([])
        elif tag in ("td", "th"):
            self.tables[-1][-1].append("")
        elif tag == "img":
            svg = base64.b64decode(attributes["src"].removeprefix("data:image/svg+xml;base64,"))
            self.images[attributes["alt"].partition(". ")[0]] = ElementTree.fromstring(svg)
        self._is_in_cell = tag in ("td", "th")

    def handle_endtag(self, tag):
        self._is_in_cell = tag == "span"

    def handle_data(self, data):
        if self._is_in_cell:
            self.tables[-1][-1][-1] += data

    def table(self, position):
        return {row[0].strip(): row[1:] for row in self.tables[position][1:]}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, found = tmp_path_factory.mktemp("runs"), {}
    for name, seed, hparams in (("first", 1, {"model": {"width": 7}}), ("second", 2, {"note": MARKUP})):
        found[name] = Classifier(logdir=folder / name, engine="cpu", num_epochs=3, seed=seed, valid_metric="accuracy01")
        found[name].train(hparams={"same": 1, **hparams}, callbacks=[pt.AccuracyCallback(), pt.ThroughputCallback()])
    return found


@pytest.fixture
def no_charts(monkeypatch):
    monkeypatch.setattr(charts, "draw", lambda *_: b"<svg/>")


def report(out, *runs):
    assert main(["report", *map(str, runs), "--out", str(out)]) == 0
    return Page(any_path(out).read_bytes().decode())


def test_runs_are_shown_with_their_results_and_what_differs(runs, tmp_path, capsys):
    page = report(tmp_path / "new/page.html", *(run.logdir for run in runs.values()))
    speeds = ["Speed against memory", "A step's time"]
    assert list(page.images) == ["Loss", "Difference", "valid accuracy01", "valid loss", *speeds]
    for position, (name, run) in enumerate(runs.items()):
        scores = [metrics["valid"]["accuracy01"] for metrics in run.experiment_metrics.values()]
        best = f"{max(scores):.5g} at step {3 + 3 * np.argmax(scores)}"
        assert page.table(0)[name][:4] == ["3 of 3", "9", f"{scores[-1]:.5g}", best]
        assert page.table(1)["train loss"][position].split()[0] == f"{run.epoch_metrics['train']['loss']:.5g}"
    assert page.table(2) == {"model.width": ["7", ""], "note": ["", MARKUP], "seed": ["1", "2"]}
    shown = capsys.readouterr().out
    assert re.search(rf"second +3 of 3 +9 .* {best} .* 2\n", shown)
    assert "\x1b" not in shown


def test_old_unfinished_and_remote_runs_stand_beside_a_new_one(runs, tmp_path, no_charts):
    (begun := tmp_path / "run").mkdir()
    (begun / "steps.csv").write_text("epoch,step,loader,loss,lr\n1,1,train,nan,0.1\n1,2,train,0.5,0.1\n1,3,tra")
    (begun / "metrics.csv").touch()
    (begun / "settings.csv").write_text("name,value\nnum_epochs,3\nseed,42\nsame,1\n")
    url = f"memory://{uuid.uuid4().hex}/runs"
    upload(runs["first"].logdir, f"{url}/first")
    page = report(f"{url}/page.html", RELEASED, begun, f"{url}/first", RELEASED)
    rows = page.table(0)
    assert list(rows) == ["format-1/run", f"{tmp_path.name}/run", "runs/first"]
    assert rows["format-1/run"][:4] == ["2 of 3", "4 of 4", "1.0243", "1.0243 at step 4"]
    assert rows[f"{tmp_path.name}/run"][:3] == ["1 of 3", "2", ""]
    assert page.table(1)["valid accuracy01"][0] == "0.4\nbest 0.6 at step 3"
    assert page.table(2)["seed"] == ["42", "42", "1"]
    assert page.table(2).keys() == {"same", "model.width", "seed", "max_steps", "micro_batch_size", "valid_metric"}


def test_a_test_result_is_listed(runs, tmp_path, no_charts):
    shutil.copytree(runs["first"].logdir, tmp_path / "run")
    runner = Classifier(logdir=tmp_path / "run", engine="cpu")
    loss = runner.evaluate_loader(runner.get_loaders()["valid"], resume="best", name="test")["loss"]
    assert report(tmp_path / "page.html", runner.logdir).table(1)["test (best) loss"] == [f"{loss:.5g}"]


def test_a_long_log_makes_a_small_page_on_which_a_spike_still_shows(tmp_path):
    (folder := tmp_path / "$\\frac{$ <b>&").mkdir()
    losses = np.random.default_rng(0).random(100_000)
    losses[[10, 20, 54_321]] = np.nan, np.inf, 70
    lines = (f"1,{step},train,{loss}\n" for step, loss in enumerate(losses, 1))
    (folder / "steps.csv").write_text("epoch,step,loader,loss\n" + "".join(lines))
    assert list(report(tmp_path / "page.html", folder).table(0)) == [folder.name]
    assert (text := (tmp_path / "page.html").read_text()).count("<img") == 1
    assert len(text) < 100_000
    assert b"<!-- 70 -->" in base64.b64decode(re.search('base64,(.*?)"', text)[1])  # a tick's label


@pytest.mark.parametrize(("delimiter", "mark"), [(";", ","), ("\t", "."), (",", ",")])
def test_a_table_that_a_spreadsheet_has_saved_reads_the_same(tmp_path, delimiter, mark):
    with (RELEASED / "metrics.csv").open() as file:
        header, *rows = (row[:4] for row in csv.reader(file))
    with (tmp_path / "metrics.csv").open("w", encoding="utf-8-sig", newline="") as file:
        sorted_anew = [[cell.replace(".", mark) for cell in row] for row in reversed(rows)]
        csv.writer(file, delimiter=delimiter).writerows([["My run"], [], header, *sorted_anew, [""] * 4])
    found, expected = read_run(tmp_path, "").metrics, read_run(RELEASED, "").metrics
    assert list(found) == [Metric("valid", "loss"), Metric("train", "loss")]
    for metric, curve in found.items():
        np.testing.assert_array_equal(curve, expected[metric])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("notes.txt", "", "is not a run's folder"),
        ("one/steps.csv", "", r"Name the runs in it, as with .*/\*"),
        ("summary.json", json.dumps({"accuracy": 1}), "is not the summary of a run"),
        ("metrics.csv", "a,b\n1,2\n", "has no header with the columns epoch, step, loader"),
        ("metrics.csv", "epoch,step,loader,loss\n1,1,valid,3 cm\n", "line 2: '3 cm' is not a plain number"),
        ("metrics.csv", 'epoch,step,loader,loss\n1,1,valid,"1,250"\n', "line 2: '1,250' may have a decimal mark or"),
        ("steps.csv", "epoch;step;loader;loss\n1;1.000;train;0,5\n", "line 2: '1.000' is not a whole number"),
    ],
)
def test_a_folder_that_cannot_be_read_gets_one_line(tmp_path, capsys, name, text, message):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text)
    assert main(["report", str(tmp_path), "--out", str(tmp_path / "page.html")]) == 1
    assert re.fullmatch(f"powertrain: error: .*{message}.*\n", capsys.readouterr().err)
    assert not (tmp_path / "page.html").exists()


def test_a_programs_own_evaluations_are_left_out_with_a_warning(tmp_path, caplog):
    folder = shutil.copytree(RELEASED, tmp_path / "run")
    (folder / "evaluations.csv").write_text("prompt,answer\n1 + 1,2\n")
    assert read_run(folder, "run").metrics.keys() == read_run(RELEASED, "run").metrics.keys() != set()
    assert re.search("leaves out a file: .*evaluations.csv has no header", caplog.text)


def test_a_wrong_path_gets_one_line(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for arguments, message in [
        (["nowhere"], "There is no run at nowhere"),
        ([RELEASED / "checkpoints/best"], f"Did you mean {RELEASED}?"),
        ([RELEASED, "--out", "summary.json"], "such as runs.html"),
    ]:
        assert main(["report", *map(str, arguments)]) == 1
        assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
