"""`powertrain estimate`."""

import json
import re

import pytest
import torch
from jobs import ROOT, python
from simulated_cuda import is_active

from powertrain.cli.main import main
from powertrain.compute import devices


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.full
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
    assert [name for name, row in rows.items() if row["peak_bytes"]] == ["ddp", "fsdp", "tp", "cp"]
    assert 16 * count < rows["ddp"]["peak_bytes"] and 2 * count < rows["fsdp"]["peak_bytes"] < 3 * count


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


_JOB = """
import argparse, torch, powertrain as pt
from torch import nn
pt.add_arguments(argparse.ArgumentParser()).parse_args()
class Job(pt.Runner):
    def handle_batch(self, batch):
        hidden = self.model(batch)
        {body}
        return hidden.sum()

    def on_step_end(self, runner):
        raise SystemExit("This could have saved the model.")

    on_exception = on_epoch_end = on_experiment_end = on_step_end

model = nn.Sequential(*(nn.Sequential(nn.Linear(1000, 1000, bias=False), nn.Tanh(), nn.Tanh()) for _ in range(4)))
data = torch.utils.data.DataLoader(torch.zeros(1000).expand(8000, -1), 8000)
Job({settings}).train(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), loaders={{"train": data}})
"""


def rows_of(folder, capsys, *flags, body="", settings=""):
    (folder / "job.py").write_text(_JOB.format(body=body, settings=settings))
    assert main(["estimate", str(folder / "job.py"), "--json", *flags]) == 0
    return {row["name"]: row for row in json.loads(capsys.readouterr().out)["engines"]}


@pytest.mark.every_torch
@pytest.mark.parametrize(
    "flags, samples, kept",
    [  # kept: the bytes of a sample's input and of the outputs that backward needs, in thousands
        (["--nproc=4"], 2000, 4 + 8 * 4),
        pytest.param(["--nproc=400"], 20, 4 + 8 * 4, marks=pytest.mark.costly),
        pytest.param(["--nproc=4", "--micro-batch-size=100"], 100, 4 + 8 * 4, marks=pytest.mark.costly),
        (["--nproc=4", "--activation-checkpointing"], 2000, 4 + 3 * 4),
    ],
)
def test_a_dry_run_counts_what_backward_needs(tmp_path, capsys, flags, samples, kept):
    rows = rows_of(tmp_path, capsys, "--memory=60MB", *flags, body="self.log_metric('top', hidden.max().item())")
    for row in (rows["ddp"], rows["fsdp"]):
        assert row["micro_batch_size"] == samples
        assert row["activations_bytes"] == pytest.approx(samples * kept * 1000, abs=1000)
        assert row["peak_bytes"] > row["parameters_bytes"] + row["activations_bytes"]
        assert (row["fits"], row["step_fits"]) == (True, samples < 2000)
    assert (rows["ds-zero3"]["peak_bytes"], rows["ds-zero3"]["step_fits"]) == (None, None)
    assert "libraries" in rows["ds-zero3"]["no_dry_run"]


def test_a_dry_run_of_a_sharded_stream_starts_no_worker(tmp_path, capsys):
    stream = "pt.ShardedStream(lambda *_: torch.utils.data.DataLoader(torch.zeros(9, 1000), 3, **workers), 4)"
    job = _JOB.format(body="", settings="").replace('"train": data', f'"train": {stream}')
    (tmp_path / "job.py").write_text("workers = dict(num_workers=1, worker_init_fn=lambda _: 1 / 0)" + job)
    assert main(["estimate", str(tmp_path / "job.py"), "--json", "--nproc=2"]) == 0
    rows = {row["name"]: row for row in json.loads(capsys.readouterr().out)["engines"]}
    assert (rows["fsdp"]["no_dry_run"], rows["fsdp"]["micro_batch_size"]) == (None, 3)


def test_estimate_knows_that_tensor_parallel_shards_a_mixtures_experts(tmp_path, capsys):
    (tmp_path / "job.py").write_text(
        "import transformer_jobs as hf\n"
        "hf.Job('mixtral', lambda: hf.build('mixtral', num_local_experts=64, output_router_logits=False)).run()\n"
    )
    assert main(["estimate", str(tmp_path / "job.py"), "--json", "--nproc=2"]) == 0
    rows = {row["name"]: row for row in json.loads(capsys.readouterr().out)["engines"]}
    assert 0.5 < rows["tp"]["parameters_bytes"] / rows["ddp"]["parameters_bytes"] < 0.51
    assert rows["tp"]["total_bytes"] < rows["tp"]["peak_bytes"] < 0.6 * rows["ddp"]["peak_bytes"]


def test_estimate_follows_hybrid_sharding(tmp_path, capsys):
    row = rows_of(tmp_path, capsys, "--nproc=8", settings="engine=pt.get_engine('fsdp', replicas=4)")["fsdp"]
    assert (row["parameters_bytes"], row["micro_batch_size"]) == (8e6, 1000)


@pytest.mark.parametrize(
    "body, settings, cause",
    [
        ("hidden = hidden[hidden > 0]", "", "the shape of what `index` gives depends on computed values at job.py:8"),
        ("hidden = -hidden if hidden.sum() > 0 else hidden", "", "it branches on a computed value at job.py:8"),
        ("hidden = self.model(hidden[: int(hidden.sum())])", "", "it reads a computed value at job.py:8, and runs"),
        ("hidden = self.model(hidden[hidden.argmax(0).tolist()])", "", "it reads a computed value at job.py:8"),
        ("return None", "", "an optimizer makes no update"),
        ("1 / 0", "", "it fails at job.py:8 with ZeroDivisionError"),
        ("", "engine=pt.get_engine('de', compile=True)", "the compiler decides"),
        ("", "micro_batch_size='auto'", "Set it to a number"),
    ],
)
def test_what_cannot_be_dry_run_gets_the_cause_and_no_number(tmp_path, capsys, body, settings, cause):
    rows = rows_of(tmp_path, capsys, "--nproc=2", body=body, settings=settings)
    for row in (rows["ddp"], rows["fsdp"]):
        assert cause in row["no_dry_run"]
        assert (row["activations_bytes"], row["peak_bytes"]) == (None, None)
    assert rows["ddp"]["total_bytes"] == 32e6
    assert not torch.distributed.is_initialized()


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_peak_of_a_step_is_the_one_that_the_device_measures():
    done = python(ROOT / "benchmarks/step_estimate.py", "--nproc=2", "--width=64", "--length=32", "--json")
    workspaces = 0 if is_active() else 100e6  # cuBLAS takes them from torch's allocator
    for case, (measured, estimate) in json.loads(done.stdout).items():
        assert 0.97 * (measured - workspaces) < estimate < 1.03 * measured, case


@pytest.mark.full
@pytest.mark.once
def test_nothing_that_a_simulated_rank_moves_or_holds_grows_with_the_world(tmp_path):
    python(ROOT / "benchmarks/scale.py", "--layers=1", "--ranks", 32, 64, "--json", tmp_path / "counts.json")
    state = 12 * (2 * 32000 * 4096 + 4 * 4096**2 + 3 * 4096 * 11008)
    for counts in json.loads((tmp_path / "counts.json").read_text())["fsdp"]["64"].values():
        assert counts["later save"]["writes"] == pytest.approx(state / 64, rel=0.01)
        assert state / 64 < counts["resume"]["reads"] < 1.1 * state / 64
        assert counts["later save"]["receives"] + counts["end"]["receives"] < 1e4
