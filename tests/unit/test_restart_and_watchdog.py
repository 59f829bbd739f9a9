"""The coordinator's restarts and its watchdog, as lists of messages."""

from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from trainlaunch.cluster.coordinator import SUSPECT_SECONDS, Coordinator
from trainlaunch.cluster.messages import (
    Cleared,
    Done,
    Failed,
    Inspect,
    Note,
    Quiet,
    Ready,
    Restart,
    Stacks,
    Start,
    Stop,
    Suspect,
    Verdict,
)
from trainlaunch.cluster.watchdog import ANSWER_SECONDS
from trainlaunch.diagnosis.places import Place, summarise
from trainlaunch.model.outcome import VICTIM, Failure
from trainlaunch.model.settings import Settings

HOSTS = ["a", "b", "c"]


class Host:
    """Runs one task in each attempt, and hears and is heard with any delay."""

    def __init__(self, name):
        self.name, self.attempt, self.running, self.statuses = name, 0, False, {}
        self.up, self.down = deque([Ready()]), deque()

    def hear(self, others):
        message = self.down.popleft()
        if isinstance(message, Restart):
            self.attempt, self.running = message.number, False
            self.up.append(Cleared())
        elif isinstance(message, Cleared):
            assert not any(other.running and other.attempt < self.attempt for other in others)
            self.up.append(Ready())
        elif isinstance(message, Start):
            self.running = True

    def exit(self, status):
        self.running, self.statuses[self.attempt] = False, status
        self.up.append(Failed(Failure(self.name, str(self.attempt))) if status else Done(False))


@settings(max_examples=500)
@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.sampled_from(["send", "hear", "hear", 0, 1, "all"])),
        max_size=80,
    ),
    st.integers(0, 3),
)
def test_only_the_last_attempt_decides(events, limit):
    hosts, coordinator = list(map(Host, HOSTS)), Coordinator(HOSTS, Settings(max_restarts=limit))

    def step(host, event):
        if event == "send" and host.up:
            for message in coordinator.receive(host.name, host.up.popleft(), 0):
                for hearer in hosts:
                    hearer.down.append(message)
        elif event == "hear" and host.down:
            host.hear(hosts)
        elif event in (0, 1) and host.running:
            host.exit(event)

    def everyone(*kinds):
        for kind in kinds:
            for host in hosts:
                step(host, kind)

    for index, event in events:
        everyone("send", "hear") if event == "all" else step(hosts[index], event)
    for _ in range(30):
        everyone("send", "hear", 0)
    (last,) = {host.attempt for host in hosts}
    if coordinator.verdict.succeeded:
        assert [host.statuses[last] for host in hosts] == [0, 0, 0]
    else:
        assert last == limit == int(coordinator.verdict.cause.summary)
    assert all(any(host.statuses.get(attempt) for host in hosts) for attempt in range(last))


def started(**given):
    return Coordinator(HOSTS, Settings(**given), started=True)


def tell_all(coordinator, message, now=0):
    return [news for host in HOSTS for news in coordinator.receive(host, message, now)]


def test_a_line_printed_during_the_inspection_calls_the_hang_off():
    coordinator = started(hang_timeout=9)
    assert list(map(type, tell_all(coordinator, Quiet(True)))) == [Inspect]
    coordinator.receive("b", Quiet(False), 0)
    assert list(map(type, tell_all(coordinator, Stacks(())))) == [Note]
    assert not coordinator.stopping


def test_a_host_that_gives_no_stacks_does_not_hold_the_watchdog_up():
    coordinator = started(hang_timeout=9)
    tell_all(coordinator, Quiet(True))
    coordinator.receive("a", Stacks(()), 0)
    assert list(map(type, coordinator.tick(ANSWER_SECONDS))) == [Note, Stop]
    (verdict,) = tell_all(coordinator, Done(True), ANSWER_SECONDS)
    assert verdict.outcome.cause.summary.endswith("no answer from b, c")


def test_a_suspect_is_the_cause_only_of_a_failure_that_follows_soon():
    for delay, expected in ((1, "b"), (SUSPECT_SECONDS + 1, "a")):
        coordinator = started()
        for suspect in (
            Failure("c", "reset", doubt=VICTIM),
            Failure("b", "KeyError"),
            Failure("c", "later"),
        ):
            assert coordinator.receive(suspect.host, Suspect(suspect), 0) == []
        (verdict,) = coordinator.receive("a", Failed(Failure("a", "status 1")), delay)
        assert (type(verdict), verdict.outcome.cause.host) == (Verdict, expected)


def test_with_many_places_the_crowd_and_the_loners_are_named():
    places = [Place(n, max(n, 50), "step", "barrier", f"t.py:{max(n, 50)}", "") for n in range(60)]
    sentence, _ = summarise({"a": places})
    assert sentence.startswith("51 ranks in barrier (t.py:50); rank 55 on a in step (t.py:55); ")
    assert sentence.endswith("rank 59 on a in step (t.py:59); others in 4 more places")
