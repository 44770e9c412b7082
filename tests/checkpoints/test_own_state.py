"""A resume goes through each object's own state dict."""

import collections
import contextlib

import pytest
import torch
from jobs import also_in_full, assert_same, classify, each_family, import_peft, mlp, plain_loop, points, train
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import SGD, Adam, Optimizer
from torch.optim.lr_scheduler import LRScheduler, StepLR
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain.checkpoints import modules, optimizers
from powertrain.checkpoints.export import export_weights
from powertrain.checkpoints.reader import Checkpoint
from powertrain.checkpoints.writer import write_checkpoint

LOADER = DataLoader(points(24), 8)


def resumed(engine, folder, make_model, make_optimizer, handle=classify):
    for steps in (3, 4, 7):
        model = make_model()
        optimizer = make_optimizer(model.parameters())
        train(engine, handle, model, LOADER, optimizer=optimizer, max_steps=steps, logdir=folder, resume="auto")
    return model


def unbroken(model, make_optimizer):
    return plain_loop(model, ([*LOADER] * 3)[:7], optimizer=make_optimizer(model.parameters()))


def adam(parameters):
    return Adam(parameters, 0.05)


def through_a_file(folder, **state):
    write_checkpoint(folder / "c", {"model": {}, **state})
    return Checkpoint(folder / "c")


# Optimizers


class Counting(SGD):
    """Its count is in its state dict, beside the parameters' state."""

    count = 0

    def step(self, closure=None):
        self.count += 1
        for group in self.param_groups:
            group["lr"] = 0.3 / self.count
        super().step()

    def state_dict(self):
        return {**super().state_dict(), "count": self.count}

    def load_state_dict(self, state):
        self.count = state.pop("count")
        super().load_state_dict(state)


class Forgetful(Optimizer):
    """As SAM does, it shares the groups of the optimizer that it wraps, and leaves that one's state out."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base = adam(self.param_groups)
        self.param_groups = self.base.param_groups

    def step(self, closure=None):
        self.param_groups[0]["lr"] *= 0.9
        self.base.step()


class Delegating(Forgetful):
    def state_dict(self):
        return self.base.state_dict()

    def load_state_dict(self, state):
        self.base.load_state_dict(state)


class Nested(Forgetful):
    def state_dict(self):
        return {"wrapped": self.base.state_dict()}

    def load_state_dict(self, state):
        self.base.load_state_dict(state["wrapped"])


class Projector:
    def __init__(self, gradient):
        self.signs, self.side = gradient.sign(), "left"


class Unusual(Optimizer):
    """It keeps an object, a text, integers, a narrow tensor, and a count under a key that is no parameter."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "squash": torch.tanh})

    @torch.no_grad()
    def step(self, closure=None):
        self.state["count"] = count = self.state.get("count", 0) + 1
        for weight in self.param_groups[0]["params"]:
            first = {"projector": Projector(weight.grad), "mode": "on", "bits": torch.tensor(2**30 + 1)}
            state = self.state.setdefault(weight, first | {"mean": weight.grad.bfloat16()})
            state["mean"] = state["mean"] * 0.7 + weight.grad.bfloat16()
            update = self.param_groups[0]["squash"](state["mean"].float()) + state["projector"].signs / count
            weight -= 0.1 * update * (state["bits"] & 1) * (state["mode"] == "on")


@pytest.mark.parametrize("kind", [Counting, Forgetful, Delegating, Nested, Unusual])
def test_an_optimizer_resumes_through_its_own_state_dict(kind, tmp_path):
    assert_same(resumed("cpu", tmp_path, mlp, kind), unbroken(mlp(), kind), 0)


@each_family
@pytest.mark.parametrize("kind", [Counting, Forgetful, Delegating])
def test_on_each_engine_it_resumes_or_is_refused_at_the_start(engine, folder, kind):
    with contextlib.suppress(*[pt.UnsupportedError] * (engine.sharded and kind is not Counting)):
        assert_same(resumed(engine, folder, mlp, kind), unbroken(mlp(), kind))
        return
    assert not (folder / "checkpoints/last").exists()


