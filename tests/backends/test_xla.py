"""torch-xla, on its CPU backend."""

import functools
import sys
from unittest import mock

import pytest
import torch
from jobs import ROOT, assert_same, classify, mlp, on, plain_loop, points, python, train
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import powertrain as pt

LOADER = DataLoader(points(16), 8)
pytestmark = pytest.mark.xla


@pytest.mark.engines("xla-ddp:2")
def test_spmd_cuts_the_batch_and_does_not_compile_each_step(engine):
    import torch_xla
    import torch_xla.debug.metrics

    layouts, compiles = set(), []

    def handle(runner, batch):
        layouts.add(torch_xla._XLAC._get_xla_sharding_spec(batch[0]))
        return classify(runner, batch)

    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = [on(step_end=lambda r: compiles.append(torch_xla.debug.metrics.metric_data("CompileTime")[0]))]
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    settings = {"callbacks": [*schedule, pt.SchedulerCallback(mode="batch")], "grad_clip_norm": 0.01, "num_epochs": 5}
    train(engine, handle, model, LOADER, optimizer=optimizer, scheduler=scheduler, **settings)
    assert layouts == {"{devices=[2,1]0,1}"}
    assert compiles[-1] == compiles[3]


@pytest.mark.engines("xla-ddp:2")
@pytest.mark.parametrize(
    "kind", [torch.optim.AdamW, functools.partial(torch.optim.SGD, momentum=0.9)], ids=["AdamW", "SGD"]
)
def test_a_step_is_read_after_the_next_is_launched_and_a_nan_is_skipped_all_the_same(engine, kind, folder):
    from torch_xla.core import xla_model
    from torch_xla.debug import metrics

    def handle(runner, batch):
        xla_model.wait_device_ops()  # a program is counted when it ends
        programs = [(metrics.metric_data(name) or [0])[0] for name in ("CompileTime", "ExecuteReplicatedTime")]
        seen.append((len(runner._run_state.pending._steps), *programs))
        return classify(runner, batch)

    batches, model, expected, seen = list(DataLoader(points(64), 8)), mlp(), mlp(), []
    for number in (3, 4, 7):
        batches[number][0][0, 0] = torch.nan
    optimizer, plain = kind(model.parameters(), 0.05), kind(expected.parameters(), 0.05)
    runner = train(engine, handle, model, batches, optimizer=optimizer, logdir=folder)
    assert_same(model, plain_loop(expected, batches[:3] + batches[5:7], optimizer=plain))
    torch.testing.assert_close(optimizer.state_dict()["state"], plain.state_dict()["state"], atol=1e-5, rtol=0)
    assert runner.epoch_metrics["train"]["skipped_steps"] == 3
    assert [last - third for last, third in zip(seen[7], seen[3])] == [0, 0, 4 * 2] and seen[7][0] == 1


def samples(rows):
    """Ten batches, each with another count of ignored labels."""
    torch.manual_seed(0)
    return [
        {
            "features": torch.randn(rows, 1, 2, 2),
            "targets": (classes := torch.randint(3, (rows,))),
            "classes": classes.clone(),
            "padded": classes.masked_fill(torch.arange(rows) < step % rows, -100),
            "labels": torch.randint(2, (rows, 3)).float(),
        }
        for step in range(10)
    ]


def of_each_metric():
    padded = [pt.AccuracyCallback, pt.PrecisionRecallF1Callback, pt.ConfusionMatrixCallback, pt.IoUCallback]
    ranking = [pt.HitRateCallback, pt.MRRCallback, pt.MAPCallback, pt.NDCGCallback]
    return [
        *(kind(target_key="padded") for kind in padded),
        *(kind(target_key="classes", topk=2) for kind in ranking),
        pt.MultilabelAccuracyCallback(target_key="labels"),
        pt.MultilabelPrecisionRecallF1Callback(target_key="labels", prefix="labels_"),
        pt.DiceCallback("shares", "labels"),
        pt.R2Callback(target_key="labels"),
    ]


@pytest.mark.engines("xla-ddp:2")
@pytest.mark.parametrize(
    ("make", "rows"),
    [
        (of_each_metric, 8),
        (of_each_metric, 7),  # which two devices cannot share evenly
        (lambda: [pt.CutMixCallback(num_classes=3)], 8),
        (lambda: [pt.MixupCallback(alpha=0.01, num_classes=3)], 8),  # most of its shares round to 0 or 1
    ],
    ids=["metrics", "metrics, uneven", "cutmix", "mixup"],
)
def test_callbacks_neither_compile_each_step_nor_fall_back_to_the_host(engine, make, rows):
    from torch_xla.core import xla_model
    from torch_xla.debug import metrics

    def handle(runner, batch):
        logits = runner.model(batch["features"].flatten(1))
        runner.batch = {**batch, "logits": logits, "shares": logits.sigmoid()}
        return -(logits.log_softmax(1) * batch["targets"].reshape(rows, -1)).mean()

    def note(runner):
        xla_model.wait_device_ops()  # a program is counted when it ends
        fallbacks = sum(metrics.counter_value(name) for name in metrics.counter_names() if name.startswith("aten::"))
        counts.append(
            (metrics.metric_data("CompileTime")[0], fallbacks, metrics.metric_data("ExecuteReplicatedTime")[0])
        )

    counts = []
    runner = train(engine, handle, mlp(), samples(rows), callbacks=[*make(), on(step_end=note)])
    compiles, fallbacks, programs = (last - second for last, second in zip(counts[9], counts[1]))
    assert (compiles, fallbacks, programs) == (0, 0, 8 * 3), counts
    expected = train("cpu", handle, mlp(), samples(rows), callbacks=make())
    assert runner.epoch_metrics["train"] == pytest.approx(expected.epoch_metrics["train"], abs=1e-5)


