"""Scripts in Catalyst's style, against plain loops and values worked out by hand."""

import json
import math
import re

import pytest
import torch
from jobs import ROOT, assert_same, in_full, mlp, on, plain_loop, points
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import powertrain as pt
from powertrain import dl, metrics, utils

once = pytest.mark.once
on_two = pytest.mark.engines("de", "ddp:2")
on_three = pytest.mark.engines("de", "ddp:2", "ddp:3")


def loaders():
    """Each ends in a batch of one, which leaves the other processes a filler."""
    return {"train": DataLoader(points(17), 8), "valid": DataLoader(points(9, 1), 4)}


def fit(runner=None, lr=0.1, **arguments):
    runner, model = runner or dl.SupervisedRunner(), mlp()
    parts = {"loaders": loaders(), "criterion": nn.CrossEntropyLoss(), "optimizer": sgd(model, lr)}
    runner.train(model=model, **{**parts, **arguments})
    return runner


def sgd(model, lr=0.1):
    return torch.optim.SGD(model.parameters(), lr)


def trained(epochs=1):
    return plain_loop(mlp(), list(loaders()["train"]) * epochs)


def loss_of(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


# Training


@on_three
def test_training_and_its_log_are_those_of_a_plain_loop(engine):
    model, expected = mlp(), mlp()
    optimizer, own = (torch.optim.SGD(m.parameters(), 0.1, momentum=0.8) for m in (model, expected))
    runner = dl.SupervisedRunner(input_key="x", output_key="out", target_key="y", loss_key="cost")
    runner.train(
        engine=engine,
        model=model,
        criterion=nn.CrossEntropyLoss(),
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
        loaders=loaders(),
        callbacks=[dl.AccuracyCallback("out", "y", topk=[2])],
        num_epochs=2,
    )
    for rate in (0.1, 0.05):
        own.param_groups[0]["lr"] = rate
        plain_loop(expected, loaders()["train"], optimizer=own)
    assert_same(runner.model, expected)
    x, y = points(9, 1).tensors
    costs = torch.tensor([loss_of(expected, batch).item() for batch in loaders()["valid"] for _ in batch[1]])
    hits = (expected(x).argmin(1) != y).float()
    shares = torch.cat([part.mean().expand(len(part)) for part in hits.split(4)])
    logged = {"cost": costs.mean(), "cost/mean": costs.mean(), "cost/std": costs.std(), "lr": 0.05, "momentum": 0.8}
    logged |= {"accuracy02": hits.mean(), "accuracy02/std": shares.std()}
    assert runner.epoch_metrics["valid"] == pytest.approx({name: float(v) for name, v in logged.items()}, abs=1e-5)
    assert runner.epoch_metrics["_epoch_"] == pytest.approx({"lr": 0.025, "momentum": 0.8})
    assert (runner.batch_step, runner.sample_step) == (12, 52)


class ByHand(dl.Runner):
    def on_loader_start(self, runner):
        super().on_loader_start(runner)
        self.meters = {"first": metrics.AdditiveMetric(compute_on_call=False)}

    def handle_batch(self, batch):
        self.meters["first"].update(batch[0][:, 0].mean().item(), self.batch_size)
        self.batch_metrics["loss"] = loss = loss_of(self.model, batch)
        if self.is_train_loader:
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    def on_loader_end(self, runner):
        self.loader_metrics["first"] = self.meters["first"].compute()[0]
        super().on_loader_end(runner)


def assert_meters_are_exact(runner):
    for key, loader in loaders().items():
        mean = loader.dataset.tensors[0][:, 0].mean().item()
        assert runner.epoch_metrics[key]["first"] == pytest.approx(mean, abs=1e-6)


@on_three
def test_a_plain_backward_and_an_additive_metric_cover_the_global_batch(engine):
    backward = torch.Tensor.backward
    runner = fit(ByHand(), engine=engine, num_epochs=2)
    assert torch.Tensor.backward is backward
    assert_same(runner.model, trained(2))
    assert_meters_are_exact(runner)


@on_three
def test_an_additive_metric_survives_a_resume_within_an_epoch(engine, folder):
    fit(ByHand(), engine=engine, logdir=folder, max_steps=2)
    runner = fit(ByHand(), engine=engine, logdir=folder, resume="auto")
    assert runner.is_resumed
    assert_same(runner.model, trained())
    assert_meters_are_exact(runner)


@on_two
@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize("clip", ["clip_grad_norm_", "clip_grad_value_"])
def test_accumulation_adds_gradients_up_and_clipping_follows(engine, steps, clip):
    limit = {"max_norm": 0.2} if "norm" in clip else {"clip_value": 0.05}
    callbacks = [dl.BackwardCallback("loss", clip, limit), dl.OptimizerCallback("loss", accumulation_steps=steps)]
    runner = fit(engine=engine, callbacks=callbacks, num_epochs=2)
    optimizer = sgd(expected := mlp())
    for number, batch in enumerate(list(loaders()["train"]) * 2, 1):
        loss_of(expected, batch).backward()
        if number % steps == 0:
            getattr(nn.utils, clip)(expected.parameters(), **limit)
            optimizer.step()
            optimizer.zero_grad()
    assert_same(runner.model, expected)


@on_two
def test_losses_are_aggregated_before_backward(engine):
    callbacks = [
        dl.OptimizerCallback("loss"),
        dl.BackwardCallback("loss"),
        dl.MetricAggregationCallback("loss", {"a": 0.5, "b": 2.0}, mode="weighted_sum"),
        dl.CriterionCallback("logits", "targets", "a"),
        dl.FunctionalMetricCallback("logits", "targets", lambda logits, _: logits.square().mean(), "b"),
    ]
    expected = plain_loop(mlp(), loaders()["train"], lambda m, b: 0.5 * loss_of(m, b) + 2 * m(b[0]).square().mean())
    assert_same(fit(engine=engine, callbacks=callbacks).model, expected)


@on_two
def test_evaluation_and_prediction_cover_the_whole_loader(engine):
    runner, loader = fit(engine=engine), loaders()["valid"]
    x, y = loader.dataset.tensors
    logits = trained()(x).detach()
    own = dl.BatchMetricCallback(metrics.AccuracyMetric(prefix="own_"), "logits", "targets")
    logged = runner.evaluate_loader(loader, [dl.AccuracyCallback("logits", "targets"), own], engine=engine)
    for name in ("accuracy01", "own_accuracy01"):
        assert logged[name] == pytest.approx((logits.argmax(1) == y).float().mean())
    predicted = [batch["logits"] for batch in runner.predict_loader(loader=loader, engine=engine)]
    torch.testing.assert_close(torch.cat(predicted), logits)


@once
def test_a_transform_may_be_named_and_a_callback_kept_to_some_loaders_and_epochs():
    sums = dl.FunctionalMetricCallback("scores", "targets", lambda scores, _: scores.sum(1).mean(), "sum")
    callbacks = [
        dl.BatchTransformCallback("F.softmax", "on_batch_end", "logits", "scores", {"dim": 1}),
        dl.ControlFlowCallbackWrapper(sums, loaders="valid"),
        dl.PeriodicLoaderCallback(valid=2),
    ]
    epochs = fit(callbacks=callbacks, num_epochs=4).experiment_metrics
    seen = {(epoch, key): log["sum"] for epoch in epochs for key, log in epochs[epoch].items() if "sum" in log}
    assert seen == pytest.approx({(2, "valid"): 1, (4, "valid"): 1})


@once
@pytest.mark.parametrize("kind", [dl.BackwardCallback, dl.OptimizerCallback])
def test_the_update_cannot_be_kept_to_some_epochs(kind):
    with pytest.raises(pt.ConfigError, match="holds for the whole run"):
        dl.ControlFlowCallbackWrapper(kind("loss"), epochs=[2])


@pytest.mark.engines("ddp:2")
def test_a_distributed_sampler_keeps_its_batch_for_each_process(engine):
    data = points(16)
    loader = DataLoader(data, 4, sampler=DistributedSampler(data, 2, engine.rank, shuffle=False))
    assert_same(fit(engine=engine, loaders={"train": loader}).model, plain_loop(mlp(), DataLoader(data, 8)))


# The switches of train()


@on_two
def test_check_runs_three_batches_of_three_epochs_and_leaves_the_loaders_whole(engine):
    loader = DataLoader(points(), 4)
    runner = fit(engine=engine, loaders={"train": loader}, num_epochs=5, check=True)
    assert_same(runner.model, plain_loop(mlp(), list(loader)[:3] * 3))
    assert runner.loaders == {"train": loader}


@on_two
def test_overfit_repeats_the_first_batch(engine):
    runner = fit(engine=engine, num_epochs=2, overfit=True)
    assert_same(runner.model, plain_loop(mlp(), [next(iter(loaders()["train"]))] * 6))


@once
def test_timeit_splits_a_batchs_time():
    seen = []
    fit(timeit=True, callbacks=[on(step_end=lambda runner: seen.append(dict(runner.batch_metrics)))])
    assert len(seen) == 3
    for logged in seen:
        assert logged["_timer/data_time"] + logged["_timer/model_time"] == pytest.approx(logged["_timer/batch_time"])
    assert seen[0]["_timer/_fps"] == pytest.approx(8 / seen[0]["_timer/batch_time"])


@once
def test_profile_writes_a_trace(folder):
    fit(profile=True, logdir=folder)
    assert "aten::linear" in (folder / "profile" / "rank-0.json").read_text()


@once
def test_cpu_and_fp16_give_bf16_on_a_cpu():
    seen = set()
    runner = fit(cpu=True, fp16=True, callbacks=[on(batch_end=lambda runner: seen.add(runner.batch["logits"].dtype))])
    assert seen == {torch.bfloat16}
    assert {(weight.dtype, weight.device.type) for weight in runner.model.parameters()} == {(torch.float32, "cpu")}


@once
@pytest.mark.full
def test_ddp_starts_processes_and_comes_back_with_the_best_model(folder):
    runner = fit(ByHand(), ddp=True, cpu=True, logdir=folder, num_epochs=2, **WORST_IS_BEST, load_best_on_end=True)
    assert json.loads((folder / "summary.json").read_text())["engine"] == "ddp"
    assert_same(runner.model, trained())
    assert_meters_are_exact(runner)


# Files

WORST_IS_BEST = {"valid_loader": "train", "valid_metric": "loss", "minimize_valid_metric": False}


@pytest.mark.engines("de", "ddp:2", "fsdp:2", *in_full("ds-zero3:2"))
def test_the_best_and_last_weights_are_plain_files_and_the_best_are_loaded(engine, folder):
    runner = fit(engine=engine, logdir=folder, num_epochs=3, load_best_on_end=True, **WORST_IS_BEST)
    files = {path.name: torch.load(path) for path in (folder / "checkpoints").glob("*.pth")}
    assert files.keys() == {"model.best.pth", "model.last.pth", "model.0001.pth"}
    assert_same(files["model.best.pth"], trained(1))
    assert_same(files["model.last.pth"], trained(3))
    assert_same(runner.model, trained(1))


@once
def test_the_best_files_are_remembered_across_a_resume(folder):
    for epochs in (2, 4):
        callback = dl.CheckpointCallback(folder / "top", "train", "loss", minimize=False, topk=2)
        fit(logdir=folder, num_epochs=epochs, resume="auto", callbacks=[callback])
    assert sorted(path.name for path in (folder / "top").glob("model.0*")) == ["model.0001.pth", "model.0002.pth"]
    assert_same(torch.load(folder / "top" / "model.best.pth"), trained(1))


@on_two
def test_a_second_run_in_one_logdir_keeps_the_first_and_may_start_from_its_weights(engine, folder):
    fit(engine=engine, logdir=folder)
    runner = fit(engine=engine, logdir=folder, resume=folder / "checkpoints" / "model.best.pth")
    assert_same(runner.model, trained(2))
    assert_same(pt.load_weights(folder / "earlier-1" / "checkpoints" / "last"), trained(1))
    assert_same(pt.load_weights(folder / "checkpoints" / "last"), trained(2))


@once
def test_a_watched_metric_that_is_never_logged_gives_one_warning(folder, caplog):
    runner = fit(logdir=folder, num_epochs=2, valid_loader="valid", valid_metric="accuracy01")
    assert_same(runner.model, trained(2))
    assert caplog.text.count("No best model is kept") == 1
    assert not (folder / "checkpoints" / "model.best.pth").exists()


@pytest.mark.library
@pytest.mark.full
def test_a_pruned_model_goes_to_onnx_and_stays_as_it_is(folder):
    import onnxruntime

    model, x = mlp(), points(5).tensors[0]
    utils.prune_model(model, "l1_unstructured", 0.5)
    utils.onnx_export(model, x[:2], folder / "m.onnx", input_names=["x"], dynamic_axes={"x": {0: "batch"}})
    (output,) = onnxruntime.InferenceSession(folder / "m.onnx").run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(output), model(x).detach())
    assert model[0].weight_mask.mean() == 0.5


