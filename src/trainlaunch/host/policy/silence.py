"""Notices when this host's tasks stop printing."""

from __future__ import annotations

from trainlaunch.cluster.messages import Quiet
from trainlaunch.host.policy.actions import LogSilence
from trainlaunch.host.policy.agenda import Agenda
from trainlaunch.model.settings import Settings

# Ticks come several times a second, unless the whole host has been paused.
_LONGEST_TICK = 2


class Silence:
    def __init__(self, settings: Settings, agenda: Agenda) -> None:
        self._settings, self._agenda = settings, agenda
        self._since = self._noticed = self._last_tick = agenda.now
        self._is_quiet = False

    def check(self, last_output: float, *, script_is_running: bool) -> None:
        now, settings = self._agenda.now, self._settings
        if now - self._last_tick > _LONGEST_TICK:
            # The script cannot have printed meanwhile.
            self._since += now - self._last_tick
        self._last_tick = now
        self._since = min(now, max(self._since, last_output))
        is_due = 0 < settings.quiet_notice <= now - max(self._since, self._noticed)
        if is_due and script_is_running:
            self._noticed = now
            self._agenda.do(LogSilence(now - self._since))
        is_quiet = 0 < settings.hang_timeout <= now - self._since
        if is_quiet != self._is_quiet:
            self._is_quiet = is_quiet
            self._agenda.send(Quiet(is_quiet))
