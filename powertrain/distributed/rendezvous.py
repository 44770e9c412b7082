"""How a job's processes find each other, and which network interface they talk on."""

from __future__ import annotations

import contextlib
import datetime
import ipaddress
import json
import os
import socket
import sys
import threading
import time
import urllib.parse
import uuid
from collections.abc import Iterator
from typing import Any

import psutil
import torch.distributed as dist

from powertrain.distributed.cluster_env import Place
from powertrain.distributed.rendezvous_checks import Member, disagreement, idle_gpus, shared_gpu
from powertrain.errors import ConfigError, HangError

_LEAST_LOCAL_WAIT = 300.0  # seconds for the imports of one launcher's workers. It sees by itself if one has died
_LINGERING = 10.0  # seconds in which latecomers can still hear why the job does not start


def meet(place: Place, own: Member, seconds: float) -> tuple[Any, list[str]]:
    """A store that is this start's alone, once every process has come and they fit together; and notes on them."""
    url = urllib.parse.urlsplit(place.address)
    if url.scheme == "file":
        seconds = max(seconds, _LEAST_LOCAL_WAIT)
        store: Any = dist.FileStore(url.path, place.world_size)
        store.set_timeout(datetime.timedelta(seconds=seconds))
    else:
        host = url.hostname or os.environ["MASTER_ADDR"]
        store = _open_store(place, host, url.port or int(os.environ["MASTER_PORT"]), seconds)
    prefix, verdict = _attend(store, own, seconds) if place.rank else _preside(store, own, place, seconds)
    if "error" in verdict:
        raise (HangError if verdict.get("is_late") else ConfigError)(verdict["error"])
    store = dist.PrefixStore(prefix, store)
    if place.is_on_one_host:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    elif sys.platform == "linux" and (interface := _interface_to_peers(store, place, host)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)  # gloo would go by the host's name, often loopback
    return store, verdict["notes"]


def listen(host: str, port: int, is_on_one_host: bool) -> socket.socket:
    try:
        if is_on_one_host or host == "localhost" or _is_loopback(host):
            return socket.create_server((host if host.startswith("127.") else "127.0.0.1", port), backlog=4096)
        if socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
        return socket.create_server(("", port), backlog=4096)
    except OSError as error:
        raise ConfigError(
            f"Cannot use port {port}: {os.strerror(error.errno or 0)}. Choose another --master-port (under Slurm, "
            "MASTER_PORT); on one host, none is needed."
        ) from None


