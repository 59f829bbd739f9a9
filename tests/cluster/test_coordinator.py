"""The coordinator's rules, as lists of messages."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainlaunch.cluster import messages as m
from trainlaunch.cluster.coordinator import (
    DOUBT_SECONDS,
    PARTITION_SECONDS,
    REPORT_SECONDS,
    Coordinator,
)
from trainlaunch.cluster.messages import Done, Inspect, Note, Quiet, Stacks, Stop
from trainlaunch.cluster.watchdog import ANSWER_SECONDS
from trainlaunch.diagnosis.cause import LAUNCHER_SECONDS
from trainlaunch.diagnosis.places import Place, summarise
from trainlaunch.diagnosis.signatures import signs_of
from trainlaunch.model.facts import ChildReport, Error, Exit, Handling, Role, Task
from trainlaunch.model.outcome import Doubt, Failure
from trainlaunch.model.settings import Settings

pytestmark = pytest.mark.quick

HOSTS = ["a", "b", "c"]


def started(**given):
    coordinator = Coordinator(HOSTS, Settings(**{"write_grace": 0, **given}))
    assert tell_all(coordinator, m.Ready()) == [m.Start()]
    return coordinator


def raised(host, text, status=1, **more):
    errors = (Error(text),) if text else ()
    return Exit(host, "t.py", 1, status, errors=errors, signs=signs_of(text), **more)


def failed(host, text, status=1, **more):
    task = Task(has_peers=True, has_remote_ranks=not text)
    return m.Failed((raised(host, text, status, task=task, **more),))


def suspected(host, rank, text, status=1, **more):
    return m.Suspected(
        raised(host, text, status, role=Role.RANK, rank=rank, **more), is_hosted=True
    )


def tell_all(coordinator, message, now=0):
    return [news for host in HOSTS for news in coordinator.receive(host, message, now)]


@given(st.permutations([Doubt.NONE, Doubt.ECHO, Doubt.ECHO, Doubt.ENGINE]))
def test_the_cause_wins_in_whatever_order_the_reports_come(doubts):
    coordinator = started()
    for doubt in doubts:
        coordinator.receive("b", m.Failed((Failure("b", str(doubt), doubt=doubt),)), 1)
    assert coordinator.verdict.cause.doubt == Doubt.NONE


def test_an_echo_with_no_cause_still_ends_the_job():
    coordinator = started()
    coordinator.receive("b", failed("b", "closed by peer"), 10)
    assert not coordinator.verdict
    assert coordinator.tick(10 + DOUBT_SECONDS)[0].outcome.cause.summary == "closed by peer"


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
    for delay, expected in ((1, "b"), (LAUNCHER_SECONDS + 1, "a")):
        coordinator = started()
        for rank, (host, text) in enumerate(zip("cbc", ("closed by peer", "KeyError", "later"))):
            assert coordinator.receive(host, suspected(host, rank, text), rank / 10) == []
        coordinator.receive("a", failed("a", ""), delay)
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
    coordinator.receive("b", m.EndedWell("t.py", 1), 0)
    coordinator.receive("a", failed("a", error, rank=0), 500)
    assert coordinator.tick(510)[0].cause.reason.startswith(reason)


@pytest.mark.parametrize(
    "named, culprit",
    [
        ((), "c rank 2: t.py"),
        ((2, ""), "c rank 2: t.py"),
        ((1, "b"), "b rank 1: a rank"),
        ((0, ""), "a rank 0: a rank"),
    ],
)
def test_the_scripts_own_mpirun_knows_best_which_rank_crashed(named, culprit):
    coordinator = started()
    coordinator.receive("c", suspected("c", 2, "", None), 1)
    reports = (ChildReport(-11, 0, *named),) if named else ()
    coordinator.receive("a", failed("a", "", 139, children=reports), 1)
    coordinator.tick(10)
    assert coordinator.verdict.cause.reason.startswith(f"{culprit} was killed by SIGSEGV")


def test_a_doubtful_failure_waits_for_a_host_that_is_cut_off():
    coordinator, silent = started(), Failure("b", "silent", phase="link", doubt=Doubt.UNEXPLAINED)
    coordinator.receive("a", failed("a", "closed by peer"), 0)
    for second in range(1, PARTITION_SECONDS):
        coordinator.note_unreachable([silent], second)
        assert coordinator.tick(second) == []
    coordinator.note_unreachable([silent], PARTITION_SECONDS + 1)
    assert coordinator.tick(PARTITION_SECONDS + 1)[0].cause.summary == "silent"


STUCK = Place(1, 1, "read", "", "data.py:4", "")
WAITING = Place(2, 2, "step", "all_reduce", "t.py:9", "", in_collective=True)


def test_a_timeout_waits_for_the_others_stacks_and_names_who_was_not_waiting():
    coordinator = started()
    timeout = failed("a", "gloo: Timed out waiting 5000ms", rank=0)
    assert coordinator.receive("a", timeout, 0) == [Inspect(after_failure=True)]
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
    coordinator.receive("a", failed("a", error), 0)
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
    news = coordinator.receive("b", failed("b", error), 0)
    assert isinstance(news[-1], m.Restart) == restarts


@pytest.mark.parametrize(
    "handling, succeeds", [(Handling.IGNORED, False), (Handling.EXCUSED, True)]
)
def test_a_script_that_hides_the_crash_of_a_rank_on_another_host(handling, succeeds):
    coordinator = started()
    coordinator.receive("b", suspected("b", 1, "KeyError", handlings=(handling,), began=-1), 1)
    verdict = tell_all(coordinator, Done(False), 3)[-1]
    assert verdict.succeeded if succeeds else verdict.cause.headline == "b rank 1: KeyError"


def loose(**given):
    coordinator = Coordinator(["a"], Settings(write_grace=0, **given), is_loose=True)
    for host in "bc":
        coordinator.admit(host)
    return coordinator


def test_a_loosely_tied_host_that_is_lost_fails_nothing_but_explains_an_echo():
    coordinator = loose(max_restarts=1)
    assert tell_all(coordinator, m.Ready()) == []
    assert coordinator.lose(Failure("b", "lost this host", phase="link"), 0) == []
    assert coordinator.tick(20) == []
    coordinator.receive("c", failed("c", "closed by peer"), 20)
    assert coordinator.tick(30)[0].cause.headline == "b: lost this host"


def test_a_restart_waits_for_the_install_of_a_loosely_tied_host():
    coordinator = loose(max_restarts=1)
    for host in "ab":
        coordinator.receive(host, m.Ready(), 0)
    assert coordinator.receive("a", failed("a", "KeyError"), 1) == coordinator.tick(99) == []
    assert isinstance(coordinator.receive("c", m.Ready(), 100)[0], m.Restart)


@pytest.mark.parametrize("rank, answer", [(None, m.Restart), (1, m.Verdict)])
def test_ranks_are_not_restarted_without_a_host_that_has_finished(rank, answer):
    coordinator = loose(max_restarts=1)
    tell_all(coordinator, m.Ready())
    coordinator.receive("c", Done(False), 1)
    assert isinstance(coordinator.receive("b", failed("b", "KeyError", rank=rank), 2)[0], answer)
