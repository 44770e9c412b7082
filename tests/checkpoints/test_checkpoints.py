import collections
import math

import numpy as np
import pytest
import torch
from disks import before_each_file, files_of_at_most, run_out_of_space
from jobs import Classifier, assert_same, each_family, files_of, mlp, on, train
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain.checkpoints import writer
from powertrain.checkpoints.reader import Checkpoint
from powertrain.cli.main import main
from powertrain.conformance.models import TiedModel

pytestmark = pytest.mark.portable


def test_state_comes_back_with_its_types(tmp_path):
    state = {
        "tuple": (1, (2.5, None)),
        "keys": {1: "a", (2, 3): "b"},
        "$tensor": {"$float": "text"},
        "counter": collections.Counter([2, 2, 5]),
        "deque": collections.deque([1], maxlen=3),
        "others": [{1, 2}, b"\x00\xff", math.inf, torch.bfloat16, "é"],
    }
    tensors = {"array": np.arange(3), "view": torch.arange(6).view(2, 3).T, "sparse": torch.eye(2).to_sparse()}
    writer.write_checkpoint(tmp_path / "c", {"model": {}, "state": state, "tensors": tensors})
    checkpoint = Checkpoint(tmp_path / "c")
    assert repr(checkpoint.read("state")) == repr(state)
    torch.testing.assert_close(checkpoint.read("tensors"), tensors)


def test_large_state_goes_to_several_files(tmp_path):
    runner = Classifier(logdir=tmp_path)
    with files_of_at_most(100):
        runner.run()
    names = {path.name for path in (tmp_path / "checkpoints/last").iterdir()}
    assert {"model-00001.safetensors", "state-00001.safetensors"} < names
    assert all(name == "manifest.json" or name.endswith(".safetensors") for name in names)
    assert_same(pt.load_weights(tmp_path / "checkpoints/last"), runner.model, 0)


def test_a_full_disk_leaves_the_last_checkpoint(tmp_path):
    writer.write_checkpoint(tmp_path / "last", {"model": mlp().state_dict()})
    before = files_of(tmp_path)
    with (
        before_each_file(run_out_of_space),
        pytest.raises(pt.CheckpointError, match=r"No space left.*model-00000\.safetensors"),
    ):
        writer.write_checkpoint(tmp_path / "last", {"model": mlp().state_dict()})
    assert files_of(tmp_path) == before


def test_a_kill_between_the_two_renames_loses_nothing(tmp_path):
    Classifier(logdir=tmp_path, max_steps=2).run()
    (tmp_path / "checkpoints/last").rename(tmp_path / "checkpoints/.last.old")
    resumed, unbroken = Classifier(logdir=tmp_path, resume="auto"), Classifier()
    resumed.run()
    unbroken.run()
    assert_same(resumed.model, unbroken.model, 0)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["best", "last", "last-2"]


def test_a_folder_of_other_files_is_never_replaced(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    for _ in range(2):
        with pytest.raises(pt.CheckpointError, match="is not a checkpoint"):
            Classifier().train(callbacks=[on(epoch_end=lambda runner: runner.save_checkpoint(tmp_path))])
        (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    assert (tmp_path / "thesis.tex").exists()


class WithExtraState(nn.Linear):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


@each_family
def test_a_modules_extra_state_is_kept(engine, folder):
    def step(runner, batch):
        runner.model.calls += 1
        return runner.model(batch).mean()

    train(engine, step, WithExtraState(1, 1), DataLoader(torch.ones(8, 1), 4), logdir=folder)
    model = WithExtraState(1, 1)
    model.load_state_dict(pt.load_weights(folder / "checkpoints/last"))
    assert model.calls == 2


@each_family
@pytest.mark.parametrize("suffix", [".safetensors", ".pth"])
def test_tied_weights_stay_tied_and_export(engine, suffix, folder):
    model = TiedModel()
    train(engine, lambda r, b: r.model(b).square().mean(), model, DataLoader(torch.arange(8), 4), logdir=folder)
    assert model.head.weight is model.embedding.weight
    stored = [tensor for file in folder.glob("checkpoints/last/model-*") for tensor in load_file(file).values()]
    assert sum(map(torch.numel, stored)) == sum(map(torch.numel, model.parameters()))
    file = folder / f"rank{engine.rank}" / f"weights{suffix}"
    assert main(["export", str(folder / "checkpoints/last"), str(file)]) == 0
    fresh = TiedModel()
    fresh.load_state_dict(load_file(file) if suffix == ".safetensors" else torch.load(file, weights_only=True))
    assert_same(fresh, model, 0)


def test_a_file_put_into_a_checkpoints_folder_is_kept(tmp_path):
    Classifier(logdir=tmp_path).run()
    (tmp_path / "checkpoints/last/exported.pth").write_text("mine")
    Classifier(logdir=tmp_path, num_epochs=2, resume="auto").run()
    Classifier(logdir=tmp_path, overwrite=True).run()
    assert (tmp_path / "checkpoints/last/exported.pth").read_text() == "mine"
