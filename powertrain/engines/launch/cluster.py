"""Works out a process's place in a job: from our own options, torchrun's variables or Slurm's."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from powertrain.errors import ConfigError


class Place(NamedTuple):
    rank: int
    local_rank: int
    world_size: int
    address: str  # a torch.distributed init_method
    local_size: int | None = None  # the processes on this host, where that is known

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
    world_size = options.world_size or nproc * (options.nnodes or 1)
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


def job_from_environment() -> Place | None:
    """This process's place, if torchrun or srun started it as one of a job's processes."""
    env = os.environ
    if all(name in env for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")):
        local_size = int(env["LOCAL_WORLD_SIZE"]) if "LOCAL_WORLD_SIZE" in env else None
        return Place(int(env["RANK"]), int(env["LOCAL_RANK"]), int(env["WORLD_SIZE"]), "env://", local_size)
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "SLURM_PROCID" in env and not _is_in_slurms_shell():
        host = env.get("MASTER_ADDR") or first_host(env["SLURM_STEP_NODELIST"])
        port = env.get("MASTER_PORT") or 15000 + (int(env["SLURM_JOB_ID"]) * 16 + int(env["SLURM_STEP_ID"])) % 15000
        even = re.fullmatch(r"(\d+)(\(x\d+\))?", env.get("SLURM_STEP_TASKS_PER_NODE", ""))
        size, local_size = int(env["SLURM_STEP_NUM_TASKS"]), int(even[1]) if even else None
        return Place(int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"]), size, f"tcp://{host}:{port}", local_size)
    return None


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
