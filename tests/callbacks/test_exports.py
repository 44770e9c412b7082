"""Callbacks that hand a run to other tools: exporters, the profiler and Optuna."""

import json

import pytest
import torch
from jobs import Classifier, on, points, train
from torch import nn
from torch.utils.data import DataLoader, StackDataset

import powertrain as pt


class Normed(Classifier):
    def get_model(self):
        return nn.Sequential(nn.Linear(4, 7), nn.BatchNorm1d(7), nn.Dropout(), nn.Linear(7, 3))


def assert_exported(path, model):
    if path.suffix == ".onnx":
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for size in (1, 5):
        x = torch.randn(size, 4)
        if path.suffix == ".onnx":
            found = torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0])
        else:
            found = torch.export.load(path).module()(x)
        torch.testing.assert_close(found, model.eval()(x), atol=1e-5, rtol=0)


@pytest.mark.library
def test_onnx_runs_at_other_batch_sizes(tmp_path):
    runner = Normed()
    runner.train(callbacks=[pt.ExportCallback(tmp_path / "out/model.onnx")])
    assert_exported(tmp_path / "out/model.onnx", runner.model)


@pytest.mark.engines("de", "fsdp:2")
def test_torch_export_runs_at_other_batch_sizes(engine, folder):
    runner = Normed(engine=engine)
    runner.train(callbacks=[pt.ExportCallback(folder / "model.pt2")])
    engine.barrier()
    assert_exported(folder / "model.pt2", runner.model)


def test_a_finished_run_that_is_resumed_exports_too(tmp_path):
    for name in ("first.pt2", "second.pt2"):
        runner = Classifier(logdir=tmp_path, resume="auto", micro_batch_size=1)
        runner.train(callbacks=[pt.ExportCallback(tmp_path / name)])
    assert_exported(tmp_path / "second.pt2", runner.model)


def test_a_mapping_is_exported_as_keywords(tmp_path):
    x, y = points().tensors
    loader, model = DataLoader(StackDataset(input1=x, input2=x + 1, labels=y), 8), nn.Bilinear(4, 4, 3)

    def handle(runner, batch):
        return nn.functional.cross_entropy(runner.model(batch["input1"], batch["input2"]), batch["labels"])

    train("de", handle, model, loader, callbacks=[pt.ExportCallback(tmp_path / "model.pt2")])
    torch.testing.assert_close(torch.export.load(tmp_path / "model.pt2").module()(input1=x, input2=x), model(x, x))


def test_an_export_that_fails_says_that_the_run_has_not(tmp_path):
    with pytest.raises(pt.ConfigError, match=r"\.onnx or \.pt2"):
        pt.ExportCallback("model.pt")
    with pytest.raises(pt.CheckpointError, match="The run has ended well"):
        Classifier().train(callbacks=[pt.ExportCallback(tmp_path / "model.pt2", torch.zeros(2, 9))])


def updates_in(trace):
    events = json.loads(trace.read_text())["traceEvents"]
    return sum(event.get("name") == "Optimizer.step#AdamW.step" for event in events)


@pytest.mark.engines("de", "ddp:2")
@pytest.mark.parametrize(("steps", "expected"), [(2, 2), (9, 6)])
def test_the_profiler_writes_a_trace_and_a_table_in_each_process(engine, folder, steps, expected):
    for _ in range(2):  # the second has no update left
        runner = Classifier(engine=engine, logdir=folder, num_epochs=2, resume="auto")
        runner.train(callbacks=[pt.ProfilerCallback(steps)])
        assert updates_in(folder / f"profile/rank-{engine.rank}.json") == expected
        assert "aten::addmm" in (folder / f"profile/rank-{engine.rank}.txt").read_text()


def test_an_error_stops_the_profiler(tmp_path):
    with pytest.raises(ZeroDivisionError):
        Classifier().train(callbacks=[pt.ProfilerCallback(folder=tmp_path), on(step_end=lambda runner: 1 / 0)])
    assert not torch.autograd._profiler_enabled()


def search(engine):
    """The second trial's error jumps in its second epoch."""
    import optuna

    def objective(trial):
        errors = {1: 0.5, 2: 9.0 if trial.number else 0.25, 3: 0.375}
        scores = on(loader_end=lambda runner: runner.loader_metrics.update(error=errors[runner.epoch_step]))
        pruning, runner = pt.OptunaPruningCallback(trial, metric_key="error"), Classifier(engine=engine, num_epochs=3)
        try:
            runner.train(callbacks=[scores, pruning])
        finally:
            steps.append(runner.step)
        assert pruning.trial is trial
        return pruning.best

    steps, study = [], optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=1))
    study.optimize(objective, n_trials=2)
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED"]
    assert [trial.intermediate_values for trial in study.trials] == [{1: 0.5, 2: 0.25, 3: 0.375}, {1: 0.5, 2: 9.0}]
    assert (study.best_value, steps) == (0.25, [9, 6])


@pytest.mark.library
def test_optuna_prunes():
    search("de")


@pytest.mark.full
@pytest.mark.library
def test_optuna_prunes_from_spawned_workers():
    search(pt.get_engine("ddp", nproc=2, device="cpu"))
