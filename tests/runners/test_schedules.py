"""Who steps a scheduler, how often, and what a run says when that does not fit the schedule."""

import math
import types

import pytest
import torch
import transformers
from jobs import Scripted, classify, mlp, on, points, warnings_heard
from torch.optim import lr_scheduler as plans
from torch.utils.data import DataLoader

import powertrain as pt

EPOCHS, LENGTH = 3, 11
STEPS = EPOCHS * LENGTH


class Counted:
    """A scheduler of the kind that timm has, which is told the count."""

    def __init__(self, optimizer, t_initial, t_in_epochs=True):
        self.optimizer, self.t_initial, self.t_in_epochs = optimizer, t_initial, t_in_epochs

    def step(self, epoch):
        if self.t_in_epochs:
            self.optimizer.param_groups[0]["lr"] = 0.1 * (1 - epoch / self.t_initial)

    def step_update(self, num_updates):
        if not self.t_in_epochs:
            self.optimizer.param_groups[0]["lr"] = 0.1 * (1 - num_updates / self.t_initial)

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def run(make, loader=None, **arguments):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    runner, loaders = Scripted(classify), {"train": loader or DataLoader(points(2 * LENGTH), 2)}
    arguments = {"num_epochs": EPOCHS, "scheduler": make(optimizer), **arguments}
    with warnings_heard() as heard:
        runner.train(model=model, optimizer=optimizer, loaders=loaders, **arguments)
    return runner, [line for line in heard if "scheduler" in line.lower()]


def warmed_up(optimizer, warmup, length):
    parts = [plans.LinearLR(optimizer, total_iters=warmup), plans.CosineAnnealingLR(optimizer, length - warmup)]
    return plans.SequentialLR(optimizer, parts, [warmup])


def from_arguments(optimizer, length):
    arguments = types.SimpleNamespace(length=length, seed=STEPS)
    return plans.LambdaLR(optimizer, lambda count: math.cos(count / arguments.length))


OF_A_LENGTH = {
    "cosine": plans.CosineAnnealingLR,
    "one cycle": lambda optimizer, length: plans.OneCycleLR(optimizer, 0.1, total_steps=length),
    "sequence": lambda optimizer, length: warmed_up(optimizer, 2, length),
    "closure": lambda optimizer, length: plans.LambdaLR(optimizer, lambda count: 1 - count / length),
    "namespace": from_arguments,
    "transformers": lambda optimizer, length: transformers.get_linear_schedule_with_warmup(optimizer, 1, length),
    "timm": Counted,
}


@pytest.mark.parametrize("kind", OF_A_LENGTH)
def test_a_schedule_over_the_updates_is_pointed_out_unless_each_steps_it(kind):
    make = OF_A_LENGTH[kind]
    (note,) = run(lambda optimizer: make(optimizer, STEPS), max_steps=STEPS)[1]
    assert "SchedulerCallback(mode='batch')" in note
    assert not run(lambda optimizer: make(optimizer, STEPS), callbacks=[pt.SchedulerCallback(mode="batch")])[1]
    assert not run(lambda optimizer: make(optimizer, EPOCHS))[1]


@pytest.mark.parametrize(
    "make",
    [
        lambda optimizer: transformers.get_constant_schedule_with_warmup(optimizer, 10),
        lambda optimizer: plans.MultiStepLR(optimizer, [LENGTH, 2 * LENGTH]),
        lambda optimizer: plans.CyclicLR(optimizer, 0.01, 0.1),
        lambda optimizer: Counted(optimizer, 100, t_in_epochs=False),
    ],
)
def test_other_schedules_of_updates_are_pointed_out(make):
    assert len(run(make)[1]) == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda optimizer: plans.CosineAnnealingLR(optimizer, 200),
        lambda optimizer: plans.MultiStepLR(optimizer, [30, 60, 80]),
        lambda optimizer: plans.StepLR(optimizer, 7),
        lambda optimizer: plans.LambdaLR(optimizer, lambda epoch: 0.5 ** (epoch // 10)),
        lambda optimizer: warmed_up(optimizer, 5, 90),
    ],
)
def test_a_short_run_of_a_long_schedule_of_epochs_hears_nothing(make):
    assert not run(make)[1]


