"""A training module's function, and the launches that it asks for. Pure.

A *launch* is one call such as ``entry_point.run``. The launcher runs its plan, with a Lifecycle of
its own, so that the function can be told the result and may go on. The function's launches stop
when the job does, and end with its attempt. ``job/launch_requests.py`` carries the requests.
"""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from trainlaunch.host.attempt import Attempt, Child
from trainlaunch.host.interface import Purpose
from trainlaunch.inject.control import LaunchRequested, ModuleReturned
from trainlaunch.model.outcome import Doubt, Failure, Outcome
from trainlaunch.model.record import from_json

if TYPE_CHECKING:
    from trainlaunch.host.lifecycle import Lifecycle


class Launches:
    """The launches of one attempt. A job with no training module has none."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        #: By the connection of the process that has asked.
        self._running: dict[int, Lifecycle] = {}
        self._last_outcome: Outcome | None = None
        self._has_returned = self._is_over = False

    def running(self) -> list[Lifecycle]:
        """Those that have not finished. It notes the outcomes of the others."""
        for connection, launch in list(self._running.items()):
            if launch.outcome:
                self._last_outcome, cause = launch.outcome, launch.outcome.cause
                del self._running[connection]
                if cause and self._has_returned and not (self._is_over or launch.stop_signal):
                    text = f"A script that the function left running has failed: {cause.reason}"
                    self._attempt.machine.log(logging.WARNING, text)
        return list(self._running.values())

    @property
    def are_starting(self) -> bool:
        return any(launch.is_before_script for launch in self.running())

    def waiting_module(self) -> Child | None:
        """The function's process, if it only waits: for a launch, or for the other hosts."""
        tasks = self._attempt.running(Purpose.TASK)
        is_waiting = self.running() or (self._last_outcome and self._only_runs_the_script)
        return tasks[0] if tasks and is_waiting else None

    def open(self, connection: int, request: LaunchRequested, stop_signal: int | None) -> None:
        if launch := self._attempt.machine.open_launch(connection, request):
            self._running[connection] = launch
            launch.step(self._attempt.now, launch.on_begin)
            if stop_signal:
                self.stop_one(connection, stop_signal)

    def stop_one(self, connection: int, signal: int) -> None:
        if launch := self._running.get(connection):
            launch.step(self._attempt.now, launch.on_stop, signal)

    def stop_all(self, signal: int) -> None:
        for connection in list(self._running):
            self.stop_one(connection, signal)

    def caller_gone(self, connection: int) -> None:
        """Ends a launch that nobody waits for any more, unless it may be saving."""
        launch = self._running.get(connection)
        if launch and not (launch.has_concluded or launch.stop_signal):
            summary = "the process that had started the script has ended before it"
            failure = Failure(self._attempt.host.name, summary, doubt=Doubt.ABANDONED)
            launch.step(self._attempt.now, launch.on_failure, failure)

    def end_all(self, cause: Failure | None) -> None:
        launches, self._is_over = self.running(), True
        if launches and not cause:
            text = "The function has returned, so a script that it left running is killed"
            self._attempt.machine.log(logging.WARNING, text)
        cause = cause or Failure(self._attempt.host.name, "the job has ended before the script")
        for launch in launches:
            launch.step(self._attempt.now, launch.conclude, Outcome(cause))

    def module_returned(
        self, connection: int, message: ModuleReturned, *, is_active: bool
    ) -> Child | None:
        """Turns the function's process into a service: it may hold a server for other hosts."""
        attempt = self._attempt
        tasks = [child for child in attempt.running(Purpose.TASK) if child.pid == message.pid]
        if not (tasks and is_active):
            attempt.machine.answer(connection, 0)
            return None
        module = tasks[0]
        module.purpose, module.connection = Purpose.SERVICE, connection
        module.command = module.command.replace(may_finish=True)
        self.running()
        self._has_returned = True
        if message.failure:
            attempt.fail(from_json(Failure, message.failure))
        elif self._only_runs_the_script and self._last_outcome and self._last_outcome.cause:
            attempt.fail(self._last_outcome.cause)
        if attempt.host.is_tied:
            stays = "What it left running stays until every host is done"
            attempt.machine.log(logging.INFO, f"{module.command.name} has ended. {stays}")
        return module

    @property
    def _only_runs_the_script(self) -> bool:
        module = self._attempt.host.training_module
        return bool(module and module.only_runs_the_script)
