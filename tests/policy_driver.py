"""Feeds one host's policy by hand, for tests of single rules."""

from trainlaunch import Command, Plan
from trainlaunch.cluster import messages as m
from trainlaunch.diagnosis.stacks import Inspection
from trainlaunch.diagnosis.wording import explain
from trainlaunch.host import actions as do
from trainlaunch.host import events as on
from trainlaunch.host.attempt import Host
from trainlaunch.host.lifecycle import HostPolicy
from trainlaunch.inject import control
from trainlaunch.model.facts import Process
from trainlaunch.model.plan import Ranks
from trainlaunch.model.settings import Settings

SCRIPT = Command("t.py", ["t.py"])


def under_an_engine(*, here=True, **options):
    engine = Command("engine", ["engine"]) if here else None
    return Plan(ranks=Ranks(SCRIPT, engine, {}, True, "RANK", "SIZE", **options))


def _worded(message):
    """A failure's facts become its reason and its status."""
    if not isinstance(message, m.Failed):
        return message
    failure = explain(message.facts)[0]
    return failure.reason, failure.exit_code


class Driver:
    """Children are numbered from 1, and each one's process id is 100 more."""

    def __init__(self, plan=None, *, is_leader=True, is_started=True, **settings):
        self.policy = HostPolicy(Host("a", Settings(**settings), is_leader, is_tied=True))
        self.plan, self.now, self.actions = plan or Plan([SCRIPT]), 0, []
        #: What a survey finds. By default, every child is a Python that handles the stop.
        self.processes = None
        self.examinations_hang = False
        self._children, self._awaits = {}, []
        self.hear(on.Begin())
        if is_started:
            self.hear(m.Start())

    def hear(self, event):
        """Returns what has followed, but for the timeline and the requests."""
        due, self.actions = [event], []
        while due:
            for action in self.policy.handle(due.pop(0), self.now):
                if isinstance(action, do.Request):
                    due += self._answer(action)
                elif isinstance(action, do.Send):
                    self.actions.append(_worded(action.message))
                elif not isinstance(action, do.AddEvent):
                    self.actions.append(action)
        return self.actions

    def wait(self, seconds):
        """Time passes in ticks, as it does on a host that is not paused."""
        actions = []
        for _ in range(int(2 * seconds)):
            self.now += 0.5
            actions += self.hear(on.Tick())
        return [action for action in actions if not isinstance(action, do.LogWait)]

    def say(self, connection, message):
        return self.hear(on.Received(connection, message))

    def rank(self, number, size=2):
        return self.say(number, control.RankRequest({"RANK": str(number), "SIZE": str(size)}, []))

    def exit(self, child, status=0):
        del self._children[child]
        return self.hear(on.Exited(child, status)) + self.gone(100 + child)

    def gone(self, pid):
        actions = []
        for request, pids in list(self._awaits):
            if pids == {pid}:
                actions += self.hear(on.Reply(request, {}))
            pids.discard(pid)
        return actions

    def _answer(self, request):
        query, result = request.query, None
        if isinstance(query, do.Prepare):
            result = do.Planned(self.plan, m.Ready())
        elif isinstance(query, do.Spawn):
            result = self._children[query.child] = 100 + query.child
        elif isinstance(query, do.Examine) and self.examinations_hang:
            return []
        elif isinstance(query, do.Survey):
            usual = [
                Process(p, 0, "python", child=c, handler="t.py:1")
                for c, p in self._children.items()
            ]
            result = usual if self.processes is None else self.processes
        elif isinstance(query, do.TakeStacks):
            result = Inspection()
        elif isinstance(query, do.AwaitExit) and query.pids:
            self._awaits.append((request.id, set(query.pids)))
            return []
        elif isinstance(query, do.AwaitExit):
            result = {}
        return [on.Reply(request.id, result)]
