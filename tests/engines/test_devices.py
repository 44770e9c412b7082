"""What only an accelerator would show, with stand-ins for the part of torch that needs one."""

import copy
import importlib
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from jobs import assert_same, classify, mlp, on, plain_loop, points, train
from torch import nn
from torch.nn.parallel._functions import Scatter
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain.backends import dp
from powertrain.compat.compiler import CUDA_GRAPHS_MODULE
from powertrain.compute.devices import move_batch, pin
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


def test_dp_calls_no_replica_without_rows(monkeypatch):
    monkeypatch.setattr(Scatter, "apply", lambda gpus, sizes, dim, tensor: tensor.chunk(len(gpus), dim))
    inputs, keywords = dp._DataParallel(mlp()).scatter((torch.ones(5),), {"flag": True}, range(4))
    assert [len(rows) for (rows,) in inputs] == [2, 2, 1]
    assert list(keywords) == [{"flag": True}] * 3


def test_dp_stays_on_the_cpu_beside_an_accelerator(monkeypatch):
    monkeypatch.setattr(dp, "torch", types.SimpleNamespace(accelerator=mock.Mock(is_available=lambda: True)))
    monkeypatch.setattr(dp, "_DataParallel", None)
    loader = DataLoader(points(), 8)
    assert_same(train(pt.get_engine("dp", device="cpu"), classify, mlp(), loader).model, plain_loop(mlp(), loader))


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
def test_pinning_takes_only_a_views_own_elements():
    corpus = torch.arange(4000.0).view(4, 1000)
    for view in (corpus[:, 10:20], corpus[0, :3].expand(5, 3), corpus.T, corpus[1:]):
        pinned = pin(view)
        assert pinned.is_pinned() and torch.equal(pinned, view)
        assert pinned.untyped_storage().nbytes() == view.nbytes
    assert pin(corpus.T).stride() == corpus.T.stride()


@pytest.mark.gpu
@pytest.mark.engines("ddp:2")
def test_several_processes_refuse_a_device_without_float64(engine):
    refusal = pytest.raises(pt.UnsupportedError, match=r"float64, which cuda:\d lacks")
    with mock.patch("powertrain.compute.devices.has_float64", return_value=False), refusal:
        train(engine, classify, mlp(), DataLoader(points(), 8))


def test_a_batch_reaches_mps_without_float64(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: tensor)
    moved = move_batch([torch.ones(1, dtype=torch.float64), torch.tensor([1])], torch.device("mps"))
    assert [tensor.dtype for tensor in moved] == [torch.float32, torch.int64]


@pytest.mark.engines("fsdp:2")
def test_moving_an_optimizer_keeps_its_groups(engine):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    (group,) = optimizer.param_groups
    halt = on(step_end=lambda runner: group.update(lr=0.0))
    loader = DataLoader(points(), 8)
    train(engine, classify, model, loader, optimizer=optimizer, callbacks=[halt])
    assert_same(model, plain_loop(mlp(), list(loader)[:1]))
