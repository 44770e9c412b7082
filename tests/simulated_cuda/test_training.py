"""Plain torch on one simulated device gives the CPU's results."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn import functional as F

from simulated_cuda import host_waits, is_active

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not is_active(), reason="tests the simulation")]

KIND = torch.accelerator.current_accelerator().type if is_active() else "cpu"
STEPS = 5


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))


def train(model, device, rows=slice(None), dtype=None, **adam_options):
    source = torch.Generator().manual_seed(1)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, **adam_options)
    scaler = torch.amp.GradScaler(device, 1024, enabled=dtype == torch.float16)
    for _ in range(STEPS):
        batch = torch.randn(8, 16, generator=source), torch.randint(4, (8,), generator=source)
        x, y = (part[rows].pin_memory().to(device, non_blocking=True) for part in batch)
        with torch.autocast(device, dtype, enabled=dtype is not None):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return model


def assert_as_on_the_cpu(trained, tolerance=1e-6):
    wholes = [p.to(KIND).full_tensor() if isinstance(p, DTensor) else p for p in trained.parameters()]
    expected = list(train(mlp(), "cpu").parameters())
    torch.testing.assert_close(wholes, expected, atol=tolerance, rtol=0, check_device=False)


@pytest.mark.parametrize(
    ("options", "tolerance", "waits"),
    [
        ({}, 0, 0),
        ({"fused": True}, 1e-6, 0),
        ({"dtype": torch.float16}, 1e-3, STEPS),  # GradScaler asks whether to step
        ({"dtype": torch.bfloat16}, 1e-2, 0),
    ],
    ids=["fp32", "fused", "fp16", "bf16"],
)
def test_training(options, tolerance, waits):
    model = mlp().to(KIND)
    before = host_waits()
    train(model, KIND, **options)
    assert host_waits() - before == waits
    assert_as_on_the_cpu(model, tolerance)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(dtype):
    x = torch.ones(2, 2, device=KIND)
    with torch.autocast(KIND, dtype):
        narrow = F.linear(x, x)
        in_16_bits = [narrow, x @ x, x[None].bmm(x[None]), F.conv1d(x, x[..., None]), narrow.relu()]
        in_fp32 = [narrow.softmax(0), narrow.log_softmax(0), F.mse_loss(narrow, narrow), x.relu()]
        assert (x.double() @ x.double()).dtype == torch.float64
    assert {result.dtype for result in in_16_bits} == {dtype}
    assert {result.dtype for result in in_fp32} == {torch.float32}


LAYERS = {  # each reaches a kernel that the simulation has written or registered by name
    "convolution": (lambda: nn.Conv1d(3, 2, 2), torch.randn),
    "batch norm": (lambda: nn.BatchNorm1d(3), torch.randn),
    "group norm": (lambda: nn.GroupNorm(1, 3), torch.randn),
    "layer norm": (lambda: nn.LayerNorm(4), torch.randn),
    "LSTM": (lambda: nn.LSTM(4, 5), torch.randn),
    "GRU": (lambda: nn.GRU(4, 5), torch.randn),
    "attention": (lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0), torch.randn),
    "sparse embedding": (lambda: nn.Embedding(7, 2, sparse=True), lambda shape: torch.randint(7, shape)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layers_output_and_gradients(name):
    def run(layer, x):
        output = layer(x)
        output = output[0] if isinstance(output, tuple) else output
        output.sin().sum().backward()
        return [output, *(parameter.grad.to_dense() for parameter in layer.parameters())]

    torch.manual_seed(0)
    build, draw = LAYERS[name]
    layer, x = build(), draw((2, 3, 4))
    actual = run(copy.deepcopy(layer).to(KIND), x.to(KIND))
    torch.testing.assert_close(actual, run(layer, x), check_device=False)


@pytest.mark.parametrize("loss", [F.mse_loss, F.smooth_l1_loss, F.huber_loss, F.l1_loss, F.binary_cross_entropy])
def test_a_loss_has_the_cpus_value_and_no_warning(loss, recwarn):
    x, y = torch.rand(2, 3, 4)
    assert loss(x.to(KIND), y.to(KIND)).item() == loss(x, y).item()
    assert not recwarn.list


def test_backward_has_the_thread_count_of_forward():
    """Or an exact run's bits would depend on what the process has run before it."""
    seen, before = [], torch.get_num_threads()
    try:
        for count in (2, 1):
            torch.set_num_threads(count)
            x = torch.ones(2, device=KIND, requires_grad=True)
            x.register_hook(lambda _: seen.append(torch.get_num_threads()))
            x.exp().sum().backward()
    finally:
        torch.set_num_threads(before)
    assert seen == [2, 1]
