"""A micro-batch that is skipped, or fails midway, on engines whose ranks wait for each other within the model."""

import pytest
import torch
from jobs import assert_same, in_full, plain_loop, points
from torch import nn
from torch.nn import functional as F

import powertrain as pt
from powertrain.compute.workload import Loss, MicroBatch, Step, Workload

X, Y = points(16).tensors
MESHES = in_full("fsdp:3", "pp:3", "tp:4:tp=2", "tp:4:tp=2:shard=true", "pp:4:pp=2", "pp:4:pp=2:shard=true")


class Refused(Exception):
    pass


class Fragile(nn.Module):
    fails = False

    def __init__(self, inputs, outputs):
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)

    def forward(self, x):
        x = self.linear(x)
        if self.fails:
            raise Refused
        return x.tanh()


def build():
    torch.manual_seed(0)
    return nn.Sequential(Fragile(4, 6), Fragile(6, 6), Fragile(6, 6), Fragile(6, 3))


def run(engine, steps):
    """Each step says for some of its micro-batches how they go wrong. Gives the model, and the rows that counted."""
    model = build()
    work = Workload(model, optimizers={"main": torch.optim.SGD(model.parameters(), 0.1)}, objectives={"loss": ["main"]})
    count, counted = 2 * engine.data_size, []

    def forward(micro_batch):
        rows, fault = micro_batch.batch
        micro_batch.weight, x, y = float(len(rows)), X[rows].to(engine.device), Y[rows].to(engine.device)
        for number, layer in enumerate(model):
            layer.fails = fault == number
        try:
            if fault == "half":
                model[1](model[0](x))
            elif fault != "skip":
                return {"loss": Loss(F.cross_entropy(model(x), y), micro_batch.weight)}
        except (Refused, pt.UnsupportedError):  # the second from a stage that an earlier one has left waiting
            pass
        return {"loss": Loss(torch.zeros((), device=engine.device, requires_grad=True) * 1, 0.0)}

    engine.prepare(work)
    for faults in steps:
        parts = [([2 * index, 2 * index + 1], faults.get(index, faults.get("all"))) for index in range(count)]
        own = range(2 * engine.data_rank, 2 * engine.data_rank + 2)
        engine.forward_backward(
            Step([MicroBatch(parts[i], 2, i, i, 2) for i in own], 2 * count, count), forward, train=True
        )
        if engine.reduce_step({}).verdict == "update":
            engine.update()
        engine.zero_grad()
        counted.append([row for rows, fault in parts if fault is None for row in rows])
    engine.close()
    for layer in model:
        layer.fails = False
    return model, counted


def assert_the_others_count(engine, fault):
    steps = [{"all": fault}, {0: fault}, {}, {1: fault}, {"all": fault}, {2: fault, 1: "skip"}, {}]
    model, counted = engine.launch(lambda: run(engine, steps))
    assert_same(model, plain_loop(build(), [(X[rows], Y[rows]) for rows in counted if rows]))


@pytest.mark.engines("fsdp:2", "tp:2", "pp:2", "fs-pp", *MESHES)
@pytest.mark.parametrize("fault", ["skip", "half", 0, 2, 3])
def test_the_other_micro_batches_count_as_ever(engine, fault):
    assert_the_others_count(engine := engine.replace(), fault)
    assert engine.name != "pp" or engine.strategy.pipeline.trace.why_no_overlap is None


@pytest.mark.engines("fsdp:2", *in_full("tp:4:tp=2:shard=true", "pp:4:pp=2:shard=true"))
@pytest.mark.parametrize("fault", ["skip", "half", 2])
def test_also_where_the_blocks_are_promised_to_be_static(engine, fault):
    assert_the_others_count(engine.replace(static_blocks=True), fault)
