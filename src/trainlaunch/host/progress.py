"""Follows this host's tasks: when they stop making progress, and where they spend their time."""

from __future__ import annotations

import logging
import math
from functools import partial
from typing import TYPE_CHECKING, Callable, Sequence

from trainlaunch.cluster.messages import Inspect, Profile, Quiet, Remark, Stacks
from trainlaunch.host.attempt import Attempt
from trainlaunch.host.interface import OutputTimes, Pulse, Trainee
from trainlaunch.model.events import Remarked, StackGroup, StacksTaken, Topic
from trainlaunch.model.outcome import Failure
from trainlaunch.model.profile import WINDOW_SECONDS

if TYPE_CHECKING:
    from trainlaunch.diagnosis.stacks import Inspection

# Before the grace ends, so that no rank has yet been killed on any host.
_LEAD_SECONDS = 0.6
# Ticks come every second, unless the whole host has been paused.
_LONGEST_TICK = 2
# While a complaint repeats itself, the pulse is taken so many times within the shortest limit.
_PULSES = 10
_LONGEST_QUOTE = 400
# A job that is over by then is not sampled at all.
_FIRST_PROFILE_SECONDS = 2


class Silence:
    """Tells the coordinator when the tasks' output, or their progress, stops and resumes."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._settings = attempt, attempt.host.settings
        self._machine, self._schedule = attempt.machine, attempt.schedule
        self._began = self._output = self._progress = self._last_tick = attempt.now
        self._stillness = _Stillness(attempt)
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
        complaint = self._stillness.complaint(tick)
        output = tick.last_news if complaint else tick.last_output
        progress = tick.last_progress if settings.progress_pattern else output
        self._has_progressed |= progress > self._began
        self._output = min(now, max(self._output, output))
        self._progress = min(now, max(self._progress, progress))
        state = Quiet(
            0 < settings.hang_timeout <= now - self._progress,
            self._has_progressed and settings.startup_timeout > 0,
            0 < settings.startup_timeout <= now - self._progress and not self._has_progressed,
            0 < settings.quiet_notice <= now - self._output,
        )
        if state.quiet or state.is_late or state.is_silent:
            state = state.replace(complaint=self._said.complaint or complaint)
        if state != self._said:
            self._said = state
            self._machine.send(state)


class _Stillness:
    """Tells a library that complains while the ranks stand still from a script that goes on."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, settings = attempt, attempt.host.settings
        limits = settings.hang_timeout, settings.startup_timeout, settings.quiet_notice
        self._pause = min(filter(None, limits), default=math.inf) / _PULSES
        #: The first since the script last moved.
        self._pulse: Pulse | None = None
        self._due, self._is_still = 0.0, False

    def complaint(self, tick: OutputTimes) -> str:
        """What is being repeated, if that is no progress."""
        attempt = self._attempt
        if not tick.repeated or attempt.now - tick.last_news < self._pause:
            self._pulse, self._is_still = None, False
        elif attempt.now >= self._due:
            self._due = math.inf
            attempt.machine.take_pulse(attempt.schedule.awaiting(self._taken))
        if not self._is_still:
            return ""
        text = " ".join(attempt.host.mask(tick.repeated).split())
        half = _LONGEST_QUOTE // 2
        return text if len(text) <= _LONGEST_QUOTE else f"{text[:half]} ... {text[-half:]}"

    def _taken(self, pulse: Pulse | None) -> None:
        if not (pulse and self._pulse and pulse.script == self._pulse.script):
            self._pulse = pulse
        self._is_still = pulse != self._pulse
        self._due = self._attempt.now + self._pause


class Profiling:
    """Sends the coordinator a profile for each window, and takes its remarks."""

    def __init__(self, attempt: Attempt, trainees: Callable[[], Sequence[Trainee]]) -> None:
        self._attempt, self._machine, self._trainees = attempt, attempt.machine, trainees
        self._due: float | None = None
        self._is_taking = False

    def check(self) -> None:
        attempt = self._attempt
        self._due = self._due or attempt.now + _FIRST_PROFILE_SECONDS
        if attempt.now < self._due or self._is_taking or not attempt.host.settings.profile:
            return
        # All hosts keep the same pace, however late their ticks come.
        self._due = max(self._due + WINDOW_SECONDS, attempt.now + WINDOW_SECONDS / 2)
        if trainees := self._trainees():
            self._is_taking = True
            self._machine.profile(trainees, attempt.schedule.awaiting(self._taken))

    def hear(self, remark: Remark) -> None:
        attempt = self._attempt
        fields = remark.topic.value, remark.text, remark.speaker
        attempt.record(Remarked, *fields)
        if remark.speaker != attempt.host.name:
            return
        if remark.topic is Topic.SILENCE:
            self._machine.log_silence(remark.text)
        else:
            self._machine.log(logging.INFO, Remarked(0, 0, *fields).line)

    def _taken(self, profile: Profile) -> None:
        self._is_taking = False
        if profile.ranks:
            self._machine.send(profile)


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
            self._keep(found.groups, is_logged=request.may_interrupt)
        self._machine.send(Stacks(found.places, request.after_failure))

    def _keep(self, groups: tuple[StackGroup, ...], *, is_logged: bool) -> None:
        self._attempt.record(StacksTaken, groups)
        if is_logged:
            for group in groups:
                self._machine.log(logging.WARNING, str(group))
