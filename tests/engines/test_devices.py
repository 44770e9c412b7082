"""What only an accelerator would show, with stand-ins for the part of torch that needs one."""

import copy
import importlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from jobs import assert_same, classify, mlp, on, plain_loop, points, train
from torch import nn
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain.compat.compiler import CUDA_GRAPHS_MODULE
from powertrain.compute.backend_flags import without_tf32
from powertrain.distributed import process_groups


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(2, 3, batch_first=True)

    def forward(self, x):
        return self.rnn(x.view(-1, 2, 2))[0][:, -1]


@pytest.mark.engines("fsdp:2")
def test_updates_reach_an_rnn_whose_weights_cudnn_would_move(engine):
    @torch.no_grad()
    def flatten(layer):
        for weight in layer._flat_weights:
            if type(weight) is nn.Parameter and weight.is_contiguous():
                weight.set_(weight.clone())

    torch.manual_seed(0)
    model, loader = Recurrent(), DataLoader(points(), 8)
    expected = plain_loop(copy.deepcopy(model), loader)
    with mock.patch.object(nn.RNNBase, "flatten_parameters", flatten):
        train(engine, classify, model, loader)
    assert_same(model, expected)
    assert "flatten_parameters" not in vars(model.rnn)


@pytest.mark.gpu
def test_fsdp_trains_an_rnn_under_cudnn():
    model, loader = Recurrent(), DataLoader(points(), 8)
    expected = plain_loop(copy.deepcopy(model), loader)
    with without_tf32():
        train(pt.get_engine("fsdp", nproc=min(2, torch.cuda.device_count())), classify, model, loader)
    assert_same(model, expected)


@pytest.mark.engines("ddp:2")
def test_no_process_splits_nccls_communicator_for_a_group_on_the_host(engine):
    world, nccl = dist.group.WORLD, mock.Mock()
    world.bound_device_id = torch.device("cuda", engine.rank)
    try:
        with mock.patch.object(dist.distributed_c10d, "_get_split_source", return_value=nccl):
            process_groups.subgroup([[0]], "gloo", "of one", 60)
        assert world.bound_device_id == torch.device("cuda", engine.rank)
    finally:
        world.bound_device_id = None
    nccl.perform_nocolor_split.assert_not_called()


class Replayed(torch.autograd.Function):
    """As a CUDA graph, it gives its gradient in memory of its own, which its next forward overwrites."""

    @staticmethod
    def forward(ctx, weight, memory):
        ctx.memory = memory
        memory.data.fill_(torch.nan)
        return weight.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.memory.data.copy_(gradient), None


@pytest.mark.engines("de", "ddp:2", "fsdp:2")
def test_gradients_accumulate_under_cuda_graphs(engine):
    class Graphed(nn.Linear):
        memory = torch.empty(3, 4, device=engine.device)

        def forward(self, x):
            return nn.functional.linear(x, Replayed.apply(self.weight, self.memory.to(x.device)), self.bias)

    importlib.import_module(CUDA_GRAPHS_MODULE)  # as torch does for its first graph
    torch.manual_seed(0)
    model, loader = nn.Sequential(Graphed(4, 3)), DataLoader(points(), 8)
    model.unused = nn.Parameter(torch.ones(2))
    expected = copy.deepcopy(model)
    plain_loop(expected, loader, optimizer=torch.optim.SGD(expected.parameters(), 0.1, weight_decay=0.1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1)
    train(engine, classify, model, loader, optimizer=optimizer, micro_batch_size=2)
    assert_same(model, expected)


@pytest.mark.gpu
@pytest.mark.engines("ddp:2")
def test_several_processes_refuse_a_device_without_float64(engine):
    refusal = pytest.raises(pt.UnsupportedError, match=r"float64, which cuda:\d lacks")
    with mock.patch("powertrain.compute.devices.has_float64", return_value=False), refusal:
        train(engine, classify, mlp(), DataLoader(points(), 8))


@pytest.mark.engines("fsdp:2")
def test_moving_an_optimizer_keeps_its_groups(engine):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    (group,) = optimizer.param_groups
    halt = on(step_end=lambda runner: group.update(lr=0.0))
    loader = DataLoader(points(), 8)
    train(engine, classify, model, loader, optimizer=optimizer, callbacks=[halt])
    assert_same(model, plain_loop(mlp(), list(loader)[:1]))
