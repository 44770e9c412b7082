"""The caller's objects act in spawned workers as they do here, and end as they would on one device."""

import functools
import os
import shutil
import sys
import tempfile
import threading
import warnings

import process_state
import pytest
import torch
from jobs import Classifier, assert_same, classify, in_full, mlp, on, plain_loop, points, train
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrize, prune
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain.distributed.launcher import ipc, pickling

LOADER = DataLoader(points(12), 4)


def cpu(name, **options):
    return pt.get_engine(name, device="cpu", **options)


def copied(value):
    writer, reader = pickling.Writer(ipc.SharedFile()), pickling.Reader()
    writer.dump(value)
    reader.open(writer.seal())
    return reader.load()


class Tagged(nn.Parameter):
    pass


@pytest.mark.every_torch
def test_a_tensor_keeps_its_class_attributes_hooks_and_gradient():
    weight = Tagged(torch.ones(2))
    weight.owner, weight.grad = [weight], torch.ones(2)
    handle = weight.register_hook(lambda gradient: 3 * gradient)
    weight.register_post_accumulate_grad_hook(lambda tensor: tensor.grad.neg_() is None or None)
    weight, handle = copied((weight, handle))
    weight.sum().backward()
    assert (type(weight), weight.owner[0] is weight, weight.grad.tolist()) == (Tagged, True, [-4, -4])
    handle.remove()
    weight.sum().backward()
    assert weight.grad.tolist() == [3, 3]


@pytest.mark.every_torch
def test_views_share_a_storage_that_can_be_resized():
    flat = torch.arange(4.0)
    flat, tail, bits = copied((flat, nn.Parameter(flat[2:]), flat.view(torch.int32)))
    flat.zero_()
    assert not tail.any() and not bits.any()
    assert flat.resize_(100).shape == (100,)


def test_functions_go_on_sharing_their_variables():
    last = None

    def note(value):
        nonlocal last
        last = value

    note_there, read_there = copied((note, lambda: last))
    note_there(5)
    assert (read_there(), last) == (5, None)


