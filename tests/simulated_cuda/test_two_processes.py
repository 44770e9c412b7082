"""Planted bugs with collectives, and plain torch's parallel training against the CPU. All share one launch."""

import datetime
import json
import traceback

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from simulated_cuda import is_active
from simulated_cuda.test_training import KIND, assert_as_on_the_cpu, mlp, train

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.xdist_group("simulated_cuda"),
    pytest.mark.skipif(not is_active() or torch.accelerator.device_count() < 2, reason="needs two simulated devices"),
]

CHECKS = {}


def check(function):
    """It is run in both processes."""
    CHECKS[function.__name__] = function
    return function


def own_rows():
    return slice(4 * dist.get_rank(), 4 * dist.get_rank() + 4)


def summed(tensor):
    dist.all_reduce(tensor)
    return tensor.tolist()


@check
def a_host_tensor():
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        summed(torch.ones(2))
    assert summed(torch.ones(2, device=KIND)) == [2, 2]


@check
def a_tensor_that_is_not_dense():
    column = torch.ones(2, 2, device=KIND)[:, 0]
    with pytest.raises(ValueError, match="non-overlapping and dense"):
        summed(column)
    assert summed(column.contiguous()) == [2, 2]


@check
def a_type_that_nccl_lacks():
    with pytest.raises(TypeError, match="not supported for NCCL"):
        summed(torch.ones(2, dtype=torch.int16, device=KIND))
    assert summed(torch.ones(2, dtype=torch.int32, device=KIND)) == [2, 2]


@check
def tensors_of_two_devices():
    own, gathered = torch.ones(1, device=KIND), torch.zeros(2, device=f"{KIND}:{1 - dist.get_rank()}")
    with pytest.raises(ValueError, match="on the same device"):
        dist.all_gather(list(gathered.split(1)), own)
    gathered = gathered.to(own.device)
    dist.all_gather(list(gathered.split(1)), own)
    assert gathered.tolist() == [1, 1]


@check
def a_result_that_is_used_before_wait():
    x = torch.ones(2, device=KIND)
    work = dist.all_reduce(x, async_op=True)
    with pytest.raises(RuntimeError, match="Stream race: add reads on stream 0 what a collective writes"):
        x + 1
    work.wait()
    assert (x + 1).tolist() == [3, 3]


@check
def a_source_that_is_overwritten_before_wait():
    own, gathered = torch.ones(1, device=KIND), torch.zeros(2, device=KIND)
    work = dist.all_gather(list(gathered.split(1)), own, async_op=True)
    with pytest.raises(RuntimeError, match=r"Stream race: .* writes on stream 0 what a collective reads"):
        own.zero_()
    work.wait()
    own.zero_()
    assert gathered.tolist() == [1, 1]


@check
def ddp():
    assert_as_on_the_cpu(train(nn.parallel.DistributedDataParallel(mlp().to(KIND)), KIND, own_rows()))


def sharded_mlp(**options):
    model, mesh = mlp(), init_device_mesh(KIND, (2,))
    for unit in (model[0], model[2], model):
        fully_shard(unit, mesh=mesh, **options)
    return model


@check
def fsdp():
    assert_as_on_the_cpu(train(sharded_mlp(), KIND, own_rows()))


@check
def offloaded_fsdp():
    assert_as_on_the_cpu(train(sharded_mlp(offload_policy=CPUOffloadPolicy()), KIND, own_rows()))


@check
def tensor_parallel():
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    assert_as_on_the_cpu(train(parallelize_module(mlp().to(KIND), init_device_mesh(KIND, (2,)), plan), KIND))


@check
def sync_batch_norm():
    def run(norm, x):
        output = norm(x.requires_grad_())
        output.sin().sum().backward()
        return output, x.grad

    x = torch.randn(8, 3, generator=torch.Generator().manual_seed(0))
    synced, plain = nn.SyncBatchNorm(3).to(KIND), nn.BatchNorm1d(3)
    actual = run(synced, x[own_rows()].to(KIND))
    expected = [whole[own_rows()] for whole in run(plain, x)]
    for parameter in synced.parameters():
        dist.all_reduce(parameter.grad)
    torch.testing.assert_close(actual, expected, check_device=False)
    torch.testing.assert_close(synced.state_dict(), plain.state_dict(), check_device=False)
    gradients = [[parameter.grad for parameter in norm.parameters()] for norm in (synced, plain)]
    torch.testing.assert_close(*gradients, check_device=False)


def run_checks(rank, folder):
    torch.accelerator.set_device_index(rank)
    dist.init_process_group(
        dist.get_default_backend_for_device(KIND),
        f"file://{folder}/store",
        timeout=datetime.timedelta(seconds=120),
        world_size=2,
        rank=rank,
        device_id=torch.device(KIND, rank),
    )
    failures = dict.fromkeys(CHECKS, "")
    for name, function in CHECKS.items():
        try:
            function()
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    dist.destroy_process_group()
    (folder / f"{rank}.json").write_text(json.dumps(failures))


@pytest.fixture(scope="module")
def failures_of_each_rank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(run_checks, (folder,), nprocs=2)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("check_name", CHECKS)
def test_on_two_processes(check_name, failures_of_each_rank):
    for failures in failures_of_each_rank:
        assert not failures[check_name], failures[check_name]
