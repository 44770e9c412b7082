"""Callbacks that change the training, against plain loops and values worked out by hand."""

import itertools
import math
import random
from types import SimpleNamespace

import pytest
import torch
from jobs import assert_same, classify, each_family, in_full, mlp, on, plain_loop, points, train
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import powertrain as pt

pytestmark = pytest.mark.portable

LOADER, VALID = DataLoader(points(17), 8), DataLoader(points(7, 1), 4)  # the last batch leaves a process idle
BOTH = {"train": LOADER, "valid": VALID}


def resumed(run, folder, stop_at, **settings):
    """Stop ``run(**settings)`` after an update, and have a second call, with new objects, finish it."""
    run(max_steps=stop_at, logdir=folder, **settings)
    return run(logdir=folder, resume="auto", **settings)


def history(runner, loader, name):
    return [epoch[loader].get(name) for epoch in runner.experiment_metrics.values()]


def valid_loss(model):
    return F.cross_entropy(model(VALID.dataset.tensors[0]), VALID.dataset.tensors[1]).item()


@each_family
def test_transforms_run_before_the_step_and_before_the_criterion(engine):
    def handle(runner, batch):
        runner.batch = {"raw": runner.model(batch[0]), "targets": batch[1]}

    callbacks = [
        pt.CriterionCallback(),
        pt.BatchTransformCallback(lambda raw: (raw / 2, None), "on_batch_end", "raw", ["logits", "unused"]),
        pt.BatchTransformCallback(torch.tanh, "on_batch_start", 0),
        pt.BatchTransformCallback(lambda batch: [batch[0] + 1, batch[1]], "on_batch_start"),
    ]
    batches = list(LOADER)  # the same objects in each epoch
    runner = train(engine, handle, mlp(), batches, criterion=nn.CrossEntropyLoss(), callbacks=callbacks, num_epochs=2)
    expected = plain_loop(mlp(), [*LOADER] * 2, lambda model, b: F.cross_entropy(model(b[0].tanh() + 1) / 2, b[1]))
    assert_same(runner.model, expected)


def sum_two_terms(engine, **settings):
    def handle(runner, batch):
        logits = runner.model(batch[0])
        runner.batch = {"logits": logits, "targets": batch[1]}
        runner.batch_metrics["size"] = logits.square().mean()

    x, y = points(22).tensors
    loader = DataLoader(TensorDataset(x, y.index_fill(0, torch.tensor([0, 1, 2, 3, 5, 9, 20]), -100)), 8)
    callbacks = [pt.LossSumCallback({"task": 2, "size": 0.3}), pt.CriterionCallback(metric_key="task")]
    runner = train(engine, handle, mlp(), loader, criterion=nn.CrossEntropyLoss(), callbacks=callbacks, **settings)
    return runner.model, loader


@each_family
def test_a_sum_of_means_over_different_things(engine):
    model, loader = sum_two_terms(engine)
    expected = plain_loop(
        mlp(), loader, lambda m, b: 2 * F.cross_entropy(m(b[0]), b[1]) + 0.3 * m(b[0]).square().mean()
    )
    assert_same(model, expected)


@each_family
def test_a_term_over_nothing_spoils_no_gradient(engine):
    def terms(model, batch):
        logits, is_rare = model(batch[0]), batch[0][:, 0] > 1
        return F.cross_entropy(logits, batch[1]), (logits[:, 0] * is_rare).sum(), is_rare.sum()

    def handle(runner, batch):
        runner.batch_metrics["task"], total, count = terms(runner.model, batch)
        runner.log_metric("rare", total / count, weight=count)

    def whole(model, batch):
        task, total, count = terms(model, batch)
        return task + 0.5 * total / count.clamp(min=1)

    loader = DataLoader(points(22), 4)
    assert {0, 1} <= {int((x[:, 0] > 1).sum()) for x, _ in loader}
    runner = train(engine, handle, mlp(), loader, callbacks=[pt.LossSumCallback({"task": 1, "rare": 0.5})])
    assert_same(runner.model, plain_loop(mlp(), loader, whole))


