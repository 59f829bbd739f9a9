"""After a failure: the wait for the saves that are under way, before anything is killed. Pure."""

from __future__ import annotations

import logging

from trainlaunch.cluster.messages import Writing
from trainlaunch.host.attempt import Attempt

#: A host that has not found a write by now has none.
LOOK_SECONDS = 1


class Writes:
    """Tells the coordinator whether this host is writing, and then when it has finished."""

    def __init__(self, attempt: Attempt) -> None:
        self._machine, self._schedule = attempt.machine, attempt.schedule
        self._grace = attempt.host.settings.write_grace
        self._has_begun = False
        self.are_over = not self._grace

    def finish(self) -> None:
        if not (self._has_begun or self.are_over):
            self._has_begun = True
            self._machine.find_write(self._schedule.awaiting_within(LOOK_SECONDS, self._found))

    def _found(self, path: str | None) -> None:
        if not path:
            self._end(True)
            return
        self._machine.send(Writing(True))
        text = f"The job has failed. The save of {path} may finish first, for {self._grace:g} s"
        self._machine.log(logging.INFO, f"{text} (write_grace)")
        self._machine.await_write(path, self._schedule.awaiting_within(self._grace, self._end))

    def _end(self, is_in_time: bool | None) -> None:
        if not is_in_time:
            self._machine.log(logging.WARNING, "The save has outlasted write_grace, and is cut off")
        self.are_over = True
        self._machine.send(Writing(False))
