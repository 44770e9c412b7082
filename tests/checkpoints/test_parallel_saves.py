"""Each rank writes its own share of a checkpoint."""

import contextlib
import os
import re
import shutil
import threading
from unittest import mock

import pytest
import torch
from disks import before_each_file, run_out_of_space
from jobs import also_in_full, assert_same, classify, each_family, mlp, on, points, train, warnings_heard
from torch import nn
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain.checkpoints import writer
from powertrain.checkpoints.shards import ShardedValue
from powertrain.checkpoints.storage import LocalStorage

LOADER = DataLoader(points(8), 4)
replicated_and_sharded = pytest.mark.engines("ddp:2", "fsdp:2")


def deep():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 96), *(nn.Linear(96, 96) for _ in range(6)), nn.Linear(96, 3))


@also_in_full(each_family, "ddp:2", "fsdp:2", "ds-zero2:2")
def test_the_ranks_share_the_writing_and_write_best_and_last_once(engine, folder):
    sizes, model = [], deep()

    def write(storage, path, chunks, write=LocalStorage.write):
        write(storage, path, chunks)
        sizes.append(path.stat().st_size * (path.suffix == ".safetensors"))

    def refuse_all_gathers(value, fetch, *args, build=ShardedValue.__init__):
        build(value, lambda: pytest.fail("A tensor was all-gathered.") if is_saving else fetch(), *args)

    def save(*args, write=writer.CheckpointWriter.write):
        is_saving.append(True)
        write(*args)
        is_saving.pop()

    is_saving = []
    with (
        mock.patch.object(LocalStorage, "write", write),
        mock.patch.object(ShardedValue, "__init__", refuse_all_gathers),
        mock.patch.object(writer.CheckpointWriter, "write", save),
    ):
        loaders, optimizer = {"train": LOADER, "valid": LOADER}, torch.optim.Adam(model.parameters())
        runner = pt.SupervisedRunner(engine=engine, logdir=folder, verbose=False)
        runner.train(model=model, criterion=nn.CrossEntropyLoss(), optimizer=optimizer, loaders=loaders)
    state_bytes = 3 * sum(parameter.nbytes for parameter in model.parameters())
    assert 0.8 < sum(sizes) * engine.world_size / state_bytes < 1.2
    for name in ("best", "last"):
        assert_same(pt.load_weights(folder / "checkpoints" / name), model, 0)


@replicated_and_sharded
def test_a_checkpoint_counts_only_once_the_slowest_rank_is_done(engine, folder):
    may_go_on, at_first = threading.Event(), {}

    def sync(storage, path, sync=LocalStorage.sync):
        assert engine.rank == 0 or may_go_on.wait(60)
        sync(storage, path)

    def watch(runner):
        if runner.step == 1:
            at_first.update({name: value.clone() for name, value in engine.whole_weights()})
            runner.request_checkpoint()
        elif runner.step == 4:
            assert not any(engine.gather_objects((folder / "checkpoints/last").exists()))
            may_go_on.set()
            runner.wait_for_checkpoints()
            assert_same(pt.load_weights(folder / "checkpoints/last"), at_first, 0)

    with mock.patch.object(LocalStorage, "sync", sync):
        train(engine, classify, mlp(), DataLoader(points(16), 4), logdir=folder, callbacks=[on(step_end=watch)])


@replicated_and_sharded
def test_a_full_disk_on_another_rank_is_an_error_on_all_and_harms_nothing(engine, folder):
    def save_twice(runner):
        runner.save_checkpoint(folder / "c")
        full_disk = before_each_file(lambda path: engine.rank and run_out_of_space(path))
        with full_disk, pytest.raises(pt.CheckpointError, match="No space left"):
            runner.save_checkpoint(folder / "c")

    model = train(engine, classify, mlp(), LOADER, callbacks=[on(experiment_end=save_twice)]).model
    assert [path.name for path in folder.iterdir()] == ["c"]
    assert_same(pt.load_weights(folder / "c"), model, 0)


