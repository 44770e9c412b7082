"""Real launches: what goes to the workers, what comes back, and how they end."""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import pytest
import torch
from jobs import Classifier, Scripted, assert_same, classify, in_full, mlp, on, plain_loop, points, python, train
from torch import nn
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain.compute.placeholders import is_placeholder
from powertrain.distributed.cluster_env import first_node, rank_info_from_env

LOADER = DataLoader(points(13), 6)


def cpu(name, **options):
    return pt.get_engine(name, device="cpu", **options)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fsdp", *in_full("ddp", "xla-ddp")])
def test_the_callers_objects_come_back_trained(name):
    def build():
        model = mlp()
        nn.utils.parametrizations.weight_norm(model[0])
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5**epoch)

    class Local(pt.Callback):
        def __init__(self, steps):
            self.steps = steps

        def on_step_end(self, runner):
            self.steps.append(runner.step)
            runner.head, runner.lock = runner.model[2], threading.Lock()

    (model, optimizer, scheduler), steps, method = build(), [], Local.on_step_end
    expected, plain, plain_scheduler = build()
    for _ in range(2):  # the plain loop also leaves this process with autograd's threads, which a fork would lose
        plain_loop(expected, LOADER, optimizer=plain)
        plain_scheduler.step()
        with pytest.warns(UserWarning, match=r"Scripted\.lock"):
            runner = train(
                cpu(name), classify, model, LOADER, optimizer=optimizer, scheduler=scheduler, callbacks=[Local(steps)]
            )
    assert_same(model, expected)
    torch.testing.assert_close(optimizer.state_dict()["state"], plain.state_dict()["state"], atol=1e-5, rtol=0)
    assert scheduler.get_last_lr() == [optimizer.param_groups[0]["lr"]] == [0.0125]
    assert (runner.model, runner.optimizer, runner.head) == (model, optimizer, model[2])
    assert steps == [1, 2, 3] * 2
    assert Local.on_step_end is method
    assert runner.experiment_metrics[1]["train"]["loss"] > 0


@pytest.mark.slow
@pytest.mark.full
def test_a_sharded_model_is_put_together_when_asked_for():
    runner, expected = Classifier(engine=cpu("fsdp", min_block_parameters=1)), Classifier()
    runner.run()
    expected.run()
    assert is_placeholder(runner._run_state.parts["model"][0].weight)
    assert_same(runner.model, expected.model)
    assert type(runner.model[0]) is nn.Linear
    assert runner.optimizer.state[runner.model[0].weight]["step"] == 3
    assert runner.evaluate_loader(runner.loaders["valid"]) == pytest.approx(runner.epoch_metrics["valid"])


@pytest.mark.slow
def test_a_model_that_cannot_be_pickled_is_built_again():
    class Locked(Classifier):
        def get_model(self):
            model = mlp()
            model.lock = threading.Lock()
            return model

    runner, expected = Locked(engine=cpu("ddp", nproc=1)), Classifier()
    runner.run()
    expected.run()
    assert_same(runner.model, expected.model)
    assert runner.optimizer.state[runner.model[0].weight]["step"] == 3


@pytest.mark.slow
def test_workers_inherit_the_callers_settings(tmp_path, monkeypatch):
    class Reports(Classifier):
        def get_loaders(self):
            time.sleep(0.3 * (self.engine.rank == 0))
            with open(tmp_path / "order", "a") as file:
                file.write(str(self.engine.rank))
            return super().get_loaders()

        def on_epoch_end(self, runner):
            found = (
                torch.get_default_dtype(),
                torch.get_float32_matmul_precision(),
                torch.are_deterministic_algorithms_enabled(),
                torch.backends.cudnn.allow_tf32,
                torch.backends.cudnn.benchmark,
                logging.getLogger("mine").level,
                str(tmp_path) in sys.path,
            )
            self.found = self.engine.gather_objects(found)

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(logging.getLogger("mine"), "level", logging.DEBUG)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.set_default_dtype(torch.float64)
    torch.set_float32_matmul_precision("high")
    torch.use_deterministic_algorithms(True)
    try:
        runner = Reports(engine=cpu("ddp", cudnn_benchmark=True))
        runner.run()
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")
        torch.use_deterministic_algorithms(False)
    assert runner.found == [(torch.float64, "high", True, False, True, logging.DEBUG, True)] * 2
    assert (tmp_path / "order").read_text() == "01"


