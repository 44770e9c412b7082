"""Each fault gets a short error with its cause and its fix, and harms no file."""

import json

import pytest
import torch
from jobs import Classifier, classify, files_of, mlp, points, train
from torch import nn
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain.checkpoints.layout import manifest_checksum

LOADER = DataLoader(points(8), 4)


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("dpp", {}, "Did you mean 'ddp'"),
        ("amp_ddp", {}, "Did you mean 'amp-ddp'"),
        ("ddp", {"bucket_cap": 5}, "Did you mean 'bucket_cap_mb'"),
        ("de", {"precision": "half"}, "one of 'fp32', 'bf16', 'fp16'"),
        ("ddp", {"nproc": 0}, "whole number from 1"),
        ("de", {"sync_bn": "yes"}, "True or False"),
        ("de", {"device": "gpu"}, "Unknown device 'gpu'"),
        ("de", {"device": "cuda:99"}, "cuda:99 was asked for"),
        ("ddp", {"backend": "glo"}, "Did you mean 'gloo'"),
        ("ddp", {"backend": "nccl", "device": "cpu"}, "cannot serve cpu"),
        ("tp", {"reshard_after_forward": False}, "reshard_after_forward needs the option shard=true"),
        pytest.param("ds-zero1", {"stage": 2}, "is stage 1", marks=pytest.mark.library),
        ("ddp", {"nnodes": 2}, "--master-addr"),
        ("ddp", {"nproc": 1, "nnodes": 2, "world_size": 3}, "contradicts"),
        ("ddp", {"nproc": 1, "nnodes": 2, "node_rank": 2}, "ranks 2 to 2 of a job of 2"),
    ],
)
def test_a_bad_engine(name, options, words):
    with pytest.raises(pt.PowertrainError, match=words):
        pt.get_engine(name, **options)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"epochs": 3}, "Did you mean 'num_epochs'"),
        ({"num_epochs": 0}, "whole number from 1, not 0"),
        ({"num_epochs": "3"}, "not '3'"),
        ({"max_steps": 1.5}, "whole number"),
        ({"micro_batch_size": True}, "whole number"),
        ({"grad_clip_norm": float("nan")}, "above 0"),
        ({"on_nonfinite": "ignore"}, "'skip', 'raise'"),
        ({"nproc": 2}, "option of the engine"),
        ({"engine": 3}, "'engine' must be"),
        ({"logdir": ""}, "is empty"),
    ],
)
def test_a_bad_setting_fails_in_the_constructor(settings, words):
    with pytest.raises(pt.ConfigError, match=words):
        Classifier(**settings)


def test_a_bad_attribute_fails_before_any_process_starts(monkeypatch):
    monkeypatch.setattr("subprocess.Popen", None)
    with pytest.raises(pt.ConfigError, match="micro_batch_size"):
        type("Bad", (Classifier,), {"micro_batch_size": -1})(engine="ddp").run()
    with pytest.raises(pt.ConfigError, match="gives no batches"):
        train("ddp", classify, mlp(), DataLoader([], 4))
    with pytest.raises(pt.CheckpointError, match="does not exist"):
        Classifier(engine="ddp", resume="no/such/folder").run()


@pytest.mark.parametrize(
    ("hook", "value", "words"),
    [
        ("loaders", None, "override get_loaders"),
        ("loaders", LOADER, "must be a dict"),
        ("loaders", {"train": points()}, "Wrap it"),
        ("loaders", {"train": LOADER, "valid": DataLoader([], 4)}, "'valid' gives no batches"),
        ("loaders", {"train": DataLoader(points(3), 4, drop_last=True)}, "drop_last drops its 3 samples"),
        ("loaders", {"train": iter(())}, "gives no batches"),
        ("model", None, "override get_model"),
        ("model", {"train": mlp()}, "Rename it"),
        ("optimizer", None, "override get_optimizer"),
        ("optimizer", torch.optim.SGD(mlp().parameters()), "no parameter of the model"),
        ("scheduler", torch.optim.lr_scheduler.StepLR(torch.optim.SGD(mlp().parameters()), 1), "another optimizer"),
        ("callbacks", [pt.AccuracyCallback], r"Call it: AccuracyCallback\(\)"),
        ("callbacks", [pt.AccuracyCallback(input_key="logit")], "Did you mean 'logits'"),
        ("callbacks", [pt.CriterionCallback()], "needs one criterion"),
        ("callbacks", [pt.SchedulerCallback()], "has no scheduler"),
        ("callbacks", [pt.CheckpointCallback()], "Set logdir"),
        ("callbacks", [pt.OptimizerCallback("los")], "never logged. Did you mean 'loss'"),
        ("callbacks", [pt.OptimizerCallback(optimizer_key="critic")], "no optimizer named 'critic'"),
        ("callbacks", [pt.EarlyStoppingCallback(1, "vaild")], "Did you mean 'valid'"),
    ],
)
def test_a_hook_that_returns_something_unusable(hook, value, words):
    with pytest.raises(pt.ConfigError, match=words):
        type("Bad", (Classifier,), {f"get_{hook}": lambda *_: value})().run()


def test_a_generator_that_is_used_up():
    with pytest.raises(pt.ConfigError, match="used up after one pass"):
        train("de", classify, mlp(), iter(LOADER), max_steps=10)


def step_without_the_engine(runner, batch):
    classify(runner, batch).backward()
    runner.optimizer.step()


