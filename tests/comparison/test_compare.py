"""`powertrain compare` and `pt.compare`, with real processes."""

import json
import os
import shutil
import types

import planted
import pytest
import torch
from jobs import ROOT, SMALL_BERT, Classifier, files_of, python, real_data
from planted import row

import powertrain as pt
from powertrain.cli.main import main
from powertrain.comparison.report import Report
from powertrain.comparison.rows import Row
from powertrain.engines.candidates import Variant
from powertrain.runners.trials.parity.check import Agreement

pytestmark = pytest.mark.once
QUICK = ["--steps=5", "--seconds=0", "-o", "device=cpu"]


def compare(folder, *words):
    done = python("-m", "powertrain", "compare", "--out=out", *words, cwd=folder, check=False)
    assert (folder / "out/report.json").exists(), done.stdout + done.stderr
    report = json.loads((folder / "out/report.json").read_text())
    return done, report, {entry["label"]: entry for entry in report["engines"]}


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    python(planted.__file__, "--max-steps=2", "-o", "device=cpu", cwd=folder)
    for name in ("logger-has-started", "script-has-gone-on"):
        (folder / name).unlink()
    before = files_of(folder / "logs")
    kinds = ["scaled loss", "dropped samples", "dead worker", "no memory", "error"]
    engines = ",".join(["de", "ddp", *map(row, kinds), "apex", "fsdp:backend=nccl"])
    done, report, rows = compare(folder, "--engines", engines, *QUICK, planted.__file__)
    return types.SimpleNamespace(folder=folder, before=before, done=done, report=report, rows=rows)


def test_a_correct_engine_agrees_and_is_measured(faults):
    entry = faults.rows["ddp"]
    assert (entry["name"], entry["status"], entry["agrees"], entry["processes"]) == ("ddp", "ok", True, 2)
    assert entry["weight_difference"] < 1e-5
    assert entry["agreement"]["losses"] == pytest.approx(faults.rows["de"]["agreement"]["losses"], abs=1e-5)
    assert len(entry["agreement"]["losses"]) == 5
    low, high = entry["samples_per_second_quartiles"]
    assert 0 < low <= entry["samples_per_second"] <= high
    assert 50e6 < entry["peak_memory_bytes"] < entry["job_memory_bytes"]
    assert min(entry["step_seconds"].values()) > 0 < entry["startup_seconds"]
    assert faults.report["versions"]["torch"] == torch.__version__


def test_a_loss_times_the_process_count_is_flagged_under_adam_and_clipping(faults):
    found = faults.rows[row("scaled loss")]["agreement"]
    assert (found["agrees"], found["mismatch"]["step"]) == (False, 1)
    assert found["mismatch"]["factor"] == pytest.approx(2, rel=1e-3)
    assert "2 times" in found["cause"]
    assert "planted.py" in found["cause"]
    assert "engine.world_size" in found["cause"]


def test_dropped_samples_are_flagged(faults):
    found = faults.rows[row("dropped samples")]["agreement"]
    assert (found["agrees"], found["mismatch"]["step"]) == (False, 1)
    assert found["mismatch"]["parameter"] in ("0.weight", "0.bias", "2.weight", "2.bias")
    assert "engine.rank" in found["cause"]


def test_a_failure_is_a_row(faults):
    expected = {
        row("dead worker"): ("crashed", "rank 1 was killed by SIGKILL"),
        row("no memory"): ("out of memory", "--micro-batch-size=4"),
        row("error"): ("crashed", f"ValueError: {planted.ERROR}"),
        "apex": ("unavailable", "pip install"),
        "fsdp:backend=nccl": ("refused", "Use 'gloo'"),
    }
    for label, (status, words) in expected.items():
        assert (faults.rows[label]["status"], faults.rows[label]["agrees"]) == (status, None)
        assert words in faults.rows[label]["reason"]
    assert "in handle_batch" in (faults.folder / "out" / faults.rows[row("error")]["log"]).read_text()
    assert faults.done.returncode == 1
    assert faults.report["recommended"] in ("de", "ddp")
    assert "Recommendation: Use --engine=" in faults.done.stdout
    assert "[2/9] ddp: timing" in faults.done.stderr


def test_the_users_own_run_is_left_alone(faults):
    assert files_of(faults.folder / "logs") == faults.before
    assert sorted(path.name for path in faults.folder.iterdir()) == ["logs", "out"]