@pytest.mark.engines("xla-ddp:2")
def test_a_class_out_of_range_is_refused(engine):
    def handle(runner, batch):
        runner.batch = {"logits": runner.model(batch[0]), "targets": batch[1] - 1}
        return runner.batch["logits"].mean()

    with pytest.raises(pt.ConfigError, match="has met the class -1"):
        train(engine, handle, mlp(), LOADER, callbacks=[pt.ConfusionMatrixCallback()])


def test_xlas_own_dropout_follows_the_data_and_the_caller_stays_free_of_xla(tmp_path, capfd):
    def run(engine, **settings):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 16), nn.Dropout(), nn.Linear(16, 3))
        keep = on(batch_end=lambda runner: setattr(runner, "seen", runner.batch[0].sum()))
        return train(engine, classify, model, LOADER, callbacks=[keep], **settings)

    run("xla", max_steps=1, logdir=tmp_path)
    resumed, unbroken = run("xla-ddp", max_steps=3, logdir=tmp_path, resume="auto"), run("xla", max_steps=3)
    assert_same(resumed.model, unbroken.model)
    assert not torch.allclose(resumed.model[0].weight, run("cpu", max_steps=3).model[0].weight)
    assert resumed.seen.is_cpu
    assert "torch_xla" not in sys.modules
    errors = capfd.readouterr().err.splitlines()
    assert sum(line.startswith("Note: XLA draws dropout") for line in errors) == 3
    errors = [line for line in errors if "XLA draws dropout" not in line]
    assert len(errors) == 3
    assert errors[1].startswith("Note: XLA runs on 2 CPU devices")


def test_a_caller_that_has_imported_xla_and_made_a_backward_on_the_cpu_can_train():
    code = """import torch, torch_xla
from jobs import assert_same, classify, mlp, plain_loop, points, train
loader = torch.utils.data.DataLoader(points(16), 8)
expected = plain_loop(mlp(), loader)
assert_same(train("xla", classify, mlp(), loader).model, expected)"""
    python("-c", code, cwd=ROOT / "tests/support")


def test_spmd_does_not_start_beside_a_process_that_holds_the_tpu():
    holder = mock.Mock(**{"runtime.device_type.return_value": "TPU"})
    engine = pt.get_engine("xla-ddp")
    with mock.patch.dict(sys.modules, torch_xla=holder), pytest.raises(pt.UnsupportedError, match="this one holds it"):
        engine.launch(int)


@pytest.mark.engines("xla-ddp:2")
def test_the_program_has_exact_products_and_keeps_a_recomputation_apart(engine):
    import torch_xla

    model, programs = mlp(), []

    def handle(runner, batch):
        hidden = model[0](batch[0])
        hidden.register_hook(lambda gradient: programs.append(torch_xla._XLAC._get_xla_tensors_hlo([gradient])))
        return model[2](model[1](hidden)).square().mean()

    train(engine.replace(activation_checkpointing=["Tanh"]), handle, model, LOADER, max_steps=1)
    assert "operand_precision={highest,highest}" in programs[0]
    assert "opt-barrier" in programs[0]
    assert_same(model, plain_loop(mlp(), [next(iter(LOADER))], lambda plain, batch: plain(batch[0]).square().mean()))


def test_what_xla_refuses_at_once():
    for options, words in (({"compile": True}, "compiles every step"), ({"device": "cuda"}, "PJRT_DEVICE")):
        with pytest.raises(pt.UnsupportedError, match=words):
            pt.get_engine("xla", **options)


@pytest.mark.engines("xla-ddp:2")
def test_activation_checkpointing_draws_the_same_masks(engine):
    def run(call):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Dropout(), nn.Linear(4, 16), nn.Dropout(), nn.Linear(16, 3))
        loss = lambda r, b: call(r.model[1:], r.model[0](b[0])).square().mean()  # noqa: E731
        return train(engine.replace(host_dropout=False), loss, model, LOADER).model

    assert_same(run(functools.partial(checkpoint, use_reentrant=False)), run(lambda part, x: part(x)))


@pytest.mark.engines("xla-ddp:2")
def test_batch_norm_called_in_an_event_keeps_the_unbiased_variance(engine):
    x, variances = torch.arange(12.0).view(4, 3), []

    def measure(runner):
        layer = nn.BatchNorm1d(3, momentum=1.0, device=engine.device)
        layer(x.to(engine.device))
        variances.append(layer.running_var.cpu())

    train(engine, classify, mlp(), LOADER, callbacks=[on(epoch_end=measure)])
    torch.testing.assert_close(variances, [x.var(0)])