def _is_loopback(address: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(address).is_loopback
    return False


def _open_store(place: Place, host: str, port: int, seconds: float) -> Any:
    timeout = datetime.timedelta(seconds=seconds)
    is_torchruns = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and place.address == "env://"
    if place.is_on_one_host and not is_torchruns and not host.startswith("127."):
        host = "127.0.0.1"
    if place.rank == 0 and not is_torchruns:
        own = listen(host, port, place.is_on_one_host)
        host = own.getsockname()[0] if _is_loopback(own.getsockname()[0]) else "127.0.0.1"
        return dist.TCPStore(host, port, None, True, timeout, wait_for_workers=False, master_listen_fd=own.detach())
    deadline = time.monotonic() + seconds
    while True:  # torch would retry too, with a page of C++ frames at each try
        try:
            socket.create_connection((host, port), max(1, min(seconds, 10))).close()
            return dist.TCPStore(host, port, None, False, timeout)
        except OSError as error:
            if time.monotonic() > deadline or (isinstance(error, socket.gaierror) and error.errno == socket.EAI_NONAME):
                raise HangError(
                    f"Rank {place.rank} cannot reach the first host at {host}:{port}: {error}. Check --master-addr, "
                    "the firewall, and that the command runs there too."
                ) from None
            time.sleep(0.2)


class _Queue:
    """Entries in the order of their arrival. Not by rank: hosts that disagree may claim the same ranks."""

    def __init__(self, store: Any, name: str) -> None:
        self.store, self.name = store, name
        self._count, self._unread = 0, set[int]()

    def put(self, text: str) -> None:
        self.store.set(f"{self.name}/{self.store.add(self.name, 1)}", text)

    def news(self) -> Iterator[str]:
        before, self._count = self._count, self.store.add(self.name, 0)
        self._unread.update(range(before + 1, self._count + 1))
        for number in sorted(self._unread):
            if self.store.check([f"{self.name}/{number}"]):
                self._unread.remove(number)
                yield self.store.get(f"{self.name}/{number}").decode()


def _attend(store: Any, own: Member, seconds: float) -> tuple[str, dict[str, Any]]:
    """Ask rank 0 for this start's prefix: torchrun's store outlives a restart, with the addresses of the dead."""
    knock = uuid.uuid4().hex
    try:
        _Queue(store, "powertrain/knocks").put(knock)
        prefix = store.get(f"powertrain/answer/{knock}").decode()
        _Queue(store, f"{prefix}/members").put(json.dumps(own))
        store.wait([f"{prefix}/verdict"], datetime.timedelta(seconds=seconds + 2 * _LINGERING))
        verdict = json.loads(store.get(f"{prefix}/verdict"))
    except RuntimeError:
        raise HangError(
            f"Rank {own.rank} has had no answer from rank 0, which is gone or {seconds:g} s late."
        ) from None
    with contextlib.suppress(RuntimeError):
        if "error" in verdict:  # not before all have heard: a launcher ends rank 0 as soon as its neighbour fails
            store.add(f"{prefix}/heard", 1)
            store.wait([f"{prefix}/over"])
    return prefix, verdict


def _preside(store: Any, own: Member, place: Place, seconds: float) -> tuple[str, dict[str, Any]]:
    """Rank 0 compares the others with itself, and tells them all what it has found."""
    prefix, members = uuid.uuid4().hex, {0: own}
    store.set("powertrain/prefix", prefix)
    knocks, arrivals = _Queue(store, "powertrain/knocks"), _Queue(store, f"{prefix}/members")

    def answer_knocks() -> None:
        for knock in knocks.news():
            store.set(f"powertrain/answer/{knock}", prefix)
        time.sleep(0.01)

    deadline, error = time.monotonic() + seconds, None
    while len(members) < own.world_size and not error and time.monotonic() < deadline:
        answer_knocks()
        for member in (Member(*json.loads(text)) for text in arrivals.news()):
            error = error or disagreement(members.get(member.rank, own), member)
            members[member.rank] = member
    missing = [rank for rank in range(own.world_size) if rank not in members]
    present = [members[rank] for rank in sorted(members)]
    verdict: dict[str, Any]
    if error := error or shared_gpu(present, place.launcher):
        verdict = {"error": error}
    elif missing:
        words = (
            f"Rank {', '.join(map(str, missing))} of {own.world_size} has not joined the job in {seconds:g} s. "
            "Start the command on every host, each with its own --node-rank."
        )
        verdict = {"error": words, "is_late": True}
    else:
        verdict = {"notes": list(filter(None, [idle_gpus(present, place.launcher)]))}
    store.set(f"{prefix}/verdict", json.dumps(verdict))
    if "error" in verdict:  # the store ends with this process
        deadline, listeners = time.monotonic() + _LINGERING, own.world_size if error else len(members)
        while store.add(f"{prefix}/heard", 0) < listeners - 1 and time.monotonic() < deadline:
            answer_knocks()
        store.set(f"{prefix}/over", "")
    return prefix, verdict


def announce_failure(host: str, port: int, words: str) -> None:
    """From a launcher whose worker was killed. Other hosts that wait in NCCL would not notice by themselves."""

    def tell() -> None:
        with contextlib.suppress(OSError, RuntimeError):
            socket.create_connection((host, port), 1).close()
            store = dist.TCPStore(host, port, None, False, datetime.timedelta(seconds=1))
            store.compare_set(f"{store.get('powertrain/prefix').decode()}/watchdog/0/failure", "", words)

    thread = threading.Thread(target=tell, daemon=True)
    thread.start()
    thread.join(2)


def _own_address(towards: str) -> str:
    """Connecting a datagram socket only looks the route up; nothing is sent."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((towards, 9))
        return probe.getsockname()[0]
    return ""


def _interface_to_peers(store: Any, place: Place, first_host: str) -> str | None:
    own = _own_address(first_host)
    store.set(f"address/{place.rank}", own)
    if _is_loopback(own):  # the first host's name means loopback to itself
        others = (store.get(f"address/{rank}").decode() for rank in range(place.world_size))
        own = _own_address(next((other for other in others if other and not _is_loopback(other)), "127.0.0.1"))
    return next((name for name, found in psutil.net_if_addrs().items() if own in (a.address for a in found)), None)
