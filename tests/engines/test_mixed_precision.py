"""Master weights and loss scaling, with values worked out by hand."""

import pytest
import torch
from hand_worked import weights
from jobs import (
    each_family,
    everywhere,
    on,
    train,
)
from torch import nn
from torch.utils.data import DataLoader

import powertrain as pt


@everywhere
def test_an_overflow_lowers_the_loss_scale_on_all_processes(engine):
    """Only the last sample's gradient overflows: 2 x 2^16 x 1/2 is over fp16's 65504."""
    scales = []
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    runner = train(
        engine.replace(precision="fp16"),
        lambda runner, batch: (runner.model(torch.ones_like(batch)).float() * batch).mean(),
        model,
        DataLoader(torch.tensor([[0.0], [2.0]]), 2),
        num_epochs=4,
        on_nonfinite="raise",
        callbacks=[on(step_end=lambda runner: scales.append(runner.engine.loss_scale.value))],
    )
    skipped = sum(epoch["train"].get("skipped_steps", 0) for epoch in runner.experiment_metrics.values())
    assert scales == [2.0**15] * 4
    assert skipped == 1
    assert model.weight.item() == pytest.approx(0.7, abs=1e-3)


@everywhere
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_small_updates_survive_bf16(engine, dtype):
    model = weights(engine, 1.0).to(dtype)
    model.frozen = nn.Parameter(torch.ones(4, dtype=torch.bfloat16), requires_grad=False)
    train(engine.replace(precision="bf16"), lambda r, b: r.model().sum(), model, DataLoader(torch.ones(300), 3), 1e-4)
    assert model.w.item() == pytest.approx(0.99, abs=1e-5)
    assert (model.w.dtype, model.frozen.dtype) == (torch.float32, torch.bfloat16)


@each_family
def test_an_unfrozen_16_bit_layer_gets_fp32_updates(engine):
    model = nn.Linear(1, 1)
    model.weight = nn.Parameter(torch.ones(1, 1, dtype=torch.bfloat16), requires_grad=False)
    thaw = on(epoch_start=lambda runner: runner.model.weight.requires_grad_())
    job = (engine.replace(precision="bf16"), lambda r, b: r.model(b).float().mean(), model)
    if engine.name == "fsdp":
        model.bias = nn.Parameter(model.bias.detach().bfloat16(), requires_grad=False)
        with pytest.raises(pt.UnsupportedError, match="has been unfrozen"):
            train(*job, DataLoader(torch.ones(200, 1), 2), 1e-4, callbacks=[thaw])
    else:
        train(*job, DataLoader(torch.ones(200, 1), 2), 1e-4, callbacks=[thaw])
        assert model.weight.item() == pytest.approx(0.99, abs=1e-5)
