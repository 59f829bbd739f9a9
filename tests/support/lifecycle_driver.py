"""Drives one host's life cycle by hand, for tests of single rules."""

from dataclasses import dataclass

from trainlaunch import Command, Plan
from trainlaunch.cluster import messages as m
from trainlaunch.cluster.messages import Profile
from trainlaunch.diagnosis.stacks import Inspection
from trainlaunch.diagnosis.wording import explain
from trainlaunch.host.attempt import Host
from trainlaunch.host.interface import OutputTimes, Planned
from trainlaunch.host.lifecycle import Lifecycle
from trainlaunch.inject import control
from trainlaunch.model.facts import Process
from trainlaunch.model.plan import Ranks
from trainlaunch.model.settings import Settings

SCRIPT = Command("t.py", ["t.py"])


def under_an_engine(*, here=True, **options):
    engine = Command("engine", ["engine"]) if here else None
    return Plan(ranks=Ranks(SCRIPT, engine, {}, True, "RANK", "SIZE", **options))


class IdleMachine:
    """The base of every simulated Machine. It does nothing, and answers at once through `post`."""

    def __init__(self, host):
        self.lifecycle, self.now, self._due = Lifecycle(host, self), 0, []

    def post(self, happen, *arguments):
        self._due.append((happen, *arguments))

    def step(self, happen, *arguments):
        """Lets that happen, and all that the machine then posts."""
        self.post(happen, *arguments)
        while self._due:
            self.lifecycle.step(self.now, *self._due.pop(0))

    def _nothing(self, *arguments):
        pass

    record = log = log_wait = log_silence = log_slow_exit = _nothing
    invite = authorize_key = configure_ssh = answer = signal = terminate = kill = _nothing

    def has_model(self):
        return True

    def take_stacks(self, request, then):
        self.post(then, Inspection())

    def take_pulse(self, then):
        self.post(then, None)

    def profile(self, trainees, then):
        self.post(then, Profile())

    def examine(self, inquiry, then):
        self.post(then, None)

    def find_write(self, then):
        self.post(then, "")

    def catch_up(self, then):
        self.post(then, None)

    def clean_up(self, then, **details):
        self.post(then, None)


@dataclass
class Answer:
    connection: int
    status: int


@dataclass
class Signal:
    pids: frozenset
    number: int


@dataclass
class Kill:
    child: int


@dataclass
class Finish:
    outcome: object


class Driver(IdleMachine):
    """Lists what the life cycle does. Children count from 1, and each one's id is 100 more."""

    def __init__(self, plan=None, *, is_leader=True, is_started=True, **settings):
        super().__init__(Host("a", Settings(**settings), is_leader=is_leader, is_tied=True))
        self.plan, self.actions = plan or Plan([SCRIPT]), []
        self.examinations_hang = False
        self._children, self._awaits = {}, []
        self.call(self.lifecycle.on_begin)
        if is_started:
            self.hear(m.Start())

    def call(self, happen, *arguments):
        """Returns what has followed, but for the timeline and the questions."""
        self.actions, was_running = [], not self.lifecycle.outcome
        self.step(happen, *arguments)
        if was_running and self.lifecycle.outcome:
            self.actions.append(Finish(self.lifecycle.outcome))
        return self.actions

    def hear(self, message):
        return self.call(self.lifecycle.on_message, message)

    def say(self, connection, message):
        return self.call(self.lifecycle.on_control_message, connection, message)

    def hang_up(self, connection):
        return self.call(self.lifecycle.on_disconnected, connection)

    def service_ready(self, child):
        return self.call(self.lifecycle.on_service_ready, child)

    def wait(self, seconds):
        """Time passes in ticks, as it does on a host that is not paused."""
        actions = []
        for _ in range(int(2 * seconds)):
            self.now += 0.5
            actions += self.call(self.lifecycle.on_tick, OutputTimes())
        return actions

    def rank(self, number, size=2):
        return self.say(number, control.RankRequest({"RANK": str(number), "SIZE": str(size)}, []))

    def exit(self, child, status=0):
        pid = self._children.pop(child)
        actions = self.call(self.lifecycle.on_exited, child, status)
        for then, pids in list(self._awaits):
            if pids == {pid}:
                actions = actions + self.call(then, {})
            pids.discard(pid)
        return actions

    # The machine.

    def send(self, message):
        """A failure's facts become its reason and its status."""
        if isinstance(message, m.Failed):
            failure = explain(message.facts)[0]
            message = failure.reason, failure.exit_code
        self.actions.append(message)

    def log(self, level, text):
        self.actions.append(text)

    def answer(self, connection, status):
        self.actions.append(Answer(connection, status))

    def signal(self, pids, number):
        self.actions.append(Signal(pids, number))

    def kill(self, child):
        self.actions.append(Kill(child))

    def prepare(self, attempt, then):
        self.post(then, Planned(self.plan, m.Ready()))

    def spawn(self, child):
        self._children[child.id] = 100 + child.id
        return 100 + child.id

    def examine(self, inquiry, then):
        if not self.examinations_hang:
            self.post(then, None)

    def survey(self, pythons, signal, then):
        """Every child is a Python that handles the stop."""
        children = self._children.items()
        self.post(then, [Process(p, 0, "python", child=c, handler="t.py:1") for c, p in children])

    def await_exit(self, pids, then):
        if pids:
            self._awaits.append((then, set(pids)))
        else:
            self.post(then, {})