@replicated_and_sharded
def test_a_weight_that_is_not_finite_in_any_ranks_files_stops_the_checkpoint(engine, folder):
    def spoil_and_save(runner):
        for name, parameter in (("first", 0), ("second", 2)):
            with engine.full_parameters(), torch.no_grad():
                runner.model[0].weight[-1, -1] = 0
                runner.model[parameter].weight[-1, -1] = torch.nan
            runner.save_checkpoint(folder / name)

    with warnings_heard() as heard:
        train(engine, classify, mlp(), LOADER, callbacks=[on(experiment_end=spoil_and_save)])
    assert not any(folder.iterdir())
    assert engine.rank or re.findall(r"(\S+) is not finite", "".join(heard)) == ["0.weight", "2.weight"]


@replicated_and_sharded
def test_without_a_shared_disk_rank_0_writes_all_and_says_so(engine, folder):
    class Counter(pt.Callback):
        count = None

        def state_dict(self):
            return {"count": torch.tensor([engine.rank])}

        def load_state_dict(self, state):
            self.count = state["count"].item()

    written, counter = [], Counter()
    apart = mock.patch.object(writer, "_is_seen_by_all", return_value=False)
    with before_each_file(written.append), apart, warnings_heard() as heard:
        train(engine, classify, mlp(), LOADER, logdir=folder, max_steps=1, callbacks=[counter])
    assert bool(written) == (engine.rank == 0)
    assert "".join(heard).count("Not all nodes see") == (engine.rank == 0)
    resumed = train(engine, classify, mlp(), LOADER, logdir=folder, resume="auto", num_epochs=1, callbacks=[counter])
    assert counter.count == engine.rank
    assert_same(resumed.model, train("cpu", classify, mlp(), LOADER).model)


@contextlib.contextmanager
def copies_on_two_nodes(engine, folder, num_epochs):
    """Each rank has its own folder under the name `run`, with the checkpoints of that many epochs."""
    train(engine, classify, mlp(), {"train": LOADER, "valid": LOADER}, logdir=folder / "run", num_epochs=num_epochs)
    shutil.copytree(folder / "run/checkpoints", folder / f"{engine.rank}/run/checkpoints")
    engine.barrier()
    before = os.getcwd()
    os.chdir(folder / str(engine.rank))
    try:
        yield
    finally:
        os.chdir(before)


@pytest.mark.engines("ddp:2")
def test_no_node_ends_with_its_copy_of_an_earlier_best(engine, folder):
    settings = {"logdir": "run", "resume": "auto", "num_epochs": 2, "load_best_on_end": True}
    with copies_on_two_nodes(engine, folder, num_epochs=1), warnings_heard() as heard:
        model = train(engine, classify, mlp(), {"train": LOADER, "valid": LOADER}, **settings).model
    assert_same(model, train("cpu", classify, mlp(), LOADER, num_epochs=2).model)
    assert "".join(heard).count("keeps the last weights") == (engine.rank == 0)


@pytest.mark.engines("ddp:2")
def test_a_node_with_its_own_copy_goes_back_to_the_same_checkpoint(engine, folder):
    settings = {"logdir": "run", "resume": "run/checkpoints/last-2", "num_epochs": 2}
    start = on(experiment_start=lambda runner: None)  # after which the weights are read again
    with copies_on_two_nodes(engine, folder, num_epochs=2):
        model = train(engine, classify, mlp(), {"train": LOADER, "valid": LOADER}, callbacks=[start], **settings).model
    assert_same(model, train("cpu", classify, mlp(), LOADER, num_epochs=2).model)


@pytest.mark.parametrize("background_save", [True, False])
def test_two_of_one_series_share_no_file(tmp_path, background_save):
    settings = {"logdir": tmp_path, "checkpoint_every": 2, "background_save": background_save}
    train("cpu", classify, mlp(), {"train": LOADER, "valid": LOADER}, **settings)
    last, before, best = (
        tmp_path / f"checkpoints/{name}/model-00000.safetensors" for name in ("last", "last-2", "best")
    )
    assert last.read_bytes() == before.read_bytes()
    assert best.samefile(before)
    assert not last.samefile(before)


@pytest.mark.parametrize("background_save", [True, False])
def test_last_is_written_though_the_user_has_taken_best_away(tmp_path, background_save):
    def take(runner):
        runner.wait_for_checkpoints()
        (tmp_path / "checkpoints/best").rename(tmp_path / "mine")

    settings = {"logdir": tmp_path, "callbacks": [on(epoch_end=take)], "background_save": background_save}
    model = train("cpu", classify, mlp(), {"train": LOADER, "valid": LOADER}, **settings).model
    assert_same(pt.load_weights(tmp_path / "checkpoints/last"), model, 0)
