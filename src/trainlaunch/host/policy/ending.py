"""After the verdict: ends the attempt's children.

No script gets a SIGTERM now, because a checkpoint cut off half way could replace a good one.
"""

from __future__ import annotations

import logging

from trainlaunch.diagnosis.tracebacks import format_chain
from trainlaunch.host.policy.actions import Answer, Kill, Role, Terminate
from trainlaunch.host.policy.agenda import Agenda
from trainlaunch.host.policy.attempt import Attempt, Child
from trainlaunch.host.policy.pythons import Python, Pythons

#: For a ``sys.excepthook`` that sends the error somewhere.
EXCEPTHOOK_SECONDS = 10
#: For a service's shutdown, for exit handlers, and for a killed process to be gone.
EXIT_SECONDS = 1


class Ending:
    def __init__(self, attempt: Attempt, pythons: Pythons, agenda: Agenda) -> None:
        self._pythons, self._agenda = pythons, agenda
        self._began = self._last_kill = agenda.now
        self._children = list(reversed(attempt.children.values()))
        self._spared = list(self._children)
        self._shown: set[Python] = set()
        for child in self._children:
            if child.has_returned:
                agenda.do(Answer(child.connection or 0, 0))
            elif (
                child.role is Role.SERVICE
                and child.exit_status is None
                and not pythons.failing(child)
            ):
                child.was_killed = True
                agenda.do(Terminate(child.id))

    def is_over(self) -> bool:
        """Kills the children whose time is up."""
        now, deadlines = self._agenda.now, []
        for child in list(self._spared):
            if (deadline := self._deadline(child)) > now:
                deadlines.append(deadline)
                continue
            self._spared.remove(child)
            if child.exit_status is None:
                child.was_killed, self._last_kill = True, now
                self._agenda.do(Kill(child.id))
        # A process that is stuck in a device driver cannot be killed, and must not hold the job.
        is_alive = any(child.exit_status is None for child in self._children)
        if is_alive and now < self._last_kill + EXIT_SECONDS:
            deadlines.append(self._last_kill + EXIT_SECONDS)
        if deadlines:
            self._agenda.after(max(min(deadlines) - now, 0.01), "ending", lambda: None)
        return not deadlines

    def _deadline(self, child: Child) -> float:
        if child.exit_status is None and (child.has_returned or child.was_killed):
            return self._began + EXIT_SECONDS
        return max(map(self._time_to_report, self._pythons.failing(child)), default=0)

    def _time_to_report(self, python: Python) -> float:
        """When a Python that has raised has had its chance to say so."""
        assert python.raised and python.finished
        if python.is_exiting and python.finished.waits_for_peers:
            return 0
        if python.printed_at is not None or not python.finished.is_uncaught:
            return max(self._began, python.printed_at or 0) + EXIT_SECONDS
        if self._agenda.now < self._began + EXIT_SECONDS:
            return self._began + EXIT_SECONDS
        if python not in self._shown:
            self._shown.add(python)
            self._agenda.log(
                logging.WARNING,
                f"sys.excepthook has not returned in {python.child.command.name}, and gets "
                f"{EXCEPTHOOK_SECONDS} s. The exception was:\n{format_chain(python.raised.chain)}",
            )
        return self._began + EXCEPTHOOK_SECONDS
