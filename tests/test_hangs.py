"""A job that makes no progress, or runs out of memory, ends with a message that says why."""

import ctypes
import functools
import os
import signal
import time
from unittest import mock

import psutil
import pytest
import torch
from jobs import classify, mlp, on, points, train
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain.checkpoints import writer
from powertrain.engines.launch import guard

LOADER = DataLoader(points(16), 8)


def sleeps_for_ever(runner):
    if runner.engine.rank == runner.engine.world_size - 1:
        time.sleep(600)


def skips_a_barrier(runner):
    if runner.engine.rank == 0:
        runner.engine.barrier()


def is_frozen(runner):
    if runner.engine.rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)


def holds_the_interpreter(runner):
    if runner.engine.rank == 1:
        ctypes.PyDLL(None).sleep(600)


def hang(engine, fault):
    train(engine, classify, mlp(), LOADER)  # imports take long, and are not the point
    train(engine.replace(timeout=4), classify, mlp(), LOADER, callbacks=[on(step_end=fault)])


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (sleeps_for_ever, r"Stuck: rank 1\..*timeout=.*stack of rank 1.*in sleeps_for_ever.*stack of rank 0"),
        (skips_a_barrier, r"collective at \S+test_hangs.py:\d+ was skipped by rank 1.*stack of rank 1.*in skips_a"),
        pytest.param(is_frozen, "No sign of life from rank 1", marks=pytest.mark.full),
        pytest.param(holds_the_interpreter, "No sign of life from rank 1", marks=pytest.mark.full),
    ],
)
def test_a_hang_ends_the_job_and_names_the_rank(fault, words, capfd):
    engine, before = pt.get_engine("ddp", device="cpu"), psutil.Process().children()
    with pytest.raises(pt.HangError, match=f"(?s)No progress for 4 s.*{words}"):
        engine.launch(functools.partial(hang, engine, fault))
    assert set(psutil.Process().children()) <= set(before)
    assert ("in holds_the_interpreter" in capfd.readouterr().err) == (fault is holds_the_interpreter)


def test_one_process_raises_at_its_limit_and_only_warns_without_one(monkeypatch, caplog):
    with pytest.raises(pt.HangError, match=r"(?s)Stuck: rank 0.*in sleeps_for_ever"):
        hang(pt.get_engine("cpu"), sleeps_for_ever)

    def waits_for_the_warning(runner):
        while "waits_for_the_warning" not in caplog.text:
            time.sleep(0.05)

    monkeypatch.setattr(guard, "DEFAULT_SECONDS", 1.0)
    assert train("cpu", classify, mlp(), LOADER, callbacks=[on(step_end=waits_for_the_warning)]).step == 2


@pytest.mark.engines("ddp:2")
def test_slow_progress_is_no_hang(engine):
    slow = on(batch_end=lambda runner: time.sleep(0.5))
    assert train(engine.replace(timeout=4), classify, mlp(), LOADER, callbacks=[slow], num_epochs=5).step == 10


@pytest.mark.engines("de", "ddp:2", "fsdp:2")
def test_out_of_memory_keeps_its_type_and_gives_the_settings(engine):
    with pytest.raises(RuntimeError, match=f"(?s)allocate.*--micro-batch-size={4 // engine.world_size} ") as caught:
        train(engine, lambda runner, batch: torch.empty(2**60, dtype=torch.uint8), mlp(), LOADER)
    assert "--precision=bf16" in str(caught.value)
    assert ("--engine=fsdp" in str(caught.value)) == (engine.name != "fsdp")


@pytest.mark.engines("ddp:2", "fsdp:3")
def test_one_host_listens_on_loopback_only_and_keeps_its_files_private(engine):
    from powertrain.engines.launch.groups import current_place

    sockets = [*psutil.Process().net_connections(), *psutil.Process().parent().net_connections()]
    assert {found.laddr.ip for found in sockets if found.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    folder = os.path.dirname(current_place().address.removeprefix("file://"))
    assert os.stat(folder).st_mode & 0o777 == 0o700


class Breaks(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return points()[index if index < 7 else 1000]


@pytest.mark.full
@pytest.mark.parametrize("place", ["data set", "callback"])
def test_an_error_outside_the_step_ends_all_with_its_rank(place):
    loader = DataLoader(Breaks(), 4, num_workers=1) if place == "data set" else LOADER
    fails = on(epoch_end=lambda runner: [0][runner.engine.rank])
    with pytest.raises(IndexError) as caught:
        train(pt.get_engine("ddp", device="cpu"), classify, mlp(), loader, callbacks=[fails])
    assert "rank 1" in str(caught.value.__cause__)


@pytest.mark.engines("ddp:2")
def test_a_slow_save_on_one_process_is_no_hang(engine, folder):
    def slowly(*args, save_file=writer.save_file, **named):
        time.sleep(0.7)
        save_file(*args, **named)

    with mock.patch.object(writer, "save_file", slowly), mock.patch.object(writer, "FILE_BYTES", 1):
        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(4)))
        save = on(experiment_end=lambda runner: runner.save_checkpoint(folder / "slow"))
        assert train(engine.replace(timeout=4), classify, model, LOADER, callbacks=[save]).step == 2
