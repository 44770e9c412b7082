"""FLOPs and MFU, against counts made by hand."""

from unittest import mock

import pytest
import torch
from jobs import also_in_full, assert_same, classify, each_family, mlp, on, points, train, warnings_heard
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain.compute.flops import peak_flops_of

LOADER = DataLoader(points(), 8)
OF_MLP = 2 * (2 * 4 * 7 + 3 * 7 * 3)  # the first layer's input needs no gradient


def steps_of(engine, handle, model, loader, throughput=None, **settings):
    steps = []
    callbacks = [throughput or pt.ThroughputCallback(), on(step_end=lambda runner: steps.append(runner.batch_metrics))]
    runner = train(engine, handle, model, loader, callbacks=callbacks + settings.pop("callbacks", []), **settings)
    return runner, steps


def flops_of(*arguments, **settings):
    return [step.get("flops_per_sample") for step in steps_of(*arguments, **settings)[1]]


@pytest.mark.portable
@also_in_full(each_family, "de", "ddp:2", "fsdp:2", "ds-zero2:2", "tp:2", "pp:2")
@pytest.mark.parametrize("micro_batch_size", [None, 2])
def test_every_engine_counts_the_same_and_learns_the_same(engine, micro_batch_size):
    def noisy():
        return nn.Sequential(*mlp(), nn.Dropout(0.5))

    throughput, settings = pt.ThroughputCallback(peak_flops=1e6), {"micro_batch_size": micro_batch_size}
    with warnings_heard() as heard:
        runner, steps = steps_of(engine, classify, noisy(), LOADER, throughput, **settings)
    assert_same(runner.model, train(engine, classify, noisy(), LOADER, **settings).model, 0)
    if engine.name == "fs-pp" or (engine.name == "dp" and engine.runtime.device_count > 1):
        assert "mfu" not in steps[-1] and any("threads of its own" in line for line in heard)
        return
    assert [step.get("flops_per_sample") for step in steps] == [None, OF_MLP, OF_MLP]
    assert steps[2]["flops_per_second"] * steps[2]["step_seconds"] == pytest.approx(6 * OF_MLP)
    epoch = runner.experiment_metrics[1]["train"]
    assert epoch["flops_per_second"] == pytest.approx(
        OF_MLP * epoch["samples_per_second"], rel=0.2 * (engine.world_size > 1) + 1e-9
    )
    assert epoch["mfu"] == pytest.approx(epoch["flops_per_second"] / 1e6 / engine.runtime.device_count)


@pytest.mark.engines("tp:2")
def test_a_layer_that_all_tensor_parallel_ranks_repeat_counts_once(engine):
    with mock.patch.object(pt.Runner, "get_parallel_plan", lambda _: {"0": "colwise", "2": "rowwise"}):
        assert flops_of(engine, classify, nn.Sequential(*mlp(), nn.Linear(3, 3)), LOADER)[1] == OF_MLP + 6 * 3 * 3


class Attention(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.projection, self.dropout = nn.Linear(8, 24), dropout

    def forward(self, x):
        q, k, v = self.projection(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout, is_causal=True)


def squared(runner, x):
    return runner.model(x).square().mean()


@pytest.mark.every_torch
@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "MATH"])
def test_attention_counts_the_same_on_each_kernel(kernel):
    with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, kernel)):
        counted = flops_of("cpu", squared, Attention(), [torch.randn(2, 5, 8)] * 2)
    assert counted[1] == 5 * 2 * 2 * 8 * 24 + 3 * 4 * 5 * 5 * 8


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_recomputation_does_not_count(is_reentrant):
    def handle(runner, batch):
        hidden = runner.model[0](batch[0])
        return F.cross_entropy(checkpoint(runner.model[1:], hidden, use_reentrant=is_reentrant), batch[1])

    assert flops_of("cpu", handle, mlp(), LOADER)[1] == OF_MLP


def test_a_compiled_model_is_counted_and_compiled_once():
    graphs = []
    torch.compiler.reset()
    engine = pt.get_engine("cpu", compile={"backend": lambda graph, _: graphs.append(graph) or graph.forward})
    assert flops_of(engine, classify, mlp(), LOADER)[1:] == [OF_MLP] * 2
    assert len(graphs) == 1


def test_the_count_follows_the_length_of_a_sequence_and_an_unfreezing():
    model = mlp()
    model[0].requires_grad_(False)
    thaw = on(step_end=lambda runner: runner.step == 3 and runner.model.requires_grad_(True))
    batches = [torch.randn(2, length, 4) for length in (3, 3, 6, 3, 3)]
    frozen = 2 * (4 * 7 + 2 * 7 * 3)
    assert flops_of("cpu", squared, model, batches, callbacks=[thaw])[1:] == [
        3 * frozen,
        6 * frozen,
        3 * frozen,
        3 * OF_MLP,
    ]


@pytest.mark.parametrize(("given", "self_check"), [(5, True), (None, False)])
def test_there_is_no_dry_run_with_a_given_count_or_without_the_self_check(given, self_check):
    throughput = pt.ThroughputCallback(flops_per_sample=given)
    with mock.patch("powertrain.runners.flop_count.measure_step", side_effect=AssertionError):
        assert flops_of("cpu", classify, mlp(), LOADER, throughput, self_check=self_check) == [given] * 3


@pytest.mark.parametrize("peak", [None, 1e9])
def test_what_cannot_be_counted_is_left_out_and_named_if_mfu_was_due(peak):
    with warnings_heard() as heard:
        steps = steps_of(
            "cpu",
            lambda r, x: r.model(x)[0].mean(),
            nn.LSTM(4, 4),
            [torch.randn(2, 3, 4)] * 2,
            pt.ThroughputCallback(peak_flops=peak),
        )[1]
    assert not {"flops_per_second", "mfu"} & steps[1].keys()
    assert [("mkldnn_rnn_layer" in line and "flops_per_sample" in line) for line in heard] == [True] * bool(peak)


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA A10G", None),
        ("NVIDIA L40", None),
    ],
)
def test_the_peak_of_a_known_gpu(name, teraflops):
    with mock.patch("torch.cuda.get_device_name", return_value=name):
        assert peak_flops_of(torch.device("cuda")) == (teraflops and teraflops * 1e12)


def test_an_optimizer_that_steps_within_backward_makes_no_extra_update():
    def run(*callbacks):
        def update(parameter):
            parameter.data.add_(parameter.grad, alpha=-0.1)
            parameter.grad = None

        model = mlp()
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(update)
        return train("cpu", classify, model, LOADER, callbacks=list(callbacks)).model

    assert_same(run(pt.ThroughputCallback()), run(), 0)


def test_gradients_that_manual_steps_accumulate_outlast_the_count():
    def accumulate(runner, batch):
        loss = runner.batch_metrics["loss"] = classify(runner, batch)
        if runner.is_train_loader:
            runner.engine.backward(loss)
            if runner.step == 2:
                runner.optimizer.step()

    loaders = {"train": LOADER, "valid": LOADER}
    counted, steps = steps_of("cpu", accumulate, mlp(), loaders, valid_every_steps=1)
    assert steps[1]["flops_per_sample"] == OF_MLP
    assert_same(counted.model, train("cpu", accumulate, mlp(), loaders).model, 0)


@pytest.mark.portable
@pytest.mark.engines("de")
def test_an_overflow_in_fp16_does_not_cost_the_count(engine):
    assert flops_of(engine.replace(precision="fp16", initial_loss_scale=2.0**40), classify, mlp(), LOADER)[1] == OF_MLP
