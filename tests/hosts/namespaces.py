"""Test hosts: network namespaces that reach nothing but each other."""

import contextlib
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import doomed
import psutil


def ip(*words):
    subprocess.run(["ip", *words], check=True)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Started(subprocess.Popen):
    def __init__(self, command, log, **options):
        self.log = Path(log)
        with self.log.open("w") as file:
            super().__init__(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, **options)

    @property
    def output(self):
        return self.log.read_text()

    def ends_with(self, status):
        assert self.wait(200) == status, self.output
        return self.output


class Host:
    def __init__(self, address, folder):
        self.name, self.address, self.folder, self.started = f"pt-{uuid.uuid4().hex[:8]}", address, folder, []
        self.entry = ["nsenter", f"--net=/run/netns/{self.name}"]  # `ip netns exec` would hide the cgroups from slurmd

    def start(self, *command, cwd=None, env=None):
        env = {**os.environ, "OMP_NUM_THREADS": "1", **(env or {})}
        log = self.folder / f"{self.name}-{len(self.started)}.log"
        command = [*self.entry, *map(str, command)]
        self.started.append(Started(command, log, cwd=cwd or self.folder, env=env))
        return self.started[-1]

    def train(self, *flags, launcher=(), **options):
        return self.start(sys.executable, *launcher, doomed.__file__, "--engine=ddp", *flags, **options)

    def end_all(self):
        for process in (process for process in self.started if process.poll() is None):
            for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()


@contextlib.contextmanager
def two_hosts(folder):
    hosts = [Host(f"10.77.0.{number}", folder) for number in (1, 2)]
    with contextlib.ExitStack() as undo:
        for host in hosts:
            ip("netns", "add", host.name)
            undo.callback(ip, "netns", "delete", host.name)
            undo.callback(host.end_all)
        ip("link", "add", "wire", "netns", hosts[0].name, "type", "veth", "peer", "wire", "netns", hosts[1].name)
        for host in hosts:
            ip("-n", host.name, "address", "add", f"{host.address}/24", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", host.name, "link", "set", link, "up")
        yield hosts
