"""The decisions of a job with min_nproc, without any process."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from powertrain.distributed.elastic import coordinator
from powertrain.distributed.elastic.coordinator import Coordinator, Limits
from powertrain.distributed.elastic.roster import Candidate, Roster, choose_members, choose_sources, has_every_shard

quick = settings(max_examples=200, deadline=None, derandomize=True, database=None)


@quick
@given(st.integers(1, 3), st.dictionaries(st.integers(0, 11), st.tuples(st.integers(1, 4), st.booleans())), st.data())
def test_a_roster_has_as_many_full_replicas_as_there_can_be_and_a_source_for_each_rank(shards, workers, data):
    candidates = [Candidate(slot, *facts) for slot, facts in workers.items()]
    leader = data.draw(st.sampled_from([None, *(one for one in candidates if not one.slot % shards)]))
    members = choose_members(candidates, shards, leader)
    replicas = min(sum(one.slot % shards == shard for one in candidates) for shard in range(shards))
    assert len(set(members)) == len(members) == replicas * shards
    assert all(one.slot % shards == rank % shards for rank, one in enumerate(members))
    if has_every_shard(candidates, shards):
        for rank, source in enumerate(choose_sources(members, shards)):
            assert members[source].has_state
            assert source % shards == rank % shards
            assert source == rank or not members[rank].has_state
        assert leader is None or not leader.has_state or members[0] == leader


class Job:
    """Plays the launchers and workers of two nodes."""

    def __init__(self, monkeypatch, min_nproc=1):
        self.now, self.inboxes, self.numbers = 0.0, {}, itertools.count()
        monkeypatch.setattr(coordinator.time, "monotonic", lambda: self.now)
        self.limits = Limits(4, min_nproc, 1, heartbeat_timeout=10, timeout=100)
        self.coordinator = Coordinator(self.limits, self.deliver)
        self.nodes, self.workers = {}, {}
        for node in (0, 1):
            self.add_node(node)
        for slot in range(4):
            self.add_worker(slot)
        self.start()

    def deliver(self, to, kind, **fields):
        self.inboxes.setdefault(to, {})[kind] = fields

    def send(self, sender, kind, **fields):
        self.coordinator.receive({"sender": sender, "kind": kind, **fields})

    def take(self, name, kind):
        return self.inboxes.get(name, {}).pop(kind, None)

    def add_node(self, node, limits=None):
        name = self.nodes[node] = f"node {next(self.numbers)}"
        self.send(
            name, "node", replaces="", slots=[2 * node, 2 * node + 2], address="", limits=list(limits or self.limits)
        )
        return name

    def add_worker(self, slot):
        name = self.workers[slot] = f"worker {next(self.numbers)}"
        self.send(name, "worker", node=self.nodes[slot // 2], slot=slot)
        self.send(name, "device", participant=[slot, 4, "here", "cpu", "gloo", None, []])
        self.report(slot, "ready", commits=None)

    def start(self):
        self.send(next(iter(self.workers.values())), "started", step=0, start={"can_save": True})
        return self.rosters()

    def report(self, slot, state, entered=0, **fields):
        self.send(self.workers[slot], "report", state=state, entered=entered, step=0, steps=9, **fields)

    def lose(self, slot):
        self.send(self.nodes[slot // 2], "lost", worker=self.workers.pop(slot), slot=slot, how="died")

    def rosters(self):
        taken = {slot: self.take(name, "roster") for slot, name in self.workers.items()}
        return {slot: Roster(*found["roster"]) for slot, found in taken.items() if found}

    def wait(self, seconds, silent=()):
        for _ in range(seconds):
            self.now += 1
            for name in set(self.workers.values()) - set(silent):
                self.send(name, "beat", step=0, steps=9)
            for node, name in self.nodes.items():
                if name not in silent:
                    self.send(name, "tick", workers=[one for slot, one in self.workers.items() if slot // 2 == node])


@quick
@given(st.permutations(range(4)), st.lists(st.booleans(), min_size=3, max_size=3))
def test_a_commit_is_made_for_all_survivors_or_for_none(order, have_entered):
    with pytest.MonkeyPatch.context() as monkeypatch:
        job = Job(monkeypatch)
        for slot in order:
            if slot == 3:
                job.lose(3)
            elif have_entered[slot]:
                job.report(slot, "committing", entered=1)
            else:
                job.report(slot, "ready", commits=0)
        verdicts = [job.take(job.workers[slot], "verdict") for slot in range(3) if have_entered[slot]]
        assert all(verdict == {"is_made": all(have_entered)} for verdict in verdicts)


def test_a_rank_that_is_a_commit_ahead_waits_for_the_others_to_come_that_far(monkeypatch):
    job = Job(monkeypatch)
    job.lose(2), job.lose(3)
    job.report(0, "committing", entered=2), job.report(1, "committing", entered=1)
    assert [job.take(job.workers[slot], "verdict") for slot in (0, 1)] == [None, {"is_made": True}]
    job.report(1, "committing", entered=2)
    assert [job.take(job.workers[slot], "verdict") for slot in (0, 1)] == [{"is_made": True}] * 2


def test_a_silent_worker_is_waited_for_until_it_is_known_to_be_dead(monkeypatch):
    job = Job(monkeypatch)
    job.wait(10, silent=[job.workers[0]])
    assert job.take(job.nodes[0], "kill") is None
    job.wait(1, silent=[job.workers[0]])
    assert job.take(job.nodes[0], "kill") == {"worker": job.workers[0]}
    for slot in (1, 2, 3):
        job.report(slot, "ready", commits=5)
    assert not job.rosters()
    job.lose(0)
    assert {slot: roster.rank for slot, roster in job.rosters().items()} == {1: 0, 2: 1, 3: 2}


@pytest.mark.parametrize("has_spoken", [False, True])
def test_a_replacement_that_is_never_ready_is_killed(monkeypatch, has_spoken):
    job = Job(monkeypatch)
    job.lose(3)
    for slot in range(3):
        job.report(slot, "ready", commits=5)
    assert len(job.start()) == 3
    job.workers[3] = "stuck"
    if has_spoken:
        job.send("stuck", "worker", node=job.nodes[1], slot=3)
    job.wait(101)
    assert job.take(job.nodes[1], "kill") is None
    job.wait(1)
    assert job.take(job.nodes[1], "kill") == {"worker": "stuck"}
    job.lose(3)
    job.add_worker(3)
    job.wait(200)  # this one is ready, and waits for the others
    assert not any(inbox.keys() & {"kill", "exit"} for inbox in job.inboxes.values())


def test_a_suspended_coordinator_takes_nobody_for_lost(monkeypatch):
    job = Job(monkeypatch)
    job.now += 1000
    job.send(job.nodes[0], "tick", workers=[])
    assert not any(inbox.keys() & {"kill", "abort", "exit"} for inbox in job.inboxes.values())


def test_too_few_workers_wait_and_at_last_save_and_fail(monkeypatch):
    job = Job(monkeypatch, min_nproc=3)
    job.send(job.nodes.pop(1), "gone")
    del job.workers[2], job.workers[3]
    job.report(0, "ready", commits=5), job.report(1, "ready", commits=5)
    job.wait(99)
    assert not job.rosters()
    job.wait(3)
    assert len(job.rosters()) == 2
    assert job.take(job.workers[0], "stop") == {"at_once": True}
    job.report(0, "stopped"), job.report(1, "stopped")
    ending = job.take(job.nodes[0], "end")
    assert ending["outcome"] == "failed"
    assert "Only 2 of the job's 4 processes" in ending["why"]


@pytest.mark.parametrize(("min_nproc", "may_leave"), [(2, True), (3, False)])
def test_a_signalled_node_leaves_if_the_job_can_do_without_it(monkeypatch, min_nproc, may_leave):
    job = Job(monkeypatch, min_nproc)
    job.send(job.nodes[1], "leave")
    assert (job.take(job.nodes[1], "end") is not None) == may_leave
    assert (job.take(job.workers[0], "stop") is None) == may_leave


def test_the_first_node_is_never_dropped_for_its_silence(monkeypatch):
    job = Job(monkeypatch)
    job.wait(30, silent=[job.nodes[0]])
    assert not any("abort" in inbox for inbox in job.inboxes.values())


def test_a_node_that_does_not_fit_is_sent_away_and_the_job_goes_on(monkeypatch):
    job = Job(monkeypatch)
    first = job.nodes[1]
    other = job.add_node(1, job.limits._replace(world_size=6))
    assert "options differ" in job.take(other, "end")["why"]
    twin, job.nodes["first"] = job.add_node(1), first
    job.wait(22)
    assert "Two nodes run rank 2" in job.take(twin, "end")["why"]
    assert not any("abort" in inbox for inbox in job.inboxes.values())


def test_the_next_worker_gives_the_result_if_the_first_is_lost(monkeypatch):
    job = Job(monkeypatch)
    for slot in range(4):
        job.report(slot, "finished", entered=1)
    answers = [job.take(job.workers[slot], "answer") for slot in range(4)]
    assert answers == [{"wanted": True}, None, {"wanted": True}, None]
    job.lose(0)
    assert job.take(job.workers[1], "answer") == {"wanted": True}
    job.send(job.nodes[1], "answered")
    assert job.take(job.workers[3], "answer") == {"wanted": False}
