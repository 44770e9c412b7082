"""On the ZeRO libraries and the mesh, a rank lists, loads and moves no more than its own shards."""

import contextlib
import copy
import inspect
import itertools
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from jobs import GATHERING, PARTITIONED, assert_same, classify, in_full, on, plain_loop, points, train
from torch import nn
from torch.utils.data import DataLoader

from powertrain.sharding.zero.flat_collectives import Span, all_gather_flat, redistribute
from powertrain.strategy.shards import local_shards, named_leaves

LOADER = DataLoader(points(16), 8)
WIDTH = 45
MESHES = ["tp:2", "pp:2", *in_full("tp:4:tp=2:shard=true", "pp:4:pp=2:shard=true")]
sharding = pytest.mark.engines(*(s for s in [*PARTITIONED, *GATHERING] if "ds-ddp" not in str(s)), *MESHES)


def build():
    torch.manual_seed(0)
    inner = [nn.Linear(WIDTH, WIDTH) for _ in range(6)]
    model = nn.Sequential(nn.Linear(4, WIDTH), *inner, nn.Linear(WIDTH, 3))
    model[1].bias.requires_grad_(False)
    return model, torch.optim.AdamW(model.parameters(), 0.002)


def warmed_up():
    model, optimizer = build()
    plain_loop(model, LOADER, optimizer=optimizer)
    return model, optimizer


def full_value(name, model, optimizer):
    *_, parameter, key = name.split("/")
    if parameter == "model":
        return model.get_parameter(key).detach()
    return optimizer.state[model.get_parameter(parameter)][key]


def variants(engine):
    yield engine
    if hasattr(engine.options, "narrow_weights"):
        yield engine.replace(precision="bf16", narrow_weights=True)
    if engine.name.startswith("ds-"):
        yield engine.replace(precision="bf16", narrow_weights=True, offload="cpu", cpu_adam=False)


@contextlib.contextmanager
def elements_sent():
    """The sizes of the tensors that are given to collectives, apart from pickles and small numbers."""
    sizes = []

    def counting(function):
        def counted(*args, **kwargs):
            is_pickle = any("pickle" in frame.function or "outline" in frame.function for frame in inspect.stack(0)[:3])
            sizes.extend(a.numel() for a in args if isinstance(a, torch.Tensor) and not is_pickle)
            return function(*args, **kwargs)

        return counted

    with contextlib.ExitStack() as undo:
        for name in ("broadcast", "all_reduce", "all_gather", "all_gather_into_tensor", "all_to_all_single"):
            undo.enter_context(mock.patch.object(dist, name, counting(getattr(dist, name))))
        yield sizes


@sharding
def test_blank_weights_and_state_are_filled_shard_by_shard_before_the_first_step(engine):
    source, source_optimizer = warmed_up()
    shares = []

    def fill(runner):
        shards = runner.engine.local_shards()
        for section in ("model/", "optimizers/"):  # a subset at a time, in the very tensors that were listed
            chosen = [shard for shard in shards if shard.name.startswith(section) and shard.tensor.ndim]
            for shard in chosen:
                shard.tensor.copy_(shard.within(full_value(shard.name, source, source_optimizer)))
            runner.engine.load_shards(chosen)
            shares.append(sum(shard.tensor.numel() for shard in chosen) / sum(map(torch.numel, source.parameters())))

    def run(engine, is_blank):
        model, optimizer = warmed_up()
        for parameter in model.parameters() if is_blank else ():
            for value in (parameter.data, *optimizer.state.get(parameter, {}).values()):
                if value.ndim:
                    value.fill_(torch.nan)
        callbacks = [on(experiment_start=fill)] if is_blank else []
        train(engine, classify, model, LOADER, optimizer=optimizer, callbacks=callbacks)
        return model

    filled = [run(variant, is_blank=True) for variant in variants(engine)]
    expected, optimizer = warmed_up()
    assert_same(filled[0], plain_loop(expected, LOADER, optimizer=optimizer))
    for model, variant in list(zip(filled, variants(engine)))[1:]:
        assert_same(model, run(variant, is_blank=False), 0)
    assert max(shares[::2]) < 1 / engine.world_size + 0.1
    assert max(shares[1::2]) < 2 * (1 / engine.world_size + 0.1)