def test_markdown_keeps_text_as_text(faults):
    text = (faults.folder / "out/report.md").read_text()
    assert r"\<img src=x onerror=alert(1)\> \| \$a\_\$ \*b\* é" in text
    assert len({line.count("|") for line in text.splitlines() if line.startswith("|")}) == 1


@pytest.mark.library
@pytest.mark.parametrize("width", [1280, 375])
def test_the_page_in_a_browser(faults, width):
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium and "CI" not in os.environ:
        pytest.skip("needs Chromium")
    asked, problems = [], []
    with sync_playwright() as tools:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
        browser = tools.chromium.launch(executable_path=chromium or "chromium", args=quiet)
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
        page.on("request", lambda request: asked.append(request.url))
        page.on("console", lambda message: problems.append(message.text))
        page.goto((faults.folder / "out/report.html").as_uri())
        assert page.inner_text("body").startswith(faults.report["verdict"])
        assert planted.ERROR in page.inner_text("dl")
        assert page.locator("tbody tr").count() == len(faults.rows)
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 4
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert [url for url in asked[1:] if not url.startswith("data:")] == problems == []


@pytest.mark.full
def test_a_hang_times_out_with_its_stack(tmp_path):
    done, _, rows = compare(tmp_path, "--engines", row("hang"), "--timeout=25", *QUICK, planted.__file__)
    assert (done.returncode, rows[row("hang")]["status"]) == (1, "timed out")
    assert "in handle_batch" in (tmp_path / "out" / rows[row("hang")]["log"]).read_text()


@pytest.mark.full
def test_faults_under_sgd_and_a_scaled_rate(tmp_path):
    engines = ",".join(["de", row("scaled loss"), row("scaled rate")])
    done, _, rows = compare(tmp_path, "--engines", engines, *QUICK, planted.__file__, "--optimizer=SGD")
    assert done.returncode == 1
    assert "gradient is 2 times" in rows[row("scaled loss")]["agreement"]["cause"]
    assert "update is 2 times" in rows[row("scaled rate")]["agreement"]["cause"]


@pytest.mark.full
def test_whole_runs_on_several_counts_give_the_metrics_of_a_real_run(tmp_path):
    job = Classifier(num_epochs=3, engine="cpu")
    report = pt.compare(job, ["de", "ddp"], nproc=[1, 3], whole=True, out=tmp_path, seconds=0)
    assert job.model is None
    job.run()
    assert report.passed
    assert [(entry["label"], entry["processes"]) for entry in report.engines] == [("de", 1), ("ddp:1", 1), ("ddp:3", 3)]
    for entry in report.engines:
        assert entry["metrics"]["valid"] == pytest.approx(job.experiment_metrics[3]["valid"], abs=1e-5)
    assert f"{job.experiment_metrics[3]['valid']['accuracy01']:.4f}" in (tmp_path / "report.md").read_text()


@pytest.mark.full
def test_a_script_that_cannot_be_sent_or_that_reads_its_engine_is_run_for_each(tmp_path):
    start = "import threading, torch, jobs, powertrain as pt\nrunner = jobs.Classifier(num_epochs=2)\n"
    (tmp_path / "locked.py").write_text(start + "runner.lock = threading.Lock()\nrunner.run()")
    done, _, rows = compare(tmp_path, "--engines=de,dp,ddp", *QUICK, "locked.py")
    assert [(entry["status"], entry["agrees"]) for entry in rows.values()] == [("ok", True)] * 2 + [("refused", None)]
    assert done.returncode == 0
    scaled = "model = jobs.mlp()\noptimizer = torch.optim.SGD(model.parameters(), 0.1 * runner.engine.world_size)\n"
    (tmp_path / "scaled.py").write_text(start + scaled + "runner.train(model=model, optimizer=optimizer)")
    assert "update is 2 times" in compare(tmp_path, *QUICK, "scaled.py")[2]["ddp"]["agreement"]["cause"]


