"""Objects and settings that the user's code changes during a run, against a plain loop that makes the same change."""

import contextlib
import copy

import pytest
import torch
from jobs import (
    Scripted,
    assert_same,
    classify,
    each_family,
    in_full,
    mlp,
    on,
    plain_loop,
    points,
    train,
    warnings_heard,
)
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils.data import DataLoader

import powertrain as pt

replicated = pytest.mark.engines("de", "ddp:2", *in_full("dp", "ddp:3", "accelerate:2", "xla-ddp:2"))
on_ranks = pytest.mark.engines("ddp:2", *in_full("ddp:3", "accelerate:2"))


def batches(count=16):
    return DataLoader(points(count), 8)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def layer(inputs, outputs, like):
    made = nn.Linear(inputs, outputs)
    made.weight.data.copy_(torch.linspace(-1, 1, inputs * outputs).view(outputs, inputs))
    made.bias.data.zero_()
    return made.to(like[0].bias.device)


def append_layer(run):
    run.model.append(layer(3, 3, run.model))
    run.optimizer.add_param_group({"params": run.model[-1].parameters()})


def replace_head(run):
    run.model[2] = layer(7, 5, run.model)
    run.optimizer.add_param_group({"params": run.model[2].parameters()})


def replace_optimizer(run):
    run.optimizer = torch.optim.Adam(run.model.parameters(), 0.01)


def replace_model(run):
    run.model = nn.Sequential(run.model[0], nn.ReLU(), layer(7, 3, run.model))
    run.optimizer = sgd(run.model)


def resize_head(run):
    for parameter in run.model[2].parameters():
        parameter.data = torch.cat([parameter.data, parameter.data[:1] / 2])
    run.optimizer.state.clear()


def prune_first_layer(run):
    prune.l1_unstructured(run.model[0], "weight", 0.5)


def normalise_weight(run):
    parametrizations.weight_norm(run.model[0])
    run.optimizer = sgd(run.model)


OF_THE_MODEL = [append_layer, replace_head, replace_optimizer, replace_model]


class Plain:
    """What a change sees of a plain loop."""

    def __init__(self):
        self.model = mlp()
        self.optimizer = sgd(self.model)

    def run(self, change, before_step, steps=4):
        for number, batch in enumerate([*batches(), *batches()][:steps], 1):
            if number == before_step:
                change(self)
            plain_loop(self.model, [batch], optimizer=self.optimizer)
        return self.model


def at(event, step, change):
    """Makes the change once, in the first such event after ``step`` updates."""
    done = []

    def handle(runner):
        if runner.step == step and not done:
            done.append(change(runner))

    return on(**{event: handle})


def train_with(engine, callbacks, loader=None, **arguments):
    model = mlp()
    arguments = {"optimizer": sgd(model), "callbacks": callbacks, "num_epochs": 2, **arguments}
    return train(engine, classify, model, loader or batches(), **arguments)


@pytest.mark.engines("de", "ddp:2", "ds-zero2:2", *in_full("dp", "accelerate:2", "xla-ddp:2", "fs-pp"))
@pytest.mark.parametrize("change", [prune_first_layer, normalise_weight])
def test_a_change_that_reads_the_weights_is_followed_or_else_refused_and_saved(engine, folder, change):
    check_between_epochs(engine, folder, change)


@each_family
@pytest.mark.parametrize("change", OF_THE_MODEL)
def test_a_change_between_epochs_is_followed_or_else_refused_and_saved(engine, folder, change):
    check_between_epochs(engine, folder, change)


def check_between_epochs(engine, folder, change):
    callbacks = [at("epoch_end", 2, change)]
    if engine.sharded:
        with pytest.raises(pt.UnsupportedError, match=r"has sharded the model.*is saved in"):
            train_with(engine, callbacks, logdir=folder)
        expected = Plain().run(change, None, steps=2)
    else:
        expected = Plain().run(change, 3)
        assert_same(train_with(engine, callbacks, logdir=folder).model, expected)
    assert_same(pt.load_weights(folder / "checkpoints/last"), expected)


