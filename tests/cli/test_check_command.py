"""`powertrain engines --check`, on one engine and on many, and its report."""

import json

import pytest
import torch

from powertrain.cli.main import main
from powertrain.conformance import sweep
from powertrain.conformance.cases import CASES
from powertrain.engines.registry import PRESETS

pytestmark = pytest.mark.once

OTHERS = """
import os, socket
import powertrain as pt

class Crashes(pt.Engine):
    def prepare(self, work):
        os._exit(9)

class Raises(pt.Engine):
    def prepare(self, work):
        raise ValueError(f"no | <b>good</b>\\nrank 0, on {socket.gethostname()}: {os.path.expanduser('~/data')}")

class Doubles(pt.Engine):
    def _backward(self, loss, retain_graph):
        super()._backward(loss * 2, retain_graph)
"""


@pytest.fixture
def other_engines(tmp_path, monkeypatch):
    (tmp_path / "others.py").write_text(OTHERS)
    (info := tmp_path / "others-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: others\nVersion: 1.0\n")
    points = [f"{name.lower()} = others:{name}" for name in ("Crashes", "Raises", "Doubles")]
    (info / "entry_points.txt").write_text("\n".join(["[powertrain.engines]", *points, "ghost = no_such_module:Ghost"]))
    monkeypatch.syspath_prepend(tmp_path)


def test_all_is_every_engine_but_the_one_that_only_chooses(other_engines):
    names = {variant.name for variant in sweep.choose_variants("all")}
    assert names == {*PRESETS, "crashes", "raises", "doubles", "ghost"} - {"auto"}


@pytest.mark.slow
@pytest.mark.full
def test_one_engines_crash_keeps_no_other_from_the_report(other_engines, tmp_path, capsys):
    report = tmp_path / "new folder" / "report.md"
    assert main(["engines", "--check", "crashes,ghost,doubles,de", "--report", str(report)]) == 1
    assert "have not passed: crashes, ghost, doubles." in capsys.readouterr().err
    text = report.read_text()
    assert "Engines: 1 passed, 2 failed, 1 not run." in text and "Unfinished" not in text
    for words in ("| crashes | failed |", "| ghost | not run |", "pip install no_such_module", "grad_norm differs by"):
        assert words in text


def test_the_report_has_the_results_the_hardware_and_the_versions(tmp_path, capsys):
    (report := tmp_path / "report.md").write_text("# powertrain conformance report\n\nan earlier one")
    assert main(["engines", "--check", "de", "--json", "--report", str(report)]) == 0
    rows, text = json.loads(capsys.readouterr().out), report.read_text()
    assert [(row["engine"], row["case"], row["status"]) for row in rows] == [("de", c.name, "passed") for c in CASES]
    assert f"| torch | {torch.__version__} | 2.9 to 2.16 |" in text and "| CPU | " in text
    assert f"{len(CASES)} passed, 0 failed, 0 refused" in text and "an earlier one" not in text


def test_an_error_is_text_in_the_report(other_engines, tmp_path):
    assert main(["engines", "--check", "raises", "--report", str(tmp_path / "report.md")]) == 1
    text = (tmp_path / "report.md").read_text()
    assert r"| ValueError: no \| \<b>good\</b> |" in text and "in prepare" in text
    assert "rank 0, on this host: ~/data" in text


@pytest.mark.slow
def test_with_all_an_engine_that_cannot_run_here_is_no_failure(other_engines, monkeypatch, tmp_path):
    monkeypatch.setattr(sweep, "list_engines", lambda: [{"name": "ghost"}, {"name": "de"}])
    monkeypatch.setattr(sweep, "_check_in_a_new_process", sweep._check)
    assert main(["engines", "--check", "all", "--report", str(tmp_path / "report.md")]) == 0
    assert "Engines: 1 passed, 0 failed, 1 not run." in (tmp_path / "report.md").read_text()


@pytest.mark.slow
def test_an_interrupted_check_leaves_what_it_has_found(other_engines, monkeypatch, tmp_path):
    def check(variant, nproc):
        if variant.name == "de":
            raise KeyboardInterrupt
        return sweep._check(variant, nproc)

    monkeypatch.setattr(sweep, "_check_in_a_new_process", check)
    with pytest.raises(KeyboardInterrupt):
        main(["engines", "--check", "raises,de,ddp", "--report", str(tmp_path / "report.md")])
    text = (tmp_path / "report.md").read_text()
    assert "| raises | failed |" in text and "Not reached: de, ddp." in text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--report", "report.md"], "Add --check all"),
        (["--check", "all", "--report", "notes.md"], "is not such a report"),
        (["--check", "all", "--report", "notes.md/report.md"], "not a folder"),
        (["--check", "all", "--report", "."], "is a folder"),
        (["--check", "de,fsdb"], "Did you mean 'fsdp'"),
        (["--check", ","], "needs an engine's name"),
        (["--check", "de:precison=bf16"], "Did you mean 'precision'"),
    ],
)
def test_a_bad_check_is_refused_before_it_begins(arguments, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.md").write_text("mine")
    assert main(["engines", *arguments]) == 1
    assert words in capsys.readouterr().err
    assert (tmp_path / "notes.md").read_text() == "mine"
