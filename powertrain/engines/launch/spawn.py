"""Runs a job in fresh processes on this host, and ends them all when one fails."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from powertrain.engines.launch import transport
from powertrain.engines.launch.cluster import HostPlan
from powertrain.engines.launch.inherit import Inheritance
from powertrain.engines.launch.relay import Relay
from powertrain.errors import ConfigError, PowertrainError, UnsupportedError, WorkerError

T = TypeVar("T")

# The script is not imported again, so it needs no __main__ guard.
_START = (
    "import json, sys; sys.path[:] = json.load(open(sys.argv[1] + '/paths.json')); "
    "from powertrain.engines.launch.worker import main; main()"
)


class WorkerTraceback(Exception):
    """Shown as the cause of an exception that was raised in a worker."""


def spawn(job: Callable[[], T], plan: HostPlan) -> T:
    if os.name != "posix":
        raise UnsupportedError("Starting processes needs Linux or macOS. Use WSL, or --engine=de.")
    if plan.master_port and plan.first_rank == 0:
        _check_port(plan.master_port)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="powertrain-")))  # mode 700
        (folder / "paths.json").write_text(json.dumps([os.fspath(path) for path in sys.path]))
        relay = Relay()
        workers: list[subprocess.Popen[bytes]] = []
        stack.callback(_end, workers, relay)
        for local_rank in range(plan.nproc):  # first, so that their imports overlap with the pickling
            workers.append(_start(folder, local_rank, plan, relay))
        sent = _send((job, plan, Inheritance.capture(plan.nproc)), folder)
        for worker in workers:
            with contextlib.suppress(BrokenPipeError):
                os.write(worker.stdin.fileno(), b"!")  # type: ignore[union-attr]
        while True:
            codes = [worker.poll() for worker in workers]
            if any(codes):
                raise _first_failure(folder, workers, plan, sent)
            if None not in codes:
                return transport.receive_reply(folder / "reply", sent)
            relay.pump(0.01)


def _check_port(port: int) -> None:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise ConfigError(
            f"Cannot use port {port}: {os.strerror(error.errno or 0)}. Choose another --master-port; "
            "on one host, none is needed."
        ) from None


def _start(folder: Path, local_rank: int, plan: HostPlan, relay: Relay) -> subprocess.Popen[bytes]:
    env = {**os.environ, "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    # For libraries that look for their rank here. MASTER_ADDR stays unset: this is not torchrun.
    env.update(RANK=str(plan.first_rank + local_rank), LOCAL_RANK=str(local_rank))
    env.update(WORLD_SIZE=str(plan.world_size), LOCAL_WORLD_SIZE=str(plan.nproc))
    if local_rank:
        env.setdefault("TQDM_DISABLE", "1")
    if plan.is_alone:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            env.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    sys.stdout.flush()
    worker = subprocess.Popen(
        [sys.executable, "-c", _START, str(folder), str(local_rank)],
        env=env,
        stdin=subprocess.PIPE,  # closes if this process dies, which tells the worker to end
        stdout=None if sys.stdout is sys.__stdout__ else subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,  # so that its loader's workers can be ended with it
    )
    if worker.stdout:
        relay.add_output(worker.stdout)
    if worker.stderr:
        relay.add_errors(worker.stderr, local_rank)
    return worker


def _send(message: tuple[Any, ...], folder: Path) -> list[Any]:
    try:
        return transport.send_job(message, folder / "job")
    except OSError:
        raise
    except Exception as error:
        culprit = transport.find_unsendable(message[0], "the job") or "the job"
        raise ConfigError(
            f"Cannot send {culprit} to the worker processes ({error}). Create it inside a hook such as "
            "get_loaders or on_experiment_start, which runs in each process."
        ) from None


def _end(workers: list[subprocess.Popen[bytes]], relay: Relay) -> None:
    for worker in workers:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(worker.pid, signal.SIGKILL)
    for worker in workers:
        worker.wait()
    relay.close()
    for pipe in (pipe for worker in workers for pipe in (worker.stdin, worker.stdout, worker.stderr)):
        if pipe:
            pipe.close()


def _first_failure(
    folder: Path, workers: list[subprocess.Popen[bytes]], plan: HostPlan, sent: list[Any]
) -> BaseException:
    """The error that began it. The others only found their peer gone."""
    time.sleep(0.1)  # a worker that is being killed closes its connections before it can be waited for
    for local_rank, worker in enumerate(workers):
        if (code := worker.poll()) and not (folder / f"error-{local_rank}.json").exists():
            how = f"exited with status {code}" if code > 0 else f"was killed by {signal.Signals(-code).name}"
            hint = " The system does that when memory runs out." if code == -signal.SIGKILL else ""
            return WorkerError(f"The process of rank {plan.first_rank + local_rank} {how}.{hint}")
    reports = {path: json.loads(path.read_text()) for path in folder.glob("error-*.json")}
    path, report = min(reports.items(), key=lambda item: item[1]["time"])
    try:
        error = transport.receive_reply(path.with_suffix(""), sent)
    except Exception:
        error = WorkerError(f"The process of rank {report['rank']} failed: {report['summary']}")
    if not isinstance(error, PowertrainError) or isinstance(error, WorkerError):
        error.__cause__ = WorkerTraceback(f"in the process of rank {report['rank']}:\n{report['traceback']}")
    return error
