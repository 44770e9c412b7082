import copy

import pytest
import torch
from jobs import (
    GATHERING,
    Classifier,
    also_in_full,
    assert_same,
    classify,
    each_family,
    everywhere,
    mlp,
    on,
    plain_loop,
    points,
    train,
)
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain.compute.merge_outputs import average_scalars

LOADER = DataLoader(points(13), 6)


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(4, 3)

    def encode(self, x):
        return self.blocks[1].inner(self.blocks[0](x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.outer(self.inner(x).tanh())


def by_parts(model, batch):
    return F.cross_entropy(model.head(model.encode(batch[0])), batch[1])


def recomputed(model, batch):
    hidden = checkpoint(model.blocks[0], batch[0], use_reentrant=False)
    return F.cross_entropy(model.head(checkpoint(model.blocks[1], hidden, use_reentrant=False)), batch[1])


@pytest.mark.engines("de", "dp", "ddp:2", "fsdp:2", "fsdp:3", "fs-pp", *GATHERING)
@pytest.mark.parametrize("loss", [by_parts, recomputed])
def test_the_models_methods_and_children_train(engine, loss):
    model = Parts()
    runner = train(engine, lambda runner, batch: loss(runner.model, batch), model, LOADER)
    assert runner.model is model
    assert_same(model, plain_loop(Parts(), LOADER, loss))


@each_family
def test_the_model_can_be_called_and_read_in_events(engine):
    found = {}

    def look(runner):
        with torch.no_grad():
            found["output"] = runner.model(torch.ones(4, device=engine.device)).cpu()
        with runner.engine.full_parameters():
            found["weights"] = {name: value.to("cpu", copy=True) for name, value in runner.model.state_dict().items()}
            found["inside"] = runner.model(torch.ones(4, device=engine.device)).detach().cpu()

    model = train(engine, classify, mlp(), LOADER, callbacks=[on(epoch_end=look)]).model
    assert_same(found["weights"], model, 0)
    torch.testing.assert_close([found["output"], found["inside"]], [model(torch.ones(4))] * 2)


@everywhere
def test_a_penalty_on_whole_weights_trains(engine):
    def penalised(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1]) + sum(p.norm() for p in model.parameters())

    def handle(runner, batch):
        loss = classify(runner, batch)
        with runner.engine.full_parameters():
            return loss + sum(p.norm() for p in runner.model.parameters())

    if engine.name == "pp":
        with pytest.raises(pt.UnsupportedError, match="Enter it in on_step_end"):
            train(engine, handle, mlp(), LOADER)
        return
    assert_same(train(engine, handle, mlp(), LOADER).model, plain_loop(mlp(), LOADER, penalised))


@pytest.mark.engines("fsdp:2", "fsdp:3")
def test_fsdp_holds_its_share_and_leaves_the_model_plain(engine):
    held = {}

    def measure(runner):
        state = [t for s in runner.optimizer.state.values() for t in s.values() if t.ndim]
        for name, tensors in (("weights", list(runner.model.parameters())), ("state", state)):
            assert all(isinstance(tensor, DTensor) for tensor in tensors)
            held[name] = sum(t.to_local().numel() for t in tensors) / sum(t.numel() for t in tensors)

    model = nn.Sequential(nn.Linear(4, 60), nn.Linear(60, 60), nn.Linear(60, 6))
    parameters, optimizer = list(model.parameters()), torch.optim.Adam(model.parameters())
    train(engine, classify, model, LOADER, optimizer=optimizer, callbacks=[on(step_end=measure, epoch_end=measure)])
    assert held == pytest.approx({"weights": 1 / engine.world_size, "state": 1 / engine.world_size})
    assert all(a is b is c for a, b, c in zip(parameters, model.parameters(), optimizer.param_groups[0]["params"]))
    assert type(optimizer.state[parameters[0]]["exp_avg"]) is torch.Tensor
    plain_loop(copy.deepcopy(model), LOADER)
    plain_loop(model, LOADER, optimizer=optimizer)


@pytest.mark.engines("fsdp:2")
def test_fsdps_own_16_bit_compute_keeps_fp32_weights(engine):
    """The policy that a GPU gets without asking."""
    policy = torch.distributed.fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16, cast_forward_inputs=False)
    seen = set()

    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.LayerNorm(8), nn.Linear(8, 3))

    model, loader = build(), DataLoader(points(16), 8)
    for layer in model[:2]:
        layer.register_forward_hook(lambda layer, *_: seen.add((type(layer), layer.weight.dtype)))
    train(engine.replace(precision="bf16", mp_policy=policy, sync_bn=True), classify, model, loader)
    assert seen == {(nn.Linear, torch.bfloat16), (nn.BatchNorm1d, torch.float32)}
    assert_same(model, plain_loop(build(), loader), 5e-3)


