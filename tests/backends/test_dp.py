"""DataParallel. Its conformance on several GPUs is in test_gpu.py."""

import types
from unittest import mock

import pytest
import torch
from jobs import assert_same, classify, mlp, plain_loop, points, train, warnings_heard
from torch.nn.parallel._functions import Scatter
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain.backends import dp

two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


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


@pytest.mark.gpu
@two_gpus
def test_dp_on_several_gpus_refuses_sync_bn():
    with pytest.raises(pt.UnsupportedError, match="sync_bn"):
        pt.get_engine("dp", sync_bn=True)


@pytest.mark.gpu
@two_gpus
def test_dp_gives_the_random_state_of_every_gpu_back():
    model = mlp()  # which seeds every GPU
    before = torch.cuda.get_rng_state(1)
    train("dp", classify, model, DataLoader(points(), 8))
    assert torch.equal(torch.cuda.get_rng_state(1), before)


@pytest.mark.gpu
@two_gpus
def test_dp_on_several_gpus_says_that_it_loses_an_attribute_set_in_forward():
    class Counts(torch.nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    with warnings_heard() as heard:
        runner = train("dp", classify, Counts(4, 3), DataLoader(points(), 8))
    assert runner.model.calls == 0
    assert sum("an attribute that a forward sets is lost" in line for line in heard) == 1