@pytest.mark.engines("ddp:2")
def test_an_optimizer_that_shards_its_own_state_resumes(engine, folder):
    model = resumed(engine, folder, mlp, lambda parameters: ZeroRedundancyOptimizer(list(parameters), Adam, lr=0.05))
    assert_same(model, unbroken(mlp(), adam))


def test_a_checkpoint_can_name_no_class_outside_its_optimizers_library(tmp_path):
    model = mlp()
    saved = optimizers.optimizer_state(Unusual(model.parameters()), {p: name for name, p in model.named_parameters()})
    saved["state"]["0.bias"] = {"projector": {"__object__": "argparse.Namespace", "attributes": {}}}
    with pytest.raises(pt.CheckpointError, match=r"argparse\.Namespace, which its library does not define"):
        optimizers.load_optimizer(Unusual(model.parameters()), saved, dict(model.named_parameters()))


class WarmUp(LRScheduler):
    """Its state dict holds the scheduler that comes after it."""

    def __init__(self, optimizer):
        self.after = StepLR(optimizer, 2, 0.5)
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * (self.last_epoch + 1) / 2 for rate in self.base_lrs]

    def step(self):
        self.after.step() if self.last_epoch == 1 else super().step()


def test_a_scheduler_that_holds_another_resumes(tmp_path):
    expected = mlp()
    scheduler = WarmUp(optimizer := adam(expected.parameters()))
    for _ in range(6):
        plain_loop(expected, LOADER, optimizer=optimizer)
        scheduler.step()
    for steps in (4, 10, 18):
        optimizer = adam((model := mlp()).parameters())
        parts = {
            "optimizer": optimizer,
            "scheduler": WarmUp(optimizer),
            "callbacks": [pt.SchedulerCallback(mode="epoch")],
        }
        train("cpu", classify, model, LOADER, max_steps=steps, logdir=tmp_path, resume="auto", **parts)
    assert_same(model, expected)


# Modules


class WithoutBase(nn.Sequential):
    """Its overrides take none of torch's keywords."""

    def state_dict(self):
        return {name: value for name, value in super().state_dict().items() if not name.startswith("0.")}

    def load_state_dict(self, state):
        super().load_state_dict(state, strict=False)


class Renamed(nn.Sequential):
    def state_dict(self, **keywords):
        return {f"net.{name}": value for name, value in super().state_dict(**keywords).items()}

    def load_state_dict(self, state, strict=True):
        return super().load_state_dict({name[4:]: value for name, value in state.items()}, strict)


def frozen_base(kind):
    model = kind(*mlp())
    model[0].requires_grad_(False)
    return model


@also_in_full(each_family, "de", "ddp:2", "fsdp:2", "ds-zero2:2")
@pytest.mark.parametrize("kind", [WithoutBase, Renamed])
def test_a_model_resumes_through_its_own_state_dict(engine, folder, kind):
    model = resumed(engine, folder, lambda: frozen_base(kind), adam)
    assert_same(dict(model.named_parameters()), dict(unbroken(frozen_base(kind), adam).named_parameters()))
    assert pt.load_weights(folder / "checkpoints/last").keys() == model.state_dict().keys()


@also_in_full(each_family, "de", "fsdp:2")
def test_what_an_override_leaves_out_resumes_if_it_has_changed(engine, folder):
    def make():
        first, *rest = mlp()
        return WithoutBase(nn.Sequential(first, nn.BatchNorm1d(7) if engine.name == "de" else nn.Identity()), *rest)

    def sgd(parameters):
        return SGD(parameters, 0.1, 0.9)

    model, expected = resumed(engine, folder, make, sgd), unbroken(make(), sgd)
    assert_same(nn.Module.state_dict(model), nn.Module.state_dict(expected))


def test_each_of_a_dict_of_models_loads_its_own_way():
    trained = nn.ModuleDict({"a": unbroken(frozen_base(WithoutBase), adam), "b": unbroken(frozen_base(Renamed), adam)})
    fresh = nn.ModuleDict({"a": frozen_base(WithoutBase), "b": frozen_base(Renamed)})
    modules.load_module(fresh, modules.module_state(trained), "model")
    assert_same(dict(fresh.named_parameters()), dict(trained.named_parameters()), 0)
    with pytest.raises(pt.CheckpointError, match=r"it lacks b\.net\.2\.bias"):
        modules.load_module(fresh, dict(list(modules.module_state(trained).items())[:-1]), "model")


