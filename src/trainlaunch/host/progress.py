"""Notices when this host's tasks stop making progress, and finds out where they are."""

from __future__ import annotations

import logging
from functools import partial
from typing import TYPE_CHECKING

from trainlaunch.cluster.messages import Inspect, Quiet, Stacks
from trainlaunch.host.attempt import Attempt
from trainlaunch.host.interface import SCRIPTS, OutputTimes
from trainlaunch.model.events import StackGroup, StacksTaken
from trainlaunch.model.outcome import Failure

if TYPE_CHECKING:
    from trainlaunch.diagnosis.stacks import Inspection

# Before the grace ends, so that no rank has yet been killed on any host.
_LEAD_SECONDS = 0.6
# Ticks come several times a second, unless the whole host has been paused.
_LONGEST_TICK = 2


class Silence:
    """Tells the coordinator when the tasks' output, or their progress, stops and resumes."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._settings = attempt, attempt.host.settings
        self._machine, self._schedule = attempt.machine, attempt.schedule
        self._began = self._output = self._progress = self._last_tick = self._noticed = attempt.now
        self._has_progressed = False
        self._said = Quiet(False, has_progressed=False)

    def start_over(self) -> None:
        """Forgets the silence so far, because the script has not started yet."""
        self._began = self._output = self._progress = self._schedule.now
        self._has_progressed = False

    def check(self, tick: OutputTimes) -> None:
        now, settings = self._schedule.now, self._settings
        excused = now - self._last_tick
        if excused > _LONGEST_TICK or tick.is_blocked:
            # The script cannot have printed meanwhile.
            self._output += excused
            self._progress += excused
        self._last_tick = now
        progress = tick.last_progress if settings.progress_pattern else tick.last_output
        self._has_progressed |= progress > self._began
        self._output = min(now, max(self._output, tick.last_output))
        self._progress = min(now, max(self._progress, progress))
        is_due = 0 < settings.quiet_notice <= now - max(self._output, self._noticed)
        if is_due and self._attempt.running(*SCRIPTS):
            self._noticed = now
            self._machine.log_silence(now - self._output)
        state = Quiet(
            0 < settings.hang_timeout <= now - self._progress,
            self._has_progressed and settings.startup_timeout > 0,
            0 < settings.startup_timeout <= now - self._progress and not self._has_progressed,
        )
        if state != self._said:
            self._said = state
            self._machine.send(state)


class Inspecting:
    """Takes this host's stacks, and decides whether they belong in the log."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._machine, self._schedule = attempt.machine, attempt.schedule
        self._unlogged: tuple[StackGroup, ...] = ()

    def inspect(self, request: Inspect) -> None:
        self._machine.take_stacks(request, self._schedule.awaiting(partial(self._taken, request)))

    def before_grace_ends(self) -> None:
        request = Inspect(after_failure=True, is_urgent=True)
        seconds = max(0, self._attempt.grace - _LEAD_SECONDS)
        self._schedule.after(seconds, "last stacks", partial(self.inspect, request))

    def conclude(self, cause: Failure | None) -> None:
        if cause and self._unlogged:
            self._keep(self._unlogged, is_logged=cause.has_places)

    def _taken(self, request: Inspect, found: Inspection) -> None:
        if request.after_failure:
            self._unlogged = found.groups or self._unlogged
        else:
            self._keep(found.groups, is_logged=True)
        self._machine.send(Stacks(found.places, request.after_failure))

    def _keep(self, groups: tuple[StackGroup, ...], *, is_logged: bool) -> None:
        self._attempt.record(StacksTaken, groups)
        if is_logged:
            for group in groups:
                self._machine.log(logging.WARNING, str(group))
