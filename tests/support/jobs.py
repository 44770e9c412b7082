"""Small jobs that several test files use."""

import contextlib
import logging
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import powertrain as pt
from powertrain.engines.registry import PRESETS

ROOT = Path(__file__).parents[2]
SMALL_BERT = "google/bert_uncased_L-2_H-128_A-2"
ON_A_CPU = [name for name, preset in PRESETS.items() if not preset.needs_cuda and name != "auto"]


def real_data(name):
    if "POWERTRAIN_DATA" not in os.environ:
        pytest.skip("POWERTRAIN_DATA is not set")
    return Path(os.environ["POWERTRAIN_DATA"]) / name


def in_full(*specs):
    return [pytest.param(spec, marks=pytest.mark.full) for spec in specs]


def on_one_engine(*cases):
    """Further cases of a test, which only the whole matrix repeats on each of its engines."""
    return [pytest.param(case, marks=pytest.mark.one_engine) for case in cases]


PARTITIONED = ["ds-zero2:2", "colossal-zero2:2", "fs-ddp:2"]
PARTITIONED += in_full("ds-ddp:2", "ds-zero1:3", "ds-zero2:3", "colossal-zero1:3", "colossal-zero2:3", "fs-ddp:3")
GATHERING = ["ds-zero3:2", "fs-fddp:2", *in_full("ds-zero3:3", "fs-fddp:3")]
FAMILIES = ["de", "ddp:2", "fsdp:2", "fs-pp", "ds-zero2:2"]
FAMILIES += in_full("ds-zero3:2", "fs-ddp:2", "fs-fddp:2", "colossal-zero2:2", "accelerate:2", "xla-ddp:2")
FAMILIES += in_full("tp:2", "pp:2")
each_family = pytest.mark.engines(*FAMILIES, *in_full("dp"))
everywhere = pytest.mark.engines(*each_family.args, "ddp:3", *in_full("fsdp:3"), *PARTITIONED[3:], *GATHERING[2:])


def also_in_full(marker, *specs):
    """Runs a test on ``specs``, and in the whole matrix on the marker's other engines too."""
    others = [spec if isinstance(spec, str) else spec.values[0] for spec in marker.args]
    return pytest.mark.engines(*specs, *in_full(*(spec for spec in others if spec not in specs)))


def processes(count):
    """The options for so many. With fewer GPUs than that, they share them."""
    return {"nproc": count} | ({"backend": "gloo"} if 0 < torch.cuda.device_count() < count else {})


def points(count=22, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 4, generator=generator)
    return TensorDataset(x, (x[:, 0] > 0).long() + (x[:, 1] > 0).long())


def mlp():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 3))


def identity(engine, width=1):
    """Tensor parallel refuses a model without a layer to cut, so there it is a matrix."""
    if engine.name != "tp":
        return nn.Identity()
    layer = nn.Linear(width, width, bias=False)
    nn.init.eye_(layer.weight)
    return layer


class Classifier(pt.Runner):
    """Three steps an epoch."""

    verbose = False

    def get_loaders(self):
        return {"train": DataLoader(points(), 8, shuffle=True), "valid": DataLoader(points(7, 1), 4)}

    def get_model(self):
        return mlp()

    def get_optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), 0.05)

    def get_callbacks(self):
        return [pt.AccuracyCallback()]

    def handle_batch(self, batch):
        x, y = batch
        self.batch = {"logits": self.model(x), "targets": y}
        return F.cross_entropy(self.batch["logits"], y)


class Scripted(pt.Runner):
    """Takes the body of handle_batch as `handle(runner, batch)`."""

    verbose = False

    def __init__(self, handle, **settings):
        super().__init__(**settings)
        self.handle = handle

    def handle_batch(self, batch):
        return self.handle(self, batch)


def on(**handlers):
    """A callback from functions: `on(step_end=lambda runner: ...)`."""
    return type("On", (pt.Callback,), {f"on_{name}": staticmethod(call) for name, call in handlers.items()})()


def train(engine, handle, model, loader, lr=0.1, **arguments):
    runner = Scripted(handle, engine=engine)
    arguments["optimizer"] = arguments.get("optimizer") or torch.optim.SGD(model.parameters(), lr)
    runner.train(model=model, loaders=loader if isinstance(loader, dict) else {"train": loader}, **arguments)
    return runner


def classify(runner, batch):
    return F.cross_entropy(runner.model(batch[0]), batch[1])


def plain_loop(model, batches, loss=None, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    for batch in batches:
        optimizer.zero_grad()
        (loss(model, batch) if loss else F.cross_entropy(model(batch[0]), batch[1])).backward()
        optimizer.step()
    return model


def assert_same(actual, expected, tolerance=1e-5):
    actual, expected = (m.state_dict() if isinstance(m, nn.Module) else m for m in (actual, expected))
    torch.testing.assert_close(dict(actual), dict(expected), atol=tolerance, rtol=0)


def python(*arguments, check=True, cwd=None, env=None):
    env = {**os.environ, **(env or {})}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=env, stdin=subprocess.DEVNULL)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


@contextlib.contextmanager
def warnings_heard():
    """As caplog, which the tests that share a launch cannot take."""
    heard, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: heard.append(record.getMessage())
    logging.getLogger("powertrain").addHandler(handler)
    try:
        yield heard
    finally:
        logging.getLogger("powertrain").removeHandler(handler)


def alarms_in(text):
    """The lines in which a run says that the script is likely to be wrong."""
    signs = "how the batch is split|has no effect|will fail|stepped once|[Tt]he ranks"
    return re.findall(f".*(?:{signs}).*", text)


def files_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def import_peft():
    """It imports bitsandbytes, which would ask the hub for a kernel."""
    with mock.patch("kernels.get_kernel"):
        import bitsandbytes  # noqa: F401
    import peft

    return peft
