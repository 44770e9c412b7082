"""How the processes of srun, torchrun and other launchers are laid over the GPUs, and what they tell each other."""

import concurrent.futures
import os
import socket
import types
from unittest import mock

import doomed
import pytest
import torch
import torch.distributed as dist
from doomed import assert_undisturbed
from jobs import Classifier, python

import powertrain as pt
from powertrain.compute import devices
from powertrain.distributed import process_groups, rendezvous
from powertrain.distributed.cluster_env import NodePlan, RankInfo, rank_info_from_env
from powertrain.distributed.rendezvous_checks import Participant, describe_rank, find_idle_gpus, find_shared_gpu
from powertrain.distributed.watchdog import guard


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def first_node(port):
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def srun(rank, nodes=2, tasks=1, port=1):
    step = {"SLURM_STEP_NUM_TASKS": nodes * tasks, "SLURM_STEP_TASKS_PER_NODE": f"{tasks}(x{nodes})"}
    own = {"SLURM_PROCID": rank, "SLURM_LOCALID": rank % tasks, "SLURMD_NODENAME": f"node{rank // tasks}"}
    return first_node(port) | step | own


def pod(rank, nodes=2, port=1):
    return first_node(port) | {"RANK": rank, "WORLD_SIZE": nodes}


def torchrun(rank, nodes=2, tasks=1, port=1):
    return pod(rank, nodes * tasks, port) | {"LOCAL_RANK": rank % tasks, "LOCAL_WORLD_SIZE": tasks}


def as_text(variables):
    return {name: str(value) for name, value in variables.items()}


def together(*calls):
    """What each call gives or raises."""
    with concurrent.futures.ThreadPoolExecutor(len(calls)) as pool:
        return [future.exception() or future.result() for future in [pool.submit(call) for call in calls]]


@pytest.fixture
def environment():
    with mock.patch.dict(os.environ):
        yield lambda variables: os.environ.update(as_text(variables))


SECOND_OF_TWO = NodePlan(8, 8, 16, "127.0.0.1", 1)
BY_FLAGS = {"nnodes": 3, "node_rank": 2, "master_addr": "127.0.0.2", "master_port": 2}


@pytest.mark.parametrize(
    ("variables", "gpus", "options", "plan"),
    [
        (srun(1), 8, {}, SECOND_OF_TWO),
        (srun(1) | pod(1) | {"LOCAL_RANK": 0}, 8, {}, SECOND_OF_TWO),
        (srun(1), 8, {"nproc": 2}, NodePlan(2, 2, 4, "127.0.0.1", 1)),
        (srun(1), 8, {"nproc": 1}, None),
        (srun(1), 1, {}, None),
        (srun(1), 0, {}, None),
        (srun(1, nodes=1, tasks=2), 8, {}, None),
        (srun(1) | torchrun(1), 8, {}, None),
        (torchrun(1), 8, {}, None),
        (pod(1), 8, {}, SECOND_OF_TWO),
        (pod(1) | {"WORLD_SIZE": 16, "PET_NNODES": 2, "PET_NODE_RANK": 1}, 8, {}, SECOND_OF_TWO),
        (pod(1) | {"MASTER_ADDR": "::1"}, 8, {}, NodePlan(8, 8, 16, "::1", 1)),
        (pod(1), 1, {}, None),
        (pod(0, nodes=1), 8, {}, NodePlan(8, 0, 8, "127.0.0.1", None)),
        (pod(1), 0, BY_FLAGS, NodePlan(2, 4, 6, "127.0.0.2", 2)),
    ],
)
def test_the_one_task_of_a_node_starts_a_process_for_each_gpu(environment, monkeypatch, variables, gpus, options, plan):
    environment(variables)
    monkeypatch.setattr(devices, "count", lambda device: gpus)
    engine = pt.get_engine("ddp", device="cpu", **options)
    assert (engine.runtime.spawns, engine.runtime.plan) == (plan is not None, plan)
    assert (engine.rank, engine.world_size) == ((plan.first_rank, plan.world_size) if plan else (1, 2))


def test_one_device_does_not_train_by_itself_in_each_pod(environment):
    environment(pod(1))
    with pytest.raises(pt.ConfigError, match="one of 2"):
        Classifier().run()