# The style of 21.12


class Staged(dl.IRunner):
    stages = ("warm",)

    def __init__(self, engine):
        super().__init__()
        self._engine, self.heard = engine, []

    def get_engine(self):
        return self._engine

    def get_stage_len(self, stage):
        return {"warm": 2}[stage]

    def get_loaders(self, stage):
        return loaders()

    def get_model(self, stage):
        return mlp()

    def get_criterion(self, stage):
        return nn.CrossEntropyLoss()

    def get_optimizer(self, stage, model):
        return sgd(model, {"warm": 0.1}[stage])

    def get_callbacks(self, stage):
        return {
            "criterion": dl.CriterionCallback("logits", "targets", "loss"),
            "optimizer": dl.OptimizerCallback("loss"),
            "accuracy": dl.AccuracyCallback("logits", "targets", topk_args=(1,), prefix="my_"),
            "stop": dl.EarlyStoppingCallback(5, "valid", "my_accuracy", minimize=False),
        }

    def on_stage_start(self, runner):
        self.heard.append(self.stage_key)

    def on_epoch_end(self, runner):
        self.heard.append(self.global_epoch_step)

    def on_stage_end(self, runner):
        self.heard.append("end")

    def handle_batch(self, batch):
        self.batch = {"logits": self.model(batch[0].to(self.device)), "targets": batch[1]}


