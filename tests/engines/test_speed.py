"""What makes a step fast, counted and not timed."""

import collections
import contextlib
import itertools
import os
import sys
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from jobs import ROOT, assert_same, classify, each_family, mlp, on, plain_loop, points, python, train, warnings_heard
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

import powertrain as pt
from powertrain.compat.c10d import collective_counts
from powertrain.compute import allocator, devices
from powertrain.compute.backend_flags import without_tf32

READS = ("item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__")
COLLECTIVES = ("all_reduce", "all_gather", "all_gather_object", "broadcast", "barrier", "all_gather_into_tensor")
COLLECTIVES += ("all_to_all_single",)
PACKAGE = str(ROOT / "powertrain")


def is_ours():
    return sys._getframe(2).f_code.co_filename.startswith(PACKAGE)


@contextlib.contextmanager
def counting():
    """Powertrain's own calls. To it every tensor seems to be on a GPU, so that its code for one runs."""
    counts = collections.Counter()

    def counted(kind, call):
        def spy(*args, **kwargs):
            counts[kind] += is_ours()
            return call(*args, **kwargs)

        return spy

    with contextlib.ExitStack() as undo:
        places = {"is_cpu": property(lambda _: not is_ours()), "is_cuda": property(lambda _: is_ours())}
        undo.enter_context(mock.patch.multiple(torch.Tensor, **places))
        for owner, names, kind in ((torch.Tensor, READS, "reads"), (dist, COLLECTIVES, "collectives")):
            for name in names:
                undo.enter_context(mock.patch.object(owner, name, counted(kind, getattr(owner, name))))
        yield counts


def in_a_steady_step(engine, model, callbacks=(), **settings):
    seen = {}

    class Counted(pt.SupervisedRunner):
        def handle_batch(self, batch):
            seen.setdefault(self.step, collections.Counter(counts))
            return super().handle_batch(batch)

    with counting() as counts:
        Counted(engine=engine, verbose=False, grad_clip_norm=1.0, **settings).train(
            model=model,
            criterion=nn.CrossEntropyLoss(),
            optimizer=torch.optim.Adam(model.parameters()),
            loaders={"train": DataLoader(points(40), 8)},
            callbacks=[pt.AccuracyCallback(topk=(1, 2)), *callbacks],
        )
    return seen[4] - seen[3]


@pytest.mark.engines("de", "ddp:2", "fsdp:2", "ds-zero2:2")
@pytest.mark.parametrize("micro_batch_size", [None, 2])
def test_a_step_has_one_read_and_one_collective_of_our_own(engine, micro_batch_size):
    engine = engine.replace(static_blocks=True) if engine.shards_weights else engine
    callbacks = [pt.PrecisionRecallF1Callback(), pt.ThroughputCallback()]
    counts = in_a_steady_step(engine, mlp(), callbacks, micro_batch_size=micro_batch_size)
    assert counts == collections.Counter(reads=1, collectives=int(engine.world_size > 1))


@pytest.mark.engines("ddp:2")
def test_what_costs_one_more_collective(engine):
    """BatchNorm's stands for DDP's own broadcast of the buffers. That after user code is on the host."""
    assert in_a_steady_step(engine, nn.Sequential(nn.BatchNorm1d(4), mlp())) == {"reads": 1, "collectives": 2}
    assert in_a_steady_step(engine, mlp(), [on(step_end=lambda runner: None)])["collectives"] == 2


@pytest.mark.engines("ddp:2")
@pytest.mark.parametrize("sync_bn", [False, True])
def test_ddps_own_reducer_reduces_once_an_update_into_its_buckets(engine, sync_bn):
    """The default process group is DDP's alone. With sync_bn its reducer runs after backward."""
    counts = []

    def look(runner):
        counts.append(collective_counts()[dist.group.WORLD.group_name])
        assert len({p.grad.untyped_storage().data_ptr() for p in runner.model.parameters()}) == 1
        assert not runner.engine.strategy.reducer.ddp.find_unused_parameters

    model, loader = nn.Sequential(nn.BatchNorm1d(4), mlp()), DataLoader(points(40), 8)
    train(engine.replace(sync_bn=sync_bn), classify, model, loader, micro_batch_size=2, callbacks=[on(step_end=look)])
    assert [after - before for before, after in itertools.pairwise(counts[1:])] == [1, 1, 1]


@pytest.mark.engines("ddp:2", "ddp:3")
def test_a_wide_model_in_several_buckets_agrees(engine):
    def wide():
        torch.manual_seed(3)
        return nn.Sequential(nn.Linear(4, 400), nn.Tanh(), nn.Linear(400, 400), nn.Tanh(), nn.Linear(400, 3))

    loader = DataLoader(points(), 8)
    assert_same(train(engine.replace(bucket_cap_mb=0.1), classify, wide(), loader).model, plain_loop(wide(), loader))


