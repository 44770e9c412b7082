"""The engine's collectives on real processes, against what one process computes from all the ranks' values."""

import contextlib
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from jobs import assert_same, classify, in_full, mlp, on, plain_loop, points, train
from torch import nn
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain.distributed import collectives

pytestmark = pytest.mark.portable

plain = pytest.mark.engines("ddp:2", *in_full("ddp:3"))
REFERENCES = {"sum": torch.sum, "mean": lambda rows, dim: rows.sum(dim) / len(rows), "min": torch.amin}
REFERENCES["max"] = torch.amax


@contextlib.contextmanager
def as_in_a_large_job():
    """Small jobs take a shorter way for a few numbers. This one must gather nothing."""
    with (
        mock.patch.object(collectives.header, "MOST_FOR_ONE_HOP", 0),
        mock.patch.object(collectives.tensors, "MOST_FOR_ONE_HOP", 0),
        mock.patch.multiple(dist, all_gather=None, all_gather_object=None, all_to_all_single=None),
    ):
        yield


each_way = pytest.mark.parametrize("way", [contextlib.nullcontext, as_in_a_large_job])


@plain
@each_way
def test_reduce_gives_the_values_and_types_of_torchs_reductions(engine, way):
    ranks = torch.arange(engine.world_size)[:, None]
    floats = (ranks * torch.tensor([1.0, -2.5, 0.0, 1.0])).to(engine.device)
    floats[1, 2], floats[0, 3] = math.nan, math.inf
    cases = [floats, floats.bfloat16(), floats[:, 1].double(), floats[:, :0], ranks.to(torch.int16) - 1, ranks > 0]
    with way():
        for rows in cases:
            for op, reference in REFERENCES.items():
                torch.testing.assert_close(engine.reduce(rows[engine.rank], op), reference(rows, 0), equal_nan=True)
        assert engine.reduce(torch.tensor(1j * engine.rank), "sum") == 1j * ranks.sum()
        assert engine.reduce(engine.rank, "max") == engine.world_size - 1


@pytest.mark.engines("ddp:2", "fsdp:2", *in_full("ddp:3", "fsdp:3", "ds-zero3:2"))
@pytest.mark.parametrize("op", ["sum", "min", "max"])
def test_a_loss_on_a_reduced_tensor_is_the_plain_loops_also_beside_padding(engine, op):
    def loss(model, x, reduce=lambda own, op: own):
        outputs = model(x)
        return (outputs - reduce(REFERENCES[op](outputs, 0), op)).square().mean()

    x = points(7).tensors[0]
    batches = [x[:6], x[6:], x[:1].repeat(engine.world_size, 1)]  # all but one rank pad; the ranks tie
    runner = train(engine, lambda runner, batch: loss(runner.model, batch, engine.reduce), mlp(), batches, lr=0.01)
    expected = mlp()
    assert_same(runner.model, plain_loop(expected, batches, loss, torch.optim.SGD(expected.parameters(), 0.01)))


@plain
def test_a_rank_that_skips_a_callback_joins_its_collectives(engine):
    seen = []

    def look(runner):
        engine.barrier()
        large = engine.broadcast(torch.ones(2**15, device=engine.device))
        seen.append((engine.reduce(3.0).item(), engine.reduce(torch.tensor(-2), "max").item(), large.sum().item()))

    def handle(runner, x):
        assert engine.reduce(torch.ones(5 if runner.is_padding else ())) == 1  # a padding rank's does not count
        return runner.model(x).sum()

    train(engine, handle, mlp(), [points(1).tensors[0]], callbacks=[on(batch_end=look)])
    assert seen == ([] if engine.rank else [(3.0, -2, 2**15)])


@pytest.mark.engines("fsdp:2")
def test_lockstep_in_a_large_job_gathers_nothing(engine):
    def enter(runner):
        if runner.step == 1:
            stack.enter_context(mock.patch.object(collectives.header, "MOST_FOR_ONE_HOP", 0))
            stack.enter_context(mock.patch.object(collectives.GroupCollectives, "_all_gather_pickles", None))

    loader = DataLoader(points(17), 8)
    with contextlib.ExitStack() as stack:
        leave = on(step_end=enter, loader_end=lambda runner: stack.close())
        runner = train(engine.replace(min_block_parameters=1), classify, mlp(), loader, callbacks=[leave])
    assert_same(runner.model, plain_loop(mlp(), loader))


@plain
def test_broadcast_sends_a_large_tensor_once_and_gives_every_rank_a_copy(engine):
    large = torch.arange(2.0**16, device=engine.device).view(4, 16, 32, 32).to(memory_format=torch.channels_last)
    value = {"large": large, "tied": large, "gaps": large[:, ::2].cpu(), "small": [large[0, 0, 0] > 3, "text"]}
    value["parameter"] = nn.Parameter(torch.ones(2**15))
    with as_in_a_large_job(), mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as sent:
        received = engine.broadcast(value if engine.rank == 1 else None, source=1)
    assert received["small"].pop() == value["small"].pop()
    torch.testing.assert_close(received, value)
    assert received["large"] is received["tied"] is not large and received["large"].stride() == large.stride()
    assert type(received["parameter"]) is nn.Parameter and received["parameter"].requires_grad
    pickle, *tensors = (call.args[0].nbytes for call in sent.call_args_list)
    assert pickle < 2**12 and tensors == [large.nbytes, large.nbytes // 2, 2**17]


@plain
def test_calls_that_do_not_match_raise_on_every_rank(engine):
    rank = engine.rank
    for call, message in [
        (lambda: engine.reduce(torch.ones(rank + 1)), r"same op, shape.* \(1,\) torch.float32.* \(2,\)"),
        (lambda: engine.reduce(1.0, "min" if rank else "max"), "the max of .* the min of"),
        (lambda: engine.reduce(1.0) if rank else engine.barrier(), "different collectives"),
        (lambda: engine.broadcast(1, source=rank), "different sources"),
        (lambda: engine.broadcast(1, source=engine.world_size), "source must be"),
    ]:
        with pytest.raises(pt.ConfigError, match=message):
            call()
    assert engine.gather_objects(rank) == list(range(engine.world_size))


@plain
@each_way
def test_the_ranks_agree_without_a_gather(engine, way):
    world, rank, last = engine.runtime.world, engine.rank, engine.world_size - 1
    with way():
        assert world.is_same({"a": 1}) and not world.is_same(rank == last)
        assert world.on_any_rank(rank == last) and not world.on_any_rank(False)
        assert world.first_of("x" * rank or None) == "x" and world.first_of(None) is None
        assert world.max_of([rank, -rank]) == [last, 0]
        assert world.union("aba") == ["a", "b"]
        assert world.union([rank, "all"]) == [0, "all", *range(1, last + 1)]
    with mock.patch.object(collectives.base, "_MOST_BROADCASTS", 0):
        assert world.union([rank, "all"]) == [0, "all", *range(1, last + 1)]
