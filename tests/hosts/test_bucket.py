"""Jobs whose hosts share nothing but a real S3 server, SeaweedFS, which runs on the first of them."""

import json
import sys

import psutil
import pytest
import torch
from buckets import start_seaweedfs
from doomed import assert_undisturbed, rows
from jobs import ROOT, assert_same
from namespaces import ip, two_hosts, wait_for

import powertrain as pt

pytestmark = pytest.mark.hosts

LOGDIR = "s3://runs/one"
CLIENT = """
import time, s3fs
fs = s3fs.S3FileSystem(use_listings_cache=False)
def retry(action):
    for _ in range(2400):
        try:
            return action()
        except Exception as error:
            failure = error
            time.sleep(0.1)
    raise failure
"""


class Cluster:
    def __init__(self, hosts, folder):
        self.hosts, self.folder = hosts, folder
        self.env = {**start_seaweedfs(hosts[0]), "CUDA_VISIBLE_DEVICES": ""}
        self.client("retry(lambda: fs.mkdir('runs')); retry(lambda: fs.pipe('runs/ready', bytes(5000)))").ends_with(0)

    def client(self, code):
        return self.hosts[0].start(sys.executable, "-c", CLIENT + code, env=self.env)

    def start(self, number, script, *flags):
        """Each host has a working directory of its own."""
        (folder := self.folder / f"host-{number}").mkdir(exist_ok=True)
        return self.hosts[number].start(sys.executable, script, f"--logdir={LOGDIR}", *flags, cwd=folder, env=self.env)

    def start_on_both(self, script, *flags):
        common = ["--nproc=1", "--nnodes=2", f"--master-addr={self.hosts[0].address}", "--master-port=29500"]
        return [self.start(rank, script, *common, f"--node-rank={rank}", *flags) for rank in (0, 1)]

    def download(self):
        self.client(f"fs.get('{LOGDIR}/', 'logs/', recursive=True)").ends_with(0)
        return self.folder / "logs"


@pytest.fixture
def cluster(tmp_path):
    with two_hosts(tmp_path) as hosts:
        yield Cluster(hosts, tmp_path)


def kill(launchers):
    assert all(launcher.poll() is None for launcher in launchers), [launcher.output for launcher in launchers]
    families = [[one := psutil.Process(launcher.pid), *one.children(recursive=True)] for launcher in launchers]
    for family in families:
        for process in family:
            process.suspend()  # so that none has the time to save when another dies
    for family in families:
        for process in family:
            process.kill()
    for launcher in launchers:
        launcher.wait()


DOOMED = ROOT / "tests/support/doomed.py"


def test_a_job_killed_on_two_hosts_finishes_from_the_bucket_on_one(cluster, tmp_path):
    do = f"step == 11 and (Path('{tmp_path}/here').touch(), time.sleep(600))"
    launchers = cluster.start_on_both(DOOMED, "--engine=fsdp", "--do", do)
    wait_for(lambda: (tmp_path / "here").exists() or launchers[0].poll() is not None)
    cluster.client(f"retry(lambda: fs.info('{LOGDIR}/checkpoints/last/manifest.json'))").ends_with(0)
    kill(launchers)
    assert "after step" in cluster.start(1, DOOMED, "--engine=cpu").ends_with(0)
    assert not [path for number in (0, 1) for path in (tmp_path / f"host-{number}").iterdir()]
    assert_undisturbed(cluster.download())


@pytest.mark.full
def test_a_host_that_is_cut_off_loses_the_logdir_and_writes_nothing_when_it_is_back(cluster, tmp_path):
    do = f"""
if step == 8:
    self._run_state.training.saver.wait(), Path('{tmp_path}/here').touch()
    while not Path('{tmp_path}/go').exists():
        time.sleep(0.05)
"""
    first = cluster.start(1, DOOMED, "--engine=cpu", "--epochs=3", "--do", do)
    wait_for((tmp_path / "here").exists)
    assert "is in use by another job" in cluster.start(0, DOOMED, "--engine=cpu").ends_with(1)
    ip("-n", cluster.hosts[1].name, "link", "set", "wire", "down")
    cluster.start(0, DOOMED, "--engine=cpu").ends_with(0)
    ip("-n", cluster.hosts[1].name, "link", "set", "wire", "up")
    (tmp_path / "go").touch()
    assert "Another job has taken over" in first.ends_with(1)
    assert_undisturbed(cluster.download())


@pytest.mark.full
def test_train_gpt_is_killed_on_two_hosts_and_finishes_from_the_bucket_on_one(cluster, tmp_path):
    script = ROOT / "examples/train_gpt.py"
    flags = [f"--data={ROOT / 'README.md'}", "--length=32", "--batch-size=8", "--max-steps=48", "--max-valid-batches=1"]
    flags += ["--checkpoint-every=4", "--resume=auto"]
    watcher = cluster.client(f"retry(lambda: fs.info('{LOGDIR}/checkpoints/last/manifest.json'))")
    launchers = cluster.start_on_both(script, *flags, "--engine=fsdp")
    watcher.ends_with(0)
    kill(launchers)
    assert "after step" in cluster.start(1, script, *flags, "--engine=cpu").ends_with(0)
    cluster.start(0, script, *flags, "--engine=cpu", f"--logdir={tmp_path}/unbroken").ends_with(0)
    runs = cluster.download(), tmp_path / "unbroken"
    assert json.loads((runs[0] / "summary.json").read_text())["engine_options"]["world_size"] == 1
    losses = [[float(row["loss"]) for row in rows(run / "steps.csv")] for run in runs]
    assert len(losses[0]) == 48
    torch.testing.assert_close(*losses, atol=1e-4, rtol=0)
    assert_same(*(pt.load_weights(run / "checkpoints/last") for run in runs), 1e-3)
