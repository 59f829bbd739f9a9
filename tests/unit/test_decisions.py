"""The supervisors and the coordinator together, under every order of events."""

from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from trainlaunch.cluster.coordinator import DOUBT_SECONDS, Coordinator
from trainlaunch.cluster.messages import Done, Failed, Ready, Start, Stop, Verdict
from trainlaunch.host.policy import (
    Blame,
    BlameStop,
    Charge,
    Decisions,
    Kill,
    Release,
    Role,
    Signal,
)
from trainlaunch.model.outcome import CERTAIN, ENGINE, VICTIM, Failure
from trainlaunch.model.plan import Ranks
from trainlaunch.model.settings import Settings

GRACE = 100
SERVICE = 99


class SimulatedHost:
    def __init__(self, name, tasks):
        self.name, self.decisions = name, Decisions()
        self.unstarted, self.running, self.statuses = list(range(tasks)), set(), []
        self.up, self.down = deque([Ready()]), deque()
        self.signalled, self.verdict, self.lost = [], None, False
        self.decisions.started(SERVICE, Role.SERVICE)

    def act(self, actions):
        for action in actions:
            if isinstance(action, (Stop, Done)):
                self.up.append(action)
            elif isinstance(action, (Blame, BlameStop)):
                self.up.append(Failed(Failure(self.name, "failed")))
            elif isinstance(action, Signal):
                self.signalled.append(action.child)
            elif isinstance(action, Kill):
                self.running.discard(action.child)
                self.statuses.append(-9)

    def hear(self):
        message = self.down.popleft()
        if isinstance(message, Start) and not self.decisions.stop_signal:
            while self.unstarted:
                self.running.add(self.unstarted[-1])
                self.decisions.started(self.unstarted.pop(), Role.TASK)
            self.act(self.decisions.launched())
        elif isinstance(message, Stop):
            self.stop()
        elif isinstance(message, Verdict):
            self.verdict = message.outcome

    def stop(self):
        self.act(self.decisions.stop(15))
        assert self.running <= set(self.signalled)
        assert len(set(self.signalled)) == len(self.signalled)
        assert SERVICE not in self.signalled

    def exit(self, status):
        self.statuses.append(status)
        self.act(self.decisions.ended(self.running.pop(), status))


class Simulation:
    def __init__(self, tasks):
        self.hosts = [SimulatedHost(f"host-{n}", count) for n, count in enumerate(tasks)]
        self.coordinator = Coordinator(
            [host.name for host in self.hosts], Settings(stop_grace=GRACE)
        )
        self.faults = 0

    def announce(self, news):
        for message in news:
            if (
                isinstance(message, Verdict)
                and self.coordinator.stopping
                and self.coordinator.started
            ):
                # No checkpoint is cut short, whatever else has gone wrong.
                assert not any(host.running for host in self.hosts if not host.lost)
            for host in self.hosts:
                host.down.append(message)

    def step(self, host, event):
        if host.lost or host.verdict:
            return
        if event == "send" and host.up:
            self.announce(self.coordinator.receive(host.name, host.up.popleft(), 0))
        elif event == "hear" and host.down:
            host.hear()
        elif event in ("succeed", "fail") and host.running:
            self.faults += event == "fail"
            host.exit(int(event == "fail"))
        elif event == "stop":
            self.faults += not all(h.decisions._launched for h in self.hosts)
            host.stop()
        elif event == "service dies":
            self.faults += 1
            host.act(host.decisions.ended(SERVICE, 0))
        elif event == "lost":
            self.faults += 1
            host.lost = True
            self.announce(self.coordinator.lose(Failure(host.name, "lost"), 0))

    def settle(self, *events):
        for _ in range(20):
            for host in self.hosts:
                for event in events:
                    self.step(host, event)


events = st.sampled_from(
    ["send", "hear"] * 8 + ["succeed"] * 3 + ["fail", "stop", "service dies", "lost"]
)


