"""Tensor and pipeline parallel, and their hybrids, against plain loops."""

import itertools
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import Classifier, assert_same, classify, in_full, mlp, on, plain_loop, points, train, warnings_heard
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torch.utils.data import DataLoader
from transformer_jobs import Job, build, loader, plainly_trained, trained

import powertrain as pt
from powertrain.backends.mesh.tensor_parallel.plans import find_plan
from powertrain.compute.placeholders import unguarded
from powertrain.sharding.pipeline_stages import even_runs
from powertrain.strategy.shards import all_gather_shards

ON_FOUR = in_full("tp:4:tp=2")
HYBRIDS = [*ON_FOUR, *in_full("tp:4:tp=2:shard=true", "pp:4:pp=2", "pp:4:pp=2:shard=true", "tp:4:tp=2:pp=2")]
LOADER = DataLoader(points(), 8)


def assert_like_a_plain_loop(kind, engine, **settings):
    job, expected = trained(kind, engine=engine, micro_batch_size=2, **settings), plainly_trained(kind)
    assert_same(job.model, expected)
    with torch.no_grad():
        output = expected(**next(iter(loader(kind, 5))))
    assert job.experiment_metrics[2]["valid"]["loss"] == pytest.approx(output.loss.item(), abs=1e-5)
    torch.testing.assert_close(job.predict_loader(loader(kind, 5)), [output.logits], atol=1e-5, rtol=0)


@pytest.mark.once
@pytest.mark.engines("tp:2", "pp:2", *in_full("pp:3"))
@pytest.mark.parametrize("kind", ["gpt2", "bert", "albert", "vit", "llama"])
def test_hugging_faces_models_need_no_plan(engine, kind):
    assert_like_a_plain_loop(kind, engine)


@pytest.mark.engines(*HYBRIDS)
@pytest.mark.parametrize("lazy_init", [False, True])
def test_gpt2_on_a_hybrid(engine, lazy_init):
    assert_like_a_plain_loop("gpt2", engine.replace(lazy_init=lazy_init))


