"""Takes this host's stacks, and decides whether they belong in the log."""

from __future__ import annotations

import logging
from functools import partial

from trainlaunch.cluster.messages import Inspect, Stacks
from trainlaunch.diagnosis.places import has_places
from trainlaunch.diagnosis.stacks import Inspection
from trainlaunch.host.policy.actions import TakeStacks
from trainlaunch.host.policy.agenda import Agenda
from trainlaunch.host.policy.attempt import Attempt
from trainlaunch.host.policy.pythons import Pythons
from trainlaunch.model.events import StackGroup, StacksTaken
from trainlaunch.model.outcome import Failure

# Before the grace ends, so that no rank has yet been killed on any host.
_LEAD_SECONDS = 0.6


class Inspecting:
    def __init__(self, attempt: Attempt, pythons: Pythons, agenda: Agenda) -> None:
        self._attempt, self._pythons, self._agenda = attempt, pythons, agenda
        self._unlogged: tuple[StackGroup, ...] = ()

    def inspect(self, request: Inspect) -> None:
        pythons = self._pythons.watched(with_failed=not request.after_failure)
        self._agenda.ask(TakeStacks(pythons, request.is_urgent), partial(self._taken, request))

    def before_grace_ends(self) -> None:
        host, request = self._attempt.host, Inspect(after_failure=True, is_urgent=True)
        seconds = max(0, host.settings.stop_grace + host.extra_grace - _LEAD_SECONDS)
        self._agenda.after(seconds, "last stacks", partial(self.inspect, request))

    def conclude(self, cause: Failure | None) -> None:
        if cause and self._unlogged:
            self._keep(self._unlogged, is_logged=has_places(cause))

    def _taken(self, request: Inspect, found: Inspection) -> None:
        if request.after_failure:
            self._unlogged = found.groups or self._unlogged
        else:
            self._keep(found.groups, is_logged=True)
        self._agenda.send(Stacks(found.places, request.after_failure))

    def _keep(self, groups: tuple[StackGroup, ...], *, is_logged: bool) -> None:
        self._attempt.record(StacksTaken, groups)
        for group in groups if is_logged else ():
            self._agenda.log(logging.WARNING, str(group))