@settings(max_examples=1000)
@given(
    st.lists(st.integers(0, 2), min_size=1, max_size=3),
    st.booleans(),
    st.lists(st.tuples(st.integers(0, 2), events), max_size=40),
)
def test_every_job_ends_and_only_a_good_one_succeeds(tasks, started, schedule):
    simulation = Simulation(tasks)
    if started:
        simulation.settle("send", "hear")
    for index, event in schedule:
        simulation.step(simulation.hosts[index % len(tasks)], event)
    simulation.settle("send", "hear")
    if any(any(host.statuses) for host in simulation.hosts) and not simulation.coordinator.stopping:
        assert simulation.coordinator.verdict, "a failure must not wait for the other tasks"
    simulation.settle("succeed", "send", "hear")
    verdict = simulation.coordinator.verdict
    assert verdict
    assert all(host.verdict == verdict for host in simulation.hosts if not host.lost)
    if verdict.succeeded:
        assert [host.statuses for host in simulation.hosts] == [[0] * count for count in tasks]
    else:
        assert simulation.faults


def started_coordinator():
    coordinator = Coordinator(["a", "b"], Settings(stop_grace=GRACE))
    for host in "ab":
        coordinator.receive(host, Ready(), 0)
    return coordinator


@given(st.permutations([CERTAIN, VICTIM, VICTIM, ENGINE]))
def test_the_cause_wins_in_whatever_order_the_reports_come(doubts):
    coordinator = started_coordinator()
    for doubt in doubts:
        coordinator.receive("b", Failed(Failure("b", str(doubt), doubt=doubt)), 1)
    assert coordinator.verdict.cause.doubt == CERTAIN


def test_an_echo_with_no_cause_still_ends_the_job():
    coordinator = started_coordinator()
    assert coordinator.receive("b", Failed(Failure("b", "echo", doubt=VICTIM)), 10) == []
    assert coordinator.tick(10 + DOUBT_SECONDS)[0].outcome.cause.summary == "echo"


def test_a_host_that_never_answers_a_stop_is_named():
    coordinator = started_coordinator()
    coordinator.receive("b", Done(False), 0)
    coordinator.receive("a", Stop(15), 0)
    coordinator.receive("a", Done(True), 1)
    assert coordinator.tick(GRACE) == []
    assert coordinator.tick(GRACE + 5)[0].outcome.cause.host == "b"


def with_ranks(count, world_size=2, *, required=True, restarts=False):
    decisions = Decisions()
    decisions.started(0, Role.ENGINE)
    decisions.launched(Ranks(None, None, {}, required, "", "", restarts=restarts))
    for child in range(1, count + 1):
        decisions.started(child, Role.RANK)
        decisions.ranked(child, child - 1, world_size)
    return decisions


def verdict_after_a_stop(*hosts):
    """Every rank that the stop reaches exits 0."""
    coordinator = started_coordinator()
    for name, decisions in zip("ab", hosts):
        actions = decisions.stop(15)
        for child in decisions.running(Role.RANK):
            actions += decisions.ended(child, 0)
        for action in actions:
            if isinstance(action, (Stop, Done)):
                coordinator.receive(name, action, 0)
    return coordinator.verdict


def test_after_a_stop_the_ranks_must_add_up():
    assert verdict_after_a_stop(with_ranks(2), with_ranks(0, required=False)).succeeded
    assert verdict_after_a_stop(with_ranks(2, 4), with_ranks(1, 4)).exit_code == 143
    assert verdict_after_a_stop(*(with_ranks(0, required=False) for _ in "ab")).exit_code == 143


def test_a_stop_before_a_failed_rank_is_restarted_is_no_success():
    failed = with_ranks(1, restarts=True)
    assert failed.ended(1, 3) == [Release(1, 3)]
    assert verdict_after_a_stop(failed, with_ranks(1, restarts=True)).exit_code == 143


def test_the_engine_learns_of_no_exit_during_a_stop():
    decisions = with_ranks(2)
    assert decisions.ended(1, 0) == [Release(1, 0)]
    assert decisions.stop(15) == [Stop(15), Signal(2, 15)]
    assert decisions.ended(0, 1) == decisions.abandoned(2) == []
    assert decisions.ended(2, 0) == [Done(True, 2, 2)]


def test_ranks_that_never_started_are_no_success():
    assert with_ranks(0).ended(0, 0) == [Blame(0, Charge.NO_RANKS)]
    assert [type(action) for action in with_ranks(0).stop(15)] == [Stop, BlameStop, Done]


def test_the_end_of_the_grace_kills_and_blames_once():
    decisions = with_ranks(1, 1)
    decisions.stop(15)
    assert decisions.grace_expired() == [Blame(1, Charge.OVERDUE), Kill(1), Done(True, 1, 1)]
    assert decisions.ended(1, -9) == []
