"""The launcher of one node: it keeps a worker in each slot, and does what the coordinator says."""

from __future__ import annotations

import contextlib
import logging
import queue
import signal
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch.distributed as dist

from powertrain import output
from powertrain.distributed.cluster_env import NodePlan
from powertrain.distributed.elastic.coordinator import Coordinator, Limits
from powertrain.distributed.elastic.link import COORDINATOR, Address, Link, Message, beat_interval
from powertrain.distributed.elastic.workers import NodeWorkers, Worker
from powertrain.distributed.launcher import signals, transport
from powertrain.distributed.launcher.spawn import how_it_ended, reported_error, supervision
from powertrain.distributed.rendezvous import listen, local_host_of, own_address
from powertrain.errors import ConfigError, HangError, Interrupted, WorkerError

T = TypeVar("T")
log = logging.getLogger("powertrain")
_POLL_SECONDS = 0.005
_FENCE = 0.6  # of heartbeat_timeout: a node that is cut off ends its workers before the others go on without them


def spawn_elastic(job: Callable[[], T], plan: NodePlan, limits: Limits) -> T:
    """As ``spawn``, but a worker that is lost is replaced."""
    output.fill_closed_descriptors()
    with contextlib.ExitStack() as stack:
        address = Address(plan.master_addr, plan.master_port or 0)
        if plan.first_rank == 0:
            address = stack.enter_context(_coordinating(plan, limits))
        launcher = _Launcher(plan, limits, address)
        stack.callback(launcher.disconnect)  # last, since the others go on as soon as they hear of it
        return launcher.run(NodeWorkers(job, plan, stack))


@contextlib.contextmanager
def _coordinating(plan: NodePlan, limits: Limits) -> Iterator[Address]:
    server = listen(plan.master_addr, plan.master_port or 0, plan.is_single_node)
    address = Address(local_host_of(server), server.getsockname()[1])
    store = dist.TCPStore(*address, None, True, wait_for_workers=False, master_listen_fd=server.detach())
    # Another node may have written already, so the coordinator has to be able to answer before the link listens.
    link = Link(address, COORDINATOR)
    coordinator = Coordinator(limits, link.send)
    link.listen(coordinator.receive)
    try:
        yield address
    finally:
        deadline = time.monotonic() + limits.heartbeat_timeout
        while coordinator.nodes and time.monotonic() < deadline:  # the others still need the store
            time.sleep(_POLL_SECONDS)
        link.close()
        del store


