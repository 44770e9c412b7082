"""The process groups of the job that this process is in. They last as long as the process."""

from __future__ import annotations

import atexit
import contextlib
import datetime
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from powertrain import output
from powertrain.compat.gloo import avoid_coalesced_gathers
from powertrain.distributed.cluster_env import Place, job_from_environment
from powertrain.distributed.rendezvous import meet
from powertrain.distributed.rendezvous_checks import introduce
from powertrain.distributed.watchdog import monitor
from powertrain.errors import ConfigError, UnsupportedError, suggest
from powertrain.versions import series

_assigned: Place | None = None
_joined: Place | None = None  # kept, since libraries write to the variables that it came from
_store: Any = None
_notes: list[str] = []
_side_groups: dict[tuple[Any, str], Any] = {}


def assign_place(place: Place | None) -> None:
    global _assigned
    _assigned = place


def is_in_job() -> bool:
    return _assigned is not None or dist.is_initialized() or job_from_environment() is not None


def unjoined_place() -> Place | None:
    """The place that another launcher has given this process, for as long as it is free to start workers."""
    return None if _assigned or _joined or dist.is_initialized() else job_from_environment()


def is_users_own(place: Place) -> bool:
    """Whether the variables that give this place were set for the user's own ``init_process_group``."""
    return place.launcher == "other" and dist.is_initialized() and _joined is None


def current_place() -> Place:
    if known := _assigned or _joined:
        return known
    place = job_from_environment()
    if place is None or is_users_own(place):  # the user has started torch.distributed
        rank = dist.get_rank()
        return Place(rank, int(os.environ.get("LOCAL_RANK", rank)), dist.get_world_size(), "")
    return place


def choose_backend(wanted: str | None, device: torch.device) -> str:
    if not dist.is_available():
        raise UnsupportedError("This build of torch lacks torch.distributed. Use --engine=de.")
    backend = wanted or dist.Backend.default_device_backend_map.get(device.type)
    if backend is None:
        raise UnsupportedError(
            f"Torch knows no process-group backend for {device.type} devices. Import the package that "
            "registers one, or use --engine=de."
        )
    known = [name for name in dist.Backend.backend_list if name not in ("undefined", "fake")]
    if backend not in known:
        raise ConfigError(f"Unknown process-group backend {backend!r}. {suggest(backend, known)}")
    if not dist.is_backend_available(backend) or device.type not in dist.Backend.backend_capability[backend]:
        raise UnsupportedError(
            f"The backend {backend!r} cannot serve {device.type} tensors with this build of torch. Use 'gloo'."
        )
    return backend


@contextlib.contextmanager
def _without_greetings(backend: str) -> Iterator[None]:
    """Before torch 2.13, gloo prints a line to standard output for each process and group. NCCL_DEBUG's lines stay."""
    if backend != "gloo" or series(torch.__version__) >= (2, 13):
        yield
        return
    output.flush()
    kept = os.dup(1)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


@contextlib.contextmanager
def _making_groups(backend: str) -> Iterator[None]:
    """While a GPU is bound, a new group's outsiders split NCCL's communicator, and wait for its members to do so."""
    world: Any = dist.group.WORLD
    bound = world.bound_device_id
    world.bound_device_id = None if backend == "gloo" else bound  # gloo's members never would
    try:
        with monitor.connecting(), _without_greetings(backend):
            yield
    finally:
        world.bound_device_id = bound


def group_timeout(seconds: float) -> datetime.timedelta:
    return datetime.timedelta(seconds=10 * seconds + monitor.LEAST_START)  # the watchdog says more, and is first


def join(backend: str, device: torch.device, seconds: float) -> None:
    """Meet the job's other processes. From here on there is a store, and so there can be a watchdog."""
    global _store, _joined
    if not dist.is_initialized():
        place = current_place()
        _store, _notes[:] = meet(place, introduce(place, device, backend), max(seconds, monitor.LEAST_START))
        _joined = place


def notes_on_gpus() -> list[str]:
    return list(_notes)


def connect(backend: str, device: torch.device, seconds: float) -> tuple[Any, Any]:
    """After ``join``: start the backend, and return groups for powertrain's own use, on the host and on the device.

    The default group is left to the backend, whose collectives may come in another order than ours.
    """
    timeout = group_timeout(seconds)
    if not dist.is_initialized():
        place = current_place()
        with monitor.connecting(), _without_greetings(backend):
            dist.init_process_group(
                backend,
                store=_store,
                rank=place.rank,
                world_size=place.world_size,
                timeout=timeout,
                device_id=device if backend == "nccl" else None,
            )
        atexit.register(disconnect)
    if backend == "gloo":
        avoid_coalesced_gathers(device)

    def side_group(name: str) -> Any:
        key = dist.group.WORLD, name
        if key not in _side_groups:
            with _making_groups(name):
                _side_groups[key] = dist.new_group(backend=name, timeout=timeout)
        return _side_groups[key]

    return side_group("gloo"), side_group(backend)


def subgroup(partition: list[list[int]], backend: str, purpose: str, seconds: float) -> Any:
    """This process's group among disjoint ones, if it is in any. Every process calls this."""
    key = dist.group.WORLD, repr((partition, backend, purpose))
    if key not in _side_groups:
        with _making_groups(backend):
            _side_groups[key] = dist.new_subgroups_by_enumeration(partition, group_timeout(seconds), backend)[0]
    return _side_groups[key]


def store() -> Any:
    return _store or dist.distributed_c10d._get_default_store()  # the latter if the user has started the job


def disconnect() -> None:
    global _store, _joined
    _store = _joined = None
    _notes.clear()
    _side_groups.clear()
    if dist.is_initialized():
        dist.destroy_process_group()
