"""The libraries that shard the weights too: ZeRO 3 and FairScale's FSDP."""

import pytest
import torch
from jobs import GATHERING, Scripted, assert_same, classify, mlp, on, plain_loop, points, train
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from zero3_jobs import deep, fraction_of_weights

import powertrain as pt

LOADER = DataLoader(points(16), 8)
gathering = pytest.mark.engines(*GATHERING)
pytestmark = pytest.mark.library


@gathering
def test_a_rank_holds_only_its_shards_of_the_weights(engine):
    between_steps, after_forward, gathered = [], [], []

    def handle(runner, batch):
        loss = classify(runner, batch)
        after_forward.append(sum(not alive.expired() and storage_of(alive).nbytes() > 0 for alive in gathered))
        gathered.clear()
        return loss

    def storage_of(alive):
        return torch.UntypedStorage._new_with_weak_ptr(alive.cdata)

    model = deep()
    for layer in model:
        layer.register_forward_hook(lambda layer, *_: gathered.append(StorageWeakRef(layer.weight.untyped_storage())))
    measure = on(step_end=lambda runner: between_steps.append(fraction_of_weights(runner)))
    runner = train(engine, handle, model, LOADER, callbacks=[measure], num_epochs=2)
    assert between_steps == pytest.approx([1 / engine.world_size] * 4, abs=0.02)
    assert max(after_forward) <= 2  # of 13 layers, though backward has yet to use them all
    evaluated = []
    runner = Scripted(lambda r, b: classify(r, b), engine=engine)
    runner.get_model, runner.get_callbacks = (
        deep,
        lambda: [on(loader_end=lambda r: evaluated.append(fraction_of_weights(r)))],
    )
    loss = runner.evaluate_loader(LOADER)["loss"]
    assert evaluated == pytest.approx([1 / engine.world_size], abs=0.02)
    assert loss == pytest.approx(F.cross_entropy(deep()(points(16).tensors[0]), points(16).tensors[1]).item(), abs=1e-6)
    assert_same(runner.model, deep(), 0)


@gathering
def test_weights_are_changed_within_full_parameters_only(engine):
    def clamp(model):
        for parameter in model.parameters():
            parameter.data.clamp_(-0.1, 0.1)

    def clamp_in_full(runner):
        assert runner.model[0].weight.shape == (7, 4)
        with runner.engine.full_parameters():
            clamp(runner.model)

    expected = mlp()
    for batch in LOADER:
        clamp(plain_loop(expected, [batch]))
    assert_same(train(engine, classify, mlp(), LOADER, callbacks=[on(step_end=clamp_in_full)]).model, expected)
    careless = on(experiment_start=lambda runner: nn.init.zeros_(runner.model[2].bias))
    with pytest.raises(pt.ConfigError, match=r"zero_.*full_parameters"):
        train(engine, classify, mlp(), LOADER, callbacks=[careless])


class Odd(nn.Module):
    """Repeats a block, returns a view of a weight, and has frozen weights of other types."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList([Positions(), nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)])
        self.narrow = nn.Parameter(torch.randn(4).bfloat16(), requires_grad=False)
        self.quantized = nn.Parameter(torch.arange(4, dtype=torch.int8), requires_grad=False)
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        x = x * self.blocks[0]() + self.narrow + self.quantized
        for _ in range(3):
            x = self.blocks[2](self.blocks[1](x)).relu_()
        return self.head(x)


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(5, 4))

    def forward(self):
        return self.table[2]


def gradient_penalty(model, batch):
    x = batch[0].clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return slope.square().sum(1).mean() + F.cross_entropy(model(x), batch[1])


def recomputed_model(model, batch):
    return F.cross_entropy(checkpoint(model, batch[0], use_reentrant=False), batch[1])


@gathering
@pytest.mark.parametrize("loss", [None, gradient_penalty, recomputed_model])
def test_a_model_with_odd_habits(engine, loss):
    handle = (lambda runner, batch: loss(runner.model, batch)) if loss else classify
    model = train(engine, handle, Odd(), {"train": LOADER, "valid": LOADER} if not loss else LOADER, num_epochs=2).model
    assert_same(model, plain_loop(Odd(), [*LOADER] * 2, loss))


@gathering
def test_gradients_of_inputs_in_validation(engine):
    def saliency(model, batch):
        with torch.enable_grad():
            x = batch[0].clone().requires_grad_()
            return torch.autograd.grad(model(x).sum(), x)[0].abs().mean()

    runner = Scripted(lambda runner, batch: saliency(runner.model, batch), engine=engine)
    runner.get_model = mlp
    assert runner.evaluate_loader(LOADER)["loss"] == pytest.approx(saliency(mlp(), points(16).tensors).item())


@gathering
def test_reentrant_checkpointing_is_refused(engine):
    def handle(runner, batch):
        hidden = runner.model[0](batch[0])
        return F.cross_entropy(checkpoint(runner.model[2], hidden, use_reentrant=True), batch[1])

    with pytest.raises(pt.UnsupportedError, match="use_reentrant=False"):
        train(engine, handle, mlp(), LOADER)


@gathering
def test_a_write_in_forward_is_refused_and_a_read_outside_is_explained(engine):
    model = nn.Sequential(nn.Embedding(3, 4, max_norm=0.1), nn.Linear(4, 3))
    with pytest.raises(pt.UnsupportedError, match="changes its weights in its forward"):
        train(engine, lambda r, b: r.model(b[1]).sum(), model, LOADER)
    with pytest.raises(pt.ConfigError, match="full_parameters"):
        train(engine, lambda r, b: classify(r, b) + r.model[0].weight.norm(), mlp(), LOADER)
