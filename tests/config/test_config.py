import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml
from jobs import ROOT, assert_same, python
from torch.nn import functional as F

import powertrain as pt
from powertrain import flags
from powertrain.cli.main import main
from powertrain.config.build import run_config

pytestmark = pytest.mark.once

CONFIGS = ROOT / "examples/configs"
LENET = (CONFIGS / "lenet.yaml").read_text()
CATALYSTS = """
shared:
  loader:
    _var_: loader
    _target_: torch.utils.data.DataLoader
    dataset: {_target_: digits.dataset, _mode_: call, train: y, size: 8}
    batch_size: 64
runner:
  _target_: catalyst.runners.SupervisedRunner
  engine: {_target_: catalyst.engines.CPUEngine}
  target_key: y
  model:
    _var_: model
    _target_: torch.nn.Sequential
    args:
      - {_target_: torch.nn.Flatten}
      - {_target_: Linear, in_features: 64, out_features: 10, _var_: head}
run:
  - _call_: train
    criterion: {_target_: CrossEntropyLoss}
    optimizer: {_var_: optimizer, _target_: Adam, params: {_var_: head.parameters}, lr: 0.02}
    scheduler: {_target_: MultiStepLR, optimizer: {_var_: optimizer}, milestones: [1]}
    loaders: {train: {_var_: loader}, valid: {_var_: loader}}
    callbacks: [{_target_: catalyst.callbacks.AccuracyCallback, input_key: logits, target_key: y}]
    num_epochs: 2
    logdir: logs
    valid_loader: valid
    valid_metric: accuracy01
    minimize_valid_metric: n
    check: n
"""


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    shutil.copy(CONFIGS / "digits.py", tmp_path)
    Path("c.yaml").write_text(LENET)
    yield
    sys.modules.pop("digits", None)


def run(file, logdir, *arguments):
    with flags.overridden({}, {}):
        assert main(["run", str(file), *arguments, "--logdir", logdir]) == 0
    return pt.load_weights(f"{logdir}/checkpoints/last")


def accuracy(logdir):
    return json.loads(Path(logdir, "summary.json").read_text())["metrics"]["valid"]["accuracy01"]


def test_lenet_learns():
    run(CONFIGS / "lenet.yaml", "logs")
    assert accuracy("logs") > 0.95


def test_the_manuals_config_learns():
    Path("c.yaml").write_text(re.search(r"```yaml\n(.*?)```", (ROOT / "docs/config.md").read_text(), re.S)[1])
    run("c.yaml", "logs")
    assert accuracy("logs") > 0.8


def test_a_config_equals_the_same_run_in_python():
    weights = run("c.yaml", "logs", "lr=1e-3", "optimizer.weight_decay=0.5", "loaders.train.shuffle=n", "max_steps=4")
    digits = sys.modules["digits"]
    torch.manual_seed(42)
    model, data = digits.LeNet(), digits.dataset(train=True)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.5, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.001, total_steps=4)
    for images, labels in (data[start : start + 64] for start in range(0, 256, 64)):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        scheduler.step()
    assert_same(weights, model)


def test_the_saved_config_repeats_the_run():
    first = run(
        "c.yaml", "a", "lr=1e-3", "--seed=3", "seed=5", "--max-steps=4", r"hparams.note=\${x}", "--precision=fp32"
    )
    saved = yaml.safe_load(Path("a/resolved-config.yaml").read_text())
    assert (saved["optimizer"]["lr"], saved["seed"], saved["engine"]["precision"]) == (0.001, 3, "fp32")
    assert_same(run("a/resolved-config.yaml", "b"), first, 0)
    assert yaml.safe_load(Path("b/resolved-config.yaml").read_text()) == {**saved, "logdir": "b"}
    run("a/resolved-config.yaml", "a", "--resume=auto")


def test_a_file_as_people_save_it_gives_the_same_run():
    expected = run("c.yaml", "plain", "max_steps=2")
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        Path("Café.YML").write_text(f"{LENET}# é\n", encoding=encoding, newline="\r\n")
        assert_same(run("Café.YML", encoding, "max_steps=2"), expected, 0)


def test_optimizers_take_parts_of_the_model():
    brief = ["max_steps=1", "overwrite=true", "scheduler=null", "callbacks.scheduler=null"]
    runner = run_config("c.yaml", [*brief, "optimizer.params=[{params: head, lr: 0.1}, {params: features.0}]"])
    assert [(len(group["params"]), group["lr"]) for group in runner.optimizer.param_groups] == [(6, 0.1), (2, 0.005)]
    two = ["optimizer=null", "optimizer={head: {_target_: SGD}, features: {_target_: Adam}}"]
    runner = run_config("c.yaml", [*brief, *two, "scheduler={head: {_target_: StepLR, step_size: 1}}"])
    assert set(runner.optimizer["features"].param_groups[0]["params"]) == set(runner.model.features.parameters())
    assert runner.scheduler["head"].optimizer is runner.optimizer["head"]


