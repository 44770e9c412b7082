"""Works out a process's rank and the world size, from the engine's options or its launcher's environment variables."""

from __future__ import annotations

import os
import re
import urllib.parse
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from powertrain.engine_options import check_nproc
from powertrain.errors import ConfigError
from powertrain.validation import WorldSize, check_value

_SLURM_NAMES = {"RANK": "SLURM_PROCID", "LOCAL_RANK": "SLURM_LOCALID", "WORLD_SIZE": "SLURM_STEP_NUM_TASKS"}


class RankInfo(NamedTuple):
    rank: int
    local_rank: int
    world_size: int
    address: str  # a torch.distributed init_method
    local_world_size: int | None = None  # the processes on this node, where that is known
    launcher: Literal["torchrun", "srun", "other"] | None = None  # None for our own launcher, or the user's own code

    @property
    def is_single_node(self) -> bool:
        return self.local_world_size == self.world_size


@dataclass(frozen=True)
class NodePlan:
    """The processes that our launcher starts on this node."""

    nproc: int
    first_rank: int
    world_size: int
    master_addr: str
    master_port: int | None  # unused on a single node, where the rendezvous goes through a private file

    @property
    def is_single_node(self) -> bool:
        return self.nproc == self.world_size


def plan_from_options(nproc: int, options: Any) -> NodePlan:
    """The plan that follows from ``nnodes`` and ``node_rank``, or from ``world_size`` and ``dist_rank``."""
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
            f"This node would run ranks {first_rank} to {first_rank + nproc - 1} of a job of {world_size}. "
            "Check --nproc, --nnodes and --node-rank (or --world-size and --dist-rank)."
        )
    if world_size > nproc and not (options.master_addr and options.master_port and has_rank):
        raise ConfigError(
            f"A job of {world_size} processes, {nproc} of them here, needs --master-addr, --master-port and "
            f"--node-rank on each node. For one node, use --nproc {world_size}."
        )
    return NodePlan(nproc, first_rank, world_size, options.master_addr or "127.0.0.1", options.master_port)


def plan_from_launcher(info: RankInfo, nproc: int) -> NodePlan:
    """The plan of a process that another launcher has started as the only one of its node."""
    url = urllib.parse.urlsplit(info.address)
    return NodePlan(check_nproc(nproc), info.rank * nproc, info.world_size * nproc, url.hostname or "", url.port)


def rank_info_from_env() -> RankInfo | None:
    """This process's rank info, if a launcher such as torchrun or srun has started it as part of a job."""
    env = os.environ
    has_rank = all(name in env for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))
    is_task = int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "SLURM_PROCID" in env and not _is_in_slurms_shell()
    # Many batch scripts copy Slurm's numbers to torchrun's names.
    is_copied = all(env.get(name) == env.get(slurms) for name, slurms in _SLURM_NAMES.items())
    is_srun = is_task and is_copied and "LOCAL_WORLD_SIZE" not in env
    if has_rank and "LOCAL_RANK" in env and not is_srun:
        return _from_torchrun()
    if is_task:
        return _from_srun()
    if has_rank:  # one process a node. Kubeflow's RANK counts nodes, and its WORLD_SIZE may count their processes
        counts_nodes = env.get("PET_NODE_RANK") == env["RANK"] and env.get("PET_NNODES", "").isdecimal()
        nodes = int(env["PET_NNODES" if counts_nodes else "WORLD_SIZE"])
        if nodes > 1:
            return RankInfo(int(env["RANK"]), 0, nodes, _url(env["MASTER_ADDR"], env["MASTER_PORT"]), 1, "other")
    return None


def _from_torchrun() -> RankInfo:
    env = os.environ
    on_node = int(env["LOCAL_WORLD_SIZE"]) if "LOCAL_WORLD_SIZE" in env else None
    return RankInfo(int(env["RANK"]), int(env["LOCAL_RANK"]), int(env["WORLD_SIZE"]), "env://", on_node, "torchrun")


def _from_srun() -> RankInfo:
    env = os.environ
    host = env.get("MASTER_ADDR") or first_node(env["SLURM_STEP_NODELIST"])
    port = env.get("MASTER_PORT") or 15000 + (int(env["SLURM_JOB_ID"]) * 16 + int(env["SLURM_STEP_ID"])) % 15000
    even = re.fullmatch(r"(\d+)(\(x\d+\))?", env.get("SLURM_STEP_TASKS_PER_NODE", ""))  # such as 4(x2)
    on_node = int(even[1]) if even else None
    world_size = int(env["SLURM_STEP_NUM_TASKS"])
    return RankInfo(int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"]), world_size, _url(host, port), on_node, "srun")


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


def first_node(node_list: str) -> str:
    """``gpu07`` for Slurm's ``gpu[07-09,12],cpu3``."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]
