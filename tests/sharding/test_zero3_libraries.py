"""The libraries that shard the weights too: ZeRO 3, FairScale's FSDP and, on a stand-in for CUDA, Gemini."""

import copy

import pytest
import torch
from jobs import GATHERING, Scripted, assert_same, classify, mlp, on, plain_loop, points, train
from stand_ins import GeminiOnStandInCUDA
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain.conformance import check_engine

LOADER = DataLoader(points(16), 8)
gathering = pytest.mark.engines(*GATHERING)
pytestmark = pytest.mark.library


def deep():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 30), *(nn.Linear(30, 30) for _ in range(12)))


def elements_in(tensors):
    storages = {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors}
    return sum(tensor.untyped_storage().nbytes() // tensor.itemsize for tensor in storages.values())


def share_of_weights(runner):
    """Of all that the model and the library's own parameters hold now."""
    own = [stand_in for unit in runner.engine._units for stand_in in unit.bundles]
    tensors = [*runner.model.parameters(), *own, *(p.ds_tensor for p in own if hasattr(p, "ds_tensor"))]
    tensors += (
        [chunk.payload for chunk in runner.engine._chunks.get_chunks(own)] if hasattr(runner.engine, "_chunks") else []
    )
    with torch._C.DisableTorchFunctionSubclass():
        return elements_in(tensors) / sum(parameter.numel() for parameter in runner.model.parameters())


@gathering
def test_a_process_holds_its_share_of_the_weights(engine):
    between_steps, after_forward, lent = [], [], []

    def handle(runner, batch):
        loss = classify(runner, batch)
        after_forward.append(sum(not alive.expired() and storage_of(alive).nbytes() > 0 for alive in lent))
        lent.clear()
        return loss

    def storage_of(alive):
        return torch.UntypedStorage._new_with_weak_ptr(alive.cdata)

    model = deep()
    for layer in model:
        layer.register_forward_hook(lambda layer, *_: lent.append(StorageWeakRef(layer.weight.untyped_storage())))
    measure = on(step_end=lambda runner: between_steps.append(share_of_weights(runner)))
    runner = train(engine, handle, model, LOADER, callbacks=[measure], num_epochs=2)
    assert between_steps == pytest.approx([1 / engine.world_size] * 4, abs=0.02)
    assert max(after_forward) <= 2  # of 13 layers, though backward has yet to use them all
    evaluated = []
    runner = Scripted(lambda r, b: classify(r, b), engine=engine)
    runner.get_model, runner.get_callbacks = (
        deep,
        lambda: [on(loader_end=lambda r: evaluated.append(share_of_weights(r)))],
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

    def clamp_whole(runner):
        assert runner.model[0].weight.shape == (7, 4)
        with runner.engine.full_parameters():
            clamp(runner.model)

    expected = mlp()
    for batch in LOADER:
        clamp(plain_loop(expected, [batch]))
    assert_same(train(engine, classify, mlp(), LOADER, callbacks=[on(step_end=clamp_whole)]).model, expected)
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


def recomputed_whole(model, batch):
    return F.cross_entropy(checkpoint(model, batch[0], use_reentrant=False), batch[1])


@gathering
@pytest.mark.parametrize("loss", [None, gradient_penalty, recomputed_whole])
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


@pytest.mark.engines("fs-fddp:2")
def test_fairscale_is_not_left_with_more_hooks_each_step(engine):
    calls, counts = [], []

    def count(runner):
        wrapper = runner.engine._units[1].wrapper
        hook = wrapper._post_backward_hook
        wrapper._post_backward_hook = lambda *args: calls.append(1) or hook(*args)

    look = on(
        epoch_start=lambda runner: runner.step or count(runner), step_end=lambda runner: counts.append(len(calls))
    )
    train(engine, classify, mlp(), LOADER, callbacks=[look], num_epochs=2)
    assert counts == [1, 2, 3, 4]


@pytest.mark.slow
@pytest.mark.full
def test_gemini_conforms_on_a_stand_in_for_cuda():
    report = check_engine(GeminiOnStandInCUDA(precision="bf16"), 2)
    assert report.passed, str(report)
    refused = {result.case for result in report.results if result.status == "refused"}
    assert refused == {"manual steps", "LBFGS", "several losses", "sparse gradients"}


@pytest.mark.engines("colossal-zero2:2")
def test_gemini_holds_its_share_on_a_stand_in_for_cuda(engine):
    gemini = GeminiOnStandInCUDA(
        precision="bf16", nproc=2, min_block_parameters=1, min_chunk_size_m=0.002, hidden_dim=30
    )
    held = []

    def measure(runner):
        state = [value for state in runner.engine._inner.state.values() for value in state.values() if value.ndim]
        held.extend([share_of_weights(runner), elements_in(state) / 2 / sum(p.numel() for p in model.parameters())])

    model = deep()
    optimizer = torch.optim.Adam(model.parameters())
    runner = train(gemini, classify, model, LOADER, optimizer=optimizer, callbacks=[on(step_end=measure)])
    assert held == pytest.approx([0.5] * 4, abs=0.05)
    trained = copy.deepcopy(model)
    expected = F.cross_entropy(model(points(16).tensors[0]), points(16).tensors[1]).item()
    assert runner.evaluate_loader(LOADER)["loss"] == pytest.approx(expected, abs=1e-2)
    assert_same(model, trained, 0)


@pytest.mark.full
@pytest.mark.library
def test_gemini_steps_with_hybrid_adam_on_a_stand_in_for_cuda():
    engine = GeminiOnStandInCUDA(precision="bf16", hybrid_adam=True)
    report = check_engine(engine, 2, cases=["AdamW, two groups, clipping", "resume from one device"])
    assert [result.status for result in report.results] == ["passed"] * 2, str(report)
    with pytest.raises(pt.UnsupportedError, match="it is SGD"):
        train(engine, classify, mlp(), LOADER)


def test_gemini_refuses_at_once():
    with pytest.raises(pt.UnsupportedError, match=r"needs CUDA.*--engine=ds-zero3"):
        pt.get_engine("colossal-gemini", device="cpu")
    with pytest.raises(pt.UnsupportedError, match=r"fp32.*--engine=fsdp"):
        GeminiOnStandInCUDA(precision="fp32")


@gathering
def test_a_write_in_forward_is_refused_and_a_read_outside_is_explained(engine):
    model = nn.Sequential(nn.Embedding(3, 4, max_norm=0.1), nn.Linear(4, 3))
    with pytest.raises(pt.UnsupportedError, match="changes its weights in its forward"):
        train(engine, lambda r, b: r.model(b[1]).sum(), model, LOADER)
    with pytest.raises(pt.ConfigError, match="full_parameters"):
        train(engine, lambda r, b: classify(r, b) + r.model[0].weight.norm(), mlp(), LOADER)