@pytest.mark.engines("de", "ddp:2")
@pytest.mark.parametrize(
    ("handle", "words"),
    [
        (lambda runner, batch: None, "gave no loss"),
        (lambda runner, batch: runner.model(batch[0]), "returned a tensor of shape"),
        (lambda runner, batch: {"loss": classify(runner, batch)}, "returned a dict"),
        (lambda runner, batch: classify(runner, batch).item(), "has no gradient"),
        (step_without_the_engine, r"self\.engine\.backward"),
        (lambda runner, batch: runner.evaluate_loader(LOADER), "running already"),
    ],
)
def test_a_handle_batch_that_gives_no_usable_loss(engine, handle, words):
    with pytest.raises(pt.ConfigError, match=words):
        train(engine, handle, mlp(), LOADER)


@pytest.mark.engines("de", "ddp:2")
def test_a_manual_step_refuses_several_pieces(engine):
    with pytest.raises(pt.UnsupportedError, match="micro_batch_size"):
        train(engine, lambda r, b: r.engine.backward(classify(r, b)), mlp(), LOADER, micro_batch_size=1)


@pytest.mark.engines("de", "ddp:2")
def test_a_metric_that_is_never_logged_loses_no_training(engine, folder):
    with pytest.raises(pt.ConfigError, match=r"'accuracy' is never logged.*Did you mean 'accuracy01'"):
        Classifier(engine=engine, logdir=folder, valid_metric="accuracy").run()
    runner = Classifier(engine=engine, logdir=folder, valid_metric="accuracy01", resume="auto")
    runner.handle_batch = lambda batch: pytest.fail("trained again") if runner.is_train_loader else None
    runner.get_callbacks = lambda: []
    runner.on_loader_end = lambda runner: runner.loader_metrics.update(accuracy01=1.0)
    runner.run()
    assert (folder / "checkpoints/best/manifest.json").exists()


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


def test_a_logdir_that_holds_another_run(logdir, tmp_path_factory):
    assert_refused(logdir, "holds another run.*resume='auto'.*overwrite")
    other = tmp_path_factory.mktemp("other")
    Classifier(logdir=other).run()
    assert_refused(logdir, "holds another run", resume=other / "checkpoints/last")
    assert_refused(logdir, "override get_model", type("Bad", (Classifier,), {"get_model": lambda _: 0}), overwrite=True)
    Classifier(logdir=logdir, max_steps=1, overwrite=True).run()
    assert json.loads((logdir / "summary.json").read_text())["step"] == 1
    assert (logdir / "notes.txt").read_text() == "mine"


def test_a_logdir_with_someone_elses_files(tmp_path):
    (tmp_path / "metrics.csv").write_text("name,score\n")
    assert_refused(tmp_path, "not a metric log")
    with pytest.raises(pt.ConfigError, match="not a folder"):
        Classifier(logdir=tmp_path / "metrics.csv" / "run").run()


@pytest.mark.parametrize(
    "writer",
    [
        pt.SavePretrainedCallback,
        lambda p: pt.ProfilerCallback(folder=p),
        lambda p: pt.ExportCallback(p / "a.pt2"),
    ],
)
def test_a_place_that_cannot_be_written_is_refused_before_the_first_step(writer, tmp_path):
    (tmp_path / "file").write_text("mine")
    runner = Classifier()
    with pytest.raises(pt.ConfigError, match="file is not a folder"):
        runner.train(callbacks=[writer(tmp_path / "file")])
    assert runner.step == 0


@pytest.mark.parametrize(
    ("hooks", "words"),
    [
        ({"get_model": lambda _: nn.Linear(4, 3)}, "another model: it lacks weight"),
        ({"get_model": lambda _: nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))}, r"\(7, 4\) there"),
        ({"get_optimizer": lambda _, model: torch.optim.SGD(model.parameters())}, "is AdamW, and this one is SGD"),
        ({"get_optimizer": lambda _, model: torch.optim.AdamW(model[0].parameters())}, "other parameters in group 0"),
    ],
)
def test_a_checkpoint_of_another_job(logdir, hooks, words):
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
def test_a_manifest_that_cannot_be_used(logdir, edit, words):
    edit_manifest(logdir, edit)
    assert_refused(logdir, words, resume=logdir / "checkpoints/last")


def test_a_file_that_is_cut_short(logdir):
    file = logdir / "checkpoints/last/state-00000.safetensors"
    file.write_bytes(file.read_bytes()[:-10])
    assert_refused(logdir, "state-00000.safetensors has", resume=logdir / "checkpoints/last")
    Classifier(logdir=logdir, resume=logdir / "checkpoints/best").run()


def test_a_path_that_is_not_a_checkpoint(logdir):
    assert_refused(logdir, "Did you mean .*checkpoints/last", resume=logdir)
    assert_refused(logdir, "is not a checkpoint", resume=logdir / "notes.txt")
    with pytest.raises(pt.ConfigError, match="logdir, which is not set"):
        Classifier(resume="auto").run()


def test_state_that_a_checkpoint_cannot_hold_shows_at_once(tmp_path):
    runner = type("Odd", (Classifier,), {"state_dict": lambda _: {"tool": object()}})(logdir=tmp_path)
    with pytest.raises(pt.CheckpointError, match=r"runner/tool.*no pickles"):
        runner.run()
    assert runner.step == 1


def test_a_metric_that_the_first_step_lacks_is_mentioned_at_once(tmp_path, caplog):
    with pytest.raises(pt.ConfigError):
        Classifier(logdir=tmp_path, valid_metric="acuracy01").run()
    assert "has not logged the metric 'acuracy01'" in caplog.text
