"""The two promises: programs keep running, and checkpoints and run folders keep opening."""

import csv
import json
import shutil
from pathlib import Path

import public_api
import pytest
from jobs import assert_same, files_of
from released.job import Job
from safetensors.torch import load_file

import powertrain as pt
from powertrain.checkpoints.layout import VERSION

FORMATS = sorted(Path(__file__).parents[1].joinpath("released").glob("format-*"))
each_format = pytest.mark.parametrize("written", FORMATS, ids=lambda folder: folder.name)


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


def test_every_released_format_has_its_run_folder():
    """The newest gets its own when it is released."""
    assert [folder.name for folder in FORMATS] == [f"format-{number}" for number in range(1, VERSION)]


@each_format
@pytest.mark.parametrize("name", ["last", "last-2", "best"])
@pytest.mark.parametrize("averaged", [False, True])
def test_an_old_checkpoints_weights_load_strictly(written, name, averaged):
    before, model = files_of(written), Job().get_model()
    weights = pt.load_weights(written / "run/checkpoints" / name, averaged=averaged)
    model.load_state_dict(weights)
    assert_same(model, weights, 0)
    assert files_of(written) == before


@each_format
@pytest.mark.engines("de", "fsdp:2")
def test_an_old_run_folder_goes_on_to_the_end_that_it_would_have_had(engine, folder, written):
    if engine.rank == 0:
        shutil.copytree(written / "run", folder / "run")
    engine.barrier()
    runner = Job(engine=engine, logdir=folder / "run", resume="auto")
    runner.run()
    assert_same(runner.model, load_file(written / "end.safetensors"))
    for epoch, loaders in json.loads((written / "end.json").read_text()).items():
        for key, values in loaders.items():
            logged = runner.experiment_metrics[int(epoch)][key]
            assert {name: logged[name] for name in values} == pytest.approx(values, abs=1e-5)
    state = runner.callbacks["counter"].state
    assert state == {"steps": (*range(1, 10),), "by_epoch": {1: {3}, 2: {6}, 3: {9}}, "least": float("inf"), "sum": 45}
    engine.barrier()
    with (folder / "run/steps.csv").open(encoding="utf-8-sig") as file:
        assert [int(row["step"]) for row in csv.DictReader(file)] == list(range(1, 10))