@pytest.mark.once
def test_a_sum_that_micro_batches_make_inexact_says_so_once(caplog):
    model, _ = sum_two_terms("de", micro_batch_size=2)
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert caplog.text.count("means over different things") == 1


@pytest.mark.engines("de", "ddp:2", "ddp:3")
@pytest.mark.parametrize("micro_batch_size", [None, 3])
def test_a_sum_of_means_over_samples(engine, micro_batch_size):
    def handle(runner, batch):
        runner.batch = {"logits": runner.model(batch[0]), "targets": batch[1]}
        runner.batch_metrics["size"] = runner.batch["logits"].square().mean()

    callbacks = [pt.CriterionCallback(metric_key="task"), pt.LossSumCallback({"task": 1, "size": 0.3})]
    settings = {"criterion": nn.CrossEntropyLoss(), "callbacks": callbacks, "micro_batch_size": micro_batch_size}
    runner = train(engine, handle, mlp(), BOTH, **settings)
    expected = plain_loop(mlp(), LOADER, lambda m, b: F.cross_entropy(m(b[0]), b[1]) + 0.3 * m(b[0]).square().mean())
    assert_same(runner.model, expected)
    values = runner.epoch_metrics["valid"]
    assert values["loss"] == pytest.approx(valid_loss(expected) + 0.3 * values["size"], abs=1e-5)


class Heard(pt.Callback):
    def __init__(self):
        self.events = []

    def on_batch_end(self, runner):
        self.events.append(f"{runner.loader_key[0]}{runner.epoch_step}.{runner.loader_batch_step + 1}")

    def on_step_end(self, runner):
        self.events.append(f"s{runner.step}")

    def state_dict(self):
        return {"events": list(self.events)}

    def load_state_dict(self, state):
        self.events = state["events"]


@pytest.mark.once
@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ({"loaders": "valid", "every_epochs": 2}, "v2.1 v2.2"),
        ({"epochs": [1, 3], "every_steps": 2}, "t1.2 s2 v1.2 t3.2 s8 v3.2"),
        ({"loaders": ["train"], "every_steps": 4}, "t2.1 s4 t3.2 s8"),
        ({"when": lambda runner: runner.step == 3}, "v1.1 v1.2 t2.1 s4 t2.2 s5 t2.3 s6"),
    ],
)
def test_control_flow(conditions, expected, tmp_path):
    def run(**settings):
        callbacks = [pt.ControlFlowCallback(Heard(), **conditions)]
        return train("de", classify, mlp(), BOTH, callbacks=callbacks, num_epochs=3, **settings).callbacks[0].callback

    assert " ".join(run().events) == expected
    assert " ".join(resumed(run, tmp_path, 6).events) == expected


@each_family
def test_control_flow_round_a_metric(engine, folder):
    def handle(runner, batch):
        runner.batch = {"logits": runner.model(batch[0]), "targets": batch[1]}
        return F.cross_entropy(*runner.batch.values())

    count = pt.FunctionMetricCallback(lambda logits, targets: len(targets), "count")
    callbacks = [pt.ControlFlowCallback(count, loaders="train", epochs=2, every_steps=2)]
    runner = resumed(lambda **s: train(engine, handle, mlp(), BOTH, callbacks=callbacks, num_epochs=2, **s), folder, 4)
    assert (history(runner, "train", "count"), history(runner, "valid", "count")) == ([None, 8 + 1], [None, None])


IMAGES = DataLoader(
    TensorDataset(torch.eye(3)[torch.arange(17) % 3, :, None, None].repeat(1, 1, 6, 5), torch.arange(17) % 3), 8
)


