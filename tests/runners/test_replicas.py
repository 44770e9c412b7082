"""Ranks whose copies of the model part ways say so, and name what differs."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import (
    FAMILIES,
    Classifier,
    assert_same,
    classify,
    in_full,
    mlp,
    on,
    plain_loop,
    points,
    train,
    warnings_heard,
)
from torch import nn
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain.distributed.fingerprint import _sketch

_SPECS = [spec for spec in FAMILIES if ":" in (spec if isinstance(spec, str) else spec.values[0])]
on_ranks = pytest.mark.engines(*(spec for spec in _SPECS if "xla" not in str(spec)))
with_whole_weights = pytest.mark.engines("ddp:2", "ds-zero2:2", *in_full("ddp:3", "accelerate:2", "fs-ddp:2"))


def batches():
    return DataLoader(points(32), 8)


@on_ranks
def test_rates_that_differ_are_named_before_any_update(engine):
    steps = []
    with pytest.raises(pt.ConfigError, match=r"lr in group 0 of the optimizer is 0\.1 on rank 0 and 0\.2 on rank 1"):
        train(engine, classify, mlp(), batches(), lr=0.1 * (1 + engine.rank), callbacks=[on(step_end=steps.append)])
    assert not steps


@pytest.mark.engines("ddp:2")
def test_schedules_that_differ_are_named_before_they_act(engine):
    class Ranked(Classifier):
        def get_scheduler(self, optimizer):
            return torch.optim.lr_scheduler.StepLR(optimizer, 3 + self.engine.rank)

    with pytest.raises(pt.ConfigError, match="step_size of the scheduler is 3 on rank 0 and 4 on rank 1"):
        Ranked(engine=engine).run()


def shift_on_second_rank(step):
    @torch.no_grad()
    def shift(runner):
        if runner.step == step and runner.engine.rank == 1:
            runner.model[2].bias += 0.01

    return on(step_end=shift)


@with_whole_weights
def test_a_weight_that_one_rank_writes_to_is_named_after_the_first_steps(engine):
    with pytest.raises(pt.ConfigError, match=r"after step 2, the weight 2\.bias differs between ranks 0 and 1"):
        train(engine, classify, mlp(), batches(), callbacks=[shift_on_second_rank(2)])


@pytest.mark.engines("ddp:2")
def test_a_later_difference_is_named_after_the_checkpoint_is_written(engine, folder):
    with pytest.raises(pt.ConfigError, match=r"after step 4, the weight 2\.bias"):
        train(engine, classify, mlp(), batches(), callbacks=[shift_on_second_rank(4)], logdir=folder, num_epochs=2)
    assert_same(pt.load_weights(folder / "checkpoints/last"), plain_loop(mlp(), batches()))


@pytest.mark.engines("ddp:2")
def test_a_difference_at_the_very_end_does_not_cost_the_result(engine):
    with warnings_heard() as heard:
        train(engine, classify, mlp(), batches(), callbacks=[shift_on_second_rank(4)])
    assert len([line for line in heard if "the weight 2.bias differs" in line]) == (engine.rank == 0)


@pytest.mark.engines("fsdp:2")
def test_what_a_sharding_engine_leaves_whole_is_compared(engine):
    @torch.no_grad()
    def shift(runner):
        runner.model.temperature += runner.engine.rank

    def handle(runner, batch):
        return classify(runner, batch) * runner.model.temperature

    model = mlp()
    model.temperature = nn.Parameter(torch.tensor(1.0))
    with pytest.raises(pt.ConfigError, match="the weight temperature differs"):
        train(engine, handle, model, batches(), callbacks=[on(step_end=shift)])


@on_ranks
def test_shards_statistics_and_a_ranks_own_buffers_raise_no_alarm(engine, folder):
    def handle(runner, batch):
        runner.model.own.copy_(batch[0][0])
        return classify(runner, batch)

    model = nn.Sequential(*mlp()[:2], nn.Linear(7, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))
    model.register_buffer("own", torch.zeros(4), persistent=False)
    model.register_buffer("mask", torch.full((3,), -torch.inf))
    with warnings_heard() as heard:
        runner = train(engine, handle, model, batches(), logdir=folder, num_epochs=2, checkpoint_every=3)
    assert runner.step == 8 and not [line for line in heard if "ranks" in line and "differs" in line]


class Langevin(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            parameter += 0.01 * torch.randn_like(parameter)


@pytest.mark.engines("ddp:2")
@pytest.mark.parametrize("is_manual", [False, True])
def test_an_optimizer_that_draws_noise_draws_the_same_on_every_rank(engine, is_manual):
    def by_hand(runner, batch):
        runner.optimizer.zero_grad()
        runner.engine.backward(classify(runner, batch))
        runner.optimizer.step()

    model = mlp()
    train(engine, by_hand if is_manual else classify, model, batches(), optimizer=Langevin(model.parameters(), 0.1))
    assert_same(*engine.gather_objects(model.state_dict()), tolerance=0)
    assert (model[0].weight - plain_loop(mlp(), batches())[0].weight).abs().max() > 0.01


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(2, 5000), st.sampled_from([torch.float32, torch.bfloat16, torch.cfloat, torch.int64]), st.data())
def test_a_fingerprint_shows_a_swap_of_two_values(size, dtype, data):
    first = data.draw(st.integers(0, size - 2))
    values = torch.zeros(size).to(dtype)
    values[first] = 1
    assert np.array_equal(_sketch(values), _sketch(values.clone()))
    assert not np.allclose(_sketch(values), _sketch(values.roll(1)), atol=1e-3)
