"""The libraries' own 16-bit modes, which a GPU gets without asking."""

import contextlib
from unittest import mock

import pytest
import torch
from jobs import assert_same, classify, in_full, on, plain_loop, points, train
from torch import nn
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain.backends.colossalai.zero import LowLevelZeroLibrary
from powertrain.backends.deepspeed.zero12 import Zero12Library
from powertrain.conformance import check_engine
from powertrain.conformance.cases import CASES
from powertrain.sharding.zero.checksum import Checksum
from powertrain.sharding.zero.half_weights import keep_changes

LOADER = DataLoader(points(16), 8)
narrow = pytest.mark.engines(
    "ds-zero2:2",
    "ds-zero3:2",
    "colossal-zero2:2",
    "fs-fddp:2",
    *in_full("ds-zero1:3", "colossal-zero1:3", "ds-zero3:3"),
)


def with_fp16(engine):
    """DeepSpeed would refuse a CPU that only emulates fp16."""
    if not engine.name.startswith("ds-"):
        return contextlib.nullcontext()
    accelerator = engine.strategy.startup.import_deepspeed().get_accelerator()
    return mock.patch.object(type(accelerator), "is_fp16_supported", lambda _: True)


def normed():
    torch.manual_seed(0)
    frozen = nn.Linear(4, 4).requires_grad_(False)
    return nn.Sequential(frozen, nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.LayerNorm(8), nn.Linear(8, 3))


@narrow
def test_the_16_bit_cases_conform(engine):
    with with_fp16(engine):
        cases = [case.name for case in CASES if case.precision != "fp32"]
        report = check_engine(engine.replace(narrow_weights=True), engine.world_size, cases)
    assert [result.status for result in report.results] == ["passed"] * 3, str(report)


@narrow
def test_it_computes_in_16_bits_and_keeps_and_saves_fp32(engine, folder):
    engine, seen, read = engine.replace(precision="bf16", narrow_weights=True, sync_bn=True), set(), {}

    def look(runner):
        with runner.engine.full_parameters():
            read.update({name: value.clone() for name, value in runner.model.state_dict().items()})

    def run(**settings):
        model = normed()
        model[4].register_forward_hook(lambda layer, *_: seen.add(layer.weight.dtype))
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        return train(engine, classify, model, LOADER, optimizer=optimizer, callbacks=[on(epoch_end=look)], **settings)

    run(max_steps=1, logdir=folder)
    resumed, unbroken = run(max_steps=4, logdir=folder, resume="auto").model, run(max_steps=4).model
    assert seen == {torch.bfloat16}
    for weights in (resumed, read, pt.load_weights(folder / "checkpoints/last")):
        assert_same(weights, unbroken, 0)
    assert_same(unbroken[0], normed()[0], 0)
    assert not torch.equal(unbroken[4].weight, unbroken[4].weight.bfloat16().float())
    expected = normed()
    optimizer = torch.optim.SGD(expected.parameters(), 0.1, momentum=0.9)
    assert_same(unbroken, plain_loop(expected, [*LOADER] * 2, optimizer=optimizer), 2e-2)


@narrow
def test_a_gradient_below_the_range_of_fp16_survives(engine):
    model = nn.Linear(4, 3)
    before = model.bias.detach().clone()
    with with_fp16(engine):
        engine = engine.replace(precision="fp16", narrow_weights=True)
        train(engine, lambda r, b: r.model(b[0]).float().sum(1).mean() * 2**-26, model, LOADER, lr=2**22)
    torch.testing.assert_close(model.bias, before - 2 / 16, atol=1e-3, rtol=0)


@pytest.mark.engines("ds-zero2:2", "colossal-zero2:2")
def test_a_change_of_the_16_bit_weights_reaches_the_masters(engine):
    model = normed()
    pin = on(step_end=lambda runner: runner.step == 1 and runner.model[4].bias.data.fill_(8.0))
    train(engine.replace(precision="bf16", narrow_weights=True), classify, model, LOADER, lr=1e-3, callbacks=[pin])
    torch.testing.assert_close(model[4].bias, torch.full((3,), 8.0), atol=1e-3, rtol=0)
    assert (model[4].bias != 8).all()


def swap_rows(weight):
    weight.data[[0, 1]] = weight.data[[1, 0]]


