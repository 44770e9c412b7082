"""Engines that subclass `Engine` or `DistributedEngine`, through the import paths and members of the first release."""

import collections
import dataclasses
import pickle

import pytest
import torch
from jobs import assert_same, classify, mlp, plain_loop, points, train
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain.conformance import check_engine
from powertrain.engines.base import Engine
from powertrain.engines.distributed import DistributedEngine
from powertrain.engines.work import Loss, Piece

OVERRIDDEN = [
    "launch",
    "prepare",
    "_place",
    "_adapt_to_trainable",
    "run_pieces",
    "_forward",
    "_backward",
    "reduce_step",
    "_local_gradients",
    "update",
    "zero_grad",
    "export_state",
    "close",
]
calls = collections.Counter()


def counting(name):
    def method(self, *args, **kwargs):
        calls[name] += 1
        return getattr(Engine, name)(self, *args, **kwargs)

    return method


Counting = type("Counting", (Engine,), {name: counting(name) for name in OVERRIDDEN})


def test_every_override_is_called():
    calls.clear()
    assert check_engine(Counting(device="cpu"), cases=["micro-batches", "resume to one device"]).passed
    assert set(calls) == set(OVERRIDDEN)
    assert calls["run_pieces"] == calls["reduce_step"] < calls["_forward"]


class Backwards(pt.Engine):
    """Owns the order of the micro-batches, and has a number of its own summed."""

    @dataclasses.dataclass(frozen=True)
    class Options(pt.Engine.Options):
        strategy: str = "forwards"

    def _place(self):
        super()._place()
        self.order, self.has_closed = [], False
        self._undo.callback(setattr, self, "has_closed", True)
        assert self.work.piece_sizes == (3, 3, 2)

    def run_pieces(self, step, forward, train):
        assert self.options.strategy == "backwards" and step.piece_count == len(step.pieces)
        super().run_pieces(dataclasses.replace(step, pieces=step.pieces[::-1]), forward, train)

    def _forward(self, piece, forward):
        assert isinstance(piece, Piece) and piece is self.piece
        self.order.append(piece.index)
        return {name: Loss(*loss) for name, loss in forward(piece).items()}

    def reduce_step(self, sums):
        outcome = super().reduce_step({**sums, ("own", "count"): 2.0})
        assert outcome.sums["own", "count"] == 2 and outcome.verdict == "update"
        return outcome


def test_a_subclass_may_reorder_micro_batches_and_keeps_its_options():
    engine = pickle.loads(pickle.dumps(Backwards(device="cpu").replace(strategy="backwards")))
    model, loader = mlp(), DataLoader(points(16), 8)
    runner = train(engine, classify, model, loader, micro_batch_size=3, self_check=False)
    assert runner.engine.order == [2, 1, 0] * 2 and runner.engine.has_closed
    assert_same(model, plain_loop(mlp(), loader))


def test_what_a_subclass_declares_is_in_force():
    class Declares(pt.Engine):
        refusals = {**pt.Engine.refusals, "SGD": "it is too plain."}  # noqa: RUF012

    with pytest.raises(pt.UnsupportedError, match="cannot serve SGD: it is too plain"):
        train(Declares(device="cpu"), classify, mlp(), DataLoader(points(8), 8))
    with pytest.raises(pt.UnsupportedError, match="Write it as a Strategy"):
        Declares(device="cpu").load_shards([])


class Acme(DistributedEngine):
    def _finish_reduction(self):
        self.collectives.average_gradients(list(self.work.module.parameters()))


@pytest.mark.engines("ddp:2")
def test_a_distributed_subclass_equals_a_plain_loop(engine):
    model, loader = mlp(), DataLoader(points(21), 8)
    train(Acme(device="cpu"), classify, model, loader, micro_batch_size=3)
    assert_same(model, plain_loop(mlp(), loader))


@pytest.mark.full
def test_a_distributed_subclass_conforms():
    report = check_engine(Acme(device="cpu"), nproc=2)
    assert {result.status for result in report.results} == {"passed"}, str(report)


def test_a_strategy_has_to_be_a_class_of_that_kind():
    for wrong in ("ddp", torch.nn.Linear):
        with pytest.raises(pt.ConfigError, match=r"subclass of powertrain\.strategy\.Strategy"):
            pt.Engine(strategy=wrong)


def test_prepare_may_set_the_workload_itself():
    class Early(pt.Engine):
        def prepare(self, work):
            self.work = work
            self.count = len(list(self.work.module.parameters()))
            super().prepare(work)

    assert train(Early(device="cpu"), classify, mlp(), DataLoader(points(8), 8)).engine.count == 4


@pytest.mark.parametrize(("sharded", "count"), [(False, 1), (True, 4)])
def test_sharded_may_be_set_on_the_instance(sharded, count):
    """Such an engine looks after the hooks on parameters, so they are not held back until the step's end."""
    engine, model, seen = Counting(device="cpu"), mlp(), []
    engine.sharded = sharded
    model[0].bias.register_hook(seen.append)
    train(engine, classify, model, DataLoader(points(8), 8), micro_batch_size=2, self_check=False)
    assert len(seen) == count
