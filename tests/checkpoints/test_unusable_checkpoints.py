"""A run folder or checkpoint that cannot be used gets an error with the fix, and no file is harmed."""

import json

import pytest
import torch
from jobs import Classifier, files_of
from torch import nn

import powertrain as pt
from powertrain.checkpoints.layout import manifest_checksum


@pytest.fixture
def logdir(tmp_path):
    Classifier(logdir=tmp_path, max_steps=2).run()
    (tmp_path / "notes.txt").write_text("mine")
    return tmp_path


def assert_refused(logdir, words, kind=Classifier, **settings):
    before = files_of(logdir)
    with pytest.raises(pt.PowertrainError, match=words):
        kind(logdir=logdir, **settings).run()
    assert files_of(logdir) == before


def test_a_logdir_that_holds_another_run_needs_resume_or_overwrite(logdir, tmp_path_factory):
    assert_refused(logdir, "holds another run.*resume='auto'.*overwrite")
    other = tmp_path_factory.mktemp("other")
    Classifier(logdir=other).run()
    assert_refused(logdir, "holds another run", resume=other / "checkpoints/last")
    assert_refused(logdir, "override get_model", type("Bad", (Classifier,), {"get_model": lambda _: 0}), overwrite=True)
    Classifier(logdir=logdir, max_steps=1, overwrite=True).run()
    assert json.loads((logdir / "summary.json").read_text())["step"] == 1
    assert (logdir / "notes.txt").read_text() == "mine"


def test_a_logdir_with_someone_elses_files_is_refused(tmp_path):
    (tmp_path / "metrics.csv").write_text("name,score\n")
    assert_refused(tmp_path, "not a metric log")
    with pytest.raises(pt.ConfigError, match="not a folder"):
        Classifier(logdir=tmp_path / "metrics.csv" / "run").run()


@pytest.mark.parametrize(
    ("hooks", "words"),
    [
        ({"get_model": lambda _: nn.Linear(4, 3)}, "another model: it lacks weight"),
        ({"get_model": lambda _: nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))}, r"\(7, 4\) there"),
        ({"get_optimizer": lambda _, model: torch.optim.SGD(model.parameters())}, "is AdamW, and this one is SGD"),
        ({"get_optimizer": lambda _, model: torch.optim.AdamW(model[0].parameters())}, "other parameters in group 0"),
    ],
)
def test_a_checkpoint_of_another_job_is_refused(logdir, hooks, words):
    assert_refused(logdir, words, type("Other", (Classifier,), hooks), resume="auto")


def edit_manifest(logdir, edit):
    path = logdir / "checkpoints/last/manifest.json"
    manifest = json.loads(path.read_text())
    edit(manifest)
    path.write_text(json.dumps({**manifest, "crc32": manifest_checksum(manifest)}))


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda manifest: manifest.update(version=99), "format 99.*Upgrade powertrain"),
        (lambda manifest: manifest.pop("format"), "not the manifest of a powertrain checkpoint"),
        (lambda manifest: manifest["state"].pop("optimizers"), "damaged"),
        (lambda manifest: manifest["state"]["progress"].pop("run_id"), "damaged"),
        (lambda manifest: manifest["files"].update({"../../notes.txt": {"bytes": 4}}), "bad entry"),
        (lambda manifest: manifest["state"]["model"].update({"0.bias": {"$tensor": ["../x", "y"]}}), "not one of its"),
    ],
)
def test_an_unusable_manifest_is_refused(logdir, edit, words):
    edit_manifest(logdir, edit)
    assert_refused(logdir, words, resume=logdir / "checkpoints/last")


def test_a_truncated_file_is_refused(logdir):
    file = logdir / "checkpoints/last/state-00000.safetensors"
    data = file.read_bytes()
    file.unlink()  # as a copy that broke off would leave it; `best` has a link to the old file
    file.write_bytes(data[:-10])
    assert_refused(logdir, "state-00000.safetensors has", resume=logdir / "checkpoints/last")
    Classifier(logdir=logdir, resume=logdir / "checkpoints/best").run()


def test_a_path_that_is_not_a_checkpoint_is_refused(logdir):
    assert_refused(logdir, "Did you mean .*checkpoints/last", resume=logdir)
    assert_refused(logdir, "is not a checkpoint", resume=logdir / "notes.txt")
    with pytest.raises(pt.ConfigError, match="logdir, which is not set"):
        Classifier(resume="auto").run()


def test_state_that_a_checkpoint_cannot_hold_shows_at_once(tmp_path):
    runner = type("Odd", (Classifier,), {"state_dict": lambda _: {"tool": object()}})(logdir=tmp_path)
    with pytest.raises(pt.CheckpointError, match=r"runner/tool.*no pickles"):
        runner.run()
    assert runner.step == 1