def mix(engine, kind, micro_batches, **settings):
    """Each image is its class's one-hot row in every pixel, so a mixed one's mean is its right target."""

    def handle(runner, batch):
        micro_batches.append((runner.is_train_loader, batch[0].cpu(), batch[1].cpu()))
        return F.cross_entropy(runner.model(batch[0][:, :, 2:4, 2].flatten(1)[:, 1:5]), batch[1])

    settings |= {"callbacks": [kind(alpha=1.0, num_classes=3)], "micro_batch_size": 3, "num_epochs": 2}
    return train(engine, handle, mlp(), {"train": IMAGES, "valid": IMAGES}, **settings).model


@pytest.mark.once
@pytest.mark.parametrize("kind", [pt.MixupCallback, pt.CutMixCallback])
def test_mixed_targets_follow_the_mixed_images(kind):
    micro_batches = []
    mix("de", kind, micro_batches)
    mixed = [(images, targets) for is_train, images, targets in micro_batches if is_train]
    for images, targets in mixed:
        torch.testing.assert_close(targets, images.mean((2, 3)))
        assert (
            (images.amax((2, 3)) == images.amin((2, 3))).all()
            if kind is pt.MixupCallback
            else images.frac().eq(0).all()
        )
    assert len({float(targets.max()) for _, targets in mixed}) > 5
    assert all(
        targets.ndim == 1 and images.frac().eq(0).all() for is_train, images, targets in micro_batches if not is_train
    )


def mixed_plainly(kind, images, targets):
    random.random()  # whether to mix at all
    share = random.betavariate(1.0, 1.0)
    if kind is pt.MixupCallback:
        mixed = images.roll(1, 0).lerp(images, share)
    else:
        height, width = (round(size * math.sqrt(1 - share)) for size in images.shape[2:])
        top, left = random.randint(0, images.shape[2] - height), random.randint(0, images.shape[3] - width)
        mixed = images.clone()
        mixed[..., top : top + height, left : left + width] = images.roll(1, 0)[
            ..., top : top + height, left : left + width
        ]
        share = 1 - height * width / images.shape[2:].numel()
    return mixed, targets.roll(1, 0).lerp(targets, share)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("kind", [pt.MixupCallback, pt.CutMixCallback])
def test_mixing_gives_the_bits_and_layout_of_the_plain_recipe(kind, dtype):
    images, targets = torch.randn(4, 3, 7, 5, dtype=dtype).to(memory_format=torch.channels_last), torch.rand(4, 3)
    for seed in range(30):
        runner = SimpleNamespace(is_train_loader=True, batch=[images, targets])
        random.seed(seed)
        kind(alpha=1.0).on_batch_start(runner)
        random.seed(seed)
        expected = mixed_plainly(kind, images, targets)
        torch.testing.assert_close(runner.batch, list(expected), atol=0, rtol=0, check_stride=True)


@each_family
@pytest.mark.parametrize("kind", [pt.MixupCallback, pt.CutMixCallback])
def test_mixing_is_the_same_with_a_fixed_micro_batch_size(engine, kind, folder):
    assert_same(resumed(lambda **s: mix(engine, kind, [], **s), folder, 4), mix("de", kind, []))


def ones():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.ReLU(), nn.Linear(2, 2, bias=False))
    nn.init.ones_(model[0].weight).requires_grad_(False)
    nn.init.zeros_(model[2].weight)
    return model


@each_family
@pytest.mark.parametrize("stop_at", [None, 1])
def test_ema_of_a_weight_going_0_1_2(engine, stop_at, folder):
    def run(**settings):
        batches = [torch.full((4, 2), 0.5)]  # the loss is minus the sum of the four weights
        settings |= {"callbacks": [pt.EMACallback(0.5)], "num_epochs": 2, "lr": 1.0}
        loaders = {"train": batches, "valid": batches}
        return train(engine, lambda runner, x: -runner.model(x).sum(1).mean(), ones(), loaders, **settings)

    runner = resumed(run, folder, stop_at) if stop_at else run(logdir=folder)
    assert history(runner, "valid", "loss") == [-4 * 0.5, -4 * 1.25]
    assert history(runner, "train", "loss") == [0, -4]
    last = folder / "checkpoints/last"
    for weights, value in (runner.model.state_dict(), 2), (pt.load_weights(last), 2):
        assert weights["2.weight"].eq(value).all()
    assert_same(
        pt.load_weights(last, averaged=True), {"0.weight": torch.ones(2, 2), "2.weight": torch.full((2, 2), 1.25)}
    )
    assert runner.evaluate_loader(runner.loaders["valid"]) == {"loss": -4 * 1.25}
    assert runner.model[2].weight.eq(2).all()


