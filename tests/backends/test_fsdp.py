"""FSDP's state as local shards, and the collectives of its backward."""

import dataclasses
import gc
import weakref
from unittest import mock

import pytest
import torch
from jobs import assert_same, classify, in_full, on, plain_loop, points, train
from torch import nn
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.utils.data import DataLoader

from powertrain.backends.fsdp import dtensors
from powertrain.strategy import ShardedValue
from powertrain.strategy.shards import all_gather_shards

LOADER = DataLoader(points(16), 8)


def uneven():
    """Seven rows do not divide among the ranks, and one row leaves all but rank 0 without a shard."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 1), nn.Linear(1, 3))


class KeepsNorms(torch.optim.SGD):
    """On DTensors, a sum is left as one term on each rank until it is needed."""

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["squared_norm"] = parameter.grad.square().sum()
        super().step()


def sharded_values(state):
    if isinstance(state, dict):
        return [value for member in state.values() for value in sharded_values(member)]
    return [state] if isinstance(state, ShardedValue) else []


@pytest.mark.engines("fsdp:2", *in_full("fsdp:3"))
@pytest.mark.parametrize("offload", [None, "cpu"])
@pytest.mark.parametrize("kind", [torch.optim.Adam, KeepsNorms])
def test_the_local_shards_make_up_the_state_and_put_it_back(engine, offload, kind):
    kept, counts = [], []

    def rewind_to_first_step(runner):
        engine = runner.engine
        values = sharded_values(engine.export_state())
        for value in values:
            gathered = all_gather_shards(value.shards(), value.shape, value.dtype, engine.runtime.world)
            assert torch.equal(gathered, value.fetch().cpu())
        counts.append((len(values), sum(not value.shards() for value in values)))
        if runner.step == 1:
            kept.extend(dataclasses.replace(shard, tensor=shard.tensor.clone()) for shard in engine.local_shards())
        elif runner.step == 2:
            engine.load_shards(kept)

    batches = list(DataLoader(points(24), 8))
    model, expected = uneven(), uneven()
    settings = {"optimizer": kind(model.parameters(), 0.01), "callbacks": [on(step_end=rewind_to_first_step)]}
    train(engine.replace(offload=offload), classify, model, batches, **settings)
    assert_same(model, plain_loop(expected, batches[::2], optimizer=kind(expected.parameters(), 0.01)))
    values, empty = (18, 6) if kind is torch.optim.Adam else (12, 2)
    assert counts == [(values, empty if engine.rank else 0)] * 3


@pytest.mark.engines("fsdp:2")
def test_listing_the_shards_communicates_nothing(engine):
    names = []

    def list_shards(runner):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            assert any(shard.name.endswith("squared_norm") for shard in runner.engine.local_shards())
        names.extend(event.name for event in profile.events())

    model = uneven()
    optimizer = KeepsNorms(model.parameters(), 0.01)
    train(engine, classify, model, LOADER, optimizer=optimizer, callbacks=[on(step_end=list_shards)], max_steps=1)
    assert names and not [name for name in names if "c10d" in name]


@pytest.mark.engines("fsdp:2")
def test_the_shards_are_freed_with_the_run_and_a_kept_parameter_leads_to_the_weight(engine):
    kept, storages = [], []

    def keep(runner):
        kept.append(runner.model[0].weight)
        shards = [shard.tensor for shard in runner.engine.local_shards() if shard.tensor.ndim]
        storages.extend(weakref.ref(shard.untyped_storage()) for shard in shards)
        assert all(storage() is not None for storage in storages)

    model = uneven()
    gc.disable()
    try:
        optimizer = torch.optim.Adam(model.parameters())
        runner = train(engine, classify, model, LOADER, optimizer=optimizer, callbacks=[on(step_end=keep)])
        assert storages and not [storage for storage in storages if storage() is not None]
    finally:
        gc.enable()
    assert torch.equal(kept[0], runner.model[0].weight)


@pytest.mark.gpu
@pytest.mark.engines("fsdp:2")
def test_only_a_ranks_own_slice_reaches_the_device(engine):
    peaks = []

    def shard(runner):
        with runner.engine.strategy.view.paused():
            before = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            own = dtensors.shard_like(full, runner.model.weight).to_local()
            peaks.append(torch.cuda.max_memory_allocated() - before)
        assert torch.equal(own.cpu(), full.chunk(2)[engine.rank])

    full = torch.arange(4096.0).view(1024, 4)
    train(engine, classify, nn.Linear(4, 1024), LOADER, callbacks=[on(step_end=shard)], max_steps=1)
    assert peaks == [full.nbytes // 2]


@pytest.mark.engines("fsdp:2")
def test_a_block_that_no_rank_calls_is_not_reduced(engine):
    """But for the first such step, in which each rank has to expect that another calls it."""

    def handle(runner, batch):
        hidden = runner.model[0](batch[0])
        return (runner.model[1](hidden) if runner.step == 0 else hidden).square().mean()

    counts = []
    model = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
    with mock.patch.object(_fsdp_param_group, "foreach_reduce", wraps=_fsdp_param_group.foreach_reduce) as reduce:
        callbacks = [on(step_end=lambda runner: counts.append(reduce.call_count))]
        engine = engine.replace(block_classes="Linear")
        train(engine, handle, model, LOADER, callbacks=callbacks, self_check=False, num_epochs=2)
    assert counts == [2, 4, 5, 6]
