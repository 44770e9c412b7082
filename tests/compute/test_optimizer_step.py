"""The engine's short way to a fused Adam's kernel gives the bits of `optimizer.step()`, and hides from nobody."""

import contextlib
import functools
import types
import warnings
from unittest import mock

import pytest
import torch
from jobs import assert_same, classify, mlp, on, plain_loop, points, train
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from powertrain.compute import optimizer_step

pytestmark = pytest.mark.every_torch
LOADER = DataLoader(points(40), 8)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("options", [{}, {"maximize": True, "eps": 0.1}, {"amsgrad": True}])
def test_the_same_bits_with_groups_and_a_layer_that_joins_late(kind, options):
    def build(model):
        groups = [{"params": model[0].parameters(), "betas": (0.5, 0.7)}, {"params": model[2].parameters(), "lr": 0.3}]
        return kind(groups, 0.1, weight_decay=0.2, fused=True, **options)

    def loss(model, batch):
        is_used = any(batch is late for late in batches[2:4])
        return (model if is_used else model[0])(batch[0]).square().mean()

    batches, model, expected = list(LOADER), mlp(), mlp()
    with mock.patch.object(optimizer_step, "fused_adam", wraps=optimizer_step.fused_adam) as direct:
        train("cpu", lambda r, _: loss(r.model, batches[r.step]), model, batches, optimizer=build(model))
    assert direct.call_count == (
        0 if "amsgrad" in options else 1 + 2 + 1
    )  # in steps 2, 4 and 5; the others create state
    assert_same(model, plain_loop(expected, batches, loss, build(expected)), 0)


def on_the_instance(optimizer, note):
    return optimizer.register_step_pre_hook(lambda *_: note())


def on_all(optimizer, note):
    return register_optimizer_step_post_hook(lambda *_: note())


def replacing(owner, note):
    original = owner.step
    return mock.patch.object(owner, "step", functools.wraps(original)(lambda *args: (note(), original(*args))[1]))


def under_a_scheduler(optimizer, note):
    optimizer.step = types.MethodType(lambda own: (note(), type(own).step(own)), optimizer)
    return contextlib.nullcontext(torch.optim.lr_scheduler.StepLR(optimizer, 1))


@pytest.mark.parametrize(
    "watch", [on_the_instance, on_all, replacing, under_a_scheduler, lambda one, note: replacing(type(one), note)]
)
def test_whoever_watches_step_sees_every_one(watch):
    model, seen = mlp(), []
    optimizer = torch.optim.Adam(model.parameters())
    with watch(optimizer, lambda: seen.append(1)):
        train("cpu", classify, model, LOADER, optimizer=optimizer)
    assert len(seen) == len(LOADER)


def test_a_profile_shows_every_step():
    model = mlp()
    with torch.profiler.profile() as profile:
        train("cpu", classify, model, LOADER, optimizer=torch.optim.Adam(model.parameters()))
    assert sum(event.name == "Optimizer.step#Adam.step" for event in profile.events()) == len(LOADER)


def test_a_scheduler_that_joins_late_does_not_warn_of_the_order():
    def add(runner):
        if runner.step == 2:
            made.append(torch.optim.lr_scheduler.StepLR(runner.optimizer, 1))
        elif made:
            made[0].step()

    model, made = mlp(), []
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Detected call of")
        train(
            "cpu", classify, model, LOADER, optimizer=torch.optim.Adam(model.parameters()), callbacks=[on(step_end=add)]
        )
    assert made[0].last_epoch == 3
