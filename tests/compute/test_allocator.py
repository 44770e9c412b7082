"""Sharded engines have glibc return the memory that they free."""

import ctypes
import os
from unittest import mock

import pytest
import torch
from jobs import on, train
from torch import nn

import powertrain as pt
from powertrain.compute import allocator
from powertrain.compute.devices import peak_memory

pytestmark = pytest.mark.skipif(not allocator.has_glibc(), reason="needs glibc")
MMAP_THRESHOLD = -3


def mean(runner, batch):
    return runner.model(batch).mean()


@pytest.mark.engines("fsdp:2", "ddp:2")
@pytest.mark.parametrize(
    ("is_large", "variables", "expected"),
    [
        (True, {"MALLOC_ARENA_MAX": "2"}, [2**18]),
        (False, {}, [2**18, 2**25]),
        (True, {"MALLOC_MMAP_THRESHOLD_": "1000000"}, []),
        (True, {"GLIBC_TUNABLES": "glibc.malloc.trim_threshold=1000000"}, []),
    ],
)
def test_the_threshold_is_low_only_while_a_large_sharded_model_trains(engine, is_large, variables, expected):
    libc, during = mock.Mock(wraps=ctypes.CDLL(None)), []

    def thresholds():
        return [call.args[1] for call in libc.mallopt.call_args_list if call.args[0] == MMAP_THRESHOLD]

    with (
        mock.patch.object(allocator, "ctypes", mock.Mock(CDLL=lambda name: libc)),
        mock.patch.object(allocator, "_LARGE_MODEL_BYTES", 80 if is_large else 81),
        mock.patch.dict(os.environ, variables),
    ):
        callbacks = [on(step_end=lambda runner: during.extend(thresholds()))]
        train(engine, mean, nn.Linear(4, 4), [torch.ones(2, 4)], callbacks=callbacks, self_check=False)
    assert during == (expected if engine.sharded else [])
    assert thresholds()[-1:] == ([2**25] if during else [])


class Wide(pt.Runner):
    verbose = False

    def get_loaders(self):
        torch.optim.AdamW([torch.zeros(1, requires_grad=True)])  # its imports
        self.idle = peak_memory(torch.device("cpu"))
        return {"train": [torch.ones(4, 1024)] * 3}

    def get_model(self):
        return nn.Sequential(*[nn.Linear(1024, 1024) for _ in range(24)])

    def get_optimizer(self, model):
        return torch.optim.AdamW(model.parameters())

    def handle_batch(self, batch):
        return mean(self, batch)

    def on_experiment_end(self, runner):
        self.peak = max(self.engine.gather_objects(peak_memory(torch.device("cpu")) - self.idle))


@pytest.mark.full
def test_a_rank_of_fsdp_needs_little_more_than_its_share():
    runner = Wide(engine=pt.get_engine("fsdp", device="cpu", nproc=4))
    runner.run()
    share = 24 * 1024**2 * 16 // 4
    assert share < runner.peak < 2 * share
