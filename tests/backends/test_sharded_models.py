"""Models, losses and optimizers that reach past a layer's call, on fsdp, tp and pp, against plain loops."""

import pytest
import torch
from jobs import assert_same, classify, in_full, on, plain_loop, points, train
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import powertrain as pt

LOADER = DataLoader(points(16), 8)
pipelines = pytest.mark.engines("pp:2", *in_full("pp:3", "pp:4:pp=2:shard=true", "tp:4:tp=2:pp=2"))
COLLECTED = []


def mlp():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 3))


def fit(engine, model, loss, **settings):
    return train(engine.replace(), lambda runner, batch: loss(runner.model, batch), model, LOADER, **settings).model


def with_slopes(model, batch):
    x = batch[0].clone().requires_grad_()
    (slopes,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return slopes.square().mean() + F.cross_entropy(model(batch[0]), batch[1])


@pytest.mark.engines("fsdp:2", "tp:2", "fs-pp", *in_full("fsdp:3", "tp:4:tp=2:shard=true"))
@pytest.mark.parametrize("micro_batch_size", [None, 3])
def test_a_loss_with_gradients_by_the_input(engine, micro_batch_size):
    model = fit(engine, mlp(), with_slopes, micro_batch_size=micro_batch_size)
    assert_same(model, plain_loop(mlp(), LOADER, with_slopes))


@pytest.mark.engines("pp:2")
def test_a_pipeline_refuses_gradients_by_the_input(engine):
    with pytest.raises(pt.UnsupportedError, match=r"torch\.autograd\.grad.*--engine=fsdp"):
        fit(engine, mlp(), with_slopes)


@pytest.mark.engines("fsdp:2", "tp:2", "pp:2")
def test_torch_func_is_refused(engine):
    with pytest.raises(pt.UnsupportedError, match=r"torch\.func.*--engine=ddp"):
        fit(engine, mlp(), lambda model, batch: torch.func.vmap(torch.func.jacrev(model))(batch[0]).mean())


class Block(nn.Module):
    """It leaves a penalty for the loss, in one of the ways that models do."""

    def __init__(self, way, shared):
        super().__init__()
        self.way, self.shared = way, shared
        self.router, self.activation = nn.Linear(4, 4), nn.ReLU(inplace=way == "changed in place")

    def forward(self, x, given):
        hidden = self.activation(self.router(x))
        penalty = hidden.square().mean(1)
        if self.way == "attribute":
            self.penalties = [penalty]
        elif self.way != "hook" and self.way != "changed in place":
            {"shared list": self.shared, "argument": given, "global": COLLECTED}[self.way].append(penalty)
        return x + hidden


class Penalised(nn.Module):
    def __init__(self, way):
        super().__init__()
        torch.manual_seed(0)
        self.way, self.shared = way, []
        self.blocks = nn.ModuleList(Block(way, self.shared) for _ in range(4))
        for block in self.blocks if way in ("hook", "changed in place") else ():
            block.router.register_forward_hook(lambda module, args, output: COLLECTED.append(output))

    def forward(self, x):
        given = []
        self.shared.clear(), COLLECTED.clear()
        for block in self.blocks:
            x = block(x, given)
        kept = [penalty for block in self.blocks for penalty in getattr(block, "penalties", ())]
        return x, sum(value.square().mean() for value in (*kept, *given, *self.shared, *COLLECTED))


def penalised(model, batch):
    logits, penalty = model(batch[0])
    return F.cross_entropy(logits, batch[1]) + penalty


@pipelines
@pytest.mark.parametrize("way", ["hook", "changed in place", "attribute", "shared list", "argument"])
def test_what_is_collected_from_another_stages_layers_counts(engine, way):
    model = fit(engine, Penalised(way), penalised, micro_batch_size=2)
    assert_same(model, plain_loop(Penalised(way), LOADER, penalised))


@pipelines
def test_what_cannot_be_followed_is_refused_before_the_first_update(engine):
    updates = []
    with pytest.raises(pt.UnsupportedError, match=r"from within a Block to the loss"):
        fit(engine, Penalised("global"), penalised, micro_batch_size=2, callbacks=[on(step_end=updates.append)])
    assert not updates


@pytest.mark.once
@pytest.mark.engines("pp:2")
def test_mixtrals_auxiliary_loss(engine):
    import transformers

    def build():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
        routing = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 1.0}
        config = transformers.MixtralConfig(
            vocab_size=16, num_hidden_layers=4, initializer_range=0.2, **sizes, **routing
        )
        return transformers.MixtralForCausalLM(config)

    def language(runner, ids):
        return runner.model(input_ids=ids, labels=ids).loss

    batches = DataLoader(torch.randint(16, (8, 6), generator=torch.Generator().manual_seed(0)), 4)
    ours, alone = (
        train(one, language, build(), batches, micro_batch_size=2, self_check=False).model
        for one in (engine.replace(), pt.get_engine("cpu"))
    )
    assert_same(ours, alone)


class Positioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions, self.body = nn.Embedding(1, 4), mlp()
        nn.init.constant_(self.positions.weight, 0.5)

    def forward(self, x):
        return self.body(x + self.positions.weight[:1])


@pytest.mark.engines("pp:2")
def test_a_weight_may_be_used_between_the_layers_where_only_its_own_stage_needs_that(engine):
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1]) + model.body[4].weight.square().sum()

    assert_same(fit(engine, Positioned(), loss, micro_batch_size=2), plain_loop(Positioned(), LOADER, loss))


@pytest.mark.engines("pp:2")
def test_a_loss_that_needs_another_stages_weight_is_an_error(engine):
    with pytest.raises(pt.UnsupportedError, match=r"0\.weight lies on another stage.*full_parameters"):
        fit(engine, mlp(), lambda model, batch: model(batch[0]).mean() + model[0].weight.square().sum())


@pytest.mark.engines("pp:2")
def test_another_stages_running_statistics_are_up_to_date_in_an_event(engine):
    def seen_on(one):
        model, seen = nn.Sequential(nn.BatchNorm1d(4), *mlp()), []
        look = on(step_end=lambda runner: seen.append(model[0].running_mean.tolist()))
        train(one, classify, model, LOADER, callbacks=[look])
        return seen

    torch.testing.assert_close(seen_on(engine.replace()), seen_on(pt.get_engine("cpu")))


class Lookahead(torch.optim.Optimizer):
    """It shares its groups with the optimizer that it wraps, and keeps slow weights in its own state or in a list."""

    def __init__(self, inner, in_list=False):
        super().__init__(inner.param_groups, {})
        self.inner, self.param_groups = inner, inner.param_groups
        self.slow = [weight.detach().clone() for weight in self.param_groups[0]["params"] if in_list]

    @torch.no_grad()
    def step(self, closure=None):
        self.inner.step()
        for weight in self.param_groups[0]["params"]:
            if weight.grad is not None:
                weight.copy_(self.state[weight].setdefault("slow", weight.clone()).lerp_(weight, 0.5))


@pytest.mark.engines("fsdp:2", "tp:2", "pp:2")
def test_an_optimizer_that_wraps_another(engine):
    def wrapped(model, **options):
        return Lookahead(torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), **options)

    model, expected = mlp(), mlp()
    ours, theirs = wrapped(model), wrapped(expected)
    for _ in range(2):
        train(engine.replace(), classify, model, LOADER, optimizer=ours)
        assert_same(model, plain_loop(expected, LOADER, optimizer=theirs))
    with pytest.raises(pt.UnsupportedError, match=r"in `slow`.*--engine=ddp"):
        train(engine.replace(), classify, model, LOADER, optimizer=wrapped(model, in_list=True))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.head = nn.LSTM(4, 6), nn.Linear(6, 3)

    def forward(self, x):
        self.lstm.flatten_parameters()
        return self.head(self.lstm(x[None])[0][0])


@pytest.mark.engines("fsdp:2", "pp:2")
def test_an_lstm_can_be_called_after_the_run(engine):
    loaders, x = {"train": LOADER, "valid": LOADER}, torch.ones(2, 4)
    model = train(engine.replace(), classify, Recurrent(), loaders).model
    torch.testing.assert_close(model(x), plain_loop(Recurrent(), LOADER)(x))
