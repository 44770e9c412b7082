"""Our side of the APEX engines, against STAND-INS for APEX (see apex_stand_ins.py). test_gpu.py has the real one."""

import copy

import pytest
import torch
from apex_stand_ins import StandInApex, StandInApexDDP, StandInApexDP, StandInFusedAdam, apex_engine
from jobs import assert_same, classify, mlp, on, plain_loop, points, train
from torch import nn
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain.backends.apex.strategy import Apex
from powertrain.conformance import check_engine
from powertrain.engines.registry import list_engines

LOADER = DataLoader(points(24), 8)

pytestmark = pytest.mark.once


@pytest.mark.slow
@pytest.mark.parametrize("kind", [StandInApex, StandInApexDP, pytest.param(StandInApexDDP, marks=pytest.mark.full)])
def test_the_swap_conforms_with_a_stand_in(kind):
    report = check_engine(apex_engine(kind), 2)
    assert report.passed, str(report)
    assert {result.case for result in report.results if result.status == "refused"} == {"LBFGS", "sparse gradients"}


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda parameters: torch.optim.Adam(parameters, 0.01, weight_decay=0.1),
        lambda parameters: torch.optim.SGD(parameters, 0.1, weight_decay=0.1),
        lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, dampening=0.5),
    ],
)
def test_optimizers_and_norms_are_swapped_announced_and_put_back(optimizer, caplog):
    def build():
        torch.manual_seed(0)
        norms = nn.LayerNorm(4), nn.LayerNorm(4, bias=False), nn.LayerNorm(4, elementwise_affine=False)
        model = nn.Sequential(nn.Linear(4, 4), *norms, nn.RMSNorm(4), nn.RMSNorm(4, 0.1, False), nn.Linear(4, 3))
        return model, optimizer(model.parameters())

    (model, own), (expected, plain), calls = build(), build(), StandInFusedAdam.calls
    engine = train(apex_engine(opt_level="O0"), classify, model, LOADER, optimizer=own).engine
    assert_same(model, plain_loop(expected, LOADER, optimizer=plain))
    torch.testing.assert_close(own.state_dict()["state"], plain.state_dict()["state"])
    name = type(own).__name__
    assert StandInFusedAdam.calls - calls == (3 if name == "Adam" else 0)
    assert len(engine.strategy.modules["apex.normalization.fused_layer_norm"].method_calls) == 5 * 3
    assert f"Fused{name} steps for {name} and 5 norm layers are fused" in caplog.text
    assert list(map(type, model)) == list(map(type, expected))
    assert_same(plain_loop(copy.deepcopy(model), LOADER), plain_loop(expected, LOADER))


@pytest.mark.parametrize("odd", [torch.ones(3, 2).T, torch.ones(0)], ids=["transposed", "empty"])
def test_torch_steps_the_weights_that_the_kernels_cannot_take(odd):
    def build():
        model = mlp()
        model[2].odd = nn.Parameter(odd.clone())
        return model, torch.optim.Adam(model.parameters(), 0.1)

    def loss(model, batch):
        return model(batch[0]).square().mean() + model[2].odd.sum()

    (model, own), (expected, plain), calls = build(), build(), StandInFusedAdam.calls
    train(apex_engine(opt_level="O0"), lambda runner, batch: loss(runner.model, batch), model, LOADER, optimizer=own)
    assert_same(model, plain_loop(expected, LOADER, loss, plain))
    assert StandInFusedAdam.calls - calls == 3


def test_a_step_pre_hook_that_comes_later_still_runs_before_the_update():
    def halve(optimizer, *_):
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad /= 2

    model, expected = mlp(), mlp()
    own, plain = (torch.optim.SGD(each.parameters(), 0.1) for each in (model, expected))
    plain.register_step_pre_hook(halve)
    late = on(epoch_start=lambda runner: own.register_step_pre_hook(halve))
    train(apex_engine(opt_level="O0"), classify, model, LOADER, optimizer=own, callbacks=[late])
    assert_same(model, plain_loop(expected, LOADER, optimizer=plain))


@pytest.mark.parametrize(
    ("optimizer", "words"),
    [(torch.optim.RMSprop, "no fused RMSprop"), (lambda p: torch.optim.Adam(p, amsgrad=True), "amsgrad")],
)
def test_an_optimizer_that_apex_lacks_is_refused(optimizer, words):
    model = mlp()
    with pytest.raises(pt.UnsupportedError, match=f"{words}.*--engine=amp"):
        train(apex_engine(), classify, model, LOADER, optimizer=optimizer(model.parameters()))


def test_opt_level_names_a_precision():
    levels = [None, "O0", "O1", "O2"]
    assert [apex_engine(opt_level=level).precision for level in levels] == ["bf16", "fp32", "fp16", "fp16"]
    with pytest.raises(pt.ConfigError, match="opt_level='O1' means fp16, and the run has precision='bf16'"):
        apex_engine(opt_level="O1", precision="bf16")


def test_without_cuda_it_refuses_at_once():
    with pytest.raises(pt.UnsupportedError, match="needs CUDA"):
        apex_engine(Apex, device="cpu")


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["apex/__init__.py"], "PyPI's unrelated apex: pip uninstall -y apex && .*github.com/NVIDIA/apex"),
        (["apex/__init__.py", "apex/optimizers/fused_adam.py"], "built without: APEX_CPP_EXT=1"),
    ],
)
def test_another_apex_is_told_apart_without_importing_it(tmp_path, monkeypatch, files, words):
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("raise SystemExit")
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    (row,) = [row for row in list_engines() if row["name"] == "apex-ddp"]
    assert not row["available"]
    with pytest.raises(pt.UnsupportedError, match=words):
        pt.get_engine("apex")
