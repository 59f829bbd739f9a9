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
    coordinator.receive("b", Failed(Failure("b", "echo", doubt=VICTIM)), 10)
    assert not coordinator.verdict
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
    assert sentence.startswith("rank 51 on a in step (t.py:51); rank 52 on a in step (t.py:52); ")
    assert sentence.endswith("; 51 ranks in barrier (t.py:50); others in 4 more places")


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


@pytest.mark.parametrize(
    "said, culprit",
    [
        ("", "c rank 2"),
        ("mpirun noticed that process rank 2 with PID 9 on node ip-10-0-0-3 exited", "c rank 2"),
        ("mpirun noticed that process rank 1 with PID 41 on node b exited", "b rank 1"),
        ("prterun noticed that process rank 0 with PID 0 on node ip-10-0-0-1 exited", "a rank 0"),
    ],
)
def test_the_scripts_own_mpirun_knows_best_which_rank_crashed(said, culprit):
    coordinator = started()
    coordinator.receive("c", m.Vanished("t.py", 2), 1)
    coordinator.receive("a", Failed(Failure("a", "run.sh exited", said, exit_code=139)), 1)
    coordinator.tick(10)
    assert coordinator.verdict.cause.reason.startswith(f"{culprit}: t.py was killed by SIGSEGV")


def test_a_doubtful_failure_waits_for_a_host_that_is_cut_off():
    coordinator, silent = started(), Failure("b", "silent", phase="link", doubt=CIRCUMSTANCE)
    coordinator.receive("a", Failed(Failure("a", "timed out", doubt=VICTIM)), 0)
    for second in range(1, PARTITION_SECONDS):
        coordinator.note_unreachable([silent], second)
        assert coordinator.tick(second) == []
    coordinator.note_unreachable([silent], PARTITION_SECONDS + 1)
    assert coordinator.tick(PARTITION_SECONDS + 1)[0].cause == silent


STUCK = Place(1, 1, "read", "", "data.py:4", "")
WAITING = Place(2, 2, "step", "all_reduce", "t.py:9", "", in_collective=True)


def test_a_timeout_waits_for_the_others_stacks_and_names_who_was_not_waiting():
    coordinator = started()
    timeout = Failure("a", "gloo: Timed out waiting 5000ms", rank=0, doubt=VICTIM)
    assert coordinator.receive("a", Failed(timeout), 0) == [Inspect(after_failure=True)]
    coordinator.receive("a", Stacks((), True), 0)
    coordinator.receive("b", Stacks((WAITING,), True), 0)
    assert coordinator.tick(3) == []
    (verdict,) = coordinator.receive("c", Stacks((STUCK,), True), 3)
    assert verdict.cause.details == (
        "At that moment, rank 1 on c was in read (data.py:4); rank 2 on b was in all_reduce (t.py:9)"
    )


@pytest.mark.parametrize("error, wait", [("KeyError: 'timeout_s'", 0), ("ReadTimeoutError", 0.45)])
def test_an_ordinary_failure_waits_less_than_half_a_second_for_stacks(error, wait):
    coordinator = started()
    coordinator.receive("a", Failed(Failure("a", error, "  t.py:3 in f: get(timeout)")), 0)
    assert bool(coordinator.verdict) == (not wait)
    coordinator.tick(wait)
    assert coordinator.verdict.cause.summary == error


def test_the_first_progress_of_any_host_ends_the_start_up_for_all():
    coordinator = started(hang_timeout=9, startup_timeout=100)
    assert tell_all(coordinator, Quiet(True, has_progressed=False)) == []
    assert coordinator.receive("b", Quiet(False), 20) == []
    assert coordinator.receive("b", Quiet(True), 29) == [Inspect()]
    assert "for 9 s (hang_timeout)" in tell_all(coordinator, Stacks(()), 29)[0].text


@pytest.mark.parametrize(
    "error, restarts",
    [
        ("RuntimeError: CUDA error: uncorrectable ECC error encountered", False),
        ("NCCL WARN: GPU has fallen off the bus", False),
        ("CUDA error: uncorrectable NVLink error detected during the execution", False),
        ("torch.OutOfMemoryError: CUDA out of memory", True),
        ("KeyError: 'xid'", True),
    ],
)
def test_only_a_gpus_hardware_fault_rules_a_restart_out(error, restarts):
    coordinator = started(max_restarts=1)
    news = coordinator.receive("b", Failed(Failure("b", error)), 0)
    assert isinstance(news[-1], m.Restart) == restarts
