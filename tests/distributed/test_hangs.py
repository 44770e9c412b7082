"""A job that makes no progress, or runs out of memory, ends with a message that says why."""

import ctypes
import functools
import json
import os
import re
import signal
import threading
import time
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from disks import before_each_file, files_of_at_most
from jobs import classify, in_full, mlp, on, points, train
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain.backends.ddp import DDP
from powertrain.backends.fsdp import dtensors
from powertrain.checkpoints import writer
from powertrain.distributed import process_groups
from powertrain.distributed.watchdog import guard, monitor
from powertrain.distributed.watchdog.diagnosis import report_on
from powertrain.distributed.watchdog.monitor import Watchdog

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


@pytest.mark.slow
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


def with_faulty_start(call, fault, timeout=1, least=4):
    """An engine whose processes meet ``fault`` within torch.distributed's ``call``, as they would within NCCL."""

    class FaultyRuntime(DDP.Runtime):
        def connect(self):
            real = getattr(dist, call)

            def faulty(*args, **named):
                fault(self.rank)
                return real(*args, **named)

            with mock.patch.object(dist, call, faulty), mock.patch.object(monitor, "MIN_START_SECONDS", least):
                super().connect()
                process_groups.subgroup([[0, 1]], self.backend, "as the mesh has", timeout)

    class Faulty(DDP):
        Runtime = FaultyRuntime

    return pt.Engine("ddp", strategy=Faulty, device="cpu", timeout=timeout)


@pytest.mark.slow
@pytest.mark.parametrize("call", ["init_process_group", *in_full("new_group", "new_subgroups_by_enumeration")])
def test_a_process_group_that_never_starts_ends_the_job(call):
    words = "No progress for 4 s. A process group does not start for ranks 0, 1.*firewall.*IFNAME.*NCCL_DEBUG=INFO"
    with pytest.raises(pt.HangError, match=words):
        with_faulty_start(call, lambda rank: time.sleep(60)).launch(int)


@pytest.mark.slow
@pytest.mark.full
def test_a_start_that_holds_the_interpreter_in_every_process_is_ended(capfd):
    with pytest.raises(pt.WorkerError, match="exited with status 1"):
        with_faulty_start("init_process_group", lambda rank: ctypes.PyDLL(None).sleep(60)).launch(int)
    assert re.search(r"(?s)Timeout \(0:00:04.*groups.py.* in connect", capfd.readouterr().err)


@pytest.mark.slow
def test_a_short_limit_does_not_end_a_slow_start():
    engine = with_faulty_start("init_process_group", lambda rank: time.sleep(5 * rank), timeout=2, least=30)
    assert engine.launch(lambda: monitor._active.seconds) == 2


@pytest.mark.parametrize(("version", "shown"), [("2.9.1", "nccl"), ("2.13.0", "gloonccl")])
def test_only_gloos_greetings_are_hidden_and_only_where_it_prints_them(version, shown, capfd, monkeypatch):
    monkeypatch.setattr("torch.__version__", version)
    for backend in ("gloo", "nccl"):
        with process_groups._without_greetings(backend):
            os.write(1, backend.encode())
    assert capfd.readouterr().out == shown


@pytest.mark.slow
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
    from powertrain.distributed.process_groups import current_rank_info

    sockets = [*psutil.Process().net_connections(), *psutil.Process().parent().net_connections()]
    assert {found.laddr.ip for found in sockets if found.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    folder = os.path.dirname(current_rank_info().address.removeprefix("file://"))
    assert os.stat(folder).st_uid == os.getuid() and os.stat(folder).st_mode & 0o077 == 0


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
    with before_each_file(lambda _: time.sleep(0 if engine.rank else 1.4)), files_of_at_most(1):
        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(4)))
        save = on(experiment_end=lambda runner: runner.save_checkpoint(folder / "slow"))
        assert train(engine.replace(timeout=4), classify, model, LOADER, callbacks=[save]).step == 2


@pytest.mark.engines("fsdp:2")
def test_a_slow_sharded_save_is_no_hang_though_the_others_have_queued_their_gathers(engine, folder):
    """Without a shared disk, rank 0 gathers a tensor at a time. NCCL only queues the others' gathers."""
    queued = []

    def queue_gather(tensor):
        part = torch.zeros(1)
        parts = [torch.empty_like(part) for _ in range(engine.world_size)]
        queued.append(dist.all_gather(parts, part, engine.runtime.world.host_group, async_op=True))
        if engine.rank == 0:
            queued[-1].wait()
        return torch.zeros(tensor.shape)

    def save(runner):
        slow_disk = before_each_file(lambda _: time.sleep(0.4))
        apart = mock.patch.object(writer, "_is_seen_by_all", return_value=False)
        with slow_disk, files_of_at_most(1), apart, mock.patch.object(dtensors, "full_tensor", queue_gather):
            runner.save_checkpoint(folder / "slow")

    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(7)))
    train(engine, classify, mlp(), LOADER)  # imports take long, and are not the point
    assert train(engine.replace(timeout=4), classify, model, LOADER, callbacks=[on(experiment_end=save)]).step == 2
    assert len(queued) == 14


def test_in_a_stall_of_a_large_job_few_ranks_read_all_reports():
    store, size = mock.Mock(wraps=dist.HashStore()), 200
    watchdogs = [Watchdog(60, None, store, rank, size) for rank in range(size) if rank != 7]
    for watchdog in watchdogs:
        store.set(f"stall/{watchdog.rank}", json.dumps(report_on(threading.get_ident())))
    for watchdog in watchdogs:
        watchdog._read_reports(stall=0)
    told = [watchdog.diagnosis for watchdog in watchdogs if not watchdog.reports]
    assert len(told) == len(watchdogs) - 16
    assert all("No sign of life from rank 7:" in diagnosis for diagnosis in told)
    assert len(store.method_calls) < 40 * size


def test_ranks_that_wait_for_a_busy_one_leave_the_store_alone():
    store, hangs = dist.HashStore(), []
    counted = mock.Mock(wraps=store)
    with Watchdog(2, hangs.append, counted, rank=1, size=1000).watching():
        for _ in range(30):
            store.add("beats", 1)
            time.sleep(0.1)
    assert not hangs
    assert len(counted.method_calls) <= 3 * 4 * 4  # a few at each tick, and none for each other rank
