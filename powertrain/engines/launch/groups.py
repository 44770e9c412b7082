"""The process groups of the job that this process is in. They last as long as the process."""

from __future__ import annotations

import atexit
import contextlib
import datetime
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from powertrain.engines.launch.cluster import Place, job_from_environment
from powertrain.engines.launch.gloo import avoid_coalesced_gathers
from powertrain.engines.launch.meeting import meet
from powertrain.errors import ConfigError, UnsupportedError, suggest

_LEAST_WAIT = 30.0  # seconds, for the other processes to start

_assigned: Place | None = None
_store: Any = None
_side_groups: dict[tuple[Any, str], Any] = {}


def assign_place(place: Place | None) -> None:
    global _assigned
    _assigned = place


def is_in_job() -> bool:
    return _assigned is not None or dist.is_initialized() or job_from_environment() is not None


def current_place() -> Place:
    place = _assigned or job_from_environment()
    if place is None:  # the user has started torch.distributed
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
def _without_greetings() -> Iterator[None]:
    """In torch 2.9, gloo prints a line to standard output for each process and group."""
    sys.stdout.flush()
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
        yield
    finally:
        world.bound_device_id = bound


def _timeout(seconds: float) -> datetime.timedelta:
    return datetime.timedelta(seconds=10 * seconds + _LEAST_WAIT)  # the watchdog, which says more, comes first


@_without_greetings()
def connect(backend: str, device: torch.device, seconds: float) -> tuple[Any, Any]:
    """Join the job, and return groups for powertrain's own use, on the host and on the device.

    The default group is left to the backend, whose collectives may come in another order than ours.
    """
    global _store
    timeout = _timeout(seconds)
    if not dist.is_initialized():
        place = current_place()
        _store = meet(place, max(seconds, _LEAST_WAIT))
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
        with _without_greetings(), _making_groups(backend):
            _side_groups[key] = dist.new_subgroups_by_enumeration(partition, _timeout(seconds), backend)[0]
    return _side_groups[key]


def store() -> Any:
    return _store or dist.distributed_c10d._get_default_store()  # the latter if the user has started the job


def disconnect() -> None:
    global _store
    _store = None
    _side_groups.clear()
    if dist.is_initialized():
        dist.destroy_process_group()