def tied():
    torch.manual_seed(1)
    model = nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4), nn.Linear(4, 3, bias=False))
    model[4].weight = model[0].weight
    return model


@each_family
def test_ema_of_tied_weights(engine, folder):
    batches = [(y.roll(1), y) for _, y in LOADER]

    def run(**settings):
        callbacks = [pt.EMACallback(0.9, every_steps=2, warmup=True, apply_on_end=True)]
        return train(engine, classify, tied(), {"train": batches, "valid": batches}, callbacks=callbacks, **settings)

    model, average = tied(), tied()
    for count, pair in enumerate(zip((batches * 2)[::2], (batches * 2)[1::2]), 1):
        decay = (1 + count) / (10 + count)
        for mean, weight in zip(average.parameters(), plain_loop(model, pair).parameters()):
            mean.data = decay * mean.data + (1 - decay) * weight.data
    runner = resumed(run, folder, 5, num_epochs=2)
    assert_same(runner.model, average)
    assert runner.model[4].weight is runner.model[0].weight
    assert_same(pt.load_weights(folder / "checkpoints/last", averaged=True), average)
    assert_same(pt.load_weights(folder / "checkpoints/last"), model)


@each_family
@pytest.mark.parametrize("every_steps", [None, 2])
def test_swa_equals_torchs(engine, every_steps, folder):
    def run(**settings):
        callbacks = [pt.SWACallback(start_epoch=2, every_steps=every_steps)]
        return train(engine, classify, mlp(), BOTH, callbacks=callbacks, num_epochs=3, **settings)

    model, average = mlp(), torch.optim.swa_utils.AveragedModel(mlp())
    for step, batch in enumerate([*LOADER] * 3, 1):
        plain_loop(model, [batch])
        if step > 3 and step % (every_steps or 3) == 0:
            average.update_parameters(model)
    runner = resumed(run, folder, 7)
    assert_same(runner.model, average.module)
    expected = [valid_loss(plain_loop(mlp(), LOADER)), valid_loss(average)]
    assert history(runner, "valid", "loss")[::2] == pytest.approx(expected, abs=1e-5)


@pytest.mark.engines("de", "fsdp:2", "ds-zero2:2")
def test_an_average_follows_a_layer_that_thaws_and_the_best_checkpoint(engine, folder):
    worsening = on(loader_end=lambda runner: runner.loader_metrics.update(error=runner.step))
    callbacks = [pt.EMACallback(0.5, apply_on_end=True), pt.FreezeCallback("0", thaw_step=1), worsening]
    settings = {"valid_metric": "error", "minimize_valid_metric": True, "load_best_on_end": True, "logdir": folder}
    runner = train(engine, classify, mlp(), BOTH, callbacks=callbacks, num_epochs=2, **settings)
    model, average = mlp(), mlp()
    for step, batch in enumerate(LOADER):
        model[0].requires_grad_(step > 0)
        for mean, weight in zip(average.parameters(), plain_loop(model, [batch]).parameters()):
            mean.data = (mean.data + weight.data) / 2
    assert_same(runner.model, average)


@pytest.mark.full
@pytest.mark.once
def test_an_average_comes_back_from_sharded_workers():
    ema = pt.EMACallback(0.5)
    runner = train(pt.get_engine("fsdp", device="cpu", nproc=2), classify, mlp(), BOTH, callbacks=[ema])
    assert_same(runner.model, plain_loop(mlp(), LOADER))
    average = mlp()
    average.load_state_dict(ema.weights)
    assert runner.epoch_metrics["valid"]["loss"] == pytest.approx(valid_loss(average), abs=1e-5)
    assert runner.evaluate_loader(VALID) == runner.epoch_metrics["valid"]
    assert_same(runner.model, plain_loop(mlp(), LOADER))


