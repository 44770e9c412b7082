"""Tensor parallel under torch.compile, against plain loops."""

import pytest
import torch
from jobs import Classifier, assert_same, classify, in_full, mlp, on, plain_loop, points, train, warnings_heard
from torch import nn
from torch.utils.data import DataLoader
from transformer_jobs import build, plainly_trained, trained

import powertrain as pt

LOADER = DataLoader(points(), 8)
PAIR = {"0": "colwise", "2": "rowwise"}
PAIRS = {"*.0": "colwise", "*.2": "rowwise"}
APART = {"0": "colwise_gather_output", "2": "rowwise_split_input"}


def compiling(engine, backend="aot_eager", **arguments):
    torch.compiler.reset()
    return engine.replace(compile={"backend": backend, **arguments})


def pair(width, between, outputs=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, width), between, nn.Linear(width, outputs), nn.ELU(inplace=True))


def blocks():
    return nn.Sequential(pair(6, nn.Tanh(), outputs=4), pair(6, nn.Tanh(), outputs=4))


def fit(engine, model, plan, **settings):
    runner = type("Planned", (Classifier,), {"get_parallel_plan": lambda _: plan})(engine=engine)
    runner.train(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), loaders={"train": LOADER}, **settings)
    return model


@pytest.mark.engines("tp:2")
@pytest.mark.parametrize(("plan", "width"), [(PAIR, 6), pytest.param(APART, 7, marks=pytest.mark.full)])
def test_a_model_compiles_to_one_graph(engine, plan, width):
    model = fit(compiling(engine, fullgraph=True), pair(width, nn.ReLU(inplace=True)), plan)
    assert_same(model, plain_loop(pair(width, nn.ReLU(inplace=True)), LOADER))


@pytest.mark.engines(*in_full("tp:2"))
@pytest.mark.parametrize("arguments", [{"backend": "inductor"}, {"dynamic": True}])
def test_inductor_and_dynamic_shapes(engine, arguments):
    model = fit(compiling(engine, fullgraph=True, **arguments), pair(7, nn.Tanh()), APART, micro_batch_size=3)
    assert_same(model, plain_loop(pair(7, nn.Tanh()), LOADER))


@pytest.mark.engines(*in_full("tp:2"))
@pytest.mark.parametrize("width", [6, 7])
def test_all_ranks_draw_the_same_numbers_after_dropout_on_shards(engine, width):
    drawn = []
    note = on(batch_end=lambda runner: drawn.append(torch.rand((), device=runner.engine.device).item()))
    fit(compiling(engine), pair(width, nn.Dropout()), PAIR, callbacks=[note])
    first, second = engine.gather_from_all(drawn)
    assert first == second != []


@pytest.mark.engines(*in_full("tp:2"))
@pytest.mark.parametrize(("plan", "width", "count"), [(PAIR, 6, 1), (PAIR, 7, 0), (APART, 6, 0)])
def test_a_run_says_when_shards_get_the_same_dropout_mask(engine, plan, width, count):
    with warnings_heard() as heard:
        fit(compiling(engine, "eager"), pair(width, nn.Dropout()), plan, max_steps=1)
    assert engine.broadcast(sum("draws the same mask" in line for line in heard)) == count


@pytest.mark.once
@pytest.mark.engines(*in_full("tp:2"))
def test_gpt2_with_its_fused_layers_and_tied_embedding(engine):
    job = trained("gpt2", lambda: build("gpt2", n_layer=1), engine=compiling(engine))
    assert_same(job.model, plainly_trained("gpt2", build("gpt2", n_layer=1)))


@pytest.mark.engines(*in_full("tp:4:tp=2"))
@pytest.mark.parametrize("options", [{"tp": "2x2"}, {"shard": True, "activation_checkpointing": True}, {"pp": 2}])
def test_hybrids(engine, options):
    model = fit(compiling(engine.replace(**options)), blocks(), PAIRS, micro_batch_size=4)
    assert_same(model, plain_loop(blocks(), LOADER))


@pytest.mark.engines("tp:2")
def test_checkpointed_blocks_run_the_same_graph_again(engine):
    model = fit(compiling(engine.replace(activation_checkpointing=True), fullgraph=True), blocks(), PAIRS)
    assert_same(model, plain_loop(blocks(), LOADER))


@pytest.mark.engines(*in_full("tp:2"))
def test_a_callback_calls_the_model_on_shards_and_in_full(engine):
    x, outputs = LOADER.dataset[:8][0], []

    @torch.no_grad()
    def call(runner):
        outputs.append(runner.model(x.to(runner.engine.device)).cpu())
        with runner.engine.full_parameters():
            outputs.append(runner.model(x.to(runner.engine.device)).cpu())

    train(compiling(engine), classify, mlp(), LOADER, callbacks=[on(epoch_end=call)])
    torch.testing.assert_close(outputs, [plain_loop(mlp(), LOADER)(x).detach()] * 2)


class Penalised(nn.Sequential):
    def forward(self, x):
        return super().forward(x) * self[0].weight.square().sum()


@pytest.mark.engines(*in_full("tp:2"))
def test_a_shard_that_is_taken_for_the_full_weight_is_an_error(engine):
    with pytest.raises(pt.UnsupportedError, match=r"0\.weight is used outside its layer's call"):
        train(compiling(engine), classify, Penalised(*mlp()), LOADER)


@pytest.mark.engines("tp:2")
def test_second_derivatives_are_refused(engine):
    def slopes(runner, batch):
        x = batch[0].clone().requires_grad_()
        return torch.autograd.grad(runner.model(x).sum(), x, create_graph=True)[0].square().mean()

    with pytest.raises(pt.UnsupportedError, match=r"create_graph=True.*Unset compile"):
        train(compiling(engine, "eager"), slopes, mlp(), LOADER)