@each_family
def test_a_change_in_mid_epoch_keeps_the_updates_so_far(engine, folder):
    with pytest.raises(pt.UnsupportedError) if engine.sharded else contextlib.nullcontext():
        train_with(engine, [at("step_end", 3, replace_head)], logdir=folder)
    expected = Plain().run(replace_head, 4, steps=3 if engine.sharded else 4)
    assert_same(pt.load_weights(folder / "checkpoints/last"), expected)


@replicated
@pytest.mark.parametrize("change", OF_THE_MODEL)
def test_a_change_within_a_batch_counts_for_its_update(engine, change):
    assert_same(train_with(engine, [at("batch_start", 1, change)]).model, Plain().run(change, 2))


@replicated
def test_a_weight_that_is_resized_in_place_goes_on_learning(engine):
    def keep_logits(runner, batch):
        runner.batch = {"logits": runner.model(batch[0])}
        return F.cross_entropy(runner.batch["logits"], batch[1])

    model, callbacks = mlp(), [at("epoch_start", 2, resize_head)]
    train(engine, keep_logits, model, batches(), optimizer=sgd(model), callbacks=callbacks, num_epochs=2)
    assert_same(model, Plain().run(resize_head, 3))


@on_ranks
def test_a_layer_that_is_unfrozen_within_a_batch_gets_the_whole_gradient(engine):
    def unfreeze(run):
        run.model.requires_grad_(True)

    plain, model = Plain(), mlp()
    for frozen in (plain.model, model):
        frozen[0].requires_grad_(False)
    callbacks = [at("batch_start", 1, unfreeze)]
    train(engine, classify, model, batches(), optimizer=sgd(model), callbacks=callbacks, num_epochs=2)
    assert_same(model, plain.run(unfreeze, 2))


@on_ranks
def test_a_layer_that_only_one_rank_adds_is_an_error_on_all(engine):
    lone = at("epoch_start", 2, lambda runner: runner.engine.rank == 1 and append_layer(runner))
    with pytest.raises(pt.ConfigError, match=r"changed the model in different ways.*3\.bias"):
        train_with(engine, [lone])


@each_family
def test_changes_that_leave_the_weights_alone_are_followed_on_every_engine(engine):
    def handle(runner, batch):
        return runner.criterion(runner.model(batch[0]), batch[1])

    def change(runner):
        runner.criterion, runner.grad_clip_norm, runner.num_epochs = nn.MultiMarginLoss(), 0.1, 3
        runner.scheduler = ExponentialLR(runner.optimizer, 0.5)
        runner.loaders["train"] = batches(24)
        runner.loaders["valid"] = batches(8)
        runner.callbacks = [*runner.callbacks, on(epoch_start=lambda runner: epochs.append(runner.epoch_step))]

    expected, model, epochs = mlp(), mlp(), []
    optimizer = sgd(expected)
    plain_loop(expected, batches(), optimizer=optimizer)
    for rate in (0.1, 0.05):
        for x, y in batches(24):
            optimizer.zero_grad()
            F.multi_margin_loss(expected(x), y).backward()
            nn.utils.clip_grad_norm_(expected.parameters(), 0.1)
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
    arguments = {"criterion": nn.CrossEntropyLoss(), "callbacks": [at("epoch_start", 2, change)], "num_epochs": 2}
    runner = train(engine, handle, model, batches(), optimizer=sgd(model), **arguments)
    assert_same(model, expected)
    assert (epochs, runner.step, runner.total_steps) == ([2, 3], 8, 8)
    assert [sorted(loaders) for loaders in runner.experiment_metrics.values()] == [["train"], *[["train", "valid"]] * 2]


