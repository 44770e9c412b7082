"""NCCL may hang unless all processes launch their collectives in one order, across communicators too."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from jobs import assert_same, plain_loop, points, train
from torch import nn
from torch.utils.data import DataLoader

from powertrain.compat.c10d import collective_counts

pytestmark = pytest.mark.portable

# Each gradient is then reduced as soon as it comes.
SMALL_BUCKETS = {
    "ddp": {"bucket_cap_mb": 1e-6},
    "ds-zero2": {"config": {"zero_optimization": {"reduce_bucket_size": 1}}},
    "colossal-zero2": {"reduce_bucket_size": 1},
    "fs-ddp": {},
}


class TwoTowers(nn.Module):
    def __init__(self, norm):
        super().__init__()
        torch.manual_seed(0)
        self.left, self.right = (
            nn.Sequential(nn.Linear(4, 5, bias=False), norm(5), nn.Tanh(), nn.Linear(5, 3)) for _ in range(2)
        )
        self.head = nn.Linear(3, 3)

    def forward(self, x, has_head, gather=lambda rows: rows):
        left, right = gather(self.left(x)), self.right(x)
        if has_head.any():  # the second process skips it
            right = right + self.head(right) * has_head[:, None]
        return (left * gather(right)).square().mean()


@pytest.mark.engines(*(f"{name}:2" for name in SMALL_BUCKETS))
@pytest.mark.parametrize("cause", ["sync_bn", "gather"])
def test_a_process_that_skips_a_layer_launches_in_the_same_order(engine, cause):
    launched, all_reduce = [], dist.all_reduce

    def noting(tensor, op=dist.ReduceOp.SUM, group=None, async_op=False):
        if group is engine.collectives.device_group:
            launched.append(collective_counts())
        return all_reduce(tensor, op, group, async_op)

    def handle(runner, batch):
        return runner.model(*batch, **{"gather": runner.engine.gather} if cause == "gather" else {})

    loader = [(x, torch.arange(8) < 4) for x, _ in DataLoader(points(32), 8)]
    model = TwoTowers(nn.BatchNorm1d if cause == "sync_bn" else nn.Identity)
    expected = plain_loop(copy.deepcopy(model), loader, lambda model, batch: model(*batch))
    with mock.patch.object(dist, "all_reduce", noting):
        train(engine.replace(sync_bn=True, **SMALL_BUCKETS[engine.name]), handle, model, loader)
    first, second = engine.gather_from_all(launched)
    assert len(first) >= 2 * len(loader)
    assert first == second
    assert_same(model, expected)


@pytest.mark.engines(*(f"{name}:2" for name in SMALL_BUCKETS))
def test_a_gradient_that_has_waited_passes_the_users_hook_once(engine):
    def hooked():
        model = TwoTowers(nn.BatchNorm1d)
        weight = model.left[3].weight
        weight.register_hook(lambda gradient: 3 * gradient)
        weight.register_hook(lambda gradient: calls.append(None))
        return model

    calls, loader = [], [(x, torch.ones(8).bool()) for x, _ in DataLoader(points(24), 8)]
    model = train(engine.replace(sync_bn=True), lambda runner, batch: runner.model(*batch), hooked(), loader).model
    assert len(calls) == len(loader)
    assert_same(model, plain_loop(hooked(), loader, lambda model, batch: model(*batch)))