@pytest.mark.engines(*ON_FOUR)
@pytest.mark.parametrize("kind", ["vit", "gpt2"])
def test_each_large_weight_is_sharded_both_ways_on_a_grid(engine, kind):
    shapes = {}

    def look(runner):
        with unguarded():
            shapes.update({name: parameter.shape for name, parameter in runner.model.named_parameters()})

    job = trained(kind, engine=engine.replace(tp="2x2"), callbacks=[on(step_end=look)])
    assert_same(job.model, plainly_trained(kind))
    large = {name: p.shape for name, p in job.model.named_parameters() if re.search(r"\.\d\.", name) and p.ndim == 2}
    assert len(large) >= 16
    assert {name: shapes[name] for name in large} == {name: (a // 2, b // 2) for name, (a, b) in large.items()}


@pytest.mark.once
@pytest.mark.engines("tp:2", "pp:2", *HYBRIDS)
def test_local_shards_add_up_to_the_full_state(engine):
    counts = {}

    def check(runner):
        state, world = runner.engine.export_state(), runner.engine.context.world
        moments = [value for own in state["optimizers"].values() for value in own["state"].values()]
        for value in [*state["model"].values(), *(moment["exp_avg"] for moment in moments)]:
            assert torch.equal(all_gather_shards(value.shards(), value.shape, value.dtype, world), value.fetch().cpu())
        counts["qkv"] = len(state["model"]["transformer.h.0.attn.c_attn.weight"].shards())

    engine = engine.replace(tp="2x2") if engine.layout() == "tp 2 x dp 2" else engine
    job = trained("gpt2", lambda: build("gpt2", n_layer=1), engine=engine, max_steps=1, callbacks=[on(step_end=check)])
    assert max(job.engine.gather_from_all(counts["qkv"])) == (3 if engine.name == "tp" else 1)


class SavesCopies(nn.Sequential):
    def state_dict(self, *args, **kwargs):
        state = super().state_dict(*args, **kwargs)
        return {name: value.clone() if "running" in name else value for name, value in state.items()}


@pytest.mark.once
@pytest.mark.engines("pp:2")
def test_a_copy_of_another_stages_buffer_is_up_to_date(engine):
    seen = {}
    look = on(step_end=lambda runner: seen.update(runner.engine.whole_weights()))
    model = SavesCopies(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Linear(8, 3))
    train(engine.replace(balance=[3, 1]), classify, model, LOADER, micro_batch_size=4, callbacks=[look])
    assert_same(seen, model, 0)


@pytest.mark.engines(*ON_FOUR)
def test_a_checkpoint_goes_from_one_hybrid_to_another(engine, folder):
    meshes = [{"tp": 2, "pp": 2}, {"tp": 2, "shard": True, "lazy_init": True}, {"tp": 1, "pp": 2, "shard": True}]
    for steps, options in zip((2, 4, 6), meshes):
        settings = {"micro_batch_size": 2, "logdir": folder, "resume": "auto", "max_steps": steps}
        job = trained("gpt2", engine=engine.replace(**options), **settings)
    assert_same(pt.load_weights(folder / "checkpoints/last"), plainly_trained("gpt2"))
    assert job.model.lm_head.weight is job.model.transformer.wte.weight


@pytest.mark.once
@pytest.mark.engines("tp:2", *ON_FOUR)
def test_with_dropout_replicated_weights_stay_equal_and_heads_get_masks_of_their_own(engine):
    seen = {}

    def look(runner):
        seen["whole"] = torch.cat([p.detach().flatten() for n, p in runner.model.named_parameters() if ".ln_" in n])

    def make():
        model = build("gpt2", dropout=0.3)
        block = model.transformer.h[-1]
        block.mlp.act.register_forward_hook(lambda m, *_: seen.update(inner=torch.rand(3)) if m.training else None)
        block.register_forward_hook(lambda m, _, output: seen.update(outer=output.detach()) if m.training else None)
        return model

    job = trained("gpt2", make, engine=engine, callbacks=[on(step_end=look)])
    first, second = job.engine.gather_from_all(seen)[:2]
    assert torch.equal(first["whole"], second["whole"])
    assert torch.equal(first["outer"], second["outer"])
    assert not torch.equal(first["inner"], second["inner"])


@pytest.mark.once
@pytest.mark.engines("pp:2", *in_full("pp:3"))
def test_a_pipelines_dropout_is_that_of_one_device(engine):
    on_stages, alone = (
        trained("gpt2", lambda: build("gpt2", dropout=0.2), engine=one, micro_batch_size=2)
        for one in (engine, pt.get_engine("cpu"))
    )
    assert_same(on_stages.model, alone.model)


@pytest.mark.engines("pp:2", *in_full("pp:3"))
def test_one_forward_then_one_backward_and_only_what_is_needed(engine):
    torch.manual_seed(0)
    model, order, sent = nn.Sequential(*(nn.Linear(4, 4) for _ in range(6))), [], []
    expected = plain_loop(nn.Sequential(*(nn.Linear(4, 4) for _ in range(6))), [])
    expected.load_state_dict(model.state_dict())

    def note(layer, inputs, output):
        order.append("F")
        output.register_hook(lambda _: order.append("B"))

    def watch(runner):
        order.clear(), sent.clear()
        channel = runner.engine.strategy.pipeline.stage.activations
        channel.send = lambda stage, note, tensors: (
            sent.append(len(tensors)) or type(channel).send(channel, stage, note, tensors)
        )

    stages, stage = engine.world_size, engine.world_size - 1 - engine.rank
    model[stage * 6 // stages].register_forward_hook(note)
    batches = DataLoader(points(12), 12)
    train(engine, classify, model, batches, num_epochs=2, micro_batch_size=2, callbacks=[on(epoch_start=watch)])
    ahead = stages - 1 - stage
    assert "".join(order) == "F" * ahead + "FB" * (6 - ahead) + "B" * ahead
    assert sent == ([1] * 6 if ahead else [])  # one message, with one tensor, however many stages follow
    assert_same(model, plain_loop(expected, [*batches] * 2))


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(6))
        self.gain = nn.Parameter(torch.ones(4))

    def forward(self, x):
        early = hidden = self.layers[0](x * self.gain).relu_()
        for layer in self.layers[1:]:
            hidden = layer(hidden).tanh() * self.gain
        return hidden + early


@pytest.mark.engines("pp:2", *in_full("pp:3", "pp:4:pp=2:shard=true"))
def test_skip_connections_and_weights_between_the_layers(engine):
    runner = train(engine, classify, Skipping(), LOADER, micro_batch_size=2)
    assert runner.engine.strategy.pipeline.trace.why_no_overlap is None
    assert_same(runner.model, plain_loop(Skipping(), LOADER))


@pytest.mark.engines("pp:2")
@pytest.mark.parametrize("schedule", ["sequential", "turns"])
def test_on_the_sequential_schedule_every_stage_runs_all_of_handle_batch(engine, schedule):
    ends = []
    note = on(batch_end=lambda runner: ends.append(runner.step))
    runner = train(engine.replace(schedule=schedule), classify, mlp(), LOADER, micro_batch_size=2, callbacks=[note])
    assert len(ends) == len(LOADER.dataset) // 2
    assert_same(runner.model, plain_loop(mlp(), LOADER))


class Encoder(nn.Linear):
    penalty = 0.0

    def forward(self, x):
        self.penalty = super().forward(x).square().mean()
        return torch.distributions.Normal(super().forward(x), 1.0)


class Variational(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.decoder = Encoder(4, 5), nn.Linear(5, 3)

    def forward(self, x):
        return self.decoder(self.encoder(x).mean)


@pytest.mark.engines("pp:2")
def test_a_layers_objects_attributes_and_oddly_shaped_state_cross_the_stages(engine):
    def loss(model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1]) + model.encoder.penalty

    model, expected = Variational(), Variational()
    ours, theirs = (torch.optim.Adafactor(one.parameters()) for one in (model, expected))
    train(engine, lambda runner, batch: loss(model, batch), model, LOADER, optimizer=ours, micro_batch_size=2)
    assert_same(model, plain_loop(expected, LOADER, loss, theirs))
    torch.testing.assert_close(ours.state[model.encoder.weight], theirs.state[expected.encoder.weight])


@pytest.mark.once
@pytest.mark.engines("tp:2", "pp:2")
def test_outputs_that_would_be_partial_are_refused(engine):
    flag = "output_attentions" if engine.name == "tp" else "output_hidden_states"
    with pytest.raises(pt.UnsupportedError, match=flag):
        train(engine.replace(), lambda r, batch: r.model(**batch, **{flag: True}).loss, build("bert"), loader("bert"))


@pytest.mark.once
@pytest.mark.engines("tp:2", "pp:2")
def test_generation_in_a_callback(engine):
    prompt, texts = torch.tensor([[1, 2, 3]]), []

    def write(model):
        return model.generate(prompt, attention_mask=prompt * 0 + 1, max_new_tokens=4, do_sample=False, pad_token_id=0)

    trained("gpt2", engine=engine, callbacks=[on(experiment_end=lambda runner: texts.append(write(runner.model)))])
    assert torch.equal(texts[0], write(plainly_trained("gpt2")))


@pytest.mark.engines("tp:2")
@pytest.mark.parametrize(
    "plan",
    [{"0": "colwise", "2": "rowwise"}, {"0": ColwiseParallel(), "2": RowwiseParallel()}, {"*": "rowwise_split_input"}],
)
def test_a_plan_of_the_users(engine, plan):
    def build():
        torch.manual_seed(0)
        return mlp() if "0" in plan else nn.Sequential(nn.Linear(4, 7), nn.Linear(7, 3))

    runner = type("Planned", (Classifier,), {"get_parallel_plan": lambda _: plan})(engine=engine)
    runner.train(
        model=(model := build()), optimizer=torch.optim.SGD(model.parameters(), 0.1), loaders={"train": LOADER}
    )
    assert_same(model, plain_loop(build(), LOADER))


@pytest.mark.engines("tp:2")
def test_a_shard_that_is_taken_for_the_full_weight_is_an_error(engine):
    def penalised(runner, batch):
        return classify(runner, batch) + (runner.model[0].weight.square().sum() if runner.step == 1 else 0)

    with pytest.raises(pt.UnsupportedError, match=r"0\.weight is used outside its layer's call"):
        train(engine.replace(), penalised, mlp(), LOADER)


@pytest.mark.engines("tp:2")
def test_a_plan_that_gives_the_ranks_different_gradients_is_an_error(engine):
    class Wrong(Classifier):
        def get_model(self):
            return nn.Sequential(nn.Linear(4, 8), nn.PReLU(), nn.Linear(8, 3))

        def get_parallel_plan(self):
            return {"0": "colwise", "2": "rowwise"}

    with pytest.raises(pt.ConfigError, match=r"1\.weight is replicated on all tensor-parallel ranks"):
        Wrong(engine=engine.replace()).run()


@pytest.mark.parametrize(
    ("plan", "words"),
    [
        ({}, "shards nothing"),
        ({"layers.*.fc": "colwise"}, "which is no layer"),
        ({"1": "colwise"}, "shards 1, a Tanh"),
        ({"0": "columnwise"}, "Did you mean 'colwise'"),
    ],
)
def test_a_plan_that_cannot_work(plan, words):
    with pytest.raises(pt.PowertrainError, match=words):
        find_plan(mlp(), plan, 2)


@pytest.mark.once
@pytest.mark.parametrize(
    ("kind", "count", "could"), [("gpt2", 3, "1, 2, 4"), ("bert", 8, "1, 2, 4"), ("llama", 4, "1, 2")]
)
def test_heads_that_do_not_divide(kind, count, could):
    with pytest.raises(pt.UnsupportedError, match=f"attention heads.* could be {could}\\.$"):
        find_plan(build(kind), None, count)
    assert find_plan(build(kind), None, 2)[1] is None


@pytest.mark.parametrize(
    ("name", "options", "layout"),
    [
        ("tp", {"nproc": 4}, "tp 4"),
        ("tp", {"tp": "2x2"}, "tp 2x2"),
        ("tp", {"nproc": 8, "tp": 2, "shard": True}, "tp 2 x fsdp 4"),
        ("pp", {"nproc": 8, "tp": 2}, "tp 2 x pp 4"),
        ("pp", {"nproc": 6, "balance": [1, 1, 2]}, "pp 3 x dp 2"),
    ],
)
def test_the_processes_that_are_left_go_to_data_parallel(name, options, layout):
    assert pt.get_engine(name, device="cpu", **options).replace().layout() == layout


@pytest.mark.parametrize(
    ("options", "words"), [({"nproc": 3, "tp": 2}, "need 2 processes"), ({"tp": "2x"}, "such as 2x2")]
)
def test_a_mesh_that_cannot_be(options, words):
    with pytest.raises(pt.ConfigError, match=words):
        pt.get_engine("tp", device="cpu", **options)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.integers(1, 50), min_size=1, max_size=8), st.integers(1, 4))
