"""An attempt's way to being ready: its checkpoints, its steps, its services and its SSH key."""

from __future__ import annotations

import logging
from functools import partial

from trainlaunch.cluster.messages import Invitation, KeyOffered, Ready
from trainlaunch.host.attempt import Attempt, Child
from trainlaunch.host.interface import Planned, Purpose
from trainlaunch.model.events import ActivityBegan
from trainlaunch.model.outcome import Failure, Kind
from trainlaunch.model.plan import Command, Step

_ACTIVITIES = {"fetch": "fetch", "requirements": "install", "package": "install"}


class Starting:
    """Runs the steps, starts the services one by one, and then says that the host is ready."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._machine, self._schedule = attempt.machine, attempt.schedule
        self.is_ready = False
        self._is_cancelled = self._is_sharing = False
        self._activity = "wait"
        self._ready: Ready | None = None
        self._leader_key = self._token = ""
        self._waits_for_leader = not attempt.host.is_leader
        self._services: list[Command] = []
        #: The service that must say that it is ready before the next one starts.
        self._awaited: Child | None = None

    def awaited(self) -> str:
        if self._is_sharing:
            return "the hosts to share their checkpoints"
        if steps := self._attempt.running(Purpose.STEP):
            return steps[0].command.name
        return f"{self._awaited.command.name} to be ready" if self._awaited else ""

    def cancel(self) -> None:
        self._is_cancelled = True

    def restart(self, invitation: Invitation | None) -> None:
        if not invitation:
            self.prepare()
        elif not self._is_cancelled:
            self._is_sharing, limit = True, self._attempt.host.settings.share_timeout
            self._machine.share(invitation, self._schedule.awaiting_within(limit, self._shared))

    def prepare(self) -> None:
        if not self._is_cancelled:
            self._begin("wait")
            self._machine.prepare(self._attempt.number, self._schedule.awaiting(self._prepared))

    def leader_key(self, key: str) -> None:
        self._leader_key = key
        self._proceed()

    def leader_ready(self, token: str) -> None:
        self._waits_for_leader, self._token = False, token
        self._proceed()

    def service_ready(self, child: int) -> None:
        if self._awaited and self._awaited.id == child:
            self._awaited = None
            self._schedule.cancel("service")
            self._proceed()

    def _begin(self, activity: str) -> None:
        if activity != self._activity:
            self._activity = activity
            self._attempt.record(ActivityBegan, activity)

    def _shared(self, result: Failure | bool | None) -> None:
        self._is_sharing, host = False, self._attempt.host
        if result is None:
            limit = host.settings.share_timeout
            summary = f"the checkpoints were not shared within {limit:g} s (share_timeout)"
            result = Failure(host.name, summary, phase="share")
        if not isinstance(result, Failure):
            self.prepare()
        elif not self._is_cancelled:
            self._attempt.fail(result)

    def _prepared(self, result: Step | Planned | Failure) -> None:
        if self._is_cancelled:
            return
        if isinstance(result, Failure):
            self._attempt.fail(result)
            return
        if isinstance(result, Step):
            name = result.command.name
            if result.phase in _ACTIVITIES:
                self._machine.log(logging.INFO, name[0].upper() + name[1:])
                self._begin(_ACTIVITIES[result.phase])
            self._attempt.spawn(result.command, Purpose.STEP, phase=result.phase)
            return
        self._attempt.plan, self._services = result.plan, list(result.plan.services)
        self._ready = result.ready
        first = next((service for service in self._services if service.leader_first), None)
        if first and self._attempt.host.is_leader:
            token = first.env.get(first.token_variable, "")
            self._ready = result.ready.replace(is_awaited=True, token=token)
        if result.ready.host_key and self._attempt.host.is_leader:
            self._machine.send(KeyOffered(result.ready.host_key))
        self._proceed()

    def _proceed(self) -> None:
        while self._services and not (self._awaited or self._is_cancelled):
            if self._services[0].leader_first and self._waits_for_leader:
                # The leader's install may take any time, and its other waits have their own limits.
                return
            command = self._services.pop(0)
            if command.token_variable and self._token:
                command = command.replace(env={**command.env, command.token_variable: self._token})
            child = self._attempt.spawn(command, Purpose.SERVICE, tag=f"[{command.name}] ")
            if command.ready_text:
                self._awaited = child
                limit = self._attempt.host.settings.join_timeout
                self._schedule.after(limit, "service", partial(self._give_up, command, limit))
        if not self._ready or self._awaited or self._is_cancelled:
            return
        if self._ready.host_key:
            if not self._leader_key:
                return
            if failure := self._machine.authorize_key(self._leader_key):
                self._attempt.fail(failure)
                return
        self._machine.send(self._ready)
        self._ready, self.is_ready = None, True

    def _give_up(self, command: Command, limit: float) -> None:
        summary = f"{command.name} was not ready after {limit:g} s (join_timeout)"
        self._attempt.fail(Failure(self._attempt.host.name, summary, kind=Kind.SERVICE))