def convnet():
    torch.manual_seed(2)
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Conv2d(4, 3, 3), nn.Flatten(), nn.Linear(12, 3))


IMAGES = DataLoader(TensorDataset(torch.linspace(-9, 9, 14 * 72).sin().view(14, 2, 6, 6), torch.arange(14) % 3), 6)


@each_family
def test_the_tunings_change_no_result_and_leave_no_trace(engine):
    layouts, model = [], convnet()
    model[2].register_forward_hook(lambda _, args, __: layouts.append(args[0].stride(1)))
    engine = engine.replace(channels_last=True, keep_freed_memory=allocator.has_glibc())
    model = train(engine, classify, model, IMAGES).model
    assert set(layouts) <= {1} or engine.device.type == "xla"
    assert_same(model, plain_loop(convnet(), IMAGES))
    assert all(parameter.is_contiguous() for parameter in model.parameters())
    assert model[0](IMAGES.dataset[:2][0]).is_contiguous()


@each_family
def test_a_short_last_batch_is_not_compiled_again(engine, folder):
    graphs, counts = [], []
    torch.compiler.reset()
    try:
        engine = engine.replace(compile={"backend": lambda graph, _: graphs.append(graph) or graph.forward})
    except pt.UnsupportedError:
        assert engine.name == "xla-ddp"
        return
    loader, note = DataLoader(points(22), 8), on(step_end=lambda runner: counts.append(len(graphs)))
    train(engine, classify, mlp(), loader, callbacks=[note], num_epochs=2, logdir=folder)
    assert 0 < counts[1] == counts[-1]
    assert_same(pt.load_weights(folder / "checkpoints/last"), plain_loop(mlp(), [*loader, *loader]))


@pytest.mark.full
def test_the_real_compiler_agrees():
    model = train(pt.get_engine("cpu", compile=True), classify, convnet(), IMAGES).model
    assert_same(model, plain_loop(convnet(), IMAGES))


def test_fused_sgd_takes_a_layer_whose_first_gradient_comes_late():
    def loss(model, batch):
        hidden = model[:2](batch[0])
        return F.cross_entropy(hidden[:, :3] if len(batch[0]) == 8 else model[2](hidden), batch[1])

    def sgd(model):
        return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, nesterov=True, weight_decay=0.01)

    loader, model, expected, kernels = DataLoader(points(), 8), mlp(), mlp(), []
    look = on(step_end=lambda runner: kernels.append(runner.optimizer.param_groups[0]["fused"]))
    train("cpu", lambda r, b: loss(r.model, b), model, loader, optimizer=sgd(model), callbacks=[look], num_epochs=2)
    assert kernels == [True] * 6
    assert_same(model, plain_loop(expected, [*loader, *loader], loss, sgd(expected)))


@pytest.mark.parametrize("rows", [None, [5, -1, 2, 7, 7, 0], torch.tensor([3, 1, 4])])
def test_tensor_data_is_indexed_a_piece_at_once(rows):
    data = points() if rows is None else Subset(Subset(points(), range(2, 22)), rows)
    loader, seen = DataLoader(data, 4), []
    expected = list(loader)
    with mock.patch.object(TensorDataset, "__getitem__", side_effect=AssertionError):
        train("cpu", lambda runner, batch: seen.append(batch) or classify(runner, batch), mlp(), loader)
    torch.testing.assert_close(seen, expected, rtol=0, atol=0)


@pytest.mark.every_torch
@pytest.mark.parametrize("sample", [(torch.ones(4), torch.tensor(1)), (torch.ones(4), 1), [torch.ones(4)]], ids=str)
@pytest.mark.parametrize("registered", [{}, {torch.Tensor: lambda batch, **_: torch.stack(batch) + 1}], ids=["", "own"])
def test_samples_are_collated_as_by_torch(sample, registered):
    loader, seen = DataLoader([sample] * 3, 2), []
    with mock.patch.dict(torch.utils.data._utils.collate.default_collate_fn_map, registered):
        train("cpu", lambda runner, batch: seen.append(batch) or runner.model(batch[0]).sum(), mlp(), loader)
        torch.testing.assert_close(seen, list(loader), rtol=0, atol=0)
    assert {type(batch) for batch in seen} == {list}


