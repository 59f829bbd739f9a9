"""After the verdict: ends the attempt's children.

No script gets a SIGTERM now, because a checkpoint cut off half way could replace a good one.
"""

from __future__ import annotations

import logging

from trainlaunch.diagnosis.tracebacks import format_chain
from trainlaunch.host.actions import Answer, Kill, Purpose, Reactor, Terminate
from trainlaunch.host.attempt import Attempt, Child
from trainlaunch.host.pythons import EXCEPTHOOK_SECONDS, Python, Pythons

#: For a service's shutdown, for exit handlers, and for a killed process to be gone.
EXIT_SECONDS = 1


class Teardown:
    """Kills each child, once any Python in it that has raised has had time to say so."""

    def __init__(self, attempt: Attempt, pythons: Pythons, reactor: Reactor) -> None:
        self._pythons, self._reactor = pythons, reactor
        self._began = self._last_kill = reactor.now
        self._children = list(reversed(attempt.children.values()))
        self._spared = list(self._children)
        self._shown: set[Python] = set()
        for child in self._children:
            if child.has_returned:
                reactor.do(Answer(child.connection or 0, 0))
            elif (
                child.purpose is Purpose.SERVICE
                and child.exit_status is None
                and not pythons.failing(child)
            ):
                child.was_killed = True
                reactor.do(Terminate(child.id))

    def is_over(self) -> bool:
        """Kills the children whose time is up."""
        now, deadlines = self._reactor.now, []
        for child in list(self._spared):
            if (deadline := self._deadline(child)) > now:
                deadlines.append(deadline)
                continue
            self._spared.remove(child)
            if child.exit_status is None:
                child.was_killed, self._last_kill = True, now
                self._reactor.do(Kill(child.id))
        # A process that is stuck in a device driver cannot be killed, and must not hold the job.
        is_alive = any(child.exit_status is None for child in self._children)
        if is_alive and now < self._last_kill + EXIT_SECONDS:
            deadlines.append(self._last_kill + EXIT_SECONDS)
        if deadlines:
            self._reactor.after(max(min(deadlines) - now, 0.01), "ending", lambda: None)
        return not deadlines

    def _deadline(self, child: Child) -> float:
        if child.exit_status is None and (child.has_returned or child.was_killed):
            return self._began + EXIT_SECONDS
        return max(map(self._time_to_report, self._pythons.failing(child)), default=0)

    def _time_to_report(self, python: Python) -> float:
        """When a Python that has raised has had its chance to say so."""
        assert python.ended and python.finished
        if python.is_exiting and python.waits_for_peers:
            return 0
        if python.printed_at is not None or not python.finished.awaits_excepthook:
            return max(self._began, python.printed_at or 0) + EXIT_SECONDS
        if self._reactor.now < self._began + EXIT_SECONDS:
            return self._began + EXIT_SECONDS
        if python not in self._shown:
            self._shown.add(python)
            self._reactor.log(
                logging.WARNING,
                f"sys.excepthook has not returned in {python.child.command.name}, and gets "
                f"{EXCEPTHOOK_SECONDS} s. The exception was:\n{format_chain(python.ended.errors)}",
            )
        return self._began + EXCEPTHOOK_SECONDS
