"""The option ``replicas`` of fsdp. On two ranks each replica is one rank; the whole matrix has four."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from jobs import Classifier, assert_same, classify, in_full, mlp, on, plain_loop, points, train
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import powertrain as pt

BATCHES = list(DataLoader(points(24), 8))
hybrid = pytest.mark.engines("fsdp:2", *in_full("fsdp:4"))
pytestmark = pytest.mark.portable


def experts():
    torch.manual_seed(0)
    return nn.ModuleList([nn.Linear(4, 3) for _ in range(4)])


def routed_loss(model, batch):
    """Each sample names its expert."""
    x, y, choices = batch
    return F.cross_entropy(torch.stack([model[choice](row) for row, choice in zip(x, choices.tolist())]), y)


@hybrid
@pytest.mark.parametrize("offload", [None, "cpu"])
def test_blocks_that_only_some_micro_batches_call_train_as_in_a_plain_loop(engine, offload):
    # Expert 3 is never called, so it must not decay. Expert 1 is called only in a rank's first micro-batch.
    choices = [[1, 0, 0, 0, 0, 0, 0, 2], [0] * 8, [2, 0, 0, 0, 1, 0, 0, 0]]
    batches = [(x, y, torch.tensor(own)) for (x, y), own in zip(BATCHES, choices)]
    model, expected = experts(), experts()
    optimizer = torch.optim.SGD(expected.parameters(), 0.5, momentum=0.5, weight_decay=0.1)
    optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(expected.parameters(), 0.3) and None)
    plain_loop(expected, batches, routed_loss, optimizer)
    train(
        engine.replace(replicas=2, offload=offload),
        lambda runner, batch: routed_loss(runner.model, batch),
        model,
        batches,
        optimizer=torch.optim.SGD(model.parameters(), 0.5, momentum=0.5, weight_decay=0.1),
        micro_batch_size=1,
        grad_clip_norm=0.3,
    )
    assert_same(model, expected)


@hybrid
def test_the_replicas_all_reduce_each_block_once_a_step(engine):
    engine, counts = engine.replace(replicas=2), []

    def count(runner):
        group = runner.engine.runtime.device_mesh().get_group("replicate")
        counts.append(sum(call.kwargs.get("group") is group for call in all_reduce.call_args_list))

    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        train(engine, classify, mlp(), BATCHES, micro_batch_size=1, callbacks=[on(step_end=count)], self_check=False)
    assert counts == [2, 4, 6]


@hybrid
def test_consecutive_ranks_share_a_replica_and_user_code_sees_full_tensors(engine):
    engine, found = engine.replace(replicas=2), []

    def shrink(model):
        with torch.no_grad():
            model[0].weight.div_(model[0].weight.norm())
            model[2].bias.mul_(0.5)

    def penalised(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1]) + model[2].weight.square().sum()

    def on_step_end(runner):
        shrink(runner.model)
        shard = next(shard for shard in runner.engine.local_shards() if shard.name == "model/0.weight")
        found[:] = runner.engine.gather_from_all((shard.offsets[0], shard.tensor.tolist()))

    model, expected = mlp(), mlp()
    optimizer = torch.optim.SGD(expected.parameters(), 0.1)
    optimizer.register_step_post_hook(lambda *_: shrink(expected))
    settings = {"micro_batch_size": 1, "callbacks": [on(step_end=on_step_end)]}
    train(engine, lambda runner, batch: penalised(runner.model, batch), model, BATCHES, **settings)
    assert_same(model, plain_loop(expected, BATCHES, penalised, optimizer))
    size = engine.world_size // 2
    assert found[:size] == found[size:]
    assert [offset for offset, _ in found[:size]] == [0, 4][:size]
    assert engine.layout() == f"dp 2 x fsdp {size}" and engine.describe()["replicas"] == 2


class Noisy(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            parameter.to_local().add_(torch.randn_like(parameter.to_local()))


@hybrid
def test_an_optimizers_noise_is_the_same_on_all_replicas_and_differs_between_shards(engine):
    found = []

    def on_step_end(runner):
        found[:] = runner.engine.gather_from_all(runner.engine.local_shards()[0].tensor.tolist())

    model = nn.Linear(4, 4, bias=False)
    nn.init.zeros_(model.weight)
    settings = {"optimizer": Noisy(model.parameters(), 0.0), "callbacks": [on(step_end=on_step_end)]}
    train(engine.replace(replicas=2), classify, model, BATCHES, **settings)
    size = engine.world_size // 2
    assert found[:size] == found[size:]
    assert len(set(map(repr, found))) == size


@hybrid
def test_replicas_that_drift_apart_are_an_error(engine):
    def drift(runner):
        if runner.engine.rank == 0:
            runner.engine.local_shards()[0].tensor.add_(1.0)

    with pytest.raises(pt.ConfigError, match=f"0.weight differs between ranks 0 and {engine.world_size // 2}"):
        train(engine.replace(replicas=2), classify, mlp(), BATCHES, callbacks=[on(step_end=drift)])


@hybrid
def test_freezing_between_micro_batches_is_refused(engine):
    def handle(runner, batch):
        runner.model.bias.requires_grad_(not calls)
        calls.append(batch)
        return classify(runner, batch)

    calls = []
    with pytest.raises(pt.UnsupportedError, match="between the micro-batches"):
        train(engine.replace(replicas=2), handle, nn.Linear(4, 3), BATCHES, micro_batch_size=1, self_check=False)


@hybrid
@pytest.mark.parametrize(("first", "second"), [(2, 1), (1, 2)])
def test_a_run_resumes_with_other_replicas(engine, folder, first, second):
    unbroken = Classifier(engine=engine, num_epochs=2)
    unbroken.run()
    Classifier(engine=engine.replace(replicas=first), logdir=folder, num_epochs=1).run()
    resumed = Classifier(engine=engine.replace(replicas=second), logdir=folder, num_epochs=2, resume="auto")
    resumed.run()
    assert_same(resumed.model, unbroken.model)


def test_replicas_have_to_divide_the_world_size():
    with pytest.raises(pt.ConfigError, match=r"replicas=4 does not divide the world size, 6.*one of 1, 2, 3, 6"):
        pt.get_engine("fsdp", device="cpu", nproc=6, replicas=4)
    nodes = {"nnodes": 2, "node_rank": 0, "master_addr": "127.0.0.1", "master_port": 29500}
    assert pt.get_engine("fsdp", device="cpu", nproc=3, replicas=2, **nodes).layout() == "dp 2 x fsdp 3"
