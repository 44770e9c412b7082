"""GradientNormCallback, against a plain loop's norms."""

import math

import pytest
import torch
from callback_jobs import LOADER
from jobs import assert_same, classify, each_family, in_full, mlp, on, plain_loop, train
from torch import nn

import powertrain as pt

pytestmark = pytest.mark.portable


def plain_norms(clip):
    model, norms = mlp(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def measure_and_clip(*_):
        norms.append({f"grad_norm/{name}": p.grad.norm().item() for name, p in model.named_parameters()})
        nn.utils.clip_grad_norm_(model.parameters(), clip or math.inf)

    optimizer.register_step_pre_hook(measure_and_clip)
    return plain_loop(model, LOADER, optimizer=optimizer), norms


def logged_norms(engine, callback, handle=classify, **settings):
    logged = []
    note = on(step_end=lambda r: logged.append({k: v for k, v in r.batch_metrics.items() if "grad_norm/" in k}))
    return train(engine, handle, mlp(), LOADER, callbacks=[note, callback], **settings).model, logged


@pytest.mark.engines(*each_family.args, *in_full("ds-ddp:2", "ds-zero2:3"))
@pytest.mark.parametrize(("clip", "micro_batch_size"), [(None, None), (0.2, 3)])
def test_gradient_norms_are_those_before_clipping(engine, clip, micro_batch_size):
    callback = pt.GradientNormCallback(every_steps=1)
    model, logged = logged_norms(engine, callback, grad_clip_norm=clip, micro_batch_size=micro_batch_size)
    expected, norms = plain_norms(clip)
    assert logged == [pytest.approx(step, abs=1e-5) for step in norms]
    assert_same(model, expected)


@pytest.mark.engines("de", "ddp:2", "fsdp:2", "ds-zero2:2", *in_full("ds-zero3:2", "colossal-zero2:2"))
def test_gradient_norms_are_free_of_the_loss_scale(engine):
    options = {"narrow_weights": True} if "colossal" in engine.name else {}  # DeepSpeed has no fp16 weights on a CPU
    engine = engine.replace(precision="fp16", initial_loss_scale=128, **options)
    _, logged = logged_norms(engine, pt.GradientNormCallback(every_steps=1), grad_clip_norm=0.2)
    assert logged == [pytest.approx(step, abs=2e-3) for step in plain_norms(0.2)[1]]  # as the conformance suite's fp16


@pytest.mark.engines("de", "ddp:2")
def test_gradient_norms_by_layer_in_a_manual_step(engine):
    def handle(runner, batch):
        runner.optimizer.zero_grad()
        runner.engine.backward(classify(runner, batch))
        runner.optimizer.step()

    _, logged = logged_norms(engine, pt.GradientNormCallback(every_steps=2, depth=1), handle)
    norms = plain_norms(None)[1][1]
    layers = {f"grad_norm/{n}": math.hypot(norms[f"grad_norm/{n}.weight"], norms[f"grad_norm/{n}.bias"]) for n in "02"}
    assert logged == [{}, pytest.approx(layers, abs=1e-5), {}]