OPTIMIZERS = {
    "Adafactor": lambda model: torch.optim.Adafactor(model.parameters()),
    "NAdam": lambda model: torch.optim.NAdam(model.parameters(), 0.01),
    "Adagrad": lambda model: torch.optim.Adagrad(model.parameters(), 0.1),
    "RMSprop": lambda model: torch.optim.RMSprop(model.named_parameters(), 0.01, momentum=0.5),
}


@each_family
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_other_optimizers_train_and_resume(engine, name, folder):
    if name in engine.refusals:
        model = mlp()
        with pytest.raises(pt.UnsupportedError, match="Use --engine="):
            train(engine, classify, model, LOADER, optimizer=OPTIMIZERS[name](model))
        return
    for steps in (2, 6):
        model = mlp()
        optimizer = OPTIMIZERS[name](model)
        train(engine, classify, model, LOADER, optimizer=optimizer, max_steps=steps, logdir=folder, resume="auto")
    expected = mlp()
    assert_same(model, plain_loop(expected, [*LOADER] * 2, optimizer=OPTIMIZERS[name](expected)))


@also_in_full(each_family, "de")
def test_train_mode_spares_only_frozen_parts_left_in_eval_mode(engine):
    frozen = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()).requires_grad_(False)
    model = nn.Sequential(frozen, nn.Dropout(), nn.Linear(4, 3)).eval()
    modes = []

    def handle(runner, batch):
        modes.append([part.training for part in (model, frozen[0], frozen[1], model[1], model[2])])
        return classify(runner, batch)

    loader = DataLoader(points(4), 4)
    train(engine, handle, model, {"train": loader, "valid": loader}, num_epochs=2)
    assert modes == [[True, False, False, True, True], [False] * 5] * 2
    assert_same(frozen[0], nn.BatchNorm1d(4), 0)


class BatchNormWithActivation(nn.BatchNorm1d):
    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.training).tanh()


@everywhere
@pytest.mark.parametrize("kind", [BatchNormWithActivation, nn.SyncBatchNorm])
def test_sync_bn_keeps_the_users_layers(engine, kind):
    def build(layer):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 5, bias=False), layer(5), nn.Linear(5, 3))

    loader = DataLoader(points(14), 6)
    model = train(engine.replace(sync_bn=kind is not nn.SyncBatchNorm), classify, build(kind), loader).model
    assert type(model[1]) is kind
    assert_same(model, plain_loop(build(nn.BatchNorm1d if kind is nn.SyncBatchNorm else kind), loader))


