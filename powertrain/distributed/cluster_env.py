"""Works out a process's place in a job: from our own options, or from its launcher's variables."""

from __future__ import annotations

import os
import re
import urllib.parse
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from powertrain.engine_options import check_nproc
from powertrain.errors import ConfigError
from powertrain.validation import WorldSize, check_value

_COPIES = (("RANK", "SLURM_PROCID"), ("LOCAL_RANK", "SLURM_LOCALID"), ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"))


class Place(NamedTuple):
    rank: int
    local_rank: int
    world_size: int
    address: str  # a torch.distributed init_method
    local_size: int | None = None  # the processes on this host, where that is known
    launcher: Literal["torchrun", "srun", "other"] | None = None  # unless it is ours, or the user's own code

    @property
    def is_on_one_host(self) -> bool:
        return self.local_size == self.world_size


@dataclass(frozen=True)
class HostPlan:
    """The processes that this host starts."""

    nproc: int
    first_rank: int
    world_size: int
    master_addr: str
    master_port: int | None  # on one host it stays closed, and the processes meet through a private file

    @property
    def is_alone(self) -> bool:
        return self.nproc == self.world_size


def plan_host(nproc: int, options: Any) -> HostPlan:
    check_nproc(nproc)  # an engine may have worked it out from other options
    world_size = check_value("The world size", options.world_size or nproc * (options.nnodes or 1), WorldSize)
    if options.nnodes and world_size != options.nnodes * nproc:
        raise ConfigError(
            f"world_size={world_size} contradicts nnodes={options.nnodes} with nproc={nproc}. Give only one."
        )
    has_rank = options.dist_rank is not None or options.node_rank is not None
    first_rank = (options.node_rank or 0) * nproc if options.dist_rank is None else options.dist_rank
    if options.node_rank is not None and first_rank != options.node_rank * nproc:
        raise ConfigError(
            f"dist_rank={first_rank} contradicts node_rank={options.node_rank} with nproc={nproc}. Give only one."
        )
    if first_rank + nproc > world_size:
        raise ConfigError(
            f"This host would run ranks {first_rank} to {first_rank + nproc - 1} of a job of {world_size}. "
            "Check --nproc, --nnodes and --node-rank (or --world-size and --dist-rank)."
        )
    if world_size > nproc and not (options.master_addr and options.master_port and has_rank):
        raise ConfigError(
            f"A job of {world_size} processes, {nproc} of them here, needs --master-addr, --master-port and "
            f"--node-rank on each host. For one host, use --nproc {world_size}."
        )
    return HostPlan(nproc, first_rank, world_size, options.master_addr or "127.0.0.1", options.master_port)


def plan_node(place: Place, nproc: int) -> HostPlan:
    """For a process that its launcher has started as the only one of a node."""
    url = urllib.parse.urlsplit(place.address)
    return HostPlan(check_nproc(nproc), place.rank * nproc, place.world_size * nproc, url.hostname or "", url.port)


def job_from_environment() -> Place | None:
    """This process's place, if a launcher such as torchrun or srun started it as one of a job's processes."""
    env = os.environ
    has_rank = all(name in env for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))
    is_task = int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "SLURM_PROCID" in env and not _is_in_slurms_shell()
    # Many a batch script copies Slurm's numbers to torchrun's names.
    is_copy = is_task and "LOCAL_WORLD_SIZE" not in env and all(env.get(name) == env.get(of) for name, of in _COPIES)
    if has_rank and "LOCAL_RANK" in env and not is_copy:
        local_size = int(env["LOCAL_WORLD_SIZE"]) if "LOCAL_WORLD_SIZE" in env else None
        return Place(int(env["RANK"]), int(env["LOCAL_RANK"]), int(env["WORLD_SIZE"]), "env://", local_size, "torchrun")
    if is_task:
        host = env.get("MASTER_ADDR") or first_host(env["SLURM_STEP_NODELIST"])
        port = env.get("MASTER_PORT") or 15000 + (int(env["SLURM_JOB_ID"]) * 16 + int(env["SLURM_STEP_ID"])) % 15000
        even = re.fullmatch(r"(\d+)(\(x\d+\))?", env.get("SLURM_STEP_TASKS_PER_NODE", ""))
        size, local_size = int(env["SLURM_STEP_NUM_TASKS"]), int(even[1]) if even else None
        return Place(int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"]), size, _url(host, port), local_size, "srun")
    if has_rank:  # one process a node. Kubeflow's RANK counts nodes, and its WORLD_SIZE may count their processes
        counts_nodes = env.get("PET_NODE_RANK") == env["RANK"] and env.get("PET_NNODES", "").isdecimal()
        nodes = int(env["PET_NNODES" if counts_nodes else "WORLD_SIZE"])
        if nodes > 1:
            return Place(int(env["RANK"]), 0, nodes, _url(env["MASTER_ADDR"], env["MASTER_PORT"]), 1, "other")
    return None


def _url(host: str, port: int | str) -> str:
    return f"tcp://[{host.strip('[]')}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def _is_in_slurms_shell() -> bool:
    """``srun -n4 --pty bash`` counts four tasks, and runs one. Tasks started from that shell have no terminal."""
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def first_host(node_list: str) -> str:
    """``gpu07`` for Slurm's ``gpu[07-09,12],cpu3``."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]