@each_family
def test_another_model_may_stand_in_for_an_evaluation(engine, folder):
    other, held = nn.Linear(4, 3).to(engine.device), []

    def put_in(runner):
        if runner.is_train_loader:
            held.append(runner.model)
            runner.model = other

    swap = on(loader_end=put_in, epoch_end=lambda runner: setattr(runner, "model", held.pop()))
    loaders = {"train": batches(), "valid": batches(8)}
    runner = train_with(engine, [swap], loaders, logdir=folder)
    x, y = points(8).tensors
    assert runner.epoch_metrics["valid"]["loss"] == pytest.approx(F.cross_entropy(other.cpu()(x), y).item(), abs=1e-5)
    assert_same(runner.model, Plain().run(None, None))
    assert pt.load_weights(folder / "checkpoints/best").keys() == mlp().state_dict().keys()


def test_a_new_model_under_the_old_optimizer_is_an_error():
    with pytest.raises(pt.ConfigError, match="no optimizer holds a parameter of the new one"):
        train_with("de", [at("epoch_start", 2, lambda runner: setattr(runner, "model", mlp()))])


def test_a_scheduler_that_is_left_on_the_old_optimizer_is_named_once():
    model = mlp()
    optimizer, callbacks = sgd(model), [at("epoch_start", 2, replace_optimizer)]
    arguments = {"optimizer": optimizer, "scheduler": ExponentialLR(optimizer, 0.5), "callbacks": callbacks}
    with warnings_heard() as heard:
        train("de", classify, model, batches(), num_epochs=3, **arguments)
    assert len(heard) == 1 and "rate of the old one" in heard[0]


def test_a_setting_that_cannot_change_says_so():
    with warnings_heard() as heard:
        train_with("de", [on(epoch_start=lambda runner: setattr(runner, "seed", 7))])
    assert heard == ["The setting seed holds for a whole run, so its new value counts only in the next."]


def test_a_clip_limit_may_be_a_property():
    class Tightening(Scripted):
        grad_clip_norm = property(lambda self: 0.4 / (1 + self.step))

    expected, model = mlp(), mlp()
    optimizer = sgd(expected)
    for step, (x, y) in enumerate(batches(32)):
        optimizer.zero_grad()
        F.cross_entropy(expected(x), y).backward()
        nn.utils.clip_grad_norm_(expected.parameters(), 0.4 / (1 + step))
        optimizer.step()
    Tightening(classify).train(model=model, optimizer=sgd(model), loaders={"train": batches(32)})
    assert_same(model, expected)


def test_a_logger_and_a_metric_may_join_a_run():
    class Keeper(pt.Logger):
        def log_metrics(self, metrics, scope, runner):
            seen.extend(metrics if scope == "loader" else ())

    def handle(runner, batch):
        runner.batch = {"logits": runner.model(batch[0]), "targets": batch[1]}
        return F.cross_entropy(runner.batch["logits"], batch[1])

    def join(runner):
        runner.loggers = [Keeper()]
        runner.callbacks.append(pt.AccuracyCallback())

    seen = []
    train("de", handle, mlp(), batches(), callbacks=[at("loader_start", 2, join)], num_epochs=2)
    assert seen.count("loss") == 1 and any(name.startswith("accuracy") for name in seen)


@replicated
def test_an_optimizer_of_each_epoch_resumes_with_its_state(engine, folder):
    def run(**arguments):
        return train_with(engine, [on(epoch_start=replace_optimizer)], logdir=folder, resume="auto", **arguments).model

    expected = mlp()
    for _ in range(2):
        plain_loop(expected, batches(), optimizer=torch.optim.Adam(expected.parameters(), 0.01))
    run(max_steps=3)
    assert_same(run(), expected)


# Loaders


@replicated
@pytest.mark.parametrize("event", ["epoch_start", "loader_start"])
def test_a_loader_that_is_replaced_serves_that_very_pass(engine, event):
    lengths = []
    replace = at(event, 2, lambda runner: runner.loaders.update(train=batches(32)))
    runner = train_with(engine, [replace, on(step_end=lambda runner: lengths.append(runner.loader_batch_len))])
    expected = mlp()
    assert_same(runner.model, plain_loop(expected, [*batches(), *batches(32)], optimizer=sgd(expected)))
    assert lengths == [2, 2, 4, 4, 4, 4]