def test_catalysts_layout():
    Path("c.yaml").write_text(CATALYSTS)
    runner = run_config("c.yaml", ["optimizer.lr=0.03"])
    assert runner.experiment_metrics[2]["valid"]["accuracy01"] > 0.9
    assert runner.optimizer.param_groups[0]["lr"] == pytest.approx(0.003)
    assert_same(run_config("logs/resolved-config.yaml", ["logdir=again"]).model, runner.model, 0)
    assert run_config("c.yaml", ["run.0.check=true", "logdir=null"]).step < runner.step / 2


@pytest.mark.parametrize(
    ("text", "right", "wrong", "key", "words"),
    [
        (LENET, "optimizer:", "optimiser:", "optimiser", "mean 'optimizer'"),
        (LENET, "AdamW", "AdmaW", "optimizer._target_", "torch.optim has no 'AdmaW'. Did you mean 'AdamW'?"),
        (LENET, "digits.LeNet", "digit.LeNet", "model._target_", "no module 'digit'"),
        (LENET, "powertrain.CSVLogger", "CsvLogger", "loggers.csv._target_", "mean 'CSVLogger'"),
        (LENET, "_target_: digits.LeNet", "target: digits.LeNet", "model.target", "mean '_target_'"),
        (LENET, "weight_decay", "wieght_decay", "optimizer.wieght_decay", "mean 'weight_decay'"),
        (LENET, "train: false", "trian: false", "loaders.valid.dataset.trian", "mean 'train'"),
        (LENET, "1e-2", "0,01", "optimizer.weight_decay", "must be a number, not '0,01'"),
        (LENET, "shuffle: true", "shuffle: flase", "loaders.train.shuffle", "True or False, not 'flase'"),
        (LENET, "num_epochs: 5", "num_epochs: five", "num_epochs", "whole number"),
        (LENET, "num_epochs: 5", "nproc: 2", "nproc", "engine.nproc"),
        (LENET, "num_epochs: 5", "engine: dpp", "engine", "mean 'ddp'"),
        (LENET, "${total_steps}", "${total_step}", "scheduler.total_steps", "mean 'total_steps'"),
        (LENET, "classes: 10", "classes: ${total_steps}", "model.num_classes", "only after the model"),
        (LENET, "1e-2", "-1", "optimizer", "Invalid weight_decay"),
        (LENET, "weight_decay: 1e-2", "params: haed", "optimizer", "mean 'head'"),
        (LENET, "num_epochs: 5", "defaults: [a]", "defaults", "one file"),
        (CATALYSTS, "check: n", "chek: n", "run.0.chek", "mean 'check'"),
        (CATALYSTS, "check: n", "check: n\n  - _call_: train", "run", "one call"),
        (CATALYSTS, "digits.dataset", "catalyst.contrib.MNIST", "loaders.train.dataset._target_", "torchvision"),
        (CATALYSTS, "head.parameters", "loader.dataset", "optimizer.params._var_", "cannot be handed on"),
    ],
    ids=lambda value: "" if len(value) > 100 else value,
)
def test_a_mistake_names_the_file_the_key_and_the_fix(text, right, wrong, key, words):
    Path("c.yaml").write_text(text.replace(right, wrong))
    with pytest.raises(pt.ConfigError, match=f"^{re.escape(f'c.yaml, {key}: ')}.*{re.escape(words)}"):
        run_config("c.yaml")


@pytest.mark.parametrize(
    ("override", "words"),
    [("batchsize=8", "mean 'batch_size'"), ("loaders.trian.shuffle=no", "mean 'train'"), ("lr", "KEY=VALUE")],
)
def test_a_wrong_override_is_refused(override, words, capsys):
    assert main(["run", "c.yaml", override]) == 1
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("content", [b"", b"- a", b"a: 1\na: 2", b"a:\n\tb: 1", b"a: \xe9\n"])
def test_what_is_no_config_is_refused(content):
    Path("c.yaml").write_bytes(content)
    with pytest.raises(pt.ConfigError, match=r"^c\.yaml: "):
        run_config("c.yaml")


@pytest.mark.slow
@pytest.mark.full
def test_vit_under_tensor_parallel_equals_one_device():
    # The gradient of attention's key bias is zero, and Adam would amplify its rounding.
    file, brief = CONFIGS / "vit.yaml", ["max_steps=12", "optimizer.eps=1e-3", "-o", "device=cpu"]
    with pytest.warns(UserWarning, match=r"model\.config\.qkv_bais: .* mean 'qkv_bias'"):
        expected = run(file, "de", *brief, "--engine=de", "model.config.qkv_bais=true")
    assert_same(run(file, "tp", *brief), expected)
    assert yaml.safe_load(Path("tp/resolved-config.yaml").read_text())["engine"]["tp"] == 2


@pytest.mark.full
def test_compare_and_estimate_take_a_config():
    assert "fsdp" in python("-m", "powertrain", "estimate", "c.yaml", "--nproc=2", "lr=1e-3").stdout
    python("-m", "powertrain", "compare", "--engines=de,ddp", "--steps=3", "--seconds=0", "c.yaml", "lr=1e-4")
    assert json.loads(Path("report/report.json").read_text())["engines"][1]["agrees"]
