"""The life of a spawned process."""

from __future__ import annotations

import atexit
import contextlib
import gc
import json
import os
import pickle
import shutil
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

from powertrain import output
from powertrain.distributed import process_groups
from powertrain.distributed.cluster_env import Place
from powertrain.distributed.launcher import transport
from powertrain.distributed.launcher.spool import Channel, Spool
from powertrain.distributed.watchdog import monitor
from powertrain.errors import ConfigError, Interrupted

_channel: Channel


def main() -> None:
    global _channel
    store, local_rank, _channel = sys.argv[1], int(sys.argv[2]), Channel(int(sys.argv[3]))
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=lambda: os.read(lifeline, 1) or _abandon(store), daemon=True).start()
    rank = int(os.environ["RANK"])

    def fail(error: BaseException) -> NoReturn:
        try:
            _report(error, rank)
            output.flush()
        finally:
            os._exit(1)  # a normal exit could wait for peers that are stuck in a collective

    monitor.end_process = fail
    try:
        job, plan, inheritance = _receive(local_rank)
        import torch._dynamo  # noqa: F401  (the first optimizer would)

        # Looking for garbage among all that has been imported is a fifth of a short job's time. At the exit it is
        # needed: open files would stay unflushed, and extensions built with nanobind would report leaks.
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)
        inheritance.apply()
        host = f"[{plan.master_addr}]" if ":" in plan.master_addr else plan.master_addr
        address = f"file://{store}" if plan.is_alone else f"tcp://{host}:{plan.master_port}"
        process_groups.assign_place(Place(rank, local_rank, plan.world_size, address, plan.nproc))
        result = job()
        if local_rank == 0:
            _channel.send("reply", transport.pack_reply(result))
        output.flush()
    except Interrupted:
        output.flush()
        raise
    except BaseException as error:
        fail(error)


def leave_with(outcome: Any) -> NoReturn:
    """For a lone process's job: end here with this result or error, and unwind nothing."""
    if isinstance(outcome, BaseException):
        monitor.end_process(outcome)  # type: ignore[arg-type]
    _channel.send("reply", transport.pack_reply(outcome))
    atexit._run_exitfuncs()
    os._exit(0)


def _abandon(store: str) -> NoReturn:
    """The launcher is gone, so end this process and all that it has started."""
    if not store.startswith("/proc/"):
        shutil.rmtree(Path(store).parent, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)
    raise SystemExit(1)


def _receive(local_rank: int) -> Any:
    try:
        return transport.receive_job(_channel, is_first=local_rank == 0, is_alone=os.environ["WORLD_SIZE"] == "1")
    except Exception as error:
        raise ConfigError(
            f"A worker process cannot rebuild the objects sent to it ({type(error).__name__}: {error}). Put their "
            "module on sys.path, or create them inside a hook such as get_model, which runs in each process."
        ) from None


def _rebuild_error(kind: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind, *args)
    error.args = args
    vars(error).update(attributes)
    return error


class _WithoutInit:
    """Pickles an exception whose constructor does not take its own ``args``."""

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __reduce__(self) -> tuple[Any, ...]:
        args = tuple(repr(arg) if transport.why_unsendable(arg) else arg for arg in self.error.args)
        attributes = {key: item for key, item in vars(self.error).items() if not transport.why_unsendable(item)}
        return _rebuild_error, (type(self.error), args, attributes)


def _survives_pickle(error: BaseException) -> bool:
    try:
        return str(pickle.loads(pickle.dumps(error))) == str(error)
    except Exception:
        return False


def _report(error: BaseException, rank: int) -> None:
    report = {
        "time": time.monotonic(),
        "rank": rank,
        "summary": f"{type(error).__name__}: {error}",
        "traceback": "".join(traceback.format_exception(error)).rstrip(),
    }
    with contextlib.suppress(Exception):  # without it the launcher raises a WorkerError from the report
        _channel.send("error", transport.pack_reply(error if _survives_pickle(error) else _WithoutInit(error)))
    _channel.send("report", [Spool().seal(json.dumps(report).encode())])
