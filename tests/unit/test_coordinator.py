"""The coordinator's rules, as lists of messages."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainlaunch.cluster import messages as m
from trainlaunch.cluster.coordinator import (
    DOUBT_SECONDS,
    PARTITION_SECONDS,
    REPORT_SECONDS,
    SUSPECT_SECONDS,
    Coordinator,
)
from trainlaunch.cluster.messages import Done, Failed, Inspect, Note, Quiet, Stacks, Stop
from trainlaunch.cluster.watchdog import ANSWER_SECONDS
from trainlaunch.diagnosis.places import Place, summarise
from trainlaunch.model.outcome import CERTAIN, CIRCUMSTANCE, ENGINE, VICTIM, Failure
from trainlaunch.model.settings import Settings

HOSTS = ["a", "b", "c"]


def started(**given):
    coordinator = Coordinator(HOSTS, Settings(**given))
    assert tell_all(coordinator, m.Ready()) == [m.Start()]
    return coordinator


def tell_all(coordinator, message, now=0):
    return [news for host in HOSTS for news in coordinator.receive(host, message, now)]


@given(st.permutations([CERTAIN, VICTIM, VICTIM, ENGINE]))
def test_the_cause_wins_in_whatever_order_the_reports_come(doubts):
    coordinator = started()
    for doubt in doubts:
        coordinator.receive("b", Failed(Failure("b", str(doubt), doubt=doubt)), 1)
    assert coordinator.verdict.cause.doubt == CERTAIN


def test_an_echo_with_no_cause_still_ends_the_job():
    coordinator = started()
    assert coordinator.receive("b", Failed(Failure("b", "echo", doubt=VICTIM)), 10) == []
    assert coordinator.tick(10 + DOUBT_SECONDS)[0].outcome.cause.summary == "echo"


def test_a_host_that_never_answers_a_stop_is_named():
    coordinator = started(stop_grace=100)
    coordinator.receive("b", Done(False), 0)
    coordinator.receive("a", m.StopRequested(15), 0)
    for host in "ac":
        coordinator.receive(host, Done(True), 1)
    assert coordinator.tick(100) == []
    assert coordinator.tick(100 + REPORT_SECONDS)[0].outcome.cause.host == "b"


@pytest.mark.parametrize("ranks, status", [((2, 2, 0), 0), ((2, 1, 0), 143), ((0, 0, 0), 143)])
def test_after_a_stop_the_ranks_must_add_up(ranks, status):
    coordinator = started()
    coordinator.receive("a", m.StopRequested(15), 0)
    for host, count in zip(HOSTS, ranks):
        coordinator.receive(host, Done(True, count, 4), 0)
    assert coordinator.verdict.outcome.exit_code == status


def test_a_message_that_is_not_for_the_coordinator_is_an_error():
    with pytest.raises(TypeError, match="did not expect Start"):
        started().receive("b", m.Start(), 0)


def test_a_line_printed_during_the_inspection_calls_the_hang_off():
    coordinator = started(hang_timeout=9)
    assert list(map(type, tell_all(coordinator, Quiet(True)))) == [Inspect]
    coordinator.receive("b", Quiet(False), 0)
    assert list(map(type, tell_all(coordinator, Stacks(())))) == [Note]
    assert coordinator.tick(1000) == []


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
            assert coordinator.receive(suspect.host, m.Suspected(suspect), 0) == []
        coordinator.receive("a", Failed(Failure("a", "status 1", doubt=CIRCUMSTANCE)), delay)
        coordinator.tick(delay + DOUBT_SECONDS)
        assert coordinator.verdict.cause.host == expected


def test_with_many_places_the_crowd_and_the_loners_are_named():
    places = [Place(n, max(n, 50), "step", "barrier", f"t.py:{max(n, 50)}", "") for n in range(60)]
    sentence, _ = summarise({"a": places})
    assert sentence.startswith("51 ranks in barrier (t.py:50); rank 55 on a in step (t.py:55); ")
    assert sentence.endswith("rank 59 on a in step (t.py:59); others in 4 more places")


@pytest.mark.parametrize(
    "error, reason",
    [
        ("gloo: Connection closed by peer", "b rank 1: t.py exited with status 0 while the others"),
        (
            "ConnectionResetError",
            "a rank 0: ConnectionResetError\nBefore that, rank 1 on b had left",
        ),
    ],
)
def test_a_victim_of_an_early_exit_says_who_had_left(error, reason):
    coordinator = started()
    coordinator.receive("b", m.Left("t.py", 1), 0)
    coordinator.receive("a", Failed(Failure("a", error, rank=0, doubt=VICTIM)), 500)
    assert coordinator.tick(510)[0].cause.reason.startswith(reason)


def test_a_doubtful_failure_waits_for_a_host_that_is_cut_off():
    coordinator, silent = started(), Failure("b", "silent", phase="link", doubt=CIRCUMSTANCE)
    coordinator.receive("a", Failed(Failure("a", "timed out", doubt=VICTIM)), 0)
    for second in range(1, PARTITION_SECONDS):
        coordinator.note_unreachable([silent], second)
        assert coordinator.tick(second) == []
    coordinator.note_unreachable([silent], PARTITION_SECONDS + 1)
    assert coordinator.tick(PARTITION_SECONDS + 1)[0].cause == silent
