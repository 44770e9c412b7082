"""What a save costs does not grow with the run's age, and what it keeps is safe."""

import csv
import os
import shutil

import pytest
import torch
from disks import before_each_file, run_out_of_space
from doomed import saved_step
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import Classifier, assert_same, classify, files_of, mlp, on, points, train
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain.checkpoints import metric_history, writer
from powertrain.checkpoints.reader import Checkpoint
from powertrain.checkpoints.storage import LocalStorage


def many_metrics(folder, epochs, *callbacks, **more):
    add = on(loader_end=lambda runner: runner.loader_metrics.update({f"m{n}": runner.step / 7 for n in range(200)}))
    more = {"logdir": folder, "resume": "auto", "background_save": False, **more}
    return train(
        "cpu", classify, mlp(), DataLoader(points(4), 4), num_epochs=epochs, callbacks=[add, *callbacks], **more
    )


def names(logdir):
    return sorted(path.name for path in (logdir / "checkpoints").iterdir())


def test_a_manifest_stays_small_and_earlier_epochs_are_not_written_again(tmp_path):
    last, sizes, files = tmp_path / "checkpoints/last", [], {}

    def look(runner):
        if runner.epoch_step > 1:
            sizes.append((last / "manifest.json").stat().st_size)
            for path in last.glob("history-*"):
                files[path.name, path.stat().st_mtime_ns] = path.stat().st_size

    many_metrics(tmp_path, 40, on(epoch_start=look))
    assert max(sizes[20:]) < 1.1 * max(sizes[:10])
    assert len(files) == len(dict(files.keys())) > 0


def test_a_checkpoint_copied_elsewhere_resumes_with_its_history(tmp_path, monkeypatch):
    first = many_metrics(tmp_path / "a", 12)
    copy = shutil.copytree(tmp_path / "a/checkpoints/last", tmp_path / "copy")
    shutil.rmtree(tmp_path / "a")
    monkeypatch.setattr(os, "link", lambda *_: os.stat(tmp_path / "this file system has no links"))
    many_metrics(tmp_path / "b", 15, resume=copy)
    epochs = many_metrics(tmp_path / "b", 15).experiment_metrics
    assert list(epochs) == list(range(1, 16))
    assert {epoch: epochs[epoch] for epoch in range(1, 13)} == first.experiment_metrics


def test_damage_to_the_shared_history_costs_no_checkpoint(tmp_path, caplog):
    many_metrics(tmp_path, 12)
    file = min((tmp_path / "checkpoints/last").glob("history-*"))
    file.write_bytes(file.read_bytes().replace(b"m1", b"n1"))
    resumed = many_metrics(tmp_path, 13)
    assert f"{file} is missing or damaged" in caplog.text
    assert_same(resumed.model, many_metrics(None, 13, resume=None).model, 0)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 400), st.booleans()), max_size=25))
def test_the_history_holds_what_the_run_holds(tmp_path_factory, epochs):
    kept, metrics, folder = metric_history.History(), {}, tmp_path_factory.mktemp("history") / "c"
    for epoch, (count, drops_oldest) in enumerate(epochs):
        metrics[epoch] = {"train": {str(n): float("inf") if n == 3 else n / 3 for n in range(count)}}
        if drops_oldest and epoch % 5 == 4:
            del metrics[min(metrics)]
        kept.split_off(metrics)
    progress = dict.fromkeys(("run_id", "epoch", "step", "positions", "last_metrics"))
    state = {"model": {}, "progress": {**progress, "experiment_metrics": kept.split_off(metrics)}}
    writer.write_checkpoint(folder, state, writer.WriteOptions(history=kept.segments))
    assert list(Checkpoint(folder).read("progress")["experiment_metrics"].items()) == list(metrics.items())
    assert len(kept.segments) <= 5


def test_a_full_disk_in_the_history_leaves_the_checkpoints(tmp_path, monkeypatch):
    many_metrics(tmp_path, 8)
    before = files_of(tmp_path / "checkpoints")
    monkeypatch.setattr(LocalStorage, "reuse", lambda *_: None)
    monkeypatch.setattr(LocalStorage, "sync", lambda _, path: path.suffix == ".jsonl" and run_out_of_space(path))
    with pytest.raises(pt.CheckpointError, match="No space"):
        many_metrics(tmp_path, 9)
    assert files_of(tmp_path / "checkpoints") == before


@pytest.mark.timeout(60)
def test_a_huge_count_keeps_all(tmp_path):
    for epochs in (2, 3):
        Classifier(logdir=tmp_path, num_epochs=epochs, keep_last=10**9, keep_best=10**9, resume="auto").run()
    assert names(tmp_path) == ["best", "best-2", "best-3", "last", "last-2", "last-3"]


@pytest.mark.parametrize("changes_weights", [False, True])
def test_the_save_after_a_provisional_one_writes_only_what_has_changed(tmp_path, request, changes_weights):
    written = []
    watch = before_each_file(lambda path: written.append(path.name))
    watch.start()
    request.addfinalizer(watch.stop)

    def end(runner):
        runner._run_state.training.saver.save_provisional()
        if changes_weights:
            torch.nn.init.ones_(runner.model[0].bias)

    loader = DataLoader(points(4), 4)
    runner = train(
        "cpu",
        classify,
        mlp(),
        loader,
        num_epochs=2,
        logdir=tmp_path,
        callbacks=[on(epoch_end=end)],
        valid_metric="lr",
        minimize_valid_metric=True,
    )
    assert written.count("model-00000.safetensors") == 2 * (1 + changes_weights)
    assert (saved_step(tmp_path), saved_step(tmp_path, "last-2")) == (2, 1)
    assert_same(pt.load_weights(tmp_path / "checkpoints/last"), runner.model, 0)
    last, before = (tmp_path / f"checkpoints/{name}/model-00000.safetensors" for name in ("last", "last-2"))
    assert not last.samefile(before)


def test_a_summary_that_cannot_be_written_is_one_warning(tmp_path, caplog):
    (tmp_path / ".summary.json.new").mkdir()
    Classifier(logdir=tmp_path, num_epochs=3).run()
    assert (saved_step(tmp_path), caplog.text.count("Cannot write")) == (9, 1)


class Killed(BaseException):
    pass


@pytest.mark.engines("de", "ddp:2")
@pytest.mark.parametrize("name", ["last-2", "early"])
def test_a_kill_after_a_rollback_leaves_no_hole_in_the_logs(engine, folder, name):
    def kill(runner):
        raise Killed

    def start(*callbacks, **more):
        Classifier(engine=engine).train(logdir=folder, callbacks=list(callbacks), **more)
        engine.barrier()

    def steps():
        return [saved_step(folder, name) for name in names(folder) if name.startswith("last")]

    start(on(epoch_end=lambda r: r.step == 3 and r.save_checkpoint(folder / "checkpoints/early")), num_epochs=3)
    with pytest.raises(Killed):
        start(on(experiment_start=kill), num_epochs=4, resume=folder / "checkpoints" / name)
    assert steps() == ([6, 9] if name == "last-2" else [3, 9, 6])
    start(num_epochs=4, resume="auto")
    with (folder / "steps.csv").open() as file:
        assert [int(row["step"]) for row in csv.DictReader(file)] == list(range(1, 13))
    assert steps()[:2] == [12, 9]
