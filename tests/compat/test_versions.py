"""What a user hears whose libraries are not those that powertrain is tested with."""

import importlib.metadata
import json
import sys

import pytest
import torch
from jobs import ROOT, Classifier, classify, mlp, points, python, train
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain import utils, versions
from powertrain.cli.main import main

pytestmark = pytest.mark.every_torch


@pytest.fixture
def torch_of_tomorrow(monkeypatch):
    version = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "3.1.0" if name == "torch" else version(name))


def test_the_newest_tested_torch_is_the_one_that_ci_installs():
    assert f"torch=={versions.TESTED['torch'][1]}." in (ROOT / "requirements-newest.txt").read_text()


def test_engines_shows_each_librarys_version(capsys):
    main(["engines", "--json"])
    row = next(row for row in json.loads(capsys.readouterr().out) if row["name"] == "ddp")
    assert (row["library"], row["version"], row["tested"]) == ("torch", versions.installed("torch"), "2.9 to 2.16")
    main(["engines"])
    listing = capsys.readouterr().out
    assert f"torch {torch.__version__.split('+')[0]}" in listing
    assert f"torch {row['version']} is outside" not in listing


def test_engines_says_when_a_version_is_outside_the_tested_range(torch_of_tomorrow, capsys):
    main(["engines"])
    assert "torch 3.1.0 is outside the tested range, 2.9 to 2.16" in capsys.readouterr().out


def test_a_missing_private_function_names_the_tested_versions(torch_of_tomorrow, monkeypatch):
    monkeypatch.delattr(torch.autograd.profiler, "_is_profiler_enabled")
    words = r'torch 3.1.0 lacks .*_is_profiler_enabled.* tested with torch 2.9 to 2.16.* "torch==2.16.\*"'
    with pytest.raises(pt.UnsupportedError, match=words):
        Classifier(engine="cpu").run()


@pytest.mark.engines("fsdp:2")
def test_a_missing_private_attribute_names_the_tested_versions(engine):
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(FSDPParamGroup, "_init_mp_dtypes")
        with pytest.raises(pt.UnsupportedError, match=r"_init_mp_dtypes.* tested with torch 2.9 to 2.16"):
            train(engine, classify, mlp(), DataLoader(points(), 8))


@pytest.mark.library
def test_a_missing_module_of_a_backend_names_the_tested_versions(monkeypatch):
    pt.get_engine("fs-fddp")
    monkeypatch.delitem(sys.modules, "powertrain.backends.fairscale.fsdp")
    monkeypatch.setitem(sys.modules, "fairscale.internal.parallel", None)
    with pytest.raises(pt.UnsupportedError, match=r"fairscale.internal.parallel.* tested with fairscale 0.4 and torch"):
        pt.get_engine("fs-fddp")


@pytest.mark.slow
@pytest.mark.once
def test_a_name_that_is_missing_at_the_first_import_names_the_tested_versions():
    code = "import torch.utils._pytree as tree, powertrain as pt; del tree.tree_unflatten; pt.Runner"
    last_line = python("-c", code, check=False).stderr.splitlines()[-1]
    assert "UnsupportedError" in last_line and "tree_unflatten" in last_line and "2.9 to 2.16" in last_line


@pytest.mark.parametrize("slip", [lambda runner: runner.model._hed, lambda runner: torch._no_such_function])
def test_a_users_own_slip_stays_as_it_is(torch_of_tomorrow, slip):
    with pytest.raises(AttributeError):
        train("cpu", lambda runner, batch: slip(runner), mlp(), DataLoader(points(), 8))


@pytest.mark.engines("fs-fddp:2")
def test_a_missing_name_that_would_be_patched_names_the_tested_versions(engine):
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr("fairscale.internal.reduce_scatter_bucketer.enable_nccl_base_collectives")
        with pytest.raises(pt.UnsupportedError, match=r"enable_nccl_base_collectives.* tested with fairscale 0.4"):
            train(engine, classify, mlp(), DataLoader(points(), 8))


def test_a_name_that_a_backend_misses_in_torch_names_both():
    words = r"that colossalai needs.* torch 2.9 to 2.16 and colossalai 0.5"
    with pytest.raises(pt.UnsupportedError, match=words), versions.explaining_missing_names():
        exec("import torch; torch.jit.gone", {"__name__": "colossalai.zero"})


def test_tracing_says_what_serves_where_torchscript_is_gone(monkeypatch):
    if hasattr(torch.jit, "trace_module"):
        assert torch.equal(utils.trace_model(mlp(), torch.ones(1, 4))(torch.ones(1, 4)), mlp()(torch.ones(1, 4)))
        monkeypatch.delattr(torch.jit, "trace_module")
    with pytest.raises(pt.UnsupportedError, match=r"Use torch\.export"):
        utils.trace_model(mlp(), torch.ones(1, 4))