@pytest.mark.engines("de", "ddp:2")
def test_ema_averages_batchnorms_statistics(engine):
    def handle(runner, batch):
        return runner.model(batch).mean()

    ema, batch = pt.EMACallback(0.5), torch.tensor([[0.0], [2], [10], [12]])
    runner = train(
        engine.replace(sync_bn=True), handle, nn.BatchNorm1d(1), {"train": [batch], "valid": [batch]}, callbacks=[ema]
    )
    assert (runner.model.running_mean.item(), ema.weights["running_mean"].item()) == pytest.approx((0.6, 0.3))


@each_family
def test_a_plateau_is_remembered_across_a_resume(engine, folder):
    def run(**settings):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
        level = on(loader_end=lambda runner: runner.loader_metrics.update(error=1.0))
        callbacks = [level, pt.SchedulerCallback(metric_key="error")]
        return train(
            engine, classify, model, BOTH, optimizer=optimizer, scheduler=scheduler, callbacks=callbacks, **settings
        )

    runner = resumed(run, folder, 7, num_epochs=4)  # the validation at this stop must not count
    assert history(runner, "train", "lr") == [0.1, 0.1, 0.1, 0.05]
    model = plain_loop(mlp(), [*LOADER] * 3)
    assert_same(runner.model, plain_loop(model, LOADER, optimizer=torch.optim.SGD(model.parameters(), 0.05)))


def with_momentum(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.1)


@each_family
@pytest.mark.parametrize(
    ("options", "frozen_steps", "stop_at"),
    [({"thaw_step": 2}, range(2), 1), ({"start_epoch": 2, "thaw_epoch": 3}, range(3, 6), 4)],
    ids=["by step", "by epoch"],
)
def test_freezing_and_thawing(engine, options, frozen_steps, stop_at, folder):
    def run(**settings):
        model, callbacks = mlp(), [pt.FreezeCallback("0", **options)]
        return train(engine, classify, model, BOTH, optimizer=with_momentum(model), callbacks=callbacks, **settings)

    model = mlp()
    optimizer = with_momentum(model)
    for step, batch in enumerate([*LOADER] * 3):
        model[0].requires_grad_(step not in frozen_steps)
        plain_loop(model, [batch], optimizer=optimizer)
    assert_same(resumed(run, folder, stop_at, num_epochs=3).model, model)


@pytest.mark.once
@pytest.mark.parametrize(("eval_mode", "batches"), [(True, 2), (False, 6)])
def test_a_frozen_batchnorm_keeps_its_statistics(eval_mode, batches):
    model, callbacks = (
        nn.Sequential(nn.BatchNorm1d(4), mlp()),
        [pt.FreezeCallback("[0]", thaw_step=4, eval_mode=eval_mode)],
    )
    loaders = {"train": DataLoader(points(), 8), "valid": VALID}
    train("de", classify, model, loaders, callbacks=callbacks, num_epochs=2, valid_every_steps=2)
    assert model[0].num_batches_tracked == batches


@each_family
def test_a_time_limit_stops_all_at_one_step_and_the_run_goes_on(engine, folder):
    first = train(engine, classify, mlp(), BOTH, callbacks=[pt.TimeLimitCallback(1e-9)], num_epochs=2, logdir=folder)
    assert set(engine.gather_from_all(first.step)) == {2}
    assert "loss" in first.epoch_metrics["valid"]
    settings = {"callbacks": [pt.TimeLimitCallback(10)], "num_epochs": 2, "logdir": folder, "resume": "auto"}
    assert_same(train(engine, classify, mlp(), BOTH, **settings).model, plain_loop(mlp(), [*LOADER] * 2))


