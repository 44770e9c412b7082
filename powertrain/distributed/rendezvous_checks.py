"""What a job's processes tell each other when they meet, and what can be wrong with that."""

from __future__ import annotations

import collections
import os
import socket
from collections.abc import Sequence
from typing import NamedTuple

import torch

from powertrain.compute import devices
from powertrain.distributed.cluster_env import Place

_ONE_FOR_EACH_GPU = {
    "srun": "give srun --ntasks-per-node=1, and each task starts a process for each GPU of its node",
    "torchrun": "give torchrun --nproc-per-node={gpus}",
}
_ONE_START_FOR_EACH_HOST = "start the command once on each host, or give each start its own CUDA_VISIBLE_DEVICES"


class Member(NamedTuple):
    rank: int
    world_size: int
    host: str
    device_type: str
    backend: str
    gpu: str | None  # its own, by a name that no other GPU of the host has
    visible_gpus: list[str]

    def __str__(self) -> str:
        return f"rank {self.rank} on {self.host}"


def introduce(place: Place, device: torch.device, backend: str) -> Member:
    host = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    gpus = _gpu_names(device, place)
    return Member(place.rank, place.world_size, host, device.type, backend, gpus[device.index] if gpus else None, gpus)


def _gpu_names(device: torch.device, place: Place) -> list[str]:
    count, env = devices.count(device), os.environ
    properties = getattr(torch.get_device_module(device), "get_device_properties", None) if count else None
    found = [properties(index) for index in range(count)] if properties else []
    names = [f"{one.uuid} {getattr(one, 'pci_bus_id', '')}" for one in found if hasattr(one, "uuid")]
    if len(set(names)) == count:
        return names
    # Without a UUID there is only the number, which Slurm may start at 0 for each task that it binds to a GPU.
    lists = (value.split(",") for name, value in sorted(env.items()) if name.endswith("_VISIBLE_DEVICES"))
    numbers = next((listed for listed in lists if len(listed) == count), range(count))
    is_bound = "SLURM_GPUS_PER_TASK" in env or int(env.get("SLURM_GPUS_ON_NODE", 0)) > count
    return [
        f"{number} of task {env.get('SLURM_PROCID', place.rank)}" if is_bound else f"{number}" for number in numbers
    ]


def disagreement(first: Member, other: Member) -> str | None:
    """Why these two cannot be in one job. The device comes first, since the count of processes follows from it."""
    if other.device_type != first.device_type:
        lacking, having = (first, other) if first.device_type == "cpu" else (other, first)
        return (
            f"The job's devices differ: {lacking} has {lacking.device_type}, and {having} has {having.device_type}. "
            f"Check the driver and torch's build on {lacking.host}, and that the job was given GPUs there; or leave "
            "that host out."
        )
    if other.backend != first.backend:
        return (
            f"The job's backends differ: {other} has {other.backend}, and {first} has {first.backend}. "
            "Give every host the same option backend."
        )
    if other.world_size != first.world_size:
        gpus = [len(member.visible_gpus) for member in (other, first)]
        uneven = f" They see {gpus[0]} and {gpus[1]} GPUs, which is the default of --nproc." * (gpus[0] != gpus[1])
        return (
            f"The job's sizes differ: {other} counts {other.world_size} processes, and {first} counts "
            f"{first.world_size}.{uneven} Give every host the same --nnodes and --nproc, or --world-size."
        )
    if other.rank == first.rank:
        return f"Both {first.host} and {other.host} run rank {first.rank}. Give each host its own --node-rank."
    return None


def _by_host(members: Sequence[Member]) -> dict[str, tuple[list[Member], int]]:
    """Each host's processes that have a GPU, and how many GPUs they see between them."""
    hosts = collections.defaultdict(list)
    for member in members:
        if member.gpu is not None:
            hosts[member.host].append(member)
    return {host: (local, len({gpu for one in local for gpu in one.visible_gpus})) for host, local in hosts.items()}


def shared_gpu(members: Sequence[Member], launcher: str | None) -> str | None:
    """NCCL refuses two ranks on one GPU, or hangs."""
    for host, (local, gpus) in _by_host(members).items():
        owners: dict[str | None, Member] = {}
        for member in local:
            owner = owners.setdefault(member.gpu, member)
            if owner is not member and member.backend != "gloo":
                fix = _ONE_FOR_EACH_GPU.get(launcher or "", _ONE_START_FOR_EACH_HOST)
                return (
                    f"Ranks {owner.rank} and {member.rank} have the same GPU, which {member.backend} cannot serve: "
                    f"{host} has {len(local)} processes for {gpus} GPU{'s' * (gpus > 1)}. To mend that, "
                    f"{fix.format(gpus=gpus)}. Or share the GPUs with the option backend='gloo'."
                )
    return None


def idle_gpus(members: Sequence[Member], launcher: str | None) -> str | None:
    """Only another launcher leaves GPUs idle by oversight. Ours takes all, unless nproc says otherwise."""
    for host, (local, gpus) in _by_host(members).items():
        used = len({member.gpu for member in local})
        if used < gpus and launcher in _ONE_FOR_EACH_GPU:
            return (
                f"The job uses {used} of the {gpus} GPUs that it sees on {host}. To use all, "
                f"{_ONE_FOR_EACH_GPU[launcher].format(gpus=gpus)}. If it is meant, set nproc={len(local)}."
            )
    return None