@on_two
def test_hooks_that_take_a_stage_run_one(engine):
    runner = Staged(engine).run()
    assert_same(runner.model, trained(2))
    assert runner.heard == ["warm", 1, 2, "end"]
    assert runner.loader_metrics["my_accuracy"] == runner.loader_metrics["my_accuracy01"]


@once
def test_several_stages_are_shown_the_rewrite():
    runner = Staged("de")
    runner.stages = ["warm", "all"]
    with pytest.raises(pt.ConfigError, match=r"for stage in \['warm', 'all'\]:\n.*runner = Staged"):
        runner.run()


# Names


@once
def test_engine_classes_give_our_engines():
    for engine, name in [
        (dl.CPUEngine(), "de"),
        (dl.DeviceEngine("cpu"), "de"),
        (dl.AMPEngine("cpu"), "amp"),
        (dl.DataParallelEngine(), "dp"),
        (dl.DistributedDataParallelAMPEngine(), "amp-ddp"),
    ]:
        assert isinstance(engine, pt.Engine)
        assert engine.name == name
    engine = dl.DistributedDataParallelEngine(cpu=True, port="2112", world_size=3)
    assert (engine.name, engine.options.nproc, engine.options.master_port) == ("ddp", 3, 2112)
    with pytest.raises(pt.ConfigError, match=r"Subclass powertrain\.Engine"):
        type("Own", (dl.CPUEngine,), {})