@pytest.mark.every_torch
def test_a_scheduler_still_sees_its_optimizer_step():
    optimizer = torch.optim.SGD(mlp().parameters(), 0.1)
    scheduler = copied(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scheduler.optimizer.step()
        scheduler.step()
    assert (scheduler.get_last_lr(), optimizer.param_groups[0]["lr"]) == ([0.05], 0.1)


def fill_disk(set_attribute, room):
    """Files on a disk take ``room`` bytes each."""
    write = os.pwrite

    def limited(descriptor, data, offset):
        is_in_memory = os.readlink(f"/proc/self/fd/{descriptor}").startswith(("/memfd:", "/dev/shm/"))
        if offset + len(data) > room and not is_in_memory:
            raise OSError(28, "No space left on device")
        return write(descriptor, data, offset)

    set_attribute(os, "pwrite", limited)


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@on_linux
def test_what_fills_the_disks_moves_to_memory(monkeypatch, tmp_path):
    fill_disk(monkeypatch.setattr, 100)
    file = ipc.SharedFile(fallback=tmp_path)
    entries = [bytes([number]) * 70 for number in (1, 2, 3)]
    assert [file.read(offset, 70) for offset in list(map(file.append, entries))] == entries
    assert not list(tmp_path.iterdir())


class Slow(torch.optim.Optimizer):
    """Wraps another, and has attributes that are in no state dict."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner, self.param_groups, self.state, self.steps = inner, inner.param_groups, inner.state, 0

    def step(self, closure=None):
        self.steps += 1
        self.param_groups[0]["lr"] = 0.1 / self.steps
        self.inner.step()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.body, self.head = process_state.Registered(2.0), nn.Linear(4, 5), nn.Linear(5, 3)
        self.register_buffer("queue", torch.zeros(0))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64), persistent=False)
        self.unused, self.note = nn.Linear(1, 1), "first"

    def forward(self, x):
        return self.head(nn.functional.softsign(self.body(self.first(x))))

    def state_dict(self, *args, **kwargs):
        return {key: value for key, value in super().state_dict(*args, **kwargs).items() if "body" not in key}


def tensors(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


def change_everything(model, optimizer):
    model.queue.resize_(50).fill_(1)
    model.calls = model.calls.double() + 1
    model.register_buffer("added", torch.ones(2), persistent=False)
    model.extra = nn.Linear(2, 2)
    model.extra.bias = model.first.bias
    nn.init.ones_(model.extra.weight)
    optimizer.add_param_group({"params": [model.extra.weight], "lr": 0.3})
    del model.unused, model.note
    prune.l1_unstructured(model.body, "weight", 0.5)
    parametrize.register_parametrization(model.head, "weight", nn.Tanh())
    model.head.bias.requires_grad_(False).tag = "frozen"
    model.register_forward_hook(lambda module, inputs, output: output + 1)


@pytest.mark.slow
def test_a_passed_in_model_acts_and_ends_as_in_a_plain_loop(monkeypatch, request):
    def build():
        model = Net()
        model.body.weight.register_hook(lambda gradient: gradient * (torch.arange(4) % 2))
        model.head.weight.register_post_accumulate_grad_hook(lambda weight: weight.grad[0].zero_() is None or None)
        trained = [parameter for name, parameter in model.named_parameters() if "unused" not in name]
        optimizer = Slow(torch.optim.SGD(trained, 0.1, momentum=0.9))
        optimizer.register_step_pre_hook(lambda own, *_: own.param_groups[0]["params"][1].grad.neg_() is None or None)
        return model, optimizer

    def at_the_end(runner):
        runner.places = runner.engine.gather_objects((process_state.RANK, process_state.PROCESSES))
        change_everything(runner.model, runner.optimizer)

    softsign = nn.functional.softsign
    monkeypatch.setattr(nn.functional, "softsign", functools.wraps(softsign)(lambda x: softsign(2 * x)))
    monkeypatch.setattr(process_state, "SCALE", 0.7)
    monkeypatch.setattr(process_state, "shift", lambda x: x + 0.5)
    monkeypatch.setattr(process_state.Registered, "temperature", 3.0)
    doubling = register_module_forward_hook(lambda module, _, out: 2 * out if type(module) is Net else None)
    request.addfinalizer(doubling.remove)
    (expected, plain), (model, optimizer) = build(), build()
    weight, row, groups = model.first.weight, model.first.weight.detach()[0], optimizer.param_groups
    change_everything(plain_loop(expected, LOADER, optimizer=plain), plain)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        runner = train(
            cpu("ddp"), classify, model, LOADER, optimizer=optimizer, callbacks=[on(experiment_end=at_the_end)]
        )
    assert runner.places == [(0, 2), (1, 2)]
    assert_same(tensors(model), tensors(expected))
    assert_same(model, expected)
    torch.testing.assert_close(model(torch.ones(4)), expected(torch.ones(4)))
    torch.testing.assert_close(optimizer.state_dict(), plain.state_dict())
    assert model.first.weight is weight and torch.equal(row, weight[0]) and model.extra.bias is model.first.bias
    assert optimizer.inner.param_groups is groups and groups[1]["params"][0] is model.extra.weight
    assert (optimizer.steps, model.head.bias.tag, model.head.bias.requires_grad) == (3, "frozen", False)
    assert not hasattr(model, "note")


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize("name", ["fsdp", *in_full("ddp", "tp", "pp", "ds-zero2", "ds-zero3", "fs-fddp")])
def test_a_built_model_comes_back_whole_whatever_becomes_of_the_temporary_folder(name, tmp_path, monkeypatch):
    class Headless(nn.Sequential):
        def state_dict(self, *args, **kwargs):
            return {key: value for key, value in super().state_dict(*args, **kwargs).items() if "2." not in key}

    class Built(Classifier):
        def get_model(self):
            torch.manual_seed(0)
            return Headless(nn.Linear(4, 4), process_state.Registered(2.0), nn.Linear(4, 3))

        def on_epoch_end(self, runner):
            if self.engine.world_size > 1:
                for path in scratch.glob("*"):
                    shutil.rmtree(path, ignore_errors=True)
                fill_disk(setattr, 100)

    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(process_state, "GAINS", {})
    runner, expected = Built(engine=cpu(name, **cpu(name).conformance_options)), Built(engine=cpu("de"))
    runner.run()
    assert {process_state.Registered: 2.0} == process_state.GAINS
    expected.run()
    shutil.rmtree(scratch)
    assert_same(tensors(runner.model), tensors(expected.model))
    states = (one.optimizer.state_dict()["state"] for one in (runner, expected))
    torch.testing.assert_close(*states, atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.library
@pytest.mark.full
def test_a_transformer_keeps_its_registered_attention_and_its_captured_outputs(monkeypatch):
    import transformers
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    def sharp(module, query, *args, **kwargs):
        return sdpa_attention_forward(module, 5 * query, *args, **kwargs)

    def build():
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
        config = transformers.MixtralConfig(**sizes, vocab_size=9, num_hidden_layers=1, initializer_range=0.3)
        config.update({"output_router_logits": True, "router_aux_loss_coef": 1.0, "_attn_implementation": "sharp"})
        return transformers.MixtralForCausalLM(config)

    def loss(model, batch):
        return model(batch, labels=batch).loss

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sharp", sharp)
    model, loader = build(), DataLoader(torch.randint(9, (4, 6)), 2)
    train(cpu("ddp", nproc=1), lambda runner, batch: loss(runner.model, batch), model, loader, self_check=False)
    assert_same(model, plain_loop(build(), loader, loss))


@pytest.mark.full
def test_a_new_layer_comes_back_without_the_attribute_that_cannot():
    def grow(runner):
        runner.model.append(nn.Linear(3, 3))[3].lock = threading.Lock()

    model = mlp()
    with pytest.warns(UserWarning, match=r"Linear\.lock"):
        train(cpu("ddp", nproc=1), classify, model, LOADER, callbacks=[on(experiment_end=grow)])
    assert_same(model[:3], plain_loop(mlp(), LOADER))
    assert model[3].weight.shape == (3, 3)


@pytest.mark.slow
def test_a_patch_that_cannot_be_sent_is_named(monkeypatch):
    lock = threading.Lock()
    monkeypatch.setattr(nn.Tanh, "forward", lambda self, x: lock and x)
    with pytest.raises(pt.ConfigError, match=r"activation\.Tanh\.forward.*inside a hook"):
        Classifier(engine=cpu("ddp", nproc=1)).run()


def test_a_gradient_hook_that_cannot_be_sent_is_named():
    model, lock = mlp(), threading.Lock()
    model[0].weight.register_hook(lambda gradient: lock and gradient)
    with pytest.raises(pt.ConfigError, match="the variable lock"):
        train(cpu("ddp", nproc=1), classify, model, LOADER)
