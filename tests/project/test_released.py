"""The two promises: programs keep running, and checkpoints and run folders keep opening."""

import csv
import json
import shutil
import uuid
from pathlib import Path

import fsspec
import public_api
import pytest
import torch
from buckets import upload
from jobs import assert_same, files_of
from released.job import Job, StreamJob, X
from safetensors.torch import load_file

import powertrain as pt
from powertrain.checkpoints.layout import VERSION

FORMATS = sorted(Path(__file__).parents[1].joinpath("released").glob("format-*"))


def each_that_has(*names):
    found = [path for folder in FORMATS for name in names if (path := folder / name).exists()]
    return pytest.mark.parametrize("written", found, ids=lambda path: str(path.relative_to(FORMATS[0].parent)))


def job_of(written):
    return StreamJob if written.parent.name == "stream" else Job


each_run = each_that_has("run", "flat-shards", "bucket", "stream/run")


@pytest.mark.library
def test_no_name_argument_or_flag_disappears():
    now = public_api.current()
    assert not public_api.breaks(public_api.recorded(), now)
    assert public_api.recorded() == now, "Something is newly public. To keep it for good: python tests/public_api.py"


@pytest.mark.parametrize(
    ("now", "is_break"),
    [
        (None, True),
        (lambda x, z=1: 0, True),
        (lambda y, x=1, *, z=1: 0, True),
        (lambda x, y, *, z=1: 0, True),
        (lambda x, y=1, *, z=1, more: 0, True),
        (lambda x=0, y=1, z=1, more=1: 0, False),
    ],
)
def test_what_counts_as_a_break(now, is_break):
    before = {"f()": public_api.arguments(lambda x, y=1, *, z=1: 0)}
    assert bool(public_api.breaks(before, {"f()": public_api.arguments(now)} if now else {})) == is_break


def test_every_format_has_its_run_folder():
    assert [folder.name for folder in FORMATS] == [f"format-{number}" for number in range(1, VERSION + 1)]


@each_run
@pytest.mark.parametrize("averaged", [False, True])
def test_an_old_checkpoints_weights_load_strictly(written, averaged):
    before, model = files_of(written), Job().get_model()
    for name in ("last", "best") if job_of(written) is StreamJob else ("last", "last-2", "best"):
        weights = pt.load_weights(written / "checkpoints" / name, averaged=averaged)
        model.load_state_dict(weights)
        assert_same(model, weights, 0)
    assert files_of(written) == before


def assert_ends_as_recorded(runner, written):
    assert runner.is_resumed
    assert_same(runner.model, load_file(written.parent / "end.safetensors"))
    for epoch, loaders in json.loads((written.parent / "end.json").read_text()).items():
        for key, values in loaders.items():
            logged = runner.experiment_metrics[int(epoch)][key]
            assert {name: logged[name] for name in values} == pytest.approx(values, abs=1e-5)
    state = runner.callbacks["counter"].state
    assert state == {"steps": (*range(1, 10),), "by_epoch": {1: {3}, 2: {6}, 3: {9}}, "least": float("inf"), "sum": 45}
    runner.engine.barrier()
    with fsspec.open(f"{runner.logdir}/steps.csv", "rt", encoding="utf-8-sig") as file:
        assert [int(row["step"]) for row in csv.DictReader(file)] == list(range(1, 10))


@each_run
@pytest.mark.engines("de", "fsdp:2")
def test_an_old_run_folder_goes_on_to_the_end_that_it_would_have_had(engine, folder, written):
    if engine.rank == 0:
        shutil.copytree(written, folder / "run")
    engine.barrier()
    runner = job_of(written)(engine=engine, logdir=folder / "run", resume="auto")
    runner.run()
    assert_ends_as_recorded(runner, written)


@each_that_has("bucket")
def test_so_does_one_in_a_bucket(written):
    runner = Job(engine="cpu", logdir=upload(written, f"memory://{uuid.uuid4().hex}"), resume="auto")
    runner.run()
    assert_ends_as_recorded(runner, written)


@each_that_has("predictions")
def test_old_predictions_are_read_in_order(written):
    model = Job().get_model().eval()
    model.load_state_dict(load_file(written.parent / "end.safetensors"))
    torch.testing.assert_close(list(pt.load_predictions(written)), list(model(X).split(8)))
