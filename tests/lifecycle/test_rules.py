"""Single rules of a host's life cycle, and the loop around it."""

import pickle
import queue
from functools import partial

import pytest

from lifecycle_driver import (
    SCRIPT,
    Answer,
    Driver,
    Finish,
    IdleMachine,
    Kill,
    Signal,
    under_an_engine,
)
from trainlaunch import Command, Failure, Outcome, Plan
from trainlaunch.cluster import messages as m
from trainlaunch.host.attempt import EXAMINE_SECONDS, Host
from trainlaunch.host.interface import OutputTimes
from trainlaunch.host.lifecycle import Phase
from trainlaunch.host.loop import Loop
from trainlaunch.inject import control
from trainlaunch.model.settings import Settings

pytestmark = pytest.mark.quick


def with_ranks(count, **options):
    """The engine is child 1, and rank n is child n + 2."""
    host = Driver(under_an_engine(**options), stop_grace=20)
    for rank in range(count):
        host.rank(rank)
    return host


def test_the_engine_learns_of_no_exit_during_a_stop():
    host = with_ranks(2)
    assert Answer(0, 0) in host.exit(2)
    assert Signal(frozenset([103]), 15) in host.hear(m.Stop(15))
    assert host.exit(1, 1) == host.hang_up(1) == []
    assert host.exit(3) == [m.Saved(1), m.Done(True, 2, 2)]


def test_ranks_that_never_started_are_no_success():
    assert with_ranks(0).exit(1) == [
        ("a: engine exited with status 0 without starting this host's ranks", 1)
    ]
    stopped = ("a: stopped by SIGTERM before the script had started", 143)
    assert stopped in with_ranks(0).hear(m.Stop(15))


def test_a_stop_before_a_failed_rank_is_restarted_does_not_count_that_rank():
    host = with_ranks(1, restarts=True)
    assert Answer(0, 3) in host.exit(2, 3)
    assert host.hear(m.Stop(15))[-1] == m.Done(True, 0, 2)


def test_the_end_of_the_grace_kills_and_blames_once():
    host = with_ranks(1)
    host.hear(m.Stop(15))
    assert host.wait(19.5) == [m.Stacks((), after_failure=True)]
    actions = host.wait(1)
    assert Kill(2) in actions
    assert actions[-2:] == [
        ("a rank 0: t.py was killed 20 s after the stop (stop_grace)", 137),
        m.Done(True, 1, 2),
    ]
    assert host.exit(2, -9) == []


def test_a_follower_is_not_done_before_the_leaders_engine_is():
    host = Driver(under_an_engine(here=False), is_leader=False)
    host.rank(1)
    assert m.Done(False) not in host.exit(1)
    assert host.hear(m.LeaderDone()) == [m.Done(False)]


def test_an_engine_that_reports_success_while_a_rank_runs_is_not_believed():
    host = Driver(under_an_engine(here=False), is_leader=False)
    host.rank(1)
    (report,) = host.hear(m.LeaderDone())
    assert "before this host's ranks had ended" in report[0]


def test_without_a_leader_a_host_still_lets_its_script_save():
    host, lost = Driver(is_leader=False), Failure("b", "lost")
    host.hear(m.Stop(15))
    assert host.hear(m.LinkLost(lost)) == host.wait(60) == []
    assert host.exit(1)[-1] == Finish(Outcome(lost, stopped=True))


def test_a_verdict_overtakes_a_restart():
    host, cause = Driver(max_restarts=1), Failure("b", "KeyError")
    assert host.hear(m.Restart(1, cause)) == [Kill(1)]
    host.hear(m.Verdict(False, cause, False))
    assert host.lifecycle.phase is Phase.ENDING
    assert host.exit(1, -9) == [Finish(Outcome(cause))]


def test_a_process_that_cannot_be_killed_does_not_hold_the_job():
    host, cause = Driver(), Failure("b", "KeyError")
    host.hear(m.Verdict(False, cause, False))
    assert host.wait(2) == [Finish(Outcome(cause))]


def test_what_has_no_rule_is_an_error():
    with pytest.raises(TypeError, match="no rule for Ready"):
        Driver().hear(m.Ready())
    host = Driver()
    host.say(7, control.PythonStarted([{"pid": 101, "parent": 1, "name": "python"}], "1@a"))
    with pytest.raises(TypeError, match="no rule for PythonState"):
        host.say(7, control.PythonState([]))