@pytest.mark.full
def test_a_setting_in_another_module_reaches_the_workers_and_fixed_micro_batches_hide_no_sum(tmp_path):
    (tmp_path / "config.py").write_text("RATE = 0.1")
    (tmp_path / "job.py").write_text(
        "import sys, config, jobs, torch\nconfig.RATE = float(sys.argv[1])\nclass Job(jobs.Classifier):\n"
        "    def get_optimizer(self, model): return torch.optim.SGD(model.parameters(), config.RATE)\n"
        "    def handle_batch(self, batch): return super().handle_batch(batch) * len(batch[0]) + 0 * torch.rand(())\n"
        "Job().run()"
    )
    agreement = compare(tmp_path, *QUICK, "job.py", "0.2")[2]["ddp"]["agreement"]
    assert not agreement["cause"] and "sums samples" in agreement["finding"]


@pytest.mark.full
def test_exact_mode_is_identical(tmp_path):
    flags = "--engines=de,ddp,fsdp", "--exact", "--micro-batch-size=16"
    done, _, rows = compare(tmp_path, *QUICK, *flags, ROOT / "examples/train_resnet.py", "--width=4")
    assert [rows[name]["agreement"]["is_identical"] for name in ("ddp", "fsdp")] == [True, True]
    assert done.returncode == 0 and done.stdout.count("identical") >= 2


@pytest.mark.full
def test_sync_bn_against_one_device_is_named(tmp_path):
    _, _, rows = compare(tmp_path, *QUICK, "--sync-bn", ROOT / "examples/train_resnet.py", "--width=4")
    assert rows["ddp"]["agrees"] is False
    assert "drop --sync-bn" in rows["ddp"]["agreement"]["cause"]


@pytest.mark.full
@pytest.mark.parametrize("name", ["xla"])
def test_xlas_own_dropout_is_named(name, tmp_path):
    script = [ROOT / "examples/train_albert.py", "--data", real_data("sst2"), "--model", SMALL_BERT, "--batch-size=2"]
    _, _, rows = compare(tmp_path, "--engines=de,xla", "--steps=1", "--seconds=0", "-o", "device=cpu", *script)
    assert rows["xla"]["agrees"] is False
    assert "XLA draws dropout" in rows["xla"]["agreement"]["cause"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--engines=de,dpp"], "Did you mean 'ddp'"),
        (["--engines=auto"], "is a comparison itself"),
        (["--engines=,"], "Name the engines"),
        (["--engines=ddp:fast"], "Cannot read 'fast'"),
        (["--engines=ddp:compil=true"], "Did you mean 'compile'"),
        (["--steps=0"], "steps must be a whole number from 1"),
        (["--memory=40"], "written as 40GB"),
        (["--out", __file__], "is not a folder"),
    ],
)
def test_bad_input_is_refused_before_any_trial(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["compare", *words, planted.__file__]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "report").exists()


def test_a_script_that_never_trains(tmp_path):
    (tmp_path / "idle.py").write_text("import sys; sys.exit()")
    with pytest.raises(pt.ConfigError, match="without a call of a Runner"):
        pt.compare(tmp_path / "idle.py")


def measured(name, *rounds, memory=100, agrees=True):
    timings = [
        types.SimpleNamespace(rates=rates, rate=sorted(rates)[len(rates) // 2], timed_steps=9, peak_memory=memory)
        for rates in rounds
    ]
    for timing in timings:
        timing.job_memory = memory
    return Row(Variant(name), name, timings=timings, agreement=Agreement(agrees, "fp32", []))


@pytest.mark.parametrize(
    ("rows", "chosen", "words"),
    [
        ([measured("de", [99, 100, 101]), measured("ddp", [129, 130, 131])], "ddp", "fastest, at 1.30x"),
        ([measured("de", [60, 100, 160]), measured("ddp", [100, 130, 150])], "de", "no engine wins"),
        ([measured("de", [90] * 3, [130] * 3), measured("ddp", [140] * 3)], "de", "no engine wins"),
        ([measured("de", [100] * 3), measured("ddp", [103] * 3)], "de", "no engine wins"),
        ([measured("de", [100] * 3), measured("ddp", [900] * 3, agrees=False)], "de", "the only one"),
        ([measured("de", [9] * 3), measured("a", [99] * 3), measured("b", [98] * 3, memory=50)], "b", "least memory"),
    ],
)
def test_a_winner_needs_more_than_the_noise(rows, chosen, words):
    report = Report("job", rows, 10, False, reference=rows[0])
    assert report.recommended.label == chosen
    assert words in report.recommendation