class Remembering(nn.Sequential):
    def __init__(self):
        super().__init__(*mlp())
        self.register_buffer("seen", torch.zeros(0))
        self.register_buffer("first", None)

    def forward(self, x):
        self.seen = torch.cat([self.seen, x[:, 0]])
        self.first = x.mean(0) if self.first is None else self.first
        return super().forward(x + self.seen.mean() - self.first)


def test_buffers_that_grow_or_start_as_none_resume(tmp_path):
    assert_same(resumed("cpu", tmp_path, Remembering, adam), unbroken(Remembering(), adam))


class Fourier(nn.Sequential):
    def __init__(self):
        super().__init__(*mlp())
        self.modes = nn.Parameter(torch.randn(3, dtype=torch.complex128))

    def forward(self, x):
        return super().forward(torch.fft.irfft(torch.fft.rfft(x) * self.modes).float())


def test_complex_weights_resume_and_export(tmp_path):
    assert_same(model := resumed("cpu", tmp_path, Fourier, adam), unbroken(Fourier(), adam))
    export_weights(tmp_path / "checkpoints/last", tmp_path / "weights.pth")
    assert_same(torch.load(tmp_path / "weights.pth"), model, 0)
    with pytest.raises(pt.ConfigError, match=r"modes is of torch\.complex128.*\.pth"):
        export_weights(tmp_path / "checkpoints/last", tmp_path / "weights.safetensors")


@pytest.mark.filterwarnings("ignore")  # torch calls the one a beta, and the other deprecated
def test_more_kinds_of_state_come_back_with_their_types(tmp_path):
    values = torch.arange(6.0).view(2, 3)
    state = [1 + 2j, torch.Size([2]), torch.device("cpu"), (values * 1j).conj(), values.to_sparse_csr()]
    state += [torch.quantize_per_tensor(values, 0.1, 1, torch.quint8), collections.Counter("aab")]
    state += [torch.quantize_per_channel(values, torch.tensor([0.1, 0.2]), torch.tensor([0, 1]), 0, torch.qint8)]
    assert repr(through_a_file(tmp_path, state={"all": state}).read("state")["all"]) == repr(state)


class Scaled(torch.Tensor):
    """Integers and a scale behind a float tensor, as torchao's weights are."""

    def __new__(cls, codes, scale):
        self = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype)
        self.codes, self.scale = codes, scale
        return self

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Scaled(**parts)

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        if function is torch.ops.aten.copy_.default:
            args[0].codes.copy_(args[1].codes), args[0].scale.copy_(args[1].scale)
            return args[0]
        return Scaled(function(args[0].codes), function(args[0].scale))


def test_a_weight_that_wraps_other_tensors_comes_back(tmp_path):
    saved, fresh = (
        nn.ParameterList([nn.Parameter(Scaled(torch.arange(3) * n, torch.ones(1) * n), False)]) for n in (2, 3)
    )
    modules.load_module(fresh, through_a_file(tmp_path, model=modules.module_state(saved)).read("model"), "model")
    assert (fresh[0].codes.tolist(), fresh[0].scale.item()) == ([0, 2, 4], 2)


@pytest.mark.library
@pytest.mark.parametrize("is_quantized", [True, False])
def test_a_4_bit_layer_takes_the_checkpoints_scales_with_its_weights(tmp_path, is_quantized):
    import_peft()
    import bitsandbytes

    saved, fresh = (bitsandbytes.nn.Linear4bit(64, 8, quant_type="nf4") for _ in range(2))
    saved.to("cpu")
    checkpoint = through_a_file(tmp_path, model=modules.module_state(saved))
    modules.load_module(fresh.to("cpu") if is_quantized else fresh, checkpoint.read("model", mapped=True), "model")

    assert torch.equal(fresh.to("cpu")(x := torch.randn(2, 64)), saved(x))
