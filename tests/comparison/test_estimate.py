"""`powertrain estimate`."""

import json
import re

import pytest
import torch
from jobs import ROOT, python

from powertrain.cli.main import main
from powertrain.compute import devices


@pytest.mark.slow
@pytest.mark.once
def test_estimate_allocates_nothing():
    code = (
        "import sys, torch; from powertrain.cli.main import main; from powertrain.compute.devices import peak_memory\n"
    )
    code += "main(sys.argv[1:]); print(peak_memory(torch.device('cpu')), file=sys.stderr)"
    words = ["estimate", ROOT / "examples/train_gpt.py", "--nproc", 8, "--memory", "40GB", "--size=10b", "--json"]
    done = python("-c", code, *words)
    found = json.loads(done.stdout)
    count, rows = found["parameter_count"], {row["name"]: row for row in found["engines"]}
    assert count == 50 * (12 * 4096**2 + 13 * 4096) + (50257 + 1024 + 2) * 4096
    assert (rows["ddp"]["total_bytes"], rows["fsdp"]["total_bytes"]) == (16 * count, 2 * count)
    assert 2 * count < rows["tp"]["total_bytes"] < rows["pp"]["total_bytes"] < 2.4 * count
    assert [name for name, row in rows.items() if row["fits"]] == ["fsdp", "tp", "pp", "ds-zero3", "fs-fddp"]
    assert int(done.stderr.split()[-1]) < 1.5e9


def test_estimate_counts_frozen_weights_and_the_optimizers_own_state(tmp_path, capsys):
    (tmp_path / "job.py").write_text(
        "import torch, jobs\n"
        "model = torch.nn.Sequential(torch.nn.Embedding(50_000, 1000), torch.nn.Linear(1000, 25_000, bias=False))\n"
        "model[0].requires_grad_(False).half()\n"
        "jobs.Classifier().train(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))\n"
    )
    before = devices.peak_memory(torch.device("cpu"))
    assert main(["estimate", str(tmp_path / "job.py"), "--nproc=2", "--memory=300MB"]) == 0
    output = capsys.readouterr().out
    assert re.search(r"ddp +200 MB +100 MB +100 MB +400 MB +no", output)
    assert "Left out: activations" in output
    assert devices.peak_memory(torch.device("cpu")) - before < 100e6


def test_estimate_takes_the_precision_of_an_engine_that_is_given_by_name(tmp_path, capsys):
    (tmp_path / "job.py").write_text("import jobs\njobs.Classifier(engine='amp-ddp').run()\n")
    assert main(["estimate", str(tmp_path / "job.py"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["precision"] == "amp"