def test_the_loop_keeps_the_life_cycles_deadlines_on_the_clock_that_it_is_given():
    class World(Driver):
        """The script ignores the stop, and the host is its own coordinator."""

        launches, killed_at, tick_seconds = (), None, 0.5

        def __init__(self):
            IdleMachine.__init__(self, Host("a", Settings()))
            self.plan, self.actions, self._children, self._awaits = Plan([SCRIPT]), [], {}, []
            self.examinations_hang = False

        def get(self, timeout):
            if self._due:
                return partial(self.lifecycle.step, loop.now(), *self._due.pop(0))
            self.now += timeout
            raise queue.Empty

        def tick(self):
            return OutputTimes()

        def send(self, message):
            if isinstance(message, m.Ready):
                self.post(self.lifecycle.on_message, m.Start())
                self.post(self.lifecycle.on_stop, 15)
            elif isinstance(message, m.Failed):
                verdict = m.Verdict(False, Failure("a", "overdue"), True)
                self.post(self.lifecycle.on_message, verdict)

        def kill(self, child):
            self.killed_at = self.killed_at or self.now

    world = World()
    loop = Loop(lambda: world.now)
    loop.calls = world
    outcome = loop.run(world)
    assert (outcome.cause.summary, world.killed_at) == ("overdue", pytest.approx(110))


@pytest.mark.parametrize("works_on", [False, True])
def test_an_engine_that_outlasts_its_ranks_has_a_deadline(works_on):
    host = with_ranks(1, engine_works_on=works_on)
    host.exit(2)
    assert host.hear(m.AllRanksEndedWell()) == host.wait(29) == []
    assert (m.Done(False) in host.wait(2)) != works_on


def test_after_an_engines_restart_only_the_last_attempts_cause_counts():
    host = with_ranks(1, restarts=True)
    host.exit(2, 1)
    assert host.rank(0)[0].first.reason == "a rank 0: t.py exited with status 1"
    host.exit(3, -6)
    assert host.exit(1, 1) == [("a rank 0: t.py was killed by SIGABRT", 134)]


def test_a_followers_service_waits_for_the_leaders_however_long_that_installs():
    node = Command("node", ["node"], ready_text="up", leader_first=True)
    follower = Driver(Plan(services=[node]), is_leader=False, is_started=False, join_timeout=5)
    assert follower.wait(60) == []
    # It has not been started, so this is about no child.
    assert follower.service_ready(1) == follower.hear(m.LeaderReady()) == []
    assert follower.service_ready(1) == [m.Ready()]
    leader = Driver(Plan([SCRIPT], [node]), is_started=False)
    assert leader.service_ready(1) == [m.Ready(is_awaited=True)]


def test_an_examination_that_hangs_only_makes_the_reason_plainer_and_holds_no_stop_up():
    host = Driver(Plan([SCRIPT, SCRIPT]))
    host.examinations_hang = True
    host.say(7, control.PythonStarted([{"pid": 101, "parent": 1, "name": "python"}], "1@a"))
    assert host.say(7, control.PythonFinished(1, [("KeyError: 'x'", [("t.py", 2, "f")])])) == []
    assert Signal(frozenset([102]), 15) in host.hear(m.Stop(15))
    assert ("a: KeyError: 'x'\n  t.py:2 in f", 1) in host.wait(EXAMINE_SECONDS)


def test_any_number_of_failing_helpers_takes_bounded_memory_and_asks_for_no_stacks():
    host, root = Driver(), {"pid": 101, "parent": 1, "name": "python"}
    for pid in range(1000, 3000):
        helper = {"pid": pid, "parent": 101, "name": "python", "argv": ("python", "-c", "")}
        actions = host.say(pid, control.PythonStarted([helper, root], "1@a", is_from_start=False))
        actions += host.say(pid, control.PythonFinished(1, [(f"KeyError: {pid}", [])]))
        assert actions + host.hang_up(pid) == []
        if pid == 1200:
            size = len(pickle.dumps(host.lifecycle._attempt.children))
    assert len(pickle.dumps(host.lifecycle._attempt.children)) < 1.1 * size
    assert len(host.lifecycle._pythons._crashes) <= 101
