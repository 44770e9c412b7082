"""Runs a job so that a hang, or a failure on another host, ends it with a message."""

from __future__ import annotations

import contextlib
import itertools
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from powertrain import output
from powertrain.distributed import process_groups
from powertrain.distributed.cluster_env import Place
from powertrain.distributed.watchdog import failed_ranks, monitor
from powertrain.distributed.watchdog.monitor import DEFAULT_SECONDS, Watchdog, within_outer_watch
from powertrain.errors import ConfigError, Interrupted, PowertrainError, WorkerError

log = logging.getLogger("powertrain")
_LAUNCHER_SECONDS = 30.0  # for the rank that has failed to tell its launcher, which then ends the others
_launches = itertools.count()


@contextlib.contextmanager
def guarded_alone(seconds: float | None) -> Iterator[None]:
    """The caller's own process may be a notebook's, so without a limit a stall is only shown."""
    output.fill_closed_descriptors()
    with within_outer_watch(seconds) as is_watched, contextlib.ExitStack() as stack:
        if not is_watched:
            on_hang = stack.enter_context(_raising()) if seconds else lambda error: log.warning("%s", error)
            dog = Watchdog(seconds or DEFAULT_SECONDS, on_hang)
            dog.is_fatal = bool(seconds)
            stack.enter_context(dog.watching())
        yield


@contextlib.contextmanager
def _raising() -> Iterator[Callable[[PowertrainError], Any]]:
    """Gives a function that raises an error in this thread, or ends the process if native code will not return."""
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "SIGUSR2"):
        yield monitor.end_process
        return
    errors: list[PowertrainError] = []
    has_raised = threading.Event()

    def handle(number: int, frame: Any) -> None:
        if errors:
            has_raised.set()
            raise errors.pop()
        if callable(before):
            before(number, frame)

    def interrupt(error: PowertrainError) -> None:
        if has_raised.is_set():  # the stuck code has caught the first
            monitor.end_process(error)
        errors.append(error)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)
        if not has_raised.wait(5):
            monitor.end_process(error)

    before = signal.signal(signal.SIGUSR2, handle)
    try:
        yield interrupt
    finally:
        signal.signal(signal.SIGUSR2, before)


@contextlib.contextmanager
def guarded_in_job(seconds: float | None, place: Place, barrier: Callable[[], Any]) -> Iterator[None]:
    with within_outer_watch(seconds) as is_watched:
        if is_watched:
            yield
            return
        store = dist.PrefixStore(f"watchdog/{next(_launches)}", process_groups.store())
        dog = Watchdog(seconds or DEFAULT_SECONDS, monitor.end_process, store, place.rank, place.world_size)
        with dog.watching():
            try:
                yield
                barrier()  # rank 0 has the store, so it must not leave first
            except Interrupted:
                barrier()
                raise
            except Exception as error:
                failed_ranks.wait_for_checkpoints(store, place.rank, dog.seconds / 2)
                if isinstance(error, failed_ranks.PeerError) and place.address.startswith("file:"):
                    time.sleep(min(_LAUNCHER_SECONDS, dog.seconds / 2))
                if place.address.startswith("file:"):  # one launcher has started them all, and tells which was first
                    raise
                first = dog.first_failure(error, _is_echo(error))
                if place.launcher == "srun" and _is_echo(error) and "invalid device ordinal" in str(error):
                    raise ConfigError(
                        "NCCL cannot reach a neighbour's GPU. That happens where Slurm confines each task to its own, "
                        "as with --gpus-per-task. Ask for --gpus-per-node instead, or add --gpu-bind=none."
                    ) from error
                if first and _is_echo(error):
                    raise WorkerError(first) from error
                raise


def _is_echo(error: Exception) -> bool:
    """Whether this is only how a collective has found its peer gone."""
    words = ("gloo", "NCCL", "by peer")
    return isinstance(error, (dist.DistError, failed_ranks.PeerError)) or any(word in str(error) for word in words)