WRITES = {
    "clamp": lambda weight: weight.detach().clamp_(-0.05, 0.05),
    "clamp through data": lambda weight: weight.data.clamp_(-0.05, 0.05),
    "new data": lambda weight: setattr(weight, "data", weight.data.clamp(-0.05, 0.05)),
    "swap": swap_rows,
}


@pytest.mark.engines("ds-zero2:2", "colossal-zero2:2")
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("place", ["on_step_end", "handle_batch"])
def test_the_masters_are_compared_with_the_weights_only_after_a_write(engine, write, place):
    def run(engine):
        torch.manual_seed(0)
        model, steps = nn.Sequential(nn.Linear(4, 150), nn.Linear(150, 150), nn.Linear(150, 3)), []

        def handle(runner, batch):
            if place == "handle_batch" and runner.step == 2:
                WRITES[write](model[1].weight)
            return classify(runner, batch)

        def after(runner):
            steps.extend([runner.step] * compare.call_count)
            compare.reset_mock()
            if place == "on_step_end" and runner.step == 2:
                WRITES[write](model[1].weight)

        with mock.patch.object(library, "keep_changes", autospec=True, side_effect=keep) as compare:
            return train(engine, handle, model, LOADER, max_steps=4, callbacks=[on(step_end=after)]).model, steps

    library = Zero12Library if engine.name == "ds-zero2" else LowLevelZeroLibrary
    keep = library.keep_changes
    offloads = [{"offload": "cpu", "cpu_adam": False}] if engine.name == "ds-zero2" else []
    for options in ({}, *offloads):
        narrowed = engine.replace(precision="bf16", narrow_weights=True, **options)
        model, steps = run(narrowed)
        with mock.patch.object(Checksum, "has_changed", return_value=1.0):
            expected, all_steps = run(narrowed)
        assert (steps, all_steps) == ([3], [1, 2, 3, 4])
        assert_same(model, expected, 0)
        assert write == "swap" or model[1].weight.abs().max() < 0.07


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("start", [0, 1, 3])
def test_the_checksum_notices_one_bit_anywhere_and_any_reordering(dtype, start):
    values = torch.randn(2**16 + 8, generator=torch.Generator().manual_seed(0)).to(dtype)
    values[100] = torch.nan
    shards = values[start:].split([2**15, 2**15, 0, 1, 7 - start])
    checksum, original = Checksum(shards), values.clone()

    def notices(change):
        assert not checksum.has_changed()
        change()
        has_changed = checksum.has_changed()
        values.copy_(original)
        return has_changed

    for place in (*range(start, 9), *range(9, len(values), 1009), *range(-12, 0)):
        assert notices(lambda place=place: values[place, None].view(torch.int16)[0].bitwise_xor_(1))
    matrix = shards[1].view(128, 256)
    assert notices(matrix.neg_)
    assert all(notices(lambda rows=rows: matrix.copy_(matrix.roll(rows, 0))) for rows in range(1, 128))
    assert notices(lambda: values[start : start + 2**16].copy_(torch.cat([shards[1], shards[0]])))


def test_changes_are_carried_over_without_a_temporary_of_the_masters_size():
    master = torch.randn(2**21 + 5)
    working, expected = master.bfloat16(), master.clone()
    working[::1000] = expected[::1000] = 8.0
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        keep_changes(master, working)
    assert torch.equal(master, expected)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < master.nbytes / 8


class PartlyWide(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
        self.attention, self.head = nn.MultiheadAttention(4, 1), nn.Linear(4, 3)

    def forward(self, x):
        x = self.body(x)[None]
        x = self.attention(x, x, x)[0][0]
        with torch.autocast("cpu", enabled=False):
            return self.head(x.float())


@narrow
def test_fp32_sections_and_calls_from_callbacks(engine):
    x, outputs = points(16).tensors[0], []
    look = on(epoch_end=lambda runner: outputs.append(runner.model.eval()(x).detach()))
    engine = engine.replace(precision="bf16", narrow_weights=True)
    model = train(engine, classify, PartlyWide(), LOADER, callbacks=[look]).model
    assert_same(model, plain_loop(PartlyWide(), LOADER), 1e-2)
    torch.testing.assert_close(outputs[0], model.eval()(x), atol=2e-2, rtol=0)