LIBRARIES = ["ds-zero2", "ds-zero3", "fs-ddp", "fs-fddp", "colossal-zero2", "accelerate", "xla-ddp"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddp", *in_full("fsdp", "tp", "pp", *LIBRARIES)])
def test_an_exception_keeps_its_type_and_names_its_rank(tmp_path, name):
    """Each engine unwinds in its own way, and none may wait there for the other process."""
    engine = cpu(name, timeout=60)
    last = engine.world_size - 1

    class Odd(Exception):
        def __init__(self, left, right):
            super().__init__(f"{left} and {right}")

    def fail(runner, batch):
        if runner.engine.rank == last and runner.step == 1:
            raise Odd("this", "that")
        return classify(runner, batch)

    model = mlp()
    report = on(exception=lambda runner: (tmp_path / str(runner.engine.rank)).write_text(str(runner.exception)))
    with pytest.raises(Odd, match="this and that") as caught:
        train(engine, fail, model, LOADER, callbacks=[report])
    assert time.time() - (tmp_path / str(last)).stat().st_mtime < 10
    assert f"rank {last}" in str(caught.value.__cause__)
    assert "in fail" in str(caught.value.__cause__)
    assert (tmp_path / str(last)).read_text() == "this and that"
    assert_same(model, mlp() if engine.sharded else plain_loop(mlp(), list(LOADER)[:1]))


@pytest.mark.slow
def test_a_worker_that_dies_ends_the_job():
    def die(runner, batch):
        if runner.engine.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return classify(runner, batch)

    with pytest.raises(pt.WorkerError, match="rank 1 was killed by SIGKILL"):
        train(cpu("ddp"), die, mlp(), LOADER)


def test_an_object_that_cannot_be_sent_is_named(tmp_path):
    runner = Classifier(engine=cpu("ddp"), logdir=tmp_path / "logs")
    runner.tools = {"guard": threading.Lock()}
    with pytest.raises(pt.ConfigError, match=r"Classifier\.tools\['guard'\].*inside a hook"):
        runner.run()
    lock = threading.Lock()
    with pytest.raises(pt.ConfigError, match="the variable lock"):
        Scripted(lambda *_: lock, engine=cpu("ddp")).run()
    with pytest.raises(pt.ConfigError, match=r"Scripted\.loaders\['train'\]"):
        train(cpu("ddp"), classify, mlp(), (batch for batch in LOADER))
    assert not (tmp_path / "logs").exists()


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        with pytest.raises(pt.ConfigError, match=f"port {port}"):
            Classifier(engine=cpu("ddp", master_port=port)).run()


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def torchrun():
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return ["-m", "torch.distributed.run", *flags]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("name", "number"),
    [
        ("ddp", signal.SIGKILL),
        *(pytest.param("ddp", number, marks=pytest.mark.full) for number in (signal.SIGINT, signal.SIGTERM)),
        *(pytest.param(name, signal.SIGKILL, marks=pytest.mark.full) for name in ("de", "xla-ddp")),
        pytest.param("torchrun", signal.SIGTERM, marks=pytest.mark.full),
    ],
)
def test_no_process_outlives_the_launcher(tmp_path, name, number):
    script = tmp_path / "endless.py"
    script.write_text(
        textwrap.dedent("""
            import os, pathlib, signal, sys
            from jobs import *
            signal.signal(signal.SIGINT, signal.default_int_handler)
            def sign(*_):
                pathlib.Path(f"{os.getpid()}.pid").touch()
            loader = DataLoader(points(), 4, num_workers=1, worker_init_fn=sign, persistent_workers=True)
            train(sys.argv[1], classify, mlp(), loader, max_steps=10**9, callbacks=[on(epoch_start=sign)])
        """)
    )
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "TMPDIR": str(tmp_path)}
    command = [*torchrun(), script, "ddp"] if name == "torchrun" else [script, name]
    count = 4 if name in ("ddp", "torchrun") else 2  # each process that trains, and its loader's worker
    launcher = subprocess.Popen([sys.executable, *command], cwd=tmp_path, env=env, stderr=subprocess.DEVNULL)
    try:
        while len(pids := [int(path.stem) for path in tmp_path.glob("*.pid")]) < count:
            assert launcher.poll() is None
            time.sleep(0.1)
        launcher.send_signal(number)
        assert launcher.wait(30) != 0
    finally:
        launcher.kill()
    deadline = time.monotonic() + 10
    while any(map(is_alive, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.1)


SCRIPT = """
import argparse, warnings
from jobs import *

class Loud(Classifier):
    verbose, num_epochs = True, 2
    def on_epoch_end(self, runner):
        warnings.warn("said by each process")
        assert torch.backends.cudnn.enabled  # a module that pickle cannot take by itself

pt.add_arguments(argparse.ArgumentParser()).parse_args()
runner = Loud(engine="cpu")
runner.run()
torch.save(runner.model.state_dict(), f"weights{runner.engine.rank}.pt")
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "script.py").write_text(SCRIPT)
    return tmp_path / "script.py"


def assert_trained(file):
    expected = Classifier(num_epochs=2)
    expected.run()
    assert_same(torch.load(file), expected.model)


@pytest.mark.slow
def test_a_script_without_a_guard_prints_once_and_cleanly(script):
    done = python(script, "--engine=ddp")
    lines = done.stdout.split("\n")
    assert lines[0] == "engine ddp: 2 processes on cpu, fp32, fused AdamW | train: batch 8 = 2 x 4 | 6 steps"
    assert [line.split(" |")[0] for line in lines[1:]] == ["epoch 1/2, step 3", "epoch 2/2, step 6", ""]
    assert "\x1b" not in done.stdout
    assert done.stderr.count("UserWarning: said by each process") == 1
    assert done.stderr.startswith(f"{script}:8: ")
    assert len(done.stderr.splitlines()) == 2
    assert_trained("weights0.pt")


@pytest.mark.slow
@pytest.mark.parametrize("runs", [1, *in_full(2)])
def test_under_torchrun_the_run_joins_the_job(script, runs):
    script.write_text(SCRIPT.replace('engine="cpu"', 'engine="cpu", overwrite=True') * runs)
    done = python(*torchrun(), script, "--engine=fsdp", "--logdir=logs")
    assert done.stdout.count("engine fsdp: 2 processes") == runs
    assert json.loads(Path("logs/summary.json").read_text())["engine_options"]["world_size"] == 2
    assert_trained("weights0.pt")
    assert_trained("weights1.pt")


def run_together(*calls):
    threads = [threading.Thread(target=call) for call in calls]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


@pytest.mark.full
def test_two_launchers_make_one_job(script):
    common = [script, "--engine=ddp", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    for host in "ab":
        Path(host).mkdir()
    run_together(
        lambda: python(*common, "--nproc=1", "--nnodes=2", "--node-rank=0", cwd="a", env=env),
        lambda: python(*common, "--num-workers=1", "--world-size=2", "--dist-rank=1", cwd="b", env=env),
    )
    for file in Path().glob("[ab]/weights*.pt"):
        assert_trained(file)
    assert len(list(Path().glob("[ab]/weights*.pt"))) == 2


@pytest.mark.full
def test_slurms_variables_make_the_tasks_one_job(script):
    env = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.1", "MASTER_PORT": str(free_port())}
    env |= {"GLOO_SOCKET_IFNAME": "lo"}
    tasks = [{**env, "SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]
    run_together(*(lambda task=task: python(script, "--engine=ddp", env=task) for task in tasks))
    assert_trained("weights1.pt")


@pytest.mark.parametrize(("nodes", "first"), [("gpu[07-09,12],cpu3", "gpu07"), ("a,b", "a"), ("r[1-2]n[3,5]", "r1n3")])
def test_the_first_host_of_slurms_list(nodes, first):
    assert first_node(nodes) == first


def test_one_device_refuses_to_be_one_of_many(monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "0")
    assert rank_info_from_env() is None
    for name, value in {
        "RANK": 0,
        "LOCAL_RANK": 0,
        "WORLD_SIZE": 2,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 1,
    }.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(pt.ConfigError, match="one of 2"):
        Classifier().run()


def test_a_run_leaves_the_callers_generators_alone():
    before = torch.get_rng_state()
    Classifier().run()
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.full
def test_two_jobs_at_once(script):
    for job in "ab":
        Path(job).mkdir()
    run_together(*(lambda job=job: python(script, "--engine=ddp", "--logdir=logs", cwd=job) for job in "ab"))
    for job in "ab":
        assert_trained(f"{job}/weights0.pt")
