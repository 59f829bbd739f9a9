"""Notices when this host's tasks stop printing, or stop making progress."""

from __future__ import annotations

from trainlaunch.cluster.messages import Quiet
from trainlaunch.host.policy.actions import LogSilence, TellOuterJob
from trainlaunch.host.policy.agenda import Agenda
from trainlaunch.host.policy.attempt import Host
from trainlaunch.host.policy.events import Tick
from trainlaunch.standalone.control import Alive

# Ticks come several times a second, unless the whole host has been paused.
_LONGEST_TICK = 2


class Silence:
    def __init__(self, host: Host, agenda: Agenda) -> None:
        self._settings, self._agenda = host.settings, agenda
        self._is_nested = host.is_nested
        self._began = self._output = self._progress = self._last_tick = self._noticed = agenda.now
        self._has_progressed = False
        self._said = Quiet(False, has_progressed=False)

    def start_over(self) -> None:
        """The script has not started yet, so nothing so far has been its doing."""
        self._began = self._output = self._progress = self._agenda.now
        self._has_progressed = False

    def hear(self, news: Alive) -> None:
        self._output = self._agenda.now
        if news.has_progressed:
            self._progress, self._has_progressed = self._agenda.now, True

    def check(self, tick: Tick, *, script_is_running: bool) -> None:
        now, settings = self._agenda.now, self._settings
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
            self._agenda.do(TellOuterJob(Alive(progress > self._progress)))
        self._output = min(now, max(self._output, tick.last_output))
        self._progress = min(now, max(self._progress, progress))
        is_due = 0 < settings.quiet_notice <= now - max(self._output, self._noticed)
        if is_due and script_is_running:
            self._noticed = now
            self._agenda.do(LogSilence(now - self._output))
        state = Quiet(
            0 < settings.hang_timeout <= now - self._progress,
            self._has_progressed and settings.startup_timeout > 0,
            0 < settings.startup_timeout <= now - self._progress and not self._has_progressed,
        )
        if state != self._said:
            self._said = state
            self._agenda.send(state)
