"""Ranks that have all called the same blocks stop announcing them, and stay right when one then calls others."""

import collections
from unittest import mock

import pytest
import torch
from jobs import assert_same, in_full, on, plain_loop, points, train
from torch import nn
from torch.nn import functional as F

from powertrain.distributed.collectives import group

gathering = pytest.mark.engines("fsdp:2", "ds-zero3:2", *in_full("fsdp:3", "fs-fddp:2", "tp:4:tp=2:shard=true"))
X, Y = points(12).tensors
USUAL = (0, 1, 2, 3)
PATHS = {
    "skips a block": (0, 2, 3),
    "ends early": (0, 1),
    "repeats a block": (0, 1, 1, 2, 3),
    "goes round again": (0, 1, 2, 3, 0, 1),
    "takes another order": (3, 1, 0, 2),
}


class Blocks(nn.Module):
    def __init__(self, count=4):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)) for _ in range(count))

    def forward(self, x, path):
        for index in path:
            x = x + self.blocks[index](x)
        return x


def loss_of(model, rows, path):
    return F.cross_entropy(model(X[rows.cpu()].to(rows.device), path), Y[rows.cpu()].to(rows.device))


def run(engine, model, path_of, steps, micro_batch_size=2, **arguments):
    """`path_of(step, first row)` gives a micro-batch's blocks."""

    def handle(runner, rows):
        return loss_of(runner.model, rows, path_of(runner.step, int(rows[0])))

    if engine.name == "tp":
        engine = engine.replace(block_classes="Sequential")
    data = [torch.arange(12)] * steps
    return train(engine, handle, model, data, micro_batch_size=micro_batch_size, self_check=False, **arguments)


@gathering
@pytest.mark.parametrize("who", ["one", "all"])
def test_a_late_change_of_path_gives_a_plain_loops_result(engine, who):
    unusual = dict(zip(range(3, 99, 4), PATHS.values()))

    def path_of(step, row):
        return unusual.get(step, USUAL) if who == "all" or row == 2 else USUAL

    expected, steps = Blocks(), max(unusual) + 2
    optimizer = torch.optim.SGD(expected.parameters(), 0.1)
    for step in range(steps):
        optimizer.zero_grad()
        for rows in torch.arange(12).split(2):
            (loss_of(expected, rows, path_of(step, int(rows[0]))) / 6).backward()
        optimizer.step()
    with mock.patch("powertrain.distributed.collectives.usual_calls._MOST_REPEATS", 2):  # so that each comes unawares
        assert_same(run(engine, Blocks(), path_of, steps).model, expected)


@pytest.mark.engines("fsdp:2", "ds-zero3:2")
def test_a_rare_collective_within_a_block_that_is_called_twice(engine):
    model, twice, steps = Blocks(2), (0, 1, 0, 1), []

    def path_of(step, row):
        steps.append(step)
        return twice

    model.blocks[1][0].register_forward_pre_hook(lambda *_: engine.barrier() if steps[-1] == 3 else None)
    expected = plain_loop(Blocks(2), [torch.arange(12)] * 5, lambda model, rows: loss_of(model, rows, twice))
    assert_same(run(engine, model, path_of, 5, 6).model, expected)


def headers_by_step(engine, model, path_of, steps, micro_batch_size):
    counts, at = collections.Counter(), [None]
    announce = group.all_reduce_header

    def counted(*arguments):
        counts[at[0]] += 1
        return announce(*arguments)

    note = on(batch_start=lambda runner: at.__setitem__(0, runner.step))
    with mock.patch.object(group, "all_reduce_header", counted):
        run(engine, model, path_of, steps, micro_batch_size, callbacks=[note])
    return [counts[step] for step in range(steps)]


@pytest.mark.engines("fsdp:2", "ds-zero3:2")
@pytest.mark.parametrize("blocks", [2, 8])
@pytest.mark.parametrize(("micro_batch_size", "micro_batches"), [(6, 1), (2, 3)])
def test_the_usual_model_has_one_header_a_micro_batch(engine, blocks, micro_batch_size, micro_batches):
    counts = headers_by_step(engine, Blocks(blocks), lambda *_: range(blocks), 5, micro_batch_size)
    assert counts[2:4] == [micro_batches] * 2


@pytest.mark.engines("fsdp:2")
def test_ranks_that_keep_differing_go_on_announcing_and_a_new_habit_is_learnt(engine):
    def path_of(step, row):
        return (0, 1) if step >= 6 else (0, 2, 3) if row else USUAL

    counts = headers_by_step(engine, Blocks(), path_of, 11, 6)
    assert min(counts[2:6]) > len(USUAL)
    assert counts[8:10] == [1, 1]