def test_a_stream_without_an_end_is_told_too():
    class Endless:
        def __iter__(self):
            while True:
                yield from DataLoader(points(), 2)

    (note,) = run(lambda optimizer: plans.CosineAnnealingLR(optimizer, 5), Endless(), num_epochs=None, max_steps=5)[1]
    assert "5 updates" in note


def test_a_scheduler_that_is_told_the_count_gets_it():
    by_epoch = run(lambda optimizer: Counted(optimizer, 6))[0]
    callbacks = [pt.SchedulerCallback(mode="batch")]
    by_update = run(lambda optimizer: Counted(optimizer, 2 * STEPS, t_in_epochs=False), callbacks=callbacks)[0]
    assert by_epoch.optimizer.param_groups[0]["lr"] == by_update.optimizer.param_groups[0]["lr"] == pytest.approx(0.05)


def test_a_scheduler_that_the_user_tells_the_count_gets_no_note():
    callbacks = [on(step_end=lambda runner: runner.scheduler.step_update(runner.step - 1))]
    assert not run(lambda optimizer: Counted(optimizer, STEPS, t_in_epochs=False), callbacks=callbacks)[1]


def stepping(event):
    return on(**{event: lambda runner: runner.scheduler.step()})


@pytest.mark.parametrize(("event", "count"), [("epoch_end", EPOCHS), ("step_end", STEPS)])
def test_a_scheduler_that_the_user_steps_is_left_to_them(event, count):
    runner, notes = run(lambda optimizer: plans.CosineAnnealingLR(optimizer, count), callbacks=[stepping(event)])
    assert runner.scheduler.last_epoch == count and not notes


@pytest.mark.parametrize("is_users", [False, True])
def test_a_resumed_run_knows_who_steps_the_scheduler(tmp_path, is_users):
    once = on(epoch_end=lambda runner: is_users and runner.epoch_step == 1 and runner.scheduler.step())
    for limit in (LENGTH + 2, None):
        arguments = {"callbacks": [once], "logdir": tmp_path, "resume": "auto", "max_steps": limit}
        runner, notes = run(lambda optimizer: plans.ExponentialLR(optimizer, 0.5), **arguments)
    assert runner.scheduler.last_epoch == (1 if is_users else EPOCHS) and not notes


def test_a_scheduler_that_both_a_callback_and_the_user_step_is_named_once():
    callbacks = [stepping("epoch_end"), pt.SchedulerCallback()]
    (note,) = run(lambda optimizer: plans.ExponentialLR(optimizer, 0.5), callbacks=callbacks)[1]
    assert "Your code steps the scheduler ExponentialLR" in note


def test_one_cycle_that_is_shorter_than_the_run_is_pointed_out():
    callbacks = [pt.SchedulerCallback(mode="batch")]
    runner, (note,) = run(lambda optimizer: plans.OneCycleLR(optimizer, 0.1, total_steps=10), callbacks=callbacks)
    assert runner.step == STEPS and f"after 10 of the run's {STEPS} updates" in note


def test_one_cycle_keeps_its_last_rate_when_epochs_grow():
    class Growing:
        def set_epoch(self, epoch):
            self.count = 3 + epoch

        def __len__(self):
            return getattr(self, "count", 3)

        def __iter__(self):
            return iter([[0, 1]] * len(self))

    def make(optimizer):
        return plans.OneCycleLR(optimizer, 0.1, total_steps=9, anneal_strategy="linear")

    callbacks = [pt.SchedulerCallback(mode="batch")]
    runner, (note,) = run(make, DataLoader(points(), batch_sampler=Growing()), callbacks=callbacks)
    assert runner.step == runner.total_steps == 12 and "set max_steps" in note
    assert runner.optimizer.param_groups[0]["lr"] == pytest.approx(0.1 / 25 / 1e4)