class Sometimes(nn.Module):
    """Calls its BatchNorm as many times as the micro-batch's first label says."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.head = nn.BatchNorm1d(4), nn.Linear(4, 3)

    def forward(self, x, y):
        for _ in range(y[0]):
            x = self.norm(x) + 1
        return F.cross_entropy(self.head(x), y)


@everywhere
def test_batchnorm_that_pieces_call_unevenly(engine):
    def run(engine):
        return train(engine, lambda r, b: r.model(*b), Sometimes(), DataLoader(points(40), 20), micro_batch_size=4)

    assert_same(run(engine).model, run("de").model)


@each_family
def test_a_criterions_parameters_train_and_resume(engine, folder):
    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(3))

        def forward(self, logits, targets):
            return F.cross_entropy(logits * self.scale, targets)

    def build():
        both = nn.ModuleList([mlp(), Tempered()])
        return both, torch.optim.SGD(both.parameters(), 0.1, momentum=0.9)

    for steps in (2, 3):
        both, optimizer = build()
        pt.SupervisedRunner(engine=engine, verbose=False, max_steps=steps, logdir=folder, resume="auto").train(
            model=both[0], criterion=both[1], optimizer=optimizer, loaders={"train": LOADER}
        )
    expected, optimizer = build()
    assert_same(both, plain_loop(expected, LOADER, lambda m, b: m[1](m[0](b[0]), b[1]), optimizer))


@each_family
def test_a_dict_of_models_and_a_compiled_child_keep_plain_names(engine, folder):
    body, head = mlp()[:2], mlp()[2]
    models = {"body": torch.compile(body, backend="eager"), "head": head}
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], 0.1)

    def handle(runner, batch):
        return F.cross_entropy(runner.model["head"](runner.model["body"](batch[0])), batch[1])

    runner = train(engine, handle, models, LOADER, optimizer=optimizer, logdir=folder)
    assert runner.model is models
    expected = plain_loop(mlp(), LOADER)
    assert_same(
        pt.load_weights(folder / "checkpoints/last"), nn.ModuleDict({"body": expected[:2], "head": expected[2]})
    )


@pytest.mark.engines("de", "dp", "ddp:2", "fsdp:2", "fs-pp", "ds-zero3:2", "fs-fddp:2")
def test_compile_runs_the_compiler_and_is_undone(engine):
    graphs = []
    torch.compiler.reset()
    engine = engine.replace(compile={"backend": lambda graph, _: graphs.append(graph) or graph.forward})
    model = train(engine, classify, mlp(), LOADER).model
    assert graphs
    assert all(part._compiled_call_impl is None for part in model.modules())
    assert_same(model, plain_loop(mlp(), LOADER))


@each_family
def test_train_evaluate_predict_train(engine):
    runner = Classifier(engine=engine, num_epochs=2)
    runner.run()
    model, loader = runner.model, DataLoader(points(7, 1), 4)
    assert runner.evaluate_loader(loader) == runner.experiment_metrics[2]["valid"]
    torch.testing.assert_close(torch.cat(runner.predict_loader(loader)), model(points(7, 1).tensors[0]))
    expected = plain_loop(copy.deepcopy(model), LOADER)
    runner.train(
        model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), loaders={"train": LOADER}, num_epochs=1
    )
    assert_same(model, expected)


@pytest.mark.engines("de", "ddp:2", "ddp:3")
def test_a_manual_step_with_a_closure(engine):
    def build():
        model = mlp()
        return model, torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    def step(model, optimizer, batch, backward):
        def closure():
            optimizer.zero_grad()
            loss = F.cross_entropy(model(batch[0]), batch[1])
            backward(loss)
            return loss.detach()

        optimizer.step(closure)

    (model, optimizer), (expected, plain) = build(), build()
    loader = DataLoader(points(13), 13)
    train(engine, lambda r, b: step(model, optimizer, b, r.engine.backward), model, loader, optimizer=optimizer)
    step(expected, plain, next(iter(loader)), torch.Tensor.backward)
    assert_same(model, expected)


@pytest.mark.engines("de", "ddp:2")
def test_a_manual_step_sees_its_own_updates_under_autocast(engine):
    losses = []

    def twice(runner, batch):
        for _ in range(2):
            losses.append(classify(runner, batch))
            runner.optimizer.zero_grad()
            runner.engine.backward(losses[-1])
            runner.optimizer.step()

    train(engine.replace(precision="bf16"), twice, mlp(), DataLoader(points(8), 8), lr=1.0)
    assert abs(losses[1] - losses[0]) > 0.02


def test_dp_goes_through_data_parallel(monkeypatch):
    calls, forward = [], nn.DataParallel.forward
    monkeypatch.setattr(nn.DataParallel, "forward", lambda *args: calls.append(1) or forward(*args))
    train("dp", classify, mlp(), LOADER)
    assert len(calls) == len(LOADER)


def test_dp_weighs_the_losses_of_its_replicas():
    outputs = [{"loss": torch.tensor(value), "logits": torch.ones(2)} for value in (4.0, 0.0, float("nan"))]
    assert average_scalars(outputs, [1, 3, 0], "cpu") == [1.0]


def test_adam_is_fused_unless_the_user_has_chosen():
    def kernel(engine="cpu", model=None, **choice):
        seen, model = [], model or mlp()
        optimizer = torch.optim.Adam(model.parameters(), **choice)
        look = on(step_end=lambda runner: seen.append(optimizer.param_groups[0]["fused"]))
        train(engine, classify, model, LOADER, optimizer=optimizer, callbacks=[look])
        assert optimizer.param_groups[0]["fused"] == choice.get("fused")
        return seen[0]

    strided = mlp()
    strided[0].weight.data = strided[0].weight.data.T.contiguous().T
    assert kernel() is True
    assert not any([kernel(fused=False), kernel(foreach=True), kernel(model=strided)])
    assert not kernel(pt.get_engine("cpu", fused_optimizer=False))
