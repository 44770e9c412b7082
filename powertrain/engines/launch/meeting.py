"""How a job's processes find each other, and which network interface they talk on."""

from __future__ import annotations

import contextlib
import datetime
import ipaddress
import os
import socket
import sys
import threading
import time
import urllib.parse
import uuid
from typing import Any

import psutil
import torch.distributed as dist

from powertrain.engines.launch.cluster import Place
from powertrain.errors import ConfigError, HangError


def meet(place: Place, seconds: float) -> Any:
    """A store that is this start's alone, once every process has come."""
    url = urllib.parse.urlsplit(place.address)
    if url.scheme == "file":
        store: Any = dist.FileStore(url.path, place.world_size)
        store.set_timeout(datetime.timedelta(seconds=seconds))
    else:
        host = url.hostname or os.environ["MASTER_ADDR"]
        store = _open_store(place, host, url.port or int(os.environ["MASTER_PORT"]), seconds)
        store = dist.PrefixStore(_agree_on_prefix(store, place, seconds), store)
    if place.is_on_one_host:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    elif sys.platform == "linux" and (interface := _interface_to_peers(store, place, host)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)  # gloo would go by the host's name, often loopback
    return store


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


def _agree_on_prefix(store: Any, place: Place, seconds: float) -> str:
    """torchrun's store outlives a restart, and gloo would dial the addresses of processes that are gone."""
    deadline, own = time.monotonic() + seconds, uuid.uuid4().hex
    if place.rank:
        store.set(f"powertrain/knock/{place.rank}", own)
        try:
            prefix = store.get(f"powertrain/answer/{own}").decode()
        except dist.DistError:
            raise HangError(f"Rank {place.rank} has had no answer from rank 0 in {seconds:g} s.") from None
        store.set(f"{prefix}/size/{place.rank}", str(place.world_size))
        return prefix
    store.set("powertrain/prefix", own)
    missing = set(range(1, place.world_size))
    while missing:
        for rank in list(missing):
            if store.check([f"{own}/size/{rank}"]):
                missing.remove(rank)
                if (size := int(store.get(f"{own}/size/{rank}"))) != place.world_size:
                    raise ConfigError(
                        f"Rank {rank} counts {size} processes in the job, and rank 0 counts {place.world_size}. "
                        "Give every host the same --nnodes and --nproc, or --world-size."
                    )
            elif store.check([f"powertrain/knock/{rank}"]):
                store.set(f"powertrain/answer/{store.get(f'powertrain/knock/{rank}').decode()}", own)
        if missing and time.monotonic() > deadline:
            raise HangError(
                f"Rank {', '.join(map(str, sorted(missing)))} of {place.world_size} has not joined the job in "
                f"{seconds:g} s. Start the command on every host, each with its own --node-rank."
            )
        time.sleep(0.01)
    return own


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
