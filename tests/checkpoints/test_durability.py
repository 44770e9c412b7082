"""Checkpoints that outlive a kill, a crash of the machine and a bad disk."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from disks import before_each_file, run_out_of_space
from doomed import Doomed, assert_undisturbed, saved_step
from jobs import (
    ROOT,
    Classifier,
    also_in_full,
    assert_same,
    classify,
    each_family,
    files_of,
    mlp,
    on,
    points,
    python,
    train,
)
from torch.utils.data import DataLoader, Dataset

import powertrain as pt
from powertrain.checkpoints import background, draft, layout, reader, tensor_files, writer
from powertrain.checkpoints.storage import LocalStorage


def names(logdir):
    return sorted(path.name for path in (logdir / "checkpoints").iterdir())


def test_all_is_synced_before_the_rename_and_the_rename_after_it(tmp_path, monkeypatch):
    events, fsync, rename = [], os.fsync, Path.rename
    monkeypatch.setattr(os, "fsync", lambda fd: events.append(os.fstat(fd).st_ino) or fsync(fd))
    monkeypatch.setattr(Path, "rename", lambda path, target: events.append("rename") or rename(path, target))
    writer.write_checkpoint(tmp_path / "c", {"model": mlp().state_dict(), "more": torch.ones(2)})
    inodes = {path.stat().st_ino for path in (tmp_path / "c", *(tmp_path / "c").iterdir())}
    assert len(inodes) == 4
    assert (set(events[:-2]), events[-2:]) == (inodes, ["rename", tmp_path.stat().st_ino])


def flip_a_bit(folder):
    file = folder / "state-00000.safetensors"
    data = bytearray(file.read_bytes())
    data[-2] ^= 1
    file.write_bytes(data)
    return "state-00000.safetensors does not match its checksum"


def change_a_digit(folder):
    file = folder / "manifest.json"
    file.write_text(file.read_text().replace('"lr": 0.05', '"lr": 0.06'))
    return "manifest.json does not match its checksum"


def cut_short(folder):
    os.truncate(folder / "model-00000.safetensors", 100)
    return "model-00000.safetensors has 100 bytes"


def empty_the_manifest(folder):
    os.truncate(folder / "manifest.json", 0)
    return "manifest.json cannot be read"


def lose_the_manifest(folder):
    (folder / "manifest.json").unlink()
    return "manifest.json is missing"


@pytest.mark.parametrize("damage", [flip_a_bit, change_a_digit, cut_short, empty_the_manifest, lose_the_manifest])
def test_auto_passes_over_a_damaged_checkpoint_and_says_so(tmp_path, damage, caplog):
    logdir = tmp_path / "logs"
    runner = Doomed(engine="cpu", logdir=logdir, checkpoint_every=2)
    runner.do = "if step == 10: raise KeyboardInterrupt"
    with pytest.raises(KeyboardInterrupt):
        runner.run()
    background.wait_for_writes()
    assert (saved_step(logdir), saved_step(logdir, "last-2")) == (8, 6)
    words = damage(logdir / "checkpoints/last")
    with pytest.raises(pt.CheckpointError, match=words):
        Doomed(logdir=logdir, resume=logdir / "checkpoints/last").run()
    Doomed(engine="cpu", logdir=logdir, resume="auto").run()
    assert words in caplog.text
    assert f"Going on from {logdir}/checkpoints/last-2" in caplog.text
    assert names(logdir) == ["best", "last", "last-2", "last.damaged"]
    assert_undisturbed(logdir)


@also_in_full(each_family)
def test_all_processes_pass_over_a_file_cut_short_and_a_draft(engine, folder):
    logdir, last = folder / "logs", folder / "logs/checkpoints/last"
    Doomed(engine=engine, logdir=logdir, checkpoint_every=2, max_steps=10).run()
    engine.barrier()
    if engine.rank == 0:
        cut_short(last)
        lose_the_manifest(shutil.copytree(last, layout.draft_of(last)))
    engine.barrier()
    with pytest.raises(pt.CheckpointError, match=r"model-00000\.safetensors has 100 bytes"):
        Doomed(engine=engine, logdir=logdir, resume=last).run()
    runner, steps = Doomed(engine=engine, logdir=logdir, resume="auto"), []
    runner.on_step_end = lambda runner: runner.is_train_loader and steps.append(runner.step)
    runner.run()
    assert steps == [9, 10, 11, 12]
    if engine.rank == 0:
        assert_undisturbed(logdir)


def test_with_all_damaged_a_run_does_not_start_anew(tmp_path):
    Classifier(logdir=tmp_path).run()
    flip_a_bit(tmp_path / "checkpoints/last")  # a file that it shares with `best`
    assert names(tmp_path) == ["best", "last"]
    before = files_of(tmp_path)
    with pytest.raises(pt.CheckpointError, match=r"last is damaged.*no other"):
        Classifier(logdir=tmp_path, resume="auto").run()
    assert files_of(tmp_path) == before


def test_a_manifest_that_an_editor_has_saved_again_is_whole(tmp_path):
    writer.write_checkpoint(tmp_path / "c", {"model": mlp().state_dict(), "é": 0.1})
    file = tmp_path / "c/manifest.json"
    text = json.dumps(json.loads(file.read_text()), indent=4, ensure_ascii=False)
    file.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert_same(pt.load_weights(tmp_path / "c"), mlp(), 0)


@pytest.mark.once
def test_a_kill_at_any_rename_leaves_a_checkpoint_to_go_on_from(tmp_path, monkeypatch):
    copies, rename = [], Path.rename

    def copying(path, target):
        rename(path, target)
        copies.append(shutil.copytree(tmp_path / "logs", tmp_path / str(len(copies)) / "logs"))

    settings = {"engine": "cpu", "keep_last": 3, "keep_best": 3, "checkpoint_every": 6, "background_save": False}
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", copying)
        Doomed(logdir=tmp_path / "logs", **settings).run()
    assert len(copies) > 12
    for logdir in copies:
        Doomed(logdir=logdir, resume="auto", **settings).run()
        assert_undisturbed(logdir)
        assert best_of(logdir) == best_of(tmp_path / "logs")
        assert not [name for name in names(logdir) if name.endswith(".old")]


def best_of(logdir):
    return {name: saved_step(logdir, name) for name in names(logdir) if name.startswith("best")}


def scored(engine, folder, scores, **settings):
    loaders = dict.fromkeys(("train", "valid"), DataLoader(points(4), 4))
    score = on(loader_end=lambda runner: runner.loader_metrics.update(loss=scores[runner.epoch_step - 1]))
    settings = {"num_epochs": len(scores), "resume": "auto", **settings}
    train(engine, classify, mlp(), loaders, callbacks=[score], logdir=folder, keep_last=3, keep_best=3, **settings)
    return {name: saved_step(folder, name) for name in names(folder)}


@pytest.mark.engines("de", "ddp:2", "fsdp:2")
def test_the_last_n_and_the_best_k_are_kept_across_a_resume(engine, folder):
    scores = [5.0, 2.0, 9.0, 3.0, 1.0, 8.0, 2.5]
    assert scored(engine, folder, scores[:3]) == {
        "best": 2,
        "best-2": 1,
        "best-3": 3,
        "last": 3,
        "last-2": 2,
        "last-3": 1,
    }
    engine.barrier()
    expected = {"best": 5, "best-2": 2, "best-3": 7, "last": 7, "last-2": 6, "last-3": 5}
    assert scored(engine, folder, scores, resume=folder / "checkpoints/last-3") == expected


def test_training_goes_on_during_a_write_which_holds_the_state_of_its_own_step(tmp_path):
    has_gone_on, at_first = threading.Event(), {}

    def watch(runner):
        if runner.step == 1:
            at_first.update({name: value.clone() for name, value in runner.model.state_dict().items()})
            runner.request_checkpoint()
        elif runner.step == 3:
            assert not (tmp_path / "checkpoints/last").exists()
            has_gone_on.set()
            runner.wait_for_checkpoints()
            assert_same(pt.load_weights(tmp_path / "checkpoints/last"), at_first, 0)

    with before_each_file(lambda _: has_gone_on.wait(60)):
        Classifier(logdir=tmp_path).train(callbacks=[on(step_end=watch)])
    assert saved_step(tmp_path) == 3


def test_a_writers_error_is_raised_in_the_run_and_the_checkpoint_before_resumes(tmp_path):
    runner = Doomed(engine="cpu", logdir=tmp_path / "logs", checkpoint_every=2)
    full_disk = before_each_file(run_out_of_space)
    fill = on(step_end=lambda r: r.step == 3 and (r.wait_for_checkpoints(), stack.enter_context(full_disk)))
    with contextlib.ExitStack() as stack, pytest.raises(pt.CheckpointError, match=r"No space left.*model-00000"):
        runner.train(callbacks=[fill, pt.AccuracyCallback(), on(batch_end=lambda _: time.sleep(0.02))])
    assert runner.step < 12
    assert saved_step(tmp_path / "logs") == 2
    Doomed(engine="cpu", logdir=tmp_path / "logs", resume="auto").run()
    assert_undisturbed(tmp_path / "logs")


@pytest.mark.full
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(("name", "is_killed"), [("ddp", False), ("ddp", True), ("fsdp", False), ("fsdp", True)])
def test_a_writer_that_fails_half_way_ends_the_job(tmp_path, name, is_killed, rank):
    """Under ddp it is a thread, and under fsdp on CPUs the training's own. The other rank's files are fine."""

    def fail(path):
        try:
            run_out_of_space(path)
        finally:
            if is_killed:
                os.kill(os.getpid(), signal.SIGKILL)

    def break_the_writer(runner):
        if runner.step == 3:
            runner.wait_for_checkpoints()
            if runner.engine.rank == rank:
                before_each_file(fail).start()  # only in that worker

    runner = Doomed(engine=pt.get_engine(name, device="cpu", timeout=60), logdir=tmp_path / "logs", checkpoint_every=2)
    kind, words = (pt.WorkerError, f"rank {rank} was killed") if is_killed else (pt.CheckpointError, "No space.*model-")
    with pytest.raises(kind, match=words):
        runner.train(callbacks=[on(step_end=break_the_writer), pt.AccuracyCallback()])
    assert saved_step(tmp_path / "logs") == 2
    Doomed(engine="cpu", logdir=tmp_path / "logs", resume="auto").run()
    assert_undisturbed(tmp_path / "logs")


def test_the_first_save_finds_its_memory_ready(tmp_path, monkeypatch):
    allocations = []

    def allocate(copy, *args, allocate=tensor_files.HostCopy.__init__):
        allocations.append(threading.current_thread() is threading.main_thread())
        allocate(copy, *args)

    monkeypatch.setattr(tensor_files.HostCopy, "__init__", allocate)
    by_step = []
    watch = on(step_end=lambda runner: (runner.wait_for_checkpoints(), by_step.append(list(allocations))))
    train("cpu", classify, mlp(), DataLoader(points(), 8), logdir=tmp_path, checkpoint_every=2, callbacks=[watch])
    assert by_step == [[], [False], [False]]


@pytest.mark.slow
def test_a_second_job_on_one_logdir_is_refused_until_the_first_is_gone(tmp_path):
    code = "import sys, pathlib; from powertrain.runners.checkpointing.lock import locked\n"
    code += "with locked(pathlib.Path(sys.argv[1])): print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as first:
        first.stdout.readline()
        for engine in ("de", "ddp"):
            with pytest.raises(pt.CheckpointError, match=f"in use by another job .process {first.pid} on"):
                Classifier(engine=engine, logdir=tmp_path, resume="auto").run()
        first.kill()
    second = on(step_end=lambda _: files_of(tmp_path) and Classifier(logdir=tmp_path, resume="auto").run())
    with pytest.raises(pt.CheckpointError, match="in use by another job"):
        Classifier(logdir=tmp_path).train(callbacks=[second])
    Classifier(logdir=tmp_path).run()
    assert not (tmp_path / ".lock").exists()


def test_a_row_that_a_kill_has_cut_is_written_again(tmp_path):
    logdir = tmp_path / "logs"
    fail = on(loader_end=lambda runner: runner.step < 6 or runner.is_train_loader or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        Doomed(engine="cpu", logdir=logdir, checkpoint_every=6).train(callbacks=[fail, pt.AccuracyCallback()])
    with (logdir / "metrics.csv").open("a") as file:
        file.write("1,6,valid,0.")
    with (logdir / "steps.csv").open("a") as file:
        file.write("\0" * 140_000)
    Doomed(engine="cpu", logdir=logdir, resume="auto").run()
    assert_undisturbed(logdir)


def test_a_resume_at_batch_100000_loads_no_earlier_batch(tmp_path):
    class Counted(Dataset):
        def __len__(self):
            return 200_004

        def __getitem__(self, index):
            loaded.append(index)
            return torch.ones(4), 0

    def skip_ahead(runner):
        progress = runner._run_state.training.progress
        progress.step = progress.positions["train"] = 100_000
        runner.stop()

    loaded, loader = [], DataLoader(Counted(), 2, shuffle=True)
    train("cpu", classify, mlp(), loader, logdir=tmp_path, callbacks=[on(step_end=skip_ahead)])
    loaded.clear()
    assert train("cpu", classify, mlp(), loader, logdir=tmp_path, resume="auto").step == 100_002
    assert len(loaded) == 4


def test_the_limits_of_a_manifest(tmp_path, monkeypatch):
    writer.write_checkpoint(tmp_path / "c", {"model": mlp().state_dict()})
    monkeypatch.setattr(reader, "MAX_FILES", 0)
    with pytest.raises(pt.CheckpointError, match="lists 1 files, over 0"):
        pt.load_weights(tmp_path / "c")
    (tmp_path / "c/manifest.json").write_text("[" * 100_000)
    with pytest.raises(pt.CheckpointError, match="cannot be read"):
        pt.load_weights(tmp_path / "c")
    os.truncate(tmp_path / "c/manifest.json", 2**33)
    with pytest.raises(pt.CheckpointError, match="8192 MiB, over the limit of 256"):
        pt.load_weights(tmp_path / "c")
    monkeypatch.setattr(draft, "MANIFEST_BYTES", 2**20)
    with pytest.raises(pt.CheckpointError, match="most of it in 'callbacks'"):
        writer.write_checkpoint(tmp_path / "d", {"model": {}, "callbacks": "x" * 2**20})


def test_a_link_out_of_the_folder_is_not_followed(tmp_path):
    writer.write_checkpoint(tmp_path / "c", {"model": mlp().state_dict()})
    (tmp_path / "alias").symlink_to(tmp_path / "c")
    assert_same(pt.load_weights(tmp_path / "alias"), mlp(), 0)
    for name in ("model-00000.safetensors", "manifest.json"):
        (tmp_path / "c" / name).symlink_to((tmp_path / "c" / name).rename(tmp_path / name))
        with pytest.raises(pt.CheckpointError, match=f"{name} is a link out of"):
            pt.load_weights(tmp_path / "c")


@pytest.mark.slow
@pytest.mark.once
def test_the_benchmark_of_saving_runs():
    assert "a later one pauses for" in python(ROOT / "benchmarks/save_stall.py", "--width=8", "--rounds=2").stdout


def test_a_damaged_best_gives_way_to_the_second_and_the_users_own_names_stay(tmp_path):
    Classifier(logdir=tmp_path).train(callbacks=[on(epoch_end=lambda r: r.save_checkpoint(tmp_path / "mine"))])
    scored("de", tmp_path / "logs", [1.0, 2.0])
    (tmp_path / "mine").rename(tmp_path / "logs/checkpoints/epoch-3")
    flip = tmp_path / "logs/checkpoints/best/model-00000.safetensors"
    flip.write_bytes(flip.read_bytes()[:-1] + b"\xff")
    scored("de", tmp_path / "logs", [1.0, 2.0, 9.0])
    with pytest.raises(pt.CheckpointError, match="checksum"):
        pt.load_weights(tmp_path / "logs/checkpoints/best.damaged")
    assert [saved_step(tmp_path / "logs", name) for name in ("best", "best-2", "epoch-3")] == [2, 3, 3]


def test_a_last_does_not_land_without_the_best_before_it(tmp_path, monkeypatch):
    def fails_for_best(storage, path, sync=LocalStorage.sync):
        if "best" in path.parent.name:
            time.sleep(0.2)
            raise OSError(5, os.strerror(5))
        sync(storage, path)

    monkeypatch.setattr(LocalStorage, "sync", fails_for_best)
    with pytest.raises(pt.CheckpointError, match="Input/output"):
        Classifier(logdir=tmp_path).run()
    background.wait_for_writes()
    assert names(tmp_path) == ["last"]  # the one from before the validation
    assert reader.Checkpoint(tmp_path / "checkpoints/last").position["validated_step"] == -1


def test_best_holds_an_early_stop_of_its_own_validation(tmp_path):
    stop = on(validation_end=lambda runner: runner.stop(final=True))
    Classifier(logdir=tmp_path, num_epochs=3).train(callbacks=[stop])
    resumed = Classifier(logdir=tmp_path, num_epochs=3, resume=tmp_path / "checkpoints/best")
    resumed.run()
    assert resumed.step == 3