@sharding
def test_the_shards_cover_each_tensor_and_listing_them_moves_none(engine):
    def check(runner):
        with elements_sent() as sizes:
            state = runner.engine.export_state()
            shards = list(local_shards(state))
        assert max(sizes, default=0) < WIDTH
        places = {(s.name, s.global_shape, s.offsets, s.tensor.shape) for s in shards}
        places = set().union(*runner.engine.gather_from_all(places))
        for name, value in named_leaves(state):
            if hasattr(value, "shape"):
                counts = torch.zeros(value.shape)
                for _, shape, offsets, size in (place for place in places if place[0] == name):
                    counts.view(shape)[tuple(slice(start, start + n) for start, n in zip(offsets, size))] += 1
                assert counts.eq(1).all(), name

    for variant in list(variants(engine))[:2]:
        model, optimizer = warmed_up()
        model[1].register_buffer("table", torch.ones(WIDTH, WIDTH))
        model[2].bias.requires_grad_(False)  # it has state
        del optimizer.state[model[3].bias]
        callbacks = [on(experiment_start=check, step_end=check)]
        train(variant, classify, model, LOADER, optimizer=optimizer, callbacks=callbacks, max_steps=1)


@pytest.mark.engines("ds-zero2:2", "ds-zero3:2")
def test_start_events_see_the_weights_and_the_state_of_a_run_that_goes_on(engine):
    model, optimizer = warmed_up()
    expected = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))

    def look(runner):
        with runner.engine.full_parameters():
            found = runner.model.state_dict(), runner.optimizer.state_dict()["state"]
            torch.testing.assert_close(found, expected, atol=0, rtol=0, check_device=False)

    engine = engine.replace(precision="bf16", narrow_weights=True)
    train(engine, classify, model, LOADER, optimizer=optimizer, callbacks=[on(experiment_start=look)], max_steps=1)


class Factored(torch.optim.Optimizer):
    """Keeps a list with a sum of squares along each dimension of a weight."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for weight in (weight for group in self.param_groups for weight in group["params"] if weight.grad is not None):
            matrix = weight.grad.view(len(weight), -1)
            sums = self.state[weight].setdefault("sums", [matrix.new_ones(size) for size in matrix.shape])
            sums[0] += matrix.square().sum(1)
            sums[1] += matrix.square().sum(0)
            weight -= 0.1 * (matrix / torch.outer(*sums).sqrt()).view_as(weight)


@pytest.mark.engines("fs-ddp:2")
def test_state_of_another_shape_than_the_weights_stays_on_its_rank(engine):
    def add_one(runner):
        shards = [shard for shard in runner.engine.local_shards() if "/sums/" in shard.name]
        counts.append(sum(runner.engine.gather_from_all(len(shards))))
        runner.engine.load_shards([shard for shard in shards if shard.tensor.add_(1).numel()])

    def add_one_plainly():
        for state in optimizer.state.values():
            torch._foreach_add_(state["sums"], 1)

    def stepped_once():
        model = nn.Sequential(nn.Linear(4, 7, bias=False), nn.Linear(7, 3, bias=False))
        torch.manual_seed(0)
        model.apply(lambda layer: isinstance(layer, nn.Linear) and layer.reset_parameters())
        optimizer = Factored(model.parameters())
        return plain_loop(model, LOADER, optimizer=optimizer), optimizer

    counts = []
    model, optimizer = stepped_once()
    callbacks = [on(experiment_start=add_one, step_end=add_one)]
    train(engine, classify, model, LOADER, optimizer=optimizer, callbacks=callbacks)
    expected, optimizer = stepped_once()
    for batch in LOADER:
        add_one_plainly()
        plain_loop(expected, [batch], optimizer=optimizer)
    assert_same(model, expected)
    assert counts == [4] * 3


@pytest.mark.engines("ds-zero2:2", *in_full("ds-zero2:3"))
def test_flat_shards_of_any_sizes_and_order_are_cut_anew_and_all_gathered(engine):
    collectives, choices = engine.context.collectives, random.Random(0)

    def layout(numel):
        if choices.random() < 0.3:
            return [Span.even(numel, rank, collectives.size) for rank in range(collectives.size)]
        cuts = sorted([0, numel, *(choices.randint(0, numel) for _ in range(collectives.size - 1))])
        spans = [Span(start, stop - start) for start, stop in itertools.pairwise(cuts)]
        return choices.sample(spans, len(spans))

    for numel in [0, 1, 2, 5, 12] * 4:
        full = torch.arange(1, numel + 1, dtype=choices.choice([torch.bfloat16, torch.float64, torch.int8]))
        sources, target = layout(numel), layout(numel)[engine.rank]
        own = sources[engine.rank]
        assert torch.equal(redistribute(collectives, own.of(full), own, target), target.of(full))
        assert torch.equal(all_gather_flat(collectives, sources, own.of(full), full.shape, full.dtype).cpu(), full)