@pytest.mark.once
@pytest.mark.parametrize(("across_resumes", "steps"), [(False, [8, 13]), (True, [5, 5])])
def test_starts_may_share_a_time_limit(across_resumes, steps, tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("powertrain.callbacks.time_limit.time", type("Clock", (), {"monotonic": lambda: now[0]}))

    def run(**settings):
        clock = on(step_end=lambda runner: now.__setitem__(0, now[0] + 60))
        callbacks = [clock, pt.TimeLimitCallback(4.5, across_resumes=across_resumes)]
        return train("de", classify, mlp(), LOADER, callbacks=callbacks, num_epochs=9, **settings).step

    assert [resumed(run, tmp_path, 3), run(logdir=tmp_path, resume="auto")] == steps


@each_family
def test_a_sweep_of_rates_equals_a_plain_one(engine, folder):
    def run(**settings):
        finder = pt.LearningRateFinderCallback(1e-3, 1.0, steps=7)
        stop = on(step_end=lambda runner: runner.step == 2 and runner.stop())
        return train(engine, classify, mlp(), LOADER, callbacks=[finder, stop], num_epochs=5, **settings).callbacks[0]

    assert len(run(logdir=folder).losses) == 2
    finder = run(logdir=folder, resume="auto")
    model, rates, losses = mlp(), torch.logspace(-3, 0, 7, dtype=torch.float64).tolist(), []
    for rate, (x, y) in zip(rates, itertools.cycle(LOADER)):
        losses.append(F.cross_entropy(model(x), y).item())
        plain_loop(model, [(x, y)], optimizer=torch.optim.SGD(model.parameters(), rate))
    assert finder.rates == pytest.approx(rates)
    assert finder.losses == pytest.approx(losses, abs=1e-5)


@pytest.mark.once
def test_a_sweep_ends_when_the_loss_explodes():
    model, finder = nn.Linear(1, 1, bias=False), pt.LearningRateFinderCallback(1e-4, 1e3)
    nn.init.ones_(model.weight)
    train(
        "de", lambda r, x: r.model(x).square().mean() / 2, model, [torch.ones(1, 1)], callbacks=[finder], num_epochs=100
    )
    assert 2 < finder.rates[-1] < 1e3  # each step multiplies the weight by 1 - rate
    assert 0.01 < finder.suggestion < 1


def plain_norms(clip):
    model, norms = mlp(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def measure_and_clip(*_):
        norms.append({f"grad_norm/{name}": p.grad.norm().item() for name, p in model.named_parameters()})
        nn.utils.clip_grad_norm_(model.parameters(), clip or math.inf)

    optimizer.register_step_pre_hook(measure_and_clip)
    return plain_loop(model, LOADER, optimizer=optimizer), norms


def logged_norms(engine, callback, handle=classify, **settings):
    logged = []
    note = on(step_end=lambda r: logged.append({k: v for k, v in r.batch_metrics.items() if "grad_norm/" in k}))
    return train(engine, handle, mlp(), LOADER, callbacks=[note, callback], **settings).model, logged


@pytest.mark.engines(*each_family.args, *in_full("ds-ddp:2", "ds-zero2:3"))
@pytest.mark.parametrize(("clip", "micro_batch_size"), [(None, None), (0.2, 3)])
def test_gradient_norms_are_those_before_clipping(engine, clip, micro_batch_size):
    callback = pt.GradientNormCallback(every_steps=1)
    model, logged = logged_norms(engine, callback, grad_clip_norm=clip, micro_batch_size=micro_batch_size)
    expected, norms = plain_norms(clip)
    assert logged == [pytest.approx(step, abs=1e-5) for step in norms]
    assert_same(model, expected)


@pytest.mark.engines("de", "ddp:2", "fsdp:2", "ds-zero2:2", *in_full("ds-zero3:2", "colossal-zero2:2"))
def test_gradient_norms_are_free_of_the_loss_scale(engine):
    options = {"narrow_weights": True} if "colossal" in engine.name else {}  # DeepSpeed has no fp16 weights on a CPU
    engine = engine.replace(precision="fp16", initial_loss_scale=128, **options)
    _, logged = logged_norms(engine, pt.GradientNormCallback(every_steps=1), grad_clip_norm=0.2)
    assert logged == [pytest.approx(step, abs=2e-3) for step in plain_norms(0.2)[1]]  # as the conformance suite's fp16


@pytest.mark.engines("de", "ddp:2")
def test_gradient_norms_by_layer_in_a_manual_step(engine):
    def handle(runner, batch):
        runner.optimizer.zero_grad()
        runner.engine.backward(classify(runner, batch))
        runner.optimizer.step()

    _, logged = logged_norms(engine, pt.GradientNormCallback(every_steps=2, depth=1), handle)
    norms = plain_norms(None)[1][1]
    layers = {f"grad_norm/{n}": math.hypot(norms[f"grad_norm/{n}.weight"], norms[f"grad_norm/{n}.bias"]) for n in "02"}
    assert logged == [{}, pytest.approx(layers, abs=1e-5), {}]


def adversaries():
    model = nn.ModuleDict({"generator": nn.Sequential(mlp(), nn.Linear(3, 4)), "critic": mlp()})
    return model, {name: torch.optim.Adam(net.parameters(), 0.01, (0.5, 0.9)) for name, net in model.items()}


def gan_step(model, optimizers, real, backward):
    def update(name, loss):
        optimizers[name].zero_grad()
        backward(loss)
        optimizers[name].step()

    fake, critic = model["generator"](real.flip(1)), model["critic"]
    for _ in range(2):
        update("critic", F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean())
    update("generator", F.softplus(-critic(fake)).mean())


@pytest.mark.engines("de", "ddp:2", "ddp:3", *in_full("dp", "fs-pp", "accelerate:2", "xla-ddp:2"))
def test_a_gan_resumes_with_both_optimizers(engine, folder):
    def handle(runner, batch):
        gan_step(runner.model, runner.optimizer, batch[0], runner.engine.backward)

    def run(**settings):
        model, optimizers = adversaries()
        return train(engine, handle, model, LOADER, optimizer=optimizers, num_epochs=2, **settings)

    model, optimizers = adversaries()
    for x, _ in [*LOADER] * 2:
        gan_step(model, optimizers, x, torch.Tensor.backward)
    runner = resumed(run, folder, 4)
    assert_same(runner.model, model)
    for name, optimizer in optimizers.items():
        assert_same(runner.optimizer[name].state_dict()["state"], optimizer.state_dict()["state"])


@pytest.mark.once
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pt.BatchTransformCallback(torch.tanh, "start"), "on_batch_start"),
        (lambda: pt.BatchTransformCallback(torch.tanh, "on_batch_start", 0, "x"), "no place 'x'"),
        (lambda: pt.BatchTransformCallback(torch.tanh, "on_batch_start", 0, [0, 1]), "1 values"),
        (lambda: pt.LossSumCallback({"los": 1}, "total"), "'los'.*loss"),
        (lambda: pt.ControlFlowCallback(pt.Callback(), loaders="vaild"), "'vaild'.*valid"),
        (lambda: pt.ControlFlowCallback(pt.OptimizerCallback()), "engine.backward"),
        (lambda: pt.MixupCallback(), "needs num_classes"),
        (lambda: pt.CutMixCallback(num_classes=3), "needs images"),
        (lambda: pt.EMACallback(decay=99), "decay"),
        (lambda: pt.FreezeCallback("encoder"), "nothing named 'encoder'"),
        (lambda: pt.FreezeCallback("0", thaw_epoch=2), "the optimizer lacks"),
        (lambda: pt.TimeLimitCallback("1h"), "minutes"),
        (lambda: pt.LearningRateFinderCallback(metric_key="los"), "'los'.*loss"),
    ],
)
def test_a_slip_says_what_to_change(make, message):
    model = mlp()
    with pytest.raises(pt.ConfigError, match=message):
        train("de", classify, model, BOTH, optimizer=torch.optim.SGD(model[2].parameters(), 0.1), callbacks=[make()])