def test_stages_are_as_even_as_can_be(costs, count):
    def largest(ends):
        return max(sum(costs[start:end]) for start, end in itertools.pairwise([0, *ends]))

    runs = even_runs(costs, count := min(count, len(costs)))
    assert (len(runs), sum(runs), min(runs) > 0) == (count, len(costs), True)
    best = min(largest([*cuts, len(costs)]) for cuts in itertools.combinations(range(1, len(costs)), count - 1))
    assert largest(list(itertools.accumulate(runs))) == best


@pytest.mark.full
def test_from_a_launcher_the_plain_model_comes_back():
    job = Job("gpt2", engine=pt.get_engine("pp", tp=2, pp=2, device="cpu", lazy_init=True), micro_batch_size=2)
    job.run()
    assert_same(job.model, plainly_trained("gpt2"))


@pytest.mark.engines("tp:2", "cp:2")
@pytest.mark.parametrize(("place", "count"), [("attn_pdrop", 1), ("embd_pdrop", 0)])
def test_a_run_says_once_if_its_dropout_differs_from_one_devices(engine, place, count):
    def make():
        model = build("gpt2", n_layer=1)
        model.config.update({place: 0.3})
        return type(model)(model.config)

    with warnings_heard() as heard:
        job = trained("gpt2", make, engine=engine)
    assert engine.broadcast(sum("differs from one device's" in line for line in heard)) == count
    weights = job.model.state_dict(), trained("gpt2", make, engine="cpu").model.state_dict()
    is_same = all(torch.allclose(weights[0][name].cpu(), value, atol=1e-5) for name, value in weights[1].items())
    assert is_same == (count == 0)