def test_the_users_own_process_group_keeps_its_local_ranks(environment):
    environment(pod(1))
    with mock.patch.multiple(dist, is_initialized=lambda: True, get_rank=lambda: 1, get_world_size=lambda: 2):
        assert process_groups.current_rank_info().local_rank == 1
        assert not pt.get_engine("ddp", device="cpu", nproc=2).spawns


def member(rank, size=2, host=None, device="cuda", backend="nccl", gpus=1):
    names = [str(number) for number in range(gpus * (device != "cpu"))]
    return Participant(rank, size, host or f"node{rank}", device, backend, names[rank % gpus] if names else None, names)


def meet(*members, seconds=30):
    address = f"tcp://127.0.0.1:{free_port()}"
    places = [RankInfo(one.rank, 0, one.world_size, address, 1, "srun") for one in members]
    return together(*(lambda pair=pair: rendezvous.rendezvous(*pair, seconds) for pair in zip(places, members)))


BROKEN = {"host": "broken", "device": "cpu", "backend": "gloo"}


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ([member(0), member(1, **BROKEN)], "rank 1 on broken has cpu, and rank 0 on node0 has cuda. Check the driver"),
        ([member(0, **BROKEN), member(1)], "Check the driver and torch's build on broken"),
        # Without its GPUs a host starts another number of processes, and claims a rank of the first host's.
        ([member(0, 3), member(1, 3), member(1, 2, **BROKEN)], "rank 1 on broken has cpu"),
        ([member(0), member(1, backend="gloo")], "rank 1 on node1 has gloo, and rank 0 on node0 has nccl"),
        ([member(0), member(1, 4, gpus=2)], "counts 4 processes, and rank 0 on node0 counts 2. They see 2 and 1 GPUs"),
        ([member(0, 3), member(1, 3), member(1, 3, "twin")], "run rank 1. Give each node its own --node-rank"),
        ([member(0, host="a"), member(1, host="a")], "a has 2 processes for 1 GPU. To fix that, give srun --ntasks"),
    ],
)
def test_every_process_hears_why_the_job_cannot_start(environment, members, words):
    for error in meet(*members):
        assert isinstance(error, pt.ConfigError)
        assert words in str(error)


def test_every_process_hears_who_has_not_come(environment):
    for error in meet(member(0, 3), member(1, 3), seconds=2):
        assert isinstance(error, pt.HangError)
        assert "Rank 2 of 3 has not joined" in str(error)


def test_processes_that_fit_share_a_store_and_hear_of_idle_gpus(environment):
    (ours, notes), (theirs, same) = meet(member(0, host="a", gpus=8), member(1, host="a", gpus=8))
    ours.set("key", "value")
    assert theirs.get("key") == b"value"
    assert notes == same
    assert "uses 2 of the 8 GPUs that it sees on a" in notes[0]


def tasks_of_a_node(shown, has_uuids, variables=(), backend="nccl"):
    """``shown`` has the GPUs that each task sees. They are numbered from 0, as in a cgroup of its own."""
    members = []
    for rank, gpus in enumerate(shown):
        cards = [types.SimpleNamespace(**{"uuid": gpu} if has_uuids else {}) for gpu in gpus]
        own = srun(rank, 1, len(shown)) | {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(len(gpus))))}
        seen = mock.patch.multiple(torch.cuda, device_count=cards.__len__, get_device_properties=cards.__getitem__)
        with seen, mock.patch.dict(os.environ, as_text(own | dict(variables))):
            members.append(describe_rank(rank_info_from_env(), torch.device("cuda", rank % len(gpus)), backend))
    return members


@pytest.mark.parametrize("has_uuids", [True, False])
@pytest.mark.parametrize(
    ("shown", "variables", "is_shared", "is_idle"),
    [
        (["ab", "ab"], {}, False, False),
        (["ab", "ab", "ab"], {}, True, False),
        (["a", "a"], {"SLURM_GPUS_ON_NODE": 1}, True, False),
        (["abc", "abc"], {}, False, True),
        (["a", "b"], {"SLURM_GPUS_PER_TASK": 1}, False, False),
        (["a", "b"], {"SLURM_GPUS_ON_NODE": 2}, False, False),
        (["ab", "cd", "ef"], {"SLURM_GPUS_PER_TASK": 2}, False, True),
    ],
)
def test_tasks_are_compared_with_the_gpus(shown, variables, is_shared, is_idle, has_uuids):
    members = tasks_of_a_node(shown, has_uuids, variables)
    assert (bool(find_shared_gpu(members, "srun")), bool(find_idle_gpus(members, "srun"))) == (is_shared, is_idle)
    assert not find_idle_gpus(members, None)
    assert not find_shared_gpu(tasks_of_a_node(shown, has_uuids, variables, "gloo"), "srun")