class WorkerIds(Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.ones(4), os.getpid()


@pytest.mark.once
@pytest.mark.parametrize(("persistent", "count"), [(True, 1), (False, 3)])
def test_workers_are_kept_if_the_loader_says_so_and_end_with_the_run(persistent, count):
    workers = set()
    loader = DataLoader(WorkerIds(), 2, num_workers=1, persistent_workers=persistent)
    train("cpu", lambda r, batch: workers.add(int(batch[1][0])) or r.model(batch[0]).sum(), mlp(), loader, num_epochs=3)
    assert len(workers) == count
    assert not any(os.path.exists(f"/proc/{worker}") for worker in workers)


def test_tensor_data_that_is_replaced_within_an_epoch():
    data, seen = TensorDataset(torch.zeros(6, 4)), []
    grow = on(step_end=lambda runner: setattr(data, "tensors", (data.tensors[0] + 1,)))
    handle = lambda runner, batch: seen.append(int(batch[0][0, 0])) or runner.model(batch[0]).sum()  # noqa: E731
    train("cpu", handle, mlp(), DataLoader(data, 2), callbacks=[grow])
    assert seen == [0, 1, 2]


def test_a_set_smaller_than_its_batch_size_is_compiled_with_its_channels_last():
    strides = []

    def backend(graph, _):
        strides.extend(node.kwargs.get("memory_format") for node in graph.graph.nodes)
        return graph.forward

    torch.compiler.reset()
    engine = pt.get_engine("cpu", compile={"backend": backend}, channels_last=True)
    train(engine, classify, convnet(), DataLoader(IMAGES.dataset, 100))
    assert torch.channels_last in strides


@pytest.mark.parametrize("options", [{}, {"channels_last": True}, {"compile": {"backend": "eager"}}])
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_run_says_if_a_speed_option_changes_its_dropout(options, dropout):
    model = convnet()
    model.insert(1, nn.Dropout(dropout))
    with warnings_heard() as heard:
        train(pt.get_engine("cpu", **options), classify, model, IMAGES)
    assert sum("for the same masks" in line for line in heard) == bool(options and dropout)


def test_the_next_batch_is_sent_before_the_step_waits_for_its_numbers():
    events = []

    class Ahead(pt.Engine):
        copies_ahead = True

        def send_ahead(self, batch):
            events.append("send")
            return lambda: events.append("arrive") or batch

        def reduce_gradients(self, reported):
            events.append("wait")
            return super().reduce_gradients(reported)

    def noisy(runner, batch):
        return classify(runner, [batch[0] + torch.randn_like(batch[0]), batch[1]])

    loader = DataLoader(points(), 8, shuffle=True)
    assert_same(train(Ahead(device="cpu"), noisy, mlp(), loader).model, train("cpu", noisy, mlp(), loader).model, 0)
    assert events == ["send", "wait", "arrive", "send", "wait", "arrive", "wait"]


@pytest.mark.gpu
def test_batches_that_are_copied_ahead_arrive_whole():
    loader = DataLoader(points(400), 8)
    with without_tf32():
        assert_same(train("gpu", classify, mlp(), loader).model, plain_loop(mlp(), loader))


@pytest.mark.gpu
def test_a_batchs_memory_does_not_go_to_the_next_copy_while_it_is_being_read():
    """The host never waits here. In a training step it does, which as a rule hides this race."""
    device, totals = torch.device("cuda", 0), []
    for value in range(4):
        batch = devices.move_on_side_stream(torch.full([1024], value), device)()
        torch.cuda._sleep(10**8)
        totals.append(batch.sum())
        del batch
    assert torch.stack(totals).tolist() == [1024 * value for value in range(4)]


@pytest.mark.gpu
@pytest.mark.engines("de", "ddp:2", "fsdp:2")
@pytest.mark.parametrize("sync_bn", [False, True])
def test_how_often_a_step_waits_for_the_device(engine, sync_bn):
    """Torch's SyncBatchNorm adds three waits a layer, for the masks that leave out empty shares.

    SGD has no fused kernel for FSDP's shards, so there the host has to decide whether to step.
    """
    model, seen = nn.Sequential(nn.BatchNorm1d(4), mlp()), []

    def handle(runner, batch):
        seen.append(sum("synchronizing" in str(warning.message) for warning in caught))
        return classify(runner, batch)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            train(engine.replace(sync_bn=sync_bn), handle, model, DataLoader(points(40), 8), grad_clip_norm=1.0)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert seen[4] - seen[3] == engine.sharded + 3 * (sync_bn and engine.world_size > 1)


@pytest.mark.once
def test_help_does_not_import_torch():
    done = python("-X", "importtime", "-m", "powertrain", "--help")
    assert "compare" in done.stdout and "powertrain.flags" in done.stderr and "torch" not in done.stderr


@pytest.mark.full
@pytest.mark.parametrize(
    ("command", "sign"),
    [
        ("one_process.py --rounds=2 --steps=5 --contenders plain powertrain", "powertrain with logs"),
        ("backends.py --steps=2 --engines de --jobs transformer", "by hand"),
        ("growth.py --rounds=1 --engines de", "10x the tensors"),
        ("../sharded_save.py --rounds=1 --engines=fsdp --nproc=2 --layers=1 --width=8", "of async_save"),
    ],
)
def test_a_benchmark_runs(command, sign):
    script, *arguments = command.split()
    assert sign in python(ROOT / "benchmarks/speed" / script, *arguments).stdout
