"""Notices when this host's tasks stop making progress, and finds out where they are."""

from __future__ import annotations

import logging
from functools import partial

from trainlaunch.cluster.messages import Inspect, Quiet, Stacks
from trainlaunch.diagnosis.stacks import Inspection
from trainlaunch.host.actions import LogSilence, Reactor, TakeStacks, TellOuterJob
from trainlaunch.host.attempt import Attempt, Host
from trainlaunch.host.events import Tick
from trainlaunch.host.pythons import Pythons
from trainlaunch.inject.control import Alive
from trainlaunch.model.events import StackGroup, StacksTaken
from trainlaunch.model.outcome import Failure

# Before the grace ends, so that no rank has yet been killed on any host.
_LEAD_SECONDS = 0.6
# Ticks come several times a second, unless the whole host has been paused.
_LONGEST_TICK = 2


class Silence:
    """Tells the coordinator when the tasks' output, or their progress, stops and resumes."""

    def __init__(self, host: Host, reactor: Reactor) -> None:
        self._settings, self._reactor = host.settings, reactor
        self._is_nested = host.is_nested
        self._began = self._output = self._progress = self._last_tick = self._noticed = reactor.now
        self._has_progressed = False
        self._said = Quiet(False, has_progressed=False)

    def start_over(self) -> None:
        """The script has not started yet, so nothing so far has been its doing."""
        self._began = self._output = self._progress = self._reactor.now
        self._has_progressed = False

    def hear(self, news: Alive) -> None:
        self._output = self._reactor.now
        if news.has_progressed:
            self._progress, self._has_progressed = self._reactor.now, True

    def check(self, tick: Tick, *, script_is_running: bool) -> None:
        now, settings = self._reactor.now, self._settings
        excused = now - self._last_tick
        if excused > _LONGEST_TICK or tick.is_blocked:
            # The script cannot have printed meanwhile.
            self._output += excused
            self._progress += excused
        self._last_tick = now
        progress = tick.last_progress if settings.progress_pattern else tick.last_output
        self._has_progressed |= progress > self._began
        hides_lines = settings.log_ranks or settings.progress_bar_interval
        is_news = tick.last_output > self._output or progress > self._progress
        if self._is_nested and is_news and (hides_lines or settings.progress_pattern):
            self._reactor.do(TellOuterJob(Alive(progress > self._progress)))
        self._output = min(now, max(self._output, tick.last_output))
        self._progress = min(now, max(self._progress, progress))
        is_due = 0 < settings.quiet_notice <= now - max(self._output, self._noticed)
        if is_due and script_is_running:
            self._noticed = now
            self._reactor.do(LogSilence(now - self._output))
        state = Quiet(
            0 < settings.hang_timeout <= now - self._progress,
            self._has_progressed and settings.startup_timeout > 0,
            0 < settings.startup_timeout <= now - self._progress and not self._has_progressed,
        )
        if state != self._said:
            self._said = state
            self._reactor.send(state)


class Inspecting:
    """Takes this host's stacks, and decides whether they belong in the log."""

    def __init__(self, attempt: Attempt, pythons: Pythons, reactor: Reactor) -> None:
        self._attempt, self._pythons, self._reactor = attempt, pythons, reactor
        self._unlogged: tuple[StackGroup, ...] = ()

    def inspect(self, request: Inspect) -> None:
        pythons = self._pythons.watched(with_failed=not request.after_failure)
        query = TakeStacks(pythons, request.is_urgent, request.may_interrupt)
        self._reactor.ask(query, partial(self._taken, request))

    def before_grace_ends(self) -> None:
        host, request = self._attempt.host, Inspect(after_failure=True, is_urgent=True)
        seconds = max(0, host.settings.stop_grace + host.extra_grace - _LEAD_SECONDS)
        self._reactor.after(seconds, "last stacks", partial(self.inspect, request))

    def conclude(self, cause: Failure | None) -> None:
        if cause and self._unlogged:
            self._keep(self._unlogged, is_logged=cause.has_places)

    def _taken(self, request: Inspect, found: Inspection) -> None:
        if request.after_failure:
            self._unlogged = found.groups or self._unlogged
        else:
            self._keep(found.groups, is_logged=True)
        self._reactor.send(Stacks(found.places, request.after_failure))

    def _keep(self, groups: tuple[StackGroup, ...], *, is_logged: bool) -> None:
        self._attempt.record(StacksTaken, groups)
        if is_logged:
            for group in groups:
                self._reactor.log(logging.WARNING, str(group))
