"""Decides for a whole job who is in it, whether a commit has been made, and how the job ends."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from powertrain.distributed.elastic.history import History
from powertrain.distributed.elastic.link import Message, beat_interval
from powertrain.distributed.elastic.roster import Candidate, Roster, choose_members, choose_sources, has_every_shard
from powertrain.distributed.rendezvous_checks import Participant, find_mismatch, find_shared_gpu

log = logging.getLogger("powertrain")


class Limits(NamedTuple):
    """
    Attributes:
        world_size: With all workers.
        shard_count: How many ranks share a replica.
        timeout: The seconds to wait for enough workers.
    """

    world_size: int
    min_nproc: int
    shard_count: int
    heartbeat_timeout: float
    timeout: float


@dataclasses.dataclass(eq=False)
class _Node:
    name: str
    slots: range
    address: str
    heard: float
    came: float
    is_accepted: bool = False
    is_leaving: bool = False
    has_reply: bool = False
    starting_since: dict[str, float] = dataclasses.field(default_factory=dict)  # by the name of a replacement


@dataclasses.dataclass(eq=False)
class _Worker:
    name: str
    node: _Node
    slot: int
    heard: float
    participant: Participant | None = None
    is_welcomed: bool = False
    seniority: int | None = None  # the first generation that it was in
    rank: int | None = None  # in the present one, or in that which has just ended
    report: Message | None = None  # while it waits for the coordinator
    steps: int = 0
    fault: str | None = None  # why its launcher has been told to kill it; empty if that is no failure of its own
    is_answering: bool = False


class Coordinator:
    """It does nothing but in ``receive``, and keeps its time by the launchers' heartbeats.

    Args:
        limits: The job's.
        send: Takes the receiver's name, the message's kind and its fields.
    """

    def __init__(self, limits: Limits, send: Callable[..., None]) -> None:
        self.limits, self._send = limits, send
        self.history = History(limits.world_size)
        self.nodes: dict[str, _Node] = {}
        self._workers: dict[str, _Worker] = {}
        self._generation = 0
        self._is_running = self._is_broken = self._has_invited = False  # the generation
        self._start: dict[str, Any] | None = None  # see Roster.start
        self._has_state = False  # workers have held the run's state since the job's last start
        self._is_stopping = False
        self._error: str | None = None  # with which the job ends once it has stopped
        self._has_tried_to_save = False  # since that error
        self._symptom = ""  # the latest error that a worker has taken for the loss of another
        self._ending: dict[str, Any] | None = None  # what the launchers have been told
        self._now = self._waiting_since = 0.0
        self._clock = self._began = time.monotonic()

    def receive(self, message: Message) -> None:
        try:
            self._handle(message)
        except Exception as error:  # all would wait for ever
            log.exception("The job's coordinator has failed.")
            self._end("failed", f"The job's coordinator has failed: {error!r}")

    def _handle(self, message: Message) -> None:
        # Time in which this process was suspended does not count, since it could hear nobody.
        before, self._clock = self._clock, time.monotonic()
        self._now += min(self._clock - before, 2 * beat_interval(self.limits.heartbeat_timeout))
        kind, name = message["kind"], message["sender"]
        sender = self._workers.get(name) or self.nodes.get(name)
        if sender is not None:
            sender.heard = self._now
            getattr(self, f"_on_{kind}")(sender, message)
        elif kind in ("node", "worker"):
            getattr(self, f"_add_{kind}")(name, message)
        if kind != "beat":
            self._advance()

    @property
    def _members(self) -> list[_Worker]:
        return sorted((one for one in self._workers.values() if one.rank is not None), key=lambda one: one.rank or 0)

    def _tell(self, receivers: Iterable[_Worker | _Node], kind: str, **fields: Any) -> None:
        for receiver in list(receivers):
            self._send(receiver.name, kind, **fields)

    # Launchers

    def _add_node(self, name: str, message: Message) -> None:
        if earlier := self.nodes.get(message["replaces"]):
            self._drop_node(earlier, "its link was cut")
        node = self.nodes[name] = _Node(name, range(*message["slots"]), message["address"], self._now, self._now)
        if self._ending is not None:
            self._tell([node], "end", **self._ending)
        elif message["limits"][:3] != list(self.limits[:3]):
            self._refuse(node, "The nodes' options differ. Give each the same nnodes, nproc, min_nproc and replicas.")

    def _accept_nodes(self) -> None:
        """A node that comes back may be quicker than the news of its loss."""
        for node in [one for one in self.nodes.values() if not one.is_accepted]:
            rivals = [one for one in self.nodes.values() if one.is_accepted and set(one.slots) & set(node.slots)]
            if not rivals:
                node.is_accepted = True
                self._tell([node], "accepted")
            elif self._now - node.came > 2 * self.limits.heartbeat_timeout:
                self._refuse(node, f"Two nodes run rank {node.slots[0]}. Give each node its own --node-rank.")

    def _refuse(self, node: _Node, why: str) -> None:
        if self._generation:
            self._tell([node], "end", outcome="refused", why=why)
            self._drop_node(node, "it does not fit the job")
        else:
            self._end("refused", why)

    def _drop_node(self, node: _Node, why: str) -> None:
        del self.nodes[node.name]
        own = [worker for worker in self._workers.values() if worker.node is node]
        self._tell(own, "exit")  # its launcher may be frozen
        for worker in own:
            del self._workers[worker.name]
        if any(worker.rank is not None for worker in own) and self._ending is None:
            first, last = node.slots[0], node.slots[-1]
            workers = f"worker {first}" if first == last else f"workers {first} to {last}"
            self._alarm(f"The node of {workers} has left: {why}.")

    def _on_tick(self, node: _Node, message: Message) -> None:
        self._tell([node], "tick")
        seconds = self.limits.heartbeat_timeout
        for other in [one for one in self.nodes.values() if one.slots[0] and self._now - one.heard > seconds]:
            self._drop_node(other, f"it has been silent for {seconds:g} s")
        for worker in self._workers.values():
            if self._now - worker.heard > seconds:
                self._kill(worker, f"has been silent for {seconds:g} s")
        self._kill_late_replacements(node, message["workers"])

    def _kill_late_replacements(self, node: _Node, running: list[str]) -> None:
        """No watchdog covers a worker before it joins, and it may be stuck before its first heartbeat."""
        have_come = {name for name, one in self._workers.items() if one.report or one.rank is not None}
        starting = set(running) - have_come if self._has_state else ()
        node.starting_since = {name: node.starting_since.get(name, self._now) for name in starting}
        for name, since in node.starting_since.items():
            if self._now - since <= self.limits.timeout:
                continue
            if worker := self._workers.get(name):
                self._kill(worker, f"has not been ready to join for {self.limits.timeout:g} s")
            else:
                self._tell([node], "kill", worker=name)

    def _kill(self, worker: _Worker, fault: str) -> None:
        """It counts as lost only once its launcher says so, and it can write no more."""
        if worker.fault is None:
            worker.fault = fault
            self._tell([worker.node], "kill", worker=worker.name)

    def _on_lost(self, node: _Node, message: Message) -> None:
        if node.is_leaving:  # its workers go together, once all have ended
            return
        worker = self._workers.pop(message["worker"], None)
        if self._ending is not None or (worker and worker.fault == ""):
            return
        cause = f"Worker {message['slot']} {(worker and worker.fault) or message['how']}."
        if worker and worker.rank is not None:
            self._alarm(cause)
        else:
            log.warning("%s It was not in the training.", cause)
        self._give_up(self.history.count_life(message["slot"], worker.steps if worker else 0, cause))

    def _on_failed(self, node: _Node, message: Message) -> None:
        """A worker that raises before it joins, as on a broken device, must not cost the others their state."""
        worker = self._workers.get(message["worker"])
        if worker and worker.rank is None and self._has_state:
            self._on_lost(node, message)
        else:
            self._end("failed", f"Worker {message['slot']} {message['how']}")

    def _on_quit(self, node: _Node, message: Message) -> None:
        self._end("failed", message["why"])

    def _on_gone(self, sender: _Node | _Worker, message: Message) -> None:
        self._drop_node(sender.node if isinstance(sender, _Worker) else sender, "its launcher has ended")

    def _on_leave(self, node: _Node, message: Message) -> None:
        """After a signal. The job goes on without the node if it can, and else it saves."""
        staying = (one for one in self._members if one.node is not node and not one.node.is_leaving)
        rest = [Candidate(one.slot, 0, True) for one in staying if one.fault is None]
        enough = len(choose_members(rest, self.limits.shard_count, None)) >= self.limits.min_nproc
        if enough and self._has_state and not self._is_stopping:
            node.is_leaving = True
            self._tell([node], "end", outcome="stopped", why="This node has left the job, which goes on without it.")
        else:
            self._on_stop(node, message)

    def _on_stop(self, sender: _Node | _Worker, message: Message) -> None:
        was_stopping, self._is_stopping = self._is_stopping, True
        if self._has_state and self._start and self._start["can_save"]:
            if not (was_stopping or self._error):
                log.warning("Saving at the next update, then stopping.")
            self._tell(self._workers.values(), "stop", at_once=self._error is not None)
        else:
            self._end("stopped", "A signal has ended the job, without a save.")

    def _give_up(self, error: str | None) -> None:
        """End the job with this error, if there is one, but save it first."""
        if error is not None and self._error is None:
            self._error = error
            self._on_stop(next(iter(self.nodes.values())), {})

    def _on_answered(self, node: _Node, message: Message) -> None:
        node.has_reply = True
        self._tell((one for one in self._members if one.node is node and not one.is_answering), "answer", wanted=False)

    def _end(self, outcome: str, why: str = "") -> None:
        if self._ending is None:
            if self._error is not None and outcome == "stopped":
                outcome, why = "failed", self._error
            self._ending = {"outcome": outcome, "why": why}
            # These exit by themselves, which flushes the files that the user's code has open.
            stopped = [one for one in self._members if one.report and one.report["state"] == "stopped"]
            exiting = self._members if outcome == "finished" else stopped
            self._tell(self.nodes.values(), "end", exiting=[one.name for one in exiting], **self._ending)
            self._tell(stopped, "answer", wanted=False)

    # Workers

    def _add_worker(self, name: str, message: Message) -> None:
        if node := self.nodes.get(message["node"]):
            self._workers[name] = _Worker(name, node, message["slot"], self._now)
        else:
            self._send(name, "exit")

    def _on_beat(self, worker: _Worker, message: Message) -> None:
        worker.steps = message["steps"]
        self.history.step = max(self.history.step, message["step"])

    def _on_device(self, worker: _Worker, message: Message) -> None:
        own = Participant(*message["participant"])
        others = [one.participant for one in self._workers.values() if one.participant and one.slot != worker.slot]
        if why := (others and find_mismatch(others[0], own)) or find_shared_gpu([*others, own], None):
            self._refuse(worker.node, why)
        worker.participant = own

    def _welcome_workers(self) -> None:
        """While a run starts, a late worker cannot be told what to build."""
        if self._has_state or not self._is_running:
            for worker in self._workers.values():
                if worker.participant and not worker.is_welcomed:
                    worker.is_welcomed = True
                    self._tell([worker], "welcome", start=self._start if self._has_state else None)

    def _on_started(self, worker: _Worker, message: Message) -> None:
        self._start, self._has_state = message["start"], True
        self.history.step = max(self.history.step, message["step"])
        if not self._is_broken:
            self.history.end(message["step"], len(self._members))

    def _on_recoveries(self, worker: _Worker, message: Message) -> None:
        self._tell([worker], "recoveries", recoveries=self.history.recoveries)

    def _on_alarm(self, worker: _Worker, message: Message) -> None:
        if message["generation"] == self._generation and self._is_running:
            self._alarm(message["why"] if message["is_hang"] and not self._is_broken else "")
            self._symptom = message["why"]

    def _on_stuck(self, worker: _Worker, message: Message) -> None:
        self._kill(worker, "is stuck")

    def _alarm(self, cause: str) -> None:
        self.history.begin(cause)
        if self._is_running and not self._is_broken:
            self._is_broken = True
            self._tell(self._members, "abort", generation=self._generation)

    def _on_report(self, worker: _Worker, message: Message) -> None:
        worker.report = message
        self._on_beat(worker, message)
        if message["state"] == "ready" and worker.rank is not None:
            self.history.begin()

    # Generations

    def _advance(self) -> None:
        if self._ending is not None:
            self._choose_answerers()
            return
        self._accept_nodes()
        self._welcome_workers()
        if self._is_running:
            self._follow_generation()
        if not self._is_running and self._ending is None:
            self._form_generation()

    def _follow_generation(self) -> None:
        members = self._members
        reports = {one: one.report for one in members if one.report and one.fault is None}
        states = {report["state"] for report in reports.values()}
        if len(reports) < len(members):
            self._invite_if_larger()
        elif "committing" in states:
            self._decide_commit(reports)
        elif states & {"finished", "stopped"}:
            self._end("finished" if "finished" in states else "stopped")
            self._choose_answerers()
        else:
            self._is_running, self._waiting_since = False, self._now
            if self._is_broken:
                if not self.history.last_cause:
                    self.history.begin(f"A collective has failed: {self._symptom}")
                if self._error is not None and self._has_tried_to_save:
                    self._end("stopped")
                self._give_up(self.history.count_failure())

    def _decide_commit(self, reports: dict[_Worker, Message]) -> None:
        """A commit is made if all survivors have entered it. So it is if any rank has got through its barrier."""
        waiting = {worker: report["entered"] for worker, report in reports.items() if report["state"] == "committing"}
        first = min(waiting.values())  # a later one has to wait for what these do next
        is_made = all(report["entered"] >= first for report in reports.values())
        for worker in (worker for worker, entered in waiting.items() if entered == first):
            worker.report = None
            self._tell([worker], "verdict", is_made=is_made)

    def _choose_answerers(self) -> None:
        """On each node, one worker after the other until the launcher has the result."""
        if self._ending and self._ending["outcome"] == "finished":
            for node in self.nodes.values():
                first = next((worker for worker in self._members if worker.node is node), None)
                if first and not (first.is_answering or node.has_reply):
                    first.is_answering = True
                    self._tell([first], "answer", wanted=True)

    def _invite_if_larger(self) -> None:
        spares = [one for one in self._workers.values() if one.rank is None and one.report and one.fault is None]
        if spares and self._has_state and not (self._has_invited or self._is_broken or self._is_stopping):
            members = self._members
            candidates = [Candidate(one.slot, 0, False) for one in (*members, *spares)]
            if len(choose_members(candidates, self.limits.shard_count, None)) > len(members):
                self._has_invited = True
                self._tell(members, "invite", generation=self._generation)

    def _form_generation(self) -> None:
        if any(one.fault is not None and one.rank is not None for one in self._workers.values()):
            return
        limits = self.limits
        reports = {one: one.report for one in self._workers.values() if one.report and one.fault is None}
        latest = max((report["commits"] for report in reports.values() if report["commits"] is not None), default=-1)
        by_candidate = {
            Candidate(one.slot, one.seniority or self._generation + 1, report["commits"] == latest): one
            for one, report in reports.items()
        }
        candidates = list(by_candidate)
        has_run = self._has_state or any(one.seniority for one in self._workers.values())
        if has_run and not (self._has_state and has_every_shard(candidates, limits.shard_count)):
            self._restart()
            return
        leader = next((candidate for candidate, one in by_candidate.items() if one.rank == 0), None)
        chosen = choose_members(candidates, limits.shard_count, leader)
        members = [by_candidate[candidate] for candidate in chosen]
        if leader and chosen[0] != leader:
            self._kill(by_candidate[leader], "")  # it still has the logs open
        elif self._may_start(members, reports):
            self._begin_generation(members, choose_sources(chosen, limits.shard_count) if has_run else [])

    def _may_start(self, members: list[_Worker], reports: dict[_Worker, Message]) -> bool:
        limits = self.limits
        is_late = self._now - self._waiting_since > limits.timeout
        if len(members) < limits.min_nproc and is_late:
            self._give_up(
                f"Only {len(reports)} of the job's {limits.world_size} processes have been there for "
                f"{limits.timeout:g} s, which is too few. Start the command on every node, or lower min_nproc."
            )
        if self._is_stopping or is_late:
            return self._ending is None
        expected = sum(len(node.slots) for node in self.nodes.values() if node.is_accepted)
        are_coming = len(reports) < (expected if self._generation else limits.world_size)
        wants_nodes = any(report.get("wants_nodes") for report in reports.values()) and self._lacks_node(members)
        return len(members) >= limits.min_nproc and not (are_coming and (wants_nodes or not self._has_state))

    def _lacks_node(self, members: list[_Worker]) -> bool:
        return any(all(one.node is not node for one in members) for node in self.nodes.values() if node.is_accepted)

    def _restart(self) -> None:
        cause = self.history.last_cause
        if self._is_stopping:
            self._end("stopped", f"{cause} The job has stopped without a save.")
        elif self._start and not self._start["can_save"]:
            self._end("failed", f"{cause} No other worker has its state, and without a logdir there is no checkpoint.")
        else:
            self.history.note_restart()
            self._has_state = False
            for worker in self._workers.values():
                self._kill(worker, "")
                worker.seniority = None

    def _begin_generation(self, members: list[_Worker], sources: list[int]) -> None:
        self._began = self._began if self._generation else self._clock
        self._generation += 1
        self._is_running, self._is_broken, self._has_invited = True, False, False
        self._has_tried_to_save = self._error is not None
        if sources:
            self.history.note_joined(sum(one.rank is None for one in members))
        for worker in self._workers.values():
            worker.rank = None
            if worker.report and worker not in members:  # its state will be out of date
                worker.report["commits"] = None
        local_ranks = {node: itertools.count() for node in self.nodes.values()}
        addresses = [node.address for node in self.nodes.values()]
        lacks_node = self._lacks_node(members)
        for rank, worker in enumerate(members):
            worker.rank, worker.report, worker.seniority = rank, None, worker.seniority or self._generation
            place = rank, next(local_ranks[worker.node]), len(members), sum(one.node is worker.node for one in members)
            if self._is_stopping:
                self._tell([worker], "stop", at_once=True)
            roster = Roster(
                self._generation, *place, sources, self._start, lacks_node, addresses, self._clock - self._began
            )
            self._tell([worker], "roster", roster=roster)