def test_a_pass_ends_on_the_loader_that_it_began_with():
    runner = train_with("de", [at("step_end", 1, lambda runner: setattr(runner, "loaders", {"train": batches(8)}))])
    expected = mlp()
    assert_same(runner.model, plain_loop(expected, [*batches(), *batches(8)], optimizer=sgd(expected)))


# Lazy layers, complex weights, buffers and hooks


@pytest.mark.engines("de", "ddp:2", *in_full("ddp:3", "accelerate:2"))
def test_lazy_layers_train_as_if_they_had_been_called_before(engine):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.LazyLinear(6), nn.LazyBatchNorm1d(), nn.Tanh(), nn.Linear(6, 3))

    def run(engine, model, **arguments):
        return train(engine, classify, model, batches(), micro_batch_size=4, **arguments).model

    called = run(engine, build(), lr=0.0)  # it has drawn its weights
    called[1].reset_running_stats()
    assert_same(run(engine, build()), run(engine, called))
    expected = copy.deepcopy(run(engine, build(), lr=0.0))
    expected[1].reset_running_stats()
    for x, y in batches():
        loss = sum(F.cross_entropy(expected(part), targets) for part, targets in zip(x.split(4), y.split(4))) / 2
        plain_loop(expected, [None], lambda *_, loss=loss: loss)
    assert_same(called, expected)


@pytest.mark.engines("fsdp:2", "ds-zero2:2", *in_full("xla-ddp:2"))
def test_an_engine_that_cannot_place_lazy_layers_refuses_them(engine):
    with pytest.raises(pt.PowertrainError, match="once on a sample"):
        train(engine, classify, nn.Sequential(nn.LazyLinear(3)), batches())


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()
        self.modes = nn.Parameter(torch.randn(3, dtype=torch.cfloat))

    def forward(self, x):
        return self.body(torch.fft.irfft(torch.fft.rfft(x) * self.modes))


@pytest.mark.engines("de", "ddp:2")
def test_complex_weights_learn(engine):
    assert_same(train(engine, classify, Spectral(), batches(32)).model, plain_loop(Spectral(), batches(32)))


class Remembering(nn.Module):
    def __init__(self, gather):
        super().__init__()
        self.body, self.gather = mlp(), gather
        self.register_buffer("seen", torch.zeros(0, 4))

    def forward(self, x):
        self.seen = torch.cat([self.seen, self.gather(x)])
        return self.body(x)


@on_ranks
def test_a_buffer_may_grow(engine):
    model = Remembering(engine.gather)
    with warnings_heard() as heard:
        train(engine, classify, model, batches())
    assert torch.equal(model.seen, points(16).tensors[0]) and not [line for line in heard if "buffer" in line]


@on_ranks
def test_a_buffer_that_grows_by_each_ranks_own_samples_follows_the_first_and_says_so(engine):
    model = Remembering(lambda x: x)
    with warnings_heard() as heard:
        train(engine, classify, model, DataLoader(points(14), 7))
    assert len(set(map(str, engine.gather_objects(model.seen.tolist())))) == 1
    assert len([line for line in heard if "buffer seen differs" in line]) == (engine.rank == 0)


@on_ranks
def test_a_buffer_that_begins_to_differ_later_is_named_too(engine):
    def handle(runner, batch):
        if runner.epoch_step > 1:
            runner.model.largest.copy_(batch[0].max())
        return classify(runner, batch)

    model = mlp()
    model.register_buffer("largest", torch.zeros(()))
    with warnings_heard() as heard:
        train(engine, handle, model, batches(), num_epochs=3)
    assert len([line for line in heard if "buffer largest differs" in line]) == (engine.rank == 0)