def test_nccls_failure_between_confined_tasks_names_slurms_flags(monkeypatch):
    monkeypatch.setattr(process_groups, "_store", dist.HashStore())
    guarded = guard.guard_rank(None, RankInfo(1, 1, 2, "tcp://127.0.0.1:1", 2, "srun"), barrier=int)
    with pytest.raises(pt.ConfigError, match="--gpus-per-node instead, or add --gpu-bind=none"), guarded:
        raise dist.DistBackendError("NCCL error. Last error:\nCuda failure 101 'invalid device ordinal'")


def start(folder, places, *flags):
    command = [doomed.__file__, "--engine=ddp", "--logdir=logs", *flags]
    return together(*(lambda env=env: python(*command, cwd=folder, env=as_text(env), check=False) for env in places))


@pytest.mark.slow
@pytest.mark.parametrize("nproc", [1, pytest.param(2, marks=pytest.mark.full)])
def test_pods_without_a_local_rank_make_one_job(tmp_path, nproc):
    port = free_port()
    first, second = start(tmp_path, [pod(rank, port=port) for rank in range(2)], *[f"--nproc={nproc}"] * (nproc > 1))
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert (first.stdout + second.stdout).count(f"engine ddp: {2 * nproc} processes") == 1
    assert_undisturbed(tmp_path / "logs")


def gpus(*numbers):
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3").split(",")
    return {"CUDA_VISIBLE_DEVICES": ",".join(visible[number] for number in numbers)}


def on_gpus(count):
    enough = pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPUs")
    return lambda test: pytest.mark.gpu(pytest.mark.slow(enough(test)))


def run_anywhere(places):
    """A script that takes what devices it finds."""
    script = "import jobs; jobs.Classifier(engine='ddp', verbose=True).run()"
    return together(*(lambda env=env: python("-c", script, env=as_text(env), check=False) for env in places))


@on_gpus(4)
def test_one_task_a_node_trains_on_all_gpus():
    port = free_port()
    first, second = run_anywhere([srun(0, port=port) | gpus(0, 1), srun(1, port=port) | gpus(2, 3)])
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert "engine ddp: 4 processes on cuda" in first.stdout
    assert "Note" not in first.stderr


@on_gpus(2)
def test_a_node_that_has_lost_its_gpus_is_named():
    port = free_port()
    for done in run_anywhere([srun(0, port=port) | gpus(0, 1), srun(1, port=port) | gpus()]):
        assert "Check the driver and torch's build on node1" in done.stderr


@on_gpus(1)
def test_more_processes_than_gpus_are_refused_under_torchrun():
    port = free_port()
    for done in run_anywhere([torchrun(rank, 1, 2, port) | gpus(0) for rank in range(2)]):
        assert "2 processes for 1 GPU. To fix that, give torchrun --nproc-per-node=1" in done.stderr


@on_gpus(2)
def test_fewer_processes_than_gpus_are_said_under_torchrun():
    (done,) = run_anywhere([torchrun(0, 1, 1, free_port()) | gpus(0, 1)])
    assert done.returncode == 0, done.stderr
    assert "Note: The job uses 1 of the 2 GPUs" in done.stderr


@pytest.mark.slow
def test_one_device_runs_within_the_users_own_process_group(tmp_path):
    """Such a script sets these variables for init_process_group, and may evaluate on one rank."""
    start = f"dist.init_process_group('gloo', 'file://{tmp_path}/store', rank=0, world_size=1)"
    code = f"import torch.distributed as dist; from jobs import *; {start}; Classifier(engine='cpu').run()"
    python("-c", code, env=as_text(pod(0)))
    refused = python("-c", code.replace(start, "pass"), env=as_text(pod(0)), check=False)
    assert "runs one process, and this is one of 2" in refused.stderr