@on_two
def test_the_engine_answers_to_catalysts_calls(engine):
    def check(runner):
        own, size = runner.engine, engine.world_size
        assert (own.process_index, own.num_processes, own.is_ddp) == (engine.rank, size, size > 1)
        mean = own.mean_reduce_ddp_metrics({"rank": torch.tensor(float(engine.rank))})
        runner.loader_metrics["checked"] = float(mean["rank"] == (size - 1) / 2)

    assert fit(engine=engine, callbacks=[on(loader_end=check)]).loader_metrics["checked"] == 1


@once
def test_a_name_that_is_not_offered_says_what_to_use():
    with pytest.raises(pt.UnsupportedError, match="FunctionMetricCallback"):
        from powertrain.dl import CMCScoreCallback  # noqa: F401
    with pytest.raises(pt.UnsupportedError, match="torchmetrics"):
        metrics.fbeta_score  # noqa: B018
    with pytest.raises(pt.UnsupportedError, match=r"engine\.reduce"):
        utils.sum_reduce  # noqa: B018
    with pytest.raises(AttributeError, match="AccuracyCallback"):
        dl.AcuracyCallback  # noqa: B018
    with pytest.raises(ImportError, match="torchvision"):
        import powertrain.contrib  # noqa: F401


@once
def test_the_core_never_imports_the_layer():
    package = ROOT / "powertrain"
    layer = {*package.glob("dl/*.py"), *(package / f"{name}.py" for name in ("metrics", "utils", "contrib", "data"))}
    names = r"(dl|metrics|utils|contrib|data)\b"
    imports = re.compile(rf"^\s*((from|import) powertrain\.{names}|from powertrain import .*\b{names})", re.M)
    assert [path for path in set(package.rglob("*.py")) - layer if imports.search(path.read_text())] == []


