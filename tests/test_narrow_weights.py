"""The libraries' own 16-bit modes, which a GPU gets without asking."""

import contextlib
from unittest import mock

import pytest
import torch
from jobs import assert_same, classify, in_full, on, plain_loop, points, train
from torch import nn
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain.conformance import check_engine
from powertrain.conformance.cases import CASES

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
    return mock.patch.object(type(engine._import_library().get_accelerator()), "is_fp16_supported", lambda _: True)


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
