"""What each rank reports at the rendezvous, and the checks on it: mismatched settings, shared GPUs and idle GPUs."""

from __future__ import annotations

import collections
import os
import socket
from collections.abc import Sequence
from typing import NamedTuple

import torch

from powertrain.compute import devices
from powertrain.distributed.cluster_env import RankInfo

_ONE_FOR_EACH_GPU = {
    "srun": "give srun --ntasks-per-node=1, and each task starts a process for each GPU of its node",
    "torchrun": "give torchrun --nproc-per-node={gpus}",
}
_ONE_START_FOR_EACH_NODE = "start the command once on each node, or give each start its own CUDA_VISIBLE_DEVICES"


class Participant(NamedTuple):
    rank: int
    world_size: int
    node: str
    device_type: str
    backend: str
    gpu: str | None  # this rank's, by a name that no other GPU of the node has
    visible_gpus: list[str]

    def __str__(self) -> str:
        return f"rank {self.rank} on {self.node}"


def describe_rank(info: RankInfo, device: torch.device, backend: str) -> Participant:
    node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    gpus = _gpu_names(device, info.rank)
    own_gpu = gpus[device.index] if gpus else None
    return Participant(info.rank, info.world_size, node, device.type, backend, own_gpu, gpus)


def _gpu_names(device: torch.device, rank: int) -> list[str]:
    count = devices.count(device)
    properties = getattr(torch.get_device_module(device), "get_device_properties", None) if count else None
    found = [properties(index) for index in range(count)] if properties else []
    names = [f"{one.uuid} {getattr(one, 'pci_bus_id', '')}" for one in found if hasattr(one, "uuid")]
    if len(set(names)) == count:
        return names
    # Without a UUID there is only the number, which Slurm may start at 0 for each task that it binds to a GPU.
    env = os.environ
    lists = (value.split(",") for name, value in sorted(env.items()) if name.endswith("_VISIBLE_DEVICES"))
    numbers = next((listed for listed in lists if len(listed) == count), range(count))
    is_bound = "SLURM_GPUS_PER_TASK" in env or int(env.get("SLURM_GPUS_ON_NODE", 0)) > count
    task = f" of task {env.get('SLURM_PROCID', rank)}" if is_bound else ""
    return [f"{number}{task}" for number in numbers]


def find_mismatch(first: Participant, other: Participant) -> str | None:
    """Why two ranks cannot be in one job. The device is checked first, since the world size follows from it."""
    if other.device_type != first.device_type:
        lacking, having = (first, other) if first.device_type == "cpu" else (other, first)
        return (
            f"The job's devices differ: {lacking} has {lacking.device_type}, and {having} has {having.device_type}. "
            f"Check the driver and torch's build on {lacking.node}, and that the job was given GPUs there; or leave "
            "that node out."
        )
    if other.backend != first.backend:
        return (
            f"The job's backends differ: {other} has {other.backend}, and {first} has {first.backend}. "
            "Give every node the same option backend."
        )
    if other.world_size != first.world_size:
        gpus = [len(participant.visible_gpus) for participant in (other, first)]
        hint = f" They see {gpus[0]} and {gpus[1]} GPUs, which is the default of --nproc." if gpus[0] != gpus[1] else ""
        return (
            f"The job's sizes differ: {other} counts {other.world_size} processes, and {first} counts "
            f"{first.world_size}.{hint} Give every node the same --nnodes and --nproc, or --world-size."
        )
    if other.rank == first.rank:
        return f"Both {first.node} and {other.node} run rank {first.rank}. Give each node its own --node-rank."
    return None


def _by_node(participants: Sequence[Participant]) -> dict[str, tuple[list[Participant], int]]:
    """Each node's ranks that have a GPU, and how many GPUs they see between them."""
    nodes = collections.defaultdict(list)
    for participant in participants:
        if participant.gpu is not None:
            nodes[participant.node].append(participant)
    return {node: (local, len({gpu for one in local for gpu in one.visible_gpus})) for node, local in nodes.items()}


def find_shared_gpu(participants: Sequence[Participant], launcher: str | None) -> str | None:
    """An error message if two ranks have the same GPU, which NCCL refuses or hangs on."""
    for node, (local, gpus) in _by_node(participants).items():
        owners: dict[str | None, Participant] = {}
        for other in local:
            owner = owners.setdefault(other.gpu, other)
            if owner is not other and other.backend != "gloo":
                fix = _ONE_FOR_EACH_GPU.get(launcher or "", _ONE_START_FOR_EACH_NODE)
                return (
                    f"Ranks {owner.rank} and {other.rank} have the same GPU, which {other.backend} cannot serve: "
                    f"{node} has {len(local)} processes for {gpus} GPU{'s' if gpus > 1 else ''}. To fix that, "
                    f"{fix.format(gpus=gpus)}. Or share the GPUs with the option backend='gloo'."
                )
    return None


def find_idle_gpus(participants: Sequence[Participant], launcher: str | None) -> str | None:
    """A warning if torchrun or srun has left GPUs idle. Our own launcher uses all, unless nproc says otherwise."""
    for node, (local, gpus) in _by_node(participants).items():
        used = len({participant.gpu for participant in local})
        if used < gpus and launcher in _ONE_FOR_EACH_GPU:
            return (
                f"The job uses {used} of the {gpus} GPUs that it sees on {node}. To use all, "
                f"{_ONE_FOR_EACH_GPU[launcher].format(gpus=gpus)}. If it is meant, set nproc={len(local)}."
            )
    return None