# Metric objects


@once
def test_metric_objects_have_the_values_worked_out_by_hand():
    additive = metrics.AdditiveMetric()
    assert all(map(math.isnan, additive.compute()))
    assert [additive(1.0, 3), additive(5.0, 1)] == [(1, 0), (2, 2)]
    scores = torch.tensor([[0.9, 0.2, 0.4], [0.6, 0.7, 0.1]])
    labels = torch.tensor([[1.0, 0, 1], [1, 0, 0]])
    assert metrics.accuracy(scores, torch.tensor([2, 1]), topk=(2, 1)) == [1, 0.5]
    assert metrics.AccuracyMetric(topk=[2]).update_key_value(scores, torch.tensor([2, 2])) == {"accuracy02": 0.5}
    assert metrics.multilabel_accuracy(scores, labels, 0.5) == pytest.approx(4 / 6)
    assert metrics.mrr(scores, labels, [1, 2]) == [0.5, 0.75]
    assert metrics.hitrate(scores, labels, [1, 2]) == [0.25, 1]
    overlap = metrics.IOUMetric()
    assert overlap.update(scores, labels).tolist() == pytest.approx([0.75, 0, 0.4 / 1.1], abs=1e-6)
    assert overlap.compute_key_value()["iou/_micro"] == pytest.approx(1.9 / 4)
    assert metrics.dice(scores.requires_grad_(), labels, mode="micro").requires_grad


@once
def test_metrics_that_rest_on_torchmetrics_keep_catalysts_names():
    scores, classes = torch.tensor([[0.9, 0.1], [0.6, 0.4], [0.2, 0.8], [0.7, 0.3]]), torch.tensor([0, 1, 1, 0])
    callbacks = [
        dl.PrecisionRecallF1SupportCallback("logits", "targets", compute_per_class_metrics=True),
        dl.AUCCallback("logits", "targets"),
    ]
    loader = DataLoader(TensorDataset(scores, classes), 3)
    logged = dl.SupervisedRunner().evaluate_loader(loader, callbacks, nn.Identity())
    expected = {"precision/_macro": 5 / 6, "recall/class_01": 0.5, "f1/class_00": 0.8, "support/class_00": 2, "auc": 1}
    assert {name: logged[name] for name in expected} == pytest.approx(expected)
    binary = metrics.BinaryPrecisionRecallF1Metric()
    assert binary.update(scores.argmax(1), classes) == binary.compute() == pytest.approx((1, 0.5, 2 / 3))
