"""Gloo's coalesced collectives can corrupt the heap, once in a long while. No engine may reach them."""

import pytest
import torch
from jobs import classify, mlp, points, train
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.data import DataLoader

from powertrain.compat import gloo


@pytest.mark.skipif(not gloo.CAN_CRASH, reason="this torch has mended them")
@pytest.mark.engines("ddp:2", "fsdp:2", "tp:2", "pp:2", "ds-zero2:2", "ds-zero3:2", "fs-fddp:2", "colossal-zero2:2")
def test_a_run_makes_no_coalesced_collective(engine, folder):
    with torch.autograd.profiler.profile() as profile:
        train(engine, classify, mlp(), DataLoader(points(8), 8), logdir=folder)
    collectives = {event.name for event in profile.function_events if event.name.startswith("c10d::")}
    assert "c10d::allgather_" in collectives
    assert not {name for name in collectives if "coalesced" in name}


@pytest.mark.engines("fsdp:2")
@pytest.mark.parametrize("shape", [(4, 6), (5, 3), (1, 1), (0, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_dtensors_are_put_together_whole(engine, shape, dtype):
    mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, "cpu")
    whole = torch.arange(shape[0] * shape[1]).reshape(shape).to(dtype)
    for dimension in (0, 1):
        shard = distribute_tensor(whole, mesh, [Shard(dimension)], src_data_rank=None)
        torch.testing.assert_close(shard.full_tensor(), whole, atol=0, rtol=0)
