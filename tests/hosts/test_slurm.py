"""Under a real Slurm, whose two nodes are network namespaces. Its GPUs are only entries in its config."""

import os
import pty
import shlex
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import doomed
import pytest
from doomed import assert_undisturbed
from jobs import ROOT
from namespaces import two_hosts, wait_for

pytestmark = pytest.mark.hosts
TRAIN = [sys.executable, doomed.__file__, "--engine=ddp"]
CONFIG = """
ClusterName=test
SlurmctldHost={controller}({nodes[0]})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MailProg=/bin/true
WaitTime=10
GresTypes=gpu
NodeName={nodes[0]},{nodes[1]} CPUs=4 Gres=gpu:4 State=UNKNOWN
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.fixture(scope="module")
def slurm():
    with tempfile.TemporaryDirectory() as name, two_hosts(Path(name)) as hosts:
        host, nodes = hosts[0], [host.address for host in hosts]
        folder, env = Path(name), {"SLURM_CONF": f"{name}/slurm.conf"}
        controller = socket.gethostname().split(".")[0]
        (folder / "slurm.conf").write_text(CONFIG.format(controller=controller, nodes=nodes, folder=folder))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3] Flags=nvidia_gpu_env\n")
        for number, device in enumerate(["null", "zero", "full", "random"]):  # Slurm takes only device files
            (folder / f"gpu{number}").symlink_to(f"/dev/{device}")
        (folder / "munge.key").write_bytes(os.urandom(128))
        files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed", "log-file": "log"}
        host.start(
            "munged", "--foreground", "--force", *(f"--{flag}={folder}/munge.{end}" for flag, end in files.items())
        )
        wait_for((folder / "munge.socket").exists)
        daemons = [host.start("slurmctld", "-D", env=env)]
        daemons += [node.start("slurmd", "-D", "-N", node.address, env=env) for node in hosts]

        def run(*command, **options):
            return host.start(*command, env=env, **options)

        def is_up():
            assert all(daemon.poll() is None for daemon in daemons), [daemon.output for daemon in daemons]
            return run("sinfo", "--noheader", "--format=%T").ends_with(0).strip() == "idle"

        wait_for(is_up)
        run.host, run.env = host, env
        yield run
        run("scancel", "--user=root").wait()
        wait_for(lambda: not run("squeue", "--noheader").ends_with(0))


def test_two_tasks_under_srun_equal_one_device_and_listen_on_loopback(slurm, tmp_path):
    do = "assert {c.laddr.ip for c in psutil.Process().net_connections() if c.status == 'LISTEN'} == {'127.0.0.1'}"
    output = slurm("srun", "-N1", "-n2", *TRAIN, "--logdir=logs", "--do", do, cwd=tmp_path).ends_with(0)
    assert (output.count("engine ddp: 2 processes"), output.count("finished")) == (1, 2)
    assert_undisturbed(tmp_path / "logs")


@pytest.mark.parametrize(
    "command",
    [
        ["srun", "-n3", "--pty", "--wait=0"],  # the other two tasks end at once, and WaitTime would end this one
        pytest.param(["salloc", "-n3"], marks=pytest.mark.full),
        pytest.param(["srun", "-n1", "-c2"], marks=pytest.mark.full),
    ],
)
def test_a_lone_process_in_an_allocation_starts_its_own_workers(slurm, tmp_path, command):
    line = f"{shlex.join([*TRAIN, '--nproc=2', '--max-steps=1'])} > output 2>&1; exit"
    inside, env = [*slurm.host.entry, *command, "bash", "--norc"], {**os.environ, **slurm.env, "HISTFILE": os.devnull}
    ours, theirs = pty.openpty()
    terminal = dict.fromkeys(("stdin", "stdout", "stderr"), theirs) if "--pty" in command else {}
    try:
        with subprocess.Popen(inside + ["-c", line] * (not terminal), cwd=tmp_path, env=env, **terminal) as shell:
            if terminal:
                os.read(ours, 1000)  # the prompt
                os.write(ours, f"{line}\n".encode())
            status = shell.wait(200)
    finally:
        os.close(ours), os.close(theirs)
    output = (tmp_path / "output").read_text()
    assert (status, output.count("engine ddp: 2 processes"), output.count("finished")) == (0, 1, 1), output


@pytest.mark.parametrize("nproc", [2, pytest.param(1, marks=pytest.mark.full)])
def test_the_sbatch_example_saves_on_the_warning_and_requeues(slurm, tmp_path, nproc):
    do = "step == 8 and not Path('sent').exists() and (Path(f'{rank}.here').touch(), self.wait_for_signal())"
    sizes = ["--cpus-per-task=2", "--output=output"]
    script = [ROOT / "examples/train.sbatch", *TRAIN, f"--nproc={nproc}", "--workers=1", "--logdir=logs", "--do", do]
    job = slurm("sbatch", "--parsable", *sizes, *script, cwd=tmp_path).ends_with(0).strip()
    wait_for(lambda: len(list(tmp_path.glob("*.here"))) == 2)  # the ranks with samples; any others wait for them
    (tmp_path / "sent").touch()
    slurm("scancel", "--signal=USR1", job).ends_with(0)
    wait_for(lambda: (tmp_path / "output").read_text().count("finished") == 2)
    shown = slurm("scontrol", "show", "job", job).ends_with(0)
    assert "Restarts=1" in shown
    output = (tmp_path / "output").read_text()
    assert output.count(f"engine ddp: {2 * nproc} processes") == 2
    assert "Stopped after step 8" in output
    assert "resuming from logs/checkpoints/last after step 8" in output
    assert_undisturbed(tmp_path / "logs")


@pytest.mark.parametrize("seconds", [15, pytest.param(70, marks=pytest.mark.full)])
def test_the_sbatch_example_has_gpus_and_lets_the_first_task_outlast_the_others(slurm, tmp_path, seconds):
    export = f'[ "$SLURM_PROCID" = 1 ] || {{ sleep {seconds}; echo "exported on $CUDA_VISIBLE_DEVICES"; }}'
    script = [ROOT / "examples/train.sbatch", "sh", "-c", export]
    slurm("sbatch", "--cpus-per-task=1", "--output=output", *script, cwd=tmp_path).ends_with(0)
    wait_for(lambda: not slurm("squeue", "--noheader").ends_with(0))
    assert "exported on 0,1,2,3" in (tmp_path / "output").read_text()


@pytest.mark.full
@pytest.mark.parametrize(
    ("layout", "status", "words"),
    [
        ("-N2 --ntasks-per-node=1 --gpus-per-node=2", 0, "engine ddp: 4 processes on cuda"),
        ("-N1 --ntasks-per-node=2 --gpus-per-task=1", 0, "engine ddp: 2 processes on cuda"),
        ("-N1 --ntasks-per-node=2 --gpus-per-node=3", 0, "Note: The job uses 2 of the 3 GPUs"),
        ("-N1 --ntasks-per-node=2 --gpus-per-node=1", 1, "has 2 processes for 1 GPU. To fix that, give srun"),
    ],
)
def test_slurms_layouts_on_simulated_cuda(slurm, layout, status, words):
    script = "import jobs; jobs.Classifier(engine='ddp', verbose=True).run()"
    simulated = [sys.executable, ROOT / "tests/simulated_cuda", "--gpus", "4", sys.executable]
    output = slurm("srun", "--wait=0", *layout.split(), *simulated, "-c", script).ends_with(status)
    assert words in output
    assert ("Note:" in output) == ("Note:" in words)