class _Launcher:
    def __init__(self, plan: NodePlan, limits: Limits, address: Address) -> None:
        self._plan, self._limits, self._address = plan, limits, address
        self._link: Link | None = None
        self._name = ""  # a new one for each connection
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._is_accepted = False
        self._heard = self._connected = self._ticked = time.monotonic()
        self._ending: Message | None = None
        self._reply: Any = None
        self._errors: dict[str, BaseException] = {}  # of this node's workers, by what the coordinator was told
        self._signals: list[int] = []
        self._is_keyboard = False  # the latest of them

    def run(self, workers: NodeWorkers) -> Any:
        self._workers = workers
        with signals.caught(self._signals.append):
            try:
                while self._ending is None or workers.running:
                    self._poll()
            except BaseException as error:
                if self._plan.first_rank == 0:
                    self._send("quit", why=f"The first node has ended the job: {type(error).__name__}: {error}")
                raise
        return self._outcome(self._ending)

    def _send(self, kind: str, **fields: Any) -> None:
        if self._link:
            self._link.send(COORDINATOR, kind, **fields)

    def disconnect(self) -> None:
        self._send("gone")
        if self._link:
            self._link.close()

    def _poll(self) -> None:
        workers = self._workers
        self._keep_connected()
        while self._signals:
            self._on_signal(self._signals.pop())
        while not self._inbox.empty():
            self._obey(self._inbox.get())
        for worker in workers.ended():
            self._take_reply(worker)
            self._on_ended(worker)
        for worker in workers.running.values():
            self._take_reply(worker)
        if self._is_accepted and self._ending is None:
            timeout = self._limits.heartbeat_timeout
            for local_rank in set(range(self._plan.nproc)) - {one.local_rank for one in workers.running.values()}:
                workers.start(local_rank, address=self._address, node=self._name, heartbeat_timeout=timeout)
        workers.forwarder.pump(_POLL_SECONDS)
        if watching := supervision.get():
            watching.check([worker.pid for worker in workers.running.values() if worker.pid])

    def _keep_connected(self) -> None:
        now, seconds = time.monotonic(), self._limits.heartbeat_timeout
        if self._link is None:
            if self._ending is None and not self._workers.running:
                self._connect()
        elif self._plan.first_rank and now - max(self._heard, self._connected) > _FENCE * seconds:
            log.warning("The first node is out of reach. This one ends its workers, and waits to join again.")
            for worker in self._workers.running.values():
                worker.kill()
            self._link.close()
            self._link, self._is_accepted = None, False
        elif now - self._ticked > beat_interval(seconds):
            self._ticked = now
            self._send("tick", workers=list(self._workers.running))

    def _connect(self) -> None:
        plan, name = self._plan, uuid.uuid4().hex
        self._inbox = inbox = queue.SimpleQueue[Message]()

        def receive(message: Message) -> None:
            self._heard = time.monotonic()
            inbox.put(message)

        try:
            self._link = Link(self._address, name)
            self._link.listen(receive)
        except (OSError, RuntimeError) as error:
            if time.monotonic() - self._heard > self._limits.timeout:
                raise HangError(
                    f"Rank {plan.first_rank} cannot reach the first node at {self._address.host}:{self._address.port}: "
                    f"{error}. Check --master-addr, the firewall, and that the command runs there too."
                ) from None
            time.sleep(0.1)
            return
        replaced, self._name, self._connected = self._name, name, time.monotonic()
        slots = plan.first_rank, plan.first_rank + plan.nproc
        self._send("node", replaces=replaced, slots=slots, address=own_address(plan.master_addr), limits=self._limits)

    def _on_signal(self, number: int) -> None:
        self._is_keyboard = number == signal.SIGINT
        if self._is_accepted:
            self._send("leave" if self._plan.first_rank else "stop")
        else:
            self._obey({"kind": "end", "outcome": "stopped", "why": ""})

    def _obey(self, message: Message) -> None:
        running = self._workers.running
        if message["kind"] == "accepted":
            self._is_accepted = True
        elif message["kind"] == "kill" and message["worker"] in running:
            running[message["worker"]].kill()
        elif message["kind"] == "end" and self._ending is None:
            self._ending = message
            for worker in (one for one in running.values() if one.name not in message.get("exiting", ())):
                worker.kill()

    def _take_reply(self, worker: Worker) -> None:
        if (reply := worker.messages.pop("reply", None)) and self._reply is None:
            self._reply = reply
            self._send("answered")

    def _on_ended(self, worker: Worker) -> None:
        slot = self._plan.first_rank + worker.local_rank
        if "report" in worker.messages:
            error = reported_error([worker.messages], self._workers.originals)
            how = f"failed: {type(error).__name__}: {error}"
            self._errors[how] = error
            self._send("failed", worker=worker.name, slot=slot, how=how)
        else:
            self._send("lost", worker=worker.name, slot=slot, how=how_it_ended(worker.status or 0))

    def _outcome(self, ending: Message) -> Any:
        outcome, why = ending["outcome"], ending["why"]
        if outcome == "stopped":
            if why:
                signals.say(why)
            raise KeyboardInterrupt if why and self._is_keyboard else Interrupted
        if own := next((error for how, error in self._errors.items() if why.endswith(how)), None):
            raise own
        if outcome != "finished":
            raise (ConfigError if outcome == "refused" else WorkerError)(why)
        if self._reply is None:
            raise WorkerError(
                "The job has finished, but this node had no worker in it at the end, and so lacks the result. Take "
                "that from the logdir."
            )
        return transport.unpack_reply(self._reply, self._workers.originals)
