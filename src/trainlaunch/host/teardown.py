"""After the verdict: ends the attempt's children.

No script gets a SIGTERM now, because a checkpoint cut off half way could replace a good one.
"""

from __future__ import annotations

import logging

from trainlaunch.diagnosis.tracebacks import format_chain
from trainlaunch.host.attempt import Attempt, Child
from trainlaunch.host.interface import Purpose
from trainlaunch.host.pythons import EXCEPTHOOK_SECONDS, Python, Pythons

#: For a service's shutdown, for exit handlers, and for a killed process to be gone.
EXIT_SECONDS = 1


class Teardown:
    """Kills each child, once any Python in it that has raised has had time to say so."""

    def __init__(self, attempt: Attempt, pythons: Pythons) -> None:
        self._attempt, self._pythons = attempt, pythons
        self._machine, self._schedule = attempt.machine, attempt.schedule
        self._began = self._last_kill = 0.0
        self._children: list[Child] = []
        self._spared: list[Child] = []
        self._shown: set[Python] = set()

    def begin(self) -> None:
        """Asks the services to end."""
        self._began = self._last_kill = self._schedule.now
        self._children = list(reversed(self._attempt.children.values()))
        self._spared = list(self._children)
        for child in self._children:
            if child.has_returned:
                self._machine.answer(child.connection or 0, 0)
            elif (
                child.purpose is Purpose.SERVICE
                and child.exit_status is None
                and not self._pythons.failing(child)
            ):
                child.was_killed = True
                self._machine.terminate(child.id)

    def is_over(self) -> bool:
        """Kills the children whose time is up, and says whether none is left to wait for."""
        now, deadlines = self._schedule.now, []
        for child in list(self._spared):
            if (deadline := self._deadline(child)) > now:
                deadlines.append(deadline)
                continue
            self._spared.remove(child)
            if child.exit_status is None:
                child.was_killed, self._last_kill = True, now
                self._machine.kill(child.id)
        # A process that is stuck in a device driver cannot be killed, and must not hold the job.
        is_alive = any(child.exit_status is None for child in self._children)
        if is_alive and now < self._last_kill + EXIT_SECONDS:
            deadlines.append(self._last_kill + EXIT_SECONDS)
        if deadlines:
            self._schedule.after(max(min(deadlines) - now, 0.01), "ending", lambda: None)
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
        if self._schedule.now < self._began + EXIT_SECONDS:
            return self._began + EXIT_SECONDS
        if python not in self._shown:
            self._shown.add(python)
            self._machine.log(
                logging.WARNING,
                f"sys.excepthook has not returned in {python.child.command.name}, and gets "
                f"{EXCEPTHOOK_SECONDS} s. The exception was:\n{format_chain(python.ended.errors)}",
            )
        return self._began + EXCEPTHOOK_SECONDS