def clamped(model):
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    model[2].bias.register_post_accumulate_grad_hook(lambda bias: setattr(bias, "grad", bias.grad.sign()))
    return model


@replicated
def test_hooks_on_parameters_see_the_whole_gradient(engine):
    runner = train(engine, classify, clamped(mlp()), batches(), micro_batch_size=3)
    assert_same(runner.model, plain_loop(clamped(mlp()), batches()))


@on_ranks
def test_hooks_on_parameters_see_the_whole_gradient_of_a_manual_step(engine):
    def handle(runner, batch):
        runner.optimizer.zero_grad()
        runner.engine.backward(classify(runner, batch))
        runner.optimizer.step()

    assert_same(train(engine, handle, clamped(mlp()), batches()).model, plain_loop(clamped(mlp()), batches()))


# Optimizers that wrap another


class Sharpness(torch.optim.Optimizer):
    """Climbs, and then steps from where it was. Neither goes through ``step``."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.inner = torch.optim.SGD(self.param_groups)

    @torch.no_grad()
    def climb(self):
        self.moves = [0.05 * parameter.grad for parameter in self.param_groups[0]["params"]]
        torch._foreach_add_(self.param_groups[0]["params"], self.moves)

    @torch.no_grad()
    def descend(self):
        torch._foreach_sub_(self.param_groups[0]["params"], self.moves)
        self.inner.step()


@pytest.mark.engines("de", "ddp:2")
def test_an_inner_optimizers_step_is_clipped_and_kept_from_nan(engine):
    def two_passes(optimizer, backward, before_descent=lambda: None):
        for move in (optimizer.climb, lambda: (before_descent(), optimizer.descend())):
            optimizer.zero_grad()
            backward()
            move()

    def handle(runner, batch):
        factor = float("nan") if runner.step == 1 else 1.0
        two_passes(runner.optimizer, lambda: runner.engine.backward(classify(runner, batch) * factor))

    expected, model = mlp(), mlp()
    optimizer = Sharpness(expected.parameters())
    for x, y in list(batches(24))[::2]:
        backward = lambda x=x, y=y: F.cross_entropy(expected(x), y).backward()  # noqa: E731
        two_passes(optimizer, backward, lambda: nn.utils.clip_grad_norm_(expected.parameters(), 0.1))
    runner = train(engine, handle, model, batches(24), optimizer=Sharpness(model.parameters()), grad_clip_norm=0.1)
    assert_same(model, expected)
    assert runner.epoch_metrics["train"]["skipped_steps"] == 1


def test_an_optimizer_need_not_have_called_its_base_class():
    class Bare(torch.optim.Optimizer):
        def __init__(self, inner):
            self.inner, self.param_groups, self.state = inner, inner.param_groups, inner.state

        def step(self):
            self.inner.step()

    model = mlp()
    train("de", classify, model, batches(), optimizer=Bare(torch.optim.SGD(model.parameters(), 0.1)))
    assert_same(model, plain_loop(mlp(), batches()))


def test_a_scheduler_among_the_optimizers_is_named():
    model = mlp()
    optimizer = sgd(model)
    with pytest.raises(pt.ConfigError, match=r"ExponentialLR under 'plan'.*scheduler= of train"):
        train("de", classify, model, batches(), optimizer={"main": optimizer, "plan": ExponentialLR(optimizer, 0.5)})


@pytest.mark.slow
def test_spawned_workers_follow_changes_and_bring_them_back():
    def change(run):
        replace_head(run)
        replace_optimizer(run)

    model = clamped(mlp())
    arguments = {"optimizer": sgd(model), "callbacks": [at("epoch_start", 2, change)], "num_epochs": 2}
    runner = train(pt.get_engine("ddp", device="cpu"), classify, model, batches(), **arguments)
    plain = Plain()
    clamped(plain.model)
    assert_same(model, plain.run(change, 3))
    assert type(runner.optimizer) is torch.optim.Adam
    assert set(runner.optimizer.state) == set(model.parameters())
