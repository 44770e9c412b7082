"""Bytes of tensors on the device, counted exactly. All runs share one launch, on up to four devices."""

import functools
import gc
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from torch import nn

import powertrain as pt
from powertrain.engines.candidates import Variant

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.costly,
    pytest.mark.library,
    pytest.mark.timeout(1200),
    pytest.mark.xdist_group("device memory"),
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two devices"),
]

WIDTH, DEPTH = 128, 6
NARROW = ["ds-zero1", "ds-zero2", "ds-zero2:offload=cpu:cpu_adam=false", "colossal-zero1", "colossal-zero2"]
PARTITIONED = [*NARROW, "fs-ddp"]
IN_BLOCKS = f"min_block_parameters={4 * WIDTH**2}"  # which each layer of an MLP reaches
ALL = [*PARTITIONED, f"ds-zero3:{IN_BLOCKS}", f"colossal-gemini:{IN_BLOCKS}:search_range_m=0"]
FS_FDDP = f"fs-fddp:{IN_BLOCKS}"

# Bytes for each parameter. When a collective lets go of its bucket varies, which moves a peak by up to 0.6; a
# device's share of AdamW's state is at least 2, and the whole state 8.
BUCKET = 1


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, bias=False)
        self.attention = nn.MultiheadAttention(WIDTH, 4, bias=False, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH, False), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH, False))

    def forward(self, x):
        x = x + self.attention(x, x, x, need_weights=False)[0]
        return x + self.mlp(self.norm(x))


def requested(which):
    """CUDA's allocator rounds sizes up, and counts what was asked for separately. The simulation does neither."""
    stats = torch.cuda.memory_stats()
    return stats.get(f"requested_bytes.all.{which}") or stats[f"allocated_bytes.all.{which}"]


class Transformer(pt.Runner):
    verbose, unfreezes_at, peak_of_start = False, 0, None

    def get_loaders(self):
        return {"train": list(torch.randn(8, self.engine.world_size, 2, WIDTH))}

    def get_model(self):
        model = nn.Sequential(*(Block() for _ in range(DEPTH)))
        model[0].norm.requires_grad_(not self.unfreezes_at)
        return model

    def get_optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), 1e-4)

    def handle_batch(self, batch):
        self.peak_of_start = self.peak_of_start or requested("peak")
        return self.model(batch).float().square().mean()

    def on_step_end(self, runner):
        if self.step == self.unfreezes_at:
            self.model[0].norm.requires_grad_(True)


class Usage(NamedTuple):
    """Bytes for each parameter, on the fullest device."""

    start: float
    peak: float
    after: float


def usage_of(spec, unfreezes_at=0, **settings):
    variant = Variant.parse(spec)
    runner = Transformer(engine=pt.get_engine(variant.name, precision="bf16", **variant.options), **settings)
    runner.unfreezes_at = unfreezes_at
    gc.collect()
    before = requested("current")
    runner.run()
    own = runner.peak_of_start, requested("peak"), requested("current")
    count = sum(parameter.numel() for parameter in runner.model.parameters())
    return Usage(*(max(sizes) for sizes in zip(*runner.engine.gather_from_all([(n - before) / count for n in own]))))


# As small beside this model as it is beside a large one; else the first broadcast of the weights is the peak.
@mock.patch("powertrain.distributed.collectives.buckets.BUCKET_BYTES", 2**18)
def measure(folder):
    usage_of("ddp", max_steps=1)  # cuBLAS keeps the workspaces that it makes
    found = {}
    for number, spec in enumerate(ALL):
        found[spec, "fresh"] = usage_of(spec, logdir=folder / str(number), max_steps=2)
        found[spec, "restarted"] = usage_of(spec, unfreezes_at=1, max_steps=3)
        if spec in PARTITIONED:
            found[spec, "resumed"] = usage_of(spec, logdir=folder / str(number), max_steps=4, resume="auto")
    found[FS_FDDP, "fresh"] = usage_of(FS_FDDP, max_steps=2)
    found["fsdp", "found"] = usage_of(f"fsdp:{IN_BLOCKS}", max_steps=2)
    found["fsdp", "named"] = usage_of("fsdp:block_classes=Block", max_steps=2)
    return found


@pytest.fixture(scope="module")
def usage(tmp_path_factory):
    engine = pt.get_engine("ddp", device="cuda", nproc=min(torch.cuda.device_count(), 4))
    found = engine.launch(functools.partial(measure, tmp_path_factory.mktemp("runs")))
    assert all(run.peak > 2 for run in found.values()), "the device's memory is not being counted"
    return found


@pytest.mark.parametrize("spec", PARTITIONED)
def test_a_resumed_run_needs_no_more_than_a_fresh_one(usage, spec):
    fresh = usage[spec, "fresh"].peak
    assert usage[spec, "resumed"].peak <= (1.05 * fresh if spec == "ds-zero2" else fresh + BUCKET)


@pytest.mark.parametrize("spec", NARROW)
def test_fp32_weights_do_not_stay_beside_their_16_bit_copies(usage, spec):
    shard = 4 / min(torch.cuda.device_count(), 4)
    # The fp32 model by itself; or later its 16-bit copy, a shard of masters, and DeepSpeed's shard of gradients.
    assert usage[spec, "fresh"].start <= max(4, 2 + 2 * shard) + BUCKET


@pytest.mark.parametrize("spec", ALL)
def test_unfreezing_a_layer_needs_no_more_than_a_fresh_run(usage, spec):
    assert usage[spec, "restarted"].peak <= usage[spec, "fresh"].peak + BUCKET


@pytest.mark.parametrize("spec", [*ALL, FS_FDDP])
def test_a_finished_run_leaves_no_weights_or_state_on_the_device(usage, spec):
    assert usage[spec, "fresh"].after < 0.05


def test_fsdp_needs_no_more_with_the_blocks_that_it_finds_than_with_named_ones(usage):
    assert usage["fsdp", "found"].peak <= usage["fsdp", "named"].peak
